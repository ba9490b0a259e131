"""The examples, cut short, and the code and links in the docs."""

import inspect
import math
import os
import re
import textwrap
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, lines, run
from pytest import approx
from transformers import BertConfig, BertForMaskedLM

import spg
from examples import custom_task, masked_lm, sandwich, sorting


def test_the_sorting_network_gives_a_row_the_same_logits_in_any_batch_and_without_grad():
    torch.manual_seed(0)
    model = sorting.Transformer().eval()

    def logits(prompts):
        ids, is_real = spg.lay_out(model, prompts, [[7, 8]] * len(prompts), L=6)
        return model(ids, is_real, (0, torch.arange(-6, 0)))

    for length in range(1, 7):
        prompts = [[3] * length, [4] * 6]
        alone = logits(prompts[:1])
        torch.testing.assert_close(logits(prompts), alone)
        with torch.no_grad():
            torch.testing.assert_close(logits(prompts), alone)


def test_the_sorting_network_trains_on_prompts_of_mixed_lengths_that_fit_its_context():
    recipe = spg.Recipe(gen_length=6, block_length=3, warm_steps=2, rounds=1, prompts=2)
    trainer = spg.Trainer(spg.Sorting(), sorting.Transformer(), spg.TinyTokenizer(), recipe)
    problems = [{"digits": "3"}, {"digits": "52041"}]
    spg.warm_start(trainer, problems, spg.Sorting().teacher)
    assert trainer.learn(problems)[0]["skipped_updates"] == 0

    score, _ = trainer.evaluate([*problems, {"digits": "0" * 6}, {"digits": "0" * 7}], "test")
    assert score["too_long"] == 1


def test_sorting_runs(capsys):
    sorting.main(seed=0, warm_steps=2, rounds=1)
    assert len(re.findall(r"\d%", capsys.readouterr().out)) == 2


def test_the_custom_task_runs_unchanged_on_both_models(llada, tmp_path):
    answers = [f"<answer>{digit}</answer>" for digit in ("2", "3", "22", "")]
    assert [custom_task.reward({"digits": "3122252"}, text) for text in answers] == [1, 0, 0, 0]

    (tmp_path / "test.csv").write_text("digits,note\n31221,a\n65432,b\n")
    flags = ["--rounds=1", "--prompts=1", "--eval-data", tmp_path / "test.csv"]
    for name, model in {"tiny": ["--tiny", "--warm-steps=2"], "llada": ["--model", llada]}.items():
        summary = run(*model, *flags, "--out", tmp_path / name, task=custom_task.TASK)
        assert summary["after"]["n"] == 2


