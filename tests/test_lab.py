"""The toy's exact sums against brute force and the real sampler; then the lab and both commands."""

import math
import sys
from itertools import permutations

import pytest
import torch

import spg
from examples import sandwich, toy
from experiments import lab

SMALL = ["--models=2", "--rounds=2", "--pretrain-steps=2", "--gen-length=4", "--block-length=2"]


def walk(model, x, order):
    """Reveal x in this order. Returns each position's log-probability when its turn came."""
    shown = [model.mask_id] * len(x)
    logp = [0.0] * len(x)
    for i in order:
        logits = model(torch.tensor([shown]))[0, i]
        logp[i] = logits.log_softmax(-1)[x[i]].item()
        shown[i] = x[i]
    return logp


def test_the_likelihood_and_bounds_match_a_walk_through_every_order():
    model = toy.Toy(3, 3, seed=0)
    x = [2, 0, 1]

    table = torch.tensor([walk(model, x, order) for order in permutations(range(3))])
    logp = table.sum(1).exp().mean().log()
    elbo = table.sum(1).mean()
    eubo = (1.5 * table).exp().mean(0).log().sum() / 1.5

    ids = torch.tensor([x])
    assert toy.log_likelihood(model, ids).item() == pytest.approx(logp.item(), abs=1e-5)
    assert toy.exact_elbo(model, ids).item() == pytest.approx(elbo.item(), abs=1e-5)
    assert toy.exact_eubo(model, ids, 1.5).item() == pytest.approx(eubo.item(), abs=1e-5)


def test_the_two_token_case_by_hand():
    lowered_elbo = sandwich.push_down(sandwich.BOUNDS["ELBO"])
    lowered_eubo = sandwich.push_down(sandwich.BOUNDS["EUBO"])

    elbo = math.log(0.9 * 0.1)
    logp = math.log((0.81 + 0.01) / 2)
    eubo = 2 / 1.5 * math.log((0.9**1.5 + 0.1**1.5) / 2)
    assert lowered_elbo[0].tolist() == pytest.approx([elbo, logp, eubo])

    # As the floor falls, log pi rises. As the ceiling falls, log pi falls with it.
    assert (lowered_elbo[:, 0].diff() < 0).all() and (lowered_elbo[:, 1].diff() > 0).all()
    assert (lowered_eubo[:, 2].diff() < 0).all() and (lowered_eubo[:, 1].diff() < 0).all()


@pytest.mark.parametrize(
    "L, V, steps, B, temperature, random_order",
    [
        (4, 3, 4, 2, 1.0, False),
        (6, 2, 4, 3, 0.7, False),
        (4, 2, 2, 4, 1.3, True),
        (4, 2, 1, 2, 1.0, False),
    ],
)
def test_the_enumerated_sampler_is_the_real_one(L, V, steps, B, temperature, random_order):
    torch.manual_seed(0)
    model = toy.Toy(L, V, seed=1, sharpness=1.5)
    n = 10_000
    x = spg.generate(model, [[]] * n, L, steps, B, temperature, random_order=random_order)
    counts = toy.rank(x, V).bincount(minlength=V**L)

    def fits(random_order):
        expected = n * toy.sampler_distribution(model, steps, B, temperature, random_order)
        assert expected.sum().item() == pytest.approx(n)
        return ((counts - expected).abs() < 4 * expected.sqrt() + 2).all()

    assert fits(random_order)
    assert steps == 1 or not fits(not random_order)  # So the test can tell two samplers apart.


def test_the_exact_gradient_matches_finite_differences():
    model = toy.Toy(4, 2, seed=2).double()
    reward = torch.arange(16.0) % 3

    def expected_reward():
        return (toy.sampler_distribution(model, 2, 4, 0.9) * reward).sum()

    direction = torch.randn(model.read.shape, generator=torch.Generator().manual_seed(0)).double()
    read_gradient = toy.gradient(expected_reward(), model)[: direction.numel()]
    slope = read_gradient @ direction.flatten()

    before = expected_reward()
    model.read.data += 1e-7 * direction
    rise = expected_reward() - before
    assert (rise / 1e-7).item() == pytest.approx(slope.item(), rel=1e-4)


def test_judge_recovers_a_known_cosine_and_noise_from_few_samples():
    mean = torch.zeros(5000)
    mean[0] = 1
    exact = torch.zeros(5000)
    exact[:2] = torch.tensor([3.0, 4.0])
    samples = mean + 0.03 * torch.randn(8, 5000, generator=torch.Generator().manual_seed(0))

    figures = lab.judge(7 * samples, exact)
    assert figures.tolist() == pytest.approx([0.6, 4.5, 0.6 / 5.5**0.5], rel=0.06)


@pytest.fixture(scope="module")
def case():
    return lab.make_case(lab.Lab(gen_length=4, block_length=2, pretrain_steps=5), seed=0)


def test_the_exact_loss_scores_1_even_without_negatives(case):
    _, no_negatives = lab.METHODS["no-negatives"]()
    for advantage in (spg.group_advantages, no_negatives):
        figures = lab.measure([case], lab.Estimator.of(lab.exact_loss, advantage))
        assert figures[0, 0] == pytest.approx(1, abs=0.02)


def test_the_best_omega_is_the_foot_of_the_parabola(case):
    best = lab.mask_variance(case, [])[0].item()
    left, foot, right, _ = lab.mask_variance(case, [best - 0.1, best, best + 0.1]).tolist()
    assert foot < left == pytest.approx(right)


def test_the_lab_runs_every_estimator_and_does_without_matplotlib(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    lab.main([*SMALL, "--plot", str(tmp_path / "lab.png")])
    out = capsys.readouterr().out
    assert all(f"\n{name} " in out for name in [*lab.ESTIMATORS, "the best omega"])
    assert "pip install matplotlib" in out and not (tmp_path / "lab.png").exists()


def test_both_commands_plot_and_the_lab_takes_a_users_loss(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "mine.py").write_text("from spg import spg_loss as same")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sandwich, "MODELS", 3)
    lab.main([*SMALL, "--loss", "mine:same", "--plot", str(tmp_path / "lab.png")])
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["mine:same"] == rows["spg"]
    sandwich.main(["--plot", str(tmp_path / "new/sandwich.png")])
    assert (tmp_path / "lab.png").exists() and (tmp_path / "new/sandwich.png").exists()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--loss nowhere:f", "cannot be imported"),
        ("--loss spg", "MODULE:FUNCTION"),
        ("--loss math:pi", "not a function"),
        ("--only ppo", "invalid choice"),
        ("--models 1", "--models must be"),
        ("--temperature 0", "--temperature must be"),
        ("--block-length 3", "multiple of --block-length"),
        ("--gen-length 40", "too large to enumerate"),
    ],
)
def test_bad_flags_get_one_line(flags, message):
    with pytest.raises(SystemExit, match=message) as stop:
        lab.main(SMALL + flags.split())
    assert "\n" not in str(stop.value)
