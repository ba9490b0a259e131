"""Draw how the laptop run learns, with and without the upper bound, from experiments.ablate's runs.

    python -m experiments.curves                  # runs what is missing, and then draws

learning.png has the share of puzzles solved. explained.png has the two skills that solving takes,
and the gap between the bounds. Every figure but the gap is measured on validation.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments import ablate, figures
from experiments.figures import Curve
from spg_support.run.flags import Parser


@dataclass
class Line:
    study: str
    variant: str
    label: str
    colour: str
    style: str = "-"


SANDWICH = Line("laptop", "spg", "With the upper bound (the default)", "C0")
ELBO = Line("laptop", "elbo", "No upper bound (--omega 0)", "C3")
TUNED_ELBO = Line("methods", "elbo", "No upper bound, at its own best rate", "C1", "--")
EXPLAINED = [
    Line("laptop", "elbo", "ELBO", "C3"),
    Line("laptop", "spg", "Mixture (the default)", "C0"),
    Line("laptop", "eubo", "EUBO", "C2"),
    Line("laptop", "shuffled-elbo", "ELBO, shuffled rewards", "C3", ":"),
    Line("laptop", "shuffled-rewards", "Mixture, shuffled rewards", "C0", ":"),
]
PANELS = {
    "grid_accuracy": "Valid grids, %",
    "clue_accuracy": "Clues kept, %",
    "gap": "EUBO minus ELBO, per token",
}


def curves_of(out: Path, line: Line, figure: str) -> list[Curve]:
    """One figure's course, for each seed."""
    curves = []
    for path in sorted(out.glob(f"{line.study}-{line.variant}-[0-9]-*-test.json")):
        run = json.loads(path.read_bytes())
        if figure == "gap":
            curves.append(gap_curve(run["metrics"]))
            continue

        start = ablate.path_of(out, (ablate.run, line.study, "start", run["seed"], 0, "validation"))
        curve = {0: 100 * json.loads(start.read_bytes())["score"][figure]}
        for row in run["metrics"]:
            if f"validation_{figure}" in row:
                curve[row["round"]] = 100 * row[f"validation_{figure}"]
        curves.append(curve)
    return curves


def gap_curve(rows: list[dict[str, Any]]) -> Curve:
    """The mean gap of every ten rounds. A round with no signal has no bounds."""
    curve = {}
    for start in range(0, len(rows), 10):
        ten = rows[start : start + 10]
        gaps = [row["eubo"] - row["elbo"] for row in ten if row["elbo"] is not None]
        if gaps:
            curve[ten[-1]["round"]] = fmean(gaps)
    return curve


def draw_line(axis: Any, out: Path, line: Line, figure: str, with_seeds: bool) -> None:
    style = {"color": line.colour, "linestyle": line.style, "label": line.label}
    figures.mean_of_seeds(axis, curves_of(out, line, figure), with_seeds, **style)


def draw_learning(out: Path) -> Any:
    figure, (axis,) = figures.new_figure(1, 1, size=(7.5, 4.4))
    for line in (SANDWICH, TUNED_ELBO, ELBO):
        draw_line(axis, out, line, "accuracy", with_seeds=True)
    axis.set(ylabel="held-out Sudokus solved, %", ylim=(0, 101))
    axis.set_title("Each thin line is a seed, and each thick one their mean")
    figures.legend_below(figure, columns=2)
    return figure


def draw_explanation(out: Path) -> Any:
    figure, axes = figures.new_figure(1, len(PANELS))
    for axis, (name, title) in zip(axes, PANELS.items()):
        for line in EXPLAINED:
            draw_line(axis, out, line, name, with_seeds=False)
        axis.set_title(title)
    figures.legend_below(figure, columns=len(EXPLAINED))
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="runs/ablate", help="[%(default)s]")
    out = parser.parse_args(argv).out

    figures.pyplot()  # Without matplotlib, stop now and not after the runs.
    ablate.main(["--out", str(out)])
    figures.save(draw_learning(out), out / "learning.png")
    figures.save(draw_explanation(out), out / "explained.png")


if __name__ == "__main__":
    main()
