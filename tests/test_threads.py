"""On a busy machine, more threads make the tiny model slower."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import LETTERS, run

from spg_support import threads


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("asked_for, used", [("", 1), ("2", 2)])
def test_a_tiny_run_begins_on_one_thread_unless_told(
    two_threads, monkeypatch, tmp_path, asked_for, used
):
    monkeypatch.setenv("OMP_NUM_THREADS", asked_for)
    counts = set()

    def reward(problem, text):
        counts.add(torch.get_num_threads())
        return 0

    task = replace(LETTERS, reward=reward)
    run("--tiny", "--warm-steps", 0, "--eval-only", "--out", tmp_path, task=task)
    assert counts == {used}
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    "cores, is_alike, wanted",
    [
        ([2, 1.9, 1.8, 2], True, [2, 2, 2, 2]),
        ([2, 1.9, 1.2, 2], True, [2, 2, 1, 1]),
        ([2, 2, 2, 2], False, [1, 1, 1, 1]),
    ],
)
def test_training_keeps_a_second_thread_only_while_it_gets_a_core(
    two_threads, monkeypatch, cores, is_alike, wanted
):
    now = SimpleNamespace(clock=0.0, cpu=0.0)
    clocks = SimpleNamespace(perf_counter=lambda: now.clock, process_time=lambda: now.cpu)
    monkeypatch.setattr(threads, "time", clocks)
    monkeypatch.setattr(threads, "rounds_alike", lambda: is_alike)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    counts = []
    with threads.tiny_threads():
        for share in cores:
            now.clock += 10
            now.cpu += 10 * share
            optimizer.step()
            counts.append(torch.get_num_threads())
    assert counts == wanted

    # Afterwards the count is as it was, and no step changes it.
    now.clock += 10
    optimizer.step()
    assert torch.get_num_threads() == 2
