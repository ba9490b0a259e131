"""Names that programs look for in one place, and that live in another. Each loads on demand."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace
from typing import Any

# Each module that a release had in this package, and where its contents are now.
MOVED = {
    "answers": ["grading.answers"],
    "asking": ["run.ask", "run.command"],
    "batches": ["spg"],
    "blocks": ["spg", "model.network"],
    "checkpoint": ["run.checkpoint"],
    "console": ["spg"],
    "devices": ["model.gpu"],
    "dice": ["spg"],
    "display": ["run.screen"],
    "downloads": ["data.downloads"],
    "equivalence": ["grading.equivalence"],
    "evaluation": ["spg"],
    "expressions": ["grading.expressions"],
    "failures": ["run.command", "run.checkpoint", "errors"],
    "files": ["data.files"],
    "flags": ["run.flags"],
    "folder": ["run.folder"],
    "grids": ["data.grids"],
    "launch": ["run.launch", "run.refusals"],
    "llada": ["model.network"],
    "loading": ["model.pretrained"],
    "logs": ["run.folder"],
    "lora": ["model.lora", "run.folder"],
    "memory": ["model.gpu"],
    "metrics": ["spg"],
    "optimizers": ["model.muon", "run.checkpoint", "spg"],
    "parsers": ["data.parsers"],
    "pictures": ["run.panels"],
    "preflight": ["run.check"],
    "prose": ["grading.prose"],
    "questions": ["data.parsers"],
    "ranks": ["spg", "run.launch", "run.folder", "run.command", "model.gpu"],
    "report": ["run.screen"],
    "resuming": ["run.reuse"],
    "run": ["run.history"],
    "seeding": ["spg"],
    "settings": ["run.refusals", "run.folder", "spg"],
    "spelling": ["grading.spelling"],
    "splits": ["data.splits"],
    "storage": ["run.folder"],
    "stored": ["run.reuse", "run.refusals"],
    "text": ["grading.answers", "spg", "run.history"],
    "threads": ["run.launch"],
    "tiny": ["model.network", "run.flags"],
}
STILL_THERE = ("console", "run")  # These two forward their own missing names.

# What `spg` offers beyond its own code, by the module that has it.
PASSED_ON = {
    "errors": ["InputError", "check_fit", "reading"],
    "console": ["dashed", "say"],
    "task": ["Splits", "Task"],
    "tasks": ["TASKS"],
    "model.network": ["Block", "Network", "TinyTokenizer", "tiny_model"],
    "model.pretrained": ["load_llada"],
    "model.lora": ["PEFT_PREFIX", "add_lora", "load_adapter"],
    "run.checkpoint": ["checksum"],
    "run.command": ["one_line_failures"],
    "run.flags": ["TINY_DEFAULTS"],
    "run.folder": ["write"],
    "run.history": ["OnRound", "Run", "prompt_fits"],
    "run.launch": ["make_model"],
    "run.refusals": ["check_settings"],
    "run.screen": ["announce"],
}


def load(place: str) -> ModuleType:
    return import_module(place if place in ("spg", "tasks") else f"spg_support.{place}")


def passed_on(name: str) -> Any:
    """What `spg.name` is, if spg.py itself does not define it."""
    for place, names in PASSED_ON.items():
        if name in names:
            return getattr(load(place), name)

    if name == "Dice":  # `fill_block` takes what Dice.roll returns.
        return SimpleNamespace(roll=load("spg").roll_dice)
    if name == "__all__":  # for `from spg import *`
        own = [name for name in vars(load("spg")) if not name.startswith("_")]
        return sum(PASSED_ON.values(), own)
    raise AttributeError(f"spg has no {name!r}")


def forwarder(old: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which looks for a name in the new places of the module `old`."""

    def find(name: str) -> Any:
        # `from spg_support.run import flags` asks here first, and should go on to find the file.
        is_file = old == "run" and find_spec(f"spg_support.run.{name}")
        if not (is_file or name.startswith("_")):
            for place in MOVED[old]:
                if name in vars(load(place)):
                    return vars(load(place))[name]
        raise AttributeError(f"spg_support.{old} has no {name!r}")

    return find


def old_modules() -> dict[str, ModuleType]:
    """Make each module that has gone importable again, as an empty one that forwards its names."""
    modules = {}
    for old in MOVED.keys() - STILL_THERE:
        module = module_from_spec(ModuleSpec(f"spg_support.{old}", loader=None))
        vars(module)["__getattr__"] = forwarder(old)
        sys.modules[module.__name__] = module
        modules[old] = module
    return modules
