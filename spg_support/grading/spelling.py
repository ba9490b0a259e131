r"""One spelling for the many ways to write an answer: `\$1{,}250.` and `**1250**` both become 1250.

Each pattern finds one kind of difference. REWRITES, at the end, says what takes its place. The
patterns that span several lines ignore white space, so in them a real space is written `[ ]`.
"""

import re
from collections.abc import Callable

# Text whose braces pair up. A pattern cannot count, so this one nests itself 8 deep.
BALANCED = r"(?:[^{}]|\{" * 8 + r"[^{}]*" + r"\})*" * 8


# ---- Symbols and markup ----

SYMBOL = re.compile(r"\\[a-z]+|[^ -~]")  # a LaTeX command, or a character outside ASCII
SYMBOLS = {
    "−": "-",
    "–": "-",
    "×": "*",
    "·": "*",
    "÷": "/",
    "²": "^2",
    "³": "^3",
    "π": r"\pi ",
    "√": r"\sqrt",
    "∞": r"\infty ",
    "±": r"\pm ",
    "∪": r"\cup ",
    r"\times": "*",
    r"\cdot": "*",
    r"\div": "/",
    r"\dfrac": r"\frac",
    r"\tfrac": r"\frac",
    r"\cfrac": r"\frac",
    r"\ast": "*",
    r"\in": "=",
    "∈": "=",
    "→": "=",
    r"\sim": r"\approx",
    r"\simeq": r"\approx",
    r"\langle": "(",
    r"\rangle": ")",
    "≈": r"\approx ",
    "≤": "<=",
    "≥": ">=",
    r"\le": "<=",
    r"\leq": "<=",
    r"\leqslant": "<=",
    r"\lt": "<",
    r"\ge": ">=",
    r"\geq": ">=",
    r"\geqslant": ">=",
    r"\gt": ">",
    r"\lbrace": r"\{",
    r"\rbrace": r"\}",
    r"\degree": "°",
}


def usual_symbol(match: re.Match[str]) -> str:
    symbol = match[0]
    return SYMBOLS.get(symbol, symbol)


LATEX_COMMA = re.compile(r",\\!\s*|\{,\}")  # 1,\!250 and 1{,}250

LAYOUT = re.compile(
    r"""
      (\\\\)                                # the end of a matrix's row, which has to stay
    | \\ (?: (?:left|right) \.? | [Bb]igg?[lr]?    # sizes
           | (?:display|text)style | rm | bf
           | q?quad | [,;:! ()\[\]] )       # LaTeX's spaces, and the \( \) round a formula
    | [~\s]                                 # any other space
    """,
    re.VERBOSE,
)

# A lone letter would be read as a variable, so a word is put in its place.
ONE_LETTER_UNIT = re.compile(
    r"""
      (?<=[\d}]) [ ]* \\(?:text|mbox|mathrm)    # a number, then in an upright font...
      \{ [ ]* [a-df-hj-zA-Z] \}                 # ...any letter but the constants e and i
    | (?<=\d) [ ] [mgLsh] (?:\^[23])? \.? $     # or a common unit at the very end
    """,
    re.VERBOSE,
)

# A short unit in brackets, as in 150 (g) or 12 (cm2). Of 60 (%), only the brackets are left by now.
BRACKETED_UNIT = re.compile(r"(?<=[\d}]) \( ?(?:[glLsh]|cc|(?:[cdk]?m|ft|in|yd)\^?[23]?)? ?\)$")

FONT = re.compile(
    rf"""
    \\ (?: text\w* | mbox | math[birs]\w | boldsymbol | underline | operatorname
         | boxed | fbox ) [ ]*
    \{{ ({BALANCED}) \}}?    # what is set in that font; the closing brace may be missing
    """,
    re.VERBOSE,
)

UNIT_SIGN = re.compile(
    r"""
      (?: \^ [ ]* \{ [ ]* \\circ [ ]* \} | \^ [ ]* \\circ | ° )    # degrees...
      (?: [ ]* [CF]\b )?                                           # ...maybe of temperature
    | \\? [$%€£¥¢`]                                                 # currency, per cent, backticks
    """,
    re.VERBOSE,
)

TAG_OR_BOLD = re.compile(
    r"""
      </? [a-z]+ >                   # a stray tag
    | </ [a-z]*                      # a closing tag that was cut short
    | (?<!\S) \*\* ([^*]+) \*\*      # Markdown's bold, but not the powers in 2**3**4
    """,
    re.VERBOSE,
)

