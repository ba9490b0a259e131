"""From words and values to the value that they give. The text has been through spelling.py.

18 dollars                ->  18
She earns 18 in 2 days    ->  18, where the question speaks of the 2 days
17 or maybe 18            ->  17, 18, a list, which equals no single value
at least 18               ->  at least 18, which equals no value at all
"""

import re

from spg_support.grading.spelling import respell

# ---- Words and values ----

# A word of prose or a unit, as opposed to a product of variables such as `xy` or `2abc`.
WORD = r"""(?x:
    (?: (?<![^ ,.:])                                 # standing apart:
        (?: [A-Za-z] [a-zà-ÿ'’]{2,}                  # three letters or more,
          | [A-Za-z] (?:-[A-Za-z]|[A-Z]) [a-z]{2,}   # perhaps spelt as T-shirt or iPod is,
          | [A-Z] [\w&]{0,3} [A-Z\d] ['’]? s         # a plural of initials: DVDs, but not AB,
          | (?i: a[nst] | b[ey] | [dgnst]o | [hmw]e | i[fnst] | my | o[fn] | u[ps] )
          | [AaI] (?= [ ] [a-z]{3} ) )               # or the a of "52 a week"
      | (?<=\d)                                      # after a digit: 3-hour, 18 USD, 5th
        (?: -? [a-z]{4,} | -day | [ ] [A-Z]{3,} | st | nd | rd | th | m?in
          | [ ] [A-Z]{2} (?= [ ] [a-z]{3} ) )        # 3 TV sets
      | (?<![\\a-z])                                 # a short unit
        (?: [ckm]m | kg | m[iglL] | m/s | ft | yd | oz | lbs? | hrs? | sq | kWh? )
      | / [ ]? (?: [a-z]{3,} | hr | kg | lb )        # a rate: 23/hour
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

# The unit of "2 dollars and 7 cents" goes with the "and", so that the numbers stay together.
CONJUNCTION = re.compile(r",? (?:or|and) |(?<=\d) [a-z]{3,},? and (?=\d)", re.IGNORECASE)
BRACKETED = re.compile(r" \(([^()]*)\)")
MATHEMATICS = re.compile(r"[0-9\\]")  # a digit, or a LaTeX command


def between_words(text: str) -> list[str]:
    pieces = [piece.strip(" ,:;").rstrip(".?") for piece in PROSE.split(text)]
    return [piece for piece in pieces if piece]


def values_in(text: str) -> list[str]:
    """What stands between the words, if it is mathematics. `3 or 5` is one value, a list."""
    pieces = between_words(CONJUNCTION.sub(" , ", text))
    return [piece for piece in pieces if MATHEMATICS.search(piece)]


def unbracket_remark(match: re.Match[str]) -> str:
    """Brackets round words are punctuation: `18 (or 19)` is `18, or 19`."""
    is_remark = re.search(WORD, match[1]) or match[1].startswith("or ")
    return f", {match[1]} " if is_remark else match[0]


# ---- Words that take a value back ----

# A qualifier makes a bound or a denial of the value beside it, or does arithmetic on it.
QUALIFIER_BEFORE = r"""(?ix:
    \b (?: than (?: [ ]or[ ]equal[ ]to )? | at[ ](?:the[ ])?(?:least|most) | up[ ]to | between
         | (?<!left[ ]) over | under | above | below | beyond | exceed\w* | almost | nearly
         | except | anything[ ]but | half | twice | double | triple
         | (?: minimum | maximum | upwards | excess | half | third | quarter
             | root | square | cube | log | negative | opposite | reciprocal ) [ ]of
         | (?: not | cannot | never | [a-z]{2,6}n['’]t )    # "not equal to 18", but the 18 of
           (?: [ ] (?! is\b | are\b | was\b ) [a-z]+ ){0,2}    # "those not sold are 18" stands
    )
)"""
QUALIFIER_AFTER = r"""(?ix:
    (?: squared | cubed | factorial | doubled | tripled | halved | to[ ]the[ ]power | point[ ]\w+
      | halves | thirds | (?: four | fif | six | eigh | ten | hundred ) ths
      | [a-z]+ [ ]than (?= [ ]\d )
      | (?: [a-z]+ (?:\^\d)? ,?[ ] )?    # the rest may follow the value's unit
        (?: (?:or|and) [ ] (?: more | less | so | up\w* | above | below | [a-z]+er (?![ ]\w) )
          | and [ ] \w+ [ ] (?: half | thirds? | quarters? ) | below[ ]zero
          | (?: at[ ][a-z ]{0,9} )? (?: least | most | minimum | max\w* | plus | upwards ) (?=[ ]*$)
          | is [ ] (?: not | too | wrong | incorrect ) | isn['’]t )
    ) \b
)"""
BEFORE_VALUE = re.compile(rf"({QUALIFIER_BEFORE}):? (?:about |approximately )?(?!{WORD})")
AFTER_VALUE = re.compile(rf",? ({QUALIFIER_AFTER})")
MARK = "~"  # respell leaves no other


def mark_qualified(text: str) -> str:
    """`at least 18` as `at least ~18`. The mark stays with the value when the words are dropped."""
    text = AFTER_VALUE.sub(rf"{MARK} \1", text)
    return BEFORE_VALUE.sub(rf"\1 {MARK}", text)


ALTERNATIVE = r"""(?ix:
    \b (?: n?or | maybe | perhaps | possibly | otherwise | alternatively
         | (?: could | may | might ) (?: [ ]also )? [ ]be ) \b
)"""
HEDGE = re.compile(
    rf"""
      {ALTERNATIVE} ,? [ ] [-.\d\\(\[]                          # an alternative before a value,
    | [\d)\]}}] [,.]? (?: [ ] \w+ [,.]? )? [ ] {ALTERNATIVE}    # or after a value and its unit,
    | \d [ ] to [ ] \d                                          # or a range
    """,
    re.VERBOSE,
)


# ---- The value that a sentence gives ----

# A number that tells the circumstances, as the 2 in "18 in 2 days" does.
CIRCUMSTANCE = re.compile(
    r"\b(?:in|for|after|over|during|on|at|from|with|per|every|among) (?:the |all )?([\d.]+) [a-z]",
    re.IGNORECASE,
)

# Unlike "5 hours 6 minutes", a sentence opens with a word, or has two in a row.
SENTENCE = re.compile(rf"^{WORD}|{WORD},? {WORD}")


def without_prose(answer: str, question: str = "") -> str:
    """The value that the answer gives. Several make a list, which equals no single value."""
    marked = mark_qualified(BRACKETED.sub(unbracket_remark, answer))
    values = values_in(marked)

    is_hedge = HEDGE.search(marked) is not None
    if len(values) > 1 and not is_hedge:
        values = results_among(values, answer, question)
    result = ", ".join(values).lstrip("= ")  # \approx 6.4 has become = 6.4

    # A word such as "east" is its own answer. A bound keeps its words, and so does a hedge whose
    # other side is no value, so that they equal no value.
    if not result or MARK in result or (is_hedge and "," not in result):
        return answer
    return result


def results_among(values: list[str], answer: str, question: str) -> list[str]:
    """Set aside what the question supplied, then what only tells the circumstances."""
    circumstances = CIRCUMSTANCE.findall(answer)
    if circumstances or SENTENCE.search(answer):
        for known in (formulas_of(question), circumstances):
            new = [value for value in values if not is_among(value, known)]
            values = new or values  # the result may happen to be a known number

    # A calculation ends on its result, and a result may be said twice.
    if "=" in values[-1] or len(set(values)) == 1:
        return values[-1:]
    return values


def is_among(value: str, formulas: list[str]) -> bool:
    """Whether each item of the value is one of the formulas, or part of one."""
    known = " ".join(f"| {spaced(formula)} |" for formula in formulas)
    items = value.replace(MARK, "").split(",")
    return all(f" {spaced(item)} " in known for item in items if item.strip())


TOKEN = re.compile(r"\d*\.?\d+|\\[a-z]+|\S")
NEEDLESS_ZEROS = re.compile(r"\.0+\b|\b0(?=\.0*[1-9])")  # those of 18.00 and 0.5


def spaced(formula: str) -> str:
    """One space between symbols, so that 2 is part of `x + 2` but not of `12`."""
    return " ".join(TOKEN.findall(NEEDLESS_ZEROS.sub("", formula)))


# ---- What a question supplies ----

MAX_QUESTION = 4000  # characters. Only the end of a longer question is read.
FORMULA_EDGE = re.compile(r"\$|\\[()\[\]]|[.?] |\n")
COUNTS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def formulas_of(question: str) -> list[str]:
    """The numbers and formulas in a question: `Add two to $x^2$` has `2` and `x^2`."""
    question = question[-MAX_QUESTION:]
    words = re.findall("[a-z]+", question.lower())
    formulas = [str(COUNTS.index(word)) for word in words if word in COUNTS]
    for piece in FORMULA_EDGE.split(question):
        formulas += between_words(respell(piece).replace(" or ", " and "))
    return formulas
