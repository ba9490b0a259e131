"""Whether two plain answers say the same. docs/tasks.md has examples of each kind, and limits."""

import math
import re

from spg_support.expressions import Value, value_of

# A comma between the items of a list, as opposed to one inside a tuple.
COMMA = r"""(?x:
    , (?!                                  # a comma, unless what follows it is...
        (?: [^()\[\]] | \( [^()]* \) )*    # ...text in which any brackets pair up...
        [)\]]                              # ...and then a closing bracket
    )
)"""
UNION = r"\\cup"
EQUALS = re.compile(r" ?(?<![<>!])= ?")  # but not <=, >= or !=
NAME = re.compile(r"\\?[A-Za-z]+(\(.\))?")  # x, \theta or f(x)
TUPLE = re.compile(
    r"""
    (?P<factor>  [^(\[]* )    # the 2 of 2(1, 3)
    (?P<opening> [(\[]   )
    (?P<entries> .*,.*   )
    (?P<closing> [)\]]   )
    """,
    re.VERBOSE,
)
BASE = re.compile(r"(?<=\d)_\{?\d+\}?$")  # the _7 of 31_7
SIGN_BETWEEN_TERMS = re.compile(r"[\w)}] *[-+]")  # in 4 - x, but not in -4
SPACE_OR_WRAPPING = re.compile(r"\s|[({] *(\w) *[)}]")  # (C) is C, and x^{n} is x^n


def equivalent(given: str, reference: str) -> bool:
    """Compare from the outside in: lists, equations, tuples, values, and at last the text."""
    # A list or a union may come in any order.
    for separator in (COMMA, UNION):
        given_items = re.split(separator, given)
        reference_items = re.split(separator, reference)
        if len(given_items) > 1 or len(reference_items) > 1:
            return same_items(given_items, reference_items)

    # Once the left sides of equations agree, only their last sides matter.
    *given_left, given = EQUALS.split(given.strip())
    *reference_left, reference = EQUALS.split(reference.strip())
    if not same_left_side(given_left, reference_left):
        return False

    given_tuple = TUPLE.fullmatch(given)
    reference_tuple = TUPLE.fullmatch(reference)
    if given_tuple and reference_tuple:
        return same_tuple(given_tuple, reference_tuple)

    # One of the two may leave a number's base unsaid.
    if ("_" in given) != ("_" in reference):
        given = BASE.sub("", given)
        reference = BASE.sub("", reference)

    given_value = value_of(given)
    reference_value = value_of(reference)
    if given_value is None or reference_value is None:
        return same_text(given, reference)

    # Many questions say "simplify". More terms than the reference has mean work left undone.
    if count_terms(given) > count_terms(reference):
        return False
    return same_value(given_value, reference_value)


def same_items(given: list[str], reference: list[str]) -> bool:
    """There are as many items, and each of the reference's is among them."""
    if len(given) != len(reference):
        return False
    for wanted in reference:
        is_given = any(equivalent(item, wanted) for item in given)
        if not is_given:
            return False
    return True


def same_left_side(given: list[str], reference: list[str]) -> bool:
    """Each list has the sides before the last equals sign, so it is empty for a bare value."""
    if not reference:
        return True
    if not given:  # `5` answers `x = 5`, but not `x + y = 5`
        return NAME.fullmatch(reference[0]) is not None
    return equivalent(given[0], reference[0])


def same_tuple(given: re.Match[str], reference: re.Match[str]) -> bool:
    """Tuples and intervals need the same brackets, and the same entries in order."""
    if given["opening"] != reference["opening"] or given["closing"] != reference["closing"]:
        return False

    given_entries = entries_of(given)
    reference_entries = entries_of(reference)
    if len(given_entries) != len(reference_entries):
        return False
    return all(map(equivalent, given_entries, reference_entries))


def entries_of(match: re.Match[str]) -> list[str]:
    """A tuple's entries, each times the factor in front: `2(1, 3)` has `2(1)` and `2(3)`."""
    entries = []
    for entry in re.split(COMMA, match["entries"]):
        if "," not in entry:  # a tuple within a tuple has its own brackets
            entry = f"({entry.strip()})"
        entries.append(match["factor"] + entry)
    return entries


def count_terms(text: str) -> int:
    return 1 + len(SIGN_BETWEEN_TERMS.findall(text))


def same_value(given: Value, reference: Value) -> bool:
    """Fractions must be equal. Floats, which come from roots and letters, may be rounded."""
    if isinstance(given, float) or isinstance(reference, float):
        return math.fabs(given - reference) <= 1e-13 * math.fabs(reference)
    return given == reference


def same_text(given: str, reference: str) -> bool:
    """What has no value, such as a word or a sine, must match but for case and spaces."""
    given = SPACE_OR_WRAPPING.sub(r"\1", given).lower()
    reference = SPACE_OR_WRAPPING.sub(r"\1", reference).lower()
    return given != "" and given == reference
