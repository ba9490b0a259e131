"""The four tasks of the SPG paper: first their rewards, then their prompts and data.

RL learns whatever the reward pays for. So training and testing share one verdict, a right answer
always outranks a wrong one, and model text is data: it is parsed within limits, and never run.

A problem is a plain dict, and `text` is all that the model wrote in reply. TASKS, near the end,
puts each task together. docs/tasks.md is the reference.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from random import Random
from typing import Any

import spg_support.data.splits
from spg_support import errors
from spg_support.data import files, parsers
from spg_support.data.downloads import download
from spg_support.data.files import Parser, read_problems
from spg_support.data.grids import (
    BLANK,
    all_grids,
    as_grid,
    blank_cells,
    in_rows,
    seen_from,
    solutions,
)
from spg_support.data.parsers import parse_countdown, parse_gsm8k, parse_question, parse_sudoku
from spg_support.data.splits import loader, read_test_set
from spg_support.grading import answers, equivalence, expressions, prose, spelling
from spg_support.grading.answers import (
    before_end,
    find_answer,
    find_digits,
    find_expression,
    gives_integer,
    plain,
)
from spg_support.grading.equivalence import equivalent
from spg_support.grading.expressions import ingredients_of, value_of
from spg_support.grading.spelling import ASKS_FOR_LIST, as_list
from spg_support.task import Loader, Problem, Problems, Splits, Task, Teacher, Teachers

# ---- The four rewards ----


def gsm8k_reward(problem: Problem, text: str) -> float:
    """A word problem: {"question": "Tom has...", "answer": "18"}. From 0 to 3."""
    text = before_end(text)
    reward = 0.0
    if answer_is_correct(problem, text):
        reward += 2

    # Good form earns a little, so that even among wrong answers some are better than others.
    if gives_integer(text, str(problem.get("question", ""))):
        reward += 0.5
    for tag in ("<reasoning>", "</reasoning>", "<answer>", "</answer>"):
        if text.count(tag) == 1:
            reward += 0.125
    return reward


def math_reward(problem: Problem, text: str) -> float:
    r"""A competition problem: {"question": "Find...", "answer": "\frac34"}. From 0.25 to 3."""
    text = before_end(text)
    reward = 0.25
    if answer_is_correct(problem, text):
        reward += 2

    # Good form is a closed pair of answer tags, and a box.
    after_opening_tag = text.partition("<answer>")[2]
    if "</answer>" in after_opening_tag:
        reward += 0.5
    if r"\boxed" in text:
        reward += 0.25
    return reward


def countdown_reward(problem: Problem, text: str) -> float:
    """Make the target with + - * /: {"numbers": [3, 5, 7], "target": 22}. 0, 0.1 or 1."""
    expression = find_expression(text)

    # It must use each number once, and nothing else.
    numbers = [str(number) for number in problem["numbers"]]
    if sorted(ingredients_of(expression)) != sorted(numbers):
        return 0.0

    value = value_of(expression)
    if value is None:  # malformed, or divided by zero
        return 0.0
    return 1.0 if value == problem["target"] else 0.1


def sudoku_reward(problem: Problem, text: str, penalty: float = 0.25) -> float:
    """Fill a 4x4 grid: {"puzzle": "1030...", "solution": "1234..."}, with 0 for a blank.

    The share of the blanks that are right, reduced for each fault. From 0 to 1.
    """
    puzzle = problem["puzzle"]
    digits = find_digits(text)
    grid = as_grid(digits)
    reward = blanks_right(problem, grid) / puzzle.count(BLANK)

    # Before RL, LLaDA mostly changes clues or miscounts its digits. A group that all earns 0
    # teaches nothing, so each fault costs a share of the reward, and never the whole.
    for clue, digit in zip(puzzle, grid):
        if clue != BLANK and digit != clue:
            reward *= 1 - penalty
    if len(digits) != 16:
        reward *= 0.5
    return reward


def blanks_right(problem: Problem, grid: str) -> int:
    """How many of the puzzle's blanks the grid fills with the right digit."""
    puzzle = problem["puzzle"]

    # A user's puzzle may have several solutions, and any of them will do.
    solution = grid if grid in solutions(puzzle) else problem["solution"]
    return sum(grid[cell] == solution[cell] for cell in blank_cells(puzzle))


# ---- What a test counts ----


