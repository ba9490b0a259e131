"""The grader, against recorded verdicts, hand calculations and independent arithmetic.

The cases in answers/ are model-written and model-labelled. The rewards are in test_tasks.py.
"""

import random
import re
import string
from fractions import Fraction
from pathlib import Path

import pytest
from helpers import SOLVED, lines, tagged

from spg_support import grader
from spg_support.rows import parse_gsm8k, parse_math
from tasks import TASKS, read_problems

ANSWERS = Path(__file__).parent / "answers"


def is_right(answer, reference, question=""):
    return grader.is_correct(tagged(rf"\boxed{{{answer}}}"), reference, question)


def misjudged(rows):
    """The wrong answers that are paid, and the right ones that are refused."""
    verdicts = [TASKS[row["task"]].is_correct(row["problem"], row["completion"]) for row in rows]
    missed = [row for row, verdict in zip(rows, verdicts) if verdict != row["correct"]]
    paid = [row["completion"] for row in missed if not row["correct"]]
    refused = [row["completion"] for row in missed if row["correct"]]
    return paid, refused


# ---- Recorded verdicts, and real references ----


UNREAD = [  # right, but in a form that we do not read
    "Omar reads 84 pages in 6 days.",
    "It costs $51 for 17 pens.",
    "7 hundred dollars",
    r"2 \le x \le 8",
    "x = 9, y = 4",
]


@pytest.mark.parametrize(
    ("file", "unread"),
    [("kinds", UNREAD), ("reports", []), ("faults", []), ("refused", []), ("beside_a_box", [])],
)
def test_the_kinds_that_graders_get_wrong(file, unread):
    paid, refused = misjudged(lines(ANSWERS / f"{file}.jsonl"))
    assert paid == []
    assert [grader.find_answer(text) for text in refused] == unread


@pytest.mark.parametrize("file", ["gsm8k", "math", "countdown", "sudoku", "sudoku_spliced", "edge"])
def test_no_wrong_answer_is_paid_and_98_percent_of_the_right_ones_are(shared, file):
    rows = lines(shared / "reference" / "verdicts" / f"{file}.jsonl")
    paid, refused = misjudged(rows)
    assert paid == []
    assert len(refused) <= 0.02 * sum(row["correct"] for row in rows), refused


@pytest.mark.parametrize(
    ("files", "least"), [("instruct_*", 0.995), ("base_*", 0.98), ("d1_*", 0.98)]
)
def test_fresh_answers_of_llada(shared, files, least):
    paths = list(shared.glob(f"reference/real-answers/{files}"))
    assert paths
    for rows in map(lines, paths):
        paid, refused = misjudged(rows)
        assert paid == []
        assert len(refused) <= (1 - least) * sum(row["correct"] for row in rows), refused


def test_98_percent_holds_with_the_model_written_answers_too(shared):
    files = [*(shared / "reference").glob("*/answers.jsonl"), *shared.glob("reference/*.jsonl")]
    files += shared.glob("reference/verdicts/*.jsonl")
    rows = [row for file in files for row in lines(file)]
    paid, refused = misjudged(rows)
    assert len(rows) > 1000 and paid == []
    assert len(refused) <= 0.02 * sum(row["correct"] for row in rows), refused


@pytest.mark.parametrize("file", ["gsm8k_train.jsonl", "gsm8k_test.jsonl"])
def test_every_gsm8k_reference_is_correct_and_its_neighbour_is_not(shared, file):
    for row in lines(shared / "data" / file):
        written = row["answer"].split()[-1]
        reference = grader.as_number(written, row["question"])
        assert reference == written.replace(",", "")
        assert is_right(written, reference, row["question"])
        assert not is_right(int(reference) + 1, reference, row["question"])


