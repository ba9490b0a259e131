"""What can be done with a stored run: --from-run, --last, --first, and `load`."""

import os
import shlex
import shutil

import pytest
import torch
from helpers import (
    LETTERS,
    ROOT,
    best_at_validation,
    command,
    files,
    outcome,
    refused,
    run,
    start,
    stored,
    texts,
    trainable,
)

import spg

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(scope="module", params=["tiny", "llada"])
def source(request, llada, tmp_path_factory):
    """A run with a sampler of its own, whose best round is not its last."""
    model = ["--tiny"] if request.param == "tiny" else ["--model", llada, "--lora-rank", 3]
    folder = tmp_path_factory.mktemp("source")
    run(*model, "--gen-length=12", "--denoise-steps=6", "--out", folder, task=best_at_validation(1))
    return folder


def test_a_stored_run_gives_its_own_answers_again(source):
    run("--from-run", source, "--eval-only", "--out", "a")
    wanted = texts(source / "generations.jsonl")
    assert texts("a/generations.jsonl") == wanted
    assert run("--from-run", source, "--ask", '{"question": "0"}')["completion"] == wanted[0]


@pytest.mark.parametrize("flags, kind", [([], "best"), (["--last"], "now")])
def test_training_goes_on_from_the_best_or_the_last_weights(source, flags, kind):
    assert stored(source, "best") != stored(source, "now")
    shutil.copytree(source, "copy")
    run("--from-run", "copy", *flags, "--lr", 0, "--rounds", 1, "--out", "a")
    assert stored("a", "now") == stored(source, kind)

    shutil.rmtree("copy")  # The new run has weights of its own.
    assert run("--out", "a", "--resume", "--rounds", 2)["settings"]["gen_length"] == 12


def test_a_program_s_task_is_not_mistaken_for_one_of_ours(source):
    with refused("own task"):
        command("--from-run", source, "--eval-only")
    assert command("--from-run", source, "--task", "countdown", "--ask", "1 2=3")["steps"]


def test_the_first_weights_repeat_a_run_exactly_without_its_warm_start(monkeypatch):
    run("--tiny", "--seed", 3, "--omega", 0.7, "--muon", "--rounds", 2, "--out", "a")
    run("--out", "a", "--resume", "--rounds", 4)
    monkeypatch.setattr(spg, "warm_start", lambda *_: pytest.fail("it has been done"))
    run("--from-run", "a", "--first", "--out", "b")
    assert outcome("b") == outcome("a")

    run("--from-run", "b", "--first", "--omega", 0, "--out", "c")
    assert stored("c", "first") == stored("a", "first") and stored("c", "now") != stored("a", "now")


def test_a_lora_run_keeps_no_first_weights_and_says_so(llada):
    run("--model", llada, "--rounds", 1, "--out", "a")
    assert not stored("a", "first")
    with refused("--first"):
        run("--from-run", "a", "--first")


def test_the_commands_that_a_run_prints_can_be_pasted():
    flags = ["--task=countdown", "--tiny", "--warm-steps=1", "--rounds=1", "--eval-limit=1"]
    flags.append("--prompts=1")
    process = start(ROOT / "spg.py", *flags, "--out", "my run")
    said, bars = process.communicate()
    assert "reward=" in bars and "\033" not in said + bars

    idea, ask = (shlex.split(line.partition(": ")[2]) for line in said.splitlines()[-2:])
    assert idea[1] == ask[1] == str(ROOT / "spg.py")
    assert command(*idea[2:])["settings"]["rounds"] == 40
    assert command(*ask[2:-1], "1 2=3")["steps"]


def test_load_gives_the_best_weights_and_touches_nothing(source, here):
    before = files(source)
    generator = torch.get_rng_state()
    model, tokenizer = spg.load(source)
    assert trainable(model) == stored(source, "best")
    assert files(source) == before and not files(here) and torch.get_rng_state().equal(generator)

    (written,) = spg.generate(model, [spg.encode_prompt(tokenizer, "0")], 12, 6, 4).tolist()
    tokens = spg.valid_tokens(written, model.eos_id)
    text = spg.decode_completion(tokenizer, tokens, model.eos_id)
    assert text == texts(source / "generations.jsonl")[0]


def test_load_is_told_where_a_base_has_moved(llada):
    run("--model", shutil.copytree(llada, "base"), "--rounds", 1, "--out", "a")
    os.rename("base", "moved")
    assert trainable(spg.load("a", "moved")[0]) == stored("a", "best")


def test_load_needs_a_program_s_own_model():
    spg.fit(LETTERS, spg.tiny_model(), spg.TinyTokenizer(), rounds=1, out="a")
    with pytest.raises(ValueError, match="own model"):
        spg.load("a")
    assert trainable(spg.load("a", spg.tiny_model())[0]) == stored("a", "best")
