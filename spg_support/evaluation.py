"""Testing a model: each rank answers and grades its share of the problems."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from spg_support import console, ranks
from spg_support.task import Problem

if TYPE_CHECKING:
    from spg import Trainer


@dataclass
class Answer:
    text: str
    reward: float
    is_correct: bool


NO_ANSWER = Answer("", 0.0, False)  # what a prompt that is too long for the model gets


def answer_and_score(
    trainer: Trainer, problems: list[Problem], label: str
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the score, and a row of generations.jsonl for each problem."""
    answered = dict(ranks.gather(answer_my_share(trainer, problems, label)))
    answers = [answered.get(number, NO_ANSWER) for number in range(len(problems))]

    texts = [answer.text for answer in answers]
    verdicts = [answer.is_correct for answer in answers]
    score = trainer.task.score(problems, texts, verdicts)
    score["reward"] = fmean(answer.reward for answer in answers)
    score["too_long"] = len(problems) - len(answered)

    rows = [
        {
            "problem": problem,
            "completion": answer.text,
            "correct": answer.is_correct,
            "reward": answer.reward,
        }
        for problem, answer in zip(problems, answers)
    ]
    return score, rows


def answer_my_share(
    trainer: Trainer, problems: list[Problem], label: str
) -> list[tuple[int, Answer]]:
    """Answer this rank's problems, each under its number in the whole list."""
    task = trainer.task
    numbers = [n for n in ranks.my_share(len(problems)) if trainer.fits(problems[n])]
    prompts = [trainer.encode(task.prompt(problems[number])) for number in numbers]

    # Greedy answers need seeds only for --random-order. A problem's number serves.
    completions = trainer.complete(prompts, numbers, greedy=True)

    answers = []
    for place, _, text in console.progress(completions, label, total=len(numbers), leave=False):
        number = numbers[place]
        reward, is_correct = task.grade(problems[number], text)
        answers.append((number, Answer(text, reward, is_correct)))
    return answers
