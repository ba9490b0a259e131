"""The baselines against hand calculations, then through the real loop."""

import json
import math
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import spg
import tasks
from experiments import baselines
from experiments.baselines import METHODS


class Coin(torch.nn.Module):
    """Says token 0 with probability p, or else token 1, whatever it is shown. Keeps what it saw."""

    eos_id = 2
    mask_id = 3

    def __init__(self, p):
        super().__init__()
        self.p = torch.nn.Parameter(torch.tensor(p))
        self.frozen = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.seen = []

    def forward(self, ids, is_real, at):
        self.seen.append(ids)
        return torch.stack([self.p, 1 - self.p]).log().expand(*ids.shape, 2)[at]


BATCH = [spg.Completion([0] * 20, [0, 0, 1], 1.0, 0), spg.Completion([0] * 20, [1], -1.0, 1)]


def update(round=1, number=0, batch=BATCH, **settings):
    settings = spg.Settings(**{"gen_length": 4, "block_length": 2} | settings)
    return spg.Update(settings, round, number, sum(len(c.tokens) for c in batch), len(batch))


def kl(ref, now):
    return 0.04 * (ref / now - math.log(ref / now) - 1)


def test_d1_by_hand_with_three_different_policies():
    model = Coin(0.5)
    loss, _ = METHODS["d1"]()

    # The reference policy has p = 0.5, the old one 0.4, and the current one 0.76.
    assert loss(model, BATCH, update(1, 0))[0].item() == pytest.approx(-(3 - 1) / 4)
    model.p.data.fill_(0.4)
    loss(model, BATCH, update(2, 0))
    model.p.data.fill_(0.76)
    value, _ = loss(model, BATCH, update(2, 1))

    # Token 0 has ratio 1.9, clipped to 1.5. Token 1 has 0.4, which is clipped to 0.5 only in the
    # bad completion.
    clipped = -1.5 - 1.5 - 0.4 + 0.5
    penalty = 2 * kl(0.5, 0.76) + 2 * kl(0.5, 0.24)
    assert value.item() == pytest.approx((clipped + penalty) / 4)

    value.backward()
    slope = 1 / 0.6 + 2 * 0.04 * (1 - 0.5 / 0.76) / 0.76 - 2 * 0.04 * (1 - 0.5 / 0.24) / 0.24
    assert model.p.grad.item() == pytest.approx(slope / 4, rel=1e-5)


@pytest.mark.parametrize("method", ["d1", "unigrpo"])
def test_the_kl_term_survives_a_zero_advantage(method):
    model = Coin(0.5)
    loss, _ = METHODS[method]()
    batch = [spg.Completion([0], [0, 0], 0.0, 0)]

    loss(model, batch, update(1, 0, batch))
    model.p.data.fill_(0.8)
    value, _ = loss(model, batch, update(2, 0, batch))
    assert value.item() == pytest.approx(kl(0.5, 0.8), rel=1e-5)


def test_d1_shows_every_policy_one_mask_and_skips_the_old_pass_at_update_0():
    model = Coin(0.5)
    loss, _ = METHODS["d1"]()
    loss(model, BATCH, update(1, 0))
    assert len(model.seen) == 2
    loss(model, BATCH, update(1, 1))
    ref, old, current = model.seen[2:]
    assert ref.equal(old) and old.equal(current) and not current.equal(model.seen[0])
    assert (current[:, -4:] == model.mask_id).all() and (current[:, :-4] == model.mask_id).any()


def test_frozen_weights_are_not_copied():
    assert list(baselines.snapshot(Coin(0.5))) == ["p"]


def test_wd1_by_hand():
    loss, advantage = METHODS["wd1"]()
    weights = advantage(torch.tensor([[0, 0, math.log(2)], [0.3, 0.3, 0.3]]))
    assert weights[0].tolist() == pytest.approx([1 / 4 - 2 / 5, 1 / 4 - 2 / 5, 2 / 4 - 1 / 5])
    assert not weights[1].any()

    value, _ = loss(Coin(0.8), BATCH, update())
    assert value.item() == pytest.approx(-math.log(0.8 * 0.8 * 0.2) + math.log(0.2))


def test_unigrpo_by_hand():
    loss, advantage = METHODS["unigrpo"]()
    rewards = torch.tensor([[1.0, 3, 5], [0.1, 0.1, 0.1]])
    assert advantage(rewards).tolist() == [[-1, 0, 1], [0, 0, 0]]

    model = Coin(0.5)
    loss(model, BATCH, update(1, 0))
    model.p.data.fill_(0.6)
    value, _ = loss(model, BATCH, update(1, 3))  # The last update masks every token.

    good = (2 * (-1.2 + kl(0.5, 0.6)) - 0.8 + kl(0.5, 0.4)) / 3
    bad = 0.8 + kl(0.5, 0.4)
    assert value.item() == pytest.approx((good + bad) / 2, abs=1e-6)
    assert all((ids[:, :-4] != model.mask_id).all() for ids in model.seen)


