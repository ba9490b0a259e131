"""SPG's claims, checked on a masked diffusion model so small that every sum can be written out.

Read it beside spg.py: the sections follow the same order. Nothing here needs a network or a GPU.
As in the paper, n is the number of tokens. spg.py's bounds are per token, so they are multiplied by n here.
"""

import math
from collections import Counter
from itertools import combinations, permutations, product
from random import Random

import pytest
import torch
from pytest import approx

import spg
from tasks import Task

# ---- The toy, and its exact quantities ----

EOS, MASK = 2, 3  # the other tokens are 0 and 1
PROMPT = [0]


class Toy(torch.nn.Module):
    """The most general denoiser of n tokens: a table with its own logits for every partly masked completion."""

    mask_id, eos_id, context = MASK, EOS, 1000

    def __init__(self, n, seed=0, may_end=False):
        super().__init__()
        self.n = n
        self.table = torch.nn.Parameter(1.5 * torch.randn(4**n, n, 4, generator=torch.Generator().manual_seed(seed)))
        self.never = torch.tensor([0, 0, 0 if may_end else -1e9, -1e9])

    def forward(self, ids, is_real=None, at=...):
        state = (ids[:, -self.n :] * 4 ** torch.arange(self.n)).sum(-1)
        for_prompt = torch.zeros(len(ids), ids.shape[1] - self.n, 4)
        return torch.cat([for_prompt, self.table[state] + self.never], 1)[at]

    def probabilities(self, state):
        return self(torch.tensor([state]))[0].double().softmax(-1)  # (n, V)

    def p(self, x, masked):
        """Each true token's probability when the positions in `masked` are hidden. -> (n,)"""
        return self.probabilities([MASK if i in masked else token for i, token in enumerate(x)])[range(self.n), x]


def exact_log_likelihood(model, x):
    """Reveal one token at a time, in a random order. The likelihood is the mean over all n! orders."""
    n = len(x)
    chances = [math.prod(model.p(x, order[k:])[order[k]] for k in range(n)) for order in permutations(range(n))]
    return torch.stack(chances).mean().log()


def exact_mean(model, x, f):
    """E[ w M_i f(p_i) ] for each token i. A set of k masks has chance 1 / (n C(n, k)) and weight w = n / k."""
    n, total = len(x), 0
    for k in range(1, n + 1):
        for masked in combinations(range(n), k):
            is_masked = torch.tensor([i in masked for i in range(n)])
            total = total + is_masked * f(model.p(x, masked)) / (k * math.comb(n, k))
    return total


def exact_elbo(model, x):
    return exact_mean(model, x, torch.log).sum()


def exact_eubo(model, x, beta):
    return exact_mean(model, x, lambda p: p**beta).log().sum() / beta


def scored_copies(model, x, m, masker=spg.random_masks):
    """What spg.py makes of m masked copies of x: logp, is_masked, is_valid."""
    settings = spg.Settings(copies=m, gen_length=model.n, block_length=model.n, light_masking=0)
    return spg.masked_logp(model, [spg.Completion(PROMPT, x, 1.0, 0)], spg.Update(settings, 1, 0, len(x), 1), masker)


def assert_drawn_from(counts, law):
    """Every outcome's count must lie within 4.5 standard deviations of what the law expects."""
    total = sum(counts.values())
    assert sum(law.values()) == approx(1) and set(counts) <= set(law)
    for outcome, p in law.items():
        assert abs(counts[outcome] - total * p) <= 4.5 * math.sqrt(total * p * (1 - p)) + 1, outcome


def test_the_toy_is_a_distribution():
    model = Toy(3)
    assert sum(exact_log_likelihood(model, list(x)).exp().item() for x in product((0, 1), repeat=3)) == approx(1)


# ---- The maskers ----


def test_block_masker_law():
    """Five tokens in blocks of 2, 2 and 1: a uniform block, a uniform count, a uniform subset, light masks before."""
    light, law = 0.15, Counter()
    for start, size in [(0, 2), (2, 2), (4, 1)]:
        for earlier, chosen in product(product((False, True), repeat=start), product((False, True), repeat=size)):
            if any(chosen):
                p_earlier = math.prod(light if is_masked else 1 - light for is_masked in earlier)
                mask = earlier + chosen + (True,) * (5 - start - size)
                law[mask] += 1 / 3 * 1 / size * 1 / math.comb(size, sum(chosen)) * p_earlier
    rng = Random(0)
    for copy in zip(*(spg.block_masks(rng, 5, 2, 2, light) for _ in range(20_000))):
        assert_drawn_from(Counter(map(tuple, copy)), law)


