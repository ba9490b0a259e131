r"""From a model's text to a verdict.

    the text                  ...</reasoning> <answer> \boxed{\$1{,}250 \text{ each}} </answer>
    1. find the answer        \$1{,}250 \text{ each}
    2. respell it             dollars 1250 each
    3. drop harmless words    1250
    4. work out its value     Fraction(1250)
    5. compare it with the reference, which has been through steps 2 to 4 as well

RL learns whatever is paid, so we never guess: what we cannot read is wrong. Model text is data.
It is parsed within limits, and never run. docs/grading.md has examples of each rule.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from random import Random

MAX_LENGTH = 500  # A longer answer is wrong, so that no text can keep the grader busy.
MAX_BITS = 1024  # A power that might be larger is not computed.

# ---- 1. Find the answer ----

END = re.compile(r"<\|(?:endoftext|eot_id)\|>")  # LLaDA's EOS, and its end of turn
BARE_BLOCK = re.compile(r"<answer>([^<\s\\{]+)</answer>")  # with no tag, space or box inside
OPENING_TAG = re.compile(r"(?i)<answer>(?!\s*$)")  # At the very end, it means to close.
DAMAGED_CLOSING_TAG = re.compile(r"(?i)</|<\W{0,3}answer|\[?[/\\]answer")
BOX_OPENING = re.compile(
    r"""
      (?: (?:\\\.?)? boxed | \\fbox ) \s* \{    # Real answers often damage the backslash.
    | \\boxed [ ]* (?P<number> [\d.]*\d )       # A number that stands apart needs no braces.
      (?= [.,]? (?: [\s$] | \\[)\]] | $ ) )
    """,
    re.VERBOSE,
)
TOUCHES_BOX = re.compile(r"[-+*/^<>\d] ?□|□ ?[-+*/^<>!\d]")  # □ stands where the box was


@dataclass
class Box:
    content: str
    start: int  # where it stands in the text
    end: int
    is_closed: bool = True


def before_end(text: str) -> str:
    """The part of a model's text that counts: all that comes before it first says it is done."""
    return END.split(text)[0]


def last_block(text: str) -> str:
    """What the last <answer> block holds, whether it is closed well, badly or not at all."""
    *before, block = OPENING_TAG.split(text)
    if not before:
        return ""
    if "</answer>" in block:
        return block.partition("</answer>")[0].strip()
    return DAMAGED_CLOSING_TAG.split(block)[0].strip()


def find_boxes(text: str) -> list[Box]:
    """The outermost boxes. LLaDA often forgets the last brace, and such a box ends with its line."""
    closing_of = {}
    unclosed = []
    for brace in re.finditer("[{}]", text):
        if brace[0] == "{":
            unclosed.append(brace.end())
        elif unclosed:
            closing_of[unclosed.pop()] = brace.start()

    boxes: list[Box] = []
    for opening in BOX_OPENING.finditer(text):
        start, inside = opening.span()
        if boxes and start < boxes[-1].end:
            continue
        if opening["number"]:
            boxes.append(Box(opening["number"], start, inside))
        elif inside in closing_of:
            closing = closing_of[inside]
            boxes.append(Box(text[inside:closing].strip(), start, closing + 1))
        else:
            line = re.compile(r"\s*.*").findall(text, inside, inside + MAX_LENGTH + 1)[0]
            boxes.append(Box(line.strip().rstrip("\\"), start, inside + len(line), is_closed=False))
    return boxes


def boxes_in(text: str) -> list[str]:
    return [box.content for box in find_boxes(text)]


def replace_boxes(text: str, template: str) -> str:
    """The text with the template in each box's place. In it, {} stands for the box's content."""
    for box in reversed(find_boxes(text)):
        filling = template.format(box.content) if box.content else ""
        text = text[: box.start] + filling + text[box.end :]
    return text


def find_answer(text: str, question: str = "") -> str:
    r"""The \boxed{} of the last <answer> block, or else its text. With no block, the last box.

    Different boxes in a block are a list. With no answer, or one that is taken back, it is "".
    """
    # The tiny model writes little else, and its rewards should cost next to nothing.
    bare = BARE_BLOCK.fullmatch(text)
    if bare:
        return bare[1]

    text = before_end(text)
    block = last_block(text)
    if "box" not in (block or text):
        return block
    if not block:
        boxes = boxes_in(text)
        return on_one_line(boxes[-1]) if boxes else ""
    if len(block) > MAX_LENGTH:
        return ""

    boxes = [on_one_line(box) for box in boxes_in(block) if box]
    if not boxes:
        return replace_boxes(block, "").strip()

    # A box does not undo what stands beside it, as in `\boxed{18} + 1` or `at least \boxed{18}`.
    beside = respell(replace_boxes(block, "□"), MARKUP)
    before, *_, after = f"□{beside}□".split("□")[1:]
    after = beside.rpartition("□")[2]
    if TOUCHES_BOX.search(beside) or changes_value(before) or changes_value(after, question):
        return ""
    return boxes[0] if len(set(boxes)) == 1 else ", ".join(boxes)


def on_one_line(text: str) -> str:
    return " ".join(text.split())


def has_box(text: str) -> bool:
    """Whether the reply has a box that is not empty."""
    return any(is_filled(box) for box in boxes_in(before_end(text)))


