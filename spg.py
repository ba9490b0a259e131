"""Sandwiched Policy Gradient (SPG): reinforcement learning for masked diffusion language models.

Such a model predicts the tokens behind [MASK]s. It writes by starting from all masks and revealing a few at each step.
A policy gradient needs log pi(x), the log-probability of a completion x. Here that is a sum over every order in which
x could be revealed, which is out of reach. But by masking x again we can estimate its evidence lower and upper bounds:

    ELBO(x)  <=  log pi(x)  <=  EUBO(x) + a constant

Raising a floor lifts what stands on it, so good completions get their ELBO raised. But lowering a floor need not lower
anything: the model can just open the gap. So bad completions get their ceiling, the EUBO, pushed down.

Parts 1 to 6 are the method: settings, maskers, bounds, loss, sampler, loop. Parts 7 to 9 are the machinery: LLaDA (an
8B model of this kind), a tiny model for CPUs, files. Equation numbers are those of Wang et al., arXiv 2510.09541v3.

Shapes: n completions (g per prompt), m masked copies of each, L completion length, B block length, k still masked in a
block, T prompt + completion, V vocabulary, D width, H heads. A completion's *valid* tokens run through its first EOS.

The paper gives no finite-sample estimators, so we follow its code, which unlike Eq. 4 weights completions by length.
We depart from that code in that we keep the EUBO in log space (its p^beta underflows), divide the loss by the whole
update's tokens (so the gradient does not depend on how the batch is cut), draw fresh masks for each update (as
Algorithm 1 says), choose among a completion's blocks uniformly, and train on a bf16 base, not 4 bits with dropout.
Unlike the paper we pick the final weights on validation, not on the test. The prompts and graders are our own too.
"""

import argparse, importlib.metadata, json, math, os, re, shlex, signal, sys, time, zlib  # noqa: E401, I001
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache, partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, cast

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, distributed as dist, nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from tasks import TASKS, InputError, Problem, Splits, Task


# ---- 1. Settings. Each field is a flag. The defaults are the paper's; a task or the tiny model may override them. ----
def flag(group: str, default: Any, help: str, least: float = 0, most: float = 1e12) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "range": (least, most)})


@dataclass
class Settings:
    model: str = flag("model", "", "Hub id or folder (default: LLaDA-8B-Instruct with CUDA, else the tiny model)")
    tiny: bool = flag("model", False, "train a tiny model from scratch, on the CPU")
    warm_steps: int = flag("model", 0, "supervised steps that stand in for the tiny model's pretraining")
    adapter: str = flag("model", "", "folder of LoRA weights to start from, in PEFT's format")
    lora_rank: int = flag("model", 128, "rank of a new adapter", least=1)
    lora_alpha: int = flag("model", 64, "a new adapter is scaled by alpha / rank", least=1)
    prompts: int = flag("method", 16, "prompts per round, over all ranks", least=1)
    group_size: int = flag("method", 6, "g: completions per prompt, which are compared with each other", least=2)
    updates: int = flag("method", 4, "mu: optimiser steps per round", least=1)
    copies: int = flag("method", 2, "m: masked copies per completion and update", least=1)
    beta: float = flag("method", 1.5, "the EUBO's exponent", least=1e-6)
    omega: float = flag("method", 0.5, "the EUBO's share in a bad completion's score; the rest is ELBO", most=1)
    light_masking: float = flag("method", 0.15, "a regulariser: the share of the context to mask too", most=1)
    lr: float = flag("method", 3e-6, "AdamW's learning rate")
    lr_half_life: int = flag("method", 0, "rounds in which the learning rate halves; 0 keeps it constant")
    max_grad_norm: float = flag("method", 0.2, "longer gradients are scaled down to this", least=1e-9)
    seed: int = flag("method", 0, "fixes the initial weights, prompts, rollouts and masks")
    gen_length: int = flag("sampler", 256, "L: tokens per completion", least=1)
    block_length: int = flag("sampler", 32, "B: tokens per block", least=1)
    denoise_steps: int = flag("sampler", 0, "forward passes per completion; 0 means L / 2")
    eval_steps: int = flag("sampler", 0, "the same for evaluation; 0 means as many as --denoise-steps")
    temperature: float = flag("sampler", 0.9, "for rollouts; evaluation uses 0")
    random_order: bool = flag("sampler", False, "reveal a block's tokens in random order, not the surest first")
    cache: bool = flag("sampler", False, "much faster, approximate rollouts; evaluation stays exact")
    batch_tokens: int = flag("memory", 8192, "tokens per backward pass", least=1)
    rollout_tokens: int = flag("memory", 16384, "tokens per forward pass of the sampler", least=1)
    keep_activations: bool = flag("memory", False, "turn off LLaDA's activation checkpointing: faster, but larger")
    rounds: int = flag("run", 1500, "a round is one rollout and its updates", least=1)
    train_data: str = flag("run", "", "JSONL, JSON, CSV or TSV file in place of the task's training set")
    eval_data: str = flag("run", "", "the same, in place of its test set")
    eval_only: bool = flag("run", False, "test without training")
    eval_every: int = flag("run", 25, "rounds between validations; 0 means only after the last")
    save_every: int = flag("run", 10, "rounds between checkpoints", least=1)
    out: str = flag("run", "", "the run's folder (default: a new one under runs/)")
    resume: bool = flag("run", False, "go on from the checkpoint in --out")


# ---- 2. The maskers. Both bounds ask how well the model restores a masked copy of x. Which tokens should we mask? ----
def random_masks(rng: Random, length: int, m: int, block_length: int, light: float) -> list[list[bool]]:
    """Mask as pretraining does: any tokens, anywhere. -> is_masked (m, length). Needs no blocks or light."""
    subsets = [set(rng.sample(range(length), rng.randint(1, length))) for _ in range(m)]
    return [[i in subset for i in range(length)] for subset in subsets]


def block_masks(rng: Random, length: int, m: int, block_length: int, light: float) -> list[list[bool]]:
    """Mask as the sampler does (Sec. 3.3). Returns is_masked (m, length), for `length` valid tokens.

    Our sampler writes block by block. Biasing the bounds towards the states that it meets, a copy is one such moment:

        earlier blocks      the chosen block    later blocks
        a b c d  e # g h    # j # #             # # # #  # # #        (# is masked)
        masked lightly      1 to B masked       all masked
    """
    starts = list(range(0, length, block_length))
    rng.shuffle(starts)  # The copies get different blocks while there are enough.
    is_masked = []
    for copy in range(m):
        start = starts[copy % len(starts)]
        size = min(block_length, length - start)
        earlier = [rng.random() < light for _ in range(start)]
        chosen = random_masks(rng, size, 1, size, 0)[0]
        is_masked.append(earlier + chosen + [True] * (length - start - size))
    return is_masked


