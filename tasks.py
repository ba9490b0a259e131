"""The four tasks of the SPG paper: first their rewards, then their prompts and data.

RL learns whatever the reward pays for. So training and testing share one verdict, a right answer
always outranks a wrong one, and model text is data: it is parsed within limits, and never run.

A problem is a plain dict, and `text` is all that the model wrote in reply. `Task`, near the end,
is what the trainer needs to know of a task, and TASKS fills it in four times. docs/tasks.md is the
reference.
"""

import json
import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from operator import itemgetter
from random import Random
from typing import Any

from spg_support import grader, rows
from spg_support.data import Loader, Problems, Published, Splits, loader, question_key
from spg_support.data import read_problems as read_problems  # for tasks of your own
from spg_support.grader import find_answer as find_answer  # likewise
from spg_support.grids import BLANK, all_grids, as_grid, blank_cells, in_rows, seen_from, solutions
from spg_support.rows import Problem
from spg_support.rows import get as get  # likewise

# ---- The four rewards ----

TAGS = ["<reasoning>", "</reasoning>", "<answer>", "</answer>"]


def gsm8k_reward(problem: Problem, text: str) -> float:
    """A word problem: {"question": "Tom has...", "answer": "18"}. From 0 to 3."""
    text = grader.before_end(text)
    if not grader.has_answer(text):
        return 0.0  # Form alone earns nothing, or the model would learn to write empty tags.

    reward = 0.0
    if answer_is_correct(problem, text):
        reward += 2

    # Good form earns a little, so that even among wrong answers some are better than others.
    if grader.gives_integer(text, str(problem.get("question", ""))):
        reward += 0.5
    places = [text.index(tag) for tag in TAGS if text.count(tag) == 1]
    if places == sorted(places):
        reward += 0.125 * len(places)
    return reward


def math_reward(problem: Problem, text: str) -> float:
    r"""A competition problem: {"question": "Find...", "answer": "\frac34"}. From 0.25 to 3."""
    text = grader.before_end(text)
    reward = 0.25
    if not grader.has_answer(text):
        return reward

    if answer_is_correct(problem, text):
        reward += 2

    # Good form is a closed pair of answer tags, and a box.
    after_opening_tag = text.partition("<answer>")[2]
    if "</answer>" in after_opening_tag:
        reward += 0.5
    if grader.has_box(text):
        reward += 0.25
    return reward


def countdown_reward(problem: Problem, text: str) -> float:
    """Make the target with + - * /: {"numbers": [3, 5, 7], "target": 22}. 0, 0.1 or 1."""
    expression, claimed_results = grader.find_expression(text, COUNTDOWN.format(**problem))

    # It must use each number once, and nothing else.
    numbers = [str(number) for number in problem["numbers"]]
    if sorted(grader.numbers_in(expression)) != sorted(numbers):
        return 0.0

    value = grader.value_of(expression)
    if value is None:  # malformed, or divided by zero
        return 0.0
    is_honest = all(grader.value_of(result) == value for result in claimed_results)
    return 1.0 if value == problem["target"] and is_honest else 0.1


def sudoku_reward(problem: Problem, text: str, penalty: float = 0.25) -> float:
    """Fill a 4x4 grid: {"puzzle": "1030...", "solution": "1234..."}, with 0 for a blank.

    The share of the blanks that are right, reduced for each fault. From 0 to 1.
    """
    puzzle = problem["puzzle"]
    digits = grader.find_digits(text)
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
    return grader.is_correct(text, rows.reference_of(problem), str(problem.get("question", "")))


def countdown_is_correct(problem: Problem, text: str) -> bool:
    return countdown_reward(problem, text) == 1


def sudoku_is_correct(problem: Problem, text: str) -> bool:
    return sudoku_reward(problem, text) == 1


def sudoku_figures(problems: Problems, texts: list[str]) -> dict[str, float]:
    """Accuracy counts whole puzzles. The paper counts blanks, and overlooks every other fault."""
    right = 0
    blanks = 0
    for problem, text in zip(problems, texts):
        grid = as_grid(grader.find_digits(text))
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


def question_prompt(problem: Problem) -> str:
    return problem["question"] + FORMAT.format(r"\boxed{the final answer}")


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


# ---- Published data ----

GSM8K = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
MATH = (
    "https://media.githubusercontent.com/media/openai/prm800k/"
    "7ecc794703b2877f63226f2477a49b34f9b25163/prm800k/math_splits"
)
PAPER = (
    "https://raw.githubusercontent.com/facebookresearch/SPG/"
    "a1c712091aee3fde759bbf73b7850546265cd52d/dataset"
)

