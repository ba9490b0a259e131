"""Tiny Sudoku's start must leave the solving to RL, and must not give away a held-out grid."""

from dataclasses import replace
from random import Random
from statistics import fmean

import pytest
from helpers import run

import spg
import tasks
from tasks import TASKS

SUDOKU = TASKS["sudoku"]
BRIEFLY = ["--tiny", "--warm-steps", 40, "--eval-only", "--eval-limit", 1]


@pytest.fixture(scope="module")
def data():
    return SUDOKU.load("", "", True)


def digits_of(answer):
    return answer.removeprefix("<answer>").partition("</answer>")[0]


def grids_of(problems):
    return {problem["solution"] for problem in problems}


def test_the_default_teacher_writes_valid_grids_but_does_not_solve(data):
    settings = spg.parse_flags(SUDOKU, ["--tiny"])[1]
    teacher = SUDOKU.teacher(settings.teacher, data.train)
    rng = Random(0)

    blanks_right = []
    is_solved = []
    for problem in data.train:
        grid = digits_of(teacher(problem, rng))
        cells = list(zip(problem["puzzle"], grid, problem["solution"], strict=True))
        assert grid in tasks.solutions("0" * 16)
        assert any(clue == digit for clue, digit, _ in cells)
        blanks_right += [digit == wanted for clue, digit, wanted in cells if clue == "0"]
        is_solved.append(grid == problem["solution"])

    # One clue does little better than a blind guess, and leaves a quarter of the grids.
    assert 0.25 < fmean(blanks_right) < 0.35
    assert fmean(is_solved) == pytest.approx(4 / len(grids_of(data.train)), rel=0.25)


@pytest.fixture
def shown(monkeypatch):
    """Collects the answers that a warm start would learn from."""
    answers = []

    def update(trainer, batch, round, number, lr):
        for completion in batch:
            answers.append(trainer.tokenizer.decode(completion.tokens))
        return []

    monkeypatch.setattr(spg.Trainer, "update", update)
    return answers


@pytest.mark.parametrize("has_own_test_set", [False, True])
def test_the_warm_start_shows_only_training_grids(data, shown, tmp_path, has_own_test_set):
    eval_data = ""
    if has_own_test_set:  # Its grids are ones that the default split trains on.
        rows = [f"{problem['puzzle']},{problem['solution']}" for problem in data.train[:50]]
        eval_data = str(tmp_path / "test.csv")
        (tmp_path / "test.csv").write_text("\n".join(["puzzle,solution", *rows]))
        data = SUDOKU.load("", eval_data, True)

    run(*BRIEFLY, "--eval-data", eval_data, "--out", tmp_path / "run", task=SUDOKU)

    grids = {digits_of(answer) for answer in shown}
    assert len(grids) > 150 and grids <= grids_of(data.train)
    assert not grids & grids_of(data.validation + data.test)


def test_a_puzzle_without_clues_gets_a_grid_too():
    problem = {"puzzle": "0" * 16, "solution": "1234341221434321"}
    teacher = tasks.one_clue_teacher([problem])
    assert digits_of(teacher(problem, Random(0))) == problem["solution"]


def test_the_habit_is_a_flag_away(shown, tmp_path):
    run(*BRIEFLY, "--teacher", "habit", "--out", tmp_path, task=SUDOKU)
    assert fmean(answer.count("1") for answer in shown) > 5  # A valid grid has four.


def test_a_teacher_of_your_own_takes_the_place_of_both(shown, tmp_path):
    mine = replace(SUDOKU, demonstrate=lambda problem, rng: "x" * 20)
    run(*BRIEFLY, "--out", tmp_path, task=mine)
    assert set(shown) == {"x" * 20}


def test_an_unknown_teacher_is_refused_before_the_folder_is_taken(tmp_path):
    with pytest.raises(SystemExit, match="--teacher must be habit or one-clue, not 'oracle'"):
        run(*BRIEFLY[:3], "--teacher", "oracle", "--out", tmp_path, task=SUDOKU)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name, answer", [("gsm8k", "192000000"), ("math", r"(3, \frac{\pi}{2})")])
def test_the_maths_teachers_have_room_for_their_answers(name, answer):
    demonstration = TASKS[name].demonstrate({"answer": answer}, Random(0))
    length = spg.parse_flags(TASKS[name], ["--tiny"])[1].gen_length
    assert answer in demonstration and len(spg.TinyTokenizer().encode(demonstration)) < length
