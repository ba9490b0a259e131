"""What surrounds a run: its device, its ranks, and a folder that no other run may touch."""

from __future__ import annotations

import itertools
import os
import shlex
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from spg_support import failures, gpu
from spg_support.checkpoint import CHECKPOINT
from spg_support.ranks import LOCAL_RANK, RANK, RANKS
from spg_support.show import say
from spg_support.stored import read_state

if TYPE_CHECKING:
    from spg import Settings

LOCK = ".lock"
TEST_FILES = ("generations_before.jsonl", "generations.jsonl", "summary.json")
RUN_FILES = (CHECKPOINT, "metrics.jsonl", "completions", "adapter", *TEST_FILES)

# How long a rank waits for the others. If one hangs, all the GPUs idle that long.
PATIENCE = timedelta(hours=1)
PATIENCE_FOR_A_DOWNLOAD = timedelta(hours=6)

RUN_NUMBERS = itertools.count(1)  # One program may start several runs within a second.
GENERATOR_LOCK = threading.Lock()


def wait_for_all(group: dist.ProcessGroup | None = None) -> None:
    """No rank goes on until all have come. Unlike `dist.barrier`, this need not guess a GPU."""
    if RANKS > 1:
        dist.all_gather_object([None] * RANKS, None, group)


@contextmanager
def first_rank_first() -> Iterator[None]:
    """Where a cluster's file locks do not work, ranks that download at once corrupt the cache."""
    if RANKS == 1:
        yield
        return

    # Only this group is so patient. It connects on its first use, which must not wait as long.
    group = dist.new_group(timeout=PATIENCE_FOR_A_DOWNLOAD)
    wait_for_all(group)
    if RANK == 0:
        yield
    wait_for_all(group)
    dist.destroy_process_group(group)
    if RANK > 0:
        yield


def claim_buffers(weights: dict[str, torch.nn.Parameter]) -> None:
    """Add up gradients of zero over the ranks, as an update would.

    NCCL takes its buffers when it first does so. Later, torch's cache may have filled the GPU.
    """
    if RANKS > 1:
        for weight in weights.values():
            dist.all_reduce(torch.zeros_like(weight))


@contextmanager
def connected(device: str) -> Iterator[None]:
    """Connect to the other ranks for a while, unless the caller has done so already."""
    if RANKS == 1 or dist.is_initialized():
        yield
        return

    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=PATIENCE)
    yield
    # We do not get here after a failure, when parting could wait for ever on the other ranks.
    dist.destroy_process_group()


def take_device(s: Settings, has_own_model: bool) -> str:
    device = gpu.device_for(s, has_own_model)
    if device == "cuda":
        try:
            torch.cuda.set_device(LOCAL_RANK)
            torch.cuda.mem_get_info()  # This starts CUDA, which itself needs some memory.
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"GPU {LOCAL_RANK} is busy or absent: {cause}") from error
        if not has_own_model and not gpu.has_bf16():
            raise ValueError(f"--model {s.model} needs bf16, which this GPU lacks; try --tiny")
    return device


def refuse_if_used(s: Settings) -> None:
    """A new run overwrites nothing, but what a run left that failed before its first test."""
    folder = Path(s.out)
    if s.from_run and Path(s.from_run).resolve() == folder.resolve():
        raise ValueError(f"--from-run {s.from_run} is also --out: choose another folder")

    names = [*RUN_FILES]
    advice = "choose another folder"
    if (folder / CHECKPOINT).exists():
        if s.eval_only:
            advice = f"to test its run, pass --from-run {s.out} in place of --out"
        elif read_state(folder, "--out").before:
            advice = "add --resume, or choose another folder"
        else:
            names.remove(CHECKPOINT)

    # Taking the lock would empty a file of that name.
    if (folder / LOCK).is_file() and (folder / LOCK).stat().st_size:
        names.append(LOCK)
    for name in names:
        if os.path.lexists(folder / name):
            raise ValueError(f"--out {s.out} already holds {name}: {advice}")


def new_folder(task_name: str) -> str:
    """A name under runs/, on which all ranks agree."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(RUN_NUMBERS)}"
    names = [f"runs/{task_name}-{stamp}"]
    if RANKS > 1:
        dist.broadcast_object_list(names, src=0)
    return names[0]


def how_to_go_on(folder: Path) -> str:
    moment = read_state(folder, "--out").moment()
    resume = shlex.join(["--out", str(folder), "--resume"])
    return f"To take the run up from {moment}, run the same command with {resume}"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock when its holder dies, even of kill -9."""
    new_folders = [path for path in [folder, *folder.parents] if not path.exists()]
    lock = FileLock(folder / LOCK, fallback_to_soft=False)  # A soft lock could outlive its run.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"--out {folder} is in use by a run that is still going") from None
    except OSError as error:
        if error.filename:
            raise ValueError(f"--out {folder} is not a folder that we can write: {error}") from None
        say(f"Warning: {folder} cannot be locked ({error}). Start no second run there.")

    try:
        yield
    except KeyboardInterrupt as stop:
        if not (folder / CHECKPOINT).exists():
            raise
        raise KeyboardInterrupt(how_to_go_on(folder)) from stop
    finally:
        # A run that fails before it has written anything should leave nothing behind.
        with suppress(OSError):  # A folder above may be in use, and Windows keeps open files.
            if set(os.listdir(folder)) <= {LOCK}:
                (folder / LOCK).unlink(missing_ok=True)
                for path in new_folders:
                    path.rmdir()
        lock.release()


@contextmanager
def launched(s: Settings, task_name: str, has_own_model: bool) -> Iterator[tuple[Settings, str]]:
    """Hold a run's folder. Yields its settings, which now name one, and its device."""
    device = take_device(s, has_own_model)

    with ExitStack() as stack:
        stack.enter_context(connected(device))

        # More threads gain the tiny model little, and on a busy machine they wait for each other.
        if s.tiny and not os.getenv("OMP_NUM_THREADS"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

        s = replace(s, out=s.out or new_folder(task_name))
        stack.enter_context(failures.naming(s))

        # Only the first rank writes. If it is refused here, torchrun stops the others.
        if RANK == 0 and not s.ask:
            if not s.resume:
                refuse_if_used(s)
            if not s.check:
                stack.enter_context(locked(Path(s.out)))
        wait_for_all()
        yield s, device


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New weights come from torch's one global generator, so runs in threads take turns at it."""
    with GENERATOR_LOCK:
        torch.manual_seed(seed)
        yield
