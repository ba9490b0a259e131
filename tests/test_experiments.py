"""The commands evaluate, plot, ablate and speed, at small sizes."""

import json
import math
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    best_at_validation,
    command,
    files,
    lines,
    refused,
    run,
    stop_at,
    texts,
    trainable,
    write_lines,
)

import spg
from experiments import ablate, claims, evaluate, plot, speed
from spg_support.data import Published

pytestmark = pytest.mark.usefixtures("here")


def table(capsys):
    """The table that was just printed, as a dict for each row."""
    printed = capsys.readouterr().out.splitlines()
    rows = [line[2:-2].split(" | ") for line in printed if line.startswith("| ")]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


# ---- evaluate ----

PROBLEMS = [{"numbers": [1, 2, n], "target": 3 + n} for n in range(3, 9)]
PAPER = PROBLEMS[:2]


@pytest.fixture
def countdown(llada, monkeypatch):
    """The flags for Countdown, whose published test set is now PAPER."""
    monkeypatch.setattr(Published, "fetch", lambda self, flag: PAPER)
    write_lines("others.jsonl", PROBLEMS[4:])
    return ["--task=countdown", f"--model={llada}"]


def train_on(problems, *flags):
    write_lines("train.jsonl", problems)
    briefly = ["--rounds=1", "--prompts=1", "--gen-length=4", "--block-length=4", "--lora-rank=2"]
    command(*flags, *briefly, "--train-data=train.jsonl", "--eval-data=others.jsonl", "--out=run")


def papers_figures(capsys, *flags):
    evaluate.main([*flags, "--lengths=128"])
    (row,) = table(capsys)
    return row["The paper's before RL"] + " " + row["The paper's with SPG"]


def test_the_paper_s_eight_tests():
    found = [test.settings(spg.Settings()) for test in evaluate.choose_tests(None, None)]
    assert sorted((s.gen_length, s.eval_steps, s.block_length, s.random_order) for s in found) == [
        (128, 64, 32, False),
        (256, 128, 16, False),
        (256, 128, 32, False),
        (256, 128, 32, True),
        (256, 128, 64, False),
        (256, 128, 256, False),
        (256, 128, 256, True),
        (512, 256, 32, False),
    ]


def test_evaluate_answers_as_eval_only_does(llada, countdown):
    run("--model", llada, "--out=letters")
    flags = [*countdown, "--adapter=letters/adapter"]
    command(*flags, "--eval-only", "--gen-length=32", "--out=alone")
    chosen = ["--lengths", "64", "32", "--decoders", "whole-random", "32"]
    evaluate.main([*flags, *chosen, "--out=tests"])
    evaluate.main([*countdown, "--lengths=32", "--out=base"])

    assert len(lines("tests/scores.jsonl")) == 4
    assert texts("tests/generations-32-32.jsonl") == texts("alone/generations.jsonl")
    assert texts("tests/generations-32-32.jsonl") != texts("base/generations-32-32.jsonl")


@pytest.mark.parametrize(
    "flags, wanted",
    [([], "18.8 68.8"), (["--eval-limit=1"], " "), (["--eval-data=others.jsonl"], " ")],
)
def test_the_paper_s_figures_need_its_whole_test_set(countdown, capsys, flags, wanted):
    assert papers_figures(capsys, *countdown, *flags) == wanted


@pytest.mark.parametrize("source", ["--adapter=run/adapter", "--from-run=run"])
@pytest.mark.parametrize("left_out, wanted", [(0, "18.8 68.8"), (1, " ")])
def test_a_trained_problem_is_left_out_and_costs_the_paper_s_figures(
    countdown, capsys, source, left_out, wanted
):
    train_on(PROBLEMS[2 - left_out : 4], *countdown)
    assert papers_figures(capsys, *countdown, source, "--eval-data=paper", "--out=a") == wanted
    (score,) = lines("a/scores.jsonl")
    assert (score["left_out"], score["n"]) == (left_out, 2 - left_out)


