"""A run's history, as it unfolds: its two tests, its log, its validations and its checkpoints."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from spg import RANK, Settings, Tokenizer, Trainer, encode_prompt, progress
from spg_support.console import say
from spg_support.errors import InputError
from spg_support.model.network import copy_weights
from spg_support.run import checkpoint, command, folder, reuse, screen
from spg_support.run.checkpoint import CHECKPOINT_FILE, STATE_KINDS
from spg_support.run.folder import save_adapter, write
from spg_support.run.panels import Pieces
from spg_support.run.refusals import refuse_if_used
from spg_support.task import Problem, Splits, Task

Merit = tuple[float, float]  # Rounds are ranked by validation accuracy, and then reward.
OnRound = Callable[[dict[str, Any]], object]  # is given each round's metrics

PATIENCE = 5  # rounds of nothing but non-finite updates, after which a run stops
SILENCE = 10  # rounds with no signal, after which a run says so


class Run:
    def __init__(
        self,
        s: Settings,
        task: Task,
        data: Splits,
        on_round: OnRound | None = None,
        own_code: Sequence[str] = (),
    ) -> None:
        """Open the folder that --out names. Nothing is written yet."""
        self.task = task
        self.on_round = on_round
        self.folder = Path(s.out)
        self.path = self.folder / CHECKPOINT_FILE
        self.data = limited(data, s.eval_limit)
        self.whole_validation = len(data.validation)
        self.best_merit: Merit | None = None  # of the best weights, once we know it
        self.adapter_round = 0  # the round whose weights we last wrote to adapter/
        self.tested_round = 0  # the round that any summary.json in the folder is about
        self.summary: dict[str, Any] = {"task": task.name}
        self.tensors: dict[str, Tensor] = {}

        # Data files may move before a run is resumed. It is their contents that count.
        fixed = reuse.fixed_flags(s)
        fixed["--task"] = task.name
        fixed[reuse.DATA] = checkpoint.checksum(data.train, data.validation, data.test)
        self.state = checkpoint.State(
            fixed=fixed,
            changeable=reuse.changeable_flags(s),
            own_code=list(own_code),
            lora=None,
            steps_before=None,
            before=None,
            best_round=0,
            metrics=[],
        )

        if s.resume:
            self.reopen(s)
        elif not s.ask:
            refuse_if_used(s)
        if s.first and not s.resume:
            source = checkpoint.read_state(Path(s.from_run, CHECKPOINT_FILE), "--from-run")
            reuse.check_own_code(s, source, self.state["own_code"])

    def reopen(self, s: Settings) -> None:
        """Take up the checkpoint's history, if it is that of the run which `s` describes."""
        stored, self.tensors = checkpoint.load(self.path)
        reuse.check_unchanged(s, self.state["fixed"], stored["fixed"], self.has_weights())
        reuse.check_own_code(s, stored, self.state["own_code"])

        # On fewer problems, worse weights could take the place of the best by luck.
        old_limit = stored.get("changeable", {}).get("--eval-limit") or self.whole_validation
        validated = min(old_limit, self.whole_validation)
        if stored["best_round"] and len(self.data.validation) < validated:
            source = f"the {validated} problems on which the run has chosen its best weights"
            raise InputError(f"--eval-limit {s.eval_limit} is below {source}")

        stored["own_code"] = self.state["own_code"]
        stored["fixed"] = self.state["fixed"]
        stored["changeable"] = self.state["changeable"]
        self.state = stored
        self.tested_round = stored["best_round"]

        # The last round is always validated. Without a best round, there must be one to come.
        done = len(stored["metrics"])
        fewest_rounds = done if stored["best_round"] else done + 1
        if s.rounds < fewest_rounds:
            raise InputError(f"--rounds must be above the {done} that the checkpoint has run")

    # ---- The start and the end ----

    def begin(self, trainer: Trainer) -> list[Problem]:
        """Announce the run, and claim its folder. Returns the problems that it can train on."""
        s = trainer.settings
        problems = that_fit(trainer, self.data.train)
        if self.data.train and not problems:
            raise InputError(
                f"no training prompt leaves room for --gen-length {s.gen_length}"
                " in the model's context"
            )
        if not s.ask:
            self.summary |= screen.announce(trainer, self.data, len(problems))
        self.state["lora"] = getattr(trainer.model, "lora", None)

        folder.wait_for_all()  # Every rank has looked into the folder before rank 0 writes there.
        if not (s.resume or s.eval_only or s.check or s.ask):
            self.save(trainer)  # From here on, --resume works.
        return problems

    def test_before(self, trainer: Trainer) -> None:
        if self.state["before"] is None:
            self.state["before"] = self.test(trainer, self.data.test, "before")
            self.state["steps_before"] = self.denoise_example(trainer)

            # These spare an experiment the warm start. An adapter's first weights cost nothing to
            # make again, and would add 0.7 GB.
            if trainer.settings.tiny:
                self.keep(trainer, "first")
        self.save(trainer)

    def finish(self, trainer: Trainer, has_model: bool = False) -> dict[str, Any]:
        """Test the final weights, show them at work, and write the summary."""
        s = trainer.settings
        if not s.eval_only:
            self.summary["before"] = self.state["before"]
            self.summary["best_round"] = self.state["best_round"]
            self.summary["has_stepped"] = has_stepped(trainer)
        self.summary["after"] = self.test(trainer, self.data.test, "after")

        # A test of a stored run also leaves the weights that it tested, as an adapter.
        if s.eval_only and s.from_run and self.state["lora"]:
            weights = {name: weight.data for name, weight in trainer.weights.items()}
            save_adapter(self.folder / "adapter", self.state["lora"], weights)
        write(self.folder / "summary.json", json.dumps(self.summary, indent=2).encode())

        steps_after = self.denoise_example(trainer)
        screen.show_change(self.data.test[0], self.state.get("steps_before"), steps_after)
        say(f"\nThe run's files are in {s.out}")
        if self.summary.get("has_stepped") is False:
            say(
                "Warning: this run learnt nothing. It never took a step, since no update had a"
                " usable gradient. --check shows a group's rewards."
            )
        elif checkpoint.of_kind(self.tensors, "first"):
            idea = {"from_run": s.out, "first": True, "rounds": 40, "omega": 0}
            say(f"To try an idea from the same start: {self.to_paste(idea, has_model)}")
        question = command.question_for(self.task, s, self.data)
        say(f"To ask the model: {self.to_paste(question, has_model)}")
        return self.summary

    def to_paste(self, settings: dict[str, Any], has_model: bool) -> str:
        """This program's command with these settings, or if it is no command, a call."""
        if command.IS_COMMAND.get() and command.READS_FLAGS.get():
            return command.as_command(settings)

        is_ours = not set(self.state["own_code"]) & set(reuse.TASK_CODE)
        task = f"spg.TASKS[{self.task.name!r}]" if is_ours else "task"
        return command.as_call(task, settings, has_model)

    def test(self, trainer: Trainer, problems: list[Problem], when: str) -> dict[str, Any]:
        score, answers = trainer.evaluate(problems, f"test {when}")
        write(self.folder / "generations.jsonl", answers)
        if when == "before":  # The test after training will replace that file.
            write(self.folder / "generations_before.jsonl", answers)
        screen.show_test(when, score)
        return score

    def denoise_example(self, trainer: Trainer) -> list[Pieces] | None:
        """The steps in which the model answers the first test problem, if it can read that one."""
        problem = self.data.test[0]
        if RANK > 0 or not trainer.fits(problem):
            return None
        return screen.denoise(trainer, problem).steps

    # ---- The rounds ----

    def learn(self, trainer: Trainer, problems: list[Problem], validation: list[Problem]) -> None:
        """The same as `trainer.learn`, which has the loop."""
        trainer.learn(problems, validation, self)

    def remaining_rounds(self, trainer: Trainer) -> Iterator[int]:
        """Count from the first round that is not yet recorded, with a progress bar."""
        rows = self.state["metrics"]
        done = len(rows)
        last = trainer.settings.rounds
        folder.rewind(self.folder, rows)

        # A new run shows the method once, and until then it notes what the model reads.
        is_watching = done == 0 and RANK == 0
        length = trainer.settings.gen_length

        bar = progress(range(done + 1, last + 1), "SPG", initial=done, total=last)
        for round in bar:
            if is_watching:
                with screen.recording(trainer.model, length, is_training=True) as copies:
                    yield round
                is_watching = not screen.show_first_signal(trainer, round, copies)
            else:
                yield round
            recent_reward = fmean(row["reward"] for row in rows[-10:])
            bar.set_postfix(reward=recent_reward, grad_norm=rows[-1]["grad_norm"], refresh=False)

    def end_round(
        self, trainer: Trainer, metrics: dict[str, Any], validation: list[Problem]
    ) -> None:
        """Log a round. Validate and save, if either is due."""
        s = trainer.settings
        round = metrics["round"]
        is_last = round == s.rounds
        self.state["metrics"].append(metrics)
        self.check_health(s)

        if s.log_completions and (round == 1 or round % s.log_completions == 0):
            folder.write_completions(self.folder, round, trainer.rollouts)
        if is_last or (s.eval_every and round % s.eval_every == 0):
            self.validate(trainer, validation)
        folder.append_metrics(self.folder, metrics)
        if is_last or round % s.save_every == 0:
            self.save(trainer)

        if self.on_round and RANK == 0:
            self.on_round(dict(metrics))

    def check_health(self, s: Settings) -> None:
        rows = self.state["metrics"]
        skipped = rows[-1]["skipped_updates"]
        if skipped:
            cause = "a non-finite loss or gradient"
            say(f"\nRound {len(rows)}: skipped {skipped} update(s) with {cause}.")

        silent = list(takewhile(lambda row: row["no_signal"] == 1, reversed(rows)))
        if len(silent) == SILENCE:
            reward = fmean(row["reward"] for row in silent)
            say(
                f"\nWarning: the last {SILENCE} rounds had no signal. In each group all rewards"
                f" were equal (mean {reward:.2f}), so the task is either mastered or out of reach."
            )

        recently_skipped = sum(row["skipped_updates"] for row in rows[-PATIENCE:])
        if recently_skipped == PATIENCE * s.updates:
            raise InputError(
                f"every update of the last {PATIENCE} rounds was non-finite;"
                " start a new run with a lower --lr"
            )

    def validate(self, trainer: Trainer, validation: list[Problem]) -> None:
        """Score the latest round, and remember its weights unless an earlier one did better."""
        rows = self.state["metrics"]
        latest = rows[-1]
        if validation:
            score, _ = trainer.evaluate(validation, "validation")
            say(f"Round {latest['round']}: {score['accuracy']:.1%} correct on validation")
            for name, value in score.items():
                if name.endswith(("accuracy", "reward")):
                    latest[f"validation_{name}"] = value
            if len(validation) < self.whole_validation:
                latest["validation_limit"] = trainer.settings.eval_limit

            merit = (score["accuracy"], score["reward"])
            if self.state["best_round"] and merit < self.merit_to_beat(trainer, validation):
                return
            self.best_merit = merit

        self.state["best_round"] = latest["round"]
        self.keep(trainer, "best")

    def merit_to_beat(self, trainer: Trainer, validation: list[Problem]) -> Merit:
        """How the best weights so far do on these problems."""
        if self.best_merit:
            return self.best_merit
        row = self.state["metrics"][self.state["best_round"] - 1]
        if "validation_limit" not in row:
            return row["validation_accuracy"], row["validation_reward"]

        # Before this resume they were scored on only some problems, so they sit the test again.
        self.keep(trainer, "now")
        self.put_back(trainer, "best")
        score, _ = trainer.evaluate(validation, "validating the best weights")
        self.put_back(trainer, "now")
        self.best_merit = (score["accuracy"], score["reward"])
        return self.best_merit

    def return_to_best(self, trainer: Trainer) -> None:
        self.put_back(trainer, "best")

        best_round = self.state["best_round"]
        was_validated = "validation_accuracy" in self.state["metrics"][best_round - 1]
        reason = "which did best on validation" if was_validated else "the last"
        if has_stepped(trainer):
            say(f"Keeping the weights of round {best_round}, {reason}.")

    # ---- The weights ----

    def has_weights(self) -> bool:
        """False for a new run, and for one that was stopped before its first test was over."""
        return bool(self.tensors)

    def keep(self, trainer: Trainer, kind: str) -> None:
        for name, weight in trainer.weights.items():
            self.tensors[f"{kind}/{name}"] = weight.data.to("cpu", copy=True)

    def put_back(self, trainer: Trainer, kind: str) -> None:
        stored = checkpoint.of_kind(self.tensors, kind)
        copy_weights(checkpoint.name_of(self.path), stored, trainer.weights)

    def save(self, trainer: Trainer) -> None:
        if RANK > 0:
            return

        # A finished run that goes on may find better weights than those which its summary tested.
        if self.state["best_round"] != self.tested_round:
            (self.folder / "summary.json").unlink(missing_ok=True)

        lora_config = getattr(trainer.model, "lora", None)
        if lora_config and self.state["best_round"] != self.adapter_round:
            best = checkpoint.of_kind(self.tensors, "best")
            save_adapter(self.folder / "adapter", lora_config, best)
            self.adapter_round = self.state["best_round"]

        # Until the first test is over, the weights follow from the settings and need no saving.
        if self.state["before"]:
            for name, weight in trainer.weights.items():
                self.tensors[f"now/{name}"] = weight.data
                for kind, tensor in trainer.optimizer.state[weight].items():
                    self.tensors[f"{kind}/{name}"] = tensor
        checkpoint.save(self.path, self.state, self.tensors)

    def restore(self, trainer: Trainer) -> None:
        """Put the checkpoint's weights and optimiser state into the trainer."""
        self.put_back(trainer, "now")

        for name, weight in trainer.weights.items():
            for kind in STATE_KINDS:
                tensor = self.tensors.get(f"{kind}/{name}")
                if tensor is not None:  # A weight has only some kinds, and at first none.
                    trainer.optimizer.state[weight][kind] = tensor.to(weight.device)


def that_fit(trainer: Trainer, problems: list[Problem]) -> list[Problem]:
    """The problems that `trainer.fits`, found more quickly."""
    room = trainer.model.context - trainer.settings.gen_length
    return [p for p in problems if prompt_fits(trainer.tokenizer, trainer.task.prompt(p), room)]


def prompt_fits(tokenizer: Tokenizer, text: str, room: int) -> bool:
    """Whether a prompt takes at most `room` tokens."""
    # Tokenising is slow and seldom needed: a token holds at least a byte, and a template adds
    # under 200.
    if len(text.encode(errors="replace")) + 200 <= room:
        return True
    return len(encode_prompt(tokenizer, text)) <= room


def limited(data: Splits, limit: int) -> Splits:
    """The splits with at most `limit` problems for validation and for the test; with 0, all."""
    if not limit:
        return data

    # Validation comes in runs of like problems, such as 22 of one grid, so we spread out over it.
    size = len(data.validation)
    count = min(limit, size)
    validation = [data.validation[i * size // count] for i in range(count)]
    return replace(data, validation=validation, test=data.test[:limit])


def has_stepped(trainer: Trainer) -> bool:
    """An optimiser has no state before its first step."""
    return any(trainer.optimizer.state.values())
