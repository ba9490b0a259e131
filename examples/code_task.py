"""The paper's coding experiment: write a Python function, and be paid for the tests that it passes.

    python -m examples.code_task --allow-code-execution --benchmark humaneval

This runs what the model writes, under limits that are no security boundary: use a container. The
paper trains on KodCode-Light-RL-10K, which has no plain file. We train on MBPP's training split,
or on --train-data. The reward is in code_reward.py, and docs/code.md explains the whole task.
"""

import ast
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import spg
from examples import code_reward, sandbox
from examples.code_reward import FORMAT_BONUS, is_humaneval, reward, tests_of
from spg_support.data.files import reads
from tasks import Problem, Splits, Task, download, loader, read_problems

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
    else:
        # Only the test tells the model what to call the function.
        first_test = problem["test_list"][0]
        request = f"{problem['text']}\nIt must pass tests such as:\n{first_test}"
    return f"{request}\n\nUse only Python's standard library, and reply in this form:\n{FORMAT}"


# ---- Reading a row ----


@reads("text", "test_list", "test_setup_code", "prompt", "test", "entry_point")
def parse(row: dict[str, Any]) -> Problem:
    """Refuse a row that no answer could pass, and keep the others as they are."""
    check_fields(row)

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
        raise ValueError(
            "there is no test: expected a test_list, or a test that defines check(candidate)"
        )
    return row


def check_fields(row: dict[str, Any]) -> None:
    names = ("prompt", "test", "entry_point") if is_humaneval(row) else ("text", "test_list")

    # A missing field raises KeyError, which `read_problems` reports with the row's number.
    required = {name: row[name] for name in names}

    for name, value in required.items():
        has_right_type = isinstance(value, str) or name == "test_list"
        if not value or not has_right_type:
            raise ValueError(f"the field {name!r} is empty, or is not text")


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

# Each benchmark's address and SHA-256.
SOURCES = {
    "humaneval": (
        f"{HUMANEVAL}/data/HumanEval.jsonl.gz",
        "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
    ),
    "mbpp": (
        f"{MBPP}/mbpp/mbpp.jsonl",
        "ccf64ceae9c5403bf50a044cb6d505bfd2a2963ee58338ba268fd65beab92a9f",
    ),
}
MBPP_SIZE = 974


def fetch(benchmark: str, flag: str) -> str:
    """Download a benchmark, and give its path. `flag` is how to supply the file by hand."""
    url, sha256 = SOURCES[benchmark]
    return str(download(url, sha256, flag))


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
        train_rows = read_problems(train_file, parse, notes)
    if eval_file == "paper" and not Path(eval_file).is_file():  # Both benchmarks are the paper's.
        eval_file = ""
    if eval_file:
        test_rows = read_problems(eval_file, parse, notes)
    else:
        test_rows = read_problems(fetch(benchmark, "--eval-data"), parse)
    if is_training and not train_file:
        train_rows = read_problems(fetch("mbpp", "--train-data"), parse)

    # MBPP is cut by its published ids. Any other file is taken whole.
    mbpp_train = mbpp_ids(train_rows, 601, 974)
    mbpp_test = mbpp_ids(test_rows, 11, 510)
    train = mbpp_train or train_rows
    test = mbpp_test or test_rows

    # The usual loader keeps test problems out of training, and holds some out for validation.
    make_splits = loader(lambda: train, lambda: test, parse, key)
    splits = make_splits("", "", is_training)

    # Tell the user what was chosen.
    if mbpp_test:
        splits.notes = ["Testing on MBPP's test ids, 11 to 510.", *notes]
    else:
        splits.notes = [f"Testing on all of {eval_file or 'HumanEval'}.", *notes]

    tested = {key(problem) for problem in splits.test}
    leaks = sum(key(problem) in tested for problem in train)
    if leaks:
        splits.notes.append(f"Left out {leaks} training problem(s) that the test set has too.")

    if mbpp_train:
        use_mbpp_validation(splits, train_rows)
    return splits


def use_mbpp_validation(splits: Splits, mbpp: list[Problem]) -> None:
    """MBPP has a validation split of its own, so all of its few training problems can be used."""
    splits.train += splits.validation

    taken = {key(problem) for problem in splits.train + splits.test}
    unseen = [problem for problem in mbpp_ids(mbpp, 511, 600) if key(problem) not in taken]
    splits.validation = unseen[: len(splits.test)]
    splits.notes.append(
        "Training on MBPP's ids 601 to 974 (the paper uses KodCode), validating on 511 to 600."
    )


# ---- The task and its command ----


def code_task(benchmark: str = "mbpp", seconds: int = sandbox.SECONDS) -> Task:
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
    allow_code_execution: bool = spg.flag(
        "code", False, "required: agree to run the programs that the model writes"
    )
    benchmark: str = spg.flag(
        "code", "", "the test set, unless --eval-data gives one: mbpp (the default) or humaneval"
    )
    time_limit: int = spg.flag(
        "code", sandbox.SECONDS, "CPU seconds for one program and all its tests", least=1
    )


def check_sandbox(seconds: int) -> None:
    """Find out at once if programs cannot run here, and not from a whole run of wrong answers."""
    try:
        has_passed = sandbox.run(program=[], tests=["pass"], seconds=seconds)
    except OSError as error:
        sys.exit(f"error: {error}")

    if has_passed != [True]:
        sys.exit(
            "error: even an empty program fails: "
            "is a `ulimit` below the limits in examples/sandbox.py?"
        )


def main(argv: list[str] | None = None) -> None:
    _, settings = spg.parse_flags(TASK, argv, kind=Settings)

    # Every refusal comes before the model is loaded.
    if not settings.allow_code_execution and not settings.ask:  # --ask runs nothing.
        sys.exit(
            "error: this runs code that the model writes. "
            "Use a container, and add --allow-code-execution"
        )
    benchmark = settings.benchmark.lower() or "mbpp"
    if benchmark not in SOURCES:
        sys.exit(f"error: --benchmark must be mbpp or humaneval, not {settings.benchmark!r}")
    check_sandbox(max(settings.time_limit, 1))  # A limit below 1 is for `train` to refuse.

    if settings.tiny:
        print("The tiny model cannot write code: this only checks the pipeline.")
    spg.train(code_task(benchmark, settings.time_limit), settings=settings)


# The reward's parts can be imported from here too.
FENCE = code_reward.FENCE
GUARD = code_reward.GUARD
find_program = code_reward.find_program
guarded = code_reward.guarded
share_passed = code_reward.share_passed

if __name__ == "__main__":
    main()