def answer_is_correct(problem: Problem, text: str) -> bool:
    """For GSM8K and MATH: the answer says what the reference says, however it is written."""
    question = str(problem.get("question", ""))
    given = find_answer(text)
    reference = answers.on_one_line(str(problem["answer"]))

    # 6,250 is one number, unless a list is wanted.
    if ASKS_FOR_LIST.search(question):
        reference = as_list(reference)
    reference = plain(reference, question)
    if "," in reference:
        given = as_list(given)
    return equivalent(plain(given, question), reference, question)


def countdown_is_correct(problem: Problem, text: str) -> bool:
    return countdown_reward(problem, text) == 1


def sudoku_is_correct(problem: Problem, text: str) -> bool:
    return sudoku_reward(problem, text) == 1


def sudoku_figures(problems: Problems, texts: list[str]) -> dict[str, float]:
    """Accuracy counts whole puzzles. The paper counts blanks, and overlooks every other fault."""
    right = 0
    blanks = 0
    for problem, text in zip(problems, texts):
        grid = as_grid(find_digits(text))
        right += blanks_right(problem, grid)
        blanks += problem["puzzle"].count(BLANK)
    return {"cell_accuracy": right / max(1, blanks)}


# ---- Prompts ----

# Every prompt ends with this request. GSM8K and MATH put only their question before it.
FORMAT = """

Reply in this form:
<reasoning>
your steps
</reasoning>
<answer>
{}
</answer>"""

COUNTDOWN = (
    "Make {target} from the numbers {numbers}. "
    "Use each exactly once, with only +, -, *, / and parentheses."
)

# A Sudoku prompt is these rules, three worked examples, and then the puzzle.
SUDOKU_RULES = """\
In a 4x4 Sudoku, every row, column and 2x2 box holds 1, 2, 3 and 4. Keep the given digits, and \
fill the blanks one at a time. R2C3 is the cell in row 2, column 3. A cell sees the digits in its \
row, column and box, so a blank that sees three different digits must be the fourth.

"""

SUDOKU = "Solve this 4x4 Sudoku, written row by row as 16 digits with 0 for a blank: {puzzle}"


def countdown_prompt(problem: Problem) -> str:
    return COUNTDOWN.format(**problem) + FORMAT.format("the expression alone")


def sudoku_prompt(problem: Problem) -> str:
    return sudoku_question(problem) + FORMAT.format("the 16 digits of the solved grid")


def sudoku_question(problem: Problem) -> str:
    """The puzzle is shown in rows too, since LLaDA miscounts when it cuts up 16 digits itself."""
    return SUDOKU.format(**problem) + "\n" + in_rows(problem["puzzle"])


def worked_example(problem: Problem) -> str:
    """Solve a puzzle aloud, and briefly: a model that imitates this has only 256 tokens."""
    grid = problem["puzzle"]
    lines = [sudoku_question(problem), "<reasoning>"]

    while BLANK in grid:
        # Go to the blank that sees the most digits. If the puzzle has one solution, it sees three.
        cell = max(blank_cells(grid), key=lambda blank: len(seen_from(blank, grid)))
        seen = "".join(sorted(seen_from(cell, grid)))
        digit = problem["solution"][cell]

        lines.append(f"R{cell // 4 + 1}C{cell % 4 + 1} sees {seen}, so {digit}.")
        grid = grid[:cell] + digit + grid[cell + 1 :]

    lines += ["Solved:", in_rows(grid), "</reasoning>", "<answer>", grid, "</answer>"]
    return "\n".join(lines) + "\n\n"


# ---- The paper's test sets ----

PAPER = (
    "https://raw.githubusercontent.com/facebookresearch/SPG/"
    "a1c712091aee3fde759bbf73b7850546265cd52d/dataset"
)

# Each file's URL and SHA-256. For GSM8K and MATH, the paper's test set is also our default.
SUDOKU_TEST = (
    f"{PAPER}/test_sudoku_split_new.csv",
    "bd93420f34f57f6b73c1a4080e70dd2f9366901b9b759132bb8f098c5339929d",
)
COUNTDOWN_TEST = (
    f"{PAPER}/countdown_cd3_test.jsonl",
    "9916f614621e26fb2b035ed4ea641e35e4fff0d533bb9b9c7bcaaa61017d88c6",
)


def downloader(file: tuple[str, str]) -> Callable[[], Path]:
    """Put off a test set's download until `--eval-data paper` asks for it."""
    url, sha256 = file
    return lambda: download(url, sha256, "--eval-data")


# ---- Countdown's data ----


