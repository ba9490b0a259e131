"""The paper's coding experiment: write a Python function, and be paid for the tests that it passes. See docs/code.md.

    python -m examples.code_task --allow-code-execution --benchmark humaneval

This runs what the model writes, under limits that are no security boundary: use a container. The paper trains on
KodCode-Light-RL-10K, which has no plain file. We train on MBPP's training split, or on --train-data.
"""

import ast
import re
import sys
import textwrap
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import spg
from examples import sandbox
from tasks import Problem, Splits, Task, download, loader, read_problems

# ---- Prompt and reward. A problem is a published row, of HumanEval if it has an entry_point and else of MBPP. ----

FORMAT_BONUS = 0.25
FORMAT = "<reasoning>\nyour steps\n</reasoning>\n<answer>\n```python\nthe whole program\n```\n</answer>"
FENCE = re.compile(r"```[ \t]*(\w*)[ \t\r]*\n(.*?)(?:^[ \t]*```|```\s*$|</answer>|\Z)", re.DOTALL | re.MULTILINE)
# An object that says it equals everything would pass every test. Only such an object equals `...`.
GUARD = ast.parse("lambda value: 1 / 0 if (value == ...) is True else value", mode="eval").body


def prompt(problem: Problem) -> str:
    if "entry_point" in problem:
        request = f"Complete this function.\n```python\n{problem['prompt'].strip()}\n```"
    else:  # Only the test tells the model what to call the function.
        request = f"{problem['text']}\nIt must pass tests such as:\n{problem['test_list'][0]}"
    return f"{request}\n\nUse only Python's standard library, and reply in this form:\n{FORMAT}"


def find_program(text: str, tests: list[str]) -> str:
    """The last Python fence, closed or not, that defines a function which the tests name. Failing that, the last."""
    text = text.partition("<|endoftext|>")[0].partition("<|eot_id|>")[0]
    fences = FENCE.findall(text.rpartition("<answer>")[2]) or FENCE.findall(text)
    programs = [code for language, code in fences if language.lower() in ("", "py", "python", "python3")]
    names = set(re.findall(r"\w+", " ".join(tests)))
    defining = [code for code in programs if names.intersection(re.findall(r"\bdef (\w+)", code))]
    return (defining or programs or [""])[-1].rstrip()


def guarded(test: str) -> str:
    """Pass each result that a test compares through GUARD."""
    tree = ast.parse(test.strip())
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]:
        sides = [ast.Call(GUARD, [x], []) if isinstance(x, ast.Call) else x for x in (node.left, *node.comparators)]
        node.left, *node.comparators = sides
    return ast.unparse(tree)


def tests_of(problem: Problem) -> list[str]:
    """MBPP lists its tests. HumanEval has one function, `check`: if it holds only asserts, each is a test."""
    if "entry_point" not in problem:
        return [guarded(test) for test in problem["test_list"]]
    tree, tests = ast.parse(problem["test"]), []
    for check in [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "check"]:
        check.name = "_check"  # The program may have a helper of that name.
        lines = [line for line in check.body if not re.match(r"assert True(,|$)", ast.unparse(line))]  # no free marks
        for body in [[line] for line in lines] if all(isinstance(line, ast.Assert) for line in lines) else [lines]:
            check.body = body
            tests.append(guarded(f"{ast.unparse(tree)}\n_check({problem['entry_point']})"))
    return tests


@lru_cache(maxsize=1024)  # An evaluation asks for the verdict and then the reward, and a group may repeat a program.
def share_passed(program: tuple[str, ...], tests: tuple[str, ...], seconds: int) -> float:
    return sum(sandbox.run(program, tests, seconds)) / len(tests)


def reward(problem: Problem, text: str, seconds: int = sandbox.SECONDS) -> float:
    """A bonus for any program in a fence, plus the share of tests passed. So every right answer gets the maximum."""
    tests = tests_of(problem)
    if not (code := find_program(text, tests)):
        return 0.0
    if "entry_point" not in problem:  # The setup may use the program's classes.
        program = [textwrap.dedent(code), problem.get("test_setup_code") or ""]
    elif code.lstrip("\r\n")[0].isspace() and f"def {problem['entry_point']}(" not in code:  # only the body
        program = [f"{problem['prompt']}\n{code}"]
    else:  # The prompt has imports and helpers, which an answer need not repeat.
        program = [problem["prompt"], textwrap.dedent(code)]
    return FORMAT_BONUS + share_passed(tuple(program), tuple(tests), seconds)


# ---- Data: HumanEval (OpenAI, MIT) and MBPP (Google, CC BY 4.0). ----

SOURCES = {
    "humaneval": (
        "https://raw.githubusercontent.com/openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d/data/HumanEval.jsonl.gz",
        "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
    ),
    "mbpp": (
        "https://raw.githubusercontent.com/google-research/google-research/f82046ba5aabbbb427dbfd38a254d26bff08b533/mbpp/mbpp.jsonl",
        "ccf64ceae9c5403bf50a044cb6d505bfd2a2963ee58338ba268fd65beab92a9f",
    ),
}


