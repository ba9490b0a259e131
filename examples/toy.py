"""A masked diffusion model so small that its likelihood, its bounds and its sampler can be computed exactly.

It has no prompt and never writes EOS, so a completion is L tokens from a vocabulary of V. Otherwise it is a model like
any other to spg.py. Every function here is a finite sum, which autograd can differentiate.
"""

from __future__ import annotations

import math
from itertools import combinations, product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks import InputError


class Toy(nn.Module):
    """One hidden layer from a partly masked sequence to each position's logits. The seed fixes its random weights."""

    def __init__(self, length: int, vocabulary: int, seed: int, sharpness: float = 3.0, width: int = 32) -> None:
        super().__init__()
        self.length, self.vocabulary = length, vocabulary
        self.mask_id, self.eos_id, self.context = vocabulary, vocabulary + 1, length
        stream = torch.Generator().manual_seed(seed)
        self.read = nn.Parameter(torch.randn(length * (vocabulary + 1), width, generator=stream) / length**0.5)
        self.write = nn.Parameter(torch.randn(width, length * vocabulary, generator=stream) * sharpness / width**0.5)

    def forward(self, ids: Tensor, is_real: Tensor | None = None, at: Any = ...) -> Tensor:
        """ids (n, L) -> logits (n, L, V + 1), or logits[at]. The last column is the mask's, which is never chosen."""
        hidden = (F.one_hot(ids, self.vocabulary + 1).flatten(1).to(self.read) @ self.read).tanh()
        return F.pad((hidden @ self.write).unflatten(-1, (self.length, -1)), (0, 1), value=-1e4)[at]


def sequences(length: int, vocabulary: int) -> Tensor:
    """All sequences, in dictionary order. -> (V^L, L)"""
    return torch.tensor(list(product(range(vocabulary), repeat=length)))


def rank(x: Tensor, vocabulary: int) -> Tensor:
    """A sequence's row in `sequences`. (..., L) -> (...)"""
    return (x * vocabulary ** torch.arange(x.shape[-1] - 1, -1, -1)).sum(-1)


def gradient(value: Tensor, model: nn.Module) -> Tensor:
    """A scalar's gradient in all the weights, as one vector."""
    return torch.cat([g.flatten() for g in torch.autograd.grad(value, list(model.parameters()))]).double()


# ---- The bounds, summed over every mask. x (n, L) -> (n,), for the whole completion where spg.py's are per token. ----


def every_mask(model: Toy, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns log p_i (n, 2^L - 1, L) under each mask, and the mask's weight in E[w M_i ...], (2^L - 1, L).

    The weight is the chance that, in a random order, exactly these k tokens are still masked when i's turn comes:
    (k - 1)! (L - k)! / L!, or 0 if i is not among them.
    """
    L, is_masked = model.length, sequences(model.length, 2)[1:].bool()
    chance = torch.tensor([1 / (k * math.comb(L, k)) for k in is_masked.sum(-1).tolist()], dtype=torch.float64)
    truth = x[:, None].expand(-1, len(is_masked), -1)
    logp = model(truth.masked_fill(is_masked, model.mask_id).flatten(0, 1)).double().log_softmax(-1)
    return logp.gather(-1, truth.reshape(-1, L, 1)).view(truth.shape), chance[:, None] * is_masked


def exact_elbo(model: Toy, x: Tensor) -> Tensor:
    """Eq. 2: sum_i E[ w M_i log p_i ]."""
    logp, weight = every_mask(model, x)
    return (weight * logp).sum((1, 2))


def exact_eubo(model: Toy, x: Tensor, beta: float) -> Tensor:
    """Eq. 7: (1 / beta) sum_i log E[ w M_i p_i^beta ]."""
    logp, weight = every_mask(model, x)
    return (weight.log() + beta * logp).logsumexp(1).sum(-1) / beta


def log_likelihood(model: Toy, x: Tensor) -> Tensor:
    """log pi(x), which the bounds are about: reveal one token at a time, and average over all L! orders."""
    L = model.length
    return sampler_distribution(model, L, L, random_order=True)[rank(x, model.vocabulary)].log()


# ---- The sampler, summed over every draw. S states, k masked positions in the block, R = V^k joint draws. ----


def sampler_distribution(
    model: Toy, denoise_steps: int, block_length: int, temperature: float = 1.0, random_order: bool = False
) -> Tensor:
    """The chance that `spg.generate` writes each of `sequences`, at a temperature above 0. -> (V^L,)

    The gradient holds the ranking by confidence fixed. Where two confidences cross, the chances themselves jump.
    """
    L, V, B = model.length, model.vocabulary, block_length
    steps = min(max(denoise_steps // (L // B), 1), B)
    place = (V + 1) ** torch.arange(L - 1, -1, -1)  # A state is also a number in base V + 1, so equal ones can merge.
    states, chance = torch.full((1, L), model.mask_id), torch.ones(1, dtype=torch.float64)
    for start, step in product(range(0, L, B), range(steps)):
        todo = start + (states[:, start : start + B] == model.mask_id).nonzero()[:, 1].view(len(states), -1)  # (S, k)
        logits = model(states, at=(torch.arange(len(states))[:, None], todo))[..., :V].double()  # (S, k, V)
        k, keep = todo.shape[1], B // steps + (step < B % steps)
        draws = sequences(k, V)  # (R, k)
        drawn = (logits / temperature).log_softmax(-1)[:, torch.arange(k), draws].sum(-1).exp()  # (S, R)
        if random_order:  # Each way to choose the kept positions is as likely. is_kept is (1, 1, ways, k).
            is_kept = torch.tensor([[[[i in kept for i in range(k)] for kept in combinations(range(k), keep)]]])
        else:  # There is one way. is_kept is (S, R, 1, k).
            confidence = logits.log_softmax(-1)[:, torch.arange(k), draws]
            is_kept = (confidence.argsort(dim=-1, descending=True, stable=True).argsort(-1) < keep)[:, :, None]
        change = (is_kept * (draws[:, None] - model.mask_id) * place[todo][:, None, None]).sum(-1)  # (S, R, ways)
        numbers, target = (rank(states, V + 1)[:, None, None] + change).unique(return_inverse=True)
        flow = (chance[:, None] * drawn / change.shape[-1])[..., None].expand(change.shape)
        chance = flow.new_zeros(len(numbers)).index_add(0, target.flatten(), flow.flatten())
        states = numbers[:, None] // place % (V + 1)
    return chance.new_zeros(V**L).index_add(0, rank(states, V), chance)


def save_plot(path: str, panels: int, draw: Any) -> None:
    """Call draw(*axes) and save the figure, if matplotlib is installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("For a plot, run `pip install matplotlib` and then this command again.")
        return
    figure = Figure(figsize=(4.2 * panels, 3.8), layout="constrained")
    draw(*figure.subplots(1, panels))
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=90)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write --plot {path}: {error}") from error
    print(f"The plot is in {path}")