def test_every_math500_reference_is_correct_however_it_is_spelt(shared):
    for row in lines(shared / "data" / "math500_test.jsonl"):
        answer, question = row["answer"], row["problem"]
        assert grader.is_correct(row["solution"], answer, question)
        assert grader.is_correct(tagged(f"The answer is ${answer}$."), answer, question)
        assert is_right(answer, grader.reference_in(row["solution"]), question)

        dressed = answer.replace(r"\frac", r"\dfrac").replace("-", "−")
        for same in (answer, answer.replace(" ", ""), rf"\displaystyle {dressed}."):
            assert is_right(same, answer, question), same

        others = {
            re.sub(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), answer, count=1),
            answer.replace("-", "+", 1),
            answer.replace(r"\sqrt", ""),
            answer.replace("]", ")"),
            rf"{answer} \text{{ or }} 977",
            f"x >= {answer}",
        }
        for other in others - {answer}:
            assert not is_right(other, answer, question), other


def test_a_copy_of_a_math500_question_is_not_paid(shared):
    for row in lines(shared / "data" / "math500_test.jsonl"):
        answer, question = row["answer"], row["problem"]
        for copy in [question, *re.findall(r"\$([^$]+)\$", question)]:
            is_reference = copy.replace(" ", "").strip(".,") == answer.replace(" ", "")
            assert is_reference or not is_right(copy, answer, question), copy


# ---- Finding and reading the answer ----


@pytest.mark.parametrize(
    "row", lines(ANSWERS / "spellings.jsonl"), ids=lambda row: row["reference"]
)
def test_ways_to_write_an_answer(row):
    """Those under "refused" have the right value, in a form that the rules do not accept.

    Those under "unread" have it in their box, beside something false that the rules do not read.
    """
    answers = row["right"] + row["wrong"] + row.get("refused", []) + row.get("unread", [])
    paid = [a for a in answers if grader.is_correct(tagged(a), row["reference"], row["question"])]
    assert paid == row["right"] + row.get("unread", [])


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<answer>some words</answer>", "some words"),
        (r"<answer>The commonest digit is \boxed{3}.</answer>", "3"),
        (r"<answer>\boxed{\boxed{18}}</answer>", "18"),
        (r"<answer>\boxed{4} and \boxed{9}</answer>", "4, 9"),
        (r"<answer>\boxed{}18</answer>", "18"),
        (r"<answer>\boxed{18} + 1</answer>", ""),
        (r"<answer>at least \boxed{18}</answer>", ""),
        (r"\boxed{17} + \boxed{18} + 1", "18"),
        ("\\boxed{18\nand 19 more", "18"),
        (r"\boxed{18}<answer> </answer>", "18"),
        (r"\boxed{18}<answer>19</answer>", "19"),
        ("It is 18", ""),
        ("<answer>18</answer> Again: <reasoning>so</reasoning><answer>19</answer>", "18"),
        ("<answer>18</answer> Or rather <answer>19</answer>", "19"),
        ("<answer>18</answer> No: <answer>19</answer> <reasoning>so<answer>20</answer>", "19"),
        (r"<answer>The two options leave \boxed{B}, since 3 is odd.</answer>", "B"),
        ("<answer>18</answer}", "18"),
        ("<answer>18</ANSWER>", "18"),
        ("<answer>18</ans", "18"),
        ("<answer>18<\\answer>", "18"),
        ("<answer>18<answer>", "18"),
    ],
)
def test_where_the_answer_is_found(text, answer):
    assert grader.find_answer(text) == answer


def test_a_block_may_be_of_any_length_but_its_last_number_still_counts():
    words = "and so on " * 500
    assert grader.is_correct(tagged(rf"{words} 17, so \boxed{{18}} {words}"), "18")
    assert not grader.is_correct(tagged(rf"\boxed{{18}} {words} 17"), "18")


@pytest.mark.parametrize("value", ["5", "1,250", r"\$5", r"\frac{1}{2}"])
@pytest.mark.parametrize("form", ["%s. Actually %s", "x = %s, %s", "x = %s and x = %s"])
def test_a_later_number_with_the_other_sign_is_a_new_one(value, form):
    for boxed, opposite in [(value, f"-{value}"), (f"-{value}", value), (value, f"−{value}")]:
        box = rf"\boxed{{{boxed}}}"
        assert grader.is_correct(tagged(form % (box, boxed)), boxed)
        assert not grader.is_correct(tagged(form % (box, opposite)), boxed)


