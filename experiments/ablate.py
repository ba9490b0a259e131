"""The paper's experiments at tiny scale: every method from the same warm starts, with the same budget of rollouts.

    python -m experiments.ablate        # runs what is missing from --out, on all cores
    python -m experiments.report        # turns the results into tables and plots

Each method's learning rate is chosen on validation, from the same three. Only the chosen one ever sees the test set.
"""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

import spg
from experiments.baselines import METHODS
from tasks import TAGGED, TASKS, Problem, Splits, Task

LEARNING_RATES = (1e-4, 3e-4, 1e-3)


def blind_guess(problem: Problem, rng: Random) -> str:
    """A teacher who never looks at the solution: it keeps the clues and fills the blanks at random."""
    return TAGGED % "".join(rng.choice("1234") if clue == "0" else clue for clue in problem["puzzle"])


def shuffled_advantages(rewards: Tensor) -> Tensor:
    """The control: the right advantages, on the wrong completions. Whatever it gains does not come from rewards."""
    return spg.group_advantages(rewards.gather(1, torch.rand(rewards.shape).argsort(1)))


STARTS = {  # the warm starts: a task, and its flags
    "sudoku": (TASKS["sudoku"], ""),
    "countdown": (TASKS["countdown"], ""),
    "blind": (replace(TASKS["sudoku"], demonstrate=blind_guess), "--warm-steps 400"),
}
VARIANTS = METHODS | {
    "shuffled-rewards": lambda: (spg.spg_loss, shuffled_advantages),
    "cache": METHODS["spg"],
}


@dataclass
class Study:
    start: str
    flags: str
    seeds: dict[str, int]  # for each variant
    learning_rates: tuple[float, ...] = LEARNING_RATES
    block_lengths: tuple[int, ...] = ()  # under which to test the headline methods again


HEADLINE = ("spg", "d1", "wd1", "unigrpo")
ALL = dict.fromkeys(HEADLINE, 5) | dict.fromkeys(("elbo", "eubo", "no-negatives", "random-masks"), 3)
# Two updates a round, so that the baselines' ratios and clipping take part. Four blocks, so that the maskers differ.
SUDOKU = "--updates 2 --prompts 8 --lr-half-life 40 --block-length 5 --denoise-steps 4"
STUDIES = {
    "default": Study("sudoku", "", dict.fromkeys(("spg", "cache", "shuffled-rewards"), 3), learning_rates=(1.3e-4,)),
    "sudoku": Study("sudoku", f"{SUDOKU} --rounds 16 --eval-steps 20", ALL, block_lengths=(5, 10, 20)),
    "countdown": Study("countdown", "--updates 2 --rounds 30 --prompts 8", ALL, block_lengths=(2, 4, 8)),
    "blind": Study("blind", f"{SUDOKU} --rounds 30", dict.fromkeys(HEADLINE, 3)),
}


@cache
def data_for(start: str) -> tuple[Task, Splits]:
    task = STARTS[start][0].for_tiny()
    return task, task.load("", "", True)


def make_trainer(start: str, seed: int, flags: str, variant: str = "spg") -> spg.Trainer:
    settings = spg.parse_flags(STARTS[start][0], f"--tiny --seed {seed} {flags}".split())[1]
    torch.manual_seed(seed)
    return spg.Trainer(data_for(start)[0], spg.tiny_model(), spg.TinyTokenizer(), settings, *VARIANTS[variant]())


def warm(out: Path, start: str, seed: int) -> bytes:
    trainer = make_trainer(start, seed, STARTS[start][1])
    spg.warm_start(trainer, data_for(start)[1].train)
    return safetensors.torch.save(trainer.model.state_dict())


def run(out: Path, name: str, variant: str, seed: int, lr: float, split: str) -> list[dict[str, Any]]:
    """Train one variant, and score it on `split`. With the variant "start", score the warm start as it is."""
    study, data = STUDIES[name], data_for(STUDIES[name].start)[1]
    flags = f"{study.flags} --lr {lr}" + " --cache" * (variant == "cache")
    trainer = make_trainer(study.start, seed, flags, "spg" if variant == "start" else variant)
    trainer.model.load_state_dict(safetensors.torch.load_file(out / f"{study.start}-{seed}.safetensors"))
    s, rng = trainer.settings, Random(seed)
    rounds = [] if variant == "start" else range(1, s.rounds + 1)
    rewards = [trainer.run_round(rng.sample(data.train, s.prompts), round)["reward"] for round in rounds]
    score, samplers = trainer.evaluate(getattr(data, split), split)[0], {}
    for B in study.block_lengths if split == "test" and variant in HEADLINE and seed < 3 else ():
        for order in ("confidence", "random"):
            trainer.settings = replace(s, block_length=B, random_order=order == "random", eval_steps=8)
            samplers[f"{B}, {order}"] = trainer.evaluate(data.test, "test")[0]["accuracy"]
    key = {"study": name, "variant": variant, "seed": seed, "lr": lr, "split": split}
    return [key | {"score": score, "rewards": rewards, "samplers": samplers}]


def start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    spg.progress = partial(tqdm, disable=True)


def path_of(out: Path, job: tuple) -> Path:
    return out / ("-".join(map(str, job[1:])) + (".safetensors" if job[0] is warm else ".json"))


def do(out: Path, job: tuple) -> tuple[Path, Any]:
    return path_of(out, job), job[0](out, *job[1:])


def run_all(out: Path, names: list[str], spread: Callable) -> None:
    """A job is a function and its arguments. Its result is one file, so a second call skips what is finished."""

    def finish(label: str, jobs: list[tuple]) -> None:
        todo = [job for job in jobs if not path_of(out, job).exists()]
        for path, result in tqdm(spread(partial(do, out), todo), label, len(jobs), initial=len(jobs) - len(todo)):
            spg.write(path, result)

    def merit(name: str, variant: str, lr: float) -> tuple[float, float]:
        score = json.loads(path_of(out, (run, name, variant, 0, lr, "validation")).read_bytes())["score"]
        return score["accuracy"], score["reward"]

    for name in names:
        study = STUDIES[name]
        seeds, rates = range(max(study.seeds.values())), study.learning_rates
        finish(f"{name}: warm starts", [(warm, study.start, seed) for seed in seeds])
        chosen = dict.fromkeys(study.seeds, rates[0])
        if len(rates) > 1:
            finish(f"{name}: learning rates", [(run, name, v, 0, lr, "validation") for v in chosen for lr in rates])
            chosen = {variant: max(rates, key=partial(merit, name, variant)) for variant in chosen}
        jobs = [(run, name, v, seed, chosen[v], "test") for v, count in study.seeds.items() for seed in range(count)]
        finish(f"{name}: tests", jobs + [(run, name, "start", seed, 0, "test") for seed in seeds])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default="runs/ablate", help="[%(default)s]")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES), help="[all]")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes [%(default)s]")
    flags = parser.parse_args(argv)
    if flags.workers < 1:
        sys.exit("error: --workers must be at least 1")
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        with get_context("spawn").Pool(flags.workers, start_worker) as pool:
            run_all(flags.out, flags.studies, pool.imap_unordered)
    except OSError as error:
        sys.exit(f"error: --out {flags.out}: {error}")
    except KeyboardInterrupt:
        sys.exit("\nStopped. The same command picks up from here.")
    print(f"Done. For tables and plots: python -m experiments.report {flags.out}")


if __name__ == "__main__":
    main()
