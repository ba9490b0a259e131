"""What a run shows of the method: it must be the real thing, and safe to print."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import LETTERS, SUDOKU, lines, make_trainer, run, texts

import spg
from spg_support import show


def test_a_grid_by_hand(monkeypatch, capsys):
    finished = [*"Row 1 ", "<ans", "wer>", *"1234\n3412\n2143\n4311", "</", "answer>", "7"]
    pieces = finished[:8] + [None, None] + finished[10:]
    short = ["<answer>", "4"]
    shown = [show.Panel("mine", pieces, finished, ("R 1",)), show.Panel("b", short, short)]
    show.draw(SUDOKU, shown, with_problem=True)
    assert capsys.readouterr().out.splitlines() == [
        "puzzle    mine      b",
        "1 . 3 .   # # 3 4   1 digits",
        ". 4 . 2   3 4 1 2",
        "2 1 . .   2 1 4 3",
        ". . 2 .   4 3 1*1",
        "          R 1",
    ]

    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show.draw(SUDOKU, shown, with_problem=False)
    assert "4 3 \033[1;31m1*\033[0m1" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["R1: {}\nR2: {}\nR3: {}\nR4: {}", r"4x4: \boxed{{{}{}{}{}}}"])
def test_a_grid_is_drawn_as_the_grader_reads_it(form):
    text = "<answer>" + form.format("1234", "3412", "2143", "4321") + "</answer>"
    finished = re.findall("3412|.", text, re.DOTALL)  # One token has a whole row.

    # Every 4 that is a token of its own is masked, in labels too.
    pieces = [None if piece in ("4", "3412") else piece for piece in finished]
    drawn = show.grid_lines(SUDOKU, show.Panel("", pieces, finished))
    assert drawn == ["1 2 3 # ", "# # # # ", "2 1 # 3 ", "# 3 2 1 "]


def test_the_group_that_is_shown_is_the_one_that_was_trained_on(tmp_path, capsys):
    scored = {}

    def loss(model, batch, update):
        if (update.round, update.number) == (1, 0):
            for c in batch:
                with torch.no_grad():
                    copies = spg.masked_logp(Unwatched(model), [c], update, spg.block_masks)
                masks = copies[1][:, 0, : len(c.tokens)].tolist()
                scored[c.index] = spg.elbo(*copies).item(), masks
        return spg.spg_loss(model, batch, update)

    class Unwatched:
        def __init__(self, model):
            self.__dict__ |= {"mask_id": 1, "eos_id": 2, "parameters": model.parameters}
            self.forward = model.forward

        def __call__(self, *inputs):
            return self.forward(*inputs)

    run("--tiny", "--warm-steps", 30, "--out", tmp_path, loss=loss)
    said = capsys.readouterr().out
    assert said.count("One group") == 1
    assert "we lower" not in said  # That is known only of SPG's own loss.
    group = lines(tmp_path / "completions/00001.jsonl")[:4]
    for row in group:
        assert f"R {row['reward']:5.2f}  A {row['advantage']:+.2f}  {row['completion']}" in said

    for pick in (max, min):
        index = pick(range(4), key=lambda i: group[i]["advantage"])
        elbo, masks = scored[index]
        assert f"no. {index + 1} ELBO {elbo:.2f}" in said
        shown = re.findall(rf"  no\. {index + 1} +([^R ].*)", said)
        assert [copy.count("░") for copy in shown] == [sum(mask) for mask in masks]


def test_each_step_of_a_denoising_reveals_two_tokens_and_changes_none(llada):
    trainer = make_trainer(llada)
    completion = trainer.begin({"question": "a"}, index=0)
    steps = show.denoise(trainer, completion)
    assert [step.count(None) for step in steps] == [8, 6, 4, 2, 0]
    for step in steps:
        assert all(piece in (None, last) for piece, last in zip(step, steps[-1]))
    assert completion.text == trainer.evaluate([{"question": "a"}], "")[1][0]["completion"]


@pytest.mark.parametrize("solved, shown", [("123456", "1?"), ("01", "2??"), ("", "0")])
def test_a_tiny_run_ends_on_a_problem_with_the_commoner_verdict(tmp_path, capsys, solved, shown):
    task = replace(LETTERS, is_correct=lambda problem, text: problem["question"][0] in solved)
    run("--tiny", "--warm-steps", 30, "--out", tmp_path, task=task)
    before, after = capsys.readouterr().out.split("Before training")[1].split("After training")

    number = int(shown[0])
    assert f"'{shown}'" in before and f"'{shown}'" in after
    first = texts(tmp_path / "generations_before.jsonl")[number]
    last = texts(tmp_path / "generations.jsonl")[number]
    assert first in before and last in after and first not in after


def test_a_resumed_run_still_shows_the_model_before_training(llada, tmp_path, capsys):
    def before(*flags):
        run("--model", llada, "--out", tmp_path, *flags)
        return re.search("Before training(.*)After training", capsys.readouterr().out, re.S)[1]

    assert before("--rounds", 2) == before("--rounds", 4, "--resume")


@pytest.mark.parametrize("mode", [[], ["--check"], ["--ask", '{"question": "a"}']])
def test_model_text_never_reaches_the_terminal_with_control_characters(tmp_path, capsys, mode):
    class Hostile(spg.TinyTokenizer):
        def decode(self, ids):
            return super().decode(ids) + "\033[2J\r\x07\x9b\u202e"

    task = replace(LETTERS, reward=lambda problem, text: ord(text[0]))
    run("--tiny", "--out", tmp_path, *mode, task=task, model=spg.tiny_model(), tokenizer=Hostile())
    said = capsys.readouterr().out
    assert r"\x1b[2J" in said and said.replace("\n", "").isprintable()


def test_validation_is_shown_and_a_low_eubo_is_explained(tmp_path, capsys):
    def crossed(model, batch, update):
        loss, figures = spg.spg_loss(model, batch, update)
        return loss, figures | {"eubo": figures["elbo"] - 1} if figures else {}

    run("--tiny", "--out", tmp_path / "a", loss=crossed)
    said = capsys.readouterr().out
    for row in lines(tmp_path / "a/metrics.jsonl")[1::2]:
        assert re.search(rf"\b{row['round']}\b.* {row['validation_accuracy']:.1%}.*valid", said)
    assert said.count("no true bounds") == 2


def test_pieces_keep_the_spaces_that_a_tokenizer_puts_between_words():
    class WordPieces:
        def decode(self, ids):
            return " ".join(["grip", "hand", "##made", "tool"][i] for i in ids).replace(" ##", "")

    trainer = SimpleNamespace(tokenizer=WordPieces(), model=SimpleNamespace(mask_id=9))
    pieces = show.pieces_of(trainer, [0, 1, 2, 3], shown=[0, 1, 2, 3])
    assert pieces == ["grip", " hand", "made", " tool"]
