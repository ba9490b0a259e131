"""Draw the curves of any run folders, tiny or 8B, finished or still going.

python -m experiments.plot runs/first runs/second --out runs/curves.png
"""

import argparse
import math
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from tasks import InputError, Problem, read_problems

PANELS = {
    "reward": "Reward of the rollouts",
    "validation_accuracy": "Share solved, on validation",
    "no_signal": "Share of groups with no signal",
    "grad_norm": "Gradient norm",
    "elbo": "ELBO per token",
    "completion_length": "Completion length",
}


def pyplot() -> Any:
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        sys.exit('error: plots need matplotlib: pip install ".[plot]"')
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25})
    return plt


def parse(row: dict[str, Any]) -> Problem:
    return {"round": int(row["round"])} | {name: float(row[name]) for name in PANELS if row.get(name) is not None}


def draw(runs: dict[str, list[Problem]], panels: list[str]) -> Any:
    """Figures that are logged every round are drawn faintly, under their mean over the last twentieth of the run."""
    columns = min(len(panels), 3)
    shape = math.ceil(len(panels) / columns), columns
    figure, axes = pyplot().subplots(*shape, figsize=(4.4 * columns, 3.1 * shape[0]), squeeze=False, layout="tight")
    for axis, name in zip(axes.flat, panels):
        axis.set(title=PANELS[name], xlabel="round")
        for i, (label, rows) in enumerate(runs.items()):
            rounds, values = ([row[key] for row in rows if name in row] for key in ("round", name))
            window = max(len(values) // 20, 1)
            means = [fmean(values[max(k + 1 - window, 0) : k + 1]) for k in range(len(values))]
            axis.plot(rounds, values, color=f"C{i}", alpha=0.25)
            axis.plot(rounds, means, color=f"C{i}", label=label, marker="o" if len(values) < 20 else None)
    axes.flat[0].legend()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a folder that holds metrics.jsonl")
    parser.add_argument("--panels", nargs="+", choices=PANELS, default=list(PANELS), help="[all]")
    parser.add_argument("--out", type=Path, default="runs/curves.png", help="[%(default)s]")
    flags = parser.parse_args(argv)
    are_names_distinct = len({run.name for run in flags.runs}) == len(flags.runs)
    try:
        runs = {r.name if are_names_distinct else str(r): read_problems(r / "metrics.jsonl", parse) for r in flags.runs}
        flags.out.parent.mkdir(parents=True, exist_ok=True)
        draw(runs, flags.panels).savefig(flags.out, dpi=100)
    except (InputError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {flags.out}")


if __name__ == "__main__":
    main()
