"""The paper's coding experiment: write a Python function, and be paid for the tests that it passes.

    python -m examples.code_task --allow-code-execution --benchmark humaneval

This runs what the model writes, under limits that are no security boundary: use a container. From
Python, allow it by setting SPG_ALLOW_CODE_EXECUTION=1. The paper trains on KodCode-Light-RL-10K,
which has no plain file. We train on MBPP's training split, or on --train-data. The reward is in
code_reward.py, and docs/extending.md has the limits.
"""

import ast
import os
import re
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import spg
from examples import sandbox
from examples.code_reward import FORMAT_BONUS, is_humaneval, reward, shown_test, tests_of
from tasks import Problem, Published, Splits, Task, loader, read_problems

# ---- The prompt ----

FORMAT = """\
<reasoning>
your steps
</reasoning>
<answer>
```python
the whole program
```
</answer>"""


def prompt(problem: Problem) -> str:
    if is_humaneval(problem):
        request = f"Complete this function.\n```python\n{problem['prompt'].strip()}\n```"
    elif shown_test(problem):
        # Only the test tells the model what to call the function.
        request = f"{problem['text']}\nIt must pass tests such as:\n{shown_test(problem)}"
    else:
        # A lone test must stay hidden, or copying its result would count as a right answer.
        called = re.findall(r"\w+(?=\()", "".join(problem["test_list"]))
        request = f"{problem['text']}\nIts test calls: {', '.join(called)}"
    return f"{request}\n\nUse only Python's standard library, and reply in this form:\n{FORMAT}"


# ---- Reading a row ----


def parse(row: dict[str, Any]) -> Problem:
    """Refuse a row that no answer could pass, and keep the others as they are."""
    names = ["prompt", "test", "entry_point"] if is_humaneval(row) else ["text"]
    for name in names:
        if not isinstance(row[name], str) or not row[name]:
            raise ValueError(f"the field {name!r} is empty, or is not text")

    # The row's own code must be valid Python.
    try:
        if is_humaneval(row):
            ast.parse(row["prompt"])
        else:
            row["test_list"] = parse_test_list(row["test_list"])
            ast.parse(row.get("test_setup_code") or "")
        tests = tests_of(row)
    except SyntaxError as error:
        line = (error.text or "").strip()
        raise ValueError(f"{line!r:.80} is not valid Python: {error.msg}") from error

    if not tests:
        raise ValueError("no test: give a test_list, or a test that defines check(candidate)")
    return row


def parse_test_list(tests: Any) -> list[str]:
    if isinstance(tests, str):  # A table's cell holds the list as text.
        tests = ast.literal_eval(tests)

    if isinstance(tests, list) and all(isinstance(test, str) and test.strip() for test in tests):
        return tests
    raise ValueError("test_list must be a list of statements, such as ['assert double(2) == 4']")


# ---- The splits. HumanEval is by OpenAI (MIT), and MBPP by Google (CC BY 4.0). ----

GITHUB = "https://raw.githubusercontent.com"
HUMANEVAL = f"{GITHUB}/openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d"
MBPP = f"{GITHUB}/google-research/google-research/f82046ba5aabbbb427dbfd38a254d26bff08b533"

BENCHMARKS = {
    "humaneval": Published(
        url=f"{HUMANEVAL}/data/HumanEval.jsonl.gz",
        sha256="b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
        parse=parse,
    ),
    "mbpp": Published(
        url=f"{MBPP}/mbpp/mbpp.jsonl",
        sha256="ccf64ceae9c5403bf50a044cb6d505bfd2a2963ee58338ba268fd65beab92a9f",
        parse=parse,
    ),
}
MBPP_SIZE = 974


def key(problem: Problem) -> str:
    """What makes two problems the same: their words, whatever the spacing."""
    statement = problem["prompt"] if is_humaneval(problem) else problem["text"]
    return "".join(statement.split())


def mbpp_ids(rows: list[Problem], first: int, last: int) -> list[Problem]:
    """Cut a split from the whole of MBPP, which is published as one file. [] for any other rows."""
    by_id = {str(row.get("task_id")).strip(): row for row in rows if "test_list" in row}

    every_id = {str(number) for number in range(1, MBPP_SIZE + 1)}
    if len(rows) != MBPP_SIZE or set(by_id) != every_id:
        return []
    return [by_id[str(number)] for number in range(first, last + 1)]


