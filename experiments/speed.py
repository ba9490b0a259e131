"""Time one training round of spg.py beside a baseline that works as the paper's own code does.

    python -m experiments.speed

Both sides get the same random LLaDA with LoRA, prompts, batch sizes and settings: 256 tokens, 128 steps, blocks of 32,
g = 6, mu = 4, m = 2. With CUDA the model has its real size, in bf16. On a CPU it is scaled down, with the vocabulary
cut so that the head keeps its 7% of the matrix products. Each measurement runs in a fresh process.
"""

import argparse
import math
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from random import Random
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import spg
from tasks import Splits, Task

EOS, MASK = 0, 1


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
PAPER = {"gsm8k": (1500, 200, 176), "math": (1000, 200, 229), "countdown": (1500, 200, 78), "sudoku": (625, 1200, 239)}

# ---- The baseline: every step over the whole sequence, logits and softmax everywhere, every completion scored. ----


@torch.no_grad()
def baseline_generate(model: spg.Model, prompts: list[list[int]], s: spg.Settings) -> Tensor:
    x, is_real = spg.pad(model, prompts, [[]] * len(prompts), s.gen_length)
    B, first, steps = s.block_length, x.shape[1] - s.gen_length, s.denoise_steps * s.block_length // s.gen_length
    for start in range(first, x.shape[1], B):
        for step in range(steps):
            logp = model(x, is_real).float().log_softmax(-1)[:, start : start + B]
            # It is spared the original's noise on every position and its loop over rows: it draws as we do.
            tokens, confidence = spg.draw(logp, s.temperature, torch.rand(len(x), B, device=x.device), model.mask_id)
            block = x[:, start : start + B]
            kept = confidence.where(block == model.mask_id, -math.inf).topk(B // steps + (step < B % steps)).indices
            block.scatter_(1, kept, tokens.gather(1, kept))
    return x[:, first:]


class Everywhere(torch.nn.Module):
    """Computes logits and a softmax at every position, and only then picks out those that were asked for."""

    def __init__(self, model: spg.Model) -> None:
        super().__init__()
        self.model, self.mask_id, self.eos_id = model, model.mask_id, model.eos_id

    def forward(self, ids: Tensor, is_real: Tensor, at: Any) -> Tensor:
        return self.model(ids, is_real).float().log_softmax(-1)[at]


def baseline_loss(model: spg.Model, batch: list[spg.Completion], update: spg.Update) -> spg.LossValue:
    logp, is_masked, is_valid = spg.masked_logp(Everywhere(model), batch, update, spg.block_masks)
    advantages, s = logp.new_tensor([c.advantage for c in batch]), update.settings
    loss = spg.sandwich_loss(logp, is_masked, is_valid, advantages, s.beta, s.omega)
    return loss * is_valid.sum() / update.total_tokens, {}


# ---- The model, and what is measured ----


def random_llada(width: int, layers: int, device: str) -> spg.Network:
    V = round(126464 * width / 4096 * layers / 32)  # LLaDA's head, in proportion to the blocks
    config = dict(d_model=width, n_layers=layers, n_heads=max(width // 128, 1), mlp_hidden_size=3 * width)
    more = dict(embedding_size=V, eos_token_id=EOS, mask_token_id=MASK, max_sequence_length=4096)
    with torch.device("meta"):
        model = spg.Network(config | more | {"rms_norm_eps": 1e-5, "rope_theta": 5e5})
    model = model.to(torch.bfloat16 if device == "cuda" else torch.float32).to_empty(device=device)
    for p in model.requires_grad_(False).parameters():
        p.normal_(0, 0.02) if p.ndim == 2 else p.fill_(1)
    spg.add_lora(model, max(width // 32, 1), max(width // 64, 1))
    return model


def script_eos(model: spg.Model, first: int) -> None:
    """Random weights never choose when to stop. So make each row write EOS from the place named by its first token."""

    def steer(_: Any, inputs: tuple, logits: Tensor) -> None:
        if not torch.is_grad_enabled():
            ids, at = inputs[0], inputs[2] if len(inputs) > 2 else ...
            has_ended = torch.arange(ids.shape[1], device=ids.device) - first >= ids[:, :1]
            logits[..., EOS] = torch.where(has_ended[at], 50.0, -50.0)

    model.register_forward_hook(steer)


def peak_memory(device: str) -> float:
    """MiB at most since the last call: CUDA's allocations, or the process's resident memory (on Linux only)."""
    if device == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() / 2**20
        torch.cuda.reset_peak_memory_stats()
        return peak
    try:
        with open("/proc/self/status") as status, open("/proc/self/clear_refs", "w") as reset:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
            reset.write("5")
        return peak
    except OSError:
        return math.nan


def note_passes(model: spg.Model) -> list[tuple]:
    """From now on, list the shape of each forward pass: (n, T, positions scored, is cached, has a backward pass)."""
    passes = []

    def note(_: Any, inputs: tuple) -> None:
        ids, at, store = inputs[0], inputs[2] if inputs[2:] else None, inputs[3] if inputs[3:] else {}
        scored = ids.numel() if at is None else at[1].numel()
        passes.append((*ids.shape, scored, model.blocks[0] in store, torch.is_grad_enabled()))

    model.register_forward_pre_hook(note)
    return passes


def count_flops(passes: list[tuple], width: int, layers: int, recompute: bool) -> float:
    """Replay the passes through a model of any size that holds no data, with like passes joined into one.

    This keeps the counter out of the timing. It also makes it see attention, which it misses in the CPU's fused kernel.
    """
    model, total = random_llada(width, layers, "meta"), 0
    model.recompute = recompute
    for T, is_cached, has_gradient in {p[1:2] + p[3:] for p in passes}:
        alike = [p for p in passes if p[1:2] + p[3:] == (T, is_cached, has_gradient)]
        ids = torch.ones(n := sum(p[0] for p in alike), T, dtype=torch.long, device="meta")
        at = (ids.new_zeros(sum(p[2] for p in alike)),) * 2
        stored = model.wte.weight.new_zeros(n, width // model.head_width, T, model.head_width)
        store: dict = {block: (stored, stored) for block in model.blocks}
        store["block"] = slice(T - 32, T)
        with torch.set_grad_enabled(has_gradient), FlopCounterMode(display=False) as counter:
            logits = model(ids, None, at, store if is_cached else None)
            if has_gradient:
                logits.sum().backward()
        total += counter.get_total_flops()
    return total


def measure(case: Case, is_ours: bool, flags: argparse.Namespace) -> dict[str, tuple]:
    """Run one round. Returns for each part the seconds, FLOPs, FLOPs at LLaDA-8B's size, and peak MiB."""
    torch.manual_seed(0)
    device, rng, g = flags.device, Random(0), 6
    model = random_llada(flags.width, flags.layers, device)
    s = spg.Settings(denoise_steps=128, cache=case.cache, batch_tokens=flags.batch_tokens)
    task = Task("speed", lambda *_: Splits([], [], []), str, lambda *_: 0.0, lambda *_: False)
    trainer = spg.Trainer(task, model, None, s, spg.spg_loss if is_ours else baseline_loss)
    # Answers end evenly within 20 tokens of their mean. Every advantage is nonzero, so no group is skipped.
    ends = [min(case.answer + 8 * (j % g) - 21, 256) if case.answer else 256 for j in range(flags.prompts * g)]
    prompts = [[end, *rng.choices(range(2, 256), k=case.prompt - 1)] for end in ends]
    batch: list[spg.Completion] = []

    def roll_out() -> None:
        for rows in spg.micro_batches([case.prompt + 256] * len(prompts), s.rollout_tokens):
            some = [prompts[i] for i in rows]
            ids = (
                spg.generate(model, some, 256, 128, 32, 0.9, s.cache) if is_ours else baseline_generate(model, some, s)
            )
            for i, tokens in zip(rows, ids.tolist()):
                batch.append(spg.Completion(prompts[i], tokens[: (tokens + [EOS]).index(EOS) + 1], i % 2 - 0.5, i))

    model.recompute = case.recompute
    script_eos(model, case.prompt)
    trainer.update([spg.Completion(prompts[0], [2] * 256, 1.0, 0)], 0, 0, 0.0)  # to warm up the kernels and Adam
    passes, timed = note_passes(model), {}
    for part, work in ("rollout", roll_out), ("update", lambda: [trainer.update(batch, 1, k, s.lr) for k in range(4)]):
        passes.clear()
        peak_memory(device)
        began = time.perf_counter()
        work()
        memory = peak_memory(device)  # With CUDA this also waits for the work to finish.
        timed[part] = time.perf_counter() - began, passes.copy(), memory
    sizes = (flags.width, flags.layers), (4096, 32)
    result = {
        part: (seconds, *(count_flops(seen, D, layers, case.recompute) for D, layers in sizes), peak)
        for part, (seconds, seen, peak) in timed.items()
    }
    *amounts, peaks = zip(*result.values())
    return result | {"round": (*map(sum, amounts), max(peaks))}


def in_new_process(*arguments: Any) -> dict[str, tuple]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def compare(flags: argparse.Namespace) -> None:
    print(
        "| Case | Part | Seconds: baseline, ours | Ratio | TFLOPs | Ratio | At 8B | Ratio | Peak MiB |\n|" + "---|" * 9
    )
    runs: dict[tuple[Case, bool], list] = {}
    sides = {
        name: [(replace(CASES[name], cache=False, recompute=False), False), (CASES[name], True)] for name in flags.cases
    }
    for name, pair in sides.items():
        new = [side for side in pair if side not in runs and (side[1] or not flags.ours_only)]  # Cases share baselines.
        for side in new * flags.repeats:
            runs.setdefault(side, []).append(in_new_process(*side, flags))
        for part in ("rollout", "update", "round"):
            seconds, flops, at_8b, memory = zip(*(typical(runs.get(side), part) for side in pair))
            cells = [name, part, versus(seconds, 1, 1), versus(flops, 1e12, 3), versus(at_8b, 1e12, 0)]
            share = f" {flops[1] / seconds[1] / 1e12 / flags.peak_tflops:.0%} of peak" if flags.device == "cuda" else ""
            print(f"| {' | '.join(cells)} | {memory[0]:.0f}, {memory[1]:.0f} |{share}", flush=True)


def versus(pair: tuple, unit: float, digits: int) -> str:
    return f"{pair[0] / unit:.{digits}f}, {pair[1] / unit:.{digits}f} | {pair[0] / pair[1]:.2f}"


def typical(results: list | None, part: str) -> list[float]:
    return [median(figure) for figure in zip(*(r[part] for r in results))] if results else [math.nan] * 4


def project(flags: argparse.Namespace) -> None:
    print("\nHours for each of the paper's runs on this device, with checkpointing, and without tests or validation:")
    for name, (rounds, prompt, answer) in PAPER.items():
        seconds = [
            in_new_process(Case(prompt, answer, cache, True), True, flags)["round"][0] for cache in (False, True)
        ]
        exact, cached = (time * 16 / flags.prompts * rounds / 3600 for time in seconds)
        print(f"{name}: {exact:.1f} exact, {cached:.1f} with --cache", flush=True)


def main(argv: list[str] | None = None) -> None:
    is_cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="[all]")
    for name, default, help in [
        ("width", 4096 if is_cuda else 128, "the model's; a multiple of 128, or 32 or 64"),
        ("layers", 32 if is_cuda else 4, "the model's"),
        ("prompts", 4 if is_cuda else 1, "in the round, with 6 completions each"),
        ("repeats", 1, "of each side, alternating; the median is shown"),
        ("batch-tokens", 8192, "per backward pass; without checkpointing, 8192 needs an 80 GB GPU"),
        ("peak-tflops", 989, "the GPU's dense bf16 peak; the default is an H100 SXM's"),
    ]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{help} [%(default)s]")
    parser.add_argument("--ours-only", action="store_true", help="skip the baseline")
    parser.add_argument("--project", action="store_true", default=is_cuda, help="project hours [with CUDA]")
    parser.set_defaults(device="cuda" if is_cuda else "cpu")
    flags = parser.parse_args(argv)
    for name in ("width", "layers", "prompts", "repeats", "batch_tokens", "peak_tflops"):
        if getattr(flags, name) < 1:
            sys.exit(f"error: --{name.replace('_', '-')} must be at least 1")
    if flags.width * flags.layers < 288 or (flags.width % 128 and flags.width not in (32, 64)):
        sys.exit("error: --width must be 32, 64 or a multiple of 128, and times --layers at least 288")
    device = torch.cuda.get_device_name() if is_cuda else f"{torch.get_num_threads()} CPU thread(s)"
    print(f"Width {flags.width}, {flags.layers} layers, {flags.prompts} x 6 completions, on {device}\n")
    compare(flags)
    if flags.project:
        project(flags)


if __name__ == "__main__":
    main()
