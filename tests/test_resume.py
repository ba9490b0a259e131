"""A resumed run must be the unbroken one, bit for bit. What cannot resume is left alone."""

import errno
import os
import shlex
import shutil
import signal
import time
import zlib
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import LETTERS, ROOT, outcome, run, start
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import spg
from spg_support.run.checkpoint import in_pieces

SCRIPT = ROOT / "tests/helpers.py"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run("--tiny", "--out", folder := tmp_path_factory.mktemp("finished"))
    return folder


class Crash(BaseException):
    """Nothing in spg.py catches this, so it stops a run wherever it is."""


@pytest.mark.parametrize("is_tiny", [True, False])
def test_a_crash_in_any_write_resumes_to_the_same_run(llada, tmp_path, monkeypatch, is_tiny):
    model, sizes = ["--tiny"] if is_tiny else ["--model", llada], []
    monkeypatch.setattr(os, "fsync", sizes.append)
    run(*model, "--out", tmp_path / "whole")
    for crash_at in range(
        1, len(sizes)
    ):  # Write 0 is the first checkpoint: before it there is no run.
        countdown = iter(range(crash_at, -1, -1))

        def half_written(descriptor, countdown=countdown):
            if next(countdown) == 0:
                os.ftruncate(descriptor, 10)
                raise Crash

        monkeypatch.setattr(os, "fsync", half_written)
        with pytest.raises(Crash):
            run(*model, "--out", out := tmp_path / str(crash_at))
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        (out / "draft.tmp").write_bytes(b"half")  # kill -9 leaves these two as well
        if (out / "metrics.jsonl").exists():
            with open(out / "metrics.jsonl", "a") as log:
                log.write('{"round": ')
        run(*model, "--out", out, "--resume")
        assert outcome(out) == outcome(tmp_path / "whole"), crash_at


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_real_signals_one_after_another(tmp_path):
    flags, out = (
        ["--tiny", "--rounds", 60, "--eval-every", 20, "--save-every", 3],
        tmp_path / "my run",
    )
    run(*flags, "--out", tmp_path / "whole")
    command = [SCRIPT, *flags, "--out", out]
    for rounds, how in [(4, signal.SIGINT), (14, signal.SIGTERM), (24, signal.SIGKILL)]:
        process = start(
            *command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        while process.poll() is None and not (
            (log := out / "metrics.jsonl").exists() and log.read_text().count("\n") >= rounds
        ):
            time.sleep(0.005)
        process.send_signal(how)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode != 0 and "Traceback" not in errors
        if how != signal.SIGKILL:
            command = shlex.split(errors.partition("To go on: ")[2])[1:]
            assert command.count("--resume") == 1
    run(*command[1:])
    assert outcome(out) == outcome(tmp_path / "whole")


def test_more_rounds_extend_a_run_without_repeating_any(finished, tmp_path):
    seen = []

    def loss(model, batch, update):
        seen.append(update.round)
        return spg.spg_loss(model, batch, update)

    run("--tiny", "--rounds", 2, "--out", tmp_path)
    run("--tiny", "--rounds", 4, "--out", tmp_path, "--resume", loss=loss)
    assert seen == [3, 3, 4, 4] and outcome(tmp_path) == outcome(finished)


def test_what_the_command_does_not_give_comes_from_the_checkpoint(llada, tmp_path):
    flags = ["--model", llada, "--seed", 5, "--cache", "--rounds", 3, "--batch-tokens", 50]
    first = run(*flags, "--out", tmp_path)["settings"]

    changed = replace(LETTERS, defaults={"lr": 1.0, "gen_length": 64, "rounds": 9, "eval_every": 1})
    again = run("--out", tmp_path, "--resume", task=changed)["settings"]
    assert again == first | {"resume": True}

    # What a command does give is remembered from then on.
    run("--out", tmp_path, "--resume", "--rounds", 4)
    assert run("--out", tmp_path, "--resume")["settings"] == again | {"rounds": 4}


def test_a_setting_that_the_checkpoint_lacks_takes_its_own_default(finished, tmp_path):
    @dataclass
    class Later(spg.Settings):
        twist: int = spg.flag("method", 0, "0 is how it was before there was a twist")

    out = shutil.copytree(finished, tmp_path / "run")
    task = replace(LETTERS, tiny_defaults=LETTERS.tiny_defaults | {"twist": 7})
    settings = spg.parse_flags(task, ["--out", str(out), "--resume"], Later)[1]
    assert settings.twist == 0
    with pytest.raises(SystemExit, match="--twist is 7, but should be 0"):
        spg.train(task, settings=replace(settings, twist=7))


def test_each_problem_is_drawn_once_an_epoch(tmp_path, monkeypatch):
    drawn, run_round = [], spg.Trainer.run_round
    monkeypatch.setattr(
        spg.Trainer, "run_round", lambda self, p, r: drawn.extend(p) or run_round(self, p, r)
    )
    run("--tiny", "--prompts", 8, "--out", tmp_path)  # 16 problems, twice
    everything = sorted(map(str, LETTERS.load("", "", True).train))
    assert (
        sorted(map(str, drawn[:16])) == sorted(map(str, drawn[16:])) == everything
        and drawn[:16] != drawn[16:]
    )


def flip_a_bit(path):
    path.write_bytes((data := path.read_bytes())[:-99] + bytes([data[-99] ^ 1]) + data[-98:])


def from_the_future(path):
    tensors, header = (
        {k: t.clone() for k, t in load_file(path).items()},
        safe_open(path, "pt").metadata(),
    )
    save_file(tensors, path, header | {"format_version": "2"})


def misspell(key):
    return lambda path: path.write_bytes(path.read_bytes().replace(key, key.upper(), 1))


@pytest.mark.parametrize(
    "damage, flags, cause",
    [
        (None, [], "already holds a run"),
        (None, ["--resume", "--lr", 0.5], "--lr is 0.5, but should be 0.01"),
        (None, ["--resume", "--rounds", 3], "--rounds"),
        (os.remove, ["--resume"], "checkpoint.safetensors cannot be loaded"),
        (
            lambda path: os.truncate(path, 5000),
            ["--resume"],
            "checkpoint.safetensors cannot be loaded",
        ),
        (flip_a_bit, ["--resume"], "is damaged"),
        (misspell(b"format_version"), ["--resume"], "is damaged"),
        (misspell(b'"checksum"'), ["--resume"], "is damaged"),
        (misspell(b"fixed"), ["--resume"], "is damaged"),
        (misspell(b"--task"), ["--resume"], "is damaged"),
        (from_the_future, ["--resume"], "format_version is 2"),
    ],
)
def test_refusals_change_nothing(finished, tmp_path, damage, flags, cause):
    out = shutil.copytree(finished, tmp_path / "run")
    if damage:
        damage(out / "checkpoint.safetensors")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    with pytest.raises(SystemExit, match=f"^error: .*{cause}.*$"):
        run("--tiny", "--out", out, *flags)
    assert before == {path: path.read_bytes() for path in out.rglob("*.*")}


def test_a_checkpoint_is_written_and_summed_as_the_library_would():
    torch.manual_seed(0)
    types = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float32]
    shapes = [(3, 2), (5,), (), (1, 4), (3,), (0, 2)]
    tensors = {
        f"{name}/é.{i}": (9 * torch.rand(shape)).to(dtype)
        for name in "zab"
        for i, (dtype, shape) in enumerate(zip(types, shapes))
    }
    for some in (tensors, {}):
        assert spg.checksum(some) == str([zlib.crc32(save(some))])
    assert b"".join(in_pieces(tensors, {"a": '"b"'})) == save(tensors, {"a": '"b"'})


def test_other_data_is_refused(finished):
    task = replace(
        LETTERS, load=lambda *files: replace(data := LETTERS.load(*files), train=data.train[1:])
    )
    with pytest.raises(SystemExit, match="checksum of the data"):
        run("--tiny", "--out", finished, "--resume", task=task)


def test_a_full_disk_leaves_the_last_checkpoint(finished, tmp_path, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    run("--tiny", "--rounds", 2, "--out", tmp_path)
    with (
        monkeypatch.context() as patch,
        pytest.raises(SystemExit, match="No space left.*checkpoint in --out .* is unharmed"),
    ):
        patch.setattr(os, "fsync", full)
        run("--rounds", 4, "--out", tmp_path, "--resume")
    assert not list(tmp_path.rglob("*.tmp"))
    run("--rounds", 4, "--out", tmp_path, "--resume")
    assert outcome(tmp_path) == outcome(finished)