def test_only_an_equals_sign_hides_what_stands_left_of_it():
    def is_paid(sign):
        return grader.is_correct(tagged(rf"a+b {sign} \boxed{{12}}"), "12")

    equal = ["=", "=>", "&=", r"\equiv"]
    others = [">=", "<=", "!=", "=/=", r"\ge", r"\neq", r"\not=", r"\not \equiv", "= -", "= 2*"]
    assert [sign for sign in equal + others if is_paid(sign)] == equal
    assert grader.is_correct(tagged(r"9*2 = \boxed{18}, for her 9 eggs"), "18")


def test_of_the_words_after_a_box_only_a_scale_an_or_and_a_unit_are_read():
    def is_paid(words):
        return grader.is_correct(tagged(rf"\boxed{{5}} {words}"), "5", "How many meters?")

    unread = ["pairs", "Square tiles", "orders", "hundred-dollar bills", "grandsons", "meters"]
    read = ["thousand", "Millions", "hundredths", "dozen", "or so", "(or less)", "km", "square m"]
    assert [words for words in unread + read if is_paid(words)] == unread


def test_a_remark_in_brackets_is_no_factor():
    grid = "1234341221434321"
    assert grader.find_digits(tagged(rf"\boxed{{{grid}}} (16 digits)")) == grid
    assert grader.is_correct(tagged(r"\boxed{18} (18 in all)"), "18")
    for wrong in (r"\boxed{18} (19)", r"\boxed{18}(2)", r"\boxed{18} (x + 2)"):
        assert not grader.is_correct(tagged(wrong), "18", "Tom has 2 bags.")


def test_no_two_letters_stand_for_one_number():
    letters = [*string.ascii_letters, r"\infty", r"\alpha", r"\beta", r"\theta", r"\phi"]
    assert len({grader.value_of(letter) for letter in letters}) == len(letters)


@pytest.mark.parametrize(
    ("text", "has_answer", "has_box", "gives_integer"),
    [
        (tagged(r"\boxed{\$1,250.00}"), True, True, True),
        (tagged("-3 dollars"), True, False, True),
        (r"\boxed{36/2}", True, True, False),
        (tagged(r"\boxed{18} or 19"), True, True, False),
        (r"<answer></answer>\boxed", False, False, False),
        (tagged(r"\[ \boxed{\text{ }} \]"), False, False, False),
        (tagged(r"\boxed{...}"), False, False, False),
        (tagged(r"\boxed{"), False, False, False),
        (r"18<|eot_id|>\boxed{18}", False, False, False),
    ],
)
def test_what_the_bonuses_for_form_ask(text, has_answer, has_box, gives_integer):
    assert grader.has_answer(text) is has_answer
    assert grader.has_box(text) is has_box
    assert grader.gives_integer(text) is gives_integer


def test_the_value_of_an_expression():
    values = {"1 + 2 * 3 - 4": 3, "8/4/2": 1, "2^3^2": 512, "-2^2": -4, "2^-1*4": 2, "--+-3": -3}
    values |= {"2(1+3)[2]": 16, "0.1 + .2": Fraction(3, 10), r"\frac{1}{3}^2": Fraction(1, 9)}
    values |= {r"\sqrt[4]{16}": 2, "2^512": 2**512}
    assert {expression: grader.value_of(expression) for expression in values} == values

    for expression in ["2^513", "2^-513", "(-8)^0.5", "1/0", "(1+2]", "1 2", "1+", ""]:
        assert grader.value_of(expression) is None, expression


# ---- References in users' files ----


@pytest.mark.parametrize(
    ("number", "references"),
    [
        ("1250", ["$1,250", "1 250", r"\$1{,}250", "1.25e3"]),
        ("9", ["9 (apples)", "9 cm^2", "9 (cm2)", "9 (km/h)", "9%", "9 boys and girls", "9 dozen"]),
        ("-2.50", ["-2.50", "−$2.50"]),
        ("3/4", ["3/4", "3/4 cup"]),
        (None, ["2 million", "18 or 19", "18 or so", "3 and a half", "18\nin 7 days", "5 x", ""]),
    ],
)
def test_a_reference_as_a_number(number, references):
    for reference in references:
        assert grader.as_number(reference, "How many dozen?") == number, reference
    assert grader.as_number("9 dozen", "How many eggs?") is None


