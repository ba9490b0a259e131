"""The paper's baselines (D1, WD1, UniGRPO) and its ablations of SPG.

    python -m experiments.baselines --method d1 --task sudoku        # and any other flag of spg.py

Each method is a loss and an advantage function. A flag that the method has no use for is refused.

l_i is the log-probability of the true token i, and A the advantage. Shapes: N completions (g per
prompt) of L tokens. A round takes mu updates.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

import spg
from spg import Advantage, Completion, Loss, LossValue, Model, Update
from spg_support import checkpoint, failures, flags
from tasks import TASKS

Weights = dict[str, Tensor]

# These are D1's. The SPG paper gives none for its UniGRPO runs, so we use them there too.
CLIP = 0.5
KL_WEIGHT = 0.04

REFERENCE = "reference.safetensors"  # in the run's folder

# ---- What stands in for log pi ----


class Estimate(NamedTuple):
    logp: Tensor  # (N, L): l, which is 0 where not scored
    is_scored: Tensor  # (N, L)


def score_masks(
    model: Model, batch: list[Completion], update: Update, masks: list[list[bool]], light: float
) -> Estimate:
    """Score one copy of each completion under its mask, masking a share `light` of the prompt."""
    settings = replace(update.settings, copies=1, light_masking=light)
    update = replace(update, settings=settings)

    # `masked_logp` calls its masker once for each completion, in order.
    remaining = iter(masks)

    def next_mask(*_: object) -> list[list[bool]]:
        return [next(remaining)]

    logp, is_masked, is_valid = spg.masked_logp(model, batch, update, next_mask)
    return Estimate(logp=logp[0], is_scored=is_masked[0] & is_valid)  # Copy 0 is the only one.


def one_step(model: Model, batch: list[Completion], update: Update) -> Estimate:
    """D1's and WD1's estimate: guess the whole completion at once, from a lightly masked prompt."""
    masks = [[True] * len(completion.tokens) for completion in batch]
    return score_masks(model, batch, update, masks, light=update.settings.light_masking)


def rising_masks(model: Model, batch: list[Completion], update: Update) -> Estimate:
    """UniGRPO's estimate: a clean prompt, and a random mask that grows with each update."""
    masks = [rising_mask(completion, update) for completion in batch]
    return score_masks(model, batch, update, masks, light=0.0)


def rising_mask(completion: Completion, update: Update) -> list[bool]:
    """Mask a share of the tokens that rises from a random start to 1 over the mu updates.

    With mu = 1 the share stays at its start: ending at 1 would make this the one-step estimate.
    """
    settings = update.settings

    # A group's completions share one start.
    group = completion.index // settings.group_size
    start = Random(f"share {settings.seed} {update.round} {group}").random()
    progress = update.number / max(settings.updates - 1, 1)  # from 0 to 1
    share = 1 - (1 - start) * (1 - progress)

    # Each completion draws its own positions, and at least one.
    rng = Random(f"rising masks {settings.seed} {update.round} {update.number} {completion.index}")
    length = len(completion.tokens)
    count = max(math.ceil(share * length), 1)
    chosen = set(rng.sample(range(length), count))
    return [i in chosen for i in range(length)]


# ---- GRPO's objective, and the two earlier policies that it compares with ----


def clipped_objective(logp: Tensor, old: Tensor, ref: Tensor, advantages: Tensor) -> Tensor:
    """Each token's loss.

        -min(r A, clip(r, 0.5, 1.5) A) + 0.04 (e^d - d - 1),   r = exp(l - l_old),   d = l_ref - l

    logp, old, ref (N, L), advantages (N,) -> (N, L)
    """
    A = advantages[:, None]
    r = (logp - old).exp()
    d = ref - logp

    # Clipping takes away the gain from moving far from the policy that sampled the batch.
    gain = torch.minimum(r * A, r.clamp(1 - CLIP, 1 + CLIP) * A)

    # This estimate of the KL divergence from the model before RL is never negative.
    divergence = d.expm1() - d
    return -gain + KL_WEIGHT * divergence


def snapshot(model: Model) -> Weights:
    """Copy the weights that train. With LLaDA those are the adapter's, and the base is shared."""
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
    """The weights before RL. A resumed model has lost them, so the run's folder keeps them."""
    weights = snapshot(model)
    folder = getattr(update.settings, "out", "")
    if not folder:  # Then there is no resuming.
        return weights
    path = Path(folder, REFERENCE)

    # In round 1 the model still has them.
    if update.round == 1:
        if spg.RANK == 0:
            checkpoint.write_tensors(path, weights)
        return weights

    # Copying into the snapshot puts each tensor on its device.
    with failures.reading(f"--resume: the model before RL, {path},"):
        saved = safetensors.torch.load_file(path)
        for name, weight in weights.items():
            weight.copy_(saved[name])
    return weights


