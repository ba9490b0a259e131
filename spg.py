"""Sandwiched Policy Gradient (SPG): reinforcement learning for masked diffusion language models.

Such a model predicts the tokens behind masks. It writes by starting from all masks and revealing
a few tokens at each step, which is called denoising.

A policy gradient needs log pi(x), the log-probability that the model writes the completion x. The
theory pretends that tokens are revealed in random order. Then pi(x) is a mean over every order,
which is out of reach. But by masking x again, and seeing how well the model restores it, we can
estimate a floor and a ceiling: the evidence lower bound (ELBO) and the evidence upper bound (EUBO).

    ELBO(x)  <=  log pi(x)  <=  EUBO(x) + a constant

Raise a floor far enough, and it lifts what stands on it. So good completions get their ELBO raised.
But lowering a floor need never lower anything. So bad completions get their ceiling, the EUBO,
pushed down, in practice mixed with some ELBO. That is the sandwich.

A constant has no gradient, so we drop it. The EUBO's own value may then lie below log pi. But its
gradient is still that of the ceiling, and training uses nothing but gradients.

    1. The idea        you have just read it
    2. The recipe      the method's settings, with the paper's values
    3. The maskers     which tokens of x to hide
    4. The bounds      the ELBO and the EUBO, from the model's guesses at those tokens
    5. The loss        how we get those guesses, the advantages, and the sandwich
    6. The sampler     how the model writes
    7. Algorithm 1     sample, reward, update
    8. The model       LLaDA-8B, an open model of this kind, and a tiny one for a CPU
    9. A whole run     `python spg.py --demo` learns to sort digits, in about twenty seconds
    10. The command    `python spg.py --task sudoku`, with scores, logs and checkpoints

Only part 10 needs our other files. Copy this one alone, bring a reward, and `Trainer` trains on it.

Shapes: N completions, m masked copies of each, L tokens in a completion, T tokens in a prompt and
its completion together, and V tokens in the vocabulary.

Equation numbers are those of Wang et al., arXiv 2510.09541v3. A note that begins with "Departure"
says where we differ from that paper or its authors' code. Skip those on a first reading.
"""

import json
import math
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice, product
from pathlib import Path
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Any, Protocol, cast

import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

# ---- 2. The recipe ----
# Training goes in rounds. A round samples a *group* of completions for each of some prompts, and
# rewards them. These are its *rollouts*. It then makes a few *updates*, or optimiser steps. A
# *test* tries the model on problems that it has not trained on.
#
# Skim the settings for now, since each is explained in the part that uses it. Read
# `x = flag(section, 3, help)` as `x = 3`.


def flag(section: str, default: Any, help: str, least: float = 0, most: float = 1e12) -> Any:
    """A field with this default. The rest is for the command, which makes a flag of each field."""
    metadata = {"section": section, "help": help, "range": (least, most)}
    return field(default=default, metadata=metadata)


@dataclass
class Recipe:
    """How to train. The defaults are the paper's, and so are the letters g, mu, m, L and B."""

    # The rounds.
    rounds: int = flag("run", 1500, "batches of rollouts to learn from", least=1, most=1e7)
    prompts: int = flag("method", 16, "prompts per round", least=1, most=10_000)
    group_size: int = flag("method", 6, "g: completions per prompt", least=2, most=1000)
    updates: int = flag("method", 4, "mu: optimiser steps per round", least=1, most=1000)
    seed: int = flag("method", 0, "fixes the prompts, rollouts, masks, and a command's new model")

    # The loss (parts 3 to 5). Both bounds are estimated from m copies of a completion, each with
    # a fresh mask. The larger beta is, the more the EUBO goes by the one copy that the model
    # restores best. With omega = 1 bad completions get the EUBO alone, and with 0 the ELBO alone.
    copies: int = flag("method", 2, "m: masked copies of each completion", least=1, most=1000)
    beta: float = flag("method", 1.5, "the EUBO's exponent", least=1e-6, most=10_000)
    omega: float = flag("method", 0.5, "the EUBO's share of a bad completion's bound", most=1)
    light_masking: float = flag("method", 0.15, "chance to mask a prompt or earlier token", most=1)

    # The optimiser (part 7). The authors also warm the rate up, for a time that each task sets.
    lr: float = flag("method", 3e-6, "the learning rate", most=100)
    lr_warmup: int = flag("method", 0, "updates over which the rate rises to lr; 0 starts it there")
    lr_half_life: int = flag("method", 0, "rounds in which the rate halves; 0 keeps it constant")
    max_grad_norm: float = flag("method", 0.2, "longer gradients are scaled to this", least=1e-9)
    warm_steps: int = flag("model", 0, "supervised steps before RL: see `warm_start`", most=1e7)

    # The sampler (part 6). It writes in blocks, and gives each an equal number of steps.
    gen_length: int = flag("sampler", 256, "L: tokens per completion", least=1, most=32_768)
    block_length: int = flag("sampler", 32, "B: tokens per block", least=1, most=32_768)
    denoise_steps: int = flag("sampler", 0, "steps per completion; 0 means L / 2")
    eval_steps: int = flag("sampler", 0, "the same in tests; 0 means as many as in rollouts")
    temperature: float = flag("sampler", 0.9, "for rollouts; tests use 0", most=1000)
    random_order: bool = flag("sampler", False, "reveal tokens in random order, not surest first")
    cache: bool = flag("sampler", False, "much faster, approximate rollouts; tests never use it")

    # Memory. A pass holds at least one completion. These change the result only by rounding.
    batch_tokens: int = flag("memory", 8192, "the most tokens in one backward pass")
    rollout_tokens: int = flag("memory", 16384, "the most in one forward pass of the sampler")

    def steps(self, is_test: bool) -> int:
        """The sampler's steps for one completion, with each 0 above replaced by what it means."""
        in_rollouts = self.denoise_steps or self.gen_length // 2
        in_tests = self.eval_steps or in_rollouts
        return in_tests if is_test else in_rollouts


# ---- 3. The maskers ----
# Both bounds ask how well the model restores a masked copy of x. Which tokens should we mask?
#
# A masker makes m masked copies of one completion:
#
#     masker(rng, length, m, block_length, light) -> is_masked: m lists of `length` flags
#
# `length` counts the completion's *valid* tokens: those up to and including its first
# end-of-sequence token (EOS). `light` is a small chance, such as 0.15, for `mask_lightly`.
Masker = Callable[[Random, int, int, int, float], list[list[bool]]]


def mask_some(rng: Random, length: int) -> list[bool]:
    """Draw how many tokens to mask, from one to all, and then which ones."""
    how_many = rng.randint(1, length)
    chosen = set(rng.sample(range(length), how_many))
    return [i in chosen for i in range(length)]


def mask_lightly(rng: Random, length: int, light: float) -> list[bool]:
    """Mask each token with the small chance `light`."""
    return [rng.random() < light for _ in range(length)]


def random_masks(
    rng: Random, length: int, m: int, block_length: int, light: float
) -> list[list[bool]]:
    """Mask as pretraining does: any tokens, anywhere. The last two arguments go unused."""
    return [mask_some(rng, length) for _ in range(m)]


def block_masks(
    rng: Random, length: int, m: int, block_length: int, light: float
) -> list[list[bool]]:
    """Mask as the sampler does (Sec. 3.3). This is SPG's masker.

    The model writes from left to right in blocks of `block_length` tokens, and finishes each before
    it starts the next. So it never gets to see the text of a later block, though random masks would
    show it some. Instead, each copy imitates one moment of the sampler's work (# is a mask):

        earlier blocks      the chosen block    later blocks
        a b c d  e # g h    # j # #             # # # #  # # #
        masked lightly      some or all masked  all masked

    The imitation is loose. The holes fall at random, and earlier blocks get a few, as a
    regulariser. And the bounds will *score* every masked token, which means that they use the
    model's guess at it. That includes the later blocks, although the sampler does not guess those
    yet: a bound is on the whole completion, and the same pass predicts them anyway.

    LLaDA writes eight blocks. With one block, as the tiny Sudoku has, this is `random_masks`.

    Beware of raising m (--copies). Late blocks are masked most, so the ELBO favours them. With many
    copies the EUBO counts all alike, so early blocks get punished more than they are rewarded.

    Departure: we choose each block equally often. The authors' code favours the early ones.
    """
    # The copies take turns through the shuffled blocks, so they differ while there are enough.
    starts = list(range(0, length, block_length))
    rng.shuffle(starts)

    copies = []
    for copy in range(m):
        start = starts[copy % len(starts)]
        end = min(start + block_length, length)
        earlier = mask_lightly(rng, start, light)
        chosen = mask_some(rng, end - start)
        later = [True] * (length - end)
        copies.append(earlier + chosen + later)
    return copies


