"""What a run writes in its folder, and how it keeps from harming anything else there."""

import errno
import os
import shutil
import time
from dataclasses import replace
from statistics import fmean

import pytest
from helpers import (
    LETTERS,
    ROOT,
    SMALL,
    files,
    letters,
    lines,
    refused,
    run,
    start,
    stop_at,
    write_lines,
)

import spg

pytestmark = pytest.mark.usefixtures("here")


def test_the_logs_agree_with_each_other(here):
    summary = run("--tiny", "--rounds", 7, "--log-completions", 3, "--lr", 1e-4, "--out", "a")
    assert sorted(os.listdir("a/completions")) == ["00001.jsonl", "00003.jsonl", "00006.jsonl"]

    rows = lines("a/completions/00003.jsonl")
    assert [row["round"] for row in rows] == [3] * 12
    for row in rows:
        group = [other["reward"] for other in rows if other["problem"] == row["problem"]]
        assert row["reward"] == letters(None, row["completion"]) and len(group) == 4
        assert row["advantage"] == pytest.approx(row["reward"] - fmean(group), abs=1e-6)
    metrics = lines("a/metrics.jsonl")[2]
    assert metrics["reward"] == pytest.approx(fmean(row["reward"] for row in rows))
    assert 0 < metrics["correct"] == fmean(row["reward"] > 0.5 for row in rows) < 1

    for when, name in [("before", "generations_before"), ("after", "generations")]:
        rewards = [letters(None, row["completion"]) for row in lines(f"a/{name}.jsonl")]
        assert fmean(rewards) == summary[when]["reward"]

    run("--tiny", "--log-completions", 0, "--out", "off")
    assert not (here / "off/completions").exists()


def test_resuming_drops_the_logs_of_rounds_that_were_never_saved():
    with pytest.raises(KeyboardInterrupt):
        spg.fit(LETTERS, tiny=True, log_completions=1, out="a", on_round=stop_at(3))
    assert len(lines("a/metrics.jsonl")) == 3
    spg.fit(LETTERS, rounds=2, out="a", resume=True)
    assert len(lines("a/metrics.jsonl")) == len(os.listdir("a/completions")) == 2


@pytest.mark.parametrize(
    "name",
    [
        "generations.jsonl",
        "generations_before.jsonl",
        "metrics.jsonl",
        "summary.json",
        "completions/00007.jsonl",
        "adapter/adapter_config.json",
        "checkpoint.safetensors",
        ".lock",
    ],
)
@pytest.mark.parametrize("mode", [[], ["--eval-only"]])
def test_a_user_s_file_is_never_overwritten(here, name, mode):
    (here / "a" / name).parent.mkdir(parents=True)
    (here / "a" / name).write_text("mine")
    with refused(name.split("/")[0]):
        run("--tiny", "--out", "a", *mode)
    assert files("a") == {(here / "a" / name).relative_to(here): b"mine"}


def test_a_folder_is_free_until_its_run_has_had_its_first_test(here):
    with pytest.raises(ZeroDivisionError):
        run("--tiny", "--out", "tested", loss=lambda *_: 1 / 0)
    before = files("tested")
    with refused("--resume"):
        run("--tiny", "--out", "tested")
    assert files("tested") == before

    (here / "a").mkdir()
    (here / "a/notes.txt").write_text("mine")
    with pytest.raises(ZeroDivisionError):
        run("--tiny", "--out", "a", task=replace(LETTERS, is_correct=lambda *_: 1 / 0))
    with refused("--from-run a.*--out"):
        run("--from-run", "a", "--out", here / "a")

    run("--tiny", "--out", "a")
    assert (here / "a/notes.txt").read_text() == "mine"
    with refused("--resume"):
        run("--tiny", "--out", "a")
    with refused("--from-run a"):
        run("--tiny", "--out", "a", "--eval-only")


def test_a_tilde_is_the_home_folder_in_every_path(llada, here, monkeypatch):
    monkeypatch.setenv("HOME", str(here / "home"))
    monkeypatch.setenv("USERPROFILE", str(here / "home"))
    shutil.copytree(llada, "home/base")
    write_lines("home/train.jsonl", [{"question": f"a{i}"} for i in range(9)])
    write_lines("home/test.jsonl", [{"question": "b"}])

    files = {"train_data": "~/train.jsonl", "eval_data": "~/test.jsonl"}
    spg.fit(LETTERS, model="~/base", rounds=1, out="~/a", **files)
    run("--out=~/a", "--resume", "--rounds=2")
    run("--from-run=~/a", "--eval-only", "--out=~/b")
    run("--adapter=~/a/adapter", "--eval-only", "--out=~/c")
    spg.train(LETTERS, settings=spg.Settings(**SMALL, model="~/base", out="~/d"))
    spg.load("~/a", "~/base")
    assert os.listdir() == ["home"] and {*"abcd"} < set(os.listdir("home"))


def test_a_run_that_began_from_another_resumes_from_any_folder(here, monkeypatch):
    run("--tiny", "--rounds=1", "--out=a")
    run("--from-run=a", "--rounds=1", "--out=b")
    monkeypatch.chdir("b")
    assert run("--from-run=../a", "--rounds=2", "--out=.", "--resume")["after"]

    # Both may move, but a namesake is another run.
    shutil.copytree("../a", "moved/a")
    with refused("--from-run"):
        run("--from-run=moved/a", "--out=.", "--resume")
    shutil.rmtree("../a")
    assert run("--from-run=moved/a", "--out=.", "--resume")["after"]


def test_two_calls_get_two_folders_and_a_name_is_a_model(llada, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "one-second")
    first, second = (spg.fit(LETTERS, model=llada, rounds=1)["settings"] for _ in range(2))
    assert first["out"] != second["out"] and first["model"] == str(llada)


def test_a_folder_that_cannot_be_written_is_refused(here):
    (here / "file").write_text("")
    with refused("--out file/a"):
        run("--tiny", "--out", "file/a")


@pytest.mark.skipif(os.name != "posix", reason="needs kill -9")
def test_a_folder_is_locked_until_its_run_dies(here):
    flags = ["--tiny", "--out", "a", "--save-every", 1, "--eval-every", 0]
    first = start(ROOT / "tests/helpers.py", *flags, "--rounds", 100_000)
    try:
        while first.poll() is None and not (here / "a/metrics.jsonl").exists():
            time.sleep(0.01)
        with refused("in use"):
            run(*flags, "--resume")
    finally:
        first.kill()
        first.communicate()
    rounds = (here / "a/metrics.jsonl").read_text().count("\n") + 1
    run(*flags, "--resume", "--rounds", rounds)
    assert len(lines("a/metrics.jsonl")) == rounds


def test_the_lock_is_taken_before_anything_is_written():
    def load(*files):
        with pytest.raises(ValueError, match="in use"):
            spg.fit(LETTERS, tiny=True, out="a")
        return LETTERS.load(*files)

    assert spg.fit(replace(LETTERS, load=load), tiny=True, out="a")["after"]


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_without_locks_a_run_warns_and_goes_on(monkeypatch, capsys, number):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", unsupported)
    assert run("--tiny", "--rounds", 1)["after"]
    assert capsys.readouterr().out.count("locked") == 1
