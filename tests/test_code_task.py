"""The coding example, against hand-worked answers and the benchmarks' own solutions."""

import csv
import gzip
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import spg
from examples import code_task, sandbox
from examples.code_task import TASK
from tasks import InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

DOUBLE = {
    "text": "Double it.",
    "test_list": ["assert f(0) == 0", "assert f(2) == 4", "assert f(3) == 6"],
}
ROOT = {
    "prompt": 'import math\n\n\ndef root(x):\n    """The square root."""\n',
    "entry_point": "root",
    "test": (
        "def check(candidate):\n"
        "    assert True\n"
        "    assert candidate(1) == 1\n"
        "    assert 3 == candidate(9)\n"
    ),
}
RIGHT = "def f(x):\n    return 2 * x\n"


def answer(code):
    return f"<reasoning>\nEasy.\n</reasoning>\n<answer>\n```python\n{code}\n```\n</answer>"


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Programs run in here, and each test must leave it empty again. Nothing is downloaded."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(code_task, "download", lambda *source: pytest.fail("unexpected download"))
    code_task.share_passed.cache_clear()
    yield folder
    assert not list(folder.glob("spg-program-*"))


@dataclass
class Benchmark:
    path: str
    rows: list[dict]


@pytest.fixture(scope="module")
def humaneval(shared):
    path = shared / "data/HumanEval.jsonl.gz"
    lines = gzip.decompress(path.read_bytes()).splitlines()
    return Benchmark(str(path), [json.loads(line) for line in lines])


@pytest.fixture(scope="module")
def mbpp(shared):
    path = shared / "data/mbpp.jsonl"
    lines = path.read_bytes().splitlines()
    return Benchmark(str(path), [json.loads(line) for line in lines])


# ---- Rewards ----

SAYS_EQUAL = "class Any:\n    def __eq__(self, other):\n        return True\n"
REWARDS = {
    "right": (DOUBLE, answer(RIGHT), 1.25),
    "two of three": (DOUBLE, answer("def f(x): return x * x"), 0.25 + 2 / 3),
    "first test raises": (DOUBLE, answer("def f(x): return 2 * x * x // x"), 0.25 + 2 / 3),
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
    "usage after": (
        DOUBLE,
        f"```python\n{RIGHT}```\nTry:\n```python\nprint(f(1))\n```\n```\n2\n```",
        1.25,
    ),
    "demonstration": (DOUBLE, answer(RIGHT + "if __name__ == '__main__':\n    f(input())"), 1.25),
    "equals everything": (DOUBLE, answer(SAYS_EQUAL + "def f(x): return Any()"), 0.25),
    "setup comes after": (
        DOUBLE | {"test_setup_code": "f = g"},
        answer("def g(x): return 2 * x"),
        1.25,
    ),
    "only the body": (ROOT, answer("    return math.sqrt(x)"), 1.25),
    "the prompt's import": (
        ROOT,
        answer("from __future__ import annotations\ndef root(x): return math.sqrt(x)"),
        1.25,
    ),
    "helper named check": (
        ROOT,
        answer("def check(x): return x**0.5\ndef root(x): return check(x)"),
        1.25,
    ),
    "one of two": (ROOT, answer("def root(x): return x"), 0.75),
    "equals everything, on the right": (
        ROOT,
        answer(SAYS_EQUAL + "def root(x): return Any()"),
        0.25,
    ),
}


@pytest.mark.parametrize("problem, text, expected", REWARDS.values(), ids=REWARDS)
def test_reward(problem, text, expected):
    assert TASK.reward(problem, text) == pytest.approx(expected)
    assert TASK.is_correct(problem, text) is (expected == 1.25)


def test_verdict_and_reward_share_one_run(tmp_path):
    text = answer(f"print('ran', file=open({str(tmp_path / 'log')!r}, 'a'), flush=True)\n{RIGHT}")
    assert TASK.is_correct(DOUBLE, text) and TASK.reward(DOUBLE, text) == 1.25
    assert (tmp_path / "log").read_text() == "ran\n"


def test_prompt_shows_one_test():
    assert [test in TASK.prompt(DOUBLE) for test in DOUBLE["test_list"]] == [True, False, False]
    assert ROOT["prompt"] in TASK.prompt(ROOT) and "candidate" not in TASK.prompt(ROOT)


