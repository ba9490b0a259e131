"""Sandwiched Policy Gradient (SPG): reinforcement learning for masked diffusion language models.

Such a model guesses the tokens behind masks. To write an answer x, it starts from all masks and
reveals tokens step by step, in no fixed order.

We want to train it as REINFORCE does: sample answers, reward them, and raise the log-probability
log pi(x) of the good ones while lowering that of the bad ones. But pi(x) takes in every order that
could have revealed x, so we cannot compute it. What we can do is mask x again, and see how well
the model restores it. In theory that gives a floor under log pi, the evidence lower bound (ELBO).
But lowering a floor need not lower what stands on it. So SPG adds the evidence upper bound (EUBO),
which comes from a ceiling, and pays little heed to rare orders. SPG has three ideas:

    The sandwich    raises the ELBO of good answers, and lowers the EUBO of bad ones
    The mixture     blends some ELBO into that EUBO, whose gradient is noisy
    Block masks     estimate both on half-written text, like that which the sampler meets

PART I is the whole algorithm, in its plainest form. Start `python spg.py --demo`, and read on.
You may stop at PART II, which only makes it fit for days of training on 8 billion weights.
Equation numbers are those of Wang et al., arXiv 2510.09541v3.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from random import Random
from typing import Any

import torch
from torch import Tensor

# ==== PART I. The algorithm ====
# ---- 1. The sampler ----
# The model is a transformer whose attention looks both ways. Unlike a GPT's, its output at a place
# is a guess at the token of that very place. A batch has a prompt and an answer of n tokens in
# each row, and the vocabulary has V tokens, one of which is the mask (#).


def predict(model: Any, prompts: Tensor, x: Tensor) -> Tensor:
    """The log-probability of every token, at each place of x. x (rows, n) -> (rows, n, V)"""
    model.eval()  # Dropout would only add noise.
    ids = torch.cat([prompts, x], dim=-1).to(next(model.parameters()).device)
    is_real = torch.ones_like(ids, dtype=torch.bool)  # No token is padding.
    rows = torch.arange(len(x))[:, None]
    columns = prompts.shape[1] + torch.arange(x.shape[1])  # where x stands in ids
    logits = model(ids, is_real, (rows, columns))  # It gives logits at just those places.
    return logits.log_softmax(dim=-1).cpu()


@torch.no_grad()
def sample(
    model: Any, prompts: Tensor, n: int, block_length: int, temperature: float, show: bool = False
) -> Tensor:
    """Write an answer to each prompt, in blocks from left to right. -> (rows, n)

    Each step guesses every masked token, and keeps the surest guess in the current block:

        ## ##   ->   #b ##   ->   ab ##   ->   ab c#   ->   ab cd
    """
    x = torch.full((len(prompts), n), model.mask_id)
    rows = torch.arange(len(prompts))
    for step in range(n):
        logp = predict(model, prompts, x)
        logp[..., model.mask_id] = -math.inf  # A mask is no answer.
        if temperature == 0:
            guesses = logp.argmax(dim=-1)  # (rows, n)
        else:
            guesses = torch.distributions.Categorical(logits=logp / temperature).sample()

        confidence = logp.gather(-1, guesses[..., None]).squeeze(-1)  # each guess's own log p
        confidence[x != model.mask_id] = -math.inf  # What is written stays.
        block_end = (step // block_length + 1) * block_length
        surest = confidence[:, :block_end].argmax(dim=-1)  # (rows,)
        x[rows, surest] = guesses[rows, surest]
        if show:
            print("   ", decode(x[0]))
    return x


# ---- 2. The bounds ----
# The theory is for a simpler sampler than ours: one that reveals the tokens in random order. Let
# p_i be the probability that the model gives to x's token i when its turn comes. That depends on
# the order, as the model sees the tokens that came before. With E as the mean over all n! orders,
#
#     pi(x) = E[ p_1 p_2 ... p_n ]
#
# Each order takes n passes to try. A sum with one term for each token will prove far cheaper:
#
#     ELBO = sum_i E[ log p_i ]                   a mean of logs: the worst orders drag it down
#     EUBO = sum_i log E[ p_i^beta ] / beta       the log of a mean: the best orders hold it up
#
# WHY TWO? Take a bad x of two tokens, which one order often produces and the other hardly ever.
# Here are two ways to obey a penalty on it, with beta = 1.5:
#
#                                p_1, p_2 in the   p_1, p_2 in the
#                                good order        poor order        pi      log pi   ELBO    EUBO
#     at first                   0.9, 0.9          0.1, 0.1          0.410   -0.89    -2.41   -1.09
#     spoil the poor order       0.9, 0.9          0.01, 0.01        0.405   -0.90    -4.71   -1.13
#     spoil the good order       0.5, 0.5          0.1, 0.1          0.130   -2.04    -3.00   -2.20
#
# Spoiling the poor order is a cheat. It sinks the ELBO without end, and leaves pi and the EUBO
# almost alone. That is the lesson, and it lies in the gradient. In the top row, the slope of log pi
# is 0.99 in a token's log p under the good order, and 0.01 under the poor one. The EUBO's slopes go
# by p^beta, and are 0.96 and 0.04. The ELBO's are 0.5 and 0.5.
#
# The EUBO is not perfect. Here it lies below log pi, since it takes a factor to make it a ceiling.
# And it can be fooled too, as each token picks its own best order. Let the orders give 0.9, 0.1
# and 0.1, 0.9. If all four become 0.4, the EUBO falls, and yet pi rises from 0.09 to 0.16.
#
# FROM ORDERS TO MASKS. All that p_i depends on is which tokens are still masked at its turn. In the
# six orders of abc, the token a meets ### twice, #b# once, ##c once, and #bc twice. For any n, the
# number masked, k, is evenly spread over 1 to n, and all sets of k that hold i are equally likely.
# So we draw k, mask any k tokens, and score them all in one pass. Such a mask holds i only with
# chance k / n, and a weight w = n / k makes up for that. Whether f is a log or a power,
#
#     E[ f(p_i) ]  =  the mean over masks of:  w f(p_i) if token i is masked, and else 0
#
# For example, we draw #b# with chance 1/3 * 1/3. Times w = 3/2 that is 1/6, as among the orders.
# The code takes that mean over m masked *copies* of x, and gives each bound per token. It needs:

Copies = tuple[
    Tensor,  # logp (m, rows, n): log p_i, or how well the model restores token i in each copy
    Tensor,  # is_masked (m, rows, n): whether that copy masks token i
    Tensor,  # is_valid (rows, n): all True, until Part II lets an answer end early
]


def mean_where(values: Tensor, is_counted: Tensor) -> Tensor:
    """Average the counted values along the last axis. With none, give 0."""
    total = torch.where(is_counted, values, 0).sum(dim=-1)
    return total / is_counted.sum(dim=-1).clamp(min=1)


def elbo(logp: Tensor, is_masked: Tensor, is_valid: Tensor) -> Tensor:
    """Eq. 2, divided by n. That turns w into 1 / k, so it is the mean masked log p. -> (rows,)"""
    per_copy = mean_where(logp, is_masked & is_valid)  # (m, rows)
    return per_copy.mean(dim=0)


def eubo(logp: Tensor, is_masked: Tensor, is_valid: Tensor, beta: float) -> Tensor:
    """Eq. 7, as a mean over the tokens of log E[ p_i^beta ] / beta. -> (rows,)"""
    m = len(logp)
    is_scored = is_masked & is_valid
    n = is_valid.sum(dim=-1, keepdim=True)  # (rows, 1)
    k = is_scored.sum(dim=-1, keepdim=True)  # (m, rows, 1)
    w = n / k.clamp(min=1)

    # A copy adds w p^beta / m to the mean of a token that it masks. We use logs, as p may be tiny.
    log_terms = beta * logp + torch.log(w / m)  # (m, rows, n)

    # To the others it adds 0. The lowest float stands in for log 0, and keeps the sum finite.
    log_terms = torch.where(is_scored, log_terms, torch.finfo(log_terms.dtype).min)
    log_mean = log_terms.logsumexp(dim=0)  # (rows, n)

    # A token that no copy masks has no estimate, so we leave it out.
    return mean_where(log_mean, is_scored.any(dim=0)) / beta


# ARE THEY BOUNDS? The log of a mean is at least the mean of the logs, so the ELBO is a floor. For a
# ceiling, note that a product of n numbers is at most the mean of their n-th powers. Apply that to
# the numbers p_i / E[ p_i^n ]^(1/n), and take E. Then use p^n <= p^beta, for 0 < beta <= n:
#
#     log pi  <=  sum_i log E[ p_i^n ] / n  <=  (beta / n) EUBO
#
# With beta = n = 256, a few samples could not estimate that. A small beta makes the ceiling loose:
# -1.04 for 256 tokens with p = 0.5, where log pi is -177. The paper's Theorem 1 adds a constant
# instead, by our count n log(n!) / beta = 199,000 nats: looser still. Our estimate from two block
# masks is no proved bound at all, and it can only choose between the copies that it has. With two
# random ones, the poor order's slope averages 0.39. It takes many copies to come near the 0.04.

# ---- 3. The maskers ----
# A masker gives m masks for one answer. Each is a list of `length` flags, and True means masked.


def mask_some(rng: Random, length: int) -> list[bool]:
    """Draw how many tokens to mask, from one to all, and then which ones."""
    how_many = rng.randint(1, length)
    chosen = set(rng.sample(range(length), how_many))
    return [i in chosen for i in range(length)]


def random_masks(
    rng: Random, length: int, m: int, block_length: int, light: float
) -> list[list[bool]]:
    """The masks of the theory: any tokens, anywhere. The last two arguments go unused."""
    return [mask_some(rng, length) for _ in range(m)]


def block_masks(
    rng: Random, length: int, m: int, block_length: int, light: float
) -> list[list[bool]]:
    """SPG's masker (Sec. 3.3). Each copy resembles one moment of our sampler's work.

        earlier blocks      the chosen block    later blocks
        abcd e#gh           #j##                #### ####

    Random masks would let the model restore the chosen block from later ones, which the sampler
    never can. Earlier blocks get holes with the small chance `light`, to vary the context.

    The bounds are on all of x, so we score later blocks too, with the w of random masks. The ELBO
    then counts late blocks most. No proof covers that, but in the paper it beats random masks.
    """
    # The copies take turns through the shuffled blocks, so they differ while there are enough.
    starts = list(range(0, length, block_length))
    rng.shuffle(starts)

    copies = []
    for copy in range(m):
        start = starts[copy % len(starts)]
        end = min(start + block_length, length)
        earlier = [rng.random() < light for _ in range(start)]
        chosen = mask_some(rng, end - start)
        later = [True] * (length - end)
        copies.append(earlier + chosen + later)
    return copies


# ---- 4. The loss ----
# We sample a *group* of answers to one prompt. An answer's advantage A says how much better it is
# than its group, and REINFORCE would raise the sum of A log pi(x) over the answers (Eq. 4).


def group_advantages(rewards: Tensor) -> Tensor:
    """A = the reward, less the mean reward of its group. (groups, group size) -> the same"""
    shifted = rewards - rewards[:, :1]  # so that equal rewards give exactly 0, despite rounding
    return shifted - shifted.mean(dim=-1, keepdim=True)


def sandwich(
    lower: Tensor, upper: Tensor, advantages: Tensor, lengths: Tensor, omega: float
) -> Tensor:
    """Eq. 4, with the ELBO for log pi where A >= 0, and the mixture where A < 0. All are (rows,).

    With omega = 1 and true bounds, A * bound <= A * log pi would hold for either sign of A (Eq. 5).
    Why mix, then (Eq. 8)? The EUBO shares a token's gradient among its copies by w p^beta, which
    swings with the luck of the masks, while the ELBO's shares do not depend on p. The paper finds
    a mixture steadier. The price is more of the cheat, and at omega = 0 only the ELBO is left.
    """
    mixture = omega * upper + (1 - omega) * lower
    bound = torch.where(advantages >= 0, lower, mixture)

    # The bounds are per token. Times the length, they stand for whole answers.
    return (lengths * advantages * bound).sum()


def sandwich_loss(
    logp: Tensor, is_masked: Tensor, is_valid: Tensor, advantages: Tensor, beta: float, omega: float
) -> Tensor:
    """What we descend: minus the sandwich, per token of the batch."""
    lower = elbo(logp, is_masked, is_valid)
    upper = eubo(logp, is_masked, is_valid, beta)
    lengths = is_valid.sum(dim=-1)
    return -sandwich(lower, upper, advantages, lengths, omega) / lengths.sum()


# ---- 5. The loop ----
# The 8B run shares the bounds, the maskers, `group_advantages`, `sandwich` and `Method`'s values.
# It has its own sampler, scoring and loop, so editing any other function changes only the demo.


@dataclass
class Method:
    """The settings. The defaults are the paper's, for a model of 8 billion weights."""

    # SPG's own. No theory fixes their values.
    copies: int = 2  # m. Each costs a pass, and with one the two bounds have the same gradient.
    beta: float = 1.5  # The higher, the more the EUBO goes by a token's best copy, or its luckiest.
    omega: float = 0.5  # the EUBO's share of the mixture. The paper simply takes the middle.
    light_masking: float = 0.15  # the chance of a hole in the prompt or an earlier block

    gen_length: int = 256  # n
    block_length: int = 32
    temperature: float = 0.9  # above 0, since a group teaches nothing unless its rewards differ
    rounds: int = 1500
    prompts: int = 16  # in each round
    group_size: int = 6
    updates: int = 4  # Sampling is dear, so each batch serves for several optimiser steps.
    lr: float = 3e-6
    max_grad_norm: float = 0.2  # so that one freak batch cannot swamp Adam's averages
    adam_betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.1
    warm_steps: int = 0  # of pretraining, which only a new model needs
    seed: int = 0