def has_answer(text: str) -> bool:
    """Whether the reply gives an answer, right or wrong, in a block or a box."""
    return is_filled(last_block(before_end(text))) or has_box(text)


def is_filled(text: str) -> bool:
    """Markup alone is no answer."""
    return respell(text[:MAX_LENGTH], MARKUP).strip("{}\\ ") != ""


# ---- 2. Respell it ----

# Each known unit, with its other names. Any name may also take an s.
UNIT_NAMES = """
    dollar=usd cent=penny=pennies euro yen rupee percent degree radian am pm calorie watt kw kwh
    second=sec minute=min hour=hr day week month year cup pint quart gallon=gal acre
    millimeter=millimetre=mm centimeter=centimetre=cm meter=metre kilometer=kilometre=km dm
    inch=inche foot=feet=ft yard=yd mile=mi milligram=mg gram kilogram=kg ounce=oz pound=lb ton
    milliliter=millilitre=ml=cc liter=litre
"""
UNITS = {name: names for names in UNIT_NAMES.split() for name in names.split("=")}
UNIT = rf"(?i:(?:{'|'.join(UNITS)}|unit)s?)(?![A-Za-z])"

# Other ways to write a symbol. A sign for a unit becomes a word.
SPELLINGS = {
    "-": "− –",
    "*": r"× · \times \cdot \ast",
    "/": r"÷ \div",
    "=": r"∈ \in equals",
    "<": r"\lt",
    ">": r"\gt",
    "<=": r"≤ \le \leq \leqslant",
    ">=": r"≥ \ge \geq \geqslant",
    "≈": r"\approx",
    "(": r"\langle",
    ")": r"\rangle",
    "^2": "²",
    "^3": "³",
    r"\frac": r"\dfrac \tfrac \cfrac",
    r"\sqrt": "√ sqrt",
    r"\pi ": "π pi",
    r"\infty ": "∞",
    r"\pm ": "±",
    r"\cup ": "∪",
    " percent ": r"% \%",
    " degrees ": r"° \degree",
    " cents ": "¢",
    " euros ": "€",
    " pounds ": "£",
    " yen ": "¥",
    " miles per hour ": "mph",
}
USUAL = {other: usual for usual, others in SPELLINGS.items() for other in others.split()}
SYMBOL = r"\\?[A-Za-z]+|\\%|."  # a command, a word or a character
FONT = r"\\(?:text[a-z]*|mbox|math[a-z]+|boldsymbol|operatorname|boxed|fbox) *"
LAYOUT = r"""(?x)
      (\\\\)                                       # The end of a matrix's row has to stay.
    | \\ (?: left | right | [Bb]igg?[lr]? | displaystyle | q?quad | rm | bf ) (?![a-z])
    | \\ [,;:!\ ()\[\]]                            # LaTeX's spaces, and the \( \) round a formula
    | [\s~`] | </?[a-z]+>                          # other spaces, backticks and stray tags
"""
THOUSANDS = r"""(?x)
    (?<![\d.]) (?<!\d,) [1-9]\d{0,2}    # up to three digits,
    (?: [, ]\d{3} )+ (?! \d | ,\d )     # then only groups of three,
    (?! [^(\[]* [)\]] )                 # but not in brackets: (12,102) is an interval
"""
E_NOTATION = r"""(?x)
    (?<![\w.^/{]) (?<![\w)}][-+])       # not within a formula, such as e^2-2e+1
    (\d*\.?\d+) [eE] ([-+]?\d{1,3}) \b
"""
MATRIX = r"""(?x)
    (?: [(\[] [ ]? (?= \\begin\{array ) )?                # An array needs brackets round it.
    \\begin\{ (?: [pb]matrix | array\}\{[lcr]* ) \}
    (?P<rows> .*? ) (?: \\\\ [ ]? )?
    \\end\{ (?: [pb]matrix\} | array\} [ ]? [)\]] )
"""
LETTER_UNITS = {"m": "meters", "g": "grams", "L": "liters", "s": "seconds", "h": "hours"}
LETTER_UNIT = r"""(?x)
    (?<![A-Za-z]) (?P<before> [\d}] [ ] | [a-z]{2}/ | (?<=\d[ ])m/ )    # 5 m, km/h or 5 m/s,
    (?P<letter> [mgLsh] ) (?= (?:\^\{?[23]\}?)? (?: $ | /[sh]$ | [ ][a-z]{3} ) )    # and no more
""".replace("(?<![A-Za-z]) ", "")


def matrix_as_tuple(matrix: re.Match[str]) -> str:
    """A tuple of rows. One row or one column is a vector, and so a tuple of its entries."""
    rows = matrix["rows"].replace("&", ",").split(r"\\")
    if len(rows) > 1 and "&" in matrix["rows"]:
        rows = [f"({row})" for row in rows]
    return "(" + ",".join(rows) + ")"


