"""Whether two plain answers say the same. docs/grading.md has examples, and the limits."""

import math
import re
from collections import Counter

from spg_support.grading.expressions import Value, value_of
from spg_support.grading.prose import formulas_of, spaced

# A comma between the items of a list, as opposed to one inside a tuple.
COMMA = r"""(?x:
    , (?!                                  # a comma, unless what follows it is...
        (?: [^()\[\]] | \( [^()]* \) )*    # ...text in which any brackets pair up...
        [)\]]                              # ...and then a closing bracket
    )
)"""
UNION = r"\\cup"
EQUALS = re.compile(r" ?(?<![<>!])= ?")  # but not <=, >= or !=
COMPARISON = re.compile(r" *([<>]=?) *")
VARIABLE = re.compile(r"[A-Za-z]|\\theta")
NAME = re.compile(
    r"""
    (?! \\ (?: sqrt | log | ln | sin | cos | tan ) )
    (?: m? \\angle [ ]* )?
    (?: [a-z] | [A-Z]+ | \\? [A-Za-z]{3,} )    # x, AB, area or \theta
    (?: _\w+ | _\{ [^{}]* \} [ ]* [a-z]? )?    # x_1, or proj_{b} a
    (?: \^\{-1\} )? (?: \( [^()]* \) )?        # f(x)
    """,
    re.VERBOSE,
)
UNKNOWN = re.compile(r"(?<![\\A-Za-z])[A-Za-z]|\\(?:alpha|beta|gamma|theta|lambda|phi|omega)")
TUPLE = re.compile(
    r"""
    (?P<factor>  [^(\[]* )    # the 2 of 2(1, 3)
    (?P<opening> [(\[]   )
    (?P<entries> .*,.*   )
    (?P<closing> [)\]]   )
    """,
    re.VERBOSE,
)
BASE = re.compile(r"(?<=\d)_\{?(\d+|[ap]m)\}?$")  # the _7 of 31_7, or the _pm of 4_pm
FORM_OF_NUMBER = re.compile("decimal|fraction|mixed|percent|scientific", re.IGNORECASE)
FRACTION_OR_NUMBER = re.compile(r"(?:\\frac\{)?([\d.]+)(?:(?:/|\}\{)(\d+)\}?)?")
PUNCTUATION = {*"+*/^()[]{}", r"\frac"}
SIGN_BETWEEN_TERMS = re.compile(r"[\w)}] *[-+]")  # in 4 - x, but not in -4
SPACE_OR_WRAPPING = re.compile(r"\s|[({] *(\w) *[)}]")  # (C) is C, and x^{n} is x^n

# A decimal of 16 or 17 digits was printed from a float, whose last digits are noise.
PRINTED_FLOAT = re.compile(r"(?<![\d.])(?=\d*\.\d{3})[0.]*[1-9](\.?\d){15,16}(?!\.?\d)")


def equivalent(given: str, reference: str, question: str = "") -> bool:
    """Compare from the outside in: lists, equations, tuples, values, and at last the text."""
    # `x = 9, y = 4` names a point, and `x < 2, x > 3` a union.
    if TUPLE.fullmatch(reference) and len(re.split(COMMA, reference)) == 1:
        given = as_point(given, question)
    if re.search(UNION, reference) and COMPARISON.search(given):
        given = re.sub(COMMA, UNION, given)

    # A list or a union may come in any order.
    for separator in (COMMA, UNION):
        given_items = re.split(separator, given)
        reference_items = re.split(separator, reference)
        if len(given_items) > 1 or len(reference_items) > 1:
            return same_items(given_items, reference_items, question)

    # An equation may face either way.
    given_sides = EQUALS.split(as_interval(given.strip()))
    reference_sides = EQUALS.split(as_interval(reference.strip()))
    if same_equation(given_sides, reference_sides, question):
        return True
    ends_on_name = is_name(given_sides[-1]) and not is_name(given_sides[0])
    may_turn = len(given_sides) == 2 and (ends_on_name or len(reference_sides) == 2)
    return may_turn and same_equation(given_sides[::-1], reference_sides, question)


# ---- Lists and tuples ----


def same_items(given: list[str], reference: list[str], question: str) -> bool:
    """The items pair off, so each comes as often in one list as in the other."""
    if len(given) != len(reference):
        return False

    unpaired = list(given)
    for wanted in reference:
        matches = [item for item in unpaired if equivalent(item, wanted, question)]
        if not matches:
            return False
        unpaired.remove(matches[0])
    return True


def as_point(text: str, question: str) -> str:
    """`y = 4, x = 9` as `(9,4)`: in the order of the question's `(x, y)`, or of the alphabet."""
    coordinates = {}
    items = re.split(COMMA, text)
    for item in items:
        name, _, value = item.partition("=")
        if value and is_name(name.strip()):
            coordinates[name.strip()] = value
    if len(items) == 1 or len(coordinates) != len(items):
        return text

    order = sorted(coordinates)
    for bracketed in re.findall(r"\(([^()]*)\)", question):
        names = [name.strip() for name in bracketed.split(",")]
        if sorted(names) == sorted(order):
            order = names
    return "(" + ",".join(coordinates[name] for name in order) + ")"


def same_tuple(given: re.Match[str], reference: re.Match[str], question: str) -> bool:
    """Tuples and intervals need the same brackets, and the same entries in order."""
    if given["opening"] != reference["opening"] or given["closing"] != reference["closing"]:
        return False

    given_entries = entries_of(given)
    reference_entries = entries_of(reference)
    if len(given_entries) != len(reference_entries):
        return False
    pairs = zip(given_entries, reference_entries)
    return all(equivalent(entry, wanted, question) for entry, wanted in pairs)


