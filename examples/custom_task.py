"""A task of your own, in one file: name the commonest digit. It gets all of spg.py's flags, checkpoints and ranks.

python -m examples.custom_task                                    # the tiny model, without a GPU
python -m examples.custom_task --model GSAI-ML/LLaDA-8B-Instruct
"""

from random import Random
from statistics import multimode

import spg
from tasks import Problem, Task, find_answer, get, loader


def problems(count: int) -> list[Problem]:
    """Seven shuffled digits from 1 to 5, of which at least four are the same."""
    rng = Random(count)
    draws = (4 * [rng.choice("12345")] + rng.choices("12345", k=3) for _ in range(count))
    return [{"digits": "".join(rng.sample(digits, 7))} for digits in draws]


def reward(problem: Problem, text: str) -> float:
    return float(find_answer(text) in multimode(problem["digits"]))


TASK = Task(
    "commonest",
    # The last argument reads a row of --train-data or --eval-data. The loader keeps test problems out of training.
    load=loader(lambda: problems(5000), lambda: problems(256), lambda row: {"digits": get(row, "digits")}),
    prompt=lambda problem: f"Which digit is commonest in {problem['digits']}? Put it inside <answer></answer> tags.",
    reward=reward,
    is_correct=lambda problem, text: reward(problem, text) == 1,
    defaults={"gen_length": 32, "rounds": 100},
    # The rest is for the tiny model. Its warm start shows only the format: the digit in it ignores the problem.
    tiny_prompt=lambda problem: problem["digits"],
    demonstrate=lambda problem, rng: f"<answer>{rng.choice('12345')}</answer>",
    tiny_defaults={"warm_steps": 100, "rounds": 150, "prompts": 24, "gen_length": 4, "denoise_steps": 1, "lr": 3e-4},
)

if __name__ == "__main__":
    spg.train(TASK)
