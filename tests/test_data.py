"""Generated sets, splits and downloads (from a loopback server)."""

import gzip
import hashlib
import json
import random
import re
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import permutations, product
from pathlib import Path
from types import SimpleNamespace

import pytest

import spg
import tasks
from spg_support.data import downloads
from spg_support.data.downloads import download
from spg_support.data.splits import loader
from spg_support.errors import InputError
from tasks import TASKS

# Every valid Sudoku grid, built without the product's solver: rows, then pairs of rows, then grids.
ROWS = ["".join(row) for row in permutations("1234")]
BANDS = [a + b for a, b in product(ROWS, ROWS) if len(set(a[:2] + b[:2])) == 4]
STACKS = [top + bottom for top, bottom in product(BANDS, BANDS)]
GRIDS = [grid for grid in STACKS if all(len(set(grid[i::4])) == 4 for i in range(4))]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Use an empty cache, and let no test reach beyond this machine."""
    real = downloads.urlopen

    def loopback_only(url, **options):
        if not url.startswith("http://127.0.0.1:"):
            pytest.fail(f"tried to download {url}")
        return real(url, **options)

    monkeypatch.setattr(downloads, "urlopen", loopback_only)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if isinstance(content, str):
            content = content.encode()
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return write


def test_importing_the_tasks_loads_no_torch():
    program = "import sys, tasks; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=Path(tasks.__file__).parent, check=True)


# ---- Sudoku ----


@pytest.fixture(scope="module")
def sudoku():
    return TASKS["sudoku"].load("", "", True)


def grids_of(problems):
    return {problem["solution"] for problem in problems}


def shown(splits):
    """The worked examples, as (puzzle, reasoning, grid)."""
    example = r"(\d{16})\n(?:R\d: \d{4}\n){4}<reasoning>(.*?)</reasoning>\n<answer>\n(\d{16})"
    return re.findall(example, splits.preamble, re.S)


def test_sudoku_puzzles_have_one_solution(sudoku):
    having = {}
    for cell, digit in product(range(16), "1234"):
        having[cell, digit] = {grid for grid in GRIDS if grid[cell] == digit}

    for problem in sudoku.train + sudoku.validation + sudoku.test:
        clues = [(cell, digit) for cell, digit in enumerate(problem["puzzle"]) if digit != "0"]
        fitting = set.intersection(*(having[clue] for clue in clues))
        assert fitting == {problem["solution"]}
    assert len({problem["puzzle"] for problem in sudoku.train}) == len(sudoku.train) > 9500
    assert {problem["puzzle"].count("0") for problem in sudoku.train} == {7, 8, 9, 10}


def test_sudoku_splits_share_no_grid(sudoku):
    train, validation, test = map(grids_of, (sudoku.train, sudoku.validation, sudoku.test))
    assert (len(train), len(validation), len(test)) == (188, 12, 88)
    assert len(train | validation | test) == len(GRIDS)
    assert len(sudoku.test) == len(sudoku.validation) == 256
    assert {grid for _, _, grid in shown(sudoku)} <= train


def test_sudoku_prompt_is_the_same_without_training_and_its_reasoning_is_sound(sudoku):
    alone = TASKS["sudoku"].load("", "", False)
    assert alone.preamble == sudoku.preamble
    assert alone.test == sudoku.test
    assert alone.train == alone.validation == []
    assert len((sudoku.preamble + TASKS["sudoku"].prompt(sudoku.test[0])).encode()) < 3500
    assert len(shown(sudoku)) == 3
    for puzzle, reasoning, grid in shown(sudoku):
        steps = re.findall(r"R(\d)C(\d) sees (\d)(\d)(\d), so (\d)", reasoning)
        assert len(steps) == puzzle.count("0")
        for row, column, *digits in steps:
            assert sorted(digits) == list("1234")
            cell = 4 * (int(row) - 1) + int(column) - 1
            assert grid[cell] == digits[-1]


def test_the_papers_test_files_are_kept_out_of_training(shared):
    splits = TASKS["sudoku"].load("", str(shared / "data" / "test_sudoku_split_new.csv"), True)
    used = grids_of(splits.train + splits.validation) | {grid for _, _, grid in shown(splits)}
    assert len(splits.test) == 256
    assert not used & grids_of(splits.test)
    assert "seen grids" not in " ".join(splits.notes)

    splits = TASKS["countdown"].load("", str(shared / "data" / "countdown_cd3_test.jsonl"), True)
    assert len(splits.test) == 256
    assert not keys(splits.test) & keys(splits.train + splits.validation)


@pytest.mark.parametrize("is_tiny", [False, True])
@pytest.mark.parametrize(
    ("name", "file", "size"),
    [
        ("sudoku", "test_sudoku_split_new.csv", 256),
        ("countdown", "countdown_cd3_test.jsonl", 256),
        ("gsm8k", "gsm8k_test.jsonl", 1319),
        ("math", "math500_test.jsonl", 500),
    ],
)
def test_paper_names_the_papers_test_file(shared, monkeypatch, write, name, file, size, is_tiny):
    """Only the transfer is replaced, so the file must pass the check of its pinned checksum."""
    path = shared / "data" / file
    monkeypatch.setattr(downloads, "urlopen", lambda url, timeout: path.open("rb"))
    task = TASKS[name].for_tiny() if is_tiny else TASKS[name]
    train_file = write(questions(range(9))) if name in ("gsm8k", "math") else ""

    splits = task.load(train_file, "paper", True)
    assert len(splits.test) == size
    as_own_file = task.load(train_file, str(path), True)
    assert splits == replace(as_own_file, notes=splits.notes)

    # A download is not shown as a file of the user's is.
    files_shown = [" ".join(each.notes).count("first problem") for each in (splits, as_own_file)]
    assert files_shown == ([1, 2] if train_file else [0, 1])
    if name in ("gsm8k", "math"):
        assert splits.test == task.load("", "", False).test


def test_a_file_named_paper_wins_but_a_folder_does_not(monkeypatch, tmp_path, write):
    own = [{"puzzle": "0" + GRIDS[0][1:], "solution": GRIDS[0]}]
    published = [{"puzzle": "0" + GRIDS[1][1:], "solution": GRIDS[1]}]
    monkeypatch.setattr(tasks, "download", lambda url, sha256, flag: write(published))
    monkeypatch.chdir(tmp_path)

    Path("paper").mkdir()
    assert TASKS["sudoku"].load("", "paper", False).test == published

    Path("paper").rmdir()
    write(own, "paper")
    assert TASKS["sudoku"].load("", "paper", False).test == own
    assert tasks.loader(pytest.fail, pytest.fail, dict)("", "paper", False).test == own


def test_a_task_that_is_not_in_the_paper_says_so(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    load = tasks.loader(pytest.fail, pytest.fail, dict)
    with pytest.raises(InputError, match="^--eval-data paper: this task has no test set.*$"):
        load("", "paper", True)


@pytest.mark.parametrize("count", [229, 288])
def test_a_test_set_with_too_many_grids_holds_out_puzzles_and_warns(write, count):
    test = [{"puzzle": "0" * 4 + grid[4:], "solution": grid} for grid in GRIDS[:count]]
    others = [{"puzzle": grid[:12] + "0" * 4, "solution": grid} for grid in GRIDS]
    splits = TASKS["sudoku"].load(write(test + others, "train"), write(test), True)
    assert sorted(map(str, splits.train + splits.validation)) == sorted(map(str, others))
    assert "seen grids" in splits.notes[-1] and len(shown(splits)) == 3


def test_a_sudoku_training_file_loses_its_test_grids(write, sudoku):
    rows = [{"puzzle": "0" + grid[1:], "solution": grid} for grid in GRIDS]
    splits = TASKS["sudoku"].load(write(rows), "", True)
    assert grids_of(splits.train + splits.validation) == set(GRIDS) - grids_of(sudoku.test)
    assert "88 of 288" in splits.notes[-1]
    assert not {grid for _, _, grid in shown(splits)} & grids_of(splits.validation)


# ---- Countdown ----


def keys(problems):
    return {(*sorted(problem["numbers"]), problem["target"]) for problem in problems}


def solve(numbers, target):
    """Search every expression of three numbers, in exact fractions."""

    def join(a, a_text, b):
        """The value and the text of each way to combine an expression with a number."""
        yield a + b, f"({a_text}+{b})"
        yield a - b, f"({a_text}-{b})"
        yield b - a, f"({b}-{a_text})"
        yield a * b, f"({a_text}*{b})"
        if b:
            yield Fraction(a, b), f"({a_text}/{b})"
        if a:
            yield Fraction(b, a), f"({b}/{a_text})"

    for a, b, c in permutations(numbers):
        for inner, inner_text in join(a, str(a), b):
            for value, text in join(inner, inner_text, c):
                if value == target:
                    return text


@pytest.mark.parametrize(
    ("is_tiny", "largest", "targets"), [(False, 99, range(10, 101)), (True, 9, range(1, 31))]
)
def test_countdown_is_solvable_and_does_not_leak(is_tiny, largest, targets):
    task = TASKS["countdown"].for_tiny() if is_tiny else TASKS["countdown"]
    splits = task.load("", "", True)
    train, validation, test = map(keys, (splits.train, splits.validation, splits.test))
    assert len(test) == len(validation) == 256
    assert len(train | validation | test) == len(train) + 512
    assert {key[-1] for key in train} == set(targets)
    assert {n for key in train for n in key[:3]} == set(range(1, largest + 1))
    for *numbers, target in train | validation | test:
        answer = f"<answer>{solve(numbers, target)}</answer>"
        assert task.reward({"numbers": numbers, "target": target}, answer) == 1


# ---- The tiny model's tasks ----


def test_the_tiny_sudoku_prompt_and_teacher():
    rng = random.Random(0)
    sudoku = TASKS["sudoku"].for_tiny()
    problem = {"puzzle": "1030040221000020", "solution": "1234341221434321"}
    assert sudoku.prompt(problem) == problem["puzzle"]
    assert sudoku.load("", "", False).preamble == ""

    answers = Counter(sudoku.demonstrate(problem, rng) for _ in range(1000))
    assert {answer.replace("4", "1") for answer in answers} == {"<answer>1231311221131321</answer>"}
    # Three blanks should hold a 4, so there are 2**3 answers, and 0.7**3 of them miss all three.
    assert len(answers) == 8
    assert 300 < answers["<answer>1231341221131321</answer>"] < 390


def test_the_tiny_countdown_prompt_and_teacher():
    rng = random.Random(0)
    countdown = TASKS["countdown"].for_tiny()
    problem = {"numbers": [3, 5, 7], "target": 8}
    assert countdown.prompt(problem) == "7 5 3= 8"

    answers = [countdown.demonstrate(problem, rng) for _ in range(200)]
    rewards = Counter(countdown.reward(problem, answer) for answer in answers)
    assert set(rewards) == {0.1, 1}
    assert 55 < rewards[1] < 105


@pytest.mark.parametrize("name", ["gsm8k", "math"])
def test_the_tiny_question_prompts_and_teachers(write, name):
    task = TASKS[name].for_tiny()
    splits = task.load("", write([{"question": "50% of {8}?", "answer": 4}]), False)
    problem = splits.test[0]
    assert task.prompt(problem) == "50% of {8}?"
    assert "pipeline" in splits.notes[-1]
    assert task.is_correct(problem, task.demonstrate(problem, random.Random(0)))


@pytest.mark.parametrize(
    ("flags", "rounds"),
    [
        ("--task gsm8k --tiny", 5),
        ("--task math --tiny", 5),
        ("--task math500 --tiny", 5),
        ("--task math --model x", 1000),
    ],
)
def test_a_pipeline_check_does_not_inherit_lladas_rounds(flags, rounds):
    _, settings = spg.parse_flags(argv=flags.split())
    assert settings.rounds == rounds


# ---- Splits ----


def questions(numbers):
    return [{"question": f"What is {n} + 0?", "answer": str(n)} for n in numbers]


@pytest.mark.parametrize(
    ("rows", "tests", "held"), [(1, 5, 0), (2, 5, 1), (9, 50, 4), (100, 7, 7), (100_000, 300, 256)]
)
def test_validation_is_held_out_of_training(write, rows, tests, held):
    train = questions(range(rows))
    test = questions(range(-tests, 0))
    splits = TASKS["gsm8k"].load(write(train + test[:1], "train"), write(test), True)
    assert len(splits.validation) == held
    assert splits.test == test
    assert "left out 1 of" in splits.notes[-1]
    kept = splits.train + splits.validation
    assert sorted(kept, key=lambda problem: int(problem["answer"])) == train


def test_one_file_for_training_and_testing_is_refused(write):
    path = write(questions(range(5)))
    with pytest.raises(InputError, match="nothing is left to train on"):
        TASKS["gsm8k"].load(path, path, True)


def test_a_custom_loader_keeps_nested_values_and_makes_only_what_it_needs(write):
    path = write(gzip.compress(b'{"Tests": ["a", {"B": 1}]}\n'), "data.jsonl.gz")
    load = loader(pytest.fail, pytest.fail, dict)
    assert load("absent", path, False).test == [{"tests": ["a", {"B": 1}]}]


# ---- Downloads ----

BODY = b'{"question": "?", "answer": "1"}\n' * 5000
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def server():
    """The address of a server with a good, a cut and a corrupt file, and the paths asked of it."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            body = {"/good": BODY, "/cut": BODY[:999], "/corrupt": BODY[::-1]}.get(self.path)
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(body or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", asked
        httpd.shutdown()


def test_a_download_is_cached_and_a_damaged_copy_is_replaced(server, tmp_path):
    address, asked = server
    path = download(f"{address}/good", SHA256, "--eval-data")
    assert download(f"{address}/good", SHA256, "--eval-data").read_bytes() == BODY
    assert len(asked) == 1

    path.write_bytes(b"damaged")
    assert download(f"{address}/good", SHA256, "--eval-data").read_bytes() == BODY
    assert list((tmp_path / "cache" / "spg").iterdir()) == [path]


@pytest.mark.parametrize("name", ["cut", "corrupt", "absent"])
def test_a_failed_download_leaves_nothing_and_names_the_way_out(server, tmp_path, name):
    with pytest.raises(InputError, match=f"{server[0]}/{name} .*--train-data"):
        download(f"{server[0]}/{name}", SHA256, "--train-data")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("platform", "folder"), [("linux", ".cache"), ("darwin", "Library/Caches"), ("win32", "App")]
)
def test_the_cache_follows_the_platform(server, tmp_path, monkeypatch, platform, folder):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "App"))
    monkeypatch.setattr(downloads, "sys", SimpleNamespace(platform=platform))
    assert download(f"{server[0]}/good", SHA256, "--eval-data").parent == tmp_path / folder / "spg"


