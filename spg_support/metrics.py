"""The figures of an update and of a round, gathered from all ranks."""

from __future__ import annotations

import math
import time
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch import Tensor

from spg_support.ranks import gather

if TYPE_CHECKING:
    from spg import Rollout

# Names with their values. A name comes up once for each part of the batch that reported it.
Figures = list[tuple[str, list[float]]]


def values_of(figures: Figures, wanted: str) -> list[float]:
    return [value for name, values in figures if name == wanted for value in values]


def mean_figure(figures: Figures, name: str) -> float | None:
    """None if there is no value, or one that is not finite: JSON has no NaN."""
    values = values_of(figures, name)
    if values and all(math.isfinite(value) for value in values):
        return fmean(values)
    return None


class UpdateTally:
    """Collects what the loss reports on each part of an update's batch."""

    def __init__(self) -> None:
        self.loss = 0.0
        self.reported: Figures = []
        self.has_overflowed = False

    def add(self, loss: Tensor, figures: dict[str, Tensor]) -> None:
        self.loss += loss.item()
        for name, values in figures.items():
            self.reported.append((name, values.tolist()))

    def is_finite(self, norm: float) -> bool:
        """Whether the gradient's norm and every rank's loss are finite. All ranks must ask."""
        total_loss = sum(gather([self.loss]))
        self.has_overflowed = not (math.isfinite(total_loss) and math.isfinite(norm))
        return not self.has_overflowed

    def figures(self, norm: float) -> Figures:
        logged_norm = math.nan if self.has_overflowed else norm
        return [("grad_norm", [logged_norm]), *gather(self.reported)]


class RoundTally:
    """Times a round from its making, and sums it up as one row of metrics.jsonl."""

    def __init__(self, round: int, group_size: int) -> None:
        self.round = round
        self.group_size = group_size
        self.began = time.perf_counter()

    def metrics(self, rollouts: list[Rollout], updates: list[Figures]) -> dict[str, Any]:
        rewards = [rollout.reward for rollout in rollouts]
        g = self.group_size
        groups = [rewards[start : start + g] for start in range(0, len(rewards), g)]

        # These columns are there even when the loss has reported nothing.
        figures: Figures = [("reward", gather(rewards)), ("grad_norm", [])]
        figures += [("elbo", []), ("eubo", [])]
        for reported in updates:
            figures += reported
        figures.append(("completion_length", gather([len(r.tokens) for r in rollouts])))
        figures.append(("correct", gather([r.is_correct for r in rollouts])))
        figures.append(("no_signal", gather([len(set(group)) == 1 for group in groups])))

        row: dict[str, Any] = {"round": self.round}
        for name, _ in figures:
            if name not in row:
                row[name] = mean_figure(figures, name)
        norms = values_of(figures, "grad_norm")
        row["skipped_updates"] = sum(not math.isfinite(norm) for norm in norms)
        row["seconds"] = time.perf_counter() - self.began
        return row
