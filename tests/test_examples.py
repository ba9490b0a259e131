"""The examples and experiment runners, cut short, and the code in the docs."""

import inspect
import json
import os
import re
import textwrap
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, lines, run
from transformers import BertConfig, BertForMaskedLM

import spg
from examples import custom_task, masked_lm
from experiments import ablate, animate, curves, figures, plot, report, speed
from tasks import TASKS


def test_the_custom_task_runs_unchanged_on_both_models(llada, tmp_path):
    rewards = [
        custom_task.reward({"digits": "3122252"}, f"<answer>{x}</answer>")
        for x in ("2", "3", "22", "")
    ]
    assert rewards == [1, 0, 0, 0]
    (tmp_path / "test.csv").write_text("digits,note\n31221,a\n65432,b\n")
    for name, model in {"tiny": ["--tiny", "--warm-steps", 2], "llada": ["--model", llada]}.items():
        flags = [
            "--rounds",
            1,
            "--prompts",
            1,
            "--eval-data",
            tmp_path / "test.csv",
            "--out",
            tmp_path / name,
        ]
        assert run(*model, *flags, task=custom_task.TASK)["after"]["n"] == 2


def test_the_masked_lm_wrapper_gives_each_padded_row_its_own_logits():
    torch.manual_seed(0)
    bert = BertForMaskedLM(
        BertConfig(vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    )
    model, prompts = (
        masked_lm.Denoiser(
            bert,
            Namespace(
                cls_token_id=1, sep_token_id=2, mask_token_id=3, convert_tokens_to_ids=lambda _: 4
            ),
        ),
        [[7], [8, 9, 5]],
    )
    ids, is_real = spg.pad(model, prompts, [[6], []], 2)
    logits = model(ids, is_real, (torch.tensor([[0], [1]]), torch.tensor([[3, 4], [3, 4]])))
    for row, alone in zip(logits, ([1, 7, 6, 3, 4, 2], [1, 8, 9, 5, 3, 3, 4, 2])):
        torch.testing.assert_close(row, bert(torch.tensor([alone])).logits[0, -4:-2])


@pytest.mark.skipif(
    not os.environ.get("SPG_TEST_DOWNLOADS"),
    reason="this downloads 500 MB of models: set SPG_TEST_DOWNLOADS=1 to run it",
)
def test_the_masked_lm_trains_on_real_weights(tmp_path):
    try:
        masked_lm.load(masked_lm.TASK.defaults["model"], masked_lm.AutoModelForMaskedLM)
        good, bad = (
            masked_lm.positivity({"opening": "it was"}, text) for text in ("wonderful", "dreadful")
        )
    except spg.InputError as error:
        if "OSError" not in str(error):
            raise
        pytest.skip(f"the Hub cannot be reached: {error}")
    assert good > 0.9 and bad < 0.1
    (tmp_path / "test.jsonl").write_text('{"opening": "the hotel was"}\n')
    files = ["--eval-data", str(tmp_path / "test.jsonl"), "--out", str(tmp_path / "run")]
    masked_lm.main(["--rounds=1", "--prompts=1", "--group-size=3", *files])
    (row,) = lines(tmp_path / "run/metrics.jsonl")
    assert row["grad_norm"] > 0 and 0 < row["reward"] < 1
    (tmp_path / "run/checkpoint.safetensors").unlink()  # most of a gigabyte


def test_the_speed_baseline_is_the_same_algorithm():
    torch.manual_seed(0)
    model, prompts = speed.random_llada(64, 5, "cpu"), [[9, 4, 5], [3, 7, 7]]
    speed.script_eos(model, 3)
    s = spg.Settings(gen_length=16, block_length=4, denoise_steps=8, temperature=0)
    ours, theirs = (
        spg.generate(model, prompts, 16, 8, 4),
        speed.baseline_generate(model, prompts, s),
    )
    assert torch.equal(ours, theirs) and [row.index(speed.EOS) for row in ours.tolist()] == [9, 3]
    batch = [
        spg.Completion(p, [5, 6, 7], a, i) for i, (p, a) in enumerate(zip(prompts, (1.0, 0.0)))
    ]
    losses = [
        loss(model, batch, spg.Update(s, 1, 0, 6, 2))[0]
        for loss in (spg.spg_loss, speed.baseline_loss)
    ]
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("is_cached", [False, True])
def test_counted_flops_match_a_hand_count(is_cached):
    n, T, scored, D, rank, V = 3, 100, 7, 128, 4, 247
    run = n * (
        32 if is_cached else T
    )  # tokens that go through the two blocks; the last one's second half sees fewer
    first_half, second_half = 3 * D * D + 3 * 2 * D * rank + 2 * T * D, 10 * D * D + 4 * D * rank
    by_hand = 2 * (2 * run * first_half + (run + scored) * second_half + scored * D * V)
    assert speed.count_flops([(n, T, scored, is_cached, False)], D, 2, False) == by_hand


def test_the_runner_searches_on_validation_and_picks_up_where_it_stopped(
    tmp_path, monkeypatch, capsys
):
    pytest.importorskip("matplotlib")
    task = replace(
        custom_task.TASK,
        load=lambda *_: replace(data, test=data.test[:8], validation=data.validation[:40]),
    )
    data, started = custom_task.TASK.load("", "", True), []
    monkeypatch.setitem(ablate.STARTS, "custom", (task, "--warm-steps 60"))
    study = ablate.Study(
        "custom", "--rounds 2 --prompts 4", {"spg": 2, "d1": 2}, (1e-4, 1e-1), (4,)
    )
    monkeypatch.setitem(ablate.STUDIES, "quick", study)
    ablate.run_all(tmp_path, ["quick"], map)
    found = {
        lr: json.loads((tmp_path / f"quick-spg-0-{lr}-validation.json").read_text())
        for lr in (1e-4, 1e-1)
    }
    assert found[1e-4]["score"]["reward"] > found[1e-1]["score"]["reward"] and not list(
        tmp_path.glob("*0.1-test*")
    )
    lost = tmp_path / "quick-d1-1-0.0001-test.json"
    wanted, _ = lost.read_bytes(), lost.unlink()
    ablate.run_all(tmp_path, ["quick"], lambda do, jobs: started.extend(jobs) or map(do, jobs))
    assert len(started) == 1 and lost.read_bytes() == wanted
    report.main([str(tmp_path)])
    assert "| d1 | 2 | 0.0001 |" in capsys.readouterr().out and (tmp_path / "results.png").exists()


def test_intervals_match_a_hand_calculation():
    assert report.percent([0.1, 0.2, 0.3]) == "20.0 ± 24.8"  # 4.303 * 10 / sqrt(3)


def test_plot_draws_what_a_run_logged(tmp_path):
    pytest.importorskip("matplotlib")
    run("--tiny", "--out", tmp_path)
    rows = plot.read_problems(tmp_path / "metrics.jsonl", plot.parse)
    reward, validation = plot.draw({"run": rows}, ["reward", "validation_accuracy"]).axes
    assert list(reward.lines[0].get_ydata()) == [
        row["reward"] for row in lines(tmp_path / "metrics.jsonl")
    ]
    assert list(validation.lines[0].get_xdata()) == [2, 4]
    (bounds,) = plot.draw({"run": rows}, ["elbo"]).axes
    assert list(bounds.lines[-1].get_ydata()) == [row["eubo"] for row in rows]
    plot.main([str(tmp_path), "--out", str(tmp_path / "curves.png")])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="nowhere.metrics.jsonl"):
        plot.main([str(tmp_path / "nowhere")])