# A pattern, and what takes its place. Each counts on the spelling that those above it leave.
MARKUP: list[tuple] = [
    (r"\{,\}|,\\! *", ","),  # 1{,}250 -> 1,250
    (LAYOUT, r"\1 "),  # 2\,x -> 2 x
    (r"\^ *(?:\\circ|\{ *\\circ *\})", "°"),
    (r"(?<![\w)*])\*\*([^*]+)\*\*", r"\1"),  # **18** -> 18, but 2**3**4 stays
    (FONT + r"\{([^{}]*)(?:\}|$)", r" \1"),  # \text{east} -> east
    (FONT, " "),  # \mathbf{\frac{1}{2}} -> {\frac{1}{2}}
    (SYMBOL, lambda symbol: USUAL.get(symbol[0], symbol[0])),  # 2×3 -> 2*3
    (r"(?<!\\)\$([^$]*)(?<!\\)\$", r" \1 "),  # $x$ -> x
    (r"\\?\$", "¤"),  # Any other $ is money.
    (r" +", " "),
    (r"^ |[ .>]+$", ""),  # a full stop, or what is left of a tag
    (r"\{([^{}]*)\\over\b([^{}]*)\}", r"\\frac{\1}{\2}"),  # {3\over 4} -> \frac{3}{4}
    (r"\\frac ?(\d)", r"\\frac{\1}"),  # \frac34 -> \frac{3}4
    (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),  # \frac{3}4 -> \frac{3}{4}
]

# These read meaning into the text, which Countdown must not do.
MEANING: list[tuple] = [
    (r"(.*¤.*)", lambda money: "dollars " + money[0].replace("¤", "")),  # -¤7 -> dollars -7
    (r"(?<=[\d}]) \( ?((?:[^\W\d]{3}[^()\d]*|[mgLsh]|[cdk]?m\^?[23]?|k?g|ft|oz|lb|m[lL]))\)", r" \1"),
    (THOUSANDS, lambda number: re.sub("[, ]", "", number[0])),  # 1,250 -> 1250
    (E_NOTATION, r"\1*10^{\2}"),  # 4.5e33 -> 4.5*10^{33}
    (r"(?i)(?<=\d) ?([ap])\.?m\b", r" \1m"),  # 4p.m -> 4 pm
    (r"(?<=\d):00\b", ""),  # 4:00 -> 4
    (r"(?<=degrees) [CF]\b", ""),
    (LETTER_UNIT, lambda unit: unit["before"] + LETTER_UNITS[unit["letter"]]),  # 5 m -> 5 meters
    (rf"(?<=\d)-?(?={UNIT}|(?:st|nd|rd|th)\b)", " "),  # 6kg -> 6 kg
    (rf" ?/ ?(?={UNIT}|[a-z]{{3}})", " per "),  # 23/hour -> 23 per hour
    (rf"\b(?:square|sq\.?) ({UNIT})", r"\1²"),  # square feet -> feet²
    (rf"\bcubic ({UNIT})", r"\1³"),
    (rf"\b({UNIT}) ?\^?(?:(?<! )2|\{{2\}})(?!\d)", r"\1²"),  # cm^2 -> cm²
    (rf"\b({UNIT}) ?\^?(?:(?<! )3|\{{3\}})(?!\d)", r"\1³"),
    (r"(?<![\\a-z])(sin|cos|tan|cot|csc|log|ln)\b", r"\\\1"),  # sin x -> \sin x
    (MATRIX, matrix_as_tuple),  # \begin{pmatrix}1&2\end{pmatrix} -> (1,2)
]


def respell(text: str, rewrites: list[tuple] = MARKUP + MEANING) -> str:
    """One spelling for the many ways to write an answer."""
    if len(text) > MAX_LENGTH:
        return ""
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text


# ---- 3. Drop harmless words ----

FILLER = """
    the final correct answer result value number total is are was be so thus therefore hence then
    he she it they we there has have of in on at for to an per each every about approximately
    exactly unit st nd rd th
"""
CHANGES_VALUE = re.compile(
    r"""(?ix) \b (?:
      # numbers and scales
        zero | one | two | three | four | five | six | seven | eight | nine | ten | eleven | twelve
      | [a-z]+teen(?:th)? | (?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ie|ieth) | infinity
      | half | halve | third | quarter | (?:four|fif|six|seven|eigh|nin|ten|eleven|twelf)th
      | dozen | gross | grand | (?:hundred|thousand|[a-z]*[bmr]illion)(?:th)? | lakh | crore
      # operations
      | plus | minus | negative | times | twice | thrice | (?:doubl|tripl|quadrupl|halv|squar|cub)ed?
      | add(?:ed)? | subtract(?:ed)? | multipl(?:y|ied|e) | divided? | (?:in|de)creased? | reduced
      | root | power | factorial | reciprocal | inverse | opposite | modulo | logarithm
      # comparisons
      | than | more | less | fewer | (?:great|high|low|larg|small|bigg)er | least | most | between
      | over | under | above | below | beyond | within | up | upward | exceed(?:ing)?
      | max(?:imum)? | minimum | almost | nearly
      # denials and doubts
      | no | not | nor | neither | never | none | cannot | [a-z]+n['’]t | except | without | but
      | wrong | incorrect | false | instead | maybe | perhaps | possibly | might | if | unless | or
    ) s? \b"""
)
WORD = re.compile(
    rf"""
    (?<![^ ]) (?<![-+*/^][ ])                       # A word stands apart, and is no operand.
    (?: (?:[A-Za-z]-)? [^\W\d_]{{3,}} (?: [-'’] [^\W\d_]+ )*    # It has three letters or more,
      | (?: {UNIT} | (?i:{"|".join(FILLER.split())}) ) [²³]?    # or we know it, unlike xy,
      | [Aa] (?= [ ][a-z]{{3}} )                                # or it is the a of "52 a week".
    )
    (?= $ | [ ,.:;] ) (?! [ ]? (?: [+*^] | -[ ] ) )
    """,
    re.VERBOSE,
)
LEAD_IN = re.compile(r"[A-Za-z ,'’]*(?:\b(?:is|are):?|[a-z]{2} ?:) ")  # The value of x is
CIRCUMSTANCE = re.compile(r"(?i)\b(?:in|for|after|over|during|at|on|from) ([\d.]+ [a-z]+)")
ASKED_UNIT = re.compile(r"(?i)\b(?:how many|number of|in(?= (?:square |cubic )?(?:\w+s|feet|[ck]m|kg)\b)) ((?:square |cubic )?\w+(?: per \w+)?)")
MATHEMATICS = re.compile(r"[\d\\]")  # a digit, or a LaTeX command
LOOSE_ENDS = re.compile(r"^(?:[ ,:=≈]|\.(?!\d))+|[ ,.;]+$")


