"""A resumed run must be the unbroken one, bit for bit. What cannot resume is left alone."""

import errno
import json
import os
import re
import shutil
import signal
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import safetensors.torch
import torch
from helpers import (
    ENV,
    LETTERS,
    ROOT,
    best_at_validation,
    command,
    files,
    lines,
    outcome,
    refused,
    run,
    start,
    stop_at,
    stored,
)

import spg
from spg_support import adapters, checkpoint
from spg_support.stored import read, read_state
from tasks import TASKS, loader

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run("--tiny", "--out", folder)
    return folder


class Crash(BaseException):
    """Nothing in spg.py catches this, so it stops a run wherever it is."""


def half_written(countdown, descriptor):
    if next(countdown) == 0:
        os.ftruncate(descriptor, 10)
        raise Crash


@pytest.mark.parametrize("is_tiny", [True, False])
def test_a_crash_in_any_write_resumes_to_the_same_run(llada, monkeypatch, is_tiny):
    model = ["--tiny", "--muon"] if is_tiny else ["--model", llada]
    writes = []
    monkeypatch.setattr(os, "fsync", writes.append)
    run(*model, "--out", "whole")

    for crash_at in range(1, len(writes)):  # Before write 0, the first checkpoint, there is no run.
        out = Path(str(crash_at))
        monkeypatch.setattr(os, "fsync", partial(half_written, iter(range(crash_at, -1, -1))))
        with pytest.raises(Crash):
            run(*model, "--out", out)

        # kill -9 can leave these two as well.
        (out / ".checkpoint.safetensors.drafts").mkdir()
        (out / ".checkpoint.safetensors.drafts/.tmp123").write_bytes(b"half")
        if (out / "metrics.jsonl").exists():
            with open(out / "metrics.jsonl", "a") as log:
                log.write('{"round": ')

        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        run("--out", out, "--resume")
        assert outcome(out) == outcome("whole"), crash_at


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_real_signals_one_after_another(capsys):
    flags = ["--tiny", "--rounds", 45, "--eval-every", 15, "--save-every", 3, "--out"]
    run(*flags, "whole")
    flags.append("my run")
    log = Path("my run/metrics.jsonl")
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.default_int_handler)

    for rounds, how in [(4, signal.SIGINT), (14, signal.SIGTERM), (24, signal.SIGKILL)]:
        process = start(ROOT / "tests/helpers.py", *flags, preexec_fn=heed_ctrl_c)
        while process.poll() is None and not (
            log.exists() and log.read_text().count("\n") >= rounds
        ):
            time.sleep(0.005)
        process.send_signal(how)
        _, errors = process.communicate(timeout=60)
        assert process.returncode != 0 and "Traceback" not in errors
        saved = len(read_state("my run", "").metrics)
        advice = f"round {saved}, .*--out 'my run' --resume"
        assert how == signal.SIGKILL or re.search(advice, errors)
        flags = ["--out", "my run", "--resume"]
    run(*flags)
    assert outcome("my run") == outcome("whole")
    assert re.search(rf"back .*round {saved}\b", capsys.readouterr().out)


def test_a_stop_before_the_first_save_goes_back_to_the_start(capsys):
    with pytest.raises(KeyboardInterrupt, match="start.*--resume"):
        spg.fit(LETTERS, tiny=True, out="a", on_round=stop_at(1))
    assert not Path("a/generations.jsonl").exists() and lines("a/generations_before.jsonl")
    run("--out", "a", "--resume")
    assert re.search("back .*start", capsys.readouterr().out)


@pytest.mark.parametrize(
    "minutes, saved", [(1, [0, 0, 0, 0, 5, 5, 7]), (8, [0, 2, 2, 4, 5, 5, 7]), (10, [*range(1, 8)])]
)
def test_slow_rounds_are_saved_sooner(monkeypatch, minutes, saved):
    rounds = set()
    clock = SimpleNamespace(monotonic=lambda: 60 * minutes * len(rounds))
    monkeypatch.setattr("spg_support.run.time", clock)

    def loss(model, batch, update):
        rounds.add(update.round)
        return spg.spg_loss(model, batch, update)

    def note(metrics):
        found.append(len(read_state("a", "").metrics))

    found = []
    spg.fit(LETTERS, loss=loss, on_round=note, tiny=True, rounds=7, save_every=5, out="a")
    assert found == saved