# ---- 3. The bounds. p_i is the model's probability of the true token i, and M_i is 1 where that token is masked. ----
# E is over masks, and w = 1 / (share masked). Every masked valid token is scored, in whichever block: they come free.
# Both functions give a figure per token: logp, is_masked (m, n, L), is_valid (n, L) -> (n,).
def elbo(logp: Tensor, is_masked: Tensor, is_valid: Tensor) -> Tensor:
    """The lower bound (Eq. 2): ELBO = sum_i E[ w M_i log p_i ]. Over the length, w cancels: the mean masked log p."""
    is_scored = is_masked & is_valid
    return (logp.where(is_scored, 0).sum(-1) / is_scored.sum(-1).clamp(min=1)).mean(0)


def eubo(logp: Tensor, is_masked: Tensor, is_valid: Tensor, beta: float) -> Tensor:
    """The upper bound (Eq. 7): EUBO = (1 / beta) sum_i log E[ w M_i p_i^beta ].

    The log has moved outside the mean over copies. So a token's gradient goes to the copies in which it is *likeliest*,
    the more so the larger beta is, whereas the ELBO gives as much weight to copies in which it is already hopeless.
    Theorem 1 needs beta >= 1 and adds a constant, which is 0 only when beta >= the number of tokens. At the usual beta
    this value is therefore no bound, but it has a bound's gradient. The log of a mean of m copies is also biased low.
    """
    is_scored = is_masked & is_valid
    w = is_valid.sum(-1, keepdim=True) / is_scored.sum(-1, keepdim=True).clamp(min=1)  # (m, n, 1)
    terms = (beta * logp + (w / len(logp)).log()).where(is_scored, -math.inf)  # log(w M p^beta / m)
    is_seen = is_scored.any(0)  # (n, L). A token that no copy masks is left out: it would give log 0.
    per_token = terms.where(is_seen, 0).logsumexp(0).where(is_seen, 0)
    return per_token.sum(-1) / (beta * is_seen.sum(-1).clamp(min=1))


# ---- 4. The loss. We want to raise sum_j A_j log pi(x_j) (Eq. 4), where the advantage A says how good x_j is. ----
def group_advantages(rewards: Tensor) -> Tensor:
    """A = reward - the mean reward of the g completions of the same prompt. (prompts, g) -> (prompts, g)."""
    shifted = rewards - rewards[:, :1]  # Equal rewards now give exactly 0, whatever the rounding.
    return shifted - shifted.mean(-1, keepdim=True)


def sandwich_loss(
    logp: Tensor, is_masked: Tensor, is_valid: Tensor, advantages: Tensor, beta: float, omega: float
) -> Tensor:
    """Stand in for log pi with a lower bound where A >= 0, and an upper bound where A < 0 (Eq. 5).

    Up to a constant, A * bound <= A * log pi either way, so we raise a lower bound on the true objective. The EUBO's
    estimate is biased, so it is mixed with the ELBO (Eq. 8); at the best omega the gradient's variance is no more than
    either's (Prop. 1). There is no ratio, clipping or KL term, though a round's later updates are off-policy.
    """
    lower, upper = elbo(logp, is_masked, is_valid), eubo(logp, is_masked, is_valid, beta)
    score = torch.where(advantages >= 0, lower, omega * upper + (1 - omega) * lower)  # (n,)
    lengths = is_valid.sum(-1)
    return -(lengths * advantages * score).sum() / lengths.sum()


@dataclass
class Completion:
    prompt: list[int]
    tokens: list[int]  # the valid ones
    advantage: float
    index: int  # its place in the whole round


@dataclass
class Update:  # what a loss is told about the optimiser step that its micro-batch belongs to
    settings: Settings
    round: int  # from 1
    number: int  # within the round, from 0
    total_tokens: int  # both totals are over all micro-batches and ranks
    total_completions: int


# A model maps (ids, is_real, at) to logits, as `Network.forward` explains, and has mask_id, eos_id and context.
Model = Any
# A loss gives its micro-batch's part of the update's loss, and any figures to log, one per completion.
LossValue = tuple[Tensor, dict[str, Tensor]]
Loss = Callable[[Model, list[Completion], Update], LossValue]


def pad(model: Model, prompts: list[list[int]], completions: list[list[int]], length: int) -> tuple[Tensor, Tensor]:
    """Lay out rows as [padding, prompt, completion, masks up to `length`]. Returns ids and is_real, both (n, T)."""
    width, device = max(map(len, prompts)), next(model.parameters()).device
    rows = [p + c + [model.mask_id] * (length - len(c)) for p, c in zip(prompts, completions)]
    ids = torch.tensor([[model.eos_id] * (width + length - len(row)) + row for row in rows], device=device)
    starts = torch.tensor([width - len(p) for p in prompts], device=device)
    return ids, torch.arange(width + length, device=device) >= starts[:, None]


def masked_logp(model: Model, batch: list[Completion], update: Update, masker: Callable) -> tuple[Tensor, ...]:
    """Mask m copies of each completion and score them. Returns logp, is_masked (m, n, L) and is_valid (n, L)."""
    s, m, L = update.settings, update.settings.copies, update.settings.gen_length
    prompts, copies = [], []
    for c in batch:
        # A completion has its own random stream, so its masks are the same in any micro-batch and on any rank.
        rng = Random(f"masks {s.seed} {update.round} {update.number} {c.index}")
        for copy in masker(rng, len(c.tokens), m, s.block_length, s.light_masking):
            copies.append(copy + [True] * (L - len(copy)))  # What follows EOS is masked, but never scored.
            prompts.append([model.mask_id if rng.random() < s.light_masking else token for token in c.prompt])
    ids, is_real = pad(model, prompts, [c.tokens for c in batch for _ in range(m)], L)  # (n * m, T)
    is_masked = torch.tensor(copies, device=ids.device)  # (n * m, L)
    is_valid = ids.new_tensor([len(c.tokens) for c in batch])[:, None] > torch.arange(L, device=ids.device)
    rows, columns = (is_masked & is_valid.repeat_interleave(m, 0)).nonzero(as_tuple=True)
    at = (rows, columns + ids.shape[1] - L)  # The prompt is masked too, but never scored.
    logits = model(ids.masked_fill(F.pad(is_masked, (ids.shape[1] - L, 0)), model.mask_id), is_real, at)  # (scored, V)
    scored = -F.cross_entropy(logits.float(), ids[at], reduction="none")
    logp = scored.new_zeros(is_masked.shape).index_put((rows, columns), scored)
    return logp.view(-1, m, L).transpose(0, 1), is_masked.view(-1, m, L).transpose(0, 1), is_valid