# ---- 4. The bounds ----
# Why are there bounds at all? Take a completion of two tokens, and let the model reveal either
# first. Call their probabilities p_1 and p_2. Each depends on the order, since the second to be
# revealed gets to see the first. With E as the mean over both orders,
#
#     pi = E[ p_1 p_2 ]
#
# The log of a mean is at least the mean of the logs (Jensen), which gives a floor. The mean of a
# product is at most the product of the root mean squares (Cauchy-Schwarz), which gives a ceiling:
#
#     log pi  >=  E[ log p_1 ]          +  E[ log p_2 ]                 the ELBO
#     log pi  <=  log E[ p_1^2 ] / 2    +  log E[ p_2^2 ] / 2           the EUBO, with beta = 2
#
# With n tokens, Hoelder's inequality does the same with the exponent beta = n. But a mean of
# p^256 rests on the few best orders, which samples seldom find. SPG takes a small beta instead.
# The price is the constant of part 1 (the paper's Theorem 1). It comes from counting the orders.
# There are n! of them, and no one order's p^beta can exceed their sum, n! E[ p^beta ]. So
#
#     log p  <=  log E[ p^beta ] / beta  +  log n! / beta
#
# Over the n tokens, the last terms add up to the constant, which does not depend on the model.
#
# Both bounds have one term for each token i. It needs no whole order, but only which tokens were
# still hidden when i was revealed. That is a mask. So we draw masks in place of orders:
#
#     k     how many of the n valid tokens are masked, drawn evenly from 1 to n
#     M_i   is 1 if token i is masked, and else 0
#     p_i   is the probability that the model gives to the true token i
#     w     is n / k
#
# Why w? A token is masked with chance k / n, and w undoes that. An order takes n steps and fills
# one hole in each, while a mask stands for one step and scores all k holes. So the mean over masks
# of w M_i f(p_i) is the mean over orders of f(p_i), whether f is a log or a power.
#
# From here on E is the mean over masks, which we estimate from the m copies. Like the authors'
# code, we average over the tokens where the equations have a sum.
#
# That is the theory, for random masks and random orders. Our sampler's order is not random, and
# block masks follow it. We keep w = n / k for them, as a heuristic. So SPG's loss is modelled on
# the bounds, and is not proved to be one.
#
# `elbo` and `eubo` take N completions, each filled out to L tokens, and return N values:
#
#     logp        (m, N, L)   log p_i
#     is_masked   (m, N, L)   M_i
#     is_valid    (N, L)      False after the first EOS. Those positions are never scored


def mean_where(values: Tensor, is_counted: Tensor) -> Tensor:
    """Average the counted values along the last axis. With none, give 0."""
    total = torch.where(is_counted, values, 0).sum(dim=-1)
    how_many = is_counted.sum(dim=-1)
    return total / how_many.clamp(min=1)


def elbo(logp: Tensor, is_masked: Tensor, is_valid: Tensor) -> Tensor:
    """The lower bound (Eq. 2), per token.

        ELBO = sum_i E[ w M_i log p_i ]

    Dividing by n turns w into 1 / (the number masked). What is left is the mean of log p over the
    masked tokens: the pretraining objective.
    """
    is_scored = is_masked & is_valid
    per_copy = mean_where(logp, is_scored)  # (m, N)
    return per_copy.mean(dim=0)


def eubo(logp: Tensor, is_masked: Tensor, is_valid: Tensor, beta: float) -> Tensor:
    """The upper bound (Eq. 7), per token. With its constant it holds for beta >= 1 (Theorem 1).

        EUBO = (1 / beta) sum_i log E[ w M_i p_i^beta ]

    The ELBO is a mean of logs, which the worst copy drags down. This is the log of a mean, which
    the best copy holds up. Say that two copies mask a token, and the model gives it p = 0.9 in one
    and 0.1 in the other. Leaving w aside:

                          the token's term                        its slope in each copy's log p
        ELBO              (log 0.9 + log 0.1) / 2      = -1.20    0.50 and 0.50
        EUBO, beta = 1    log((0.9 + 0.1) / 2)         = -0.69    0.90 and 0.10
        EUBO, beta = 2    log((0.81 + 0.01) / 2) / 2   = -0.45    0.99 and 0.01

    So we push a bad token down hardest where the model is likeliest to write it.

    If only one copy masks a token, its term is log p plus a constant, much as in the ELBO. So the
    bounds differ mainly on the tokens that several copies mask, and more with more copies.

    The log of a noisy mean is too low on average (Jensen again). So this estimate is biased low,
    and not only noisy. With very few copies, leaving out the unmasked tokens can outweigh that.
    """
    m = len(logp)
    is_scored = is_masked & is_valid
    n = is_valid.sum(dim=-1, keepdim=True)  # (N, 1)
    number_masked = is_scored.sum(dim=-1, keepdim=True)  # (m, N, 1)
    w = n / number_masked.clamp(min=1)

    # A copy adds w p^beta / m to a token's mean. We work with the logs of these terms.
    # Departure: the authors' code forms p^beta itself, which underflows and gives NaN gradients.
    log_terms = beta * logp + torch.log(w / m)  # (m, N, L)

    # Where M is 0, a copy adds nothing. The lowest float stands in for log 0, and stays finite.
    log_zero = torch.finfo(log_terms.dtype).min
    log_terms = torch.where(is_scored, log_terms, log_zero)
    log_mean = log_terms.logsumexp(dim=0)  # (N, L)

    # We have no estimate for a token that no copy masks, so we average over the others.
    has_estimate = is_scored.any(dim=0)  # (N, L)
    return mean_where(log_mean, has_estimate) / beta


# ---- 5. The loss ----
# The bounds need logp. To get it we hide tokens, and ask the model what they were. That is
# `masked_logp`, with a few records and helpers before it. The sandwich itself follows.


class Model(Protocol):
    """A masked diffusion model. It is a torch module, and this is all that the method needs.

    Unlike a GPT's, its attention looks both ways, and its logits at i are for the token at i.
    It may also offer `with_cache` (part 8), which only speeds up the sampler.
    """

    mask_id: int
    eos_id: int
    context: int  # the most tokens that it can read

    def __call__(self, ids: Tensor, is_real: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
        """Read rows of T tokens, and give logits over the vocabulary.

        ids and is_real are (rows, T). A row is a prompt and its completion, padded on the left,
        and is_real is False on that padding. V is large, so we never ask for all of the
        (rows, T, V) logits: at = (row numbers, column numbers) asks for just logits[at].
        So at = ([0, 0, 1], [5, 7, 5]) gives (3, V), for two places in row 0 and one in row 1.
        As in any indexing, the two may have more axes, and they broadcast.
        """

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...

    def eval(self) -> Any: ...


Problem = dict[str, Any]  # whatever a task needs to know, such as a question and its answer


@dataclass
class Completion:
    """One answer to one problem. A round fills it in: it is written, rewarded, and compared."""

    prompt: list[int]
    tokens: list[int]  # only the valid ones
    advantage: float  # how much better it is than its group
    index: int  # its place in the round: the first g belong to the first problem, and so on

    # The loss needs none of the rest.
    problem: Problem = field(default_factory=dict)
    text: str = ""
    reward: float = 0.0
    is_correct: bool = False  # for the score, since a reward may also pay for good form


@dataclass
class Update:
    """One optimiser step. Its batch may not fit in memory, so a loss sees one part at a time."""

    settings: Recipe
    round: int  # from 1
    number: int  # which of the round's updates this is, from 0
    total_tokens: int  # the valid tokens of the whole batch
    total_completions: int  # for losses that average over completions instead


def hide(tokens: list[int], is_masked: list[bool], mask_id: int) -> list[int]:
    """Put the mask token in place of each masked one."""
    return [mask_id if masked else token for token, masked in zip(tokens, is_masked)]


def pad_right(rows: list[list], length: int, filler: int, device: torch.device) -> Tensor:
    """Fill each row out to `length`. -> (rows, length)"""
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows], device=device)


def lay_out(
    model: Model, prompts: list[list[int]], completions: list[list[int]], L: int
) -> tuple[Tensor, Tensor]:
    """Make the model's input, ids and is_real, with all completions beginning in one column.

        . . a b c   x y # #        . is padding, and # a mask
        d e f g h   z # # #        each completion is filled out to L with masks

    Both are (rows, T). is_real is False on the padding.
    """
    device = next(model.parameters()).device
    width = max(len(prompt) for prompt in prompts)

    rows = []
    paddings = []
    for prompt, completion in zip(prompts, completions):
        padding = [model.eos_id] * (width - len(prompt))
        rows.append(padding + prompt + completion)
        paddings.append(len(padding))

    ids = pad_right(rows, width + L, model.mask_id, device)
    columns = torch.arange(width + L, device=device)
    is_real = columns >= torch.tensor(paddings, device=device)[:, None]
    return ids, is_real


