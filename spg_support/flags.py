"""From a command line, or a program's keywords, to the settings of a run.

Each field of the settings is a flag. `choose` says which value wins, and `check` which are refused.
After `settled`, nothing changes them: what a run finds out later, it puts in a copy.
"""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import Field, asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch

from spg_support import adapters, gpu, ranks
from spg_support.checkpoint import State
from spg_support.show import say
from spg_support.stored import read_state

if TYPE_CHECKING:
    from spg import Settings
    from tasks import Task

S = TypeVar("S", bound="Settings")  # A program may have a subclass.

# Where the tiny model departs from the paper. A task's `tiny_defaults` may override these in turn.
TINY_DEFAULTS: dict[str, Any] = {
    "tiny": True,
    "warm_steps": 20,
    "rounds": 5,
    "prompts": 12,
    "updates": 1,
    "beta": 1.0,
    "lr": 5e-4,
    "lr_half_life": 200,
    "max_grad_norm": 1.0,
    "light_masking": 0.0,  # It would hide a puzzle's clues.
    "gen_length": 8,
    "block_length": 4,
    "denoise_steps": 4,
    "temperature": 1.0,
    "eval_every": 0,
    "save_every": 40,
}
GPU_DEFAULTS = {"batch_tokens": 0, "rollout_tokens": 0}  # so that the free memory decides

CHANGEABLE_SECTIONS = ("run", "memory")  # The others decide what a run learns.
NOT_STORED = ("out", "resume", "eval_only", "check", "ask")  # They belong to one command alone.
STARTING_POINTS = ("adapter", "from_run", "last", "first")
DATA_FILES = ("train_data", "eval_data")
PATHS = ("out", "model", "adapter", "from_run", *DATA_FILES)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def expanded(settings: dict[str, Any]) -> dict[str, Any]:
    """Of these settings, the paths, with any ~ spelt out. A shell leaves that of --out=~/a."""
    return {name: os.path.expanduser(settings[name]) for name in PATHS if name in settings}


def path(text: str) -> Path:
    """The same, as the type of a flag of another program."""
    return Path(os.path.expanduser(text))


# ---- What a checkpoint stores, and what a later run takes from it ----


def to_store(s: Settings, is_changeable: bool) -> dict[str, Any]:
    """By flag, the settings that --resume may change, or those that it may not."""
    stored = {}
    for setting in fields(s):
        value = getattr(s, setting.name)
        if setting.name in PATHS and value != "paper" and os.path.exists(value):
            value = os.path.abspath(value)  # so that it is found from any working folder
        is_wanted = is_changeable == (setting.metadata["section"] in CHANGEABLE_SECTIONS)
        if is_wanted and setting.name not in NOT_STORED:
            stored[as_flag(setting.name)] = value
    return stored


def stored_settings(state: State, kind: type[Settings]) -> dict[str, Any]:
    """By field, all the settings of a stored run. One that it lacks has its own default."""
    by_flag = state.fixed | state.changeable
    wanted = [setting for setting in fields(kind) if setting.name not in NOT_STORED]
    return {setting.name: by_flag.get(as_flag(setting.name), setting.default) for setting in wanted}


def inherited(
    tasks: dict[str, Task], kind: type[Settings], given: dict[str, Any]
) -> dict[str, Any]:
    """--resume takes all of a run's settings, and --from-run its task, data, model and sampler."""
    is_resuming = given.get("resume") and given.get("out")
    if not (is_resuming or given.get("from_run")):
        return {}
    folder, flag = (given["out"], "--resume") if is_resuming else (given["from_run"], "--from-run")
    state = read_state(folder, flag, tasks)

    # A program with one task means that one. Of several, we must not take ours for the run's own.
    name = state.fixed["--task"]
    is_same_task = tasks[given["task"]].name == name if "task" in given else True
    own_parts = set(state.own_code or []) - {"loss", "advantage"}
    if len(tasks) > 1 and is_same_task and (name not in tasks or own_parts):
        raise ValueError(f"{flag}: {folder} has its program's own task; use that program")

    stored = stored_settings(state, kind)
    names = set(stored)
    if not is_resuming:
        if not given.get("first"):  # An experiment differs from its run only in what it changes.
            names = {f.name for f in fields(kind) if f.metadata["section"] in ("model", "sampler")}
        names -= {*STARTING_POINTS, *DATA_FILES}
        if is_same_task and name in tasks:
            names |= {file for file in DATA_FILES if as_flag(file) in state.changeable}

    taken = {name: stored[name] for name in names}
    return taken | {"task": name} if name in tasks else taken


# ---- What is refused ----

CONFLICTS = [
    ("tiny", "model"),
    ("tiny", "adapter"),
    ("first", "last"),
    ("resume", "eval_only"),
    ("resume", "ask"),
    ("check", "eval_only"),
    ("check", "ask"),
    ("eval_only", "ask"),
]
NEEDS = [("first", "from_run"), ("last", "from_run"), ("resume", "out")]
MOST_ROLLOUTS = 100_000  # in one round. Far more would hang, or fill the memory.


