"""Compare runs, tiny or 8B, finished or still going: print a table of them, and draw their curves.

    python -m experiments.plot runs/first runs/second --out runs/curves.png
    python -m experiments.plot runs/first --animate      # a tiny Sudoku run's answer, step by step

A figure is drawn faintly as it was logged, under its mean over the last twentieth of the run.
"""

import argparse
import json
import math
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import spg
from experiments.tables import percent, print_header, print_row
from spg_support import checkpoint, failures, show, stored
from spg_support.flags import Parser, path
from tasks import TASKS, Problem, read_problems

Curve = dict[int, float]  # by round

# The key in metrics.jsonl, and its panel's title.
PANELS = {
    "reward": "Rollouts: reward (solid), share correct (dashed)",
    "validation_accuracy": "Share solved, on validation",
    "no_signal": "Share of groups with no signal",
    "grad_norm": "Gradient norm",
    "elbo": "ELBO (solid) and EUBO (dashed), per token",
    "completion_length": "Completion length",
}
COMPANIONS = {"reward": "correct", "elbo": "eubo"}  # These share a panel, and are dashed.

# ---- Reading a run ----


@dataclass
class Log:
    """What a run's folder tells of it."""

    metrics: list[dict[str, Any]]
    summary: dict[str, Any]  # empty until the run has ended
    state: checkpoint.State = field(default_factory=lambda: checkpoint.State({}))

    def curve(self, name: str) -> Curve:
        curve = {row["round"]: row[name] for row in self.metrics if name in row}
        if name == "validation_accuracy" and self.state.start_accuracy is not None:
            return {0: self.state.start_accuracy} | curve
        return curve

    def validations(self) -> list[float]:
        """Those after the start."""
        return [share for round, share in self.curve("validation_accuracy").items() if round]


def parse_round(row: dict[str, Any]) -> dict[str, Any]:
    """Keep the numbers. A round with no signal logs None for its bounds."""
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
    return numbers | {"round": int(row["round"])}


def read_log(folder: Path) -> Log:
    log = Log(read_problems(folder / "metrics.jsonl", parse_round), summary={})
    if (folder / checkpoint.CHECKPOINT).exists():
        log.state = stored.read_state(folder, str(folder))

    file = folder / "summary.json"
    if file.exists():
        with failures.reading(str(file)):
            summary = json.loads(file.read_bytes())
            log.summary = {name: summary[name] for name in ("before", "after", "best_round")}
    return log


# ---- The table ----


def print_runs(logs: dict[str, Log]) -> None:
    """A run keeps its best weights, even the first. So a collapse shows only on validation."""
    of_tests = ["Before, %", "After, %", "95% interval", "Test problems", "Best round"]
    print_header("Run", "Rounds", *of_tests, "Lowest validation, %", "Last validation, %")

    for label, log in logs.items():
        before = log.summary.get("before", log.state.before)
        first = percent(before["accuracy"]) if before else ""

        final: list = ["not finished", "", "", ""]
        if log.summary:
            after = log.summary["after"]
            interval = percent(*after["interval"], between=" to ")
            best_round = log.summary["best_round"] or "the start"
            final = [percent(after["accuracy"]), interval, after["n"], best_round]

        validations = log.validations()
        lowest = percent(min(validations)) if validations else ""
        last = percent(validations[-1]) if validations else ""
        print_row(label, len(log.metrics), first, *final, lowest, last)
    print()


# ---- The curves ----


def new_figure(rows: int, columns: int, size: tuple[float, float] = (4.2, 3.6)) -> tuple[Any, list]:
    """A figure, and its axes row by row. `size` is one panel's, in inches."""
    try:
        from matplotlib.figure import Figure  # It is optional, and the tables do without it.
    except ImportError:
        sys.exit("error: to draw, run `pip install matplotlib`, and then this command again")

    width, height = size
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    return figure, axes


def draw_curve(axis: Any, curve: Curve, **style: Any) -> None:
    axis.plot(list(curve), list(curve.values()), **style)
    axis.set_xlabel("round")


