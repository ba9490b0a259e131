"""The paper's experiments at tiny scale: every method gets the same warm starts and rollout budget.

    python -m experiments.ablate        # runs what is missing from --out, on all cores
    python -m experiments.report        # turns the results into tables and plots

Each variant trains through spg.py's own loop. Its learning rate is chosen on validation, and only
the chosen one ever sees the test set.
"""

import argparse
import io
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

import spg
from experiments.baselines import METHODS
from spg_support.data.grids import BLANK, all_grids, as_grid
from spg_support.grading.answers import find_digits
from spg_support.run.flags import Parser
from tasks import TAGGED, TASKS, Problem, Splits, Task, sudoku_figures

# ---- What is compared ----


def blind_guess(problem: Problem, rng: Random) -> str:
    """A teacher who never sees the solution: it keeps the clues and fills the blanks at random."""
    cells = [rng.choice("1234") if cell == "0" else cell for cell in problem["puzzle"]]
    return TAGGED % "".join(cells)


def shuffled_advantages(rewards: Tensor) -> Tensor:
    """The control: the right advantages, on the wrong completions.

    Whatever it gains does not come from rewards.
    """
    random_order = torch.rand(rewards.shape).argsort(1)  # (prompts, g)
    return spg.group_advantages(rewards.gather(1, random_order))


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


# The easier Sudoku, whose teacher shows solutions with one bad habit. Every method ties on it.
HABIT = (
    "--teacher habit --no-muon --warm-steps 1200 --rounds 80 --prompts 12"
    " --copies 2 --beta 1 --omega 0.5 --lr 1.3e-4 --lr-half-life 200 --temperature 1"
    " --gen-length 20 --block-length 10 --denoise-steps 4 --eval-steps 20 --eval-every 0"
)

# The warm starts: a task, and its flags.
STARTS = {
    "one-clue": (replace(TASKS["sudoku"], figures=grid_figures), ""),
    "sudoku": (TASKS["sudoku"], HABIT),
    "countdown": (TASKS["countdown"], "--no-muon --warm-steps 1000"),
    "blind": (replace(TASKS["sudoku"], demonstrate=blind_guess), f"{HABIT} --warm-steps 400"),
}

# A variant is a loss and an advantage function, and perhaps some flags.
SWEEPS = {
    "m=2": "--copies 2",
    "m=4": "--copies 4",
    "beta=1": "--beta 1",
    "beta=2": "--beta 2",
    "omega=0.5": "--omega 0.5",
    "two-blocks": "--block-length 10 --denoise-steps 8",
}

# In the laptop run's single block the two maskers are the same, so we compare them in two.
VARIANT_FLAGS = SWEEPS | {"cache": "--cache", "two-blocks-random": SWEEPS["two-blocks"]}
VARIANTS = METHODS | dict.fromkeys(VARIANT_FLAGS, METHODS["spg"])
VARIANTS |= {
    "two-blocks-random": METHODS["random-masks"],
    "shuffled-rewards": lambda: (spg.spg_loss, shuffled_advantages),
    "shuffled-elbo": lambda: (METHODS["elbo"]()[0], shuffled_advantages),
}
LEARNING_RATES = (1e-4, 3e-4, 1e-3)


@dataclass
class Study:
    start: str  # one of STARTS
    flags: str
    seeds: dict[str, int]  # how many, for each variant
    learning_rates: tuple[float, ...] = LEARNING_RATES  # in rising order
    block_lengths: tuple[int, ...] = ()  # under which to test the headline methods again
    first_rates: tuple[float, ...] = ()  # if given, search outwards from these, and not all rates
    tuning_seed: int = 0


HEADLINE = ("spg", "d1", "wd1", "unigrpo")
ABLATIONS = ("elbo", "eubo", "no-negatives", "random-masks")
TWO_BLOCKS = ("two-blocks", "two-blocks-random")
ALL = dict.fromkeys(HEADLINE, 5) | dict.fromkeys(ABLATIONS, 3)

# Two updates a round, so that the baselines' ratios and clipping take part. Four blocks, so that
# the maskers differ.
SUDOKU = "--updates 2 --prompts 8 --lr-half-life 40 --block-length 5 --denoise-steps 4"