@pytest.mark.parametrize("page", ["tutorial.md", "extending.md"])
def test_the_snippets_of_the_docs_run(page, tmp_path, monkeypatch):
    snippets = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL
    )
    monkeypatch.chdir(tmp_path)
    if page == "extending.md":
        pytest.importorskip("tensorboard")
        fit, short = spg.fit, {"warm_steps": 2, "rounds": 1, "eval_limit": 4}
        monkeypatch.setattr(spg, "fit", lambda task, **keywords: fit(task, **keywords | short))
        assert not re.search("examples|experiments", "".join(snippets))  # pip installs neither.
    assert len(snippets) >= 2
    exec("\n".join(snippets), {"__name__": "snippets"})


def test_the_docs_name_only_files_functions_and_tests_that_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        links = re.findall(r"\[([^\]]*)\]\((?!http)([^)#]+)[^)]*\)", page.read_text("utf-8"))
        for label, target in links:
            assert (page.parent / target).exists(), (page.name, target)
            if target.endswith(".py") and re.fullmatch(r"`\w+`", label):
                source = (page.parent / target).read_text("utf-8")
                assert re.search(rf"(def|class) {label.strip('`')}\b", source), (page.name, label)


def test_the_docs_link_only_to_headings_that_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/.]*)#([^)]+)\)", page.read_text("utf-8")):
            text = (page.parent / target if target else page).read_text("utf-8")
            headings = re.findall(r"^#+ (.*)", text, re.M)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, (page.name, target, anchor)


def test_the_readme_quotes_the_loss_as_it_stands():
    (quoted,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert textwrap.indent(quoted, "    ") in inspect.getsource(spg.sandwich)


def test_the_curves_begin_at_the_warm_start_and_average_the_seeds(tmp_path):
    pytest.importorskip("matplotlib")
    for seed, (start, end) in enumerate([(0.1, 0.8), (0.3, 1.0)]):
        rows = [{"round": 1, "elbo": None}, {"round": 2, "elbo": -3, "eubo": -1 + seed}]
        rows[1]["validation_accuracy"] = end
        spg.write(
            tmp_path / f"laptop-spg-{seed}-0.002-test.json", [{"seed": seed, "metrics": rows}]
        )
        spg.write(
            tmp_path / f"laptop-start-{seed}-0-validation.json", [{"score": {"accuracy": start}}]
        )

    mean = curves.draw_learning(tmp_path).axes[0].lines[2]
    assert mean.get_xydata().tolist() == [[0, 20], [2, 90]]
    assert curves.curves_of(tmp_path, curves.SANDWICH, "gap") == [{2: 2}, {2: 3}]


def test_the_animation_shows_the_runs_own_answers(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    spg.fit(TASKS["sudoku"], tiny=True, warm_steps=80, rounds=1, eval_limit=1, out=tmp_path)
    shown = {}
    draw = figures.sudoku

    def note(axis, title, tiles):
        shown[title.split()[0]] = "".join(tile.digit for tile in tiles)
        draw(axis, title, tiles)

    monkeypatch.setattr(figures, "sudoku", note)
    animate.main([str(tmp_path)])
    for when, name in [("Before", "generations_before.jsonl"), ("After", "generations.jsonl")]:
        assert shown[when] in lines(tmp_path / name)[0]["completion"] and len(shown[when]) == 16
    assert (tmp_path / "denoising.gif").read_bytes().startswith(b"GIF")
    with pytest.raises(SystemExit, match="^error: .*nowhere"):
        animate.main([str(tmp_path / "nowhere")])
