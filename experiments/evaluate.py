"""Test one model as the paper does: at three lengths, and with six decoders at 256 tokens.

    python -m experiments.evaluate --task sudoku --adapter runs/sudoku/adapter
    python -m experiments.evaluate --task gsm8k --lengths 256 --decoders 32 32-random

The model is loaded once. Every test takes half as many steps as it has tokens. Flags of spg.py such
as --model and --eval-limit apply too. The test set is the paper's, unless --eval-data or the run in
--from-run names another.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import spg
from spg_support.console import say
from spg_support.errors import InputError
from spg_support.run import launch, reuse
from spg_support.run.command import one_line_failures, this_command
from spg_support.run.flags import Parser
from spg_support.run.folder import wait_for_all, write
from spg_support.run.history import limited
from tasks import TASKS, Problem, Task

LENGTHS = [128, 256, 512]

# A decoder is named by its block length. It reveals the surest tokens first, unless it says random.
DECODERS = ["16", "32", "64", "32-random", "whole", "whole-random"]
USUAL_DECODER = "32"
SAMPLER_FLAGS = (
    "--gen-length",
    "--block-length",
    "--denoise-steps",
    "--eval-steps",
    "--random-order",
)

# The paper's scores in percent, with the usual decoder, at each of LENGTHS. Sudoku's count cells.
PAPER_BEFORE_RL = {
    "gsm8k": [69.5, 77.2, 79.8],
    "math": [28.2, 32.4, 34.6],
    "countdown": [18.8, 16.8, 16.8],
    "sudoku": [5.7, 27.7, 26.2],
}
PAPER_SPG = {
    "gsm8k": [78.5, 86.1, 84.5],
    "math": [33.4, 40.0, 41.8],
    "countdown": [68.8, 70.7, 70.3],
    "sudoku": [82.9, 94.0, 93.1],
}


@dataclass(frozen=True)
class Test:
    length: int
    decoder: str

    def settings(self, s: spg.Settings) -> spg.Settings:
        block, _, order = self.decoder.partition("-")
        return replace(
            s,
            gen_length=self.length,
            block_length=self.length if block == "whole" else int(block),
            eval_steps=max(self.length // 2, 1),
            random_order=order == "random",
        )


def choose_tests(lengths: list[int] | None, decoders: list[str] | None) -> list[Test]:
    """With neither given, the paper's eight. Otherwise each length with each decoder."""
    if lengths is None and decoders is None:
        tests = [Test(length, USUAL_DECODER) for length in LENGTHS]
        tests += [Test(256, decoder) for decoder in DECODERS]
    else:
        lengths = lengths or [256]
        decoders = decoders or [USUAL_DECODER]
        tests = [Test(length, decoder) for length in lengths for decoder in decoders]
    return list(dict.fromkeys(tests))


def check_tests(tests: list[Test], s: spg.Settings) -> None:
    for test in tests:
        if test.length < 1 or test.length % test.settings(s).block_length:
            raise InputError(f"--lengths {test.length} does not divide into {test.decoder} blocks")


def run_test(trainer: spg.Trainer, test: Test, problems: list[Problem]) -> dict[str, Any]:
    usual = trainer.settings
    trainer.settings = test.settings(usual)

    # Logits are made for a whole block, so longer blocks than planned for need smaller batches.
    planned_share = usual.block_length / usual.gen_length
    share = trainer.settings.block_length / test.length
    trainer.settings.rollout_tokens = int(usual.rollout_tokens * min(planned_share / share, 1))

    name = f"{test.length}-{test.decoder}"
    score, answers = trainer.evaluate(problems, name)
    trainer.settings = usual
    write(Path(usual.out, f"generations-{name}.jsonl"), answers)
    return {"length": test.length, "decoder": test.decoder} | score


