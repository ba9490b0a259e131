"""How many CPU threads the tiny model gets.

On an idle machine two threads are about one and a half times as fast as one. But they wait for
each other after every small operation, so on a busy machine they are many times slower.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

WINDOW = 3.0  # seconds over which we count the cores that we are getting
CORES_NEEDED = 1.5  # With fewer, the threads are waiting for other programs.


@contextmanager
def tiny_threads() -> Iterator[None]:
    """Train on two threads while the machine is idle, and else on one. OMP_NUM_THREADS wins."""
    if os.environ.get("OMP_NUM_THREADS"):
        yield
        return

    before = torch.get_num_threads()
    second_thread = SecondThread(is_wanted=before > 1 and rounds_alike())
    torch.set_num_threads(1)
    try:
        with register_optimizer_step_post_hook(second_thread.after_step):
            yield
    finally:
        torch.set_num_threads(before)


def rounds_alike() -> bool:
    """Whether two threads give the very same sums as one, in a product like a weight's gradient.

    Where they do not, a run's result would depend on how busy the machine was.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(64, 2500, generator=generator)
    gradients = torch.randn(2500, 256, generator=generator)

    products = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        products.append(inputs @ gradients)
    return torch.equal(*products)


class SecondThread:
    """Takes a second thread at the first optimiser step, and gives it up if cores run short."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self.window_start: tuple[float, float] | None = None  # by the clock, and in CPU time

    def after_step(self, *_: object) -> None:
        if not self.is_wanted:
            return

        clock = time.perf_counter()
        cpu = time.process_time()
        if self.window_start is None:
            torch.set_num_threads(2)
            self.window_start = (clock, cpu)
            return

        clock_then, cpu_then = self.window_start
        if clock - clock_then < WINDOW:
            return
        self.window_start = (clock, cpu)

        cores = (cpu - cpu_then) / (clock - clock_then)
        if cores < CORES_NEEDED:
            torch.set_num_threads(1)
            self.is_wanted = False
