"""--ask: answer one problem of the user's, showing the denoising steps. It writes no file."""

import json
import shlex
from typing import Any

from spg import Trainer
from spg_support.console import excerpt, say
from spg_support.errors import InputError
from spg_support.run import screen
from spg_support.run.panels import legend
from spg_support.task import Problem, Task


def read_problem(task: Task, text: str) -> Problem:
    """A task says how its problems are typed. If it does not, they are typed as JSON."""
    if not text.strip():
        raise InputError("--ask is blank")
    try:
        text.encode()  # A shell can pass bytes that are no text, which a tokenizer cannot take.
        problem = task.asking.read(text) if task.asking else json.loads(text)
        task.prompt(problem)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        if task.asking:
            advice = f"{error}, as in --ask {shlex.quote(task.asking.example)}"
        else:
            advice = f"give a {task.name} problem as a JSON object with its fields ({error!r:.100})"
        raise InputError(f"--ask {text!r:.60}: {advice}") from error
    return problem


def answer(trainer: Trainer) -> dict[str, Any]:
    """Show the answer to --ask. Returns it with the problem, its steps, and any verdict."""
    task: Any = trainer.task
    problem = read_problem(task, trainer.settings.ask)
    if not trainer.fits(problem):
        raise InputError("--ask is too long: it leaves the model no room for its answer")

    denoising = screen.denoise(trainer, problem)
    say(f"\nThe model's steps ({legend(problem)}):")
    screen.show_denoising(problem, denoising.steps, most=23)
    say("\nIts answer:")
    for line in denoising.text.split("\n"):
        say(f"  {excerpt(line, most=10_000)}")

    is_correct = None
    if task.asking and task.asking.can_check:
        is_correct = bool(task.is_correct(problem, denoising.text))
        say("That is correct." if is_correct else "That is wrong.")
    return {
        "problem": problem,
        "completion": denoising.text,
        "correct": is_correct,
        "steps": denoising.steps,
    }
