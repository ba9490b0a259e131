"""SPG's claims, checked on a masked diffusion model so small that every sum can be written out.

Each test puts a question to spg.py, and compares the answer with an enumeration or a calculation
by hand. Read the two files side by side: their sections come in the same order. To run this one,
which needs no other file of ours, no network and no GPU:

    pytest test_spg.py

As in the paper, an answer, or completion, has n tokens, and is masked in m copies. Equation numbers
are those of arXiv 2510.09541v3. The last section holds Part II to the results of Part I. Its finer
points, such as its padding and its optimiser, are checked in tests/test_method.py.
"""

import math
from collections import Counter
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from itertools import combinations, permutations, product
from math import log
from random import Random
from statistics import fmean

import pytest
import torch
from pytest import approx

import spg

# ---- The toy, and its exact quantities. Nothing in this section calls spg.py. ----

# The toy has four tokens: the digits 0 and 1, and these two.
EOS = 2
MASK = 3
PROMPT = [0]


class Toy(torch.nn.Module):
    """The most general denoiser of n tokens: a table of logits for each partly masked completion.

    It ignores the prompt, never predicts MASK, and predicts EOS only if it `may_end`.
    """

    mask_id = MASK
    eos_id = EOS
    context = 1000

    def __init__(self, n, seed=0, may_end=False):
        super().__init__()
        self.n = n
        generator = torch.Generator().manual_seed(seed)
        self.table = torch.nn.Parameter(1.5 * torch.randn(4**n, n, 4, generator=generator))
        self.bias = torch.tensor([0, 0, 0 if may_end else -1e9, -1e9])
        self.inputs = []  # the ids of each forward pass, for the tests to look at

    def row(self, state):
        """A partly masked completion, read as a number in base 4, is its row of the table."""
        return (torch.as_tensor(state) * 4 ** torch.arange(self.n)).sum(-1)

    def logits(self, state):
        return self.table[self.row(state)] + self.bias

    def forward(self, ids, is_real=None, at=...):
        self.inputs.append(ids.clone())
        for_prompt = torch.zeros(len(ids), ids.shape[1] - self.n, 4)
        for_completion = self.logits(ids[:, -self.n :])
        return torch.cat([for_prompt, for_completion], dim=1)[at]

    def probabilities(self, state):
        """Every token's probability at every position. -> (n, 4)"""
        return self.logits(state).detach().double().softmax(-1)

    def p(self, x, masked):
        """The probability of each token of x, when the positions in `masked` are hidden. -> (n,)"""
        copy = [MASK if i in masked else token for i, token in enumerate(x)]
        after_eos = [MASK] * (self.n - len(x))
        return self.probabilities(copy + after_eos)[range(len(x)), x]

    def teach(self, state, position, chances):
        """Set the probabilities of 0, 1 and EOS at one position of one state."""
        self.table.data[self.row(state), position, :MASK] = torch.tensor(chances).log()


def digit_strings(n):
    return [list(x) for x in product((0, 1), repeat=n)]


def exact_log_likelihood(model, x):
    """Reveal one token at a time, in a random order. pi(x) is the mean over all n! orders."""
    chances = []
    for order in permutations(range(len(x))):
        chance = 1.0
        for step, position in enumerate(order):
            still_masked = order[step:]
            chance *= model.p(x, still_masked)[position].item()
        chances.append(chance)
    return log(fmean(chances))


def mask_law(n):
    """Each mask's chance: draw a count k from 1 to n, then one of the C(n, k) sets of that size."""
    law = {}
    for is_masked in product((False, True), repeat=n):
        k = sum(is_masked)
        if k > 0:
            law[is_masked] = 1 / (n * math.comb(n, k))
    return law


def exact_mean(model, x, f):
    """E[ w M_i f(p_i) ] for each token i, where w = 1 / (the share masked). -> (n,)"""
    n = len(x)
    total = 0
    for is_masked, chance in mask_law(n).items():
        masked = [i for i in range(n) if is_masked[i]]
        w = n / len(masked)
        total += chance * w * torch.tensor(is_masked) * f(model.p(x, masked))
    return total


def exact_elbo(model, x):
    """Eq. 2: sum_i E[ w M_i log p_i ]."""
    return exact_mean(model, x, torch.log).sum().item()


def exact_eubo(model, x, beta):
    """Eq. 7: (1 / beta) sum_i log E[ w M_i p_i^beta ]."""
    means = exact_mean(model, x, lambda p: p**beta)
    return means.log().sum().item() / beta


def assert_drawn_from(draws, law):
    """Every outcome's count must lie within 4.5 standard deviations of what the law expects."""
    counts = Counter(tuple(draw) for draw in draws)
    assert sum(law.values()) == approx(1)
    assert set(counts) <= set(law)

    for outcome, chance in law.items():
        expected = len(draws) * chance
        deviation = math.sqrt(expected * (1 - chance))
        assert abs(counts[outcome] - expected) <= 4.5 * deviation + 1, outcome


def test_the_toy_is_a_distribution():
    model = Toy(3)
    chances = [math.exp(exact_log_likelihood(model, x)) for x in digit_strings(3)]
    assert sum(chances) == approx(1)


# ---- 1. The sampler ----


def step_law(model, state, block, keep, temperature, random_order):
    """The chance of each next state: guess the block's masked tokens, and keep `keep` guesses."""
    masked = [i for i in block if state[i] == MASK]
    p = model.probabilities(state)
    tempered = (p[:, :MASK].log() / temperature).softmax(-1)  # A mask is never guessed.

    law = Counter()
    for tokens in product((0, 1, EOS), repeat=len(masked)):
        guess = dict(zip(masked, tokens))
        chance = tempered[masked, tokens].prod().item()

        if random_order:
            choices = list(combinations(masked, keep))
        else:
            confidence = {i: p[i, guess[i]] for i in masked}  # It has no temperature.
            surest_first = sorted(masked, key=confidence.get, reverse=True)
            choices = [surest_first[:keep]]

        for kept in choices:
            after = tuple(guess[i] if i in kept else state[i] for i in range(model.n))
            law[after] += chance / len(choices)
    return law


