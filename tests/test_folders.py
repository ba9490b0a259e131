"""What a run writes in its folder, and how it keeps from harming another's."""

import errno
import os
import time
from dataclasses import replace
from statistics import fmean

import pytest
from helpers import LETTERS, ROOT, letters, lines, run, start

import spg


def test_the_rollouts_are_logged_and_agree_with_the_metrics(tmp_path):
    run("--tiny", "--rounds", 7, "--log-completions", 3, "--lr", 1e-4, "--out", tmp_path)
    names = sorted(path.name for path in tmp_path.glob("completions/*"))
    assert names == ["00001.jsonl", "00003.jsonl", "00006.jsonl"]

    rows, metrics = (
        lines(tmp_path / "completions/00003.jsonl"),
        lines(tmp_path / "metrics.jsonl")[2],
    )
    assert [row["round"] for row in rows] == [3] * 12
    for row in rows:
        group = [other["reward"] for other in rows if other["problem"] == row["problem"]]
        assert row["reward"] == letters(None, row["completion"]) and len(group) == 4
        assert row["advantage"] == pytest.approx(row["reward"] - fmean(group), abs=1e-6)
    assert metrics["reward"] == pytest.approx(fmean(row["reward"] for row in rows))
    assert 0 < metrics["correct"] == fmean(row["reward"] > 0.5 for row in rows) < 1

    run("--tiny", "--log-completions", 0, "--out", tmp_path / "off")
    assert not (tmp_path / "off/completions").exists()


def test_both_tests_keep_their_answers_and_rewards(tmp_path):
    summary = run("--tiny", "--out", tmp_path)
    for when, name in [("before", "generations_before.jsonl"), ("after", "generations.jsonl")]:
        rewards = [row["reward"] for row in lines(tmp_path / name)]
        assert rewards == [letters(None, row["completion"]) for row in lines(tmp_path / name)]
        assert fmean(rewards) == summary[when]["reward"]


def test_resuming_drops_the_logs_of_rounds_that_were_never_saved(tmp_path):
    def stop(metrics):
        if metrics["round"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        spg.fit(LETTERS, tiny=True, log_completions=1, out=tmp_path, on_round=stop)
    assert len(lines(tmp_path / "metrics.jsonl")) == 3
    spg.fit(LETTERS, rounds=2, out=tmp_path, resume=True)
    assert len(lines(tmp_path / "metrics.jsonl")) == len(list(tmp_path.glob("completions/*"))) == 2


def test_a_reader_that_keeps_the_metrics_open_sees_every_round(tmp_path):
    files, seen = [], []

    def follow(metrics):
        files[:] = files or [open(tmp_path / "metrics.jsonl")]  # noqa: SIM115
        seen.append(len(files[0].readlines()))

    spg.fit(LETTERS, tiny=True, out=tmp_path, on_round=follow)
    files[0].close()
    assert seen == [1, 1, 1, 1]


@pytest.mark.skipif(os.name != "posix", reason="needs kill -9")
def test_a_folder_is_locked_until_its_run_dies(tmp_path):
    flags = ["--tiny", "--out", tmp_path, "--save-every", 1, "--eval-every", 0]
    first = start(ROOT / "tests/helpers.py", *flags, "--rounds", 100_000)
    try:
        while first.poll() is None and not (tmp_path / "metrics.jsonl").exists():
            time.sleep(0.01)
        for more in ([], ["--resume"]):
            with pytest.raises(SystemExit, match="in use by a run that is still going.*/.lock$"):
                run(*flags, *more)
    finally:
        first.kill()
        first.communicate()
    rounds = (tmp_path / "metrics.jsonl").read_text().count("\n") + 1
    assert run(*flags, "--resume", "--rounds", rounds)["best_round"] == rounds


def test_the_lock_is_taken_before_anything_is_written(tmp_path):
    def load(*files):
        with pytest.raises(spg.InputError, match="in use"):
            spg.fit(LETTERS, tiny=True, out=tmp_path / "run")
        return LETTERS.load(*files)

    assert spg.fit(replace(LETTERS, load=load), tiny=True, out=tmp_path / "run")["best_round"]


def test_an_adapter_in_the_folder_is_not_overwritten(llada, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text("mine")
    with pytest.raises(SystemExit, match="already holds an adapter/"):
        run("--model", llada, "--out", tmp_path)
    assert (tmp_path / "adapter/adapter_config.json").read_text() == "mine"


def test_the_advice_for_a_used_folder_can_be_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("--tiny", "--out", "a")
    with pytest.raises(SystemExit, match="pass --from-run a in place of --out$"):
        run("--tiny", "--eval-only", "--out", "a")
    tested = run("--tiny", "--eval-only", "--from-run", "a")["settings"]["out"]
    with pytest.raises(SystemExit, match="holds a run: choose another folder$"):
        run("--tiny", "--out", tested)


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_without_locks_a_run_warns_and_goes_on(tmp_path, monkeypatch, capsys, number):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", unsupported)
    assert run("--tiny", "--out", tmp_path)["best_round"]
    assert capsys.readouterr().out.count("cannot be locked") == 1