class History:
    """One run's earlier policies: "old" sampled this round, and "ref" is the model before RL."""

    def __init__(self) -> None:
        self.round: int | None = None
        self.old: Weights = {}
        self.ref: Weights = {}

    def start_round(self, model: Model, update: Update) -> None:
        self.round = update.round

        # Only a round's later updates need the old policy.
        self.old = snapshot(model) if update.settings.updates > 1 else {}
        if not self.ref:
            self.ref = reference_weights(model, update)

    def token_losses(
        self, estimate: Callable, model: Model, batch: list[Completion], update: Update
    ) -> tuple[Tensor, Tensor]:
        """Returns the clipped objective, 0 where not scored, and is_scored: (N, L) each."""
        # At a round's first call no step has been taken, so the model is the old policy.
        if update.round != self.round:
            self.start_round(model, update)

        # Score under the three policies. The update seeds the masks, so all three see the same.
        with swapped(model, self.ref):
            ref, _ = estimate(model, batch, update)
        if update.number == 0:
            # The old policy is still the current one, which saves a pass.
            logp, is_scored = estimate(model, batch, update)
            old = logp.detach()
        else:
            with swapped(model, self.old):
                old, _ = estimate(model, batch, update)
            logp, is_scored = estimate(model, batch, update)

        advantages = logp.new_tensor([completion.advantage for completion in batch])
        losses = clipped_objective(logp, old, ref, advantages)
        return losses.where(is_scored, 0), is_scored


# ---- The baselines. Completions with A = 0 still have a KL term, so only WD1 can skip them. ----


def d1_loss(history: History, model: Model, batch: list[Completion], update: Update) -> LossValue:
    """D1 (diffu-GRPO): the clipped objective on the one-step estimate, averaged over all tokens."""
    losses, _ = history.token_losses(one_step, model, batch, update)
    return losses.sum() / update.total_tokens, {}


def unigrpo_loss(
    history: History, model: Model, batch: list[Completion], update: Update
) -> LossValue:
    """UniGRPO: the clipped objective on random masks. Every completion counts the same."""
    losses, is_scored = history.token_losses(rising_masks, model, batch, update)
    per_completion = losses.sum(-1) / is_scored.sum(-1)  # (N,)
    return per_completion.sum() / update.total_completions, {}


def standardised_advantages(rewards: Tensor) -> Tensor:
    """UniGRPO's: A / the group's standard deviation."""
    advantages = spg.group_advantages(rewards)
    g = rewards.shape[-1]
    variance = advantages.square().sum(-1, keepdim=True) / (g - 1)

    # A group of equal rewards would give 0 / 0.
    return advantages / variance.sqrt().clamp(min=1e-6)


def wd1_loss(model: Model, batch: list[Completion], update: Update) -> LossValue:
    """WD1: -sum_j weight_j sum_i l_ji, on the one-step estimate.

    There is no ratio, KL term or division by length.
    """
    batch = [completion for completion in batch if completion.advantage != 0]
    if not batch:
        return torch.zeros(()), {}

    logp, _ = one_step(model, batch, update)
    weights = logp.new_tensor([completion.advantage for completion in batch])  # (N,)
    return -(weights * logp.sum(-1)).sum(), {}


def wd1_weights(rewards: Tensor) -> Tensor:
    """WD1's stand-in for the advantage: softmax(A) - softmax(-A), within each group."""
    advantages = spg.group_advantages(rewards)
    return advantages.softmax(-1) - (-advantages).softmax(-1)


# ---- The ablations ----


def fixed_omega_loss(
    omega: float, model: Model, batch: list[Completion], update: Update
) -> LossValue:
    """SPG with a fixed omega: 0 scores bad completions by the ELBO alone, and 1 by the EUBO."""
    settings = replace(update.settings, omega=omega)
    return spg.spg_loss(model, batch, replace(update, settings=settings))


