"""The checkpoint: one safetensors file, so that reading it unpickles nothing.

Its header holds the format's version, a checksum, and the run's `State` as JSON. Its tensors are
named KIND/WEIGHT. The kinds are `now`, `best` (on validation), those of the optimiser's state, and
for the tiny model `first` (as RL began).
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from spg_support.failures import reading

CHECKPOINT = "checkpoint.safetensors"
FORMAT = "3"
DATA = "checksum of the data"  # its key among the fixed settings


@dataclass
class State:
    """All that a run remembers, besides its tensors."""

    fixed: dict[str, Any]  # by flag, the settings that --resume may not change
    changeable: dict[str, Any] = field(default_factory=dict)  # and those that it may
    own_code: list[str] | None = None  # the parts, such as "reward", that a program brought
    lora: dict[str, Any] | None = None  # the adapter's shape
    base: str = ""  # the fingerprint of the frozen weights
    seen: list[str] = field(default_factory=list)  # hashes of the problems behind the weights
    seen_all: bool = False  # whether those are known to be all of them
    preambles: dict[str, str] = field(default_factory=dict)  # by task, their worked examples
    before: dict[str, Any] | None = None  # the first test's score. Until then there are no tensors
    steps_before: list | None = None  # how its first problem was denoised
    best_round: int | None = None  # 0 is the start. None until a round has been validated
    metrics: list[dict[str, Any]] = field(default_factory=list)  # a row for each round so far

    def moment(self) -> str:
        """When it was saved, in words."""
        return f"the end of round {len(self.metrics)}" if self.metrics else "its start"


def upgraded(old: dict[str, Any]) -> State:
    """A state of format 1, as versions 0.1.0 and 0.2.0 wrote it."""
    state = State(**old)
    state.best_round = state.best_round or None  # The start did not compete.

    # Today there is one teacher. A run needs its own only until it has weights.
    teacher = state.fixed.pop("--teacher", "") or "habit"
    is_warming_up = state.fixed["--tiny"] and not (state.before or state.fixed.get("--from-run"))
    if is_warming_up and state.fixed["--task"] == "sudoku" and teacher != "one-clue":
        state.fixed["--teacher"] = teacher
    return state


def write(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a draft and rename it, so that a crash leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    try:
        with open(draft, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # After a failure it may be gigabytes, on a full disk.


def in_pieces(tensors: dict[str, Tensor], metadata: dict | None = None) -> Iterator[bytes]:
    """The bytes of `safetensors.torch.save`, a tensor at a time. It would hold them all, twice."""
    # Empty stand-ins tell us the library's order of the tensors, and its names for their types.
    stand_ins = {name: torch.empty(0, dtype=tensor.dtype) for name, tensor in tensors.items()}
    entries = json.loads(safetensors.torch.save(stand_ins)[8:])

    end = 0
    for name, entry in entries.items():
        entry["shape"] = list(tensors[name].shape)
        entry["data_offsets"] = [end, end + tensors[name].nbytes]
        end += tensors[name].nbytes

    # The file is the header's length, the header filled out to whole words, and then the data.
    header = {"__metadata__": metadata} | entries if metadata else entries
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in entries:
        yield tensors[name].detach().cpu().flatten().view(torch.uint8).numpy().tobytes()


def checksum(*parts: Any) -> str:
    """A CRC of each part: of a dict's tensors as safetensors, or of anything else as it prints."""
    sums = []
    for part in parts:
        pieces = in_pieces(part) if isinstance(part, dict) else [ascii(part).encode()]
        crc = 0
        for piece in pieces:
            crc = zlib.crc32(piece, crc)
        sums.append(crc)
    return str(sums)


def save(folder: Path, state: State, tensors: dict[str, Tensor]) -> None:
    text = json.dumps(vars(state))
    header = {"format_version": FORMAT, "state": text, "checksum": checksum(text, tensors)}
    write(folder / CHECKPOINT, in_pieces(tensors, header))


def read(folder: str | Path, flag: str, with_tensors: bool) -> tuple[State, dict[str, Tensor]]:
    """A checkpoint's state, which takes no time to read, and if wanted its tensors."""
    path = Path(folder, CHECKPOINT)
    with reading(f"{flag}: the checkpoint {path}"):
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            names = file.keys() if with_tensors else []
        if header["format_version"] not in ("1", "2", FORMAT):
            raise ValueError(f"its format, {header['format_version']}, needs a newer spg")

        # An open file stays in memory as far as it has been read. So we open it anew for each
        # tensor, and keep a copy: the run is going to replace the file.
        tensors = {}
        for name in names:
            with safetensors.safe_open(path, "pt") as file:
                tensors[name] = file.get_tensor(name).clone()

        # The checksum has two numbers, and the state's comes first.
        found = json.loads(checksum(header["state"], tensors))
        wanted = json.loads(header["checksum"])
        if found[0] != wanted[0] or (with_tensors and found != wanted):
            raise ValueError("its checksum is wrong: it is damaged, or was being saved just now")

        # Format 2 lacks only the worked examples, which `origins` makes again.
        state = json.loads(header["state"])
        return upgraded(state) if header["format_version"] == "1" else State(**state), tensors


def read_state(folder: str | Path, flag: str) -> State:
    state, _ = read(folder, flag, with_tensors=False)
    return state


def of_kind(tensors: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    """One kind of tensor, by the weight's name."""
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
