"""A run's folder, and what goes into it: its two tests, its log, and its checkpoints."""

from __future__ import annotations

import importlib.metadata
import json
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from spg_support import adapters, checkpoint, launch, origins, show, stored
from spg_support.check import check_health
from spg_support.checkpoint import as_kind, of_kind, overwrite, write
from spg_support.data import Splits
from spg_support.ranks import RANK, RANKS
from spg_support.show import say

if TYPE_CHECKING:
    from spg import Network, Settings, Trainer

MOST_UNSAVED_SECONDS = 600


def json_lines(rows: list[dict]) -> str:
    """A user's problem may hold a value that JSON has no form for. That is written as it prints."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def write_rows(path: Path, rows: list[dict]) -> None:
    if RANK == 0:
        write(path, json_lines(rows))


class Run:
    """What a run has done so far. It begins empty, or with --resume from its checkpoint."""

    def __init__(self, s: Settings, trainer: Trainer, start: origins.Start, data: Splits) -> None:
        self.s = s
        self.folder = Path(s.out)
        self.trainer = trainer
        self.data = data
        self.tensors = start.tensors
        self.state = start.state
        self.state.lora = getattr(trainer.model, "lora", None)
        self.state.base = origins.fingerprint(trainer.model)
        if s.model and getattr(trainer.model, "revision", None):
            self.state.revisions = {s.model: cast("Network", trainer.model).revision}
        self.saved_at = time.monotonic()

        # The folder's summary.json and adapter/ are about these rounds.
        self.tested_round = self.state.best_round
        self.adapter_round: int | None = None

    @property
    def rounds_done(self) -> int:
        return len(self.state.metrics)

    def about(self) -> dict[str, Any]:
        """The part of the summary that is known from the start."""
        weight = next(self.trainer.model.parameters())
        packages = ("torch", "transformers", "safetensors")
        return {
            "task": self.state.fixed["--task"],
            "left_out": self.data.left_out,
            "settings": asdict(self.s),
            "device": torch.cuda.get_device_name(weight.device) if weight.is_cuda else "cpu",
            "ranks": RANKS,
            "dtype": str(weight.dtype),
            "versions": {name: importlib.metadata.version(name) for name in packages},
        }

    # ---- The checkpoint ----

    def begin(self) -> None:
        """Write a new run's first checkpoint, which has no weights yet."""
        s = self.s
        launch.wait_for_all()  # Every rank has read the checkpoint before the first replaces it.
        if s.resume and RANK == 0 and not s.check:
            stored.keep_first_answers(self.folder)
        if not (s.resume or s.eval_only or s.check or s.ask):
            self.save()

    def is_overdue(self) -> bool:
        """A round of LLaDA takes minutes, so --save-every alone could leave hours to a stop."""
        return time.monotonic() - self.saved_at >= MOST_UNSAVED_SECONDS

    def save(self) -> None:
        if RANK > 0:
            return

        # Until the first test is over, the weights follow from the settings and need no saving.
        if self.state.before:
            for name, weight in self.trainer.weights.items():
                self.tensors[f"now/{name}"] = weight.data
                for kind, tensor in self.trainer.optimizer.state[weight].items():
                    self.tensors[f"{kind}/{name}"] = tensor
        checkpoint.save(self.folder, self.state, self.tensors, when_ready=self.save_adapter)
        self.saved_at = time.monotonic()

    def save_adapter(self) -> None:
        """The drafts come first, so that a full disk changes nothing. The old summary goes next."""
        best_round = self.state.best_round
        if self.state.lora and best_round != self.adapter_round:
            weights = of_kind(self.tensors, "best")
            adapters.save(self.folder / "adapter", self.state, weights, self.drop_old_summary)
            self.adapter_round = best_round
        else:
            self.drop_old_summary()

    def drop_old_summary(self) -> None:
        """A finished run that goes on may find better weights than those which it tested."""
        summary = self.folder / "summary.json"
        if self.state.best_round != self.tested_round or not summary.exists():
            summary.unlink(missing_ok=True)
            (self.folder / "generations.jsonl").unlink(missing_ok=True)

    # ---- The log ----

    def log(self, metrics: dict[str, Any]) -> None:
        """Add a round to metrics.jsonl, and if they are due, write its rollouts."""
        self.state.metrics.append(metrics)
        if RANK == 0:
            with open(self.folder / "metrics.jsonl", "ab") as file:
                file.write(json_lines([metrics]).encode())

        round = metrics["round"]
        every = self.s.log_completions
        if every and (round == 1 or round % every == 0):
            rows = []
            for c in self.trainer.rollouts:
                row = {"round": round, "problem": c.problem, "completion": c.text}
                row |= {"reward": c.reward, "advantage": c.advantage, "correct": c.is_correct}
                rows.append(row)
            write_rows(self.folder / f"completions/{round:05}.jsonl", rows)
        check_health(self.trainer, self.state.metrics)

    def rewind_logs(self) -> None:
        """Take the logs back to the checkpoint. The rounds after it will run again."""
        has_logs = self.rounds_done or (self.folder / "metrics.jsonl").exists()
        if RANK > 0 or not has_logs:
            return
        write_rows(self.folder / "metrics.jsonl", self.state.metrics)
        for path in self.folder.glob("completions/*.jsonl"):
            if path.stem.isdigit() and int(path.stem) > self.rounds_done:
                path.unlink()

    # ---- The tests ----

    def test(self, when: str) -> tuple[dict[str, Any], list[dict]]:
        score, answers = self.trainer.evaluate(self.data.test, f"test {when}")
        name = "generations_before.jsonl" if when == "before" else "generations.jsonl"
        write_rows(self.folder / name, answers)
        show.score(when, score)
        return score, answers

    def test_before(self) -> None:
        """Test the starting weights, unless a resumed run has, and get ready for the rounds."""
        if not self.state.before:
            self.state.before, _ = self.test("before")
            self.state.steps_before = show.steps_of(self.trainer, self.data.test[0])
            self.tensors |= as_kind(self.trainer.weights, "best")

            # These spare an experiment the warm start. An adapter's would add 0.7 GB for nothing.
            if self.s.tiny:
                self.tensors |= as_kind(self.trainer.weights, "first")
        self.save()
        self.rewind_logs()

    def first_answers(self) -> list[str] | None:
        """The first test's texts for today's test problems, or None if it lacks any."""
        rows = []
        with suppress(OSError, ValueError):  # The file may be gone.
            lines = (self.folder / "generations_before.jsonl").read_bytes().splitlines()
            rows = [json.loads(line) for line in lines[: len(self.data.test)]]

        # The tests take their problems in one order, but every process prints a set in its own.
        asked = [sorted(json_lines([row["problem"]])) for row in rows]
        wanted = [sorted(json_lines([problem])) for problem in self.data.test]
        return [row["completion"] for row in rows] if asked == wanted else None

    def score_before(self) -> dict[str, Any] | None:
        """The grader or --eval-limit may have changed since a resumed run's first test."""
        if not self.s.resume:
            return self.state.before
        texts = self.first_answers()
        if texts is None:
            say("The first answers do not cover this test's problems, so there is no score before.")
            return None
        score, _ = self.trainer.evaluate(self.data.test, "test before", texts)
        show.score("before", score)
        return score

    def show_change(self, answers: list[dict]) -> None:
        """Show one test problem, as it was answered before training and as it is now."""
        trainer = self.trainer
        if not of_kind(self.tensors, "first"):
            problem = self.data.test[0]  # We know the starting weights' steps for no other.
            show.change(trainer, "The first test problem", problem, self.state.steps_before)
            return

        # The first problem may be one of a good run's few failures, or a bad run's few successes.
        problem = show.typical_problem(answers)
        overwrite(trainer.weights, of_kind(self.tensors, "first"))
        before = show.steps_of(trainer, problem)
        overwrite(trainer.weights, of_kind(self.tensors, "best"))
        show.change(trainer, "A typical test problem", problem, before)

    def final_test(self) -> dict[str, Any]:
        """Test the model as it is, show it at work, and write the summary."""
        summary = self.about()
        if not self.s.eval_only:
            summary |= {"before": self.score_before(), "best_round": self.state.best_round}
            summary["has_stepped"] = any(self.trainer.optimizer.state.values())
            show.outcome(summary, was_validated=bool(self.data.validation))

        summary["after"], answers = self.test("after")
        if RANK == 0:
            # A test of a stored run also leaves the weights that it tested, as an adapter.
            if self.s.eval_only and self.s.from_run and self.state.lora:
                adapters.save(self.folder / "adapter", self.state, self.trainer.weights)
            write(self.folder / "summary.json", json.dumps(summary, indent=2))

        self.show_change(answers)
        say(f"\nThe run's files are in {self.s.out}")
        return summary