def stems(text: str) -> set[str]:
    """The words of two letters or more, without capitals or a final s."""
    words = re.findall(r"[^\W\d_²³]{2,}", text.lower())
    return {word.removesuffix("s") for word in words}


def asked_unit(question: str) -> str:
    """The unit that the last sentence asks for, as in "how many dozen" or "in square feet"."""
    last_sentence = re.split(r"\. +(?=[A-Z])", question[-MAX_LENGTH:])[-1]
    asked = ASKED_UNIT.search(last_sentence)
    return asked[1] if asked else ""


def changes_value(words: str, question: str = "") -> bool:
    """Whether any word is one that cannot be ignored, other than the unit that is asked for."""
    found = " ".join(word[0] for word in CHANGES_VALUE.finditer(words))
    return not stems(found) <= stems(asked_unit(question))


def without_words(text: str, question: str, allowed: str) -> str:
    """`She earns 18 in 2 days` as `18`, if its words are ours or among those allowed.

    If any is not, they all stay, and the text equals no value.
    """
    known = stems(f"{FILLER} {UNIT_NAMES} {allowed}")
    lead_in = LEAD_IN.match(text)
    if lead_in and stems(lead_in[0]) <= known and not changes_value(lead_in[0]):
        text = text[lead_in.end() :]

    # A number that only repeats the question, as the 2 of "in 2 days" does, is no second answer.
    for phrase in CIRCUMSTANCE.finditer(text):
        is_quoted = re.search(rf"(?<![\d.,]){re.escape(phrase[1])}\b", question)
        shorter = text.replace(phrase[0], "", 1)
        if is_quoted and MATHEMATICS.search(shorter):
            text = shorter

    # "and" and "or" part a list, so a hedge has too many items.
    text = re.sub(r",? (?:and|or)\b", " & ", text)
    words = " ".join(WORD.findall(text))
    opening = " ".join(WORD.findall(MATHEMATICS.split(text)[0]))
    is_harmless = stems(words) <= known and not changes_value(words, question)
    if is_harmless and not changes_value(opening) and MATHEMATICS.search(text):
        text = WORD.sub("", text)
    return LOOSE_ENDS.sub("", text.replace("&", ",", 0)).replace("&", ",").lstrip(", ")


def units_agree(given: str, wanted: str) -> bool:
    """A unit may go unsaid, but two that are said must be the same, on each side of a "per"."""
    for ours, theirs in zip(units_of(given), units_of(wanted)):
        if ours and theirs and ours != theirs:
            return False
    return True


def units_of(text: str) -> list[set[tuple[str, str]]]:
    """The known units before any "per", and those after it, each with its power."""
    sides = []
    for side in re.split(r"\b(?:per|an?|each|every|in|for|after)\b", text.lower(), maxsplit=1):
        named = re.findall(r"(?<![\\a-z])([a-z]+?)s?\b(?<![²³])()|(?<![\\a-z])([a-z]+?)s?([²³])", side)
        sides.append({(UNITS[a or c], b or d) for a, b, c, d in named if (a or c) in UNITS})
    return sides


# ---- 4. Work out its value ----

Value = Fraction | float  # exact, until a root or a letter comes in

TOKEN = re.compile(r"[0-9]*\.?[0-9]+|\\?[a-z]{3,}|\\pi|\S")  # xy is two letters, but xyz a word
MIXED_NUMBER = re.compile(r"(?<![\d.^])(\d+) ?(\\frac\{\d+\}\{\d+\}| \d+/\d+)")
LETTER = re.compile(r"[A-Za-z]|\\(?:infty|alpha|beta|gamma|theta|lambda|phi|omega)")
FACTOR_START = re.compile(r"[A-Za-z(\[\\]")  # as in 2x or 2(1+3). 5{7} prints as 57, so no {.
CLOSING = {"(": ")", "[": "]", "{": "}"}
CONSTANTS = {r"\pi": math.pi, "e": math.e}


