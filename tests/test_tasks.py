"""Rewards, prompts, generated data and teachers, against hand calculations and brute force."""

import json
import math
import re
import subprocess
import sys
import zlib
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import permutations, product
from pathlib import Path
from random import Random
from statistics import fmean

import pytest
from helpers import SOLVED, SUDOKU, tagged

import tasks
from tasks import TASKS, find_answer, read_problems, worked_example

# Every valid Sudoku grid, built without our solver: rows, then pairs of rows, then grids.
ROWS = ["".join(row) for row in permutations("1234")]
BANDS = [a + b for a, b in product(ROWS, ROWS) if len(set(a[:2] + b[:2])) == 4]
STACKS = [top + bottom for top, bottom in product(BANDS, BANDS)]
GRIDS = [grid for grid in STACKS if all(len(set(grid[i::4])) == 4 for i in range(4))]


def reward(name, text):
    return TASKS[name].reward(SOLVED[name][0], text)


@cache
def generated(name, is_tiny=False):
    task = TASKS[name].for_tiny() if is_tiny else TASKS[name]
    return task.load("", "", True)


def grids_of(problems):
    return {problem["solution"] for problem in problems}


def test_importing_the_tasks_loads_no_torch():
    program = "import sys, tasks; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=Path(tasks.__file__).parent, check=True)


# ---- Rewards ----


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gsm8k", tagged("18"), 3),
        ("gsm8k", tagged("19"), 1),
        ("gsm8k", tagged("19.5"), 0.5),
        ("gsm8k", tagged("19.5") + "</reasoning>", 0.375),
        ("gsm8k", r"\boxed{18}", 2.5),
        ("gsm8k", tagged(""), 0),
        ("gsm8k", "</reasoning><reasoning><answer>19</answer>", 0.5),
        ("math", tagged(r"\boxed{0.75}"), 3),
        ("math", tagged(r"\boxed{1}"), 1),
        ("math", tagged("1"), 0.75),
        ("math", r"\boxed{1}", 0.5),
        ("math", r"</answer><answer>\boxed{1}", 0.5),
        ("math", "1", 0.25),
        ("math", r"<answer></answer>\boxed", 0.25),
        ("math", tagged(r"\boxed{}"), 0.25),
        ("countdown", tagged("The expression is 7 + 5 x 3 = 22."), 1),
        ("countdown", tagged("3 + 5 + 7 = 22"), 0.1),
        ("countdown", tagged("3 * 5"), 0),
        ("sudoku", tagged("1234\n3412\n2143\n4321"), 1),
        ("sudoku", tagged("1134341221434321"), 8 / 9),
        ("sudoku", tagged("2234341221434321"), 0.75),
        ("sudoku", tagged("2244311143434341"), 0.75**7),
        ("sudoku", tagged(SUDOKU["puzzle"]), 0),
        ("sudoku", tagged(SUDOKU["solution"] + "1"), 0.5),
        ("sudoku", tagged(SUDOKU["solution"][:15]), 8 / 9 * 0.5),
        ("sudoku", tagged(SUDOKU["solution"][:14]), 8 / 9 * 0.75 * 0.5),  # a clue is missing
        ("sudoku", tagged("I give up"), 0),
    ],
)
def test_each_part_of_each_reward(name, text, expected):
    assert reward(name, text) == pytest.approx(expected)

    # Text after the end changes nothing.
    for end in ("<|endoftext|>", "<|eot_id|>"):
        for later in (tagged(SOLVED[name][1]), "<answer>1"):
            assert reward(name, text + end + later) == pytest.approx(expected)


@pytest.mark.parametrize("name", SOLVED)
def test_a_right_answer_outranks_every_wrong_one(name):
    rng = Random(0)
    problem, answer = SOLVED[name]
    debris = [*"1234+-*/^(){}[],.= \n$²", r"\frac", r"\boxed{", "<answer>", "</answer>", " or ", ""]

    # Damage a right answer in up to four places near its end.
    paid = {True: [], False: []}
    for _ in range(1000):
        text = rng.choice([tagged(answer), rf"\boxed{{{answer}}}"])
        for _ in range(rng.randrange(5)):
            at = rng.randrange(max(0, len(text) - 40), len(text) + 1)
            text = text[:at] + rng.choice(debris) + text[at + rng.randrange(2) :]
        earned, is_correct = TASKS[name].grade(problem, text)
        paid[is_correct].append(earned)
    assert min(paid[True]) > max(paid[False]) >= min(paid[False]) >= 0


