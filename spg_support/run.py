"""A run's folder, and what goes into it: its two tests, its log, and its checkpoints."""

import hashlib
import importlib.metadata
import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spg_support import adapters, checkpoint, flags, origins, show
from spg_support.check import check_health, fits
from spg_support.checkpoint import DATA, State, of_kind, write
from spg_support.data import Splits, in_order, spelt_out
from spg_support.gpu import RANKS
from spg_support.launch import gather
from spg_support.show import RANK, say

OPTIMIZER_KINDS = ("step", "exp_avg", "exp_avg_sq", "momentum")  # all that AdamW and Muon keep
MOST_UNSAVED_SECONDS = 600


def json_lines(rows: list[dict]) -> Iterator[bytes]:
    """A user's problem may hold a value that JSON has no form for. That is written as it prints."""
    return (json.dumps(row, default=str).encode() + b"\n" for row in rows)


def short_hash(key: Any) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:12]


def hash_of(data: Splits, problem: dict) -> str:
    """Problems that overlap have the same hash."""
    return short_hash(in_order(data.key(problem)))


def is_among(hashes: set[str], data: Splits, problem: dict) -> bool:
    # Formats 1 and 2 hashed a set in the order in which it printed.
    as_printed = repr(problem) if data.key is spelt_out else data.key(problem)
    return hash_of(data, problem) in hashes or short_hash(as_printed) in hashes