def value_of(expression: str) -> Value | None:
    """The value of a plain or LaTeX expression, or None if it has no finite, real value.

    `eval` would run whatever it was given, and hang on 9**9**9. Instead the tokens go on a stack,
    and each function below takes its own part off the top.
    """
    tokens = TOKEN.findall(MIXED_NUMBER.sub(r"(\1+\2)", expression))
    stack = ["", *reversed(tokens)]  # "" marks the end
    try:
        value = take_sum(stack)
        return value if stack == [""] and math.isfinite(value) else None
    except (ValueError, IndexError, ArithmeticError, RecursionError):  # malformed, 1/0 or too large
        return None


def take_sum(stack: list[str]) -> Value:
    value = take_product(stack)
    while stack[-1] in ("+", "-"):
        value += take_product(stack)  # which reads the sign too
    return value


def take_product(stack: list[str]) -> Value:
    value = take_power(stack)
    while stack[-1] in ("*", "/") or FACTOR_START.match(stack[-1]):
        sign = stack.pop() if stack[-1] in ("*", "/") else "*"
        factor = take_power(stack)
        value = value * factor if sign == "*" else value / factor
    return value


def take_power(stack: list[str]) -> Value:
    """An operand with its sign and its exponent: -2^2 is -4, and 2^3^2 is 2^9."""
    if stack[-1] in ("+", "-"):
        sign = 1 if stack.pop() == "+" else -1
        return sign * take_power(stack)

    base = take_operand(stack)
    if stack[-1] != "^":
        return base
    stack.pop()
    exponent = take_power(stack)

    # Judge a power's size before computing it: 9^9^9 has 370 million digits.
    bits = max(part.bit_length() for part in base.as_integer_ratio())
    if bits * abs(float(exponent)) > MAX_BITS or (base < 0 and exponent % 1):
        raise ValueError("the power is too large, or not real")
    return base**exponent


def take_operand(stack: list[str]) -> Value:
    token = stack.pop()
    if token in CLOSING:
        value = take_sum(stack)
        if stack.pop() != CLOSING[token]:
            raise ValueError("the brackets do not pair up")
        return value
    if token == r"\frac":
        numerator = take_operand(stack)
        return numerator / take_operand(stack)
    if token == r"\sqrt":
        degree = take_operand(stack) if stack[-1] == "[" else 2  # \sqrt[3]{8}
        return math.pow(take_operand(stack), 1 / degree)
    if token in CONSTANTS:
        return CONSTANTS[token]
    if LETTER.fullmatch(token):
        # A letter stands for a fixed, arbitrary number, so 2k+2 and 2+2k agree with no algebra.
        return Random(token).uniform(1, 2)
    return Fraction(token)


# ---- 5. Compare it with the reference ----

ASKS_FOR_LIST = re.compile(r"(?i)\bcommas?\b|\b(?:find|list|enter) all\b")
ASKS_FOR_FORM = re.compile(r"(?i)decimal|fraction|mixed|percent|scientific")
TUPLE = re.compile(r"(?P<factor>[^(\[]*)(?P<opening>[(\[])(?P<entries>.*,.*)(?P<closing>[)\]])")
NAME = re.compile(
    rf"""
    (?: {LETTER.pattern} | [A-Z]{{2}} | m?\\angle [ ]? [A-Z]* )    # x, AB or \angle B,
    (?: _\w | _\{{\w+\}} )? (?: \^\{{-1\}} )? (?: \( [^()]* \) )?  # perhaps as in x_1 or f(2)
    | \( [a-z] (?: ,[ ]?[a-z] )+ \)                                # or (x, y)
    """,
    re.VERBOSE,
)
NUMBER = r"(?:[0-9]*\.?[0-9]+)"
PLAIN_VALUE = re.compile(
    rf"""
    [({{]? [-+]?
    (?: (?: \d+[ ] )? {NUMBER} (?: / -?{NUMBER} )?                 # 2.5, 5/2 or 2 1/2
      | \d* [ ]? \\frac \{{ -?{NUMBER} \}} \{{ -?{NUMBER} \}}      # the same in LaTeX
      | {NUMBER} \*10\^ \{{? [-+]?\d+ \}}?                         # scientific notation
    ) [)}}]?
    """,
    re.VERBOSE,
)
BASE = re.compile(r"(?<=\d)_\{?\d+\}?$")  # the _7 of 31_7


def is_correct(text: str, reference: str, question: str = "") -> bool:
    """For GSM8K and MATH: the answer says what the reference says, however it is written."""
    statement = statement_in(text, question)
    if says(statement, reference, question):
        return True

    # It may also be said more than once, as in `So 9 * 2 = 18. \boxed{18}`.
    sentences = [part for part in re.split(r"\. |\n", statement[: MAX_LENGTH + 1]) if is_filled(part)]
    is_repeated = len(sentences) > 1 and len(statement) <= MAX_LENGTH
    return is_repeated and all(says(sentence, reference, question) for sentence in sentences)


def gives_integer(text: str, question: str = "") -> bool:
    """Whether the answer is a whole number, such as 18 or -3.0."""
    given = without_words(respell(statement_in(text, question)), question, allowed=question)
    return re.fullmatch(r"-?[0-9]+(\.0+)?", given) is not None


