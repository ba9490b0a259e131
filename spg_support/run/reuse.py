"""Taking up a stored run again, with --resume or --from-run: its settings, then its weights."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor

from spg import Advantage, Loss, Settings, Trainer, group_advantages, spg_loss
from spg_support.console import as_flag, dashed, say
from spg_support.errors import InputError, check_fit, reading
from spg_support.model import lora
from spg_support.model.network import copy_weights
from spg_support.run import checkpoint
from spg_support.run.checkpoint import CHECKPOINT_FILE
from spg_support.task import Task
from tasks import TASKS

# ---- Its settings ----

CHANGEABLE_GROUPS = ("run", "memory")
NOT_STORED = ("out", "resume", "eval_only", "check", "ask")  # They belong to a command alone.
STARTING_POINTS = ("adapter", "from_run", "last", "first")  # where a run's first weights came from
DATA = "checksum of the data"  # its key among the fixed settings
DATA_FILES = ("train_data", "eval_data")
TASK_CODE = ("load", "tiny_load", "prompt", "tiny_prompt", "reward", "is_correct")

# Checkpoints of version 0.1.0 hold no changeable settings, so they get that version's defaults.
FIRST_DEFAULTS = {"eval_every": 25, "save_every": 10, "batch_tokens": 8192, "rollout_tokens": 16384}
FIRST_DEFAULTS |= {"log_completions": 0}
FIRST_TINY_DEFAULTS = FIRST_DEFAULTS | {"eval_every": 0, "save_every": 40, "rounds": 5}

# The same for the tasks whose own `tiny_defaults` differ from that version's.
FIRST_TINY_TASK_DEFAULTS = {
    "math": {"rounds": 1000},
    "sudoku": {"rounds": 80},
    "countdown": {"rounds": 160},
}


def fixed_flags(s: Settings) -> dict[str, Any]:
    """By flag, the settings that decide what a run learns."""
    return {
        dashed(setting): getattr(s, setting.name)
        for setting in fields(s)
        if setting.metadata["group"] not in CHANGEABLE_GROUPS
    }


def changeable_flags(s: Settings) -> dict[str, Any]:
    return {
        dashed(setting): getattr(s, setting.name)
        for setting in fields(s)
        if setting.metadata["group"] in CHANGEABLE_GROUPS and setting.name not in NOT_STORED
    }


def own_code(task: Task, loss: Loss, advantage: Advantage) -> list[str]:
    """The parts that a program brings in place of ours. No checkpoint can hold them."""
    ours = TASKS.get(task.name)
    parts = [name for name in TASK_CODE if getattr(task, name) is not getattr(ours, name, None)]
    if loss is not spg_loss:
        parts.append("loss")
    if advantage is not group_advantages:
        parts.append("advantage")
    return parts


def check_task_is_ours(folder: str, flag: str) -> None:
    """Refuse to take one of our tasks for that of a run which had its own."""
    state = checkpoint.read_state(Path(folder, CHECKPOINT_FILE), flag)
    name = state["fixed"]["--task"]
    parts = [part for part in state.get("own_code", []) if part in TASK_CODE]
    if name not in TASKS or parts:
        what = f"task {name!r}" if name not in TASKS else " and ".join(parts)
        raise InputError(f"{flag}: {folder} has its program's own {what}; use that program")


def check_own_code(s: Settings, stored: checkpoint.State, now: list[str]) -> None:
    """Refuse to resume with our code in place of a program's. Other changes are asked for."""
    then = stored.get("own_code", now)
    lost = " and ".join(part for part in then if part not in now)
    if lost and s.resume:
        raise InputError(f"--resume: {s.out} has its program's own {lost}; use that program")

    for part in sorted(set(then) ^ set(now)):
        say(f"Warning: the stored run was trained with another {part} than this one.")


def stored_settings(folder: str, tasks: dict[str, Task], kind: type[Settings]) -> dict[str, Any]:
    """By field, the settings of the run in a folder, and its "task" if that is one of `tasks`."""
    try:
        state = checkpoint.read_state(Path(folder, CHECKPOINT_FILE))
    except InputError:
        return {}  # The run reports it, when it opens the checkpoint.

    # A fixed setting that the checkpoint lacks is younger than it. Every new setting's own default
    # gives the behaviour from before it existed, whatever a task or the tiny model prefers.
    by_flag = fixed_flags(kind()) | state["fixed"] | state.get("changeable", {})
    stored = {f.name: by_flag[dashed(f)] for f in fields(kind) if dashed(f) in by_flag}

    task_name = by_flag["--task"]
    if task_name in tasks:
        stored["task"] = task_name
        if "changeable" not in state:
            stored = first_defaults(tasks[task_name], stored["tiny"]) | stored
    return stored