@pytest.mark.parametrize("eval_every", [3, 0])
@pytest.mark.parametrize("is_validated", [True, False])
def test_a_run_that_is_ended_early_is_the_run_of_that_length(eval_every, is_validated):
    data = LETTERS.load("", "", True)
    data = data if is_validated else replace(data, validation=[])
    task = replace(LETTERS, load=lambda *_: data)
    fit = partial(spg.fit, task, tiny=True, lr=1e-3, eval_every=eval_every, save_every=1)
    fit(rounds=5, out="short")
    with pytest.raises(KeyboardInterrupt):
        fit(rounds=9, out="a", on_round=stop_at(5))

    for _ in range(2):  # The second time there is nothing left to do.
        fit(rounds=5, out="a", resume=True)
        assert outcome("a") == outcome("short")


def test_more_rounds_extend_a_run_without_repeating_any(finished):
    rows = []
    run("--tiny", "--rounds", 2, "--out", "a")
    spg.fit(LETTERS, rounds=4, out="a", resume=True, on_round=rows.append)
    assert [row["round"] for row in rows] == [3, 4] and outcome("a") == outcome(finished)


@pytest.mark.parametrize("best, is_kept", [(0, True), (1, False)])
def test_a_summary_stays_only_while_it_describes_the_adapter(llada, here, best, is_kept):
    spg.fit(LETTERS, model=llada, rounds=2, out="a")
    task = best_at_validation(best)  # Resuming validates the best weights so far, and then round 4.
    with pytest.raises(KeyboardInterrupt):
        spg.fit(task, rounds=6, out="a", resume=True, on_round=stop_at(4))
    assert (here / "a/summary.json").exists() == (here / "a/generations.jsonl").exists() == is_kept


def test_what_the_command_does_not_give_comes_from_the_checkpoint(llada):
    flags = ["--model", llada, "--seed", 5, "--cache", "--rounds", 3, "--batch-tokens", 50]
    first = run(*flags, "--out", "a")["settings"]

    changed = replace(LETTERS, defaults={"lr": 1.0, "gen_length": 64, "rounds": 9, "eval_every": 1})
    again = run("--out", "a", "--resume", task=changed)["settings"]
    assert again == first | {"resume": True}

    # What a command does give is remembered from then on.
    run("--out", "a", "--resume", "--rounds", 4)
    assert run("--out", "a", "--resume")["settings"] == again | {"rounds": 4}


def test_a_setting_that_the_checkpoint_lacks_takes_its_own_default(finished):
    @dataclass
    class Later(spg.Settings):
        twist: int = spg.flag("method", 0, "0 is how it was before there was a twist")

    shutil.copytree(finished, "a")
    task = replace(LETTERS, tiny_defaults=LETTERS.tiny_defaults | {"twist": 7})
    _, settings = spg.parse_flags(task, ["--out", "a", "--resume"], Later)
    assert spg.train(task, settings=settings)["settings"]["twist"] == 0
    with refused("--twist"):
        spg.train(task, settings=replace(settings, twist=7))


def test_a_run_keeps_the_record_of_where_it_came_from(llada):
    for name in ("first", "other"):
        run("--model", llada, "--lora-rank", 3, "--lora-alpha", 5, "--rounds", 1, "--out", name)
    flags = ["--model", llada, "--adapter", "first/adapter"]
    run(*flags, "--out", "whole")
    run(*flags, "--rounds", 2, "--out", "a")
    for other in (["--adapter", "other/adapter"], ["--from-run", "other"]):
        with refused(other[0]):
            run("--out", "a", "--resume", *other)

    shutil.rmtree("first")  # The run has weights of its own by now.
    run(*flags, "--rounds", 4, "--out", "a", "--resume")
    assert stored("a", "now") == stored("whole", "now")


@pytest.mark.parametrize(
    "part, changes, keywords",
    [
        ("reward", {"reward": lambda *_: 100.0}, {}),
        ("prompt", {"tiny_prompt": lambda problem: "?"}, {}),
        ("loss", {}, {"loss": lambda *arguments: spg.spg_loss(*arguments)}),
        ("advantage", {}, {"advantage": lambda rewards: rewards}),
    ],
)
def test_a_program_s_own_code_is_not_replaced_by_ours(part, changes, keywords):
    fit = partial(spg.fit, replace(TASKS["countdown"], **changes), out="a", **keywords)
    fit(tiny=True, warm_steps=2, rounds=1, prompts=1, eval_limit=2)
    with refused("program"):
        command("--out", "a", "--resume", "--rounds", 2)
    assert fit(resume=True, rounds=2)["after"]


