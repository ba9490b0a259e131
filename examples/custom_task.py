"""A task of your own, in one file: name the commonest digit.

    python -m examples.custom_task      # the tiny model, without a GPU
    python -m examples.custom_task --model GSAI-ML/LLaDA-8B-Instruct

It gets all of spg.py's flags, checkpoints and ranks.
"""

from random import Random
from statistics import multimode
from typing import Any

import spg
from tasks import Problem, Task, find_answer, get, loader

DIGITS = "12345"


def problems(count: int) -> list[Problem]:
    rng = Random(count)
    return [random_problem(rng) for _ in range(count)]


def random_problem(rng: Random) -> Problem:
    """Seven shuffled digits from 1 to 5, of which at least four are the same."""
    commonest = rng.choice(DIGITS)
    others = rng.choices(DIGITS, k=3)
    shuffled = rng.sample([commonest] * 4 + others, k=7)
    return {"digits": "".join(shuffled)}


def parse(row: dict[str, Any]) -> Problem:
    """Read a row of --train-data or --eval-data."""
    return {"digits": get(row, "digits")}


def prompt(problem: Problem) -> str:
    digits = problem["digits"]
    return f"Which digit is commonest in {digits}? Put it inside <answer></answer> tags."


def is_correct(problem: Problem, text: str) -> bool:
    return find_answer(text) in multimode(problem["digits"])


def reward(problem: Problem, text: str) -> float:
    return 1.0 if is_correct(problem, text) else 0.0


def demonstrate(problem: Problem, rng: Random) -> str:
    """The tiny model's warm start shows only the format: the digit in it ignores the problem."""
    return f"<answer>{rng.choice(DIGITS)}</answer>"


TASK = Task(
    name="commonest",
    # The loader keeps test problems out of training.
    load=loader(train=lambda: problems(5000), test=lambda: problems(256), parse=parse),
    prompt=prompt,
    reward=reward,
    is_correct=is_correct,
    defaults={"gen_length": 32, "rounds": 100},
    # The rest is for the tiny model.
    demonstrate=demonstrate,
    tiny_prompt=lambda problem: problem["digits"],
    tiny_defaults={
        "warm_steps": 100,
        "rounds": 150,
        "prompts": 24,
        "gen_length": 4,
        "denoise_steps": 1,
        "lr": 3e-4,
    },
)

if __name__ == "__main__":
    spg.train(TASK)
