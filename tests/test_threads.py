"""On a busy machine, more threads make the tiny model slower."""

from dataclasses import replace

import pytest
import torch
from helpers import LETTERS, run


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("asked_for, used", [("", 1), ("2", 2)])
def test_a_tiny_run_takes_one_thread_unless_told(
    two_threads, monkeypatch, tmp_path, asked_for, used
):
    monkeypatch.setenv("OMP_NUM_THREADS", asked_for)
    counts = set()

    def reward(problem, text):
        counts.add(torch.get_num_threads())
        return 0

    run("--tiny", "--eval-only", "--out", tmp_path, task=replace(LETTERS, reward=reward))
    assert counts == {used}
    assert torch.get_num_threads() == 2
