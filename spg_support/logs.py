"""A run's logs: metrics.jsonl, with a row for each round, and the rollouts in completions/."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from spg_support import ranks
from spg_support.storage import json_lines, write

if TYPE_CHECKING:
    from spg import Rollout


def append_metrics(folder: Path, row: dict[str, Any]) -> None:
    if ranks.RANK == 0:
        with open(folder / "metrics.jsonl", "ab") as file:
            file.write(json_lines([row]))


def write_completions(folder: Path, round: int, rollouts: list[Rollout]) -> None:
    """Write all ranks' rollouts, in the order that a single rank would have."""
    mine = [(rollout.index, row_of(rollout, round)) for rollout in rollouts]
    by_index = dict(ranks.gather(mine))
    rows = [by_index[index] for index in sorted(by_index)]
    write(folder / "completions" / f"{round:05}.jsonl", rows)


def row_of(rollout: Rollout, round: int) -> dict[str, Any]:
    return {
        "round": round,
        "problem": rollout.problem,
        "completion": rollout.text,
        "reward": rollout.reward,
        "advantage": rollout.advantage,
        "correct": rollout.is_correct,
    }


def rewind(folder: Path, rows: list[dict[str, Any]]) -> None:
    """Take the logs back to a checkpoint, which has these rows. Later rounds will run again."""
    if ranks.RANK > 0:
        return

    path = folder / "metrics.jsonl"
    logged = path.read_bytes() if path.exists() else b""
    if logged != json_lines(rows):
        write(path, rows)

    for path in folder.glob("completions/*.jsonl"):
        if path.stem.isdigit() and int(path.stem) > len(rows):
            path.unlink()