def sampler_law(model, blocks, keeps, temperature, random_order=False):
    """The chance of each result, by following every draw. Step t of a block reveals keeps[t]."""
    law = {(MASK,) * model.n: 1.0}
    for block, keep in product(blocks, keeps):
        next_law = Counter()
        for state, chance in law.items():
            # Once an earlier block holds an EOS, all that is still masked becomes EOS.
            if EOS in state[: block[0]]:
                ended = tuple(EOS if token == MASK else token for token in state)
                next_law[ended] += chance
                continue

            step = step_law(model, state, block, keep, temperature, random_order)
            for after, step_chance in step.items():
                next_law[after] += chance * step_chance
        law = next_law
    return law


TWO_BLOCKS = [(0, 1), (2, 3)]


def prompts_for(rows):
    return torch.tensor([PROMPT] * rows)


def plain_sampler(model, rows, block_length, temperature):
    return spg.sample(model, prompts_for(rows), model.n, block_length, temperature)


def sampler_at_scale(model, rows, block_length, temperature):
    """Part II's, at one token a step."""
    return spg.generate(model, [PROMPT] * rows, model.n, model.n, block_length, temperature)


@pytest.mark.parametrize("sampler", [plain_sampler, sampler_at_scale])
@pytest.mark.parametrize("blocks", [TWO_BLOCKS, [(0, 1, 2, 3)]])
@pytest.mark.parametrize("temperature", [0.5, 1.7])
def test_both_samplers_draw_from_one_law(sampler, blocks, temperature):
    # This toy gives the mask some probability, which makes it less sure of its guess at that place.
    model = Toy(4)
    model.bias[MASK] = 0

    torch.manual_seed(0)
    block_length = len(blocks[0])
    samples = sampler(model, 10_000, block_length, temperature)
    law = sampler_law(model, blocks, [1] * block_length, temperature)
    assert_drawn_from(samples.tolist(), law)


@pytest.mark.parametrize("sampler", [plain_sampler, sampler_at_scale])
def test_greedy_decoding_keeps_the_surest_guess_and_guesses_the_rest_again(sampler):
    # The first guess is [0, 1], and its 1 is the surer. Seeing that 1, the model changes its mind.
    model = Toy(2)
    model.teach([MASK, MASK], position=0, chances=[0.6, 0.4, 0])
    model.teach([MASK, MASK], position=1, chances=[0.3, 0.7, 0])
    model.teach([MASK, 1], position=0, chances=[0.45, 0.55, 0])

    assert sampler(model, 20, block_length=2, temperature=0).tolist() == [[1, 1]] * 20

    # In blocks of one token, the first guess has no rival.
    assert sampler(model, 20, block_length=1, temperature=0)[:, 0].tolist() == [0] * 20


# ---- 2. The bounds. spg.py gives them per token, so they are multiplied by n here. ----


def all_masks(n):
    """Every mask, repeated in proportion to its chance. A mean over these copies is exactly E.

    For n = 2 they are   # .   . #   # #   # #
    """
    m = n * math.lcm(*[math.comb(n, k) for k in range(1, n + 1)])
    masks = []
    for is_masked, chance in mask_law(n).items():
        masks += [list(is_masked)] * round(m * chance)
    return masks


def scored_copies(model, xs, masks):
    """Have spg.py score each x under the given masks. -> logp, is_masked, is_valid"""
    is_masked = torch.tensor([masks] * len(xs)).transpose(0, 1)
    return spg.score_copies(model, prompts_for(len(xs)), torch.tensor(xs), is_masked, light=0)


def spg_elbo(model, x):
    """spg.py's ELBO of x, with no sampling error."""
    n = len(x)
    copies = scored_copies(model, [x], all_masks(n))
    return n * spg.elbo(*copies).item()


def spg_eubo(model, x, beta):
    """spg.py's EUBO of x, with no sampling error."""
    n = len(x)
    copies = scored_copies(model, [x], all_masks(n))
    return n * spg.eubo(*copies, beta).item()


def two_orders(rightwards, leftwards):
    """A model that gives the two tokens of [0, 0] these probabilities, in each of the orders."""
    model = Toy(2)
    places = [([MASK, MASK], 0), ([0, MASK], 1), ([MASK, 0], 0), ([MASK, MASK], 1)]
    for (state, position), p in zip(places, [*rightwards, *leftwards]):
        model.teach(state, position, chances=[p, 1 - p, 0])
    return model


def two_token_toy(easy):
    """It writes [0, 0] well from right to left, and badly from left to right."""
    hard = 1 - easy
    return two_orders((hard, hard), (easy, easy))


def test_worked_example():
    model = two_token_toy(easy=0.9)
    x = [0, 0]

    # One order gives 0.1 * 0.1 and the other 0.9 * 0.9, so pi = 0.41.
    assert exact_log_likelihood(model, x) == approx(log(0.41))
    assert spg_elbo(model, x) == approx(log(0.1) + log(0.9))

    # The EUBO grows with beta, and here it meets log pi at beta = n.
    assert spg_eubo(model, x, beta=1) == approx(log(0.25))
    assert spg_eubo(model, x, beta=1.5) == approx(-1.0864, abs=1e-4)
    assert spg_eubo(model, x, beta=2) == approx(log(0.41))


