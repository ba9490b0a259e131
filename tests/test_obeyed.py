"""A setting is obeyed or refused, and a stored run keeps its data, its task and its method."""

import os
import shlex
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy
import pytest
import torch
from helpers import LETTERS, best_at_validation, lines, outcome, run, start
from safetensors.torch import load_file

import spg
from spg_support.run import launch
from tasks import TASKS
from test_spg import SETTINGS, Digits, Toy

COUNTDOWN = TASKS["countdown"]
BRIEFLY = {"tiny": True, "warm_steps": 2, "rounds": 1, "prompts": 1, "eval_limit": 2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*flags):
    task, settings = spg.parse_flags(argv=list(map(str, flags)))
    return spg.train(task, settings=settings)


def refused(cause):
    return pytest.raises(SystemExit, match=f"^error: .*{cause}.*$")


# ---- A stored run ----


@pytest.fixture
def own_files(tmp_path):
    (tmp_path / "train.csv").write_text("nums,target\n1 2,3\n2 2,4\n3 2,5\n4 2,6\n")
    (tmp_path / "test.csv").write_text("nums,target\n9 9,18\n")
    spg.fit(COUNTDOWN, train_data="train.csv", eval_data="test.csv", out="a", **BRIEFLY)


def test_from_run_keeps_the_data_files_and_says_so(own_files, capsys):
    command("--from-run", "a", "--rounds", 1, "--prompts", 1, "--out", "b")
    assert "Using --eval-data test.csv, as a did" in capsys.readouterr().out
    assert [row["problem"]["target"] for row in lines("b/generations.jsonl")] == [18]
    assert lines("b/completions/00001.jsonl")[0]["problem"]["numbers"][1] == 2

    # A flag still wins, and another task cannot use them.
    assert not spg.parse_flags(argv=["--from-run", "a", "--eval-data", ""])[1].eval_data
    assert not spg.parse_flags(argv=["--from-run", "a", "--task", "sudoku"])[1].eval_data


def test_a_file_that_has_gone_or_changed_is_named_with_what_to_do(own_files):
    os.rename("test.csv", "moved.csv")
    for flags in (["--from-run", "a", "--eval-only"], ["--out", "a", "--resume"]):
        with refused("--eval-data test.csv is not there; give its path with --eval-data"):
            command(*flags)
        command(*flags, "--eval-data", "moved.csv")
    assert command("--from-run", "a", "--ask", "1 2=3")["steps"]
    with refused("Give the files that it began with"):
        command("--out", "a", "--resume", "--train-data", "")


@pytest.mark.parametrize(
    "part, task, keywords",
    [
        ("reward", replace(COUNTDOWN, reward=lambda *_: 100.0), {}),
        ("prompt", replace(COUNTDOWN, tiny_prompt=lambda problem: "?"), {}),
        ("load", replace(COUNTDOWN, tiny_load=COUNTDOWN.load), {}),
        ("loss", COUNTDOWN, {"loss": lambda *arguments: spg.spg_loss(*arguments)}),
        ("advantage", COUNTDOWN, {"advantage": lambda rewards: rewards}),
    ],
)
def test_a_program_s_own_code_is_not_replaced_by_ours(part, task, keywords):
    spg.fit(task, out="a", **BRIEFLY, **keywords)
    for more in ([], ["--task", "countdown"]):
        with refused(f"program's own .*{part}"):
            command("--out", "a", "--resume", "--rounds", 2, *more)
    assert spg.fit(task, out="a", resume=True, rounds=2, **keywords)["best_round"]


def test_a_change_of_loss_that_is_asked_for_is_told(capsys):
    spg.fit(COUNTDOWN, out="a", **BRIEFLY)
    spg.fit(COUNTDOWN, out="a", resume=True, rounds=2, loss=lambda *given: spg.spg_loss(*given))
    command("--from-run", "a", "--first")
    assert capsys.readouterr().out.count("trained with another loss") == 2