def even_elbo(logp: Tensor, is_masked: Tensor, is_valid: Tensor) -> Tensor:
    """An ELBO that counts a token once, however many copies mask it, as the EUBO does.

    It is not the paper's. docs/tutorial.md, section 7, tells why it matters with many copies.
    """
    is_scored = is_masked & is_valid
    number_masked = is_scored.sum(dim=-1, keepdim=True)  # (m, N, 1)
    weights = is_scored / number_masked.clamp(min=1)  # as in `spg.elbo`: 1 / k where scored

    # Average each token over the copies that mask it, and only then average over the tokens.
    has_estimate = is_scored.any(dim=0)  # (N, L)
    per_token = (weights * logp).sum(dim=0) / weights.sum(dim=0).where(has_estimate, 1)
    return spg.mean_where(per_token, has_estimate)


def even_elbo_loss(model: Model, batch: list[Completion], update: Update) -> LossValue:
    """`spg.spg_loss`, with that ELBO for good completions and in the mixture."""
    s = update.settings
    batch = [completion for completion in batch if completion.advantage != 0]
    if not batch:
        return torch.zeros(()), {}

    logp, is_masked, is_valid = spg.masked_logp(model, batch, update, spg.block_masks)
    lower = even_elbo(logp, is_masked, is_valid)
    upper = spg.eubo(logp, is_masked, is_valid, s.beta)

    advantages = logp.new_tensor([completion.advantage for completion in batch])
    objective = spg.sandwich(lower, upper, advantages, is_valid.sum(dim=-1), s.omega)
    return -objective / update.total_tokens, {"elbo": lower, "eubo": upper}


def positive_advantages(rewards: Tensor) -> Tensor:
    """Drop the bad completions, so that no upper bound is needed."""
    return spg.group_advantages(rewards).clamp(min=0)


# ---- The command ----

# Each entry makes a new loss and advantage function, since a History belongs to one run.
METHODS: dict[str, Callable[[], tuple[Loss, Advantage]]] = {
    "spg": lambda: (spg.spg_loss, spg.group_advantages),
    "elbo": lambda: (partial(fixed_omega_loss, 0.0), spg.group_advantages),
    "eubo": lambda: (partial(fixed_omega_loss, 1.0), spg.group_advantages),
    "no-negatives": lambda: (spg.spg_loss, positive_advantages),
    "random-masks": lambda: (partial(spg.spg_loss, masker=spg.random_masks), spg.group_advantages),
    "even-elbo": lambda: (even_elbo_loss, spg.group_advantages),
    "d1": lambda: (partial(d1_loss, History()), spg.group_advantages),
    "wd1": lambda: (wd1_loss, wd1_weights),
    "unigrpo": lambda: (partial(unigrpo_loss, History()), standardised_advantages),
}

# The settings that have no bearing on what a method learns.
UNUSED = {
    "elbo": ["beta", "omega"],
    "eubo": ["omega"],
    "no-negatives": ["beta", "omega"],
    "d1": ["copies", "beta", "omega"],
    "wd1": ["copies", "beta", "omega"],
    "unigrpo": ["copies", "beta", "omega", "light_masking"],
}


@dataclass
class Settings(spg.Settings):
    method: str = spg.flag("method", "spg", f"one of {', '.join(METHODS)}")


def check_new_run(s: Settings, given: dict[str, object]) -> None:
    """Refuse what the method would ignore or overwrite, before any long work begins."""
    unused = [flags.as_flag(name) for name in given if name in UNUSED.get(s.method, [])]
    if unused:
        raise ValueError(f"--method {s.method} has no use for {' or '.join(unused)}")

    if s.method == "random-masks" and s.block_length == s.gen_length:
        raise ValueError("--method random-masks is SPG itself in one block: lower --block-length")

    # Beside a checkpoint the file is that run's own, and spg.py decides if the folder is free.
    if s.method in ("d1", "unigrpo") and s.out:
        has_run = Path(s.out, checkpoint.CHECKPOINT).exists()
        if os.path.lexists(Path(s.out, REFERENCE)) and not has_run:
            raise ValueError(f"--out {s.out} already holds {REFERENCE}: choose another folder")


def main(argv: list[str] | None = None) -> None:
    given = flags.read(TASKS, Settings, argv)
    task, s = flags.choose_or_exit(TASKS, Settings, given, has_model=False)
    with spg.one_line_failures(s):
        if s.method not in METHODS:
            raise ValueError(f"--method must be one of {', '.join(METHODS)}, not {s.method!r}")
        if not s.resume:  # A resumed run keeps the settings that it began with.
            check_new_run(s, given)

    loss, advantage = METHODS[s.method]()
    spg.train(task, loss=loss, advantage=advantage, settings=s)


if __name__ == "__main__":
    main()
