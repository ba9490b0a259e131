"""Draw completions for the terminal, whole or partly masked: Sudokus as grids, others as text.

A completion comes as `Pieces`: the text of each token, or None where it is masked.
"""

import re
from dataclasses import dataclass
from itertools import groupby

from spg_support.console import excerpt, red
from spg_support.data.grids import BLANK, solutions
from spg_support.task import Problem

Pieces = list[str | None]

GRID_MASK = "#"
TEXT_MASK = "░"  # A model may well write a # of its own.
PANEL_WIDTH = 10  # so that eight fit in 80 columns
PANELS_IN_A_ROW = 8


@dataclass
class Panel:
    """One completion, and the words that go with it."""

    label: str
    pieces: Pieces
    finished: Pieces  # the same completion with no masks
    notes: tuple[str, ...] = ()


def is_sudoku(problem: Problem) -> bool:
    return "solution" in problem and bool(re.fullmatch("[0-4]{16}", str(problem.get("puzzle"))))


def legend(problem: Problem) -> str:
    if is_sudoku(problem):
        return f"{GRID_MASK} is a mask, * a wrong cell"
    return f"{TEXT_MASK} is a mask"


def draw(problem: Problem, panels: list[Panel], with_problem: bool = False) -> str:
    if not is_sudoku(problem):
        lines = [text_line(panel) for panel in panels]
        if with_problem:
            lines.insert(0, f"  {excerpt(str(problem), 300)}")
        return "\n".join(lines)

    columns = [[panel.label, *grid_lines(problem, panel), *panel.notes] for panel in panels]
    if with_problem:
        clues = [f"{clue} " for clue in problem["puzzle"].replace(BLANK, ".")]
        columns.insert(0, ["puzzle", *in_rows(clues)])

    starts = range(0, len(columns), PANELS_IN_A_ROW)
    return "\n".join(side_by_side(columns[start : start + PANELS_IN_A_ROW]) for start in starts)


# ---- Text ----


def text_line(panel: Panel) -> str:
    words = []
    for is_masked, run in groupby(panel.pieces, key=lambda piece: piece is None):
        pieces = list(run)
        if not is_masked:
            words.append("".join(map(str, pieces)))
        elif len(pieces) <= 8:
            words.append(TEXT_MASK * len(pieces))
        else:
            words.append(f"[{len(pieces)} x {TEXT_MASK}]")

    heading = "  ".join([panel.label.ljust(7), *panel.notes])
    return f"  {heading}  {excerpt(''.join(words), 140)}"


# ---- Grids ----


def grid_lines(problem: Problem, panel: Panel) -> list[str]:
    """The answer's 16 cells in four rows, with a star on each wrong one."""
    places = cell_places(panel.finished)
    if len(places) != 16:
        return [f"{len(places)} digits", "", "", ""]

    # A user's puzzle may have several solutions, and any of them is right.
    answer = "".join(str(panel.finished[place]) for place in places)
    solution = answer if answer in solutions(problem["puzzle"]) else problem["solution"]

    cells = []
    for place, wanted in zip(places, solution):
        digit = panel.pieces[place]
        if digit is None:
            cells.append(f"{GRID_MASK} ")
        elif digit == wanted:
            cells.append(f"{digit} ")
        else:
            cells.append(red(f"{digit}*"))
    return in_rows(cells)


def cell_places(finished: Pieces) -> list[int]:
    """Which tokens are the digits of the answer: those after its last opening tag, if any."""
    places: list[int] = []
    text = ""
    for place, piece in enumerate(finished):
        tags_before = text.count("<answer>")
        text += str(piece)
        if text.count("<answer>") > tags_before:  # The tag may take several tokens.
            places = []
        is_closed = "</answer>" in text.rpartition("<answer>")[2]
        if re.fullmatch("[0-9]", str(piece)) and not is_closed:
            places.append(place)
    return places


def in_rows(cells: list[str]) -> list[str]:
    return ["".join(cells[start : start + 4]) for start in range(0, 16, 4)]


def side_by_side(columns: list[list[str]]) -> str:
    lines = []
    for row in range(max(len(column) for column in columns)):
        cells = [column[row] if row < len(column) else "" for column in columns]
        lines.append("".join(padded(cell) for cell in cells).rstrip())
    return "\n".join(lines)


def padded(cell: str) -> str:
    visible = re.sub(r"\033\[[0-9;]*m", "", cell)  # Colour takes no room.
    return cell + " " * (PANEL_WIDTH - len(visible))
