"""--check: find out in a few minutes whether a run will fit, learn, and end in good time.

Its updates have a learning rate of 0, and it writes no file.
"""

import math
import shutil
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from spg import RANKS, Completion, Rollout, Trainer, draw_problems, gather, in_groups, mean_figure
from spg_support.console import excerpt, say
from spg_support.errors import InputError
from spg_support.model.gpu import GIB, free_bytes
from spg_support.run.command import ways_to_save_memory
from spg_support.run.folder import nearest_existing
from spg_support.run.history import that_fit
from spg_support.task import Problem, Splits

GROUPS = 8  # that each rank samples: a trade between the check's time and its certainty
TEST_PROBLEMS = 8  # that each rank answers, to time an evaluation


@dataclass
class Seconds:
    """How long one rank takes."""

    rollout: float  # to sample and grade one group
    update: float  # for one group's share of an update
    evaluation: float  # to answer and grade one problem


def check(trainer: Trainer, problems: list[Problem], data: Splits) -> dict[str, Any]:
    """Try each kind of work that the run will do, and report. Returns the same figures."""
    s = trainer.settings
    trainer.settings = replace(s, out="")  # A loss may keep files in the run's folder.
    room = room_on_gpu(trainer)

    # The run's first groups, exactly as it will sample them.
    groups = min(GROUPS, math.ceil(s.prompts / RANKS))
    drawn = draw_problems(problems, groups * RANKS, s.seed, round=1)
    say(f"\nSampling {len(drawn)} groups...")
    began = time.perf_counter()
    rollouts = trainer.roll_out(drawn, round=1)
    for rollout in rollouts:
        rollout.reward, _ = trainer.task.grade(rollout.problem, rollout.text)
    rollout_seconds = time.perf_counter() - began
    share_with_signal = report_signal(in_groups(rollouts, s.group_size))

    # An update on them. The first one also makes the optimiser's state, so we time the second.
    say("\nTrying an update, an evaluation, and the largest batches...")
    batch = [Completion(r.prompt, r.tokens, forced_advantage(r.index), r.index) for r in rollouts]
    try_update(trainer, batch[:2])
    update_seconds = try_update(trainer, batch)

    tested = data.test[: TEST_PROBLEMS * RANKS]
    began = time.perf_counter()
    trainer.evaluate(tested, "timing a test")
    evaluation_seconds = (time.perf_counter() - began) / math.ceil(len(tested) / RANKS)

    try_worst_case(trainer, [*problems, *data.validation, *data.test], data)
    trainer.settings = s

    seconds = Seconds(rollout_seconds / groups, update_seconds / groups, evaluation_seconds)
    figures: dict[str, Any] = {"share_with_signal": share_with_signal}
    figures["peak_gib"] = report_memory(trainer, room)
    figures["hours"] = report_hours(trainer, data, seconds)
    figures["disk_gib"] = report_disk(trainer)
    say(verdict(share_with_signal))
    return figures


def forced_advantage(index: int) -> float:
    """Never 0, so that no completion is skipped, and of both signs, so that both bounds run."""
    return -1.0 if index % 2 else 1.0


def try_update(trainer: Trainer, batch: list[Completion]) -> float:
    """Returns the seconds that it took."""
    began = time.perf_counter()
    figures = trainer.update(batch, round=1, number=0, lr=0.0)
    if mean_figure(figures, "grad_norm") is None:
        raise InputError("--check: an update's loss or gradient is not finite")
    return time.perf_counter() - began


