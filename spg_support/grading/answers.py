r"""From all that a model wrote to the answer that it gave, in two steps.

    the text      <reasoning>...</reasoning> <answer> \boxed{\$1,250 \text{ each}} </answer>
    find_answer   \$1,250 \text{ each}
    plain         1250

Reading words is the job of prose.py, and comparing with the reference that of equivalence.py.
"""

import re
from dataclasses import dataclass

from spg_support.grading.equivalence import equivalent
from spg_support.grading.prose import (
    ALTERNATIVE,
    HEDGE,
    MARK,
    QUALIFIER_BEFORE,
    mark_qualified,
    without_prose,
)
from spg_support.grading.spelling import BALANCED, MARKUP, MIXED_NUMBER, SCALES, respell

# An answer beyond these limits is wrong, so that no text can keep a grader busy.
MAX_LENGTH = 500
MAX_BRACKETS = 60
MAX_BOXES = 20  # only so many of the last boxes are read


# ---- Finding the answer ----

END = re.compile(r"<\|(?:endoftext|eot_id)\|>")  # LLaDA's EOS, and its end of turn
BARE_BLOCK = re.compile(r"<answer>([^<\s\\{]+)</answer>")  # with no tag, space or box inside
OPENING_TAG = re.compile(r"<answer>(?!\s*$)", re.IGNORECASE)  # at the very end, it means to close
DAMAGED_CLOSING_TAG = re.compile(r"</|<\W{0,3}answer|\[?[/\\]answer", re.IGNORECASE)

# Real answers often lose the backslash. Without braces, a box holds the expression after it.
BOX_OPENING = re.compile(r"(?:boxed|\\fbox|\\framebox)\s*\{")
BOX_WITHOUT_BRACES = re.compile(r"\\boxed(?![a-z]) *((?!\{)[^\s$]+(?: [-+*/] [^\s$]+)*)(?<![,.])")
BOX_CONTENT = re.compile(BALANCED + r"(?=\})")  # up to the brace that closes the box
EMPTY_BOX = re.compile(r"\\?boxed\s*\{\s*\}")

# To see what the words near a box do to it, a 0 is put in its place.
NEARBY = 40  # characters on either side
CHANGED_ZERO = re.compile(rf"(?:{MARK} *|-)0|0 *(?:{MARK}|\*1)")  # at least 0, -0, 0 million

# A capital after a full stop or a line break, unless it opens an alternative: "17. Or 18."
NEW_SENTENCE = rf"(?:\. +|\n)(?=[A-Z])(?!(?:It )?{ALTERNATIVE})"
JOINING_SIGN = r"^[\s$]*(?:=|\\implies|\\Rightarrow|but)[\s$\\]*$"  # or "not 1 but 2"
CONCLUSION = rf"^[\s$,;]*(?:so|thus|hence|therefore)\b(?!.*{ALTERNATIVE})"  # "3, so it is 12"
WORKING_BETWEEN_BOXES = re.compile(f"{NEW_SENTENCE}|{JOINING_SIGN}|{CONCLUSION}")


def before_end(text: str) -> str:
    """The part of a model's text that counts: all that comes before it first says it is done."""
    return END.split(text)[0]


def find_answer(text: str) -> str:
    r"""The last \boxed{} of the last <answer> block, or else that block's own text.

    Boxes side by side are a list. With no block, the boxes anywhere count. With neither, the
    answer is "".
    """
    # The tiny model writes little else, and its rewards should cost next to nothing.
    bare = BARE_BLOCK.fullmatch(text)
    if bare:
        return bare[1]

    text = before_end(text)
    block = last_block(text)
    if "box" not in (block or text):
        return block

    braced = BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", block or text)
    before, *pieces = BOX_OPENING.split(braced)
    if not pieces:
        return block
    boxes = [read_box(piece) for piece in pieces[-MAX_BOXES:]]
    last = boxes[-1]

    # Beside an empty box, as in `\boxed{} 18`, the rest of the block is the answer.
    if not last.content:
        return EMPTY_BOX.sub("", block)

    # A box does not undo the words beside it: `at least \boxed{18}` is still a bound.
    if block and len(boxes) == 1 and is_changed_by(before, last.after):
        return braced

    # The same answer may be said again, perhaps in another form.
    listed = side_by_side(boxes)
    if all(equivalent(plain(last.content), plain(content)) for content in listed[:-1]):
        return last.content
    return ", ".join(listed)


def last_block(text: str) -> str:
    """What the last <answer> block holds, whether it is closed well, badly or not at all."""
    *before, block = OPENING_TAG.split(text)
    if not before:
        return ""
    if "</answer>" in block:
        return block.partition("</answer>")[0].strip()
    return DAMAGED_CLOSING_TAG.split(block)[0].strip()


@dataclass
class Box:
    content: str
    after: str  # the text up to the next box


def read_box(piece: str) -> Box:
    """Read what follows a box's opening brace. A box that is never closed ends with its line."""
    closed = BOX_CONTENT.match(piece[: MAX_LENGTH + 1])
    if closed:
        return Box(on_one_line(closed[0]), after=piece[closed.end() + 1 :])
    line, line_break, rest = piece.strip().partition("\n")
    return Box(line.rstrip("\\"), after=line_break + rest)


def side_by_side(boxes: list[Box]) -> list[str]:
    """The last box, and those before it as far back as a new sentence or a step of working."""
    listed = [boxes[-1].content]
    for box in reversed(boxes[:-1]):
        if WORKING_BETWEEN_BOXES.search(box.after[:MAX_LENGTH]):
            break
        if box.content:  # a box round a box holds nothing itself
            listed.insert(0, box.content)
    return listed