def test_published_solutions_pass(humaneval, mbpp):
    """A seeded sample and the awkward ones, or all 664 if SPG_ALL_SOLUTIONS is set."""
    rows = humaneval.rows + mbpp.rows[10:510]
    if not os.environ.get("SPG_ALL_SOLUTIONS"):
        rows = random.Random(0).sample(rows, 30)

        # These have helpers, loops, random inputs, setup code or a long run.
        rows += [mbpp.rows[i - 1] for i in (56, 123, 367, 927)]
        rows += [humaneval.rows[i] for i in (10, 32, 38, 44, 50, 53, 64, 75, 115, 129, 151)]

    failed = []
    for row in rows:
        solution = row.get("code") or row["prompt"] + row["canonical_solution"]
        if not TASK.is_correct(row, answer(solution)):
            failed.append(row["task_id"])
    assert failed == []


def test_every_humaneval_call_is_tested(humaneval):
    for row in humaneval.rows:
        uncommented = [line.partition("#")[0] for line in row["test"].splitlines()]
        calls = sum(line.count("candidate(") for line in uncommented)
        assert "".join(code_task.tests_of(row)).count("candidate(") == calls, row["task_id"]


# ---- The sandbox ----

FAILING = {
    "exit": "exit(0)",
    "os._exit": "import os; os._exit(0)",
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
    assert sandbox.run([RIGHT + fault], DOUBLE["test_list"], seconds=1) == [False] * 3


def test_program_is_on_its_own(scratch, capfd):
    program = "import os, sys, tempfile; print(1, flush=True); os.write(2, b'2')"
    tests = [
        "assert not os.environ",
        "assert os.getpgrp() == os.getpid()",
        "assert sys.stdin.read() == ''",
        f"assert os.path.samefile('..', {str(scratch)!r})",
        "assert os.path.samefile(tempfile.gettempdir(), '.')",
    ]
    assert sandbox.run([program], tests) == [True] * 5
    assert capfd.readouterr() == ("", "")


def with_children(path):
    """A program that starts a child in its group and one outside it, and notes all three ids."""
    return f"""
import os, subprocess, time
children = [
    subprocess.Popen(["sleep", "300"], start_new_session=leaves) for leaves in (False, True)
]
with open("ids", "w") as file:
    print(os.getpid(), *(child.pid for child in children), file=file)
os.rename("ids", {str(path)!r})
"""


def survivors(path):
    return [pid for pid in path.read_text().split() if Path("/proc", pid).exists()]


@pytest.mark.parametrize(
    "ending, passes", [("", True), ("os._exit(0)", False), ("while True: pass", False)]
)
def test_children_are_cleaned_up(tmp_path, ending, passes):
    program = with_children(tmp_path / "ids") + ending
    assert sandbox.run([program], ["pass"], seconds=1) == [passes]
    assert survivors(tmp_path / "ids") == []


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_stopping_the_caller_cleans_up(tmp_path, scratch, stop):
    ids = tmp_path / "ids"
    program = with_children(ids) + "time.sleep(300)"
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += f"from examples import sandbox; sandbox.run([{program!r}], ['pass'], 100)"

    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TMPDIR": str(scratch)},
        start_new_session=True,
    ) as caller:
        try:
            eventually(ids.exists)
        finally:
            os.killpg(caller.pid, getattr(signal, stop))  # to the whole group, as a terminal does

    if stop == "SIGKILL":  # The caller cannot wait for the keeper.
        eventually(lambda: not list(scratch.iterdir()))
    assert survivors(ids) == [] and not list(scratch.iterdir())


def test_a_broken_sandbox_is_an_error_not_a_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OSError, match="keeper failed"):
        TASK.reward(DOUBLE, answer(RIGHT))


# ---- Data ----


def test_published_mbpp_is_cut_into_its_splits(mbpp):
    splits = TASK.load(mbpp.path, mbpp.path, True)
    assert splits.test == mbpp.rows[10:510]
    assert splits.validation == mbpp.rows[510:600]

    # 602 and 704 repeat the words of the test problems 217 and 248, and 872 those of 216.
    trained = sorted(row["task_id"] for row in splits.train)
    assert trained == sorted(set(range(601, 975)) - {602, 704, 872})

    notes = " ".join(splits.notes)
    assert all(words in notes for words in ("11 to 510", "601 to 974", "Left out 3"))