def test_weights_with_no_record_get_no_figures_and_no_default_test_set(countdown, capsys):
    train_on(PROBLEMS[2:4], *countdown)
    path = Path("run/adapter/adapter_model.safetensors")
    path.write_bytes(path.read_bytes().replace(b'"spg"', b'"xyz"'))
    flags = [*countdown, "--adapter=run/adapter"]
    assert papers_figures(capsys, *flags, "--eval-data=paper") == " "

    with refused("--eval-data"):
        evaluate.main(flags)


@pytest.mark.parametrize(
    "flag, cause",
    [
        ("--lengths=48", "--lengths"),
        ("--lengths=512", "--lengths"),  # the model's whole context
        ("--gen-length=64", "--gen-length"),
        ("--out=used", "scores.jsonl"),
    ],
)
def test_evaluate_refuses(countdown, flag, cause):
    write_lines("used/scores.jsonl", [{}])
    with refused(cause):
        evaluate.main([*countdown, flag])


# ---- plot ----


@pytest.fixture
def matplotlib():
    pytest.importorskip("matplotlib")


def test_plot_draws_and_tabulates_what_was_logged(matplotlib, capsys):
    first = {"round": 1, "reward": 0.5, "correct": 0.25, "elbo": None, "validation_accuracy": 0.1}
    write_lines(
        "a/metrics.jsonl", [first, first | {"round": 2, "elbo": -1, "validation_accuracy": 0.2}]
    )
    plot.main(["a", "--out=curves.png"])
    (row,) = table(capsys)
    assert (row["Lowest validation, %"], row["Last validation, %"]) == ("10.0", "20.0")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")

    reward, bounds = plot.draw_runs({"a": plot.read_log(Path("a"))}, ["reward", "elbo"]).axes
    assert [list(line.get_ydata()) for line in reward.lines[1:]] == [[0.5, 0.5], [0.25, 0.25]]
    assert bounds.lines[0].get_xydata().tolist() == [[2, -1]]

    with refused("nowhere"):
        plot.main(["nowhere"])


@pytest.mark.parametrize("release", ["4bb77ea", "f7b946b", "1dfa8f5", "936537a", "80a97f6"])
def test_plot_reads_the_runs_of_every_release(matplotlib, capsys, release):
    with tarfile.open(ROOT / "tests/released" / release / "runs.tar.xz") as archive:
        archive.extractall(filter="data")
    plot.main(["lora", "lora-whole", "tiny", "--panels", "reward", "elbo"])

    stopped, whole, _ = table(capsys)
    accuracy = json.loads(Path("lora-whole/summary.json").read_text())["after"]["accuracy"]
    assert (stopped["Rounds"], whole["Rounds"]) == ("3", "4")
    assert float(whole["After, %"]) == pytest.approx(100 * accuracy, abs=0.05)
    assert stopped["Before, %"] == whole["Before, %"] != ""
    assert 0 not in plot.read_log(Path("lora")).curve("validation_accuracy")
    assert Path("runs/curves.png").exists()


def test_a_validation_curve_begins_at_the_start_even_before_a_round_is_saved(matplotlib, capsys):
    with pytest.raises(KeyboardInterrupt):
        settings = {"tiny": True, "eval_every": 1, "save_every": 9, "out": "a"}
        spg.fit(best_at_validation(0), on_round=stop_at(2), **settings)
    assert [row["round"] for row in lines("a/metrics.jsonl")] == [1, 2]

    (axis,) = plot.draw_runs({"a": plot.read_log(Path("a"))}, ["validation_accuracy"]).axes
    assert axis.lines[0].get_xydata().tolist() == [[0, 1], [1, 0], [2, 0]]
    plot.main(["a"])
    (row,) = table(capsys)
    assert (row["Before, %"], row["After, %"]) == ("0.0", "not finished")


def test_the_animation(matplotlib):
    from PIL import Image

    command("--tiny", "--warm-steps=60", "--rounds=1", "--eval-limit=1", "--out=a")
    plot.main(["a", "--animate"])
    assert Image.open("a/denoising.gif").n_frames > 10


# ---- ablate ----

SIZES = {"warm_steps": 30, "rounds": 2, "eval_limit": 2}


def timeless(folder):
    return [row | {"seconds": 0} for row in lines(Path(folder, "metrics.jsonl"))]