WITH_SETS = """
from dataclasses import replace
from random import Random
import spg
from helpers import LETTERS
from tasks import loader

rng = Random(0)  # Equal sets come up often, with their members added in different orders.
drawn = [{"question": "?", "in": [{"set": set(rng.sample("abcdefgh", 4))}]} for _ in range(80)]
spg.train(replace(LETTERS, load=loader(lambda: drawn[20:], lambda: drawn[:20], dict)))
"""


def test_a_task_whose_problems_hold_sets_resumes_in_another_process(monkeypatch):
    hashes = []
    for seed, flags in [("1", ["--tiny", "--rounds=1"]), ("2", ["--resume", "--rounds=2"])]:
        monkeypatch.setitem(ENV, "PYTHONHASHSEED", seed)
        process = start("-c", WITH_SETS, "--out=a", *flags)
        _, errors = process.communicate()
        assert process.returncode == 0, errors
        hashes.append(read_state("a", "").seen)
        assert json.loads(Path("a/summary.json").read_text())["before"]
    assert hashes[0] == hashes[1] != []


@pytest.mark.parametrize("key", [{}, {"key": lambda problem: frozenset(problem["set"])}])
def test_equal_sets_are_one_problem_however_they_print(key):
    one, other = ({"question": "?", "set": set(numbers)} for numbers in ([0, 8], [8, 0]))
    assert one == other and repr(one) != repr(other)

    def task(train, test):
        return replace(LETTERS, load=loader(lambda: train, lambda: test, dict, **key))

    fresh = {"question": "!", "set": {1}}
    spg.fit(task([one], [fresh]), tiny=True, rounds=1, out="a")
    spg.fit(task([other], [fresh]), rounds=2, out="a", resume=True)
    summary = spg.fit(task([], [other, one, fresh]), from_run="a", eval_only=True)
    assert (summary["left_out"], summary["after"]["n"]) == (1, 1)


@pytest.mark.parametrize("kind", [numpy.float32, numpy.int64, torch.tensor])
def test_a_figure_may_be_one_of_numpy_s_numbers(kind):
    task = replace(LETTERS, figures=lambda problems, texts: {"my_accuracy": kind(2)})
    assert spg.fit(task, tiny=True, rounds=1, out="a")["after"]["my_accuracy"] == 2
    assert read_state("a", "").metrics[0]["validation_my_accuracy"] == 2


def edited(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-99] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage, flags, cause",
    [
        (None, ["--lr", 0.5], "--lr"),
        (None, ["--rounds", 3], "--rounds"),
        (os.remove, [], "checkpoint.safetensors"),
        (lambda path: os.truncate(path, 5000), [], "checkpoint.safetensors"),
        (flip_a_bit, [], "damaged"),
        (edited(b"--task", b"--TASK"), [], "damaged"),
        (edited(b'"checksum"', b'"CHECKSUM"'), [], "checksum"),
        (edited(b'"format_version":"4"', b'"format_version":"9"'), [], "newer"),
    ],
)
def test_refusals_change_nothing(finished, here, damage, flags, cause):
    shutil.copytree(finished, "a")
    if damage:
        damage(here / "a/checkpoint.safetensors")
    before = files("a")
    with refused(cause):
        run("--tiny", "--out", "a", "--resume", *flags)
    assert files("a") == before


def test_any_tensor_comes_back_from_a_checkpoint_that_is_as_open_as_other_files(here):
    torch.manual_seed(0)
    types = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float32]
    shapes = [(3, 2), (5,), (), (1, 4), (3,), (0, 2)]
    tensors = {
        f"{name}/é.{i}": (9 * torch.rand(shape)).to(dtype)
        for name in "zab"
        for i, (dtype, shape) in enumerate(zip(types, shapes))
    }
    tensors["transposed"] = torch.rand(3, 2).T
    checkpoint.save(here, checkpoint.State({}), tensors)
    _, found = read(here, "", with_tensors=True)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)

    Path("plain").touch()
    assert os.stat("checkpoint.safetensors").st_mode == os.stat("plain").st_mode


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_write_that_fails_within_safetensors_is_one_line_too(finished):
    import resource

    shutil.copytree(finished, "a")
    before = files("a")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    process = start(ROOT / "tests/helpers.py", "--out=a", "--resume", preexec_fn=limit)
    _, errors = process.communicate()
    assert re.fullmatch("error: .*too large.*--out a.*\n", errors) and files("a") == before