@pytest.mark.parametrize("is_command", [False, True])
def test_what_a_test_on_another_task_prints_can_be_pasted(monkeypatch, capsys, is_command):
    spg.fit(COUNTDOWN, out="a", **BRIEFLY)
    flags = ["--from-run", "a", "--task", "sudoku", "--eval-only", "--eval-limit", "1"]
    monkeypatch.setattr(sys, "argv", ["spg.py", *flags] if is_command else ["notebook"])
    monkeypatch.setattr(sys, "orig_argv", ["python", *sys.argv])
    command(*flags)
    pasted = capsys.readouterr().out.splitlines()[-1].removeprefix("To ask the model: ")
    answer = command(*shlex.split(pasted)[2:]) if is_command else eval(pasted, {"spg": spg})
    assert "puzzle" in answer["problem"]


def test_a_custom_task_s_run_is_not_tested_as_another_task():
    run("--tiny", "--out", "a")
    with refused("own task 'letters'"):
        command("--from-run", "a", "--eval-only")
    assert command("--from-run", "a", "--task", "countdown", "--ask", "1 2=3")["steps"]


def test_a_run_cannot_start_from_its_own_folder(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run("--tiny", "--out", "z", loss=lambda *_: 1 / 0)
    before = (tmp_path / "z/checkpoint.safetensors").read_bytes()
    with refused("is also --out"):
        run("--from-run", "z", "--out", tmp_path / "z")
    assert (tmp_path / "z/checkpoint.safetensors").read_bytes() == before


@pytest.mark.parametrize("best, is_kept", [(1, True), (2, False)])
def test_a_summary_stays_only_while_it_describes_the_adapter(llada, tmp_path, best, is_kept):
    def stop(metrics):
        if metrics["round"] == 4:
            raise KeyboardInterrupt

    task = best_at_validation(best)
    spg.fit(task, model=llada, rounds=2, out="a")
    with pytest.raises(KeyboardInterrupt):
        spg.fit(task, rounds=6, out="a", resume=True, on_round=stop)
    assert (tmp_path / "a/summary.json").exists() == is_kept


def test_recompute_and_keep_activations_undo_each_other_on_resume(llada):
    run("--model", llada, "--keep-activations", "--out", "a")
    for on, off in [("recompute", "keep_activations"), ("keep_activations", "recompute")]:
        settings = spg.fit(LETTERS, out="a", resume=True, **{on: True})["settings"]
        assert settings[on] and not settings[off]


# ---- Settings that cannot be obeyed ----


def test_an_empty_question_starts_no_run(tmp_path):
    with refused("--ask is blank"):
        command("--ask", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", [["--from-run", "a"], ["--adapter", "a/adapter"]])
def test_an_adapter_keeps_its_shape(llada, source):
    run("--model", llada, "--out", "a")
    for flag in ("--lora-rank", "--lora-alpha"):
        with refused(f"{flag} 9 is for a new adapter"):
            run("--model", llada, *source, flag, 9)
    assert run("--model", llada, *source, "--lora-rank", 4, "--eval-only")["after"]


def test_a_flag_for_the_other_model_gets_a_warning(capsys):
    spg.parse_flags(argv=["--tiny", "--lora-rank", "9", "--warm-steps", "9"])
    spg.parse_flags(argv=["--model", "x", "--lora-rank", "9", "--warm-steps", "9"])
    warned = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert warned == ["--lora-rank", "--warm-steps"]


def test_an_adapter_for_a_program_s_model_must_be_loaded_by_the_program(llada):
    run("--model", llada, "--out", "a")
    model, tokenizer = spg.load_llada(llada)
    with pytest.raises(spg.InputError, match="call spg.load_adapter"):
        spg.fit(LETTERS, model, tokenizer, adapter="a/adapter")
    spg.load_adapter(model, "a/adapter")
    assert spg.fit(LETTERS, model, tokenizer, adapter="a/adapter", eval_only=True)["after"]


@pytest.mark.parametrize("setting", ["muon", "cache"])
def test_a_model_without_blocks_or_a_cache_is_refused_at_once(setting):
    with pytest.raises(spg.InputError, match=f"^--{setting}"):
        spg.Trainer(None, Toy(4), Digits(), replace(SETTINGS, **{setting: True}))


def test_a_warm_start_without_a_teacher_is_refused():
    with pytest.raises(spg.InputError, match="needs a `teacher`"):
        spg.warm_start(spg.Trainer(None, Toy(4), Digits(), SETTINGS), [{}])


def test_validation_without_a_run_is_refused():
    with pytest.raises(spg.InputError, match="only a run validates"):
        spg.Trainer(None, Toy(4), Digits(), SETTINGS).learn([{}], [{}])


def test_two_threads_keep_their_seeds(tmp_path, monkeypatch):
    make, both = launch.tiny_model, threading.Barrier(2)

    def once_both_are_seeded():
        with suppress(threading.BrokenBarrierError):
            both.wait(timeout=1)
        return make()

    fit = partial(spg.fit, LETTERS, tiny=True, rounds=1)
    for seed in (1, 2):
        fit(seed=seed, out=f"alone{seed}")
    monkeypatch.setattr(launch, "tiny_model", once_both_are_seeded)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: fit(seed=seed, out=f"thread{seed}"), (1, 2)))
    for seed in (1, 2):
        assert outcome(tmp_path / f"thread{seed}") == outcome(tmp_path / f"alone{seed}")


