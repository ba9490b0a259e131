"""Turn the results of experiments.ablate into tables and a plot.

    python -m experiments.report runs/ablate

Each ± is a 95% Student interval over seeds. Variants share each seed's warm start and prompts, so
differences from SPG are taken seed by seed.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from experiments import figures
from spg_support.errors import InputError
from spg_support.run.flags import Parser

Seeds = dict[int, dict[str, Any]]  # of one variant: seed -> what `ablate.run` wrote
Results = dict[str, Seeds]  # of one study, by variant

# Student's t at 97.5%, by the number of seeds. With more seeds the last errs on the safe side.
STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}


# ---- Figures ----


def half_width(values: list[float]) -> float:
    """Half the width of a 95% interval for the mean."""
    seeds = len(values)
    if seeds < 2:
        return math.nan
    t = STUDENT[min(seeds, 5)]
    return t * stdev(values) / math.sqrt(seeds)


def percent(values: list[float], sign: str = "") -> str:
    if not values:
        return ""
    return f"{100 * fmean(values):{sign}.1f} ± {100 * half_width(values):.1f}"


def scores_of(seeds: Seeds, key: str) -> list[float]:
    """One figure of the test score, from each seed that has it."""
    scores = [run["score"] for run in seeds.values()]
    return [score[key] for score in scores if key in score]


def gaps_to(baseline: Seeds, seeds: Seeds, key: str) -> list[float]:
    """How far a variant is above the baseline, on each seed that both have."""
    gaps = []
    for seed, run in seeds.items():
        if seed in baseline:
            gaps.append(run["score"][key] - baseline[seed]["score"][key])
    return gaps


def headline_of(results: Results) -> str:
    """Compare by problems solved; but by cells where next to nothing is solved."""
    scores = [run["score"] for seeds in results.values() for run in seeds.values()]
    best_accuracy = max(score["accuracy"] for score in scores)
    if "cell_accuracy" in scores[0] and best_accuracy < 0.2:
        return "cell_accuracy"
    return "accuracy"


# ---- Tables ----


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print in Markdown."""
    rule = ["---"] * len(header)
    for row in [header, rule, *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def print_study(results: Results, headline: str) -> None:
    header = [
        "",
        "Seeds",
        "Rate",
        "Solved, %",
        "Cells, %",
        f"{headline} minus SPG's",
        "Mean reward x 100",
    ]
    rows = [variant_row(results, variant, headline) for variant in results]
    print_table(header, rows)
    print_samplers(results)


def variant_row(results: Results, variant: str, headline: str) -> list[str]:
    seeds = results[variant]
    runs = list(seeds.values())

    # The warm start is a variant too. It has no learning rate and no rewards.
    lr = runs[0]["lr"]
    mean_rewards = [fmean(run["rewards"]) for run in runs if run["rewards"]]

    gaps = []
    if variant != "spg":
        gaps = gaps_to(results.get("spg", {}), seeds, headline)

    return [
        variant,
        str(len(runs)),
        f"{lr:g}" if lr else "",
        percent(scores_of(seeds, "accuracy")),
        percent(scores_of(seeds, "cell_accuracy")),
        percent(gaps, sign="+"),
        percent(mean_rewards),
    ]


def print_samplers(results: Results) -> None:
    """Print the accuracy under other samplers, for the variants that were tested with them."""
    columns = {}  # variant -> for each seed, the accuracy by sampler
    for variant, seeds in results.items():
        retests = [run["samplers"] for run in seeds.values() if run["samplers"]]
        if retests:
            columns[variant] = retests
    if not columns:
        return

    # Every retest tried the same samplers, so any one can name the rows.
    first_column = next(iter(columns.values()))
    rows = []
    for sampler in first_column[0]:
        row = [sampler]
        for retests in columns.values():
            row.append(percent([retest[sampler] for retest in retests]))
        rows.append(row)
    print_table(["Block length, order", *columns], rows)


# ---- The plot ----


def draw(studies: dict[str, Results], path: Path) -> None:
    """Give each study a column: its rewards in training above, and its test scores below."""
    figure, axes = figures.new_figure(2, len(studies), size=(5, 3.8))

    # A variant has the same colour in every study.
    variants = dict.fromkeys(variant for results in studies.values() for variant in results)
    colours = dict(zip(variants, cycle(figures.pyplot().get_cmap("tab20").colors)))

    for (name, results), above, below in zip(studies.items(), axes, axes[len(studies) :]):
        for variant, seeds in results.items():
            curves = [dict(enumerate(run["rewards"], start=1)) for run in seeds.values()]
            smooth = [figures.smoothed(curve) for curve in curves]
            figures.mean_of_seeds(above, smooth, color=colours[variant], linewidth=1.5)
        above.set(title=name, ylabel="reward, mean of seeds")

        headline = headline_of(results)
        scores = {variant: scores_of(seeds, headline) for variant, seeds in results.items()}
        figures.bars_with_seeds(below, scores, colours)
        below.set_xlabel(f"test {headline.replace('_', ' ')} (dots are seeds)")
    figures.save(figure, path)


# ---- The command ----


def reading_order(path: Path) -> tuple[int, Path]:
    """The warm start heads each table, SPG is next, and the rest follow by name."""
    if "-start-" in path.name:
        return 0, path
    if "-spg-" in path.name:
        return 1, path
    return 2, path


def read_studies(folder: Path) -> dict[str, Results]:
    studies: dict[str, Results] = defaultdict(lambda: defaultdict(dict))
    for path in sorted(folder.glob("*-test.json"), key=reading_order):
        try:
            run = json.loads(path.read_bytes())
            results = studies[run["study"]]
            seeds = results[run["variant"]]
            seeds[run["seed"]] = run
        except (ValueError, KeyError, TypeError):
            sys.exit(f"error: {path} is damaged: delete it, and run experiments.ablate again")
    return studies


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default="runs/ablate", help="[%(default)s]")
    folder = parser.parse_args(argv).folder

    studies = read_studies(folder)
    if not studies:
        sys.exit(f"error: {folder} holds no results: run python -m experiments.ablate first")

    for name, results in studies.items():
        print(f"## {name}\n")
        print_study(results, headline_of(results))

    try:
        draw(studies, folder / "results.png")
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
