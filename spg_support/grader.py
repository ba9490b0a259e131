r"""From a model's text to a verdict.

    the text                  ...</reasoning> <answer> \boxed{1{,}250 \text{ cm}} </answer>
    1. find the answer        1{,}250 \text{ cm}
    2. respell it             1250 cm
    3. drop harmless words    1250
    4. work out its value     Fraction(1250)
    5. compare it with the reference, which has been through steps 2 to 4 as well

RL learns whatever is paid, so we never guess: what we cannot read is wrong. Model text is data.
It is parsed within limits, and never run. docs/tasks.md has examples of each rule.
"""

import math
import re
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from random import Random

MAX_LENGTH = 500  # A longer answer is wrong, so that no text can keep the grader busy.
MAX_BITS = 1024  # A power that might be larger is not computed.

# ---- 1. Find the answer ----

END = re.compile(r"<\|(?:endoftext|eot_id)\|>")  # LLaDA's EOS, and its end of turn
RESTART = re.compile(r"(?s)</answer>(?=(?:(?!</answer>).)*<reasoning>)")  # the nearest such tag
OPENING_TAG = re.compile(r"(?i)<answer>(?!\s*$)")  # At the very end, it means to close.
DAMAGED_CLOSING_TAG = re.compile(r"(?i)</|<\W{0,3}answer|\[?[/\\]answer")
BOX_OPENING = re.compile(r"(?:(?:\\\.?)?boxed|\\fbox)\s*\{")  # The backslash is often damaged.
BOX_WITHOUT_BRACES = re.compile(r"\\boxed *([-(\d](?: [-+*/] |\\[a-z]|[^\s$\\])*)(?<![,.])")


def before_end(text: str) -> str:
    """The part of a model's text that counts: up to where it says it is done, or starts again."""
    text = END.split(text)[0]
    restart = RESTART.search(text)
    return text[: restart.end()] if restart else text


def last_block(text: str) -> str:
    """What the last <answer> block holds, whether it is closed well, badly or not at all."""
    *before, block = OPENING_TAG.split(before_end(text))
    if not before:
        return ""
    if "</answer>" in block:
        return block.partition("</answer>")[0].strip()
    return DAMAGED_CLOSING_TAG.split(block)[0].strip()


def split_at_boxes(text: str) -> list[str]:
    r"""What is outside a box and what is inside, by turns: `x \boxed{1}.` has `x `, `1` and `.`."""
    text = BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", text)
    parts = []
    position = 0
    for opening in BOX_OPENING.finditer(text):
        if opening.start() >= position:  # It is not inside the box before it.
            content, length = read_box(text[opening.end() : opening.end() + MAX_LENGTH + 1])
            parts += [text[position : opening.start()], content]
            position = opening.end() + length
    return [*parts, text[position:]]


def read_box(rest: str) -> tuple[str, int]:
    """A box's content, and how much it takes up of the text that follows its opening brace."""
    depth = 1
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()], brace.end()

    # LLaDA often forgets the last brace. Such a box ends with its line.
    line = re.findall(r"\s*.*", rest)[0]
    return line, len(line)


def boxes_in(text: str) -> list[str]:
    """What each box holds, on one line, and without a second box or a stray backslash."""
    boxes = [" ".join(box.split()).rstrip("\\") for box in split_at_boxes(text)[1::2]]
    return [re.sub(r"^\\boxed\{(.*)\}$", r"\1", box) for box in boxes]


def find_answer(text: str) -> str:
    r"""The \boxed{} of the last <answer> block, or else its text. With no block, the last box.

    Different boxes in a block are a list. With no answer, or one that is taken back, it is "".
    """
    block = last_block(text)
    if not block:
        boxes = boxes_in(before_end(text))
        return boxes[-1] if boxes else ""

    boxes = [box for box in boxes_in(block) if box]
    if not boxes:
        return "".join(split_at_boxes(block)[::2]).strip()
    if not any(with_what_touches(block, question="")):
        return ""
    return boxes[0] if len(set(boxes)) == 1 else ", ".join(boxes)


def has_box(text: str) -> bool:
    """Whether the reply has a box that is not empty."""
    return any(is_filled(box) for box in boxes_in(before_end(text)))


def has_answer(text: str) -> bool:
    """Whether the reply gives an answer, right or wrong, in a block or a box."""
    return is_filled(last_block(text)) or has_box(text)


def is_filled(text: str) -> bool:
    """Markup and punctuation alone say nothing."""
    return respell(text[:MAX_LENGTH], MARKUP).strip("{}\\,… ") != ""


# ---- 2. Respell it ----

# The known units, each with its other names. A name of two letters or more may also take an s.
UNIT_NAMES = """
    dollar=usd cent euro yen percent degree radian calorie joule volt watt kwh am pm
    second=sec=s minute=min hour=hr=h day week month year cup pint quart gallon=gal acre
    millimeter=mm centimeter=centimetre=cm meter=metre=m kilometer=kilometre=km milligram=mg
    inch=inche foot=feet=ft yard=yd mile=mi gram=g kilogram=kg ounce=oz pound=lb ton
    milliliter=millilitre=ml liter=litre=L square=sq cubic
"""
UNITS = {name: names for names in UNIT_NAMES.split() for name in names.split("=")}
CURRENCIES = {"$": "dollars", "€": "euros", "£": "pounds", "¥": "yen"}

