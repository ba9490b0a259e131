"""What a run shows: its plan and scores, one group with its masked copies, and an answer's steps.

Nothing here is staged. We watch what goes into the model while the real work is done.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, cast

from torch import nn
from tqdm import tqdm

from spg_support.grader import find_digits
from spg_support.grids import BLANK, solutions
from spg_support.ranks import RANK

if TYPE_CHECKING:
    from spg import Completion, Loss, LossValue, Model, Settings, Trainer, Update
    from spg_support.run import Run
    from tasks import Task

Pieces = list[str | None]  # a completion: the text of each token, or None where it is masked


def say(text: str) -> None:
    """Print a line on the first rank. Characters that the terminal lacks become question marks."""
    if RANK == 0:
        encoding = sys.stdout.encoding or "utf-8"
        with tqdm.external_write_mode():  # Take any bar off the screen meanwhile.
            print(text.encode(encoding, "replace").decode(encoding), flush=True)


def excerpt(text: str, most: int = 400) -> str:
    """Model text made safe to print: one line, control characters spelt out, any excess cut."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if len(line) <= most:
        return line
    half = most // 2
    return f"{line[:half]} [...] {line[-half:]}"


# ---- The plan and the results ----


def announce(run: Run, usable: int) -> None:
    """`usable` counts the training problems whose prompts fit the model."""
    s = run.s
    data = run.data
    about = run.about()
    trained = sum(weight.numel() for weight in run.trainer.weights.values())
    model = "The tiny model" if s.tiny else s.model or "Your model"
    hardware = f"{about['ranks']} x {about['device']}, in {about['dtype']}"
    say(f"{model}: {trained:,} weights to train on {hardware}")

    sizes = f"{usable} training, {len(data.validation)} validation, {len(data.test)} test problems"
    say(f"{about['task']}: {sizes}")
    for note in data.notes:
        say(excerpt(note))
    if usable < len(data.train):
        say(f"Skipping {len(data.train) - usable} training prompt(s) too long for the model.")
    if s.resume:
        say(f"The run goes back to {run.state.moment()}, when it was last saved.")


def plan(s: Settings, steps_per_block: Callable[[int, int, int], int]) -> None:
    work = f"{s.rounds} rounds of {s.prompts} prompts x {s.group_size} completions"
    blocks = f"{s.gen_length // s.block_length} block(s) of {s.block_length} tokens"
    in_rollouts = steps_per_block(s.gen_length, s.steps(is_test=False), s.block_length)
    in_tests = steps_per_block(s.gen_length, s.steps(is_test=True), s.block_length)
    steps = f"with {in_rollouts} step(s) each ({in_tests} in tests)"
    say(f"{'Test only' if s.eval_only else work}; {blocks}, {steps}")
    if not s.tiny:
        say(f"Batches: --batch-tokens {s.batch_tokens} --rollout-tokens {s.rollout_tokens}")


def score(when: str, score: dict[str, Any]) -> None:
    lowest, highest = score["interval"]
    line = f"Test {when}: {score['accuracy']:.1%} of {score['n']} correct"
    line += f" (95% interval {lowest:.1%} to {highest:.1%})"
    for name, value in score.items():
        if value and name not in ("accuracy", "n", "interval"):
            line += f", {name} {value:.3g}"
    say(line)


def outcome(summary: dict[str, Any], was_validated: bool) -> None:
    if not summary["has_stepped"]:
        say("Warning: this run learnt nothing, since no update had a gradient. Try --check.")
    elif not was_validated:
        say("Keeping the last weights, since there is no validation set.")
    elif summary["best_round"]:
        say(f"Keeping the weights of round {summary['best_round']}, which did best on validation.")
    else:
        say("No round beat the start on validation, so we keep the starting weights.")
        say("The last ones are in the checkpoint, for --from-run with --last.")


