"""Other estimators to try in place of SPG's. Each is a loss for `spg.train`, and costs the same m passes.

SPG's ELBO weights every masked token of a copy alike, by 1 / (the copy's masked share). That is right for random masks.
Under block-wise masks it is not: later blocks are masked more often, and are scored without the earlier blocks that the
sampler saw when it wrote them. docs/lab.md measures what each change below does to the gradient.
"""

from __future__ import annotations

from random import Random

import torch
from torch import Tensor

import spg
from spg import Completion, LossValue, Model, Update


def chosen_block_loss(model: Model, batch: list[Completion], update: Update, share: float = 1.0) -> LossValue:
    """Score only the block that a copy is part-way through. The rest of the loss, 1 - share, is SPG's on those copies.

    The sampler's log pi is a sum over K blocks of log pi(block | earlier blocks). Each copy estimates one term's ELBO:

        sum of the blocks' ELBOs = E[ K * (the block's tokens) * (the mean log p of its masked tokens) ]

    There is no EUBO in this part. With m <= K no token is scored twice, and the EUBO has no copies to choose between.
    """
    batch, s, chosen = [c for c in batch if c.advantage != 0], update.settings, []
    if not batch:
        return torch.zeros(()), {}

    def masker(rng: Random, length: int, m: int, B: int, light: float) -> list[list[bool]]:
        masks = spg.block_masks(rng, length, m, B, 0.0)  # Before light masking, the first mask gives the block away.
        chosen.append([mask.index(True) // B for mask in masks])
        return [
            [is_masked or (i < block * B and rng.random() < light) for i, is_masked in enumerate(mask)]
            for mask, block in zip(masks, chosen[-1])
        ]

    logp, is_masked, is_valid = spg.masked_logp(model, batch, update, masker)
    block_of = torch.arange(s.gen_length, device=logp.device) // s.block_length  # (L,)
    is_in_block = (block_of == block_of.new_tensor(chosen).T[..., None]) & is_valid  # (m, n, L)
    is_scored, K = is_masked & is_in_block, block_of[is_valid.sum(-1) - 1] + 1
    bound = (K * is_in_block.sum(-1) * logp.where(is_scored, 0).sum(-1) / is_scored.sum(-1)).mean(0)  # (n,)
    advantages = logp.new_tensor([c.advantage for c in batch])
    sandwich = spg.sandwich_loss(logp, is_masked, is_valid, advantages, s.beta, s.omega) * is_valid.sum()
    return (share * -(advantages * bound).sum() + (1 - share) * sandwich) / update.total_tokens, {}


def half_chosen_block_loss(model: Model, batch: list[Completion], update: Update) -> LossValue:
    """The mean of the loss above, which is truer, and SPG's, which scores more tokens and so has less noise."""
    return chosen_block_loss(model, batch, update, share=0.5)


def masking_chance(lengths: Tensor, L: int, B: int, light: float) -> Tensor:
    """Each valid token's chance of being masked by `spg.block_masks`. lengths (n,) -> (n, L).

    A token in block b of K, counting from 0, is masked for sure if one of the b earlier blocks is chosen, with chance
    (v + 1) / 2v if its own block of v tokens is, and lightly if a later one is.
    """
    b, K = torch.arange(L, device=lengths.device) // B, (lengths[:, None] - 1) // B + 1
    v = (lengths[:, None] - b * B).clamp(1, B)
    return (b + (v + 1) / (2 * v) + (K - 1 - b).clamp(min=0) * light) / K


def own_chance_loss(model: Model, batch: list[Completion], update: Update) -> LossValue:
    """SPG with an ELBO that weights a token by 1 / (its own chance of being masked), so that all count equally."""
    batch, s = [c for c in batch if c.advantage != 0], update.settings
    if not batch:
        return torch.zeros(()), {}
    logp, is_masked, is_valid = spg.masked_logp(model, batch, update, spg.block_masks)
    lengths, advantages = is_valid.sum(-1), logp.new_tensor([c.advantage for c in batch])
    chance = masking_chance(lengths, s.gen_length, s.block_length, s.light_masking)
    lower = (logp / chance).where(is_masked & is_valid, 0).sum(-1).mean(0)  # (n,), for the whole completion
    upper = lengths * spg.eubo(logp, is_masked, is_valid, s.beta)
    score = torch.where(advantages >= 0, lower, s.omega * upper + (1 - s.omega) * lower)
    return -(advantages * score).sum() / update.total_tokens, {}
