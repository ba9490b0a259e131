"""Draw the curves of any run folders, tiny or 8B, finished or still going.

    python -m experiments.plot runs/first runs/second --out runs/curves.png

A figure is drawn faintly as it was logged, under its mean over the last twentieth of the run.
"""

import argparse
import math
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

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
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def pyplot() -> Any:
    """matplotlib is optional, so it is imported only when there is something to draw."""
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        sys.exit('error: plots need matplotlib: pip install ".[plot]"')
    plt.rcParams.update(STYLE)
    return plt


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


def running_means(values: list[float]) -> list[float]:
    window = max(len(values) // 20, 1)
    means = []
    for end in range(1, len(values) + 1):
        start = max(end - window, 0)
        means.append(fmean(values[start:end]))
    return means


def draw_panel(axis: Any, name: str, runs: dict[str, list[Problem]]) -> None:
    axis.set_title(PANELS[name], fontsize=11)
    axis.set_xlabel("round")
    for i, (label, rows) in enumerate(runs.items()):
        logged = [row for row in rows if name in row]
        rounds = [row["round"] for row in logged]
        values = [row[name] for row in logged]

        colour = f"C{i}"
        marker = "o" if len(values) < 20 else None  # A lone point would not show as a line.
        axis.plot(rounds, values, color=colour, alpha=0.25)
        axis.plot(rounds, running_means(values), color=colour, label=label, marker=marker)

        companion = COMPANIONS.get(name)
        logged = [row for row in rows if companion in row]
        if companion and logged:
            means = running_means([row[companion] for row in logged])
            axis.plot([row["round"] for row in logged], means, color=colour, linestyle="--")


def draw(runs: dict[str, list[Problem]], panels: list[str]) -> Any:
    """Returns a figure of these panels, three to a row, with a curve for each run."""
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    size = (4.4 * columns, 3.1 * rows)
    figure, axes = pyplot().subplots(rows, columns, figsize=size, squeeze=False, layout="tight")

    for axis, name in zip(axes.flat, panels):
        draw_panel(axis, name, runs)
    axes.flat[0].legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a folder that holds metrics.jsonl"
    )
    parser.add_argument("--panels", nargs="+", choices=PANELS, default=list(PANELS), help="[all]")
    parser.add_argument("--out", type=Path, default="runs/curves.png", help="[%(default)s]")
    flags = parser.parse_args(argv)

    try:
        runs = read_runs(flags.runs)
        flags.out.parent.mkdir(parents=True, exist_ok=True)
        figure = draw(runs, flags.panels)
        figure.savefig(flags.out, dpi=100)
    except (InputError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    main()
