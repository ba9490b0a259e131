"""How true is an estimator's gradient? Compare it with the exact policy gradient, on toy models.

    python -m experiments.lab                            # SPG's settings, and the baselines
    python -m experiments.lab --loss my_module:my_loss   # any loss that `spg.train` takes

The policy is the block sampler. Every estimator sees the same models and the same rollouts, which
lab_cases.py makes. docs/lab.md explains the figures.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import spg
from examples.toy import gradient, rank
from experiments import lab_cases
from experiments.baselines import METHODS, Advantage
from experiments.figures import error_bars, save_plot
from experiments.lab_cases import Case, Lab, make_case, sampler_chances
from spg import Completion, Loss, LossValue, Update
from spg_support.run.flags import Parser
from tasks import InputError

# ---- The estimators ----


@dataclass
class Estimator:
    make: Callable[[], tuple[Loss, Advantage]]  # called for each model, since a loss may keep state
    changes: dict[str, Any] = field(default_factory=dict)  # to the settings

    @classmethod
    def of(
        cls, loss: Loss, advantage: Advantage = spg.group_advantages, **changes: Any
    ) -> Estimator:
        return cls(lambda: (loss, advantage), changes)


def exact_loss(model: Any, batch: list[Completion], update: Update) -> LossValue:
    """Eq. 4 with the sampler's own log-probability, which only a toy model can give.

    It is what every estimator stands in for, and a check on the lab.
    """
    x = torch.tensor([completion.tokens for completion in batch])
    chance = sampler_chances(model, update.settings)
    logp = chance[rank(x, model.vocabulary)].log()

    advantages = logp.new_tensor([completion.advantage for completion in batch])
    return -(advantages * logp).sum() / update.total_tokens, {}


ESTIMATORS = {
    "spg": Estimator(METHODS["spg"]),
    "exact": Estimator.of(exact_loss),
    # SPG, with one thing changed.
    "omega=0": Estimator.of(spg.spg_loss, omega=0.0),
    "omega=0.25": Estimator.of(spg.spg_loss, omega=0.25),
    "omega=0.75": Estimator.of(spg.spg_loss, omega=0.75),
    "omega=1": Estimator.of(spg.spg_loss, omega=1.0),
    "beta=1": Estimator.of(spg.spg_loss, beta=1.0),
    "beta=2": Estimator.of(spg.spg_loss, beta=2.0),
    "beta=9": Estimator.of(spg.spg_loss, beta=9.0),
    "m=1": Estimator.of(spg.spg_loss, copies=1),
    "m=4": Estimator.of(spg.spg_loss, copies=4),
    "no-light-masking": Estimator.of(spg.spg_loss, light_masking=0.0),
    "random-masks": Estimator(METHODS["random-masks"]),
    "no-negatives": Estimator(METHODS["no-negatives"]),
    # The baselines.
    "d1": Estimator(METHODS["d1"]),
    "wd1": Estimator(METHODS["wd1"]),
    "unigrpo": Estimator(METHODS["unigrpo"]),
    "unigrpo-mu=4": Estimator(METHODS["unigrpo"], {"updates": 4}),
}


# ---- Measuring. The model never steps, so each round samples the same random gradient. ----

COSINE, NOISE, ONE_UPDATE = 0, 1, 2  # the order of `judge`'s figures
OMEGAS = [0.0, 0.25, 0.5, 0.75, 1.0]  # at which to check Proposition 1


def sample_gradients(case: Case, estimator: Estimator) -> Tensor:
    """The direction in which each round's update would move the weights. -> (rounds, weights)"""
    loss, advantage = estimator.make()
    settings = replace(case.settings, **estimator.changes)

    directions = []
    for i, (rollouts, rewards) in enumerate(zip(case.rollouts, case.rewards)):
        batch = make_batch(rollouts, advantage(rewards))
        update = Update(
            settings=settings,
            round=i + 1,
            number=i % settings.updates,  # The rounds take turns at being each of the mu updates.
            total_tokens=rollouts.numel(),
            total_completions=len(rollouts),
        )
        value = checked_loss(loss(case.model, batch, update))

        # A round with nothing to learn from gives a constant.
        if value.requires_grad:
            directions.append(-gradient(value, case.model))
        else:
            directions.append(torch.zeros_like(case.exact))
    return torch.stack(directions)