def next_steps(summary: dict[str, Any]) -> None:
    """After training, offer commands to paste."""
    if "best_round" not in summary:
        return
    flag_count = len(sys.argv) - 1
    program = sys.orig_argv[: len(sys.orig_argv) - flag_count]
    command = shlex.join([*program, "--from-run", summary["settings"]["out"]])
    if summary["settings"]["tiny"]:
        say(f"To try an idea from the same start, add its flags to: {command} --first --rounds 40")
    say(f"To ask the model: {command} --ask PROBLEM")


# ---- Drawing completions: Sudokus as grids, and others as text ----

PANEL_WIDTH = 10
PANELS_IN_A_ROW = 8  # so that they fit in 80 columns
TEXT_MASK = "░"  # A model may well write a # of its own.
NEXT_DIGIT = str.maketrans("0123456789", "1234567890")


@dataclass
class Panel:
    """One completion, and the words that go with it."""

    label: str
    pieces: Pieces
    finished: Pieces  # the same completion with no masks
    notes: tuple[str, ...] = ()


def is_sudoku(problem: dict) -> bool:
    return "solution" in problem and bool(re.fullmatch("[0-4]{16}", str(problem.get("puzzle"))))


def legend(problem: dict) -> str:
    return "# is a mask, * a wrong cell" if is_sudoku(problem) else f"{TEXT_MASK} is a mask"


def in_rows(cells: list[str]) -> list[str]:
    return ["".join(cells[start : start + 4]) for start in range(0, 16, 4)]


def grid_lines(problem: dict, panel: Panel) -> list[str]:
    """The answer's 16 cells in four rows, with a star on each wrong one."""
    pieces = [str(piece) for piece in panel.finished]
    answer = find_digits("".join(pieces))
    if len(answer) != 16:
        return [f"{len(answer)} digits", "", "", ""]

    # A user's puzzle may have several solutions, and any of them is right.
    solution = answer if answer in solutions(problem["puzzle"]) else problem["solution"]
    cells = [digit + (" " if digit == wanted else "*") for digit, wanted in zip(answer, solution)]

    # To learn which cells a masked token holds, change its digits, and ask the grader again.
    for place, piece in enumerate(pieces):
        if panel.pieces[place] is None:
            changed = [*pieces[:place], piece.translate(NEXT_DIGIT), *pieces[place + 1 :]]
            other = find_digits("".join(changed))
            if len(other) == 16:
                cells = ["# " if a != b else cell for cell, a, b in zip(cells, answer, other)]
    return in_rows(cells)


def draw_grids(problem: dict, panels: list[Panel], with_problem: bool) -> None:
    columns = [[panel.label, *grid_lines(problem, panel), *panel.notes] for panel in panels]
    if with_problem:
        clues = [f"{clue} " for clue in problem["puzzle"].replace(BLANK, ".")]
        columns.insert(0, ["puzzle", *in_rows(clues)])

    has_colour = sys.stdout.isatty() and not os.getenv("NO_COLOR")
    for start in range(0, len(columns), PANELS_IN_A_ROW):
        for cells in zip_longest(*columns[start : start + PANELS_IN_A_ROW], fillvalue=""):
            line = "".join(cell.ljust(PANEL_WIDTH) for cell in cells).rstrip()
            say(re.sub(r"(\d\*)", "\033[1;31m\\1\033[0m", line) if has_colour else line)


def draw(problem: dict, panels: list[Panel], with_problem: bool) -> None:
    if is_sudoku(problem):
        draw_grids(problem, panels, with_problem)
        return
    if with_problem:
        say(f"  {excerpt(str(problem), 300)}")
    for panel in panels:
        text = "".join(TEXT_MASK if piece is None else piece for piece in panel.pieces)
        text = re.sub(TEXT_MASK + "{9,}", lambda masks: f"[{len(masks[0])} x {TEXT_MASK}]", text)
        heading = "  ".join([panel.label.ljust(7), *panel.notes])
        say(f"  {heading}  {excerpt(text, 140)}")


