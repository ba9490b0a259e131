"""A masked diffusion model so small that its likelihood, its bounds and its sampler are exact.

It has no prompt and never writes EOS, so a completion is L tokens from a vocabulary of V. Otherwise
it is a model like any other to spg.py. Every function here is a finite sum, which autograd can
differentiate.
"""

from __future__ import annotations

import math
from itertools import combinations, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spg
from experiments import figures
from spg import steps_per_block

NEVER = -1e4  # a logit so low that its token is never chosen


class Toy(nn.Module):
    """One hidden layer, from a partly masked sequence to each position's logits.

    The seed fixes its random weights. The greater the sharpness, the surer it is of its guesses.
    """

    def __init__(
        self, length: int, vocabulary: int, seed: int, sharpness: float = 3.0, width: int = 32
    ) -> None:
        super().__init__()
        self.length = length
        self.vocabulary = vocabulary
        self.mask_id = vocabulary
        self.eos_id = vocabulary + 1
        self.context = length

        # Each position reads one of V tokens or the mask, and writes a logit for each token.
        stream = torch.Generator().manual_seed(seed)
        read = torch.randn(length * (vocabulary + 1), width, generator=stream)
        write = torch.randn(width, length * vocabulary, generator=stream)
        self.read = nn.Parameter(read / length**0.5)
        self.write = nn.Parameter(write * sharpness / width**0.5)

    def forward(self, ids: Tensor, is_real: Tensor | None = None, at: Any = ...) -> Tensor:
        """ids (n, L) -> logits (n, L, V + 1), or logits[at]. The last column is the mask's."""
        one_hot = F.one_hot(ids, self.vocabulary + 1).to(self.read)  # (n, L, V + 1)
        hidden = (one_hot.flatten(1) @ self.read).tanh()  # (n, width)
        logits = (hidden @ self.write).unflatten(-1, (self.length, -1))  # (n, L, V)
        return F.pad(logits, (0, 1), value=NEVER)[at]


def sequences(length: int, vocabulary: int) -> Tensor:
    """All sequences, in dictionary order. -> (V^L, L)"""
    every = product(range(vocabulary), repeat=length)
    return torch.tensor(list(every))


def place_values(length: int, base: int) -> Tensor:
    """What each digit of a number is worth: 100, 10 and 1 for three digits in base 10."""
    return base ** torch.arange(length - 1, -1, -1)


def rank(x: Tensor, vocabulary: int) -> Tensor:
    """A sequence's row in `sequences`: its tokens, read as digits in base V. (..., L) -> (...)"""
    return (x * place_values(x.shape[-1], vocabulary)).sum(-1)


def gradient(value: Tensor, model: nn.Module) -> Tensor:
    """A scalar's gradient in all the weights, as one vector."""
    parts = torch.autograd.grad(value, list(model.parameters()))
    return torch.cat([part.flatten() for part in parts]).double()


# ---- The bounds, summed over every mask ----
# Each maps x (n, L) -> (n,). They are for the whole completion, where spg.py's are per token.


def every_mask(model: Toy, x: Tensor) -> tuple[Tensor, Tensor]:
    """Score x under all 2^L - 1 masks that hide anything.

    Returns log p_i (n, masks, L), and each mask's weight in E[w M_i ...], (masks, L). The weight is
    the chance that, in a random order, exactly these k tokens are still masked when i's turn comes:

        (k - 1)! (L - k)! / L!  =  1 / (k C(L, k)),        or 0 if i is not among them
    """
    L = model.length
    is_masked = sequences(L, 2)[1:].bool()  # (masks, L). Row 0 would hide nothing.

    # Weigh each mask by how many tokens it hides.
    sizes = is_masked.sum(-1).tolist()
    chance = torch.tensor([1 / (k * math.comb(L, k)) for k in sizes], dtype=torch.float64)
    weight = chance[:, None] * is_masked

    # Mask a copy of x in each way, predict, and pick out the true tokens.
    truth = x[:, None].expand(-1, len(is_masked), -1)  # (n, masks, L)
    shown = truth.masked_fill(is_masked, model.mask_id)
    logp = model(shown.flatten(0, 1)).double().log_softmax(-1)  # (n * masks, L, V + 1)
    true_logp = logp.gather(-1, truth.reshape(-1, L, 1))
    return true_logp.view(truth.shape), weight


def exact_elbo(model: Toy, x: Tensor) -> Tensor:
    """Eq. 2: sum_i E[ w M_i log p_i ]."""
    logp, weight = every_mask(model, x)
    return (weight * logp).sum((1, 2))


def exact_eubo(model: Toy, x: Tensor, beta: float) -> Tensor:
    """Eq. 7: (1 / beta) sum_i log E[ w M_i p_i^beta ]."""
    logp, weight = every_mask(model, x)
    per_token = (weight.log() + beta * logp).logsumexp(1)  # (n, L)
    return per_token.sum(-1) / beta


def log_likelihood(model: Toy, x: Tensor) -> Tensor:
    """log pi(x), which the bounds are about: reveal tokens singly, and average all L! orders."""
    L = model.length
    chance = sampler_distribution(model, denoise_steps=L, block_length=L, random_order=True)
    return chance[rank(x, model.vocabulary)].log()