PADDING = re.compile(
    r"""
      ^ [A-Za-z ,]* [Aa]nswer\b (?:[ ]is)? :? [ ]*  # "So the answer is"
    | ^ [ ]+                                        # spaces at the start
    | (?<=[ ]) [ ]+                                 # each space after the first of a run
    | (?<![ .>]) [ .>]+ $                           # a full stop, or a tag's remains, at the end
    """,
    re.VERBOSE,
)


# ---- Numbers ----

THOUSANDS = re.compile(
    r"""
    (?<! [\d.] ) (?<! \d, ) [1-9]\d{0,2}      # up to three digits...
    (?: [, ] \d{3} )+ (?! \d | ,\d )          # ...and then only groups of three
    (?! [^(\[]* [)\]] )                       # but not inside brackets: (12,102) is an interval
    """,
    re.VERBOSE,
)


def without_separators(match: re.Match[str]) -> str:
    return re.sub("[, ]", "", match[0])


# 2e-3 is a number, but not with spaces, as in 2e - 3, nor within a formula, as in e^2-2e+1.
E_NOTATION = re.compile(r"(?<![\w.^/{])(?<![\w)}][-+])(\d*\.\d+|\d+)[eE]([-+]?\d{1,3})\b(?!\^)")

ASKS_FOR_LIST = re.compile(r"\bcommas?\b|\b(?:find|list|enter) all\b", re.IGNORECASE)


def as_list(answer: str) -> str:
    """`6,250` as `6, 250`, unless something else parts the items, as in `6,250 and 7`."""
    if re.search(r", |\band\b|\bor\b", answer):
        return answer
    return re.sub(r"(?<=\d),(?=\d)", ", ", answer)


SCALES = {
    "dozen": "*12",
    "hundred": "*10^2",
    "thousand": "*10^3",
    "million": "*10^6",
    "billion": "*10^9",
    "trillion": "*10^12",
}
SCALE = re.compile(rf"(?<=\d)(?:[ -]?(?:{'|'.join(SCALES)})s?\b)+", re.IGNORECASE | re.ASCII)


def as_factors(match: re.Match[str]) -> str:
    words = re.findall("[a-z]+", match[0].lower())
    return "".join(SCALES[word.removesuffix("s")] for word in words)


# An operation in words counts only before a number: "5 times" is 5.
OPERATIONS = {
    "negative": "-",
    "minus": "-",
    "plus": "+",
    "times": "*",
    "multiplied by": "*",
    "divided by": "/",
    "equals": "=",
}
OPERATION = re.compile(rf"(?<!\\)\b({'|'.join(OPERATIONS)}) (?=[-\d(\\])", re.IGNORECASE | re.ASCII)


def as_sign(match: re.Match[str]) -> str:
    return OPERATIONS[match[1].lower()]


APPROXIMATION = re.compile(
    r"""
    ( (?: [\d})] | \\pi ) (?: [ ] [a-z]+ )? ) ,? [ ]*    # the exact value's end, and its unit
    (?: \( [ ]* (?: \\approx | approximately ) [^()]* \)
      | (?: \\approx | approximately ) [ ]* -? [\d.]+ (?: \\l?dots )? )
    """,
    re.VERBOSE,
)

# The half of the day becomes a subscript. Like a number's base, it may then go unsaid.
TIME = re.compile(r"(?<=\d)(?::00)? ?([ap])\.?m\b\.?|(?<=\d):00\b(?!:)", re.IGNORECASE)


def as_hour(match: re.Match[str]) -> str:
    return f"_{match[1].lower()}m" if match[1] else ""


BARE_FUNCTION = re.compile(
    r"""
    (?<![\\a-z])                                          # typed without its backslash,
    (sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln) (?![a-z])    # not part of a longer word,
    (?<! sec (?=$) )                                      # and not the unit of "60 sec"
    """,
    re.VERBOSE,
)

OVER = re.compile(rf"(?:\{{|^)({BALANCED}?)\\over(?![a-z])({BALANCED})(?:\}}|$)")

FRACTION = re.compile(
    rf"""
    \\frac
    [ ]* (?: (\d) | \{{ ({BALANCED}) \}} )    # the numerator: one digit, or text in braces
    [ ]* (?: (\d) | \{{ ([^{{}}]*) \}} )      # the denominator
    """,
    re.VERBOSE,
)