def entries_of(match: re.Match[str]) -> list[str]:
    """A tuple's entries, each times the factor in front: `2(1, 3)` has `2(1)` and `2(3)`."""
    entries = []
    for entry in re.split(COMMA, match["entries"]):
        if "," not in entry:  # a tuple within a tuple has its own brackets
            entry = f"({entry.strip()})"
        entries.append(match["factor"] + entry)
    return entries


# ---- Equations and inequalities ----


def as_interval(text: str) -> str:
    r"""`8 >= x > 2` as `x = (2,8]`, and `x > 2` as `x = (2,\infty)`. Other text stays as it is."""
    parts = COMPARISON.split(text)  # sides and signs by turns
    if len(parts) not in (3, 5) or ("<" in text and ">" in text):
        return text

    # Write it from small to large, and give it both its ends.
    if ">" in text:
        parts = [part.replace(">", "<") for part in reversed(parts)]
    if len(parts) == 3 and VARIABLE.fullmatch(parts[0]):
        parts = [r"-\infty", "<", *parts]
    elif len(parts) == 3 and VARIABLE.fullmatch(parts[2]):
        parts = [*parts, "<", r"\infty"]
    if len(parts) == 3 or not VARIABLE.fullmatch(parts[2]):
        return "".join(parts)

    low, low_sign, variable, high_sign, high = parts
    opening = "[" if low_sign == "<=" else "("
    closing = "]" if high_sign == "<=" else ")"
    return f"{variable} = {opening}{low},{high}{closing}"


def same_equation(given: list[str], reference: list[str], question: str) -> bool:
    """Each list has an equation's sides, or one bare value. Only the first and the last matter."""
    if len(given) > 1 and len(reference) > 1:
        same_start = equivalent(given[0], reference[0])
    elif len(reference) > 1:  # `5` answers `x = 5`, but not `x + y = 5`
        same_start = is_name(reference[0])
    elif len(given) > 1:  # `x = 5` and `2 + 3 = 5` answer `5`, but `2x = 5` does not
        is_arithmetic = not UNKNOWN.search(given[0])
        same_start = is_arithmetic or is_name(given[0]) or is_asked_for(given[0], question)
    else:
        same_start = True
    return same_start and same_side(given[-1], reference[-1], question)


def is_name(text: str) -> bool:
    """Such as `x`, `f(2)` or `(x, y)`."""
    names = re.split(COMMA, text[1:-1]) if text.startswith(("(", "[")) else [text]
    return all(NAME.fullmatch(name.strip()) for name in names)


def is_asked_for(side: str, question: str) -> bool:
    """Whether it stands alone in the question, as `a + b` does in "Find a + b"."""
    return spaced(side) in map(spaced, formulas_of(question))


# ---- Single values ----


def same_side(given: str, reference: str, question: str) -> bool:
    given_tuple = TUPLE.fullmatch(given)
    reference_tuple = TUPLE.fullmatch(reference)
    if given_tuple and reference_tuple:
        return same_tuple(given_tuple, reference_tuple, question)

    # One of the two may leave a number's base unsaid.
    if ("_" in given) != ("_" in reference):
        given = BASE.sub("", given)
        reference = BASE.sub("", reference)

    given_value = value_of(given)
    reference_value = value_of(reference)
    if given_value is None or reference_value is None:
        return same_text(given, reference)
    if PRINTED_FLOAT.search(reference):  # 3.3000000000000003 means 3.3
        return math.isclose(given_value, reference_value, rel_tol=1e-14)
    if not same_value(given_value, reference_value):
        return False

    # Many questions say "simplify". More terms than the reference has mean work left undone.
    if count_terms(given) > count_terms(reference):
        return False
    return not is_copied(given, reference, reference_value, question)


def is_copied(given: str, reference: str, value: Value, question: str) -> bool:
    r"""Whether the answer holds a formula of the question that was there to be worked out.

    Such a formula has the reference's value, but other symbols: \sqrt{242} for 11\sqrt2.
    """
    given_symbols = symbols_of(given)
    reference_symbols = symbols_of(reference)
    if given_symbols == reference_symbols:
        return False

    sides = re.split("[=,]", ",".join(formulas_of(question)))
    for side in sides:
        symbols = symbols_of(side)
        if symbols == reference_symbols or not symbols <= given_symbols:
            continue
        side_value = value_of(side)
        if side_value is None or not same_value(side_value, value):
            continue

        # 9/5 and 1.8 leave nothing to work out, unless the question asks for another form.
        if not is_finished(side, side_value) or FORM_OF_NUMBER.search(question):
            return True
    return False


def is_finished(text: str, value: Value) -> bool:
    """Whether it is one number, or a fraction in lowest terms."""
    numerator, denominator = value.as_integer_ratio()
    digits = FRACTION_OR_NUMBER.fullmatch(text.strip(" -"))
    if not digits:
        return False
    return digits[2] is None or digits.groups() == (str(abs(numerator)), str(denominator))


def symbols_of(text: str) -> Counter[str]:
    """Numbers, letters, roots and minus signs. Order, brackets and other signs disguise nothing."""
    symbols = spaced(text).split()
    return Counter(symbol for symbol in symbols if symbol not in PUNCTUATION)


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