def countdown_loader(largest: int, targets: range) -> Loader:
    """Generated problems, each with three numbers from 1 to `largest`."""

    def train() -> Problems:
        return countdown_problems(20_000, largest, targets)

    def test() -> Problems:
        drawn = countdown_problems(5000, largest, targets)
        distinct = {countdown_key(problem): problem for problem in drawn}
        return list(distinct.values())[:256]

    return loader(train, test, parse_countdown, countdown_key, paper=downloader(COUNTDOWN_TEST))


def countdown_key(problem: Problem) -> tuple[int, ...]:
    """The same numbers in another order are the same problem."""
    return (*sorted(problem["numbers"]), problem["target"])


def countdown_problems(count: int, largest: int, targets: range) -> Problems:
    """Draw each target uniformly, then draw three numbers until they can make it."""
    rng = Random(count)
    problems = []

    # Numbers that miss one target are kept for the targets that they do make.
    numbers_for: dict[int, list[list[int]]] = defaultdict(list)
    for target in rng.choices(targets, k=count):
        while not numbers_for[target]:
            numbers = rng.choices(range(1, largest + 1), k=3)
            for value in results_of_three(*numbers):
                numbers_for[value].append(numbers)
        problems.append({"numbers": numbers_for[target].pop(), "target": target})

    # Neighbours often share their numbers, so shuffle.
    return rng.sample(problems, count)


def results_of_three(a: int, b: int, c: int) -> set[int]:
    """All that three numbers can make: combine two, and then the result with the last."""
    results = set()
    for first, second, last in [(a, b, c), (a, c, b), (b, c, a)]:
        for result in results_of_two(first, second):
            results.update(results_of_two(result, last))
    return results


