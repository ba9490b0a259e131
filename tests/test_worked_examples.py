"""Weights keep the worked examples that began their Sudoku prompts, whatever they are tested on."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from helpers import ROOT, command, lines, rewrite, write_lines

import spg
from experiments import evaluate
from spg_support import adapters
from spg_support.grids import all_grids
from tasks import TASKS

BRIEFLY = ["--model=llada", "--eval-limit=1", "--gen-length=4", "--block-length=4"]
ROUND = ["--rounds=1", "--prompts=1", "--group-size=2", "--updates=1"]
UNKNOWN = "worked examples"  # The run speaks of them only if it does not know them.


def preamble_for(eval_file):
    return TASKS["sudoku"].load("", eval_file, False).preamble


def grids_in(preamble):
    return set(re.findall("[1-4]{16}", preamble))


def write_puzzles(name, grids):
    write_lines(name, [{"puzzle": f"0{grid[1:]}", "solution": grid} for grid in grids])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The runs of 0.3.0, and `new`. That one trains on a file with none of its examples' grids."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(ROOT / "tests/released/936537a/runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_puzzles("other.jsonl", all_grids()[:40:4])
        shown = grids_in(preamble_for("sudoku.csv"))
        write_puzzles("train.jsonl", [grid for grid in all_grids()[2::4] if grid not in shown])
        data = ["--train-data=train.jsonl", "--eval-data=sudoku.csv"]
        command(*BRIEFLY, *ROUND, *data, "--lora-rank=2", "--out=new")
    return folder


@pytest.fixture(autouse=True)
def asked(stored, here, monkeypatch):
    """Work beside the stored runs. Gives the set of preambles that the model has been shown."""
    shutil.copytree(stored, here, dirs_exist_ok=True)
    preambles = set()
    encode_prompt = spg.encode_prompt

    def note(tokenizer, text):
        preambles.add(text.rpartition("Solve this")[0])
        return encode_prompt(tokenizer, text[-20:])  # The rest would only slow the test.

    monkeypatch.setattr(spg, "encode_prompt", note)
    return preambles


def examine(*flags):
    return command(*BRIEFLY, "--eval-only", "--eval-data=other.jsonl", *flags)


@pytest.mark.parametrize("source", ["--from-run=new", "--adapter=new/adapter"])
def test_a_test_on_another_file_has_the_prompt_of_training(asked, source):
    examine(source)
    evaluate.main([source, "--eval-data=other.jsonl", "--eval-limit=1", "--lengths=32"])
    assert asked == {preamble_for("sudoku.csv")} != {preamble_for("other.jsonl")}


def test_a_question_needs_no_file(asked, monkeypatch):
    wanted = preamble_for("sudoku.csv")
    monkeypatch.setattr("spg_support.data.read_text", lambda _: pytest.fail("it needs no data"))
    command("--from-run=new", "--ask=1030040221000020")
    assert asked == {wanted}


def test_the_examples_pass_from_run_to_run_and_through_another_task(asked):
    command("--from-run=new", *BRIEFLY, *ROUND, "--eval-data=other.jsonl", "--out=b")
    command("--resume", "--rounds=2", "--out=b")
    assert asked == {preamble_for("sudoku.csv")}

    asked.clear()
    command("--from-run=b", "--task=countdown", "--eval-data=", "--eval-only", *BRIEFLY, "--out=c")
    assert asked == {""}
    assert adapters.read_record("c/adapter").preambles == {"sudoku": preamble_for("sudoku.csv")}


def test_a_grid_that_the_examples_give_away_is_neither_tested_nor_validated(monkeypatch):
    shown = sorted(grids_in(preamble_for("sudoku.csv")))
    fresh = all_grids()[0]
    write_puzzles("shown.jsonl", [*shown, fresh])
    summary = examine("--from-run=new", "--eval-data=shown.jsonl", "--eval-limit=0", "--out=b")
    assert summary["left_out"] == 3
    assert [row["problem"]["solution"] for row in lines("b/generations.jsonl")] == [fresh]

    write_puzzles("train.jsonl", [*shown, *all_grids()[1:4]])
    data = ["--train-data=train.jsonl", "--eval-data=sudoku.csv"]
    write_puzzles("sudoku.csv", all_grids()[4:40:4])
    assert set(shown) & solutions(
        TASKS["sudoku"].load("train.jsonl", "sudoku.csv", True).validation
    )

    tried = set()
    test = spg.Trainer.evaluate

    def note(trainer, problems, label):
        tried.update(solutions(problems))
        return test(trainer, problems, label)

    monkeypatch.setattr(spg.Trainer, "evaluate", note)
    command("--from-run=new", *ROUND, *data, "--model=llada")
    assert tried and not tried & set(shown)


def solutions(problems):
    return {problem["solution"] for problem in problems}


# ---- Runs of 0.3.0 kept none ----


@pytest.mark.parametrize("name, eval_file", [("sudoku", ""), ("sudoku-file", "sudoku.csv")])
def test_an_older_run_s_examples_are_made_again(asked, capsys, name, eval_file):
    if eval_file:  # Its stored path is that of the folder in which it was recorded.
        rewrite(name, "changeable", eval_data=os.path.abspath(eval_file))
    examine(f"--from-run={name}", "--out=a")
    examine("--adapter=a/adapter")
    assert asked == {preamble_for(eval_file)} != {preamble_for("other.jsonl")}
    assert UNKNOWN not in capsys.readouterr().out


@pytest.mark.parametrize("fate", ["gone", "changed", "an adapter"])
def test_where_they_cannot_be_the_run_says_so_and_records_none(asked, capsys, fate):
    if fate == "changed":
        rewrite("sudoku-file", "changeable", eval_data="train.jsonl")
    source = "--adapter=sudoku-file/adapter" if fate == "an adapter" else "--from-run=sudoku-file"
    examine(source, "--out=a")
    assert asked == {preamble_for("other.jsonl")} and UNKNOWN in capsys.readouterr().out
    assert not Path("a/adapter").exists() or not adapters.read_record("a/adapter").preambles