MIXED_NUMBER = re.compile(
    r"""
    (?<![\d.^]) (\d+) [ ]*                        # a whole number that is not an exponent
    ( \\frac \{\d+\} \{\d+\} | [ ] \d+/\d+ )      # then a fraction of whole numbers
    """,
    re.VERBOSE,
)


# ---- Collections: all become tuples or lists ----

MATRIX = re.compile(
    r"""
    (?: [(\[] [ ]* (?= \\begin \{ (?:array|matrix) ) )?    # these two lack their own brackets
    \\begin \{ (?: [pb]?matrix | array \} \{ [lcr]* ) \}
    (.*?)                       # the entries
    (?: \\\\ [ ]* )?            # the last row need not say that it ends
    \\end \{ (?: [pb]matrix \} | \w+ \} (?: [ ]* [)\]] )? )
    """,
    re.VERBOSE,
)


def matrix_as_tuple(match: re.Match[str]) -> str:
    """A tuple of rows. One row or one column is a vector, and so a tuple of its entries."""
    rows = [row.replace("&", ",") for row in match[1].split(r"\\")]
    if len(rows) > 1 and "&" in match[1]:
        rows = [f"({row})" for row in rows]
    return "(" + ",".join(rows) + ")"


SET = re.compile(
    r"""
    ^ (?: \w [ ]? = [ ]? )?    # perhaps a name, as in S =
    \\\{ (.*) \\\} $           # the members
    """,
    re.VERBOSE,
)

PLUS_OR_MINUS = re.compile(
    r"""
    (?<![^,])               # from the start of one item of a list...
    ([^,]*) \\pm ([^,]*)    # ...to its end
    """,
    re.VERBOSE,
)


# ---- The rewrites ----

Replacement = str | Callable[[re.Match[str]], str]
Rewrite = tuple[re.Pattern[str], Replacement]

# The order matters: each pattern counts on the spelling that those above it leave.
MARKUP: list[Rewrite] = [
    (SYMBOL, usual_symbol),  # 2×3 -> 2*3
    (LATEX_COMMA, ","),  # 1{,}250 -> 1,250
    (LAYOUT, r"\1 "),  # 2\,x -> 2 x
    (ONE_LETTER_UNIT, " units"),  # 6\text{ m} -> 6 units
    (FONT, r" \1"),  # \textbf{east} -> east
    (UNIT_SIGN, ""),  # 90^\circ -> 90
    (TAG_OR_BOLD, r"\1"),  # **18** -> 18
    (PADDING, ""),  # The answer is 18. -> 18
    (OPERATION, as_sign),  # negative 6 -> -6
    (OVER, r"\\frac{\1}{\2}"),  # {3\over4} -> \frac{3}{4}
    (FRACTION, r"\\frac{\1\2}{\3\4}"),  # \frac34 -> \frac{3}{4}
]

# These also read values into the text, which Countdown must not do.
REWRITES: list[Rewrite] = [
    *MARKUP,
    (BRACKETED_UNIT, " units"),  # 150 (g) -> 150 units
    (THOUSANDS, without_separators),  # 1,250 -> 1250
    (E_NOTATION, r"\1*10^\2"),  # 4.5e33 -> 4.5*10^33
    (SCALE, as_factors),  # 2 million -> 2*10^6
    (TIME, as_hour),  # 4:00 pm -> 4_pm
    (BARE_FUNCTION, r"\\\1"),  # sqrt(2) -> \sqrt(2)
    (APPROXIMATION, r"\1"),  # \sqrt2 \approx 1.41 -> \sqrt2
    (re.compile(r"\\approx"), "="),  # x \approx 5 -> x = 5
    (MIXED_NUMBER, r"(\1+\2)"),  # 2\frac{1}{2} -> (2+\frac{1}{2})
    (MATRIX, matrix_as_tuple),  # \begin{pmatrix}1&2\end{pmatrix} -> (1,2)
    (SET, r"\1"),  # \{1,4\} -> 1,4
    (PLUS_OR_MINUS, r"\1+\2, \1-\2"),  # 2\pm1 -> 2+1, 2-1
]


def respell(answer: str, rewrites: list[Rewrite] = REWRITES) -> str:
    """Apply every rewrite in turn."""
    for pattern, replacement in rewrites:
        answer = pattern.sub(replacement, answer)
    return answer
