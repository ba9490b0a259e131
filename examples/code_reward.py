"""The coding task's reward: find the program in an answer, and run the problem's tests on it.

A problem is a published row, in one of two forms:

    HumanEval   prompt (a function to finish), entry_point (its name), test (defines `check`)
    MBPP        text (what to write), test_list (asserts), and perhaps test_setup_code
"""

import ast
import re
import textwrap
from functools import lru_cache

from examples import sandbox
from tasks import Problem

FORMAT_BONUS = 0.25


def is_humaneval(problem: Problem) -> bool:
    return "entry_point" in problem


def shown_test(problem: Problem) -> str:
    """The test that the prompt gives away: MBPP's first, provided that another stays hidden."""
    if is_humaneval(problem) or len(problem["test_list"]) < 2:
        return ""
    return problem["test_list"][0]


def reward(problem: Problem, text: str, seconds: int = sandbox.SECONDS) -> float:
    """A bonus for any program in a fence, plus the share of tests passed.

    So every right answer gets the maximum.
    """
    tests = tests_of(problem)
    code = find_program(text, tests)
    if not code:
        return 0.0

    program = whole_program(problem, code)
    has_passed = run_once(program, tuple(tests), seconds)

    # To pass only the test that the prompt shows, it is enough to copy its result.
    if shown_test(problem) and not any(has_passed[1:]):
        return FORMAT_BONUS
    return FORMAT_BONUS + sum(has_passed) / len(tests)


# The trainer asks for the reward and then the verdict, and a group may repeat a program.
@lru_cache(maxsize=1024)
def run_once(program: tuple[str, ...], tests: tuple[str, ...], seconds: int) -> list[bool]:
    return sandbox.run(program, tests, seconds)


# ---- The program ----

FENCE = re.compile(
    r"```[ \t]*(\w*)[ \t\r]*\n"  # the opening line, which may name a language
    r"(.*?)"  # the code
    r"(?:^[ \t]*```|```\s*$|</answer>|\Z)",  # the closing marks, or failing those the answer's end
    re.DOTALL | re.MULTILINE,
)
PYTHON_LABELS = ("", "py", "python", "python3")
END = re.compile(r"<\|endoftext\|>|<\|eot_id\|>")  # Nothing counts once the model says it is done.


def find_program(text: str, tests: list[str]) -> str:
    """The last Python fence, closed or not, that defines a function which the tests name.

    Failing that, the last Python fence, or "" if there is none.
    """
    # Look inside the answer's tags first, since the reasoning may hold drafts.
    text = END.split(text)[0]
    answer = text.rpartition("<answer>")[2]
    fences = FENCE.findall(answer) or FENCE.findall(text)
    programs = [code for language, code in fences if language.lower() in PYTHON_LABELS]
    if not programs:
        return ""

    # The very last fence may only show how to call the function.
    tested_names = set(re.findall(r"\w+", " ".join(tests)))
    for code in reversed(programs):
        defined_names = re.findall(r"\bdef (\w+)", code)
        if tested_names.intersection(defined_names):
            return code.rstrip()
    return programs[-1].rstrip()


def whole_program(problem: Problem, code: str) -> tuple[str, ...]:
    """The model's code with what the problem supplies, as pieces to run in order."""
    if not is_humaneval(problem):
        # The setup comes second, since it may use the program's classes.
        setup = problem.get("test_setup_code") or ""
        return textwrap.dedent(code), setup

    # An answer may give only the body of the prompt's function.
    is_indented = code.lstrip("\r\n")[0].isspace()
    has_signature = f"def {problem['entry_point']}(" in code
    if is_indented and not has_signature:
        return (f"{problem['prompt']}\n{code}",)

    # The prompt has imports and helpers, which an answer need not repeat.
    return problem["prompt"], textwrap.dedent(code)


# ---- The tests ----

# An object that says it equals everything would pass every test. Only such an object equals `...`.
GUARD = ast.parse("lambda value: 1 / 0 if (value == ...) is True else value", mode="eval").body


def tests_of(problem: Problem) -> list[str]:
    """The problem's tests, each as source code that raises an exception if it fails."""
    tests = humaneval_tests(problem) if is_humaneval(problem) else problem["test_list"]
    return [guarded(test) for test in tests]


def humaneval_tests(problem: Problem) -> list[str]:
    """HumanEval has one function, `check`. Make a copy of it for each of its independent parts."""
    tree = ast.parse(problem["test"])
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    checks = [function for function in functions if function.name == "check"]

    tests = []
    for check in checks:
        check.name = "_check"  # The program may have a helper named `check`.
        for part in independent_parts(check.body):
            check.body = part
            tests.append(f"{ast.unparse(tree)}\n_check({problem['entry_point']})")
    return tests


def independent_parts(body: list[ast.stmt]) -> list[list[ast.stmt]]:
    """If a function holds only asserts, each can run alone. Otherwise it must run whole."""
    # An `assert True` would be a free mark.
    lines = [line for line in body if not re.match(r"assert True(,|$)", ast.unparse(line))]

    if all(isinstance(line, ast.Assert) for line in lines):
        return [[line] for line in lines]
    return [lines]


def guarded(test: str) -> str:
    """Pass each result that a test compares through GUARD: f(2) == 4 becomes GUARD(f(2)) == 4."""
    tree = ast.parse(test.strip())

    # List them first, since each GUARD that goes in holds a comparison of its own.
    comparisons = [node for node in ast.walk(tree) if isinstance(node, ast.Compare)]
    for comparison in comparisons:
        comparison.left = guarded_if_call(comparison.left)
        comparison.comparators = [guarded_if_call(side) for side in comparison.comparators]
    return ast.unparse(tree)


def guarded_if_call(side: ast.expr) -> ast.expr:
    if isinstance(side, ast.Call):
        return ast.Call(func=GUARD, args=[side], keywords=[])
    return side
