"""The kinds of answer that graders get wrong. The cases are model-written and model-labelled."""

import json
import re
from pathlib import Path

import pytest

from tasks import TASKS


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").strip().split("\n")]


def tagged(answer):
    return f"<reasoning>\nSome steps.\n</reasoning>\n<answer>\n{answer}\n</answer>"


def check(name, problem, right, wrong):
    task = TASKS[name]
    assert [answer for answer in right if not task.is_correct(problem, tagged(answer))] == []
    assert [answer for answer in wrong if task.is_correct(problem, tagged(answer))] == []

    least_for_right = min(task.reward(problem, tagged(answer)) for answer in right)
    most_for_wrong = max(task.reward(problem, tagged(answer)) for answer in wrong)
    assert least_for_right > most_for_wrong


TESTS = Path(__file__).parent
RECORDED = read_rows(TESTS / "answer-kinds.jsonl") + read_rows(TESTS / "reports" / "answers.jsonl")


@pytest.mark.parametrize("row", RECORDED, ids=lambda row: row["kind"])
def test_recorded_kinds(row):
    assert TASKS[row["task"]].is_correct(row["problem"], row["completion"]) is row["correct"]


# ---- Words round a number ----

EARNINGS = {"question": "Ann earns $9 a day. What does she earn in two days?", "answer": "18"}
WORDS = {  # right answers, then wrong ones
    "sentences": (
        ["She earns $18 in 2 days.", "2 days bring her $18.", "At $9 a day she makes 18"],
        ["She earns $20 in 18 days.", "She has 17 apples and 18 pears.", "9 hours 18 minutes"],
    ),
    "working": (
        ["9 * 2\n= 18", "2x = 36, so x = 18", "First 17.\nThen 18."],
        ["18\n19", "It is 9 dollars and 18 cents.", "It is 18 plus 9."],
    ),
    "hedges": (
        ["The number of cats or dogs is 18.", "about 18"],
        ["It is 9 or 18", "17. Or 18.", "17\nor maybe\n18", "18 (or 19)", "18 or nineteen"],
    ),
    "bounds": (
        ["18 more than Tom", "She saves $18 over 2 days.", "The number not sold is 18."],
        ["greater than 18", "up to $18", "18 eggs or fewer", "18 at most", "at least\n18"],
    ),
    "denials": (
        ["She does not need more: it is 18."],
        ["It isn't 18", "It is not equal to 18", "18 is wrong", "anything but 18"],
    ),
    "arithmetic": (
        ["1.5 dozen", "18 times", "36 divided by 2"],
        ["negative 18", "18 Thousand", "18 squared", "half of 18", "18 and a half"],
    ),
    "units": (
        ["18 m/s", "$18/day", "$18 an hour", "18 USD", "18 sec", "18th"],
        ["18/x", "18 xy", "18 a", "18:30"],
    ),
    "units with capitals": (
        ["18 TVs", "18 PhDs", "18 X-rays", "18 iPods", "18 TV sets", "She has 18 DVDs.", "18 kWh"],
        ["18AB", "18 AB", "18 x-y", "18 Ax", "17 DVDs or 18 DVDs"],
    ),
    "units in brackets": (
        ["18 (g)", r"18 \text{ (m)}", "18 (cm2)", "18 (%)", "18 (T-shirts)"],
        ["18 (x)", "18 (AB)", "18 (m+1)", "18 (2)"],
    ),
    "steps between boxes": (
        [r"\boxed{9}, so she earns \boxed{18}", r"not \boxed{9} but \boxed{18}"],
        [r"\boxed{9}, so maybe \boxed{18}", r"\boxed{9} but also \boxed{18}"],
    ),
    "boxes": (
        [r"\fbox{18}", r"$\boxed 18$.", r"\boxed{9+9} = \boxed{18}", r"\boxed{36/2} or \boxed{18}"],
        [r"\boxed{9}\boxed{18}", r"\boxed{9}. Or \boxed{18}", r"\boxed 18 + 1"],
    ),
    "words beside a box": (
        [r"\boxed{18} eggs", r"First \boxed{9}. Then \boxed{18}."],
        [r"at least \boxed{18}", r"\boxed{18} or 19", r"-\boxed{18}", r"\boxed{18} million"],
    ),
}


@pytest.mark.parametrize("kind", WORDS)
def test_words_round_a_number(kind):
    check("gsm8k", EARNINGS, *WORDS[kind])


def test_the_question_decides_which_number_of_a_sentence_counts():
    sentence = "She earns $18 in 2 days."
    how_long = {"question": "How long does Ann take to earn $18?", "answer": "2"}
    check("gsm8k", how_long, [sentence], ["She earns $18 in 3 days."])
    check("gsm8k", {"answer": "18"}, [sentence], ["She earns $2 in 18 days."])


@pytest.mark.parametrize("closing", ["</answer}", "</ANSWER>", "</ans", "<\\answer>", "<answer>"])
def test_a_damaged_closing_tag_closes(closing):
    assert TASKS["gsm8k"].is_correct(EARNINGS, f"<answer>18{closing}")
    assert not TASKS["gsm8k"].is_correct(EARNINGS, f"<answer>17{closing}")


def test_gsm8k_asks_for_a_box_and_pays_in_full_for_one():
    assert r"\boxed{" in TASKS["gsm8k"].prompt(EARNINGS)
    assert TASKS["gsm8k"].reward(EARNINGS, tagged(r"\boxed{18}")) == 3


# ---- Mathematics ----


