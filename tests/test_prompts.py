"""Whether LLaDA can learn from each task: its replies must fit, and imperfect ones must be graded.

`pytest tests/test_prompts.py -s` prints the figures that docs/tasks.md gives.
"""

import re

import pytest
import regex

from spg_support.data.files import read_problems
from spg_support.grading.answers import find_answer, find_digits
from tasks import FORMAT, SUDOKU, TASKS, load_sudoku, worked_example

# The pieces into which a tokenizer like LLaDA's first cuts a text. Most become one token.
PIECE = regex.compile(
    r"""
      '(?i:[sdmt]|ll|ve|re)              # the end of a contraction
    | [^\r\n\p{L}\p{N}]?+ \p{L}+         # a word, with the space or mark before it
    | \p{N}                              # one digit
    | [ ]? [^\s\p{L}\p{N}]++ [\r\n]*     # punctuation
    | \s*[\r\n] | \s+(?!\S) | \s+        # white space
    """,
    regex.VERBOSE,
)
GEN_LENGTH = 256


def count_tokens(text):
    return len(PIECE.findall(text))


def test_the_token_count_on_a_line_cut_by_hand():
    pieces = ["R", "1", "C", "2", " sees", " ", "1", "3", "4", ",", " so", " ", "2", ".\n"]
    assert PIECE.findall("".join(pieces)) == pieces


# ---- Sudoku's worked examples ----


@pytest.fixture(scope="module")
def sudoku():
    return load_sudoku("", "", True)


@pytest.fixture(scope="module")
def imitations(sudoku):
    """Every generated puzzle, with the reply of a model that imitates the examples perfectly."""
    problems = sudoku.train + sudoku.validation + sudoku.test
    return [(problem, reply_in(worked_example(problem))) for problem in problems]


def reply_in(example):
    return example[example.index("<reasoning>") :].strip()


def rows_in(text):
    """The digits of a grid that is laid out in four numbered rows."""
    rows = re.search(r"^R1: (\d{4})\nR2: (\d{4})\nR3: (\d{4})\nR4: (\d{4})$", text, re.MULTILINE)
    return "".join(rows.groups())


def digits_seen(grid, row, column):
    seen = set()
    for cell, digit in enumerate(grid):
        other_row, other_column = divmod(cell, 4)
        shares_box = other_row // 2 == row // 2 and other_column // 2 == column // 2
        if other_row == row or other_column == column or shares_box:
            seen.add(digit)
    return seen - {"0"}


def test_the_prompt_has_the_rules_then_three_examples_then_the_puzzle_in_rows(sudoku):
    problem = sudoku.test[0]
    prompt = TASKS["sudoku"].with_preamble(sudoku.preamble).prompt(problem)
    rules, *examples, question = prompt.split("Solve this")
    print(f"\nA Sudoku prompt: {count_tokens(prompt)} tokens, {len(prompt.encode())} bytes")

    assert "every row, column and 2x2 box" in rules
    assert len(examples) == 3
    for example in examples:
        assert re.search(r"\d{16}", example)[0] == rows_in(example)
    assert SUDOKU.format(**problem) in prompt
    assert rows_in(question) == problem["puzzle"]
    assert question.endswith(FORMAT.format("the 16 digits of the solved grid"))


def test_a_perfect_imitation_fits_with_room_to_spare_and_earns_1(imitations):
    longest = {}
    for problem, reply in imitations:
        blanks = problem["puzzle"].count("0")
        longest[blanks] = max(longest.get(blanks, 0), count_tokens(reply))
        assert TASKS["sudoku"].reward(problem, reply) == 1
    print(f"\nTokens of the longest imitation, by blanks: {sorted(longest.items())}")
    assert max(longest.values()) == longest[10] <= 220


def test_an_imitation_fits_on_the_papers_puzzles_which_have_up_to_12_blanks(shared):
    problems = load_sudoku("", str(shared / "data" / "test_sudoku_split_new.csv"), False).test
    longest = max(count_tokens(reply_in(worked_example(problem))) for problem in problems)
    print(f"\nTokens of the longest imitation on the paper's test set: {longest}")
    assert longest < GEN_LENGTH


def test_each_step_follows_from_the_clues_and_the_steps_before_it(imitations):
    for problem, reply in imitations:
        grid = list(problem["puzzle"])
        for row, column, seen, digit in re.findall(r"R(\d)C(\d) sees (\d+), so (\d)", reply):
            row = int(row) - 1
            column = int(column) - 1
            assert grid[4 * row + column] == "0"
            assert set(seen) == digits_seen(grid, row, column) == set("1234") - {digit}
            grid[4 * row + column] = digit
        assert "".join(grid) == rows_in(reply) == problem["solution"]


# ---- Real answers of LLaDA-8B ----

NAMES = ["gsm8k", "math", "countdown", "sudoku"]


def real_answers(shared, name):
    return read_problems(shared / "reference" / "verdicts" / f"{name}.jsonl")


def rewards_of(name, rows):
    return [TASKS[name].reward(row["problem"], row["completion"]) for row in rows]


@pytest.mark.parametrize("name", NAMES)
def test_real_answers_earn_graded_rewards(shared, name):
    rows = real_answers(shared, name)
    right = rewards_of(name, [row for row in rows if row["correct"]])
    wrong = rewards_of(name, [row for row in rows if not row["correct"]])
    paid = sum(reward > 0 for reward in wrong)
    levels = {round(reward, 9) for reward in wrong}
    print(f"\n{name}: {len(right)} right, {len(wrong)} wrong, {paid} of those paid,", end=" ")
    print(f"{len(levels)} different rewards among the wrong")

    # A third of the answers earn something, and some wrong ones earn more than others.
    assert len(right) + paid >= len(rows) / 3
    assert max(wrong.count(reward) for reward in wrong) <= 0.9 * len(wrong)
    assert min(right) > max(wrong)


def test_sudoku_pays_many_real_answers_though_most_miscount_their_digits(shared):
    rows = real_answers(shared, "sudoku")
    miscounted = [row for row in rows if len(find_digits(row["completion"])) != 16]
    paid = [reward for reward in rewards_of("sudoku", rows) if reward > 0]
    assert (len(rows), len(miscounted), len(paid)) == (200, 112, 78)


@pytest.mark.parametrize("name", NAMES)
def test_the_form_leaves_room_and_real_answers_that_fit_reach_their_result(shared, name):
    """The recorded answers have several lengths, so only those within ours count."""
    rows = real_answers(shared, name)
    fitting = [row for row in rows if count_tokens(row["completion"]) <= GEN_LENGTH]
    answered = [row for row in fitting if find_answer(row["completion"])]

    # What the form itself takes: the prompt's own tags, and the longest right answer in them.
    prompt = TASKS[name].prompt(rows[0]["problem"])
    tags = reply_in(prompt).replace("your steps", "")
    results = [find_answer(row["completion"]) for row in rows if row["correct"]]
    form = count_tokens(tags) + max(count_tokens(result) for result in results)
    print(f"\n{name}: {len(answered)} of {len(fitting)} reach an answer; the form takes {form}")

    assert len(answered) >= 0.9 * len(fitting) > 100
    assert form <= GEN_LENGTH / 3
