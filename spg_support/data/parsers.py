"""From a row of a file, or the text after --ask, to a problem. A bad one raises, and says why."""

import math
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from spg_support.data.files import PlainRow, Row, reads
from spg_support.data.grids import BLANK, all_grids
from spg_support.grading.answers import DIGIT, find_answer, on_one_line, plain
from spg_support.grading.equivalence import equivalent
from spg_support.grading.spelling import BALANCED, E_NOTATION
from spg_support.task import Asking, Problem

# ---- Fields ----

PRINTED_LIST_OF_ONE = re.compile(r"""\[ ( '[^']*' | "[^"]*" ) \]""", re.VERBOSE)  # ['7']


def get(row: Row, *names: str) -> str:
    """The text of the field that goes by one of these names. A list comes as Python prints it."""
    name = name_in(row, names)
    return as_text(row, name, row[name], refused=(dict,))


def get_text(row: Row, *names: str) -> str:
    """Like `get`, for a field that must be text or a number."""
    value = field(row, *names)
    text = as_text(row, name_in(row, names), value, refused=(dict, list, bool))

    # Python prints 0.00001 as 1e-05, but a reference is kept in full.
    return f"{Decimal(text):f}" if isinstance(value, float) else text


def as_text(row: Row, name: str, value: Any, refused: tuple[type, ...]) -> str:
    spelling = row.spellings.get(name, name) if isinstance(row, PlainRow) else name
    text = "" if value is None else str(value).strip()
    if not text:
        raise ValueError(f"the field {spelling!r} is empty")
    if isinstance(value, refused) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"the field {spelling!r} is {text:.40}, not text or a number")
    return text


def field(row: Row, *names: str) -> Any:
    """The value of the field that goes by one of these names. A list of one value is that value."""
    value = row[name_in(row, names)]
    if isinstance(value, list) and len(value) == 1:
        return value[0]

    # A table holds a list as Python printed it: in quotes, with each backslash doubled.
    if isinstance(value, str) and PRINTED_LIST_OF_ONE.fullmatch(value.strip()):
        inside_quotes = value.strip()[2:-2]
        return inside_quotes.replace("\\\\", "\\")
    return value


def name_in(row: Row, names: tuple[str, ...]) -> str:
    """The first of these names that the row has. The first of all is the usual one."""
    for name in names:
        if name in row:
            return name
    raise KeyError(names[0])


# ---- What other programs do to a field ----

MONTH = "(?: jan | feb | mar | apr | may | jun | jul | aug | sep | oct | nov | dec )"
SPREADSHEET_VALUE = re.compile(
    rf"""
      \d+ (-|\.[ ]) {MONTH} (-\d+)? | {MONTH} - \d+         # 1/2 became 02-Jan or Jan-02...
    | ( \d\d? [-/.] \d\d? [-/.] \d{{4}}                     # ...or 1/2/2024...
      | \d{{4}} [-/] \d\d [-/] \d\d ) ( [ T] [\d:]+ )?      # ...or 2024-01-02
    | -? \d ([.,]\d+)? (?-i:E) [-+] \d\d+                   # a long number was rounded to 1E+06
    | \# [a-z/0]+ [?!] | \#?n/a | nan                       # a formula failed, or a cell was empty
    """,
    re.VERBOSE | re.IGNORECASE,
)

# Where semicolons part the cells, the marks may have swapped: 2,125 is a decimal, and 1.250 whole.
TWO_READINGS = re.compile(
    r"""
    [-+€ ]*
    ( [\d.]+ , \d+ | [1-9]\d?\d? \. \d{3} )
    ( [ ]? [$€£%] | [ ] [^\d]+ )?              # a unit
    """,
    re.VERBOSE,
)
DECIMAL_COMMA = re.compile(r"-?0,\d{3}")  # in any file, or 0,125 would be read as 125