def score_copies(model: Any, prompts: Tensor, x: Tensor, is_masked: Tensor, light: float) -> Copies:
    """Ask the model what each copy hides. `light` is the chance of a hole in its prompt."""
    logp = []
    for is_hidden in is_masked:
        copy = x.masked_fill(is_hidden, model.mask_id)
        holes = torch.rand(prompts.shape) < light  # These are never scored.
        predicted = predict(model, prompts.masked_fill(holes, model.mask_id), copy)
        logp.append(predicted.gather(-1, x[..., None]).squeeze(-1))  # that of the true tokens
    return torch.stack(logp), is_masked, torch.ones_like(x, dtype=torch.bool)


def mask_and_score(
    model: Any, prompts: Tensor, x: Tensor, s: Method, rng: Random, masker: Callable = block_masks
) -> Copies:
    """Score m masked copies of each answer. To try an idea, give `learn` a function like this."""
    masks = [masker(rng, s.gen_length, s.copies, s.block_length, s.light_masking) for _ in x]
    is_masked = torch.tensor(masks).transpose(0, 1)  # (m, rows, n)
    return score_copies(model, prompts, x, is_masked, s.light_masking)


def attempt(model: Any, task: Any, problems: list[dict], s: Method) -> tuple[Tensor, ...]:
    """Answer each problem, and grade the text. Returns prompts, x and rewards, with a row each."""
    prompts = encode([task.prompt(problem) for problem in problems])
    x = sample(model, prompts, s.gen_length, s.block_length, s.temperature)
    rewards = [task.grade(problem, decode(row))[0] for problem, row in zip(problems, x)]
    return prompts, x, torch.tensor(rewards, dtype=torch.float32)


