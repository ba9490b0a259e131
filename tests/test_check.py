"""--check, and what a run says about its own health."""

import ast
import itertools
import json
import math
import os
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import LETTERS, ROOT, letters, lines, make_trainer, refused, run, start, trainable
from tqdm import tqdm

import spg
from spg_support import check
from tasks import Splits

pytestmark = pytest.mark.usefixtures("here")
NO_SIGNAL = replace(LETTERS, reward=lambda problem, text: 0.25, is_correct=lambda *_: False)
PROBLEMS = [{"question": "a"}, {"question": "bc"}]


def test_a_check_changes_no_weight_and_leaves_nothing(llada, here, capsys):
    trainer = make_trainer(llada)
    before = trainable(trainer.model)
    figures = run("--model", "x", "--check", model=trainer.model, tokenizer=trainer.tokenizer)
    assert trainable(trainer.model) == before and not list(here.iterdir())
    said = capsys.readouterr().out
    assert said.count("  reward ") == 4 and "passed" in said
    assert figures["share_with_signal"] > 0 and figures["peak_gib"] > 0.1


def test_it_counts_the_answers_that_are_correct_and_those_that_are_cut_off(llada, capsys):
    trainer = make_trainer(llada)
    bonus = 2 * (torch.arange(264) == trainer.model.eos_id)
    trainer.model.ff_out.register_forward_hook(lambda _, inputs, logits: logits + bonus)
    task = replace(LETTERS, is_correct=lambda problem, text: letters(problem, text) > 0.1)
    fit = partial(spg.fit, task, trainer.model, trainer.tokenizer)
    figures = fit(check=True)

    # Its groups are those of the run's first round.
    answers = []

    def note(model, batch, update):
        answers.extend(batch)
        return spg.spg_loss(model, batch, update)

    fit(loss=note, rounds=1, updates=1)
    correct = sum(c.is_correct for c in answers) / 12
    cut_off = sum(c.tokens[-1] != 256 for c in answers) / 12
    assert 0 < figures["share_correct"] == correct < 1
    assert 0 < figures["share_cut_off"] == cut_off < 1
    assert figures["reward"] == pytest.approx(sum(c.reward for c in answers) / 12)

    said = capsys.readouterr().out
    assert re.search(f"correct: {correct:.0%}.*\n.*cut off.* {cut_off:.0%}", said)
    assert f"reward: {figures['reward']:.2f}" in said


def test_it_shows_each_pass_of_the_sampler(llada, monkeypatch, capsys):
    monkeypatch.setattr(check, "tqdm", lambda **options: tqdm(**options | {"mininterval": 0}))
    run("--model", llada, "--check")
    counts = re.findall(r"sampling[^\r]*?(\d+) passes", capsys.readouterr().err)
    assert counts == ["0", "1", "2", "3", "4"]  # All 12 answers are written together, in 4 steps.


def test_it_tries_the_longest_and_shortest_prompts_in_full_batches(llada, capsys):
    train = [{"question": "x" * length} for length in range(42, 60)]
    splits = Splits(train, [{"question": "z" * 41}], [{"question": "y" * 91}])
    task = replace(NO_SIGNAL, load=lambda *_: splits)
    trainer = make_trainer(llada)
    shapes = set()

    def note(model, inputs):
        shapes.add((*inputs[0].shape, torch.is_grad_enabled()))

    trainer.model.register_forward_pre_hook(note)
    flags = ["--model", "x", "--check", "--batch-tokens", 650, "--rollout-tokens", 550]
    figures = run(*flags, task=task, model=trainer.model, tokenizer=trainer.tokenizer)

    # A row has its question, one token of the template and 8 of the answer. There are 2 copies.
    assert {(5, 100, False), (6, 100, True), (11, 50, False), (12, 50, True)} <= shapes
    assert figures["share_with_signal"] == 0 and "passed" not in capsys.readouterr().out


