"""What surrounds a run: its device, its ranks, and a folder that no other run may touch."""

import itertools
import os
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from spg_support import flags, gpu
from spg_support.checkpoint import CHECKPOINT, read_state
from spg_support.show import RANK, say

LOCK = ".lock"
EARLY_FILES = (CHECKPOINT, "generations_before.jsonl")  # before round 1 ends
LATER_FILES = ("metrics.jsonl", "completions", "adapter", "generations.jsonl", "summary.json")

RUN_NUMBERS = itertools.count(1)  # One program may start several runs within a second.
GENERATOR_LOCK = threading.Lock()


def gather(item: Any) -> list:
    """Every rank's item. No rank goes on until all have come."""
    items = [item] * gpu.RANKS
    if gpu.RANKS > 1:
        dist.all_gather_object(items, item)
    return items


@contextmanager
def first_rank_first() -> Iterator[None]:
    """Where a cluster's file locks do not work, ranks that download at once corrupt the cache."""
    if RANK > 0:
        gather(None)
    yield
    if RANK == 0:
        gather(None)


def claim_buffers(weights: dict[str, Any]) -> None:
    """Add up gradients of zero over the ranks, as an update would.

    NCCL takes its buffers when it first does so. Later, torch's cache may have filled the GPU.
    """
    if gpu.RANKS > 1:
        for weight in weights.values():
            dist.all_reduce(torch.zeros_like(weight))


@contextmanager
def connected(device: str) -> Iterator[None]:
    """Connect to the other ranks for a while, unless the caller has done so already."""
    if gpu.RANKS == 1 or dist.is_initialized():
        yield
        return

    # NCCL's own patience, of 10 minutes, is less than a slow download takes.
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(hours=6))
    yield
    # We do not get here after a failure, when parting could wait for ever on the other ranks.
    dist.destroy_process_group()


def take_device(s: Any, has_own_model: bool) -> str:
    unusable = gpu.unusable_gpu()
    if unusable and gpu.RANKS > 1 and not s.tiny:
        raise ValueError(f"{unusable}; to use the CPU, add --tiny or set CUDA_VISIBLE_DEVICES=")
    if unusable:
        say(f"Warning: {unusable}. This run is on the CPU.")

    device = gpu.device_for(s)
    if device == "cuda":
        try:
            torch.cuda.set_device(gpu.LOCAL_RANK)
            torch.cuda.mem_get_info()  # This starts CUDA, which itself needs some memory.
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"GPU {gpu.LOCAL_RANK} is busy or absent: {cause}") from error
        if not has_own_model and not gpu.has_bf16():
            raise ValueError(f"--model {s.model} needs bf16, which this GPU lacks; try --tiny")
    return device


def refuse_if_used(s: Any) -> None:
    """A new run overwrites nothing, but what a run left that failed before its first round."""
    folder = Path(s.out)
    if s.from_run and Path(s.from_run).resolve() == folder.resolve():
        raise ValueError(f"--from-run {s.from_run} is also --out: choose another folder")

    names = [*EARLY_FILES, *LATER_FILES]
    advice = "choose another folder"
    if (folder / CHECKPOINT).exists():
        if s.eval_only:
            advice = f"to test its run, pass --from-run {s.out} in place of --out"
        elif read_state(folder, "--out").metrics or (folder / "metrics.jsonl").exists():
            advice = "add --resume, or choose another folder"
        else:
            names = [*LATER_FILES]

    # Taking the lock would empty a file of that name.
    if (folder / LOCK).is_file() and (folder / LOCK).stat().st_size:
        names.append(LOCK)
    for name in names:
        if os.path.lexists(folder / name):
            raise ValueError(f"--out {s.out} already holds {name}: {advice}")


def can_lock(folder: Path) -> bool:
    """A cluster's file system may have no locks, which filelock cannot tell from a lock in use."""
    if sys.platform == "win32":
        return True
    import fcntl  # Windows has none.

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            say(f"Warning: {folder} cannot be locked ({error}). Start no second run there.")
            return False
    return True


def how_to_go_on(folder: Path) -> str:
    moment = read_state(folder, "--out").moment()
    resume = shlex.join(["--out", str(folder), "--resume"])
    return f"To take the run up from {moment}, run the same command with {resume}"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock when its holder dies, even of kill -9."""
    new_folders = [path for path in [folder, *folder.parents] if not path.exists()]
    lock = FileLock(folder / LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if can_lock(folder):
            lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"--out {folder} is in use by a run that is still going") from None
    except OSError as error:
        raise ValueError(f"--out {folder} is not a folder that can be written: {error}") from error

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
def launched(s: Any, task: Any, has_own_model: bool) -> Iterator[str]:
    """Check a run's settings, fill in its folder, and hold that. Yields the device."""
    # A program may have made the settings itself, and then they have not been checked.
    flags.check(s)
    if not (s.resume or s.from_run):
        usual = asdict(type(s)()) | flags.defaults_for(task, s.tiny)
        changed = {name: v for name, v in asdict(s).items() if v != usual[name]}
        asked = {name: v for name, v in changed.items() if v != getattr(type(s), name)}
        flags.check_obeyed(s, task, asked, has_own_model)
    if s.ask:
        task.read_asked(s.ask)
    device = take_device(s, has_own_model)

    with ExitStack() as stack:
        stack.enter_context(connected(device))

        # More threads gain the tiny model little, and on a busy machine they wait for each other.
        if s.tiny and not os.getenv("OMP_NUM_THREADS"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

        if not s.out:
            stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(RUN_NUMBERS)}"
            s.out = gather(f"runs/{task.name}-{stamp}")[0]

        # Only the first rank writes. If it is refused here, torchrun stops the others.
        if RANK == 0 and not s.ask:
            if not s.resume:
                refuse_if_used(s)
            if not s.check:
                stack.enter_context(locked(Path(s.out)))
        gather(None)
        yield device


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New weights come from torch's one global generator, so runs in threads take turns at it."""
    with GENERATOR_LOCK:
        torch.manual_seed(seed)
        yield
