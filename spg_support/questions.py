"""How a problem is typed after --ask, for each task."""

import re

from spg_support.grids import BLANK, all_grids
from spg_support.parsers import parse_countdown
from spg_support.task import Asking, Problem


def read_sudoku(text: str) -> Problem:
    puzzle = re.sub(r"[\s,/|]", "", text).replace(".", BLANK)
    if not re.fullmatch("[0-4]{16}", puzzle) or BLANK not in puzzle:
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


SUDOKU = Asking("1030040221000020", read_sudoku, can_check=True)
COUNTDOWN = Asking("3 5 7=22", read_countdown, can_check=True, has_preamble=False)
QUESTION = Asking("What is 12 times 7?", read_question, has_preamble=False)
