"""Whole runs: they learn, they report, and they stay safe when numbers or rewards go wrong."""

import json
import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from helpers import LETTERS, lines, make_trainer, run

import spg
from experiments.ablate import shuffled_advantages
from tasks import TASKS, Splits, Task
from test_spg import MASK, SETTINGS, Digits, Toy

PROBLEMS = [{"question": "a"}, {"question": "bc"}]
FILES = {
    "sudoku": ("test_sudoku_split_new.csv", "test_sudoku_split_new.csv"),
    "countdown": ("countdown_cd3_test.jsonl", "countdown_cd3_test.jsonl"),
    "gsm8k": ("gsm8k_train.jsonl", "gsm8k_test.jsonl"),
    "math500": ("math500_test.jsonl", "math500_test.jsonl"),
}


def weights(trainer):
    return torch.cat([p.detach().flatten() for p in trainer.weights.values()])


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("is_tiny", [False, True])
def test_each_task_runs_on_its_real_files(shared, tmp_path, capsys, name, is_tiny):
    train, test = (
        (shared / "data" / file).read_text().splitlines(keepends=True) for file in FILES[name]
    )
    header = train[:1] if name == "sudoku" else []
    (tmp_path / "train").write_text("".join(header + train[-12:]))
    (tmp_path / "test").write_text("".join(test[: 2 + len(header)]))
    model = (
        ["--tiny", "--warm-steps", 1] if is_tiny else ["--model", shared / "reference/llada-mini"]
    )
    flags = ["--rounds=2", "--prompts=1", "--group-size=2", "--gen-length=4", "--block-length=4"]
    files = [
        "--train-data",
        tmp_path / "train",
        "--eval-data",
        tmp_path / "test",
        "--out",
        tmp_path / "run",
    ]
    run(*model, *flags, "--lora-rank=2", *files, task=TASKS[name])
    summary, said = json.loads((tmp_path / "run/summary.json").read_text()), capsys.readouterr().out
    assert (
        summary["before"]["n"]
        == summary["after"]["n"]
        == len(lines(tmp_path / "run/generations.jsonl"))
        == 2
    )
    assert summary["after"]["too_long"] == 0 and ("cell_accuracy" in summary["after"]) == (
        name == "sudoku"
    )
    assert (
        summary["device"]
        and summary["dtype"]
        and torch.__version__.startswith(summary["versions"]["torch"])
    )
    assert [row["round"] for row in lines(tmp_path / "run/metrics.jsonl")] == [1, 2]
    assert (tmp_path / "run/adapter").exists() != is_tiny and (
        "Using the tiny model" in said
    ) == is_tiny
    assert ("only checks the pipeline" in said) == (is_tiny and name in ("gsm8k", "math500"))
    assert "Test before" in said and "95% interval" in said and str(tmp_path / "run") in said