def test_only_the_needed_sets_are_fetched(humaneval, mbpp, monkeypatch):
    paths = [humaneval.path, mbpp.path]
    by_hash = {hashlib.sha256(Path(path).read_bytes()).hexdigest(): path for path in paths}
    asked = []

    def download(url, sha256, flag):
        asked.append(flag)
        return by_hash[sha256]

    monkeypatch.setattr(code_task, "download", download)
    assert code_task.code_task("humaneval").load("", "", False).test == humaneval.rows
    assert asked == ["--eval-data"]
    assert len(code_task.code_task("humaneval").load("", "", True).train) == 374
    assert len(TASK.load("", "", False).test) == 500


def test_other_files_are_taken_whole(tmp_path):
    rows = [DOUBLE | {"task_id": i, "text": f"Problem {i}."} for i in (1, 11, 601, 2000)]
    train = jsonl(tmp_path / "train.jsonl", rows)
    test = jsonl(tmp_path / "test.jsonl", [ROOT, DOUBLE])

    splits = TASK.load(train, test, True)
    assert splits.test == [ROOT, DOUBLE]
    assert sorted(splits.train + splits.validation, key=lambda row: row["task_id"]) == rows


def test_a_table_may_hold_the_tests(tmp_path):
    with open(tmp_path / "test.csv", "w", newline="") as file:
        csv.writer(file).writerows([DOUBLE.keys(), DOUBLE.values()])
    assert TASK.load("", str(tmp_path / "test.csv"), False).test == [DOUBLE]


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"text": "No tests."}, "test_list"),
        (DOUBLE | {"test_list": []}, "test_list"),
        (DOUBLE | {"test_list": [1]}, "list of statements"),
        (DOUBLE | {"test_list": ["assert f("]}, "not valid Python"),
        (ROOT | {"test": "pass"}, "no test"),
        (ROOT | {"test": "def check(candidate):\n    assert True"}, "no test"),
    ],
)
def test_bad_rows_are_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        TASK.load("", jsonl(tmp_path / "test.jsonl", [DOUBLE, row]), False)


# ---- The command ----


@pytest.mark.parametrize(
    "flags, platform, named",
    [
        ([], "linux", "--allow-code-execution"),
        (["--allow-code-execution", "--benchmark", "other"], "linux", "--benchmark"),
        (["--allow-code-execution"], "darwin", "Linux"),
    ],
)
def test_refusals_come_first(monkeypatch, flags, platform, named):
    monkeypatch.setattr(code_task.spg, "train", lambda *a, **k: pytest.fail("started"))
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(SystemExit) as refusal:
        code_task.main(["--tiny", *flags])
    assert named in refusal.value.code and "\n" not in refusal.value.code


@pytest.mark.parametrize("model", ["tiny", "llada"])
def test_end_to_end(request, tmp_path, model):
    rows = [DOUBLE | {"text": f"Problem {i}."} for i in range(4)]
    train = jsonl(tmp_path / "train.jsonl", rows)
    test = jsonl(tmp_path / "test", [ROOT, DOUBLE])

    flags = ["--allow-code-execution", "--train-data", train, "--eval-data", test]
    flags += ["--rounds=1", "--prompts=1", "--group-size=2", "--gen-length=8", "--block-length=4"]
    if model == "tiny":
        flags += ["--tiny"]
    else:
        flags += ["--model", str(request.getfixturevalue("llada"))]
    code_task.main([*flags, "--out", str(tmp_path / "run")])

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["before"]["n"] == summary["after"]["n"] == 2
    assert summary["after"]["accuracy"] == 0


def test_a_round_runs_each_program_once_for_its_reward_and_its_verdict(monkeypatch):
    runs = []
    monkeypatch.setattr(sandbox, "run", lambda *_: runs.append(1) or [True] * 3)
    texts = [answer(f"{RIGHT}# {i}") for i in range(1200)]  # more than the cache holds
    trainer = spg.Trainer(TASK, spg.tiny_model(), spg.TinyTokenizer(), spg.Settings(updates=1))
    trainer.complete = lambda prompts, seeds, greedy: [(i, [2], t) for i, t in enumerate(texts)]
    assert trainer.run_round([DOUBLE] * 200, 1)["correct"] == 1
    assert len(runs) == 1200
