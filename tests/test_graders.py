"""Verdicts and rewards, against recorded verdicts, hand calculations and independent arithmetic."""

import json
import math
import random
import re
from dataclasses import replace
from fractions import Fraction

import pytest

from spg_support.data.files import read_problems
from spg_support.errors import InputError
from spg_support.grading.answers import find_answer, plain
from spg_support.grading.expressions import value_of
from tasks import TASKS

SUDOKU = {"puzzle": "1030040221000020", "solution": "1234341221434321"}  # 9 blanks
PROBLEMS = {  # a problem and its answer
    "gsm8k": ({"question": "?", "answer": "18"}, "18"),
    "math": ({"question": "?", "answer": r"\frac{3}{4}"}, r"\boxed{\frac{3}{4}}"),
    "countdown": ({"numbers": [3, 5, 7], "target": 22}, "3 * 5 + 7"),
    "sudoku": (SUDOKU, SUDOKU["solution"]),
}


def tagged(answer):
    reasoning = "<reasoning>\nFirst 2, then 9.\nThat settles it.\n</reasoning>"
    return f"{reasoning}\n<answer>\n{answer}\n</answer>"


def reward(name, text):
    return TASKS[name].reward(PROBLEMS[name][0], text)


def is_right(reference, answer, name="math"):
    return TASKS[name].is_correct({"answer": reference}, tagged(rf"\boxed{{{answer}}}"))


# ---- Verdicts ----


@pytest.mark.parametrize("file", ["gsm8k", "math", "countdown", "sudoku", "sudoku_spliced", "edge"])
def test_agreement_with_recorded_verdicts(shared, file):
    rows = read_problems(shared / "reference" / "verdicts" / f"{file}.jsonl")
    missed = []
    for row in rows:
        verdict = TASKS[row["task"]].is_correct(row["problem"], row["completion"])
        if verdict != row["correct"]:
            missed.append(row)
    assert len(missed) <= 0.01 * len(rows), missed


@pytest.mark.parametrize("file", ["gsm8k_train.jsonl", "gsm8k_test.jsonl"])
def test_every_gsm8k_reference_is_correct_and_its_neighbour_is_not(shared, file):
    path = shared / "data" / file
    lines = path.read_text(encoding="utf-8").strip().split("\n")
    problems = TASKS["gsm8k"].load("", str(path), False).test
    assert len(problems) == len(lines)

    references = [problem["answer"] for problem in problems]
    as_written = [json.loads(line)["answer"].split()[-1] for line in lines]
    for reference, written in set(zip(references, as_written)):
        assert is_right(reference, written, "gsm8k")
        assert not is_right(reference, int(written.replace(",", "")) + 1, "gsm8k")


def test_every_math500_reference_is_correct_however_it_is_spelt(shared):
    for answer in {row["answer"] for row in read_problems(shared / "data" / "math500_test.jsonl")}:
        dressed = answer.replace(r"\frac", r"\dfrac").replace("-", "−")
        for same in (answer, answer.replace(" ", ""), rf"\displaystyle {dressed}."):
            assert is_right(answer, same), same
        assert TASKS["math"].is_correct({"answer": answer}, tagged(f"The answer is ${answer}$."))

        others = {
            re.sub(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), answer, count=1),
            answer.replace("-", "+", 1),
            answer.replace(r"\sqrt", ""),
            answer.replace("]", ")"),
            rf"{answer} \text{{ or }} 977",
            f"x >= {answer}",
        }
        for other in others - {answer}:
            assert not is_right(answer, other), other