@torch.enable_grad()
def learn(model: Any, task: Any, train: list, s: Method, score: Callable = mask_and_score) -> None:
    """The paper's Algorithm 1. It trains the model in place, on the problems in `train`."""
    rng = Random(s.seed)
    torch.manual_seed(s.seed)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, s.lr, s.adam_betas, weight_decay=s.weight_decay)
    for _ in range(s.rounds):
        # Sample a group of answers to each of a few problems, and compare their rewards.
        drawn = rng.choices(train, k=s.prompts)
        repeated = [problem for problem in drawn for _ in range(s.group_size)]
        prompts, x, rewards = attempt(model, task, repeated, s)
        advantages = group_advantages(rewards.view(s.prompts, s.group_size)).flatten()

        # Take a few steps, each with fresh masks. After the first, the model is not quite the one
        # that sampled. PPO corrects for that, where SPG relies on the steps being few and small.
        for _ in range(s.updates):
            logp, is_masked, is_valid = score(model, prompts, x, s, rng)
            loss = sandwich_loss(logp, is_masked, is_valid, advantages, s.beta, s.omega)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, s.max_grad_norm)
            optimizer.step()


# ---- 6. A whole run ----
# A tiny model learns to sort six digits upwards. A new one would hardly earn a reward, so it
# first imitates a teacher, who mostly sorts downwards. RL brings out what it can do now and then.
#
#     seeds 0 to 9    before      ELBO (omega = 0)    mixture (0.5)    EUBO (1)
#     mean (range)    15% (8-20)  90% (82-97)         94% (88-96)      95% (90-98)
#
# The gap is far larger in `python spg.py --task sudoku --tiny`, where every one of ten seeds solves
# over 90% of the puzzles, and with the ELBO alone every one solves under 60%.