@pytest.mark.parametrize("file", ["checkpoint.safetensors", "adapter_model.safetensors"])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: os.truncate(path, 5000), edited(b"seen", b"SEEN")]
)
def test_a_draft_that_was_damaged_in_silence_replaces_nothing(llada, monkeypatch, file, damage):
    spg.fit(LETTERS, model=llada, rounds=2, out="a")
    save_file = safetensors.torch.save_file
    after_round_3 = []

    def over_quota(tensors, path, header):
        save_file(tensors, path, header)
        if after_round_3 and path.name == file:
            damage(path)

    # Resuming validates the best weights so far. Round 4 beats them, which outdates the summary.
    def note_the_files(metrics):
        after_round_3.append(files("a"))

    monkeypatch.setattr(safetensors.torch, "save_file", over_quota)
    with pytest.raises(OSError, match=file):
        spg.fit(best_at_validation(1), rounds=4, out="a", resume=True, on_round=note_the_files)

    (before,) = after_round_3
    assert Path("a/summary.json") in before
    assert {path.name for path, _ in before.items() ^ files("a").items()} == {"metrics.jsonl"}


def test_a_kill_leaves_no_summary_of_other_weights_than_the_best(llada, monkeypatch):
    spg.fit(LETTERS, model=llada, rounds=2, out="a")

    def adapter():
        return checkpoint.checksum_of_tensors(sorted(adapters.read_weights("a/adapter").items()))

    tested = adapter()
    rename = Path.replace
    is_stale = []

    def watched(draft, target):
        rename(draft, target)
        if adapter() != tested or read_state("a", "").best_round == 4:
            is_stale.append(Path("a/summary.json").exists())

    monkeypatch.setattr(Path, "replace", watched)
    with pytest.raises(KeyboardInterrupt):
        spg.fit(best_at_validation(1), rounds=6, out="a", resume=True, on_round=stop_at(4))
    assert is_stale == [False, False]


def test_a_resumed_run_s_two_scores_have_one_grader_and_one_set_of_problems(capsys):
    def fit(is_right, **keywords):
        task = replace(LETTERS, is_correct=lambda problem, text: is_right(problem))
        return spg.fit(task, tiny=True, out="a", **keywords)

    assert fit(lambda problem: False, rounds=1, eval_limit=4)["before"]["accuracy"] == 0
    first_answers = lines("a/generations_before.jsonl")
    summary = fit(lambda problem: problem["question"] == "0", rounds=4, resume=True)
    assert summary["before"]["accuracy"] == summary["after"]["accuracy"] == 1 / 4
    assert summary["before"]["reward"] == sum(row["reward"] for row in first_answers) / 4
    assert summary["before"]["reward"] != summary["after"]["reward"]

    capsys.readouterr()
    summary = fit(lambda problem: False, resume=True, eval_limit=6)
    assert (summary["before"], summary["after"]["n"]) == (None, 6)
    said = capsys.readouterr().out
    assert "do not cover" in said and "Test before" not in said
    assert lines("a/generations_before.jsonl") == first_answers


def test_a_shorter_test_is_compared_with_the_same_first_answers():
    with pytest.raises(KeyboardInterrupt):
        spg.fit(LETTERS, tiny=True, out="a", on_round=stop_at(1))
    before = spg.fit(LETTERS, out="a", resume=True, eval_limit=2)["before"]
    rewards = [row["reward"] for row in lines("a/generations_before.jsonl")]
    assert (len(rewards), before["n"], before["reward"]) == (7, 2, sum(rewards[:2]) / 2)


def test_a_full_disk_leaves_the_last_checkpoint(finished, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    run("--tiny", "--rounds", 2, "--out", "a")
    before = files("a")
    with monkeypatch.context() as patch, refused("No space left"):
        patch.setattr(os, "fsync", full)
        run("--rounds", 4, "--out", "a", "--resume")
    assert files("a") == before
    run("--rounds", 4, "--out", "a", "--resume")
    assert outcome("a") == outcome(finished)
