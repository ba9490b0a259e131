"""Time one training round of spg.py beside a baseline that works as the paper's own code does.

    python -m experiments.speed

Both sides get the same random LLaDA with LoRA, prompts, batch sizes and settings: 256 tokens, 128
steps, blocks of 32, g = 6, mu = 4, m = 2. With CUDA the model has its real size, in bf16. On a CPU
it is scaled down, with the vocabulary cut so that the head keeps its 7% of the matrix products.
Each measurement runs in a fresh process.
"""

import argparse
import math
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from multiprocessing import get_context
from random import Random
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import spg
from spg import BlockCache, steps_per_block, valid_tokens
from spg_support.model import gpu
from spg_support.model.network import EVERYWHERE, Network
from spg_support.run.flags import Parser
from tasks import Splits, Task

EOS = 0
MASK = 1
REAL_WIDTH = 4096
REAL_LAYERS = 32
REAL_VOCABULARY = 126464

# For a GPU of so many GB, about how many GiB are left once CUDA has started.
CARDS = {24: 22.0, 40: 39.0, 80: 78.5}
DEFAULT_CARD = 40


@dataclass(frozen=True)
class Case:
    prompt: int  # tokens
    answer: int = 0  # the mean place of the first EOS; 0 for none
    cache: bool = False
    recompute: bool = False


CASES = {
    "exact": Case(200),
    "early-eos": Case(200, answer=78),
    "cache": Case(200, cache=True),
    "cache-long": Case(1200, cache=True),
    "checkpointing": Case(200, cache=True, recompute=True),
}

# Rounds, prompt length, and the mean answer length in the paper's Table 9.
PAPER = {
    "gsm8k": (1500, 200, 176),
    "math": (1000, 200, 229),
    "countdown": (1500, 200, 78),
    "sudoku": (625, 960, 239),
}
TEST_PROBLEMS = {"gsm8k": 1319, "math": 500, "countdown": 256, "sudoku": 256}
VALIDATION_PROBLEMS = 256

# ---- The baseline: every step runs, logits are made everywhere, every completion is scored. ----


@torch.no_grad()
def baseline_generate(model: Any, prompts: list[list[int]], s: spg.Settings) -> Tensor:
    ids, is_real = spg.pad(model, prompts, [[] for _ in prompts], s.gen_length)
    first = ids.shape[1] - s.gen_length
    steps = steps_per_block(s.gen_length, s.denoise_steps, s.block_length)

    for start in range(first, ids.shape[1], s.block_length):
        columns = slice(start, start + s.block_length)
        block = ids[:, columns]
        for count in spg.reveal_counts(s.block_length, steps):
            logp = model(ids, is_real).float().log_softmax(dim=-1)

            # It draws as we do. So it is spared the original's noise on every position.
            uniform = torch.rand(block.shape, device=ids.device)
            tokens, confidence = spg.draw(logp[:, columns], s.temperature, uniform, model.mask_id)

            confidence = confidence.masked_fill(block != model.mask_id, -math.inf)
            kept = confidence.topk(count).indices
            block.scatter_(1, kept, tokens.gather(1, kept))
    return ids[:, first:]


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


def baseline_loss(
    model: spg.Model, batch: list[spg.Completion], update: spg.Update
) -> spg.LossValue:
    s = update.settings
    logp, is_masked, is_valid = spg.masked_logp(Everywhere(model), batch, update, spg.block_masks)
    lower = spg.elbo(logp, is_masked, is_valid)
    upper = spg.eubo(logp, is_masked, is_valid, s.beta)
    advantages = logp.new_tensor([completion.advantage for completion in batch])
    objective = spg.sandwich(lower, upper, advantages, is_valid.sum(dim=-1), s.omega)
    return -objective / update.total_tokens, {}


# ---- The model ----