# Each symbol's usual spelling, and its others. The sign for a unit becomes a word.
SPELLINGS = {
    "-": "− –",
    "*": r"× · \times \cdot",
    "/": r"÷ \div",
    "=": r"∈ \in equals",
    "<=": r"≤ \le \leq",
    ">=": r"≥ \ge \geq",
    "≈": r"\approx",
    "^2": "²",
    r"\frac": r"\dfrac \tfrac",
    r"\sqrt": "√ sqrt",
    r"\pi ": "π pi",
    r"\infty ": "∞",
    "±": r"\pm",
    "∪": r"\cup",
    " percent ": r"% \%",
    " degrees ": "°",
    " cents ": "¢",
    " miles per hour ": "mph",
}
USUAL = {other: usual for usual, others in SPELLINGS.items() for other in others.split()}

FONT = r"\\(?:text[a-z]*|mbox|math[a-z]+|operatorname|boxed) *"
LAYOUT = r"""(?x)
      (\\\\)                                        # The end of a matrix's row has to stay.
    | \\ (?: left | right | [Bb]igg?[lr]? | displaystyle | q?quad ) (?![a-z])
    | \\ [,;:!`\s()\[\]]                            # LaTeX's spaces, and the \( \) round a formula
    | [\s`] | ~ (?! ~.*~~ )                         # other spaces, but ~~18~~ is struck out
    | <(?! s> | del> | su[bp]> ) [a-z]+>            # a stray tag, unless it strikes out or raises
    | </[a-z]*>?
"""
THOUSANDS = r"""(?x)
    (?<![\d.]) (?<!\d,) [1-9]\d{0,2}                # up to three digits,
    (?: [, ]\d{3} )+ (?! \d | ,\d )                 # then only groups of three,
    (?! [^(\[]* [)\]] )                             # but not in brackets: (12,102) is an interval
"""
E_NOTATION = r"(?<![\w.^/{])(?<![\w)}][-+])(\d*\.?\d+)[eE]\+?(-?\d{1,3})\b"  # but not e^2-2e+1

# Patterns, and what takes their place. Each counts on the spelling that those above it leave.
MARKUP: list[tuple] = [
    (r"\{,\}|,\\! *", ","),  # 1{,}250 -> 1,250
    (LAYOUT, r"\1 "),  # 2\,x -> 2 x
    (r"\^ *(?:\\circ|\{ *\\circ *\})", "°"),  # 90^\circ -> 90°
    (r"(?<![\w)*])\*\*([^*]+)\*\*", r"\1"),  # **18** -> 18, but 2**3**4 stays
    (FONT + r"\{([^{}]*)(?:\}|$)", r" \1"),  # \text{east} -> east
    (FONT, " "),  # \mathbf{\frac{1}{2}} -> {\frac{1}{2}}
    (r"\\?[A-Za-z]+|\\%|.", lambda symbol: USUAL.get(symbol[0], symbol[0])),  # 2×3 -> 2*3
    (r"(?<!\\)\$([^$]*)(?<!\\)\$", r" \1 "),  # $x$ -> x
    (r" +", " "),
    (r"\.\.\.", "…"),  # 0.3... is not 0.3
    (r"^ |[ .>]+$", ""),  # a full stop, or what is left of a tag
    (r"\{([^{}]*)\\over(?![a-z])([^{}]*)\}", r"\\frac{\1}{\2}"),  # {3\over4} -> \frac{3}{4}
    (r"\\frac ?(\d)", r"\\frac{\1}"),  # \frac34 -> \frac{3}4
    (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),  # \frac{3}4 -> \frac{3}{4}
]

