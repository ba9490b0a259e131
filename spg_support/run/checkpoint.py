"""The checkpoint: one safetensors file, so that reading it unpickles nothing.

Its header holds the format's version, a checksum, and the run's `State` as JSON. Its tensors are
named KIND/WEIGHT. The kinds are `now`, `best` (on validation), those of the optimiser's state, and
for the tiny model `first` (as RL began).
"""

import json
import zlib
from pathlib import Path
from typing import Any, TypedDict

import safetensors.torch
from torch import Tensor

from spg_support.errors import InputError, check_fit, reading
from spg_support.run.folder import write

CHECKPOINT_FILE = "checkpoint.safetensors"
FORMAT = {"format_version": "1"}

# All that AdamW or Muon remembers about a weight, and so all that a checkpoint must restore.
STATE_KINDS = ("step", "exp_avg", "exp_avg_sq", "momentum")


class State(TypedDict):
    """Version 0.1.0 did not store `changeable`, `lora` or `steps_before`."""

    fixed: dict[str, Any]  # by flag, what may not change on --resume; and the data's checksum
    changeable: dict[str, Any]  # by flag, what may
    lora: dict[str, Any] | None  # the adapter's config
    steps_before: list | None  # how the first test problem was denoised before training
    before: dict[str, Any] | None  # the test score before training
    best_round: int  # 0 until the first validation
    metrics: list[dict[str, Any]]  # a row for each round so far


def checksum(*parts: Any) -> str:
    """A CRC of each part: of a dict's tensors, or of anything else as it prints."""
    sums = []
    for part in parts:
        data = safetensors.torch.save(part) if isinstance(part, dict) else ascii(part).encode()
        sums.append(zlib.crc32(data))
    return str(sums)


def save(path: Path, state: State, tensors: dict[str, Tensor]) -> None:
    text = json.dumps(state)
    header = FORMAT | {"state": text, "checksum": checksum(text, tensors)}
    write(path, safetensors.torch.save(tensors, header))


def load(path: Path, flag: str = "--resume") -> tuple[State, dict[str, Tensor]]:
    with reading(name_of(path, flag)):
        header = read_header(path, flag)
        # Read the bytes, and do not map the file: the run is going to replace it.
        tensors = safetensors.torch.load(path.read_bytes())
        if checksum(header["state"], tensors) != header["checksum"]:
            raise InputError(f"{name_of(path, flag)} is damaged: its checksum is wrong")
        return json.loads(header["state"]), tensors


def read_state(path: Path, flag: str = "--resume") -> State:
    """The state alone, which takes no time however large the weights are."""
    with reading(name_of(path, flag)):
        return json.loads(read_header(path, flag)["state"])


def has_kind(path: Path, kind: str) -> bool:
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
    return any(name.startswith(f"{kind}/") for name in names)


def read_header(path: Path, flag: str) -> dict[str, str]:
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata()
    check_fit(name_of(path, flag), {"format_version": header["format_version"]}, FORMAT)
    return header


def name_of(path: Path, flag: str = "--resume") -> str:
    return f"{flag}: the checkpoint {path}"


def of_kind(tensors: dict[str, Tensor], kind: str) -> dict[str, Tensor]:
    """One kind of tensor, by the weight's name."""
    prefix = f"{kind}/"
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