def statement_in(text: str, question: str) -> str:
    """The answer, with whatever stands beside its box in the block: that has to be read too."""
    answer = find_answer(text, question)
    block = last_block(before_end(text))
    if answer and "box" in block and respell(replace_boxes(block, ""), MARKUP).strip(", "):
        return replace_boxes(block, " {}")
    return answer


def says(statement: str, reference: str, question: str) -> bool:
    # 6,250 is one number, unless a list is wanted.
    if ASKS_FOR_LIST.search(question):
        reference = as_list(reference)
    reference = respell(reference)
    wanted = without_words(reference, question, allowed=reference)
    statement = respell(as_list(statement) if re.search("[,;]", wanted) else statement)

    # A reference that names what it counts, as `9 apples` does, rules out the question's pears.
    counted = stems(" ".join(WORD.findall(reference))) - stems(f"{FILLER} {UNIT_NAMES}")
    names_a_thing = bool(counted) and MATHEMATICS.search(reference)
    given = without_words(statement, question, allowed=reference if names_a_thing else question)

    wanted_units = reference if any(units_of(reference)) else respell(asked_unit(question))
    return units_agree(statement, wanted_units) and equivalent(given, wanted, question)


def as_list(text: str) -> str:
    """`6,250` as `6, 250`, unless something else parts the items, as in `6,250 and 7`."""
    if re.search(r", |;|\band\b|\bor\b", text):
        return text
    return re.sub(r"(?<=\d),(?=\d)", ", ", text)


def items_of(text: str) -> list[str]:
    r"""The items of a list, set or union. A comma in brackets parts nothing. 2\pm1 is two items."""
    text = re.sub(r"^(?:\w ?= ?)?\\\{(.*)\\\}$", r"\1", text.strip())
    items = [""]
    depth = 0
    for token in re.findall(r"\\cup|.", text):
        depth += token in ("(", "[", "{")
        depth -= token in (")", "]", "}")
        if depth == 0 and token in (",", ";", r"\cup"):
            items.append("")
        else:
            items[-1] += token

    both_signs = []
    for item in items:
        signs = "+-" if item.count(r"\pm") == 1 else "+"
        both_signs += [item.replace(r"\pm", sign).strip() if len(signs) == 2 else item.strip() for sign in signs]
    return both_signs


def equivalent(given: str, reference: str, question: str) -> bool:
    """Compare from the outside in: lists, then equations, then tuples, and then values."""
    items = items_of(given)
    wanted_items = items_of(reference)
    if len(wanted_items) == 1 and TUPLE.fullmatch(reference):
        items = as_point(items, question)
    if len(items) != len(wanted_items):
        return False

    # Answers parted by semicolons fill blanks, in order. Any other list may come in any order.
    for wanted in wanted_items:
        candidates = items[:1] if ";" in reference else items
        matches = [item for item in candidates if same_equation(item, wanted, question)]
        if not matches:
            return False
        items.remove(matches[0])
    return True


def as_point(items: list[str], question: str) -> list[str]:
    """`y = 4, x = 9` as `(9,4)`: in the order of the question's `(x, y)`, or of the alphabet."""
    coordinates = dict(re.findall(r"(?m)^([a-z]) ?=(.*)", "\n".join(items)))
    if len(items) == 1 or len(coordinates) != len(items):
        return items

    order = sorted(coordinates)
    for bracketed in re.findall(r"\(([a-z, ]+)\)", question):
        names = re.findall("[a-z]+", bracketed)
        if sorted(names) == sorted(order):
            order = names
    return ["(" + ",".join(coordinates[name] for name in order) + ")"]


def as_interval(text: str) -> str:
    r"""`8 >= x > 2` as `x=(2,8]`, and `x > 2` as `x=(2,\infty)`. Other text stays as it is."""
    parts = re.split(r" ?([<>]=?) ?", text)  # sides and signs by turns
    if ">" in text and "<" not in text:
        parts = [part.replace(">", "<") for part in reversed(parts)]
    if len(parts) == 3 and LETTER.fullmatch(parts[0]):
        parts = [r"-\infty", "<", *parts]
    elif len(parts) == 3 and LETTER.fullmatch(parts[2]):
        parts = [*parts, "<", r"\infty"]
    if len(parts) != 5 or not LETTER.fullmatch(parts[2]) or ">" in "".join(parts):
        return "".join(parts)

    low, low_sign, letter, high_sign, high = parts
    opening = "[" if low_sign == "<=" else "("
    closing = "]" if high_sign == "<=" else ")"
    return f"{letter}={opening}{low},{high}{closing}"


def sides_of(text: str) -> list[str]:
    """The sides of an equation, with any name first. A true approximation at its end is dropped."""
    exact, _, rounded = text.strip().rpartition("≈")
    value = value_of(exact.rpartition("=")[2])
    if value is not None and re.fullmatch(rf" ?-?{NUMBER}", rounded):
        is_close = abs(float(value) - float(rounded)) < last_place(rounded)
        text = exact if is_close else text

    sides = [side.strip() for side in re.split("(?<![<>!])[=≈]", as_interval(text.strip()))]
    if NAME.fullmatch(sides[-1]) and not NAME.fullmatch(sides[0]):
        sides.reverse()
    return sides