# JSON reads the \f of \frac as a form feed. White space occurs in good text too, so it counts only
# before what looks like the rest of a LaTeX command.
LOST_BACKSLASH = re.compile(
    r"""
      [\x00-\x08\x0e-\x1f]    # any control character but white space
    | [\f\v] [a-z]
    | ( \t (imes|ext|extbf|heta|an|au|o|frac|riangle) | \r (ight|ightarrow|ho) | \n eq ) (?![a-z])
    """,
    re.VERBOSE,
)


def check_not_reformatted(text: str) -> None:
    if SPREADSHEET_VALUE.fullmatch(text):
        raise ValueError(
            f"{text!r:.60} looks like a value that a spreadsheet has changed; "
            "format the column as text, and enter it again in full"
        )


def check_decimal_mark(row: Row, text: str) -> None:
    has_semicolons = isinstance(row, PlainRow) and row.has_semicolons
    has_two_readings = has_semicolons and TWO_READINGS.fullmatch(text)
    if has_two_readings or DECIMAL_COMMA.fullmatch(text):
        raise ValueError(
            f"{text!r:.60} is ambiguous, as this file may have decimal commas; write a number as "
            "1250 or 2.5 (2.1250 if it has three decimals), and a list as 2, 5"
        )


def check_backslashes(value: Any) -> None:
    lost = LOST_BACKSLASH.search(value) if isinstance(value, str) else None
    if lost:
        character = f"U+{ord(lost[0][0]):04X}"
        raise ValueError(
            f"{value[lost.start() :][:30]!r} starts with the control character {character}; "
            r"remove it or, in JSON, write each backslash twice, as in \\frac"
        )


# ---- GSM8K and MATH ----

QUESTION = ("question", "problem", "input")
ANSWER = ("answer", "final_answer", "final answer", "solution", "target")
TOTALS = ("total", "totals", "grand total", "sum", "average")

BOX_OPENING = re.compile(r"\\(?:boxed|fbox)(?![a-z])\s*")
BOX_CONTENT = re.compile(rf"\{{({BALANCED})\}}|([0-9]+)")  # \boxed{12}, or \boxed 2
ONLY_A_BOX = re.compile(
    rf"(?: The [ ] (?:final[ ])? answer [ ] is )? [:$ ]* \\boxed \{{ {BALANCED} \}} [$. ]*",
    re.VERBOSE,
)

NUMBER = re.compile(r"[-+]?[0-9]*[./]?[0-9]+")  # 1250, -2.5 or 3/4
NUMBER_IN_TEXT = re.compile(
    r"""
    (?<! [\d^m] ) (?<! \^\{ ) \d+                      # not the 2 of cm^2 or cm2
    (?: (?: [,\s] | \{,\} | ,\\! | \\, ) \d{3} )*      # thousands
    (?: [./] \d+ )?
    """,
    re.VERBOSE | re.ASCII,
)
BEFORE_THE_RESULT = re.compile(r"answer(?: is|:)", re.IGNORECASE)
VARIABLE = re.compile("(?<![A-Za-z])[A-Za-z](?![A-Za-z])")
WORD = re.compile(r"(?<!\S)(?!and )[A-Za-z]{3,}\b")
WORD_THAT_CHANGES_A_NUMBER = re.compile(
    r"\b(dozen|hundred|thousand|[a-z]+illion|lakh|crore|half|a third|thirds|negative|minus)s?\b",
    re.IGNORECASE,
)


def parse_published(row: Row) -> Problem:
    """A row of a download, as it stands. The user cannot mend it, so an odd answer is kept."""
    if is_unanswered(row):
        return {}
    return {"question": get(row, *QUESTION), "answer": after_working(get(row, "answer"))}


