"""Weights are never validated on what they trained on, nor tested on what they saw at all."""

import os
import re
from pathlib import Path

import pytest
from helpers import command, lines, refused, write_lines

import spg
from spg_support.grids import all_grids
from tasks import TASKS

pytestmark = pytest.mark.usefixtures("here")
BRIEFLY = ["--rounds=1", "--prompts=1", "--group-size=2", "--gen-length=4", "--block-length=4"]


def write(name, questions):
    write_lines(name, [{"question": question, "answer": "1"} for question in questions])


def questions_of(folder):
    return [row["problem"]["question"] for row in lines(f"{folder}/generations.jsonl")]


def write_every_grid():
    rows = [f"0{grid[1:]},{grid}" for grid in all_grids()]
    Path("grids.csv").write_text("\n".join(["puzzle,solution", *rows, rows[0]]))


def grids_of(folder):
    return [row["problem"]["solution"] for row in lines(f"{folder}/generations.jsonl")]


@pytest.fixture
def first(llada, here):
    """The run `a`. It draws one of its six problems, and validates on some of the others."""
    write("train.jsonl", [f"What's {i}?" for i in range(6)])
    write("test.jsonl", ["New?"])
    model = ["--task=gsm8k", "--model", llada, "--eval-data=test.jsonl"]
    command(*model, *BRIEFLY, "--lora-rank=2", "--train-data=train.jsonl", "--out=a")
    return model


@pytest.mark.parametrize("source", ["--from-run=a", "--adapter=a/adapter"])
def test_a_later_test_leaves_out_what_was_trained_on(first, capsys, source):
    write("mixed.jsonl", [*(f"WHAT’S {i}?" for i in range(6)), "Fresh?", "fresh?", "Other?"])
    flags = [*first, source, "--eval-only", "--gen-length=4", "--block-length=4"]
    summary = command(*flags, "--eval-data=mixed.jsonl", "--out=b")
    assert questions_of("b") == ["Fresh?", "Other?"]
    assert (summary["left_out"], summary["after"]["n"]) == (6, 2)
    assert re.search(r"\b6 problem.*seen", capsys.readouterr().out)

    with refused("--eval-data.*seen"):
        command(*flags, "--eval-data=train.jsonl")


@pytest.mark.parametrize("source", ["--from-run=a", "--adapter=a/adapter"])
def test_the_record_passes_from_run_to_run(first, source):
    write("second.jsonl", ["Second?", "Third?", "Fourth?"])
    command(*first, source, *BRIEFLY, "--train-data=second.jsonl", "--out=b")
    command("--resume", "--rounds=2", "--out=b")

    write("mixed.jsonl", ["What's 3?", "Second?", "New?"])
    command("--from-run=b", "--eval-only", "--eval-data=mixed.jsonl", "--out=c")
    assert questions_of("c") == ["New?"]


@pytest.fixture
def validated(monkeypatch):
    """The questions of the latest validation."""
    questions = set()
    evaluate = spg.Trainer.evaluate

    def note(trainer, problems, label, *texts):
        if label == "validation":
            questions.clear()
            questions.update(problem["question"] for problem in problems)
        return evaluate(trainer, problems, label, *texts)

    monkeypatch.setattr(spg.Trainer, "evaluate", note)
    return questions


def split_of(train_file):
    data = TASKS["gsm8k"].load(train_file, "test.jsonl", True)
    return [{problem["question"] for problem in part} for part in (data.train, data.validation)]


@pytest.mark.parametrize("source", ["--from-run=%s", "--adapter=%s/adapter"])
def test_a_new_run_validates_on_nothing_that_its_weights_trained_on(
    llada, validated, capsys, source
):
    write("test.jsonl", [f"Test {i}?" for i in range(20)])
    write("small.jsonl", [f"{i}?" for i in range(60)])
    write("grown.jsonl", [f"{i}?" for i in range(80)])
    flags = ["--task=gsm8k", "--model", llada, "--eval-data=test.jsonl", *BRIEFLY]
    trained, first_validation = split_of("small.jsonl")
    _, offered = split_of("grown.jsonl")
    assert offered & trained and offered & first_validation

    command(*flags, "--lora-rank=2", "--train-data=small.jsonl", "--out=a")
    command(*flags, source % "a", "--train-data=small.jsonl", "--out=same")
    assert validated == first_validation and "leaves out" not in capsys.readouterr().out

    command(*flags, source % "same", "--train-data=grown.jsonl", "--out=b")
    assert validated == offered - trained
    assert f"leaves out {len(offered & trained)} problem" in capsys.readouterr().out
    validated.clear()
    command("--resume", "--rounds=2", "--out=b")
    assert validated == offered - trained

    # `b` has trained on most of what `a` only validated on.
    command(*flags, source % "b", "--train-data=small.jsonl")
    assert validated == first_validation & offered


