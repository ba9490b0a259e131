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
    r"\in": "=",
}


def usual_symbol(match: re.Match[str]) -> str:
    symbol = match[0]
    return SYMBOLS.get(symbol, symbol)


LATEX_COMMA = re.compile(r",\\!\s*|\{,\}")  # 1,\!250 and 1{,}250

LAYOUT = re.compile(
    r"""
      (\\\\)                                # the end of a matrix's row, which has to stay
    | \\ (?: left | right | displaystyle    # sizes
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
    | (?<=\d) [ ] [mgL] $                       # or metres, grams or litres at the very end
    """,
    re.VERBOSE,
)

FONT = re.compile(
    rf"""
    \\ (?: text\w* | mbox | math[bir]\w | operatorname | boxed ) [ ]*
    \{{ ({BALANCED}) \}}?    # what is set in that font; the closing brace may be missing
    """,
    re.VERBOSE,
)

UNIT_SIGN = re.compile(
    r"""
      (?: \^ [ ]* \{ [ ]* \\circ [ ]* \} | \^ [ ]* \\circ | ° )    # degrees...
      (?: [ ]* [CF]\b )?                                           # ...maybe of temperature
    | \\? [$%€£¥`]                                                 # currency, per cent, backticks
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
      ^ [A-Za-z ,]* [Aa]nswer (?:[ ]is)? :? [ ]*    # "So the answer is"
    | ^ [ ]+                                        # spaces at the start
    | (?<=[ ]) [ ]+                                 # each space after the first of a run
    | (?<![ .>]) [ .>]+ $                           # a full stop, or a tag's remains, at the end
    """,
    re.VERBOSE,
)


# ---- Numbers ----

THOUSANDS_SEPARATOR = re.compile(
    r"""
    (?<=\d) [, ] (?= \d{3} (?!\d) )    # between a digit and exactly three more
    (?! [^(\[]* [)\]] )                # but not inside brackets: (12,102) is an interval
    """,
    re.VERBOSE,
)

NUMBER_WORD = re.compile(r"(?<=\d) (thousand|million|billion)")
POWERS_OF_TEN = {"thousand": "*10^3", "million": "*10^6", "billion": "*10^9"}


def power_of_ten(match: re.Match[str]) -> str:
    return POWERS_OF_TEN[match[1]]


BARE_FUNCTION = re.compile(
    r"""
    (?<![\\a-z])                                          # typed without its backslash,
    (sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln) (?![a-z])    # and not part of a longer word
    """,
    re.VERBOSE,
)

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
    \\begin \{ [pb]matrix \}
    (.*?)                       # the entries
    (?: \\\\ [ ]* )?            # the last row need not say that it ends
    \\end \{ .matrix \}
    """,
    re.VERBOSE,
)


def matrix_as_tuple(match: re.Match[str]) -> str:
    entries = re.split(r"&|\\\\", match[1])
    return "(" + ",".join(entries) + ")"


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

# The order matters: each pattern counts on the spelling that those above it leave.
REWRITES: list[tuple[re.Pattern[str], Replacement]] = [
    (SYMBOL, usual_symbol),  # 2×3 -> 2*3
    (LATEX_COMMA, ","),  # 1{,}250 -> 1,250
    (LAYOUT, r"\1 "),  # 2\,x -> 2 x
    (ONE_LETTER_UNIT, " units"),  # 6\text{ m} -> 6 units
    (FONT, r" \1"),  # \textbf{east} -> east
    (UNIT_SIGN, ""),  # 90^\circ -> 90
    (TAG_OR_BOLD, r"\1"),  # **18** -> 18
    (PADDING, ""),  # The answer is 18. -> 18
    (THOUSANDS_SEPARATOR, ""),  # 1,250 -> 1250
    (NUMBER_WORD, power_of_ten),  # 2 million -> 2*10^6
    (BARE_FUNCTION, r"\\\1"),  # sqrt(2) -> \sqrt(2)
    (FRACTION, r"\\frac{\1\2}{\3\4}"),  # \frac34 -> \frac{3}{4}
    (MIXED_NUMBER, r"(\1+\2)"),  # 2\frac{1}{2} -> (2+\frac{1}{2})
    (MATRIX, matrix_as_tuple),  # \begin{pmatrix}1&2\end{pmatrix} -> (1,2)
    (SET, r"\1"),  # \{1,4\} -> 1,4
    (PLUS_OR_MINUS, r"\1+\2, \1-\2"),  # 2\pm1 -> 2+1, 2-1
]


def respell(answer: str) -> str:
    """Apply every rewrite in turn."""
    for pattern, replacement in REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return answer
