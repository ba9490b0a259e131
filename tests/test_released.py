"""What each release offered and stored must keep working. released/record.py recorded it."""

import dataclasses
import importlib
import inspect
import json
import re
import runpy
import sys
import tarfile
from functools import reduce
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import LETTERS, lines
from safetensors.torch import load_file, save_file

import spg
from experiments import baselines
from spg_support.grading.answers import find_digits
from tasks import TASKS

RELEASED = Path(__file__).with_name("released")
INTERFACES = {
    release: json.loads((RELEASED / release / "interface.json").read_text())
    for release in ("4bb77ea", "f7b946b")
}
FIRST = INTERFACES["4bb77ea"]

# The fields that f7b946b added to Settings and Task could never be given by position.
BY_NAME_ONLY = INTERFACES["f7b946b"]["settings"].keys() - FIRST["settings"].keys() | {"asking"}


def each(part):
    return [(release, key) for release in INTERFACES for key in INTERFACES[release][part]]


@pytest.mark.parametrize("release, module", each("names"))
def test_every_name_is_there_and_takes_the_same_arguments(release, module):
    imported = importlib.import_module(module)
    for name, arguments in INTERFACES[release]["names"][module].items():
        value = reduce(getattr, name.split("."), imported)
        if arguments is None:
            continue
        then = arguments.split()
        now = list(inspect.signature(value).parameters.values())
        assert [p.name for p in now[: len(then)]] == [a.rstrip("=") for a in then], name
        for p in now:
            if p.default is p.empty:
                assert p.name in then, f"{name} now demands {p.name}"
            if p.kind is p.KEYWORD_ONLY and p.name not in BY_NAME_ONLY:
                assert f"{p.name}=" not in then, f"{name} refuses {p.name} by position"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("release, command", each("flags"))