def try_worst_case(trainer: Trainer, problems: list[Problem], data: Splits) -> None:
    """Run the fullest batches that the run can meet, made of its longest prompt."""
    s = trainer.settings
    prompt = longest_prompt(trainer, problems)
    width = len(prompt) + s.gen_length
    per_round = math.ceil(s.prompts / RANKS) * s.group_size
    per_test = math.ceil(max(len(data.test), len(data.validation)) / RANKS)

    # Memory peaks in a block's first two steps, so the sampler can skip the others.
    rows = min(max(s.rollout_tokens // width, 1), max(per_round, per_test))
    trainer.settings = replace(s, denoise_steps=2 * s.gen_length // s.block_length)
    list(trainer.complete([prompt] * rows, list(range(rows)), greedy=False))
    trainer.settings = s

    # An update is dearest when every completion runs to its full length. Any tokens will do.
    rows = min(max(s.batch_tokens // (s.copies * width), 1), per_round)
    tokens = (prompt * s.gen_length)[: s.gen_length]
    try_update(trainer, [Completion(prompt, tokens, forced_advantage(i), i) for i in range(rows)])
    say(f"The largest batches ran, with the longest prompt: {len(prompt)} tokens.")


def longest_prompt(trainer: Trainer, problems: list[Problem]) -> list[int]:
    """Tokenising them all would take long, so only the few hundred longest texts compete."""
    texts = [trainer.task.prompt(problem) for problem in that_fit(trainer, problems)]
    texts.sort(key=lambda text: len(text.encode(errors="replace")))
    return max((trainer.encode(text) for text in texts[-300:]), key=len)


# ---- The report ----


def report_signal(groups: list[list[Rollout]]) -> float:
    """Show a group, with signal if any has. Returns the share of groups whose rewards differ."""
    has_signal = [len({rollout.reward for rollout in group}) > 1 for group in groups]

    shown = groups[has_signal.index(True)] if any(has_signal) else groups[0]
    say(f"\nOne group, for {excerpt(str(shown[0].problem))}")
    for rollout in shown:
        say(f"  reward {rollout.reward:5.2f}  {excerpt(rollout.text)}")

    has_signal = gather(has_signal)
    share = sum(has_signal) / len(has_signal)
    say(f"Groups with signal, whose rewards differ: {share:.0%} of {len(has_signal)}")
    return share


def room_on_gpu(trainer: Trainer) -> float | None:
    """The GiB that the run can have: those that it holds, and those that are free."""
    device = next(trainer.model.parameters()).device
    if device.type != "cuda":
        return None
    return (torch.cuda.memory_reserved(device) + free_bytes(device)) / GIB


def report_memory(trainer: Trainer, room: float | None) -> float | None:
    if room is not None:
        peak = torch.cuda.max_memory_reserved(next(trainer.model.parameters()).device) / GIB
        peak, room = max(gather([(peak, room)]), key=lambda rank: rank[0] - rank[1])  # the fullest
        say(f"\nPeak memory: {peak:.1f} GiB of the {room:.1f} that were free on the GPU")

        # Windows and WSL do not fail when the GPU is full. They use the far slower RAM.
        if peak > room:
            advice = ways_to_save_memory(trainer.settings)
            raise InputError(f"--check: the run spills out of the GPU's memory; {advice}")
        return peak
    if sys.platform == "win32":
        say("\nPeak memory: not measured on a CPU under Windows")
        return None

    import resource  # Windows has none.

    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB
    say(f"\nPeak memory: {peak:.1f} GiB")
    return peak


def report_hours(trainer: Trainer, data: Splits, seconds: Seconds) -> dict[str, float]:
    """Scale the measured times up to the whole run. It goes as fast as its busiest rank."""
    s = trainer.settings
    groups = math.ceil(s.prompts / RANKS)
    a_round = groups * (seconds.rollout + s.updates * seconds.update)
    a_validation = math.ceil(len(data.validation) / RANKS) * seconds.evaluation
    a_test = math.ceil(len(data.test) / RANKS) * seconds.evaluation
    validations = math.ceil(s.rounds / s.eval_every) if s.eval_every else 1

    hours = {
        "rounds": s.rounds * a_round / 3600,
        "validation": validations * a_validation / 3600,
        "tests": 2 * a_test / 3600,
    }
    say(f"Projected time: {sum(hours.values()):.3g} hours, if answers stay as long as they are")
    say(f"  {s.rounds} rounds: {duration(hours['rounds'])}")
    say(f"  {validations} validation(s): {duration(hours['validation'])}")
    say(f"  2 tests: {duration(hours['tests'])}")
    return hours


def duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:.1f} hours"
    return f"{hours * 60:.1f} minutes"


def report_disk(trainer: Trainer) -> float:
    weights = sum(weight.nbytes for weight in trainer.weights.values())
    states = trainer.optimizer.state.values()
    optimizer = sum(tensor.nbytes for state in states for tensor in state.values())

    # A checkpoint has the latest weights and the best, and is written beside its predecessor.
    checkpoint = 2 * weights + optimizer
    adapter = weights if hasattr(trainer.model, "lora") else 0
    needed = (2 * checkpoint + adapter) / GIB

    free = shutil.disk_usage(nearest_existing(Path(trainer.settings.out))).free / GIB
    say(f"Projected disk: {needed:.3g} GiB at most for the weights, with {free:.0f} GiB free")
    if free < needed:
        say("Warning: that does not fit. Choose another --out.")
    return needed


def verdict(share_with_signal: float) -> str:
    if share_with_signal == 0:
        return (
            "\nWarning: no group had signal, so this run is likely to learn nothing. Read the group"
            " above: a higher --temperature, a longer --gen-length or other problems may help."
        )
    return "\nThe check passed. Run the same command without --check to train."
