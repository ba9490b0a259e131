"""How true is an estimator's gradient? Compare it with the exact policy gradient of the block sampler, on toy models.

    python -m experiments.lab                                # SPG's settings, the baselines and the candidates
    python -m experiments.lab --loss my_module:my_loss       # any loss that `spg.train` takes, beside SPG

Every estimator sees the same models and the same rollouts. docs/lab.md explains the figures.
"""

from __future__ import annotations

import argparse
import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spg
from examples.toy import Toy, gradient, rank, sampler_distribution, save_plot, sequences
from experiments.baselines import METHODS, Advantage
from spg import Completion, Loss, LossValue, Update
from tasks import InputError


@dataclass
class Lab:
    models: int = spg.flag("lab", 20, "random models, over which the error bars are taken", least=2)
    rounds: int = spg.flag("lab", 16, "batches of 16 groups of 6 rollouts, per model", least=2)
    seed: int = spg.flag("lab", 0, "the first model's seed; the others count up from it", least=0)
    pretrain_steps: int = spg.flag("lab", 150, "steps of ordinary masked training; 0 leaves the weights random", 0)
    vocabulary: int = spg.flag("lab", 2, "V: tokens to choose from", least=2)
    gen_length: int = spg.flag("lab", 9, "L: tokens per completion", least=2)
    block_length: int = spg.flag("lab", 3, "B: tokens per block", least=1)
    denoise_steps: int = spg.flag("lab", 0, "forward passes per completion; 0 means L", least=0)
    temperature: float = spg.flag("lab", 0.9, "the sampler's", least=0.1)
    light_masking: float = spg.flag("lab", 0.15, "chance of masking each token of earlier blocks")

    def settings(self) -> spg.Settings:
        """Check these fields, and give what a loss is told: the paper's settings otherwise, with mu = 1."""
        for f in fields(self):
            if not (least := f.metadata["range"][0]) <= getattr(self, f.name) < math.inf:
                raise InputError(f"{spg.dashed(f)} must be a finite number of at least {least}")
        L, B, V = self.gen_length, self.block_length, self.vocabulary
        s = spg.Settings(gen_length=L, block_length=B, denoise_steps=self.denoise_steps or L, updates=1)
        spg.check_settings(s := replace(s, temperature=self.temperature, light_masking=self.light_masking))
        if (L + B) * math.log2(V) > 20:
            raise InputError("too large to enumerate: lower --gen-length, --block-length or --vocabulary")
        return s


@dataclass
class Estimator:
    make: Callable[[], tuple[Loss, Advantage]]  # called afresh for each model, since a loss may keep state
    changes: dict[str, Any] = field(default_factory=dict)  # to the settings

    @classmethod
    def of(cls, loss: Loss, advantage: Advantage = spg.group_advantages, **changes: Any) -> Estimator:
        return cls(lambda: (loss, advantage), changes)


# ---- A case: one model, one reward, the exact gradient of the expected reward, and rollouts. ----


@dataclass
class Case:
    model: Toy
    settings: spg.Settings
    exact: Tensor  # (weights,)
    rollouts: Tensor  # (rounds, prompts * g, L)
    rewards: Tensor  # (rounds, prompts, g)


def random_score(every: Tensor, stream: torch.Generator) -> Tensor:
    """Add up a random term for each pair of tokens, so that no token is good alone. (V^L, L) -> (V^L,), with std 1."""
    x = F.one_hot(every).flatten(1).float()
    score = (x @ torch.randn(x.shape[1], x.shape[1], generator=stream) * x).sum(-1)
    return (score - score.mean()) / score.std()


def pretrain(model: Toy, every: Tensor, steps: int, stream: torch.Generator) -> None:
    """Fit a random distribution under random masks. This draws the orders of unmasking together."""
    teacher, optimizer = (2.5 * random_score(every, stream)).softmax(0), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        x = every[torch.multinomial(teacher, 128, replacement=True, generator=stream)]
        is_masked = torch.rand(x.shape, generator=stream) < torch.rand(len(x), 1, generator=stream)
        optimizer.zero_grad()
        F.cross_entropy(model(x.masked_fill(is_masked, model.mask_id), at=is_masked), x[is_masked]).backward()
        optimizer.step()


