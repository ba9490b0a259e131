"""From one row of a file to a problem. A row that might be misread is refused, with the cause."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import lru_cache
from operator import itemgetter
from typing import Any

from spg_support import grader
from spg_support.grids import BLANK, all_grids, keeps_clues

Problem = dict[str, Any]
Fields = dict[str, Any]
Parser = Callable[[Fields], Problem]  # It raises on a bad row, and gives {} for a row to skip.

# ---- A row and its fields ----

MAX_FIELD = 1_000_000  # characters
MAX_DEPTH = 32  # lists and objects within each other, in one field

TOO_DEEP = f"lists or objects are nested over {MAX_DEPTH} deep"
LIST_OF_ROWS = 'the file must be a list of rows, or one row a line (pandas: orient="records")'
SURROGATE = re.compile(r"[\ud800-\udfff]")  # half of a character, which no tokenizer takes


class Row(Fields):
    """A row as a parser gets it. It remembers which fields the parser has used."""

    def __init__(self, cells: Iterable[tuple[str, Any]], delimiter: str = "") -> None:
        # Names lose their case, spaces and order, so that equal rows look equal in any file.
        self.cells = sorted(cells, key=itemgetter(0))
        super().__init__((plain_name(name), value) for name, value in self.cells)
        self.delimiter = delimiter
        self.used: set[str] = set()

        for name, value in self.cells:
            if is_nested_over(MAX_DEPTH, value):
                raise ValueError(TOO_DEEP)
            if len(str(value)) > MAX_FIELD:
                raise ValueError(f"the field {name!r:.60} has over {MAX_FIELD:,} characters")

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return super().get(name, default)

    def unused(self) -> set[str]:
        return {name for name, _ in self.cells if plain_name(name) not in self.used}

    def parsed_by(self, parse: Parser) -> Problem:
        """The row's problem, with the checks that hold for every task."""
        try:
            problem = parse(self)
        except (KeyError, ValueError) as error:
            fault = str(error) or repr(error)
            if isinstance(error, KeyError):
                fault = f"no field {error} among {list(self)!s:.200}"

            # A row of lists or objects may be a whole table, such as {"data": [...]}.
            if all(isinstance(value, list | dict) for value in self.values()):
                fault += f"; {LIST_OF_ROWS}"
            raise ValueError(fault) from error
        if isinstance(problem, dict):
            problem = dict(problem)  # The parser may have given back the row itself.
            self.used.update(problem)

        if len(self) != len(self.cells):
            for name, count in Counter(plain_name(name) for name, _ in self.cells).items():
                if count > 1 and name and name in self.used:
                    raise ValueError(f"{count} columns have the name {name!r:.60}; keep one")

        half = SURROGATE.search(json.dumps(problem, ensure_ascii=False, skipkeys=True, default=str))
        if half:
            raise ValueError(f"the text has half of a character, {half[0]!a}; remove it")
        return problem


def plain_name(name: str) -> str:
    return name.strip().lower()


def is_nested_over(depth: int, value: Any) -> bool:
    if not value or not isinstance(value, list | dict):
        return False
    members = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(is_nested_over(depth - 1, member) for member in members)


def get(row: Fields, *names: str) -> str:
    """The text of the field that goes by one of these names. A list comes as Python prints it."""
    name = first_name(row, names)
    return as_text(row, name, row[name], refused=(dict,))


def first_name(row: Fields, names: tuple[str, ...]) -> str:
    """The first of these names that the row has. If it has none, the usual one."""
    return next((name for name in names if name in row), names[0])


def as_text(row: Fields, name: str, value: Any, refused: tuple[type, ...]) -> str:
    text = "" if value is None else str(value).strip()
    is_no_number = isinstance(value, float) and not math.isfinite(value)
    if text and not is_no_number and not isinstance(value, refused):
        return text

    if isinstance(row, Row):  # Name the field as the file does.
        name = next(written for written, _ in row.cells if plain_name(written) == name)
    fault = f"{text:.40}, not text or a number" if text else "empty"
    raise ValueError(f"the field {name!r} is {fault}")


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
DECIMAL_COMMA = re.compile(r"-?0,\d{3}")  # in any file, since no thousands begin with 0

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


def check_not_reformatted(row: Fields, text: str) -> None:
    if SPREADSHEET_VALUE.fullmatch(text):
        raise ValueError(
            f"{text!r:.60} looks like a value that a spreadsheet has changed; "
            r"format the column as text, and enter it again in full (a real date goes in \boxed{})"
        )

    has_semicolons = isinstance(row, Row) and row.delimiter == ";"
    is_ambiguous = DECIMAL_COMMA.fullmatch(text) or (
        has_semicolons and TWO_READINGS.fullmatch(text)
    )
    if is_ambiguous and not is_from_math(row):
        raise ValueError(
            f"{text!r:.60} is ambiguous, as this file may have decimal commas; write a number as "
            "1250 or 2.5 (2.1250 if it has three decimals), and a list as 2, 5"
        )