def check(s: Settings) -> None:
    """Refuse what cannot work, before any long work begins."""
    for setting in fields(s):
        least, most = setting.metadata["range"]
        value = getattr(s, setting.name)
        if isinstance(value, int | float) and not least <= value <= most:  # NaN fails this too.
            raise ValueError(f"{as_flag(setting.name)} must be from {least:g} to {most:,.13g}")

    for one, other in CONFLICTS:
        if getattr(s, one) and getattr(s, other):
            raise ValueError(f"{as_flag(one)} does not go with {as_flag(other)}")
    for one, other in NEEDS:
        if getattr(s, one) and not getattr(s, other):
            raise ValueError(f"{as_flag(one)} needs {as_flag(other)}")

    if s.prompts * s.group_size > MOST_ROLLOUTS:
        raise ValueError(f"--prompts times --group-size must be at most {MOST_ROLLOUTS:,}")
    if s.gen_length % s.block_length:
        lengths = f"--gen-length {s.gen_length} must be a multiple of --block-length"
        raise ValueError(f"{lengths} {s.block_length}")


def check_obeyed(s: Settings, task: Task, asked: dict[str, Any], has_model: bool) -> None:
    """Refuse a setting that was asked for, if it would have no effect on this run."""
    unused = []
    if s.tiny or has_model:
        unused += ["lora_rank", "lora_alpha", "recompute", "keep_template"]
    if s.from_run or has_model or not s.tiny or not task.can_teach():
        unused += ["warm_steps"]
    if s.from_run:
        unused += ["lora_rank", "lora_alpha"]
    elif s.adapter and asked.keys() & {"lora_rank", "lora_alpha"}:
        shape = adapters.read_shape(s.adapter)
        has = {"lora_rank": shape["r"], "lora_alpha": shape["lora_alpha"]}
        unused += [name for name in has if asked.get(name) != has[name]]

    for name in unused:
        if asked.get(name):
            raise ValueError(f"{as_flag(name)} has no effect on the model that this run has")
    for name in ("temperature", "cache"):
        if asked.get(name) and (s.eval_only or s.ask):
            raise ValueError(f"{as_flag(name)} is for rollouts: tests and --ask never use it")


# ---- Which value wins ----


def defaults_for(task: Task, is_tiny: bool) -> dict[str, Any]:
    if not is_tiny:
        return task.defaults
    return TINY_DEFAULTS | task.for_tiny().defaults | {"model": "", "adapter": ""}


def falls_back_on_tiny() -> bool:
    """Whether a run that names no model gets the tiny one."""
    gpu.refuse_if_unusable()

    # Ranks must all choose alike. Whoever starts several on GPUs wants LLaDA, or to hear why not.
    if ranks.RANKS > 1 and torch.cuda.is_available():
        return False
    reason = gpu.why_not_llada()
    if reason:
        say(f"LLaDA-8B {reason}, so this run uses the tiny model.")
    return reason is not None


def has_unknown_past(chosen: dict[str, Any]) -> bool:
    """Whether the run starts from trained weights that do not record their problems."""
    if chosen.get("from_run"):
        return not read_state(chosen["from_run"], "--from-run").seen_all
    if chosen.get("adapter"):
        return not adapters.read_record(chosen["adapter"]).seen_all
    return False


def choose(
    tasks: dict[str, Task], kind: type[S], given: dict[str, Any], has_model: bool
) -> tuple[Task, S]:
    """The task and the settings. Each setting comes from the first of these that has it:

    1. what was given;
    2. what is inherited from a stored run;
    3. the task's defaults;
    4. the field's own default, which is the paper's.
    """
    if given.get("ask") == "":
        raise ValueError("--ask is blank")
    given = given | expanded(given)
    stored = inherited(tasks, kind, given)
    asked = {name: value for name, value in given.items() if value != stored.get(name)}
    if "denoise_steps" in asked:  # Whoever changes the steps means it for the tests too.
        stored["eval_steps"] = 0
    chosen = stored | given
    task = tasks[chosen.pop("task", next(iter(tasks)))]

    if "tiny" not in chosen:
        names_a_model = has_model or (task.defaults | chosen).get("model") or chosen.get("adapter")
        chosen["tiny"] = not names_a_model and falls_back_on_tiny()
    defaults = defaults_for(task, chosen["tiny"])
    if torch.cuda.is_available() and not (chosen["tiny"] or has_model):
        defaults = GPU_DEFAULTS | defaults

    # An adapter belongs on its own base, even if the task has another by default.
    if chosen.get("adapter") and not ("model" in chosen or chosen["tiny"] or has_model):
        chosen["model"] = adapters.read_base(chosen["adapter"]) or defaults.get("model", "")

    # Such weights may have trained on the paper's test set, or on our own. We cannot know which.
    is_left_to_us = task.defaults.get("eval_data") == "paper" and "eval_data" not in chosen
    if is_left_to_us and has_unknown_past(chosen):
        if not chosen.get("ask"):
            choices = "--eval-data paper, --eval-data '' (our generated set) or a file"
            fault = "these weights do not record their problems"
            raise ValueError(f"{fault}; name a test set that they have not seen, with {choices}")
        chosen["eval_data"] = ""  # There is no test, and this needs no download.

    s = kind(**(defaults | chosen))
    check(s)
    if not s.resume:
        check_obeyed(s, task, asked, has_model)
    return task, s