class Sorting:
    """The task. Change `grade` for another reward, and see that `teacher` sometimes earns it."""

    def prompt(self, problem: dict) -> str:
        return problem["digits"]

    def grade(self, problem: dict, text: str) -> tuple[float, bool]:
        is_correct = list(text) == sorted(problem["digits"])
        return float(is_correct), is_correct  # the reward, and the verdict for a test

    def teacher(self, problem: dict, rng: Random) -> str:
        is_downwards = rng.random() < 0.6
        return "".join(sorted(problem["digits"], reverse=is_downwards))

    def problems(self) -> tuple[list[dict], list[dict]]:
        """Some to train on, and 256 others for the test."""
        every = [{"digits": "".join(digits)} for digits in product("012345", repeat=6)]
        drawn = Random(0).sample(every, 5000)
        return drawn[256:], drawn[:256]


def encode(texts: list[str]) -> Tensor:
    """Texts of equal length -> (rows, length), with a token for each character."""
    return torch.tensor([TinyTokenizer().encode(text) for text in texts])


def decode(row: Tensor) -> str:
    return TinyTokenizer().decode(row.tolist()).replace("<mask>", "#")


@torch.enable_grad()
def pretrain(model: Any, task: Any, train: list, s: Method) -> None:
    """Pretraining needs no new loss. It raises the ELBO of given text, under random masks."""
    s = replace(s, copies=1, light_masking=0)
    rng = Random(s.seed)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(s.warm_steps):
        drawn = rng.choices(train, k=16)
        prompts = encode([task.prompt(problem) for problem in drawn])
        x = encode([task.teacher(problem, rng) for problem in drawn])
        if x.shape[1] != s.gen_length:
            raise ValueError(f"gen_length must be {x.shape[1]}, as the teacher's answers are")

        loss = -elbo(*mask_and_score(model, prompts, x, s, rng, random_masks)).mean()
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / s.warm_steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def accuracy(model: Any, task: Any, problems: list[dict], s: Method) -> float:
    """The share of greedy answers that are correct."""
    _, x, _ = attempt(model, task, problems, replace(s, temperature=0))
    verdicts = [task.grade(problem, decode(row))[1] for problem, row in zip(problems, x)]
    return sum(verdicts) / len(verdicts)