def test_copies_get_different_blocks_while_there_are_enough():
    for seed in range(50):
        masks = spg.block_masks(Random(seed), 12, 6, 4, 0)
        assert sorted(mask.index(True) // 4 for mask in masks) == [0, 0, 1, 1, 2, 2]


def test_random_masker_law():
    law = {mask: 1 / 4 / math.comb(4, sum(mask)) for mask in product((False, True), repeat=4) if any(mask)}
    assert_drawn_from(Counter(map(tuple, spg.random_masks(Random(0), 4, 20_000, 2, 0.15))), law)


def test_the_prompt_is_masked_lightly_and_all_after_eos_is_hidden_but_neither_is_scored():
    model, seen = Toy(4, may_end=True), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    update = spg.Update(spg.Settings(copies=200, gen_length=4, block_length=2), 1, 0, 2, 1)
    logp, _, is_valid = spg.masked_logp(model, [spg.Completion([0] * 100, [1, EOS], 1.0, 0)], update, spg.block_masks)
    assert (seen[0][:, :100] == MASK).float().mean() == approx(0.15, abs=0.01)
    assert (seen[0][:, -2:] == MASK).all()
    assert is_valid.tolist() == [[True, True, False, False]] and logp.shape == (200, 1, 4)


# ---- The bounds ----


def test_worked_example():
    """Token 0 is easy once token 1 is shown (0.9, else 0.1). Token 1 is the other way round."""
    model, x = Toy(2), [0, 0]
    with torch.no_grad():
        for state, i, p in [((MASK, 0), 0, 0.9), ((MASK, MASK), 0, 0.1), ((0, MASK), 1, 0.1), ((MASK, MASK), 1, 0.9)]:
            model.table[state[0] + 4 * state[1], i, :2] = torch.tensor([p, 1 - p]).log()
    assert exact_log_likelihood(model, x).item() == approx(math.log((0.1 * 0.1 + 0.9 * 0.9) / 2))
    # These four copies are the random masker's law in exact proportion, so spg.py's estimates are exact too.
    copies = scored_copies(model, x, 4, lambda *_: [[True, False], [False, True], [True, True], [True, True]])
    assert 2 * spg.elbo(*copies).item() == approx(-2.4079, abs=1e-4)
    for beta, expected in [(1, -1.3863), (1.5, -1.0864), (2, -0.8916)]:
        assert 2 * spg.eubo(*copies, beta).item() == approx(expected, abs=1e-4)


def test_lowering_the_elbo_can_raise_the_likelihood_and_lowering_the_eubo_does_not():
    """The paper's motive. As above, but one weight sets p = 0.9 and 1 - p: the ELBO falls as p goes to 1."""
    theta = torch.tensor(math.log(9), requires_grad=True)
    easy, hard, zero = theta.sigmoid().log(), (-theta).sigmoid().log(), torch.tensor(0.0)
    logp = torch.stack([easy, zero, zero, hard, hard, easy, hard, easy]).view(4, 1, 2)
    is_masked = torch.tensor([[True, False], [False, True], [True, True], [True, True]])[:, None]
    is_valid, likelihood = torch.ones(1, 2, dtype=torch.bool), ((2 * easy).exp() + (2 * hard).exp()) / 2

    def slope(value):
        return torch.autograd.grad(value.sum(), theta, retain_graph=True)[0]

    assert slope(spg.elbo(logp, is_masked, is_valid)) < 0 < slope(likelihood)
    assert slope(spg.eubo(logp, is_masked, is_valid, 1.5)) > 0


@pytest.mark.parametrize("n", [2, 3, 4])
def test_the_sandwich_holds_when_beta_is_at_least_n(n):
    for seed in range(15):
        model, x = Toy(n, seed), Random(seed).choices((0, 1), k=n)
        for beta in (n, 2 * n):
            assert exact_elbo(model, x) <= exact_log_likelihood(model, x) <= exact_eubo(model, x, beta)


def test_below_that_the_eubo_is_often_no_bound():
    """Theorem 1 then needs its constant. Training is unaffected, since a constant has no gradient."""
    models = [Toy(2, seed) for seed in range(200)]
    below = [sum(exact_eubo(m, [0, 1], beta) < exact_log_likelihood(m, [0, 1]) for m in models) for beta in (1, 1.5, 2)]
    assert below[0] > below[1] > 20 and below[2] == 0


def test_the_random_mask_elbo_is_unbiased():
    model, x = Toy(4), [0, 1, 1, 0]
    logp, is_masked, is_valid = scored_copies(model, x, 20_000)
    single = 4 * spg.elbo(logp.transpose(0, 1), is_masked.transpose(0, 1), is_valid)  # each copy alone
    assert abs(single.mean() - exact_elbo(model, x)) < 4 * single.std() / math.sqrt(len(single))


def test_the_eubo_estimate_converges_but_is_biased_low():
    model, x, beta = Toy(3), [0, 1, 1], 1.5
    logp, is_masked, is_valid = scored_copies(model, x, 48_000)
    exact = exact_eubo(model, x, beta).item()
    assert 3 * spg.eubo(logp, is_masked, is_valid, beta).item() == approx(exact, abs=0.02)
    by_eights = 3 * spg.eubo(logp.reshape(8, -1, 3), is_masked.reshape(8, -1, 3), is_valid, beta)
    assert by_eights.mean() < exact - 4 * by_eights.std() / math.sqrt(len(by_eights))


@pytest.mark.parametrize("seed", range(5))
def test_proposition_1_names_the_omega_of_least_variance(seed):
    """One token's gradient under a random mask is ((1 - omega) W + omega rho) s. Search omega, and compare."""
    n, beta, model, x = 3, 1.5, Toy(3, seed), [0, 1, 1]
    masks = [masked for k in range(1, n + 1) for masked in combinations(range(n), k)]
    chance = torch.tensor([1 / n / math.comb(n, len(masked)) for masked in masks]).double()
    W = torch.tensor([(0 in masked) * n / len(masked) for masked in masks]).double()
    p = torch.stack([model.p(x, masked)[0] for masked in masks]).detach()
    s = 1 - p  # d log p / d theta, for a theta that is added to the true token's logit under every mask
    rho = W * p**beta / (chance @ (W * p**beta))

    def covariance(a, b):
        return chance @ (a * b) - (chance @ a) * (chance @ b)

    # W s and rho s really are the gradients of spg.py's two bounds, given copies in the masker's proportions.
    in_proportion = [[i in masked for i in range(n)] for masked in masks + [masks[-1]] * 2]
    copies = scored_copies(model, x, 9, lambda *_: in_proportion)
    for bound, weight in [(spg.elbo(*copies), W), (spg.eubo(*copies, beta), rho)]:
        gradient = torch.autograd.grad(n * bound.sum(), model.table, retain_graph=True)[0][:, 0, x[0]].sum()
        assert gradient.item() == approx((chance @ (weight * s)).item(), rel=1e-4)

    closed_form = -covariance(W * s, (rho - W) * s) / covariance((rho - W) * s, (rho - W) * s)
    omegas = torch.linspace(-5, 5, 2001).tolist()  # Nothing keeps the best omega between 0 and 1.
    searched = min(omegas, key=lambda omega: covariance(g := ((1 - omega) * W + omega * rho) * s, g))
    assert searched == approx(closed_form.item(), abs=0.005)


def test_hopeless_tokens_and_an_immediate_eos_give_finite_gradients():
    for value in (-65.0, -1e4):  # p^1.5 is a denormal float32 at the first, and 0 at the second
        logp = torch.full((2, 2, 3), value, requires_grad=True)
        is_valid, is_masked = torch.tensor([[True] * 3, [True, False, False]]), torch.ones(2, 2, 3, dtype=torch.bool)
        spg.sandwich_loss(logp, is_masked, is_valid, -torch.ones(2), 1.5, 0.5).backward()
        assert logp.grad == approx(is_valid.expand(2, 2, 3) / 8, rel=1e-3)  # 4 valid tokens, 2 equal copies


# ---- The loss ----


def test_advantages_compare_within_a_group():
    advantages = spg.group_advantages(torch.tensor([[0.0, 0.0, 3.0], [0.1, 0.1, 0.1]]))
    assert advantages.tolist() == [[-1, -1, 2], [0, 0, 0]]


@pytest.mark.parametrize("omega", [0, 0.5, 1])
@pytest.mark.parametrize("seed", range(4))
def test_a_step_raises_a_rewarded_answer_and_lowers_a_punished_one(seed, omega):
    model, good, bad = Toy(4, seed), [0, 1, 1, 0], [1, 0, 0, 1]
    before = [exact_log_likelihood(model, x) for x in (good, bad)]
    settings = spg.Settings(gen_length=4, block_length=2, omega=omega, seed=seed)
    batch = [spg.Completion(PROMPT, good, 1.0, 0), spg.Completion(PROMPT, bad, -1.0, 1)]
    spg.spg_loss(model, batch, spg.Update(settings, 1, 0, 8, 2))[0].backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert exact_log_likelihood(model, good) > before[0]
    assert exact_log_likelihood(model, bad) < before[1]


# ---- The sampler ----


def sampler_law(model, state, reveals, temperature, random_order):
    """The chance of each result, by following every draw. `reveals` lists each step's (block, tokens to keep)."""
    if not reveals:
        return {tuple(state): 1.0}
    (block, keep), law = reveals[0], Counter()
    todo, p = [i for i in block if state[i] == MASK], model.probabilities(state).detach()
    tempered = p ** (1 / temperature) / (p ** (1 / temperature)).sum(-1, keepdim=True)
    for tokens in product((0, 1), repeat=len(todo)):
        guess = dict(zip(todo, tokens))
        chance = math.prod(tempered[i, token].item() for i, token in guess.items())
        surest = sorted((-p[i, token], i) for i, token in guess.items())[:keep]  # no temperature here
        choices = list(combinations(todo, keep)) if random_order else [[i for _, i in surest]]
        for kept in choices:
            after = [guess[i] if i in kept else token for i, token in enumerate(state)]
            for result, rest in sampler_law(model, after, reveals[1:], temperature, random_order).items():
                law[result] += chance * rest / len(choices)
    return law


@pytest.mark.parametrize("random_order", [False, True])
@pytest.mark.parametrize(
    "n, steps, block_length, reveals",
    [(4, 4, 2, [((0, 1), 1)] * 2 + [((2, 3), 1)] * 2), (3, 2, 3, [((0, 1, 2), 2), ((0, 1, 2), 1)])],
)
def test_the_sampler_draws_from_its_law(n, steps, block_length, reveals, random_order):
    model = Toy(n)
    torch.manual_seed(0)
    samples = spg.generate(model, [PROMPT] * 20_000, n, steps, block_length, 1.7, random_order=random_order)
    assert_drawn_from(Counter(map(tuple, samples.tolist())), sampler_law(model, [MASK] * n, reveals, 1.7, random_order))


def test_one_token_at_a_time_in_random_order_samples_the_exact_likelihood():
    model = Toy(3)
    torch.manual_seed(0)
    samples = spg.generate(model, [PROMPT] * 20_000, 3, 3, 3, temperature=1, random_order=True)
    law = {x: exact_log_likelihood(model, list(x)).exp().item() for x in product((0, 1), repeat=3)}
    assert_drawn_from(Counter(map(tuple, samples.tolist())), law)


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_sampler_never_writes_a_mask(temperature):
    model = Toy(2)
    model.never[MASK] = 20  # Its favourite token is now the mask.
    assert set(spg.generate(model, [PROMPT] * 100, 2, 2, 2, temperature).flatten().tolist()) <= {0, 1}


# ---- The loop ----


def test_the_loop_learns_the_one_answer_that_is_rewarded():
    class Digits:
        chat_template = None
        encode = staticmethod(lambda text, add_special_tokens: PROMPT)
        decode = staticmethod(lambda tokens: "".join(map(str, tokens)))

    def reward(problem, text):
        return sum(a == b for a, b in zip(text, "0110"))

    model, task = Toy(4), Task("toy", None, lambda problem: "", reward, lambda problem, text: text == "0110")
    settings = spg.Settings(gen_length=4, block_length=2, denoise_steps=4, temperature=1, updates=1, lr=0.1)
    trainer = spg.Trainer(task, model, Digits(), settings)

    def chance():
        return sampler_law(model, [MASK] * 4, [((0, 1), 1)] * 2 + [((2, 3), 1)] * 2, 1, False)[0, 1, 1, 0]

    assert chance() < 0.2
    for round in range(1, 61):
        trainer.run_round([{}] * 8, round)
    assert chance() > 0.8