def spg_loss(model: Model, batch: list[Completion], update: Update, masker: Callable = block_masks) -> LossValue:
    """SPG on one micro-batch: mask, score, sandwich."""
    s, batch = update.settings, [c for c in batch if c.advantage != 0]  # A = 0 has no gradient, so spare it the pass.
    if not batch:
        return torch.zeros(()), {}
    logp, is_masked, is_valid = masked_logp(model, batch, update, masker)
    loss = sandwich_loss(logp, is_masked, is_valid, logp.new_tensor([c.advantage for c in batch]), s.beta, s.omega)
    bounds = {"elbo": elbo(logp, is_masked, is_valid), "eubo": eubo(logp, is_masked, is_valid, s.beta)}
    return loss * is_valid.sum() / update.total_tokens, bounds  # this micro-batch's share of the whole update


# ---- 5. The sampler. Write blocks left to right; within one, guess every masked token and keep the best guesses. ----
def draw(logits: Tensor, temperature: float, uniform: Tensor, mask_id: int) -> tuple[Tensor, Tensor]:
    """Sample. logits (n, k, V), uniform (n, k) -> tokens, and their confidence: log p without temperature (n, k)."""
    logp = logits.float().log_softmax(-1)  # Sampling in bf16 would starve rare tokens.
    logp[..., mask_id] = -math.inf
    if temperature == 0:
        tokens = logp.argmax(-1, keepdim=True)
    else:  # Find where each uniform number falls in the cumulative distribution.
        cdf = (logp / temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cdf, uniform[..., None] * cdf[..., -1:], right=True).clamp(max=cdf.shape[-1] - 1)
    return tokens[..., 0], logp.gather(-1, tokens)[..., 0]


