"""`fit`, and what can be done with a stored run: --from-run, --last and --ask."""

import json
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from helpers import LETTERS, ROOT, best_at_validation, lines, outcome, run, start
from safetensors import safe_open
from safetensors.torch import load_file

import spg
import tasks
from spg_support.run import checkpoint
from tasks import TASKS

# ---- fit ----


def test_fit_is_the_command_without_argv_signals_or_the_main_thread(tmp_path, monkeypatch):
    run("--tiny", "--seed", 2, "--out", tmp_path / "command")
    monkeypatch.setattr("sys.argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was set"))
    seen = []
    with ThreadPoolExecutor(1) as pool:
        options = {"tiny": True, "seed": 2, "out": tmp_path / "fit", "on_round": seen.append}
        pool.submit(spg.fit, LETTERS, **options).result()
    assert outcome(tmp_path / "fit") == outcome(tmp_path / "command")
    assert seen == lines(tmp_path / "fit/metrics.jsonl")


def test_two_calls_get_two_folders_and_a_name_is_a_model(llada, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "one-second")
    first, second = (spg.fit(LETTERS, model=llada, rounds=1)["settings"] for _ in range(2))
    assert first["out"] != second["out"] and first["model"] == str(llada)


def test_a_bug_in_a_reward_comes_up_as_itself_and_the_folder_can_be_used_again(tmp_path):
    def buggy(problem, text):
        return problem["anwser"]

    with pytest.raises(KeyError, match="anwser") as caught:
        spg.fit(replace(LETTERS, reward=buggy), tiny=True, out=tmp_path)
    assert caught.traceback[-1].name == "buggy"
    assert spg.fit(LETTERS, tiny=True, out=tmp_path)["best_round"]
    with pytest.raises(spg.InputError, match="already holds a run"):
        spg.fit(LETTERS, tiny=True, out=tmp_path)


@pytest.mark.parametrize("keywords", [{"round": 3}, {"rounds": "3"}, {"rounds": 1e3}])
def test_fit_refuses_a_wrong_keyword(keywords):
    with pytest.raises(TypeError, match="round"):
        spg.fit(LETTERS, **keywords)


# ---- --from-run ----


@pytest.fixture(scope="module", params=["tiny", "llada"])
def source(request, llada, tmp_path_factory):
    """A run with a sampler of its own, whose best round is not its last."""
    model = ["--tiny"] if request.param == "tiny" else ["--model", llada, "--lora-rank", 3]
    folder = tmp_path_factory.mktemp("source")
    run(*model, "--gen-length", 12, "--out", folder, task=best_at_validation(1))
    return folder


def weights(folder, kind):
    found = checkpoint.of_kind(load_file(folder / "checkpoint.safetensors"), kind)
    return {name: tensor.tolist() for name, tensor in found.items() if "wpe" not in name}


def texts(path):
    return [row["completion"] for row in lines(path)]


def test_a_stored_run_gives_its_own_answers_again(source, tmp_path):
    run("--from-run", source, "--eval-only", "--out", tmp_path)
    wanted = texts(source / "generations.jsonl")
    assert texts(tmp_path / "generations.jsonl") == wanted
    assert run("--from-run", source, "--ask", '{"question": "0"}')["completion"] == wanted[0]


@pytest.mark.parametrize("flags, kind", [([], "best"), (["--last"], "now")])
def test_training_goes_on_from_the_best_or_the_last_weights(source, tmp_path, flags, kind):
    assert weights(source, "best") != weights(source, "now")
    copy = shutil.copytree(source, tmp_path / "copy")
    run("--from-run", copy, *flags, "--lr", 0, "--rounds", 1, "--out", out := tmp_path / "more")
    assert weights(out, "now") == weights(source, kind)

    shutil.rmtree(copy)  # The new run has weights of its own.
    assert run("--out", out, "--resume", "--rounds", 2)["settings"]["gen_length"] == 12


def test_the_last_weights_can_be_had_as_an_adapter(llada, tmp_path):
    run("--model", llada, "--out", tmp_path / "run", task=best_at_validation(1))
    run("--from-run", tmp_path / "run", "--last", "--eval-only", "--out", tmp_path / "last")
    spg.load_adapter(model := spg.load_llada(llada)[0], tmp_path / "last/adapter")
    found = {name: p.tolist() for name, p in model.named_parameters() if p.requires_grad}
    assert found == weights(tmp_path / "run", "now")