def table_row(task: Task, test: Test, score: dict[str, Any]) -> str:
    lowest, highest = score["interval"]
    cells = [str(test.length), test.decoder, f"{100 * score['accuracy']:.1f}"]
    cells.append(f"{100 * lowest:.1f} to {100 * highest:.1f}")
    if "cell_accuracy" in score:
        cells.append(f"{100 * score['cell_accuracy']:.1f}")

    for paper in (PAPER_BEFORE_RL, PAPER_SPG):
        if test.decoder == USUAL_DECODER and test.length in LENGTHS:
            cells.append(str(paper[task.name][LENGTHS.index(test.length)]))
        else:
            cells.append("")
    return f"| {' | '.join(cells)} |"


def table_header(task: Task) -> str:
    columns = ["Length", "Decoder", "Correct, %", "95% interval"]
    if task.name == "sudoku":
        columns += ["Cells, %", "The paper's cells before RL", "The paper's cells with SPG"]
    else:
        columns += ["The paper's before RL", "The paper's with SPG"]
    return f"| {' | '.join(columns)} |\n|" + "---|" * len(columns)


@contextmanager
def starting_afresh(task: Task) -> Iterator[None]:
    """Tests do not resume, so after Ctrl-C we offer the same command with a new folder."""
    try:
        yield
    except KeyboardInterrupt:
        folder = f"runs/{task.name}-tests-{time.strftime('%Y%m%d-%H%M%S')}"
        sys.exit(f"\nStopped. The tests start over. To go on: {this_command('--out', folder)}")


def evaluate(task: Task, settings: spg.Settings, tests: list[Test]) -> list[dict[str, Any]]:
    """Run the tests, saving each as it ends, and print their table."""
    s = replace(settings)
    with one_line_failures(s), starting_afresh(task), launch.launched(s, task, has_model=False):
        if s.tiny or s.resume or s.check or s.ask:
            raise InputError("--tiny, --resume, --check and --ask do not apply here")
        check_tests(tests, s)
        scores_file = Path(s.out, "scores.jsonl")
        if scores_file.exists():
            raise InputError(f"--out {s.out} already holds scores: choose another folder")
        wait_for_all()

        tested = replace(s, eval_only=True, eval_data=s.eval_data or "paper")
        data = limited(launch.load_data(tested, task, has_model=False), s.eval_limit)
        for note in data.notes:
            say(note)
        if s.from_run and not s.eval_data and task.name in ("sudoku", "countdown"):
            say("Warning: that run lacked --eval-data paper, so it may have seen these problems.")
        torch.manual_seed(s.seed)
        model, tokenizer = launch.make_model(s, launch.device_for(s))
        trainer = spg.Trainer(task.with_preamble(data.preamble), model, tokenizer, s)
        if s.from_run:
            reuse.load_weights(trainer)

        weights = s.from_run or s.adapter or "no adapter"
        say(f"\n{task.name}, {len(data.test)} problems, with {weights}\n")
        say(table_header(task))
        scores = []
        for test in tests:
            scores.append(run_test(trainer, test, data.test))
            write(scores_file, scores)
            say(table_row(task, test, scores[-1]))

        if any(score["too_long"] for score in scores):
            say("\nSome prompts left no room for their answers, and were counted wrong.")
        say(f"\nThe paper's figures are for LLaDA-8B-Instruct. Our answers are in {s.out}")
        return scores


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = Parser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--task", choices=TASKS, help="[that of --from-run, or else sudoku]")
    parser.add_argument("--lengths", nargs="+", type=int, help="tokens per answer")
    parser.add_argument("--decoders", nargs="+", choices=DECODERS)
    flags, others = parser.parse_known_args(argv)
    for word in others:
        if word.partition("=")[0] in SAMPLER_FLAGS:
            parser.error(f"each test sets its own {word}: choose with --lengths and --decoders")

    # These are tests of LLaDA, so we never fall back on the tiny model.
    if flags.task:
        others += ["--task", flags.task]
    task, settings = spg.parse_flags(argv=["--no-tiny", *others])
    return evaluate(task, settings, choose_tests(flags.lengths, flags.decoders))


if __name__ == "__main__":
    main()
