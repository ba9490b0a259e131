"""The choice of a run's best weights, on validation."""

from spg_support.checkpoint import as_kind, of_kind, overwrite
from spg_support.run import Run
from spg_support.show import say


class Best:
    """Keeps the weights with the highest merit: their accuracy, and then their reward."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.merit: tuple[float, float] | None = None

        # Find the merit to beat. No stored one would do: the problems or the reward may differ.
        best_weights = of_kind(run.tensors, "best")
        if run.data.validation and best_weights and not self.has_ended():
            run.tensors |= as_kind(run.trainer.weights, "now")
            overwrite(run.trainer.weights, best_weights)
            score = self.score(run.state.best_round)
            self.merit = (score["accuracy"], score["reward"])
            overwrite(run.trainer.weights, of_kind(run.tensors, "now"))

            if not run.rounds_done:  # A curve of the validations begins here.
                run.state.start_accuracy = score["accuracy"]
                run.save()

    def score(self, round: int | None) -> dict[str, float]:
        score, _ = self.run.trainer.evaluate(self.run.data.validation, "validation")
        whose = f"Round {round}" if round else "The start"
        say(f"{whose}: {score['accuracy']:.1%} correct on validation")
        return score

    def validate(self, round: int) -> dict[str, float]:
        """Keep this round's weights unless others did better. Returns its figures, for the log."""
        run = self.run
        figures = {}
        if run.data.validation:
            score = self.score(round)
            for name, value in score.items():
                if name.endswith(("accuracy", "reward")):
                    figures[f"validation_{name}"] = value
            if run.data.is_limited:
                figures["validation_limit"] = run.s.eval_limit

            # A tie goes to the later round, but the start has to be beaten.
            merit = (score["accuracy"], score["reward"])
            is_worse = self.merit is not None and merit < self.merit
            ties_with_start = merit == self.merit and not run.state.best_round
            if is_worse or ties_with_start:
                run.state.best_round = run.state.best_round or 0
                return figures
            self.merit = merit

        run.state.best_round = round
        run.tensors |= as_kind(run.trainer.weights, "best")
        return figures

    def has_ended(self) -> bool:
        """Whether the last round has been run, and its weights have competed with the best."""
        run = self.run
        if run.rounds_done < run.s.rounds:
            return False
        was_validated = "validation_accuracy" in run.state.metrics[-1]
        return was_validated or run.state.best_round == run.rounds_done

    def put_back(self) -> None:
        """End the rounds, and give the model the best weights."""
        run = self.run
        if not self.has_ended():  # A lower --rounds may end a resumed run between two validations.
            run.state.metrics[-1] |= self.validate(run.rounds_done)
            run.save()
            run.rewind_logs()
        overwrite(run.trainer.weights, of_kind(run.tensors, "best"))