def show_group(model: Any, task: Any, problems: list[dict], s: Method) -> None:
    """Print an answer as it is written, and then a group whose rewards differ, if we find one."""
    for problem in problems[:20]:
        prompts, x, rewards = attempt(model, task, [problem] * s.group_size, s)
        if rewards.min() < rewards.max():
            break
    print(f"An answer to {task.prompt(problem)}, step by step:")
    sample(model, prompts[:1], s.gen_length, s.block_length, s.temperature, show=True)

    s = replace(s, light_masking=0)  # Holes in the prompt would not show below.
    advantages = group_advantages(rewards[None])[0]
    logp, is_masked, is_valid = mask_and_score(model, prompts, x, s, Random(s.seed))
    lower = elbo(logp, is_masked, is_valid)
    upper = eubo(logp, is_masked, is_valid, s.beta)
    print("A group of answers:\n    answer  reward  advantage    ELBO    EUBO  masked copies")
    for j, row in enumerate(x):
        figures = f"{rewards[j]:6.1f} {advantages[j]:+10.2f} {lower[j]:7.2f} {upper[j]:7.2f}"
        copies = [decode(row.masked_fill(mask, model.mask_id)) for mask in is_masked[:, j]]
        print(f"    {decode(row)}  {figures} ", *copies)
    print("These estimates are no true bounds, so an EUBO may be below its ELBO, or above 0.")


DEMO = Method(gen_length=6, block_length=2, warm_steps=800, rounds=40, prompts=8, lr=1e-4)


def demo(model: Any = None, **changes: Any) -> tuple[float, float]:
    """`python spg.py --demo`, or `spg.demo(omega=0, seed=1)`. Returns both of its scores."""
    s = replace(DEMO, **changes)
    task = Sorting()
    train, test = task.problems()
    torch.manual_seed(s.seed)
    model = model or tiny_model()  # a transformer of three layers, from Part II

    pretrain(model, task, train, s)
    before = accuracy(model, task, test, s)
    print(f"Before SPG: {before:.1%} correct")
    show_group(model, task, train, s)
    learn(model, task, train, s)
    after = accuracy(model, task, test, s)
    print(f"After SPG: {after:.1%} correct")
    return before, after


# ==== PART II. The same at scale ====
# This part adds no idea. It is what a run of days on LLaDA-8B needs, and you may stop here.
#
#     7. The recipe      the settings, each of which is a flag of the command
#     8. The loss        `masked_logp` is `mask_and_score`, and `spg_loss` is `sandwich_loss`
#     9. The sampler     `generate` is `sample`
#     10. The loop       `Trainer` is `learn`, and `warm_start` is `pretrain`
#     11. The model      LLaDA-8B, its LoRA adapter, and the tiny model
#     12. The command    `python spg.py --task sudoku`. Only this section needs our other files
#
# test_spg.py holds the two losses, samplers and loops to the same results. Here is how they differ:
#
#   - The sampler reveals several tokens in a step.
#   - An answer, now called a *completion*, has L places, but ends at its first end-of-sequence
#     token (EOS). The tokens up to and including that one are *valid*, and n counts those.
#   - An update is skipped if its gradient is 0 or not finite, and the rate may warm up or decay.
#   - Prompts differ in length, batches are cut to fit in memory, and GPUs share the work.
#   - Problems come in shuffled passes, and every draw is seeded by its place in the run.
#
# A note that begins with "Departure" says where we differ from the paper or its authors' code.
# Two concern Part I. Departure: their code favours early blocks, where `block_masks` chooses each
# equally often. And it forms the EUBO's p^beta itself, which underflows and gives NaN gradients.
#
# Shapes: N completions, m copies of each, and T tokens in a prompt and its completion together.

