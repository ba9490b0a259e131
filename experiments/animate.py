"""Animate a tiny Sudoku run: its first test puzzle being denoised, before and after training.

    python -m experiments.animate runs/mine

The steps before training are those that the run stored. Those after come from its best weights.
"""

import argparse
import json
import sys
from pathlib import Path

import spg
from experiments import figures
from experiments.figures import Tile
from spg_support.data.grids import BLANK
from spg_support.errors import reading
from spg_support.run import checkpoint
from spg_support.run.checkpoint import CHECKPOINT_FILE
from spg_support.run.flags import Parser
from spg_support.run.panels import Pieces, cell_places
from tasks import TASKS, InputError, Problem, read_problems


def tiles_at(problem: Problem, steps: list[Pieces], number: int) -> list[Tile]:
    """The grid after this step. An answer that took fewer steps stays as it ended."""
    places = cell_places(steps[-1])
    if len(places) != 16:
        raise InputError("the model's answer to the first test puzzle does not have 16 digits")
    step = steps[min(number, len(steps) - 1)]

    tiles = []
    for place, wanted in zip(places, problem["solution"]):
        digit = step[place]
        if digit is None:
            tiles.append(Tile("", "masked"))
        else:
            tiles.append(Tile(digit, "right" if digit == wanted else "wrong"))
    return tiles


def animate(run: Path, out: Path) -> None:
    with reading(f"the finished run {run}"):
        summary = json.loads((run / "summary.json").read_bytes())
    before = checkpoint.read_state(run / CHECKPOINT_FILE, str(run)).get("steps_before")
    if summary["task"] != "sudoku" or not summary["settings"]["tiny"] or not before:
        raise InputError(f"{run} is not a tiny Sudoku run with stored steps")

    problem = read_problems(run / "generations.jsonl")[0]["problem"]
    after = spg.fit(TASKS["sudoku"], from_run=run, ask=problem["puzzle"])["steps"]

    figure, (left, middle, right) = figures.new_figure(1, 3, size=(2.4, 3.1))
    clues = [Tile(clue.replace(BLANK, ""), "given") for clue in problem["puzzle"]]
    figures.sudoku(left, "A held-out\npuzzle", clues)

    def draw(number: int) -> None:
        for axis, when, steps in [(middle, "before", before), (right, "after", after)]:
            solved = summary[when]["accuracy"]
            title = f"{when.capitalize()} SPG\n(solves {solved:.0%} of them)"
            figures.sudoku(axis, title, tiles_at(problem, steps, number))

    figures.save_animation(figure, draw, max(len(before), len(after)), out)


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="the folder of a finished run")
    parser.add_argument("--out", type=Path, help="[RUN/denoising.gif]")
    flags = parser.parse_args(argv)
    try:
        animate(flags.run, flags.out or flags.run / "denoising.gif")
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
