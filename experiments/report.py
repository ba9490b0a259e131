"""Turn the results of experiments.ablate into tables and a plot.

    python -m experiments.report runs/ablate

Each ± is a 95% Student interval over seeds. Variants share each seed's warm start and prompts, so differences from SPG
are taken seed by seed.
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

from experiments.plot import pyplot

STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}  # t at 97.5%, by the number of seeds; with more, the last is safe
Results = dict[str, dict[int, dict[str, Any]]]  # of one study: variant -> seed -> result


def half_width(values: list[float]) -> float:
    return STUDENT[min(len(values), 5)] * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def percent(values: list[float], sign: str = "") -> str:
    return f"{100 * fmean(values):{sign}.1f} ± {100 * half_width(values):.1f}" if values else ""


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n")


def print_study(results: Results, headline: str) -> None:
    rows, spg = [], results.get("spg", {})
    for variant, seeds in results.items():
        runs = list(seeds.values())
        gaps = [r["score"][headline] - spg[seed]["score"][headline] for seed, r in seeds.items() if seed in spg]
        scores = [percent([r["score"][k] for r in runs if k in r["score"]]) for k in ("accuracy", "cell_accuracy")]
        reward = percent([fmean(r["rewards"]) for r in runs if r["rewards"]])
        lr = f"{runs[0]['lr']:g}" if runs[0]["lr"] else ""
        rows.append([variant, str(len(runs)), lr, *scores, percent(gaps, "+") if variant != "spg" else "", reward])
    print_table(["", "Seeds", "Rate", "Solved, %", "Cells, %", f"{headline} minus SPG's", "Mean reward x 100"], rows)
    tested = {
        v: found for v, seeds in results.items() if (found := [r["samplers"] for r in seeds.values() if r["samplers"]])
    }
    if tested:
        names = list(next(iter(tested.values()))[0])
        rows = [[name, *(percent([r[name] for r in found]) for found in tested.values())] for name in names]
        print_table(["Block length, order", *tested], rows)


def draw(studies: dict[str, Results], path: Path) -> None:
    size = (4.2 * len(studies), 7)
    figure, axes = pyplot().subplots(2, len(studies), figsize=size, squeeze=False, layout="tight")
    variants = dict.fromkeys(variant for results in reversed(studies.values()) for variant in results)
    colours = dict(zip(variants, cycle([*(f"C{i}" for i in range(10)), "navy", "black"])))
    for (name, results), curves, bars in zip(studies.items(), *axes):
        key = headline_of(results)
        for variant, seeds in results.items():
            means = [fmean(rewards) for rewards in zip(*(r["rewards"] for r in seeds.values()))]
            curves.plot(range(1, len(means) + 1), means, color=colours[variant], lw=2.5 if variant == "spg" else 1)
            scores = [r["score"][key] for r in seeds.values()]
            bars.barh(variant, fmean(scores), color=colours[variant], alpha=0.7)
            bars.plot(scores, [variant] * len(scores), "k.")
        curves.set(title=name, xlabel="round", ylabel="reward, mean of seeds")
        bars.set(xlabel=f"test {key.replace('_', ' ')} (dots are seeds)")
        bars.invert_yaxis()
    figure.savefig(path, dpi=80)


def headline_of(results: Results) -> str:
    """Compare by problems solved; but by cells where next to nothing is solved."""
    scores = [r["score"] for seeds in results.values() for r in seeds.values()]
    return "cell_accuracy" if "cell_accuracy" in scores[0] and max(s["accuracy"] for s in scores) < 0.2 else "accuracy"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default="runs/ablate", help="[%(default)s]")
    folder = parser.parse_args(argv).folder
    studies: dict[str, Results] = defaultdict(lambda: defaultdict(dict))
    for path in sorted(folder.glob("*-test.json"), key=lambda p: ("-start-" not in p.name, "-spg-" not in p.name, p)):
        try:
            result = json.loads(path.read_bytes())
            studies[result["study"]][result["variant"]][result["seed"]] = result
        except (ValueError, KeyError, TypeError):
            sys.exit(f"error: {path} is damaged: delete it, and run experiments.ablate again")
    if not studies:
        sys.exit(f"error: {folder} holds no results: run python -m experiments.ablate first")
    for name, results in studies.items():
        print(f"## {name}\n")
        print_study(results, headline_of(results))
    draw(studies, folder / "results.png")
    print(f"Wrote {folder / 'results.png'}")


if __name__ == "__main__":
    main()
