"""The user's files: each loads as its author meant it, or is refused with its row and cause."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest

from examples import code_task
from spg_support.data import files
from spg_support.data.files import read_problems, reads
from spg_support.data.parsers import get
from spg_support.errors import InputError
from tasks import TASKS, loader

SAMPLES = Path(__file__).with_name("files")  # model-written
REPORTS = Path(__file__).with_name("reports")  # the same, in the shapes of public data sets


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
        ("list_answer.jsonl", "math", "row 2: .*not text or a number$"),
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


# ---- The shapes of public data sets ----


@pytest.mark.parametrize(
    ("file", "name", "references"),
    [
        ("body_and_question.jsonl", "gsm8k", ["11.0", "26.0"]),
        ("body_lower_case.jsonl", "gsm8k", ["24"]),
        ("two_boxes.jsonl", "math", ["-4, 6"]),
        ("three_boxes.jsonl", "math", ["0, 3, -3"]),
        ("answer_in_a_list.json", "math", ["7", r"$\frac{1}{4}$"]),
        ("final_answer.jsonl", "math", ["9"]),
        ("input_target.jsonl", "gsm8k", ["13.0"]),
        ("two_boms.csv", "gsm8k", ["4", "6"]),
    ],
)
def test_public_shapes_that_load(file, name, references):
    assert answers(name, REPORTS / file) == references


@pytest.mark.parametrize(
    ("file", "name", "message"),
    [
        ("countdown_with_steps.jsonl", "countdown", "row 1: .*whole target"),
        ("countdown_thousands.jsonl", "countdown", "row 1: .*thousands"),
        ("mixed_encodings.csv", "gsm8k", "line 3 has a stray byte"),
    ],
)
def test_public_shapes_that_are_refused(file, name, message):
    with pytest.raises(InputError, match=message):
        load(name, REPORTS / file)


@pytest.mark.parametrize("name", ["gsm8k", "math"])
def test_the_story_comes_once_before_the_question(write, name):
    story = "A crate holds 18 plums, and 7 are eaten. How many plums are left?"
    assert load(name, REPORTS / "body_and_question.jsonl")[0]["question"] == story

    rows = [{"body": body, "question": story, "answer": 11} for body in (story[:40], "", None)]
    assert [problem["question"] for problem in load(name, write(rows))] == [story] * 3


@pytest.mark.parametrize(("file", "right"), [("a", "1234567.1"), ("b", "3.3")])
def test_the_noise_of_a_json_float_is_no_part_of_the_reference(file, right):
    [problem] = load("gsm8k", REPORTS / f"float_noise_{file}.jsonl")
    assert TASKS["gsm8k"].is_correct(problem, rf"\boxed{{{right}}}")
    assert not TASKS["gsm8k"].is_correct(problem, rf"\boxed{{{right}00001}}")


def test_which_field_gives_the_reference(write):
    rows = [
        {"answer": "1", "final_answer": "2", "solution": r"So \boxed{3}.", "target": "4"},
        {"final_answer": "2", "solution": r"So \boxed{3}."},
        {"Final Answer": "2", "solution": "Three, less one."},
        {"final_answer": ["2"], "solution": [r"So \boxed{3}."]},
    ]
    assert answers("math", write([{"question": "?"} | row for row in rows])) == list("1322")


@pytest.mark.parametrize("printed", [str, json.dumps])
def test_a_list_of_one_in_a_table_is_its_value(write, printed):
    references = ["7", r"\frac{1}{4}", "f'(2)", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", "[1, 2]"]
    table = io.StringIO()
    rows = [["?", printed([reference])] for reference in references]
    csv.writer(table).writerows([["problem", "answer"], *rows, ["?", "[1, 2]"]])
    assert answers("math", write(table.getvalue())) == [*references, "[1, 2]"]


def test_a_message_names_a_field_as_the_file_does(write):
    with pytest.raises(InputError, match="row 1: the field 'Final_Answer' is .*not text"):
        load("math", write([{"question": "?", "Final_Answer": ["1", "2"]}]))


def test_a_sudoku_may_come_in_rows(write):
    problem = {"puzzle": "0034341221434321", "solution": "1234341221434321"}
    assert load("sudoku", REPORTS / "sudoku_in_rows.jsonl") == [problem]

    puzzle = [[0, 0, 3, 4], [3, 4, 1, 2], [2, 1, 4, 3], [4, 3, 2, 1]]
    assert load("sudoku", write([{"puzzle": puzzle, "solution": "1234 3412/2143 4321"}])) == [
        problem
    ]


@pytest.mark.parametrize(
    "numbers", ["1,250, 25, 4", "1,000,25,4", "4 1,250", "1 250; 4", "1.000, 4", ["1,250", "4"]]
)
def test_countdown_refuses_what_may_be_thousands(write, numbers):
    with pytest.raises(InputError, match="row 1: .*thousands"):
        load("countdown", write([{"numbers": numbers, "target": 9}]))


@pytest.mark.parametrize("numbers", ["1,250,4", "1, 250, 4", "[  1 250   4]", [1, 250, 4]])
def test_countdown_takes_three_digits_between_like_marks(write, numbers):
    assert load("countdown", write([{"numbers": numbers, "target": 9}]))[0]["numbers"] == [
        1,
        250,
        4,
    ]


# ---- Showing what was read ----


def test_the_first_problem_and_the_unused_fields_are_shown():
    path = str(REPORTS / "unquoted_thousands.csv")
    assert TASKS["gsm8k"].load("", path, False).notes == [
        f"{path}: the first problem was read as",
        "  question: How many grams are in a kilo and a quarter?",
        "  answer: 1",
        "  Fields that were not used: ['notes']",
    ]
    notes = TASKS["math"].load("", str(REPORTS / "question_and_options.jsonl"), False).notes
    assert notes[-1].endswith("['options']")


@pytest.mark.parametrize("is_tiny", [False, True])
@pytest.mark.parametrize("name", ["gsm8k", "math", "countdown", "sudoku"])
def test_each_file_is_shown_once_and_safely(tmp_path, name, is_tiny):
    task = TASKS[name].for_tiny() if is_tiny else TASKS[name]
    paths = [tmp_path / "train", tmp_path / "test"]
    for target, grid in enumerate(["1234341221434321", "4321214334121234"]):
        row = {
            "sudoku": {"puzzle": "0" + grid[1:], "solution": grid},
            "countdown": {"nums": [1, 2], "target": target},
        }.get(name, {"question": f"Two\nlines\x9b {target}" + "!" * 999, "answer": 1})
        paths[target].write_text(json.dumps(row) + "\n" + json.dumps(row | {"My\x1bNote": 1}))

    for is_training in (True, False):
        notes = task.load(str(paths[0]), str(paths[1]), is_training).notes
        assert all(note.isprintable() and len(note) < 500 for note in notes)
        shown = [note.partition(": ")[0] for note in notes if "first problem" in note]
        assert shown == [str(path) for path in (paths if is_training else paths[1:])]
        assert notes.count(r"  Fields that were not used: ['My\x1bNote']") == len(shown)


@pytest.mark.parametrize(
    ("parse", "last_note"),
    [
        (lambda row: {"sum": row["a"] + row.get("b")}, "  Fields that were not used: ['C']"),
        (lambda row: row, "  c: 3"),
    ],
)
def test_a_parser_of_ones_own_uses_what_it_asks_for_or_keeps(write, parse, last_note):
    load = loader(pytest.fail, pytest.fail, parse)
    splits = load("", write([{"A": 1, "B": 2, "C": 3}]), False)
    assert splits.notes[-1] == last_note
    assert type(splits.test[0]) is dict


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
        ("gsm8k", "2.5e-06", "0.0000025"),
        ("gsm8k", "150 (g)", "150"),
        ("gsm8k", "12 (cm2)", "12"),
        ("gsm8k", "3 (Pokémon cards)", "3"),
        ("gsm8k", [7], "7"),
        ("math", "2.88e-19", "2.88e-19"),
        ("math", r"We get \boxed{3}, so the total is \boxed{12}.", "12"),
        ("math", r"It is \boxed{0.5}, or \boxed{\frac12}.", r"\frac12"),
        ("math", r"First \boxed{3}. Then \boxed{1} and \boxed{2}.", "1, 2"),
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
        ("gsm8k", r"It is \boxed{4} or \boxed{6}.", "not a number"),
        ("math", [], "not text"),
        ("math", [["7"]], "not text"),
        ("math", ["\frac12"], "control character"),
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


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("character", ["é", "×", "π", "√", "你"])
def test_a_stray_byte_in_utf8_is_refused_with_its_line(write, character, newline):
    lines = [b"\xef\xbb\xbfquestion,answer", b"\xa33?,3", f"{character}?,1".encode()]
    for content in (newline.join(lines), newline.join(lines)[3:]):
        with pytest.raises(InputError, match="line 2 has a stray byte"):
            load("gsm8k", write(content))


@pytest.mark.parametrize(
    "question", ["£3 × 4?", "£6×½?", "„groß“?", "‘CAFÉ’S’?", "«\xa0café\xa0»?"]
)
def test_windows_1252_loads_even_where_it_looks_like_utf8(write, question):
    path = write(f"question,answer\n{question},1".encode("cp1252"))
    assert load("gsm8k", path)[0]["question"] == question


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_may_be_joined_with_their_boms(write, encoding):
    tables = ["question,answer\r\n?,1\r\n", '"Answer","Question"\r\n2,?\r\n']
    for parts in (tables, [json.dumps(asked(answer)) + "\n" for answer in "12"]):
        path = write(b"".join(part.encode(encoding) for part in parts))
        assert load("math", path) == [asked("1"), asked("2")]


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