USUAL_STUDIES = ["laptop", "methods"]
STUDIES = {
    # `python spg.py --task sudoku` as it is, and with one thing changed. Its omega is 0.8.
    "laptop": Study(
        start="one-clue",
        flags="",
        seeds=dict.fromkeys(["spg", "elbo", "eubo", "shuffled-rewards", *TWO_BLOCKS], 5)
        | dict.fromkeys(["shuffled-elbo", "cache"], 3),
        learning_rates=(TASKS["sudoku"].tiny_defaults["lr"],),
    ),
    # The same start, with each variant at its own best rate.
    "methods": Study(
        start="one-clue",
        flags="",
        seeds=dict.fromkeys([*HEADLINE, "no-negatives", *SWEEPS, "two-blocks-random"], 3)
        | {"elbo": 5, "eubo": 5},
        learning_rates=(7e-5, 2e-4, 7e-4, 2e-3, 6e-3, 2e-2),
        first_rates=(7e-4, 2e-3),
        tuning_seed=100,
    ),
    # The studies below run only when they are asked for by name.
    "default": Study(
        start="sudoku",
        flags=HABIT,
        seeds={"spg": 3, "cache": 3, "shuffled-rewards": 3},
        learning_rates=(1.3e-4,),
    ),
    "sudoku": Study(
        start="sudoku",
        flags=f"{HABIT} {SUDOKU} --rounds 16 --eval-steps 20",
        seeds=ALL,
        block_lengths=(5, 10, 20),
    ),
    "countdown": Study(
        start="countdown",
        flags="--no-muon --updates 2 --rounds 30 --prompts 8",
        seeds=ALL,
        block_lengths=(2, 4, 8),
    ),
    "blind": Study(
        start="blind",
        flags=f"{HABIT} {SUDOKU} --rounds 30 --eval-steps 4",
        seeds=dict.fromkeys(HEADLINE, 3),
    ),
}


# ---- The two kinds of job: `warm` and `run`. Each returns the contents of one file. ----


@cache
def data_for(start: str) -> tuple[Task, Splits]:
    task, _ = STARTS[start]
    tiny_task = task.for_tiny()
    return tiny_task, tiny_task.load("", "", True)  # the built-in splits, for training


def make_trainer(start: str, seed: int, flags: str, variant: str = "spg") -> spg.Trainer:
    task, _ = STARTS[start]
    _, settings = spg.parse_flags(task, f"--tiny --seed {seed} {flags}".split())
    tiny_task, _ = data_for(start)
    loss, advantage = VARIANTS[variant]()

    torch.manual_seed(seed)
    model = spg.tiny_model()
    return spg.Trainer(tiny_task, model, spg.TinyTokenizer(), settings, loss, advantage)


def warm(out: Path, start: str, seed: int) -> bytes:
    """Make the weights from which every variant starts, for one seed."""
    _, flags = STARTS[start]
    _, data = data_for(start)
    trainer = make_trainer(start, seed, flags)
    spg.warm_start(trainer, data.train)
    weights = cast(nn.Module, trainer.model).state_dict()
    return safetensors.torch.save(weights)


def run(
    out: Path, name: str, variant: str, seed: int, lr: float, split: str
) -> list[dict[str, Any]]:
    """Train one variant, and score it on `split`. The variant "start" is scored untrained."""
    study = STUDIES[name]
    _, data = data_for(study.start)
    is_trained = variant != "start"

    # Begin from this seed's warm start.
    flags = f"{study.flags} {VARIANT_FLAGS.get(variant, '')} --lr {lr}"
    trainer = make_trainer(study.start, seed, flags, variant if is_trained else "spg")
    weights = safetensors.torch.load_file(path_of(out, (warm, study.start, seed)))
    cast(nn.Module, trainer.model).load_state_dict(weights)

    # Train, and score.
    metrics = learn(trainer, data) if is_trained else []
    score, _ = trainer.evaluate(getattr(data, split), split)

    # See whether what the headline methods learnt carries over to other samplers.
    samplers = {}
    if split == "test" and variant in HEADLINE and seed < 3:
        samplers = accuracy_by_sampler(trainer, data.test, study.block_lengths)

    result = {
        "study": name,
        "variant": variant,
        "seed": seed,
        "lr": lr,
        "split": split,
        "score": score,
        "rewards": [row["reward"] for row in metrics],
        "metrics": metrics,
        "samplers": samplers,
    }
    return [result]


def learn(trainer: spg.Trainer, data: Splits) -> list[dict[str, Any]]:
    """Train as spg.py does, ending on the best weights. Returns the rows of metrics.jsonl."""
    with TemporaryDirectory() as folder:
        trainer.settings = replace(trainer.settings, out=folder, log_completions=0)
        history = spg.Run(trainer.settings, trainer.task, data)
        trainer.learn(data.train, data.validation, history)

    # Without the times, a job's file is the same whenever it is made.
    return [row | {"seconds": None} for row in history.state["metrics"]]