@pytest.mark.parametrize(
    "usual, rare, pi, elbo, eubo",
    [
        ((0.9, 0.9), (0.1, 0.1), 0.410, -2.41, -1.09),
        ((0.9, 0.9), (0.01, 0.01), 0.405, -4.71, -1.13),  # This sinks only the ELBO.
        ((0.5, 0.5), (0.1, 0.1), 0.130, -3.00, -2.20),
        ((0.9, 0.1), (0.1, 0.9), 0.090, -2.41, -1.09),  # From this row to the next,
        ((0.4, 0.4), (0.4, 0.4), 0.160, -1.83, -1.83),  # the EUBO falls and pi rises.
    ],
)
def test_the_table_of_two_tokens(usual, rare, pi, elbo, eubo):
    model = two_orders(usual, rare)
    x = [0, 0]
    assert math.exp(exact_log_likelihood(model, x)) == approx(pi, abs=0.0005)
    assert spg_elbo(model, x) == approx(elbo, abs=0.005)
    assert spg_eubo(model, x, beta=1.5) == approx(eubo, abs=0.005)


def test_the_eubo_s_slope_goes_mostly_to_the_usual_order_as_that_of_log_pi_does():
    def slopes(quantity):
        """In the first token's log p: under the usual order, and under the rare one."""
        nudge = math.exp(0.01)
        at_first = quantity(two_orders((0.9, 0.9), (0.1, 0.1)), [0, 0])
        usual = quantity(two_orders((0.9 * nudge, 0.9), (0.1, 0.1)), [0, 0])
        rare = quantity(two_orders((0.9, 0.9), (0.1 * nudge, 0.1)), [0, 0])
        return [(usual - at_first) / 0.01, (rare - at_first) / 0.01]

    assert slopes(spg_elbo) == approx([0.5, 0.5], abs=0.005)
    assert slopes(partial(spg_eubo, beta=1.5)) == approx([0.96, 0.04], abs=0.005)
    assert slopes(exact_log_likelihood) == approx([0.99, 0.01], abs=0.005)


def test_in_the_worked_example_a_lower_elbo_raises_pi_and_a_lower_eubo_lowers_it():
    """The paper's motive: a model can obey a penalty on its ELBO by widening the gap."""
    x = [0, 0]
    model = two_token_toy(easy=0.9)

    lopsided = two_token_toy(easy=0.99)
    assert spg_elbo(lopsided, x) < spg_elbo(model, x)
    assert exact_log_likelihood(lopsided, x) > exact_log_likelihood(model, x)

    even = two_token_toy(easy=0.8)
    assert spg_eubo(even, x, beta=1.5) < spg_eubo(model, x, beta=1.5)
    assert exact_log_likelihood(even, x) < exact_log_likelihood(model, x)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_weighted_masks_stand_for_orders(n):
    model = Toy(n)
    x = Random(n).choices((0, 1), k=n)
    for f in (torch.log, torch.sqrt):
        over_orders = torch.zeros(n, dtype=torch.float64)
        for order in permutations(range(n)):
            for step, i in enumerate(order):
                over_orders[i] += f(model.p(x, masked=order[step:])[i]) / math.factorial(n)
        assert exact_mean(model, x, f).tolist() == approx(over_orders.tolist())


@pytest.mark.parametrize("n", [2, 3, 4])
def test_the_bounds_are_equations_2_and_7(n):
    model = Toy(n)
    for x in digit_strings(n):
        assert spg_elbo(model, x) == approx(exact_elbo(model, x), abs=1e-5)
        assert spg_eubo(model, x, 1.5) == approx(exact_eubo(model, x, 1.5), abs=1e-5)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_the_elbo_is_a_floor_and_from_beta_equal_to_n_the_eubo_is_a_ceiling(n):
    for seed in range(15):
        model = Toy(n, seed)
        x = Random(seed).choices((0, 1), k=n)
        log_pi = exact_log_likelihood(model, x)
        assert spg_elbo(model, x) <= log_pi
        assert log_pi <= spg_eubo(model, x, beta=n) <= spg_eubo(model, x, beta=2 * n)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_for_a_smaller_beta_the_ceiling_is_beta_over_n_times_the_eubo(n):
    for seed in range(10):
        model = Toy(n, seed)
        x = Random(seed).choices((0, 1), k=n)
        log_pi = exact_log_likelihood(model, x)
        for beta in (0.5, 1, 1.5):
            assert log_pi <= spg_eubo(model, x, beta=n) <= beta / n * spg_eubo(model, x, beta) < 0


def test_for_a_smaller_beta_the_eubo_itself_is_often_no_ceiling():
    x = [0, 1]
    failures = Counter()
    for seed in range(200):
        model = Toy(2, seed)
        for beta in (1, 1.5, 2):
            if spg_eubo(model, x, beta) < exact_log_likelihood(model, x):
                failures[beta] += 1

    assert failures[1] > failures[1.5] > 20
    assert failures[2] == 0


def randomly_masked(model, x, m, repeats):
    """Score m random copies of x, many times over. -> logp, is_masked, is_valid"""
    rows = m * repeats  # For speed, each copy is a row of one batch.
    xs = torch.tensor([x] * rows)
    s = spg.Method(gen_length=model.n, copies=1, light_masking=0)
    copies = spg.mask_and_score(model, prompts_for(rows), xs, s, Random(0), spg.random_masks)
    logp, is_masked, is_valid = copies
    return logp.view(m, repeats, -1), is_masked.view(m, repeats, -1), is_valid[:repeats]


def standard_error(estimates):
    return estimates.std() / math.sqrt(len(estimates))


def test_the_random_mask_elbo_is_unbiased():
    model = Toy(4)
    x = [0, 1, 1, 0]
    estimates = 4 * spg.elbo(*randomly_masked(model, x, m=1, repeats=20_000))
    assert abs(estimates.mean() - exact_elbo(model, x)) < 4 * standard_error(estimates)