def test_the_projections_by_hand_and_against_a_real_run(llada, here, monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count(step=3600).__next__)
    monkeypatch.setattr(check, "time", clock)  # Whatever is timed takes an hour.
    monkeypatch.setattr(spg, "time", clock)
    flags = ["--model", llada, "--prompts", 16, "--rounds", 5, "--lora-rank", 64, "--out", "a"]
    figures = run(*flags, "--check")

    # It timed 8 groups and 7 problems. A round has 16 groups and 2 updates. The start and three
    # rounds are validated.
    wanted = {"rounds": 5 * 2 * (1 + 2), "validation": 4, "tests": 2}
    assert figures["hours"] == pytest.approx(wanted)

    run(*flags)
    checkpoint = (here / "a/checkpoint.safetensors").stat().st_size
    adapter = (here / "a/adapter/adapter_model.safetensors").stat().st_size
    assert figures["disk_gib"] * 2**30 == pytest.approx(2 * (checkpoint + adapter), rel=0.05)


@pytest.mark.parametrize("peak, spills", [(19, False), (21, True)])
def test_a_peak_above_what_was_free_fails_the_check(monkeypatch, peak, spills):
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: peak * 2**30)
    with pytest.raises(ValueError, match="spills") if spills else nullcontext():
        assert check.report_memory(spg.Settings(), 20, spg.gather) == peak


# ---- While it runs ----


@pytest.mark.parametrize("eos_bonus, is_cut_off", [(-99, True), (99, False)])
def test_a_run_with_no_signal_says_so_and_why(capsys, eos_bonus, is_cut_off):
    model = spg.tiny_model()
    bonus = eos_bonus * (torch.arange(100) == model.eos_id)
    model.ff_out.register_forward_hook(lambda _, inputs, logits: logits + bonus)
    before = trainable(model)

    summary = spg.fit(NO_SIGNAL, model, spg.TinyTokenizer(), rounds=12, eval_every=0)
    assert not summary["has_stepped"] and trainable(model) == before
    said = capsys.readouterr().out
    assert said.count("signal") == 2 and "gradient" in said  # in rounds 1 and 10
    assert ("--gen-length" in said) == is_cut_off


def test_a_healthy_run_gives_no_warning(capsys):
    assert run("--tiny", "--rounds", 12)["has_stepped"]
    assert "Warning" not in capsys.readouterr().out


def test_the_metrics_show_a_collapse_and_no_weight_moves_in_it(llada):
    trainer = make_trainer(llada)
    healthy = trainer.run_round(PROBLEMS, 1)
    assert healthy["no_signal"] < 1 and healthy["elbo"] < 0 < healthy["grad_norm"]

    bonus = 99 * (torch.arange(264) == trainer.model.eos_id)
    trainer.model.ff_out.register_forward_hook(lambda _, inputs, logits: logits + bonus)
    before = trainable(trainer.model)
    wanted = {"no_signal": 1, "completion_length": 1, "grad_norm": 0, "elbo": None}
    assert trainer.run_round(PROBLEMS, 2).items() >= wanted.items()
    assert trainable(trainer.model) == before  # Neither momentum nor weight decay has acted.


def nan_loss(model, batch, update):
    return spg.spg_loss(model, batch, update)[0] + math.nan, {}


def nan_gradient(model, batch, update):
    return (0 * spg.spg_loss(model, batch, update)[0]).abs().sqrt(), {}


@pytest.mark.parametrize("loss", [nan_loss, nan_gradient])
def test_a_non_finite_step_is_skipped_and_many_stop_the_run(llada, here, loss):
    trainer = make_trainer(llada, loss=loss)
    before = trainable(trainer.model)
    assert trainer.run_round(PROBLEMS, 1)["skipped_updates"] == 2
    assert trainable(trainer.model) == before and not trainer.optimizer.state

    with refused("finite.*--lr"):
        run("--model", llada, "--rounds", 99, "--out", "a", loss=loss)
    assert "NaN" not in (here / "a/metrics.jsonl").read_text()