import json
import os
import re
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import field
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Protocol, cast

import safetensors.torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

# ---- 7. The recipe ----
# A round's sampled completions are its *rollouts*. Read `x = flag(section, 3, help)` as `x = 3`.


def flag(section: str, default: Any, help: str, least: float = 0, most: float = 1e12) -> Any:
    """A field with this default. The command makes a flag of it, with this help and range."""
    metadata = {"section": section, "help": help, "range": (least, most)}
    return field(default=default, metadata=metadata)


@dataclass
class Recipe:
    """`Method`'s settings, and those of a long run. The letters g, mu, m, L, B are the paper's."""

    rounds: int = flag("run", Method.rounds, "batches of rollouts to learn from", least=1, most=1e7)
    prompts: int = flag("method", Method.prompts, "prompts per round", least=1, most=10_000)
    group_size: int = flag("method", Method.group_size, "g: completions per prompt", 2, 1000)
    updates: int = flag("method", Method.updates, "mu: optimiser steps per round", 1, 1000)
    seed: int = flag("method", 0, "fixes the prompts, rollouts, masks, and a command's new model")

    # The loss. Beware of raising m. The ELBO counts late blocks most, but with many copies the
    # EUBO counts all alike. Early blocks are then punished more than they are rewarded.
    copies: int = flag("method", Method.copies, "m: masked copies of each completion", 1, 1000)
    beta: float = flag("method", Method.beta, "the EUBO's exponent", least=1e-6, most=10_000)
    omega: float = flag("method", Method.omega, "the EUBO's share of the mixture", most=1)
    light_masking: float = flag("method", Method.light_masking, "chance to mask context", most=1)

    # The optimiser. The authors also warm the rate up, for a time that each task sets.
    lr: float = flag("method", Method.lr, "the learning rate", most=100)
    lr_warmup: int = flag("method", 0, "updates over which the rate rises to lr; 0 starts it there")
    lr_half_life: int = flag("method", 0, "rounds in which the rate halves; 0 keeps it constant")
    max_grad_norm: float = flag("method", Method.max_grad_norm, "clips the gradient", least=1e-9)
    warm_steps: int = flag("model", 0, "supervised steps before RL: see `warm_start`", most=1e7)

    # The sampler. It gives each block an equal number of steps.
    gen_length: int = flag("sampler", Method.gen_length, "L: tokens per completion", 1, 32_768)
    block_length: int = flag("sampler", Method.block_length, "B: tokens per block", 1, 32_768)
    denoise_steps: int = flag("sampler", 0, "steps per completion; 0 means L / 2")
    eval_steps: int = flag("sampler", 0, "the same in tests; 0 means as many as in rollouts")
    temperature: float = flag("sampler", Method.temperature, "for rollouts; tests use 0", 0, 1000)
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


# ---- 8. The loss ----

Problem = dict[str, Any]  # whatever a task needs to know, such as a question and its answer


class Model(Protocol):
    """What the method needs of a torch module. For --cache it also needs `with_cache`."""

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


# You can train with any functions of these kinds. A loss returns its part of the update's loss, and
# statistics to log, each of shape (N,).
LossValue = tuple[Tensor, dict[str, Tensor]]
Loss = Callable[[Model, list[Completion], Update], LossValue]  # like `spg_loss`
Masker = Callable[[Random, int, int, int, float], list[list[bool]]]  # like `block_masks`
Advantage = Callable[[Tensor], Tensor]  # like `group_advantages`


def mask_lightly(rng: Random, length: int, light: float) -> list[bool]:
    """Mask each token with the small chance `light`."""
    return [rng.random() < light for _ in range(length)]


def hide(tokens: list[int], is_masked: list[bool], mask_id: int) -> list[int]:
    """Put the mask token in place of each masked one."""
    return [mask_id if masked else token for token, masked in zip(tokens, is_masked)]


def pad_right(rows: list[list], length: int, filler: int, device: torch.device) -> Tensor:
    """Fill each row out to `length`. -> (rows, length)"""
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows], device=device)