def make_batch(rollouts: Tensor, advantages: Tensor) -> list[Completion]:
    """rollouts (prompts * g, L), advantages (prompts, g) -> what a loss takes"""
    pairs = zip(rollouts.tolist(), advantages.flatten().tolist())
    return [
        Completion(prompt=[], tokens=tokens, advantage=advantage, index=index)
        for index, (tokens, advantage) in enumerate(pairs)
    ]


def checked_loss(returned: Any) -> Tensor:
    """The scalar in what a loss returned. The loss may be the user's own."""
    if isinstance(returned, tuple):
        value = returned[0]
        if isinstance(value, Tensor) and value.numel() == 1:
            return value
    raise InputError(
        "a loss must return (a scalar tensor, a dict of figures), as spg.spg_loss does"
    )


def judge(samples: Tensor, exact: Tensor) -> Tensor:
    """Three figures, none of which changes when a loss is rescaled.

        cosine        of the expected gradient with the exact one
        noise         variance / |expected gradient|^2
        one update    the mean cosine of a single sample with the exact gradient

    samples (rounds, weights), exact (weights,) -> (3,)
    """
    mean = samples.mean(0)
    variance = samples.var(0).sum()

    # Estimate |expected gradient|^2. A mean of few samples is too long, by this much on average.
    excess = variance / len(samples)
    signal = mean @ mean - excess

    cosine = mean @ exact / (signal.sqrt() * exact.norm())
    noise = variance / signal
    one_update = F.cosine_similarity(samples, exact[None], eps=1e-30).mean()
    return torch.stack([cosine, noise, one_update])


def measure(cases: list[Case], estimator: Estimator) -> Tensor:
    """`judge`'s three figures for each case. -> (models, 3)"""
    figures = [judge(sample_gradients(case, estimator), case.exact) for case in cases]
    return torch.stack(figures)


def mask_variance(case: Case, omegas: list[float]) -> Tensor:
    """Proposition 1: the variance that masks give the gradient of bad completions.

    Returns each omega's variance, relative to that of omega = 0, and then the best omega.
    """
    # The gradient is linear in omega, so the two ends give the whole parabola.
    lower = mask_noise(case, omega=0)
    upper = mask_noise(case, omega=1)

    figures = []
    for omega in omegas:
        mixed = lower.lerp(upper, omega)
        figures.append(mixed.square().sum() / lower.square().sum())

    # |lower + omega * difference|^2 is least where its derivative is 0.
    difference = upper - lower
    best_omega = -(lower * difference).sum() / difference.square().sum()
    return torch.stack([*figures, best_omega])


def mask_noise(case: Case, omega: float) -> Tensor:
    """How SPG's gradient strays from its mean when only the masks change. -> (rounds, weights)"""

    def all_bad(rewards: Tensor) -> Tensor:
        return -torch.ones_like(rewards)

    # Every round gets the first round's completions.
    fixed = replace(case, rollouts=case.rollouts[:1].expand_as(case.rollouts))
    samples = sample_gradients(fixed, Estimator.of(spg.spg_loss, all_bad, omega=omega))
    return samples - samples.mean(0)


# ---- Reporting ----


def standard_error(values: Tensor) -> Tensor:
    return values.std(0) / len(values) ** 0.5


def show(values: Tensor, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} +- {standard_error(values):.3f}"


def print_row(name: str, cells: list[str]) -> None:
    columns = "".join(f"{cell:>17}" for cell in cells)
    print(f"{name:<20}{columns}", flush=True)


