"""The command line: defaults, help, and one clear line for each impossible request."""

import sys
from dataclasses import dataclass

import pytest
from helpers import start

import spg


def settings(*flags):
    return spg.parse_flags(argv=list(flags))[1]


@pytest.mark.parametrize(
    "flags, named",
    [
        (
            "--gen-length 30 --block-length 8",
            "--gen-length 30 must be a multiple of --block-length 8",
        ),
        ("--block-length 0", "--block-length"),
        ("--group-size 1", "--group-size must be at least 2"),
        ("--omega 1.5", "--omega must be at most 1"),
        ("--omega -0.1", "--omega must be at least 0"),
        ("--beta 0", "--beta"),
        ("--beta nan", "--beta"),
        ("--lr inf", "--lr"),
        ("--prompts 1000000000", "--prompts must be at most 10,000"),
        ("--prompts 9000 --group-size 900", "--prompts times --group-size"),
        ("--gen-length 4000000000", "--gen-length must be at most"),
        ("--last", "--last needs --from-run"),
        ("--from-run nowhere", "--from-run: the checkpoint nowhere"),
        ("--ask 3+5", "as in --ask '3 5 7=22'"),
        ("--task sudoku --ask 1230", "16 digits"),
        ("--task sudoku --ask 1100000000000000", "no solution"),
        ("--check --eval-only", "--check"),
        ("--rounds many", "--rounds"),
        ("--task chess", "--task"),
        ("--tiny --model x", "--tiny"),
        ("--tiny --adapter x", "--adapter"),
        ("--resume", "--resume needs --out"),
        ("--model ./no/such/folder", "--model ./no/such/folder"),
        ("--model .", "config.json"),
        ("--model . --adapter nowhere", "--adapter nowhere"),
        ("--tiny --eval-data nothing.csv", "nothing.csv"),
    ],
)
def test_impossible_requests(flags, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["spg", "--task", "countdown", *flags.split()])
    with pytest.raises(SystemExit) as stop:
        spg.main()
    assert named in stop.value.code and "\n" not in stop.value.code
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "task, updates, beta, temperature",
    [
        ("gsm8k", 6000, 1.5, 0.9),
        ("math500", 4000, 1.5, 0.9),
        ("countdown", 6000, 1.5, 0.9),
        ("sudoku", 2500, 1, 0.3),
    ],
)
def test_llada_s_defaults_are_the_paper_s(task, updates, beta, temperature):
    s = settings("--task", task, "--model", "x")
    assert (s.rounds * s.updates, s.beta, s.temperature) == (updates, beta, temperature)
    assert (s.prompts, s.group_size, s.copies, s.omega, s.lr, s.cache) == (
        16,
        6,
        2,
        0.5,
        3e-6,
        False,
    )


def test_a_flag_always_wins():
    s = settings("--tiny", "--rounds", "1500", "--light-masking", "0.15", "--denoise-steps", "4")
    assert (s.rounds, s.light_masking, s.denoise_steps, s.eval_steps) == (1500, 0.15, 4, 0)


@pytest.mark.parametrize(
    "flags, wanted",
    [("", True), ("--polish", True), ("--no-polish", False), ("--polish False", False)],
)
def test_a_switch_that_is_on_by_default_can_be_turned_off(flags, wanted):
    @dataclass
    class Mine(spg.Settings):
        polish: bool = spg.flag("mine", True, "on unless turned off")

    assert spg.parse_flags(argv=flags.split(), kind=Mine)[1].polish is wanted


def test_importing_and_help_load_no_model_and_write_nothing(tmp_path):
    code = "import sys, spg; assert 'transformers' not in sys.modules; print('quiet'); spg.main()"
    said, errors = start("-c", code, "--help", cwd=tmp_path).communicate()
    assert said.startswith("quiet\nusage:") and not errors and not list(tmp_path.iterdir())
    assert "\nsampler:" in said and "[1.5; sudoku: 1.0] [tiny: 1.0" in " ".join(said.split())