def same_equation(given: str, reference: str, question: str) -> bool:
    sides = sides_of(given)
    wanted = sides_of(reference)

    # Two equations must agree side by side, facing either way.
    if len(wanted) > 1 and not NAME.fullmatch(wanted[0]):
        return any(same_entries(way, wanted, question) for way in (sides, sides[::-1]))

    # `x = 5` answers `5`, and the other way round. So does `a + b = 5`, if that was asked for.
    if len(sides) > 1 and len(wanted) > 1 and NAME.fullmatch(sides[0]):
        if not same_text(sides.pop(0), wanted[0]):
            return False
    elif len(sides) > 1 and is_named(sides[0], question):
        sides.pop(0)

    # What is left is working, whose every step must be true, and then the result.
    *steps, result = sides
    is_true = all(same_value(step, result) for step in steps)
    return is_true and same_result(result, wanted[-1], question)


def is_named(side: str, question: str) -> bool:
    """Whether it is a name such as `x`, or a formula that stands alone in the question."""
    if NAME.fullmatch(side):
        return True
    is_quoted = any(same_text(side, formula) for formula in formulas_of(question))
    return is_quoted and not isinstance(value_of(side), Fraction)


def same_entries(given: list[str], wanted: list[str], question: str) -> bool:
    pairs = zip(given, wanted)
    return len(given) == len(wanted) and all(same_result(*pair, question) for pair in pairs)


def same_result(given: str, reference: str, question: str) -> bool:
    # Tuples and intervals need the same brackets, and the same entries in order.
    ours = TUPLE.fullmatch(given)
    theirs = TUPLE.fullmatch(reference)
    if ours and theirs:
        if ours.group("opening", "closing") != theirs.group("opening", "closing"):
            return False
        return same_entries(entries_of(ours), entries_of(theirs), question)

    # A number's base may go unsaid.
    if "_" not in given or ("_" not in reference and "base" in question):
        given = BASE.sub("", given)
        reference = BASE.sub("", reference)

    if same_text(given, reference):
        return True
    return same_value(given, reference) and is_finished(given, reference, question)


def entries_of(match: re.Match[str]) -> list[str]:
    """A tuple's entries, each times any factor in front: `2(1, 3)` has 2 and 6."""
    entries = items_of(match["entries"])
    if not match["factor"].strip():
        return entries
    products = [f"{match['factor']}({entry})" for entry in entries]
    values = [value_of(product) for product in products]
    return [str(v) if isinstance(v, Fraction) else p for v, p in zip(values, products)]


def same_text(given: str, reference: str) -> bool:
    """Such as two words, or two sines. Spaces mean nothing, and (C) is C."""
    needless = r"(?<!\d) | (?!\d)|(?<![\w)}])\((\w)\)|(?<=[_^])\{(\w)\}"
    given, reference = (re.sub(needless, r"\1\2", text) for text in (given, reference))
    is_word = given.isalpha()
    return given != "" and (given.lower() == reference.lower() if is_word else given == reference)


def same_value(given: str, reference: str) -> bool:
    value = value_of(given)
    wanted = value_of(reference)
    if value is None or wanted is None:
        return False

    # A decimal of nine digits or more has been rounded, and past 14 its digits are a float's noise.
    tolerance: Value = 0
    if re.fullmatch(r"-?\d*\.\d+", reference) and len(Decimal(reference).as_tuple().digits) >= 9:
        tolerance = last_place(reference) / 2
        if tolerance < 0.001:
            tolerance = max(tolerance, abs(float(wanted)) * 1e-14)
    elif isinstance(value, float) or isinstance(wanted, float):  # from a root or a letter
        tolerance = abs(float(wanted)) * 1e-13
    return abs(value - wanted) <= tolerance


def last_place(decimal: str) -> Fraction:
    """What its last digit is worth: 1/100 for 9.90."""
    return Fraction(1, 10 ** len(decimal.partition(".")[2]))


def is_finished(given: str, reference: str, question: str) -> bool:
    r"""Whether the work is done: 37*43 is no answer for 1591, nor \sqrt{242} for 11\sqrt2."""
    if is_plain(reference) and not is_plain(given):
        return False
    if count_terms(given) > count_terms(reference):
        return False

    # A formula of the question that has the right value was there to be rewritten.
    if is_in_lowest_terms(given) and not ASKS_FOR_FORM.search(question):
        return True
    ours = numbers_of(given)
    theirs = numbers_of(reference)
    for formula in formulas_of(question.replace("=", "$")):
        asked = numbers_of(formula)
        if ours != theirs != asked and asked <= ours and same_value(formula, reference):
            return False
    return True


def is_plain(text: str) -> bool:
    return PLAIN_VALUE.fullmatch(re.sub(r"(?<!\d) | (?!\d)", "", text)) is not None


def is_in_lowest_terms(text: str) -> bool:
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    is_fraction = "/" in text or "frac" in text
    return is_plain(text) and (not is_fraction or math.gcd(*numbers[-2:]) == 1)


def count_terms(text: str) -> int:
    return 1 + len(re.findall(r"[\w)}] ?[-+]", text))  # 4 - x has two, but -4 has one


def numbers_of(text: str) -> Counter[Fraction]:
    return Counter(Fraction(number) for number in re.findall(NUMBER, text))


