"""What each release stored must open, whole. released/record.py recorded these runs."""

import json
import os
import re
import shutil
import sys
import tarfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import (
    LETTERS,
    SMALL,
    command,
    letters,
    lines,
    questions,
    refused,
    rewrite,
    run,
    stored,
    texts,
    trainable,
)

import spg
from experiments import baselines
from spg_support.flags import as_flag
from spg_support.grader import find_digits
from spg_support.stored import read_state
from tasks import TASKS, loader

RELEASES = ["4bb77ea", "f7b946b", "1dfa8f5", "936537a", "80a97f6"]
FIRST, SECOND, THIRD, FOURTH, FIFTH = RELEASES


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in RELEASES:
        with tarfile.open(Path(__file__).parent / "released" / release / "runs.tar.xz") as archive:
            archive.extractall(folder / release, filter="data")
    return folder


@pytest.fixture(params=RELEASES)
def release(request, archives, here, monkeypatch):
    """Work in a folder that holds the release's runs, and the model that they were trained from."""
    shutil.copytree(archives / request.param, here, dirs_exist_ok=True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # They were made on a CPU.
    return request.param


def moved(release, name):
    """The settings that find a run's files. Since the fourth release, paths are whole."""
    if release not in (FOURTH, FIFTH) or name in ("tiny", "own-model"):
        return {}
    return {"model": "llada"} | ({"eval_data": "sudoku.csv"} if name == "sudoku-file" else {})


def lora():
    spg.train(LETTERS)


def own_model(settings=None):
    model, tokenizer = spg.load_llada("llada")
    spg.add_lora(model, 4, 8)
    spg.train(LETTERS, model, tokenizer, settings=settings)


def own_settings():
    own_model(spg.Settings(**SMALL, out="own-model", resume=True))


def own_reward():
    spg.train(replace(TASKS["countdown"], reward=letters, defaults=SMALL))


def d1():
    _, settings = spg.parse_flags(LETTERS, kind=baselines.Settings)
    spg.train(LETTERS, None, None, *baselines.METHODS["d1"](), settings)


def sudoku():
    with patch.dict(TASKS, sudoku=replace(TASKS["sudoku"], reward=letters)):
        spg.main()


WITH_SETS = [{"question": str(i), "set": {8, 1}} for i in range(20)]


def sets():
    spg.train(replace(LETTERS, load=loader(lambda: WITH_SETS[4:], lambda: WITH_SETS[:4], dict)))


def first_sudoku_reward(problem, text):
    """It subtracts a quarter for each changed clue, and pays only for exactly 16 digits."""
    grid = find_digits(text)
    if len(grid) != 16:
        return 0.0
    cells = list(zip(problem["puzzle"], grid, problem["solution"]))
    right = sum(clue == "0" and digit == wanted for clue, digit, wanted in cells)
    changed = sum(clue not in ("0", digit) for clue, digit, _ in cells)
    return max(0.0, right / problem["puzzle"].count("0") - 0.25 * changed)


def with_the_first_reward():
    with patch.dict(TASKS, sudoku=replace(TASKS["sudoku"], reward=first_sudoku_reward)):
        spg.main()


@pytest.mark.parametrize(
    "release, name, program, rounds",
    [
        (FIRST, "tiny", with_the_first_reward, 44),
        (SECOND, "tiny", spg.main, 4),
        (THIRD, "tiny", spg.main, 4),
        (THIRD, "habit", spg.main, 4),
        (THIRD, "own-reward", own_reward, 4),
        (FOURTH, "tiny", spg.main, 4),
        (FOURTH, "own-reward", own_reward, 4),
        (FOURTH, "sudoku", sudoku, 4),
        (FOURTH, "sudoku-file", sudoku, 4),
        (FOURTH, "sets", sets, 4),
        (FIFTH, "tiny", spg.main, 4),
        (FIFTH, "sudoku", sudoku, 4),
        (FIFTH, "sudoku-file", sudoku, 4),
        *[(release, "lora", lora, 4) for release in RELEASES],
        *[(release, "own-model", own_model, 4) for release in RELEASES],
        *[(release, "own-model", own_settings, 4) for release in RELEASES],
        *[(release, "d1", d1, 4) for release in RELEASES],
    ],
    indirect=["release"],
)
def test_a_stopped_run_goes_on_as_it_would_have(release, monkeypatch, name, program, rounds):
    flags = [f"{as_flag(setting)}={value}" for setting, value in moved(release, name).items()]
    monkeypatch.setattr(sys, "argv", ["spg.py", "--out", name, "--resume", *flags])
    program()

    # Rounding differs between machines, and grows. So only the first rounds are compared.
    found, wanted = lines(f"{name}/metrics.jsonl"), lines(f"{name}-whole/metrics.jsonl")
    assert len(found) == len(wanted)
    for ours, theirs in zip(found[:rounds], wanted):
        for key in theirs.keys() - {"seconds"}:
            assert ours[key] == pytest.approx(theirs[key], abs=1e-4), (ours, key)

    ours = json.loads(Path(name, "summary.json").read_text())
    theirs = json.loads(Path(f"{name}-whole/summary.json").read_text())
    assert ours["before"] == theirs["before"]
    assert ours["after"]["accuracy"] == pytest.approx(theirs["after"]["accuracy"], abs=0.03)
    assert ours.keys() >= theirs.keys() and ours["after"].keys() >= theirs["after"].keys()


@pytest.mark.parametrize("name", ["tiny", "lora"])
def test_a_stored_run_loads_whole(release, name):
    state = read_state(name, "")
    model, _ = spg.load(name, **moved(release, name))
    assert trainable(model) == stored(name, "now" if state.best_round is None else "best")


def test_a_damaged_checkpoint_of_any_release_is_refused(release):
    path = Path("tiny/checkpoint.safetensors")
    data = bytearray(path.read_bytes())
    data[-99] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        spg.load("tiny")


def test_a_stored_adapter_gives_the_same_answers(release):
    run("--model", "llada", "--adapter", "lora-whole/adapter", "--eval-only", "--out", "test")
    assert texts("test/generations.jsonl") == texts("lora-whole/generations.jsonl")


@pytest.mark.parametrize(
    "name, task, ask",
    [("tiny", TASKS["sudoku"], "0410100040210104"), ("lora", LETTERS, '{"question": "0"}')],
)
def test_a_stored_run_can_be_asked_and_tested(release, name, task, ask):
    asked = spg.fit(task, from_run=name, ask=ask, **moved(release, name))
    settings = {"eval_data": "", "eval_limit": 1, "out": "test"} | moved(release, name)
    spg.fit(task, from_run=name, eval_only=True, **settings)
    assert [asked["completion"]] == texts("test/generations.jsonl")


def test_first_weights_are_there_since_the_third_release(release):
    flags = ["--from-run", "tiny", "--first", "--rounds", 1, "--eval-limit", 1, "--out", "again"]
    if release in (FIRST, SECOND):
        with refused("first weights"):
            command(*flags, "--eval-data=")
        return
    command(*flags)
    wanted = lines("tiny/metrics.jsonl")[0]["elbo"]
    assert lines("again/metrics.jsonl")[0]["elbo"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("release", [FIRST], indirect=True)
@pytest.mark.parametrize("task", ["sudoku", "countdown"])
@pytest.mark.parametrize("is_tiny", [True, False])
def test_the_first_release_did_not_store_its_test_file_so_it_is_asked_for(release, task, is_tiny):
    rewrite("tiny", "fixed", task=task, tiny=is_tiny)
    with refused("--eval-data"):
        spg.parse_flags(argv=["--from-run=tiny"])
    assert spg.parse_flags(argv=["--from-run=tiny", "--eval-data="])


@pytest.mark.parametrize("release", [FIRST], indirect=True)
def test_final_answers_are_never_taken_for_the_first_release_s_first_ones(release):
    run("--out=lora", "--resume")
    for name in ("generations_before.jsonl", "summary.json"):
        os.remove(f"lora/{name}")
    assert run("--out=lora", "--resume")["before"] is None


@pytest.mark.parametrize("source", [{"from_run": "lora"}, {"adapter": "lora/adapter"}])
def test_weights_with_no_record_are_said_to_have_none(release, capsys, source):
    spg.fit(LETTERS, model="llada", eval_only=True, **source)
    assert ("cannot tell what" in capsys.readouterr().out) == (release not in (FOURTH, FIFTH))


@pytest.mark.parametrize("release", [FOURTH, FIFTH], indirect=True)
def test_an_older_record_gives_its_own_validation_set_or_none_of_its_problems(release, capsys):
    def count(task, **settings):
        spg.fit(task, model="llada", **{"rounds": 1} | settings)
        return int(re.search(r"(\d+) validation", capsys.readouterr().out)[1])

    assert count(LETTERS, from_run="lora", out="same") == 7
    assert count(LETTERS, resume=True, rounds=2, out="same") == 7

    # Of the training problems, numbers 7 to 29 are in the record.
    grown = replace(LETTERS, load=loader(questions(range(7, 45)), questions(range(7)), dict))
    offered = grown.load("", "", True).validation
    fresh = sum(int(problem["question"].strip("?")) >= 30 for problem in offered)
    assert 0 < fresh < 7
    assert count(grown, from_run="lora") == count(grown, from_run="same") == fresh
    assert count(LETTERS, adapter="lora/adapter") == 0  # An adapter does not know its splits.


@pytest.mark.parametrize("release", [THIRD], indirect=True)
def test_an_old_run_keeps_its_test_set_and_its_adapter_needs_one(release):
    assert spg.parse_flags(TASKS["countdown"], ["--from-run=own-reward"])[1].eval_data == ""
    with refused("--eval-data"):
        spg.parse_flags(TASKS["countdown"], ["--model=llada", "--adapter=own-reward/adapter"])


@pytest.mark.parametrize("release", [FOURTH], indirect=True)
def test_a_set_that_was_hashed_as_it_printed_is_still_left_out_of_a_test(release):
    task = replace(LETTERS, load=loader(list, lambda: WITH_SETS, dict))
    summary = spg.fit(task, model="llada", from_run="sets", eval_only=True)
    assert (summary["left_out"], summary["after"]["n"]) == (16, 4)


@pytest.mark.parametrize("release", [FIRST], indirect=True)
def test_the_first_release_may_need_to_be_told_where_its_adapter_has_moved(release):
    rewrite("lora", "fixed", adapter="gone")
    os.rename("lora/adapter", "moved")
    with refused("--adapter gone"):
        run("--out", "lora", "--resume")
    run("--out", "lora", "--resume", "--adapter", "moved")
    assert len(lines("lora/metrics.jsonl")) == 4


@pytest.mark.parametrize("release", [FIRST], indirect=True)
@pytest.mark.parametrize(
    "task, is_tiny, rounds, eval_every",
    [("sudoku", True, 80, 0), ("countdown", True, 160, 0), ("sudoku", False, 625, 25)],
)
def test_the_first_release_s_runs_get_its_defaults(release, task, is_tiny, rounds, eval_every):
    """Its checkpoints hold neither the "run" nor the "memory" settings."""
    rewrite("tiny", "fixed", task=task, tiny=is_tiny)
    _, s = spg.parse_flags(argv=["--out", "tiny", "--resume"])
    assert (s.rounds, s.eval_every, s.eval_data, s.log_completions) == (rounds, eval_every, "", 0)
