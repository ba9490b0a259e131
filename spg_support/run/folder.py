"""A run's folder: choosing it, keeping other runs out of it, and writing its files safely."""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from spg import RANK, Rollout, gather
from spg_support.console import say
from spg_support.errors import InputError
from spg_support.model import lora

LOCK_FILE = ".lock"
RUN_NUMBERS = itertools.count(1)  # One program may start several runs within a second.


def new_name(task_name: str) -> str:
    name = f"runs/{task_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    number = next(RUN_NUMBERS)
    if number > 1:
        name += f"-{number}"
    return gather([name])[0]  # All ranks take the name that rank 0 chose.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock when its holder dies, even of kill -9."""
    new_folders = [path for path in [folder, *folder.parents] if not path.exists()]
    lock = FileLock(folder / LOCK_FILE)

    is_taken = False
    if RANK == 0:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            if has_locks(folder):
                lock.acquire(timeout=0)
        except Timeout:
            is_taken = True
    if any(gather([is_taken])):
        holder = f"a run that is still going, and holds the lock {folder / LOCK_FILE}"
        raise InputError(f"--out {folder} is in use by {holder}")

    try:
        yield
    finally:
        if RANK == 0:
            remove_if_unused(folder, new_folders)
            lock.release()


def has_locks(folder: Path) -> bool:
    """A cluster's file system may have none, which filelock cannot tell from a lock in use."""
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


def remove_if_unused(folder: Path, new_folders: list[Path]) -> None:
    """A run that fails before it has written anything should leave nothing behind."""
    with suppress(OSError):  # A folder above may be in use, and Windows keeps open files.
        if set(os.listdir(folder)) <= {LOCK_FILE}:
            (folder / LOCK_FILE).unlink(missing_ok=True)
            for path in new_folders:
                path.rmdir()


def nearest_existing(folder: Path) -> Path:
    """The folder itself if it exists, or else the one above it in which it would be made."""
    nearest = folder.absolute()
    while not os.path.exists(nearest):
        nearest = nearest.parent
    return nearest


def wait_for_all() -> None:
    """Hold each rank here until all have come, as before rank 0 writes what the others look at."""
    gather([])


# ---- Writing, so that a crash leaves the old file or the new one, and never half of either ----


def write(path: Path, data: bytes | Iterator[bytes] | list[dict]) -> None:
    """Write bytes, whole or in pieces, or rows as JSON lines. Only rank 0 writes."""
    if RANK > 0:
        return
    if isinstance(data, list):
        data = json_lines(data)
    pieces = [data] if isinstance(data, bytes) else data

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name("draft.tmp")
    try:
        with open(draft, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # After a failure it may be gigabytes, on a full disk.


def json_lines(rows: list[dict]) -> bytes:
    """A user's problem may hold a value that JSON has no form for. That is written as it prints."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()


def save_adapter(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    tensors = {lora.PEFT_PREFIX + name: weight for name, weight in weights.items()}
    write(folder / lora.CONFIG_FILE, [config])
    write(folder / lora.WEIGHTS_FILE, safetensors.torch.save(tensors, {"format": "pt"}))


# ---- The logs: metrics.jsonl, with a row for each round, and the rollouts in completions/ ----


def append_metrics(folder: Path, row: dict[str, Any]) -> None:
    if RANK == 0:
        with open(folder / "metrics.jsonl", "ab") as file:
            file.write(json_lines([row]))


def write_completions(folder: Path, round: int, rollouts: list[Rollout]) -> None:
    """Write all ranks' rollouts, in the order that a single rank would have."""
    mine = [(rollout.index, row_of(rollout, round)) for rollout in rollouts]
    by_index = dict(gather(mine))
    rows = [by_index[index] for index in sorted(by_index)]
    write(folder / "completions" / f"{round:05}.jsonl", rows)


def row_of(rollout: Rollout, round: int) -> dict[str, Any]:
    return {
        "round": round,
        "problem": rollout.problem,
        "completion": rollout.text,
        "reward": rollout.reward,
        "advantage": rollout.advantage,
        "correct": rollout.is_correct,
    }


def rewind(folder: Path, rows: list[dict[str, Any]]) -> None:
    """Take the logs back to a checkpoint, which has these rows. Later rounds will run again."""
    if RANK > 0:
        return

    path = folder / "metrics.jsonl"
    logged = path.read_bytes() if path.exists() else b""
    if logged != json_lines(rows):
        write(path, rows)

    for path in folder.glob("completions/*.jsonl"):
        if path.stem.isdigit() and int(path.stem) > len(rows):
            path.unlink()