def as_the_release_stored_it(folder):
    path = folder / "checkpoint.safetensors"
    state, tensors = checkpoint.load(path)
    checkpoint.save(
        path, {k: state[k] for k in ("fixed", "before", "best_round", "metrics")}, tensors
    )
    assert 'lora_alpha"' not in safe_open(path, "pt").metadata()["state"]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_resumes_after_its_adapter_has_gone(llada, tmp_path, is_old):
    run("--model", llada, "--lora-rank", 3, "--lora-alpha", 5, "--out", tmp_path / "first")
    flags = ["--model", llada, "--adapter", tmp_path / "first/adapter"]
    run(*flags, "--out", tmp_path / "whole")
    run(*flags, "--rounds", 2, "--out", tmp_path / "parts")
    shutil.rmtree(tmp_path / "first")
    if is_old:
        as_the_release_stored_it(tmp_path / "parts")
    run(*flags, "--rounds", 4, "--out", tmp_path / "parts", "--resume")
    assert weights(tmp_path / "parts", "now") == weights(tmp_path / "whole", "now")


# ---- --first ----


def test_the_first_weights_repeat_a_run_exactly_without_its_warm_start(tmp_path, monkeypatch):
    run("--tiny", "--seed", 3, "--omega", 0.7, "--muon", "--rounds", 2, "--out", tmp_path / "a")
    run("--out", tmp_path / "a", "--resume", "--rounds", 4)
    monkeypatch.setattr(spg, "warm_start", lambda *_: pytest.fail("it has been done"))
    run("--from-run", tmp_path / "a", "--first", "--out", tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")

    run("--from-run", tmp_path / "b", "--first", "--omega", 0, "--out", tmp_path / "c")
    assert weights(tmp_path / "c", "first") == weights(tmp_path / "a", "first")
    assert weights(tmp_path / "c", "now") != weights(tmp_path / "a", "now")


def test_a_lora_run_keeps_no_first_weights_and_says_so(llada, tmp_path):
    run("--model", llada, "--out", tmp_path / "a")
    assert not weights(tmp_path / "a", "first")
    with pytest.raises(SystemExit, match="^error: --first: .* has not kept its first weights"):
        run("--from-run", tmp_path / "a", "--first", "--out", tmp_path / "b")


# ---- --ask ----


def test_the_printed_command_works_and_writes_nothing(tmp_path):
    flags = ["--tiny", "--rounds", 1, "--out", "my run"]
    said, _ = start(ROOT / "tests/helpers.py", *flags, cwd=tmp_path).communicate()
    command = shlex.split(said.splitlines()[-1].removeprefix("To ask the model: "))
    files = set(tmp_path.rglob("*"))
    answer, errors = start(*command[1:], cwd=tmp_path).communicate()
    assert "Its answer:" in answer and "step 4" in answer, errors
    assert set(tmp_path.rglob("*")) == files

    idea = shlex.split(said.splitlines()[-2].partition(": ")[2])
    tried, errors = start(*idea[1:], cwd=tmp_path).communicate()
    assert "began RL" in tried and "Round 40: " in tried, errors


@pytest.mark.parametrize(
    "name, text, problem",
    [
        ("countdown", "3 5 7 = 22", {"numbers": [3, 5, 7], "target": 22}),
        ("sudoku", "1.3. .4.2 21.. ..2.", {"puzzle": "1030040221000020"}),
        ("gsm8k", "What is 2 + 2?", {"question": "What is 2 + 2?"}),
        ("math", "Halve $x$.", {"question": "Halve $x$."}),
    ],
)
def test_each_task_reads_its_own_kind_of_question(monkeypatch, name, text, problem):
    monkeypatch.setattr(tasks, "download", lambda *_: pytest.fail("there is no need of data"))
    asked = spg.fit(TASKS[name], tiny=True, warm_steps=0, ask=text)
    assert asked["problem"].items() >= problem.items()
    assert asked["correct"] is (False if name in ("countdown", "sudoku") else None)


@pytest.mark.parametrize("text", ["what?", "[]", "{}", json.dumps({"question": "x" * 5000})])
def test_a_question_that_cannot_be_asked(text):
    with pytest.raises(SystemExit, match="^error: --ask"):
        run("--tiny", "--ask", text)