def is_changed_by(before: str, after: str) -> bool:
    """Whether the words on either side of a box would hedge, bound or scale a number in it."""
    words_before = before[-NEARBY:].rstrip("\\")
    words_after = after[:NEARBY].partition(". ")[0]
    marked = mark_qualified(respell(f"{words_before}0{words_after}"))
    return bool(HEDGE.search(marked) or CHANGED_ZERO.search(marked))


def on_one_line(text: str) -> str:
    return " ".join(text.split())


# ---- Making it plain ----

DIGIT = re.compile("[0-9]")
BARE_ARITHMETIC = re.compile(r"[0-9(][-+*/()0-9]*")  # 18, or (3+5)*7

# Working goes in steps: lines, sentences, and what follows a "so".
STEP_END = re.compile(
    rf"{NEW_SENTENCE}|\n|[,;] (?:so|thus|hence|therefore)\b|\\implies|\\Rightarrow"
)
LINE_BREAK_WITHIN_STEP = re.compile(
    rf"""
      ( [,=] | \\\\ | \band | {ALTERNATIVE} | {QUALIFIER_BEFORE} ) \n    # the line is unfinished,
    | \n (?= = | [a-z]{{3}} | {ALTERNATIVE} | \\end )                    # or the next one goes on
    """,
    re.VERBOSE,
)
UNIT_ASKED_FOR = re.compile(rf"\b(?:how many|in) ({'|'.join(SCALES)})", re.IGNORECASE)


def plain(answer: str, question: str = "") -> str:
    """Strip markup, units and prose. Of working, keep the last step; of a sentence, its result."""
    # Most answers have nothing to strip.
    if not BARE_ARITHMETIC.fullmatch(answer):
        answer = last_step(answer, DIGIT)
    if is_too_long(answer):
        return ""
    if BARE_ARITHMETIC.fullmatch(answer):
        return answer

    # "3 dozen" is 36, unless the question asks how many dozen.
    asked = UNIT_ASKED_FOR.search(question)
    if asked:
        answer = re.sub(asked[1], "unit", answer, flags=re.IGNORECASE)
    return without_prose(respell(answer), question)


def last_step(answer: str, wanted: re.Pattern[str]) -> str:
    """Working ends on its result: the last step that holds what is wanted, or else the whole."""
    lines = [line.strip() for line in answer.split("\n") if line.strip()]
    joined = LINE_BREAK_WITHIN_STEP.sub(r"\1 ", "\n".join(lines))
    for step in reversed(STEP_END.split(joined)):
        if wanted.search(step):
            return step
    return answer


def is_too_long(answer: str) -> bool:
    brackets = sum(map(answer.count, "([{"))
    return len(answer) > MAX_LENGTH or brackets > MAX_BRACKETS


# ---- The kinds of answer that a reward asks for ----

INTEGER = re.compile(r"-?[0-9]+(\.0+)?")
NOT_DIGITS = re.compile("[^0-9]+")

LABEL = re.compile(
    r"""
      \b r(?:ow)? [ ]? \d \b               # Row 1
    | ^ [ ]* \d [.)] [ ]                   # the 1. of a numbered list
    | ^ (?! \d [ ]? \d ) [^:\n]* :         # a heading
    | \b 4[x×]4 \b | \b 16 [ -] digit      # the prompt's own words
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)

TWO_NUMBERS = re.compile(r"[0-9][ )\]}]*[-+*/×÷·−–x({\\][^0-9,=]{0,30}[0-9]")  # with a sign between
LEAD_IN = re.compile(r"[=:]|[a-z],|\b(?:is|be|use|get|have|[Ss]o)\b")  # "The expression is"
CLAIM = re.compile(r"(?<=[\d)}\]]) ?(?:\(?=|[,;]? (?:which|that|is|gives|makes|to get)\b).*")


def gives_integer(text: str, question: str = "") -> bool:
    """Whether the answer is a whole number, such as 18 or -3.0."""
    answer = plain(find_answer(text), question)
    return INTEGER.fullmatch(answer) is not None


def find_digits(text: str) -> str:
    """All the digits of the answer, however they are laid out, but not those of labels."""
    answer = find_answer(text)
    if not answer.isalnum():  # a space or a sign sets a label off
        answer = LABEL.sub("", answer)
    return NOT_DIGITS.sub("", answer)


def find_expression(text: str) -> str:
    """The answer as arithmetic, without what it claims to equal: `3 x 5 = 15` gives `3 * 5`."""
    answer = find_answer(text)
    if BARE_ARITHMETIC.fullmatch(answer):
        return "" if is_too_long(answer) else answer

    step = last_step(answer, TWO_NUMBERS)
    if is_too_long(step) or "%" in step:  # respell would drop it as a unit
        return ""
    step = respell(step, MARKUP)
    if HEDGE.search(step):
        return ""

    # Drop what follows the expression, such as `= 22`, and then what leads up to it. Any other
    # word, such as "squared", stays in it, and is no ingredient that the puzzle allows.
    start = TWO_NUMBERS.search(step)
    claim = CLAIM.search(step, start.start() if start else 0)
    stated = step[: claim.start()] if claim else step
    expression = LEAD_IN.split(stated)[-1].strip()

    # Nor is the unwritten plus of 4\frac{6}{2}.
    if MIXED_NUMBER.search(expression):
        return ""
    return expression.replace("x", "*")
