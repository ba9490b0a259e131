"""A task of your own, in one file: sort five digits. It gets all of spg.py's flags, checkpoints and ranks.

python -m examples.custom_task                                    # the tiny model, without a GPU
python -m examples.custom_task --model GSAI-ML/LLaDA-8B-Instruct
"""

from random import Random

import spg
from tasks import Problem, Task, find_answer, loader


def problems(count: int) -> list[Problem]:
    rng = Random(count)
    return [{"digits": "".join(rng.choices("123456", k=5))} for _ in range(count)]


def reward(problem: Problem, text: str) -> float:
    """The share of places that are right. Partial credit gives a weak model something to climb."""
    answer, wanted = "".join(find_answer(text).split()), sorted(problem["digits"])
    return sum(a == b for a, b in zip(answer, wanted)) / max(len(answer), len(wanted))


TASK = Task(
    "sort",
    # The last argument reads a row of --train-data or --eval-data. The loader keeps test problems out of training.
    load=loader(lambda: problems(5000), lambda: problems(256), lambda row: {"digits": str(row["digits"])}),
    prompt=lambda problem: f"Sort the digits of {problem['digits']}, smallest first, inside <answer></answer> tags.",
    reward=reward,
    is_correct=lambda problem, text: reward(problem, text) == 1,
    defaults={"gen_length": 32, "rounds": 100},
    # The rest is for the tiny model. Its warm start shows the format, with digits that ignore the problem.
    tiny_prompt=lambda problem: problem["digits"],
    demonstrate=lambda problem, rng: f"<answer>{''.join(rng.choices('123456', k=5))}</answer>",
    tiny_defaults={
        "warm_steps": 100,
        "rounds": 200,
        "prompts": 16,
        "denoise_steps": 2,
        "lr": 1e-3,
        "lr_half_life": 100,
    },
)

if __name__ == "__main__":
    spg.train(TASK)