# ---- The sampler, summed over every draw ----
# A state is a partly written completion. Shapes: S states, k masked positions in the block,
# R = V^k joint draws at those positions, and W ways to choose which of a draw's tokens to keep.


def sampler_distribution(
    model: Toy,
    denoise_steps: int,
    block_length: int,
    temperature: float = 1.0,
    random_order: bool = False,
) -> Tensor:
    """The chance that `spg.generate` writes each of `sequences`. -> (V^L,)

    The temperature must be above 0. The gradient holds the ranking by confidence fixed: where two
    confidences cross, the chances themselves jump.
    """
    L = model.length
    V = model.vocabulary
    steps = steps_per_block(L, denoise_steps, block_length)

    # The sampler is sure to start from all masks.
    states = torch.full((1, L), model.mask_id)  # (S, L)
    chance = torch.ones(1, dtype=torch.float64)  # (S,)

    # At each step, follow every state that it could be in to every state that could come next.
    for start in range(0, L, block_length):
        for keep in spg.reveal_counts(block_length, steps):
            todo = masked_positions(model, states, start, block_length)
            reached, step_chance = next_states(model, states, todo, keep, temperature, random_order)

            # A draw's ways are equally likely.
            ways = reached.shape[-1]
            path_chance = chance[:, None] * step_chance / ways  # (S, R)
            states, chance = merge(model, reached, path_chance[..., None].expand_as(reached))

    # No mask is left, so each state is one of the sequences. Those never reached have chance 0.
    return chance.new_zeros(V**L).index_add(0, rank(states, V), chance)


def masked_positions(model: Toy, states: Tensor, start: int, block_length: int) -> Tensor:
    """Where each state's block is still masked. All have as many such positions. -> (S, k)"""
    block = states[:, start : start + block_length]
    _, columns = (block == model.mask_id).nonzero(as_tuple=True)
    return start + columns.view(len(states), -1)


def next_states(
    model: Toy, states: Tensor, todo: Tensor, keep: int, temperature: float, random_order: bool
) -> tuple[Tensor, Tensor]:
    """One step of the sampler: predict at `todo`, draw, and keep `keep` of the drawn tokens.

    Returns the states reached (S, R, W), and each draw's chance (S, R). A state is given as one
    number, with its tokens and masks as the digits in base V + 1, so that equal ones can be found.
    """
    V = model.vocabulary
    S, k = todo.shape

    # Predict.
    rows = torch.arange(S)[:, None]
    logits = model(states, at=(rows, todo))[..., :V].double()  # (S, k, V)

    # Make every draw. Its tokens are independent, so their log-probabilities add.
    draws = sequences(k, V)  # (R, k)
    draw_chance = logp_of(draws, logits / temperature).sum(-1).exp()

    # Choose what to keep.
    if random_order:
        is_kept = every_choice(k, keep)  # (W, k)
    else:
        confidence = logp_of(draws, logits)
        is_kept = surest(confidence, keep)[:, :, None]  # (S, R, 1, k): there is one way

    # Each kept token takes a mask's place, which changes one digit of the state's number.
    digit_change = (draws - model.mask_id)[:, None]  # (R, 1, k)
    digit_worth = place_values(model.length, V + 1)[todo][:, None, None]  # (S, 1, 1, k)
    change = (is_kept * digit_change * digit_worth).sum(-1)  # (S, R, W)
    numbers = rank(states, V + 1)
    return numbers[:, None, None] + change, draw_chance


def logp_of(draws: Tensor, logits: Tensor) -> Tensor:
    """Each drawn token's log-probability. draws (R, k), logits (S, k, V) -> (S, R, k)"""
    positions = torch.arange(draws.shape[1])
    return logits.log_softmax(-1)[:, positions, draws]


def every_choice(k: int, keep: int) -> Tensor:
    """All the ways to keep `keep` of k positions. -> is_kept (W, k)"""
    ways = combinations(range(k), keep)
    return torch.tensor([[i in kept for i in range(k)] for kept in ways])


def surest(confidence: Tensor, keep: int) -> Tensor:
    """Mark the `keep` most confident positions. Ties go to the left. (..., k) -> is_kept, same"""
    order = confidence.argsort(dim=-1, descending=True, stable=True)
    standing = order.argsort(-1)  # 0 for the surest, 1 for the next
    return standing < keep


def merge(model: Toy, reached: Tensor, path_chance: Tensor) -> tuple[Tensor, Tensor]:
    """Add up the paths that reach the same state. Both (S, R, W) -> the new states and chances."""
    numbers, destination = reached.flatten().unique(return_inverse=True)
    chance = path_chance.new_zeros(len(numbers)).index_add(0, destination, path_chance.flatten())

    # Spell each number out as tokens and masks again.
    base = model.vocabulary + 1
    states = numbers[:, None] // place_values(model.length, base) % base
    return states, chance


save_plot = figures.save_plot  # It can be imported from here too.