def test_the_eubo_estimate_converges_but_is_too_low_from_eight_copies():
    """The log of a noisy mean is on average below the log of the true mean."""
    model = Toy(3)
    x = [0, 1, 1]
    exact = exact_eubo(model, x, beta=1.5)

    from_many = 3 * spg.eubo(*randomly_masked(model, x, m=200_000, repeats=1), beta=1.5)
    assert from_many.item() == approx(exact, abs=0.02)

    from_few = 3 * spg.eubo(*randomly_masked(model, x, m=8, repeats=6000), beta=1.5)
    assert from_few.mean() < exact - 4 * standard_error(from_few)


def test_two_copies_give_the_eubo_little_of_its_resistance_to_the_cheat():
    """The mean slope in log p under the poor order, over every pair of random masks."""
    model = two_orders((0.9, 0.9), (0.1, 0.1))
    slope = 0
    for pair in product(all_masks(2), repeat=2):
        logp, is_masked, is_valid = scored_copies(model, [[0, 0]], list(pair))
        (slopes,) = torch.autograd.grad(spg.eubo(logp, is_masked, is_valid, beta=1.5), logp)
        slope += slopes[logp < log(0.5)].sum().item() / 16

    # The exact EUBO has 0.04, and the ELBO 0.5.
    assert slope == approx(0.39, abs=0.005)


def copies_by_hand():
    """Two copies of two completions, with 4 and 2 valid tokens. -> logp, is_masked, is_valid"""
    p = [
        # the long completion    the short one, and two places after its EOS
        [[0.9, 0.5, 0.9, 0.9], [0.3, 0.9, 0.9, 0.9]],  # first copy
        [[0.9, 0.2, 0.4, 0.8], [0.6, 0.1, 0.9, 0.9]],  # second copy
    ]
    is_masked = [
        [[0, 1, 0, 0], [1, 0, 1, 1]],
        [[0, 1, 1, 1], [1, 1, 1, 1]],
    ]
    is_valid = [[1, 1, 1, 1], [1, 1, 0, 0]]

    # No 0.9 may count: each is a token that is shown, or that comes after EOS.
    return torch.tensor(p).log(), torch.tensor(is_masked).bool(), torch.tensor(is_valid).bool()


# The ELBO is a mean over each copy's masked tokens, and then over the copies.
LONG_ELBO = (log(0.5) + log(0.2 * 0.4 * 0.8) / 3) / 2
SHORT_ELBO = (log(0.3) + log(0.6 * 0.1) / 2) / 2

# The EUBO at beta = 2 is a mean over the tokens that some copy masks. Each one's term is
# (1 / 2) log of the mean of w p^2 over both copies, where w = valid tokens / masked ones.
LONG_EUBO = fmean(
    [
        log((4 * 0.5**2 + 4 / 3 * 0.2**2) / 2) / 2,
        log((0 + 4 / 3 * 0.4**2) / 2) / 2,
        log((0 + 4 / 3 * 0.8**2) / 2) / 2,
    ]
)
SHORT_EUBO = fmean(
    [
        log((2 * 0.3**2 + 1 * 0.6**2) / 2) / 2,
        log((0 + 1 * 0.1**2) / 2) / 2,
    ]
)


def test_the_bounds_of_two_copies_by_hand():
    copies = copies_by_hand()
    assert spg.elbo(*copies).tolist() == approx([LONG_ELBO, SHORT_ELBO])
    assert spg.eubo(*copies, beta=2).tolist() == approx([LONG_EUBO, SHORT_EUBO])


# ---- 3. The maskers ----


def test_random_masker_law():
    masks = spg.random_masks(Random(0), length=4, m=20_000, block_length=2, light=0.15)
    assert_drawn_from(masks, mask_law(4))


def test_block_masker_law():
    """Five tokens, in blocks of 2, 2 and 1. Each block is the chosen one a third of the time."""
    light = 0.15
    law = Counter()
    for start, size in [(0, 2), (2, 2), (4, 1)]:
        # Earlier blocks are masked lightly, the chosen one at random, and later ones in full.
        later = (True,) * (5 - start - size)
        for earlier in product((False, True), repeat=start):
            k = sum(earlier)
            earlier_chance = light**k * (1 - light) ** (start - k)
            for chosen, chosen_chance in mask_law(size).items():
                law[earlier + chosen + later] += earlier_chance * chosen_chance / 3

    # The law holds for each of the two copies alone.
    rng = Random(0)
    pairs = [spg.block_masks(rng, 5, m=2, block_length=2, light=light) for _ in range(20_000)]
    assert_drawn_from([first for first, _ in pairs], law)
    assert_drawn_from([second for _, second in pairs], law)


def test_in_a_single_block_the_two_maskers_are_one():
    for length in range(1, 9):
        arguments = (length, 3, 8, 0.15)
        assert spg.block_masks(Random(0), *arguments) == spg.random_masks(Random(0), *arguments)


def test_written_left_to_right_the_worked_example_needs_block_masks_for_its_slope_s_sign():
    """Random masks let a token be restored from the future, which this sampler never sees."""
    x = [0, 0]
    by_blocks = spg.block_masks(Random(0), length=2, m=2, block_length=1, light=0)
    assert sorted(by_blocks) == [[False, True], [True, True]]

    def slope(value):
        """By the logit of `easy`, at easy = 0.9."""
        low, high = torch.tensor([log(9) - 0.01, log(9) + 0.01]).sigmoid().tolist()
        return (value(two_token_toy(high)) - value(two_token_toy(low))) / 0.02

    def log_pi(model):
        return log(sampler_law(model, blocks=[(0,), (1,)], keeps=[1], temperature=1)[0, 0])

    def eubo_under(masks):
        return lambda model: 2 * spg.eubo(*scored_copies(model, [x], masks), beta=2).item()

    # From left to right pi = (1 - easy)^2, so the true slope is -2 easy.
    assert slope(log_pi) == approx(-1.8, abs=0.01)
    assert slope(eubo_under(all_masks(2))) == approx(0.18, abs=0.01)
    assert slope(eubo_under(by_blocks)) == approx(-0.82, abs=0.01)