def compare(cases: list[Case], chosen: dict[str, Estimator]) -> dict[str, Tensor]:
    """Print a row for SPG and for each estimator. Returns `measure`'s figures by name."""
    estimators = {"spg": ESTIMATORS["spg"]} | chosen
    print_row("", ["cosine", "minus SPG's", "noise", "one update", "minus SPG's"])

    results = {}
    for name, estimator in estimators.items():
        figures = measure(cases, estimator)
        results[name] = figures

        # Subtract model by model, which cancels most of the spread between them.
        gain = figures - results["spg"]
        cells = [
            show(figures[:, COSINE]),
            show(gain[:, COSINE], sign="+"),
            show(figures[:, NOISE]),
            show(figures[:, ONE_UPDATE]),
            show(gain[:, ONE_UPDATE], sign="+"),
        ]
        print_row(name, cells)
        if not figures.isfinite().all():
            print(
                "  nan: the gradient is 0, is not finite, or is lost in its noise "
                "(then raise --rounds)"
            )
    return results


def print_mask_variance(cases: list[Case]) -> None:
    print(
        "\nProposition 1: the variance that masks give a bad completion's gradient, "
        "relative to omega = 0"
    )
    figures = torch.stack([mask_variance(case, OMEGAS) for case in cases])
    for column, omega in enumerate(OMEGAS):
        print_row(f"omega={omega:g}", [show(figures[:, column])])
    print_row("the best omega", [show(figures[:, -1])])


def draw(results: dict[str, Tensor], *axes: Any) -> None:
    """Give each of `judge`'s figures a panel, with a row for each estimator. SPG's is the first."""
    titles = ["Cosine of the expected gradient", "Noise (lower is better)", "Cosine of one update"]
    measured = torch.stack(list(results.values()), dim=1)  # (models, estimators, 3)

    for column, (axis, title) in enumerate(zip(axes, titles)):
        values = measured[:, :, column]
        names = [name if column == 0 else "" for name in results]  # only on the leftmost panel
        error_bars(axis, names, values.mean(0).tolist(), standard_error(values).tolist())
        axis.set(title=title, xlabel="mean and standard error; the line is SPG")


# ---- The command ----


def import_loss(name: str) -> Loss:
    module, _, function = name.partition(":")
    try:
        loss = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"--loss takes MODULE:FUNCTION, and {name} cannot be imported: {error}"
        ) from error

    if not callable(loss):
        raise InputError(f"--loss {name} is not a function")
    return loss


def run(lab: Lab, only: list[str], losses: list[str], plot: str) -> None:
    chosen = {name: ESTIMATORS[name] for name in only}
    for name in losses:
        chosen[name] = Estimator.of(import_loss(name))

    settings = lab.settings()
    print(
        f"{lab.models} models, {lab.rounds} rounds of {settings.prompts} x {settings.group_size} "
        "rollouts; +- is a standard error"
    )
    cases = [make_case(lab, lab.seed + i) for i in range(lab.models)]

    # If the user picked nothing, show everything.
    if chosen:
        results = compare(cases, chosen)
    else:
        results = compare(cases, ESTIMATORS)
        print_mask_variance(cases)
    save_plot(plot, panels=3, draw=partial(draw, results))


def make_parser() -> Parser:
    parser = Parser(description="Compare gradient estimators with the exact policy gradient.")
    parser.add_argument(
        "--loss",
        nargs="+",
        default=[],
        metavar="MODULE:FUNCTION",
        help="your own losses, beside SPG",
    )
    parser.add_argument(
        "--only", nargs="+", default=[], choices=ESTIMATORS, metavar="NAME", help="of %(choices)s"
    )
    parser.add_argument(
        "--plot", default="runs/lab.png", help="where to save the plot [%(default)s]"
    )
    for flag in fields(Lab):
        parser.add_argument(
            spg.dashed(flag),
            type=type(flag.default),
            default=flag.default,
            help=f"{flag.metadata['help']} [{flag.default}]",
        )
    return parser


def main(argv: list[str] | None = None) -> None:
    flags = make_parser().parse_args(argv)
    lab = Lab(**{flag.name: getattr(flags, flag.name) for flag in fields(Lab)})
    torch.set_num_threads(1)  # The tensors are too small to share out.

    try:
        run(lab, flags.only, flags.loss, flags.plot)
    except InputError as error:
        sys.exit(f"error: {error}")


# These steps of making a case can be imported from here too.
pretrain = lab_cases.pretrain
random_score = lab_cases.random_score

if __name__ == "__main__":
    main()