@pytest.mark.parametrize(
    ("question", "reference", "right", "wrong"),
    [
        (
            r"Simplify $\sqrt{242}$.",
            r"11\sqrt2",
            [r"\sqrt{2} \cdot 11", r"\sqrt{242} = 11\sqrt2", r"11\sqrt2 \approx 15.56"],
            [r"\sqrt{242}", "sqrt(242)", r"1 \cdot \sqrt{242}", r"x = \sqrt{242}", "15.56"],
        ),
        ("Factor x^2 - 4.", "(x-2)(x+2)", ["(2+x)(x-2)"], ["x^2-4", "-4 + x^{2}"]),
        ("Expand $x(x+3)$.", "x^2+3x", ["3x+x^2"], ["(x+3)x"]),
        ("What is 37 times 43?", "1591", ["1,591"], [r"43 \cdot 37"]),
        (r"Write $\frac{3}{20}$ as a decimal.", "0.15", [".15"], ["3/20"]),
        (r"Heads has chance 0.5. And tails?", r"\frac12", ["0.5", r"{1\over2}"], ["1{2}"]),
        ("If $2x = 6$, find $x + 2$.", "5", ["x+2 = 5", "5 = y"], ["2x = 5", r"\sqrt{x} = 5"]),
        ("Find $(m, b)$.", "(3, 1)", ["b = 1, m = 3"], ["b = 3, m = 1", "m = 3, m = 1"]),
        ("Solve it.", "(2, 8]", [r"8 \ge x > 2", "2<t≤8"], [r"2 \le x \le 8", "2 < 2x <= 8"]),
        ("Solve it.", r"(-\infty,2) \cup (3,\infty)", ["x>3 or x<2"], ["x>2 or x<3"]),
        ("Find all roots.", "-8,125", ["125, -8", r"\boxed{-8} and \boxed{125}"], ["-8125"]),
        ("How many are there?", "8,125", ["8125"], ["8, 125", "81,25"]),
        ("Mass?", "4.5e33", [r"4.5\times10^{33}", "45E+32 g"], ["4.5e32", "4.5", "4.5e 33"]),
        ("Width?", "-2e-3", ["-0.002", r"-2 \cdot 10^{-3}"], ["-2e - 3", "2e-3", "1e999999999"]),
        ("Integrate.", "e^2-2e+1", ["1 - 2e + e^2"], ["e^2-20"]),
        ("Speed?", r"\approx 6.4 \text{ mph}", ["6.4", "v ≈ 6.4"], ["6.5", "6"]),
        ("Cost?", "3.3000000000000003", ["3.3", "33/10"], ["3.3000000001", "3"]),
        ("Share?", "0.3333333333333333", [r"\frac13"], ["0.333333"]),
        ("Count?", "12345678901234567.0", ["12345678901234567"], ["12345678901234568"]),
        ("How many dozen eggs?", "3", ["3 dozen"], ["3 hundred"]),
        ("When?", r"4:30 \text{ p.m.}", ["4:30 PM", "4:30"], ["4:30 am"]),
        (
            "Find the matrix.",
            r"\begin{pmatrix}1&2\\3&4\end{pmatrix}",
            [r"\left[\begin{array}{cc} 1 & 2 \\ 3 & 4 \end{array}\right]"],
            [r"\begin{pmatrix}1&2&3&4\end{pmatrix}", r"\begin{vmatrix}1&2\\3&4\end{vmatrix}"],
        ),
    ],
)
def test_mathematics(question, reference, right, wrong):
    check("math", {"question": question, "answer": reference}, right, wrong)


def test_on_math500_the_reference_is_paid_and_a_copy_of_the_question_is_not(shared):
    is_correct = TASKS["math"].is_correct
    copies_paid = []
    for row in read_rows(shared / "data" / "math500_test.jsonl"):
        problem = {"question": row["problem"], "answer": row["answer"]}
        assert is_correct(problem, tagged(row["answer"]))
        assert is_correct(problem, row["solution"])

        for formula in re.findall(r"\$([^$=]+)\$", row["problem"]):
            is_reference = formula.replace(" ", "").strip(".,") == row["answer"].replace(" ", "")
            is_calculation = re.search(r"\\frac|\\sqrt|[-+/^] *\d", formula.lstrip("-"))
            is_paid = is_correct(problem, tagged(rf"\boxed{{{formula}}}"))
            if is_paid and is_calculation and not is_reference:
                copies_paid.append(formula)
    assert copies_paid == []


# ---- The puzzles ----


def test_countdown_with_words():
    right = ["3*5+7\n= 15+7\n= 22", "3*5+7, which is 22", "Using 3, 5 and 7: 3 times 5 plus 7"]
    wrong = ["3*5+7 squared", "twice 3*5+7", "sqrt(3*5+7)", "3+5+7 or 3*5+7", "3*5+7%"]
    check("countdown", {"numbers": [3, 5, 7], "target": 22}, right, wrong)


def test_countdown_has_no_e_notation():
    for numbers in ([10, 2], [1, 1, 2], [1, 10, 1, 2]):
        assert TASKS["countdown"].reward({"numbers": numbers, "target": 20}, tagged("1e1*2")) == 0


@pytest.mark.parametrize("target", [7, 12])
def test_a_mixed_number_is_neither_sum_nor_product_in_countdown(target):
    problem = {"numbers": [4, 6, 2], "target": target}
    assert TASKS["countdown"].reward(problem, tagged(r"4\frac{6}{2}")) == 0


@pytest.mark.parametrize("label", ["Row {}: ", "R{} ", "{}. ", "{}: ", "**Line {}:** "])
def test_sudoku_with_labels(label):
    def laid_out(rows):
        lines = [label.format(number) + row for number, row in enumerate(rows, start=1)]
        return "The solved 4x4 grid\n" + "\n".join(lines)

    rows = ["1234", "3412", "2143", "4321"]
    problem = {"puzzle": "1030040221000020", "solution": "".join(rows)}
    check("sudoku", problem, [laid_out(rows)], [laid_out(rows[::-1])])
