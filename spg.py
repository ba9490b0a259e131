"""Sandwiched Policy Gradient (SPG): reinforcement learning for masked diffusion language models.

Such a model predicts the tokens behind masks. It writes by starting from all masks and revealing
a few tokens at each step.

A policy gradient needs log pi(x), the log-probability that the model writes the completion x. Here
pi(x) is a sum over every order in which x could be revealed, which is out of reach. But by masking
x again, and seeing how well the model restores it, we can estimate a floor and a ceiling: the
evidence lower bound and the evidence upper bound.

    ELBO(x)  <=  log pi(x)  <=  EUBO(x) + a constant

Raising a floor lifts what stands on it, so good completions get their ELBO raised. But lowering a
floor need not lower anything: the model can just open the gap. So bad completions get their
ceiling, the EUBO, pushed down, in practice mixed with some ELBO. That is the sandwich.

    1. The maskers     which tokens of x to hide
    2. The bounds      the ELBO and the EUBO, from the model's guesses at those tokens
    3. The model       what we ask of one, and how we get those guesses from it
    4. The loss        advantages, and the sandwich
    5. The sampler     how the model writes
    6. Algorithm 1     the settings, the loop (sample, reward, update), and a warm start
    7. Small helpers   padding, batches, text, several GPUs, figures for the log. You may skip it
    8. The command     `python spg.py --task sudoku`

This file is enough: bring a model and a reward, and `Trainer` trains it. The command adds the four
tasks of tasks.py, and from spg_support/ the flags, the checkpoints, the Muon optimiser and two
models: LLaDA, which is pretrained and has 8B weights, and a tiny one that learns Sudoku on a CPU.

Equation numbers are those of Wang et al., arXiv 2510.09541v3. A note that begins with "Departure"
says where we differ from that paper or its authors' code. Skip those on a first reading.
"""

import inspect
import math
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from random import Random
from statistics import fmean
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

# ---- 1. The maskers ----
# Both bounds ask how well the model restores a masked copy of x. Which tokens should we mask?
#
# A masker makes m masked copies of one completion:
#
#     masker(rng, length, m, block_length, light) -> is_masked, m lists of `length` flags
#
# `length` counts the completion's *valid* tokens: those up to and including its first
# end-of-sequence token (EOS). `light` is a small chance, such as 0.15, for `mask_lightly`.
Masker = Callable[[Random, int, int, int, float], list[list[bool]]]


def mask_some(rng: Random, length: int) -> list[bool]:
    """Draw how many tokens to mask, from one to all, and then which ones."""
    count = rng.randint(1, length)
    chosen = set(rng.sample(range(length), count))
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
    it starts the next. So it never restores a token from a later block, as random masks would have
    it do. Instead, each copy imitates one moment of the sampler's work (# is a mask):

        earlier blocks      the chosen block    later blocks
        a b c d  e # g h    # j # #             # # # #  # # #
        masked lightly      some or all masked  all masked

    The imitation is loose. The holes fall at random, and earlier blocks get a few, as a
    regulariser. The bounds will score the later blocks too, since one forward pass predicts all.

    With a single block, this is `random_masks`. The tiny Sudoku run has just one, because it learns
    worse with two. examples/sorting.py has two, and LLaDA has eight.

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


# ---- 2. The bounds ----
# In a masked copy of a completion of n tokens:
#
#     M_i   is 1 if token i is masked, and else 0
#     p_i   is the probability that the model gives to the true token i
#     w     is n / (the number masked), which scales the masked tokens up to stand for all n
#
# E is the mean over masks, and we estimate it by the mean over the m copies. The bounds are proved
# for random masks. Block masks give up that proof, to follow the sampler that we really use.
#
# The paper defines the bounds, but not how to estimate them, so there we follow the authors' code.
# Our estimates are per token: an average over i, where the equations have a sum.
#
# Both take N completions at once, each filled out to L tokens, and return a value for each, (N,):
#
#     logp        (m, N, L)   log p_i
#     is_masked   (m, N, L)   M_i
#     is_valid    (N, L)      False after the first EOS. Those positions are never scored