def test_the_pinned_checksums_are_those_of_the_real_files(shared, monkeypatch):
    files = {
        tasks.GSM8K_TRAIN: shared / "data" / "gsm8k_train.jsonl",
        tasks.GSM8K_TEST: shared / "data" / "gsm8k_test.jsonl",
        tasks.MATH_TEST: shared / "data" / "math500_test.jsonl",
    }
    for (_, sha256), path in files.items():
        assert hashlib.sha256(path.read_bytes()).hexdigest() == sha256

    monkeypatch.setattr(tasks, "download", lambda url, sha256, flag: files[url, sha256])
    splits = TASKS["gsm8k"].load("", "", True)
    assert (len(splits.train), len(splits.validation), len(splits.test)) == (7473 - 256, 256, 1319)
    assert len(TASKS["math500"].load("", "", False).test) == 500


def test_maths_pinned_training_file_keeps_its_answered_training_rows(write, monkeypatch):
    rows = [("train/1", "1"), ("test/2", "2"), ("train/3", ""), ("train/4", None)]
    published = [{"problem": name, "answer": answer, "unique_id": name} for name, answer in rows]
    path = write(published, "train")
    monkeypatch.setattr(tasks, "download", lambda url, sha256, flag: path)
    test = write(questions([0]))
    assert TASKS["math"].load("", test, True).train == [{"question": "train/1", "answer": "1"}]
    own = TASKS["math"].load(path, test, True)  # given by the user, it keeps its test/ rows
    assert len(own.train + own.validation) == 2


def test_maths_pinned_training_file_is_not_refused_for_an_odd_row(write, monkeypatch):
    odd = ["\\frac{1", "1" * 600, "2\x0crac12", "2-Jan", "\\boxed{}", "so add the 2 and the 3", ","]
    kept = [{"question": f"Row\x08 {n}", "answer": answer} for n, answer in enumerate(odd)]
    path = write([row | {"unique_id": "train/1"} for row in kept], "train")
    monkeypatch.setattr(tasks, "download", lambda url, sha256, flag: path)
    splits = TASKS["math"].load("", write(questions([0])), True)
    assert sorted(splits.train + splits.validation, key=str) == kept