def make_case(lab: Lab, seed: int) -> Case:
    s, V, stream = replace(lab.settings(), seed=seed), lab.vocabulary, torch.Generator().manual_seed(10**6 + seed)
    model, every = Toy(s.gen_length, V, seed, 1.0 if lab.pretrain_steps else 3.0), sequences(s.gen_length, V)
    pretrain(model, every, lab.pretrain_steps, stream)
    chance = sampler_distribution(model, s.denoise_steps, s.block_length, s.temperature)
    # The reward is 1 above a threshold on another random score, set so that about half of the rollouts earn it.
    order = random_score(every, stream).argsort()
    reward = (order.argsort() > (chance[order].cumsum(0)[:-1] - 0.5).abs().argmin()).float()
    seeds = torch.randint(2**31, (lab.rounds * s.prompts * s.group_size,), generator=stream).tolist()
    x = spg.generate(
        model, [[]] * len(seeds), s.gen_length, s.denoise_steps, s.block_length, s.temperature, seeds=seeds
    )
    rewards = reward[rank(x, V)].view(lab.rounds, s.prompts, s.group_size)
    return Case(model, s, gradient((chance * reward).sum(), model), x.view(lab.rounds, -1, s.gen_length), rewards)


def exact_loss(model: Toy, batch: list[Completion], update: Update) -> LossValue:
    """Eq. 4 with the sampler's own log-probability: what every estimator stands in for, and a check on the lab."""
    s, x = update.settings, torch.tensor([c.tokens for c in batch])
    logp = sampler_distribution(model, s.denoise_steps, s.block_length, s.temperature)[rank(x, model.vocabulary)].log()
    return -(logp.new_tensor([c.advantage for c in batch]) * logp).sum() / update.total_tokens, {}


# ---- Measuring. The model never takes a step, so each round is one more sample of the same random gradient. ----


def sample_gradients(case: Case, estimator: Estimator) -> Tensor:
    """The direction in which each round's update would move the weights. -> (rounds, weights)"""
    (loss, advantage), s, samples = estimator.make(), replace(case.settings, **estimator.changes), []
    for r, (x, rewards) in enumerate(zip(case.rollouts, case.rewards)):
        pairs = zip(x.tolist(), advantage(rewards).flatten().tolist())
        batch = [Completion([], tokens, A, index) for index, (tokens, A) in enumerate(pairs)]
        value = loss(case.model, batch, Update(s, r + 1, r % s.updates, x.numel(), len(x)))
        if not (isinstance(value, tuple) and isinstance(value[0], Tensor) and value[0].numel() == 1):
            raise InputError("a loss must return (a scalar tensor, a dict of figures), as spg.spg_loss does")
        samples.append(-gradient(value[0], case.model) if value[0].requires_grad else torch.zeros_like(case.exact))
    return torch.stack(samples)


def judge(samples: Tensor, exact: Tensor) -> Tensor:
    """Returns the expected gradient's cosine with the exact one, the noise, and a single update's mean cosine.

    The noise is variance / |expected gradient|^2, so that rescaling a loss changes none of the three.
    """
    mean, variance = samples.mean(0), samples.var(0).sum()
    signal = mean @ mean - variance / len(samples)  # A mean of few samples is too long, by this much on average.
    cosine = mean @ exact / (signal.sqrt() * exact.norm())
    return torch.stack([cosine, variance / signal, F.cosine_similarity(samples, exact[None], eps=1e-30).mean()])


def measure(cases: list[Case], estimator: Estimator) -> Tensor:
    """`judge`'s three figures for each case. -> (models, 3)"""
    return torch.stack([judge(sample_gradients(case, estimator), case.exact) for case in cases])


def mask_variance(case: Case, omegas: list[float]) -> Tensor:
    """Proposition 1: redraw the masks of fixed, bad completions. Returns each omega's variance, then the best omega.

    The gradient is linear in omega, so the two ends give the whole parabola. Variances are relative to omega = 0.
    """
    fixed = replace(case, rollouts=case.rollouts[:1].expand_as(case.rollouts))
    ends = [Estimator.of(spg.spg_loss, lambda rewards: -torch.ones_like(rewards), omega=omega) for omega in (0, 1)]
    lower, upper = (g - g.mean(0) for g in (sample_gradients(fixed, end) for end in ends))
    variances = [lower.lerp(upper, omega).square().sum() / lower.square().sum() for omega in omegas]
    return torch.stack([*variances, -(lower * (upper - lower)).sum() / (upper - lower).square().sum()])


OMEGAS = [0.0, 0.25, 0.5, 0.75, 1.0]
ESTIMATORS = {
    "spg": Estimator(METHODS["spg"]),
    "exact": Estimator.of(exact_loss),
    **{f"omega={omega:g}": Estimator.of(spg.spg_loss, omega=omega) for omega in OMEGAS if omega != 0.5},
    **{f"beta={beta:g}": Estimator.of(spg.spg_loss, beta=beta) for beta in (1.0, 2.0, 9.0)},
    **{f"m={m}": Estimator.of(spg.spg_loss, copies=m) for m in (1, 4)},
    "no-light-masking": Estimator.of(spg.spg_loss, light_masking=0.0),
    **{name: Estimator(METHODS[name]) for name in ("random-masks", "no-negatives", "d1", "wd1", "unigrpo")},
    "unigrpo-mu=4": Estimator(METHODS["unigrpo"], {"updates": 4}),
}