# ---- GSM8K and MATH ----

BACKGROUND = ("table", "body", "context", "instruction")  # Each goes before the ones to its left.
QUESTION = ("question", "problem", "input")
ANSWER = ("answer", "final_answer", "final answer", "solution", "target")
TOTALS = ("total", "totals", "grand total", "sum", "average")

CHOICES = re.compile(r"(\w+[ _])?(choices|options)|(choice|option)[ _]?[a-e\d]")  # a field's name
PRINTED_LIST_OF_ONE = re.compile(r"""\[('[^']*'|"[^"]*")\]""")  # ['7']
MARKS_ITS_RESULT = re.compile(r"####|\\boxed|\\fbox")
WORD = re.compile(r"(?<!\S)(?!and )[A-Za-z]{3,}\b")  # Three of them make a sentence.
NUMBER = re.compile(r"(?<![\^\d])\d+(?:[,./]\d+)*")  # but not the 2 of cm^2
UNIT = re.compile(r"(?<=\d) ?(\([^()\d\\]+\)|\$|°[CF])$")  # 9 (pairs), 9 $ or 9 °C
SCALE = re.compile(r"(?i)dozen|hundred|thousand|illion|lakh|crore|half|third|negative|minus")
GIVE_THE_RESULT = r"give a short, complete result: alone, after ####, or in \boxed{}"


def parse_gsm8k(row: Fields) -> Problem:
    """A question whose answer is one number."""
    problem = question_and_answer(row)
    if not problem or re.fullmatch("[0-9]{1,20}", problem["answer"]):  # the usual, and quick
        return problem

    # A reference does not hedge, so more may stand beside it than beside a model's answer.
    result = result_of(problem["answer"])
    if not SCALE.search(result):
        result = UNIT.sub("", result)
    result = re.sub(r"(?<=\d)(?=[A-Za-z]{2})", " ", result)  # 9min

    number = grader.as_number(result, problem["question"])
    if number is None:
        fault = "is not one number such as 1250 or -2.5"
        raise ValueError(f"the answer {problem['answer']!r:.60} {fault}; {GIVE_THE_RESULT}")
    return {"question": problem["question"], "answer": number}


def parse_math(row: Fields) -> Problem:
    """A question with an answer of any kind."""
    problem = question_and_answer(row)
    if not problem or is_from_math(row):
        return problem

    # A reference that the grader cannot read would make every right answer wrong.
    answer = problem["answer"]
    if len(WORD.findall(answer)) >= 3 and len(NUMBER.findall(result_of(answer))) > 1:
        raise ValueError(f"the answer {answer!r:.60} has more than one number; {GIVE_THE_RESULT}")
    if not is_gradable(reference_of(problem)):
        fault = "would not be graded correct against itself"
        raise ValueError(f"the answer {answer!r:.60} {fault}; {GIVE_THE_RESULT}")
    return problem


@lru_cache(maxsize=4096)  # A large file has the same answers again and again.
def is_gradable(reference: str) -> bool:
    return grader.is_correct(rf"<answer>\boxed{{{reference}}}</answer>", reference)


def reference_of(problem: Problem) -> str:
    """What an answer is compared with. A problem keeps a lone box as its file had it."""
    answer = str(problem["answer"])
    boxes = grader.boxes_in(answer)
    return boxes[0] if len(boxes) == 1 else answer


def parse_math_train(row: Fields) -> Problem:
    """MATH's published training file, which also has test/ rows, and rows with no answer."""
    if not row["unique_id"].startswith("train/") or row["answer"] in ("", None):
        return {}
    return {"question": get(row, *QUESTION), "answer": after_working(get(row, "answer"))}


def question_and_answer(row: Fields) -> Problem:
    if "unique_id" in row and row[first_name(row, ANSWER)] in ("", None):
        return {}  # MATH has a few rows with no answer.
    question = question_in(row)

    # A solution that marks its result needs no `final_answer`. dict.get looks without using.
    solution = dict.get(row, "solution")
    is_marked = isinstance(solution, str) and MARKS_ITS_RESULT.search(solution)
    names = ("answer", "solution") if is_marked else ANSWER
    written = text_of(row, first_name(row, names))
    check_not_reformatted(row, written)

    # The choices are in a field of their own, or the answer is the letter of a column.
    has_choices = any(CHOICES.fullmatch(name) and not is_blank(row[name]) for name in row)
    if has_choices or (written in list("ABCDE") and written.lower() in row):
        raise ValueError("this is multiple choice, which is none of our tasks")
    return {"question": question, "answer": grader.reference_in(after_working(written))}


