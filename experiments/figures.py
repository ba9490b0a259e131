"""All the project's drawing. The commands gather their numbers, and hand them to a function here.

matplotlib is optional, so it is imported only when there is something to draw.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from spg_support.errors import InputError

STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 11,
    "grid.alpha": 0.25,
}

# ---- Making and saving a figure ----


def pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        sys.exit('error: plots need matplotlib: pip install ".[plot]"')
    plt.rcParams.update(STYLE)
    return plt


def new_figure(rows: int, columns: int, size: tuple[float, float] = (4.2, 3.6)) -> tuple[Any, list]:
    """A figure, and its axes row by row. `size` is one panel's, in inches."""
    width, height = size
    figure = pyplot().Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def save(figure: Any, path: str | Path) -> None:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the plot {path}: {error}") from error
    print(f"Wrote {path}")


def save_plot(path: str, panels: int, draw: Callable[..., None]) -> None:
    """Call draw(*axes) and save the figure. This is for commands that can do without their plot."""
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        print("For a plot, run `pip install matplotlib` and then this command again.")
        return
    figure, axes = new_figure(1, panels)
    draw(*axes)
    save(figure, path)


def legend_below(figure: Any, columns: int) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)


# ---- Curves over training ----

Curve = dict[int, float]  # by round


def plot(axis: Any, curve: Curve, **style: Any) -> None:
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


def noisy_curve(axis: Any, curve: Curve, colour: str, label: str) -> None:
    """Draw a curve faintly as it was logged, under its running mean."""
    marker = "o" if len(curve) < 20 else None  # A lone point would not show as a line.
    plot(axis, curve, color=colour, alpha=0.25)
    plot(axis, smoothed(curve), color=colour, label=label, marker=marker)


def mean_of_seeds(axis: Any, curves: list[Curve], with_seeds: bool = False, **style: Any) -> None:
    if with_seeds:
        for curve in curves:
            plot(axis, curve, **style | {"alpha": 0.25, "linewidth": 1, "label": None})

    rounds = sorted({round for curve in curves for round in curve})
    mean = {round: fmean(curve[round] for curve in curves if round in curve) for round in rounds}
    plot(axis, mean, **{"linewidth": 2.5} | style)


# ---- Comparisons ----


def bars_with_seeds(axis: Any, scores: dict[str, list[float]], colours: dict[str, str]) -> None:
    for name, values in scores.items():
        axis.barh(name, fmean(values), color=colours[name], alpha=0.7)
        axis.plot(values, [name] * len(values), "k.")
    axis.invert_yaxis()


def error_bars(axis: Any, names: list[str], means: Sequence, errors: Sequence) -> None:
    """A row for each name, from the top down, and a line through the first."""
    rows = range(len(names))
    axis.axvline(means[0], color="grey", linewidth=1)
    axis.errorbar(means, rows, xerr=errors, fmt="o", markersize=4)
    axis.set_yticks(rows, names, fontsize=9)
    axis.set_ylim(len(rows) - 0.5, -0.5)


# ---- The sandwich ----


def bound_gaps(axis: Any, betas: list[float], elbo_gaps: Any, eubo_gaps: Any, n: int) -> None:
    """How far each bound is from log pi. elbo_gaps (cases,), eubo_gaps (cases, betas), n tokens."""
    axis.plot(betas, eubo_gaps.T, color="C3", alpha=0.12, linewidth=0.8)
    label = "EUBO: each model, and the mean"
    axis.plot(betas, eubo_gaps.mean(0), color="C3", linewidth=2.5, label=label)
    axis.axhline(0, color="black", label="log π")
    axis.axhline(elbo_gaps.mean(), color="C0", label="ELBO: the mean")
    axis.axvline(n, color="grey", linestyle=":")

    title = f"The EUBO is a sure bound from β = {n}"
    axis.set(title=title, xlabel="β", ylabel="bound − log π (nats)")
    axis.set_ylim(bottom=-2.5)  # room for the legend
    axis.legend(fontsize=9, loc="lower right")


def descent(axis: Any, lowered: str, elbo: Any, log_pi: Any, eubo: Any) -> None:
    """What becomes of all three figures while one bound is lowered."""
    axis.plot(elbo, label="ELBO", color="C0")
    axis.plot(log_pi, label="log π", color="black")
    axis.plot(eubo, label="EUBO, β = 1.5", color="C3")

    pi = log_pi.exp()
    axis.set_title(f"Lowering the {lowered}: π goes {pi[0]:.2f} → {pi[-1]:.2f}")
    axis.set(xlabel="gradient steps", ylabel="nats", ylim=(-3.5, -0.4), xticks=range(0, len(pi), 5))
    axis.legend(fontsize=9, loc="lower right")


# ---- A Sudoku ----

TILE_COLOURS = {"masked": "#b8bec6", "right": "#dff3e3", "wrong": "#f6a9a2", "given": "#ffffff"}


@dataclass
class Tile:
    digit: str  # "" shows none
    kind: str  # one of TILE_COLOURS


def sudoku(axis: Any, title: str, tiles: list[Tile]) -> None:
    axis.clear()
    axis.set(title=title, xlim=(-0.05, 4.05), ylim=(4.05, -0.05), aspect="equal")
    axis.axis("off")

    for cell, tile in enumerate(tiles):
        row, column = divmod(cell, 4)
        square = pyplot().Rectangle((column, row), 1, 1, edgecolor="#888888")
        square.set_facecolor(TILE_COLOURS[tile.kind])
        axis.add_patch(square)
        axis.text(column + 0.5, row + 0.54, tile.digit, ha="center", va="center", fontsize=20)

    box_edges = [0, 2, 4]
    axis.hlines(box_edges, 0, 4, color="black", linewidth=2)
    axis.vlines(box_edges, 0, 4, color="black", linewidth=2)


def save_animation(figure: Any, draw: Callable[[int], None], frames: int, path: Path) -> None:
    """Save a GIF of draw(0), draw(1) and so on, which rests on its last frame for three seconds."""
    from matplotlib.animation import PillowWriter

    writer = PillowWriter(fps=4)
    try:
        with writer.saving(figure, path, dpi=100):
            for frame in range(frames + 12):
                draw(min(frame, frames - 1))
                writer.grab_frame()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write the animation {path}: {error}") from error
    print(f"Wrote {path}")
