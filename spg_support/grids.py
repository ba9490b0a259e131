"""The rules of 4x4 Sudoku. A grid is 16 digits, row by row, with 0 for a blank.

So its cells are numbered like this:

     0  1 |  2  3
     4  5 |  6  7
    ------+------
     8  9 | 10 11
    12 13 | 14 15
"""

from functools import cache

BLANK = "0"
DIGITS = {"1", "2", "3", "4"}


def as_grid(digits: str) -> str:
    """Any number of digits as 16 cells: cut if there are too many, padded with blanks if few."""
    return digits[:16].ljust(16, BLANK)


def in_rows(grid: str) -> str:
    """The grid on four lines, such as `R1: 1030`."""
    rows = [grid[start : start + 4] for start in range(0, 16, 4)]
    return "\n".join(f"R{number}: {row}" for number, row in enumerate(rows, start=1))


def seen_from(cell: int, grid: str) -> set[str]:
    """The digits in a cell's row, column and 2x2 box."""
    row_start = cell // 4 * 4
    column_start = cell % 4
    box_start = cell // 8 * 8 + column_start // 2 * 2  # 0, 2, 8 or 10

    row = grid[row_start : row_start + 4]
    column = grid[column_start::4]
    box = grid[box_start : box_start + 2] + grid[box_start + 4 : box_start + 6]
    return set(row + column + box) - {BLANK}


def blank_cells(grid: str) -> list[int]:
    return [cell for cell in range(16) if grid[cell] == BLANK]


@cache
def solutions(puzzle: str) -> list[str]:
    """Every way to fill the blanks, found by trying each digit that fits, cell by cell."""
    grids = [puzzle]
    for cell in blank_cells(puzzle):
        filled = []
        for grid in grids:
            for digit in DIGITS - seen_from(cell, grid):
                filled.append(grid.replace(BLANK, digit, 1))  # this cell is the first blank
        grids = filled
    return sorted(grids)


def all_grids() -> list[str]:
    """The 288 valid grids."""
    return solutions(BLANK * 16)


def keeps_clues(grid: str, puzzle: str) -> bool:
    return all(clue in (BLANK, digit) for clue, digit in zip(puzzle, grid))
