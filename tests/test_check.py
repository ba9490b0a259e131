"""--check, --eval-limit, the warnings of a run that learns nothing, and the paper's tests."""

import itertools
import json
import shlex
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import LETTERS, best_at_validation, lines, outcome, run

import spg
from experiments import baselines, evaluate
from spg_support.run import check, launch
from spg_support.run.history import limited
from tasks import TASKS, Splits

NO_SIGNAL = replace(LETTERS, reward=lambda problem, text: 0.25)


@pytest.mark.parametrize("method", ["spg", "d1"])
def test_a_check_changes_no_weight_and_leaves_nothing(llada, tmp_path, monkeypatch, capsys, method):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = spg.load_llada(llada)
    spg.add_lora(model, 4, 8)
    before = {name: p.clone() for name, p in model.named_parameters()}
    loss = baselines.METHODS[method]()[0]

    figures = run("--model", "x", "--check", model=model, tokenizer=tokenizer, loss=loss)
    assert all(p.equal(before[name]) for name, p in model.named_parameters())
    assert not list(tmp_path.iterdir())
    said = capsys.readouterr().out
    assert said.count("  reward ") == 4 and "The check passed" in said
    assert figures["share_with_signal"] > 0 and figures["peak_gib"] > 0.1


def test_it_tries_the_longest_prompt_in_full_batches_even_without_signal(llada, capsys):
    train = [{"question": "x" * length} for length in range(1, 30)]
    task = replace(NO_SIGNAL, load=lambda *_: Splits(train, train[:2], [{"question": "y" * 91}]))
    model, tokenizer = spg.load_llada(llada)
    spg.add_lora(model, 4, 8)
    shapes = set()
    model.register_forward_pre_hook(lambda _, x: shapes.add((*x[0].shape, torch.is_grad_enabled())))

    flags = ["--model", "x", "--check", "--batch-tokens", 650, "--rollout-tokens", 750]
    figures = run(*flags, task=task, model=model, tokenizer=tokenizer)
    assert {(7, 100, False), (6, 100, True)} <= shapes  # 91 + 1 + 8 tokens; 3 completions x 2
    assert figures["share_with_signal"] == 0
    said = capsys.readouterr().out
    assert "likely to learn nothing" in said and "passed" not in said


def test_the_projections_by_hand_and_against_a_real_run(llada, tmp_path, monkeypatch):
    class Clock:  # Whatever is timed takes an hour.
        perf_counter = itertools.count(step=3600).__next__

    monkeypatch.setattr(check, "time", Clock)
    flags = ["--model", llada, "--prompts", 16, "--rounds", 5, "--lora-rank", 64, "--out", tmp_path]
    figures = run(*flags, "--check")

    # It timed 8 groups and 7 problems. A round has 16 groups and 2 updates, and 3 are validated.
    wanted = {"rounds": 5 * 2 * (1 + 2), "validation": 3, "tests": 2}
    assert figures["hours"] == pytest.approx(wanted)

    run(*flags)
    checkpoint, adapter = (
        path.stat().st_size for path in sorted(tmp_path.rglob("*.safetensors"))[::-1]
    )
    assert figures["disk_gib"] * 2**30 == pytest.approx(2 * checkpoint + adapter, rel=0.05)


def test_eval_limit_takes_some_problems_and_changes_no_split(tmp_path):
    graded = []
    task = replace(LETTERS, is_correct=lambda problem, text: graded.append(problem) and False)
    summary = run("--tiny", "--eval-limit", 2, "--out", tmp_path / "few", task=task)
    data = LETTERS.load("", "", True)
    assert summary["before"]["n"] == summary["after"]["n"] == 2
    assert [p for p in data.validation if p in graded] == [data.validation[0], data.validation[3]]
    assert [row["problem"] for row in lines(tmp_path / "few/generations.jsonl")] == data.test[:2]

    run("--tiny", "--out", tmp_path / "all")
    few, every = (outcome(tmp_path / name)["weights"] for name in ("few", "all"))
    assert all(few[name] == every[name] for name in few if name.startswith("now/"))


@pytest.mark.parametrize("limit", [22, 64])
def test_a_limited_validation_has_all_of_sudoku_s_grids(limit):
    data = limited(TASKS["sudoku"].load("", "", True), limit)
    assert len({problem["puzzle"] for problem in data.validation}) == limit
    assert len({problem["solution"] for problem in data.validation}) == 12


@pytest.mark.parametrize("limit, new_limit", [(0, 1000), (1000, 0), (1, 0), (1, 2)])
@pytest.mark.parametrize("sign, best_round", [(-1, 1), (1, 4)])
def test_another_limit_still_keeps_the_better_weights(tmp_path, limit, new_limit, sign, best_round):
    """Each round raises a weight by 1, and validation pays for that weight, or for its opposite."""
    model, tokenizer = spg.tiny_model(), spg.TinyTokenizer()
    weight = model.wpe.weight

    def reward(problem, text):
        return sign * weight[0, 0].item()

    def loss(model, batch, update):
        return -weight[0, 0], {}

    task = replace(LETTERS, reward=reward, is_correct=lambda *_: False)
    fit = partial(spg.fit, task, model, tokenizer, loss, out=tmp_path)
    fit(rounds=2, eval_every=1, eval_limit=limit, updates=1, lr=1)
    assert fit(rounds=4, eval_limit=new_limit, resume=True)["best_round"] == best_round
    assert [row["validation_reward"] for row in lines(tmp_path / "metrics.jsonl")] == sorted(
        {row["validation_reward"] for row in lines(tmp_path / "metrics.jsonl")}, reverse=sign < 0
    )


