"""Whether a run is going to work (--check), and whether it is working.

--check makes its updates with a learning rate of 0, and writes no file.
"""

from __future__ import annotations

import math
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

import torch
from tqdm import tqdm

from spg_support.data import Splits
from spg_support.failures import ways_to_save_memory
from spg_support.gpu import GIB
from spg_support.muon import Muon
from spg_support.ranks import RANK, RANKS
from spg_support.show import excerpt, groups_of, say

if TYPE_CHECKING:
    from spg import Completion, Settings, Trainer

GROUPS = 8  # that each rank samples: a trade between the check's time and its certainty
TEST_PROBLEMS = 8  # that each rank answers, to time a test
PATIENCE = 5  # rounds of nothing but non-finite updates, after which a run stops
SILENCE = 10  # rounds with no signal, after which a run says so


def those_that_fit(trainer: Trainer, problems: list[dict]) -> list[dict]:
    """The problems whose prompts leave room for a completion."""
    # Tokenising is slow and seldom needed: a token holds at least a byte, and a template adds
    # under 200.
    safe_bytes = trainer.model.context - trainer.settings.gen_length - 200
    fitting = []
    for problem in problems:
        is_short = len(trainer.task.prompt(problem).encode(errors="replace")) <= safe_bytes
        if is_short or trainer.fits(trainer.begin(problem, index=0)):
            fitting.append(problem)
    return fitting


def usable_problems(s: Settings, trainer: Trainer, data: Splits) -> list[dict]:
    """The problems to train on. This refuses a model that the settings do not suit."""
    if data.train:
        trainer.check_trainable()
    problems = those_that_fit(trainer, data.train)
    if data.train and not problems:
        raise ValueError(f"no training prompt leaves room for --gen-length {s.gen_length}")
    if isinstance(trainer.optimizer, Muon) and not (trainer.optimizer.stacks or s.resume):
        raise ValueError("--muon needs a model with `blocks` to train: pass --no-muon")
    return problems


# ---- While it runs ----


def is_cut_off(trainer: Trainer, completion: Completion) -> bool:
    return trainer.model.eos_id not in completion.tokens


def why_no_signal(trainer: Trainer) -> str:
    """The likely reason why every group of the latest round had equal rewards."""
    if all(is_cut_off(trainer, c) and not c.is_correct for c in trainer.rollouts):
        return f"every answer was cut off at --gen-length {trainer.settings.gen_length}"
    reward = fmean(c.reward for c in trainer.rollouts)
    return f"with a mean reward of {reward:.2f}, the task is either mastered or out of reach"


def check_health(trainer: Trainer, rows: list[dict[str, Any]]) -> None:
    """Speak up about the latest of these rounds, or stop a run that cannot recover."""
    skipped = rows[-1]["skipped_updates"]
    if skipped:
        say(f"Round {len(rows)}: skipped {skipped} update(s) with a non-finite loss or gradient.")
    skipped_lately = sum(row["skipped_updates"] for row in rows[-PATIENCE:])
    if skipped_lately == PATIENCE * trainer.settings.updates:
        advice = "start a new run with a lower --lr"
        raise ValueError(f"every update of the last {PATIENCE} rounds was non-finite; {advice}")

    # A round of LLaDA takes minutes, so a run that begins without signal hears of it at once.
    silent = len(list(takewhile(lambda row: row["no_signal"] == 1, reversed(rows))))
    if silent == SILENCE or silent == len(rows) == 1:
        say(f"Warning: the last {silent} round(s) had no signal: {why_no_signal(trainer)}.")


# ---- Before it runs ----


@contextmanager
def counting_passes(trainer: Trainer, work: str) -> Iterator[None]:
    """One batch of LLaDA's takes minutes, so we show each pass of the model."""
    bar = tqdm(desc=work, unit=" passes", disable=RANK > 0, leave=False, mininterval=1)

    def count(*_: object) -> None:
        bar.update()

    with bar, cast(torch.nn.Module, trainer.model).register_forward_pre_hook(count):
        yield


