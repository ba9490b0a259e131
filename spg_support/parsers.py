"""From a row of a file to a problem, for each task. A bad row raises, saying what is wrong."""

import re
from typing import Any

from spg_support.answers import plain
from spg_support.grids import BLANK, all_grids
from spg_support.task import Problem


def get(row: dict[str, Any], *names: str) -> str:
    """The text of the field that goes by one of these names. The first is its usual name."""
    present = [name for name in names if name in row]
    if not present:
        raise KeyError(names[0])

    value = row[present[0]]
    text = "" if value is None else str(value).strip()
    if not text:
        raise ValueError(f"the field {names[0]!r} is empty")
    return text


# ---- GSM8K and MATH ----

NUMBER = re.compile(r"[-+]?[0-9]*[./]?[0-9]+")  # 1250, -2.5 or 3/4


def parse_question(row: dict[str, Any]) -> Problem:
    """A question, with an answer of any kind."""
    # MATH's published training file has a few rows without an answer.
    if "unique_id" in row and row["answer"] in ("", None):
        return {}

    question = get(row, "question", "problem")
    answer = get(row, "answer").rpartition("####")[2]  # GSM8K's working comes before ####
    return {"question": question, "answer": answer.strip()}


def parse_gsm8k(row: dict[str, Any]) -> Problem:
    """A question whose answer is one number."""
    problem = parse_question(row)
    if not problem:
        return {}

    number = plain(problem["answer"])
    if not NUMBER.fullmatch(number):
        raise ValueError(f"the answer {row['answer']!r:.60} is not a number such as 1250 or -2.5")
    return {"question": problem["question"], "answer": number}


# ---- Countdown ----

NUMBERS_AND_TARGET = re.compile(
    r"""
    ( [0-9]+ (\.0+)? [ ] )+    # whole numbers, which a table may have stored as 7.0
    -? [0-9]+ (\.0+)?          # the target
    """,
    re.VERBOSE,
)


def parse_countdown(row: dict[str, Any]) -> Problem:
    """The numbers may be a list, or text such as `3,5,7`, `3 5 7` or `['3', '5', '7']`."""
    listed = get(row, "numbers", "nums", "input").strip("[]() ")
    target = get(row, "target", "output")

    numbers = re.split(r"[,;\s]+", listed.replace("'", ""))
    are_whole = NUMBERS_AND_TARGET.fullmatch(" ".join([*numbers, target]))
    if len(numbers) < 2 or not are_whole:
        expected = "two or more whole numbers and a whole target"
        raise ValueError(f"expected {expected}, not {listed!r} and {target!r}")
    return {"numbers": [int(float(number)) for number in numbers], "target": int(float(target))}


# ---- Sudoku ----

PUZZLE = re.compile("[0-4]{16}")


def parse_sudoku(row: dict[str, Any]) -> Problem:
    """A puzzle with a blank or more, and a valid grid that keeps its clues."""
    puzzle = get(row, "puzzle")
    solution = get(row, "solution")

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