def test_from_two_block_masks_the_estimates_are_no_bounds():
    """Not even on average: in blocks of one token, with no light masking, nothing is drawn."""
    x = [0, 0]
    by_blocks = [[True, True], [False, True]]
    model = two_orders(rightwards=(0.01, 0.9), leftwards=(0.01, 0.9))  # Every order gives 0.009.
    assert 2 * spg.elbo(*scored_copies(model, [x], by_blocks)) > log(0.009)

    model = two_orders(rightwards=(0.01, 0.01), leftwards=(0.9, 0.9))
    ceiling = 2 * spg.eubo(*scored_copies(model, [x], by_blocks), beta=2)
    assert ceiling < exact_log_likelihood(model, x)


def pushes_on_the_first_block(masker, n, m, block_length, omega, light=0.0):
    """The weight of its tokens in a good completion's bound, and in a bad one's.

    A token's weight is the slope of the bound in its log p, summed over the copies. No model
    comes into that, so any log p will do.
    """
    rng = Random(0)
    masks = [masker(rng, n, m, block_length, light) for _ in range(2000)]
    is_masked = torch.tensor(masks).transpose(0, 1)  # (m, N, n)
    is_valid = torch.ones(2000, n, dtype=torch.bool)
    logp = -torch.rand(is_masked.shape, generator=torch.Generator().manual_seed(0))
    logp.requires_grad_()

    def weight(advantage):
        advantages = torch.full((2000,), advantage)
        loss = spg.sandwich_loss(logp, is_masked, is_valid, advantages, beta=4, omega=omega)
        (slopes,) = torch.autograd.grad(loss, logp)
        return abs(slopes[..., :block_length].sum().item())

    return weight(1.0), weight(-1.0)


def test_with_many_copies_block_masks_push_the_first_block_down_harder_than_up():
    """The tiny Sudoku, cut into two blocks of 10, with its m = 8 and omega = 0.9."""
    up, down = pushes_on_the_first_block(spg.block_masks, 20, m=8, block_length=10, omega=0.9)

    # Half of the copies mask k tokens of the first block, and then also all ten of the second.
    in_the_elbo = fmean(k / (k + 10) for k in range(1, 11)) / 2
    assert up == approx(in_the_elbo, rel=0.02)

    # Those four copies miss a token with chance (1 - k / 10) each. The EUBO counts the rest once.
    masked = 10 * (1 - fmean(1 - k / 10 for k in range(1, 11)) ** 4)
    in_the_eubo = masked / (masked + 10)
    assert down == approx(0.9 * in_the_eubo + 0.1 * in_the_elbo, rel=0.02)
    assert down / up == approx(2.7, abs=0.1)


def test_random_masks_and_the_paper_s_recipe_push_about_evenly():
    up, down = pushes_on_the_first_block(spg.random_masks, 20, m=8, block_length=10, omega=0.9)
    assert [up, down] == approx([0.5, 0.5], rel=0.02)

    paper = {"m": 2, "block_length": 32, "omega": 0.5, "light": 0.15}
    up, down = pushes_on_the_first_block(spg.block_masks, 256, **paper)
    assert 1 <= down / up < 1.1


# ---- 4. The loss ----


def test_advantages_compare_within_a_group_and_keep_their_scale():
    rewards = torch.tensor([[0.0, 0.0, 3.0], [10.0, 30.0, 20.0]])
    assert spg.group_advantages(rewards).tolist() == [[-1, -1, 2], [-10, 10, 0]]


@pytest.mark.parametrize("omega", [0, 0.25, 1])
def test_the_loss_by_hand(omega):
    """Good completions get the ELBO and bad ones the mixture (Eq. 8), each weighted by length."""
    long_mixture = omega * LONG_EUBO + (1 - omega) * LONG_ELBO
    short_mixture = omega * SHORT_EUBO + (1 - omega) * SHORT_ELBO

    def loss(advantages):
        return spg.sandwich_loss(*copies_by_hand(), torch.tensor(advantages), 2, omega).item()

    # Of the 6 valid tokens, the long completion has 4 and the short one 2.
    objective = 4 / 6 * (3 * LONG_ELBO) + 2 / 6 * (-0.5 * short_mixture)
    assert loss([3, -0.5]) == approx(-objective)

    objective = 4 / 6 * (-0.5 * long_mixture) + 2 / 6 * (3 * SHORT_ELBO)
    assert loss([-0.5, 3]) == approx(-objective)


def test_with_true_bounds_the_sandwich_is_a_floor_and_the_elbo_alone_is_not():
    """Eq. 5 against Eq. 4, the mean of A log pi, for groups of two with random rewards."""
    n = 3
    overestimates = Counter()
    for seed in range(50):
        model = Toy(n, seed)
        rng = Random(seed)
        good, bad = rng.sample(digit_strings(n), 2)
        advantage = rng.random()
        gap = exact_log_likelihood(model, good) - exact_log_likelihood(model, bad)
        true_objective = advantage * gap / 2

        # The bad completion gets the EUBO at omega = 1, and the ELBO at omega = 0.
        copies = scored_copies(model, [good, bad], all_masks(n))
        advantages = torch.tensor([advantage, -advantage])
        for omega in (0, 1):
            objective = -n * spg.sandwich_loss(*copies, advantages, beta=n, omega=omega)
            if objective > true_objective:
                overestimates[omega] += 1

    assert overestimates[1] == 0
    assert overestimates[0] > 10


