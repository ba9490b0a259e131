"""The user's files: each loads as its author meant it, or is refused with its row and cause."""

import csv
import gzip
import json
from pathlib import Path

import pytest

from examples import code_task
from spg_support.data import files
from spg_support.data.files import read_problems, reads
from spg_support.data.parsers import get
from spg_support.errors import InputError
from tasks import TASKS

SAMPLES = Path(__file__).with_name("files")  # model-written


@pytest.fixture
def write(tmp_path):
    def write(content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        if isinstance(content, str):
            content = content.encode()
        (tmp_path / "data").write_bytes(content)
        return str(tmp_path / "data")

    return write


def load(name, path):
    return TASKS[name].load("", str(path), False).test


def answers(name, path):
    return [problem["answer"] for problem in load(name, path)]


def asked(answer):
    return {"question": "?", "answer": answer}


# ---- Files as users bring them ----


@pytest.mark.parametrize(
    ("file", "name", "answer"),
    [
        ("solution_only.jsonl", "math", r"\frac{3}{2}"),
        ("solution_as_answer.jsonl", "math", r"\frac{3}{2}"),
        ("multiword_between.csv", "gsm8k", "4"),
        ("multiword_between_semi.csv", "gsm8k", "4"),
        ("title_comma.csv", "gsm8k", "4"),
    ],
)
def test_samples_that_load(file, name, answer):
    assert answers(name, SAMPLES / file) == [answer]


@pytest.mark.parametrize(
    ("file", "name", "message"),
    [
        ("pandas_default.json", "math", 'list of rows.*orient="records"'),
        ("wrapped.json", "math", 'list of rows.*orient="records"'),
        ("chat_question.jsonl", "gsm8k", "row 1: .*not text or a number$"),
        ("list_answer.jsonl", "math", "row 1: .*not text or a number$"),
        ("prose_ans.jsonl", "gsm8k", "row 1: .*more than one number"),
        ("deccomma3.csv", "gsm8k", "row 2: '2,125' is ambiguous"),
        ("exceldate.csv", "math", "row 2: '02-Jan' .*spreadsheet"),
        ("unescaped_latex.jsonl", "math", "row 1: .*control character.*backslash"),
        ("surrogate.jsonl", "math", "row 1: .*half of a character"),
        ("dupcol.csv", "gsm8k", "2 columns have the name 'answer'"),
        ("table.parquet", "sudoku", "Parquet.*CSV or JSONL"),
        ("table.xlsx", "countdown", "Excel.*CSV or JSONL"),
    ],
)
def test_samples_that_are_refused(file, name, message):
    with pytest.raises(InputError, match=message) as caught:
        load(name, SAMPLES / file)
    assert str(caught.value).startswith(str(SAMPLES / file))
    assert str(caught.value).isprintable()


# ---- References ----


@pytest.mark.parametrize(
    ("name", "written", "reference"),
    [
        ("gsm8k", "$18", "18"),
        ("gsm8k", "18 dollars", "18"),
        ("gsm8k", "She makes 18 dollars.", "18"),
        ("gsm8k", "5 cm^2", "5"),
        ("gsm8k", "1 250", "1250"),
        ("gsm8k", "She sells 9 eggs at half price.\nThe answer is 18.", "18"),
        ("gsm8k", "Half of 2 dozen.\n#### 12", "12"),
        ("gsm8k", r"She makes \boxed{18} in 7 days.", "18"),
        ("gsm8k", 1e-05, "0.00001"),
        ("math", 1e-05, "0.00001"),
        ("math", 1e21, "1" + "0" * 21),
        ("math", 4.0, "4.0"),
        ("math", r"$\boxed{5}$", r"$\boxed{5}$"),
        ("math", r"Not \boxed{1} but \boxed{\{2, 3\}}, in 4 steps.", r"\{2, 3\}"),
        ("math", "#### Step 2\nSo it is $\\boxed 9$.", "9"),
        ("math", r"So it is \fbox{C}.", "C"),
        ("math", "1 and 2 and 3 and 4", "1 and 2 and 3 and 4"),
        ("math", "2e-1", "2e-1"),
        ("math", "1/2", "1/2"),
        ("math", r"\boxed{1/2/2024}", r"\boxed{1/2/2024}"),
    ],
)
def test_good_references(write, name, written, reference):
    assert answers(name, write([asked(written)])) == [reference]


@pytest.mark.parametrize(
    ("name", "written", "message"),
    [
        ("gsm8k", "2 dozen", "not a number"),
        ("gsm8k", "1.5 Million", "not a number"),
        ("gsm8k", "3 and a half", "not a number"),
        ("gsm8k", "18\nin 7 days", "more than one number"),
        ("gsm8k", "0,125", "ambiguous"),
        ("math", "She makes 18 dollars in 7 days.", "more than one number"),
        ("math", float("nan"), "not text"),
        ("math", True, "not text"),
        ("math", {"value": 2}, "not text"),
        ("math", "1+" * 300 + "1", "against itself"),
        ("math", "1}{2", "against itself"),
        ("math", "#####", "against itself"),
        ("math", r"So it is \boxed{}.", "against itself"),
        ("math", r"So it is \boxed{\frac{1}{2}", "braces"),
        ("math", "\frac12", "control character"),
        ("math", "\text{east}", "control character"),
        ("math", "\\left(1, 2\right)", "control character"),
        ("math", "Jan-02", "spreadsheet"),
        ("math", "1/2/2024", "spreadsheet"),
        ("math", "2024-01-02 00:00:00", "spreadsheet"),
        ("math", "1.23457E+11", "spreadsheet"),
        ("math", "#NAME?", "spreadsheet"),
    ],
)
def test_bad_references(write, name, written, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        load(name, write([asked(1), asked(written)]))


@pytest.mark.parametrize("name", ["gsm8k", "math"])
@pytest.mark.parametrize("cell", ["2,125", "1.250", "-2,5", "1.250,5", "2,125 €"])
def test_a_number_with_two_readings_is_refused_between_semicolons(write, name, cell):
    with pytest.raises(InputError, match="row 2: .*ambiguous"):
        load(name, write(f"question;answer\n?;{cell}"))


def test_a_number_with_one_reading_loads(write):
    semicolons = "question;answer;score\n?;#### 2,125;0,5\n?;0.125;\n?;2.1250;\n?;1,250.5;"
    assert answers("gsm8k", write(semicolons)) == ["2125", "0.125", "2.1250", "1250.5"]
    assert answers("gsm8k", write("question\tanswer\n?\t2,125\n?\t1.250")) == ["2125", "1.250"]


def test_white_space_is_no_lost_backslash(write):
    row = {"question": "Count:\r\n\tanimals\n\ttotal\nequals\f?", "answer": "4"}
    assert load("math", write([row])) == [row]


def test_a_copy_of_maths_own_file_keeps_its_odd_rows(write):
    row = {"problem": "\x0crac", "answer": "1}{2", "unique_id": "train/algebra/1.json"}
    assert answers("math", write([row])) == ["1}{2"]


@pytest.mark.parametrize("field", ["answer", "solution"])
def test_math500s_solutions_give_its_answers(write, shared, field):
    with open(shared / "data" / "math500_test.jsonl", encoding="utf-8") as file:
        published = [json.loads(line) for line in file]
    rows = [{"problem": row["problem"], field: row["solution"]} for row in published]

    problems = load("math", write(rows))
    assert len(problems) == 500
    for problem, row in zip(problems, published):
        assert TASKS["math"].is_correct(problem, rf"\boxed{{{row['answer']}}}"), row["answer"]


# ---- Headers, and parsers of one's own ----


def test_a_table_may_repeat_its_header_and_the_names_of_unread_columns(write):
    table = "Problem\nnote,question,note,answer,,\na,?,b,1,,\n"
    assert answers("gsm8k", write(table + table.removeprefix("Problem\n"))) == ["1", "1"]


def test_the_coding_task_finds_its_header_and_keeps_its_lists(write):
    table = """Python, Spring\ntext,my level,test_list\nDouble.,1,"['assert f(1) == 2']"\n"""
    assert read_problems(write(table), code_task.parse)[0]["test_list"] == ["assert f(1) == 2"]


def test_a_parser_may_name_its_fields(write):
    parse = reads("word")(lambda row: {"word": get(row, "word")})
    assert read_problems(write("Words, Spring\nword\nfig"), parse) == [{"word": "fig"}]


def test_a_parser_that_names_no_fields_is_not_given_those_of_another_task(write):
    pairs = read_problems(write("Word pairs\nleft;right\nquestion;answer"))
    assert pairs == [{"left": "question", "right": "answer"}]


def test_a_parser_may_get_a_list_and_ignore_a_broken_field(write):
    path = write([{"grid": [[1, 2], [3, 4]], "note": "\ud83d"}])
    problems = read_problems(path, lambda row: {"grid": json.loads(get(row, "grid"))})
    assert problems == [{"grid": [[1, 2], [3, 4]]}]


# ---- Limits ----


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_is_limited_once_unpacked(write, monkeypatch, pack):
    monkeypatch.setattr(files, "MAX_FILE_MB", 1)
    full = b'{"a": 1}'.ljust(1_000_000)
    assert read_problems(write(pack(full))) == [{"a": 1}]
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_problems(write(pack(full + b" ")))


def test_unpacking_stops_at_the_limit(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_MB", 1)
    damaged_at_its_end = gzip.compress(b"\n" * 5_000_000)[:-9]
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_problems(write(damaged_at_its_end))


@pytest.mark.parametrize("form", ['{"a": "%s"}', '[{"a": "%s"}]', "a,b\n%s"])
def test_a_field_is_limited(write, form):
    csv.field_size_limit(131_072)  # the module's default
    assert len(read_problems(write(form % ("x" * 1_000_000)))[0]["a"]) == 1_000_000
    with pytest.raises(InputError, match=r"row \d: the field 'a' .* 1,000,000 characters"):
        read_problems(write(form % ("x" * 1_000_001)))


@pytest.mark.parametrize("first_line", ['{"a": 1}', "a,b"])
def test_a_line_is_limited(write, first_line):
    with pytest.raises(InputError, match="row 2: a line .* 10,000,000 characters"):
        read_problems(write(first_line + "\n" + "," * 10_000_001))


@pytest.mark.parametrize("form", ['{"a": %s}', '[{"a": %s}]'])
def test_nesting_is_limited(write, form):
    def nested(depth):
        return write(form % ("[" * depth + "1" + "]" * depth))

    assert read_problems(nested(32))
    for depth in (33, 900, 100_000):
        with pytest.raises(InputError, match="nested over 32 deep"):
            read_problems(nested(depth))


# ---- Formats and encodings ----

CLEAN = [
    {"question": "Café, 5 €; why?", "answer": "1250"},
    {"question": 'Two\n"lines"', "answer": "-3"},
]
CSV = 'question,answer\n"Café, 5 €; why?","1,250"\n"Two\n""lines""",-3\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_messy_files_read_as_clean_ones(write, encoding, newline):
    body = CSV.partition("\n")[2]
    for text in (
        CSV,
        CSV.replace('",', '";').replace("question,", "question;").replace("1,250", "#### 1,250"),
        CSV.replace('",', '"\t').replace("question,", "question\t"),
        f"Homework, first term\n,\n\n Problem , ANSWER \n\n{body},\n\n",
        json.dumps(CLEAN, indent=2, ensure_ascii=False),
        "\n" + "\n\n".join(json.dumps(row, ensure_ascii=False) for row in CLEAN),
    ):
        path = write(text.replace("\n", newline).encode(encoding))
        assert TASKS["gsm8k"].load("", path, False).test == CLEAN


@pytest.mark.parametrize(
    "content",
    [
        [{"input": "3,5,7", "output": "22"}],
        [{"nums": [3, 5, 7], "target": 22.0}],
        'numbers,target\n"[3, 5, 7]",22',
        ",Numbers,Target\n0,3 5 7,22",
    ],
)
def test_countdown_field_names(write, content):
    splits = TASKS["countdown"].load("", write(content), False)
    assert splits.test == [{"numbers": [3, 5, 7], "target": 22}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sudoku", "Puzzle,Solution\n\n3.014E+15,1234341221434321", "row 3: .*spreadsheet"),
        ("sudoku", "Puzzle,Solution\n34341221434321,1234341221434321", "row 2: .*leading zeros"),
        ("sudoku", "Puzzle,Solution\n0034341221434320,1234341221434320", "row 2: .*valid grid"),
        ("sudoku", "Puzzle,Solution\n2000000000000000,1234341221434321", "row 2: .*contradict"),
        ("sudoku", "Puzzle,Solution\n1234341221434321,1234341221434321", "row 2: .*no blank"),
        ("countdown", [{"nums": [1, 2.5], "target": 3}], "row 1: .*whole numbers"),
        ("countdown", "input,output\n3,5,7,22", "row 2: more cells"),
        ("gsm8k", [asked(1), {"question": "?"}], "row 2: no field 'answer'"),
        ("gsm8k", 'question,answer\n?,"2,5"', "row 2: .*not a number"),
        ("gsm8k", "question;answer\n?;2,5", "row 2: .*ambiguous"),
        ("math", "question,answer\n?, ", "row 2: .*'answer' is empty"),
        ("math", 'question,answer\n"never closed,1\n?,2', "row 2: "),
        ("math", '{"question": "?", "answer": 1}\n{"question', "row 2: "),
        ("math", "[[1, 2]]", "row 1: expected an object"),
        ("math", b"PK\x03\x04\x14\x00\x81\x8d", "zip archive"),
        ("math", b"\x81\x8d\x81", "save it as UTF-8"),
        ("math", gzip.compress(b"question,answer\n?,1", mtime=0)[:-9], "damaged or cut short"),
        ("math", '[\n{"problem": "?", "answer": 1},\n{oops}]', "line 3 is not valid JSON"),
        ("math", r'{"problem": "?", "answer": "\sqrt2"}', "row 1: .*each backslash twice"),
        ("math", [{"data": [asked(1)]}], "row 1: .*list of rows"),
        ("math", [asked(1) | {"Answer": 2}], "row 1: 2 columns have the name 'answer'"),
        ("gsm8k", "question,answer\n?,1\n??,2\nTotal,3", "row 4: .*row of totals"),
        ("gsm8k", "Spring, 2024\nquestion,reply\n?,1", "row 3: no field 'answer'"),
        ("countdown", "numbers;target\n10 20 50;1.000", "row 2: .*ambiguous"),
        *[("math", content, "empty") for content in ("", "\n\n", "[]", "question,answer\n")],
    ],
)
def test_bad_files_are_refused_with_file_row_and_cause(write, name, content, message):
    path = write(content)
    with pytest.raises(InputError, match=message) as caught:
        TASKS[name].load("", path, False)
    assert str(caught.value).startswith(path)
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match="No such file.*absent.csv"):
        read_problems(tmp_path / "absent.csv")