# ---- Watching the model ----


@contextmanager
def recording(model: Model, L: int) -> Iterator[list[list[int]]]:
    """Collect the completions, masks and all, that the model reads."""
    rows: list[list[int]] = []

    def note(_: nn.Module, inputs: tuple) -> None:
        if inputs:
            rows.extend(inputs[0][:, -L:].tolist())

    with cast(nn.Module, model).register_forward_pre_hook(note):
        yield rows


def pieces_of(trainer: Trainer, tokens: list[int], shown: list[int]) -> Pieces:
    """The text of each of `tokens`, unless `shown` has a mask in its place."""
    decode = trainer.tokenizer.decode
    pieces: Pieces = []
    for i, token in enumerate(tokens):
        # Its neighbour may decide whether a space goes before it, as in BERT.
        previous = tokens[max(i - 1, 0) : i]
        before = decode(previous)
        both = decode([*previous, token])
        text = both.removeprefix(before) if both.startswith(before) else decode([token])
        pieces.append(None if shown[i] == trainer.model.mask_id else text)
    return pieces


def groups_of(trainer: Trainer) -> list[list[Completion]]:
    g = trainer.settings.group_size
    return [trainer.rollouts[start : start + g] for start in range(0, len(trainer.rollouts), g)]


@dataclass
class Scoring:
    """How the loss saw one completion."""

    copies: list[list[int]]
    elbo: float
    eubo: float


@dataclass
class FirstGroup:
    """Shows the method once, on the first group with signal. Its `loss` is the one to train on."""

    real_loss: Loss
    is_spg: bool  # We do not know what another loss does with its bounds.
    is_waiting: bool
    scorings: dict[int, Scoring] = field(default_factory=dict)  # by a completion's index

    def loss(self, model: Model, batch: list[Completion], update: Update) -> LossValue:
        """The real loss. Until a group has been shown, we also note what it had the model read."""
        if not self.is_waiting:
            return self.real_loss(model, batch, update)
        with recording(model, update.settings.gen_length) as rows:
            loss, figures = self.real_loss(model, batch, update)

        # We can follow a loss that works as SPG's does: m rows for each completion with A != 0.
        m = update.settings.copies
        scored = [completion for completion in batch if completion.advantage != 0]
        is_like_ours = len(rows) == m * len(scored) and figures.keys() >= {"elbo", "eubo"}
        if update.number == 0 and is_like_ours:
            for i, completion in enumerate(scored):
                elbo, eubo = figures["elbo"][i].item(), figures["eubo"][i].item()
                self.scorings[completion.index] = Scoring(rows[i * m : (i + 1) * m], elbo, eubo)
        return loss, figures

    def show_once(self, trainer: Trainer, round: int) -> None:
        groups = [group for group in groups_of(trainer) if any(c.advantage for c in group)]
        if not (self.is_waiting and groups):
            return
        self.is_waiting = False

        group = groups[0][:16]
        problem = group[0].problem
        say(f"\nOne group of round {round}, with rewards R and advantages A ({legend(problem)}):")
        panels = []
        for number, c in enumerate(group, start=1):
            pieces = pieces_of(trainer, c.tokens, c.tokens)
            notes = (f"R {c.reward:5.2f}", f"A {c.advantage:+.2f}")
            panels.append(Panel(f"no. {number}", pieces, pieces, notes))
        draw(problem, panels, with_problem=True)
        self.show_copies(trainer, group)

    def show_copies(self, trainer: Trainer, group: list[Completion]) -> None:
        best = max(group, key=lambda completion: completion.advantage)
        worst = min(group, key=lambda completion: completion.advantage)
        if not {best.index, worst.index} <= self.scorings.keys():
            return

        omega = trainer.settings.omega
        fates = [(best, "raise the ELBO"), (worst, f"lower {omega:g} EUBO + {1 - omega:g} ELBO")]
        panels = []
        verdicts = []
        for c, fate in fates:
            label = f"no. {c.index - group[0].index + 1}"
            scoring = self.scorings[c.index]
            finished = pieces_of(trainer, c.tokens, c.tokens)
            for copy in scoring.copies[:4]:
                panels.append(Panel(label, pieces_of(trainer, c.tokens, copy), finished))
            bounds = f"ELBO {scoring.elbo:.2f} and EUBO {scoring.eubo:.2f} per token"
            if self.is_spg:
                verdicts.append(f"For {label}, with {bounds}, we {fate}.")
            else:
                verdicts.append(f"The loss gives {label} {bounds}.")
            if scoring.eubo < scoring.elbo:
                verdicts.append("  Its EUBO is lower: from a few copies, these are no true bounds.")

        say("Masked copies of the best and the worst, from which their bounds are estimated:")
        draw(best.problem, panels, with_problem=False)
        say("\n".join(verdicts) + "\n")