def parse(row: dict[str, Any]) -> Problem:
    """Refuse a row that no answer could pass, and keep the others as they are."""
    fields = ("prompt", "test", "entry_point") if "entry_point" in row else ("text", "test_list")
    for name, value in {name: row[name] for name in fields}.items():
        if not value or not (isinstance(value, str) or name == "test_list"):
            raise ValueError(f"the field {name!r} is empty, or is not text")
    try:
        if "entry_point" not in row:
            tests = row["test_list"]
            row["test_list"] = tests = ast.literal_eval(tests) if isinstance(tests, str) else tests  # a table's cell
            if not isinstance(tests, list) or not all(isinstance(test, str) and test.strip() for test in tests):
                raise ValueError("test_list must be a list of statements, such as ['assert double(2) == 4']")
        ast.parse(row["prompt"] if "entry_point" in row else row.get("test_setup_code") or "")
        if not tests_of(row):
            raise ValueError("there is no test: expected a test_list, or a test that defines check(candidate)")
    except SyntaxError as error:
        raise ValueError(f"{(error.text or '').strip()!r:.80} is not valid Python: {error.msg}") from error
    return row


def key(problem: Problem) -> str:
    return "".join(problem["prompt" if "entry_point" in problem else "text"].split())


def mbpp_ids(rows: list[Problem], first: int, last: int) -> list[Problem]:
    """Cut a split from the whole of MBPP, which is published as one file. [] if the rows are anything else."""
    by_id = {str(row.get("task_id")).strip(): row for row in rows if "test_list" in row}
    is_mbpp = len(rows) == 974 and set(by_id) == set(map(str, range(1, 975)))
    return [by_id[str(i)] for i in range(first, last + 1)] if is_mbpp else []


def load(train_file: str, eval_file: str, is_training: bool, benchmark: str = "mbpp") -> Splits:
    pool = read_problems(train_file, parse) if train_file and is_training else []  # its faults before any download
    rows = read_problems(eval_file or download(*SOURCES[benchmark], "--eval-data"), parse)
    if is_training and not pool:
        pool = read_problems(download(*SOURCES["mbpp"], "--train-data"), parse)
    train, validation, test = mbpp_ids(pool, 601, 974), mbpp_ids(pool, 511, 600), mbpp_ids(rows, 11, 510)
    splits = loader(lambda: train or pool, lambda: test or rows, parse, key)("", "", is_training)
    tested, name = set(map(key, splits.test)), eval_file or "HumanEval"
    splits.notes = ["Testing on MBPP's test ids, 11 to 510." if test else f"Testing on all of {name}."]
    if leaks := sum(key(problem) in tested for problem in train or pool):
        splits.notes.append(f"Left out {leaks} training problem(s) that the test set has too.")
    if train:  # MBPP has a validation split of its own, so its few training problems can all be trained on.
        splits.train += splits.validation
        taken = tested | set(map(key, splits.train))
        splits.validation = [problem for problem in validation if key(problem) not in taken][: len(splits.test)]
        splits.notes.append("Training on MBPP's ids 601 to 974 (the paper uses KodCode), validating on 511 to 600.")
    return splits


# ---- The task and its command. ----


def code_task(benchmark: str = "mbpp", seconds: int = sandbox.SECONDS) -> Task:
    return Task(
        "code",
        partial(load, benchmark=benchmark),
        prompt,
        partial(reward, seconds=seconds),
        is_correct=lambda problem, text: reward(problem, text, seconds) == FORMAT_BONUS + 1,
        tiny_defaults={"warm_steps": 0, "rounds": 2},
    )


TASK = code_task()


@dataclass
class Settings(spg.Settings):
    allow_code_execution: bool = spg.flag("code", False, "required: agree to run the programs that the model writes")
    benchmark: str = spg.flag("code", "", "the test set, unless --eval-data gives one: mbpp (the default) or humaneval")
    time_limit: int = spg.flag("code", sandbox.SECONDS, "CPU seconds for one program and all its tests", least=1)


def main(argv: list[str] | None = None) -> None:
    _, settings = spg.parse_flags(TASK, argv, kind=Settings)
    if not settings.allow_code_execution:
        sys.exit("error: this runs code that the model writes. Use a container, and add --allow-code-execution")
    if (benchmark := settings.benchmark.lower() or "mbpp") not in SOURCES:
        sys.exit(f"error: --benchmark must be mbpp or humaneval, not {settings.benchmark!r}")
    try:  # Find out now, and not from a whole run of wrong answers.
        if sandbox.run([], ["pass"], max(settings.time_limit, 1)) != [True]:
            raise OSError("even an empty program fails: is a `ulimit` below the limits in examples/sandbox.py?")
    except OSError as error:
        sys.exit(f"error: {error}")
    if settings.tiny:
        print("The tiny model cannot write code: this only checks the pipeline.")
    spg.train(code_task(benchmark, settings.time_limit), settings=settings)


if __name__ == "__main__":
    main()
