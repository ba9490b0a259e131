"""The settings of a resumed run: what its checkpoint remembers, and what may change."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spg_support import checkpoint
from spg_support.errors import InputError, check_fit
from spg_support.failures import CHECKPOINT_FILE
from spg_support.settings import dashed
from spg_support.task import Task

if TYPE_CHECKING:
    from spg import Settings

CHANGEABLE_GROUPS = ("run", "memory")
NOT_STORED = ("out", "resume", "eval_only", "check", "ask")  # They belong to a command alone.
STARTING_POINTS = ("adapter", "from_run", "last")  # where a run's first weights came from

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


def inherited_settings(folder: str, tasks: dict[str, Task], kind: type[Settings]) -> dict[str, Any]:
    """What --from-run takes over: the task, and the settings of the model and the sampler."""
    names = {f.name for f in fields(kind) if f.metadata["group"] in ("model", "sampler")}
    names = (names | {"task"}) - set(STARTING_POINTS)
    stored = stored_settings(folder, tasks, kind)
    return {name: value for name, value in stored.items() if name in names}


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
    check_fit("--resume: this command", now, wanted)