def question_in(row: Fields) -> str:
    """The whole question. Many data sets keep its story or its table in a field apart."""
    name = first_name(row, QUESTION)
    if is_blank(row.get(name)) and "instruction" in row:
        name = "instruction"
    question = text_of(row, name)
    if question.lower().rstrip(":") in TOTALS:
        raise ValueError(f"{question!r} is not a question; remove the table's row of totals")

    for name in BACKGROUND:
        if is_blank(row.get(name)):
            continue
        background = text_of(row, name)
        if background not in question:  # Some copies have it in the question too.
            gap = " " if name == "body" else "\n\n"
            question = background + gap + question
    return question


def text_of(row: Fields, name: str) -> str:
    """Like `get`, for a field that must be text, a number, or a list of one."""
    value = row[name]
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    elif isinstance(value, str) and PRINTED_LIST_OF_ONE.fullmatch(value.strip()):
        value = value.strip()[2:-2].replace("\\\\", "\\")  # Printing doubled each backslash.

    text = as_text(row, name, value, refused=(dict, list, bool))
    if isinstance(value, float):
        return f"{Decimal(text):f}"  # Python prints 0.00001 as 1e-05.

    lost = LOST_BACKSLASH.search(str(value))
    if lost and not is_from_math(row):
        raise ValueError(
            f"{value[lost.start() :][:30]!r} starts with a control character; "
            r"remove it or, in JSON, write each backslash twice, as in \\frac"
        )
    return text


def is_blank(value: Any) -> bool:
    return str(value).strip() in ("", "None", "nan", "[]", "{}")


def is_from_math(row: Fields) -> bool:
    """The user did not write a row of MATH's own files, so an odd one is kept."""
    return str(dict.get(row, "unique_id")).startswith(("train/", "test/"))


def after_working(answer: str) -> str:
    """GSM8K's working comes before ####."""
    return answer.rpartition("####")[2].strip()


def result_of(answer: str) -> str:
    """What follows the last `answer is` or `Answer:`, if there is one."""
    return re.split(r"(?i)answer is:?|answer:", answer)[-1]


# ---- Countdown ----

WHOLE = re.compile(r"[0-9]+(\.0+)?")  # A table may have stored 7 as 7.0.

# A mark before three digits may group thousands, unless the same mark parts all the numbers.
THOUSANDS = re.compile(
    r"""
      ^ (?= .* \d ,  \d{3} \b ) .* [;\s]    # 1,250, 25, 4
    | ^ (?= .* \d \s \d{3} \b ) .* [;,]     # 1 250, 25, 4
    | \b 0\d\d \b                           # 1,000,25,4
    """,
    re.VERBOSE | re.DOTALL,
)


def parse_countdown(row: Fields) -> Problem:
    """The numbers may be a list, or text such as `3,5,7`, `3 5 7` or `['3', '5', '7']`."""
    listed = get(row, "numbers", "nums", "input").strip("[]() ")
    target = get(row, "target", "output")
    check_not_reformatted(row, target)
    if THOUSANDS.search(listed):
        raise ValueError(f"{listed!r:.60} is ambiguous; write 1000, 25, 4 with no thousands mark")

    numbers = re.split(r"[,;\s]+", re.sub("['\"]", "", listed))
    are_whole = all(map(WHOLE.fullmatch, [*numbers, target.removeprefix("-")]))
    if len(numbers) < 2 or not are_whole:
        expected = "two or more whole numbers and a whole target"
        raise ValueError(f"expected {expected}, not {listed!r:.60} and {target!r:.30}")
    return {"numbers": [int(Decimal(number)) for number in numbers], "target": int(Decimal(target))}


def typed_countdown(text: str) -> Problem:
    numbers, _, target = text.partition("=")
    return parse_countdown({"numbers": numbers, "target": target})


# ---- Sudoku ----

PUZZLE = re.compile("[0-4]{16}")
GRID_LAYOUT = re.compile(r"[\s,/|\[\]']")  # A grid may come in rows, or as a list of them.


def parse_sudoku(row: Fields) -> Problem:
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
    if not keeps_clues(solution, puzzle):
        raise ValueError(f"the clues {puzzle} contradict the solution")
    return {"puzzle": puzzle, "solution": solution}


def typed_sudoku(text: str) -> Problem:
    puzzle = GRID_LAYOUT.sub("", text).replace(".", BLANK)
    if not PUZZLE.fullmatch(puzzle):
        raise ValueError("a Sudoku is 16 digits from 0 to 4, with 0 for a blank")

    for grid in all_grids():
        if keeps_clues(grid, puzzle):
            return parse_sudoku({"puzzle": puzzle, "solution": grid})
    raise ValueError("this Sudoku has no solution")