def mean_where(values: Tensor, is_counted: Tensor) -> Tensor:
    """Average the counted values along the last axis. With none, give 0."""
    total = torch.where(is_counted, values, 0).sum(dim=-1)
    count = is_counted.sum(dim=-1)
    return total / count.clamp(min=1)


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
    """The upper bound (Eq. 7), per token.

        EUBO = (1 / beta) sum_i log E[ w M_i p_i^beta ]

    The ELBO is a mean of logs, which the worst contexts drag down. This is the log of a mean, which
    the best contexts hold up, and the more so the larger we set the exponent beta. In its gradient
    a copy counts in proportion to w p^beta, where in the ELBO's all count alike. So we push hardest
    in the contexts where the model is likeliest to write the token.

    For beta >= 1, Theorem 1 says that log pi <= EUBO + a constant. We leave the constant out, since
    it has no gradient. So the value that we return may lie below log pi.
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


# ---- 3. The model ----
# The bounds need logp. To get it we hide tokens, and ask the model what they were.


class Model(Protocol):
    """A masked diffusion model. It is a torch module, and this is all that we ask of it.

    Unlike a GPT's, its attention looks both ways, and its logits at i are for the token at i.
    """

    mask_id: int
    eos_id: int
    context: int  # the most tokens that it can read

    def __call__(self, ids: Tensor, is_real: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
        """Read rows of T tokens, and give logits over the V tokens of the vocabulary.

        ids and is_real are (rows, T). A row is a prompt and its completion, padded on the left,
        and is_real is False on that padding. V is large, so we never ask for all of the
        (rows, T, V) logits: at = (row numbers, column numbers) asks for just logits[at].
        """

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...


@dataclass
class Completion:
    """A completion to learn from."""

    prompt: list[int]
    tokens: list[int]  # only the valid ones
    advantage: float
    index: int  # its place among all the completions that were sampled with it


@dataclass
class Update:
    """One optimiser step. Its batch may not fit in memory, so a loss sees one part at a time."""

    settings: "Settings"  # part 6 lists them all
    round: int  # A round samples one batch and makes several updates on it. The warm start is 0
    number: int  # which of the round's updates this is, from 0
    total_tokens: int  # the valid tokens of the whole batch
    total_completions: int  # for losses that average over completions instead


def masked_logp(
    model: Model, batch: list[Completion], update: Update, masker: Masker
) -> tuple[Tensor, Tensor, Tensor]:
    """Mask, predict, pick out. Returns logp, is_masked and is_valid, as the bounds take them."""
    s = update.settings
    m = s.copies
    L = s.gen_length

    # Mask. Each copy of each completion becomes one row of the model's input.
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
    #     is_real              1 1 1    1 1 1 1            1 1 1          the model reads these
    #     is_masked                     0 1 0 1            1 1 1
    #     is_valid                      1 1 1 1            0 0 0
    ids, is_real = pad(model, prompts, masked_copies, L)  # (N * m, T)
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


def hide(tokens: list[int], is_masked: list[bool], mask_id: int) -> list[int]:
    """Put the mask token in place of each masked one."""
    return [mask_id if masked else token for token, masked in zip(tokens, is_masked)]


# ---- 4. The loss ----
# We sample a group of g completions x_j of one prompt, and want to raise
#
#     sum_j A_j log pi(x_j)                                                               (Eq. 4)
#
# where the advantage A_j is positive for a good completion and negative for a bad one.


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

    Take the lower bound where A >= 0, and the upper where A < 0. If both hold, A * bound is at most
    A * log pi for either sign of A. So the result is a floor under Eq. 4, safe to raise (Eq. 5).
    """
    # That is the case omega = 1. But few copies give the EUBO a noisy gradient, and mixing in some
    # ELBO can steady it (Eq. 8, Proposition 1), at the price of a less sure ceiling.
    mixture = omega * upper + (1 - omega) * lower
    bound = torch.where(advantages >= 0, lower, mixture)

    # The bounds are per token. Times the length, they stand for whole completions.
    return (lengths * advantages * bound).sum()


# A loss returns its part of the update's loss, and statistics to log, each of shape (N,).
LossValue = tuple[Tensor, dict[str, Tensor]]


def spg_loss(
    model: Model, batch: list[Completion], update: Update, masker: Masker = block_masks
) -> LossValue:
    """SPG's loss. It has no critic, importance ratio, clipping or KL term."""
    s = update.settings

    # A completion with A = 0 gives no gradient, so we spare it the forward pass.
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


# You can train with any other function like `spg_loss`, or like `group_advantages`.
Loss = Callable[[Model, list[Completion], Update], LossValue]
Advantage = Callable[[Tensor], Tensor]


# ---- 5. The sampler ----
# It writes blocks of B tokens, from left to right. Within a block, each step guesses every masked
# token, keeps the few guesses that the model is surest of, and leaves the rest masked:
#
#     start     # # # #   # # # #
#     step 1    a # # d   # # # #
#     step 2    a b c d   # # # #
#     step 3    a b c d   # f g #
#     step 4    a b c d   e f g h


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
    """Write a completion of L = gen_length tokens for each of N prompts. -> (N, L)

    The blocks share the `denoise_steps` equally. `seeds` has one seed for each prompt.

    With `cache`, the attention keys and values outside a block are computed at its first step only,
    and then reused although they go stale. That is much faster, but an approximation.
    """
    steps = steps_per_block(gen_length, denoise_steps, block_length)  # from 1 to B

    # Each row starts as its prompt, followed by L masks.
    nothing_yet: list[list[int]] = [[] for _ in prompts]
    ids, is_real = pad(model, prompts, nothing_yet, gen_length)  # (N, T)
    T = ids.shape[1]
    first = T - gen_length  # the column in which the completions begin

    # Each row draws all its random numbers now, from its own seed, so that its completion does not
    # depend on the rest of the batch. Each step and column gets two numbers between 0 and 1: one
    # to draw the token with, and one for `random_order`.
    dice = roll_dice(len(prompts), steps, range(first, T), seeds, ids.device)  # (N, steps, T, 2)

    for start in range(first, T, block_length):
        # Nothing after an EOS counts, so only the rows without one go on.
        has_eos = (ids[:, first:] == model.eos_id).any(dim=-1)
        if has_eos.all():
            break
        is_open = ~has_eos

        block = slice(start, start + block_length)
        ids[is_open] = fill_block(
            model=with_block_cache(model, block) if cache else model,
            ids=ids[is_open],
            is_real=is_real[is_open],
            block=block,
            counts=reveal_counts(block_length, steps),
            dice=dice[is_open],
            temperature=temperature,
            random_order=random_order,
        )

    # A row that ended early still has masks in its later blocks. Those become EOS.
    completions = ids[:, first:]
    return completions.masked_fill(completions == model.mask_id, model.eos_id)


def reveal_counts(block_length: int, steps: int) -> list[int]:
    """How many tokens each step of a block reveals. For 8 tokens in 3 steps: [3, 3, 2]."""
    each, left_over = divmod(block_length, steps)
    return [each + 1 if step < left_over else each for step in range(steps)]