# These read a meaning into the text, which Countdown must not do.
MEANING: list[tuple] = [
    (r"^#+ ?| ?,$", ""),  # #### 18, -> 18
    (r"^(?=.*([$€£¥]))", lambda sign: f"{CURRENCIES[sign[1]]}: "),  # -$7 -> dollars: -$7
    (r"\\?[$€£¥] ?", ""),
    (r"(?<=\d) \(((?:[A-Za-z /.'])+(?:-[a-z]{3,})*\^?[23]?)\)$", r" \1"),  # 9 (kg) -> 9 kg
    (THOUSANDS, lambda number: re.sub("[, ]", "", number[0])),  # 1,250 -> 1250
    (E_NOTATION, r"\1*10^{\2}"),  # 4.5e33 -> 4.5*10^{33}
    (r"(?i)(?<=\d)(?::00)? ?([ap])\.?m$", r" \1m"),  # 4:00 p.m -> 4 pm
    (r"(?<=\d)(?=(?:[ckm]m|kg|ml|ft|[a-z]{4,})\b)", " "),  # 6kg -> 6 kg, but 6xy stays
    (r"(?<= )in(?=$|\^)", "inches"),  # 6 in -> 6 inches, but "6 in all" stays
    (r"(?<=\d)/(?=[a-z]{3})", " per "),  # 23/hour -> 23 per hour
    (r"\bnegative (?=\d)", "-"),
    (r"(?<![\\a-z])(sin|cos|tan|cot|log|ln)\b", r"\\\1"),  # log 2 -> \log 2, which is no prose
    (r"\b[Aa] (?=[a-z]{3})", "an "),  # This a is no variable.
    (r"\\begin\{[pb]matrix\}", "("),  # A matrix becomes a tuple,
    (r"(?:\\\\ ?)?\\end\{[pb]matrix\}", ")"),
    (r"\\begin\{array\}\{[lcr]*\}|\\end\{array\}", ""),  # An array has brackets already.
    (r"\\\\", ","),
    ("&", ",&,"),  # in which each & is an entry, to keep the shape.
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
    the final correct answer result value number total is are was be so thus therefore hence
    he she it they we there has have of in for an per each every about approximately exactly unit
    will altogether
"""

# Numbers, scales, operations, comparisons, denials and doubts. None of them may be ignored.
SCALE = "dozen|grand|lakh|crore|(?:hundred|thousand|[a-z]{1,6}illion)(?:th)?"
CHANGES_VALUE = re.compile(
    rf"""(?<!\\) \b (?:
      zero | one | two | three | four | five | six | seven | eight | nine | ten | eleven | twelve
    | [a-z]{{3,5}}teen(?:th)? | (?:twen|thir|for|fif|six|seven|eigh|nine)t(?:y|ieth) | infinity
    | half | halve | third | quarter | (?:four|fif|six|seven|eigh|nin|ten|eleven|twelf)th
    | {SCALE} | pair | couple | gross | (?<=^[ ])score | plus | minus | negative | times | twice
    | thrice | (?:doubl|tripl|quadrupl|halv)ed? | (?:co)?sine | logarithm | mod(?:ulo)?
    | add(?:ed)? | subtract(?:ed)? | multipl(?:y|ied|e) | divided? | (?:in|de)creased | reduced
    | squared | square$ | cubed | root | power | factorial | reciprocal | opposite | inverse
    | than | more | less | fewer | (?:great|high|low|larg|small|bigg)er | least | most | between
    | (?<!left[ ])over | under | above | below | beyond | within | up[ ]to | upward | exceed(?:ing)?
    | max(?:imum)? | minimum | almost | nearly | unlike | unequal | different
    | (?: before | after | square | cube | (?<!total[ ])of ) [ ]$         # just before the value
    | no | not | nor | neither | never | none | cannot | [a-z]{{2,6}}n['’]t | except | without | but
    | wrong | incorrect | false | instead | maybe | perhaps | possibly | might | if | unless | or
    ) s? (?![a-z])""",
    re.VERBOSE | re.IGNORECASE,
)
WORD = r"[^\W\d_]+(?:[-'’][^\W\d_]+)*"
SENTENCE = re.compile(
    rf"""
    (?P<lead> (?: (?=[^ ][^ =]) {WORD} (?: [ ]?[:=] | , | [ ][a-z][ ]is )? [ ] )*
              (?! [+*/^] | -[ ] ) | )                  # `The value of x is`, but not before `+ 2`
    (?P<value> .*? )
    (?P<tail> (?: (?<=[\d)}}\]]) | (?<=\\pi) ) (?= ,?[ ] )    # after a number, words such as cm^2/s
              (?: (?: [.,]?[ ] | / ) {WORD} (?: \^?[23] | \^\{{[23]\}} )? )+ \.? | )
    """,
    re.VERBOSE,
)
VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]")  # a letter that is no part of a command
ASKS_FOR_UNIT = re.compile(
    r"(?:\b[Hh]ow many|\bnumber of|\b[Ii]n(?= (?:\w{3,}s|feet|[ck]m|kg|square|cubic)\b))"
    r" ((?:square |cubic )?\w+(?: per \w+)?)"
)


def stems(text: str) -> list[str]:
    """The words, without capitals or a final s. A single letter stays as it is: M is not m."""
    words = [word.lower() if len(word) > 1 else word for word in re.findall(WORD, text)]
    return [word.removesuffix("s") if len(word) > 2 else word for word in words]


ALWAYS_HARMLESS = set(stems(FILLER + UNIT_NAMES))


def asking_sentence(question: str) -> str:
    """The sentence that asks, with any instructions after it. The stop of `Mr.` ends none."""
    sentences = re.split(r"(?<!\b(?:Mr|Ms|Dr|St))(?<!Mrs)\. +(?=[A-Z])", question[-MAX_LENGTH:])
    asking = [number for number, sentence in enumerate(sentences) if "?" in sentence]
    return ". ".join(sentences[max(asking, default=-1) :])


def asked_unit(question: str) -> str:
    """The unit that the question asks for, as in "how many dozen" or "in square feet"."""
    asked = ASKS_FOR_UNIT.search(asking_sentence(question))
    return asked[1] if asked else ""


def changes_value(text: str, unit: str = "") -> bool:
    """Whether it has a word that may not be ignored, other than the unit that is asked for."""
    found = " ".join(CHANGES_VALUE.findall(text))
    return not set(stems(found)) <= set(stems(unit))


def without_words(text: str, allowed: str, unit: str) -> tuple[str, str]:
    """`She runs 5 km a day` as `5`, and the words that went: those harmless or among `allowed`."""
    sentence = SENTENCE.fullmatch(text)
    assert sentence is not None  # Any line will do as a value.
    lead, value, tail = sentence.groups()

    # Words that the problem supplies go only beside a number: `Ann Tom` does not answer `Tom`.
    harmless = set(ALWAYS_HARMLESS)
    if re.search(r"\d", value):
        prose = re.findall(r"(?<!\S)\(?[^\W\d_][\w'’-]{2,}", allowed)  # not $xyz$, or \sin
        harmless |= set(stems(" ".join(prose))) - {"and"}

    lead_words = stems(re.sub(" [a-z] is ", " ", lead))
    if changes_value(lead) or not harmless.issuperset(lead_words):
        value, lead = lead + value, ""

    # After a formula in letters, the h of `r^2 h` is one more letter, and no unit.
    is_formula = VARIABLE.search(value.rpartition("=")[2])
    if is_formula or changes_value(tail, unit) or not harmless.issuperset(stems(tail)):
        value, tail = value + tail, ""
    return value.lstrip(" =≈"), lead + tail


def units_in(words: str) -> list[str]:
    """The known units in their order, under one name each: `ft^2` has those of `square feet`."""
    words = re.sub(r"([a-z]+)\^?\{?2", r"square \1", words)
    words = re.sub(r"([a-z]+)\^?\{?3", r"cubic \1", words)
    return [UNITS[word] for word in stems(words) if word in UNITS]


# One box holds one guess, so the sentence round it is no way to cheat, and we read little of it.
# In these patterns □ stands for the box, and ¶ for the end of a line.
RELATIONS = [(r"=>|\\equiv", "="), (r"\\not ?=|=?/=", "≠")]
WORD_BEFORE = re.compile(rf"\b(?!m(?:ax|in)imum of){WORD}(?: of| to)?(?=[ ¶]*□)")
WORD_AFTER = re.compile(rf"(?i)□[ ¶,(]*(?:or|(?:{SCALE})s?)(?![\w-])")
UNIT = rf"(?i:{'|'.join(UNITS)})s?(?:\^?\{{?[23]\}}?)?(?![\w-])"  # cm^2
NEXT_UNIT = re.compile(rf"□( ?{UNIT}(?:(?:/| per | an? | ){UNIT})*)(?<![Ss]quare)")  # km an hour
NO_FORMULA = re.compile(
    r"""
      [^-+*/^<>=≈≠±|!~□.,\w\\ ()\[\]{}] | [.,] (?! [\d□] | [^a-z(]*\) )    # a sign of prose
    | \(? (?<![\\\w]) (?: [^\W\d_][\w.'’]*[^\W\d_] | [aAI] (?=[ ][□a-z]) )             # a word
    | (?<=□) [ ] \( (?=\d)                                                 # a remark: (16 digits)
    | \\ (?: \\ | therefore | implies | \w+arrow | end ) | ≈ (?=[ ]?□)                 # a step ends
    """,
    re.VERBOSE,
)
WHOLE_SIDE = re.compile(r"(?:(.*(?<![<>!])=) ?|[][(){} ]*)□(?: ?(\(?[=≈].*)|[][(){} ]*)")  # 9*2 = □


def with_what_touches(block: str, question: str) -> tuple[str, str]:
    r"""`9*2 = \boxed{18} km` as `9*2 =` and `18 km`. Both are "" for `\boxed{18} + 1`."""
    *gaps, after = split_at_boxes(block)[::2]
    boxes = boxes_in(block)

    # Several boxes are read with all that stands between them, unless they only repeat themselves.
    before = "".join(gaps)
    boxed = max(boxes, key=len)  # Some may be empty.
    do_differ = len(set(boxes) - {""}) > 1
    is_list = len(boxes) > 1 and gaps[-1].strip() in (",", ";", "and")
    if do_differ or is_list:
        before, boxed = gaps[0], boxes[0]
        for gap, box in zip(gaps[1:], boxes[1:]):
            boxed += f" {gap.strip() or ','} {box}"

    # Only the box's two neighbours can change its value.
    sides = [re.sub(r"\\?\$|□", "", side) for side in (before[-200:], after[:200])]
    near = respell("□".join(sides).replace("\n", "¶"), MARKUP + RELATIONS)
    words = WORD_BEFORE.findall(near) + WORD_AFTER.findall(near)

    # A unit ends the box's formula. That formula may only be an equation, with the box as one side.
    unit = "".join(NEXT_UNIT.findall(near))
    pieces = NO_FORMULA.split(NEXT_UNIT.sub("□¶", near))
    equation = WHOLE_SIDE.fullmatch("".join(piece for piece in pieces if "□" in piece))
    if not equation or changes_value(" ".join(words), asked_unit(question)):
        return "", ""
    left, right = equation.groups(default="")
    return left, f" {boxed} {unit}{right}"


# ---- 4. Work out its value ----

Value = Fraction | float  # exact, until a root or π comes in

NUMBER = r"[0-9]*\.?[0-9]+"
TOKEN = re.compile(rf"{NUMBER}|\\?[a-z]{{3,}}|\\pi|\S")  # xy is two letters, but xyz is a word.
MIXED_NUMBER = re.compile(r"(?<![\d.^])(\d+)[ ]?(\\frac\{\d+\}\{\d+\}|[ ]\d+/\d+)")
LETTER = re.compile(r"[A-Za-z]|\\(?:infty|alpha|beta|gamma|theta|lambda|phi|omega)")
FACTOR_START = re.compile(r"[A-Za-z(\[\\]")  # 2x and 2(1+3) are products, but 5{7} prints as 57.
CLOSING = {"(": ")", "[": "]", "{": "}"}
CONSTANTS = {r"\pi": math.pi, "e": math.e}


def value_of(expression: str) -> Value | None:
    """The value of a plain or LaTeX expression, or None if it has no finite, real value.

    `eval` would run whatever it was given, and hang on 9**9**9. Instead the tokens go on a stack,
    and each function below takes its own part off the top.
    """
    tokens = TOKEN.findall(MIXED_NUMBER.sub(r"(\1+\2)", expression))
    stack = ["", *reversed(tokens)]  # "" marks the end.
    try:
        value = take_sum(stack)
        return value if stack == [""] and math.isfinite(value) else None
    except (ValueError, ArithmeticError, RecursionError):  # malformed, 1/0, too large or too deep
        return None


def take_sum(stack: list[str]) -> Value:
    value = take_product(stack)
    while stack[-1] in ("+", "-"):
        sign = stack.pop()
        term = take_product(stack)
        value = value + term if sign == "+" else value - term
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
    if bits * math.fabs(exponent) > MAX_BITS or (base < 0 and exponent % 1):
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

    # A letter stands for a fixed, arbitrary number, so 2k+2 and 2+2k agree with no algebra.
    if LETTER.fullmatch(token):
        return Fraction(Random(token).randrange(50_000, 65_000), 49_999)  # Its powers stay small.
    return Fraction(token)


# ---- 5. Compare it with the reference ----

ASKS_FOR_LIST = re.compile(r"(?i)\bcommas?\b|\b(?:find|list|enter) all\b")
ASKS_FOR_SCALE = {"percent": r"(?i)per ?cent|what %", "cent": r"(?i)\bcents?\b"}
ASKS_FOR_RATE = re.compile(r"(?is)(?!.*how m(?:any|uch)).*\b(?:rates?\b|chance|odds|probab|likel)")
ASKS_FOR_FORM = re.compile(r"(?i)decimal|fraction|mixed|percent|scientific")
FORMULA_EDGE = re.compile(r"[$=?\n]|\\[()\[\]]|[.,:]\s|(?<!\S)[A-Za-z]{2,}\b")
TUPLE = re.compile(r"([(\[])(.*,.*)([)\]])")
DEGREES = re.compile(rf"^(-?{NUMBER}) degrees$")
BASE = re.compile(r"(?<=\d)_\{?\d+\}?$")  # the _7 of 31_7
NEEDLESS_SPACE = re.compile(r"(?<!\d) | (?!\d)")  # any but that of 2 1/2
NAME = re.compile(
    rf"""
      (?: {LETTER.pattern} | [A-Z]{{2}} ) (?: \( [^()]* \) )?                # x, AB or f(2)
    | [A-Za-z]+ _ (?: \w | \{{ [\w ]+ \}} [ ]? [a-z]? )                      # x_1 or proj_b a
    | m? \\angle [ ]? [A-Z]*  |  \( [a-z] (?: ,[ ]?[a-z] )+ \)               # (x, y)
    """,
    re.VERBOSE,
)
PLAIN_VALUE = re.compile(
    rf"""
    [({{]? [-+]? (?: {NUMBER} (?: \*10\^ \{{? [-+]?\d+ \}}? )?               # 2.5 or 2.5*10^3
                   | \d+ / -?\d+ | \\frac \{{-?\d+\}} \{{-?\d+\}}            # a single fraction
                   | {MIXED_NUMBER.pattern} ) [)}}]?
    """,
    re.VERBOSE,
)
BRACKETS_TO_EXPAND = re.compile(r"\)[ *]*[(^]")


def is_correct(text: str, reference: str, question: str = "") -> bool:
    """For GSM8K and MATH: the answer says what the reference says, however it is written."""
    return says(statement_in(text, question), reference, question)


def gives_integer(text: str, question: str = "") -> bool:
    """Whether the answer is a whole number, such as 18 or -3.0."""
    statement = respell(statement_in(text, question))
    given, _ = without_words(statement, question, asked_unit(question))
    return re.fullmatch(r"-?[0-9]+(\.0+)?", given) is not None


def statement_in(text: str, question: str, reads_left: bool = False) -> str:
    r"""The answer, with what touches its box. `\boxed{18}. Actually it is 20` states nothing."""
    block = last_block(text)
    if not any(boxes_in(block)):
        return find_answer(text)
    left, statement = with_what_touches(block, question)

    # A number after the box may only repeat one of its equation's, or of the question's.
    *_, last_box, after = split_at_boxes(block)
    new = signed_numbers(after) - signed_numbers(f"{question} {left} {statement}")
    new -= {value_of(respell(last_box))}
    return "" if new else f"{left if reads_left else ''}{statement}"


def signed_numbers(prose: str) -> set[Decimal]:
    """`-$1,250 or 7-2` has -1250, 7 and 2."""
    bare = re.sub(r"\{?,\}?(?=\d{3})|\\?\$|\\[dt]?frac\{", "", prose).replace("−", "-")
    return {Decimal(number) for number in re.findall(rf"(?:(?<![\w)}}])-)?{NUMBER}", bare)}


def says(statement: str, reference: str, question: str) -> bool:
    """Whether the statement has the reference's value, and no unit that differs."""
    unit = asked_unit(question)

    # 6,250 is one number, unless a list is wanted.
    reference = respell(as_list(reference) if ASKS_FOR_LIST.search(question) else reference)
    wanted, wanted_words = without_words(reference, reference, unit)
    statement = respell(as_list(statement) if len(items_of(wanted)) > 1 else statement)

    # Answers parted by semicolons fill blanks, in order, and each has its own unit.
    blanks = reference.split(";")
    if len(blanks) > 1:
        fills = statement.split(";") if ";" in statement else items_of(statement)
        if len(fills) != len(blanks) or (" or " in statement and " or " not in reference):
            return False
        return all(says(fill, blank, question) for fill, blank in zip(fills, blanks))

    # A reference that names what it counts, as `9 apples` does, rules out the question's pears.
    is_named = not ALWAYS_HARMLESS.issuperset(stems(wanted_words))
    given, words = without_words(statement, reference if is_named else question, unit)

    # These two are scales as well as units, so they may be ignored only where they are asked for.
    asking = f"{asking_sentence(question)} {reference}"
    if ASKS_FOR_RATE.match(asking) and (value_of(wanted) or 0) > 1:  # A chance of 0.5 is not 0.5%.
        asking += " percent"
    for scale, request in ASKS_FOR_SCALE.items():
        if scale in stems(words) and not re.search(request, asking):
            return False

    # A unit may go unsaid. If not, it is the reference's, or else it starts as the question's
    # does: `21 miles a week` answers "how many miles".
    units = units_in(words)
    if is_named or units_in(wanted_words):
        is_same_unit = units in ([], units_in(wanted_words))
    else:
        is_same_unit = all(ours == asked for ours, asked in zip(units, units_in(unit)))
    return is_same_unit and same_items(given, wanted, question)


def as_list(text: str) -> str:
    """`6,250` as `6, 250`, unless something else parts the items, as in `6,250 and 7`."""
    if re.search(r", |;|\band\b|\bor\b", text):
        return text
    return re.sub(r"(?<=\d),(?=\d)", ", ", text)


def items_of(text: str) -> list[str]:
    """The items of a list, a set or a union. A comma in brackets parts nothing, and 2±1 is two."""
    text = re.sub(r"^(?:\w ?= ?)?\\\{(.*)\\\}$", r"\1", text)
    text = re.sub(r",? (?:and|or) ", ",", text)
    written = [""]
    depth = 0
    for symbol in text:
        depth += (symbol in "([{") - (symbol in ")]}")
        if depth == 0 and symbol in ",;∪":
            written.append("")
        else:
            written[-1] += symbol

    items = []
    for item in map(str.strip, written):
        has_both_signs = item.count("±") == 1
        items += [item.replace("±", "+"), item.replace("±", "-")] if has_both_signs else [item]
    return items


def same_items(given: str, reference: str, question: str) -> bool:
    """Compare from the outside in: lists, then equations, then tuples, and then values."""
    items = items_of(given)

    # A list may come in any order.
    for wanted in items_of(reference):
        matches = [item for item in items if same_equation(item, wanted, question)]
        if not matches:
            return False
        items.remove(matches[0])
    return not items


def sides_of(text: str) -> list[str]:
    """The sides of an equation, with any name first. A true approximation at its end is dropped."""
    exact, _, rounded = text.rpartition("≈")
    value = value_of(exact.rpartition("=")[2])
    if value is not None and re.fullmatch(rf" ?-?{NUMBER}", rounded) and rounds_to(value, rounded):
        text = exact

    text = re.sub(r"^([^<>]+)>(=?)([^<>]+)$", r"\3<\2\1", text)  # 13 > x is x < 13.
    sides = [side.strip() for side in re.split("(?<![<>!])[=≈]", text)]
    if NAME.fullmatch(sides[-1]) and not NAME.fullmatch(sides[0]):
        sides.reverse()
    return sides


def same_equation(given: str, reference: str, question: str) -> bool:
    sides = sides_of(given)
    wanted = sides_of(reference)

    # An equation such as `x + y = 5` must agree side by side.
    if len(wanted) > 1 and not NAME.fullmatch(wanted[0]):
        return same_entries(sides, wanted, question)

    # `x = 5` answers `5`, and the other way round, but it does not answer `y = 5`.
    if len(sides) > 1 and NAME.fullmatch(sides[0]):
        name = sides.pop(0)
        if len(wanted) > 1 and not same_text(name, wanted[0]):
            return False

    # What is left is working, whose every step must be true, and then the result.
    *steps, result = sides
    is_true = all(same_value(step, result) for step in steps)
    return is_true and same_result(result, wanted[-1], question)


def same_entries(given: list[str], wanted: list[str], question: str) -> bool:
    pairs = zip(given, wanted)
    return len(given) == len(wanted) and all(same_result(*pair, question) for pair in pairs)


def same_result(given: str, reference: str, question: str) -> bool:
    ours = TUPLE.fullmatch(given)
    theirs = TUPLE.fullmatch(reference)
    if ours and theirs and ours.group(1, 3) == theirs.group(1, 3):  # (2, 5] is not [2, 5].
        return same_entries(items_of(ours[2]), items_of(theirs[2]), question)

    # A number's degrees may go unsaid, and so may its base.
    given, reference = (DEGREES.sub(r"\1", angle) for angle in (given, reference))
    if "_" not in given:
        reference = BASE.sub("", reference)

    if same_text(given, reference):
        return True
    return same_value(given, reference) and is_finished(given, reference, question)


def same_text(given: str, reference: str) -> bool:
    """Such as two words, or two sines. Spaces mean nothing, and neither does a word's case."""
    wrapped = r"[({]([A-Za-z])[)}]|(?<=[_^])\{(\d)\}"  # (C) is C, and x^{2} is x^2.
    given = re.sub(wrapped, r"\1\2", NEEDLESS_SPACE.sub("", given))
    reference = re.sub(wrapped, r"\1\2", NEEDLESS_SPACE.sub("", reference))
    if given.isalpha() and (len(given) > 2 or given.lower() == "no"):  # but AB is not ab
        return given.lower() == reference.lower()
    return given == reference != ""


def same_value(given: str, reference: str) -> bool:
    value = value_of(given)
    wanted = value_of(reference)
    if value is None or wanted is None:
        return False

    # Past 14 digits, the decimals of a reference are the noise of a float.
    if is_rounded(reference):
        is_noise = re.search(r"\.\d{3}", reference) and math.isclose(value, wanted, rel_tol=1e-14)
        return bool(is_noise) or rounds_to(value, reference)
    if isinstance(value, float) or isinstance(wanted, float):  # from a root or π
        return math.isclose(value, wanted, rel_tol=1e-13)
    return value == wanted


def is_rounded(text: str) -> bool:
    """A decimal of nine digits or more, such as 0.666666667, stands for a longer one."""
    return bool(re.fullmatch(r"-?\d*\.\d+", text)) and len(Decimal(text).as_tuple().digits) >= 9


def rounds_to(value: Value, decimal: str) -> bool:
    places = len(decimal.partition(".")[2])
    return abs(Fraction(value) - Fraction(decimal)) <= Fraction(1, 2 * 10**places)


def is_finished(given: str, reference: str, question: str) -> bool:
    r"""Whether the work is done: 37*43 is no answer for 1591, nor \sqrt{242} for 11\sqrt2."""
    is_exact_form = is_rounded(reference) and isinstance(value_of(given), float)  # √2, or π
    if is_plain(reference) and not is_plain(given) and not is_exact_form:
        return False
    if count_terms(given) > count_terms(reference):
        return False
    if BRACKETS_TO_EXPAND.search(given) and "(" not in reference:
        return False

    # 1.8 and 9/5 leave nothing to work out, unless the question asks for another form.
    ours = numbers_of(given)
    is_simple = ours.total() == 1 or math.gcd(*map(int, ours.elements())) == 1
    if is_plain(given) and is_simple and not ASKS_FOR_FORM.search(question):
        return True

    # A formula of the question that has the right value was there to be rewritten, not copied.
    theirs = numbers_of(reference)
    for piece in FORMULA_EDGE.split(question[-8 * MAX_LENGTH :]):
        formula = respell(piece)
        asked = numbers_of(formula)
        if theirs not in (ours, asked) and asked <= ours and same_value(formula, reference):
            return False
    return True


def is_plain(text: str) -> bool:
    mixed = MIXED_NUMBER.search(text)
    if mixed and (value_of(mixed[2]) or 0) >= 1:  # 70 20/2 is a sum in disguise.
        return False
    return PLAIN_VALUE.fullmatch(NEEDLESS_SPACE.sub("", text)) is not None


def count_terms(text: str) -> int:
    return 1 + len(re.findall(r"[\w)}] ?[-+]", text))  # 4 - x has two, but -4 has one.


def numbers_of(text: str) -> Counter[Decimal]:
    return Counter(Decimal(number) for number in re.findall(NUMBER, text))


# ---- References in users' files ----

BOX_COMMAND = re.compile(r"\\(?:boxed|fbox)(?![a-z])")
ONLY_A_BOX = re.compile(r"(?:The (?:final )?answer is)?[:$ ]*□[$. ]*")
ALTERNATIVE = (
    r"\b(?i:n?or|maybe|perhaps|possibly|otherwise|alternatively|it[ ](?:could|may|might))\b"
)
WORKING_BETWEEN_BOXES = re.compile(
    rf"""
      (?: \.[ ]+ | \n ) (?=[A-Z]) (?! {ALTERNATIVE} ) | <answer>                   # a new sentence
    | ^ [\s$]* (?: = | \\implies | \\Rightarrow | but ) [\s$\\]* $                 # the next step
    | ^ [\s$,;]* (?: so | thus | hence | therefore ) \b (?! .* {ALTERNATIVE} )     # a conclusion
    """,
    re.VERBOSE,
)


def reference_in(solution: str) -> str:
    """A worked solution stands for what it ends up boxing. Any other text is left as it is."""
    if not BOX_COMMAND.search(solution):
        return solution
    parts = split_at_boxes(solution)
    is_unclosed = solution.endswith("{" + "".join(parts[-2:]))
    if is_unclosed or BOX_COMMAND.search(parts[-1]):
        raise ValueError(rf"the last \boxed of {solution!r:.60} needs a pair of braces")

    # A lone box is read as it is. It stays so, since a stored run's checksum covers its references.
    if ONLY_A_BOX.fullmatch("□".join(parts[::2])) and r"\boxed{" in solution:
        return solution

    # With a box for each root the reference is a list, which goes back to the last step of working.
    listed: list[str] = []
    for before, box in zip(parts[::2], boxes_in(solution)):
        if WORKING_BETWEEN_BOXES.search(before):
            listed.clear()
        if box:
            listed.append(box)
    if all(says(listed[-1], box, question="") for box in listed[:-1]):  # It is only said again.
        return parts[-2].strip()
    return ", ".join(listed)


def as_number(reference: str, question: str = "") -> str | None:
    """`$1,250` or `9 (apples)` as the bare number, or None if it is not one plain number."""
    if len(reference) > MAX_LENGTH:
        return None
    result = re.sub(E_NOTATION, lambda number: f"{Decimal(number[0]):f}", reference)
    result = re.sub(r"(?<=[a-z]) and (?=[a-z])", " ", respell(result))  # 9 boys and girls
    number, _ = without_words(result, result, asked_unit(question))
    return number if re.fullmatch(r"[-+]?[0-9]*[./]?[0-9]+", number) else None


# ---- The puzzles ----

OPERATION = re.compile(r"\d[ )\]}]*[-+*/x({\\][^\d,=]{0,30}\d")  # two numbers, with a sign between
LEAD_IN = re.compile(r"[=:]|[a-z],|\b(?:is|be|use|get|have|[Ss]o)\b")  # "The expression is"
CLAIM = re.compile(
    r"(?<=[\d)}\]]) ?(?:\(?=|[,;]? (?:which|that|is|gives|makes|to get)\b).*"
)  # = 22
RESULT = re.compile(rf"(?:^|\b(?:is|gives|makes|get|to|us)) ?(-?{NUMBER})")
ROW_LABEL = re.compile(
    r"""
      \b r(?:ow)? [ ]? \d \b               # Row 1
    | ^ [ ]* \d [.)] [ ]                   # the 1. of a numbered list
    | ^ (?! \d [ ]? \d ) [^:\n]* :         # a heading
    | \b 4[x×]4 \b | \b 16 [ -] digit      # the prompt's own words
    """,
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)


def find_expression(text: str, question: str) -> tuple[str, list[str]]:
    """Countdown's answer, and the results that it claims: `So 3x5 = 15` has `3*5` and `15`."""
    statement = statement_in(text, question, reads_left=True)  # 3*5+7 = \boxed{22}
    answer = respell(re.sub(r"\\?\$", "", statement), MARKUP)
    start = OPERATION.search(answer)
    claim = CLAIM.search(answer, start.start() if start else 0)
    stated = answer[: claim.start()] if claim else answer
    expression = LEAD_IN.split(stated)[-1].strip().replace("x", "*")

    # The unwritten plus of 4\frac{6}{2} is no operation of the game, and any working must be true.
    if changes_value(answer) or "percent" in answer or MIXED_NUMBER.search(expression):
        return "", []
    results = re.findall(rf"(-?{NUMBER}) ?=", stated)
    for step in answer[len(stated) :].replace("x", "*").split("="):
        if not OPERATION.search(step):
            new = signed_numbers(step) - signed_numbers(question)
            results += [*RESULT.findall(step), *map(str, new)]
        elif not same_value(step, expression):
            return "", []
    return expression, results


def numbers_in(expression: str) -> list[str]:
    """Its whole numbers, and anything else that is not + - * / or a bracket, such as a ^."""
    expression = expression.replace(r"\frac{", "{")  # A fraction is only a division.
    return re.findall(r"[0-9]+|[^-+*/()\[\]{} ]", expression)


def find_digits(text: str) -> str:
    """Sudoku's answer: all its digits, however they are laid out, but not those of labels."""
    answer = find_answer(text)
    if not answer.isalnum():  # A space or a sign sets a label off.
        answer = ROW_LABEL.sub("", answer)
    return re.sub("[^0-9]", "", answer)
