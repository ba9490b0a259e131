"""Two real nodes on loopback must do what one does. As a script, this file is one of them."""

import json
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import LETTERS, gradient, lines, make_trainer, outcome, run, start
from safetensors.torch import load_file, save_file

import spg
from experiments import evaluate
from spg_support import gpu, launch

# Rank 1 gets both dull problems.
PROBLEMS = [{"question": text} for text in ("a", "dull", "bcdefg", "dull", "hi")]
TASK = replace(
    LETTERS, reward=lambda p, text: 0.0 if p["question"] == "dull" else LETTERS.reward(p, text)
)
CASES = {
    "whole": (LETTERS, PROBLEMS, 8192),
    "cut": (LETTERS, PROBLEMS, 1),
    "no signal on rank 1": (TASK, PROBLEMS, 8192),
    "no prompt for rank 1": (LETTERS, PROBLEMS[:1], 8192),
}


def one_round(llada, task, problems, batch_tokens):
    trainer = make_trainer(llada, task, updates=1, batch_tokens=batch_tokens, max_grad_norm=1e9)
    trainer.run_round(problems, 1)
    return gradient(trainer)


def note_the_start(llada, folder):
    """Start a run and a test of a model from the Hub, and note in one file what each rank does."""

    def note(event):
        with open(folder / "start.txt", "a") as file:
            file.write(f"{spg.RANK} {event}\n")

    def download(name, **options):
        time.sleep(0.1)  # Long enough for the other rank to come too, if it does not wait.
        note("downloads")
        return llada

    def size_batches(model, s):
        note("sizes")
        raise InterruptedError

    # The ranks believe that they have GPUs, but the model stays on the CPU.
    all_reduce, make_model = torch.distributed.all_reduce, spg.make_model
    with (
        patch("huggingface_hub.snapshot_download", download),
        patch("torch.distributed.all_reduce", lambda t: note(t.numel()) or all_reduce(t)),
        patch.object(launch, "take_device", lambda *_: "cuda"),
        patch.object(spg, "make_model", lambda s, state, _: make_model(s, state, "cpu")),
        patch.object(gpu, "size_batches", size_batches),
    ):
        with pytest.raises(InterruptedError):
            spg.fit(LETTERS, model="some/llada", out=folder / "start")
        flags = ["--task=countdown", "--model=some/llada", "--eval-data=", "--lengths=32"]
        with pytest.raises(SystemExit):
            evaluate.main([*flags, f"--out={folder}/start"])


def work_as_a_rank(llada, folder):
    note_the_start(llada, folder)
    run("--model", llada, "--check")
    graded, written, replace_file = [], [], Path.replace
    Path.replace = lambda self, target: written.append(target.name) or replace_file(self, target)
    counting = replace(
        LETTERS, is_correct=lambda problem, text: graded.append(problem["question"]) or True
    )
    run("--model", llada, "--eval-only", "--out", folder / "test", task=counting)
    run("--tiny", "--out", folder / "whole")
    run("--tiny", "--rounds", 2, "--out", folder / "resumed")
    model = spg.tiny_model()  # Whatever its weights, the checkpoint's replace them.
    spg.fit(LETTERS, model, spg.TinyTokenizer(), resume=True, rounds=4, out=folder / "resumed")

    def overflow_on_rank_1(model, batch, update):
        return spg.spg_loss(model, batch, update)[0] + (torch.inf if spg.RANK else 0), {}

    torch.manual_seed(spg.RANK)  # A model that the caller builds may differ between ranks.
    own = spg.Trainer(LETTERS, spg.tiny_model(), None, spg.Settings()).weights["wte.weight"].data
    skipped = make_trainer(llada, loss=overflow_on_rank_1).run_round(PROBLEMS, 1)["skipped_updates"]
    tensors = {name: one_round(llada, *case) for name, case in CASES.items()}
    save_file(tensors | model.state_dict() | {"own": own}, folder / f"{spg.RANK}.safetensors")
    (folder / f"{spg.RANK}.json").write_text(
        json.dumps({"graded": graded, "written": written, "skipped": skipped})
    )


@pytest.fixture(scope="module")
def ranks(llada, tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("this test uses gloo: run it with CUDA_VISIBLE_DEVICES empty")
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    # Two nodes of one process each, which meet on loopback.
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    nodes = [start(*torchrun, f"--node-rank={i}", __file__, llada, folder) for i in range(2)]
    try:
        (said, errors), (second_said, _) = (node.communicate(timeout=300) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], errors
    assert said.count("Test after") == 4 and "of 4\n" in said and not second_said
    return folder


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_one_process(ranks, llada, name):
    wanted = one_round(llada, *CASES[name][:2], 8192)
    assert wanted.norm() > 1e-3
    found = load_file(ranks / "1.safetensors")[name]
    torch.testing.assert_close(found, wanted, atol=1e-7, rtol=1e-4)


def test_rank_0_downloads_first(ranks):
    events = (ranks / "start.txt").read_text().splitlines()
    downloads = [event[0] for event in events if "downloads" in event]
    assert "".join(downloads) == "0011" * 2  # the small files and the weights, in two commands


@pytest.mark.parametrize("rank", "01")
def test_gradients_are_added_up_once_before_the_batches_are_sized(ranks, rank):
    events = [
        line[2:] for line in (ranks / "start.txt").read_text().splitlines() if line[0] == rank
    ]
    assert str(48 * 4) in events[: events.index("sizes")]  # the largest matrix of the adapter


def test_the_ranks_stay_equal(ranks):
    assert (ranks / "0.safetensors").read_bytes() == (ranks / "1.safetensors").read_bytes()


def test_each_problem_is_graded_once_one_rank_writes_and_both_skip_an_overflow(ranks):
    (first,), (second,) = lines(ranks / "0.json"), lines(ranks / "1.json")
    questions = [problem["question"] for problem in LETTERS.load("", "", False).test]
    assert sorted(first["graded"] + second["graded"]) == questions and second["graded"]
    answers = lines(ranks / "test/generations.jsonl")
    assert [row["problem"]["question"] for row in answers] == questions
    assert first["written"] and not second["written"]
    assert first["skipped"] == second["skipped"] == 2


def test_a_whole_run_is_that_of_one_process_but_for_rounding(ranks, tmp_path):
    run("--tiny", "--out", tmp_path)
    wanted = lines(tmp_path / "completions/00001.jsonl")
    assert lines(ranks / "whole/completions/00001.jsonl") == wanted and len(wanted) == 12
    for ours, alone in zip(outcome(ranks / "whole")["metrics"], outcome(tmp_path)["metrics"]):
        for name in ("reward", "grad_norm", "elbo", "eubo"):
            assert ours[name] == pytest.approx(alone[name], rel=1e-3)


def test_resuming(ranks):
    assert outcome(ranks / "resumed") == outcome(ranks / "whole")


if __name__ == "__main__":
    with launch.connected("cpu"):
        work_as_a_rank(sys.argv[1], Path(sys.argv[2]))
