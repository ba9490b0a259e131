"""--check, --eval-limit, the warnings of a run that learns nothing, and the paper's tests."""

import itertools
import json
from dataclasses import replace

import pytest
import torch
from helpers import LETTERS, best_at_validation, lines, outcome, run

import spg
from experiments import baselines, evaluate
from spg_support.run import check, launch
from tasks import Splits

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


def test_eval_limit_takes_the_first_problems_and_changes_no_split(tmp_path):
    graded = []
    task = replace(LETTERS, is_correct=lambda problem, text: graded.append(problem) and False)
    summary = run("--tiny", "--eval-limit", 2, "--out", tmp_path / "few", task=task)
    data = LETTERS.load("", "", True)
    assert summary["before"]["n"] == summary["after"]["n"] == 2
    assert {str(p) for p in graded} >= {str(p) for p in data.validation[:2]}
    assert [row["problem"] for row in lines(tmp_path / "few/generations.jsonl")] == data.test[:2]

    run("--tiny", "--out", tmp_path / "all")
    few, every = (outcome(tmp_path / name)["weights"] for name in ("few", "all"))
    assert all(few[name] == every[name] for name in few if name.startswith("now/"))


def test_scores_under_another_limit_do_not_compete(tmp_path):
    first = LETTERS.load("", "", True).validation[0]
    task = replace(LETTERS, is_correct=lambda problem, text: problem == first)
    run("--tiny", "--rounds", 2, "--eval-limit", 1, "--out", tmp_path, task=task)
    flags = ["--rounds", 4, "--eval-limit", 0, "--out", tmp_path, "--resume"]
    assert run(*flags, task=task)["best_round"] == 4  # although 1 of 7 is less than 1 of 1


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

    for more, cause in [(["--lengths", "48"], "--lengths 48"), ([], "already holds scores")]:
        with pytest.raises(SystemExit, match=cause):
            evaluate.main([*flags, *more, "--out", str(tmp_path / "tests")])