def smoothed(curve: Curve) -> Curve:
    """Each point becomes the mean over the twentieth of the run that ends there."""
    values = list(curve.values())
    window = max(len(values) // 20, 1)
    means = {}
    for end, round in enumerate(curve, start=1):
        means[round] = fmean(values[max(end - window, 0) : end])
    return means


def draw_runs(logs: dict[str, Log], panels: list[str]) -> Any:
    """A figure of these panels, three to a row, with a curve for each run."""
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure, axes = new_figure(rows, columns)

    for axis, name in zip(axes, panels):
        axis.set_title(PANELS[name], fontsize=11)
        for i, (label, log) in enumerate(logs.items()):
            curve = log.curve(name)
            colour = f"C{i}"
            marker = "o" if len(curve) < 20 else None  # A lone point would not show as a line.
            draw_curve(axis, curve, color=colour, alpha=0.25)
            draw_curve(axis, smoothed(curve), color=colour, label=label, marker=marker)
            if name in COMPANIONS:
                companion = log.curve(COMPANIONS[name])
                draw_curve(axis, smoothed(companion), color=colour, linestyle="--")

    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


# ---- The animation ----


def cells_at(problem: Problem, steps: list[show.Pieces], number: int) -> list[str]:
    """The 16 cells after a step, as the screen shows them: # is a mask, and * marks a wrong one."""
    step = steps[min(number, len(steps) - 1)]  # An answer that has ended stays as it is.
    panel = show.Panel("", step, finished=steps[-1])
    text = "".join(show.grid_lines(problem, panel))

    # Each cell takes two characters.
    if len(text) != 2 * 16:
        raise ValueError(f"--animate: an answer to the puzzle has {text}, and not 16")
    return [text[start : start + 2].strip() for start in range(0, len(text), 2)]


def draw_grid(axis: Any, title: str, cells: list[str], colour: str) -> None:
    axis.clear()
    axis.set(title=title, xlim=(-0.05, 4.05), ylim=(4.05, -0.05), aspect="equal")
    axis.axis("off")

    for place, cell in enumerate(cells):
        row, column = divmod(place, 4)
        fill = {"#": "#b8bec6", "*": "#f6a9a2"}.get(cell[-1], colour)
        axis.bar(column, 1, 1, bottom=row, align="edge", color=fill, edgecolor="#888888")
        digit = cell.strip("#*0")  # A puzzle's blanks are 0.
        axis.text(column + 0.5, row + 0.54, digit, ha="center", va="center", size=20)

    box_edges = [0, 2, 4]
    axis.hlines(box_edges, 0, 4, color="black", linewidth=2)
    axis.vlines(box_edges, 0, 4, color="black", linewidth=2)


def animate(folder: Path, log: Log, out: Path) -> None:
    """The puzzle that the run ended by showing, as it is denoised before training and after."""
    state, tensors = stored.read(folder, "--animate", with_tensors=True)
    is_tiny_sudoku = state.fixed["--tiny"] and state.fixed["--task"] == "sudoku"
    if not (is_tiny_sudoku and log.summary.get("before") and state.steps_before):
        raise ValueError(
            f"--animate: {folder} is not a finished run of tiny Sudoku, with both tests"
        )

    fit = partial(spg.fit, TASKS["sudoku"], from_run=folder)
    answers = read_problems(folder / "generations.jsonl")
    if checkpoint.of_kind(tensors, "first"):
        problem = show.typical_problem(answers)
        before = fit(ask=problem["puzzle"], first=True)["steps"]
    else:
        problem = answers[0]["problem"]
        before = state.steps_before
    steps = {"before": before, "after": fit(ask=problem["puzzle"])["steps"]}

    figure, (left, *others) = new_figure(1, 3, size=(2.4, 3.1))
    draw_grid(left, "A held-out\npuzzle", list(problem["puzzle"]), colour="white")

    def draw_frame(number: int) -> None:
        for axis, when in zip(others, steps):
            solved = log.summary[when]["accuracy"]
            title = f"{when.capitalize()} SPG\n(solves {solved:.0%} of them)"
            cells = cells_at(problem, steps[when], number)
            draw_grid(axis, title, cells, colour="#dff3e3")

    from matplotlib.animation import PillowWriter

    draw_frame(0)  # Any refusal comes before the file is opened.
    frames = max(len(steps["before"]), len(steps["after"]))
    writer = PillowWriter(fps=4)
    with writer.saving(figure, out, dpi=100):
        for number in range(frames):
            draw_frame(number)
            writer.grab_frame()
        for _ in range(12):  # Rest on the answers for three seconds.
            writer.grab_frame()


# ---- The command ----


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=path, metavar="RUN", help="a run's folder")
    parser.add_argument("--out", type=path, help="[runs/curves.png, or RUN/denoising.gif]")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--panels", nargs="+", choices=PANELS, help="[all]")
    what.add_argument("--animate", action="store_true", help="draw a GIF in place of the curves")
    flags = parser.parse_args(argv)
    if flags.animate and len(flags.runs) > 1:
        parser.error("--animate takes one run")

    first = flags.runs[0]
    out = flags.out or (first / "denoising.gif" if flags.animate else Path("runs/curves.png"))
    try:
        logs = {str(folder): read_log(folder) for folder in flags.runs}
        print_runs(logs)

        out.parent.mkdir(parents=True, exist_ok=True)
        if flags.animate:
            animate(first, logs[str(first)], out)
        else:
            figure = draw_runs(logs, flags.panels or list(PANELS))
            figure.savefig(out, format=out.suffix[1:] or "png")  # or else it would add a suffix
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
