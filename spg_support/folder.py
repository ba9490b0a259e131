"""A run's folder: choosing it, keeping other runs out of it, and refusing one that is in use."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from spg_support import checkpoint, ranks
from spg_support.errors import InputError
from spg_support.failures import CHECKPOINT_FILE

if TYPE_CHECKING:
    from spg import Settings

LOCK_FILE = ".lock"
RUN_NUMBERS = itertools.count(1)  # One program may start several runs within a second.


def new_name(task_name: str) -> str:
    name = f"runs/{task_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    number = next(RUN_NUMBERS)
    if number > 1:
        name += f"-{number}"
    return ranks.gather([name])[0]  # All ranks take the name that rank 0 chose.


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock when its holder dies, even of kill -9."""
    new_folders = [path for path in [folder, *folder.parents] if not path.exists()]
    lock = FileLock(folder / LOCK_FILE, blocking=False)

    is_taken = False
    if ranks.RANK == 0:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            is_taken = True
    if any(ranks.gather([is_taken])):
        raise InputError(f"--out {folder} is in use by a run that is still going")

    try:
        yield
    finally:
        if ranks.RANK == 0:
            remove_if_unused(folder, new_folders)
            lock.release()


def remove_if_unused(folder: Path, new_folders: list[Path]) -> None:
    """A run that fails before it has written anything should leave nothing behind."""
    with suppress(OSError):  # A folder above may be in use, and Windows keeps open files.
        if os.listdir(folder) == [LOCK_FILE]:
            (folder / LOCK_FILE).unlink()
            for path in new_folders:
                path.rmdir()


def refuse_if_used(s: Settings) -> None:
    """A new run must overwrite no other, unless that one failed before its first round."""
    folder = Path(s.out)
    has_rounds = (folder / "metrics.jsonl").exists()
    has_checkpoint = (folder / CHECKPOINT_FILE).exists()
    if has_checkpoint and not has_rounds:
        has_rounds = bool(checkpoint.read_state(folder / CHECKPOINT_FILE, "--out")["metrics"])

    # A test would leave its summary beside another run's checkpoint.
    if has_rounds or (folder / "summary.json").exists() or (has_checkpoint and s.eval_only):
        advice = "choose another folder"
        if has_checkpoint and s.eval_only:
            advice = f"to test it, pass --from-run {s.out} in place of --out"
        elif has_checkpoint:
            advice = "add --resume, or choose another folder"
        raise InputError(f"--out {s.out} already holds a run: {advice}")

    may_write_adapter = not s.eval_only or s.from_run
    if may_write_adapter and (folder / "adapter").exists():
        raise InputError(f"--out {s.out} already holds an adapter/: choose another folder")