@pytest.mark.parametrize("seed", range(5))
def test_proposition_1_names_the_omega_of_least_variance(seed):
    """Under a random mask, a bad token's gradient is ((1 - omega) W + omega rho) s (Eq. 9)."""
    n = 3
    beta = 1.5
    logp, is_masked, is_valid = scored_copies(Toy(n, seed), [[0, 1, 1]], all_masks(n))
    m = len(logp)

    # The paper's quantities for the first token, with one entry for each copy.
    p = logp[:, 0, 0].detach().exp()
    W = is_masked[:, 0, 0] * n / is_masked[:, 0].sum(-1)
    rho = W * p**beta / (W * p**beta).mean()
    s = 1 - p  # d log p / d theta, for a theta that is added to the true token's logit

    def gradients(omega):
        """Each copy's estimate of that gradient, from spg.py. Its means divide by m and n."""
        loss = spg.sandwich_loss(logp, is_masked, is_valid, torch.tensor([-1.0]), beta, omega)
        (slopes,) = torch.autograd.grad(loss, logp)
        return m * n * slopes[:, 0, 0] * s

    for omega in (0, 0.25, 1):
        assert gradients(omega) == approx(((1 - omega) * W + omega * rho) * s, abs=1e-5)

    # The variance is a parabola in omega. Nothing keeps its lowest point between 0 and 1.
    covariances = torch.stack([W * s, (rho - W) * s]).cov()
    best = -(covariances[0, 1] / covariances[1, 1]).item()
    for other in (0, 1, best - 0.01, best + 0.01):
        assert gradients(best).var() < gradients(other).var()


# ---- 5. The loop ----


class Digits:
    """The toy's tokenizer."""

    def encode(self, text, add_special_tokens=False):
        return [int(digit) for digit in text]

    def decode(self, tokens):
        return "".join(str(token) for token in tokens)


class Dictation:
    """A problem names the digits to write, and each right one earns 1.

    The prompt gives the answer away, so a test can tell a completion's problem. The toy ignores it.
    """

    def prompt(self, problem):
        return problem["answer"]

    def grade(self, problem, text):
        reward = sum(written == wanted for written, wanted in zip(text, problem["answer"]))
        return reward, text == problem["answer"]


PROBLEM = {"answer": "0110"}
METHOD = spg.Method(gen_length=4, block_length=2, temperature=1)


@pytest.fixture
def toy_tokenizer(monkeypatch):
    monkeypatch.setattr(spg, "TinyTokenizer", Digits)


def test_a_copy_is_masked_then_predicted_and_its_true_tokens_are_picked_out():
    model = Toy(3)
    logp, _, _ = scored_copies(model, [[0, 1, 1]], [[True, False, True]])

    copy = [MASK, 1, MASK]
    assert model.inputs[0].tolist() == [PROMPT + copy]
    p = model.probabilities(copy)
    assert logp[0, 0, [0, 2]].tolist() == approx([log(p[0, 0]), log(p[2, 1])], abs=1e-5)


def assert_masked_by_blocks_and_lightly(ids):
    """For a prompt of ten tokens, two blocks of two, and a light masking of 0.2."""
    shares = (ids == MASK).float().mean(0).tolist()

    # A token of the chosen block is masked 3 times in 4. Otherwise one of the first block is
    # masked lightly, and one of the second always.
    first_block = (0.75 + 0.2) / 2
    second_block = (0.75 + 1) / 2
    assert shares[:10] == approx([0.2] * 10, abs=0.03)
    assert shares[10:] == approx([first_block] * 2 + [second_block] * 2, abs=0.03)


def test_the_loop_masks_by_blocks_and_masks_the_context_lightly():
    model = Toy(4)
    prompts = torch.zeros(2000, 10, dtype=torch.long)
    x = torch.tensor([[0, 1, 1, 0]] * 2000)
    torch.manual_seed(0)
    spg.mask_and_score(model, prompts, x, replace(METHOD, light_masking=0.2), Random(0))
    assert_masked_by_blocks_and_lightly(torch.cat(model.inputs))


@pytest.mark.parametrize("omega", [0, 0.5, 1])
@pytest.mark.parametrize("seed", range(4))
def test_a_step_raises_a_rewarded_answer_and_lowers_a_punished_one(seed, omega):
    model = Toy(4, seed)
    good = [0, 1, 1, 0]
    bad = [1, 0, 0, 1]
    good_before = exact_log_likelihood(model, good)
    bad_before = exact_log_likelihood(model, bad)

    s = replace(METHOD, light_masking=0)
    copies = spg.mask_and_score(model, prompts_for(2), torch.tensor([good, bad]), s, Random(seed))
    spg.sandwich_loss(*copies, torch.tensor([1.0, -1.0]), s.beta, omega).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

    assert exact_log_likelihood(model, good) > good_before
    assert exact_log_likelihood(model, bad) < bad_before


def chance_of_the_answer(model):
    return sampler_law(model, TWO_BLOCKS, [1, 1], temperature=1)[0, 1, 1, 0]


def test_the_loop_learns_the_one_answer_that_is_rewarded(toy_tokenizer):
    model = Toy(4)
    assert chance_of_the_answer(model) < 0.2
    spg.learn(model, Dictation(), [PROBLEM], replace(METHOD, lr=0.1, rounds=30, prompts=8))
    assert chance_of_the_answer(model) > 0.8


# ---- 6. A whole run ----


class QuickToy(Toy):
    """Pretraining's learning rate suits a network. A table needs its steps magnified."""

    def logits(self, state):
        return 12 * self.table[self.row(state)] + self.bias


def test_pretraining_learns_the_teacher_s_answers_in_their_proportions(toy_tokenizer):
    task = Dictation()
    task.teacher = lambda problem, rng: "10" if rng.random() < 0.75 else "01"
    model = QuickToy(2)
    model.table.data.zero_()
    spg.pretrain(model, task, [PROBLEM], replace(METHOD, gen_length=2, warm_steps=600))

    assert math.exp(exact_log_likelihood(model, [1, 0])) == approx(0.75, abs=0.05)
    assert math.exp(exact_log_likelihood(model, [0, 1])) == approx(0.25, abs=0.05)


