"""Draw the curves of any run folders, tiny or 8B, finished or still going.

    python -m experiments.plot runs/first runs/second --out runs/curves.png

A figure is drawn faintly as it was logged, under its mean over the last twentieth of the run.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from experiments import figures
from spg_support.run.flags import Parser
from tasks import InputError, Problem, read_problems

# The key in metrics.jsonl, and its panel's title.
PANELS = {
    "reward": "Rollouts: reward (solid), share correct (dashed)",
    "validation_accuracy": "Share solved, on validation",
    "no_signal": "Share of groups with no signal",
    "grad_norm": "Gradient norm",
    "elbo": "ELBO (solid) and EUBO (dashed), per token",
    "completion_length": "Completion length",
}
# A second figure that shares a panel, and is drawn dashed.
COMPANIONS = {"elbo": "eubo", "reward": "correct"}


def parse(row: dict[str, Any]) -> Problem:
    """Keep a row's round, and those of the panels' figures that it has."""
    figures: Problem = {"round": int(row["round"])}
    for name in [*PANELS, *COMPANIONS.values()]:
        if row.get(name) is not None:
            figures[name] = float(row[name])
    return figures


def read_runs(folders: list[Path]) -> dict[str, list[Problem]]:
    """Each run's metrics, under its folder's name, or under its path if two names are the same."""
    names = {folder.name for folder in folders}
    are_names_distinct = len(names) == len(folders)

    runs = {}
    for folder in folders:
        label = folder.name if are_names_distinct else str(folder)
        runs[label] = read_problems(folder / "metrics.jsonl", parse)
    return runs


def curve_of(rows: list[Problem], name: str) -> figures.Curve:
    return {row["round"]: row[name] for row in rows if name in row}


def draw(runs: dict[str, list[Problem]], panels: list[str]) -> Any:
    """Returns a figure of these panels, three to a row, with a curve for each run."""
    columns = min(len(panels), 3)
    figure, axes = figures.new_figure(math.ceil(len(panels) / columns), columns)

    for axis, name in zip(axes, panels):
        axis.set_title(PANELS[name])
        for i, (label, rows) in enumerate(runs.items()):
            figures.noisy_curve(axis, curve_of(rows, name), f"C{i}", label)
            if name in COMPANIONS:
                companion = figures.smoothed(curve_of(rows, COMPANIONS[name]))
                figures.plot(axis, companion, color=f"C{i}", linestyle="--")
    axes[0].legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a folder that holds metrics.jsonl"
    )
    parser.add_argument("--panels", nargs="+", choices=PANELS, default=list(PANELS), help="[all]")
    parser.add_argument("--out", type=Path, default="runs/curves.png", help="[%(default)s]")
    flags = parser.parse_args(argv)

    try:
        runs = read_runs(flags.runs)
        figures.save(draw(runs, flags.panels), flags.out)
    except InputError as error:
        sys.exit(f"error: {error}")


pyplot = figures.pyplot  # It can be imported from here too.

if __name__ == "__main__":
    main()
