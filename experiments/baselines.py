"""The paper's baselines (D1, WD1, UniGRPO) and its ablations of SPG, each as a loss and an advantage function.

    python -m experiments.baselines --method d1 --task sudoku        # and any other flag of spg.py

Shape letters are those of spg.py. l_i is the log-probability of the true token i, and A the advantage. The baselines
score one masked copy of each completion per update, so --copies, --beta and --omega do not affect them.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import safetensors.torch
import torch
from torch import Tensor

import spg
from spg import Completion, Loss, LossValue, Model, Update

Advantage = Callable[[Tensor], Tensor]  # rewards (prompts, g) -> (prompts, g)
Weights = dict[str, Tensor]
CLIP, KL_WEIGHT = 0.5, 0.04  # D1's. The SPG paper gives none for its UniGRPO runs, so we use these there too.

# ---- What stands in for log pi. Both functions give l (n, L), which is 0 where not scored, and is_scored (n, L). ----


def score_masks(model: Model, batch: list[Completion], update: Update, masks: list, light: float) -> tuple[Tensor, ...]:
    """Score one copy of each completion under its mask, with a share `light` of the prompt masked."""
    once, remaining = replace(update.settings, copies=1, light_masking=light), iter(masks)
    logp, is_masked, is_valid = spg.masked_logp(
        model, batch, replace(update, settings=once), lambda *_: [next(remaining)]
    )
    return logp[0], is_masked[0] & is_valid


def one_step(model: Model, batch: list[Completion], update: Update) -> tuple[Tensor, ...]:
    """D1's and WD1's estimate: mask the whole completion and a little of the prompt, and guess every token at once."""
    return score_masks(model, batch, update, [[True] * len(c.tokens) for c in batch], update.settings.light_masking)


def rising_masks(model: Model, batch: list[Completion], update: Update) -> tuple[Tensor, ...]:
    """UniGRPO's estimate: a clean prompt, and a masked share that rises from a random start to 1 over the mu updates.

    With mu = 1 the share stays at its start: ending at 1 would turn this into the one-step estimate.
    """
    s, masks = update.settings, []
    for c in batch:
        start = Random(f"share {s.seed} {update.round} {c.index // s.group_size}").random()  # one for each group
        share = 1 - (1 - start) * (1 - update.number / max(s.updates - 1, 1))
        rng, length = Random(f"rising masks {s.seed} {update.round} {update.number} {c.index}"), len(c.tokens)
        chosen = set(rng.sample(range(length), max(math.ceil(share * length), 1)))
        masks.append([i in chosen for i in range(length)])
    return score_masks(model, batch, update, masks, light=0.0)


# ---- GRPO's objective, and the two earlier policies that it compares with. ----


def clipped_objective(logp: Tensor, old: Tensor, ref: Tensor, advantages: Tensor) -> Tensor:
    """Each token's loss. logp, old, ref (n, L), advantages (n,) -> (n, L).

    -min(r A, clip(r, 0.5, 1.5) A) + 0.04 (e^d - d - 1),    r = exp(l - l_old),    d = l_ref - l
    """
    r, d, A = (logp - old).exp(), ref - logp, advantages[:, None]
    return -torch.minimum(r * A, r.clamp(1 - CLIP, 1 + CLIP) * A) + KL_WEIGHT * (d.expm1() - d)


def snapshot(model: Model) -> Weights:
    """Copy the weights that train. With LLaDA those are the adapter's, and the frozen base is shared."""
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


@contextmanager
def swapped(model: Model, weights: Weights) -> Iterator[None]:
    """Run the model with these weights for a while, without gradients."""
    parameters = dict(model.named_parameters())
    current = {name: parameters[name].data for name in weights}
    try:
        for name, tensor in weights.items():
            parameters[name].data = tensor
        with torch.no_grad():
            yield
    finally:
        for name, tensor in current.items():
            parameters[name].data = tensor


def reference_weights(model: Model, update: Update) -> Weights:
    """The weights before RL. A resumed model has lost them, so round 1 leaves them in the run's folder."""
    path, weights = Path(update.settings.out, "reference.safetensors"), snapshot(model)
    if update.settings.out and update.round == 1:
        spg.write(path, safetensors.torch.save(weights))
    elif update.settings.out:
        with spg.reading(source := f"--resume: the model before RL, {path},"):
            saved = safetensors.torch.load_file(path)
        spg.check_fit(source, saved, weights)
        for name, tensor in weights.items():
            tensor.copy_(saved[name])
    return weights


