"""The paper's claims at the paper's settings, as `spg.Trainer` learns `spg.Sorting`.

This is the study `sorting` of experiments.ablate. A run takes seconds, so every method is tried at
every rate on five seeds, and then at its best rate on ten others. All share the warm starts.
"""

import io
import json
import math
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import safetensors.torch
import torch
from tqdm import tqdm

import spg
from experiments.baselines import METHODS
from experiments.tables import percent, print_header, print_row
from spg_support import checkpoint

# Three blocks, a token at a time. The rest is the paper's recipe, but for the rate, which is tuned.
RECIPE = spg.Recipe(
    gen_length=6, block_length=2, denoise_steps=6, warm_steps=800, rounds=30, prompts=8
)
VARIANTS = [*METHODS, "cache"]
RATES = [5e-5, 1e-4, 2e-4, 4e-4, 8e-4]
TUNING_SEEDS = range(100, 105)
START = "start"  # the variant that only does its seed's warm start


@dataclass(frozen=True)
class Trial:
    variant: str
    seed: int
    lr: float = 0.0


@dataclass
class Study:
    out: Path
    recipe: spg.Recipe
    test_size: int
    spread: Callable = map  # It may share the trials among processes.

    def file(self, trial: Trial) -> Path:
        return self.out / f"{trial.variant}-lr{trial.lr:g}-seed{trial.seed}.json"

    def run(self, trial: Trial) -> None:
        """Do the warm start, or train from it by the trial's method, and write down the score."""
        torch.set_num_threads(1)
        task = spg.Sorting()
        train, test = task.problems()
        if trial.seed in TUNING_SEEDS:  # No rate is chosen on the test's problems.
            train, test = train[len(test) :], train[: len(test)]

        s = replace(self.recipe, seed=trial.seed, lr=trial.lr, cache=trial.variant == "cache")
        loss, advantage = METHODS.get(trial.variant, METHODS["spg"])()
        torch.manual_seed(s.seed)
        model = spg.tiny_model()
        trainer = spg.Trainer(task, model, spg.TinyTokenizer(), s, loss, advantage)

        start = self.out / f"seed{trial.seed}.safetensors"
        with redirect_stderr(io.StringIO()):  # Its bars would scribble over the study's own.
            if trial.variant == START:
                spg.warm_start(trainer, train, task.teacher, peak_lr=3e-3)
                checkpoint.write_tensors(start, model.state_dict())
            else:
                model.load_state_dict(safetensors.torch.load_file(start))
                trainer.learn(train)
            score, _ = trainer.evaluate(test[: self.test_size], "test")
        checkpoint.write(self.file(trial), json.dumps(score))

    def finish(self, label: str, trials: list[Trial]) -> None:
        todo = [trial for trial in trials if not self.file(trial).exists()]
        ended = self.spread(replace(self, spread=map).run, todo)  # A pool cannot be sent to itself.
        for _ in tqdm(ended, desc=label, total=len(trials), initial=len(trials) - len(todo)):
            pass

    def scores(self, variant: str, seeds: range, lr: float = 0.0) -> list[float]:
        files = [self.file(Trial(variant, seed, lr)) for seed in seeds]
        return [json.loads(file.read_bytes())["accuracy"] for file in files]

    def tune(self) -> dict[str, float]:
        """Each variant's rate: the one with the best mean score on the tuning seeds."""
        self.finish("warm starts for tuning", [Trial(START, seed) for seed in TUNING_SEEDS])
        grid = product(VARIANTS, TUNING_SEEDS, RATES)
        self.finish("learning rates", [Trial(variant, seed, lr) for variant, seed, lr in grid])

        best = {}
        for variant in VARIANTS:
            means = {lr: fmean(self.scores(variant, TUNING_SEEDS, lr)) for lr in RATES}
            best[variant] = max(RATES, key=means.__getitem__)
        return best

    def report(self, seeds: range) -> None:
        rates = self.tune()
        self.finish("warm starts", [Trial(START, seed) for seed in seeds])
        self.finish("sorting", [Trial(v, seed, lr) for v, lr in rates.items() for seed in seeds])

        print("\nsorting: test problems sorted after the last round, in %. The last two columns")
        print("compare a variant with SPG seed by seed: the mean lead, and its standard error.")
        print_header("Variant", "Rate", "By seed", "Mean", "Lowest to highest", "Lead", "Error")
        of_spg = self.scores("spg", seeds, rates["spg"])
        for variant, lr in ({START: 0.0} | rates).items():
            scores = self.scores(variant, seeds, lr)
            leads = [score - other for score, other in zip(scores, of_spg)]
            error = stdev(leads) / math.sqrt(len(leads)) if len(leads) > 1 else math.nan
            spread = percent(min(scores), max(scores), between=" to ")
            figures = [percent(*scores), percent(fmean(scores)), spread, percent(fmean(leads))]
            print_row(variant, f"{lr:g}", *figures, percent(error))