def test_numpy_s_numbers_are_numbers():
    given = {"rounds": numpy.int64(1), "lr": numpy.float32(0.5), "tiny": numpy.bool_(True)}
    settings = spg.fit(LETTERS, **given)["settings"]
    assert (settings["rounds"], settings["lr"], settings["tiny"]) == (1, 0.5, True)


def test_asking_and_checking_need_no_folder_to_write_in(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    assert run("--tiny", "--ask", '{"question": "a"}')["steps"] and run("--tiny", "--check")
    with refused("is not a folder that can be written"):
        run("--tiny")


# ---- Getting the model back ----


@pytest.mark.parametrize("is_tiny", [True, False])
def test_load_gives_the_best_weights_reads_no_data_and_writes_nothing(llada, tmp_path, is_tiny):
    model = ["--tiny"] if is_tiny else ["--model", shutil.copytree(llada, "base")]
    run(*model, "--out", "a", task=best_at_validation(1))
    if not is_tiny:
        os.rename("base", "moved")
    files, generator = set(tmp_path.rglob("*")), torch.get_rng_state()

    model, tokenizer = spg.load("a", None if is_tiny else "moved")
    assert set(tmp_path.rglob("*")) == files and torch.get_rng_state().equal(generator)
    stored = load_file("a/checkpoint.safetensors")
    for name, weight in model.named_parameters():
        assert not weight.requires_grad or weight.cpu().equal(stored[f"best/{name}"])

    row = lines("a/generations.jsonl")[0]
    prompt = spg.encode_prompt(tokenizer, row["problem"]["question"])
    tokens = spg.valid_tokens(spg.generate(model, [prompt], 8, 4, 4)[0].tolist(), model.eos_id)
    assert spg.decode_completion(tokenizer, tokens, model.eos_id) == row["completion"]


def test_a_program_s_own_model_is_loaded_and_asked_as_the_run_says(capsys):
    task, model, tokenizer = LETTERS, spg.tiny_model(), spg.TinyTokenizer()
    spg.train(task, model, tokenizer, settings=spg.Settings(**LETTERS.defaults, out="a"))
    call = capsys.readouterr().out.splitlines()[-1].removeprefix("To ask the model: ")

    with pytest.raises(spg.InputError, match="own model"):
        spg.load("a")
    fresh, _ = spg.load("a", spg.tiny_model())
    assert fresh.ff_out.weight.equal(model.ff_out.weight)

    names = {"spg": spg, "task": task, "model": spg.tiny_model(), "tokenizer": tokenizer}
    assert eval(call, names)["completion"] == lines("a/generations.jsonl")[0]["completion"]


def test_the_command_of_a_script_with_its_own_model_works_when_pasted(tmp_path):
    script = (
        "import spg, helpers\nspg.train(helpers.LETTERS, spg.tiny_model(), spg.TinyTokenizer())"
    )
    (tmp_path / "mine.py").write_text(script)
    said, _ = start("mine.py", "--rounds", 1).communicate()
    pasted = shlex.split(said.splitlines()[-1].removeprefix("To ask the model: "))
    answer, errors = start(*pasted[1:]).communicate()
    assert "Its answer:" in answer, errors