def test_with_nothing_left_to_validate_on_the_last_weights_are_kept(first, capsys):
    trained, _ = split_of("train.jsonl")
    write("again.jsonl", sorted(trained))
    assert (
        command("--from-run=a", *BRIEFLY, "--train-data=again.jsonl", "--out=b")["best_round"] == 1
    )
    assert "last weights" in capsys.readouterr().out
    assert "validation_accuracy" not in lines("b/metrics.jsonl")[0]


def test_a_sudoku_is_known_by_its_grid():
    command("--tiny", "--warm-steps=0", "--rounds=1", "--eval-limit=1", "--out=a")
    data = TASKS["sudoku"].load("", "", True)
    known = {problem["solution"] for problem in data.train + data.validation}

    # No training puzzle has just one blank.
    write_every_grid()
    summary = command("--from-run=a", "--eval-only", "--eval-data=grids.csv", "--out=b")
    assert grids_of("b") == [grid for grid in all_grids() if grid not in known]
    assert (summary["after"]["n"], summary["left_out"]) == (88, 200)


def test_fresh_weights_lose_only_the_grids_that_are_shown_or_trained_on(llada, monkeypatch):
    write_every_grid()
    monkeypatch.setattr(spg, "encode_prompt", lambda tokenizer, text: [1])  # for speed
    flags = ["--eval-data=grids.csv", "--gen-length=4", "--block-length=4", "--denoise-steps=1"]
    summary = command(*flags, "--model", llada, "--eval-only", "--out=a")
    shown = TASKS["sudoku"].load("", "grids.csv", False).preamble
    assert grids_of("a") == [grid for grid in all_grids() if grid not in shown]
    assert (summary["after"]["n"], summary["left_out"]) == (285, 3)

    flags += ["--tiny", "--warm-steps=0"]
    for mode, counts in [("--eval-only", (288, 0)), ("--rounds=1", (188, 100))]:
        summary = command(*flags, mode)
        assert (summary["after"]["n"], summary["left_out"]) == counts


def test_an_empty_eval_data_is_inherited_and_an_unknown_past_needs_one(llada):
    flags = ["--task=countdown", "--model", str(llada)]
    command(*flags, *BRIEFLY, "--lora-rank=2", "--eval-data=", "--eval-limit=1", "--out=a")

    def test_set(*flags):
        return spg.parse_flags(argv=flags)[1].eval_data

    assert test_set("--from-run=a") == test_set("--resume", "--out=a") == ""
    assert test_set(*flags, "--adapter=a/adapter") == "paper"

    # Another program's adapter has no record of its problems.
    path = Path("a/adapter/adapter_model.safetensors")
    path.write_bytes(path.read_bytes().replace(b'"spg"', b'"xyz"'))
    flags += ["--adapter=a/adapter"]
    for other in ([], ["--eval-only"], ["--check"], ["--task=sudoku"]):
        with refused("record.*--eval-data"):
            test_set(*flags, *other)
    assert test_set(*flags, "--eval-data=paper") == "paper"
    assert test_set(*flags, "--task=gsm8k") == ""
    assert command(*flags, *BRIEFLY, "--ask=3 5 7=22")["correct"] is False

    # Their run has a test set of its own.
    command(*flags, *BRIEFLY, "--eval-data=", "--eval-limit=1", "--out=b")
    assert test_set("--from-run=b") == test_set("--resume", "--out=b") == ""


def test_stored_data_paths_work_from_any_folder_and_may_move(first, here, monkeypatch):
    (here / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write("test.jsonl", ["A namesake?"])
    command("--from-run=../a", "--eval-only", "--out=b")
    assert questions_of("b") == ["New?"]
    assert not spg.parse_flags(argv=["--from-run=../a", "--task=math"])[1].eval_data

    os.rename("../test.jsonl", "moved.jsonl")
    for flags in (["--from-run=../a", "--eval-only"], ["--out=../a", "--resume"]):
        with refused("test.jsonl"):
            command(*flags)
        assert command(*flags, "--eval-data=moved.jsonl")["after"]["n"] == 1
    with refused("data differs.*--from-run"):
        command("--out=../a", "--resume", "--eval-data=test.jsonl")
