"""Several GPUs. Under torchrun each has one process, a rank. Alone, there is one rank.

Every rank holds the whole model, works on its share of the prompts, and takes the same steps.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
LOCAL_RANK = int(os.getenv("LOCAL_RANK", "0"))  # which of this machine's GPUs is ours
IS_ONE_NODE = int(os.getenv("LOCAL_WORLD_SIZE", RANKS)) == RANKS

# How long a rank waits for the others. NCCL's own 10 minutes are less than a slow download.
PATIENCE = timedelta(hours=6)


@contextmanager
def joined(device: str) -> Iterator[None]:
    """Connect to the other ranks for a while, unless the caller has done so already."""
    if device == "cuda":
        torch.cuda.set_device(LOCAL_RANK)
    if RANKS == 1 or dist.is_initialized():
        yield
        return

    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=PATIENCE)
    yield
    # We do not get here after a failure, when parting could wait for ever on the other ranks.
    dist.destroy_process_group()


def my_share(count: int) -> range:
    """Which of `count` things this rank works on."""
    return range(RANK, count, RANKS)


def gather(items: list) -> list:
    """Join all ranks' lists, and give each rank the result."""
    if RANKS == 1:
        return list(items)
    parts: list[list] = [[] for _ in range(RANKS)]
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def total(count: int) -> int:
    """Add up a count over the ranks."""
    return sum(gather([count]))


def wait_for_all() -> None:
    gather([])


def copy_from_first(weights: Iterable[nn.Parameter]) -> None:
    """Give every rank the weights of rank 0."""
    if RANKS > 1:
        for weight in weights:
            dist.broadcast(weight.data, src=0)


def add_up_gradients(weights: Iterable[nn.Parameter]) -> None:
    """Give every rank the sum of all ranks' gradients. Each must have one, if only of zeros."""
    if RANKS > 1:
        for weight in weights:
            dist.all_reduce(weight.grad)
