"""Measure what training costs, on a LLaDA with random weights. Nothing is downloaded.

    python -m experiments.speed               a round, beside a baseline like the paper's code
    python -m experiments.speed --project     the hours of the paper's four runs, on this GPU
    python -m experiments.speed --memory      the memory that the default batches take, by GPU

The settings are the paper's: 256 tokens, 128 steps, blocks of 32, g = 6, mu = 4, m = 2. With CUDA
the model has its real size, in bf16. On a CPU it is scaled down, and only rounds can be timed.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import median
from typing import Any

import torch
from torch import Tensor

import spg
from experiments.tables import print_header, print_row
from spg_support import gpu
from spg_support.flags import Parser, as_flag
from spg_support.gpu import GIB

EOS = 0
MASK = 1
REAL_WIDTH = 4096
REAL_LAYERS = 32
REAL_VOCABULARY = 126464

# For a GPU of so many GB, about how many GiB are left once CUDA has started.
CARDS = {24: 22.0, 40: 39.0, 80: 78.5}


@dataclass(frozen=True)
class Case:
    prompt: int  # tokens
    answer: int = 256  # tokens, through the first EOS
    cache: bool = False
    recompute: bool = False
    is_padded: bool = False  # Real prompts differ in length, which makes attention slower.
    is_baseline: bool = False


CASES = {
    "cache": Case(200, cache=True),
    "exact": Case(200),
    "early-eos": Case(200, answer=78),
    "cache-long": Case(1200, cache=True),
    "checkpointing": Case(200, cache=True, recompute=True),
}

# ---- The model ----


class Scripted(spg.Network):
    """Random weights never choose to stop. So we make every answer end after `answer` tokens."""

    answer = spg.Recipe.gen_length

    def forward(
        self, ids: Tensor, is_real: Any = None, at: Any = spg.EVERYWHERE, cache: Any = None
    ) -> Tensor:
        logits = super().forward(ids, is_real, at, cache)
        if not torch.is_grad_enabled():
            first_eos = ids.shape[1] - spg.Recipe.gen_length + self.answer - 1
            columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            logits[..., EOS] = torch.where(columns[at] >= first_eos, 50.0, -50.0)
        return logits


def random_llada(width: int, layers: int, device: str) -> Scripted:
    """LLaDA's shape at any size, with an adapter whose rank is in proportion."""
    scale = width / REAL_WIDTH * layers / REAL_LAYERS
    config = {
        "d_model": width,
        "n_layers": layers,
        "n_heads": max(width // 128, 1),
        "mlp_hidden_size": 3 * width,
        "embedding_size": round(REAL_VOCABULARY * scale),  # The head keeps its 7% of the work.
        "eos_token_id": EOS,
        "mask_token_id": MASK,
        "max_sequence_length": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    }
    with torch.device("meta"):
        model = Scripted(config)
    model.to(torch.float32 if device == "cpu" else torch.bfloat16)
    model.to_empty(device=device)
    model.requires_grad_(False)

    for weight in model.parameters():
        if weight.ndim == 2:
            weight.normal_(0, 0.02)
        else:
            weight.fill_(1)
    with torch.device(device):
        spg.add_lora(model, rank=width // 32, alpha=width / 64)
    return model


# ---- The baseline: every step runs, and logits are made everywhere. ----

# So it needs more bytes for each token than `gpu` reckons with. Its sampler holds three float32
# tensors over the vocabulary: the logits, their softmax, and that of the step before. Its update
# holds one besides our three: the softmax from which the scored positions are picked.
MORE_TO_SAMPLE = 3 * 4 * REAL_VOCABULARY
MORE_TO_TRAIN = 4 * REAL_VOCABULARY


@torch.no_grad()
def baseline_generate(model: Any, prompts: list[list[int]], s: spg.Recipe) -> Tensor:
    ids, is_real = spg.lay_out(model, prompts, [[] for _ in prompts], s.gen_length)
    prompt_width = ids.shape[1] - s.gen_length
    steps = spg.steps_per_block(s.gen_length, s.steps(is_test=False), s.block_length)

    for start in range(prompt_width, ids.shape[1], s.block_length):
        columns = slice(start, start + s.block_length)
        block = ids[:, columns]
        for _ in range(steps):
            logp = model(ids, is_real).float().log_softmax(dim=-1)

            # It draws as we do. So it is spared the original's noise on every position.
            uniforms = torch.rand(block.shape, device=ids.device)
            tokens, confidence = spg.draw(logp[:, columns], s.temperature, uniforms, MASK)

            confidence = confidence.masked_fill(block != MASK, -math.inf)
            kept = confidence.topk(s.block_length // steps).indices
            block.scatter_(1, kept, tokens.gather(1, kept))
    return ids[:, prompt_width:]


class Everywhere(torch.nn.Module):
    """Computes logits and a softmax at every position, and only then picks out the wanted ones."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.mask_id = model.mask_id
        self.eos_id = model.eos_id
        self.context = model.context

    def forward(self, ids: Tensor, is_real: Tensor, at: Any) -> Tensor:
        return self.model(ids, is_real).float().log_softmax(dim=-1)[at]


def baseline_loss(model: Any, batch: list[spg.Completion], update: spg.Update) -> spg.LossValue:
    return spg.spg_loss(Everywhere(model), batch, update)


# ---- The parts of a round, and their cost ----


def our_generate(model: Any, prompts: list[list[int]], s: spg.Recipe) -> Tensor:
    steps = s.steps(is_test=False)
    return spg.generate(model, prompts, s.gen_length, steps, s.block_length, s.temperature, s.cache)


def make_batch(case: Case, count: int) -> list[spg.Completion]:
    """Random prompts and answers. No advantage is 0, so the loss can skip none of them."""
    rng = Random(0)
    batch = []
    for index in range(count):
        padding = index % 2 if case.is_padded else 0
        prompt = rng.choices(range(2, 256), k=case.prompt - padding)
        answer = rng.choices(range(2, 256), k=case.answer)
        batch.append(spg.Completion(prompt, answer, 0.5 if index % 2 else -0.5, index))
    return batch


@dataclass
class Cost:
    seconds: float
    allocated: float = math.nan  # On a GPU, the peak GiB in tensors,
    reserved: float = math.nan  # and in torch's allocator, which also holds the gaps between them.


def cost_of(work: Callable[[], object], is_cuda: bool) -> Cost:
    if is_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    work()
    if not is_cuda:
        return Cost(time.perf_counter() - began)

    torch.cuda.synchronize()  # A GPU works behind Python's back.
    seconds = time.perf_counter() - began
    allocated = torch.cuda.max_memory_allocated() / GIB
    return Cost(seconds, allocated, torch.cuda.max_memory_reserved() / GIB)


class Bench:
    """One model and its optimiser, on which every measurement is made."""

    def __init__(self, model: Scripted, usable_gib: float, batch_tokens: int = 0) -> None:
        self.model = model
        self.is_cuda = model.wte.weight.is_cuda
        self.batch_tokens = batch_tokens
        self.real = random_llada(REAL_WIDTH, REAL_LAYERS, "meta")  # It has shapes, but no data.
        self.use_card(usable_gib)

        # An update needs no task. A first one, and two steps of the sampler, warm up the kernels
        # and make Adam's state.
        no_task: Any = None
        self.trainer = spg.Trainer(no_task, model, spg.TinyTokenizer(), spg.Recipe())
        warm_up = Case(prompt=50, answer=1, cache=True)
        self.update(warm_up, count=1)
        self.roll_out(warm_up, count=1, denoise_steps=16)

    def use_card(self, usable_gib: float) -> None:
        """From now on, work as a GPU of this size would, and fail where it would."""
        weights = sum(weight.nbytes for weight in self.real.parameters())
        self.free_bytes = usable_gib * GIB - weights
        if self.is_cuda:
            _, total = torch.cuda.mem_get_info()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(min(usable_gib * GIB / total, 1.0))

    def settings_for(self, case: Case) -> spg.Settings:
        """The batch sizes that LLaDA-8B gets by default on the card, or the baseline's own."""
        s = spg.Settings(batch_tokens=self.batch_tokens, rollout_tokens=0)
        s = replace(s, cache=case.cache, recompute=case.recompute)
        s = gpu.size_batches(self.real, s, self.free_bytes)
        self.model.recompute_above = self.real.recompute_above

        if case.is_baseline:
            room = gpu.room_for_batches(self.real, self.free_bytes)
            to_sample = room / (gpu.bytes_to_sample_a_token(self.real, s) + MORE_TO_SAMPLE)
            to_train = room / (gpu.bytes_to_train_on_a_token(self.real) + MORE_TO_TRAIN)
            s.rollout_tokens = min(int(to_sample), s.rollout_tokens)
            s.batch_tokens = self.batch_tokens or int(to_train)
            self.model.recompute_above = to_train
        return s

    def has_room_for_baseline(self, case: Case) -> bool:
        """A pass holds at least one completion, and recomputing saves none of its logits."""
        tokens = spg.Recipe.copies * (case.prompt + spg.Recipe.gen_length)
        logits = tokens * 4 * 4 * REAL_VOCABULARY  # four float32 tensors
        return logits < gpu.room_for_batches(self.real, self.free_bytes)

    def roll_out(
        self, case: Case, count: int, generate: Callable = our_generate, denoise_steps: int = 0
    ) -> Cost:
        """Write so many completions."""
        s = replace(self.settings_for(case), denoise_steps=denoise_steps)
        parts = spg.cut_to_fit(make_batch(case, count), s.gen_length, s.rollout_tokens)
        self.model.answer = case.answer

        def write_all() -> None:
            for part in parts:
                generate(self.model, [completion.prompt for completion in part], s)

        return cost_of(write_all, self.is_cuda)

    def update(self, case: Case, count: int, loss: spg.Loss = spg.spg_loss, times: int = 1) -> Cost:
        """Take optimiser steps on so many completions. With a rate of 0, the weights stay."""
        self.trainer.settings = self.settings_for(case)
        self.trainer.loss = loss
        batch = make_batch(case, count)

        def step() -> None:
            for number in range(times):
                self.trainer.update(batch, round=1, number=number, lr=0.0)

        return cost_of(step, self.is_cuda)


# ---- A round, beside the baseline ----


def time_round(bench: Bench, case: Case, prompts: int) -> dict[str, Cost]:
    count = prompts * spg.Recipe.group_size
    generate = baseline_generate if case.is_baseline else our_generate
    loss = baseline_loss if case.is_baseline else spg.spg_loss

    rollout = bench.roll_out(case, count, generate)
    updates = bench.update(case, count, loss, times=spg.Recipe.updates)
    both = Cost(rollout.seconds + updates.seconds, max(rollout.allocated, updates.allocated))
    return {"rollout": rollout, "update": updates, "round": both}


def typical(rounds: list[dict[str, Cost]], part: str) -> Cost:
    """The median time and the highest peak of the repeats."""
    if not rounds:
        return Cost(math.nan)
    seconds = median(costs[part].seconds for costs in rounds)
    return Cost(seconds, max(costs[part].allocated for costs in rounds))


def compare(bench: Bench, cases: list[str], prompts: int, repeats: int, ours_only: bool) -> None:
    for name in cases:
        if not ours_only and not bench.has_room_for_baseline(CASES[name]):
            sys.exit(f"error: --cases {name}: the baseline does not fit this GPU; add --ours-only")

    print(f"A round of {prompts} x {spg.Recipe.group_size} completions:")
    times = ["Baseline, s", "Ours, s", "Times faster"]
    print_header("Case", "Part", *times, "Baseline, peak GiB", "Ours, peak GiB")

    baselines: dict[Case, list] = {}
    for name in cases:
        case = CASES[name]
        plain = Case(case.prompt, case.answer, is_baseline=True)
        baseline_rounds = baselines.setdefault(plain, [])  # Like cases share theirs.

        # The sides take turns, so that a change in the machine's speed falls on both.
        our_rounds = []
        for _ in range(repeats):
            our_rounds.append(time_round(bench, case, prompts))
            if not ours_only and len(baseline_rounds) < repeats:
                baseline_rounds.append(time_round(bench, plain, prompts))

        for part in ("rollout", "update", "round"):
            theirs = typical(baseline_rounds, part)
            ours = typical(our_rounds, part)
            seconds = [theirs.seconds, ours.seconds, theirs.seconds / ours.seconds]
            print_row(name, part, *seconds, theirs.allocated, ours.allocated)


# ---- The hours of the paper's runs ----


@dataclass
class PaperRun:
    task: str
    rounds: int
    prompt: int  # the mean tokens of ours
    answer: int  # the mean length, from the paper's Table 9
    test_problems: int
    validation_problems: int = 256


PAPER_RUNS = [
    PaperRun("gsm8k", rounds=1500, prompt=108, answer=176, test_problems=1319),
    PaperRun("math", rounds=1000, prompt=119, answer=229, test_problems=500),
    PaperRun("countdown", rounds=1500, prompt=80, answer=78, test_problems=256),
    PaperRun("sudoku", rounds=625, prompt=1044, answer=239, test_problems=256),
]


def project(bench: Bench, prompts: int) -> None:
    """Time one block and one update, and scale them up. Every block costs as much as the first."""
    s = spg.Settings()
    count = prompts * s.group_size
    print(f"Hours, from one block and one update of {prompts} x {s.group_size} completions:")
    hours = ["Rounds, h", "Validation, h", "Tests, h", "In all, h"]
    print_header("Task", "Sampler", "Block, s", "Update, s", "A round, s", *hours)

    block_seconds: dict[Case, float] = {}
    for run in PAPER_RUNS:
        update = bench.update(Case(run.prompt, run.answer, is_padded=True), count).seconds

        # On average an answer ends in the middle of a block, which is then finished.
        blocks = min(run.answer + s.block_length / 2, s.gen_length) / s.block_length

        exact = Case(run.prompt, answer=s.block_length, is_padded=True)
        for case in (exact, replace(exact, cache=True)):
            if case not in block_seconds:
                block_seconds[case] = bench.roll_out(case, count).seconds
            block = block_seconds[case]
            a_round = (blocks * block + s.updates * update) * s.prompts / prompts

            # A test or a validation is an exact rollout, of one completion for each problem.
            a_problem = blocks * block_seconds[exact] / count
            validations = 1 + math.ceil(run.rounds / s.eval_every)  # The start has one too.
            validating = validations * run.validation_problems * a_problem
            testing = 2 * run.test_problems * a_problem

            parts = [seconds / 3600 for seconds in (run.rounds * a_round, validating, testing)]
            sampler = "`--cache`" if case.cache else "exact"
            print_row(run.task, sampler, block, update, a_round, *parts, sum(parts))


# ---- Memory ----


def mask_all(rng: Random, length: int, m: int, block_length: int, light: float) -> list[list[bool]]:
    """The worst case for memory, since every masked token gets logits."""
    return [[True] * length] * m


def peak_of(measure: Callable[[], Cost]) -> str:
    try:
        cost = measure()
    except torch.OutOfMemoryError:
        return "out of memory"
    return f"{cost.allocated:.1f} ({cost.reserved:.1f})"


def print_peaks(bench: Bench, card: int, case: Case) -> None:
    """Fill one pass of the sampler, and then two of the update, as far as the defaults allow."""
    s = bench.settings_for(case)
    width = case.prompt + s.gen_length
    rows = max(s.rollout_tokens // width, 1)
    completions = max(s.batch_tokens // (s.copies * width), 1)
    is_recomputed = completions * s.copies * width > bench.model.recompute_above

    # One block of four steps will do. After a block's first two, its memory only falls.
    one_block = replace(case, answer=s.block_length)
    rollout = peak_of(partial(bench.roll_out, one_block, rows, denoise_steps=32))
    worst_loss = partial(spg.spg_loss, masker=mask_all)
    update = peak_of(partial(bench.update, case, 2 * completions, worst_loss))

    sampler = "`--cache`" if case.cache else "exact"
    of_update = [s.batch_tokens, completions, "yes" if is_recomputed else "no", update]
    print_row(f"{card} GB", case.prompt, sampler, s.rollout_tokens, rollout, *of_update)


def memory(bench: Bench, cards: list[int]) -> None:
    print("Peak GiB allocated (and reserved), with torch held to each card's memory:")
    of_update = ["`--batch-tokens`", "Completions a pass", "Recomputed", "Update"]
    print_header("GPU", "Prompt", "Sampler", "`--rollout-tokens`", "Rollout", *of_update)
    for card in cards:
        for prompt in (50, 200, 1200):
            for cache in (False, True):
                bench.use_card(CARDS[card])
                print_peaks(bench, card, Case(prompt, cache=cache, is_padded=True))


# ---- The command ----


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_flags(argv: list[str] | None, is_cuda: bool) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--project", action="store_true", help="project the hours")
    modes.add_argument("--memory", action="store_true", help="measure the memory")

    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, help="the rounds to time [cache exact]")
    add("--prompts", type=count, help="in a round [on a CPU 1, a GPU 4, with --project 16]")
    add("--repeats", type=count, help="of each side, taking turns; the median is shown [1]")
    add("--ours-only", action="store_true", help="skip the baseline")
    add("--gpu", type=int, choices=CARDS, help="act as a card of so many GB [this one, or 40]")
    add("--batch-tokens", type=count, default=0, help="in place of what the card would get")
    add("--width", type=count, default=REAL_WIDTH if is_cuda else 128, help="[%(default)s]")
    add("--layers", type=count, default=REAL_LAYERS if is_cuda else 4, help="[%(default)s]")
    flags = parser.parse_args(argv)

    if flags.project or flags.memory:
        mode = "--project" if flags.project else "--memory"
        if not is_cuda:
            parser.error(f"{mode} measures a GPU, and torch finds none")
        unused = ["cases", "repeats", "ours_only"]
        if flags.memory:
            unused.append("prompts")
        for name in unused:
            if getattr(flags, name):
                parser.error(f"{as_flag(name)} does not go with {mode}")

    if flags.width % 128 and flags.width not in (32, 64):
        parser.error("--width must be 32, 64 or a multiple of 128, to make whole heads")
    if flags.width * flags.layers < 288:  # The vocabulary must hold the prompts' 256 tokens.
        parser.error("--width times --layers must be at least 288")
    if is_cuda:
        check_gpu(parser, flags)
    return flags


def can_act_as(card: int) -> bool:
    """A GPU with a little less free than is usual, such as 78.3 GiB, still stands for its class."""
    free, _ = torch.cuda.mem_get_info()
    return free / GIB > CARDS[card] - 0.5


def check_gpu(parser: Parser, flags: argparse.Namespace) -> None:
    reason = gpu.why_not_llada()
    if reason:
        parser.error(f"LLaDA-8B {reason}; to use the CPU, set CUDA_VISIBLE_DEVICES=")
    card = flags.gpu or min(CARDS)
    if not can_act_as(card):
        parser.error(f"this GPU has less memory free than a card of {card} GB")


def main(argv: list[str] | None = None) -> None:
    is_cuda = torch.cuda.is_available()
    flags = parse_flags(argv, is_cuda)

    if is_cuda:
        torch.backends.cuda.enable_cudnn_sdp(False)  # as `load_llada` does
        free, _ = torch.cuda.mem_get_info()
        usable_gib = CARDS[flags.gpu] if flags.gpu else free / GIB
        cards = [flags.gpu] if flags.gpu else [card for card in CARDS if can_act_as(card)]
        device = torch.cuda.get_device_name()
    else:
        usable_gib = CARDS[flags.gpu or 40]
        device = f"{torch.get_num_threads()} CPU thread(s)"
    print(f"Width {flags.width}, {flags.layers} layers, on {device}, torch {torch.__version__}.")
    print(f"The batches are those of LLaDA-8B in {usable_gib:.1f} GiB.", flush=True)

    torch.manual_seed(0)
    model = random_llada(flags.width, flags.layers, "cuda" if is_cuda else "cpu")
    bench = Bench(model, usable_gib, flags.batch_tokens)

    if flags.project:
        project(bench, flags.prompts or spg.Recipe.prompts)
    elif flags.memory:
        memory(bench, cards)
    else:
        prompts = flags.prompts or (4 if is_cuda else 1)
        cases = flags.cases or ["cache", "exact"]
        compare(bench, cases, prompts, flags.repeats or 1, flags.ours_only)


if __name__ == "__main__":
    main()