def random_llada(width: int, layers: int, device: str) -> Network:
    """LLaDA's shape at any size, with an adapter whose rank is in proportion."""
    scale = width / REAL_WIDTH * layers / REAL_LAYERS
    config = {
        "d_model": width,
        "n_layers": layers,
        "n_heads": max(width // 128, 1),
        "mlp_hidden_size": 3 * width,
        "embedding_size": round(REAL_VOCABULARY * scale),  # The head keeps its share of the work.
        "eos_token_id": EOS,
        "mask_token_id": MASK,
        "max_sequence_length": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    }
    with torch.device("meta"):
        model = Network(config)
    model.to(torch.float32 if device == "cpu" else torch.bfloat16)
    model.to_empty(device=device)
    model.requires_grad_(False)

    for weight in model.parameters():
        if weight.ndim == 2:
            weight.normal_(0, 0.02)
        else:
            weight.fill_(1)
    spg.add_lora(model, rank=max(width // 32, 1), alpha=max(width // 64, 1))
    return model


def free_on(card: int, model: Network) -> float:
    """The bytes that a GPU has free once this model is loaded."""
    return CARDS[card] * gpu.GIB - sum(weight.nbytes for weight in model.parameters())


def settings_for(case: Case, flags: argparse.Namespace, model: Network) -> spg.Settings:
    """What a user gets by default: on this GPU, or without one on the GPU that --gpu names."""
    s = spg.Settings(denoise_steps=128, cache=case.cache, recompute=case.recompute)
    s.batch_tokens = flags.batch_tokens
    s.rollout_tokens = 0

    if flags.device == "cuda":
        gpu.avoid_cudnn_attention()
        real = model
        free = float(gpu.free_bytes())
    else:
        real = random_llada(REAL_WIDTH, REAL_LAYERS, "meta")
        free = free_on(getattr(flags, "gpu", DEFAULT_CARD), real)
    gpu.fit_to_gpu(real, s, free)

    # Every row has one length, so either all backward passes recompute or none does.
    one_completion = s.copies * (case.prompt + s.gen_length)
    largest_pass = max(s.batch_tokens // one_completion, 1) * one_completion
    model.recompute = largest_pass > real.recompute_above
    model.recompute_above = 0
    return s


def script_eos(model: Any, first: int) -> None:
    """Random weights never choose to stop. So a row writes EOS from the place that it names.

    A row's first token is that place, counted from the column `first`.
    """

    def steer(_: Any, inputs: tuple, logits: Tensor) -> None:
        if torch.is_grad_enabled():
            return
        ids = inputs[0]
        at = inputs[2] if len(inputs) > 2 else EVERYWHERE
        places = torch.arange(ids.shape[1], device=ids.device) - first
        has_ended = places >= ids[:, :1]
        logits[..., EOS] = torch.where(has_ended[at], 50.0, -50.0)

    model.register_forward_hook(steer)


# ---- What is measured ----


class Pass(NamedTuple):
    """The shape of one forward pass."""

    rows: int
    width: int
    scored: int  # positions for which logits were made
    is_cached: bool
    has_gradient: bool


class Cost(NamedTuple):
    seconds: float
    flops: float
    flops_at_8b: float
    peak_mib: float


def peak_memory(device: str) -> float:
    """The most MiB since the last call: CUDA's allocations, or on Linux the process's memory."""
    if device == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() / 2**20
        torch.cuda.reset_peak_memory_stats()
        return peak

    try:
        with open("/proc/self/status") as status:
            line = next(line for line in status if line.startswith("VmHWM"))
        with open("/proc/self/clear_refs", "w") as reset:
            reset.write("5")
    except OSError:
        return math.nan
    return int(line.split()[1]) / 1024


def note_passes(model: Any) -> list[Pass]:
    """From now on, add each of the model's forward passes to the list that is returned."""
    passes = []

    def note(ids: Tensor, is_real: Any = None, at: Any = None, cache: Any = None) -> None:
        rows, width = ids.shape
        scored = ids.numel() if at is None else at[1].numel()
        is_cached = cache is not None and bool(cache.layers)
        passes.append(Pass(rows, width, scored, is_cached, torch.is_grad_enabled()))

    model.register_forward_pre_hook(lambda _, inputs: note(*inputs))
    return passes


def count_flops(passes: list[Pass], width: int, layers: int, recompute: bool) -> float:
    """Replay the passes through a model of any size that holds no data.

    This keeps the counter out of the timing. It also lets it see attention, which it misses in the
    CPU's fused kernel.
    """
    model = random_llada(width, layers, "meta")
    model.recompute = recompute

    # Passes that differ only in their rows cost what one large pass does, and that is quicker.
    alike = defaultdict(list)
    for one in map(Pass._make, passes):
        alike[one._replace(rows=0, scored=0)].append(one)

    total = 0
    for kind, some in alike.items():
        rows = sum(one.rows for one in some)
        scored = sum(one.scored for one in some)
        with FlopCounterMode(display=False) as counter:
            replay(model, kind._replace(rows=rows, scored=scored))
        total += counter.get_total_flops()
    return total


def without_generators() -> AbstractContextManager:
    """To recompute, torch 2.5 forks the device's generator. A model with no data has none."""
    return patch.object(torch.random, "fork_rng", lambda *_, **__: nullcontext())


def replay(model: Network, shape: Pass) -> None:
    ids = torch.ones(shape.rows, shape.width, dtype=torch.long, device="meta")
    anywhere = ids.new_zeros(shape.scored)

    cache = None
    if shape.is_cached:
        heads = model.wte.embedding_dim // model.head_width
        stored = model.wte.weight.new_zeros(shape.rows, heads, shape.width, model.head_width)
        layers = {block: (stored, stored) for block in model.blocks}
        cache = BlockCache(slice(shape.width - spg.Settings.block_length, shape.width), layers)

    with torch.set_grad_enabled(shape.has_gradient), without_generators():
        logits = model(ids, None, (anywhere, anywhere), cache)
        if shape.has_gradient:
            logits.sum().backward()


class Stopwatch:
    """Measures the work in a `with` block. `passes` is the list that `note_passes` adds to."""

    def __init__(self, device: str, passes: list[Pass]) -> None:
        self.device = device
        self.passes = passes

    def __enter__(self) -> "Stopwatch":
        self.passes.clear()
        peak_memory(self.device)
        self.began = time.perf_counter()
        return self

    def __exit__(self, *failure: object) -> None:
        self.peak = peak_memory(self.device)  # With CUDA this also waits for the work to finish.
        self.seconds = time.perf_counter() - self.began
        self.passes = self.passes.copy()

    def cost(self, width: int, layers: int, recompute: bool) -> Cost:
        flops = count_flops(self.passes, width, layers, recompute)
        flops_at_8b = count_flops(self.passes, REAL_WIDTH, REAL_LAYERS, recompute)
        return Cost(self.seconds, flops, flops_at_8b, self.peak)


def make_prompts(case: Case, count: int, s: spg.Settings) -> list[list[int]]:
    """Random prompts for `script_eos`. Answers end evenly within 20 tokens of their mean."""
    rng = Random(0)
    prompts = []
    for index in range(count * s.group_size):
        end = s.gen_length
        if case.answer:
            end = min(case.answer + 8 * (index % s.group_size) - 21, s.gen_length)
        prompts.append([end, *rng.choices(range(2, 256), k=case.prompt - 1)])
    return prompts


def roll_out(
    model: Network, prompts: list[list[int]], s: spg.Settings, is_ours: bool
) -> list[spg.Completion]:
    lengths = [len(prompt) + s.gen_length for prompt in prompts]
    batch = []
    for places in spg.micro_batches(lengths, s.rollout_tokens):
        some = [prompts[i] for i in places]
        if is_ours:
            ids = spg.generate(
                model, some, s.gen_length, s.denoise_steps, s.block_length, s.temperature, s.cache
            )
        else:
            ids = baseline_generate(model, some, s)

        for i, tokens in zip(places, ids.tolist()):
            advantage = 0.5 if i % 2 else -0.5  # None is 0, so our side skips no completion.
            batch.append(spg.Completion(prompts[i], valid_tokens(tokens, EOS), advantage, i))
    return batch


def measure(case: Case, is_ours: bool, flags: argparse.Namespace) -> dict[str, Cost]:
    """Run one round. Returns the cost of its rollout, of its updates, and of both."""
    torch.manual_seed(0)
    model: Any = random_llada(flags.width, flags.layers, flags.device)
    script_eos(model, case.prompt)

    s = settings_for(case, flags, model)
    task = Task("speed", lambda *_: Splits([], [], []), str, lambda *_: 0.0, lambda *_: False)
    loss = spg.spg_loss if is_ours else baseline_loss
    trainer = spg.Trainer(task, model, spg.TinyTokenizer(), s, loss)
    prompts = make_prompts(case, flags.prompts, s)

    # One step beforehand warms up the kernels, and makes Adam's state.
    trainer.update([spg.Completion(prompts[0], [2] * s.gen_length, 1.0, 0)], 0, 0, lr=0.0)
    passes = note_passes(model)

    with Stopwatch(flags.device, passes) as rollout_watch:
        batch = roll_out(model, prompts, s, is_ours)
    with Stopwatch(flags.device, passes) as update_watch:
        for number in range(s.updates):
            trainer.update(batch, 1, number, s.lr)

    # The counting comes last, or it would add to the updates' memory.
    rollout = rollout_watch.cost(flags.width, flags.layers, model.recompute)
    update = update_watch.cost(flags.width, flags.layers, model.recompute)
    return {"rollout": rollout, "update": update, "round": one_after_another(rollout, update)}


def one_after_another(a: Cost, b: Cost) -> Cost:
    peak = max(a.peak_mib, b.peak_mib)
    return Cost(a.seconds + b.seconds, a.flops + b.flops, a.flops_at_8b + b.flops_at_8b, peak)


def in_new_process(*arguments: Any) -> dict[str, Cost]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


# ---- Reporting ----

COLUMNS = [
    "Case",
    "Part",
    "Baseline, s",
    "Ours, s",
    "Times faster",
    "Times fewer FLOPs",
    "The same at 8B",
    "Our TFLOPs at 8B",
    "Baseline, peak MiB",
    "Ours, peak MiB",
]


def compare(flags: argparse.Namespace) -> None:
    print(f"| {' | '.join(COLUMNS)} |")
    print("|" + "---|" * len(COLUMNS))

    baselines: dict[Case, list] = defaultdict(list)  # Cases with like prompts share theirs.
    for name in flags.cases:
        case = CASES[name]
        plain = replace(case, cache=False, recompute=False)

        # The sides take turns, so that a change in the machine's speed falls on both.
        ours = []
        for _ in range(flags.repeats):
            if not flags.ours_only and len(baselines[plain]) < flags.repeats:
                baselines[plain].append(in_new_process(plain, False, flags))
            ours.append(in_new_process(case, True, flags))

        for part in ("rollout", "update", "round"):
            print_row(name, part, typical(baselines[plain], part), typical(ours, part), flags)


def print_row(name: str, part: str, theirs: Cost, ours: Cost, flags: argparse.Namespace) -> None:
    cells = [
        name,
        part,
        f"{theirs.seconds:.1f}",
        f"{ours.seconds:.1f}",
        f"{theirs.seconds / ours.seconds:.2f}",
        f"{theirs.flops / ours.flops:.2f}",
        f"{theirs.flops_at_8b / ours.flops_at_8b:.2f}",
        f"{ours.flops_at_8b / 1e12:.0f}",
        f"{theirs.peak_mib:.0f}",
        f"{ours.peak_mib:.0f}",
    ]
    row = f"| {' | '.join(cells)} |"
    if flags.device == "cuda":
        tflops_per_second = ours.flops / ours.seconds / 1e12
        row += f" {tflops_per_second / flags.peak_tflops:.0%} of peak"
    print(row, flush=True)


def versus(pair: tuple, unit: float, digits: int) -> str:
    """Two figures and their ratio, as table cells. It is here for programs that import it."""
    theirs, ours = pair
    return f"{theirs / unit:.{digits}f}, {ours / unit:.{digits}f} | {theirs / ours:.2f}"


def typical(results: list | None, part: str) -> Cost:
    """The median of each figure over the repeats."""
    if not results:
        return Cost(math.nan, math.nan, math.nan, math.nan)
    costs = [result[part] for result in results]
    return Cost._make(median(figures) for figures in zip(*costs))


def project(flags: argparse.Namespace) -> None:
    """Scale one round up to each of the paper's runs, with its validations and its two tests."""
    if flags.device == "cuda":
        print("\nHours on this GPU, from the times measured on it:\n")
    else:
        print(f"\nHours by arithmetic, if a GPU sustains half of {flags.peak_tflops} TFLOP/s:\n")
    print("| Task | Sampler | Rounds | Validation | Tests | In all | Validation's share |")
    print("|" + "---|" * 7)

    for name, (rounds, prompt, answer) in PAPER.items():
        exact = in_new_process(Case(prompt, answer), True, flags)
        cached = in_new_process(Case(prompt, answer, cache=True), True, flags)

        # Evaluation is an exact rollout of one completion for each problem.
        a_problem = hours_of(exact["rollout"], flags) / (flags.prompts * spg.Settings.group_size)
        validations = math.ceil(rounds / spg.Settings.eval_every)
        validation = validations * VALIDATION_PROBLEMS * a_problem
        tests = 2 * TEST_PROBLEMS[name] * a_problem

        for sampler, costs in [("exact", exact), ("`--cache`", cached)]:
            a_round = hours_of(costs["round"], flags) / flags.prompts * spg.Settings.prompts
            parts = [rounds * a_round, validation, tests]
            cells = " | ".join(f"{hours:.1f}" for hours in [*parts, sum(parts)])
            print(f"| {name} | {sampler} | {cells} | {validation / sum(parts):.0%} |", flush=True)


def hours_of(cost: Cost, flags: argparse.Namespace) -> float:
    if flags.device == "cuda":
        return cost.seconds / 3600
    return cost.flops_at_8b / (flags.peak_tflops * 1e12 / 2) / 3600


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    is_cuda = torch.cuda.is_available()
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.set_defaults(device="cuda" if is_cuda else "cpu")

    def add_count(flag: str, default: int, help: str) -> None:
        parser.add_argument(flag, type=count, default=default, help=f"{help} [%(default)s]")

    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="[all]")
    add_count("--width", REAL_WIDTH if is_cuda else 128, "the model's: 32, 64 or a multiple of 128")
    add_count("--layers", REAL_LAYERS if is_cuda else 4, "the model's")
    add_count("--prompts", 4 if is_cuda else 1, "in the round, with 6 completions each")
    add_count("--repeats", 1, "of each side, taking turns; the median is shown")
    add_count("--batch-tokens", 0, "per backward pass, in place of what the GPU would get")
    parser.add_argument(
        "--gpu",
        type=int,
        choices=CARDS,
        default=DEFAULT_CARD,
        help="without CUDA, use the batches of a GPU of this many GB [%(default)s]",
    )
    add_count("--peak-tflops", 989, "the GPU's dense bf16 peak; the default is an H100 SXM's")
    parser.add_argument("--ours-only", action="store_true", help="skip the baseline")
    parser.add_argument("--project", action="store_true", default=is_cuda, help="project the hours")
    return parser.parse_args(argv)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv)
    has_whole_heads = flags.width % 128 == 0 or flags.width in (32, 64)
    has_tokens_enough = flags.width * flags.layers >= 288  # for the prompts' 256
    if not (has_whole_heads and has_tokens_enough):
        sys.exit(
            "error: --width must be 32, 64 or a multiple of 128, and times --layers at least 288"
        )

    device = f"{torch.get_num_threads()} CPU thread(s)"
    if flags.device == "cuda":
        device = torch.cuda.get_device_name()
    size = f"Width {flags.width}, {flags.layers} layers"
    print(f"{size}, {flags.prompts} x 6 completions, on {device}\n")

    compare(flags)
    if flags.project:
        project(flags)


if __name__ == "__main__":
    main()
