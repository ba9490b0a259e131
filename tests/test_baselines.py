"""The baselines against hand calculations, then through the real loop."""

import math
from pathlib import Path

import pytest
import torch
from helpers import LETTERS, outcome, refused, stored
from safetensors.torch import load_file

import spg
from experiments import baselines
from experiments.baselines import METHODS
from tasks import TASKS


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


def test_the_even_elbo_by_hand():
    """One copy masks two tokens, and the other only the second. Neither masks the third."""
    logp = torch.tensor([[[-1.0, -2, -7, -9]], [[-7.0, -5, -7, -9]]], requires_grad=True)
    is_masked = torch.tensor([[[1, 1, 0, 1]], [[0, 1, 0, 1]]]).bool()
    is_valid = torch.tensor([[True, True, True, False]])
    bound = baselines.even_elbo(logp, is_masked, is_valid)
    second = (-2 / 2 + -5 / 1) / (1 / 2 + 1 / 1)
    assert bound.item() == pytest.approx((-1 + second) / 2)

    (slopes,) = torch.autograd.grad(bound, logp)
    assert slopes.sum(dim=0)[0].tolist() == pytest.approx([0.5, 0.5, 0, 0])


def test_the_ablations_change_one_thing_each():
    def value(method, **settings):
        return METHODS[method]()[0](Coin(0.8), batch, update(1, 0, batch, **settings))[0].item()

    batch = [spg.Completion([0], [0, 1, 1, 0], -1.0, i) for i in range(8)]
    assert value("elbo") == value("spg", omega=0) != value("spg", omega=1) == value("eubo")
    assert value("random-masks") != value("spg") == value("no-negatives")
    assert value("even-elbo") != value("spg")
    assert value("even-elbo", omega=1) == value("eubo")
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


# ---- The command ----


@pytest.fixture
def train(here, monkeypatch):
    """The command, on a task that gives any random model a signal."""
    monkeypatch.setitem(TASKS, "letters", LETTERS)
    return lambda *flags: baselines.main(["--task=letters", *map(str, flags)])


def test_every_method_trains_in_its_own_way_and_resumes_exactly(train):
    ends = []
    for method in METHODS:
        train("--tiny", "--method", method, "--out", method)
        train("--tiny", "--method", method, "--rounds=2", "--out", f"{method}-parts")
        train("--resume", "--rounds=4", "--out", f"{method}-parts")
        assert outcome(f"{method}-parts") == outcome(method), method

        end = stored(method, "now")
        assert end != stored(method, "first") and end not in ends, method
        ends.append(end)


def test_an_adapter_resumes_with_its_reference_policy_and_not_without(train, llada):
    train("--model", llada, "--method=d1", "--out=whole")
    train("--model", llada, "--method=d1", "--rounds=2", "--out=parts")
    train("--resume", "--rounds=4", "--out=parts")
    assert outcome("parts") == outcome("whole")

    reference = Path("parts/reference.safetensors")
    assert load_file(reference).keys() == stored("whole", "now").keys()
    reference.unlink()
    with refused("reference.safetensors"):
        train("--resume", "--rounds=5", "--out=parts")


@pytest.mark.parametrize("method", METHODS)
def test_a_setting_is_refused_if_and_only_if_it_leaves_the_gradient_alone(train, method):
    rewards = torch.tensor([[0.0, 1, 5]])

    def gradient(**settings):
        torch.manual_seed(0)
        model = spg.tiny_model()
        loss, advantage = METHODS[method]()
        advantages = advantage(rewards)[0].tolist()
        batch = [spg.Completion([5] * 20, [6, 7, 8, 9], A, i) for i, A in enumerate(advantages)]
        value, _ = loss(model, batch, update(batch=batch, **settings))
        value.backward()
        return model.ff_out.weight.grad

    for name, value in {"copies": 5, "beta": 9.0, "omega": 0.1, "light_masking": 0.6}.items():
        flag = "--" + name.replace("_", "-")
        flags = ["--tiny", "--method", method, flag, value, "--rounds=1", "--out", name]
        if gradient(**{name: value}).equal(gradient()):
            with refused(flag):
                train(*flags)
        else:
            train(*flags)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--method=ppo", "--method"),
        ("--method=random-masks --block-length=8", "--block-length"),
        ("--method=elbo --omega=0.5", "--omega"),  # That is the default, but it was asked for.
        ("--method=wd1 --cop=3", "--copies"),
    ],
)
def test_refusals(train, here, flags, cause):
    with refused(cause):
        train("--tiny", *flags.split())
    assert not list(here.iterdir())


def test_a_run_s_method_is_kept(train):
    train("--tiny", "--method=d1", "--rounds=1", "--out=a")
    with refused("--method"):
        train("--resume", "--rounds=2", "--method=wd1", "--out=a")
    with refused("--omega"):
        train("--from-run=a", "--first", "--omega=0")


def test_a_user_s_file_is_not_taken_for_the_reference_policy(train):
    theirs = Path("a/reference.safetensors")
    theirs.parent.mkdir()
    theirs.write_text("mine")
    with refused("reference.safetensors"):
        train("--tiny", "--method=d1", "--out=a")
    assert theirs.read_text() == "mine"