@pytest.mark.parametrize(
    ("reference", "same", "different"),
    [
        (
            "1250",
            ["1,250", r"\$1{,}250.00", r"1\,250", "1250 dollars", "1.25 thousand"],
            ["1,25", "1250.5", "-1250"],
        ),
        (
            "6",
            [r"6\,\mathrm{m}", r"6 \text{ cm}^2", "6kg", "n = 6", r"\sqrt{36}"],
            ["6i", "6 x", "6ab", "6!", "x>6"],
        ),
        (
            "6",
            ["2 + 4 = 6", "**6**"],
            ["5 or 6", "6 or 7", "5, 6", "5 hours 6 minutes", "at least 6", "6 or more"],
        ),
        (
            r"\frac38",
            ["0.375", "3/8", r"\tfrac{6}{16}", "2^{-3} * 3"],
            ["0.38", r"\frac83", "0.37500000000000001"],
        ),
        (r"2\frac{1}{2}", ["2.5", "2 1/2", r"2\frac12"], ["1", "21/2"]),
        (
            r"\frac{\sqrt2}{2}",
            [r"\frac{1}{\sqrt{2}}", "sqrt(2)/2", "√2/2"],
            ["0.7071", r"\sqrt{2/2}"],
        ),
        (r"\sqrt[3]{2}", ["2^{1/3}"], [r"3\sqrt2", r"2\sqrt3"]),
        ("x^2+xy-3", ["-3 + yx + x^{2}"], ["x^2+xy+3", "y^2+xy-3", "x^2-3"]),
        ("(x+1)(y+4)", ["(4+y)(x+1)"], ["xy+4x+y+4"]),
        ("9801", ["99^2"], ["100^2-200+1"]),
        ("4-3i", ["-3i + 4"], ["4+3i", "3-4i"]),
        (r"2\pm\sqrt7", [r"2-\sqrt{7}, 2+\sqrt{7}"], [r"2+\sqrt7"]),
        (
            "1, 4",
            [r"\{4,1\}", r"x=4 \text{ or } x=1", "4 and 1"],
            ["1", "1, 1", "1, 4, 5", "(1, 4)"],
        ),
        (
            r"(\frac12, 300)",
            [r"\left(0.5,300\right)", "(x, y) = (1/2, 300)"],
            ["(300, 0.5)", "(0.5, 300]"],
        ),
        (r"(-\infty,1)\cup[4,\infty)", [r"[4, +\infty) ∪ (-∞, 1)"], [r"(-\infty,1]\cup[4,\infty)"]),
        (
            r"\begin{pmatrix}2\\6\end{pmatrix}",
            [r"2\begin{bmatrix} 1 \\ 3 \\ \end{bmatrix}"],
            ["(6, 2)", "(1, 3)"],
        ),
        ("y = 3x - 1", ["y=-1+3x", "3x-1"], ["x = 3x - 1", "y = 3x + 1"]),
        ("x + 2y = 0", ["2y+x=0"], ["0", "x - 2y = 0"]),
        ("31_7", ["31_{7}", "31"], ["31_8", "22"]),
        (r"\text{(D)}", ["D", r"\textbf{(D)}"], ["A", "A or D"]),
        (r"\text{east}", ["East"], ["seat", "not east"]),
        (r"\sin 2x", [r"\sin 2 x"], [r"2\sin x", r"\cos 2x"]),
        ("f(g(1,2))", ["f(g(1, 2))"], ["f(g(2,1))"]),
    ],
)
def test_kinds_of_equivalence(reference, same, different):
    assert [answer for answer in same if not is_right(reference, answer)] == []
    assert [answer for answer in different if is_right(reference, answer)] == []


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("<answer>Over 3 days she makes $18.</answer>", True),
        ("<answer>15 + 3\n= 18 eggs\nDone.</answer>", True),
        (r"<answer>\boxed{}18</answer>", True),
        ("\\boxed{18\nand 19 more", True),
        ("\\boxed{18}<answer> </answer>", True),
        (r"\boxed{18}<answer>19</answer>", False),
        ("<answer>It is 17 or maybe 18</answer>", False),
        ("<answer>It is between 17 and 18</answer>", False),
        ("It is 18", False),
    ],
)
def test_where_the_answer_is_found(text, verdict):
    assert TASKS["gsm8k"].is_correct({"answer": "18"}, text) is verdict


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("2×3", "2*3"),
        (r"\$1{,}250 \text{ each}", "1250"),
        (r"6\text{ m}", "6"),
        (r"\textbf{east}", "east"),
        (r"90^\circ", "90"),
        ("The answer is **18**.", "18"),
        ("(12,102)", "(12,102)"),
        ("2 million", "2*10^6"),
        ("sqrt(2)", r"\sqrt(2)"),
        (r"2\frac12", r"(2+\frac{1}{2})"),
        (r"\begin{pmatrix}1&2\end{pmatrix}", "(1,2)"),
        (r"\{1,4\}", "1,4"),
        (r"2\pm1", "2+1, 2-1"),
        ("Over 3 days she makes 18", "18"),
        ("17 or maybe 18", "17, 18"),
        ("at least 18", "at least 18"),
    ],
)
def test_an_answer_is_made_plain(written, expected):
    assert plain(find_answer(tagged(written))) == expected


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("1 + 2 * 3 - 4", 3),
        ("8/4/2", 1),
        ("2^3^2", 512),
        ("-2^2", -4),
        ("2^-1*4", 2),
        ("--+-3", -3),
        ("2(1+3)[2]", 16),
        ("0.1 + .2", Fraction(3, 10)),
        (r"\frac{1}{3}^2", Fraction(1, 9)),
        (r"\sqrt[4]{16}", 2),
        ("2^512", 2**512),
        ("2^513", None),  # 2 takes two bits, so this might pass 1,024
        ("2^-513", None),
        ("(-8)^0.5", None),
        ("1/0", None),
        ("(1+2]", None),
        ("1 2", None),
        ("1+", None),
        ("", None),
    ],
)
def test_the_value_of_an_expression(expression, value):
    assert value_of(expression) == value