def denoise(trainer: Trainer, completion: Completion) -> list[Pieces]:
    """Write a completion as a test does. Returns it at the start, and after each step."""
    with recording(trainer.model, trainer.settings.gen_length) as rows:
        trainer.write([completion], seeds=[0], is_test=True)

    # Only the valid tokens are shown, so steps that reveal none of them are left out.
    tokens = completion.tokens
    states = dict.fromkeys(tuple(row[: len(tokens)]) for row in [*rows, tokens])
    return [pieces_of(trainer, tokens, list(state)) for state in states]


def steps_of(trainer: Trainer, problem: dict) -> list[Pieces] | None:
    completion = trainer.begin(problem, index=0)
    return denoise(trainer, completion) if RANK == 0 and trainer.fits(completion) else None


def draw_steps(problem: dict, steps: list[Pieces], most: int) -> None:
    """Draw up to `most` of the steps, evenly spread and ending on the last."""
    last = len(steps) - 1
    count = min(most, last)
    numbers = [last * (i + 1) // count for i in range(count)]
    panels = [Panel(f"step {number}", steps[number], steps[last]) for number in numbers]
    draw(problem, panels, with_problem=True)


def typical_problem(answers: list[dict]) -> dict:
    """A test's first solved problem if most are solved, and otherwise its first unsolved one."""
    solved = [answer["problem"] for answer in answers if answer["correct"]]
    unsolved = [answer["problem"] for answer in answers if not answer["correct"]]
    return solved[0] if len(solved) > len(unsolved) else unsolved[0]


def change(trainer: Trainer, title: str, problem: dict, before: list[Pieces] | None) -> None:
    """Show how one problem is answered, before and after training."""
    after = steps_of(trainer, problem)
    if not after:
        return
    say(f"\n{title}, step by step ({legend(problem)}):")
    most = 7 if is_sudoku(problem) else 4
    if before:
        say("Before training")
        draw_steps(problem, before, most)
        say("After training")
    draw_steps(problem, after, most)


def answer(trainer: Trainer, task: Task, ask: str) -> dict[str, Any]:
    """Show the answer to --ask. Returns it with the problem, its steps, and any verdict."""
    problem = task.read_asked(ask)
    completion = trainer.begin(problem, index=0)
    if not trainer.fits(completion):
        raise ValueError("--ask is too long: it leaves the model no room for its answer")

    steps = denoise(trainer, completion)
    say(f"\nThe model's steps ({legend(problem)}):")
    draw_steps(problem, steps, most=23)
    say("\nIts answer:")
    for line in completion.text.split("\n"):
        say(f"  {excerpt(line, most=10_000)}")

    is_correct = task.check_asked(problem, completion.text)
    if is_correct is not None:
        say("That is correct." if is_correct else "That is wrong.")
    return {
        "problem": problem,
        "completion": completion.text,
        "correct": is_correct,
        "steps": steps,
    }
