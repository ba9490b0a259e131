"""The checkpoint: one safetensors file, so that reading it unpickles nothing.

Its header holds the format's version, a checksum, and the run's `State` as JSON. Its tensors are
named KIND/WEIGHT. The kinds are `now`, `best` (on validation), those of the optimiser's state, and
for the tiny model `first` (as RL began). stored.py reads it.
"""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from spg_support.data import Splits, in_order

CHECKPOINT = "checkpoint.safetensors"
FORMAT = "4"
DATA = "checksum of the data"  # its key among the fixed settings


@dataclass
class State:
    """All that a run remembers, besides its tensors."""

    fixed: dict[str, Any]  # by flag, the settings that --resume may not change
    changeable: dict[str, Any] = field(default_factory=dict)  # and those that it may
    own_code: list[str] | None = None  # the parts, such as "reward", that a program brought
    lora: dict[str, Any] | None = None  # the adapter's shape
    base: str = ""  # the fingerprint of the frozen weights
    revisions: dict[str, str] = field(default_factory=dict)  # by its Hub id, the base's revision
    seen: list[str] = field(default_factory=list)  # hashes of the problems behind the weights
    seen_all: bool = False  # whether those are known to be all of them
    only_validated: list[str] | None = None  # those that were never trained on. None if not known
    preambles: dict[str, str] = field(default_factory=dict)  # by task, their worked examples
    before: dict[str, Any] | None = None  # the first test's score. Until then there are no tensors
    steps_before: list | None = None  # how its first problem was denoised
    start_accuracy: float | None = None  # the starting weights' accuracy on validation
    best_round: int | None = None  # 0 is the start. None until a round has been validated
    metrics: list[dict[str, Any]] = field(default_factory=list)  # a row for each round so far

    def moment(self) -> str:
        """When it was saved, in words."""
        return f"the end of round {len(self.metrics)}" if self.metrics else "its start"


# ---- Writing ----


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Write a draft and rename it, so that a crash leaves the old file or the new one."""
    # safetensors makes a file of its own beside the draft. A folder holds whatever a crash leaves.
    folder = path.with_name(f".{path.name}.drafts")
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / path.name
    try:
        yield draft
        draft.replace(path)
    finally:
        shutil.rmtree(folder)  # After a failure it may be gigabytes, on a full disk.


def sync(path: Path) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def write(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_bytes(text.encode())
        sync(draft)


def write_tensors(
    path: Path,
    tensors: dict[str, Tensor],
    header: dict | None = None,
    when_ready: Callable = lambda: None,
) -> None:
    """`when_ready` is called once the draft is known to be sound, before it replaces the file."""
    packed = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with drafting(path) as draft:
        try:
            safetensors.torch.save_file(packed, draft, header)
            sync(draft)

            # safetensors ignores an error from `close`, which is where NFS reports a full quota.
            found = (header_of(draft), checksum_of_tensors(tensors_in(draft)))
        except safetensors.SafetensorError as error:  # That is how it reports a full disk.
            raise OSError(f"{path} could not be written: {error}") from error
        if found != (header or {}, checksum_of_tensors(sorted(packed.items()))):
            raise OSError(f"{path} did not read back as it was written: the disk may be full")

        # Its file is for the owner alone. Any other new file is as open as a new folder.
        with suppress(OSError):  # Some file systems have no permissions.
            draft.chmod(draft.parent.stat().st_mode & 0o666)
        when_ready()


def save(
    folder: Path, state: State, tensors: dict[str, Tensor], when_ready: Callable = lambda: None
) -> None:
    text = json.dumps(vars(state))
    sums = [checksum(text), checksum_of_tensors(sorted(tensors.items()))]
    header = {"format_version": FORMAT, "state": text, "checksum": str(sums)}
    write_tensors(folder / CHECKPOINT, tensors, header, when_ready)


# ---- Reading ----


def header_of(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata() or {}


def tensors_in(path: Path) -> Iterator[tuple[str, Tensor]]:
    """A copy of each tensor in turn, in the order of their names."""
    with safetensors.safe_open(path, "pt") as file:
        names = sorted(file.keys())

    # An open file stays in memory as far as it has been read, so we open it anew for each.
    for name in names:
        with safetensors.safe_open(path, "pt") as file:
            tensor = file.get_tensor(name).clone()
        yield name, tensor


# ---- Checksums and hashes ----


def checksum(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def checksum_of_tensors(by_name: Iterable[tuple[str, Tensor]]) -> int:
    crc = 0
    for name, tensor in by_name:
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data, crc)
    return crc


def checksum_of_data(data: Splits) -> str:
    return str([checksum(in_order(part)) for part in (data.train, data.validation, data.test)])


def short_hash(key: Any) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:12]


def hash_of(data: Splits, problem: dict) -> str:
    """Problems that overlap have the same hash."""
    return short_hash(in_order(data.key(problem)))


# ---- The kinds of tensor ----


def of_kind(tensors: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    """One kind of tensor, by the weight's name."""
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def as_kind(weights: Mapping[str, Tensor], kind: str) -> dict[str, Tensor]:
    """A copy of the weights, on the CPU and under the checkpoint's names."""
    return {f"{kind}/{name}": weight.data.to("cpu", copy=True) for name, weight in weights.items()}


def overwrite(weights: Mapping[str, Tensor], others: dict[str, Tensor]) -> None:
    for name, weight in weights.items():
        weight.data.copy_(others[name])