def fill_block(
    model: Model,
    ids: Tensor,
    is_real: Tensor,
    block: slice,
    counts: list[int],
    dice: Tensor,
    temperature: float,
    random_order: bool,
) -> Tensor:
    """Reveal one block of each row, `counts[step]` tokens at a time. ids (N, T) -> (N, T)."""
    # Each row has k columns left to fill. At first they are the whole block, and then k shrinks.
    rows = torch.arange(len(ids), device=ids.device)[:, None]  # (N, 1)
    columns = torch.arange(block.start, block.stop, device=ids.device)
    unfilled = columns.repeat(len(ids), 1)  # (N, k)

    for step, count in enumerate(counts):
        # Predict. `rows` broadcasts against `unfilled`, so row i gets its columns unfilled[i].
        logits = model(ids, is_real, (rows, unfilled))  # (N, k, V)

        # Draw a guess for each.
        for_token, for_order = dice[rows, step, unfilled].unbind(dim=-1)  # (N, k) each
        guesses, confidence = draw(logits, temperature, for_token, model.mask_id)

        # Sort each row's guesses, surest first. Random order is there for comparison.
        priority = for_order if random_order else confidence
        order = priority.argsort(dim=-1, descending=True, stable=True)
        unfilled = unfilled[rows, order]
        guesses = guesses[rows, order]

        # Keep the first few. The others are thrown away, to be guessed again with more context.
        kept = unfilled[:, :count]
        ids[rows, kept] = guesses[:, :count]
        unfilled = unfilled[:, count:]

    # Damaged weights give NaN at every step, so one look is enough.
    if confidence.isnan().any():
        raise input_error("the model's logits are not finite: damaged weights, or too high an --lr")
    return ids


def draw(
    logits: Tensor, temperature: float, uniform: Tensor, mask_id: int
) -> tuple[Tensor, Tensor]:
    """Draw a token at each position. logits (N, k, V), uniform (N, k) -> tokens, confidence (N, k).

    A token's confidence is its log-probability, without the temperature.
    """
    # Draw in float32: with bf16's rounding, rare tokens would come up too seldom.
    logp = logits.float().log_softmax(dim=-1)
    logp[..., mask_id] = -math.inf  # A mask is no answer.

    if temperature == 0:
        tokens = logp.argmax(dim=-1)
    else:
        probabilities = (logp / temperature).softmax(dim=-1)
        tokens = pick(probabilities, uniform)

    confidence = logp.gather(-1, tokens[..., None]).squeeze(-1)
    return tokens, confidence