@torch.no_grad()
def generate(
    model: Model, prompts: list[list[int]], gen_length: int = 256, denoise_steps: int = 128, block_length: int = 32,
    temperature: float = 0.0, cache: bool = False, random_order: bool = False, seeds: list[int] | None = None,
) -> Tensor:  # fmt: skip
    """Complete the prompts. -> (n, L). Given `seeds`, one per row, a row's draws do not depend on its batch.

    With `cache` (arXiv 2505.22618), a block's first step stores every layer's keys and values, and its other steps run
    the block alone. That is an approximation: attention looks both ways, so the store goes stale as the block fills.
    """
    B, blocks = block_length, gen_length // block_length
    if gen_length % B:
        raise InputError(f"gen_length {gen_length} must be a multiple of block_length {B}")
    steps = min(max(denoise_steps // blocks, 1), B)  # per block
    ids, is_real = pad(model, prompts, [[]] * len(prompts), gen_length)
    streams = [torch.Generator().manual_seed(seed) for seed in seeds] if seeds else [None] * len(prompts)
    noise = torch.stack([torch.rand(steps, gen_length, 2, generator=stream) for stream in streams]).to(ids.device)
    first, is_open = ids.shape[1] - gen_length, torch.ones_like(is_real[:, 0])  # A row is open until it has an EOS.
    for start in range(first, first + gen_length, B):
        x, x_real, x_noise = ids[is_open], is_real[is_open], noise[is_open]
        rows = torch.arange(len(x), device=x.device)[:, None]
        todo = torch.arange(start, start + B, device=x.device).expand(len(x), B)  # each row's k masked positions
        store = [{"block": slice(start, start + B)}] if cache else []  # Each layer adds its (keys, values).
        for step in range(steps):
            for_token, for_order = x_noise[rows, step, todo - first].unbind(-1)  # two uniform numbers, (n, k) each
            logits = model(x, x_real, (rows, todo), *store)  # (n, k, V)
            tokens, confidence = draw(logits, temperature, for_token, model.mask_id)
            order = (for_order if random_order else confidence).argsort(dim=-1, descending=True, stable=True)
            tokens, todo = tokens.gather(1, order), todo.gather(1, order)
            keep = B // steps + (step < B % steps)
            x[rows, todo[:, :keep]] = tokens[:, :keep]
            todo = todo[:, keep:]
        if confidence.isnan().any():
            raise InputError("the model's logits are not finite: its weights are damaged, or --lr was far too high")
        ids[is_open] = x
        is_open = (ids[:, first:] != model.eos_id).all(-1)  # Nothing after an EOS counts, so such rows are done.
        if not is_open.any():
            break
    return ids[:, first:].where(ids[:, first:] != model.mask_id, model.eos_id)  # Skipped blocks become EOS.


# ---- 6. The loop (Algorithm 1): roll out, compare, update. ----
# Under torchrun each GPU runs one process, a rank, which takes every RANKS-th prompt. Alone, there is one rank.
RANK, RANKS = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
progress = partial(tqdm, disable=RANK > 0, mininterval=0.1 if os.isatty(2) else 30, maxinterval=30)  # sparse in a log


def gather(items: list) -> list:
    """Join all ranks' lists, and give each rank the result."""
    parts = [items] * RANKS
    if RANKS > 1:
        dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def micro_batches(lengths: list[int], budget: int) -> list[list[int]]:
    """Group indices by like length, into batches of at most `budget` padded tokens (but at least one row)."""
    batches: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1].append(i)
    return batches


@dataclass
class Trainer:
    task: Task
    model: Model
    tokenizer: Any
    settings: Settings
    loss: Loss = spg_loss
    advantage: Callable[[Tensor], Tensor] = group_advantages

    def __post_init__(self) -> None:
        steps = self.settings.denoise_steps or self.settings.gen_length // 2
        self.settings = replace(self.settings, denoise_steps=steps, eval_steps=self.settings.eval_steps or steps)
        self.weights = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        for p in self.weights.values() if RANKS > 1 else ():
            dist.broadcast(p.data, 0)  # All ranks start from rank 0's weights, and then take the same steps.
        self.optimizer = torch.optim.AdamW(self.weights.values(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)

    def encode(self, text: str) -> list[int]:
        if self.tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def fits(self, problem: Problem) -> bool:
        text, room = self.task.prompt(problem), self.model.context - self.settings.gen_length
        # Tokenising is slow, and seldom needed: a token holds at least a byte, and a chat template adds under 200.
        return len(text.encode(errors="replace")) + 200 <= room or len(self.encode(text)) <= room

    def complete(self, prompts: list[list[int]], seeds: list[int], greedy: bool) -> Iterator[tuple[int, list, str]]:
        """Run the sampler in batches. Yields each prompt's index, its completion's valid tokens and their text."""
        s, eos = self.settings, self.model.eos_id
        steps, temperature = (s.eval_steps, 0) if greedy else (s.denoise_steps, s.temperature)
        sampler = (s.gen_length, steps, s.block_length, temperature, s.cache and not greedy, s.random_order)
        for rows in micro_batches([len(p) + s.gen_length for p in prompts], s.rollout_tokens):
            ids = generate(self.model, [prompts[i] for i in rows], *sampler, [seeds[i] for i in rows])
            for i, tokens in zip(rows, ids.tolist()):
                end = (tokens + [eos]).index(eos)
                yield i, tokens[: end + 1], self.tokenizer.decode(tokens[:end]).split("<|eot_id|>")[0]

    def run_round(self, problems: list[Problem], round: int) -> dict[str, Any]:
        """Sample g completions of each problem, reward them, and take mu steps on that one batch. Returns metrics."""
        s, g, began = self.settings, self.settings.group_size, time.perf_counter()
        encoded = {i: self.encode(self.task.prompt(p)) for i, p in list(enumerate(problems))[RANK::RANKS]}
        indices = [i * g + j for i in encoded for j in range(g)]  # A rank owns whole groups.
        prompts = [encoded[index // g] for index in indices]
        seeds = [zlib.crc32(f"rollout {s.seed} {round} {index}".encode()) for index in indices]
        samples = sorted(self.complete(prompts, seeds, greedy=False))
        rewards = [self.task.checked_reward(problems[indices[i] // g], text) for i, _, text in samples]
        advantages = self.advantage(torch.tensor(rewards).view(len(encoded), g)).flatten().tolist()
        batch = [Completion(prompts[i], tokens, advantages[i], indices[i]) for i, tokens, _ in samples]
        lr = s.lr * 0.5 ** ((round - 1) / (s.lr_half_life or math.inf))
        steps = [self.update(batch, round, number, lr) for number in range(s.updates)]
        figures: dict[str, list] = {"reward": gather(rewards), "grad_norm": [], "elbo": [], "eubo": []}
        for name, values in (entry for step in steps for entry in step):
            figures.setdefault(name, []).extend(values)
        figures["completion_length"] = gather([len(c.tokens) for c in batch])
        figures["no_signal"] = gather([len(set(rewards[i : i + g])) == 1 for i in range(0, len(rewards), g)])
        means = {k: fmean(v) if v and all(map(math.isfinite, v)) else None for k, v in figures.items()}
        skipped = sum(not math.isfinite(norm) for norm in figures["grad_norm"])
        return {"round": round, **means, "skipped_updates": skipped, "seconds": time.perf_counter() - began}

    def update(self, batch: list[Completion], round: int, number: int, lr: float) -> list[tuple[str, list[float]]]:
        """Take one optimiser step on fresh masks, adding up gradients over micro-batches and ranks. Returns figures."""
        s, lengths = self.settings, gather([len(c.tokens) for c in batch])
        update, total, logged = Update(s, round, number, sum(lengths), len(lengths)), 0.0, []
        for p in self.weights.values():
            p.grad = torch.zeros_like(p)  # A rank with nothing to learn from still takes part in the sum.
        for rows in micro_batches([s.copies * (len(c.prompt) + s.gen_length) for c in batch], s.batch_tokens):
            loss, figures = self.loss(self.model, [batch[i] for i in rows], update)
            if loss.requires_grad:
                loss.backward()
            total += loss.item()
            logged += [(name, values.tolist()) for name, values in figures.items()]
        for p in self.weights.values() if RANKS > 1 else ():
            dist.all_reduce(p.grad)
        norm = nn.utils.clip_grad_norm_(self.weights.values(), s.max_grad_norm).item()
        norm = norm if math.isfinite(sum(gather([total]))) else math.nan
        if 0 < norm < math.inf:  # No step on an overflow, nor on no signal, when momentum alone would move the weights.
            self.optimizer.param_groups[0]["lr"] = lr
            self.optimizer.step()
        return [("grad_norm", [norm]), *gather(logged)]

    def evaluate(self, problems: list[Problem], label: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Answer each problem once, at temperature 0. Returns the score and the answers. A too long prompt is wrong."""
        mine = [i for i in range(RANK, len(problems), RANKS) if self.fits(problems[i])]
        prompts, done = [self.encode(self.task.prompt(problems[i])) for i in mine], []
        for k, _, text in progress(self.complete(prompts, mine, greedy=True), label, total=len(mine), leave=False):
            problem = problems[mine[k]]
            done.append((mine[k], (text, self.task.checked_reward(problem, text), self.task.is_correct(problem, text))))
        graded = dict(gather(done))
        texts, rewards, verdicts = map(list, zip(*(graded.get(i, ("", 0.0, False)) for i in range(len(problems)))))
        score = self.task.score(problems, texts, verdicts)
        answers = [{"problem": p, "completion": t, "correct": bool(v)} for p, t, v in zip(problems, texts, verdicts)]
        return score | {"reward": fmean(rewards), "too_long": len(problems) - len(graded)}, answers


# ---- 7. LLaDA: a Llama whose attention looks both ways. Names follow its checkpoints, whose code we never run. ----
PEFT_PREFIX = "base_model.model.model.transformer."  # what an adapter's file puts before those names


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, eps: float) -> None:
        super().__init__()
        self.heads, self.attn_norm, self.ff_norm = heads, nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.q_proj, self.k_proj, self.v_proj, self.attn_out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.ff_proj, self.up_proj = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.ff_out = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, is_real: Tensor, at: Any, cache: dict | None) -> Tensor:
        h = self.attn_norm(x)
        q, k, v = (f(h).unflatten(-1, (self.heads, -1)) for f in (self.q_proj, self.k_proj, self.v_proj))
        q, k = (torch.addcmul(y * cos, y.roll(y.shape[-1] // 2, -1), sin).to(x.dtype) for y in (q, k))  # rotary
        q, k, v = (y.transpose(1, 2) for y in (q, k, v))  # (n, H, T, D / H)
        if cache and self in cache:
            cache[self][0][:, :, cache["block"]], cache[self][1][:, :, cache["block"]] = k, v
        k, v = cache.setdefault(self, (k, v)) if cache else (k, v)
        h = F.scaled_dot_product_attention(q, k, v, is_real[:, None, None]).transpose(1, 2).flatten(2)
        x = x[at] + self.attn_out(h[at])
        h = self.ff_norm(x)
        return x + self.ff_out(F.silu(self.ff_proj(h)) * self.up_proj(h))


class Network(nn.Module):
    def __init__(self, config: dict[str, Any], learn_positions: bool = False) -> None:
        super().__init__()
        D, H, V, eps = (config[key] for key in ("d_model", "n_heads", "embedding_size", "rms_norm_eps"))
        self.mask_id, self.eos_id, self.theta = config["mask_token_id"], config["eos_token_id"], config["rope_theta"]
        self.context, self.head_width, self.recompute = config["max_sequence_length"], D // H, False
        self.wte, self.wpe = nn.Embedding(V, D), nn.Embedding(self.context, D) if learn_positions else None
        self.blocks = nn.ModuleList(Block(D, H, config["mlp_hidden_size"], eps) for _ in range(config["n_layers"]))
        self.ln_f, self.ff_out = nn.RMSNorm(D, eps), nn.Linear(D, V, bias=False)

    def forward(self, ids: Tensor, is_real: Tensor | None = None, at: Any = ..., cache: dict | None = None) -> Tensor:
        """ids (n, T) -> logits (n, T, V). is_real is False on padding. at = (rows, columns) gives just logits[at]."""
        is_real = torch.ones_like(ids, dtype=torch.bool) if is_real is None else is_real
        positions = torch.arange(-ids.shape[1], 0, device=ids.device)  # From the right: padding then shifts nothing.
        if cache and self.blocks[0] in cache:  # The store is full, so only the block's own tokens run.
            span = cache["block"]
            ids, positions, at = ids[:, span], positions[span], (at[0], at[1] - span.start)
        x = self.wte(ids) if self.wpe is None else self.wte(ids) + self.wpe(positions % self.context)
        # The angles are made afresh in float32: a stored table would be cast to bf16, and be off by whole radians.
        frequencies = self.theta ** -(torch.arange(0, self.head_width, 2, device=ids.device) / self.head_width)
        angles = positions[:, None, None] * frequencies  # (T, 1, D / H / 2)
        cos, sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
        for block in self.blocks:  # Nothing attends to the last block's output, so that one can drop the rest.
            f = partial(checkpoint, block, use_reentrant=False) if self.recompute and torch.is_grad_enabled() else block
            x = f(x, cos, sin, is_real, at if block is self.blocks[-1] else ..., cache)
        return self.ff_out(self.ln_f(x))


def check_fit(source: str, found: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuse the first setting, or tensor's shape, in which a file differs from what is wanted."""
    for key in wanted | found:
        has, needs = (getattr(side.get(key), "shape", side.get(key, "absent")) for side in (found, wanted))
        if has != needs:
            raise InputError(f"{source} does not fit: its {key} is {has}, but should be {needs}")


@contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub, JSON and safetensors each fail in their own ways.
        reason = f"{source} cannot be loaded: {type(error).__name__}: {error}".splitlines()[0]
        raise error if isinstance(error, InputError | torch.OutOfMemoryError) else InputError(reason)  # noqa: B904


def load_llada(name: str | Path, device: Any = "cpu", dtype: torch.dtype = torch.float32) -> tuple[Network, Any]:
    """Load a frozen LLaDA and its tokenizer from the Hub or a folder, holding only one copy of the weights."""
    from huggingface_hub import snapshot_download  # These imports take seconds, which the tiny model is spared.
    from transformers import PreTrainedTokenizerFast

    source, is_local = f"--model {name}", os.path.isdir(name)
    with reading(source):
        folder = Path(name if is_local else snapshot_download(str(name), allow_patterns=["*.json", "*.jinja"]))
        config = json.loads((folder / "config.json").read_bytes())
        wanted: dict = dict(model_type="llada", block_type="llama", layer_norm_type="rms", activation_type="silu")
        wanted |= dict(rope=True, alibi=False, scale_logits=False, input_emb_norm=False, weight_tying=False)
        wanted |= dict(include_bias=False, include_qkv_bias=False, attention_layer_norm=False, clip_qkv=None)
        check_fit(source, {key: config.get(key) for key in wanted}, wanted)
        with torch.device("meta"):
            model = Network(config)
        need = sum(p.numel() for p in model.parameters()) * dtype.itemsize / 2**30 + 4  # with LoRA, Adam and CUDA
        if torch.device(device).type == "cuda" and (free := torch.cuda.mem_get_info(device)[0] / 2**30) < need:
            raise InputError(f"{source} needs over {need:.0f} GiB, but the GPU has {free:.0f} GiB free; try --tiny")
        if not is_local:
            snapshot_download(str(name), allow_patterns="model*.safetensors")
        index, tensors = folder / "model.safetensors.index.json", {}
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
        for shard in sorted(set(shards)):
            for key, tensor in safetensors.torch.load_file(folder / shard).items():
                tensors[key.removeprefix("model.transformer.")] = tensor.to(device, dtype)
        check_fit(source, tensors, model.state_dict())
        model.load_state_dict(tensors, assign=True)
        return model.requires_grad_(False), PreTrainedTokenizerFast.from_pretrained(folder)


def add_lora(model: Model, rank: int, alpha: float, targets: Any = ("q_proj", "k_proj", "v_proj", "up_proj")) -> None:
    """Turn frozen layers W x into W x + (alpha / rank) B A x. As in PEFT, `targets` lists names or is a pattern."""

    def add_update(layer: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
        A, B = layer.lora_A.weight.to(y.dtype), layer.lora_B.weight.to(y.dtype)
        return y.add_(F.linear(F.linear(inputs[0], A), B), alpha=alpha / rank)

    pattern = targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and re.fullmatch(pattern, f"model.transformer.{name}"):
            # A and B are kept in float32, since steps of 3e-6 would vanish in bf16.
            layer.lora_A = nn.Linear(layer.in_features, rank, bias=False).to(layer.weight.device)
            layer.lora_B = nn.Linear(rank, layer.out_features, bias=False).to(layer.weight.device)
            nn.init.zeros_(layer.lora_B.weight)
            layer.register_forward_hook(add_update)
    model.lora = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}


def load_adapter(model: Model, folder: str | Path) -> None:
    with reading(source := f"--adapter {folder}"):
        config = json.loads(Path(folder, "adapter_config.json").read_bytes())
        plain = {"peft_type": "LORA", "use_dora": False, "use_rslora": False, "alpha_pattern": False}
        check_fit(source, {key: config.get(key) or False for key in plain}, plain)
        add_lora(model, config["r"], config["lora_alpha"], config["target_modules"])
        tensors = safetensors.torch.load_file(Path(folder, "adapter_model.safetensors"))
        check_fit(source, tensors, {PEFT_PREFIX + k: p for k, p in model.named_parameters() if p.requires_grad})
        model.load_state_dict({k.removeprefix(PEFT_PREFIX): t for k, t in tensors.items()}, strict=False)


# ---- 8. The tiny model: the same network, small enough to train in full on a CPU. A task may override these. ----
TINY_DEFAULTS = dict(tiny=True, warm_steps=20, rounds=5, prompts=12, updates=1, beta=1.0, lr=5e-4, lr_half_life=200)
TINY_DEFAULTS |= dict(gen_length=8, block_length=4, denoise_steps=4, temperature=1.0, max_grad_norm=1.0, eval_every=0)
TINY_DEFAULTS |= dict(light_masking=0.0, save_every=40)  # Light masking would hide a puzzle's clues.


class TinyTokenizer:
    chat_template, tokens = None, ["?", "<mask>", "<eos>", "<answer>", "</answer>", *map(chr, range(32, 127))]

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return [self.tokens.index(t) if t in self.tokens else 0 for t in re.findall(r"</?answer>|.", text, re.DOTALL)]

    def decode(self, ids: list[int]) -> str:
        return "".join(self.tokens[i] for i in ids)


def tiny_model() -> Network:
    """Unlike LLaDA it also learns a table of positions: on a grid, where a token stands is most of what it means."""
    config = dict(d_model=64, n_heads=4, n_layers=3, mlp_hidden_size=128, rms_norm_eps=1e-5, rope_theta=100)
    config |= dict(embedding_size=100, mask_token_id=1, eos_token_id=2, max_sequence_length=4096)
    for name, p in (model := Network(config, learn_positions=True)).named_parameters():
        p.data *= 0.05 if re.search(r"wte|wpe|\d\.\w+_out", name) else 1  # A quiet residual stream learns much faster.
    return model


def warm_start(trainer: Trainer, problems: list[Problem]) -> None:
    """Stand in for pretraining: imitate the task's demonstrations. That is the ELBO with every advantage at 1."""
    task, s, rng = cast(Any, trainer.task), trainer.settings, Random(f"warm start {trainer.settings.seed}")
    plain = Settings(gen_length=s.gen_length, copies=1, light_masking=0, max_grad_norm=1, seed=s.seed)
    student = Trainer(task, trainer.model, trainer.tokenizer, plain, partial(spg_loss, masker=random_masks))
    for step in (bar := progress(range(s.warm_steps), "warm start")):
        batch = []
        for index, problem in enumerate(rng.choices(problems, k=16)):
            tokens = student.encode(task.demonstrate(problem, rng)) + [student.model.eos_id] * s.gen_length
            batch.append(Completion(student.encode(task.prompt(problem)), tokens[: s.gen_length], 1.0, index))
        lr = 1.5e-3 * min((step + 1) / 20, 1, 4 * (1 - step / s.warm_steps))  # up, level, down over the last quarter
        bar.set_postfix(elbo=fmean(dict(student.update(batch[RANK::RANKS], 0, step, lr))["elbo"]), refresh=False)


# ---- 9. A run: flags, files and reports. Only rank 0 speaks and writes. ----
def say(text: str) -> None:
    if RANK == 0:
        print(text.encode(code := sys.stdout.encoding or "utf-8", "replace").decode(code), flush=True)


def write(path: Path, data: bytes | list[dict]) -> None:
    """Write bytes, or rows as JSON lines. A crash leaves the old file or the new one, and never half of either."""
    if RANK == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(draft := path.with_name("draft.tmp"), "wb") as file:
            file.write(data if isinstance(data, bytes) else "".join(json.dumps(row) + "\n" for row in data).encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def checksum(*parts: Any) -> str:
    return str([zlib.crc32(safetensors.torch.save(p) if isinstance(p, dict) else ascii(p).encode()) for p in parts])


class Run:
    """A run's folder and history. Rounds seed themselves and are saved whole, so there is no random state to keep."""

    def __init__(self, s: Settings, task: Task, data: Splits) -> None:
        self.folder, self.path = Path(s.out), Path(s.out, "checkpoint.safetensors")
        # On --resume the "run" and "memory" flags may change. Data files may move: it is their contents that count.
        fixed = {dashed(f): getattr(s, f.name) for f in fields(s) if f.metadata["group"] not in ("run", "memory")}
        fixed |= {"--task": task.name, "checksum of the data": checksum(data.train, data.validation, data.test)}
        self.state: dict[str, Any] = {"fixed": fixed, "before": None, "best_round": 0, "metrics": []}
        self.tensors: dict[str, Tensor] = {}  # named kind/weight, for the kinds: now, best, and Adam's three
        if s.resume:
            with reading(source := f"--resume: the checkpoint {self.path}"):
                header = safetensors.safe_open(self.path, "pt").metadata()
                check_fit(source, {"format_version": header["format_version"]}, {"format_version": "1"})
                self.tensors, self.state = safetensors.torch.load(self.path.read_bytes()), json.loads(header["state"])
                if checksum(header["state"], self.tensors) != header["checksum"]:
                    raise InputError(f"{source} is damaged: its checksum is wrong")
            check_fit("--resume: this command", {k: fixed.get(k) for k in self.state["fixed"]}, self.state["fixed"])
            if s.rounds < (done := len(self.state["metrics"])) + (not self.state["best_round"]):
                raise InputError(f"--rounds must be above the {done} that the checkpoint has run")
        elif any((self.folder / name).exists() for name in (self.path.name, "metrics.jsonl", "summary.json")):
            raise InputError(f"--out {s.out} already holds a run: add --resume, or choose another folder")

    def save(self, trainer: Trainer) -> None:
        if RANK > 0:
            return
        if self.state["best_round"] and (lora := getattr(trainer.model, "lora", None)):
            best = {PEFT_PREFIX + name: self.tensors[f"best/{name}"] for name in trainer.weights}
            write(self.folder / "adapter/adapter_config.json", [lora])
            write(self.folder / "adapter/adapter_model.safetensors", safetensors.torch.save(best, {"format": "pt"}))
        for name, p in trainer.weights.items() if self.state["before"] else ():
            self.tensors |= {f"{kind}/{name}": t for kind, t in {"now": p.data, **trainer.optimizer.state[p]}.items()}
        header = {"format_version": "1", "state": (state := json.dumps(self.state))}
        write(self.path, safetensors.torch.save(self.tensors, header | {"checksum": checksum(state, self.tensors)}))

    def restore(self, trainer: Trainer) -> None:
        for name, p in trainer.weights.items():
            p.data.copy_(self.tensors[f"now/{name}"])
            kinds = [kind for kind in ("step", "exp_avg", "exp_avg_sq") if f"{kind}/{name}" in self.tensors]
            trainer.optimizer.state[p] = {kind: self.tensors[f"{kind}/{name}"].to(p.device) for kind in kinds}

    def learn(self, trainer: Trainer, problems: list[Problem], validation: list[Problem]) -> None:
        """Run the remaining rounds, then go back to the weights that did best on validation."""
        s, rows, N = trainer.settings, self.state["metrics"], len(problems)
        epoch = lru_cache(1)(lambda number: Random(f"epoch {s.seed} {number}").sample(problems, N))
        for round in (bar := progress(range(len(rows) + 1, s.rounds + 1), "SPG", initial=len(rows), total=s.rounds)):
            drawn = [epoch(i // N)[i % N] for i in range((round - 1) * s.prompts, round * s.prompts)]
            rows.append(row := trainer.run_round(drawn, round))
            if row["skipped_updates"]:
                say(f"\nRound {round}: skipped {row['skipped_updates']} update(s) with a non-finite loss or gradient.")
            if sum(r["skipped_updates"] for r in rows[-5:]) == 5 * s.updates:
                raise InputError("every update of the last 5 rounds was non-finite; start a new run with a lower --lr")
            if round == s.rounds or (s.eval_every and round % s.eval_every == 0):
                score = trainer.evaluate(validation, "validation")[0]
                row |= {f"validation_{k}": value for k, value in score.items() if k.endswith(("accuracy", "reward"))}
                merits = [(r.get("validation_accuracy", -1), r.get("validation_reward", 0)) for r in rows]
                if merits[-1] == max(merits):
                    self.state["best_round"] = round
                    self.tensors |= {f"best/{k}": p.data.to("cpu", copy=True) for k, p in trainer.weights.items()}
            write(self.folder / "metrics.jsonl", rows)
            if round == s.rounds or round % s.save_every == 0:
                self.save(trainer)
            bar.set_postfix(reward=fmean(r["reward"] for r in rows[-10:]), grad_norm=row["grad_norm"], refresh=False)
        trainer.model.load_state_dict({name: self.tensors[f"best/{name}"] for name in trainer.weights}, strict=False)
        say(f"Keeping the weights of round {self.state['best_round']}, which did best on validation.")

    def test(self, trainer: Trainer, problems: list[Problem], when: str) -> dict[str, Any]:
        score, answers = trainer.evaluate(problems, f"test {when}")
        write(self.folder / "generations.jsonl", answers)
        line = "{accuracy:.1%} of {n} correct (95% interval {interval[0]:.1%} to {interval[1]:.1%})".format(**score)
        extras = "".join(f", {k} {v:.3g}" for k, v in score.items() if v and k not in ("accuracy", "n", "interval"))
        say(f"Test {when}: {line}{extras}\n  {answers[0]['problem']!s:.300} -> {answers[0]['completion']!r:.1200}")
        return score


def dashed(setting: Any) -> str:
    return "--" + setting.name.replace("_", "-")


def parse_flags(task: Task | None = None, argv: list[str] | None = None, kind: Any = Settings) -> tuple[Task, Any]:
    """A flag beats the task's default, which beats the paper's. A subclass of Settings as `kind` adds flags."""
    parser = argparse.ArgumentParser(usage="%(prog)s [flags]", description="Train with SPG. [Defaults] are LLaDA's.")
    parser.error = lambda message: sys.exit(f"error: {message}")  # type: ignore[method-assign, assignment]
    tasks, groups = {task.name: task} if task else TASKS, lru_cache(parser.add_argument_group)
    parser.add_argument("--task", choices=tasks, default=next(iter(tasks)), help="[%(default)s]")
    for f in fields(kind):
        own = dict.fromkeys(f"; {t.name}: {t.defaults[f.name]}" for t in tasks.values() if f.name in t.defaults)
        help = f.metadata["help"] + (f" [{f.default}{''.join(own)}]" if str(f.default) not in ("", "False") else "")
        how: dict = {"action": "store_true"} if f.default is False else {"type": type(f.default)}
        groups(f.metadata["group"]).add_argument(dashed(f), default=argparse.SUPPRESS, help=help, **how)
    given = vars(parser.parse_args(argv))
    task, given = tasks[given.pop("task")], ({"eval_steps": 0} if "denoise_steps" in given else {}) | given
    is_tiny = given.get("tiny") or not ((task.defaults | given).get("model") or torch.cuda.is_available())
    return task, kind(**(TINY_DEFAULTS | task.for_tiny().defaults if is_tiny else task.defaults) | given)


def check_settings(s: Settings) -> None:
    for f in fields(s):
        value, (least, most) = getattr(s, f.name), f.metadata["range"]
        if isinstance(value, int | float) and not least <= value <= most:
            raise InputError(f"{dashed(f)} must be {f'at most {most:g}' if value > most else f'at least {least:g}'}")
    if s.gen_length % s.block_length:
        raise InputError(f"--gen-length {s.gen_length} must be a multiple of --block-length {s.block_length}")
    if s.tiny and (s.model or s.adapter):
        raise InputError("--tiny does not go with --model or --adapter, and an --adapter needs its --model")
    if s.adapter and not Path(s.adapter, "adapter_model.safetensors").is_file():
        raise InputError(f"--adapter {s.adapter} must be a folder that holds adapter_model.safetensors")
    if not os.access(next(p for p in Path(s.out, "x").absolute().parents if os.path.exists(p)), os.W_OK | os.X_OK):
        raise InputError(f"--out {s.out or 'runs/'} is not a folder that can be written")
    if s.resume and (s.eval_only or not s.out):
        raise InputError("--resume needs --out, and does not go with --eval-only")


@contextmanager
def one_line_failures(s: Settings) -> Iterator[None]:
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cluster's time limit acts as Ctrl-C.
    try:
        yield
    except (InputError, OSError) as error:  # A full disk is an OSError that names no file.
        sys.exit(f"error: {error}" + f"; any checkpoint in --out {s.out} is unharmed" * isinstance(error, OSError))
    except torch.OutOfMemoryError:
        sys.exit(f"error: out of memory; lower --batch-tokens {s.batch_tokens} or --rollout-tokens {s.rollout_tokens}")
    except KeyboardInterrupt:
        start = sys.orig_argv if RANKS == 1 else ["torchrun", f"--nproc-per-node={RANKS}", *sys.orig_argv[2:]]
        is_saved = not s.resume and Path(s.out, "checkpoint.safetensors").exists()
        sys.exit(f"\nStopped. To go on: {shlex.join(start + ['--out', s.out, '--resume'] * is_saved)}")
    finally:
        signal.signal(signal.SIGTERM, handler)


def make_model(s: Settings, device: str) -> tuple[Model, Any]:
    say(f"Loading {s.model}" if s.model else "Using the tiny model, the default without a GPU. --model picks a LLaDA.")
    if s.tiny:
        return tiny_model(), TinyTokenizer()
    model, tokenizer = load_llada(s.model, device, torch.float32 if device == "cpu" else torch.bfloat16)
    model.recompute = not s.keep_activations
    load_adapter(model, s.adapter) if s.adapter else add_lora(model, s.lora_rank, s.lora_alpha)
    return model, tokenizer


def announce(trainer: Trainer, data: Splits, usable: int) -> dict[str, Any]:
    """Say what is about to run, and on what. Returns the same for the summary."""
    s, p, too_long = trainer.settings, next(trainer.model.parameters()), len(data.train) - usable
    device, blocks = torch.cuda.get_device_name(p.device) if p.is_cuda else "cpu", s.gen_length // s.block_length
    say(f"{sum(map(torch.numel, trainer.weights.values())):,} weights to train on {RANKS} x {device}, in {p.dtype}")
    say(f"{trainer.task.name}: {usable} training, {len(data.validation)} validation, {len(data.test)} test problems")
    plan = "Test only" if s.eval_only else f"{s.rounds} rounds of {s.prompts} prompts x {s.group_size} completions"
    steps, eval_steps = (min(max(n // blocks, 1), s.block_length) for n in (s.denoise_steps, s.eval_steps))
    say(f"{plan}; {blocks} block(s) of {s.block_length} tokens, with {steps} step(s) each ({eval_steps} in tests)")
    for note in data.notes + [f"Skipping {too_long} training prompt(s) too long for the model."] * bool(too_long):
        say(note)
    versions = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "safetensors")}
    return dict(settings=asdict(s), device=device, ranks=RANKS, dtype=str(p.dtype), versions=versions)


def train(
    task: Task, model: Model = None, tokenizer: Any = None, loss: Loss = spg_loss,
    advantage: Callable[[Tensor], Tensor] = group_advantages, settings: Settings | None = None,
) -> dict[str, Any]:  # fmt: skip
    """Test, train, and test again. The settings default to the flags, the model to theirs. Returns the summary."""
    named = task if model is None else replace(task, defaults={"model": type(model).__name__} | task.defaults)
    s = replace(settings or parse_flags(named)[1])
    with one_line_failures(s):
        check_settings(s)
        device = "cuda" if torch.cuda.is_available() and not s.tiny else "cpu"
        if device == "cuda":
            torch.cuda.set_device(int(os.getenv("LOCAL_RANK", "0")))
        if has_joined := RANKS > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device == "cuda" else "gloo")
        s.model = s.model or ("" if s.tiny else "GSAI-ML/LLaDA-8B-Instruct" if model is None else type(model).__name__)
        s.out = gather([s.out or f"runs/{task.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"])[0]
        is_cold = bool(s.tiny and s.warm_steps and task.demonstrate and model is None)  # so it needs a warm start
        data = (base := task.for_tiny() if s.tiny else task).load(s.train_data, s.eval_data, is_cold or not s.eval_only)
        run = Run(s, task, data)
        gather([])  # Every rank has looked into the folder before rank 0 writes there.
        torch.manual_seed(s.seed)
        model, tokenizer = make_model(s, device) if model is None else (model, tokenizer)
        task = replace(base, prompt=lambda problem: data.preamble + base.prompt(problem))
        trainer = Trainer(task, model, tokenizer, s, loss, advantage)
        if not (problems := list(filter(trainer.fits, data.train))) and data.train:
            raise InputError(f"no training prompt leaves room for --gen-length {s.gen_length} in the model's context")
        summary = {"task": task.name} | announce(trainer, data, len(problems))
        if not (s.resume or s.eval_only):
            run.save(trainer)  # From here on, --resume works.
        if run.tensors:
            run.restore(trainer)
        elif is_cold:
            warm_start(trainer, problems)
        if not s.eval_only:
            run.state["before"] = run.state["before"] or run.test(trainer, data.test, "before")
            run.save(trainer)
            run.learn(trainer, problems, data.validation or problems)
            summary |= {"before": run.state["before"], "best_round": run.state["best_round"]}
        summary["after"] = run.test(trainer, data.test, "after")
        write(run.folder / "summary.json", json.dumps(summary, indent=2).encode())
        say(f"The run's files are in {s.out}")
        if has_joined:
            dist.destroy_process_group()
        return summary


def main() -> None:
    task, settings = parse_flags()
    train(task, settings=settings)


if __name__ == "__main__":
    main()
