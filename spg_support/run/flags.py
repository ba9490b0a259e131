"""The command line: each field of the settings is a flag. `choose` says which value wins."""

import argparse
import os
import sys
from dataclasses import Field, fields
from itertools import permutations
from typing import Any, NoReturn

import torch

from spg import RANKS, Settings
from spg_support.console import dashed
from spg_support.errors import InputError
from spg_support.model.gpu import gpu_shortcoming, is_out_of_reach
from spg_support.run import command, reuse
from spg_support.run.refusals import check_given
from spg_support.task import Task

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


# ---- Which value wins ----


def parse(
    tasks: dict[str, Task], argv: list[str] | None, kind: type[Settings], has_model: bool
) -> tuple[Task, Settings]:
    """The task and the settings that a command line asks for."""
    parser = make_parser(tasks, kind)
    given = vars(parser.parse_args(argv))
    if argv is None or argv == sys.argv[1:]:
        command.READS_FLAGS.set(True)
    try:
        return choose(tasks, given, kind, has_model)
    except InputError as error:
        parser.error(str(error))


def from_keywords(
    task: Task, keywords: dict[str, Any], kind: type[Settings], has_model: bool
) -> Settings:
    """The settings that a program asks for, with keywords in place of flags."""
    defaults = {setting.name: setting.default for setting in fields(kind)}
    given = {}
    for name, value in keywords.items():
        if name not in defaults:
            raise TypeError(f"there is no setting {name!r}; spg.Settings lists them")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if getattr(value, "shape", None) == ():  # one of NumPy's numbers
            value = value.item()

        wanted = type(defaults[name])
        if not isinstance(value, int | float if wanted is float else wanted):
            raise TypeError(f"{name} must be of type {wanted.__name__}, not {value!r}")
        given[name] = value

    _, settings = choose({task.name: task}, given, kind, has_model)
    return settings


def choose(
    tasks: dict[str, Task], given: dict[str, Any], kind: type[Settings], has_model: bool
) -> tuple[Task, Settings]:
    """Each setting comes from the first of these that has it:

    1. the flags or keywords that were given;
    2. on --resume, the checkpoint; or with --from-run, what `inherited_settings` takes;
    3. the task's defaults, or with the tiny model its `tiny_defaults` and then TINY_DEFAULTS;
    4. on a GPU, GPU_DEFAULTS;
    5. the field's own default, which is the paper's.

    `has_model` says that the caller brings a model, so that we need not fall back on the tiny one.
    """
    stored = from_stored_run(tasks, given, kind)

    # Whoever changes the number of steps means it for evaluation too, unless they say otherwise.
    chosen = stored | given
    if "denoise_steps" in given and given["denoise_steps"] != stored.get("denoise_steps"):
        chosen["eval_steps"] = given.get("eval_steps", 0)

    # Each of these two switches undoes the other, if that one is only remembered.
    for on, off in permutations(["recompute", "keep_activations"]):
        if given.get(on):
            chosen[off] = given.get(off, False)

    first_task = next(iter(tasks))
    task = tasks[chosen.pop("task", first_task)]
    defaults = defaults_for(task, chosen, has_model)
    settings = kind(**(defaults | chosen))
    check_given(settings, task, given, stored, has_model)
    return task, settings


def from_stored_run(
    tasks: dict[str, Task], given: dict[str, Any], kind: type[Settings]
) -> dict[str, Any]:
    if given.get("resume") and given.get("out"):
        folder, flag = given["out"], "--resume"
        stored = reuse.stored_settings(folder, tasks, kind)
    elif given.get("from_run"):
        folder, flag = given["from_run"], "--from-run"
        stored = reuse.inherited_settings(given, tasks, kind)
    else:
        return {}

    # A program with one task means that one, and a --task may ask for another than the run's.
    is_other_task = "task" in given and tasks[given["task"]].name != stored.get("task")
    if len(tasks) > 1 and not is_other_task:
        reuse.check_task_is_ours(folder, flag)
    return stored


def defaults_for(task: Task, chosen: dict[str, Any], has_model: bool) -> dict[str, Any]:
    names_a_model = bool((task.defaults | chosen).get("model"))
    if "tiny" in chosen:
        is_tiny = chosen["tiny"]
    else:
        is_tiny = not (has_model or names_a_model or is_llada_the_default())

    if is_tiny:
        return tiny_defaults(task)
    if torch.cuda.is_available() and not has_model:
        return GPU_DEFAULTS | task.defaults
    return task.defaults


def tiny_defaults(task: Task) -> dict[str, Any]:
    return TINY_DEFAULTS | task.for_tiny().defaults


def is_llada_the_default() -> bool:
    # Ranks must all choose alike. Whoever starts several wants LLaDA, or to hear why it cannot run.
    if RANKS > 1:
        return torch.cuda.is_available() or is_out_of_reach()
    return torch.cuda.is_available() and gpu_shortcoming() is None


# ---- The parser ----


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the page of usage before it."""

    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}")


def make_parser(tasks: dict[str, Task], kind: type[Settings]) -> Parser:
    """A parser whose result holds only the flags that were given."""
    parser = Parser(
        usage="%(prog)s [flags]",
        description="Train with SPG. [Defaults] are for LLaDA, then tiny. --no-X turns --X off.",
        argument_default=argparse.SUPPRESS,
        conflict_handler="resolve",  # A subclass may have a --no-X of its own.
    )
    parser.add_argument("--task", choices=tasks, help=f"[{next(iter(tasks))}]")

    titles = dict.fromkeys(setting.metadata["group"] for setting in fields(kind))
    groups = {title: parser.add_argument_group(title) for title in titles}
    for setting in fields(kind):
        group = groups[setting.metadata["group"]]
        help = help_for(setting, tasks)
        if isinstance(setting.default, bool):
            add_switch(group, setting, help)
        else:
            group.add_argument(dashed(setting), type=type(setting.default), help=help)
    return parser


def add_switch(group: argparse._ArgumentGroup, setting: Field, help: str) -> None:
    on = dashed(setting)
    if setting.default:  # Such a switch also takes a value, as in --X False.
        group.add_argument(on, nargs="?", const=True, type=truth, metavar="True|False", help=help)
    else:
        group.add_argument(on, action="store_true", help=help)

    off = on.replace("--", "--no-", 1)
    group.add_argument(off, dest=setting.name, action="store_false", help=argparse.SUPPRESS)


def truth(text: str) -> bool:
    return text.lower() not in ("", "0", "false", "no", "off")


def help_for(setting: Field, tasks: dict[str, Task]) -> str:
    """The help, then the defaults: `the exponent [1.5; sudoku: 1.0] [tiny: 1.0; sudoku: 4.0]`."""
    name = setting.name
    help = setting.metadata["help"]
    if setting.default is False or setting.default == "":
        return help

    by_name = {task.name: task for task in tasks.values()}  # A task may go by two names.
    usual = listed(name, setting.default, {n: task.defaults for n, task in by_name.items()})
    tiny_default = TINY_DEFAULTS.get(name, setting.default)
    tiny = listed(name, tiny_default, {n: tiny_defaults(task) for n, task in by_name.items()})
    if tiny == usual:
        return f"{help} [{usual}]"
    return f"{help} [{usual}] [tiny: {tiny}]"


def listed(name: str, default: Any, by_task: dict[str, dict[str, Any]]) -> str:
    """A default, and then the tasks that differ from it."""
    entries = [str(default)]
    for task_name, defaults in by_task.items():
        if defaults.get(name, default) != default:
            entries.append(f"{task_name}: {defaults[name]}")
    return "; ".join(entries)
