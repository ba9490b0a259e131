"""A masked diffusion model so small that its likelihood and both bounds can be computed exactly.

It has no prompt and never writes EOS, so a completion is L tokens from a vocabulary of V. Each
quantity here is a finite sum, which autograd can differentiate. It maps completions x (N, L) to
(N,), and is for the whole completion, where spg.py's bounds are per token.
"""

import math
from itertools import combinations, permutations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Toy(nn.Module):
    """One hidden layer of random weights, from a partly masked sequence to each token's logits."""

    def __init__(self, L: int, V: int, seed: int, width: int = 32) -> None:
        super().__init__()
        self.mask_id = V

        # Each position reads one of V tokens or the mask, and writes a logit for each token.
        stream = torch.Generator().manual_seed(seed)
        read = torch.randn(L * (V + 1), width, generator=stream)
        write = torch.randn(width, L * V, generator=stream)
        self.read = nn.Parameter(read / L**0.5)
        self.write = nn.Parameter(3 * write / width**0.5)  # The 3 makes it surer of its guesses.

    def forward(self, ids: Tensor) -> Tensor:
        """ids (N, L) -> logits (N, L, V)"""
        one_hot = F.one_hot(ids, self.mask_id + 1).float()  # (N, L, V + 1)
        hidden = (one_hot.flatten(1) @ self.read).tanh()  # (N, width)
        return (hidden @ self.write).view(*ids.shape, -1)


def under_every_mask(model: Any, x: Tensor) -> dict[tuple[int, ...], Tensor]:
    """For each set of positions that a mask could hide, the log p of x's tokens, (N, L)."""
    L = x.shape[1]
    scores = {}
    for how_many in range(1, L + 1):
        for hidden in combinations(range(L), how_many):
            shown = x.clone()
            shown[:, hidden] = model.mask_id
            logp = model(shown).double().log_softmax(dim=-1)  # (N, L, V)
            scores[hidden] = logp.gather(-1, x[..., None]).squeeze(-1)
    return scores


def log_likelihood(model: Any, x: Tensor) -> Tensor:
    """log pi(x), which the bounds are about: reveal tokens singly, and average all L! orders."""
    scores = under_every_mask(model, x)
    chances = []
    for order in permutations(range(x.shape[1])):
        terms = []
        for step, position in enumerate(order):
            still_hidden = tuple(sorted(order[step:]))
            terms.append(scores[still_hidden][:, position])
        chances.append(torch.stack(terms).sum(dim=0).exp())
    return torch.stack(chances).mean(dim=0).log()


def mask_weights(hidden: tuple[int, ...], L: int) -> Tensor:
    """This mask's weight in E[ w M_i ... ], for each token i. -> (L,)

    It hides k tokens, so its chance is 1 / (L C(L, k)), and w is L / k.
    """
    k = len(hidden)
    weights = torch.zeros(L, dtype=torch.float64)
    weights[list(hidden)] = 1 / (k * math.comb(L, k))
    return weights


def exact_elbo(model: Any, x: Tensor) -> Tensor:
    """Eq. 2: sum_i E[ w M_i log p_i ]."""
    terms = []
    for hidden, logp in under_every_mask(model, x).items():
        terms.append(mask_weights(hidden, x.shape[1]) * logp)
    means = torch.stack(terms).sum(dim=0)  # (N, L)
    return means.sum(dim=-1)


def exact_eubo(model: Any, x: Tensor, beta: float) -> Tensor:
    """Eq. 7: (1 / beta) sum_i log E[ w M_i p_i^beta ]."""
    terms = []
    for hidden, logp in under_every_mask(model, x).items():
        terms.append(mask_weights(hidden, x.shape[1]) * logp.exp() ** beta)
    means = torch.stack(terms).sum(dim=0)  # (N, L)
    return means.log().sum(dim=-1) / beta