@pytest.mark.parametrize(
    ("solution", "reference"),
    [
        (r"We get \boxed{3}, so the total is \boxed{12}.", "12"),
        (r"It is \boxed{0.5}, or \boxed{\frac12}.", r"\frac12"),
        (r"First \boxed{3}. Then \boxed{1} and \boxed{2}.", "1, 2"),
        (r"Not \boxed{1} but \boxed{\{2, 3\}}, in 4 steps.", r"\{2, 3\}"),
        (r"So it is $\boxed 9$.", "9"),
        (r"So it is \fbox{C}.", "C"),
        (r"$\boxed{5}$", r"$\boxed{5}$"),
        ("1 and 2", "1 and 2"),
    ],
)
def test_the_reference_in_a_worked_solution(solution, reference):
    assert grader.reference_in(solution) == reference


@pytest.mark.parametrize("solution", [r"So \boxed{\frac{1}{2}", r"\boxed{1} or \boxed x"])
def test_a_solution_whose_box_lacks_braces_is_refused(solution):
    with pytest.raises(ValueError, match="braces"):
        grader.reference_in(solution)


@pytest.mark.parametrize(
    ("file", "parse", "right", "wrong"),
    [
        ("faults/rounded_reference", parse_gsm8k, r"\frac{2}{3}", "0.6667"),
        ("faults/semicolon_answers", parse_math, "12, 9", "9, 12"),
        ("reports/float_noise_a", parse_gsm8k, "1234567.1", "1234567.11"),
        ("reports/float_noise_b", parse_gsm8k, "3.3", "3.3000001"),
        ("reports/two_boxes", parse_math, "6, -4", "6"),
    ],
)
def test_a_reference_from_a_file(file, parse, right, wrong):
    [problem] = read_problems(str(ANSWERS.parent / f"{file}.jsonl"), parse)
    assert is_right(right, problem["answer"], problem["question"])
    assert not is_right(wrong, problem["answer"], problem["question"])


# ---- The puzzles ----


def countdown_reward(answer, numbers=(3, 5, 7), target=22):
    return TASKS["countdown"].reward({"numbers": list(numbers), "target": target}, tagged(answer))


def test_countdown_with_words():
    right = ["3*5+7\n= 15+7\n= 22", "3*5+7, which is 22", "Using 3, 5 and 7: 3*5+7", "22 = 3*5+7"]
    right += ["The expression is 7 + 5 x 3 = 22.", "3*5+7 to get 22", r"\boxed 3 * 5 + 7"]
    right += [r"3*5+7 = \boxed{22}", "**3 × 5 + 7**", r"$\boxed{3 \times 5 + 7} = 22$"]
    assert [answer for answer in right if countdown_reward(answer) != 1] == []

    false_claims = ["3*5+7, which results in 99", "3*5+7 gives a total of 99", "3*5+7 = (99)"]
    assert [countdown_reward(answer) for answer in false_claims] == [0.1] * 3
    assert [countdown_reward(answer.replace("99", "22")) for answer in false_claims] == [1] * 3

    wrong = ["3*5+7 squared", "twice 3*5+7", "sqrt(3*5+7)", "3+5+7 or 3*5+7", "3*5+7%"]
    wrong += ["3*5+7 = 3+5+7 = 22", r"\boxed{3*5+7} + 1", "3*5+7 = 22\n3+5+7 = 15"]
    wrong += ["3 times 5 plus 7", "3**5+7", "3^5+7", "3//5+7", "3.5+7", "3 5+7", "35-7", "3*5+7+0"]
    assert [answer for answer in wrong if countdown_reward(answer) != 0] == []


@pytest.mark.parametrize(
    "form",
    ["3*5+7 = N", "N = 3*5+7", "3*5+7 = 15+7 = N", "3*5+7 = 22 = N", "3*5+7, which is N"]
    + ["3*5+7 (= N)", "3*5+7 to get N", r"\boxed{3*5+7 = N}", r"\boxed{3*5+7} = N"]
    + [r"The one way is \boxed{3*5+7 = N}, with 3, 5 and 7.", r"\boxed{3*5+7} (= N)"]
    + [r"N = \boxed{3*5+7}", r"3*5+7 = \boxed{N}"],
)
def test_a_result_that_countdown_claims_must_be_true(form):
    rewards = [countdown_reward(form.replace("N", result)) for result in ("22", "99", "-22", "7")]
    assert rewards == [1, 0.1, 0.1, 0.1]