# ---- Rewards ----


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gsm8k", tagged("18"), 3),
        ("gsm8k", tagged("19"), 1),
        ("gsm8k", tagged("19.5"), 0.5),
        ("gsm8k", tagged("19.5") + "</reasoning>", 0.375),
        ("gsm8k", r"\boxed{36/2}", 2),
        ("math", tagged(r"\boxed{0.75}"), 3),
        ("math", tagged(r"\boxed{1}"), 1),
        ("math", tagged("1"), 0.75),
        ("math", r"\boxed{1}", 0.5),
        ("math", "1", 0.25),
        ("countdown", tagged("The expression is 7 + 5 x 3 = 22."), 1),
        ("countdown", tagged("3 + 5 + 7 = 22"), 0.1),
        ("countdown", tagged("3*5+7+0"), 0),
        ("countdown", tagged("35-7"), 0),
        ("countdown", tagged("3 5+7"), 0),
        ("countdown", tagged("3**5+7"), 0),
        ("countdown", tagged("3^5+7"), 0),
        ("countdown", tagged("3//5+7"), 0),
        ("countdown", tagged("3.5+7"), 0),
        ("sudoku", tagged("1234\n3412\n2143\n4321"), 1),
        ("sudoku", tagged("1134341221434321"), 8 / 9),
        ("sudoku", tagged("2234341221434321"), 0.75),
        ("sudoku", tagged("2244341221434321"), 0.75**2),
        ("sudoku", tagged("2244311143434341"), 0.75**7),
        ("sudoku", tagged(SUDOKU["puzzle"]), 0),
        ("sudoku", tagged(SUDOKU["solution"] + "1"), 0.5),
        ("sudoku", tagged(SUDOKU["solution"][:15]), 8 / 9 * 0.5),
        ("sudoku", tagged(SUDOKU["solution"][:14]), 8 / 9 * 0.75 * 0.5),  # a clue is missing
        ("sudoku", tagged("I give up"), 0),
    ],
)
def test_each_part_of_each_reward(name, text, expected):
    assert reward(name, text) == pytest.approx(expected)


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("end", ["<|endoftext|>", "<|eot_id|>"])
def test_text_after_the_end_changes_nothing(name, end):
    right = tagged(PROBLEMS[name][1])
    wrong = "<answer>1"
    assert reward(name, right + end + wrong) == reward(name, right)
    assert reward(name, wrong + end + right) == reward(name, wrong)


@pytest.mark.parametrize(("penalty", "expected"), [(0, 1), (0.5, 0.25), (1, 0)])
def test_the_penalty_is_the_share_lost_for_each_changed_clue(penalty, expected):
    two_clues_changed = tagged("2244341221434321")
    assert TASKS["sudoku"].reward(SUDOKU, two_clues_changed, penalty) == expected


@pytest.mark.parametrize(
    ("digits", "right"),
    [("2244341221434321", 9), (SUDOKU["solution"] + "1234", 9), ("12343", 3), ("", 0)],
)
def test_cell_accuracy_pads_or_cuts_the_digits_and_looks_only_at_blanks(digits, right):
    text = tagged(digits)
    assert TASKS["sudoku"].figures([SUDOKU], [text]) == {"cell_accuracy": right / 9}
    assert not TASKS["sudoku"].is_correct(SUDOKU, text)


