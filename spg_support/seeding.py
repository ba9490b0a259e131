"""Where a run's randomness comes from.

Each use seeds itself from the run's seed and from its place in the run. So a checkpoint holds no
generator state, and nothing depends on how the work is cut into batches or shared among ranks.
A stored run goes on as it would have only while these strings stay exactly as they are.
"""

import zlib
from functools import lru_cache
from random import Random

from spg_support.task import Problem


def for_masks(seed: int, round: int, update: int, index: int) -> Random:
    return Random(f"masks {seed} {round} {update} {index}")


def for_rollout(seed: int, round: int, index: int) -> int:
    return zlib.crc32(f"rollout {seed} {round} {index}".encode())


def for_warm_start(seed: int) -> Random:
    return Random(f"warm start {seed}")


def draw_problems(problems: list[Problem], count: int, seed: int, round: int) -> list[Problem]:
    """A round's `count` problems. Rounds walk through the set, which each epoch shuffles anew."""
    drawn_before = (round - 1) * count
    drawn = []
    for number in range(drawn_before, drawn_before + count):
        epoch, place = divmod(number, len(problems))
        order = epoch_order(len(problems), seed, epoch)
        drawn.append(problems[order[place]])
    return drawn


@lru_cache(maxsize=1)
def epoch_order(size: int, seed: int, epoch: int) -> list[int]:
    return Random(f"epoch {seed} {epoch}").sample(range(size), size)