GSM8K_TRAIN = Published(
    url=f"{GSM8K}/train.jsonl",
    sha256="17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
    parse=rows.parse_gsm8k,
)
GSM8K_TEST = Published(
    url=f"{GSM8K}/test.jsonl",
    sha256="3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    parse=rows.parse_gsm8k,
)
MATH_TRAIN = Published(
    url=f"{MATH}/train.jsonl",
    sha256="90d96daeac3fe343ebb1e22ce93dd99690f75983e957f88de42f87cffe1e8076",
    parse=rows.parse_math_train,
)
MATH_TEST = Published(
    url=f"{MATH}/test.jsonl",
    sha256="35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132",
    parse=rows.parse_math,
)
COUNTDOWN_TEST = Published(
    url=f"{PAPER}/countdown_cd3_test.jsonl",
    sha256="9916f614621e26fb2b035ed4ea641e35e4fff0d533bb9b9c7bcaaa61017d88c6",
    parse=rows.parse_countdown,
)
SUDOKU_TEST = Published(
    url=f"{PAPER}/test_sudoku_split_new.csv",
    sha256="bd93420f34f57f6b73c1a4080e70dd2f9366901b9b759132bb8f098c5339929d",
    parse=rows.parse_sudoku,
)

load_gsm8k = loader(GSM8K_TRAIN, GSM8K_TEST, rows.parse_gsm8k, question_key, paper=GSM8K_TEST)
load_math = loader(MATH_TRAIN, MATH_TEST, rows.parse_math, question_key, paper=MATH_TEST)


# ---- Countdown's data ----


def countdown_loader(largest: int, targets: range) -> Loader:
    """Generated problems, each with three numbers from 1 to `largest`."""

    def train() -> Problems:
        return countdown_problems(20_000, largest, targets)

    def test() -> Problems:
        drawn = countdown_problems(5000, largest, targets)
        distinct = {countdown_key(problem): problem for problem in drawn}
        return list(distinct.values())[:256]

    parse = rows.parse_countdown
    return loader(train, test, parse, countdown_key, paper=COUNTDOWN_TEST, identity=countdown_key)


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

FEWEST_TRAINING_GRIDS = 100


def load_sudoku(train_file: str, eval_file: str, is_training: bool) -> Splits:
    """Split by grid, not by puzzle: there are only 288, and a model could learn them by heart."""
    grids = Random(0).sample(all_grids(), 288)

    # The test set comes first, since it decides which grids are left.
    load_test = loader(
        train=list,
        test=lambda: sudoku_problems(grids[:88], count=256, blanks=range(7, 10)),
        parse=rows.parse_sudoku,
        paper=SUDOKU_TEST,
    )
    given = load_test("", eval_file, False)
    times_tested = Counter(problem["solution"] for problem in given.test)

    # Training has the other grids. If those are too few, it also takes the least tested ones.
    untested = len(grids) - len(times_tested)
    least_tested_first = sorted(grids, key=lambda grid: times_tested[grid])
    train_grids = least_tested_first[: max(untested, FEWEST_TRAINING_GRIDS)]
    test = given.test
    if is_training:
        test = [problem for problem in test if problem["solution"] not in train_grids]

    # The prompt gives away its examples, so they come from neither testing nor validation.
    examples = sudoku_problems(train_grids, count=50, blanks=range(8, 9))[:3]
    shown = {example["solution"] for example in examples}

    load = loader(
        train=lambda: sudoku_problems(train_grids, count=10_600, blanks=range(7, 11)),
        test=lambda: test,
        parse=rows.parse_sudoku,
        key=itemgetter("solution"),
        share=lambda grid: 0 if grid in shown else 22,  # so validation's 256 use up only 12 grids
    )
    splits = load(train_file, "", is_training)
    splits.preamble = SUDOKU_RULES + "".join(worked_example(example) for example in examples)
    splits.notes += given.notes
    splits.left_out = len(given.distinct_test()) - len(splits.distinct_test())
    if splits.left_out:
        reason = f"so that {FEWEST_TRAINING_GRIDS} grids remain for training"
        splits.notes.append(f"{eval_file}: left out {splits.left_out:,} puzzles, {reason}.")
    splits.is_papers_test = given.is_papers_test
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


# ---- The tiny model's tasks ----
# The tiny model first imitates a teacher. The teacher is flawed, which leaves RL something to mend.