def inherited_settings(
    given: dict[str, Any], tasks: dict[str, Task], kind: type[Settings]
) -> dict[str, Any]:
    """What --from-run takes over: the task, its data, the model and the sampler."""
    stored = stored_settings(given["from_run"], tasks, kind)
    names = {f.name for f in fields(kind) if f.metadata["group"] in ("model", "sampler")}
    if given.get("first"):  # An experiment should differ from the run only in what it changes.
        names = set(stored)
    names -= {*STARTING_POINTS, *DATA_FILES}

    # Testing on other data than the run's could mean testing on what it was trained on.
    its_task = stored.get("task")
    is_same_task = its_task and tasks[given.get("task", its_task)].name == its_task
    needs_data = not (given.get("ask") and stored.get("tiny"))  # LLaDA's examples depend on it.
    for name in DATA_FILES:
        if stored.get(name) and name not in given and is_same_task and needs_data:
            say(f"Using {as_flag(name)} {stored[name]}, as {given['from_run']} did.")
            names.add(name)
    return {name: value for name, value in stored.items() if name in names or name == "task"}


def first_defaults(task: Task, is_tiny: bool) -> dict[str, Any]:
    """The changeable settings that version 0.1.0 gave a task."""
    if not is_tiny:
        return FIRST_DEFAULTS | task.defaults
    own = FIRST_TINY_TASK_DEFAULTS.get(task.name, task.for_tiny().defaults)
    return FIRST_TINY_DEFAULTS | own


def check_unchanged(
    s: Settings, now: dict[str, Any], stored: dict[str, Any], has_weights: bool
) -> None:
    """Refuse to resume with other fixed settings, or other data, than the checkpoint's."""
    own_defaults = {dashed(setting): setting.default for setting in fields(s)}
    wanted = {key: own_defaults.get(key) for key in now} | stored

    # A model that the caller brings has no name to compare. Its weights' shapes are checked later.
    if not s.model and not s.tiny:
        wanted["--model"] = ""

    # Once the checkpoint has weights, it does not matter where they first came from.
    if has_weights:
        wanted |= {flag: now[flag] for flag in ("--adapter", "--from-run")}

    # Other settings, such as another task, may be the cause of other data. So they come first.
    check_fit("--resume: this command", now, wanted | {DATA: now[DATA]})
    if now[DATA] != wanted[DATA]:
        raise InputError(
            f"--resume: the {DATA} differs from the run's. Give the files that it began with as"
            f" --train-data and --eval-data, or go on from its weights with --from-run {s.out}"
        )


# ---- Its weights ----


def load_weights(trainer: Trainer) -> None:
    """Give the trainer the best weights of --from-run, or those of --first or --last."""
    load_into(trainer.weights, trainer.settings)


def load_into(model_weights: Mapping[str, Tensor], s: Settings) -> None:
    state, tensors = checkpoint.load(Path(s.from_run, CHECKPOINT_FILE), "--from-run")

    # A run that was stopped before its first validation has only its latest weights.
    if s.first:
        weights = checkpoint.of_kind(tensors, "first")
        say(f"Starting from the weights with which {s.from_run} began RL")
    elif state["best_round"] and not s.last:
        weights = checkpoint.of_kind(tensors, "best")
        say(f"Starting from the best weights of {s.from_run}: round {state['best_round']}")
    else:
        weights = checkpoint.of_kind(tensors, "now")
        say(f"Starting from the last weights of {s.from_run}: round {len(state['metrics'])}")

    copy_weights(f"--from-run {s.from_run}", weights, model_weights)


def resumes_with_weights(s: Settings) -> bool:
    """Such a run has no more need of the --adapter or the --from-run that it began with."""
    path = Path(s.out, CHECKPOINT_FILE)
    return s.resume and path.exists() and checkpoint.read_state(path)["before"] is not None


def adapter_config(s: Settings) -> dict[str, Any] | None:
    """The shape of the adapter, if a stored run is going to give its weights."""
    if resumes_with_weights(s):
        folder, flag = Path(s.out), "--resume"
    elif s.from_run:
        folder, flag = Path(s.from_run), "--from-run"
    else:
        return None

    state = checkpoint.read_state(folder / CHECKPOINT_FILE, flag)
    if state.get("lora"):
        return state["lora"]

    # Version 0.1.0 did not store the config. A new adapter's follows from the settings.
    fixed = state["fixed"]
    if not fixed["--adapter"]:
        return lora.config_for(fixed["--lora-rank"], fixed["--lora-alpha"], lora.TARGETS)

    # Any other is in the run's own adapter once it has one, and in the adapter that it began with.
    for place in (folder / "adapter", s.adapter or fixed["--adapter"]):
        path = Path(place, lora.CONFIG_FILE)
        if path.exists():
            with reading(f"{flag}: {path}"):
                config = json.loads(path.read_bytes())
                return lora.config_for(config["r"], config["lora_alpha"], config["target_modules"])
    raise InputError(
        f"{flag}: {folder} began with the adapter {fixed['--adapter']}, whose {lora.CONFIG_FILE}"
        " it still needs. If that folder has moved, name it with --adapter"
    )
