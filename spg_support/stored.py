"""Reading a stored run, of any release. No other file knows that there were older ones.

format 1    0.1.0 lacks its "run" and "memory" settings, and its adapter's shape
            0.1.0 kept its first answers in generations.jsonl, until the final ones replaced them
            0.2.0 and 0.1.0 did not validate the start, and had a choice of teachers
format 2    0.3.0 and all before lack Sudoku's worked examples, and hashed a set as it printed
format 3    0.4.0 and all before lack the base's revision and the start's validation, and their
            record does not tell training from validation
"""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
from torch import Tensor

from spg_support import adapters, checkpoint
from spg_support.checkpoint import CHECKPOINT, DATA, FORMAT, State, checksum
from spg_support.data import Splits, in_order, spelt_out
from spg_support.failures import reading

if TYPE_CHECKING:
    from tasks import Task

FIRST_CHANGEABLE = "rounds eval_every save_every eval_limit train_data batch_tokens rollout_tokens"


def read(folder: str | Path, flag: str, with_tensors: bool) -> tuple[State, dict[str, Tensor]]:
    """A checkpoint's state, which takes no time to read, and if wanted its tensors."""
    path = Path(folder, CHECKPOINT)
    with reading(f"{flag}: the checkpoint {path}"):
        header = checkpoint.header_of(path)
        version = header["format_version"]
        if version not in ("1", "2", "3", FORMAT):
            raise ValueError(f"its format, {version}, needs a newer spg")
        tensors = dict(checkpoint.tensors_in(path)) if with_tensors else {}

        # The older checksum is of a whole file's bytes, which takes more copies.
        if version not in ("1", "2"):
            found = checkpoint.checksum_of_tensors(tensors.items())
        else:
            found = zlib.crc32(safetensors.torch.save(tensors))
        of_state, of_tensors = json.loads(header["checksum"])
        if checksum(header["state"]) != of_state or (with_tensors and found != of_tensors):
            raise ValueError("its checksum is wrong: it is damaged, or was being saved just now")

        state = State(**json.loads(header["state"]))
        if version == "1":
            upgrade_format_1(state)
        return state, tensors


def upgrade_format_1(state: State) -> None:
    state.best_round = state.best_round or None  # The start did not compete.

    # Today there is one teacher. A run needs its own only until it has weights.
    teacher = state.fixed.pop("--teacher", "") or "habit"
    is_warming_up = state.fixed["--tiny"] and not (state.before or state.fixed.get("--from-run"))
    if is_warming_up and state.fixed["--task"] == "sudoku" and teacher != "one-clue":
        state.fixed["--teacher"] = teacher


# ---- The state, for each use that we make of it ----


def read_state(folder: str | Path, flag: str, tasks: dict[str, Task] | None = None) -> State:
    """The state alone. If the run's task is among `tasks`, it has all of its settings."""
    state, _ = read(folder, flag, with_tensors=False)
    task = (tasks or {}).get(state.fixed["--task"])
    if state.changeable or not task:
        return state

    # These were the defaults of 0.1.0.
    if state.fixed["--tiny"]:
        rounds = {"sudoku": 80, "countdown": 160, "math": 1000}.get(task.name)
        of_task = {"rounds": rounds} if rounds else task.for_tiny().defaults
        defaults = {"rounds": 5, "eval_every": 0, "save_every": 40} | of_task
    else:
        defaults = {"eval_every": 25} | task.defaults
    state.changeable = {"--log-completions": 0}
    for name in defaults.keys() & FIRST_CHANGEABLE.split():
        state.changeable["--" + name.replace("_", "-")] = defaults[name]
    return state


def read_to_start(
    folder: str, flag: str, adapter: str, with_tensors: bool
) -> tuple[State, dict[str, Tensor]]:
    """The same as `read`, with the adapter's shape. `adapter` is the new run's --adapter."""
    state, tensors = read(folder, flag, with_tensors)
    fixed = state.fixed
    lacks_shape = state.before and not (state.lora or state.base or fixed["--tiny"])

    # Until a run of 0.1.0 writes an adapter, only the one that it began with has the shape.
    if lacks_shape and Path(folder, "adapter", adapters.CONFIG).exists():
        state.lora = adapters.read_shape(Path(folder, "adapter"))
    elif lacks_shape and fixed["--adapter"]:
        fixed["--adapter"] = adapter or fixed["--adapter"]  # It may have moved.
        state.lora = adapters.read_shape(fixed["--adapter"])
        return state, tensors
    elif lacks_shape and fixed["--model"]:  # A program's own model has no name.
        state.lora = {"r": fixed["--lora-rank"], "lora_alpha": fixed["--lora-alpha"]}
        state.lora["target_modules"] = ["q_proj", "k_proj", "v_proj", "up_proj"]

    if adapter and state.before and flag == "--from-run":
        raise ValueError(f"{flag} {folder} has its own weights, so it does not go with --adapter")
    return state, tensors


def keep_first_answers(folder: Path) -> None:
    """Before a resumed run writes anything, give those of 0.1.0 today's name."""
    answers = folder / "generations.jsonl"
    first = folder / "generations_before.jsonl"
    is_first_release = not read_state(folder, "--resume").changeable and not first.exists()
    if is_first_release and answers.exists() and not (folder / "summary.json").exists():
        answers.rename(first)


def vouches_for_validation(past: State, data: Splits) -> bool:
    """An older record cannot say what was only validated, unless it had this very set."""
    if past.only_validated is not None or DATA not in past.fixed:
        return False
    _, of_validation, _ = json.loads(past.fixed[DATA])
    return of_validation in (checksum(data.validation), checksum(in_order(data.validation)))


def upgrade_with_data(state: State, origin: State | None, task: Task, data: Splits) -> None:
    """Mend what only the data can tell. `origin` is the record of the starting weights."""
    as_printed = str([checksum(part) for part in (data.train, data.validation, data.test)])
    if state.fixed.get(DATA) == as_printed:
        state.fixed[DATA] = checkpoint.checksum_of_data(data)

    seen = set(state.seen)
    for problem in data.test:
        key = repr(problem) if data.key is spelt_out else data.key(problem)
        if checkpoint.short_hash(key) in seen:
            state.seen.append(checkpoint.hash_of(data, problem))

    # The worked examples follow from the run's test set, if that is at hand.
    lacks_examples = task.has_preamble and data.preamble and task.name not in state.preambles
    if origin and lacks_examples and origin.fixed.get("--task") == task.name:
        *_, of_the_test = json.loads(origin.fixed[DATA])
        if checksum(data.test) != of_the_test:
            with suppress(ValueError):  # The file may be gone.
                data = task.load("", origin.changeable.get("--eval-data", ""), True)
        if checksum(data.test) == of_the_test:
            state.preambles[task.name] = data.preamble