def test_unigrpo_masks_a_share_that_starts_uniform_and_rises_linearly():
    batch = [spg.Completion([0], [0] * 60, 1.0, 6 * i) for i in range(300)]

    def shares(number, updates):
        step = update(1, number, batch, updates=updates, gen_length=60)
        return baselines.rising_masks(Coin(0.5), batch, step)[1].float().mean(-1)

    start = shares(0, 4)
    assert (start.sort().values - torch.linspace(0, 1, 300)).abs().max() < 0.1
    for number in (1, 2, 3):
        assert torch.allclose(shares(number, 4), start + (1 - start) * number / 3, atol=1 / 60)
    assert shares(0, 1).equal(start)


def test_the_ablations_change_one_thing_each():
    def value(method, **settings):
        return METHODS[method]()[0](Coin(0.8), batch, update(1, 0, batch, **settings))[0].item()

    batch = [spg.Completion([0], [0, 1, 1, 0], -1.0, i) for i in range(8)]
    assert value("elbo") == value("spg", omega=0) != value("spg", omega=1) == value("eubo")
    assert value("random-masks") != value("spg") == value("no-negatives")
    assert METHODS["no-negatives"]()[1](torch.tensor([[0.0, 1, 5]])).tolist() == [[0, 0, 3]]


@pytest.mark.parametrize("method", METHODS)
def test_the_gradient_does_not_depend_on_how_the_batch_is_cut(method):
    """Each part gets a loss of its own, as each rank does."""
    batch = [spg.Completion([5] * (3 + i), [6, 7, 8, 9][: 4 - i], 1 - i / 2, i) for i in range(4)]

    def gradient(parts):
        torch.manual_seed(0)
        model = spg.tiny_model()
        losses = [METHODS[method]()[0] for _ in parts]
        for number in range(2):
            model.zero_grad()
            for loss, part in zip(losses, parts):
                value, _ = loss(model, part, update(1, number, batch))
                if value.requires_grad:
                    value.backward()
            model.ff_out.weight.data *= 1.2
        return model.ff_out.weight.grad

    assert torch.allclose(gradient([batch]), gradient([[c] for c in batch]), atol=1e-5)


def run(out, rounds, method="d1", **options):
    """Train on a reward that any random model gets a signal from. Returns the last weights."""
    problems = [{"question": str(i)} for i in range(4)]
    task = tasks.Task(
        "letters",
        lambda *_: tasks.Splits(problems, problems, problems),
        lambda problem: problem["question"],
        lambda problem, text: sum(map(str.isalpha, text)),
        lambda problem, text: text.isalpha(),
    )
    settings = spg.Settings(
        gen_length=4, block_length=2, prompts=2, group_size=3, updates=2, lr=1e-2, lora_rank=2
    )
    loss, advantage = METHODS[method]()
    settings = replace(settings, out=str(out), rounds=rounds, **options)
    spg.train(task, loss=loss, advantage=advantage, settings=settings)

    tensors = safetensors.torch.load_file(out / "checkpoint.safetensors")
    return {name.removeprefix("now/"): t for name, t in tensors.items() if name.startswith("now/")}


@pytest.mark.parametrize("kind", ["tiny", "llada"])
def test_a_resumed_run_keeps_its_reference_policy(kind, tmp_path, request):
    model = {"tiny": True}
    if kind == "llada":
        model = {"model": str(request.getfixturevalue("llada"))}

    whole = run(tmp_path / "whole", 2, **model)
    first = run(tmp_path / "parts", 1, **model)
    resumed = run(tmp_path / "parts", 2, resume=True, **model)
    assert all(resumed[name].equal(whole[name]) for name in whole)
    assert any(not first[name].equal(whole[name]) for name in whole)

    reference = tmp_path / "parts/reference.safetensors"
    assert safetensors.torch.load_file(reference).keys() == whole.keys()
    reference.unlink()
    with pytest.raises(SystemExit, match="the model before RL"):
        run(tmp_path / "parts", 3, resume=True, **model)


def test_the_command_records_its_method_and_refuses_an_unknown_one(tmp_path, capsys):
    train = tmp_path / "train.csv"
    train.write_text("Puzzle,Solution\n0310200404001043,4312213434211243\n")
    test = tmp_path / "test.csv"
    test.write_text("Puzzle,Solution\n0230300201004021,1234341221434321\n")

    flags = ["--tiny", "--rounds", "1", "--warm-steps", "1", "--prompts", "1"]
    flags += ["--train-data", str(train), "--eval-data", str(test), "--out", str(tmp_path / "run")]
    baselines.main([*flags, "--method", "unigrpo"])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["settings"]["method"] == "unigrpo"

    assert "changes nothing" not in capsys.readouterr().out
    baselines.main([*flags[:-1], str(tmp_path / "masks"), "--method", "random-masks"])
    assert "with one block, random masks are SPG's own" in capsys.readouterr().out

    with pytest.raises(SystemExit, match="--method must be one of spg, "):
        baselines.main(["--method", "ppo"])
