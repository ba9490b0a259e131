"""Settings: their defaults, which value wins, and one clear line for each that cannot be obeyed."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy
import pytest
from helpers import LETTERS, lines, outcome, refused, run, start

import spg
from tasks import TASKS

pytestmark = pytest.mark.usefixtures("here")


def settings(flags):
    return spg.parse_flags(argv=flags.split())[1]


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--gen-length 30 --block-length 8", "--gen-length 30.*--block-length 8"),
        ("--block-length 0", "--block-length"),
        ("--group-size 1", "--group-size"),
        ("--omega 1.5", "--omega"),
        ("--omega -0.1", "--omega"),
        ("--beta 0", "--beta"),
        ("--beta nan", "--beta"),
        ("--lr inf", "--lr"),
        ("--prompts 1000000000", "--prompts"),
        ("--prompts 9000 --group-size 900", "--prompts.*--group-size"),
        ("--gen-length 4000000000", "--gen-length"),
        ("--rounds many", "--rounds"),
        ("--task chess", "--task"),
        ("--last", "--last.*--from-run"),
        ("--resume", "--resume.*--out"),
        ("--check --eval-only", "--check"),
        ("--tiny --model x", "--tiny"),
        ("--tiny --adapter x", "--adapter"),
        ("--ask=", "--ask"),
        ("--ask 3+5", "3 5 7=22"),
        ("--task sudoku --ask 1230", "16 digits"),
        ("--task sudoku --ask 1100000000000000", "no solution"),
        ("--from-run nowhere", "--from-run.*nowhere"),
        ("--model . --adapter nowhere", "--adapter nowhere"),
        ("--model ./no/such/folder --eval-data=", "--model ./no/such/folder"),
        ("--tiny --eval-data nothing.csv", "nothing.csv"),
        # These could run, but only by ignoring a flag, or by teaching half of an answer.
        ("--tiny --lora-rank 9", "--lora-rank"),
        ("--tiny --recompute", "--recompute"),
        ("--tiny --keep-template", "--keep-template"),
        ("--model x --warm-steps 9", "--warm-steps"),
        ("--tiny --eval-only --cache", "--cache"),
        ("--tiny --eval-only --temperature 0.5", "--temperature"),
        ("--tiny --check --gen-length 4", "--gen-length 4"),
    ],
)
def test_impossible_requests(flags, named, here, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["spg", "--task", "countdown", *flags.split()])
    with refused(named):
        spg.main()
    assert not list(here.iterdir())


def test_settings_that_a_program_makes_are_checked_too():
    for wrong, named in [({"omega": 2}, "--omega"), ({"tiny": True, "lora_rank": 9}, "--lora-r")]:
        with refused(named):
            spg.train(LETTERS, settings=spg.Settings(**wrong))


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
    s = settings(f"--task {task} --model x")
    assert (s.rounds * s.updates, s.beta, s.temperature) == (updates, beta, temperature)
    assert (s.prompts, s.group_size, s.copies, s.omega, s.lr) == (16, 6, 2, 0.5, 3e-6)
    assert not s.cache


@pytest.mark.parametrize("task", ["sudoku", "countdown"])
def test_llada_is_tested_on_the_paper_s_set_unless_told_and_the_tiny_model_is_not(task):
    assert settings(f"--task {task} --model x").eval_data == "paper"
    assert settings(f"--task {task} --model x --eval-data=").eval_data == ""
    assert settings(f"--task {task} --tiny").eval_data == ""


def test_a_flag_always_wins():
    s = settings("--tiny --rounds 1500 --light-masking 0.15 --denoise-steps 4")
    assert (s.rounds, s.light_masking, s.denoise_steps, s.eval_steps) == (1500, 0.15, 4, 0)


@pytest.mark.parametrize("flags, wanted", [([], True), (["--no-polish"], False)])
def test_a_switch_that_is_on_by_default_can_be_turned_off(flags, wanted):
    @dataclass
    class Mine(spg.Settings):
        polish: bool = spg.flag("mine", True, "on unless turned off")

    assert spg.parse_flags(argv=flags, kind=Mine)[1].polish is wanted


def test_importing_and_help_load_no_model_and_write_nothing(here):
    code = "import sys, spg; assert 'transformers' not in sys.modules; print('quiet'); spg.main()"
    said, errors = start("-c", code, "--help").communicate()
    assert "--demo" in said
    assert said.startswith("quiet\nusage:") and not errors and not list(here.iterdir())
    assert "\nsampler:" in said and "[1.5; sudoku: 1.0] [tiny: 1.0" in " ".join(said.split())


# ---- Keywords in place of flags ----


def test_fit_in_threads_is_the_command_without_argv_or_signals(monkeypatch):
    for seed in (1, 2):
        run("--tiny", "--seed", seed, "--out", f"command{seed}")
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("a signal handler was set"))
    seen = {1: [], 2: []}

    def fit(seed):
        spg.fit(LETTERS, tiny=True, seed=seed, out=f"fit{seed}", on_round=seen[seed].append)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fit, seen))
    for seed in seen:
        assert outcome(f"fit{seed}") == outcome(f"command{seed}")
        assert seen[seed] == lines(f"fit{seed}/metrics.jsonl")


@pytest.mark.parametrize("keywords", [{"round": 3}, {"rounds": "3"}, {"rounds": 1e3}])
def test_fit_refuses_a_wrong_keyword(keywords):
    with pytest.raises(TypeError, match="round"):
        spg.fit(LETTERS, **keywords)


def test_numpy_s_numbers_are_numbers():
    given = {"rounds": numpy.int64(1), "lr": numpy.float32(0.5), "tiny": numpy.bool_(True)}
    used = spg.fit(LETTERS, **given)["settings"]
    assert (used["rounds"], used["lr"], used["tiny"]) == (1, 0.5, True)


# ---- --ask ----


@pytest.mark.parametrize(
    "name, text, problem",
    [
        ("countdown", "3 5 7 = 22", {"numbers": [3, 5, 7], "target": 22}),
        ("sudoku", "1.3. .4.2 21.. ..2.", {"puzzle": "1030040221000020"}),
        ("gsm8k", "What is 2 + 2?", {"question": "What is 2 + 2?"}),
        ("math", "Halve $x$.", {"question": "Halve $x$."}),
    ],
)
def test_each_task_reads_its_own_kind_of_question(here, monkeypatch, name, text, problem):
    monkeypatch.setattr("spg_support.data.download", lambda *_: pytest.fail("it needs no data"))
    asked = spg.fit(TASKS[name], tiny=True, warm_steps=0, ask=text)
    assert asked["problem"].items() >= problem.items() and not list(here.iterdir())
    assert asked["correct"] is (False if name in ("countdown", "sudoku") else None)


@pytest.mark.parametrize("text", ["what?", "[]", "{}", '{"question": "%s"}' % ("x" * 5000)])
def test_a_question_that_cannot_be_asked(text):
    with refused("--ask"):
        run("--tiny", "--ask", text)
