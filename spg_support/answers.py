r"""From all that a model wrote to the answer that it gave, in two steps.

    the text      <reasoning>...</reasoning> <answer> \boxed{\$1,250 \text{ each}} </answer>
    find_answer   \$1,250 \text{ each}
    plain         1250

Comparing that with the reference is the job of equivalence.py.
"""

import re

from spg_support.spelling import BALANCED, respell
from spg_support.text import before_end

# An answer beyond these limits is wrong, so that no text can keep a grader busy.
MAX_LENGTH = 500
MAX_BRACKETS = 60


# ---- Finding the answer ----

BOX_OPENING = re.compile(r"boxed\s*\{")  # real answers often lose the backslash
BOX_CONTENT = re.compile(BALANCED + r"(?=\})")  # up to the brace that closes the box
EMPTY_BOX = re.compile(r"\\?boxed\s*\{\s*\}")


def find_answer(text: str) -> str:
    r"""The last \boxed{} of the last <answer> block, or else that block's own text.

    With no block, the last box anywhere counts. With neither, the answer is "".
    """
    text = before_end(text)
    block = last_block(text)

    pieces = BOX_OPENING.split(block or text)
    if len(pieces) == 1:
        return block
    last_box = pieces[-1]

    # A box that is never closed runs to the end of its line.
    closed = BOX_CONTENT.match(last_box[: MAX_LENGTH + 1])
    if not closed:
        return last_box.strip().partition("\n")[0]

    # Beside an empty box, as in `\boxed{} 18`, the rest of the block is the answer.
    content = on_one_line(closed[0])
    return content or EMPTY_BOX.sub("", block)


def last_block(text: str) -> str:
    """What the last <answer> block holds, whether it is closed or not. Without one, ""."""
    if "<answer>" not in text:
        return ""
    after_tag = text.rpartition("<answer>")[2]
    return after_tag.partition("</answer>")[0].strip()


def on_one_line(text: str) -> str:
    return " ".join(text.split())


# ---- Making it plain ----

DIGIT = re.compile("[0-9]")
BARE_ARITHMETIC = re.compile(r"[0-9(][-+*/()0-9]*")  # 18, or (3+5)*7


def plain(answer: str) -> str:
    """Strip markup, units and prose. Of several lines or a sentence, keep the last value."""
    answer = last_line_with_a_digit(answer)

    brackets = sum(map(answer.count, "([{"))
    if len(answer) > MAX_LENGTH or brackets > MAX_BRACKETS:
        return ""

    # Most answers have nothing to strip.
    if BARE_ARITHMETIC.fullmatch(answer):
        return answer
    return without_prose(respell(answer))


def last_line_with_a_digit(answer: str) -> str:
    """Working ends on its result. An answer with no digit at all is kept whole."""
    for line in reversed(answer.split("\n")):
        if DIGIT.search(line):
            return line
    return answer


# A word of prose or a unit, as opposed to a product of variables such as `xy` or `2abc`.
WORD = r"""(?x:
    (?: (?<![^ ,.:]) [A-Za-z] [a-z']{2,}        # three letters or more, standing apart
      | (?<![\\a-z])                            # or one of these, even straight after a digit:
        (?: is | be | of | to | in | [Ss]o                      # short words
          | [ckm]m | kg | m[lL] | ft | oz | lb | hr | sq )      # short units
    ) \b
)"""

PROSE = re.compile(
    WORD
    + r"""
    (?: [/-] [a-z]+ )*          # km/h, year-old
    (?: \^ \{? [23] \}? )?      # cm^2
    [,.:]?
    """,
    re.VERBOSE,
)

BOUND = re.compile(
    r"""
      \b (not | (more|less)[ ]than | at[ ](least|most)) [ ] [-.\d\\(\[]    # at least 18
    | [ ] or [ ] (more|less)                                               # 18 or more
    """,
    re.VERBOSE,
)

CONJUNCTION = re.compile(",? (or|and) ")
HEDGE = re.compile(r"\b(or|between)\b")
MATHEMATICS = re.compile(r"[0-9\\]")  # a digit, or a LaTeX command


def without_prose(answer: str) -> str:
    """Keep the values and drop the words between them.

    18 dollars                 ->  18
    Over 3 days she makes 18   ->  18
    17 or maybe 18             ->  17, 18
    """
    pieces = PROSE.split(CONJUNCTION.sub(" , ", answer))
    values = [piece.strip(" ,:") for piece in pieces if MATHEMATICS.search(piece)]

    # A word such as "east" is its own answer. A bound keeps its words, so it equals no value.
    if not values or BOUND.search(answer):
        return answer

    # A sentence or a calculation ends on its result, unless it hedges.
    is_working = re.match(WORD, answer) or "=" in answer
    if is_working and not HEDGE.search(answer):
        return values[-1]

    # Several values make a list, which equals no single value.
    return ", ".join(values)


# ---- The kinds of answer that a reward asks for ----

INTEGER = re.compile(r"-?[0-9]+(\.0+)?")
NOT_DIGITS = re.compile("[^0-9]+")
CLAIMED_VALUE = re.compile(r"^\d* *=|=.*")  # `22 =` before an expression, or `= 22` after it


def gives_integer(text: str) -> bool:
    """Whether the answer is a whole number, such as 18 or -3.0."""
    answer = plain(find_answer(text))
    return INTEGER.fullmatch(answer) is not None


def find_digits(text: str) -> str:
    """All the digits of the answer, however they are laid out."""
    return NOT_DIGITS.sub("", find_answer(text))


def find_expression(text: str) -> str:
    """The answer as arithmetic, without what it claims to equal: `3 x 5 = 15` gives `3 * 5 `."""
    answer = plain(find_answer(text))
    expression = CLAIMED_VALUE.sub("", answer)
    return expression.replace("x", "*")
