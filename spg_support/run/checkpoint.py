"""The checkpoint: one safetensors file, so that reading it unpickles nothing.

Its header holds the format's version, a checksum, and the run's `State` as JSON. Its tensors are
named KIND/WEIGHT. The kinds are `now`, `best` (on validation), those of the optimiser's state, and
for the tiny model `first` (as RL began).
"""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import safetensors.torch
import torch
from torch import Tensor

from spg_support.errors import InputError, check_fit, reading
from spg_support.run.folder import write

CHECKPOINT_FILE = "checkpoint.safetensors"
FORMAT = {"format_version": "1"}

# All that AdamW or Muon remembers about a weight, and so all that a checkpoint must restore.
STATE_KINDS = ("step", "exp_avg", "exp_avg_sq", "momentum")


class State(TypedDict):
    """An older checkpoint may lack `changeable`, `own_code`, `lora` and `steps_before`."""

    fixed: dict[str, Any]  # by flag, what may not change on --resume; and the data's checksum
    changeable: dict[str, Any]  # by flag, what may
    own_code: list[str]  # the parts, such as "reward", that a program brought in place of ours
    lora: dict[str, Any] | None  # the adapter's config
    steps_before: list | None  # how the first test problem was denoised before training
    before: dict[str, Any] | None  # the test score before training
    best_round: int  # 0 until the first validation
    metrics: list[dict[str, Any]]  # a row for each round so far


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


def in_pieces(
    tensors: dict[str, Tensor], metadata: dict[str, str] | None = None
) -> Iterator[bytes]:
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


def save(path: Path, state: State, tensors: dict[str, Tensor]) -> None:
    text = json.dumps(state)
    header = FORMAT | {"state": text, "checksum": checksum(text, tensors)}
    write(path, in_pieces(tensors, header))


def load(path: Path, flag: str = "--resume") -> tuple[State, dict[str, Tensor]]:
    with reading(name_of(path, flag)):
        header = read_header(path, flag)

        # An open file stays mapped, and so in memory, as far as it has been read. So we open it
        # anew for each tensor, and keep a copy: the run is going to replace the file.
        tensors = {}
        for name in names_in(path):
            with safetensors.safe_open(path, "pt") as file:
                tensors[name] = file.get_tensor(name).clone()

        if read_header(path, flag) != header:  # A run that is still going has saved meanwhile.
            raise InputError(f"{name_of(path, flag)} was replaced while it was read; try again")
        if checksum(header["state"], tensors) != header.get("checksum"):
            raise InputError(f"{name_of(path, flag)} is damaged: its checksum is wrong")
        return json.loads(header["state"]), tensors


def read_state(path: Path, flag: str = "--resume") -> State:
    """The state alone, which takes no time however large the weights are."""
    with reading(name_of(path, flag)):
        return json.loads(read_header(path, flag)["state"])


def read_header(path: Path, flag: str) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
    if not header.keys() >= {"format_version", "state"}:
        raise InputError(f"{name_of(path, flag)} is damaged: its header is incomplete")
    check_fit(name_of(path, flag), {"format_version": header["format_version"]}, FORMAT)

    # The checksum begins with that of the state, which can be checked without the tensors.
    of_state = checksum(header["state"]).removesuffix("]")
    if not header.get("checksum", of_state).startswith(of_state):
        raise InputError(f"{name_of(path, flag)} is damaged: its checksum is wrong")
    return header


def names_in(path: Path) -> list[str]:
    with safetensors.safe_open(path, "pt") as file:
        return file.keys()


def name_of(path: Path, flag: str = "--resume") -> str:
    return f"{flag}: the checkpoint {path}"


def of_kind(tensors: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    """One kind of tensor, by the weight's name."""
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