def lay_out(
    model: Model, prompts: list[list[int]], completions: list[list[int]], L: int
) -> tuple[Tensor, Tensor]:
    """The model's ids and is_real, (rows, T) each. Padding lines the completions up."""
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


def masked_logp(model: Model, batch: list[Completion], update: Update, masker: Masker) -> Copies:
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
        # They are seeded by their place in the run, so a run repeats however it is batched.
        rng = Random(f"masks {s.seed} {update.round} {update.number} {completion.index}")
        for mask in masker(rng, len(completion.tokens), m, s.block_length, s.light_masking):
            prompt_mask = mask_lightly(rng, len(completion.prompt), s.light_masking)
            prompts.append(hide(completion.prompt, prompt_mask, model.mask_id))
            masked_copies.append(hide(completion.tokens, mask, model.mask_id))
            masks.append(mask)

    # Masks fill a short completion out to L, since the sampler too works on all L places.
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

    # The cross-entropy is minus the true token's log-probability.
    true_tokens = truth[completion_number, position]
    logp = torch.zeros(is_scored.shape, device=ids.device)
    logp[is_scored] = -F.cross_entropy(logits.float(), true_tokens, reduction="none")

    # The bounds want the copies first: (N, m, L) -> (m, N, L).
    return logp.transpose(0, 1), is_masked.transpose(0, 1), is_valid


def spg_loss(
    model: Model, batch: list[Completion], update: Update, masker: Masker = block_masks
) -> LossValue:
    """SPG's loss, for one part of a batch. There is no critic, importance ratio or KL term."""
    s = update.settings

    # A completion with A = 0 gives no gradient, so we skip it, also in the statistics.
    batch = [completion for completion in batch if completion.advantage != 0]
    if not batch:
        return torch.zeros(()), {}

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


# ---- 9. The sampler ----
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

    # With a cache, the model reuses its work on the text outside the block: see section 11.
    predict = model.with_cache(block) if cache else model

    # Each row has k places of the block left to fill. At first k = B, and then it shrinks.
    rows = torch.arange(N, device=ids.device)[:, None]  # (N, 1)
    unfilled = torch.arange(B, device=ids.device).repeat(N, 1)  # (N, k)

    for step in range(block_steps):
        # Predict. `rows` broadcasts against `unfilled`, so each row is asked about its own places.
        logits = predict(ids, is_real, (rows, block.start + unfilled))  # (N, k, V)

        pairs = uniforms[rows, step, unfilled]  # (N, k, 2)
        for_token, for_order = pairs.unbind(dim=-1)
        guesses, confidence = draw(logits, temperature, for_token, model.mask_id)

        # Sort each row's guesses, surest first. Random order is there for comparison.
        priority = for_order if random_order else confidence
        order = priority.argsort(dim=-1, descending=True, stable=True)
        unfilled = unfilled[rows, order]
        guesses = guesses[rows, order]

        # Keep this step's share of them.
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
    gen_length: int = Method.gen_length,
    denoise_steps: int = Method.gen_length // 2,
    block_length: int = Method.block_length,
    temperature: float = 0.0,
    cache: bool = False,
    random_order: bool = False,
    seeds: list[int] | None = None,
) -> Tensor:
    """Write a completion of L = gen_length tokens for each of N prompts. -> (N, L)"""
    L = gen_length
    block_steps = steps_per_block(L, denoise_steps, block_length)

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