def try_update(trainer: Trainer, batch: list[Completion]) -> float:
    """Returns the seconds that it took. No advantage is 0, so that no completion is skipped."""
    batch = [replace(c, advantage=-1.0 if i % 2 else 1.0) for i, c in enumerate(batch)]
    began = time.perf_counter()
    figures = dict(trainer.update(batch, round=1, number=0, lr=0.0))
    if math.isnan(figures["grad_norm"][0]):
        raise ValueError("--check: an update's loss or gradient is not finite")
    return time.perf_counter() - began


def try_fullest_batches(trainer: Trainer, asked: Completion, data: Splits) -> None:
    """Run the fullest batches that the run could make of this completion's prompt."""
    s = trainer.settings
    width = len(asked.prompt) + s.gen_length
    per_round = math.ceil(s.prompts / RANKS) * s.group_size
    per_test = math.ceil(max(len(data.test), len(data.validation)) / RANKS)

    # Memory peaks in a block's first two steps, so the sampler can skip the others.
    rows = min(max(s.rollout_tokens // width, 1), max(per_round, per_test))
    trainer.settings = replace(s, denoise_steps=2 * s.gen_length // s.block_length)
    trainer.write([asked] * rows, seeds=list(range(rows)), is_test=False)
    trainer.settings = s

    # An update is dearest when every completion runs to its full length. Any tokens will do.
    rows = min(max(s.batch_tokens // (s.copies * width), 1), per_round)
    tokens = (asked.prompt * s.gen_length)[: s.gen_length]
    try_update(trainer, [replace(asked, tokens=tokens, index=i) for i in range(rows)])


def try_extremes(trainer: Trainer, problems: list[dict], data: Splits) -> None:
    """Long prompts make wide batches. But more short ones fit in a batch, and so more logits."""
    fitting = those_that_fit(trainer, [*problems, *data.validation, *data.test])

    # Tokenising them all would take long, so only a few hundred texts compete at each end.
    fitting.sort(key=lambda problem: len(trainer.task.prompt(problem).encode(errors="replace")))
    asked = [trainer.begin(problem, index=0) for problem in fitting[:300] + fitting[-300:]]
    asked.sort(key=lambda completion: len(completion.prompt))

    try_fullest_batches(trainer, asked[0], data)
    try_fullest_batches(trainer, asked[-1], data)
    lengths = f"{len(asked[0].prompt)} and {len(asked[-1].prompt)}"
    say(f"The fullest batches ran, with the shortest and longest prompts: {lengths} tokens.")


def report_rollouts(trainer: Trainer) -> dict[str, float]:
    """Show a group, with signal if any has, and sum up the others."""
    groups = groups_of(trainer)
    with_signal = [group for group in groups if len({c.reward for c in group}) > 1]

    shown = (with_signal or groups)[0]
    say(f"\nOne group, for {excerpt(str(shown[0].problem))}")
    for completion in shown:
        say(f"  reward {completion.reward:5.2f}  {excerpt(completion.text)}")

    answers = trainer.rollouts
    reward = fmean(c.reward for c in answers)
    correct = fmean(c.is_correct for c in answers)
    cut_off = fmean(is_cut_off(trainer, c) for c in answers)
    signal = len(with_signal) / len(groups)
    say(f"Mean reward: {reward:.2f}")
    say(f"Answers that are correct: {correct:.0%} of {len(answers)}")
    say(f"Answers that are cut off at --gen-length {trainer.settings.gen_length}: {cut_off:.0%}")
    say(f"Groups with signal, whose rewards differ: {signal:.0%} of {len(groups)}\n")
    shares = {"share_correct": correct, "share_cut_off": cut_off, "share_with_signal": signal}
    return {"reward": reward} | shares


def report_memory(s: Settings, room: float | None, gather: Callable[[list], list]) -> float | None:
    """`room` is the GiB that the run could have on its GPU, if it has one."""
    if room is not None:
        peak = torch.cuda.max_memory_reserved() / GIB
        peak, room = max(gather([(peak, room)]), key=lambda rank: rank[0] - rank[1])  # the fullest
        say(f"Peak memory: {peak:.1f} GiB of the {room:.1f} that were free on the GPU")

        # Windows and WSL do not fail when the GPU is full. They use the far slower RAM.
        if peak > room:
            advice = ways_to_save_memory(s)
            raise ValueError(f"--check: the run spills out of the GPU's memory; {advice}")
        return peak
    if sys.platform == "win32":
        return None
    import resource  # Windows has none.

    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB
    say(f"Peak memory: {peak:.1f} GiB")
    return peak


def report_hours(s: Settings, data: Splits, a_group: float, a_problem: float) -> dict[str, float]:
    """Scale up the seconds for one group of a round, and for one problem of a test."""
    validations = math.ceil(s.rounds / s.eval_every) if s.eval_every else 1
    seconds = {  # A run goes as fast as its busiest rank. The start is validated too.
        "rounds": s.rounds * math.ceil(s.prompts / RANKS) * a_group,
        "validation": (validations + 1) * math.ceil(len(data.validation) / RANKS) * a_problem,
        "tests": 2 * math.ceil(len(data.test) / RANKS) * a_problem,
    }
    hours = {part: seconds[part] / 3600 for part in seconds}
    parts = ", ".join(f"{part} {hours[part]:.3g}" for part in hours)
    say(f"Projected hours, if answers stay this long: {sum(hours.values()):.3g} ({parts})")
    return hours


def report_disk(trainer: Trainer, folder: str) -> float:
    weights = sum(weight.nbytes for weight in trainer.weights.values())
    states = trainer.optimizer.state.values()
    optimizer = sum(tensor.nbytes for state in states for tensor in state.values())

    # A checkpoint has the latest weights and the best, and is written beside its predecessor.
    # So is the adapter, or the tiny model's first weights.
    needed = 2 * (3 * weights + optimizer) / GIB

    out = Path(folder).absolute()
    nearest = next(path for path in [out, *out.parents] if path.exists())
    free = shutil.disk_usage(nearest).free / GIB
    say(f"Projected disk: {needed:.3g} GiB for the weights, with {free:.0f} GiB free")
    if free < needed:
        raise ValueError("--check: the weights would not fit on the disk; choose another --out")
    return needed


def check(
    s: Settings,
    trainer: Trainer,
    problems: list[dict],
    data: Splits,
    gather: Callable[[list], list],
) -> dict[str, Any]:
    """Try each kind of work that the run will do, and report. Returns the same figures."""
    room = None
    if next(trainer.model.parameters()).is_cuda:
        room = (torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]) / GIB

    # The run's first groups, exactly as it will sample them: a short round with no updates.
    groups = min(GROUPS, math.ceil(s.prompts / RANKS))
    trainer.settings = replace(s, rounds=1, prompts=groups * RANKS, updates=0)
    with counting_passes(trainer, f"sampling {groups * RANKS} groups"):
        (metrics,) = trainer.learn(problems)
    figures: dict[str, Any] = report_rollouts(trainer)

    # An update on them. The first one also makes the optimiser's state, so we time the second.
    trainer.settings = replace(s, out="")  # A loss may keep files in the run's folder.
    batch = trainer.rollouts[RANK::RANKS]
    with counting_passes(trainer, "timing an update"):
        try_update(trainer, batch[:2])
        a_group = (metrics["seconds"] + s.updates * try_update(trainer, batch)) / groups

    tested = data.test[: TEST_PROBLEMS * RANKS]
    began = time.perf_counter()
    with counting_passes(trainer, "timing a test"):
        trainer.evaluate(tested, "test")
    a_problem = (time.perf_counter() - began) / math.ceil(len(tested) / RANKS)

    with counting_passes(trainer, "trying the fullest batches"):
        try_extremes(trainer, problems, data)
    trainer.settings = s

    figures["peak_gib"] = report_memory(s, room, gather)
    figures["hours"] = report_hours(s, data, a_group, a_problem)
    figures["disk_gib"] = report_disk(trainer, s.out)
    if figures["share_with_signal"]:
        say("\nThe check passed. Run the same command without --check to train.")
    else:
        say(f"\nWarning: no group had signal, so it may learn nothing: {why_no_signal(trainer)}.")
    return figures
