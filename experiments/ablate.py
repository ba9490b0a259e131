"""The paper's experiments on the tiny model. Every method gets the same warm starts and rollouts.

    python -m experiments.ablate        # runs what is missing from --out, then prints and draws

The study `sorting` tests the paper's claims at its own settings, on the task of sorting digits.

The others are on the laptop run, `python spg.py --task sudoku --tiny`. `seeds` asks whether it
teaches the same lesson on ten seeds, and `laptop` changes one thing in it. `methods` and `blocks`
also give each variant its own learning rate, chosen on validation with a seed that no table
reports. Each of these runs has an ordinary folder under --out, which experiments.plot can draw.
"""

import argparse
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import spg
from experiments import claims
from experiments.baselines import METHODS
from experiments.plot import Curve, Log, draw_curve, new_figure, read_log
from experiments.tables import percent, print_header, print_row
from spg_support import checkpoint, flags
from spg_support.grader import find_digits
from spg_support.grids import BLANK, all_grids, as_grid
from tasks import TASKS, Problem, sudoku_figures

# ---- What is compared ----


def grid_figures(problems: list[Problem], texts: list[str]) -> dict[str, float]:
    """Solving takes two skills, which we score apart: writing a valid grid, and keeping clues."""
    are_valid = [find_digits(text) in all_grids() for text in texts]
    are_kept = []
    for problem, text in zip(problems, texts):
        cells = zip(problem["puzzle"], as_grid(find_digits(text)))
        are_kept += [digit == clue for clue, digit in cells if clue != BLANK]

    # A run logs the validation figures whose names end in "accuracy".
    skills = {"grid_accuracy": fmean(are_valid), "clue_accuracy": fmean(are_kept)}
    return sudoku_figures(problems, texts) | skills


def shuffled_advantages(rewards: Tensor) -> Tensor:
    """The control: the right advantages, on the wrong completions. No gain comes from rewards."""
    random_order = torch.rand(rewards.shape).argsort(1)  # (prompts, g)
    return spg.group_advantages(rewards.gather(1, random_order))


@dataclass
class Variant:
    method: str = "spg"  # one of the baselines' METHODS
    changes: dict[str, Any] = field(default_factory=dict)  # to the laptop run's settings
    is_shuffled: bool = False


TASK = replace(TASKS["sudoku"], figures=grid_figures)

# In the laptop run's single block the two maskers are the same, so we compare them in two.
# A change of `denoise_steps` alone would change the tests' steps too.
TWO_BLOCKS = {"block_length": 10, "denoise_steps": 8, "eval_steps": 20}
VARIANTS = {method: Variant(method) for method in METHODS} | {
    "m=2": Variant(changes={"copies": 2}),
    "omega=0.5": Variant(changes={"omega": 0.5}),
    "eubo-early": Variant("eubo", {"rounds": 50, "eval_every": 5}),  # when a collapse would come
    "two-blocks": Variant("spg", TWO_BLOCKS),
    "two-blocks-random": Variant("random-masks", TWO_BLOCKS),
    "two-blocks-even": Variant("even-elbo", TWO_BLOCKS),
    "shuffled-rewards": Variant("spg", is_shuffled=True),
    "shuffled-elbo": Variant("elbo", is_shuffled=True),
}


@dataclass
class Plan:
    seeds: int
    untuned: list[str]  # variants that take the laptop run's rate
    tuned: list[str]  # and those that get their own


BASELINES = ["no-negatives", "d1", "wd1", "unigrpo"]
SWEEPS = ["eubo", "omega=0.5", "elbo", "m=2"]
STUDIES = {
    "seeds": Plan(10, untuned=["spg", "eubo-early"], tuned=["elbo"]),
    "laptop": Plan(3, ["spg", "elbo", "eubo", "shuffled-rewards", "shuffled-elbo"], []),
    "methods": Plan(3, untuned=[], tuned=["spg", *SWEEPS, *BASELINES]),
    "blocks": Plan(3, untuned=[], tuned=["two-blocks", "two-blocks-even", "two-blocks-random"]),
}

RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2]
FIRST_RATES = [1e-3, 3e-3]  # The search goes outwards from these.
TUNING_SEED = 100

# ---- The runs ----


@dataclass(frozen=True)
class Job:
    """One run. With a rate of 0 it learns nothing, and is its seed's warm start."""

    variant: str
    seed: int
    lr: float

    def folder(self, out: Path) -> Path:
        if self.lr == 0:
            return out / f"start-seed{self.seed}"
        return out / f"{self.variant}-lr{self.lr:g}-seed{self.seed}"


def start_of(seed: int) -> Job:
    return Job("spg", seed, lr=0.0)


def train(out: Path, sizes: dict[str, int], job: Job) -> None:
    variant = VARIANTS[job.variant]
    loss, advantage = METHODS[variant.method]()
    if variant.is_shuffled:
        advantage = shuffled_advantages

    folder = job.folder(out)
    stored = folder / checkpoint.CHECKPOINT
    settings: dict[str, Any] = {"tiny": True, "seed": job.seed, "lr": job.lr}
    settings |= sizes | variant.changes
    settings["rounds"] = min(settings["rounds"], sizes["rounds"])
    settings |= {"out": folder, "resume": stored.exists(), "log_completions": 0}
    if job.seed == TUNING_SEED:
        settings["eval_every"] = 0  # Only a trial's last validation counts.
    if job.lr == 0:
        settings["rounds"] = 1  # Its validation is where the curves begin.
    else:
        settings |= {"from_run": start_of(job.seed).folder(out), "first": True}

    # The run's own output would scribble over the bar that counts the runs.
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        spg.fit(TASK, loss=loss, advantage=advantage, **settings)

    # Only the starts' weights are needed again. All the others would take a gigabyte.
    if job.lr > 0:
        stored.unlink()


@dataclass
class Runner:
    out: Path
    sizes: dict[str, int]  # the settings that all runs share
    spread: Callable = map  # It may share the jobs among processes.

    def finish(self, label: str, jobs: list[Job]) -> None:
        """Do the jobs that have not ended. One that was stopped goes on from its checkpoint."""
        todo = [job for job in jobs if not (job.folder(self.out) / "summary.json").exists()]
        ended = self.spread(partial(train, self.out, self.sizes), todo)
        for _ in tqdm(ended, desc=label, total=len(jobs), initial=len(jobs) - len(todo)):
            pass

    def log(self, job: Job) -> Log:
        return read_log(job.folder(self.out))

    def merit(self, variant: str, lr: float) -> tuple[float, float]:
        """A trial's last validation: its accuracy, and to break ties its reward."""
        # Its best one would favour a rate that is lucky early on, and then collapses.
        last = self.log(Job(variant, TUNING_SEED, lr)).metrics[-1]
        return last["validation_accuracy"], last["validation_reward"]

    def tune(self, variants: list[str]) -> dict[str, float]:
        """Each variant's best rate. The search ends when it has beaten both of its neighbours."""
        wanted = [Job(variant, TUNING_SEED, lr) for variant in variants for lr in FIRST_RATES]
        tried: list[Job] = []
        best = {}
        while wanted:
            self.finish("warm start for tuning", [start_of(TUNING_SEED)])
            self.finish("learning rates", wanted)
            tried += wanted

            # Next come the rates on either side of each variant's best so far.
            wanted = []
            for variant in variants:
                rates = sorted(job.lr for job in tried if job.variant == variant)
                best[variant] = max(rates, key=partial(self.merit, variant))
                place = RATES.index(best[variant])
                neighbours = RATES[max(place - 1, 0) : place + 2]
                wanted += [Job(variant, TUNING_SEED, lr) for lr in neighbours if lr not in rates]
        return best

    def run_study(self, name: str, most_seeds: int) -> dict[str, "Result"]:
        plan = STUDIES[name]
        seeds = range(min(plan.seeds, most_seeds))
        starts = [start_of(seed) for seed in seeds]
        self.finish("warm starts", starts)

        rates = dict.fromkeys(plan.untuned, TASK.tiny_defaults["lr"]) | self.tune(plan.tuned)
        jobs = {
            variant: [Job(variant, seed, lr) for seed in seeds] for variant, lr in rates.items()
        }
        self.finish(name, [job for some in jobs.values() for job in some])

        results = {"start": Result(0.0, [self.log(job) for job in starts])}
        for variant, some in jobs.items():
            results[variant] = Result(rates[variant], [self.log(job) for job in some])
        return results