def masked_logp(
    model: Model, batch: list[Completion], update: Update, masker: Masker
) -> tuple[Tensor, Tensor, Tensor]:
    """Mask, predict, pick out. Returns logp, is_masked and is_valid, as the bounds take them."""
    s = update.settings
    m = s.copies
    L = s.gen_length

    # Mask. Each copy becomes one row of the model's input: row = completion * m + copy.
    prompts = []
    masked_copies = []
    masks = []
    for completion in batch:
        # Each update draws fresh masks. Departure: the authors' code reuses them.
        # Every draw is seeded by its place in the run, so a run repeats however it is batched.
        rng = Random(f"masks {s.seed} {update.round} {update.number} {completion.index}")
        for mask in masker(rng, len(completion.tokens), m, s.block_length, s.light_masking):
            # The prompt gets a few holes too, but it is never scored.
            prompt_mask = mask_lightly(rng, len(completion.prompt), s.light_masking)
            prompts.append(hide(completion.prompt, prompt_mask, model.mask_id))
            masked_copies.append(hide(completion.tokens, mask, model.mask_id))
            masks.append(mask)

    # Masks fill a short completion out to L, since the sampler too works on all L positions.
    #
    #                 padding  prompt   copy, to its EOS   the rest of L
    #     ids         . .      a # c    x # z #            # # #
    #     is_real     0 0      1 1 1    1 1 1 1            1 1 1          the model reads these
    #     is_masked                     0 1 0 1            1 1 1
    #     is_valid                      1 1 1 1            0 0 0
    ids, is_real = lay_out(model, prompts, masked_copies, L)  # (N * m, T)
    is_masked = pad_right(masks, L, filler=True, device=ids.device).view(-1, m, L)  # (N, m, L)
    truth = pad_right([c.tokens for c in batch], L, filler=-1, device=ids.device)  # (N, L)
    is_valid = truth != -1

    # Predict the masked, valid tokens. `nonzero` lists where they are, one entry for each.
    is_scored = is_masked & is_valid[:, None]  # (N, m, L)
    completion_number, copy_number, position = is_scored.nonzero(as_tuple=True)
    prompt_width = ids.shape[1] - L
    rows = completion_number * m + copy_number
    columns = prompt_width + position
    logits = model(ids, is_real, (rows, columns))  # (scored tokens, V)

    # Pick out the true tokens: the cross-entropy is minus their log-probability.
    true_tokens = truth[completion_number, position]
    logp = torch.zeros(is_scored.shape, device=ids.device)
    logp[is_scored] = -F.cross_entropy(logits.float(), true_tokens, reduction="none")

    # The bounds want the copies first: (N, m, L) -> (m, N, L).
    return logp.transpose(0, 1), is_masked.transpose(0, 1), is_valid


# Now for what to do with the bounds. Over a group of g completions x_j, we want to raise
#
#     sum_j A_j log pi(x_j)                                                               (Eq. 4)
#
# where the advantage A_j is positive for a good completion and negative for a bad one. Unlike GRPO,
# we do not divide A by its group's deviation, which would make a trifling gap count as a large one.


def group_advantages(rewards: Tensor) -> Tensor:
    """A = the reward, less the mean reward of its group. (prompts, g) -> (prompts, g)."""
    # Subtracting the group's first reward changes nothing in exact arithmetic. With floats, it
    # makes sure that equal rewards get advantages of exactly 0.
    shifted = rewards - rewards[:, :1]
    return shifted - shifted.mean(dim=-1, keepdim=True)


def sandwich(
    lower: Tensor, upper: Tensor, advantages: Tensor, lengths: Tensor, omega: float
) -> Tensor:
    """Eq. 4, with a bound in place of log pi. Each tensor has one entry per completion, (N,).

    Take the lower bound where A >= 0, and the upper where A < 0. With true bounds, A * bound is
    at most A * log pi for either sign of A. So this is a floor under Eq. 4, safe to raise (Eq. 5).
    """
    # Eq. 5 has omega = 1. But few copies give the EUBO a noisy gradient, and mixing in some
    # ELBO can steady it (Eq. 8, Proposition 1). A mixture is no ceiling, so we lose the proof.
    mixture = omega * upper + (1 - omega) * lower
    bound = torch.where(advantages >= 0, lower, mixture)

    # The bounds are per token. Times the length, they stand for whole completions.
    return (lengths * advantages * bound).sum()


# A loss returns its part of the update's loss, and statistics to log, each of shape (N,).
LossValue = tuple[Tensor, dict[str, Tensor]]


def spg_loss(
    model: Model, batch: list[Completion], update: Update, masker: Masker = block_masks
) -> LossValue:
    """SPG's loss, for one part of a batch. There is no critic, importance ratio or KL term."""
    s = update.settings

    # A completion with A = 0 gives no gradient, so we skip it, also in the statistics.
    batch = [completion for completion in batch if completion.advantage != 0]
    if not batch:
        return torch.zeros(()), {}

    # Score m masked copies of each completion, and estimate both bounds.
    logp, is_masked, is_valid = masked_logp(model, batch, update, masker)
    lower = elbo(logp, is_masked, is_valid)
    upper = eubo(logp, is_masked, is_valid, s.beta)

    advantages = logp.new_tensor([completion.advantage for completion in batch])
    lengths = is_valid.sum(dim=-1)
    objective = sandwich(lower, upper, advantages, lengths, s.omega)

    # We divide by the tokens of the whole batch, so the gradient is the same however the batch is
    # cut into parts. Departure: the authors' code divides each part by its own tokens.
    loss = -objective / update.total_tokens
    return loss, {"elbo": lower, "eubo": upper}


def sandwich_loss(
    logp: Tensor, is_masked: Tensor, is_valid: Tensor, advantages: Tensor, beta: float, omega: float
) -> Tensor:
    """A recap in four lines, which docs/tutorial.md uses. `Trainer` does not call it."""
    lower = elbo(logp, is_masked, is_valid)
    upper = eubo(logp, is_masked, is_valid, beta)
    lengths = is_valid.sum(dim=-1)
    return -sandwich(lower, upper, advantages, lengths, omega) / lengths.sum()


# You can train with any other function like `spg_loss`, or like `group_advantages`.
Loss = Callable[[Model, list[Completion], Update], LossValue]
Advantage = Callable[[Tensor], Tensor]


# ---- 6. The sampler ----
# It writes blocks of B tokens, from left to right. Within a block, each step guesses every masked
# token, keeps the few guesses that the model is surest of, and leaves the rest masked:
#
#     start     # # # #   # # # #
#     step 1    a # # d   # # # #
#     step 2    a b c d   # # # #
#     step 3    a b c d   # f g #
#     step 4    a b c d   e f g h
#
# All of its randomness comes from uniform numbers between 0 and 1, which each row draws beforehand
# from its own seed, if we give `seeds`. So a completion does not depend on the rest of its batch.


def draw(
    logits: Tensor, temperature: float, uniforms: Tensor, mask_id: int
) -> tuple[Tensor, Tensor]:
    """Guess a token at each of k positions. logits (N, k, V), uniforms (N, k) -> two of (N, k).

    Returns the tokens, and the model's confidence: their log-probability, without the temperature.
    """
    logp = logits.float().log_softmax(dim=-1)
    logp[..., mask_id] = -math.inf  # A mask is no answer.

    if temperature == 0:
        tokens = logp.argmax(dim=-1)
    else:
        # Lay the probabilities end to end, and see whose stretch the uniform number falls in:
        #
        #     |--- token 0 ---|- 1 -|------ 2 ------|
        #     0                  ^                  1
        probabilities = (logp / temperature).softmax(dim=-1)
        ends = probabilities.cumsum(dim=-1, dtype=torch.float64)
        total = ends[..., -1:]  # 1, but for rounding
        tokens = torch.searchsorted(ends, uniforms[..., None] * total, right=True).squeeze(-1)

        # With NaN probabilities that search gives V. Stay in range, so `write_block` can report it.
        tokens = tokens.clamp(max=logp.shape[-1] - 1)

    confidence = logp.gather(-1, tokens[..., None]).squeeze(-1)
    return tokens, confidence


def write_block(
    model: Any,
    ids: Tensor,
    is_real: Tensor,
    block: slice,
    uniforms: Tensor,
    temperature: float,
    cache: bool,
    random_order: bool,
) -> Tensor:
    """Reveal the columns `block` of each row. ids (N, T) -> (N, T).

    uniforms is (N, block_steps, B, 2): two numbers for each row, step and place in the block.
    """
    N, block_steps, B, _ = uniforms.shape

    # With a cache, the model reuses its work on the text outside the block. Part 8 shows how.
    predict = model.with_cache(block) if cache else model

    # Each row has k places of the block left to fill. At first k = B, and then it shrinks.
    rows = torch.arange(N, device=ids.device)[:, None]  # (N, 1)
    unfilled = torch.arange(B, device=ids.device).repeat(N, 1)  # (N, k)

    for step in range(block_steps):
        # Predict. `rows` broadcasts against `unfilled`, so each row is asked about its own places.
        logits = predict(ids, is_real, (rows, block.start + unfilled))  # (N, k, V)

        # Draw a guess for each place.
        pairs = uniforms[rows, step, unfilled]  # (N, k, 2)
        for_token, for_order = pairs.unbind(dim=-1)
        guesses, confidence = draw(logits, temperature, for_token, model.mask_id)

        # Sort each row's guesses, surest first. Random order is there for comparison.
        priority = for_order if random_order else confidence
        order = priority.argsort(dim=-1, descending=True, stable=True)
        unfilled = unfilled[rows, order]
        guesses = guesses[rows, order]

        # Keep this step's share. The others are thrown away, to be guessed with more context.
        share = math.ceil(unfilled.shape[1] / (block_steps - step))
        kept = unfilled[:, :share]
        ids[rows, block.start + kept] = guesses[:, :share]
        unfilled = unfilled[:, share:]

    # Damaged weights give NaN at every step, so one look is enough.
    if confidence.isnan().any():
        raise ValueError("the model's logits are not finite: damaged weights, or too high an --lr")
    return ids


