"""What the training loop needs to know about a task. tasks.py fills this in four times."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

from spg_support.errors import InputError, RewardError

Problem = dict[str, Any]
Problems = list[Problem]


@dataclass
class Splits:
    train: Problems
    validation: Problems
    test: Problems
    preamble: str = ""  # goes before every prompt
    notes: list[str] = field(default_factory=list)  # lines to show the user


# Takes the user's training file or "", their test file or "", and whether the run trains.
Loader = Callable[[str, str, bool], Splits]


@dataclass(frozen=True)
class Asking:
    """How a task's problems are typed after --ask."""

    example: str
    read: Callable[[str], Problem]  # raises a ValueError that says what it expects
    can_check: bool = False  # whether `is_correct` works without a reference answer
    has_preamble: bool = True  # if not, asking needs none of the task's data


# A teacher answers a problem, for the tiny model's warm start to imitate.
Teacher = Callable[[Problem, Random], str]


@dataclass(frozen=True)
class Teachers:
    """A `demonstrate` that offers --teacher a choice. Called as it is, it asks the first.

    A teacher is made from the training problems, so that it need know nothing beyond them.
    """

    makers: dict[str, Callable[[Problems], Teacher]]

    def named(self, name: str, problems: Problems) -> Teacher:
        name = name or next(iter(self.makers))
        if name not in self.makers:
            raise InputError(f"--teacher must be {' or '.join(self.makers)}, not {name!r}")
        return self.makers[name](problems)

    def __call__(self, problem: Problem, rng: Random) -> str:
        teacher = self.named("", [problem])
        return teacher(problem, rng)


def no_figures(problems: Problems, texts: list[str]) -> dict[str, float]:
    return {}


@dataclass(frozen=True)
class Task:
    name: str
    load: Loader
    prompt: Callable[[Problem], str]  # the user's message, before the chat template
    reward: Callable[[Problem, str], float]
    is_correct: Callable[[Problem, str], bool]
    defaults: dict[str, Any] = field(default_factory=dict)  # settings that differ for this task
    figures: Callable[[Problems, list[str]], dict[str, float]] = no_figures  # beside accuracy

    # The rest is for the tiny model: an answer that its warm start imitates, and replacements
    # for three of the fields above.
    demonstrate: Teacher | None = None
    tiny_prompt: Callable[[Problem], str] | None = None
    tiny_load: Loader | None = None
    tiny_defaults: dict[str, Any] = field(default_factory=dict)

    asking: Asking | None = field(default=None, kw_only=True)  # without it, --ask takes JSON

    def for_tiny(self) -> "Task":
        """This task as the tiny model meets it."""
        return replace(
            self,
            prompt=self.tiny_prompt or self.prompt,
            load=self.tiny_load or self.load,
            defaults=self.tiny_defaults or self.defaults,
        )

    def with_preamble(self, preamble: str) -> "Task":
        """This task, with a text such as worked examples before every prompt."""
        return replace(self, prompt=lambda problem: preamble + self.prompt(problem))

    def teacher(self, name: str, problems: Problems) -> Teacher:
        """Who teaches the warm start on these problems. The name counts only given a choice."""
        assert self.demonstrate is not None
        if isinstance(self.demonstrate, Teachers):
            return self.demonstrate.named(name, problems)
        return self.demonstrate

    def checked_reward(self, problem: Problem, text: str) -> float:
        """The reward, for certain a finite number: one NaN would spoil its whole group."""
        try:
            reward = self.reward(problem, text)
        except Exception as error:
            raise RewardError(self.blame(problem, repr(error))) from error

        try:
            is_finite = math.isfinite(reward)
        except TypeError:
            is_finite = False
        if not is_finite:
            raise InputError(self.blame(problem, f"{reward!r:.60} is not a finite number"))
        return float(reward)

    def blame(self, problem: Problem, fault: str) -> str:
        return f"the {self.name} reward failed on {problem!r:.200}: {fault}"

    def grade(self, problem: Problem, text: str) -> tuple[float, bool]:
        """The reward and the verdict. We ask back to back, so that any cache serves both."""
        return self.checked_reward(problem, text), bool(self.is_correct(problem, text))

    def score(self, problems: Problems, texts: list[str], verdicts: list[bool]) -> dict[str, Any]:
        """The accuracy with its 95% interval, and the task's own figures."""
        right = sum(verdicts)
        n = len(verdicts)
        score = {"accuracy": right / max(n, 1), "n": n, "interval": wilson_interval(right, n)}
        return score | self.figures(problems, texts)


def wilson_interval(right: int, n: int) -> list[float]:
    """A 95% interval for a share. Unlike the usual one, it keeps its width at 0% and 100%."""
    z = 1.96
    centre = right + z**2 / 2
    spread = z * math.sqrt(right * (n - right) / max(n, 1) + z**2 / 4)
    lowest = (centre - spread) / (n + z**2)
    highest = (centre + spread) / (n + z**2)
    return [max(0.0, lowest), min(1.0, highest)]