def test_a_run_goes_on_after_a_few_non_finite_steps(llada):
    def sometimes(model, batch, update):
        return (nan_loss if update.round == 2 else spg.spg_loss)(model, batch, update)

    run("--model", llada, "--out", "a", loss=sometimes)
    assert [row["skipped_updates"] for row in lines("a/metrics.jsonl")] == [0, 2, 0, 0]


def test_an_advantage_of_nan_is_named():
    def normalised(rewards):
        return spg.group_advantages(rewards) / rewards.std(dim=-1, keepdim=True)

    with refused("advantage.*finite"):
        run("--tiny", task=NO_SIGNAL, advantage=normalised)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: math.nan, lambda: None])
def test_a_failing_reward_names_its_problem(fault):
    def reward(problem, text):
        return fault() if problem["question"] == "3???" else 0.0

    with refused(r"reward.*'3\?\?\?'"):
        run("--tiny", task=replace(LETTERS, reward=reward))


@pytest.mark.parametrize("fail", [lambda: torch.empty(2**60), lambda: bytes(2**62)])
def test_running_out_of_memory_names_the_flags(fail):
    with refused("memory.*--batch-tokens 8192"):
        run("--tiny", loss=lambda *_: fail())


def test_any_other_runtime_error_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="size"):
        run("--tiny", loss=lambda *_: torch.ones(2) + torch.ones(3))


def slips(*_):
    a, b = 1, 2, 3
    return a + b


def misuses_a_library(*_):
    json.loads("{")


def has_much_to_say(*_):
    raise ValueError("two\nlines")


@pytest.mark.parametrize("part", ["loss", "reward", "prompt"])
@pytest.mark.parametrize("faulty", [slips, misuses_a_library, has_much_to_say])
def test_a_user_s_value_error_is_one_line_that_ends_with_its_place(part, faulty):
    given = {"loss": faulty} if part == "loss" else {"task": replace(LETTERS, **{part: faulty})}
    line = faulty.__code__.co_firstlineno + 1
    with refused(rf"\({re.escape(__file__)}, line {line}\)$"):
        run("--tiny", **given)


def test_a_user_s_os_error_has_its_place_and_no_word_of_checkpoints():
    with refused(rf"absent.*\({re.escape(__file__)}, line \d+\)$") as refusal:
        run("--tiny", task=replace(LETTERS, prompt=lambda problem: os.stat("absent")))
    assert "checkpoint" not in str(refusal.value)


@pytest.mark.parametrize(
    "file, line",
    [
        ("spg.py", "    per_copy = mean_where("),
        ("spg.py", "    vocabulary = tokenizer.get_vocab()"),
        ("tasks.py", "    digits = grader.find_digits("),
    ],
)
def test_a_slip_in_our_own_files_has_its_place(llada, here, file, line):
    for name in ("spg.py", "tasks.py"):
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "spg_support", "spg_support")
    above, _, below = (here / file).read_text("utf-8").partition(line)
    (here / file).write_text(f"{above}    a, b, c = 1, 2\n{line}{below}", "utf-8")

    model = ["--model", llada] if "tokenizer" in line else ["--tiny", "--warm-steps=1"]
    _, errors = start("spg.py", *model, "--eval-data=", "--eval-limit=1").communicate()
    number = above.count("\n") + 1
    assert re.search(rf"error: .*unpack.*{file}, line {number}\)\n$", errors)


def test_a_library_s_value_error_has_a_place_and_our_own_refusals_have_none():
    with refused(r"spg.py, line \d+\)$"):
        run("--tiny", advantage=ast.literal_eval)
    with refused(rf"\({re.escape(__file__)}, line \d+\)$"):
        run("--tiny", "--ask={}", task=replace(LETTERS, prompt=slips))
    for flags in (["--tiny", "--gen-length=4"], ["--model=."], ["--tiny", "--ask=no JSON"]):
        with refused("--") as refusal:
            run(*flags)
        assert ".py, line" not in str(refusal.value)