def results_of_two(a: int, b: int) -> list[int]:
    """With only three numbers, no solution needs a fraction or a negative step on the way."""
    results = [a + b, abs(a - b), a * b]
    if b != 0 and a % b == 0:
        results.append(a // b)
    if a != 0 and b % a == 0:
        results.append(b // a)
    return results


# ---- Sudoku's data ----


def load_sudoku(train_file: str, eval_file: str, is_training: bool) -> Splits:
    """Split by grid, not by puzzle: there are only 288, and a model could learn them by heart."""
    grids = Random(0).sample(all_grids(), 288)
    notes: list[str] = []
    if eval_file:
        test = read_test_set(eval_file, downloader(SUDOKU_TEST), parse_sudoku, notes)
    else:
        test = sudoku_problems(grids[:88], count=256, blanks=range(7, 10))

    # Training has the other grids. If a user's test set leaves too few, only its puzzles are out.
    test_grids = {problem["solution"] for problem in test}
    other_grids = [grid for grid in grids if grid not in test_grids]
    has_enough = len(other_grids) >= 100
    train_grids = other_grids if has_enough else grids
    key = itemgetter("solution" if has_enough else "puzzle")

    # The prompt gives away its examples, so they come from neither testing nor validation.
    examples = sudoku_examples(other_grids or grids, test)
    shown = {key(example) for example in examples}

    load = loader(
        train=lambda: sudoku_problems(train_grids, count=10_600, blanks=range(7, 11)),
        test=lambda: test,
        parse=parse_sudoku,
        key=key,
        share=lambda grid: 0 if grid in shown else 22,  # so validation's 256 use up only 12 grids
    )
    splits = load(train_file, "", is_training)  # `test` already holds the user's test file
    splits.notes += notes
    splits.preamble = SUDOKU_RULES + "".join(worked_example(example) for example in examples)
    if not has_enough:
        splits.notes.append(
            "Warning: the test set covers too many grids to hold out; "
            "its score includes seen grids."
        )
    return splits


def sudoku_problems(grids: list[str], count: int, blanks: range) -> Problems:
    """Distinct puzzles with exactly one solution, from each of the grids in turn."""
    rng = Random(count)
    found: dict[str, Problem] = {}
    while len(found) < count:
        grid = grids[len(found) % len(grids)]

        cells = list(grid)
        for cell in rng.sample(range(16), rng.choice(blanks)):
            cells[cell] = BLANK
        puzzle = "".join(cells)

        if len(solutions(puzzle)) == 1:
            found[puzzle] = {"puzzle": puzzle, "solution": grid}
    return list(found.values())


def sudoku_examples(grids: list[str], test: Problems) -> Problems:
    """Three puzzles with 8 blanks that are not in the test set."""
    test_puzzles = {problem["puzzle"] for problem in test}
    candidates = sudoku_problems(grids, count=50, blanks=range(8, 9))
    return [problem for problem in candidates if problem["puzzle"] not in test_puzzles][:3]


# ---- The tiny model's tasks ----
# The tiny model first imitates a teacher. The teacher is flawed, which leaves RL something to mend.

TAGGED = "<answer>%s</answer>"  # it answers without reasoning


def one_clue_teacher(problems: Problems) -> Teacher:
    """This teacher knows what a valid grid looks like, but not how to solve a puzzle.

    It looks at just one of the clues, and writes any grid that agrees with it. So the warm start
    teaches the language, as pretraining does, and it is left to RL to teach the task.
    """
    # It knows only the training problems' grids. Those of validation and the test stay unseen.
    grids = sorted({problem["solution"] for problem in problems})

    def teacher(problem: Problem, rng: Random) -> str:
        puzzle = problem["puzzle"]
        clues = [cell for cell in range(16) if puzzle[cell] != BLANK]
        agreeing = grids
        if clues:  # A user's puzzle may have none.
            cell = rng.choice(clues)
            agreeing = [grid for grid in grids if grid[cell] == puzzle[cell]]
        return TAGGED % rng.choice(agreeing)

    return teacher


def habit_teacher(problems: Problems) -> Teacher:
    """An easier start: any gradient that points roughly the right way undoes one bad habit."""
    return sudoku_guess


def sudoku_guess(problem: Problem, rng: Random) -> str:
    """This teacher knows the solution, but 70% of the time it fills in a 4 as a 1."""
    digits = []
    for clue, digit in zip(problem["puzzle"], problem["solution"]):
        slips = clue == BLANK and digit == "4" and rng.random() < 0.7
        digits.append("1" if slips else digit)
    return TAGGED % "".join(digits)


def countdown_guess(problem: Problem, rng: Random) -> str:
    """This teacher just multiplies the numbers 60% of the time, and when its search fails."""
    numbers = sorted(map(str, problem["numbers"]), reverse=True)
    product = "*".join(numbers)
    if rng.random() < 0.6:
        return TAGGED % product

    # The search has its own seed, so one problem always gets the same solution.
    search = Random(0)
    for _ in range(150):
        shuffled = search.sample(numbers, len(numbers))
        steps = [search.choice("+-*/") + number for number in shuffled]
        expression = "".join(steps)[1:]  # the first number takes no operator
        if value_of(expression) == problem["target"]:
            return TAGGED % expression
    return TAGGED % product


def tiny_countdown_prompt(problem: Problem) -> str:
    """Such as `7 5 3=22`. The target is padded, so that all prompts are equally long."""
    numbers = sorted(problem["numbers"], reverse=True)
    return " ".join(map(str, numbers)) + f"={problem['target']:2}"


def load_tiny_sudoku(train_file: str, eval_file: str, is_training: bool) -> Splits:
    """The same puzzles, without the rules and examples, which the tiny model could not read."""
    splits = load_sudoku(train_file, eval_file, is_training)
    return replace(splits, preamble="")


# ---- GSM8K and MATH, which are downloaded ----

GSM8K = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
MATH = (
    "https://media.githubusercontent.com/media/openai/prm800k/"
    "7ecc794703b2877f63226f2477a49b34f9b25163/prm800k/math_splits"
)

# Each file's URL and SHA-256.
GSM8K_TRAIN = (
    f"{GSM8K}/train.jsonl",
    "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
)
GSM8K_TEST = (
    f"{GSM8K}/test.jsonl",
    "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
)
MATH_TRAIN = (
    f"{MATH}/train.jsonl",
    "90d96daeac3fe343ebb1e22ce93dd99690f75983e957f88de42f87cffe1e8076",
)
MATH_TEST = (
    f"{MATH}/test.jsonl",
    "35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132",
)


def question_task(
    name: str,
    train: tuple[str, str],
    test: tuple[str, str],
    reward: Callable[[Problem, str], float],
    form: str,
    **defaults: Any,
) -> Task:
    """GSM8K and MATH differ only in their files, their reward and the `form` of an answer."""
    parse = parse_gsm8k if name == "gsm8k" else parse_question
    published = parse_gsm8k if name == "gsm8k" else parsers.parse_published
    load = loader(
        train=lambda: download_questions(train, "--train-data", "train/", published),
        test=lambda: download_questions(test, "--eval-data", "test/", published),
        parse=parse,
        key=question_key,
        paper=downloader(test),
    )
    request = FORMAT.format(form % "the final answer")

    def tiny_load(train_file: str, eval_file: str, is_training: bool) -> Splits:
        splits = load(train_file, eval_file, is_training)
        splits.notes.append(f"The tiny model only checks the pipeline on {name}.")
        return splits

    return Task(
        name=name,
        load=load,
        prompt=lambda problem: problem["question"] + request,
        reward=reward,
        is_correct=answer_is_correct,
        defaults=defaults,
        demonstrate=lambda problem, rng: TAGGED % form % problem["answer"],
        tiny_prompt=itemgetter("question"),
        tiny_load=tiny_load,
        asking=parsers.ASK_QUESTION,
    )


def download_questions(file: tuple[str, str], flag: str, part: str, parse: Parser) -> Problems:
    """MATH's training file has test/ rows too, so a row with an id must belong to this `part`."""
    url, sha256 = file
    published = read_problems(download(url, sha256, flag))
    parsed = [parse(row) for row in published if row.get("unique_id", part).startswith(part)]
    return [problem for problem in parsed if problem]


def question_key(problem: Problem) -> str:
    """The same question with other spacing is the same problem."""
    return "".join(problem["question"].split())


# ---- The tasks ----

# The tiny model cannot learn GSM8K or MATH. A few rounds show that the pipeline works.
PIPELINE_CHECK = {"rounds": 5, "gen_length": 24}  # room for a number in its box and tags

TASKS = {
    "sudoku": Task(
        name="sudoku",
        load=load_sudoku,
        prompt=sudoku_prompt,
        reward=sudoku_reward,
        is_correct=sudoku_is_correct,
        defaults={"rounds": 625, "beta": 1.0, "temperature": 0.3},
        figures=sudoku_figures,
        demonstrate=Teachers({"habit": habit_teacher, "one-clue": one_clue_teacher}),
        tiny_prompt=itemgetter("puzzle"),
        tiny_load=load_tiny_sudoku,
        asking=parsers.ASK_SUDOKU,
        tiny_defaults={
            "teacher": "one-clue",
            "warm_steps": 1600,
            "muon": True,
            "rounds": 150,
            "prompts": 6,
            "copies": 8,  # With few copies, few tokens are masked twice, and the bounds are alike.
            "beta": 4.0,
            "omega": 0.8,
            "lr": 3e-3,
            "lr_half_life": 60,
            "gen_length": 20,
            "block_length": 20,
            "denoise_steps": 7,
            "eval_steps": 20,
            "temperature": 1.2,
            "batch_tokens": 2500,  # Small batches stay in the CPU's cache.
            "rollout_tokens": 3000,
            "eval_every": 25,
        },
    ),
    "countdown": Task(
        name="countdown",
        load=countdown_loader(largest=99, targets=range(10, 101)),
        prompt=countdown_prompt,
        reward=countdown_reward,
        is_correct=countdown_is_correct,
        demonstrate=countdown_guess,
        tiny_prompt=tiny_countdown_prompt,
        tiny_load=countdown_loader(largest=9, targets=range(1, 31)),
        asking=parsers.ASK_COUNTDOWN,
        tiny_defaults={
            "warm_steps": 3000,
            "muon": True,
            "rounds": 100,
            "lr": 1e-3,
            "prompts": 16,
            "temperature": 1.3,
            "lr_half_life": 100,
        },
    ),
    "gsm8k": replace(
        question_task("gsm8k", GSM8K_TRAIN, GSM8K_TEST, gsm8k_reward, form=r"\boxed{%s}"),
        tiny_defaults=PIPELINE_CHECK,
    ),
    "math": replace(
        question_task("math", MATH_TRAIN, MATH_TEST, math_reward, form=r"\boxed{%s}", rounds=1000),
        tiny_defaults=PIPELINE_CHECK | {"gen_length": 64},  # Its answers are formulas.
    ),
}
TASKS["math500"] = TASKS["math"]


# ---- Names that other programs import from here ----

InputError = errors.InputError
Source = spg_support.data.splits.Source
eval_path = spg_support.data.splits.eval_path
rows = files.rows
get = parsers.get
END = answers.END
MAX_LENGTH = answers.MAX_LENGTH
MAX_BRACKETS = answers.MAX_BRACKETS
WORD = prose.WORD
BALANCED = spelling.BALANCED
SYMBOLS = spelling.SYMBOLS
REWRITES = spelling.REWRITES
MAX_BITS = expressions.MAX_BITS
LEVELS = expressions.LEVELS
COMMA = equivalence.COMMA