def accuracy_by_sampler(
    trainer: spg.Trainer, problems: list[Problem], block_lengths: tuple[int, ...]
) -> dict[str, float]:
    """Test under each block length, in both orders of revealing. Changes the trainer's settings."""
    accuracies = {}
    for block_length in block_lengths:
        for order in ("confidence", "random"):
            trainer.settings = replace(
                trainer.settings,
                block_length=block_length,
                random_order=order == "random",
                eval_steps=8,
            )
            score, _ = trainer.evaluate(problems, "test")
            accuracies[f"{block_length}, {order}"] = score["accuracy"]
    return accuracies


# ---- Running the jobs. A job is a tuple: `warm` or `run`, then its arguments after `out`. ----


def path_of(out: Path, job: tuple) -> Path:
    """A job's file is named after its arguments."""
    function, *arguments = job
    stem = "-".join(str(argument) for argument in arguments)
    suffix = ".safetensors" if function is warm else ".json"
    return out / (stem + suffix)


def do(out: Path, job: tuple) -> tuple[Path, Any]:
    """Run one job. Returns its file's path and contents."""
    function, *arguments = job

    # Drop the job's own output, which would scribble over the bar that counts the jobs.
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        contents = function(out, *arguments)
    return path_of(out, job), contents


def finish(out: Path, label: str, jobs: list[tuple], spread: Callable) -> None:
    """Do the jobs whose files are missing, so that a second call skips what is finished."""
    todo = [job for job in jobs if not path_of(out, job).exists()]
    results = spread(partial(do, out), todo)

    already_done = len(jobs) - len(todo)
    for path, contents in tqdm(results, desc=label, total=len(jobs), initial=already_done):
        spg.write(path, contents)


def choose_learning_rates(out: Path, name: str, spread: Callable) -> dict[str, float]:
    """Each variant's best rate on validation. The search ends when it has beaten its neighbours."""
    study = STUDIES[name]
    rates = study.learning_rates
    if len(rates) == 1:
        return dict.fromkeys(study.seeds, rates[0])

    def trial(variant: str, lr: float) -> tuple:
        return (run, name, variant, study.tuning_seed, lr, "validation")

    def merit(variant: str, lr: float) -> tuple[float, float]:
        path = path_of(out, trial(variant, lr))
        score = json.loads(path.read_bytes())["score"]
        return score["accuracy"], score["reward"]  # The reward breaks ties.

    wanted = {variant: set(study.first_rates or rates) for variant in study.seeds}
    trials: list[tuple] = []
    while len(trials) < sum(map(len, wanted.values())):
        trials = [trial(variant, lr) for variant in wanted for lr in sorted(wanted[variant])]
        finish(out, f"{name}: learning rates", trials, spread)

        best = {}
        for variant, tried in wanted.items():
            best[variant] = max(sorted(tried), key=partial(merit, variant))
            place = rates.index(best[variant])
            tried.update(rates[max(place - 1, 0) : place + 2])
    return best


def run_all(out: Path, names: list[str], spread: Callable) -> None:
    """Run these studies. `spread` works like `map`, and may share the jobs among processes."""
    for name in names:
        study = STUDIES[name]
        every_seed = range(max(study.seeds.values()))

        # 1. Make a warm start for each seed.
        seeds = dict.fromkeys([*every_seed, study.tuning_seed])
        warm_starts = [(warm, study.start, seed) for seed in seeds]
        finish(out, f"{name}: warm starts", warm_starts, spread)

        # 2. Tune each variant.
        best_lr = choose_learning_rates(out, name, spread)

        # 3. Train and test each variant on each of its seeds. Test the warm starts too.
        tests = []
        for variant, count in study.seeds.items():
            for seed in range(count):
                tests.append((run, name, variant, seed, best_lr[variant], "test"))
        for seed in every_seed:
            tests.append((run, name, "start", seed, 0, "test"))
            tests.append((run, name, "start", seed, 0, "validation"))  # where the curves begin
        finish(out, f"{name}: tests", tests, spread)


# ---- The command ----


def start_worker() -> None:
    torch.set_num_threads(1)  # There is a worker for each core.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="runs/ablate", help="[%(default)s]")
    parser.add_argument(
        "--studies", nargs="+", choices=STUDIES, default=USUAL_STUDIES, help="%(default)s"
    )
    parser.add_argument(
        "--workers", type=int, default=os.cpu_count(), help="processes [%(default)s]"
    )
    flags = parser.parse_args(argv)
    if flags.workers < 1:
        sys.exit("error: --workers must be at least 1")

    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        with get_context("spawn").Pool(flags.workers, initializer=start_worker) as pool:
            run_all(flags.out, flags.studies, pool.imap_unordered)
    except OSError as error:
        sys.exit(f"error: --out {flags.out}: {error}")
    except KeyboardInterrupt:
        sys.exit("\nStopped. The same command picks up from here.")
    print(f"Done. For tables and plots: python -m experiments.report {flags.out}")


if __name__ == "__main__":
    main()