class History:
    """One run's earlier policies: "old" sampled this round, and "ref" is the model before RL."""

    def __init__(self) -> None:
        self.round: int | None = None
        self.old: Weights = {}
        self.ref: Weights = {}

    def token_losses(self, estimate: Callable, model: Model, batch: list[Completion], update: Update) -> tuple:
        """The clipped objective, 0 where not scored, and is_scored: (n, L) each. All three policies see one mask."""
        if update.round != self.round:  # This is the round's first micro-batch, so no step has been taken yet.
            self.round, self.old = update.round, snapshot(model) if update.settings.updates > 1 else {}
            self.ref = self.ref or reference_weights(model, update)
        with swapped(model, self.ref):
            ref = estimate(model, batch, update)[0]
        with swapped(model, self.old):  # At update 0 the old policy is the current one, which saves a pass.
            old = estimate(model, batch, update)[0] if update.number else None
        logp, is_scored = estimate(model, batch, update)
        advantages = logp.new_tensor([c.advantage for c in batch])
        losses = clipped_objective(logp, logp.detach() if old is None else old, ref, advantages)
        return losses.where(is_scored, 0), is_scored


# ---- The baselines. Completions with A = 0 still have a KL term, so only WD1 can skip them. ----


def d1_loss(history: History, model: Model, batch: list[Completion], update: Update) -> LossValue:
    """D1 (diffu-GRPO): the clipped objective on the one-step estimate, averaged over all the update's tokens."""
    losses, _ = history.token_losses(one_step, model, batch, update)
    return losses.sum() / update.total_tokens, {}


def unigrpo_loss(history: History, model: Model, batch: list[Completion], update: Update) -> LossValue:
    """UniGRPO: the clipped objective on random masks, averaged over a completion's scored tokens, then completions."""
    losses, is_scored = history.token_losses(rising_masks, model, batch, update)
    return (losses.sum(-1) / is_scored.sum(-1)).sum() / update.total_completions, {}


def standardised_advantages(rewards: Tensor) -> Tensor:
    """UniGRPO's: A / the group's standard deviation."""
    advantages = spg.group_advantages(rewards)
    return advantages / advantages.square().sum(-1, keepdim=True).div(rewards.shape[-1] - 1).sqrt().clamp(min=1e-6)


def wd1_loss(model: Model, batch: list[Completion], update: Update) -> LossValue:
    """WD1: -sum_j weight_j sum_i l_ji on the one-step estimate, with no ratio, KL term or division by length."""
    batch = [c for c in batch if c.advantage != 0]
    if not batch:
        return torch.zeros(()), {}
    logp, _ = one_step(model, batch, update)
    return -(logp.new_tensor([c.advantage for c in batch]) * logp.sum(-1)).sum(), {}


def wd1_weights(rewards: Tensor) -> Tensor:
    """WD1's stand-in for the advantage: softmax(A) - softmax(-A), within each group."""
    advantages = spg.group_advantages(rewards)
    return advantages.softmax(-1) - (-advantages).softmax(-1)


# ---- The ablations. ----


def fixed_omega_loss(omega: float, model: Model, batch: list[Completion], update: Update) -> LossValue:
    """SPG whatever --omega says: 0 scores bad completions with the ELBO alone, and 1 with the EUBO alone."""
    return spg.spg_loss(model, batch, replace(update, settings=replace(update.settings, omega=omega)))


def positive_advantages(rewards: Tensor) -> Tensor:
    """Drop the bad completions, so that no upper bound is needed."""
    return spg.group_advantages(rewards).clamp(min=0)


# Each entry makes a new (loss, advantage function) for `spg.train`, since a History belongs to one run.
METHODS: dict[str, Callable[[], tuple[Loss, Advantage]]] = {
    "spg": lambda: (spg.spg_loss, spg.group_advantages),
    "elbo": lambda: (partial(fixed_omega_loss, 0.0), spg.group_advantages),
    "eubo": lambda: (partial(fixed_omega_loss, 1.0), spg.group_advantages),
    "no-negatives": lambda: (spg.spg_loss, positive_advantages),
    "random-masks": lambda: (partial(spg.spg_loss, masker=spg.random_masks), spg.group_advantages),
    "d1": lambda: (partial(d1_loss, History()), spg.group_advantages),
    "wd1": lambda: (wd1_loss, wd1_weights),
    "unigrpo": lambda: (partial(unigrpo_loss, History()), standardised_advantages),
}


@dataclass
class Settings(spg.Settings):
    method: str = spg.flag("method", "spg", f"one of {', '.join(METHODS)}; elbo and eubo ignore --omega")


def main(argv: list[str] | None = None) -> None:
    task, settings = spg.parse_flags(argv=argv, kind=Settings)
    if settings.method not in METHODS:
        sys.exit(f"error: --method must be one of {', '.join(METHODS)}, not {settings.method!r}")
    loss, advantage = METHODS[settings.method]()
    spg.train(task, loss=loss, advantage=advantage, settings=settings)


if __name__ == "__main__":
    main()