@reads(*QUESTION, *ANSWER)
def parse_question(row: Row) -> Problem:
    """A question, with an answer of any kind."""
    if is_unanswered(row):
        return {}
    question = get_text(row, *QUESTION)
    if question.lower().rstrip(":") in TOTALS:
        raise ValueError(f"{question!r} is not a question; remove the table's row of totals")

    # SVAMP and ASDiv keep the story apart. Some copies have it in the question too.
    body = row.get("body")
    if isinstance(body, str) and body.strip() not in question:
        question = f"{body.strip()} {question}"

    # A solution that marks its result needs no `final_answer`. dict.get looks without using.
    solution = dict.get(row, "solution")
    is_marked = isinstance(solution, str) and ("####" in solution or BOX_OPENING.search(solution))
    names = ("answer", "solution") if is_marked else ANSWER

    written = get_text(row, *names)
    check_not_reformatted(written)
    answer = unboxed(after_working(written))

    # A copy of MATH's own file stands in for a failed download, so it too keeps its odd rows.
    is_published = str(dict.get(row, "unique_id")).startswith(("train/", "test/"))
    if not is_published:
        for value in (body, field(row, *QUESTION), field(row, *names)):
            check_backslashes(value)
        check_decimal_mark(row, written)
        check_gradable(answer)
    return {"question": question, "answer": answer}


@reads(*QUESTION, *ANSWER)
def parse_gsm8k(row: Row) -> Problem:
    """A question whose answer is one number."""
    problem = parse_question(row)
    if not problem:
        return {}

    answer = E_NOTATION.sub(lambda number: f"{Decimal(number[0]):f}", problem["answer"])
    number = plain(answer)
    if not NUMBER.fullmatch(number) or WORD_THAT_CHANGES_A_NUMBER.search(result_of(answer)):
        raise ValueError(f"the answer {answer!r:.60} is not a number such as 1250 or -2.5")
    check_one_number(answer)
    return {"question": problem["question"], "answer": number}


def is_unanswered(row: Row) -> bool:
    """MATH's published training file has a few rows without an answer."""
    return "unique_id" in row and field(row, *ANSWER) in ("", None)


def after_working(answer: str) -> str:
    """GSM8K's working comes before ####."""
    return answer.rpartition("####")[2].strip()


def unboxed(answer: str) -> str:
    """A worked solution stands for what it ends up boxing. Any other answer is left as it is."""
    pieces = BOX_OPENING.split(answer)
    if len(pieces) == 1 or ONLY_A_BOX.fullmatch(answer):
        return answer

    content = BOX_CONTENT.match(pieces[-1])
    if not content:
        raise ValueError(rf"the last \boxed of {answer!r:.60} needs a pair of braces")
    last = (content[1] or content[2] or "").strip()

    # With a box for each root, the grader reads a list that ends on the last box.
    as_graded = find_answer(answer)
    return as_graded if as_graded.endswith(", " + on_one_line(last)) else last


def result_of(answer: str) -> str:
    """What follows the last `answer is` or `Answer:`, if there is one."""
    return BEFORE_THE_RESULT.split(answer)[-1]


def check_one_number(answer: str) -> None:
    if len(NUMBER_IN_TEXT.findall(result_of(answer))) > 1:
        raise ValueError(
            f"the answer {answer!r:.60} has more than one number; "
            r"give the result alone, after ####, or in \boxed{}"
        )


def check_gradable(answer: str) -> None:
    """A reference that the grader misreads would make every right answer wrong."""
    is_sentence = len(WORD.findall(answer)) >= 3
    if is_sentence:
        check_one_number(answer)

    # Most answers of a large file differ only in digits and variables, so one check serves many.
    form = VARIABLE.sub("x", DIGIT.sub("1", answer))
    if not is_correct_against_itself(form) and not is_correct_against_itself(answer):
        raise ValueError(
            f"the answer {answer!r:.60} would not be graded correct against itself; "
            "it must be a short, complete result whose braces pair up"
        )


@lru_cache(maxsize=4096)
def is_correct_against_itself(answer: str) -> bool:
    reply = rf"<answer>\boxed{{{answer}}}</answer>"
    return equivalent(plain(find_answer(reply)), plain(on_one_line(answer)))


# ---- Countdown ----

NUMBERS_AND_TARGET = re.compile(
    r"""
    ( [0-9]+ (\.0+)? [ ] )+    # whole numbers, which a table may have stored as 7.0
    -? [0-9]+ (\.0+)?          # the target
    """,
    re.VERBOSE,
)