def steps_per_block(gen_length: int, denoise_steps: int, block_length: int) -> int:
    """An equal share of the steps, but at least one, and at most one for each token."""
    blocks, left_over = divmod(gen_length, block_length)
    if left_over:
        raise ValueError(f"gen_length {gen_length} is no multiple of block_length {block_length}")
    return min(max(denoise_steps // blocks, 1), block_length)


@torch.no_grad()
def generate(
    model: Model,
    prompts: list[list[int]],
    gen_length: int = 256,
    denoise_steps: int = 128,
    block_length: int = 32,
    temperature: float = 0.0,
    cache: bool = False,
    random_order: bool = False,
    seeds: list[int] | None = None,
) -> Tensor:
    """Write a completion of L = gen_length tokens for each of N prompts. -> (N, L)"""
    L = gen_length
    block_steps = steps_per_block(L, denoise_steps, block_length)

    # Each row starts as its prompt, followed by L masks.
    ids, is_real = lay_out(model, prompts, [[] for _ in prompts], L)  # (N, T)
    prompt_width = ids.shape[1] - L

    # Each step and token gets two uniform numbers: one for the guess, and one for `random_order`.
    uniforms = torch.empty(len(prompts), block_steps, L, 2)
    for row in range(len(prompts)):
        generator = torch.Generator().manual_seed(seeds[row]) if seeds else None
        uniforms[row] = torch.rand(block_steps, L, 2, generator=generator)
    uniforms = uniforms.to(ids.device)

    for start in range(0, L, block_length):
        end = start + block_length

        # Nothing after an EOS counts, so only the rows without one go on.
        is_open = (ids[:, prompt_width:] != model.eos_id).all(dim=-1)
        if not is_open.any():
            break

        ids[is_open] = write_block(
            model=model,
            ids=ids[is_open],
            is_real=is_real[is_open],
            block=slice(prompt_width + start, prompt_width + end),
            uniforms=uniforms[is_open, :, start:end],
            temperature=temperature,
            cache=cache,
            random_order=random_order,
        )

    # A row that ended early still has masks in its later blocks. Those become EOS.
    completions = ids[:, prompt_width:]
    return completions.masked_fill(completions == model.mask_id, model.eos_id)


# ---- 7. Algorithm 1 ----
#
#     What it does                                            Where, in `Trainer`
#     for each round:                                         rounds
#         draw some problems
#         sample g completions of each                        roll_out
#         reward them, and compute their advantages
#         mu times, on that same batch:                       run_round
#             mask m fresh copies of each completion          update
#             take one optimiser step on the sandwiched loss
#
# You may read `Trainer` first. Before it come the things that it leans on: a task, text to tokens
# and back, batches that fit in memory, several GPUs, the log, and AdamW with its learning rate.


class TaskLike(Protocol):
    """All that a round asks of a task."""

    def prompt(self, problem: Problem, /) -> str:
        """The text that the model is given."""

    def grade(self, problem: Problem, text: str, /) -> tuple[float, bool]:
        """The reward for the model's text, and whether that text is correct."""


class Tokenizer(Protocol):
    """Any transformers tokenizer will do."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """Tokenise a message as the user's turn of a chat, if the model has a template for one."""
    # A question may spell a special token, such as the mask. To keep that as mere text, we cut
    # the spelling in two, as "<" and "|mdm_mask|>", and tokenise the pieces apart.
    cut = "\uffff"  # Unicode sets this character aside for a program's own use.
    for token in getattr(tokenizer, "added_tokens_decoder", {}).values():
        if token.special:
            text = text.replace(token.content, token.content[0] + cut + token.content[1:])

    if getattr(tokenizer, "chat_template", None):
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    ids = []
    for piece in text.split(cut):
        ids += tokenizer.encode(piece, add_special_tokens=False)
    return ids


def valid_tokens(tokens: list[int], eos_id: int) -> list[int]:
    """The tokens through the first EOS. A diffusion model also fills the positions after it."""
    if eos_id not in tokens:
        return tokens
    return tokens[: tokens.index(eos_id) + 1]


def decode_completion(tokenizer: Tokenizer, tokens: list[int], eos_id: int) -> str:
    """The text that a completion's valid tokens spell, up to LLaDA's EOS or its end of turn."""
    text = tokenizer.decode([token for token in tokens if token != eos_id])
    return re.split(r"<\|endoftext\|>|<\|eot_id\|>", text)[0]


def cut_to_fit(batch: list[Completion], L: int, most_tokens: int) -> list[list[Completion]]:
    """Cut a batch into parts of at most so many tokens, but of at least one completion."""
    # Prompts of like length go together, which saves padding.
    waiting = sorted(batch, key=lambda completion: -len(completion.prompt))

    parts = []
    while waiting:
        width = len(waiting[0].prompt) + L
        size = max(most_tokens // width, 1)
        parts.append(waiting[:size])
        waiting = waiting[size:]
    return parts


# With several GPUs, torchrun starts one process on each, called a *rank*. Every rank holds the
# whole model, and works on its share of the problems. Alone, RANK is 0 and RANKS is 1.
RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))


def gather(items: list) -> list:
    """Join all ranks' lists, and give each rank the result."""
    if RANKS == 1:
        return list(items)
    parts: list[list] = [[] for _ in range(RANKS)]
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


progress = partial(tqdm, disable=RANK > 0, mininterval=1)  # Only the first rank shows bars.

Stats = list[tuple[str, list[float]]]  # statistics for the log: names, with their values


def mean_stat(stats: Stats, wanted: str) -> float | None:
    """The mean of a statistic. None if it has no values or a NaN, which JSON cannot hold."""
    values = [value for name, some in stats if name == wanted for value in some]
    if values and math.isfinite(sum(values)):
        return fmean(values)
    return None


def round_metrics(batch: list[Completion], stats: Stats, g: int) -> dict[str, Any]:
    """Sum up a round for the log."""
    rewards = [completion.reward for completion in batch]
    metrics: dict[str, Any] = {"reward": fmean(rewards)}
    reported = [name for name, _ in stats]  # A loss of your own may report others than ours.
    for name in dict.fromkeys(["grad_norm", "elbo", "eubo", *reported]):
        metrics[name] = mean_stat(stats, name)
    metrics["completion_length"] = fmean(len(completion.tokens) for completion in batch)
    metrics["correct"] = fmean(completion.is_correct for completion in batch)

    # A group whose rewards are all equal has no *signal*: its advantages are 0.
    groups = [rewards[start : start + g] for start in range(0, len(rewards), g)]
    metrics["no_signal"] = fmean(len(set(group)) == 1 for group in groups)

    norms = [values[0] for name, values in stats if name == "grad_norm"]
    metrics["skipped_updates"] = sum(math.isnan(norm) for norm in norms)
    return metrics


def adamw(weights: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
    """The paper's optimiser. Each update sets its rate."""
    return torch.optim.AdamW(weights.values(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)


def learning_rate(s: Recipe, round: int, number: int) -> float:
    """The rate of a round's update. Rounds count from 1, and a round's updates from 0."""
    # Steps of full size from the start can wreck what the model knows, before the rewards have
    # taught it anything. So the rate warms up, in a straight line. This is no kin of `warm_start`.
    updates_so_far = (round - 1) * s.updates + number + 1
    warmed = min(updates_so_far / s.lr_warmup, 1) if s.lr_warmup else 1

    # After that the paper's rate is constant. For the tiny model, the command lets it fall.
    halvings = (round - 1) / s.lr_half_life if s.lr_half_life else 0
    return s.lr * warmed * 0.5**halvings


def endless(problems: list[Problem], seed: int) -> Iterator[Problem]:
    """Walk through the problems for ever, in a new order each time."""
    if not problems:
        raise ValueError("there are no problems to train on")
    for epoch in count():
        yield from Random(f"epoch {seed} {epoch}").sample(problems, len(problems))


@dataclass
class Trainer:
    """Algorithm 1. It trains the model's weights in place.

    Every random draw is seeded by its place in the run, so a run can go on from any round.
    """

    task: TaskLike
    model: Model
    tokenizer: Tokenizer
    settings: Recipe
    loss: Loss = spg_loss
    advantage: Advantage = group_advantages
    make_optimizer: Callable[[dict[str, nn.Parameter]], torch.optim.Optimizer] = adamw

    def __post_init__(self) -> None:
        if self.settings.cache and not hasattr(self.model, "with_cache"):
            raise ValueError("--cache needs a model that has `with_cache`, as spg.Network does")
        self.model.eval()  # Dropout would add noise to the bounds, and to every test.

        # Frozen weights do not train. In LLaDA, only a small adapter does.
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        for name, weight in self.weights.items():
            if weight.element_size() < 4:  # Most steps would be lost in its rounding.
                raise ValueError(f"{name} trains, so it must be float32, and not {weight.dtype}")
            if RANKS > 1:
                dist.broadcast(weight.data, src=0)  # All ranks start alike.

        self.optimizer = self.make_optimizer(self.weights)
        self.rollouts: list[Completion] = []  # the latest round's, from all ranks

    def begin(self, problem: Problem, index: int) -> Completion:
        """A completion that has only its prompt so far."""
        prompt = encode_prompt(self.tokenizer, self.task.prompt(problem))
        return Completion(prompt, tokens=[], advantage=0.0, index=index, problem=problem)

    def fits(self, completion: Completion) -> bool:
        """Whether its prompt leaves the model room to write it."""
        return len(completion.prompt) + self.settings.gen_length <= self.model.context

    def write(self, batch: list[Completion], seeds: list[int], is_test: bool) -> None:
        """Fill in the completions' tokens and text. A test takes the likeliest tokens."""
        s = self.settings
        written = generate(
            self.model,
            prompts=[completion.prompt for completion in batch],
            gen_length=s.gen_length,
            denoise_steps=s.steps(is_test),
            block_length=s.block_length,
            temperature=0 if is_test else s.temperature,
            cache=False if is_test else s.cache,
            random_order=s.random_order,
            seeds=seeds,
        )
        eos_id = self.model.eos_id
        for completion, tokens in zip(batch, written.tolist()):
            completion.tokens = valid_tokens(tokens, eos_id)
            completion.text = decode_completion(self.tokenizer, completion.tokens, eos_id)

    def roll_out(self, problems: list[Problem], round: int) -> list[Completion]:
        """Sample, reward and compare a group for each problem in this rank's share."""
        s = self.settings
        g = s.group_size

        # Ask each problem g times.
        batch = []
        for number in range(RANK, len(problems), RANKS):
            asked = self.begin(problems[number], index=number * g)
            if not self.fits(asked):
                raise ValueError(f"this prompt is too long for the model: {asked.problem!r:.200}")
            batch += [replace(asked, index=number * g + j) for j in range(g)]

        # Sample. Each completion has its own seed, which is why the g differ.
        for part in cut_to_fit(batch, s.gen_length, s.rollout_tokens):
            seeds = [zlib.crc32(f"rollout {s.seed} {round} {c.index}".encode()) for c in part]
            self.write(part, seeds, is_test=False)

        # Reward.
        for c in batch:
            c.reward, c.is_correct = self.task.grade(c.problem, c.text)

        # Compare each completion with its group.
        rewards = torch.tensor([float(c.reward) for c in batch]).view(-1, g)
        advantages = self.advantage(rewards)  # (problems, g)
        if not advantages.isfinite().all():
            raise ValueError(f"an advantage is not finite, given the rewards {rewards.tolist()}")
        for completion, advantage in zip(batch, advantages.flatten().tolist(), strict=True):
            completion.advantage = advantage
        return batch

    def update(self, batch: list[Completion], round: int, number: int, lr: float) -> Stats:
        """Take one optimiser step. Returns statistics for the log."""
        s = self.settings
        weights = list(self.weights.values())
        lengths = gather([len(completion.tokens) for completion in batch])
        this_update = Update(s, round, number, sum(lengths), len(lengths))

        # Add up the gradient over parts of the batch that fit in memory, and then over the ranks.
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        losses = []
        stats = []
        tokens_per_copy = s.batch_tokens // s.copies  # A pass holds m copies of each completion.
        for part in cut_to_fit(batch, s.gen_length, tokens_per_copy):
            loss, statistics = self.loss(self.model, part, this_update)
            if loss.requires_grad:  # It does not, if all of the part's advantages are 0.
                loss.backward()
            losses.append(loss.item())
            stats += [(name, values.tolist()) for name, values in statistics.items()]
        if RANKS > 1:
            for weight in weights:
                dist.all_reduce(weight.grad)

        # Skip the step after an overflow. Skip it too when there is no gradient: otherwise
        # momentum and weight decay would move the weights although nothing was learnt.
        total_loss = sum(gather(losses))
        norm = nn.utils.clip_grad_norm_(weights, s.max_grad_norm).item()
        is_finite = math.isfinite(total_loss) and math.isfinite(norm)
        if is_finite and norm > 0:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()

        logged_norm = norm if is_finite else math.nan
        return [("grad_norm", [logged_norm]), *gather(stats)]

    def run_round(self, problems: list[Problem], round: int) -> dict[str, Any]:
        """Sample one batch and learn from it. Returns the round's metrics."""
        s = self.settings
        began = time.perf_counter()
        batch = self.roll_out(problems, round)

        # Make mu updates on that one batch. After the first, the weights are not quite those that
        # sampled it. PPO corrects for that with a ratio of likelihoods, which we could only guess.
        # SPG does without: a few small steps leave the model close to the one that sampled.
        stats = []
        for number in range(s.updates):
            lr = learning_rate(s, round, number)
            stats += self.update(batch, round, number, lr)

        self.rollouts = sorted(gather(batch), key=lambda completion: completion.index)
        metrics = round_metrics(self.rollouts, stats, s.group_size)
        return {"round": round, **metrics, "seconds": time.perf_counter() - began}

    def rounds(self, problems: list[Problem], done: int = 0) -> Iterator[dict[str, Any]]:
        """The training loop, from after round `done`. It yields the metrics of each round."""
        s = self.settings
        upcoming = islice(endless(problems, s.seed), done * s.prompts, None)

        bar = progress(range(done + 1, s.rounds + 1), desc="SPG", initial=done, total=s.rounds)
        for round in bar:
            drawn = list(islice(upcoming, s.prompts))
            metrics = self.run_round(drawn, round)
            bar.set_postfix(reward=metrics["reward"], refresh=False)
            yield metrics

    def learn(self, problems: list[Problem]) -> list[dict[str, Any]]:
        """Run all the rounds, and return their metrics."""
        return list(self.rounds(problems))

    def evaluate(self, problems: list[Problem], label: str) -> tuple[dict, list[dict]]:
        """Answer each problem once. Returns the score and the answers."""
        s = self.settings
        mine = [self.begin(problems[i], index=i) for i in range(RANK, len(problems), RANKS)]

        # A completion that does not fit stays empty, and counts as wrong.
        fitting = [completion for completion in mine if self.fits(completion)]
        parts = cut_to_fit(fitting, s.gen_length, s.rollout_tokens)
        for part in progress(parts, desc=label, leave=False, delay=5):
            self.write(part, seeds=[c.index for c in part], is_test=True)
            for c in part:
                c.reward, c.is_correct = self.task.grade(c.problem, c.text)
        batch = sorted(gather(mine), key=lambda completion: completion.index)

        verdicts = [c.is_correct for c in batch]
        score: dict[str, Any] = {"accuracy": fmean(verdicts), "n": len(batch)}
        if hasattr(self.task, "score"):  # The command's tasks add an interval, and other figures.
            score |= self.task.score(problems, [c.text for c in batch], verdicts)
        score["reward"] = fmean(c.reward for c in batch)
        score["too_long"] = sum(not self.fits(c) for c in batch)

        answers = []
        for c in batch:
            answer = {"problem": c.problem, "completion": c.text}
            answers.append(answer | {"correct": c.is_correct, "reward": c.reward})
        return score, answers


def warm_start(
    trainer: Trainer,
    problems: list[Problem],
    teacher: Callable[[Problem, Random], str],
    peak_lr: float = 1.5e-3,
) -> None:
    """Stand in for pretraining: imitate the answers that `teacher(problem, rng)` demonstrates.

    A new model needs this, because one that writes noise earns no reward to learn from. It needs no
    new loss. Pretraining raises the ELBO under random masks, which is our own loss with every
    advantage at 1.
    """
    s = trainer.settings
    L = s.gen_length

    # A second trainer works on the same model, and its `__post_init__` makes a new optimiser.
    plain = replace(s, copies=1, light_masking=0, max_grad_norm=1)
    student = replace(trainer, settings=plain, loss=partial(spg_loss, masker=random_masks))

    rng = Random(f"warm start {s.seed}")
    bar = progress(range(s.warm_steps), desc="warm start")
    for step in bar:
        # Each step imitates the teacher on 16 problems.
        batch = []
        for index, problem in enumerate(rng.choices(problems, k=16)):
            answer = student.tokenizer.encode(teacher(problem, rng), add_special_tokens=False)
            if len(answer) > L:
                raise ValueError(f"raise --gen-length {L}: the teacher wrote {len(answer)} tokens")

            # Just here all L tokens count as valid, so that the model learns to pad with EOS.
            completion = student.begin(problem, index)
            completion.tokens = answer + [student.model.eos_id] * (L - len(answer))
            completion.advantage = 1.0
            batch.append(completion)

        # The rate rises for 20 steps, stays level, and falls to 0 over the last quarter.
        rising = (step + 1) / 20
        falling = 4 * (1 - step / s.warm_steps)
        lr = peak_lr * min(rising, 1, falling)

        stats = student.update(batch[RANK::RANKS], round=0, number=step, lr=lr)
        bar.set_postfix(elbo=mean_stat(stats, "elbo"), refresh=False)


# ---- 8. The model ----
# The method is complete, and works with any `Model`. Ours is LLaDA: a Llama whose attention looks
# both ways. Its layers are named as in LLaDA's checkpoints, whose own code we never run.
# More shapes: D is the width, and H the number of attention heads. N now counts any rows.

EVERYWHERE = Ellipsis  # As an index, x[...], this picks every position.


def rotary_angles(positions: Tensor, head_width: int, theta: float) -> tuple[Tensor, Tensor]:
    """Attention learns where tokens stand from their queries and keys being turned by an angle.

    These are the angles' cosines and signed sines. positions (T,) -> (T, 1, D / H) each.
    """
    # We make them afresh in float32. A table stored in bf16 would be off by whole radians.
    exponents = torch.arange(0, head_width, 2, device=positions.device) / head_width
    frequencies = theta**-exponents
    angles = positions[:, None, None] * frequencies
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn a head's two halves (a, b) into (a cos - b sin, b cos + a sin). (N, T, H, D / H)."""
    swapped = x.roll(x.shape[-1] // 2, dims=-1)  # (b, a)
    return torch.addcmul(x * cos, swapped, sin).to(x.dtype)


@dataclass
class BlockCache:
    """Every layer's keys and values, kept while one block is written (arXiv 2505.22618).

    The block's first step runs the whole sequence and fills the cache. Its other steps run only the
    block's own tokens. That is an approximation: attention looks both ways, so the entries outside
    the block go stale as it fills.
    """

    block: slice  # the columns being written
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def update(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store what a layer has just computed. Returns its keys and values for all columns."""
        if layer in self.layers:
            all_keys, all_values = self.layers[layer]  # (rows, heads, T, head width)
            all_keys[:, :, self.block] = keys
            all_values[:, :, self.block] = values
        else:
            self.layers[layer] = (keys, values)
        return self.layers[layer]


class Layer(nn.Module):
    """Attention, then a gated feed-forward network. Each adds to the residual stream x."""

    def __init__(self, width: int, heads: int, hidden: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.attn_norm = nn.RMSNorm(width, eps)
        self.ff_norm = nn.RMSNorm(width, eps)

        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)

        self.ff_proj = nn.Linear(width, hidden, bias=False)  # the gate
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.ff_out = nn.Linear(hidden, width, bias=False)

    def attend(
        self, x: Tensor, cos: Tensor, sin: Tensor, is_real: Tensor | None, cache: BlockCache | None
    ) -> Tensor:
        N, T, D = x.shape
        q = self.q_proj(x).view(N, T, self.heads, -1)
        k = self.k_proj(x).view(N, T, self.heads, -1)
        v = self.v_proj(x).view(N, T, self.heads, -1)

        q = rotate(q, cos, sin).transpose(1, 2)  # (N, H, T, D / H)
        k = rotate(k, cos, sin).transpose(1, 2)
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.update(self, k, v)

        # There is no causal mask. Every token sees every other, except for the padding.
        is_visible = None if is_real is None else is_real[:, None, None, :]
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=is_visible)
        return attended.transpose(1, 2).reshape(N, T, D)

    def feed_forward(self, x: Tensor) -> Tensor:
        gate = F.silu(self.ff_proj(x))
        return self.ff_out(gate * self.up_proj(x))

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        is_real: Tensor | None,
        at: Any,
        cache: BlockCache | None,
    ) -> Tensor:
        """x (N, T, D) -> the layer's output[at]."""
        attended = self.attend(self.attn_norm(x), cos, sin, is_real, cache)

        # From here on each position is on its own, so we can drop those that are not wanted.
        # That leaves one vector of width D for each place in `at`.
        x = x[at] + self.attn_out(attended[at])
        return x + self.feed_forward(self.ff_norm(x))


class Network(nn.Module):
    """A `Model`, of the size that a LLaDA's config.json gives."""

    def __init__(self, config: dict[str, Any], learn_positions: bool = False) -> None:
        super().__init__()
        width = config["d_model"]
        heads = config["n_heads"]
        hidden = config["mlp_hidden_size"]
        vocabulary = config["embedding_size"]
        eps = config["rms_norm_eps"]

        self.mask_id = config["mask_token_id"]
        self.eos_id = config["eos_token_id"]
        self.context = config["max_sequence_length"]
        self.theta = config["rope_theta"]
        self.head_width = width // heads

        # In a batch of more tokens than this, the backward pass computes the activations again.
        # That costs one more forward pass than keeping them, and far less memory.
        self.recompute_above = math.inf
        self.lora: dict[str, Any] | None = None  # the adapter's shape, once it has one

        self.wte = nn.Embedding(vocabulary, width)  # the tokens' embeddings
        self.wpe = nn.Embedding(self.context, width) if learn_positions else None
        self.blocks = nn.ModuleList()  # the layers: no kin of the sampler's blocks
        for _ in range(config["n_layers"]):
            self.blocks.append(Layer(width, heads, hidden, eps))
        self.ln_f = nn.RMSNorm(width, eps)
        self.ff_out = nn.Linear(width, vocabulary, bias=False)  # the head

    def forward(
        self,
        ids: Tensor,
        is_real: Tensor | None = None,
        at: Any = EVERYWHERE,
        cache: BlockCache | None = None,
    ) -> Tensor:
        """ids (N, T) -> logits (N, T, V), or with at = (rows, columns) just logits[at].

        is_real (N, T) is False on padding.
        """
        # Any attention mask rules out the fastest kernel, so we pass one only when we must.
        if is_real is not None and is_real.all():
            is_real = None

        # Positions count from the right, so padding on the left shifts nothing.
        positions = torch.arange(-ids.shape[1], 0, device=ids.device)

        # Once the cache is filled, only the block's own tokens run.
        if cache is not None and cache.layers:
            ids = ids[:, cache.block]
            positions = positions[cache.block]
            rows, columns = at
            at = (rows, columns - cache.block.start)

        x = self.wte(ids)
        if self.wpe is not None:  # As in Python, position -1 is the table's last row.
            x = x + self.wpe(positions % self.context)
        cos, sin = rotary_angles(positions, self.head_width, self.theta)

        recomputes = torch.is_grad_enabled() and ids.numel() > self.recompute_above
        for layer in self.blocks:
            # Nothing attends to the last layer's output, so it is needed only where we predict.
            wanted = at if layer is self.blocks[-1] else EVERYWHERE
            if recomputes:
                x = checkpoint(layer, x, cos, sin, is_real, wanted, cache, use_reentrant=False)
            else:
                x = layer(x, cos, sin, is_real, wanted, cache)
        return self.ff_out(self.ln_f(x))

    def with_cache(self, block: slice) -> Callable[..., Tensor]:
        """This model, with a new cache for writing one block."""
        return partial(self, cache=BlockCache(block))


# -- The real LLaDA: its files and its tokenizer. You may skip ahead to LoRA --

LLADA = "GSAI-ML/LLaDA-8B-Instruct"
PREFIX = "model.transformer."  # what its files put before the names of our layers

# LLaDA's config can ask for many architectures. This is the one that `Network` is.
ARCHITECTURE = {
    "model_type": "llada",
    "block_type": "llama",
    "layer_norm_type": "rms",
    "activation_type": "silu",
    "rope": True,
    "alibi": False,
    "scale_logits": False,
    "input_emb_norm": False,
    "weight_tying": False,
    "include_bias": False,
    "include_qkv_bias": False,
    "attention_layer_norm": False,
    "clip_qkv": None,
}


def load_tokenizer(folder: Path, keep_template: bool) -> Any:
    """A LLaDA's tokenizer, with a template that prompts the model as it was trained.

    A base model gets plain text, unless `keep_template` says that it has since been tuned to chat.
    """
    # The import takes seconds, which the tiny model is spared.
    from transformers import PreTrainedTokenizerFast

    if not (folder / "tokenizer.json").exists():
        raise ValueError(f"{folder} has no tokenizer.json: copy it from the original model")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    vocabulary = tokenizer.get_vocab()
    if not tokenizer.chat_template and (keep_template or "<|eot_id|>" in vocabulary):
        raise ValueError(f"{folder} has no chat template: copy it from the original model")

    # LLaDA-8B-Base ships Instruct's template, but lacks the tokens that it marks turns with.
    markers = re.findall(r"<\|\w+\|>", str(tokenizer.chat_template))
    can_chat = tokenizer.chat_template and all(marker in vocabulary for marker in markers)
    if not can_chat and not keep_template:
        print("This is a base model, so prompts are plain text, unless you add --keep-template.")
        tokenizer.chat_template = "{{ bos_token }}{{ messages[0]['content'] }}"
    return tokenizer


def read_weights(folder: Path, device: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """A checkpoint's tensors, under the names of our layers. They may be in several files."""
    files = {"model.safetensors"}
    index = folder / "model.safetensors.index.json"
    if index.exists():
        files = set(json.loads(index.read_bytes())["weight_map"].values())

    weights = {}
    for file in sorted(files):
        for name, tensor in safetensors.torch.load_file(folder / file).items():
            weights[name.removeprefix(PREFIX)] = tensor.to(device, dtype)
    return weights


def check_room(model: Network, device: Any, dtype: torch.dtype) -> None:
    """Refuse a GPU on which the model could not train."""
    weights = sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
    needed = weights / 2**30 + 5.5  # GiB, with the adapter, Adam, one completion and some to spare
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
    if free < needed:
        cause = "is too small" if total < needed else "is busy"
        raise ValueError(f"the GPU {cause}: {needed:.1f} GiB are needed, and {free:.1f} are free")


def load_llada(
    name: str | Path = LLADA,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    keep_template: bool = False,
) -> tuple[Network, Any]:
    """A frozen LLaDA and its tokenizer, from a folder or the Hugging Face Hub.

    Departure: the authors quantise the base to 4 bits. On a GPU, ours is in bf16.
    """
    from huggingface_hub import snapshot_download

    # The small files come first, since we may refuse the model before 16 GB are downloaded.
    folder = Path(name)
    is_on_hub = not folder.is_dir()
    if is_on_hub:
        folder = Path(snapshot_download(str(name), allow_patterns=["*.json", "*.jinja"]))
    config = json.loads((folder / "config.json").read_bytes())
    for key, wanted in ARCHITECTURE.items():
        if config.get(key) != wanted:
            raise ValueError(f"{name} is no LLaDA: its {key} is {config.get(key)}, not {wanted}")
    tokenizer = load_tokenizer(folder, keep_template)

    # On the "meta" device weights have shapes but no memory, so we never hold two copies.
    with torch.device("meta"):
        model = Network(config)
    if torch.device(device).type == "cuda":
        check_room(model, device, dtype)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans each new shape for up to 0.4 s.

    if is_on_hub:  # The Hub names the folder after its revision.
        snapshot_download(str(name), revision=folder.name, allow_patterns="model*.safetensors")
    model.load_state_dict(read_weights(folder, device, dtype), assign=True)

    model.requires_grad_(False)
    model.recompute_above = 0  # always: it is the safe choice, until we know how much fits
    return model, tokenizer


# -- LoRA: the base stays frozen, and a small adapter learns in its place --
# Just here, A, B and rank mean what they do in LoRA: two thin matrices, and how thin they are.

TARGETS = ("q_proj", "k_proj", "v_proj", "up_proj")  # the matrices that the authors' code adapts


def is_target(path: str, targets: Sequence[str]) -> bool:
    """As in the PEFT library, `targets` lists how paths may end, or is one pattern for them."""
    if isinstance(targets, str):
        return re.fullmatch(targets, path) is not None
    return any(f".{path}".endswith(f".{target}") for target in targets)


def add_low_rank_term(scale: float, linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook, which turns W x into W x + scale * B A x."""
    (x,) = inputs
    A = linear.lora_A.weight.to(output.dtype)  # (rank, in)
    B = linear.lora_B.weight.to(output.dtype)  # (out, rank)
    return output.add_(F.linear(F.linear(x, A), B), alpha=scale)


def add_lora(model: Any, rank: int, alpha: float, targets: Sequence[str] = TARGETS) -> None:
    """Give each target matrix two thin ones, A and B, which train. Departure: with no dropout."""
    if not isinstance(model, Network):
        raise ValueError("add_lora is for spg.Network: adapt other models with the peft package")
    linears = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and is_target(PREFIX + name, targets)
    ]
    if not linears:
        raise ValueError(f"the adapter's targets {targets} match no matrix of this model")

    for linear in linears:
        # A and B are kept in float32, since steps of 3e-6 would vanish in bf16.
        device = linear.weight.device
        linear.lora_A = nn.Linear(linear.in_features, rank, bias=False).to(device)
        linear.lora_B = nn.Linear(rank, linear.out_features, bias=False).to(device)
        nn.init.zeros_(linear.lora_B.weight)  # so that the model starts as it was
        linear.register_forward_hook(partial(add_low_rank_term, alpha / rank))

    model.lora = {"r": rank, "lora_alpha": alpha, "target_modules": targets}  # for PEFT's files


# -- The tiny model: the same network, small enough to train in full on a CPU --

TINY_CONFIG = {
    "d_model": 64,
    "n_heads": 4,
    "n_layers": 3,
    "mlp_hidden_size": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "embedding_size": 100,
    "mask_token_id": 1,
    "eos_token_id": 2,
    "max_sequence_length": 4096,
}


class TinyTokenizer:
    """One token for each answer tag and printable ASCII character. All others are read as "?"."""

    tokens = ["?", "<mask>", "<eos>", "<answer>", "</answer>", *map(chr, range(32, 127))]

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        pieces = re.findall(r"</?answer>|.", text, re.DOTALL)
        return [self.tokens.index(piece) if piece in self.tokens else 0 for piece in pieces]

    def decode(self, ids: list[int]) -> str:
        return "".join(self.tokens[i] for i in ids)


def tiny_model() -> Network:
    # Unlike LLaDA it also learns a table of positions: in Sudoku, where a digit stands is most of
    # what it means.
    model = Network(TINY_CONFIG, learn_positions=True)

    # Whatever writes to the residual stream starts small. The model then learns much faster.
    writers: list[Any] = [model.wte, model.wpe]
    for layer in model.blocks:
        writers += [layer.attn_out, layer.ff_out]
    for writer in writers:
        writer.weight.data *= 0.05
    return model


# ---- 9. A whole run ----
# The prompt is six digits, and the reward is 1 for sorting them upwards. The teacher mostly sorts
# them downwards. So RL has only to bring out what the model can already do now and then.


class Sorting:
    """The task. For your own, change `grade` and also `teacher`, who must often be right."""

    def prompt(self, problem: Problem) -> str:
        return problem["digits"]

    def grade(self, problem: Problem, text: str) -> tuple[float, bool]:
        is_correct = list(text) == sorted(problem["digits"])
        return float(is_correct), is_correct

    def teacher(self, problem: Problem, rng: Random) -> str:
        is_downwards = rng.random() < 0.6
        return "".join(sorted(problem["digits"], reverse=is_downwards))

    def problems(self) -> tuple[list[Problem], list[Problem]]:
        """Some to train on, and 256 others for the test."""
        every = [{"digits": "".join(digits)} for digits in product("012345", repeat=6)]
        drawn = Random(0).sample(every, 5000)
        return drawn[256:], drawn[:256]


# Three blocks, a token at a time. The rest is the paper's recipe, with the values of part 2.
DEMO = Recipe(
    gen_length=6, block_length=2, denoise_steps=6, warm_steps=800, rounds=30, prompts=8, lr=2e-4
)


def demo(model: Model | None = None, **changes: Any) -> None:
    """`python spg.py --demo`. From Python you can change a setting, as in `spg.demo(omega=0)`.

    Try several seeds. On so easy a task the upper bound wins on average, but not on every one.
    """
    s = replace(DEMO, **changes)
    task = Sorting()
    train, test = task.problems()
    torch.manual_seed(s.seed)
    trainer = Trainer(task, model or tiny_model(), TinyTokenizer(), s)

    def report(when: str) -> None:
        score, answers = trainer.evaluate(test, "test")
        example = f"{task.prompt(test[0])} -> {answers[0]['completion']}"
        print(f"{when} SPG: {score['accuracy']:.1%} correct. The first answer is {example}")

    warm_start(trainer, train, task.teacher, peak_lr=3e-3)
    report("Before")
    trainer.learn(train)
    report("After")


# ---- 10. The command ----
# The lesson ends above. This part is only for reference: a run of days also wants flags, data
# files and checkpoints. `run_spg` is one such run, in seven steps. There are three ways in:
#
#     main     python spg.py --task sudoku      or countdown, gsm8k or math: the paper's tasks
#     train    spg.train(my_task)               the same command, from a script of your own
#     fit      spg.fit(my_task, rounds=50)      from a notebook, with keywords in place of flags
#
# Afterwards, `load` gives back the model that a run has trained.
#
# A run takes a `Task` of tasks.py. Besides a prompt and a reward it has data, default settings, and
# for the tiny model an easier version of itself and a teacher.
#
# The bookkeeping is in spg_support/, and has nothing of the method in it. Each function imports
# what it needs from there, so that the rest of this file works alone:
#
#     flags      chooses each setting: as given, else a stored run's, else the task's, else the
#                paper's. A task has a second set of defaults for the tiny model
#     launch     picks the device, connects the ranks, and locks the run's folder
#     origins    finds stored weights, and makes sure that they belong to the model
#     held_out   loads the data, and keeps out of the test all that the weights have seen
#     Run, Best  the folder's logs and checkpoint, and the best weights so far
#     gpu        works out how many tokens fit in the GPU's memory
#     check      tries a run out, for --check
#     show       prints what is going on
#     failures   turns an exception into one clear line

if TYPE_CHECKING:
    from tasks import Task


@dataclass
class Settings(Recipe):
    """The recipe, and what the command adds. Each is a flag: `from_run` is --from-run."""

    # The model.
    model: str = flag("model", "", "Hub id or folder; else --adapter's, LLaDA-8B-Instruct or tiny")
    tiny: bool = flag("model", False, "train a tiny model from scratch, on the CPU")
    muon: bool = flag("method", False, "use Muon, an optimiser for matrices, in place of AdamW")
    lora_rank: int = flag("model", 128, "rank of a new adapter", least=1, most=4096)
    lora_alpha: int = flag("model", 64, "a new adapter is scaled by alpha / rank", least=1)
    keep_template: bool = flag("model", False, "use the chat template of a tuned base model")
    recompute: bool = flag("memory", False, "recompute activations, even where they would fit")

    # Stored weights to start from.
    resume: bool = flag("run", False, "go on from the checkpoint in --out, with its settings")
    adapter: str = flag("model", "", "start from the LoRA weights in this folder, in PEFT's format")
    from_run: str = flag("model", "", "start from the best weights of the run in this folder")
    last: bool = flag("model", False, "with --from-run, take its last weights instead")
    first: bool = flag("model", False, "with --from-run, take its weights from before any RL")

    # The data. Validation problems choose the best round, and test problems give the score.
    train_data: str = flag("run", "", "JSONL, JSON, CSV or TSV file in place of the training set")
    eval_data: str = flag("run", "", "the same for the test set, or `paper` for the paper's own")
    eval_limit: int = flag("run", 0, "test and validate on only this many problems; 0 means all")

    # What is written, and when.
    out: str = flag("run", "", "the run's folder (default: a new one under runs/)")
    eval_every: int = flag("run", 100, "rounds between validations; 0 means only after the last")
    save_every: int = flag("run", 10, "rounds between saves, or ten minutes if sooner", least=1)
    log_completions: int = flag("run", 10, "rounds between files of rollouts; 0 means never")

    # Three things to do instead of RL.
    eval_only: bool = flag("run", False, "only test")
    check: bool = flag("run", False, "only try the run's memory, time and rewards")
    ask: str = flag("run", "", "only answer this one problem, step by step")


def make_model(s: Settings, lora: dict[str, Any] | None, device: Any) -> tuple[Network, Any]:
    """The tiny model, or LLaDA with an adapter: of the shape `lora`, if stored weights have one."""
    from spg_support import failures

    if s.tiny:
        return tiny_model(), TinyTokenizer()

    is_on_cpu = torch.device(device).type == "cpu"
    dtype = torch.float32 if is_on_cpu else torch.bfloat16
    with failures.reading(f"--model {s.model}"):
        model, tokenizer = load_llada(s.model, device, dtype, s.keep_template)

    if lora:
        add_lora(model, lora["r"], lora["lora_alpha"], lora["target_modules"])
    else:
        add_lora(model, s.lora_rank, s.lora_alpha)
    return model, tokenizer


def custom_parts(task: "Task", loss: Loss, advantage: Advantage) -> list[str]:
    """Name the functions that are not ours. No checkpoint holds code, so --resume demands them."""
    names = task.own_parts()  # such as "reward"
    if loss is not spg_loss:
        names.append("loss")
    if advantage is not group_advantages:
        names.append("advantage")
    return names


def run_spg(
    task: "Task",
    model: Model | None,
    tokenizer: Any,
    loss: Loss,
    advantage: Advantage,
    s: Settings,
    on_round: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Test, train, and test again. With no `model`, it makes one. Returns the run's summary."""
    from spg_support import check, failures, flags, gpu, held_out, launch, origins, show
    from spg_support.best import Best
    from spg_support.muon import Muon
    from spg_support.run import Run

    custom = custom_parts(task, loss, advantage)
    has_own_model = model is not None
    if s.tiny:
        task = task.for_tiny()  # with prompts and problems that it can manage
    s = flags.settled(s, task, has_own_model, LLADA)

    with ExitStack() as stack:
        # 1. Open the run's folder, and find any weights of --resume, --from-run or --adapter.
        s, device = stack.enter_context(launch.launched(s, task.name, has_own_model))
        start = origins.start_of(s, task.name, custom, has_own_model)

        # Without those, the tiny model starts from noise, and needs a teacher before it can learn.
        starts_from_noise = s.tiny and not has_own_model and not start.origin
        needs_warm_start = starts_from_noise and task.can_teach() and s.warm_steps > 0

        # 2. Load the data. It comes early, so that a fault in a file does not wait for LLaDA.
        data = held_out.load(task, s, start, needs_warm_start)

        # LLaDA's Sudoku prompts begin with worked examples, which the weights then keep.
        task = task.with_preamble(data.preamble)

        # 3. Make the model and its trainer, and size the batches by the memory that is left.
        with launch.first_rank_first(), launch.seeded(s.seed):
            if model is None:
                model, tokenizer = make_model(s, start.lora, device)

        # `first_group.loss` is our loss, but also notes one group's masked copies, for step 6.
        is_new = RANK == 0 and not start.state.metrics
        first_group = show.FirstGroup(loss, is_spg=loss is spg_loss, is_waiting=is_new)
        make_optimizer = Muon if s.muon else adamw
        trainer = Trainer(task, model, tokenizer, s, first_group.loss, advantage, make_optimizer)

        launch.claim_buffers(trainer.weights)  # The ranks need memory to add up their gradients.
        if device == "cuda" and not has_own_model:
            s = gpu.size_batches(cast(Network, model), s)
            trainer.settings = s
            stack.enter_context(failures.naming(s))  # If memory runs out, we name these sizes.
        start.load_into(trainer)

        # 4. Say what we are about to do, and teach a new model the form of an answer.
        problems = check.usable_problems(s, trainer, data)  # A prompt may be too long.
        run = Run(s, trainer, start, data)
        if not s.ask:
            show.announce(run, len(problems))
            show.plan(s, steps_per_block)
        run.begin()  # From here on, --resume works.
        teacher = task.teacher(problems) if needs_warm_start else None
        if teacher:
            warm_start(trainer, problems, teacher)

        # Three flags end the run here, before any RL.
        if s.ask:
            return show.answer(trainer, task, s.ask)
        if s.check:
            return check.check(s, trainer, problems, data, gather)
        if s.eval_only:
            return run.final_test()

        # 5. Test and validate the starting weights. They are the best, until a round beats them.
        run.test_before()
        best = Best(run)

        # 6. Run the rounds.
        for metrics in trainer.rounds(problems, run.rounds_done):
            round = metrics["round"]
            is_last = round == s.rounds
            first_group.show_once(trainer, round)  # one real group, with its masked copies

            if is_last or (s.eval_every and round % s.eval_every == 0):
                metrics |= best.validate(round)
            run.log(metrics)
            if is_last or round % s.save_every == 0 or run.is_overdue():
                run.save()
            if on_round and RANK == 0:
                on_round(dict(metrics))

        # 7. Test the best weights. Departure: the paper chooses them on the test set.
        best.put_back()
        return run.final_test()


def parse_flags(
    task: "Task | None" = None,
    argv: list[str] | None = None,
    kind: type[Settings] = Settings,
    has_model: bool = False,
) -> tuple["Task", Any]:
    """Read the task and the settings from the command line. A subclass as `kind` adds flags."""
    from spg_support import flags
    from tasks import TASKS

    choices = TASKS if task is None else {task.name: task}
    given = flags.read(choices, kind, argv)
    return flags.choose_or_exit(choices, kind, given, has_model)


def one_line_failures(settings: Settings) -> AbstractContextManager:
    """In this `with` block, bad input, a lack of memory or Ctrl-C exits with one clear line."""
    from spg_support import failures

    return failures.in_one_line(settings)


def train(
    task: "Task",
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    loss: Loss = spg_loss,
    advantage: Advantage = group_advantages,
    settings: Settings | None = None,
) -> dict[str, Any]:
    """Run SPG as a command, on any task. Without `settings`, it reads the flags."""
    if settings is None:
        _, settings = parse_flags(task, has_model=model is not None)
    with one_line_failures(settings):
        return run_spg(task, model, tokenizer, loss, advantage, settings)


def fit(
    task: "Task",
    model: Model | str | None = None,
    tokenizer: Tokenizer | None = None,
    loss: Loss = spg_loss,
    advantage: Advantage = group_advantages,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Run SPG from a notebook, with keywords for flags: `fit(task, tiny=True, rounds=50)`."""
    from spg_support import flags

    if isinstance(model, str | os.PathLike):  # That is the setting, which names a LLaDA.
        keywords["model"] = model
        model = None
    s = flags.from_keywords(task, Settings, keywords, has_model=model is not None)
    return run_spg(task, model, tokenizer, loss, advantage, s, on_round)


def load(
    run: str | os.PathLike, model: Any = None, tokenizer: Any = None, device: Any = None
) -> tuple[Any, Any]:
    """A stored run's model, with its best weights, and its tokenizer: ready for `generate`.

    If the run trained a model of your own, pass one like it. If its LLaDA has moved, name it.
    """
    from spg_support import flags, gpu, origins

    s = flags.for_loading(Settings, run, model)
    has_own_model = isinstance(model, nn.Module)
    origin = origins.of_run(s, has_own_model)
    if not has_own_model:
        with torch.random.fork_rng(devices=[]):  # Leave the caller's random numbers alone.
            model, its_tokenizer = make_model(s, origin.state.lora, device or gpu.device_for(s))
        tokenizer = tokenizer or its_tokenizer
    origin.copy_into(model)
    return model.to(device).eval(), tokenizer


def main() -> None:
    if "--demo" in sys.argv:
        if len(sys.argv) > 2 or RANKS > 1:
            sys.exit("error: --demo runs alone; for other settings, call spg.demo from Python")
        torch.set_num_threads(1)  # The tensors are too small to share out.
        demo()
        return

    try:
        from spg_support import show
    except ModuleNotFoundError as error:
        fault = f"the command needs tasks.py and spg_support/ beside this file ({error})"
        sys.exit(f"error: {fault}; with this file alone, run it with --demo")

    task, settings = parse_flags()
    summary = train(task, settings=settings)
    show.next_steps(summary)


if __name__ == "__main__":
    main()