def test_ablate_goes_on_where_it_stopped_and_runs_what_the_command_would(
    matplotlib, monkeypatch, capsys
):
    monkeypatch.setitem(ablate.STUDIES, "seeds", ablate.Plan(1, untuned=["spg"], tuned=["elbo"]))
    monkeypatch.setattr(ablate.Runner, "tune", lambda _, names: dict.fromkeys(names, 1e-3))
    out = Path("out")
    runner = ablate.Runner(out, SIZES)
    ablate.claim(out, SIZES)

    # Stop in the middle of the first run after the warm start.
    fit = spg.fit
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(spg, "fit", lambda *args, **more: fit(*args, on_round=stop_at(2), **more))
        ablate.ablate(runner, ["seeds"], most_seeds=5)
    start = files(out / "start-seed0")

    ablate.claim(out, SIZES)
    ablate.ablate(runner, ["seeds"], most_seeds=5)
    assert files(out / "start-seed0") == start
    assert [row["Variant"] for row in table(capsys)] == ["start", "spg", "elbo"]
    assert (out / "learning.png").exists()

    fit(ablate.TASK, tiny=True, omega=0, lr=1e-3, out="plain", **SIZES)
    assert timeless("plain") == timeless(out / "elbo-lr0.001-seed0")
    assert timeless("plain") != timeless(out / "spg-lr0.003-seed0")


def test_the_two_block_runs_keep_the_steps_of_the_laptop_run_s_test():
    runner = ablate.Runner(Path("out"), SIZES | {"warm_steps": 1, "rounds": 1})
    jobs = [ablate.start_of(0), ablate.Job("two-blocks-even", 0, 1e-3)]
    runner.finish("", jobs)
    summary = json.loads((jobs[1].folder(runner.out) / "summary.json").read_text())
    assert (summary["settings"]["denoise_steps"], summary["settings"]["eval_steps"]) == (8, 20)


def test_the_sorting_study_tunes_apart_from_its_test_and_shares_its_warm_starts(
    monkeypatch, capsys
):
    monkeypatch.setattr(claims, "VARIANTS", ["spg", "elbo"])
    monkeypatch.setattr(claims, "RATES", [1e-4, 4e-4])
    monkeypatch.setattr(claims, "TUNING_SEEDS", range(100, 101))
    tests = []
    evaluate = spg.Trainer.evaluate

    def note(trainer, problems, label):
        tests.append((trainer.settings, problems, trainable(trainer.model)))
        score, answers = evaluate(trainer, problems[:1], label)
        is_best = (trainer.settings.lr == 4e-4) == (trainer.loss is spg.spg_loss)
        return score | {"accuracy": is_best * trainer.settings.lr * 1000}, answers

    monkeypatch.setattr(spg.Trainer, "evaluate", note)
    runner = ablate.Runner(Path("out"), {"warm_steps": 150, "rounds": 3, "eval_limit": 0})
    ablate.ablate(runner, ["sorting"], most_seeds=1)
    rows = [(row["Variant"], row["Rate"], row["Mean"], row["Lead"]) for row in table(capsys)]
    assert rows[1:] == [("spg", "0.0004", "40.0", "0.0"), ("elbo", "0.0001", "10.0", "-30.0")]

    _, test = spg.Sorting().problems()
    for settings, problems, _ in tests:
        assert problems == test if settings.seed == 0 else not any(p in test for p in problems)

    # The second time nothing is left to run, so the last two tests are those of a plain run.
    start, of_spg, _ = [weights for *_, weights in tests[-3:]]
    count = len(tests)
    ablate.ablate(runner, ["sorting"], most_seeds=1)
    task = spg.Sorting()
    train, _ = task.problems()
    torch.manual_seed(0)
    recipe = replace(claims.RECIPE, warm_steps=150, rounds=3, lr=4e-4)
    trainer = spg.Trainer(task, spg.tiny_model(), spg.TinyTokenizer(), recipe)
    spg.warm_start(trainer, train, task.teacher, peak_lr=3e-3)
    trainer.evaluate(test, "test")
    trainer.learn(train)
    trainer.evaluate(test, "test")
    assert [weights for *_, weights in tests[count:]] == [start, of_spg]


