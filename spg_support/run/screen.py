"""What a run shows: its plan, its test scores, one group with its masked copies, and a denoising.

Nothing here is staged. We watch what goes into the model while the real work is done.
"""

import importlib.metadata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from spg import RANKS, Rollout, Settings, Trainer, cut_to_fit, in_groups, steps_per_block
from spg_support.console import say
from spg_support.run.panels import Panel, Pieces, draw, is_sudoku, legend
from spg_support.task import Problem, Splits

PACKAGES = ("torch", "transformers", "safetensors")  # whose versions a run records
MOST_COPIES = 4  # that are shown of one completion
MOST_STEPS = 7  # that are shown of one denoising


# ---- The plan and the scores ----


def announce(trainer: Trainer, data: Splits, usable: int) -> dict[str, Any]:
    """Say what is about to run, and on what. Returns the same for the summary.

    `usable` counts the training problems whose prompts fit the model.
    """
    weight = next(trainer.model.parameters())
    device = torch.cuda.get_device_name(weight.device) if weight.is_cuda else "cpu"
    trained = sum(p.numel() for p in trainer.weights.values())
    say(f"{trained:,} weights to train on {RANKS} x {device}, in {weight.dtype}")

    sizes = f"{usable} training, {len(data.validation)} validation, {len(data.test)} test problems"
    task: Any = trainer.task
    say(f"{task.name}: {sizes}")
    say(describe_plan(trainer.settings))

    for note in data.notes:
        say(note)
    too_long = len(data.train) - usable
    if too_long:
        say(f"Skipping {too_long} training prompt(s) too long for the model.")
    if not data.validation and not trainer.settings.eval_only:
        say("Warning: there is no validation set, so the run will keep its last weights.")

    return {
        "settings": asdict(trainer.settings),
        "device": device,
        "ranks": RANKS,
        "dtype": str(weight.dtype),
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
    }


def describe_plan(s: Settings) -> str:
    work = f"{s.rounds} rounds of {s.prompts} prompts x {s.group_size} completions"
    if s.eval_only:
        work = "Test only"

    blocks = f"{s.gen_length // s.block_length} block(s) of {s.block_length} tokens"
    steps = steps_per_block(s.gen_length, s.denoise_steps, s.block_length)
    test_steps = steps_per_block(s.gen_length, s.eval_steps, s.block_length)
    return f"{work}; {blocks}, with {steps} step(s) each ({test_steps} in tests)"


def show_test(when: str, score: dict[str, Any]) -> None:
    lowest, highest = score["interval"]
    line = f"Test {when}: {score['accuracy']:.1%} of {score['n']} correct"
    line += f" (95% interval {lowest:.1%} to {highest:.1%})"
    for name, value in score.items():
        if value and name not in ("accuracy", "n", "interval"):
            line += f", {name} {value:.3g}"
    say(line)


# ---- Watching the model ----


@contextmanager
def recording(model: Any, length: int, is_training: bool = False) -> Iterator[list[list[int]]]:
    """Collect the completions, masks and all, that the model reads in sampling, or in training."""
    rows: list[list[int]] = []

    def note(_: Any, inputs: tuple[Tensor, ...]) -> None:
        if inputs and torch.is_grad_enabled() == is_training:
            rows.extend(inputs[0][:, -length:].tolist())

    with model.register_forward_pre_hook(note):
        yield rows


def pieces_of(trainer: Trainer, tokens: list[int]) -> Pieces:
    """Each token's text. Its neighbour may decide whether a space goes before it, as in BERT."""
    decode = trainer.tokenizer.decode
    pieces: Pieces = []
    for i, token in enumerate(tokens):
        previous = tokens[max(i - 1, 0) : i]
        before = decode(previous)
        both = decode([*previous, token])
        pieces.append(both.removeprefix(before) if both.startswith(before) else decode([token]))
    return pieces


def with_masks(trainer: Trainer, finished: Pieces, copy: Sequence[int]) -> Pieces:
    mask_id = trainer.model.mask_id
    return [None if token == mask_id else piece for piece, token in zip(finished, copy)]


# ---- One group ----


@dataclass
class Scoring:
    """How the loss saw one completion."""

    copies: list[list[int]]
    elbo: float
    eubo: float


def scorings_of(trainer: Trainer, rows: list[list[int]]) -> dict[int, Scoring]:
    """By a rollout's index, how the round's first update scored it. The updates read these rows."""
    s = trainer.settings
    rollouts: list = trainer.rollouts
    scored = [r for part in cut_to_fit(rollouts, s) for r in part if r.advantage != 0]
    elbos = [value for name, values in trainer.figures[0] if name == "elbo" for value in values]
    eubos = [value for name, values in trainer.figures[0] if name == "eubo" for value in values]

    # We can follow a loss that works as SPG's does: m rows for each completion with A != 0.
    if len(rows) != s.updates * s.copies * len(scored):
        return {}
    scorings = {}
    for rollout, copies, elbo, eubo in zip(scored, in_groups(rows, s.copies), elbos, eubos):
        valid = [copy[: len(rollout.tokens)] for copy in copies]
        scorings[rollout.index] = Scoring(valid, elbo, eubo)
    return scorings


def show_first_signal(trainer: Trainer, round: int, rows: list[list[int]]) -> bool:
    """Show the round's first group with signal. Returns whether it had one."""
    for group in in_groups(trainer.rollouts, trainer.settings.group_size):
        if any(rollout.advantage != 0 for rollout in group):
            show_group(trainer, group, round, scorings_of(trainer, rows))
            return True
    return False


def show_group(
    trainer: Trainer, group: list[Rollout], round: int, scorings: dict[int, Scoring]
) -> None:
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
    if best.index in scorings and worst.index in scorings:
        show_copies(trainer, group, best, worst, scorings)
    say("")


def show_copies(
    trainer: Trainer,
    group: list[Rollout],
    best: Rollout,
    worst: Rollout,
    scorings: dict[int, Scoring],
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
        scoring = scorings[rollout.index]
        finished = pieces_of(trainer, rollout.tokens)
        for copy in scoring.copies[:MOST_COPIES]:
            panels.append(Panel(f"no. {number}", with_masks(trainer, finished, copy), finished))
        bounds = f"ELBO {scoring.elbo:.2f}, EUBO {scoring.eubo:.2f}"
        verdicts.append(f"No. {number} is {quality}. Per token: {bounds}. We {fate}.")
        if scoring.eubo < scoring.elbo:
            verdicts.append("  Its EUBO is lower: a noisy estimate, and without its constant.")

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
    finished = pieces_of(trainer, tokens)
    return Denoising([with_masks(trainer, finished, state) for state in states], text)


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