def test_every_command_has_its_flags(release, command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module(command, run_name="__main__", alter_sys=True)
    listed = re.findall(r"--[a-z-]+", capsys.readouterr().out)
    assert set(INTERFACES[release]["flags"][command]) <= set(listed)


@pytest.mark.parametrize("release", INTERFACES)
def test_each_setting_keeps_its_group_and_those_that_are_fixed_keep_their_default(release):
    now = {f.name: f for f in dataclasses.fields(spg.Settings)}
    for name, (group, default) in INTERFACES[release]["settings"].items():
        assert now[name].metadata["group"] == group
        assert now[name].default == default or group in ("run", "memory")


@pytest.mark.parametrize("release, label", each("splits"))
def test_the_generated_splits_are_the_same(release, label):
    task = TASKS[label.split()[-1]]
    data = (task.for_tiny() if "tiny" in label else task).load("", "", True)
    wanted = INTERFACES[release]["splits"][label]
    assert spg.checksum(data.train, data.validation, data.test) == wanted


# ---- Stored runs ----


@pytest.fixture(params=INTERFACES)
def stored(request, tmp_path, monkeypatch):
    """Work in a folder that holds the release's runs, and the model that they were trained from."""
    with tarfile.open(RELEASED / request.param / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # They were made on a CPU.
    return request.param


def own_model(settings=None):
    model, tokenizer = spg.load_llada("llada")
    spg.add_lora(model, 4, 8)
    spg.train(LETTERS, model, tokenizer, settings=settings)


def d1():
    settings = spg.parse_flags(LETTERS, kind=baselines.Settings)[1]
    spg.train(LETTERS, None, None, *baselines.METHODS["d1"](), settings)


def released_sudoku_reward(problem, text):
    """It subtracts a quarter for each changed clue, and pays only for exactly 16 digits."""
    grid = find_digits(text)
    if len(grid) != 16:
        return 0.0
    cells = list(zip(problem["puzzle"], grid, problem["solution"]))
    right = sum(clue == "0" and digit == wanted for clue, digit, wanted in cells)
    changed = sum(clue not in ("0", digit) for clue, digit, _ in cells)
    return max(0.0, right / problem["puzzle"].count("0") - 0.25 * changed)


def tiny_with_the_released_reward():
    task = dataclasses.replace(TASKS["sudoku"], reward=released_sudoku_reward)
    with patch.dict(TASKS, sudoku=task):
        spg.main()


def assert_went_on_as_it_would_have(name, rounds):
    """Rounding differs between machines, and grows. So only the first `rounds` are compared."""
    found, wanted = lines(f"{name}/metrics.jsonl"), lines(f"{name}-whole/metrics.jsonl")
    assert len(found) == len(wanted)
    for ours, theirs in zip(found[:rounds], wanted):
        for key in theirs.keys() - {"seconds"}:
            assert ours[key] == theirs[key] or abs(ours[key] - theirs[key]) < 1e-4, (ours, key)

    ours, theirs = (
        json.loads(Path(f, "summary.json").read_text()) for f in (name, f"{name}-whole")
    )
    assert ours["before"] == theirs["before"]
    assert ours["after"]["accuracy"] == pytest.approx(theirs["after"]["accuracy"], abs=0.03)
    assert ours.keys() >= theirs.keys() and ours["after"].keys() >= theirs["after"].keys()
    answers = lines(f"{name}/generations.jsonl")
    assert answers[0].keys() >= lines(f"{name}-whole/generations.jsonl")[0].keys()


@pytest.mark.parametrize(
    "stored, start, rounds",
    [
        ("4bb77ea", tiny_with_the_released_reward, 44),
        ("4bb77ea", spg.main, 42),  # From round 43 on it gets today's reward.
        ("f7b946b", spg.main, 4),  # This one has Muon's state.
    ],
    indirect=["stored"],
)
def test_a_stopped_tiny_run_resumes(stored, monkeypatch, start, rounds):
    monkeypatch.setattr(sys, "argv", ["spg.py", "--task", "sudoku", "--out", "tiny", "--resume"])
    start()
    assert_went_on_as_it_would_have("tiny", rounds)


@pytest.mark.parametrize(
    "name, start, flags, rounds",
    [
        ("lora", lambda: spg.train(LETTERS), "--model llada --seed 3", 4),
        ("own-model", own_model, "", 4),
        ("own-model", lambda: own_model(own_settings()), "", 4),
        ("d1", d1, "--model llada --method d1", 4),
    ],
)
def test_a_stopped_run_resumes(stored, monkeypatch, name, start, flags, rounds):
    monkeypatch.setattr(sys, "argv", ["spg.py", *flags.split(), "--out", name, "--resume"])
    start()
    assert_went_on_as_it_would_have(name, rounds)


def own_settings():
    return spg.Settings(**LETTERS.defaults, out="own-model", resume=True)


@pytest.mark.parametrize("command", FIRST["defaults"])
def test_a_checkpoint_of_the_first_release_gets_its_defaults(command, tmp_path):
    """It holds neither the "run" nor the "memory" settings, and none that came later."""
    settings = {name: default for name, (_, default) in FIRST["settings"].items()}
    settings |= FIRST["defaults"][command]
    fixed = {"--task": TASKS[command.split()[1]].name}
    for name, (group, _) in FIRST["settings"].items():
        if group not in ("run", "memory"):
            fixed["--" + name.replace("_", "-")] = settings[name]
    header = {"format_version": "1", "state": json.dumps({"fixed": fixed})}
    save_file({"now/any": torch.zeros(1)}, tmp_path / "checkpoint.safetensors", header)

    found = spg.parse_flags(argv=[*command.split(), "--out", str(tmp_path), "--resume"])[1]
    assert found == spg.Settings(
        **settings | {"out": str(tmp_path), "resume": True}, log_completions=0
    )


def test_a_stored_adapter_loads_whole_and_gives_the_same_answers(stored):
    model = spg.load_llada("llada")[0]
    spg.load_adapter(model, "lora/adapter")
    for name, tensor in load_file("lora/adapter/adapter_model.safetensors").items():
        assert model.get_parameter(name.removeprefix(spg.PEFT_PREFIX)).equal(tensor)

    flags = ["--model", "llada", "--adapter", "lora-whole/adapter", "--eval-only", "--out", "test"]
    spg.train(LETTERS, settings=spg.parse_flags(LETTERS, flags)[1])
    found, wanted = lines("test/generations.jsonl"), lines("lora-whole/generations.jsonl")
    assert [row["completion"] for row in found] == [row["completion"] for row in wanted]


@pytest.mark.parametrize(
    "name, task, ask",
    [("tiny", TASKS["sudoku"], "0410100040210104"), ("lora", LETTERS, '{"question": "0"}')],
)
def test_a_stored_run_can_be_asked_and_tested(stored, name, task, ask):
    asked = spg.fit(task, from_run=name, ask=ask)
    spg.fit(task, from_run=name, eval_only=True, eval_limit=1, out="test")
    assert asked["completion"] == lines("test/generations.jsonl")[0]["completion"]
    if (stored, name) == ("4bb77ea", "tiny"):  # The warm start alone gets this one wrong.
        assert asked["correct"]
    if name == "lora":
        ours, theirs = (load_file(f"{f}/adapter/adapter_model.safetensors") for f in ("test", name))
        assert ours.keys() == theirs.keys() and all(ours[k].equal(theirs[k]) for k in ours)


def test_fill_block_takes_the_dice_and_the_cached_model_of_the_release(llada):
    model, block = spg.load_llada(llada)[0], slice(2, 6)
    ids, is_real = spg.pad(model, [[1, 2]], [[]], 4)
    dice = spg.Dice.roll(1, 2, range(2, 6), [7], ids.device)
    cached = spg.with_block_cache(model, block)
    filled = spg.fill_block(cached, ids, is_real, block, [2, 2], dice, 1.0, False)
    assert filled[:, block].equal(spg.generate(model, [[1, 2]], 4, 2, 4, 1.0, True, seeds=[7]))
    with pytest.raises(spg.InputError, match="multiple"):
        spg.generate(model, [[1, 2]], 5, 2, 4)


def test_a_run_stored_without_its_first_weights_says_so(stored):
    with pytest.raises(spg.InputError, match="tiny has not kept its first weights"):
        spg.fit(TASKS["sudoku"], from_run="tiny", first=True)
