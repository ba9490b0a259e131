"""Show the method at work: one group with its masked copies, and a completion being denoised.

Nothing here is staged. We watch what goes into the model while the real work is done.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from spg_support.console import say
from spg_support.pictures import Panel, Pieces, draw, is_sudoku, legend
from spg_support.task import Problem

if TYPE_CHECKING:
    from spg import Completion, Loss, LossValue, Model, Rollout, Trainer, Update

MOST_COPIES = 4  # that are shown of one completion
MOST_STEPS = 7  # that are shown of one denoising


@contextmanager
def recording(model: Any, length: int) -> Iterator[list[list[int]]]:
    """Collect the completions, masks and all, in every row that the model reads meanwhile."""
    rows: list[list[int]] = []

    def note(_: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs:
            rows.extend(inputs[0][:, -length:].tolist())

    with model.register_forward_pre_hook(note):
        yield rows


def pieces_of(trainer: Trainer, tokens: list[int]) -> Pieces:
    mask_id = trainer.model.mask_id
    return [None if token == mask_id else trainer.tokenizer.decode([token]) for token in tokens]


# ---- One group ----


@dataclass
class Scoring:
    """How the loss saw one completion."""

    copies: list[list[int]]
    elbo: float
    eubo: float


class WatchedLoss:
    """A loss that also notes, in each round's first update, the masked copies and their bounds."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss
        self.scorings: dict[tuple[int, int], Scoring] = {}  # by round and completion's index

    def __call__(self, model: Model, batch: list[Completion], update: Update) -> LossValue:
        if update.number > 0:
            return self.loss(model, batch, update)
        with recording(model, update.settings.gen_length) as rows:
            loss, figures = self.loss(model, batch, update)

        # We can follow a loss that works as SPG's does: m rows for each completion with A != 0.
        m = update.settings.copies
        scored = [completion for completion in batch if completion.advantage != 0]
        has_bounds = all(len(figures.get(name, ())) == len(scored) for name in ("elbo", "eubo"))
        if has_bounds and len(rows) == m * len(scored):
            for j, completion in enumerate(scored):
                copies = [row[: len(completion.tokens)] for row in rows[j * m : (j + 1) * m]]
                scoring = Scoring(copies, figures["elbo"][j].item(), figures["eubo"][j].item())
                self.scorings[update.round, completion.index] = scoring
        return loss, figures


def show_group_once(trainer: Trainer, round: int) -> None:
    """If the loss is being watched, show the round's first group with signal, and stop that."""
    watched = trainer.loss
    if not isinstance(watched, WatchedLoss):
        return

    g = trainer.settings.group_size
    for start in range(0, len(trainer.rollouts), g):
        group = trainer.rollouts[start : start + g]
        if any(rollout.advantage != 0 for rollout in group):
            show_group(trainer, group, round, watched)
            trainer.loss = watched.loss
            return


def show_group(trainer: Trainer, group: list[Rollout], round: int, watched: WatchedLoss) -> None:
    problem = group[0].problem
    say(f"\nOne group of round {round}, with rewards R and advantages A ({legend(problem)}):")
    panels = []
    for number, rollout in enumerate(group[:16], start=1):
        pieces = pieces_of(trainer, rollout.tokens)
        notes = (f"R {rollout.reward:5.2f}", f"A {rollout.advantage:+.2f}")
        panels.append(Panel(f"no. {number}", pieces, pieces, notes))
    say(draw(problem, panels, with_problem=True))

    best = max(group[:16], key=lambda rollout: rollout.advantage)
    worst = min(group[:16], key=lambda rollout: rollout.advantage)
    if (round, best.index) in watched.scorings and (round, worst.index) in watched.scorings:
        show_copies(trainer, group, best, worst, round, watched)
    say("")


def show_copies(
    trainer: Trainer,
    group: list[Rollout],
    best: Rollout,
    worst: Rollout,
    round: int,
    watched: WatchedLoss,
) -> None:
    omega = trainer.settings.omega
    fates = [
        (best, "good", "raise the ELBO"),
        (worst, "bad", f"lower {omega:g} EUBO + {1 - omega:g} ELBO"),
    ]

    panels = []
    verdicts = []
    for rollout, quality, fate in fates:
        number = rollout.index - group[0].index + 1
        scoring = watched.scorings[round, rollout.index]
        finished = pieces_of(trainer, rollout.tokens)
        for copy in scoring.copies[:MOST_COPIES]:
            panels.append(Panel(f"no. {number}", pieces_of(trainer, copy), finished))
        bounds = f"ELBO {scoring.elbo:.2f}, EUBO {scoring.eubo:.2f}"
        verdicts.append(f"No. {number} is {quality}. Per token: {bounds}. We {fate}.")

    say("Masked copies of the best and the worst, from which their bounds are estimated:")
    say(draw(group[0].problem, panels))
    say("\n".join(verdicts))


# ---- One denoising ----


@dataclass
class Denoising:
    steps: list[Pieces]  # the completion at the start, and after each step
    text: str


def denoise(trainer: Trainer, problem: Problem) -> Denoising:
    """Answer one problem as a test does, and keep every step."""
    length = trainer.settings.gen_length
    prompt = trainer.encode(trainer.task.prompt(problem))
    with recording(trainer.model, length) as rows:
        ((_, tokens, text),) = trainer.complete([prompt], [0], greedy=True)

    # Only the valid tokens are shown, so steps that reveal none of them are left out.
    states = dict.fromkeys(tuple(row[: len(tokens)]) for row in [*rows, tokens])
    return Denoising([pieces_of(trainer, list(state)) for state in states], text)


def show_denoising(problem: Problem, steps: list[Pieces], most: int = MOST_STEPS) -> None:
    """Draw up to `most` of the steps, evenly spread and ending on the last."""
    last = len(steps) - 1
    count = min(most, last)
    numbers = [last * (i + 1) // count for i in range(count)]
    panels = [Panel(f"step {number}", steps[number], steps[last]) for number in numbers]
    say(draw(problem, panels, with_problem=is_sudoku(problem)))


def show_change(problem: Problem, before: list[Pieces] | None, after: list[Pieces] | None) -> None:
    """Show how one problem is answered, before and after training."""
    if after is None:
        return
    say(f"\nThe first test problem, step by step ({legend(problem)}):")
    if not is_sudoku(problem):
        say(draw(problem, [], with_problem=True))

    most = MOST_STEPS if is_sudoku(problem) else 4
    if before:
        say("Before training")
        show_denoising(problem, before, most)
        say("After training")
    show_denoising(problem, after, most)