@pytest.mark.parametrize("name", SOLVED)
def test_real_wrong_answers_differ_in_reward(shared, name):
    rows = read_problems(shared / "reference" / "verdicts" / f"{name}.jsonl")
    graded = [TASKS[name].grade(row["problem"], row["completion"]) for row in rows]
    wrong = [earned for earned, is_correct in graded if not is_correct]
    assert max(Counter(wrong).values()) <= 0.9 * len(wrong)


def test_sudokus_penalty_and_a_puzzle_with_several_solutions():
    assert tasks.sudoku_reward(SUDOKU, tagged("2244341221434321"), penalty=0.5) == 0.25
    problem = SUDOKU | {"puzzle": "1234000000000000"}
    assert TASKS["sudoku"].is_correct(problem, tagged("1234432121433412"))


def test_a_score_has_wilsons_interval_and_counts_blanks_as_the_paper_does():
    wrong = ["2244341221434321", SUDOKU["solution"] + "1234", "12343", ""]  # 9, 9, 3 and 0 right
    texts = [tagged(digits) for digits in [SUDOKU["solution"]] * 6 + wrong]
    verdicts = [TASKS["sudoku"].is_correct(SUDOKU, text) for text in texts]
    score = TASKS["sudoku"].score([SUDOKU] * 10, texts, verdicts)

    # Wilson's ends are the rates from which the result lies 1.96 deviations away.
    for p in score.pop("interval"):
        assert abs(0.6 - p) / math.sqrt(p * (1 - p) / 10) == pytest.approx(1.96)
    assert score == {"accuracy": 0.6, "n": 10, "cell_accuracy": 75 / 90}


@pytest.mark.parametrize("broken", [lambda: math.nan, lambda: None, lambda: "1", lambda: 1 / 0])
def test_a_broken_reward_names_the_task_and_the_problem(broken):
    task = replace(TASKS["math"], reward=lambda problem, text: broken())
    with pytest.raises(ValueError, match="math.*two.*lines") as caught:
        task.grade({"question": "two\nlines"}, "")
    assert caught.value.__cause__ and task.own_parts() == ["reward"]


# ---- Generated data ----


@pytest.mark.parametrize(
    ("name", "is_tiny", "checksums"),
    [
        ("sudoku", False, [2859086635, 3932180404, 4262127033]),
        ("sudoku", True, [2859086635, 3932180404, 4262127033]),
        ("countdown", False, [352689915, 2227456290, 1382066370]),
        ("countdown", True, [1186113013, 857170705, 4192242277]),
    ],
)
def test_the_splits_are_those_of_stored_runs_and_do_not_overlap(name, is_tiny, checksums):
    splits = generated(name, is_tiny)
    parts = (splits.train, splits.validation, splits.test)
    assert [zlib.crc32(ascii(part).encode()) for part in parts] == checksums

    keys = [set(map(splits.key, part)) for part in parts]
    assert len(set.union(*keys)) == sum(map(len, keys))
    assert not splits.is_papers_test


def results(a, b):
    return {a + b, a - b, b - a, a * b, Fraction(a, b), Fraction(b, a or 1)}


def test_countdown_problems_can_be_solved():
    for problem in generated("countdown").test + generated("countdown", True).test:
        orders = permutations(problem["numbers"])
        made = [results(inner, c) for a, b, c in orders for inner in results(a, b)]
        assert problem["target"] in set.union(*made)


def test_sudoku_puzzles_have_one_solution():
    for problem in generated("sudoku").test + generated("sudoku").train[::50]:
        fits = re.compile(problem["puzzle"].replace("0", "."))
        assert list(filter(fits.match, GRIDS)) == [problem["solution"]]


@pytest.mark.parametrize(("count", "kept"), [(188, 188), (229, 188), (288, 188)])
def test_a_sudoku_test_file_leaves_100_grids_and_leaks_none(tmp_path, count, kept):
    test = [{"puzzle": "0" + grid[1:], "solution": grid} for grid in GRIDS[:count]]
    (tmp_path / "test").write_text(json.dumps(test))
    splits = TASKS["sudoku"].load("", str(tmp_path / "test"), True)

    seen = grids_of(splits.train + splits.validation)
    assert (len(seen), len(splits.test)) == (100, kept)
    assert not seen & grids_of(splits.test)
    assert set(re.findall("[1-4]{16}", splits.preamble)) <= grids_of(splits.train)
    assert splits.left_out == count - kept
    assert (f"left out {count - kept}" in splits.notes[-1]) == (kept < count)

    alone = TASKS["sudoku"].load("", str(tmp_path / "test"), False)
    assert (alone.train, alone.test, alone.preamble) == ([], test, splits.preamble)