def test_any_valid_grid_solves_a_puzzle_with_several_solutions():
    problem = {"puzzle": "1234000000000000", "solution": SUDOKU["solution"]}
    text = tagged("1234432121433412")
    assert TASKS["sudoku"].is_correct(problem, text)
    assert TASKS["sudoku"].figures([problem], [text]) == {"cell_accuracy": 1}


def test_countdown_agrees_with_arithmetic_on_random_trees():
    rng = random.Random(0)

    def tree(numbers):
        """An expression with no needless brackets, its value, and how tightly it binds."""
        if len(numbers) == 1:
            return str(numbers[0]), Fraction(numbers[0]), 3
        cut = rng.randrange(1, len(numbers))
        left, a, left_level = tree(numbers[:cut])
        right, b, right_level = tree(numbers[cut:])

        choices = [("+", a + b, 1), ("-", a - b, 1), ("*", a * b, 2)]
        if b:
            choices.append(("/", a / b, 2))
        sign, value, level = rng.choice(choices)

        if left_level < level:
            left = f"({left})"
        if right_level <= level:
            right = f"({right})"
        return left + rng.choice([sign, f" {sign} "]) + right, value, level

    for _ in range(1000):
        numbers = rng.choices(range(1, 13), k=rng.randint(2, 5))
        text, value, _ = tree(numbers)
        paid = TASKS["countdown"].reward({"numbers": numbers, "target": round(value)}, tagged(text))
        assert paid == (1 if value.denominator == 1 else 0.1), text


# ---- Model text is data ----

HOSTILE = [
    "9**9**9",
    "9^9^9^9",
    "(9^{300})^{300}",
    "9" * 20_000,
    "(" * 5000 + "1" + ")" * 5000,
    "{" * 5000,
    "1/0",
    "<answer>" * 5000,
    r"\boxed{" * 5000,
    r"\frac" * 99,
    "-" * 499,
    " " * 50_000,
    "(-8)^{0.5}",
    "\ud800\0²٣",
]


@pytest.mark.parametrize("name", PROBLEMS)
def test_hostile_text_is_wrong(name):
    for answer in HOSTILE:
        for text in (answer, tagged(answer), rf"\boxed{{{answer}}}"):
            assert not TASKS[name].is_correct(PROBLEMS[name][0], text)
            assert 0 <= reward(name, text) <= 1


def test_model_text_is_never_run(tmp_path):
    for name in PROBLEMS:
        reward(name, tagged(f"open({str(tmp_path / 'made')!r}, 'w')"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_right_answer_outranks_every_wrong_one(name):
    rng = random.Random(0)
    task = TASKS[name]
    problem, answer = PROBLEMS[name]
    debris = list("1234+-*/^(){}[],.= \n$²")
    debris += [r"\frac", r"\sqrt", r"\pm", r"\boxed{", "<answer>", "</answer>", " or ", ""]

    # Damage a right answer in up to four places near its end.
    paid = {True: [], False: []}
    for _ in range(1500):
        text = rng.choice([tagged(answer), rf"\boxed{{{answer}}}"])
        for _ in range(rng.randrange(5)):
            at = rng.randrange(max(0, len(text) - 40), len(text) + 1)
            text = text[:at] + rng.choice(debris) + text[at + rng.randrange(2) :]
        paid[task.is_correct(problem, text)].append(task.checked_reward(problem, text))
    assert min(paid[True]) > max(paid[False]) >= min(paid[False]) >= 0


# ---- Checking and scoring ----


@pytest.mark.parametrize(
    "broken", [lambda p, t: math.nan, lambda p, t: None, lambda p, t: "1", lambda p, t: 1 / 0]
)
def test_a_broken_reward_names_the_problem(broken):
    with pytest.raises(InputError, match="two.*lines") as caught:
        replace(TASKS["math"], reward=broken).checked_reward({"question": "two\nlines"}, "")
    assert "\n" not in str(caught.value)


def test_score():
    texts = [tagged(SUDOKU["solution"])] * 8 + [tagged("1134341221434321"), "no grid"]
    score = TASKS["sudoku"].score([SUDOKU] * 10, texts, [True] * 8 + [False] * 2)
    # Wilson's ends are the rates from which the result lies 1.96 deviations away.
    for p in score.pop("interval"):
        assert abs(0.8 - p) / math.sqrt(p * (1 - p) / 10) == pytest.approx(1.96)
    assert score == {"accuracy": 0.8, "n": 10, "cell_accuracy": 80 / 90}