# ---- The tables ----


@dataclass
class Result:
    lr: float
    logs: list[Log]  # by seed

    def scores(self) -> list[float]:
        return [log.summary["after"]["accuracy"] for log in self.logs]

    def marked_scores(self) -> str:
        """A run that collapses keeps its start, whose score must not pass for what it learnt."""
        cells = []
        for score, log in zip(self.scores(), self.logs):
            mark = "*" if log.summary["best_round"] == 0 else ""
            cells.append(percent(score) + mark)
        return ", ".join(cells)


Study = dict[str, Result]  # by variant


def print_study(name: str, study: Study) -> None:
    print(
        f"\n{name}: puzzles solved, in %, by seed. The test is of a run's best weights. With a *,"
    )
    print("no round beat the start, so it is the start's score. A collapse shows on validation.")
    print_header("Variant", "Rate", "Test", "Mean", "Last validation", "Lowest validation")

    for variant, result in study.items():
        last = [log.validations()[-1] for log in result.logs]
        lowest = [min(log.validations()) for log in result.logs]
        tests = [result.marked_scores(), percent(fmean(result.scores()))]
        print_row(variant, f"{result.lr:g}", *tests, percent(*last), percent(*lowest))


# ---- The pictures ----


def validation_curves(study: Study, variant: str, figure: str) -> list[Curve]:
    """For each seed, a figure in percent, from the warm start on."""
    name = f"validation_{figure}"
    curves = []
    for start, log in zip(study["start"].logs, study[variant].logs):
        shares = {0: start.curve(name)[1]} | log.curve(name)
        curves.append({round: 100 * share for round, share in shares.items()})
    return curves


def gap_curve(log: Log) -> Curve:
    """The mean of EUBO - ELBO over every ten rounds. A round with no signal has no bounds."""
    curve = {}
    for start in range(0, len(log.metrics), 10):
        ten = log.metrics[start : start + 10]
        gaps = [row["eubo"] - row["elbo"] for row in ten if "eubo" in row and "elbo" in row]
        if gaps:
            curve[ten[-1]["round"]] = fmean(gaps)
    return curve


def mean_curve(curves: list[Curve]) -> Curve:
    rounds = sorted({round for curve in curves for round in curve})
    return {round: fmean(curve[round] for curve in curves if round in curve) for round in rounds}


def draw_learning(study: Study) -> Any:
    """The README's picture: the laptop run with and without the upper bound."""
    lines = [
        ("spg", "With the upper bound (the default)", "C0"),
        ("elbo", "Without it (--omega 0), at its own best rate", "C3"),
    ]
    figure, (axis,) = new_figure(1, 1, size=(7.5, 4.4))
    for variant, label, colour in lines:
        curves = validation_curves(study, variant, "accuracy")
        for curve in curves:
            draw_curve(axis, curve, color=colour, linewidth=1, alpha=0.25)
        draw_curve(axis, mean_curve(curves), color=colour, linewidth=2.5, label=label)

    axis.set(ylabel="held-out Sudokus solved, %", ylim=(0, 101))
    axis.set_title("Each thin line is a seed, and each thick one their mean")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def draw_explanation(laptop: Study) -> Any:
    """What each bound does to the two skills, and to the gap between the bounds."""
    lines = [
        ("elbo", "ELBO", "C3", "-"),
        ("spg", "Mixture (the default)", "C0", "-"),
        ("eubo", "EUBO", "C2", "-"),
        ("shuffled-elbo", "ELBO, shuffled rewards", "C3", ":"),
        ("shuffled-rewards", "Mixture, shuffled rewards", "C0", ":"),
    ]
    figure, axes = new_figure(1, 3)
    for variant, label, colour, style in lines:
        panels = {
            "Valid grids, %": validation_curves(laptop, variant, "grid_accuracy"),
            "Clues kept, %": validation_curves(laptop, variant, "clue_accuracy"),
            "EUBO minus ELBO, per token": [gap_curve(log) for log in laptop[variant].logs],
        }
        for axis, (title, curves) in zip(axes, panels.items()):
            mean = mean_curve(curves)
            draw_curve(axis, mean, color=colour, linestyle=style, linewidth=2.5, label=label)
            axis.set_title(title)

    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=5, frameon=False)
    return figure


