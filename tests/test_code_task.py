"""The coding example, against hand-worked answers and the benchmarks' own solutions."""

import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import ROOT, lines, write_lines

from examples import code_reward, code_task, sandbox
from examples.code_task import BENCHMARKS, TASK

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

TESTS = ["assert f(0) == 0", "assert f(2) == 4", "assert f(3) == 6"]
DOUBLE = {"text": "Double it.", "test_list": TESTS}
CHECK = "def check(f):\n    assert True\n    assert f(1) == 1\n    assert 3 == f(9)\n"
SQRT = {"prompt": 'import math\ndef root(x):\n    "Root."\n', "entry_point": "root", "test": CHECK}
RIGHT = "def f(x):\n    return 2 * x\n"


def answer(code):
    return f"<reasoning>\nEasy.\n</reasoning>\n<answer>\n```python\n{code}\n```\n</answer>"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Programs may run in here, and each test must leave none behind. Nothing is downloaded."""
    monkeypatch.setenv(sandbox.ALLOW, "1")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("spg_support.data.urlopen", lambda *_, **__: pytest.fail("a download"))
    code_reward.run_once.cache_clear()
    yield
    assert not list(tmp_path.glob("spg-program-*"))


@pytest.fixture
def published(shared, tmp_path, monkeypatch):
    """The rows of HumanEval and of MBPP. Their files are in the cache, as after a download."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "spg").mkdir()
    for source in BENCHMARKS.values():
        name = Path(source.url).name
        (tmp_path / "spg" / f"{source.sha256[:12]}-{name}").symlink_to(shared / "data" / name)
    return BENCHMARKS["humaneval"].fetch(""), lines(shared / "data/mbpp.jsonl")


# ---- Rewards ----

SAYS_EQUAL = "class Any:\n    def __eq__(self, other):\n        return True\n"
FUTURE = "from __future__ import annotations\n"
REWARDS = {
    "right": (DOUBLE, answer(RIGHT), 1.25),
    "two of three": (DOUBLE, answer("def f(x): return x * x"), 0.25 + 2 / 3),
    "first test raises": (DOUBLE, answer("def f(x): return 2 * x * x // x"), 0.25 + 2 / 3),
    "copies the shown result": (DOUBLE, answer("def f(x): return 0"), 0.25),
    "just one test": (DOUBLE | {"test_list": TESTS[:1]}, answer(RIGHT), 1.25),
    "syntax error": (DOUBLE, answer("def f(x) return"), 0.25),
    "odd characters": (DOUBLE, answer("\0\ud800"), 0.25),
    "no fence": (DOUBLE, RIGHT, 0),
    "empty fence": (DOUBLE, answer(" "), 0),
    "other language": (DOUBLE, f"```java\n{RIGHT}```", 0),
    "after the end": (DOUBLE, f"<|eot_id|>{answer(RIGHT)}", 0),
    "unclosed, no tags": (DOUBLE, f"```\n{RIGHT}", 1.25),
    "closed by the tag": (DOUBLE, f"<answer>```py\n{RIGHT}</answer> Done.", 1.25),
    "closed on the last line": (DOUBLE, f"```Python\n{RIGHT.strip()}```\nDone.", 1.25),
    "crlf": (DOUBLE, answer(RIGHT).replace("\n", "\r\n"), 1.25),
    "indented": (DOUBLE, "1. So:\n   ```python\n   def f(x):\n       return 2 * x\n   ```", 1.25),
    "draft first": (DOUBLE, f"```python\ndef f(x): pass\n```\n{answer(RIGHT)}", 1.25),
    "usage after": (DOUBLE, f"```py\n{RIGHT}```\nTry:\n```py\nf(1)\n```\n```\n2\n```", 1.25),
    "demonstration": (DOUBLE, answer(RIGHT + "if __name__ == '__main__':\n    f(input())"), 1.25),
    "equals everything": (DOUBLE, answer(SAYS_EQUAL + "def f(x): return Any()"), 0.25),
    "setup after": (DOUBLE | {"test_setup_code": "f = g"}, answer("def g(x): return 2 * x"), 1.25),
    "only the body": (SQRT, answer("    return math.sqrt(x)"), 1.25),
    "the prompt's import": (SQRT, answer(FUTURE + "def root(x): return math.sqrt(x)"), 1.25),
    "own check": (SQRT, answer("def check(x): return x**0.5\ndef root(x): return check(x)"), 1.25),
    "one of two": (SQRT, answer("def root(x): return x"), 0.75),
    "equal on the right": (SQRT, answer(SAYS_EQUAL + "def root(x): return Any()"), 0.25),
}


@pytest.mark.parametrize("problem, text, expected", REWARDS.values(), ids=REWARDS)
def test_reward(problem, text, expected):
    assert TASK.grade(problem, text) == (pytest.approx(expected), expected == 1.25)