def formulas_of(question: str) -> list[str]:
    """What stands between a question's words: `Add 2 to $x^2$.` has `2` and `x^2`."""
    formulas = []
    for piece in re.split(r"\$|\\[()\[\]]|[.?,:]\s|[?\n]", question[-8 * MAX_LENGTH :]):
        formulas += WORD.split(respell(piece))
    return [formula.strip() for formula in formulas]


# ---- References in users' files ----

BOX_COMMAND = re.compile(r"\\(?:boxed|fbox)(?![a-z])")
ONLY_A_BOX = re.compile(r"(?:The (?:final )?answer is)?[:$ ]*□[$. ]*")
ALTERNATIVE = r"\b(?i:n?or|maybe|perhaps|possibly|otherwise|alternatively)\b"
WORKING_BETWEEN_BOXES = re.compile(
    rf"""
      (?: \.[ ]+ | \n ) (?=[A-Z]) (?! {ALTERNATIVE} )                  # a new sentence
    | ^ [\s$]* (?: = | \\implies | \\Rightarrow | but ) [\s$\\]* $     # the next step
    | ^ [\s$,;]* (?: so | thus | hence | therefore ) \b (?! .* {ALTERNATIVE} )
    """,
    re.VERBOSE,
)


def reference_in(solution: str) -> str:
    """A worked solution stands for what it ends up boxing. Any other text is left as it is."""
    if not BOX_COMMAND.search(solution):
        return solution
    boxes = find_boxes(solution)
    if not boxes or not boxes[-1].is_closed or BOX_COMMAND.search(solution, boxes[-1].end):
        raise ValueError(rf"the last \boxed of {solution!r:.60} needs a pair of braces")

    last = boxes[-1]
    outside = solution[: last.start] + "□" + solution[last.end :]
    if ONLY_A_BOX.fullmatch(outside) and solution.startswith(r"\boxed{", last.start):
        return solution

    # With a box for each root, the reference is a list, as far back as a step of working.
    listed = [on_one_line(last.content)]
    for box, following in zip(boxes[-2::-1], boxes[::-1]):
        if WORKING_BETWEEN_BOXES.search(solution[box.end : following.start]):
            break
        listed.insert(0, on_one_line(box.content))
    if all(says(listed[-1], other, "") for other in listed[:-1]):
        return last.content
    return ", ".join(listed)


def as_number(reference: str, question: str = "") -> str | None:
    """`$1,250` or `9 (apples)` as the bare number, or None if it is not one plain number."""
    result = re.split(r"(?i)answer(?: is|:)", reference)[-1]
    result = re.sub(r"(?<=[a-z]) and (?=[a-z])", " ", result)  # 9 boys and girls
    result = respell(re.sub(E_NOTATION, lambda number: f"{Decimal(number[0]):f}", result))
    number = without_words(result, question="", allowed=result) if not question else without_words(result, question, allowed=result)
    is_alone = len(re.findall(r"[0-9./]*[0-9]", result)) == 1
    return number if is_alone and re.fullmatch(r"[-+]?[0-9]*[./]?[0-9]+", number) else None


# ---- The puzzles ----

BARE_ARITHMETIC = re.compile(r"[-+*/()0-9]*")
EXPRESSION_LEAD_IN = re.compile(r".*(?::|\b(?:is|be|use|get|have|[Ss]o)\b,?)")  # The expression is
CLAIM = re.compile(r"(?:=|,? (?:which )?(?:is|gives|makes)\b) ?(?:-?[\d.]+)?$")  # = 22
ROW_LABEL = re.compile(
    r"""
      \b r(?:ow)? [ ]? \d \b               # Row 1
    | ^ [ ]* \d [.)] [ ]                   # the 1. of a numbered list
    | ^ (?! \d [ ]? \d ) [^:\n]* :         # a heading
    | \b 4[x×]4 \b | \b 16 [ -] digit      # the prompt's own words
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)


def find_expression(text: str) -> str:
    """Countdown's answer, without what it claims to equal: `3 x 5 = 15` gives `3 * 5`."""
    answer = find_answer(text)
    if BARE_ARITHMETIC.fullmatch(answer):
        return answer if len(answer) <= MAX_LENGTH else ""

    answer = respell(answer, MARKUP).replace("¤", "")
    if changes_value(answer):
        return ""
    answer = EXPRESSION_LEAD_IN.sub("", CLAIM.sub("", answer))
    answer = re.sub(r"^[\w ]*=", "", answer)  # 22 = 3*5+7

    # Any working must be true. The unwritten plus of 4\frac{6}{2} is no operation of the game.
    expression, *steps = answer.replace("x", "*").split("=")
    if MIXED_NUMBER.search(expression) or not all(same_value(step, expression) for step in steps):
        return ""
    return expression.strip()


def numbers_in(expression: str) -> list[str]:
    """Its whole numbers, and anything else that is not + - * / or a bracket, such as a ^."""
    expression = expression.replace(r"\frac{", "{")  # A fraction is only a division.
    return re.findall(r"[0-9]+|[^-+*/()\[\]{} ]", expression)


def find_digits(text: str) -> str:
    """Sudoku's answer: all its digits, however they are laid out, but not those of labels."""
    answer = find_answer(text)
    if not answer.isalnum():  # A space or a sign sets a label off.
        answer = ROW_LABEL.sub("", answer)
    return re.sub("[^0-9]+", "", answer)