# ---- Sudoku's worked examples ----


def test_an_imitation_of_the_examples_is_sound_and_earns_1():
    hardest = {"puzzle": "1000000200400300", "solution": "1234341221434321"}  # 12 blanks
    for problem in [hardest, *generated("sudoku").train[::20]]:
        reply = "".join(worked_example(problem).partition("<reasoning>")[1:])
        assert tasks.sudoku_reward(problem, reply) == 1

        # Each step follows from the clues and the steps before it.
        grid = dict(zip(product(range(4), range(4)), problem["puzzle"]))
        for row, column, seen, digit in re.findall(r"R(\d)C(\d) sees (\d+), so (\d)", reply):
            y, x = int(row) - 1, int(column) - 1
            peers = [
                (i, j) for i, j in grid if i == y or j == x or (i // 2, j // 2) == (y // 2, x // 2)
            ]
            assert set(seen) == {grid[peer] for peer in peers} - {"0"} == set("1234") - {digit}
            grid[y, x] = digit
        assert "".join(grid.values()) == problem["solution"]


def test_only_lladas_sudoku_prompt_has_examples():
    task = TASKS["sudoku"]
    prompt = task.with_preamble(generated("sudoku").preamble).prompt(SUDOKU)
    assert prompt.count("Solved:") == 3 and "R1: 1030\nR2: 0402" in prompt.rpartition("Solve ")[2]
    assert task.has_preamble and not task.for_tiny().has_preamble
    assert generated("sudoku", True).preamble == ""


# ---- The tiny model's teachers ----


def test_sudokus_teacher_writes_training_grids_but_does_not_solve():
    train = generated("sudoku").train
    teacher = TASKS["sudoku"].teacher(train)
    rng = Random(0)
    grids = [find_answer(teacher(problem, rng)) for problem in train]
    assert set(grids) == grids_of(train)

    # One clue leaves a quarter of the grids.
    solved = fmean(grid == problem["solution"] for grid, problem in zip(grids, train))
    assert solved == pytest.approx(4 / len(set(grids)), rel=0.25)
    assert find_answer(teacher({"puzzle": "0" * 16}, rng)) in grids


def test_who_teaches():
    assert replace(TASKS["sudoku"], demonstrate=print).teacher([SUDOKU]) is print
    without = replace(TASKS["math"], demonstrate=None)
    assert without.teacher([]) is None and not without.can_teach()
    assert all(task.can_teach() for task in TASKS.values())


def test_countdowns_teacher_is_right_two_times_in_five():
    task = TASKS["countdown"].for_tiny()
    problem = {"numbers": [3, 5, 7], "target": 8}
    rng = Random(0)
    rewards = Counter(task.reward(problem, task.demonstrate(problem, rng)) for _ in range(200))
    assert set(rewards) == {0.1, 1} and 55 < rewards[1] < 105
    assert task.prompt(problem) == "7 5 3= 8"


@pytest.mark.parametrize("name", ["gsm8k", "math"])
def test_a_reference_is_shown_only_if_it_fits(name):
    task = TASKS[name].for_tiny()
    for digits in range(1, 80):
        problem = {"question": "?", "answer": "7" * digits}
        shown = task.demonstrate(problem, Random(0))
        assert len(re.findall("</?answer>|.", shown)) < task.defaults["gen_length"]
        assert task.is_correct(problem, shown) or digits > 13


# ---- --ask ----

OWN = replace(TASKS["gsm8k"], name="own", reward=pytest.fail, is_correct=pytest.fail)


@pytest.mark.parametrize(
    ("task", "typed", "problem", "verdict", "bad"),
    [
        (TASKS["sudoku"], "1.3./.4.2/21../..2.", SUDOKU, True, ["123", "11" + "0" * 14, GRIDS[0]]),
        (TASKS["countdown"], "3, 5, 7 = 22", SOLVED["countdown"][0], False, ["3 5 7", "3 x=4"]),
        (TASKS["math500"], " Halve 1. ", {"question": "Halve 1."}, None, [" ", "\udcff"]),
        (OWN, '{"question": "?"}', {"question": "?"}, None, ["text", "[1]", '{"a": 1}']),
    ],
)
def test_a_typed_problem(task, typed, problem, verdict, bad):
    assert task.read_asked(typed) == problem
    assert task.check_asked(problem, tagged(SUDOKU["solution"])) is verdict
    for text in bad:
        with pytest.raises(ValueError, match="^--ask .*--ask "):
            task.read_asked(text)
