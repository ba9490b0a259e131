"""Record what a release offers and what it stores, for test_released.py to hold later code to.

    git worktree add ../release f7b946b
    cd ../release && PYTHONPATH=.:tests python ../main/tests/released/record.py f7b946b

It imports the release's code, and writes interface.json and runs.tar.xz to a folder of that name.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import conftest
import helpers

import spg
import tasks
from experiments import baselines

RELEASE = sys.argv[1]
HERE = Path(__file__).resolve().with_name(RELEASE)
COMMANDS = ["spg", "examples.code_task", "examples.custom_task", "examples.masked_lm"]
COMMANDS += ["examples.sandwich", "experiments.ablate", "experiments.baselines"]
COMMANDS += ["experiments.lab", "experiments.plot", "experiments.report", "experiments.speed"]
if RELEASE != "4bb77ea":
    COMMANDS += [f"experiments.{name}" for name in ("animate", "curves", "evaluate", "memory")]

# spg.py imported these for its own use. Its other imports count as passed on.
PRIVATE = {"Dice", "RoundTally", "UpdateTally"}


def defined_names(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        for target in getattr(node, "targets", [node.target] if hasattr(node, "target") else []):
            for part in ast.walk(target):
                if isinstance(part, ast.Name):
                    yield part.id


def passed_on(path):
    """What spg.py and tasks.py import from the project, other than whole modules."""
    for node in ast.parse(path.read_text()).body if len(path.parts) == 1 else []:
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("spg_support.", "tasks")):
            yield from (alias.name for alias in node.names if alias.name not in PRIVATE)


def support_names():
    """Every support module, with those of its names that the docs, examples or experiments use."""
    used = {path.stem: set() for path in sorted(Path("spg_support").glob("[a-z]*.py"))}
    for path in [*Path().glob("ex*/*.py"), *Path().glob("docs/*.md")]:
        text = path.read_text()
        for module, names in re.findall(r"from spg_support\.(\w+) import (.*)", text):
            used[module].update(names.split(", "))
        for module in ", ".join(re.findall(r"from spg_support import (.*)", text)).split(", "):
            if module:
                used[module].update(re.findall(rf"(?<![.\w]){module}\.(\w+)", text))
        for module, name in re.findall(r"spg_support\.(\w+)\.(\w+)", text):
            used[module].add(name)
        for name, module in re.findall(r"\[`(\w+)`\]\(\.\./spg_support/(\w+)", text):
            used[module].add(name)
    return {f"spg_support.{module}": sorted(names) for module, names in used.items()}


def arguments(function):
    """The names in order, each followed by = where it may be left out."""
    parameters = inspect.signature(function).parameters.values()
    return " ".join(p.name + ("" if p.default is p.empty else "=") for p in parameters)


def describe(module_name, names):
    module = importlib.import_module(module_name)
    found = {}
    for name in names:
        value = getattr(module, name)
        home = str(getattr(value, "__module__", None))
        is_ours = home.startswith((module_name, "spg_support")) and callable(value)
        is_ours = is_ours and name != "State"  # A TypedDict has no signature.
        found[name] = arguments(value) if is_ours and value is not tasks.InputError else None
        members = vars(value) if is_ours and inspect.isclass(value) else {}
        for member in [member for member in members if not member.startswith("_")]:
            attribute = getattr(value, member)
            found[f"{name}.{member}"] = arguments(attribute) if callable(attribute) else None
    return found


def flags_of(command):
    said = subprocess.check_output([sys.executable, "-m", command, "--help"], text=True)
    return sorted(set(re.findall(r"^  (--[a-z-]+)", said, re.MULTILINE)))


def record_interface():
    paths = [Path("spg.py"), Path("tasks.py")]
    paths += sorted([*Path("examples").glob("*.py"), *Path("experiments").glob("*.py")])
    names = support_names()
    for path in paths:
        names[".".join(path.with_suffix("").parts)] = [*defined_names(path), *passed_on(path)]
    splits = {}
    for name in ("sudoku", "countdown"):
        for label, task in [
            (name, tasks.TASKS[name]),
            (f"tiny {name}", tasks.TASKS[name].for_tiny()),
        ]:
            data = task.load("", "", True)
            splits[label] = spg.checksum(data.train, data.validation, data.test)
    defaults = {}
    for name in tasks.TASKS:
        for model in ("--tiny", "--model x"):
            command = f"--task {name} {model}"
            settings = dataclasses.asdict(spg.parse_flags(argv=command.split())[1])
            defaults[command] = {k: v for k, v in settings.items() if v != getattr(spg.Settings, k)}
    interface = {
        "names": {module: describe(module, names[module]) for module in names},
        "flags": {command: flags_of(command) for command in COMMANDS},
        "settings": {
            f.name: [f.metadata["group"], f.default] for f in dataclasses.fields(spg.Settings)
        },
        "defaults": defaults,
        "splits": splits,
    }
    (HERE / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def own_model():
    model, tokenizer = spg.load_llada("llada")
    spg.torch.manual_seed(0)
    spg.add_lora(model, 4, 8)
    spg.train(helpers.LETTERS, model, tokenizer)


def d1():
    settings = spg.parse_flags(helpers.LETTERS, kind=baselines.Settings)[1]
    spg.train(helpers.LETTERS, None, None, *baselines.METHODS["d1"](), settings)


RUNS = {  # how each is started, its flags, and the round in which Ctrl-C stops it
    "tiny": (spg.main, "--task sudoku", 43),
    "lora": (lambda: runpy.run_module("helpers", run_name="__main__"), "--model llada --seed 3", 4),
    "own-model": (own_model, "", 4),
    "d1": (d1, "--model llada --method d1", 4),
}
if RELEASE != "4bb77ea":  # Its tiny run uses Muon, and is cut short to keep the test quick.
    briefly = "--warm-steps 300 --rounds 6 --eval-every 2 --save-every 2"
    RUNS["tiny"] = (spg.main, f"--task sudoku {briefly}", 4)


def record_run(name):
    """Leave the stopped run in `name`, and what the unbroken run wrote in `name`-whole."""
    start, flags, last_round = RUNS[name]
    run_round = spg.Trainer.run_round

    def interrupted(trainer, problems, round):
        if round == last_round:
            raise KeyboardInterrupt
        return run_round(trainer, problems, round)

    sys.argv = ["spg.py", *flags.split(), "--out", name]
    with patch.object(spg.Trainer, "run_round", interrupted), suppress(SystemExit):
        start()
    sys.argv[-1] = f"{name}-whole"
    start()
    Path(f"{name}-whole/checkpoint.safetensors").unlink()


def record_runs():
    class Folders:
        mktemp = staticmethod(lambda name: Path(tempfile.mkdtemp()))

    os.chdir(tempfile.mkdtemp())
    shutil.copytree(conftest.llada.__wrapped__(Folders), "llada")
    for name in RUNS:
        record_run(name)
    with tarfile.open(HERE / "runs.tar.xz", "w:xz") as archive:
        for name in sorted(os.listdir()):
            archive.add(name)


if __name__ == "__main__":
    HERE.mkdir(exist_ok=True)
    record_interface()
    record_runs()