def load(train_file: str, eval_file: str, is_training: bool, benchmark: str = "mbpp") -> Splits:
    # Read the user's files first, so that their faults show before any download.
    notes: list[str] = []
    train_rows = []
    if is_training and train_file:
        train_rows = read_problems(train_file, parse, notes, "--train-data")
    if eval_file in ("", "paper"):  # Both benchmarks are the paper's.
        test_rows = BENCHMARKS[benchmark].fetch("--eval-data")
        notes.append(f"The test set is {benchmark}'s.")
    else:
        test_rows = read_problems(eval_file, parse, notes, "--eval-data")
    if is_training and not train_file:
        train_rows = BENCHMARKS["mbpp"].fetch("--train-data")

    # MBPP is cut by its published ids. Any other file is taken whole.
    mbpp_train = mbpp_ids(train_rows, 601, 974)
    mbpp_test = mbpp_ids(test_rows, 11, 510)
    train = mbpp_train or train_rows
    test = mbpp_test or test_rows
    if mbpp_test:
        notes.append("Testing on MBPP's ids 11 to 510.")

    # By `key`, the loader keeps test problems out of training, and a run trained ones out of tests.
    make_splits = loader(lambda: train, lambda: test, parse, key)
    splits = make_splits("", "", is_training)
    splits.notes = notes

    tested = {key(problem) for problem in test}
    leaks = sum(key(problem) in tested for problem in train)
    if leaks:
        notes.append(f"Left out {leaks} training problem(s) that the test set has too.")

    # MBPP has a validation split of its own, so all of its few training problems can be used.
    if mbpp_train:
        splits.train += splits.validation
        taken = {key(problem) for problem in splits.train + test}
        candidates = mbpp_ids(train_rows, 511, 600)
        unseen = [problem for problem in candidates if key(problem) not in taken]
        splits.validation = unseen[: len(test)]
        notes.append("Training on MBPP's ids 601 to 974, and validating on 511 to 600.")
    return splits


# ---- The task and its command ----


def code_task(benchmark: str = "mbpp", seconds: int = sandbox.SECONDS) -> Task:
    if benchmark not in BENCHMARKS:
        raise ValueError(f"--benchmark must be mbpp or humaneval, not {benchmark!r}")

    def passes_every_test(problem: Problem, text: str) -> bool:
        return reward(problem, text, seconds) == FORMAT_BONUS + 1

    return Task(
        name="code",
        load=partial(load, benchmark=benchmark),
        prompt=prompt,
        reward=partial(reward, seconds=seconds),
        is_correct=passes_every_test,
        tiny_defaults={"warm_steps": 0, "rounds": 2},
    )


TASK = code_task()


@dataclass
class Settings(spg.Settings):
    allow_code_execution: bool = spg.flag("code", False, "agree to run what the model writes")
    benchmark: str = spg.flag("code", "", "the test set: mbpp (the default) or humaneval")
    time_limit: int = spg.flag("code", sandbox.SECONDS, "CPU seconds for each program", least=1)


def main(argv: list[str] | None = None) -> None:
    # The variable stands in for the flag. One of the two is always given, so that a stored run's
    # settings, which may be someone else's, can never allow anything.
    consent = "--allow-code-execution" if sandbox.is_allowed() else "--no-allow-code-execution"
    given = sys.argv[1:] if argv is None else argv
    _, s = spg.parse_flags(TASK, [consent, *given], kind=Settings)
    os.environ[sandbox.ALLOW] = "1" if s.allow_code_execution else "0"

    # Every refusal comes before the model is loaded.
    with spg.one_line_failures(s):
        task = code_task(s.benchmark.lower() or "mbpp", s.time_limit)
        has_own_test = s.eval_data not in ("", "paper")
        if s.benchmark and has_own_test and not s.resume:  # --resume checks the data itself.
            raise ValueError(f"--benchmark does not go with --eval-data {s.eval_data}: keep one")
        if not s.ask:  # --ask runs nothing. Otherwise, see at once whether a program may run.
            sandbox.run(program=[], tests=[])

    if s.tiny:
        print("The tiny model cannot write code: this only checks the pipeline.")
    spg.train(task, settings=s)


if __name__ == "__main__":
    main()
