"""Files, splits and downloads. A file loads as its author meant it, or is refused with its row."""

import csv
import gzip
import hashlib
import io
import json
import lzma
import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from random import Random

import pytest

import tasks
from spg_support import data
from tasks import TASKS, get, loader, read_problems

HERE = Path(__file__).parent  # The samples in these folders are model-written.
GRID = "1234341221434321"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Use an empty cache, and let no test reach beyond this machine."""
    real = data.urlopen

    def loopback_only(url, timeout):
        if not url.startswith("http://127.0.0.1:"):
            pytest.fail(f"tried to download {url}")
        return real(url, timeout=timeout)

    monkeypatch.setattr(data, "urlopen", loopback_only)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        if isinstance(content, Path):
            return str(HERE / content)
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


def load(name, path):
    return TASKS[name].load("", path, False).test


def asked(answer, question="?", **fields):
    return {"question": question, "answer": answer, **fields}


def cases(name):
    """The cases of files/cases.jsonl that have this field. Each has a `file` or its `content`."""
    lines = (HERE / "files" / "cases.jsonl").read_text(encoding="utf-8").splitlines()
    found = [case for case in map(json.loads, lines) if name in case]
    return [
        (case["task"], case.get("content", Path(case.get("file", ""))), case[name])
        for case in found
    ]


# ---- The four tasks' files ----


@pytest.mark.parametrize(("name", "content", "answers"), cases("answers"))
def test_references(write, name, content, answers):
    assert [problem["answer"] for problem in load(name, write(content))] == answers


@pytest.mark.parametrize(("name", "content", "first"), cases("first"))
def test_whole_problems(write, name, content, first):
    assert load(name, write(content))[0] == first


@pytest.mark.parametrize(("name", "content", "right"), cases("right"))
def test_a_right_answer_matches_the_reference_as_it_was_read(write, name, content, right):
    [problem] = load(name, write(content))
    assert TASKS[name].is_correct(problem, rf"\boxed{{{right}}}")
    assert not TASKS[name].is_correct(problem, rf"\boxed{{1{right}}}")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *cases("refused"),
        ("math", b"\x81\x8d\x81", "line 1 .*UTF-8"),
        ("math", "question,answer\r?,1\r£3?,3".encode("cp1252"), "line 3 .*UTF-8"),
        ("math", "a,b\r\n1,2\r\n3".encode("utf-16")[:-1], "line 3 .*UTF-8"),
        ("math", gzip.compress(b"question,answer\n?,1", mtime=0)[:-9], "ended before"),
        ("math", [asked("1+" * 300 + "1")], "row 1: .*against itself"),
        ("math", b"\xff\xff\xff\xff\x08\x01", "Arrow"),
        ("math", lzma.compress(b"question,answer\n?,1"), "xz"),
        ("math", Path("absent.csv"), "No such file"),
    ],
)
def test_a_refusal_is_one_line_with_the_flag_the_file_and_the_cause(write, name, content, cause):
    path = write(content)
    for flag, files in [("--train-data", (path, "")), ("--eval-data", ("", path))]:
        with pytest.raises(ValueError, match=f"^{flag} {re.escape(path)}.*{cause}") as caught:
            TASKS[name].load(*files, True)
        assert str(caught.value).isprintable()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_random_tables_come_back_however_they_are_saved(write, encoding):
    rng = Random(0)
    for _ in range(40):
        questions = ["".join(rng.choices('ab é€Ж,;\t"\n', k=12)) for _ in range(5)]
        problems = [asked(str(rng.randrange(-9, 2000)), f"Q{text}?") for text in questions]
        names = rng.sample([" Question", "ANSWER", "my notes"], 3)
        rows = [
            [(problem | {"my notes": "x"})[name.strip().lower()] for name in names]
            for problem in problems
        ]
        rows.insert(rng.randrange(5), rng.choice([[], ["", ""], names]))
        title = rng.choice([[], [["Problem"]], [["Maths", "Spring"], []], [["[Draft]", "", ""]]])

        table = io.StringIO()
        csv.writer(table, delimiter=rng.choice(",;\t")).writerows([*title, names, *rows])
        lines = "\n\n".join(json.dumps(problem, ensure_ascii=False) for problem in problems)
        for text in (table.getvalue().replace("\r", ""), lines, json.dumps(problems, indent=2)):
            saved = text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
            assert load("gsm8k", write(rng.choice([saved, gzip.compress(saved)]))) == problems


def test_the_first_problem_and_the_unused_fields_are_shown_safely(write):
    path = write([asked(4, "Two\nlines\x9b" + "!" * 999) | {"My\x1bNote": 1}])
    first, unused = TASKS["gsm8k"].load("", path, False).notes
    assert path in first and r"Two\nlines\x9b" in first and len(first) < 900
    assert unused.endswith(r"['My\x1bNote']")


@pytest.mark.parametrize("file", ["empty_box.jsonl", "tab_in_question.jsonl"])
def test_only_a_training_file_may_skip_one_row_in_a_thousand(write, file):
    bad = json.loads((HERE / "refused" / file).read_text().splitlines()[1])
    good = questions(range(1998))
    test = write(questions([-1]), "test")

    path = write([*good[:6], bad, *good[6:], bad])
    splits = TASKS["math"].load(path, test, True)
    assert sorted(splits.train + splits.validation, key=lambda row: int(row["answer"])) == good
    assert re.search("skipped 2 .* row 7: ", splits.notes[0])
    with pytest.raises(ValueError, match="^--eval-data .*row 7: "):
        TASKS["math"].load("", path, False)
    with pytest.raises(ValueError, match="^--train-data .*row 6: "):
        TASKS["math"].load(write([*good[1:6], bad, *good[6:], bad]), test, True)


@pytest.mark.parametrize("line", ['{"question": "?"', json.dumps(asked("1" * 1_000_001))], ids=len)
def test_broken_json_and_a_field_past_the_limit_are_never_skipped(write, line):
    text = "".join(json.dumps(row) + "\n" for row in questions(range(1000)))
    with pytest.raises(ValueError, match="row 1001: "):
        TASKS["math"].load(write(text + line), "", True)


@pytest.mark.parametrize("column", ["equation", "prediction"])
def test_gsm8k_loads_with_one_more_column(write, shared, column):
    problems = read_problems(shared / "data" / "gsm8k_test.jsonl", tasks.GSM8K_TEST.parse)
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["question", "answer", column])
    for number, problem in enumerate(problems):
        extra = problem["answer"] if number % 3 else ["2+3", "no idea"][number % 2]
        writer.writerow([*problem.values(), extra])
    assert load("gsm8k", write(table.getvalue())) == problems


def test_math500s_solutions_give_its_answers(write, shared):
    published = read_problems(shared / "data" / "math500_test.jsonl")
    rows = [{"problem": row["problem"], "solution": row["solution"]} for row in published]
    for problem, row in zip(load("math", write(rows)), published, strict=True):
        assert TASKS["math"].is_correct(problem, rf"\boxed{{{row['answer']}}}"), row["answer"]


# ---- Parsers of one's own, and the limits ----


def word(row):
    return {"word": get(row, "word")}


@pytest.mark.parametrize(
    ("parse", "content", "expected"),
    [
        (dict, "Word pairs\nright;Left\nquestion;answer", {"left": "answer", "right": "question"}),
        (dict, "a,b\n1,250", {"a": "1", "b": "250"}),
        (lambda row: row, [{"b": ["x", {"C": 1}], "A": 1}], {"a": 1, "b": ["x", {"C": 1}]}),
        (word, "Words, Spring\nword\nfig", {"word": "fig"}),
        (word, "Word\nword,my note,kind,size\nfig,a,b,c", {"word": "fig"}),
        (word, [{"word": [1, 2], "note": "\ud83d"}], {"word": "[1, 2]"}),
        (lambda row: {"sum": int(row["a"]) + int(row["b"])}, "Sums\nb\ta\n1\t2", {"sum": 3}),
    ],
)
def test_a_parser_of_ones_own(write, parse, content, expected):
    # The loader makes only what it needs. The checksum of a stored run covers the keys' order.
    [problem] = loader(pytest.fail, pytest.fail, parse)("absent", write(content), False).test
    assert type(problem) is dict and list(problem.items()) == list(expected.items())


def test_a_file_is_limited_once_unpacked(write, monkeypatch):
    monkeypatch.setattr(data, "MAX_FILE_MB", 1)
    full = b'{"a": 1}'.ljust(1_000_000)
    assert read_problems(write(full)) == read_problems(write(gzip.compress(full))) == [{"a": 1}]

    # Unpacking stops at the limit, so it never meets the damage at this file's end.
    for content in (full + b" ", gzip.compress(full * 5)[:-9]):
        with pytest.raises(ValueError, match="1 MB"):
            read_problems(write(content))


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda size: json.dumps({"a": "x" * size}), 1_000_000),
        (lambda size: "a,b\n" + "x" * size, 1_000_000),
        (lambda size: '{"a": 1}'.ljust(size), 10_000_000),
        (lambda size: '{"a": ' + "[" * size + "1" + "]" * size + "}", 32),
        (lambda size: '[{"a": ' + "[" * size + "1" + "]" * size + "}]", 32),
    ],
)
def test_fields_lines_and_nesting_are_limited(write, make, limit):
    assert read_problems(write(make(limit)))
    for size in (limit + 1, limit + 100_000):
        with pytest.raises(ValueError, match=f"over .*{limit:,}"):
            read_problems(write(make(size)))


# ---- Splits ----


def questions(numbers):
    return [asked(str(number), f"What's {number} + 0?") for number in numbers]


@pytest.mark.parametrize(
    ("rows", "tests", "held"), [(1, 5, 0), (2, 5, 1), (9, 50, 4), (100, 7, 7), (999, 300, 256)]
)
def test_the_three_sets_do_not_overlap(write, rows, tests, held):
    train = questions(range(rows))
    test = questions(range(-tests, 0))
    splits = TASKS["gsm8k"].load(
        write([*train, asked(-1, "WHAT’S -1+0?")], "train"), write(test), True
    )
    assert (len(splits.validation), splits.test, splits.is_papers_test) == (held, test, False)
    assert sorted(splits.train + splits.validation, key=lambda row: int(row["answer"])) == train
    assert re.search(r"\b1 of .*overlap", splits.notes[-1])

    with pytest.raises(ValueError, match="overlaps"):
        TASKS["gsm8k"].load(write(test), write(test), True)


@pytest.mark.parametrize(
    ("name", "content", "rows", "keys", "distinct"),
    [
        ("gsm8k", Path("faults/repeated_test.jsonl"), 20, 5, 5),
        ("math", [asked(1, 'Is "a" 1?'), asked(1, "is “A”  1?"), asked(2, "Is a 2?")], 3, 2, 2),
        ("countdown", "nums,target\n1 2,3\n2 1,3\n1 2,2", 3, 2, 2),
        ("sudoku", [{"puzzle": "0" * n + GRID[n:], "solution": GRID} for n in (1, 2, 1)], 3, 1, 2),
    ],
)
def test_equal_test_rows_count_once(write, name, content, rows, keys, distinct):
    splits = TASKS[name].load("", write(content), False)
    assert len(splits.test) == rows
    assert len(set(map(splits.key, splits.test))) == keys
    assert len(splits.distinct_test()) == distinct


@pytest.mark.parametrize(
    ("name", "file", "size"),
    [
        ("sudoku", "test_sudoku_split_new.csv", 256),
        ("countdown", "countdown_cd3_test.jsonl", 256),
        ("gsm8k", "gsm8k_test.jsonl", 1319),
        ("math", "math500_test.jsonl", 500),
    ],
)
def test_the_papers_test_sets(shared, monkeypatch, tmp_path, write, name, file, size):
    """Only the transfer is replaced, so the file must pass the check of its pinned checksum."""
    path = shared / "data" / file
    monkeypatch.setattr(data, "urlopen", lambda url, timeout: path.open("rb"))
    monkeypatch.chdir(tmp_path)
    part = write(b"".join(path.read_bytes().splitlines(keepends=True)[:9]), "paper")
    task = TASKS[name]

    splits = task.load("", "paper", False)
    assert len(splits.test) == size
    for eval_file in ("paper", str(path), task.defaults.get("eval_data", "")):
        again = task.load("", eval_file, False)
        assert again.is_papers_test and again.test == splits.test
    assert not task.load("", part, False).is_papers_test


def test_a_task_that_is_not_in_the_paper_says_so():
    with pytest.raises(ValueError, match="^--eval-data paper"):
        loader(pytest.fail, pytest.fail, dict)("", "paper", True)


def test_only_maths_own_training_file_is_cut_and_it_keeps_its_odd_rows(write, monkeypatch):
    rows = [("train/1", "\\frac{1"), ("test/2", "2"), ("train/3", ""), ("train/4", None)]
    path = write([{"problem": name, "answer": answer, "unique_id": name} for name, answer in rows])
    test = write(questions([0]), "test")
    published = replace(
        tasks.MATH_TRAIN, sha256=hashlib.sha256(Path(path).read_bytes()).hexdigest()
    )
    monkeypatch.setattr(data, "urlopen", lambda url, timeout: Path(path).open("rb"))  # noqa: SIM115

    for train_file in ("", path):
        splits = loader(published, pytest.fail, tasks.MATH_TEST.parse)(train_file, test, True)
        assert splits.train + splits.validation == [asked("\\frac{1", "train/1")]
    other = TASKS["math"].load(path, test, True)
    assert len(other.train + other.validation) == 2


# ---- Downloads ----

BODY = b'{"question": "?", "answer": "1"}\n' * 5000
SHA256 = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def server():
    """The address of a server with a good, a cut and a corrupt file, and the paths asked of it."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            body = {"/good": BODY, "/cut": BODY[:999], "/corrupt": BODY[::-1]}.get(self.path)
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(body or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}", requests
        httpd.shutdown()


def test_a_download_is_cached_and_a_damaged_copy_is_replaced(server, tmp_path):
    address, requests = server
    path = data.download(f"{address}/good", SHA256, "--eval-data")
    assert data.download(f"{address}/good", SHA256, "--eval-data").read_bytes() == BODY
    assert len(requests) == 1

    path.write_bytes(b"damaged")
    assert data.download(f"{address}/good", SHA256, "--eval-data").read_bytes() == BODY
    assert list(tmp_path.glob("cache/spg/*")) == [tmp_path / f"cache/spg/{SHA256[:12]}-good"]


@pytest.mark.parametrize("name", ["cut", "corrupt", "absent"])
def test_a_failed_download_leaves_nothing_and_names_the_way_out(server, tmp_path, name):
    with pytest.raises(ValueError, match=f"{server[0]}/{name} .*--train-data"):
        data.download(f"{server[0]}/{name}", SHA256, "--train-data")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("platform", "folder"), [("linux", ".cache"), ("darwin", "Library/Caches"), ("win32", "App")]
)
def test_the_cache_follows_the_platform(tmp_path, monkeypatch, platform, folder):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "App"))
    monkeypatch.setattr(data.sys, "platform", platform)
    assert data.cache_folder() == tmp_path / folder / "spg"