def test_a_resumed_run_may_not_validate_on_fewer_problems(tmp_path):
    run("--tiny", "--rounds", 2, "--out", tmp_path)
    with pytest.raises(SystemExit, match="^error: --eval-limit 1 is below the 7 problems"):
        run("--rounds", 4, "--eval-limit", 1, "--out", tmp_path, "--resume")


@pytest.mark.parametrize("peak, spills", [(19, False), (21, True)])
def test_a_peak_above_what_was_free_fails_the_check(monkeypatch, peak, spills):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 15 * 2**30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (5 * 2**30, 24 * 2**30))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: peak * 2**30)
    weights = [SimpleNamespace(device=torch.device("cuda"))]
    model = SimpleNamespace(parameters=lambda: iter(weights))
    trainer = SimpleNamespace(model=model, settings=spg.Settings())
    with pytest.raises(spg.InputError, match="spills") if spills else nullcontext():
        assert check.report_memory(trainer, check.room_on_gpu(trainer)) == peak


def test_a_run_with_no_signal_says_so(tmp_path, capsys):
    assert not run("--tiny", "--rounds", 12, "--out", tmp_path / "a", task=NO_SIGNAL)["has_stepped"]
    said = capsys.readouterr().out
    assert said.count("the last 10 rounds had no signal") == 1 and "Keeping" not in said
    assert "this run learnt nothing" in said.splitlines()[-2]

    assert run("--tiny", "--rounds", 12, "--out", tmp_path / "b")["has_stepped"]
    assert "Warning" not in capsys.readouterr().out


def test_the_adapter_is_written_only_when_the_best_round_changes(llada, tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr("spg_support.run.history.save_adapter", lambda *_: written.append(1))
    task = best_at_validation(2)
    run("--model", llada, "--eval-every", 1, "--save-every", 1, "--out", tmp_path, task=task)
    assert len(written) == 2


# ---- experiments.evaluate ----


def test_the_papers_eight_tests():
    s = spg.Settings()
    found = [test.settings(s) for test in evaluate.choose_tests(None, None)]
    assert sorted((t.gen_length, t.eval_steps, t.block_length, t.random_order) for t in found) == [
        (128, 64, 32, False),
        (256, 128, 16, False),
        (256, 128, 32, False),
        (256, 128, 32, True),
        (256, 128, 64, False),
        (256, 128, 256, False),
        (256, 128, 256, True),
        (512, 256, 32, False),
    ]


def test_evaluate_loads_once_and_answers_as_eval_only_does(llada, tmp_path, monkeypatch, capsys):
    run("--model", llada, "--out", tmp_path / "trained")
    (tmp_path / "test.jsonl").write_text(json.dumps({"numbers": [1, 2, 3], "target": 6}))
    flags = ["--task", "countdown", "--model", llada, "--adapter", tmp_path / "trained/adapter"]
    flags = [*map(str, flags), "--eval-data", str(tmp_path / "test.jsonl")]
    alone = ["--eval-only", "--gen-length", "128", "--out", str(tmp_path / "alone")]
    task, settings = spg.parse_flags(argv=flags + alone)
    spg.train(task, settings=settings)

    loads, load = [], launch.load_llada
    monkeypatch.setattr(launch, "load_llada", lambda *args: loads.append(1) or load(*args))
    chosen = ["--lengths", "32", "128", "--decoders", "whole-random", "32"]
    evaluate.main([*flags, *chosen, "--out", str(tmp_path / "tests")])
    assert len(loads) == 1 and len(lines(tmp_path / "tests/scores.jsonl")) == 4
    (ours,), (wanted,) = (
        lines(tmp_path / name)
        for name in ("tests/generations-128-32.jsonl", "alone/generations.jsonl")
    )
    assert ours["completion"] == wanted["completion"]
    assert "| 128 | 32 | 0.0 | 0.0 to 79.3 | 18.8 | 68.8 |" in capsys.readouterr().out

    for more, cause in [
        (["--lengths", "48"], "--lengths 48"),
        (["--gen-length=64"], "sets its own"),
        ([], "already holds scores"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            evaluate.main([*flags, *more, "--out", str(tmp_path / "tests")])


def test_evaluate_takes_a_run_s_task_and_its_command_works_after_ctrl_c(
    llada, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.jsonl").write_text(json.dumps({"numbers": [1, 2, 3], "target": 6}))
    brief = {"rounds": 1, "prompts": 1, "gen_length": 4, "block_length": 4, "lora_rank": 2}
    spg.fit(TASKS["countdown"], model=llada, eval_data="test.jsonl", out="run", **brief)

    def stop_at_the_second(trainer, test, problems):
        if test.length == 64:
            raise KeyboardInterrupt
        return run_test(trainer, test, problems)

    flags, run_test = (
        ["--from-run", "run", "--lengths", "32", "64", "--out", "a"],
        evaluate.run_test,
    )
    monkeypatch.setattr(sys, "orig_argv", ["python", *flags])
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(evaluate, "run_test", stop_at_the_second)
        evaluate.main(flags)
    assert lines("a/generations-32-32.jsonl")[0]["problem"]["target"] == 6
    assert len(evaluate.main(shlex.split(stop.value.code.partition("To go on: ")[2])[1:])) == 2