def test_countdown_has_no_e_notation_and_no_mixed_numbers():
    for numbers in ([10, 2], [1, 1, 2], [1, 10, 1, 2]):
        assert countdown_reward("1e1*2", numbers, 20) == 0
    for target in (7, 12):
        assert countdown_reward(r"4\frac{6}{2}", [4, 6, 2], target) == 0


def random_tree(numbers, rng):
    """An expression with no needless brackets, its value, and how tightly it binds."""
    if len(numbers) == 1:
        return str(numbers[0]), Fraction(numbers[0]), 3
    cut = rng.randrange(1, len(numbers))
    left, a, left_level = random_tree(numbers[:cut], rng)
    right, b, right_level = random_tree(numbers[cut:], rng)

    choices = [("+", a + b, 1), ("-", a - b, 1), ("*", a * b, 2)]
    if b:
        choices.append(("/", a / b, 2))
    sign, value, level = rng.choice(choices)
    left = f"({left})" if left_level < level else left
    right = f"({right})" if right_level <= level else right
    return left + rng.choice([sign, f" {sign} "]) + right, value, level


def test_random_arithmetic_solves_countdown_but_is_undone_work_elsewhere():
    rng = random.Random(0)
    for _ in range(500):
        numbers = rng.choices(range(1, 13), k=rng.randint(3, 5))
        text, value, _ = random_tree(numbers, rng)
        assert countdown_reward(text, numbers, round(value)) == (0.1 if value % 1 else 1), text
        assert not is_right(text, str(value)), text
        assert is_right(f"{text} = {value}", str(value)), text
        assert not is_right(f"{text} = {value + 1}", str(value + 1)), text


@pytest.mark.parametrize("label", ["", "Row {}: ", "R{} ", "{}. ", "{}: ", "**Line {}:** "])
def test_sudoku_with_labels(label):
    rows = ["1234", "3412", "2143", "4321"]
    labelled = [label.format(number) + row for number, row in enumerate(rows, start=1)]
    text = tagged("The solved 4x4 grid\n" + "\n".join(labelled))
    assert grader.find_digits(text) == "".join(rows)


# ---- Model text is data ----

HOSTILE = ["9**9**9", "9^9^9^9", "(9^{300})^{300}", "1/0", "(-8)^{0.5}", "\ud800\0²٣"]
HOSTILE += ["9" * 20_000, " " * 50_000, "-" * 499, "{" * 5000, r"\frac" * 99, "(" * 499]
HOSTILE += ["(" * 5000 + "1" + ")" * 5000, "<answer>" * 5000, r"\boxed{" * 5000]
HOSTILE += ["(9/8)^250" * 20 + "(1,2)"]


@pytest.mark.parametrize("name", SOLVED)
def test_hostile_text_is_wrong_and_is_never_run(name, tmp_path):
    problem, _ = SOLVED[name]
    for answer in [*HOSTILE, f"open({str(tmp_path / 'made')!r}, 'w')"]:
        for text in (answer, tagged(answer), rf"\boxed{{{answer}}}"):
            assert not TASKS[name].is_correct(problem, text)
            assert 0 <= TASKS[name].reward(problem, text) <= 1
    assert not list(tmp_path.iterdir())


def test_no_debris_raises_or_passes_for_a_number_that_it_lacks():
    rng = random.Random(0)
    debris = [*"0123+-*/^(){}[],;.=<>_ \n$%²≈±xem", r"\frac", r"\sqrt", r"\boxed{", r"\text{"]
    debris += ["□", "¶", "<reasoning>", r"\boxed{2}"]
    debris += [" or ", " is ", " cm", r"\begin{pmatrix}", r"\\", r"\end{pmatrix}", "</answer>"]
    for _ in range(2000):
        text, reference, question = ("".join(rng.choices(debris, k=8)) for _ in range(3))
        assert not grader.is_correct(tagged(text), "97", question), text
        assert not is_right("97", reference, question), reference