TAGGED = "<answer>%s</answer>"  # it answers without reasoning

Teacher = Callable[[Problem, Random], str]  # answers a problem, for the warm start to imitate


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


def countdown_teacher(problem: Problem, rng: Random) -> str:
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
        if grader.value_of(expression) == problem["target"]:
            return TAGGED % expression
    return TAGGED % product


def reference_teacher(gen_length: int) -> Teacher:
    """The tiny model cannot learn GSM8K or MATH, so this teacher only shows an answer's form."""
    room = gen_length - len(r"\boxed{}") - 3  # Each tag is one token, and so is the end.

    def teacher(problem: Problem, rng: Random) -> str:
        reference = str(problem["answer"])
        shown = reference if len(reference) <= room else "0"
        return TAGGED % rf"\boxed{{{shown}}}"

    return teacher


def tiny_countdown_prompt(problem: Problem) -> str:
    """Such as `7 5 3=22`. The target is padded, so that all prompts are equally long."""
    numbers = sorted(problem["numbers"], reverse=True)
    return " ".join(map(str, numbers)) + f"={problem['target']:2}"


def load_tiny_sudoku(train_file: str, eval_file: str, is_training: bool) -> Splits:
    """The same puzzles, without the rules and examples, which the tiny model could not read."""
    splits = load_sudoku(train_file, eval_file, is_training)
    return replace(splits, preamble="")


def pipeline_check(load: Loader) -> Loader:
    """The same data, with a note that the tiny model's score on it means nothing."""

    def tiny_load(train_file: str, eval_file: str, is_training: bool) -> Splits:
        splits = load(train_file, eval_file, is_training)
        splits.notes.append("The tiny model only checks the pipeline on this task.")
        return splits

    return tiny_load


# ---- What the trainer needs to know of a task ----

# How a problem is typed after --ask, and an example. Any other task takes JSON.
TYPED: dict[str, tuple[Callable[[str], Problem], str]] = {
    "sudoku": (rows.typed_sudoku, "1030040221000020"),
    "countdown": (rows.typed_countdown, "3 5 7=22"),
    "gsm8k": (lambda text: {"question": text}, "What is 12 times 7?"),
    "math": (lambda text: {"question": text}, "What is 12 times 7?"),
}


@dataclass(frozen=True)
class Task:
    name: str
    load: Loader
    prompt: Callable[[Problem], str]  # the user's message, before the chat template
    reward: Callable[[Problem, str], float]
    is_correct: Callable[[Problem, str], bool]
    defaults: dict[str, Any] = field(default_factory=dict)  # settings that differ for this task
    figures: Callable[[Problems, list[str]], dict[str, float]] = lambda problems, texts: {}

    # These are for the tiny model: an answer that its warm start imitates, and replacements for
    # three of the fields above.
    demonstrate: Teacher | None = None
    tiny_prompt: Callable[[Problem], str] | None = None
    tiny_load: Loader | None = None
    tiny_defaults: dict[str, Any] = field(default_factory=dict)

    _: KW_ONLY
    make_teacher: Callable[[Problems], Teacher] | None = None  # one that needs the training set
    has_preamble: bool = False  # If it has none, --ask needs none of the task's data.

    def for_tiny(self) -> "Task":
        """This task as the tiny model meets it."""
        return replace(
            self,
            prompt=self.tiny_prompt or self.prompt,
            load=self.tiny_load or self.load,
            defaults=self.tiny_defaults or self.defaults,
            has_preamble=False,
        )

    def with_preamble(self, preamble: str) -> "Task":
        """This task, with a text such as worked examples before every prompt."""
        return replace(self, prompt=lambda problem: preamble + self.prompt(problem))

    def can_teach(self) -> bool:
        return self.demonstrate is not None or self.make_teacher is not None

    def teacher(self, problems: Problems) -> Teacher | None:
        """Who teaches the warm start, given the training problems."""
        if self.demonstrate is None and self.make_teacher is not None:
            return self.make_teacher(problems)
        return self.demonstrate

    def grade(self, problem: Problem, text: str) -> tuple[float, bool]:
        """The reward and the verdict. We ask back to back, so that any cache serves both."""
        try:
            reward = self.reward(problem, text)
            if not math.isfinite(reward):  # One NaN would spoil its whole group.
                raise ValueError(f"{reward} is not a finite number")
        except Exception as error:
            message = f"the {self.name} reward failed on {problem!r:.200}: {error!r}"
            raise ValueError(message) from error
        return float(reward), bool(self.is_correct(problem, text))

    def score(self, problems: Problems, texts: list[str], verdicts: list[bool]) -> dict[str, Any]:
        """The accuracy with its 95% interval, and the task's own figures."""
        right = sum(verdicts)
        n = len(verdicts)
        score = {"accuracy": right / max(n, 1), "n": n, "interval": wilson_interval(right, n)}
        for name, figure in self.figures(problems, texts).items():
            # JSON cannot hold NumPy's numbers, or torch's.
            score[name] = figure.item() if hasattr(figure, "item") else figure
        return score

    def read_asked(self, text: str) -> Problem:
        """The problem that was typed after --ask."""
        read, example = TYPED.get(self.name, (json.loads, '{"a field": "its value"}'))
        try:
            if not text.strip():
                raise ValueError("it is blank")
            text.encode()  # A shell can pass bytes that are no text, which no tokenizer takes.
            problem = read(text.strip())
            self.prompt(problem)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            fault = f"no field {error}" if isinstance(error, KeyError) else error
            advice = f"type a {self.name} problem, as in --ask {shlex.quote(example)}"
            slip = None if isinstance(error, json.JSONDecodeError) else error  # a prompt's, say
            raise ValueError(f"--ask {text!r:.60}: {fault}; {advice}") from slip
        return problem

    def check_asked(self, problem: Problem, text: str) -> bool | None:
        """A typed problem has no reference answer. Only the two puzzles have a verdict without."""
        if self.name not in ("sudoku", "countdown"):
            return None
        return bool(self.is_correct(problem, text))

    def own_parts(self) -> list[str]:
        """The parts that a program brings in place of ours. No checkpoint can hold them."""
        ours = TASKS.get(self.name)
        parts = ("load", "tiny_load", "prompt", "tiny_prompt", "reward", "is_correct")
        return [part for part in parts if getattr(self, part) is not getattr(ours, part, None)]