# ---- 10. The loop ----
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
    group = {"params": list(weights.values()), "weight_decay": Method.weight_decay}
    return torch.optim.AdamW([group], betas=Method.adam_betas, fused=True)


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
    """Algorithm 1. It trains the model's weights in place, and can go on from any round."""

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

    def check_trainable(self) -> None:
        if not self.weights:
            raise ValueError("this model is frozen: to train it, give it an adapter with add_lora")
        if any(weight.is_inference() for weight in self.weights.values()):
            raise ValueError("this model cannot train: make it outside torch.inference_mode")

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

        for c in batch:
            c.reward, c.is_correct = self.task.grade(c.problem, c.text)

        # Compare. Unlike GRPO, we do not divide by a group's deviation, which magnifies trifles.
        rewards = torch.tensor([float(c.reward) for c in batch]).view(-1, g)
        advantages = self.advantage(rewards)  # (problems, g)
        if not advantages.isfinite().all():
            raise ValueError(f"an advantage is not finite, given the rewards {rewards.tolist()}")
        for completion, advantage in zip(batch, advantages.flatten().tolist(), strict=True):
            completion.advantage = advantage
        return batch

    @torch.inference_mode(False)  # This turns autograd on, however a notebook has turned it off.
    def update(self, batch: list[Completion], round: int, number: int, lr: float) -> Stats:
        """Take one optimiser step. Returns statistics for the log."""
        self.check_trainable()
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
        self.check_trainable()
        s = self.settings
        began = time.perf_counter()
        batch = self.roll_out(problems, round)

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

    def evaluate(self, problems: list[Problem], label: str, texts: Sequence[str] = ()) -> tuple:
        """Answer each problem once, or grade the given `texts`. Returns the score and answers."""
        s = self.settings
        mine = [self.begin(problems[i], index=i) for i in range(RANK, len(problems), RANKS)]

        # A completion that does not fit stays empty, and counts as wrong.
        fitting = [completion for completion in mine if self.fits(completion)]
        parts = cut_to_fit(fitting, s.gen_length, s.rollout_tokens)
        for part in progress(parts, desc=label, leave=False, delay=5):
            if not texts:
                self.write(part, seeds=[c.index for c in part], is_test=True)
            for c in part:
                c.text = texts[c.index] if texts else c.text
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
    """Pretrain on the answers of `teacher(problem, rng)`: our loss, with every advantage at 1."""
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


# ---- 11. The model ----
# The method works with any `Model`. Ours is LLaDA: a Llama whose attention looks both ways. Its
# layers are named as in LLaDA's checkpoints, whose own code we never run.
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
        self.revision = ""  # that of its files, if they came from the Hub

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
        try:
            tensors = safetensors.torch.load_file(folder / file)
        except safetensors.SafetensorError as error:
            fault = f"{folder / file} is cut short, or is a Git LFS pointer"
            raise ValueError(f"{fault}: fetch it again ({error})") from error
        for name, tensor in tensors.items():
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
    revision: str | None = None,
) -> tuple[Network, Any]:
    """A frozen LLaDA and its tokenizer, from a folder, or from the Hugging Face Hub's `revision`.

    Departure: the authors quantise the base to 4 bits. On a GPU, ours is in bf16.
    """
    from huggingface_hub import snapshot_download

    # The small files come first, since we may refuse the model before 16 GB are downloaded.
    folder = Path(os.path.expanduser(name))
    is_on_hub = not folder.is_dir()
    if is_on_hub:
        fetch = partial(snapshot_download, str(name))
        folder = Path(fetch(revision=revision, allow_patterns=["*.json", "*.jinja"]))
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
        model.revision = folder.name
        fetch(revision=model.revision, allow_patterns="model*.safetensors")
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


# ---- 12. The command ----
# A run of days also wants flags, data files and checkpoints. `run_spg` is one such run, on a `Task`
# of tasks.py, and `load` gives back what it trained. There are three ways in:
#
#     main     python spg.py --task sudoku      or countdown, gsm8k or math: the paper's tasks
#     train    spg.train(my_task)               the same command, from a script of your own
#     fit      spg.fit(my_task, rounds=50)      from a notebook, with keywords in place of flags
#
# The bookkeeping is in spg_support/, where each file's first line says what it does. It has nothing
# of the method in it. Each function imports what it needs, so the rest of this file works alone.

if TYPE_CHECKING:
    from spg_support.checkpoint import State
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


def make_model(s: Settings, state: "State", device: Any) -> tuple[Network, Any]:
    """The tiny model, or LLaDA with an adapter. Stored weights fix its revision and shape."""
    from spg_support import failures

    if s.tiny:
        return tiny_model(), TinyTokenizer()

    is_on_cpu = torch.device(device).type == "cpu"
    dtype = torch.float32 if is_on_cpu else torch.bfloat16
    revision = state.revisions.get(s.model)
    with failures.reading(f"--model {s.model}"):
        model, tokenizer = load_llada(s.model, device, dtype, s.keep_template, revision)

    if state.lora:
        add_lora(model, state.lora["r"], state.lora["lora_alpha"], state.lora["target_modules"])
    else:
        add_lora(model, s.lora_rank, s.lora_alpha)
    return model, tokenizer


@torch.inference_mode(False)  # Weights that are made in that mode cannot train.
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

    # No checkpoint holds code, so --resume demands the functions that are not ours, by name.
    custom = task.own_parts()  # such as "reward"
    if loss is not spg_loss:
        custom.append("loss")
    if advantage is not group_advantages:
        custom.append("advantage")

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
                model, tokenizer = make_model(s, start.state, device)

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
            model, its_tokenizer = make_model(s, origin.state, device or gpu.device_for(s))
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