# ---- Reporting. ----


def standard_error(values: Tensor) -> Tensor:
    return values.std(0) / len(values) ** 0.5


def show(values: Tensor, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} +- {standard_error(values):.3f}"


def compare(cases: list[Case], chosen: dict[str, Estimator]) -> dict[str, Tensor]:
    """Print a row for SPG and for each estimator, as it is measured. Returns `measure`'s figures by name."""
    results, line = {}, "{:<20}{:>17}{:>17}{:>17}{:>17}{:>17}".format
    print(line("", "cosine", "minus SPG's", "noise", "one update", "minus SPG's"))
    for name, estimator in ({"spg": ESTIMATORS["spg"]} | chosen).items():
        results[name] = figures = measure(cases, estimator)
        gain = figures - results["spg"]  # Model by model, which cancels most of the spread between them.
        cells = show(figures[:, 0]), show(gain[:, 0], "+"), show(figures[:, 1]), show(figures[:, 2])
        print(line(name, *cells, show(gain[:, 2], "+")), flush=True)
        if not figures.isfinite().all():
            print("  nan: the gradient is 0, is not finite, or is lost in its noise (then raise --rounds)")
    return results


def draw(results: dict[str, Tensor], *axes: Any) -> None:
    titles = ["Cosine of the expected gradient", "Noise (lower is better)", "Cosine of one update"]
    for column, (axis, title) in enumerate(zip(axes, titles)):
        values = torch.stack([figures[:, column] for figures in results.values()], 1)  # (models, estimators)
        axis.axvline(values[:, 0].mean(), color="grey", linewidth=1)
        axis.errorbar(values.mean(0), range(len(results)), xerr=standard_error(values), fmt="o", markersize=4)
        axis.set_yticks(range(len(results)), [name if column == 0 else "" for name in results], fontsize=9)
        axis.set(title=title, ylim=(len(results) - 0.5, -0.5), xlabel="mean and standard error; the line is SPG")
        axis.grid(axis="y", alpha=0.3)


def import_loss(name: str) -> Loss:
    module, _, function = name.partition(":")
    try:
        loss = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"--loss takes MODULE:FUNCTION, and {name} cannot be imported: {error}") from error
    if not callable(loss):
        raise InputError(f"--loss {name} is not a function")
    return loss


def run(lab: Lab, only: list[str], losses: list[str], plot: str) -> None:
    chosen = {name: ESTIMATORS[name] for name in only} | {name: Estimator.of(import_loss(name)) for name in losses}
    s = lab.settings()
    print(f"{lab.models} models, {lab.rounds} rounds of {s.prompts} x {s.group_size} rollouts; +- is a standard error")
    cases = [make_case(lab, lab.seed + i) for i in range(lab.models)]
    results = compare(cases, chosen or ESTIMATORS)
    if not chosen:
        print("\nProposition 1: the variance that masks give a bad completion's gradient, relative to omega = 0")
        figures = torch.stack([mask_variance(case, OMEGAS) for case in cases])
        for name, values in zip([*(f"omega={omega:g}" for omega in OMEGAS), "the best omega"], figures.T):
            print(f"{name:<20}{show(values):>17}")
    save_plot(plot, 3, partial(draw, results))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Compare gradient estimators with the exact policy gradient.")
    parser.error = lambda message: sys.exit(f"error: {message}")  # type: ignore[method-assign, assignment]
    parser.add_argument("--loss", nargs="+", default=[], metavar="MODULE:FUNCTION", help="your own losses, beside SPG")
    parser.add_argument("--only", nargs="+", default=[], choices=ESTIMATORS, metavar="NAME", help="of %(choices)s")
    parser.add_argument("--plot", default="runs/lab.png", help="where to save the plot [%(default)s]")
    for f in fields(Lab):
        help = f"{f.metadata['help']} [{f.default}]"
        parser.add_argument(spg.dashed(f), type=type(f.default), default=f.default, help=help)
    flags = parser.parse_args(argv)
    torch.set_num_threads(1)  # The tensors are too small to share out.
    try:
        run(Lab(**{f.name: getattr(flags, f.name) for f in fields(Lab)}), flags.only, flags.loss, flags.plot)
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