@pytest.mark.parametrize("value", [None, "", "0"])
def test_a_program_runs_only_if_allowed_and_once_for_a_grade(tmp_path, monkeypatch, value):
    log = tmp_path / "log"
    code = f"print('ran', file=open({str(log)!r}, 'a'), flush=True)\n{RIGHT}"
    monkeypatch.delenv(sandbox.ALLOW)
    if value is not None:
        monkeypatch.setenv(sandbox.ALLOW, value)
    for ask in (TASK.reward, TASK.is_correct, lambda *_: sandbox.run([code], TESTS)):
        with pytest.raises(ValueError, match=sandbox.ALLOW):
            ask(DOUBLE, answer(code))

    monkeypatch.setenv(sandbox.ALLOW, "1")
    assert TASK.grade(DOUBLE, answer(code)) == (1.25, True)
    assert log.read_text() == "ran\n"


def test_a_prompt_shows_one_test_at_most_and_never_the_only_one():
    assert [test in TASK.prompt(DOUBLE) for test in TESTS] == [True, False, False]
    lone = TASK.prompt(DOUBLE | {"test_list": ["assert twice(21) == 42"]})
    assert "twice" in lone and "42" not in lone
    assert SQRT["prompt"] in TASK.prompt(SQRT) and "assert" not in TASK.prompt(SQRT)


def test_published_solutions_pass(published):
    """A seeded sample and the awkward ones, or all 664 if SPG_ALL_SOLUTIONS is set."""
    humaneval, mbpp = published
    rows = humaneval + mbpp[10:510]
    if not os.getenv("SPG_ALL_SOLUTIONS"):
        rows = random.Random(0).sample(rows, 20)

        # These have helpers, loops, random inputs or setup code.
        rows += [mbpp[i - 1] for i in (56, 367, 927)]
        rows += [humaneval[i] for i in (10, 32, 38, 44, 50, 53, 64, 75, 115, 129, 151)]
    for row in rows:
        solution = row.get("code") or row["prompt"] + row["canonical_solution"]
        assert TASK.is_correct(row, answer(solution)), row["task_id"]

    for row in humaneval:  # No call is lost when `check` is cut into tests.
        calls = sum(line.partition("#")[0].count("candidate(") for line in row["test"].splitlines())
        assert "".join(code_reward.tests_of(row)).count("candidate(") == calls, row["task_id"]


# ---- The sandbox ----

FAILING = {
    "exit": "exit(0)",
    "exit in a test": "def f(x): raise SystemExit(0)",
    "claims a pass": "import os; print([True] * 3, flush=True); os._exit(0)",
    "replaces exec": "import builtins; builtins.exec = lambda *a: None; del f",
    "endless loop": "while True: pass",
    "endless sleep": "import time; time.sleep(1e6)",
    "memory hog": "hog = bytes(2 << 30)",
    "output flood": "for _ in range(3000):\n    try: print('x' * 1000)\n    except OSError: pass",
    "large file": "open('file', 'w').write('x' * 3_000_000)",
    "input": "input()",
}


@pytest.mark.parametrize("fault", FAILING.values(), ids=FAILING)
def test_a_fault_fails_a_right_program(fault):
    assert sandbox.run([RIGHT + fault], TESTS, seconds=1) == [False] * 3


def test_a_program_is_on_its_own(tmp_path, capfd):
    program = "import os, sys, tempfile; print(1, flush=True); os.write(2, b'2')"
    claims = ["not os.environ", "os.getpgrp() == os.getpid()", "sys.stdin.read() == ''"]
    claims += [f"os.path.samefile('..', '{tmp_path}')", "tempfile.gettempdir() == os.getcwd()"]
    assert sandbox.run([program], [f"assert {claim}" for claim in claims]) == [True] * 5
    assert capfd.readouterr() == ("", "")


# A program that starts a child in its group and one outside it, and notes all three ids.
WITH_CHILDREN = """
import os, subprocess, time
children = [subprocess.Popen(["sleep", "300"], start_new_session=s) for s in (False, True)]
print(os.getpid(), *(child.pid for child in children), file=open("ids", "w"), flush=True)
os.rename("ids", "../ids")
"""


def survivors(folder):
    return [pid for pid in (folder / "ids").read_text().split() if Path("/proc", pid).exists()]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_caller(folder, program, first="pass"):
    script = f"import resource, signal; {first}; from examples import sandbox; "
    script += f"sandbox.run([{program!r}], ['pass'], 100)"
    environment = os.environ | {"TMPDIR": str(folder)}
    return subprocess.Popen([sys.executable, "-Bc", script], cwd=ROOT, env=environment)