def test_the_sandwich_shows_the_worked_example_and_the_bounds_hold(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    for bound, last_pi in [("ELBO", 0.50), ("EUBO", 0.27)]:
        paths = sandwich.push_down(bound)
        by_hand = [math.log(0.1 * 0.9), math.log(0.41), -1.0864]
        assert [path[0].item() for path in paths.values()] == approx(by_hand, abs=1e-4)
        assert paths["log π"][-1].exp().item() == approx(last_pi, abs=0.005)

    monkeypatch.setattr(sandwich, "MODELS", 5)
    elbo_gaps, eubo_gaps = sandwich.show_bounds(sandwich.sample_cases())
    assert elbo_gaps.max() < 0 < eubo_gaps[sandwich.BETAS.index(sandwich.L)].min()

    sandwich.main(["--plot", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def small_denoiser(seed):
    torch.manual_seed(seed)
    config = BertConfig(vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    tokenizer = SimpleNamespace(cls_token_id=1, sep_token_id=2, mask_token_id=3)
    tokenizer.convert_tokens_to_ids = {".": 4}.get
    return masked_lm.Denoiser(BertForMaskedLM(config), tokenizer).eval()


def test_the_masked_lm_wrapper_gives_each_padded_row_its_own_logits():
    model = small_denoiser(0)
    ids, is_real = spg.lay_out(model, [[7], [8, 9, 5]], [[6], []], L=2)
    logits = model(ids, is_real, (torch.tensor([[0], [1]]), torch.tensor([[3, 4], [3, 4]])))
    for row, alone in zip(logits, ([1, 7, 6, 3, 4, 2], [1, 8, 9, 5, 3, 3, 4, 2])):
        torch.testing.assert_close(row, model.bert(torch.tensor([alone])).logits[0, -4:-2])


def test_the_kl_term_by_hand():
    model = small_denoiser(0)
    start = deepcopy(model)
    recipe = spg.Recipe(gen_length=4, block_length=2)
    update = spg.Update(recipe, round=1, number=0, total_tokens=20, total_completions=5)
    batch = [spg.Completion([7], [5, 5, 5], 0.0, 0), spg.Completion([8], [5, 5], -1.0, 1)]

    def added():
        loss, _ = masked_lm.loss_with_kl(model, batch, update, start, kl=0.3)
        return (loss - spg.spg_loss(model, batch, update)[0]).item()

    assert added() == approx(0, abs=1e-6)

    # With no head weights, a model's bias alone gives token 5 its chance: 1/30, or here 1/2.
    for each in (model, start):
        each.bert.get_output_embeddings().weight.data.zero_()
    start.bert.get_output_embeddings().bias.data[5] = math.log(29)
    assert added() == approx(0.3 * (3 + 2) / 20 * (15 - math.log(15) - 1), rel=1e-4)


@pytest.mark.skipif(not os.getenv("SPG_TEST_DOWNLOADS"), reason="needs SPG_TEST_DOWNLOADS=1")
def test_the_masked_lm_trains_on_real_weights_and_refuses_a_model_with_no_head(tmp_path):
    assert masked_lm.judged("it was wonderful.") > 0.9 > 0.1 > masked_lm.judged("it was dreadful.")
    with pytest.raises(SystemExit, match=masked_lm.JUDGE):
        masked_lm.main(["--model", masked_lm.JUDGE])

    (tmp_path / "test.jsonl").write_text('{"opening": "the hotel was"}\n')
    files = ["--eval-data", str(tmp_path / "test.jsonl"), "--out", str(tmp_path / "run")]
    masked_lm.main(["--rounds=2", "--prompts=1", "--group-size=3", *files])
    (tmp_path / "run/checkpoint.safetensors").unlink()  # hundreds of megabytes
    first, second = lines(tmp_path / "run/metrics.jsonl")
    assert first["kl"] < 1e-6 < second["kl"]


# ---- The docs ----

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_tutorial_s_snippets_print_what_their_comments_say(monkeypatch, capsys):
    monkeypatch.setattr(spg, "DEMO", replace(spg.DEMO, warm_steps=2, rounds=1))
    program = "\n".join(snippets_of(ROOT / "docs/tutorial.md"))
    exec(program, {})

    printed = capsys.readouterr().out.splitlines()
    promised = re.findall(r"print\(.*  # (.*)", program)
    assert len(promised) == 8 and printed[8:16] == promised
    assert [line.count("%") for line in printed[16:]] == [2] * 6


def test_the_snippets_on_extending_run(here, monkeypatch):
    pytest.importorskip("tensorboard")
    fit = spg.fit
    short = {"warm_steps": 2, "rounds": 1, "eval_limit": 4}
    monkeypatch.setattr(spg, "fit", lambda task, **keywords: fit(task, **keywords | short))

    snippets = snippets_of(ROOT / "docs/extending.md")
    assert len(snippets) >= 2
    assert not re.search("examples|experiments", "".join(snippets))  # pip installs neither.
    exec("\n".join(snippets), {"__name__": "snippets"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_link_only_to_files_names_and_headings_that_exist(page):
    link = r"\[([^\]]*)\]\((?!http)([^)#]*)#?([^)]*)\)"
    for label, target, anchor in re.findall(link, page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if target.endswith(".py") and re.fullmatch(r"`\w+`", label):
            assert re.search(rf"(def|class) {label.strip('`')}\b", path.read_text("utf-8")), label
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_quotes_the_loss_as_it_stands():
    (quoted,) = snippets_of(ROOT / "README.md")
    assert textwrap.indent(quoted, "    ") in inspect.getsource(spg.sandwich)