# ---- The command ----


def claim(out: Path, sizes: dict[str, int]) -> None:
    """Take a folder that is empty, or that this command has used with the same settings."""
    record = out / "ablate.json"
    contents = json.dumps(sizes)
    if not out.exists() or not os.listdir(out):
        checkpoint.write(record, contents)
    elif not record.exists() or record.read_text() != contents:
        raise ValueError(f"--out {out} holds other files or other settings: choose another folder")


def start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    tqdm.set_lock(threading.RLock())  # Its own lock would leak when the parent ends the workers.


PICTURES = {"seeds": ("learning.png", draw_learning), "laptop": ("explained.png", draw_explanation)}


def sorting_study(runner: Runner) -> claims.Study:
    """It is smaller than the laptop run, and a quick try can only make it smaller still."""
    warm_steps = min(runner.sizes["warm_steps"], claims.RECIPE.warm_steps)
    rounds = min(runner.sizes["rounds"], claims.RECIPE.rounds)
    recipe = replace(claims.RECIPE, warm_steps=warm_steps, rounds=rounds)
    test_size = runner.sizes["eval_limit"] or 256
    return claims.Study(runner.out / "sorting", recipe, test_size, runner.spread)


def ablate(runner: Runner, names: list[str], most_seeds: int) -> None:
    for name in names:
        if name == "sorting":
            sorting_study(runner).report(range(most_seeds))
            continue
        study = runner.run_study(name, most_seeds)
        print_study(name, study)
        if name in PICTURES:
            file, draw = PICTURES[name]
            draw(study).savefig(runner.out / file)
            print(f"\nWrote {runner.out / file}")


def main(argv: list[str] | None = None) -> None:
    parser = flags.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = partial(parser.add_argument, help="[%(default)s]")
    add("--out", type=flags.path, default="runs/ablate")
    add("--studies", nargs="+", choices=["sorting", *STUDIES], default=["sorting", *STUDIES])
    add("--workers", type=int, default=os.cpu_count())
    add("--seeds", type=int, choices=range(1, 11), default=10, help="at most so many [10]")

    # For a quick try. They mean what they do in spg.py, and are upper limits in `sorting`.
    add("--warm-steps", type=int, default=TASK.tiny_defaults["warm_steps"])
    add("--rounds", type=int, default=TASK.tiny_defaults["rounds"])
    add("--eval-limit", type=int, default=0)
    given = parser.parse_args(argv)
    if given.workers < 1:
        parser.error("--workers must be at least 1")
    sizes = {name: getattr(given, name) for name in ("warm_steps", "rounds", "eval_limit")}

    try:
        flags.check(spg.Settings(**sizes))
        claim(given.out, sizes)
        with get_context("spawn").Pool(given.workers, start_worker) as pool:
            runner = Runner(given.out, sizes, pool.imap_unordered)
            ablate(runner, given.studies, given.seeds)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        sys.exit("\nStopped. The same command picks up from here.")


if __name__ == "__main__":
    main()