def wilson_interval(right: int, n: int) -> list[float]:
    """A 95% interval for a share. Unlike the usual one, it keeps its width at 0% and 100%."""
    z = 1.96
    centre = right + z**2 / 2
    spread = z * math.sqrt(right * (n - right) / max(n, 1) + z**2 / 4)
    lowest = (centre - spread) / (n + z**2)
    highest = (centre + spread) / (n + z**2)
    return [max(0.0, lowest), min(1.0, highest)]


# ---- The tasks ----

TASKS = {
    "sudoku": Task(
        name="sudoku",
        load=load_sudoku,
        prompt=sudoku_prompt,
        reward=sudoku_reward,
        is_correct=sudoku_is_correct,
        defaults={
            "rounds": 625,
            "lr_warmup": 174,
            "beta": 1.0,
            "temperature": 0.3,
            "eval_data": "paper",
        },
        figures=sudoku_figures,
        has_preamble=True,
        make_teacher=one_clue_teacher,
        tiny_prompt=itemgetter("puzzle"),
        tiny_load=load_tiny_sudoku,
        tiny_defaults={
            "warm_steps": 1600,
            "muon": True,
            "rounds": 150,
            "prompts": 6,
            "copies": 8,  # With few copies, few tokens are masked twice, and the bounds are alike.
            "beta": 4.0,
            "omega": 0.9,
            "lr": 3e-3,
            "lr_warmup": 30,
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
        defaults={"lr_warmup": 60, "eval_data": "paper"},
        demonstrate=countdown_teacher,
        tiny_prompt=tiny_countdown_prompt,
        tiny_load=countdown_loader(largest=9, targets=range(1, 31)),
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
    "gsm8k": Task(
        name="gsm8k",
        load=load_gsm8k,
        prompt=question_prompt,
        reward=gsm8k_reward,
        is_correct=answer_is_correct,
        defaults={"lr_warmup": 2},
        demonstrate=reference_teacher(gen_length=24),
        tiny_prompt=itemgetter("question"),
        tiny_load=pipeline_check(load_gsm8k),
        tiny_defaults={"rounds": 5, "gen_length": 24},
    ),
    "math": Task(
        name="math",
        load=load_math,
        prompt=question_prompt,
        reward=math_reward,
        is_correct=answer_is_correct,
        defaults={"rounds": 1000, "lr_warmup": 2},
        demonstrate=reference_teacher(gen_length=64),
        tiny_prompt=itemgetter("question"),
        tiny_load=pipeline_check(load_math),
        tiny_defaults={"rounds": 5, "gen_length": 64},
    ),
}
TASKS["math500"] = TASKS["math"]
