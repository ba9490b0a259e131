"""Test one model as the paper does: at three lengths, and with six decoders at 256 tokens.

    python -m experiments.evaluate --task sudoku --adapter runs/sudoku/adapter
    python -m experiments.evaluate --task gsm8k --lengths 256 --decoders 32 32-random

The model is loaded once. Every test takes half as many steps as it has tokens. The test set is
chosen as in spg.py, and problems that the weights are known to have trained on are left out. The
paper's figures are shown only beside a score on its whole test set.
"""

import argparse
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import spg
from experiments.tables import percent, print_header, print_row
from spg_support import flags, gpu, held_out, launch, origins
from spg_support.data import Splits
from spg_support.run import write_rows
from spg_support.show import excerpt, say
from tasks import TASKS, Task

LENGTHS = [128, 256, 512]
SCORES = "scores.jsonl"

# A decoder is named by its block length. It reveals the surest tokens first, unless it says random.
DECODERS = ["16", "32", "64", "32-random", "whole", "whole-random"]
USUAL_DECODER = "32"

# The settings of spg.py that bear on these tests. The others are no flags here.
OF_THE_MODEL = ["model", "keep_template", "adapter", "from_run", "last"]
OF_THE_TESTS = ["eval_data", "eval_limit", "rollout_tokens", "out"]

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

    @property
    def file(self) -> str:
        return f"generations-{self.length}-{self.decoder}.jsonl"

    def settings(self, s: spg.Settings) -> spg.Settings:
        block, _, order = self.decoder.partition("-")
        return replace(
            s,
            gen_length=self.length,
            block_length=self.length if block == "whole" else int(block),
            eval_steps=max(self.length // 2, 1),
            random_order=order == "random",
            cache=False,  # No test uses it, so none should set memory aside for it.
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
            raise ValueError(f"--lengths {test.length} does not divide into {test.decoder} blocks")

    # Only the first rank writes, so only it looks.
    for name in [SCORES, *(test.file for test in tests)]:
        if spg.RANK == 0 and os.path.lexists(Path(s.out, name)):
            raise ValueError(f"--out {s.out} already holds {name}: choose another folder")


def why_not_comparable(task: Task, data: Splits, is_recorded: bool) -> str | None:
    """Why the paper's figures may not stand beside this run's scores. None if they may."""
    # These two tasks generate their training problems, which may happen to be the paper's.
    if task.name in ("sudoku", "countdown") and not is_recorded:
        return "these weights have no record of their problems, and may have trained on its test"
    if not data.is_papers_test:
        return "they are for the whole set of --eval-data paper, and this test is not"
    return None


def print_titles(task: Task) -> None:
    ours = ["Length", "Decoder", "Correct, %", "95% interval", "Too long"]
    if task.name == "sudoku":
        print_header(*ours, "Cells, %", "The paper's cells before RL", "The paper's cells with SPG")
    else:
        print_header(*ours, "The paper's before RL", "The paper's with SPG")


def print_score(task: Task, test: Test, score: dict[str, Any], is_comparable: bool) -> None:
    interval = percent(*score["interval"], between=" to ")
    ours = [test.length, test.decoder, percent(score["accuracy"]), interval, score["too_long"]]
    if task.name == "sudoku":
        ours.append(percent(score["cell_accuracy"]))

    papers = ["", ""]
    if is_comparable and test.decoder == USUAL_DECODER and test.length in LENGTHS:
        column = LENGTHS.index(test.length)
        papers = [str(table[task.name][column]) for table in (PAPER_BEFORE_RL, PAPER_SPG)]
    print_row(*ours, *papers)


def evaluate(task: Task, s: spg.Settings, tests: list[Test], device: str) -> list[dict[str, Any]]:
    """Run the tests. Each is saved and printed as it ends."""
    check_tests(tests, s)
    start = origins.start_of(s, task.name, own_code=[], has_own_model=False)
    data = held_out.load(task, s, start, needs_warm_start=False)

    with launch.first_rank_first():
        model, tokenizer = spg.make_model(s, start.state, device)
    trainer = spg.Trainer(task.with_preamble(data.preamble), model, tokenizer, s)
    start.load_into(trainer)
    if max(test.length for test in tests) >= model.context:
        raise ValueError(f"--lengths must be below the model's context of {model.context} tokens")

    say(f"{s.model}, with {s.from_run or s.adapter or 'no adapter'}")
    say(f"{task.name}: {len(data.test)} test problems")
    for note in data.notes:
        say(excerpt(note))
    reason = why_not_comparable(task, data, start.state.seen_all)
    if reason:
        say(f"The paper's figures are not shown: {reason}.")
    else:
        say("The paper's figures are for LLaDA-8B-Instruct.")
    print_titles(task)

    scores = []
    for test in tests:
        trainer.settings = test.settings(s)
        if device == "cuda":
            trainer.settings = gpu.size_batches(model, test.settings(s))
        score, answers = trainer.evaluate(data.test, f"{test.length}, {test.decoder}")

        about = {"length": test.length, "decoder": test.decoder, "left_out": data.left_out}
        scores.append(about | score)
        write_rows(Path(s.out, test.file), answers)
        write_rows(Path(s.out, SCORES), scores)
        print_score(task, test, score, is_comparable=reason is None)

    say(f"\nThe scores and the answers are in {s.out}")
    return scores


def main(argv: list[str] | None = None) -> list[dict[str, Any]]:
    parser = flags.Parser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,  # so that we get only what was given
    )
    parser.add_argument("--task", choices=TASKS, help="[that of --from-run, or else sudoku]")
    parser.add_argument("--lengths", nargs="+", type=int, help="tokens per answer")
    parser.add_argument("--decoders", nargs="+", choices=DECODERS)
    for setting in fields(spg.Settings):
        if setting.name in OF_THE_MODEL + OF_THE_TESTS:
            kind = type(setting.default)
            reading: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind}
            parser.add_argument(flags.as_flag(setting.name), help="as in spg.py", **reading)
    given = vars(parser.parse_args(argv))
    tests = choose_tests(given.pop("lengths", None), given.pop("decoders", None))

    # These are tests of LLaDA, so we never fall back on the tiny model.
    given |= {"tiny": False, "eval_only": True}
    task, s = flags.choose_or_exit(TASKS, spg.Settings, given, has_model=False)
    with spg.one_line_failures(s):
        s = flags.settled(s, task, has_model=False, usual_model=spg.LLADA)
        with launch.launched(s, task.name, has_own_model=False) as (s, device):
            return evaluate(task, s, tests, device)


if __name__ == "__main__":
    main()