def pick(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Do as torch.multinomial does, but with given random numbers. (N, k, V), (N, k) -> (N, k)

    Lay the probabilities end to end, and see whose stretch the number falls in:

        |--- token 0 ---|- 1 -|------ 2 ------|
        0                  ^                  1
    """
    ends = probabilities.cumsum(dim=-1, dtype=torch.float64)
    total = ends[..., -1:]  # 1, but for rounding
    tokens = torch.searchsorted(ends, uniform[..., None] * total, right=True)

    # NaN falls off the end. Keep it in the vocabulary, so that the sampler lives to report it.
    last_token = probabilities.shape[-1] - 1
    return tokens.squeeze(-1).clamp(max=last_token)


# ---- 6. Algorithm 1 ----
# First come its settings, and what it asks of a task. The algorithm itself is `Trainer`.


def flag(group: str, default: Any, help: str, least: float = 0, most: float = 1e12) -> Any:
    """A setting with this default. The command makes a flag of it, and enforces its range."""
    return field(default=default, metadata={"group": group, "help": help, "range": (least, most)})


@dataclass
class Settings:
    """The defaults are the paper's. Read "The method" and "The sampler", and skip the rest."""

    # What the command trains.
    # Departure: our LLaDA is in bf16, not 4 bits, and its LoRA adapter has no dropout.
    model: str = flag("model", "", "Hub id or folder; LLaDA-8B-Instruct with a GPU, else tiny")
    tiny: bool = flag("model", False, "train a tiny model from scratch, on the CPU")
    warm_steps: int = flag("model", 0, "steps of the tiny model's warm start", most=1e7)
    adapter: str = flag("model", "", "folder of LoRA weights to start from, in PEFT's format")
    lora_rank: int = flag("model", 128, "rank of a new adapter", least=1, most=4096)
    lora_alpha: int = flag("model", 64, "a new adapter is scaled by alpha / rank", least=1)

    # The method.
    prompts: int = flag("method", 16, "prompts per round, over all ranks", least=1, most=10_000)
    group_size: int = flag("method", 6, "g: completions per prompt", least=2, most=1000)
    updates: int = flag("method", 4, "mu: optimiser steps per round", least=1, most=1000)
    copies: int = flag("method", 2, "m: masked copies of each completion", least=1, most=1000)
    beta: float = flag("method", 1.5, "the EUBO's exponent", least=1e-6, most=10_000)
    omega: float = flag("method", 0.5, "the EUBO's share of a bad completion's bound", most=1)
    light_masking: float = flag("method", 0.15, "chance of a mask in earlier text", most=1)
    lr: float = flag("method", 3e-6, "the learning rate", most=100)
    lr_half_life: int = flag("method", 0, "rounds in which the rate halves; 0 keeps it constant")
    max_grad_norm: float = flag("method", 0.2, "longer gradients are scaled to this", least=1e-9)
    seed: int = flag("method", 0, "fixes the initial weights, prompts, rollouts and masks")

    # The sampler.
    gen_length: int = flag("sampler", 256, "L: tokens per completion", least=1, most=32_768)
    block_length: int = flag("sampler", 32, "B: tokens per block", least=1, most=32_768)
    denoise_steps: int = flag("sampler", 0, "forward passes per completion; 0 means L / 2")
    eval_steps: int = flag("sampler", 0, "the same in evaluation; 0 means --denoise-steps")
    temperature: float = flag("sampler", 0.9, "for rollouts; evaluation uses 0", most=1000)
    random_order: bool = flag("sampler", False, "reveal tokens in random order, not surest first")
    cache: bool = flag("sampler", False, "much faster, approximate rollouts; not for evaluation")

    # Memory. These change the result only by rounding. It takes the command to measure what fits.
    batch_tokens: int = flag("memory", 8192, "per backward pass; on a GPU, 0: as many as fit")
    rollout_tokens: int = flag("memory", 16384, "the same, per forward pass of the sampler")
    keep_activations: bool = flag("memory", False, "never recompute them: faster, but larger")

    # The run. All but its number of rounds is the command's business.
    rounds: int = flag("run", 1500, "batches of rollouts to learn from", least=1, most=1e7)
    train_data: str = flag("run", "", "JSONL, JSON, CSV or TSV file in place of the training set")
    eval_data: str = flag("run", "", "the same for the test set, or `paper` for the paper's own")
    eval_only: bool = flag("run", False, "test without training")
    eval_every: int = flag("run", 100, "rounds between validations; 0 means only after the last")
    save_every: int = flag("run", 10, "rounds between checkpoints", least=1)
    out: str = flag("run", "", "the run's folder (default: a new one under runs/)")
    resume: bool = flag("run", False, "go on from the checkpoint in --out, with its settings")

    _: KW_ONLY  # More for the command. In Python, these can be given only by name.
    recompute: bool = flag("memory", False, "always recompute activations, even where they fit")
    check: bool = flag("run", False, "do not train, but try the run's memory, time and rewards")
    eval_limit: int = flag("run", 0, "test and validate on only this many problems; 0 means all")
    from_run: str = flag("model", "", "start from the best weights of the run in this folder")
    last: bool = flag("model", False, "with --from-run, take its last weights instead")
    ask: str = flag("run", "", "do not train, but answer this one problem, step by step")
    log_completions: int = flag("run", 10, "rounds between files of rollouts; 0 means never")
    muon: bool = flag("method", False, "optimise the blocks' matrices with Muon, not AdamW")
    teacher: str = flag("model", "", "whom tiny Sudoku's warm start imitates: one-clue or habit")
    first: bool = flag("model", False, "with --from-run, go back to where that tiny run began RL")
    keep_template: bool = flag("model", False, "use the chat template of a tuned base model")


Problem = dict[str, Any]  # whatever a task needs to know, such as a question and its answer


class TaskLike(Protocol):
    """All that a round asks of a task."""

    def prompt(self, problem: Problem, /) -> str:
        """The text that the model is given."""

    def grade(self, problem: Problem, text: str, /) -> tuple[float, bool]:
        """The reward for the model's text, and whether that text is correct."""


class Tokenizer(Protocol):
    """Any transformers tokenizer will do. If it has a `chat_template`, we apply that to prompts."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


@dataclass
class Rollout:
    """A completion's way through a round: it is sampled, then graded, then compared."""

    problem: Problem
    index: int  # its place in the round: the first g belong to the first problem, and so on
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    reward: float = 0.0
    is_correct: bool = False  # only for the log: a reward may also pay for good form
    advantage: float = 0.0


Figures = list[tuple[str, list[float]]]  # statistics for the log: names, with their values


@dataclass
class Trainer:
    """Algorithm 1. It trains the model's weights in place.

        for each round:                                              learn
            draw some prompts
            sample g completions of each                             run_round
            reward them, and compute their advantages
            mu times (4 in the paper), on that same batch:
                mask m fresh copies of each completion               update
                take one optimiser step on the sandwiched loss

    With several GPUs each runs one process, a *rank*, which samples its share of the prompts.
    Alone there is one rank, and the helpers that share out or add up over ranks change nothing.
    """

    task: TaskLike
    model: Model
    tokenizer: Tokenizer
    settings: Settings
    loss: Loss = spg_loss
    advantage: Advantage = group_advantages

    def __post_init__(self) -> None:
        self.settings = with_zeros_filled(self.settings)
        check_model(self.model, self.settings)

        # Frozen weights do not train. LLaDA's all are, but for a small LoRA adapter.
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        copy_from_first_rank(self.weights.values())
        self.optimizer = make_optimizer(self.weights, self.settings.muon)

        # The latest round's rollouts, and the figures of its updates, which the command shows.
        self.rollouts: list[Rollout] = []
        self.figures: list[Figures] = []

    def learn(
        self, problems: list[Problem], validation: list[Problem] | None = None, run: Any = None
    ) -> list[dict[str, Any]]:
        """The loop over rounds. Returns the metrics of each.

        Only the command gives the last two arguments. Its `run` may have rounds behind it already.
        It logs each new one, and now and then tests the model on `validation` and saves it.
        """
        s = self.settings
        if validation and not run:
            raise input_error("only a run validates: call `evaluate` after `learn` instead")

        history = []
        for round in rounds_to_do(self, run):
            drawn = draw_problems(problems, s.prompts, s.seed, round)
            metrics = self.run_round(drawn, round)
            history.append(metrics)
            if run:
                run.end_round(self, metrics, validation)

        # Departure: a run ends on the weights that did best on validation, and not on the test set.
        if run:
            run.return_to_best(self)
        return history

    def run_round(self, problems: list[Problem], round: int) -> dict[str, Any]:
        """Sample one batch and learn from it. Returns the round's metrics."""
        s = self.settings
        began = time.perf_counter()

        # 1. Sample g completions of each prompt.
        rollouts = self.roll_out(problems, round)

        # 2. Reward them, and compare each with its group.
        for rollout in rollouts:
            rollout.reward, rollout.is_correct = self.task.grade(rollout.problem, rollout.text)
        rewards = torch.tensor([float(rollout.reward) for rollout in rollouts])
        advantages = self.advantage(rewards.view(-1, s.group_size))  # (prompts, g)
        for rollout, advantage in zip(rollouts, advantages.flatten().tolist()):
            rollout.advantage = advantage
        batch = [Completion(r.prompt, r.tokens, r.advantage, r.index) for r in rollouts]

        # 3. Make mu updates on that one batch. All but the first are a little off-policy, since
        # the weights have moved since it was sampled. SPG does not correct for that.
        lr = learning_rate(s, round)
        figures = [self.update(batch, round, number, lr) for number in range(s.updates)]

        self.rollouts = rollouts
        self.figures = figures
        return round_metrics(round, rollouts, figures, s.group_size, began)

    def update(self, batch: list[Completion], round: int, number: int, lr: float) -> Figures:
        """Take one optimiser step. Returns statistics for the log."""
        s = self.settings
        weights = list(self.weights.values())
        total_tokens = sum_over_ranks(sum(len(completion.tokens) for completion in batch))
        total_completions = sum_over_ranks(len(batch))
        this_update = Update(s, round, number, total_tokens, total_completions)

        # Add up the gradient over parts of the batch that fit in memory, and then over the ranks.
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        losses = []
        figures = []
        for part in cut_to_fit(batch, s):
            loss, statistics = self.loss(self.model, part, this_update)
            if loss.requires_grad:  # It does not, if all of the part's advantages are 0.
                loss.backward()
            losses.append(loss.item())
            figures += [(name, values.tolist()) for name, values in statistics.items()]
        sum_gradients_over_ranks(weights)
        total_loss = sum_over_ranks(sum(losses))

        # Skip the step after an overflow. Skip it too when there is no gradient, or momentum
        # and weight decay would move the weights although nothing was learnt.
        norm = nn.utils.clip_grad_norm_(weights, s.max_grad_norm).item()
        is_finite = math.isfinite(total_loss) and math.isfinite(norm)
        if is_finite and norm > 0:
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()

        logged_norm = norm if is_finite else math.nan
        return [("grad_norm", [logged_norm]), *gather(figures)]

    def roll_out(self, problems: list[Problem], round: int) -> list[Rollout]:
        """Sample g completions of each problem in this rank's share. Groups stay together."""
        s = self.settings
        g = s.group_size

        # Ask for each prompt g times.
        rollouts = []
        for number in my_share(len(problems)):
            problem = problems[number]
            prompt = self.encode(self.task.prompt(problem))
            for j in range(g):
                rollouts.append(Rollout(problem, number * g + j, prompt))

        # Each completion has its own seed, which is why the g differ.
        prompts = [rollout.prompt for rollout in rollouts]
        seeds = [as_seed(f"rollout {s.seed} {round} {rollout.index}") for rollout in rollouts]
        for i, tokens, text in self.complete(prompts, seeds, greedy=False):
            rollouts[i].tokens = tokens
            rollouts[i].text = text
        return rollouts

    def complete(
        self, prompts: list[list[int]], seeds: list[int], greedy: bool
    ) -> Iterator[tuple[int, list[int], str]]:
        """Run the sampler on as many prompts at a time as fit in memory.

        Yields each prompt's place in the list, its completion's valid tokens, and their text.
        Evaluation is `greedy`: it takes the likeliest tokens, and does without the cache.
        """
        s = self.settings
        lengths = [len(prompt) + s.gen_length for prompt in prompts]

        for places in micro_batches(lengths, s.rollout_tokens):
            completions = generate(
                self.model,
                prompts=[prompts[i] for i in places],
                gen_length=s.gen_length,
                denoise_steps=s.eval_steps if greedy else s.denoise_steps,
                block_length=s.block_length,
                temperature=0 if greedy else s.temperature,
                cache=False if greedy else s.cache,
                random_order=s.random_order,
                seeds=[seeds[i] for i in places],
            )
            for i, completion in zip(places, completions.tolist()):
                tokens = valid_tokens(completion, self.model.eos_id)
                yield i, tokens, decode_completion(self.tokenizer, tokens, self.model.eos_id)

    def evaluate(
        self, problems: list[Problem], label: str
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Answer each problem once, greedily. Returns the score and the answers."""
        return answer_and_score(self, problems, label)

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens, in the model's chat format."""
        return encode_prompt(self.tokenizer, text)

    def fits(self, problem: Problem) -> bool:
        """Whether the model can read this problem's prompt together with a completion."""
        prompt = self.encode(self.task.prompt(problem))
        return len(prompt) + self.settings.gen_length <= self.model.context


def make_optimizer(weights: dict[str, nn.Parameter], muon: bool) -> torch.optim.Optimizer:
    """The paper's AdamW, unless the tiny model asks for Muon. Each update sets the rate."""
    if muon:
        return make_muon(weights)
    return torch.optim.AdamW(weights.values(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)


def learning_rate(settings: Settings, round: int) -> float:
    """The paper's rate is constant. The tiny model's halves every `lr_half_life` rounds."""
    if not settings.lr_half_life:
        return settings.lr
    halvings = (round - 1) / settings.lr_half_life
    return settings.lr * 0.5**halvings


def warm_start(
    trainer: Trainer,
    problems: list[Problem],
    teacher: Callable[[Problem, Random], str] | None = None,
    peak_lr: float = 1.5e-3,
) -> None:
    """Stand in for pretraining: imitate the answers that `teacher(problem, rng)` demonstrates.

    A new model needs this, because one that writes noise earns no reward to learn from. It needs no
    new loss. Pretraining raises the ELBO under random masks, which is our own loss with every
    advantage at 1. It takes `settings.warm_steps` steps. Only the command's tasks bring a teacher.
    """
    s = trainer.settings
    task: Any = trainer.task
    if teacher is None and not hasattr(task, "teacher"):
        raise input_error("warm_start needs a `teacher`, since this task brings none")
    teacher = teacher or task.teacher(s.teacher, problems)

    plain = Settings(
        gen_length=s.gen_length,
        copies=1,
        light_masking=0,
        max_grad_norm=1,
        seed=s.seed,
        muon=s.muon,
    )
    pretraining_loss = partial(spg_loss, masker=random_masks)
    student = Trainer(task, trainer.model, trainer.tokenizer, plain, pretraining_loss)

    rng = Random(f"warm start {s.seed}")
    longest = 0
    bar = progress(range(s.warm_steps), "warm start")
    for step in bar:
        # Each step imitates the teacher on 16 problems.
        drawn = rng.choices(problems, k=16)
        batch = []
        for index, problem in enumerate(drawn):
            prompt = student.encode(task.prompt(problem))
            demonstration = teacher(problem, rng)
            answer = student.tokenizer.encode(demonstration, add_special_tokens=False)
            longest = max(longest, len(answer))

            # Just here all L tokens count as valid, so that the model learns to pad with EOS.
            answer += [student.model.eos_id] * s.gen_length
            batch.append(Completion(prompt, answer[: s.gen_length], advantage=1.0, index=index))

        # The rate rises for 20 steps, stays level, and falls to 0 over the last quarter.
        rising = (step + 1) / 20
        falling = 4 * (1 - step / s.warm_steps)
        lr = peak_lr * min(rising, 1, falling)

        mine = [batch[i] for i in my_share(len(batch))]
        figures = student.update(mine, round=0, number=step, lr=lr)
        bar.set_postfix(elbo=mean_figure(figures, "elbo"), refresh=False)

    if longest > s.gen_length and RANK == 0:
        print(f"Warning: demonstrations of up to {longest} tokens were cut to --gen-length.")


# ---- 7. Small helpers ----
# The method is complete. These only fetch and carry for it.

# -- Tensors and batches --


def pad(
    model: Model, prompts: list[list[int]], completions: list[list[int]], length: int
) -> tuple[Tensor, Tensor]:
    """Lay out the model's input, so that all completions begin in one column.

        . . a b c   x y # #        . is padding, and # a mask
        d e f g h   z # # #        each completion is filled out to `length`

    Returns ids and is_real, both (rows, T). is_real is False on the padding.
    """
    device = next(model.parameters()).device
    width = max(len(prompt) for prompt in prompts)

    rows = []
    paddings = []
    for prompt, completion in zip(prompts, completions):
        padding = [model.eos_id] * (width - len(prompt))
        masks = [model.mask_id] * (length - len(completion))
        rows.append(padding + prompt + completion + masks)
        paddings.append(len(padding))

    ids = torch.tensor(rows, device=device)
    columns = torch.arange(width + length, device=device)
    is_real = columns >= torch.tensor(paddings, device=device)[:, None]
    return ids, is_real


def pad_right(rows: list[list], length: int, filler: int, device: torch.device) -> Tensor:
    """Fill each row out to `length`. -> (rows, length)"""
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows], device=device)


def micro_batches(lengths: list[int], budget: int) -> list[list[int]]:
    """Group indices by like length, into batches of at most `budget` tokens with their padding.

    A row that is over the budget by itself still gets a batch.
    """
    longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])

    batches = []
    while longest_first:
        width = lengths[longest_first[0]]
        rows = max(budget // max(width, 1), 1)
        batches.append(longest_first[:rows])
        longest_first = longest_first[rows:]
    return batches


def cut_to_fit(batch: list[Completion], settings: Settings) -> list[list[Completion]]:
    """Cut an update's batch into parts of at most --batch-tokens, counting every masked copy."""
    lengths = [settings.copies * (len(c.prompt) + settings.gen_length) for c in batch]
    parts = micro_batches(lengths, settings.batch_tokens)
    return [[batch[i] for i in part] for part in parts]


# -- For the sampler --


def steps_per_block(gen_length: int, denoise_steps: int, block_length: int) -> int:
    """An equal share of the steps, but at least one, and at most one for each token."""
    if gen_length % block_length:
        message = f"gen_length {gen_length} must be a multiple of block_length {block_length}"
        raise input_error(message)
    blocks = gen_length // block_length
    share = denoise_steps // blocks
    return min(max(share, 1), block_length)


def roll_dice(
    rows: int, steps: int, columns: range, seeds: list[int] | None, device: torch.device
) -> Tensor:
    """Two uniform numbers for each row, step and column. The prompt's columns are left at 0."""
    dice = torch.zeros(rows, steps, columns.stop, 2)
    for row in range(rows):
        generator = torch.Generator().manual_seed(seeds[row]) if seeds else None
        dice[row, :, columns.start :] = torch.rand(steps, len(columns), 2, generator=generator)
    return dice.to(device)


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


def with_block_cache(model: Any, block: slice) -> Any:
    """The model, with one new cache as the fourth argument of every call."""
    cache = BlockCache(block)
    cached: Any = lambda ids, is_real, at: model(ids, is_real, at, cache)  # noqa: E731
    cached.mask_id = model.mask_id
    return cached


# -- Text --


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """Tokenise a message as the user's turn of a chat, if the model has a template for one."""
    if getattr(tokenizer, "chat_template", None):
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def valid_tokens(tokens: list[int], eos_id: int) -> list[int]:
    """The tokens through the first EOS. A diffusion model also fills the positions after it."""
    if eos_id not in tokens:
        return tokens
    return tokens[: tokens.index(eos_id) + 1]


def decode_completion(tokenizer: Tokenizer, tokens: list[int], eos_id: int) -> str:
    """The text that a completion's valid tokens spell, up to LLaDA's EOS or its end of turn."""
    text = tokenizer.decode([token for token in tokens if token != eos_id])
    return re.split(r"<\|endoftext\|>|<\|eot_id\|>", text)[0]


# -- Settings and seeds --


def with_zeros_filled(s: Settings) -> Settings:
    """A copy of the settings, in which each 0 that stands for "choose for me" is a real number."""
    denoise_steps = s.denoise_steps or s.gen_length // 2
    return replace(
        s,
        denoise_steps=denoise_steps,
        eval_steps=s.eval_steps or denoise_steps,
        batch_tokens=s.batch_tokens or type(s).batch_tokens,
        rollout_tokens=s.rollout_tokens or type(s).rollout_tokens,
    )


def check_model(model: Model, s: Settings) -> None:
    """Refuse the settings that this model cannot obey."""
    if s.cache:
        try:
            inspect.signature(getattr(model, "forward", model)).bind("ids", "real", "at", "cache")
        except TypeError:
            raise input_error("--cache needs a model whose fourth argument is a cache") from None

    # Muon steps only the blocks' matrices. A stored run must still resume with its own optimiser.
    has_blocks = any("blocks." in name and p.requires_grad for name, p in model.named_parameters())
    if s.muon and not has_blocks and not s.resume:
        raise input_error("--muon needs a model with `blocks` to train: pass --no-muon")


def as_seed(text: str) -> int:
    return zlib.crc32(text.encode())


def draw_problems(problems: list[Problem], count: int, seed: int, round: int) -> list[Problem]:
    """A round's `count` problems. Rounds walk through the set, which each epoch shuffles anew."""
    drawn_before = (round - 1) * count
    drawn = []
    for number in range(drawn_before, drawn_before + count):
        epoch, place = divmod(number, len(problems))
        order = epoch_order(len(problems), seed, epoch)
        drawn.append(problems[order[place]])
    return drawn


@lru_cache(maxsize=1)
def epoch_order(size: int, seed: int, epoch: int) -> list[int]:
    return Random(f"epoch {seed} {epoch}").sample(range(size), size)


# -- Several GPUs. Every rank holds the whole model, and takes the same steps. --

RANK = int(os.getenv("RANK", "0"))  # torchrun sets these two
RANKS = int(os.getenv("WORLD_SIZE", "1"))


def my_share(count: int) -> range:
    """Which of `count` things this rank works on."""
    return range(RANK, count, RANKS)


def gather(items: list) -> list:
    """Join all ranks' lists, and give each rank the result."""
    if RANKS == 1:
        return list(items)
    parts: list[list] = [[] for _ in range(RANKS)]
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def sum_over_ranks(number: Any) -> Any:
    return sum(gather([number]))


def sum_gradients_over_ranks(weights: Iterable[nn.Parameter]) -> None:
    if RANKS > 1:
        for weight in weights:
            dist.all_reduce(weight.grad)


def copy_from_first_rank(weights: Iterable[nn.Parameter]) -> None:
    if RANKS > 1:
        for weight in weights:
            dist.broadcast(weight.data, src=0)


# -- Figures for the log --


def round_metrics(
    round: int, rollouts: list[Rollout], updates: list[Figures], g: int, began: float
) -> dict[str, Any]:
    """Sum up a round over all ranks. Most of its metrics are means."""
    rewards = gather([rollout.reward for rollout in rollouts])
    figures = [figure for update in updates for figure in update]
    norms = [mean_figure(update, "grad_norm") for update in updates]

    metrics: dict[str, Any] = {"round": round, "reward": fmean(rewards)}
    for name in ["grad_norm", "elbo", "eubo", *dict(figures)]:
        metrics[name] = mean_figure(figures, name)
    metrics["completion_length"] = fmean(gather([len(rollout.tokens) for rollout in rollouts]))
    metrics["correct"] = fmean(gather([rollout.is_correct for rollout in rollouts]))
    metrics["no_signal"] = fmean(len(set(group)) == 1 for group in in_groups(rewards, g))
    metrics["skipped_updates"] = norms.count(None)
    metrics["seconds"] = time.perf_counter() - began
    return metrics


def in_groups(items: list, g: int) -> list[list]:
    return [items[start : start + g] for start in range(0, len(items), g)]


def mean_figure(figures: Figures, name: str) -> float | None:
    """None if there is no value, or one that is not finite: JSON has no NaN."""
    values = [value for key, some in figures if key == name for value in some]
    if values and all(math.isfinite(value) for value in values):
        return fmean(values)
    return None


def answer_and_score(
    trainer: Trainer, problems: list[Problem], label: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Each rank answers and grades its share of the problems, and all get the whole result."""
    task = trainer.task
    numbers = [n for n in my_share(len(problems)) if trainer.fits(problems[n])]
    prompts = [trainer.encode(task.prompt(problems[number])) for number in numbers]

    # Greedy answers need seeds only for `random_order`. A problem's number serves.
    completions = trainer.complete(prompts, numbers, greedy=True)
    mine = []
    for place, _, text in progress(completions, label, total=len(numbers), leave=False):
        number = numbers[place]
        reward, is_correct = task.grade(problems[number], text)
        mine.append((number, {"completion": text, "correct": is_correct, "reward": reward}))
    answered = dict(gather(mine))

    # A problem whose prompt is too long for the model counts as wrong.
    no_answer = {"completion": "", "correct": False, "reward": 0.0}
    answers = [{"problem": p} | answered.get(n, no_answer) for n, p in enumerate(problems)]
    verdicts = [answer["correct"] for answer in answers]

    score: dict[str, Any] = {"accuracy": fmean(verdicts), "n": len(problems)}
    if hasattr(task, "score"):  # The command's tasks add an interval, and figures of their own.
        score |= task.score(problems, [answer["completion"] for answer in answers], verdicts)
    score["reward"] = fmean(answer["reward"] for answer in answers)
    score["too_long"] = len(problems) - len(answered)
    return score, answers


def rounds_to_do(trainer: Trainer, run: Any) -> Iterable[int]:
    """Rounds count from 1, but a resumed run has done some. Both come with a progress bar."""
    if run:
        return run.remaining_rounds(trainer)
    return progress(range(1, trainer.settings.rounds + 1), "SPG")


def progress(items: Iterable | None = None, label: str | None = None, **options: Any) -> tqdm:
    """A progress bar, on rank 0. In a log file it is a plain line, twice a minute."""
    usual: dict[str, Any] = {"desc": label, "disable": RANK > 0}
    if not sys.stderr.isatty():
        usual["position"] = 0  # Any other takes escape codes, which only a terminal understands.
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        usual |= {"file": SimpleNamespace(write=log_line), "mininterval": 30, "maxinterval": 30}
        if options.get("leave") is False:  # Such a bar is of interest only if it lasts.
            usual["delay"] = 30
    return tqdm(items, **(usual | options))


def log_line(bar: str) -> None:
    if bar.strip():
        print(bar.strip(), file=sys.stderr, flush=True)


# -- For programs that have the log-probabilities already --


def sandwich_loss(
    logp: Tensor, is_masked: Tensor, is_valid: Tensor, advantages: Tensor, beta: float, omega: float
) -> Tensor:
    """SPG's loss on a whole batch."""
    lower = elbo(logp, is_masked, is_valid)
    upper = eubo(logp, is_masked, is_valid, beta)
    lengths = is_valid.sum(dim=-1)
    return -sandwich(lower, upper, advantages, lengths, omega) / lengths.sum()


# ---- 8. The command ----
# Only this part uses other files, and it imports them when it is called. Here a task is one of
# the `Task` records of tasks.py, which also know their data and their default settings.


def run_spg(
    task: Any,
    model: Model | None,
    tokenizer: Tokenizer | None,
    loss: Loss,
    advantage: Advantage,
    settings: Settings,
    on_round: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Test, train, and test again. Returns the summary. Call it through `fit` or `train`."""
    from spg_support.run import ask, check, history, launch, reuse

    has_model = model is not None
    own_code = reuse.own_code(task, loss, advantage)  # so that nobody resumes with ours instead
    if settings.tiny:
        task = task.for_tiny()

    with launch.launched(settings, task, has_model, model):
        # Read the data and any checkpoint first: a fault there should not wait for a download.
        data = launch.load_data(settings, task, has_model)
        task = task.with_preamble(data.preamble)
        run = history.Run(settings, task, data, on_round, own_code)

        with launch.seeded(settings.seed):
            if model is None:
                model, tokenizer = launch.make_model(settings, launch.device_for(settings))
        assert tokenizer is not None, "a model of your own needs its tokenizer"
        trainer = Trainer(task, model, tokenizer, settings, loss, advantage)
        problems = run.begin(trainer)

        # Find the weights to start from. A new run on LLaDA has them already.
        if run.has_weights():
            run.restore(trainer)
        elif settings.from_run:
            reuse.load_weights(trainer)
        elif launch.needs_warm_start(settings, task, has_model):
            warm_start(trainer, problems)

        if settings.ask:
            return ask.answer(trainer)
        if settings.check:
            return check.check(trainer, problems, run.data)
        if not settings.eval_only:
            run.test_before(trainer)
            trainer.learn(problems, run.data.validation, run)
        return run.finish(trainer, has_model)


def fit(
    task: Any,
    model: Model | str | None = None,
    tokenizer: Tokenizer | None = None,
    loss: Loss = spg_loss,
    advantage: Advantage = group_advantages,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """Run SPG from a notebook or a program: `fit(TASKS["sudoku"], tiny=True, rounds=50)`.

    The keywords are settings, and the task's defaults give the rest. `model` is a model of your
    own, or the name of a LLaDA. `on_round` is called with the metrics of each round.
    """
    from spg_support.run import command, flags

    if isinstance(model, str | os.PathLike):
        keywords["model"] = model
        model = None
    settings = flags.from_keywords(task, keywords, Settings, has_model=model is not None)
    with command.ordinary_exceptions():
        return run_spg(task, model, tokenizer, loss, advantage, settings, on_round)


def train(
    task: Any,
    model: Model | None = None,
    tokenizer: Tokenizer | None = None,
    loss: Loss = spg_loss,
    advantage: Advantage = group_advantages,
    settings: Settings | None = None,
) -> dict[str, Any]:
    """Run SPG as a command. The settings default to the flags, and a failure exits in one line."""
    from spg_support.run import command

    if settings is None:
        _, settings = parse_flags(task, has_model=model is not None)
    settings = replace(settings)  # The run fills in some of them, so it gets a copy.
    with command.one_line_failures(settings):
        return run_spg(task, model, tokenizer, loss, advantage, settings)


def load(
    run: str | os.PathLike, model: Any = None, tokenizer: Any = None, device: Any = None
) -> tuple[Any, Any]:
    """A stored run's model, with its best weights, and its tokenizer: ready for `generate`.

    If the run trained a model of your own, pass one like it. If its LLaDA has moved, name it.
    """
    from spg_support.run import launch

    return launch.load_run(run, model, tokenizer, device)


def parse_flags(
    task: Any = None,
    argv: list[str] | None = None,
    kind: type[Settings] = Settings,
    has_model: bool = False,
) -> tuple[Any, Any]:
    """Read the task and the settings from the command line. A subclass as `kind` adds flags."""
    from spg_support.run import flags
    from tasks import TASKS

    choices = TASKS if task is None else {task.name: task}
    return flags.parse(choices, argv, kind, has_model)


def main() -> None:
    if is_alone():
        sys.exit("error: the command needs tasks.py and spg_support/ beside this file")
    task, settings = parse_flags()
    train(task, settings=settings)


def is_alone() -> bool:
    """Whether this file has been copied away from the rest of its project."""
    return find_spec("spg_support") is None


def make_muon(weights: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
    if is_alone():
        raise input_error("`muon` needs spg_support/ beside this file")
    from spg_support.model.muon import Muon

    return Muon(weights)


def input_error(message: str) -> ValueError:
    """A fault that the user can mend. The command prints its own kind of these as one line."""
    if is_alone():
        return ValueError(message)
    from spg_support.errors import InputError

    return InputError(message)


def __getattr__(name: str) -> Any:
    """Pass on the support package's public names, such as `spg.tiny_model`, when asked for one."""
    if is_alone() or name == "__path__":  # Python asks for that one on every `from spg import`.
        raise AttributeError(f"spg has no {name!r}")
    from spg_support.moved import passed_on

    return passed_on(name)


if __name__ == "__main__":
    # The support package imports `spg`. Let that be this very code, whatever its file is called.
    this_file = ModuleType("spg")
    vars(this_file).update(globals())
    sys.modules.setdefault("spg", this_file)
    main()