@pytest.mark.parametrize("sign", [1, -1])
def test_lora_follows_the_reward_and_the_base_stays_as_it_was(llada, sign):
    task = replace(LETTERS, reward=lambda problem, text: sign * LETTERS.reward(problem, text))
    trainer = make_trainer(llada, task, group_size=16, temperature=0.5, lr=2e-2)
    base = {name: p.clone() for name, p in trainer.model.named_parameters() if "lora" not in name}
    rewards = [trainer.run_round(PROBLEMS, round)["reward"] for round in range(1, 21)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.05
    assert all(
        torch.equal(p, base[name])
        for name, p in trainer.model.named_parameters()
        if "lora" not in name
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_tiny_model_learns_from_rewards_and_not_from_shuffled_ones(tmp_path, seed):
    gains = []
    for advantage in (spg.group_advantages, shuffled_advantages):
        flags = f"--tiny --seed {seed} --warm-steps 40 --rounds 15 --prompts 8 --updates 1"
        flags += " --lr 5e-4 --eval-every 0"
        run(*flags.split(), "--out", out := tmp_path / advantage.__name__, advantage=advantage)
        rewards = [row["reward"] for row in lines(out / "metrics.jsonl")]
        gains.append(fmean(rewards[-3:]) - fmean(rewards[:3]))
    assert gains[0] > 0.15 > gains[1]


def test_training_ends_on_the_weights_that_did_best_on_validation(tmp_path):
    """Validation wants the answer that the model starts with, and training teaches the opposite."""
    model = Toy(1)
    model.teach([MASK], position=0, chances=[0.7, 0.3, 0])
    zero = [{"answer": "0"}]
    one = [{"answer": "1"}]
    splits = Splits(train=one, validation=zero, test=one)

    def is_correct(problem, text):
        return text == problem["answer"]

    task = Task("digit", lambda *_: splits, lambda p: p["answer"], is_correct, is_correct)
    settings = replace(SETTINGS, gen_length=1, block_length=1, lr=0.1, rounds=10, eval_every=1)
    summary = spg.train(task, model, Digits(), settings=replace(settings, out=str(tmp_path)))

    # The logits start log(0.7 / 0.3) = 0.85 apart, and each of the two moves by about lr a round.
    assert summary["best_round"] == 4
    assert 0.5 < model.probabilities([MASK])[0, 0] < 0.55


def test_the_metrics_show_a_collapse(llada):
    trainer = make_trainer(llada)
    healthy = trainer.run_round(PROBLEMS, 1)
    assert (
        healthy["no_signal"] < 1
        and healthy["completion_length"] > 6
        and healthy["elbo"] < 0 < healthy["grad_norm"]
    )
    trainer.model.ff_out.register_forward_hook(
        lambda _, inputs, logits: logits + 99 * (torch.arange(264) == 256)
    )
    before, collapsed = weights(trainer), trainer.run_round(PROBLEMS, 2)
    assert [collapsed[key] for key in ("no_signal", "completion_length", "grad_norm", "elbo")] == [
        1,
        1,
        0,
        None,
    ]
    assert torch.equal(
        weights(trainer), before
    )  # Neither momentum nor weight decay acts without a signal.


def test_text_after_the_end_is_never_graded(llada, monkeypatch):
    trainer, (a, b), eos, eot = make_trainer(llada), (64, 65), 256, 258
    monkeypatch.setattr(
        spg,
        "generate",
        lambda *_, **__: torch.tensor([[a, eos, b, b], [a, eot, b, eos], [a, b, a, b]]),
    )
    done = [
        (len(tokens), text)
        for _, tokens, text in trainer.complete([[1]] * 3, [0] * 3, greedy=False)
    ]
    assert done == [(2, "a"), (4, "a"), (4, "abab")]


def nan_loss(model, batch, update):
    return spg.spg_loss(model, batch, update)[0] + math.nan, {}


def nan_gradient(model, batch, update):
    return (0 * spg.spg_loss(model, batch, update)[0]).abs().sqrt(), {}


@pytest.mark.parametrize("loss", [nan_loss, nan_gradient])
def test_a_non_finite_step_is_skipped_and_many_stop_the_run(llada, tmp_path, capsys, loss):
    trainer = make_trainer(llada, loss=loss)
    before = weights(trainer)
    assert trainer.run_round(PROBLEMS, 1)["skipped_updates"] == 2
    assert torch.equal(weights(trainer), before) and not trainer.optimizer.state
    with pytest.raises(SystemExit, match="last 5 rounds was non-finite"):
        run("--model", llada, "--rounds", 99, "--out", tmp_path, loss=loss)
    assert (
        "Round 1: skipped 2" in capsys.readouterr().out
        and "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    )


def test_a_run_goes_on_after_a_few_non_finite_steps(llada, tmp_path):
    def sometimes(model, batch, update):
        return (nan_loss if update.round == 2 else spg.spg_loss)(model, batch, update)

    run("--model", llada, "--out", tmp_path, loss=sometimes)
    assert [row["skipped_updates"] for row in lines(tmp_path / "metrics.jsonl")] == [0, 2, 0, 0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_damaged_weights_are_reported(llada, temperature):
    model = spg.load_llada(llada)[0]
    model.ln_f.weight[0] = math.nan
    with pytest.raises(ValueError, match="logits are not finite"):
        spg.generate(model, [[1]], 4, 4, 4, temperature)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: math.nan, lambda: None])
def test_a_failing_reward_names_its_problem(tmp_path, fault):
    task = replace(
        LETTERS, reward=lambda problem, text: fault() if problem["question"] == "3???" else 0.0
    )
    with pytest.raises(SystemExit, match=r"letters reward failed on \{'question': '3\?\?\?'\}"):
        run("--tiny", "--out", tmp_path, task=task)


def test_a_long_prompt_is_skipped_in_training_and_wrong_in_the_test(llada, tmp_path, capsys):
    just_fits, too_long, seen = (
        {"question": "x" * 503},
        {"question": "x" * 504},
        [],
    )  # of 512, less 1 and 8
    task = replace(
        LETTERS,
        reward=lambda problem, text: seen.append(problem) or 0.0,
        is_correct=lambda *_: True,
    )
    task = replace(
        task, load=lambda *_: Splits([too_long, PROBLEMS[0]], PROBLEMS, [too_long, just_fits])
    )
    after = run("--model", llada, "--rounds", 1, "--out", tmp_path / "a", task=task)["after"]
    assert (after["accuracy"], after["n"], after["too_long"]) == (
        0.5,
        2,
        1,
    ) and too_long not in seen
    assert (
        "Skipping 1 training prompt" in (said := capsys.readouterr().out) and "too_long 1" in said
    )
    with pytest.raises(SystemExit, match="no training prompt leaves room for --gen-length 512"):
        run("--model", llada, "--gen-length", 512, "--out", tmp_path / "b", task=task)


def test_without_a_validation_set_the_run_says_so_and_keeps_its_last_weights(tmp_path, capsys):
    graded = []
    task = replace(
        LETTERS,
        load=lambda *_: Splits(PROBLEMS, [], [{"question": "test"}]),
        is_correct=lambda problem, text: graded.append(problem["question"]),
    )
    assert run("--tiny", "--out", tmp_path, task=task)["best_round"] == 4
    assert len(graded) == 2 + 4 * 3 * 4  # the two tests and the rollouts, and nothing else
    assert "validation" not in (tmp_path / "metrics.jsonl").read_text()
    said = capsys.readouterr().out
    assert "no validation set" in said and "round 4, the last" in said


def test_a_model_that_the_caller_brings_has_no_name_and_is_not_the_tiny_one(
    llada, tmp_path, monkeypatch
):
    model, tokenizer = spg.load_llada(llada)
    spg.add_lora(model, 2, 2)
    monkeypatch.setattr("sys.argv", ["mine.py", "--rounds", "1", "--out", str(tmp_path)])
    settings = spg.train(LETTERS, model, tokenizer)["settings"]
    assert (settings["model"], settings["tiny"], settings["temperature"]) == ("", False, 0.9)
