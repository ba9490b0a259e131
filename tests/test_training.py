"""Whole runs: they learn, they report, and they hand over the right weights."""

import json
import re
from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch
from helpers import (
    LETTERS,
    best_at_validation,
    command,
    lines,
    make_trainer,
    refused,
    run,
    stop_at,
    stored,
    texts,
    trainable,
)

import spg
from spg_support.held_out import limited
from tasks import TASKS, Splits

pytestmark = pytest.mark.usefixtures("here")
PROBLEMS = [{"question": "a"}, {"question": "bc"}]
FILES = {
    "sudoku": ("test_sudoku_split_new.csv", "test_sudoku_split_new.csv"),
    "countdown": ("countdown_cd3_test.jsonl", "countdown_cd3_test.jsonl"),
    "gsm8k": ("gsm8k_train.jsonl", "gsm8k_test.jsonl"),
    "math500": ("math500_test.jsonl", "math500_test.jsonl"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("is_tiny", [False, True])
def test_each_task_trains_tests_and_resumes_on_its_real_files(shared, here, capsys, name, is_tiny):
    train, test = ((shared / "data" / file).read_text().splitlines() for file in FILES[name])
    header = train[:1] if name == "sudoku" else []
    (here / "train").write_text("\n".join(header + train[-12:]))
    (here / "test").write_text("\n".join(test[: 2 + len(header)]))
    flags = ["--task", name, "--train-data=train", "--eval-data=test", "--prompts=1"]
    if is_tiny:
        flags += ["--tiny", "--warm-steps=1", "--gen-length=80"]
    else:
        flags += ["--model", shared / "reference/llada-mini", "--lora-rank=2", "--group-size=2"]
        flags += ["--gen-length=4", "--block-length=4"]

    command(*flags, "--rounds=1", "--out=a")
    command("--resume", "--rounds=2", "--out=a")
    summary = json.loads((here / "a/summary.json").read_text())
    assert summary["before"]["n"] == summary["after"]["n"] == len(lines("a/generations.jsonl")) == 2
    assert summary["after"]["too_long"] == 0
    assert ("cell_accuracy" in summary["after"]) == (name == "sudoku")
    assert torch.__version__.startswith(summary["versions"]["torch"])
    assert [row["round"] for row in lines("a/metrics.jsonl")] == [1, 2]
    assert (here / "a/adapter").exists() != is_tiny
    is_beyond_it = is_tiny and name in ("gsm8k", "math500")
    assert ("pipeline" in capsys.readouterr().out) == is_beyond_it


@pytest.mark.parametrize("sign", [1, -1])
def test_lora_follows_the_reward_and_the_base_stays_as_it_was(llada, sign):
    task = replace(LETTERS, reward=lambda problem, text: sign * LETTERS.reward(problem, text))
    trainer = make_trainer(llada, task, group_size=16, temperature=0.5, lr=2e-2)
    base = {name: p.clone() for name, p in trainer.model.named_parameters() if "lora" not in name}
    rewards = [trainer.run_round(PROBLEMS, round)["reward"] for round in range(1, 21)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.05
    assert all(trainer.model.get_parameter(name).equal(p) for name, p in base.items())


@pytest.mark.parametrize("seed", range(2))
def test_the_tiny_model_learns_from_rewards_and_not_from_shuffled_ones(seed):
    def shuffled(rewards):
        return spg.group_advantages(rewards[:, torch.randperm(rewards.shape[1])])

    def gain(advantage):
        rows = []
        recipe = dict(warm_steps=40, rounds=15, prompts=8, updates=1, lr=5e-4, eval_every=0)
        spg.fit(LETTERS, advantage=advantage, on_round=rows.append, tiny=True, seed=seed, **recipe)
        rewards = [row["reward"] for row in rows]
        return fmean(rewards[-3:]) - fmean(rewards[:3])

    assert gain(spg.group_advantages) > 0.15 > gain(shuffled)


def test_a_long_prompt_is_skipped_in_training_and_wrong_in_the_test(llada, capsys):
    just_fits = {"question": "x" * 503}  # of 512, less 1 and 8
    too_long = {"question": "x" * 504}
    splits = Splits([{"question": "y" * 504}, PROBLEMS[0]], PROBLEMS, [too_long, just_fits])
    task = replace(LETTERS, load=lambda *_: splits, is_correct=lambda *_: True)

    after = run("--model", llada, "--rounds", 1, task=task)["after"]
    assert (after["accuracy"], after["n"], after["too_long"]) == (0.5, 2, 1)
    assert re.search(r"\b1 .*too long", capsys.readouterr().out)
    with refused("--gen-length 512"):
        run("--model", llada, "--gen-length", 512, task=task)


# ---- A program's own model ----


def test_a_program_s_model_has_no_name_and_is_not_the_tiny_one(monkeypatch):
    monkeypatch.setattr("sys.argv", ["mine.py", "--rounds", "1"])
    settings = spg.train(LETTERS, spg.tiny_model(), spg.TinyTokenizer())["settings"]
    assert (settings["model"], settings["tiny"], settings["temperature"]) == ("", False, 0.9)


def test_dropout_is_turned_off():
    model = spg.tiny_model()
    model.ln_f = torch.nn.Sequential(model.ln_f, torch.nn.Dropout(0.5))
    trainer = spg.Trainer(LETTERS, model, spg.TinyTokenizer(), spg.Recipe(gen_length=32))
    assert trainer.evaluate(PROBLEMS, "once") == trainer.evaluate(PROBLEMS, "again")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_may_not_train(dtype):
    with pytest.raises(ValueError, match="float32"):
        spg.Trainer(LETTERS, spg.tiny_model().to(dtype), spg.TinyTokenizer(), spg.Recipe())


@pytest.mark.parametrize("turned_off", [torch.no_grad, torch.inference_mode])
def test_training_turns_autograd_on_for_itself(turned_off):
    spg.fit(LETTERS, tiny=True, out="on")
    with turned_off():
        spg.fit(LETTERS, tiny=True, out="off")
        assert not torch.is_grad_enabled()
    assert stored("off", "now") == stored("on", "now") != stored("on", "first")


def test_weights_that_were_made_in_inference_mode_are_refused():
    with torch.inference_mode():
        model = spg.tiny_model()
    with pytest.raises(ValueError, match="inference_mode"):
        spg.fit(LETTERS, model, spg.TinyTokenizer())


def test_the_trainer_and_the_demo_turn_autograd_on_too(llada):
    def train():
        trainer = make_trainer(llada)
        trainer.learn(PROBLEMS)
        model = spg.tiny_model()
        spg.demo(model, warm_steps=2, rounds=1)
        return trainable(trainer.model), trainable(model)

    assert torch.no_grad()(train)() == train()


def test_a_frozen_model_can_be_tested_and_training_it_is_refused(llada, here):
    model, tokenizer = spg.load_llada(llada)
    trainer = spg.Trainer(LETTERS, model, tokenizer, spg.Recipe(gen_length=8, block_length=4))
    assert trainer.evaluate(PROBLEMS, "test")[0]["n"] == 2
    with pytest.raises(ValueError, match="add_lora"):
        trainer.learn(PROBLEMS)
    with pytest.raises(ValueError, match="add_lora"):
        spg.fit(LETTERS, model, tokenizer, muon=True)
    assert not list(here.iterdir())

    # A new adapter changes nothing.
    frozen = spg.fit(LETTERS, model, tokenizer, eval_only=True)
    assert frozen["after"] == spg.fit(LETTERS, model=llada, eval_only=True)["after"]


def test_a_task_whose_defaults_name_a_model_may_have_the_tiny_one():
    task = replace(LETTERS, defaults=LETTERS.defaults | {"model": "some/llada"}, tiny_defaults={})
    assert spg.fit(task, tiny=True, rounds=1)["settings"]["model"] == ""


@pytest.mark.parametrize("setting", ["muon", "cache"])
def test_a_model_without_blocks_or_a_cache_is_refused_at_once(setting):
    model = torch.nn.Linear(2, 2)
    model.context = 512
    with pytest.raises(ValueError, match=f"^--{setting}"):
        spg.fit(LETTERS, model, spg.TinyTokenizer(), **{setting: True})


# ---- Which weights a run hands over ----


def climbing(merit):
    """A `fit` whose rounds each raise a weight by about 1, and pay merit(the rounds so far)."""
    torch.manual_seed(0)
    model = spg.tiny_model()
    weight = model.wpe.weight  # Its first row is a position that these prompts never reach.

    def loss(model, batch, update):
        return -weight[0, 0] * len(batch) / update.total_completions, {}

    def reward(problem, text):
        return merit(sum(weight[0, 0] > height for height in (0.5, 1.4, 2.3, 3.1)).item())

    task = replace(LETTERS, reward=reward, is_correct=lambda *_: False)
    recipe = dict(eval_every=1, updates=1, lr=1, out="a")
    return model, partial(spg.fit, task, model, spg.TinyTokenizer(), loss, **recipe)


@pytest.mark.parametrize(
    "merits, best_round",
    [
        ([0, 1, 3, 2, 1], 2),
        ([0, 1, 3, 3, 1], 3),  # A tie goes to the later round,
        ([3, 1, 3, 2, 1], 0),  # but the start has to be beaten.
        ([3, 2, 1, 0, 0], 0),
        ([3, 2, 1, 0, 4], 4),
    ],
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_best_weights_on_validation_are_kept_and_tested(merits, best_round, is_resumed):
    model, fit = climbing(merits.__getitem__)
    rows = []
    if is_resumed:
        fit(rounds=2, eval_limit=1, on_round=rows.append)
    summary = fit(rounds=4, eval_limit=0, resume=is_resumed, on_round=rows.append)

    assert (summary["best_round"], summary["after"]["reward"]) == (best_round, merits[best_round])
    assert trainable(model) == stored("a", "best")
    assert rows == lines("a/metrics.jsonl")
    assert [row["validation_reward"] for row in rows] == merits[1:]


@pytest.mark.parametrize("merits, best_round", [([1, 0, 0, 2], 3), ([1, 0, 3, 2], 2)])
def test_the_last_weights_compete_when_a_run_is_ended_between_validations(merits, best_round):
    model, fit = climbing(merits.__getitem__)
    with pytest.raises(KeyboardInterrupt):
        fit(rounds=9, eval_every=2, save_every=1, on_round=stop_at(3))
    summary = fit(rounds=3, eval_every=2, resume=True)
    assert (summary["best_round"], summary["after"]["reward"]) == (best_round, merits[best_round])
    assert trainable(model) == stored("a", "best")


def test_a_start_that_wins_is_announced_and_is_the_adapter(llada, capsys):
    assert run("--model", llada, "--out", "a", task=best_at_validation(0))["best_round"] == 0
    assert "starting weights" in capsys.readouterr().out
    run("--model", llada, "--adapter", "a/adapter", "--eval-only", "--out", "adapter")
    run("--from-run", "a", "--eval-only", "--out", "best")
    run("--from-run", "a", "--last", "--eval-only", "--out", "last")
    found = {name: texts(f"{name}/generations.jsonl") for name in ("a", "adapter", "best", "last")}
    start = texts("a/generations_before.jsonl")
    assert start == found["a"] == found["adapter"] == found["best"] != found["last"]


def test_without_a_validation_set_the_run_says_so_and_keeps_its_last_weights(here, capsys):
    task = replace(LETTERS, load=lambda *_: Splits(PROBLEMS, [], [{"question": "test"}]))
    assert run("--tiny", "--out", "a", task=task)["best_round"] == 4
    assert "validation" not in (here / "a/metrics.jsonl").read_text()
    assert "no validation set" in capsys.readouterr().out


# ---- --eval-limit ----


def test_eval_limit_takes_some_problems_and_changes_no_split():
    graded = []
    task = replace(LETTERS, is_correct=lambda problem, text: graded.append(problem))
    summary = run("--tiny", "--eval-limit", 2, "--out", "few", task=task)
    data = LETTERS.load("", "", True)
    assert summary["before"]["n"] == summary["after"]["n"] == 2
    assert [p for p in data.validation if p in graded] == [data.validation[0], data.validation[3]]
    assert [row["problem"] for row in lines("few/generations.jsonl")] == data.test[:2]

    run("--tiny", "--out", "all")
    assert stored("few", "now") == stored("all", "now")
    with refused("--eval-limit 1 .* 7 problems"):  # Worse weights could win there by luck.
        run("--rounds", 6, "--eval-limit", 1, "--out", "all", "--resume")


@pytest.mark.parametrize("limit", [22, 64])
def test_a_limited_validation_has_all_of_sudoku_s_grids(limit):
    data = limited(TASKS["sudoku"].load("", "", True), limit)
    assert len({problem["puzzle"] for problem in data.validation}) == limit
    assert len({problem["solution"] for problem in data.validation}) == 12