@pytest.mark.parametrize("ending", ["", "os._exit(0)", "while True: pass"])
def test_children_are_cleaned_up(tmp_path, ending):
    assert sandbox.run([WITH_CHILDREN + ending], ["pass"], seconds=1) == [ending == ""]
    assert survivors(tmp_path) == []


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_stopping_the_caller_cleans_up(tmp_path, stop):
    heed_ctrl_c = "signal.signal(signal.SIGINT, signal.default_int_handler)"
    with start_caller(tmp_path, WITH_CHILDREN + "time.sleep(300)", heed_ctrl_c) as caller:
        eventually((tmp_path / "ids").exists)
        caller.send_signal(getattr(signal, stop))
    eventually(lambda: not list(tmp_path.glob("spg-program-*")))
    assert survivors(tmp_path) == []


def test_a_broken_sandbox_is_an_error_and_not_a_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OSError):
        TASK.reward(DOUBLE, answer(RIGHT))


def test_limits_that_cannot_be_set_are_an_error_and_not_a_wrong_answer(tmp_path):
    low_ulimit = "resource.setrlimit(resource.RLIMIT_CPU, (50, 50))"  # The job asks for 100.
    assert start_caller(tmp_path, "pass").wait() == 0
    assert start_caller(tmp_path, "pass", low_ulimit).wait() == 1


# ---- Data ----


def test_the_benchmarks_are_cut_into_their_splits(published, shared):
    humaneval, mbpp = published
    for path in ("", str(shared / "data/mbpp.jsonl")):
        splits = TASK.load(path, path, True)
        assert (splits.test, splits.validation) == (mbpp[10:510], mbpp[510:600])

        # Three of the training ids repeat the words of test problems.
        trained = sorted(row["task_id"] for row in splits.train)
        assert trained == sorted(set(range(601, 975)) - {602, 704, 872})

    splits = code_task.code_task("humaneval").load("", "", True)
    assert (splits.test, len(splits.train)) == (humaneval, 374)


def test_other_files_are_taken_whole(tmp_path):
    rows = [DOUBLE | {"task_id": i, "text": f"Problem {i}."} for i in (1, 11, 601, 2000)]
    with open(tmp_path / "test.csv", "w", newline="") as file:
        csv.writer(file).writerows([["A title"], DOUBLE.keys(), DOUBLE.values()])

    splits = TASK.load(write_lines(tmp_path / "train", rows), str(tmp_path / "test.csv"), True)
    assert splits.test == [DOUBLE]
    assert sorted(splits.train + splits.validation, key=lambda row: row["task_id"]) == rows


BAD_ROWS = [DOUBLE | {"test_list": tests} for tests in ([], [1], ["assert f("], None)]
BAD_ROWS += [SQRT | {"test": test} for test in ("", "pass", "def check(f):\n    assert True")]


@pytest.mark.parametrize("row", [{"text": "No tests."}, *BAD_ROWS])
def test_bad_rows_are_refused(tmp_path, row):
    with pytest.raises(ValueError, match="row 2"):
        TASK.load("", write_lines(tmp_path / "test", [DOUBLE, row]), False)


# ---- The command ----

REFUSED = [
    ("--no-allow-code-execution", "linux", "--allow-code-execution"),
    ("--benchmark other", "linux", "--benchmark"),
    ("--benchmark humaneval --eval-data mine.jsonl", "linux", "--benchmark"),
    ("", "darwin", "Linux"),
]


@pytest.mark.parametrize("flags, platform, named", REFUSED)
def test_refusals_come_first(monkeypatch, flags, platform, named):
    monkeypatch.setattr(code_task.spg, "train", lambda *_, **__: pytest.fail("it started"))
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(SystemExit, match=named):
        code_task.main(["--tiny", *flags.split()])


def test_a_stored_run_allows_nothing_and_is_never_tested_on_its_problems(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "train", [DOUBLE | {"text": f"Problem {i}."} for i in range(4)])
    write_lines(tmp_path / "test", [SQRT, DOUBLE])
    flags = "--tiny --train-data train --eval-data test --prompts 1 --group-size 2 --out run"
    monkeypatch.delenv(sandbox.ALLOW)
    code_task.main([*flags.split(), "--allow-code-execution"])

    resume = ["--out=run", "--resume", "--rounds=3"]
    monkeypatch.delenv(sandbox.ALLOW)
    with pytest.raises(SystemExit, match="--allow-code-execution"):
        code_task.main(resume)
    monkeypatch.setenv(sandbox.ALLOW, "1")
    code_task.main(resume)
    assert len(lines("run/metrics.jsonl")) == 3

    write_lines(tmp_path / "again", [SQRT, {"text": "Problem  1.", "test_list": ["assert g()"]}])
    code_task.main(["--from-run=run", "--eval-only", "--eval-data=again", "--out=tested"])
    assert [row["problem"] for row in lines("tested/generations.jsonl")] == [SQRT]