# ==== PART II agrees with Part I. The two samplers were compared in section 1. ====


def recipe_like(method):
    """The same settings for Part II, at one token a step."""
    shared = {name: value for name, value in asdict(method).items() if hasattr(spg.Recipe, name)}
    return spg.Recipe(**shared, denoise_steps=method.gen_length)


def make_trainer(model, loss=spg.spg_loss, **settings):
    recipe = replace(recipe_like(METHOD), **{"updates": 1} | settings)
    return spg.Trainer(Dictation(), model, Digits(), recipe, loss)


def first_update(batch, settings):
    """What a loss is told about an update that holds just this batch."""
    tokens = sum(len(completion.tokens) for completion in batch)
    return spg.Update(settings, 1, 0, total_tokens=tokens, total_completions=len(batch))


def replaying(masks):
    """A masker that gives each answer in turn the next of these lists of m masks."""
    upcoming = iter(masks)
    return lambda *_: next(upcoming)


class ReadingToy(Toy):
    """Its prompt's last token matters too, so each answer must meet its own prompt."""

    def forward(self, ids, is_real=None, at=...):
        sharpness = 1 + ids[:, -self.n - 1]
        return (super().forward(ids) * sharpness[:, None, None])[at]


@pytest.mark.parametrize("seed", range(5))
def test_given_the_same_masks_both_ways_of_scoring_give_one_loss_and_one_gradient(seed):
    rng = Random(seed)
    model = ReadingToy(4, seed)
    s = replace(METHOD, copies=3, beta=1 + seed, omega=rng.random(), light_masking=0)
    prompts = rng.choices(digit_strings(2), k=6)
    xs = rng.choices(digit_strings(4), k=6)
    advantages = [rng.uniform(-1, 1) for _ in xs]
    masks = [spg.block_masks(rng, 4, s.copies, 2, light=0.3) for _ in xs]

    given = (torch.tensor(prompts), torch.tensor(xs))
    copies = spg.mask_and_score(model, *given, s, rng, replaying(masks))
    plain = spg.sandwich_loss(*copies, torch.tensor(advantages), s.beta, s.omega)

    batch = [spg.Completion(*fields) for fields in zip(prompts, xs, advantages, range(6))]
    update = first_update(batch, recipe_like(s))
    at_scale, _ = spg.spg_loss(model, batch, update, replaying(masks))

    assert plain.item() == approx(at_scale.item(), abs=1e-6)
    (plain_gradient,) = torch.autograd.grad(plain, model.table)
    (gradient_at_scale,) = torch.autograd.grad(at_scale, model.table)
    assert plain_gradient.any()
    torch.testing.assert_close(plain_gradient, gradient_at_scale)


@pytest.mark.parametrize("seed", range(3))
def test_given_the_same_rollouts_and_masks_a_round_of_each_loop_leaves_the_same_weights(
    seed, toy_tokenizer, monkeypatch
):
    # Two groups, with the rewards 4, 3, 0 and 1, 1, 2. No advantage is 0, which Part II would skip.
    rollouts = [[0, 1, 1, 0], [0, 1, 1, 1], [1, 0, 0, 1], [1, 0, 0, 0], [1, 1, 0, 1], [0, 0, 0, 0]]
    monkeypatch.setattr(spg, "sample", lambda *_, **__: torch.tensor(rollouts))
    monkeypatch.setattr(spg, "generate", lambda *_, **__: torch.tensor(rollouts))

    s = replace(METHOD, rounds=1, prompts=2, group_size=3, lr=0.1, light_masking=0)
    s = replace(s, max_grad_norm=0.05)  # so that the clip is at work
    rng = Random(seed)
    masks = [spg.block_masks(rng, 4, s.copies, 2, light=0.3) for _ in range(s.updates * 6)]

    start = Toy(4, seed)
    plain = deepcopy(start)
    score = partial(spg.mask_and_score, masker=replaying(masks))
    spg.learn(plain, Dictation(), [PROBLEM], s, score)

    at_scale = deepcopy(start)
    loss = partial(spg.spg_loss, masker=replaying(masks))
    spg.Trainer(Dictation(), at_scale, Digits(), recipe_like(s), loss).learn([PROBLEM])

    assert (plain.table - start.table).abs().max() > 0.3
    torch.testing.assert_close(plain.table, at_scale.table, atol=1e-4, rtol=0)


# ---- What Part II adds: an EOS, parts of a batch, and several tokens a step ----


def test_the_places_after_an_eos_are_masked_but_not_valid():
    model = Toy(4, may_end=True)
    batch = [spg.Completion([1, 0], [0, 1, EOS], advantage=1.0, index=0)]
    update = first_update(batch, spg.Recipe(copies=1, gen_length=4, light_masking=0))
    masks = [[True, False, True]]
    logp, is_masked, is_valid = spg.masked_logp(model, batch, update, lambda *_: masks)

    # The model sees the prompt and the copy. The place after EOS is masked, but it is not valid.
    copy = [MASK, 1, MASK, MASK]
    assert model.inputs[0].tolist() == [[1, 0, *copy]]
    assert is_masked.tolist() == [[[True, False, True, True]]]
    assert is_valid.tolist() == [[True, True, True, False]]

    p = model.probabilities(copy)
    assert logp[0, 0, 0].item() == approx(log(p[0, 0]), abs=1e-5)
    assert logp[0, 0, 2].item() == approx(log(p[2, EOS]), abs=1e-5)