def test_ablate_refuses_a_folder_of_other_settings_or_files():
    ablate.claim(Path("a"), SIZES)
    write_lines("b/notes.jsonl", [{}])
    for folder in "ab":
        with refused("--out"):
            ablate.main(["--out", folder])


def log(score, best_round, *validations):
    rows = []
    for round, share in enumerate(validations, start=1):
        row = {f"validation_{kind}accuracy": share for kind in ("", "grid_", "clue_")}
        rows.append(row | {"round": round, "elbo": -1.0, "eubo": -0.25})
    return plot.Log(rows, {"after": {"accuracy": score}, "best_round": best_round})


def test_a_collapse_shows_in_the_table_and_the_pictures(matplotlib, capsys):
    collapsed = ablate.Result(1.0, [log(0.2, 0, 0.0, 0.1), log(0.4, 1, 0.4, 0.0)])
    study = dict.fromkeys(ablate.STUDIES["laptop"].untuned, collapsed)
    study["start"] = ablate.Result(0.0, [log(0.2, 0, 0.2)] * 2)
    study["spg"] = ablate.Result(1.0, [log(0.9, 2, 0.5, 0.9)] * 2)

    ablate.print_study("laptop", study)
    row = next(row for row in table(capsys) if row["Variant"] == "elbo")
    assert (row["Test"], row["Mean"]) == ("20.0*, 40.0", "30.0")
    assert (row["Last validation"], row["Lowest validation"]) == ("10.0, 0.0", "0.0, 0.0")

    (learning,) = ablate.draw_learning(study).axes
    assert list(learning.lines[-1].get_ydata()) == pytest.approx([20, 20, 5])
    _, _, gaps = ablate.draw_explanation(study).axes
    assert list(gaps.lines[0].get_ydata()) == [0.75]


@pytest.mark.parametrize("peak", ablate.RATES)
def test_the_search_finds_the_best_rate(peak):
    class Hill(ablate.Runner):
        done = []

        def finish(self, label, jobs):
            self.done += jobs

        def merit(self, variant, lr):
            assert ablate.Job(variant, ablate.TUNING_SEED, lr) in self.done
            return -abs(math.log(lr / peak))

    assert Hill(Path(), {}).tune(["spg"]) == {"spg": peak}


# ---- speed ----


def test_the_benchmark_s_baseline_does_the_same_job_as_we_do():
    torch.manual_seed(0)
    model = speed.random_llada(width=32, layers=9, device="cpu")
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data *= 10  # Else all places are equally sure, and rounding picks the order.
    recipe = spg.Recipe(temperature=0, denoise_steps=16)
    batch = speed.make_batch(speed.Case(prompt=5, answer=40, is_padded=True), count=2)

    prompts = [completion.prompt for completion in batch]
    written = speed.our_generate(model, prompts, recipe)
    assert written.equal(speed.baseline_generate(model, prompts, recipe))

    update = spg.Update(recipe, round=1, number=0, total_tokens=80, total_completions=2)
    ours = spg.spg_loss(model, batch, update)
    torch.testing.assert_close(speed.baseline_loss(model, batch, update), ours)


@pytest.mark.parametrize("card", speed.CARDS)
def test_the_baseline_s_batches_leave_room_for_its_logits(monkeypatch, card):
    bench = speed.Bench(speed.random_llada(width=32, layers=9, device="cpu"), speed.CARDS[card])
    rows = []
    monkeypatch.setattr(speed, "baseline_generate", lambda _, prompts, s: rows.append(len(prompts)))
    monkeypatch.setattr(speed, "our_generate", lambda *_: pytest.fail("it is not the baseline"))
    monkeypatch.setattr(bench, "update", lambda *_, times: speed.Cost(1.0))
    speed.time_round(bench, speed.Case(prompt=200, is_baseline=True), prompts=16)

    # Three float32 tensors cover each row's 456 tokens. The weights and Adam take 17.4 GiB.
    logits_gib = max(rows) * 456 * 3 * 4 * 126_464 / 2**30
    left_gib = speed.CARDS[card] - 17.4
    assert sum(rows) == 96 and left_gib / 4 < logits_gib < left_gib

    if card == 24:
        with refused("cache-long.*--ours-only"):
            speed.compare(bench, ["cache", "cache-long"], 1, 1, ours_only=False)