def limited(data: Splits, limit: int) -> Splits:
    """The splits with at most `limit` problems for validation and for the test; with 0, all."""
    if not limit:
        return data

    # Validation comes in runs of like problems, such as 22 of one grid, so we spread out over it.
    size = len(data.validation)
    count = min(limit, size)
    validation = [data.validation[i * size // count] for i in range(count)]
    is_whole = data.is_papers_test and limit >= len(data.test)
    return replace(data, validation=validation, test=data.test[:limit], is_papers_test=is_whole)


class Run:
    """What a run has done so far. It begins empty, or with --resume from its checkpoint."""

    def __init__(self, s: Any, task_name: str, own_code: list[str], has_own_model: bool) -> None:
        self.s = s
        self.folder = Path(s.out)
        self.summary: dict[str, Any] = {"task": task_name}
        self.tensors: dict[str, Tensor] = {}
        self.best_merit: tuple[float, float] | None = None  # on validation: accuracy, then reward
        self.saved_at = time.monotonic()

        fixed = flags.to_store(s, is_changeable=False) | {"--task": task_name}
        self.state = State(fixed, flags.to_store(s, is_changeable=True), own_code)
        if s.resume:
            self.reopen(has_own_model)

        # The folder's summary.json and adapter/ are about these rounds.
        self.tested_round = self.state.best_round
        self.adapter_round: int | None = None

        self.origin: origins.Origin | None
        if self.tensors:
            lora = origins.lora_of(s.out, self.state, s.adapter)
            read_weights = partial(of_kind, self.tensors, "now")
            self.origin = origins.Origin(f"--resume: {s.out}", self.state, lora, read_weights)
        else:
            self.origin = origins.of_start(s, has_own_model)
        self.has_stored_weights = self.origin is not None
        self.lora = self.origin.lora if self.origin else None

        # Weights have seen what their origin has. Of a program's own model, we know nothing.
        is_fresh = not (self.state.fixed["--adapter"] or self.state.fixed["--from-run"])
        is_recorded = self.origin is not None and self.origin.state.seen_all
        self.state.seen = self.origin.state.seen if self.origin else []
        self.state.preambles = self.origin.state.preambles if self.origin else {}
        self.state.seen_all = (is_fresh or is_recorded) and not has_own_model

    @property
    def rounds_done(self) -> int:
        return len(self.state.metrics)

    def reopen(self, has_own_model: bool) -> None:
        """Take up the checkpoint, if it is that of the run which the settings describe."""
        s = self.s
        new = self.state
        stored, self.tensors = checkpoint.read(s.out, "--resume", with_tensors=True)
        self.old_limit = stored.changeable.get("--eval-limit", 0)

        # A setting that is younger than the checkpoint had its own default.
        then = flags.to_store(type(s)(), is_changeable=False) | stored.fixed
        now = new.fixed | {DATA: then[DATA]}  # `load_data` compares that.
        if stored.base or has_own_model or s.model == then["--model"]:
            then["--model"] = now["--model"]  # It may have moved. Its weights are checked later.
        if origins.needs_its_adapter(s.out, stored) and self.tensors and s.adapter:
            then["--adapter"] = s.adapter
        for flag in ("--adapter", "--from-run"):  # They need not be repeated, or still be there.
            if not now[flag] or os.path.abspath(now[flag]) == os.path.abspath(then[flag]):
                now[flag] = then[flag]
        for flag in [*now, *then]:
            if now.get(flag) != then.get(flag):
                values = f"{then.get(flag)!r}, and not {now.get(flag)!r}"
                raise ValueError(f"--resume: the run's {flag} is {values}")

        if stored.own_code is not None and stored.own_code != new.own_code:
            parts = " and ".join(sorted(set(stored.own_code) ^ set(new.own_code or [])))
            raise ValueError(f"--resume: {s.out} was trained with another {parts}; use its program")

        done = len(stored.metrics)
        if s.rounds < done:
            raise ValueError(f"--rounds must be at least the {done} that the checkpoint has run")
        self.state = replace(stored, fixed=now, changeable=new.changeable, own_code=new.own_code)

    # ---- The start ----

    def check_unchanged(self, data: Splits) -> None:
        """Data files may move before a run is resumed. It is their contents that count."""
        sets = [data.train, data.validation, data.test]
        checksum = checkpoint.checksum(*in_order(sets))
        stored = self.state.fixed.setdefault(DATA, checksum)

        # Formats 1 and 2 summed the problems just as they printed.
        if stored != checksum and stored != checkpoint.checksum(*sets):
            raise ValueError(
                "--resume: the data differs from the run's. Give the files that it began with as"
                " --train-data and --eval-data, or go on from its weights with"
                f" --from-run {self.s.out}"
            )

    def with_trained_examples(self, task: Any, data: Splits, is_training: bool) -> Splits:
        """Sudoku's worked examples depend on the test set. Weights keep those they trained with."""
        preambles = self.state.preambles
        if self.origin and task.name not in preambles:
            preambles |= origins.rebuilt_preambles(self.origin.state, task, data)
            if task.name not in preambles:
                say("We cannot tell these weights' worked examples, so the prompt gets new ones.")
        if is_training:
            preambles.setdefault(task.name, data.preamble)

        preamble = preambles.get(task.name, data.preamble)
        if is_training and preamble == data.preamble:
            return data

        # Examples give their grids away. Only a split for training keeps any out, and only its own.
        def is_shown(problem: dict) -> bool:
            return str(data.key(problem)) in preamble

        self.state.seen += [hash_of(data, problem) for problem in data.test if is_shown(problem)]
        validation = [problem for problem in data.validation if not is_shown(problem)]
        return replace(data, preamble=preamble, validation=validation)

    def load_data(self, task: Any, needs_warm_start: bool) -> Splits:
        """Read the sets that this run needs, and keep out of its test all that the weights saw."""
        s = self.s
        is_training = needs_warm_start or not (s.eval_only or s.ask)

        # --ask needs none of the data, unless that is where its worked examples come from.
        kept = self.state.preambles.get(task.name, "")
        self.data = Splits(train=[], validation=[], test=[], preamble=kept)
        if s.ask and not is_training and (kept or not task.has_preamble):
            return self.data

        data = task.load(s.train_data, s.eval_data, is_training)
        self.check_unchanged(data)
        if task.has_preamble and data.preamble:
            data = self.with_trained_examples(task, data, is_training)

        seen = {hash_of(data, problem) for problem in [*data.train, *data.validation]}
        seen.update(self.state.seen)
        self.state.seen = sorted(seen)

        distinct = data.distinct_test()
        unseen = [problem for problem in distinct if not is_among(seen, data, problem)]
        if not unseen and not s.ask:
            raise ValueError("--eval-data: the weights have seen every test problem")
        left_out = len(distinct) - len(unseen)
        self.summary["left_out"] = data.left_out + left_out

        notes = list(data.notes)
        if len(distinct) < len(data.test):
            notes.append(f"{len(data.test) - len(distinct)} repeated test row(s) count once.")
        if left_out:
            notes.append(f"The test leaves out {left_out} problem(s) that the weights have seen.")
        is_papers_test = data.is_papers_test and not left_out
        data = replace(data, test=unseen, notes=notes, is_papers_test=is_papers_test)

        self.whole_validation = len(data.validation)
        self.data = limited(data, s.eval_limit)

        # On fewer problems, worse weights could take the place of the best by luck.
        if s.resume and self.state.best_round is not None:
            validated = len(limited(data, self.old_limit).validation)
            if len(self.data.validation) < validated:
                source = f"the {validated} problems on which the run has chosen its best weights"
                raise ValueError(f"--eval-limit {s.eval_limit} is below {source}")
        return self.data

    def load_weights(self, trainer: Any) -> None:
        """Give the trainer the origin's weights. Only a checkpoint has an optimiser's state too."""
        assert self.origin is not None
        self.origin.copy_into(trainer.model)
        for kind in OPTIMIZER_KINDS:
            for name, tensor in of_kind(self.tensors, kind).items():
                weight = trainer.weights[name]
                trainer.optimizer.state[weight][kind] = tensor.to(weight.device)

    def problems_that_fit(self, trainer: Any) -> list[dict]:
        problems = [problem for problem in self.data.train if fits(trainer, problem)]
        if self.data.train and not problems:
            raise ValueError(f"no training prompt leaves room for --gen-length {self.s.gen_length}")
        return problems

    def announce(self, trainer: Any, usable: int) -> None:
        """`usable` counts the training problems that fit."""
        s = self.s
        if s.muon and not s.resume and not trainer.optimizer.stacks:
            raise ValueError("--muon needs a model with `blocks` to train: pass --no-muon")

        weight = next(trainer.model.parameters())
        packages = ("torch", "transformers", "safetensors")
        self.summary |= {
            "settings": asdict(s),
            "device": torch.cuda.get_device_name(weight.device) if weight.is_cuda else "cpu",
            "ranks": RANKS,
            "dtype": str(weight.dtype),
            "versions": {name: importlib.metadata.version(name) for name in packages},
        }
        if not s.ask:
            show.announce(trainer, self.summary, self.data, usable)
        if s.resume:
            say(f"The run goes back to {self.state.moment()}, when it was last saved.")

    def save_settings(self, trainer: Any) -> None:
        """Write a new run's first checkpoint, which has no weights yet."""
        s = self.s
        self.state.lora = getattr(trainer.model, "lora", None)
        self.state.base = origins.fingerprint(trainer.model)

        gather(None)  # Every rank has read the checkpoint before the first one replaces it.
        if not (s.resume or s.eval_only or s.check or s.ask):
            self.save(trainer)

    # ---- The weights ----

    def keep(self, trainer: Any, kind: str) -> None:
        for name, weight in trainer.weights.items():
            self.tensors[f"{kind}/{name}"] = weight.data.to("cpu", copy=True)

    def put_back(self, trainer: Any, kind: str) -> None:
        for name, weight in trainer.weights.items():
            weight.data.copy_(self.tensors[f"{kind}/{name}"])

    def is_overdue(self) -> bool:
        """A round of LLaDA takes minutes, so --save-every alone could leave hours to a stop."""
        return time.monotonic() - self.saved_at >= MOST_UNSAVED_SECONDS

    def save(self, trainer: Any) -> None:
        if RANK > 0:
            return
        best_round = self.state.best_round

        # A finished run that goes on may find better weights than those which it tested. Then its
        # summary goes, and a run with no summary has no final answers either.
        summary = self.folder / "summary.json"
        if best_round != self.tested_round or not summary.exists():
            summary.unlink(missing_ok=True)
            (self.folder / "generations.jsonl").unlink(missing_ok=True)
        if self.state.lora and best_round != self.adapter_round:
            adapters.save(self.folder / "adapter", self.state, of_kind(self.tensors, "best"))
            self.adapter_round = best_round

        # Until the first test is over, the weights follow from the settings and need no saving.
        if self.state.before:
            for name, weight in trainer.weights.items():
                self.tensors[f"now/{name}"] = weight.data
                for kind, tensor in trainer.optimizer.state[weight].items():
                    self.tensors[f"{kind}/{name}"] = tensor
        checkpoint.save(self.folder, self.state, self.tensors)
        self.saved_at = time.monotonic()

    # ---- Validation ----

    def score(self, trainer: Any, whose: str) -> dict[str, float]:
        score, _ = trainer.evaluate(self.data.validation, "validation")
        say(f"{whose}: {score['accuracy']:.1%} correct on validation")
        return score

    def score_the_best(self, trainer: Any) -> None:
        """Find the merit to beat. No stored one would do: the problems or reward may differ."""
        if self.data.validation and of_kind(self.tensors, "best"):
            self.keep(trainer, "now")
            self.put_back(trainer, "best")
            best_round = self.state.best_round
            score = self.score(trainer, f"Round {best_round}" if best_round else "The start")
            self.best_merit = (score["accuracy"], score["reward"])
            self.put_back(trainer, "now")

    def validate(self, trainer: Any, round: int) -> dict[str, float]:
        """Keep this round's weights unless others did better. Returns its figures, for the log."""
        figures = {}
        if self.data.validation:
            score = self.score(trainer, f"Round {round}")
            for name, value in score.items():
                if name.endswith(("accuracy", "reward")):
                    figures[f"validation_{name}"] = value
            if len(self.data.validation) < self.whole_validation:
                figures["validation_limit"] = self.s.eval_limit

            # A tie goes to the later round, but the start has to be beaten.
            merit = (score["accuracy"], score["reward"])
            is_worse = self.best_merit is not None and merit < self.best_merit
            ties_with_start = merit == self.best_merit and not self.state.best_round
            if is_worse or ties_with_start:
                self.state.best_round = self.state.best_round or 0
                return figures
            self.best_merit = merit

        self.state.best_round = round
        self.keep(trainer, "best")
        return figures

    def has_ended(self) -> bool:
        """Whether the last round has been run, and its weights have competed with the best."""
        if self.rounds_done < self.s.rounds:
            return False
        was_validated = "validation_accuracy" in self.state.metrics[-1]
        return was_validated or self.state.best_round == self.rounds_done

    def return_to_best(self, trainer: Any) -> None:
        # A lower --rounds may end a resumed run between two validations.
        if not self.has_ended():
            self.state.metrics[-1] |= self.validate(trainer, self.rounds_done)
            self.save(trainer)
            self.rewind_logs()

        self.summary["before"] = self.state.before
        self.summary["best_round"] = self.state.best_round
        self.summary["has_stepped"] = any(trainer.optimizer.state.values())
        self.put_back(trainer, "best")
        show.outcome(self.summary, was_validated=bool(self.data.validation))

    # ---- The log and the tests ----

    def write_rows(self, name: str, rows: list[dict]) -> None:
        if RANK == 0:
            write(self.folder / name, json_lines(rows))

    def log(self, trainer: Any, metrics: dict[str, Any]) -> None:
        """Add a round to metrics.jsonl, and if they are due, write its rollouts."""
        self.state.metrics.append(metrics)
        if RANK == 0:
            with open(self.folder / "metrics.jsonl", "ab") as file:
                file.writelines(json_lines([metrics]))

        round = metrics["round"]
        every = self.s.log_completions
        if every and (round == 1 or round % every == 0):
            rows = []
            for c in trainer.rollouts:
                row = {"round": round, "problem": c.problem, "completion": c.text}
                row |= {"reward": c.reward, "advantage": c.advantage, "correct": c.is_correct}
                rows.append(row)
            self.write_rows(f"completions/{round:05}.jsonl", rows)
        check_health(trainer, self.state.metrics)

    def rewind_logs(self) -> None:
        """Take the logs back to the checkpoint. The rounds after it will run again."""
        has_logs = self.rounds_done or (self.folder / "metrics.jsonl").exists()
        if RANK > 0 or not has_logs:
            return
        self.write_rows("metrics.jsonl", self.state.metrics)
        for path in self.folder.glob("completions/*.jsonl"):
            if path.stem.isdigit() and int(path.stem) > self.rounds_done:
                path.unlink()

    def test(self, trainer: Any, when: str) -> tuple[dict[str, Any], list[dict]]:
        score, answers = trainer.evaluate(self.data.test, f"test {when}")
        name = "generations_before.jsonl" if when == "before" else "generations.jsonl"
        self.write_rows(name, answers)
        show.score(when, score)
        return score, answers

    def test_before(self, trainer: Any) -> None:
        """Test the starting weights, unless a resumed run has, and get ready for the rounds."""
        if not self.state.before:
            self.state.before, _ = self.test(trainer, "before")
            self.state.steps_before = show.steps_of(trainer, self.data.test[0])
            self.keep(trainer, "best")

            # These spare an experiment the warm start. An adapter's would add 0.7 GB for nothing.
            if self.s.tiny:
                self.keep(trainer, "first")
        self.save(trainer)
        self.rewind_logs()
        if not self.has_ended():
            self.score_the_best(trainer)

    def show_change(self, trainer: Any, answers: list[dict]) -> None:
        """Show one test problem, as it was answered before training and as it is now."""
        if not of_kind(self.tensors, "first"):
            problem = self.data.test[0]  # We know the starting weights' steps for no other.
            show.change(trainer, "The first test problem", problem, self.state.steps_before)
            return

        # The first problem may be one of a good run's few failures, or a bad run's few successes.
        problem = show.typical_problem(answers)
        self.put_back(trainer, "first")
        before = show.steps_of(trainer, problem)
        self.put_back(trainer, "best")
        show.change(trainer, "A typical test problem", problem, before)

    def final_test(self, trainer: Any) -> dict[str, Any]:
        """Test the final weights, show them at work, and write the summary."""
        self.summary["after"], answers = self.test(trainer, "after")
        if RANK == 0:
            # A test of a stored run also leaves the weights that it tested, as an adapter.
            if self.s.eval_only and self.s.from_run and self.state.lora:
                adapters.save(self.folder / "adapter", self.state, trainer.weights)
            write(self.folder / "summary.json", [json.dumps(self.summary, indent=2).encode()])

        self.show_change(trainer, answers)
        say(f"\nThe run's files are in {self.s.out}")
        return self.summary