def settled(s: Settings, task: Task, has_model: bool, usual_model: str) -> Settings:
    """The settings with which a run begins. A program may have made or changed them itself."""
    s = replace(s, **expanded(asdict(s)))
    check(s)
    if not (s.resume or s.from_run):
        # Then a setting counts as asked for if it has neither its own default nor the task's.
        own = asdict(type(s)())
        of_task = own | defaults_for(task, s.tiny)
        asked = {name: v for name, v in asdict(s).items() if v not in (own[name], of_task[name])}
        check_obeyed(s, task, asked, has_model)
    if s.ask:
        task.read_asked(s.ask)

    if s.tiny or has_model or s.model:
        return s
    if s.resume:
        named = read_state(s.out, "--resume").fixed["--model"]
    else:
        named = adapters.read_base(s.adapter) if s.adapter else ""
    return replace(s, model=named or usual_model)


def from_keywords(
    task: Task, kind: type[Settings], keywords: dict[str, Any], has_model: bool
) -> Settings:
    """The settings that a program asks for, with keywords in place of flags."""
    types = {setting.name: type(setting.default) for setting in fields(kind)}
    given = {}
    for name, value in keywords.items():
        if name not in types:
            raise TypeError(f"there is no setting {name!r}; spg.Settings lists them")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if getattr(value, "shape", None) == ():  # one of NumPy's numbers
            value = value.item()
        if not isinstance(value, int | float if types[name] is float else types[name]):
            raise TypeError(f"{name} must be of type {types[name].__name__}, not {value!r}")
        given[name] = value

    _, s = choose({task.name: task}, kind, given, has_model)
    return s


def for_loading(kind: type[Settings], run: str | os.PathLike, model: object) -> Settings:
    """The settings with which to make a stored run's model again. `model` may name its base."""
    folder = os.path.expanduser(run)
    stored = stored_settings(read_state(folder, "spg.load"), kind)
    if isinstance(model, str | os.PathLike):
        stored["model"] = os.path.expanduser(model)
    of_model = {name: stored[name] for name in ("model", "tiny", "keep_template")}
    return kind(**of_model, from_run=folder)


# ---- The command line ----


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the page of usage before it."""

    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def listed(setting: Field, tasks: dict[str, Task], is_tiny: bool) -> str:
    """A setting's default, and then the tasks that differ from it: `1.5; sudoku: 1.0`."""
    usual = TINY_DEFAULTS.get(setting.name, setting.default) if is_tiny else setting.default
    entries = {"": str(usual)}
    for task in tasks.values():
        default = defaults_for(task, is_tiny).get(setting.name, usual)
        if default != usual:
            entries[task.name] = f"{task.name}: {default}"
    return "; ".join(entry for entry in entries.values() if entry)


def help_for(setting: Field, tasks: dict[str, Task]) -> str:
    help = setting.metadata["help"]
    usual = listed(setting, tasks, is_tiny=False)
    tiny = listed(setting, tasks, is_tiny=True)
    if usual not in ("", "False"):
        help += f" [{usual}]"
    if tiny not in (usual, "", "True"):
        help += f" [tiny: {tiny}]"
    return help.replace("%", "%%")


def read(tasks: dict[str, Task], kind: type[Settings], argv: list[str] | None) -> dict[str, Any]:
    """By field, just the settings that a command line gives."""
    parser = Parser(
        usage="%(prog)s [flags]",
        description="Train with SPG. [Defaults] are for LLaDA, then tiny. --no-X turns --X off."
        " For a whole run in twenty seconds, with no other flag: python spg.py --demo",
        argument_default=argparse.SUPPRESS,  # so that we get only what was given
        conflict_handler="resolve",  # A subclass may have a --no-X of its own.
    )
    parser.add_argument("--task", choices=tasks, help=f"[{next(iter(tasks))}]")

    titles = dict.fromkeys(setting.metadata["section"] for setting in fields(kind))
    groups = {title: parser.add_argument_group(title) for title in titles}
    for setting in fields(kind):
        group = groups[setting.metadata["section"]]
        flag = as_flag(setting.name)
        help = help_for(setting, tasks)
        if isinstance(setting.default, bool):
            group.add_argument(flag, action="store_true", help=help)
            off = as_flag(f"no_{setting.name}")
            group.add_argument(off, dest=setting.name, action="store_false", help=argparse.SUPPRESS)
        else:
            group.add_argument(flag, type=type(setting.default), help=help)
    return vars(parser.parse_args(argv))


def choose_or_exit(
    tasks: dict[str, Task], kind: type[S], given: dict[str, Any], has_model: bool
) -> tuple[Task, S]:
    try:
        return choose(tasks, kind, given, has_model)
    except ValueError as error:
        sys.exit(f"error: {error}")