# A mark before three digits may group thousands, unless the same mark parts all the numbers.
THOUSANDS = re.compile(
    r"""
      ^ (?= .* \d ,  \d{3} \b ) .* [;\s]    # 1,250, 25, 4
    | ^ (?= .* \d \s \d{3} \b ) .* [;,]     # 1 250, 25, 4
    | \b 0\d\d \b                           # 1,000,25,4
    """,
    re.VERBOSE | re.DOTALL,
)


@reads("numbers", "nums", "input", "target", "output")
def parse_countdown(row: Row) -> Problem:
    """The numbers may be a list, or text such as `3,5,7`, `3 5 7` or `['3', '5', '7']`."""
    listed = get(row, "numbers", "nums", "input").strip("[]() ")
    target = get(row, "target", "output")
    check_not_reformatted(target)
    check_decimal_mark(row, target)
    if THOUSANDS.search(listed):
        raise ValueError(f"{listed!r:.60} is ambiguous; write 1000, 25, 4 with no thousands mark")

    numbers = re.split(r"[,;\s]+", re.sub("['\"]", "", listed))
    are_whole = NUMBERS_AND_TARGET.fullmatch(" ".join([*numbers, target]))
    if len(numbers) < 2 or not are_whole:
        expected = "two or more whole numbers and a whole target"
        raise ValueError(f"expected {expected}, not {listed!r:.60} and {target!r:.30}")
    return {"numbers": [whole(number) for number in numbers], "target": whole(target)}


def whole(number: str) -> int:
    """7 or 7.0. Going through a float would round a long number."""
    return int(number.partition(".")[0])


# ---- Sudoku ----

PUZZLE = re.compile("[0-4]{16}")
GRID_LAYOUT = re.compile(r"[\s,/|\[\]']")  # a grid may come in rows, or as a list of them


@reads("puzzle", "input", "solution", "output")
def parse_sudoku(row: Row) -> Problem:
    """A puzzle with a blank or more, and a valid grid that keeps its clues."""
    puzzle = GRID_LAYOUT.sub("", get(row, "puzzle", "input"))
    solution = GRID_LAYOUT.sub("", get(row, "solution", "output"))

    if not PUZZLE.fullmatch(puzzle) or solution not in all_grids():
        raise ValueError(
            f"expected 16 digits 0-4 and a valid grid, not {puzzle!r:.30} and {solution!r:.30} "
            "(a spreadsheet rounds them and drops leading zeros unless the columns are text)"
        )
    if BLANK not in puzzle:
        raise ValueError(f"the clues {puzzle} leave no blank")
    if any(clue not in (BLANK, digit) for clue, digit in zip(puzzle, solution)):
        raise ValueError(f"the clues {puzzle} contradict the solution")
    return {"puzzle": puzzle, "solution": solution}


# ---- Problems that are typed after --ask ----


def read_sudoku(text: str) -> Problem:
    puzzle = GRID_LAYOUT.sub("", text).replace(".", BLANK)
    if not PUZZLE.fullmatch(puzzle) or BLANK not in puzzle:
        raise ValueError("a Sudoku is 16 digits from 0 to 4, with at least one 0 for a blank")

    for grid in all_grids():
        if all(clue in (BLANK, digit) for clue, digit in zip(puzzle, grid)):
            return {"puzzle": puzzle, "solution": grid}
    raise ValueError("this Sudoku has no solution")


def read_countdown(text: str) -> Problem:
    numbers, _, target = text.partition("=")
    try:
        return parse_countdown({"numbers": numbers, "target": target})
    except ValueError:
        raise ValueError("a Countdown problem is whole numbers and a target") from None


def read_question(text: str) -> Problem:
    return {"question": text.strip()}


ASK_SUDOKU = Asking("1030040221000020", read_sudoku, can_check=True)
ASK_COUNTDOWN = Asking("3 5 7=22", read_countdown, can_check=True, has_preamble=False)
ASK_QUESTION = Asking("What is 12 times 7?", read_question, has_preamble=False)