def test_the_loss_masks_by_blocks_and_masks_the_context_lightly():
    model = Toy(4)
    batch = [spg.Completion([0] * 10, [0, 1, 1, 0], advantage=1.0, index=0)]
    settings = spg.Recipe(copies=4000, gen_length=4, block_length=2, light_masking=0.2)
    spg.spg_loss(model, batch, first_update(batch, settings))
    assert_masked_by_blocks_and_lightly(model.inputs[0])


@pytest.mark.parametrize("beta, omega", [(1, 0.25), (3, 0.9)])
def test_spg_loss_follows_the_settings_and_divides_by_the_whole_update_s_tokens(beta, omega):
    model = Toy(3, may_end=True)
    good = [0, EOS]
    bad = [1, 0, 1]
    batch = [
        spg.Completion(PROMPT, good, advantage=2.0, index=0),
        spg.Completion(PROMPT, [0, 0, 0], advantage=0.0, index=1),
        spg.Completion([1, 1, 0], bad, advantage=-0.5, index=2),
    ]

    def exact_masker(rng, length, m, block_length, light):
        masks = all_masks(length)  # 4 masks for two tokens, and 9 for three
        return masks * (m // len(masks))

    # This part of the batch holds 8 of the update's 30 tokens.
    settings = spg.Recipe(copies=36, gen_length=3, beta=beta, omega=omega, light_masking=0)
    update = spg.Update(settings, round=1, number=0, total_tokens=30, total_completions=10)
    loss, _ = spg.spg_loss(model, batch, update, exact_masker)

    mixture = omega * exact_eubo(model, bad, beta) + (1 - omega) * exact_elbo(model, bad)
    objective = 2 * exact_elbo(model, good) - 0.5 * mixture
    assert loss.item() == approx(-objective / 30, abs=1e-6)

    # The completion with no advantage is spared its copies.
    assert len(model.inputs[0]) == 2 * 36


@pytest.mark.parametrize("random_order", [False, True])
@pytest.mark.parametrize("temperature", [0.5, 1.7])
@pytest.mark.parametrize(
    "blocks, keeps",
    [
        (TWO_BLOCKS, [1, 1]),
        (TWO_BLOCKS, [2]),
        ([(0, 1, 2)], [2, 1]),  # Where steps do not divide a block, the first ones reveal more.
    ],
)
def test_generate_draws_from_its_law(blocks, keeps, temperature, random_order):
    block_length = sum(keeps)
    model = Toy(len(blocks) * block_length, may_end=True)
    torch.manual_seed(0)
    samples = spg.generate(
        model,
        [PROMPT] * 10_000,
        gen_length=model.n,
        denoise_steps=len(blocks) * len(keeps),
        block_length=block_length,
        temperature=temperature,
        random_order=random_order,
    )
    law = sampler_law(model, blocks, keeps, temperature, random_order)
    assert_drawn_from(samples.tolist(), law)


def test_one_token_at_a_time_in_random_order_samples_the_exact_likelihood():
    model = Toy(3)
    torch.manual_seed(0)
    samples = spg.generate(model, [PROMPT] * 20_000, 3, 3, 3, temperature=1, random_order=True)
    law = {tuple(x): math.exp(exact_log_likelihood(model, x)) for x in digit_strings(3)}
    assert_drawn_from(samples.tolist(), law)


def test_the_trainer_learns_the_one_answer_that_is_rewarded():
    model = Toy(4)
    history = make_trainer(model, lr=0.1, rounds=60, prompts=8).learn([PROBLEM])
    assert history[-1]["reward"] > history[0]["reward"]
    assert chance_of_the_answer(model) > 0.8


def test_a_round_rewards_g_completions_of_each_prompt_and_compares_them_with_each_other():
    trainer = make_trainer(Toy(4, may_end=True), group_size=20)
    metrics = trainer.run_round([{"answer": "0000"}, {"answer": "111"}], 1)

    # These two problems pay for each 0, and for each 1 among the first three tokens.
    all_rewards = []
    for prompt in ([0, 0, 0, 0], [1, 1, 1]):
        group = [completion for completion in trainer.rollouts if completion.prompt == prompt]
        rewards = [completion.tokens[: len(prompt)].count(prompt[0]) for completion in group]
        assert len(group) == 20
        assert len(set(rewards)) > 1

        for completion, reward in zip(group, rewards):
            assert completion.advantage == approx(reward - fmean(rewards), abs=1e-6)
        all_rewards += rewards

    assert metrics["reward"] == approx(fmean(all_rewards))


def test_a_round_takes_mu_steps_on_one_batch():
    batches = []
    weights = []

    def watched_loss(model, batch, update):
        batches.append(batch)
        weights.append(model.table.detach().clone())
        return spg.spg_loss(model, batch, update)

    make_trainer(Toy(4), watched_loss, updates=3, lr=0.1).run_round([PROBLEM] * 4, 1)

    # The weights move from one update to the next, but nothing is sampled again.
    assert len(batches) == 3
    assert batches[0] == batches[1] == batches[2]
    assert not weights[0].equal(weights[1])
    assert not weights[1].equal(weights[2])


def test_the_warm_start_learns_the_demonstrations_in_their_proportions_and_no_reward():
    def demonstrate(problem, rng):
        return "10" if rng.random() < 0.75 else "0"

    model = QuickToy(3, may_end=True)
    model.table.data.zero_()
    trainer = make_trainer(model, gen_length=3, block_length=1, warm_steps=600)
    spg.warm_start(trainer, [{"answer": "011"}], demonstrate)

    # A demonstration is filled up with EOS, and the model learns those too.
    long = math.exp(exact_log_likelihood(model, [1, 0, EOS]))
    short = math.exp(exact_log_likelihood(model, [0, EOS, EOS]))
    assert long == approx(0.75, abs=0.05)
    assert short == approx(0.25, abs=0.05)
