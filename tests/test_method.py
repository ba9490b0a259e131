"""The plumbing in Part II of spg.py, on the toy. The method's claims are in test_spg.py."""

import math
from collections import Counter
from functools import partial
from random import Random

import pytest
import torch
from pytest import approx

import spg
from test_spg import (
    EOS,
    MASK,
    PROBLEM,
    PROMPT,
    TWO_BLOCKS,
    Toy,
    assert_drawn_from,
    make_trainer,
    sampler_law,
)

# ---- Masks, bounds and the loss ----


def test_copies_get_different_blocks_while_there_are_enough():
    for seed in range(50):
        masks = spg.block_masks(Random(seed), length=12, m=6, block_length=4, light=0)

        # With no light masking, a copy's first mask lies in its chosen block.
        blocks = [is_masked.index(True) // 4 for is_masked in masks]
        assert sorted(blocks[:3]) == [0, 1, 2]
        assert sorted(blocks[3:]) == [0, 1, 2]


@pytest.mark.parametrize("hopeless", [-65.0, -1e4])
def test_hopeless_tokens_and_an_immediate_eos_give_finite_gradients(hopeless):
    """In float32, p^1.5 has almost no digits left at the first log p, and is 0 at the second."""
    logp = torch.full((2, 2, 3), hopeless, requires_grad=True)
    is_masked = torch.ones(2, 2, 3, dtype=torch.bool)
    is_valid = torch.tensor([[True, True, True], [True, False, False]])
    spg.eubo(logp, is_masked, is_valid, beta=1.5).sum().backward()

    # A completion's gradient is shared evenly between its valid tokens and the two equal copies.
    expected = torch.tensor([[1 / 6, 1 / 6, 1 / 6], [1 / 2, 0, 0]])
    assert logp.grad == approx(expected.expand(2, 2, 3), rel=1e-3)


def test_equal_rewards_give_exactly_no_advantage():
    """A mean of six equal floats can be off by a rounding, which Adam would scale up to a step."""
    levels = torch.linspace(0, 1, 101)
    rewards = levels[:, None].repeat(1, 6)
    assert not spg.group_advantages(rewards).any()


def test_prompts_are_padded_on_the_left_and_completions_filled_up_with_masks():
    ids, is_real = spg.lay_out(Toy(3), [[1], [0, 1]], [[0, EOS], [1, 1, 0]], L=3)
    assert ids.tolist() == [[EOS, 1, 0, EOS, MASK], [0, 1, 1, 1, 0]]
    assert is_real.int().tolist() == [[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]]


# ---- The sampler ----


def test_a_draw_has_a_temperature_and_its_confidence_has_none():
    """At temperature 1/2, chances of 0.25 and 0.75 are squared, and so become 0.1 and 0.9."""
    logits = torch.tensor([0.25, 0.75, 0, 0]).log().expand(1, 2, 4)
    uniforms = torch.tensor([[0.09, 0.11]])
    tokens, confidence = spg.draw(logits, 0.5, uniforms, MASK)
    assert tokens.tolist() == [[0, 1]]
    assert confidence[0].exp().tolist() == approx([0.25, 0.75])


def test_the_sampler_stops_after_the_block_that_holds_an_eos():
    model = Toy(4, may_end=True)
    model.teach([MASK, MASK, MASK, MASK], position=1, chances=[0, 0, 1])
    model.teach([MASK, EOS, MASK, MASK], position=0, chances=[0, 1, 0])
    samples = spg.generate(model, [PROMPT], gen_length=4, denoise_steps=4, block_length=2)

    # EOS came first, yet its block was finished. The second block took no forward pass.
    assert samples.tolist() == [[1, EOS, EOS, EOS]]
    assert len(model.inputs) == 2


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_sampler_never_writes_a_mask(temperature):
    model = Toy(2)
    model.bias[MASK] = 20  # This makes the mask its favourite token.
    samples = spg.generate(model, [PROMPT] * 100, 2, 2, 2, temperature)
    assert set(samples.flatten().tolist()) <= {0, 1}


# ---- Rounds ----


def test_the_rounds_go_through_all_training_problems_before_any_comes_again():
    answers = [f"{number:03b}" for number in range(8)]
    trainer = make_trainer(Toy(4), rounds=8, prompts=2, group_size=2)

    drawn = []
    for _ in trainer.rounds([{"answer": answer} for answer in answers]):
        drawn += [completion.problem["answer"] for completion in trainer.rollouts[::2]]

    # Four rounds of two prompts make one pass over the eight problems. Each pass is shuffled anew.
    assert sorted(drawn[:8]) == sorted(drawn[8:]) == answers
    assert drawn[:8] != drawn[8:]


@pytest.mark.parametrize("random_order", [False, True])
def test_a_round_samples_as_the_settings_say_and_keeps_tokens_through_the_first_eos(random_order):
    model = Toy(4, may_end=True)
    trainer = make_trainer(model, temperature=1.7, random_order=random_order)
    batch = trainer.roll_out([PROBLEM] * 500, round=1)

    law = Counter()
    for x, chance in sampler_law(model, TWO_BLOCKS, [1, 1], 1.7, random_order).items():
        valid = x[: x.index(EOS) + 1] if EOS in x else x
        law[valid] += chance
    assert_drawn_from([completion.tokens for completion in batch], law)


def test_each_round_samples_afresh_and_a_seed_repeats_it():
    def samples(seed, round):
        batch = make_trainer(Toy(4), seed=seed).roll_out([PROBLEM] * 4, round)
        return [completion.tokens for completion in batch]

    assert samples(seed=0, round=1) == samples(seed=0, round=1)
    assert samples(seed=0, round=1) != samples(seed=0, round=2)
    assert samples(seed=0, round=1) != samples(seed=1, round=1)


def test_every_completion_gets_fresh_masks_in_every_update():
    drawn = []

    def watched_masker(*arguments):
        masks = spg.block_masks(*arguments)
        drawn.append(str(masks))
        return masks

    # Rewards that all differ leave no completion without an advantage, so each one is masked.
    rng = Random(0)
    loss = partial(spg.spg_loss, masker=watched_masker)
    trainer = make_trainer(Toy(4), loss, group_size=2, updates=3, copies=30)
    trainer.task.grade = lambda problem, text: (rng.random(), False)
    trainer.run_round([PROBLEM] * 2, 1)
    trainer.run_round([PROBLEM] * 2, 2)

    # 2 rounds x 3 updates x 4 completions. With 30 copies each, no two match by chance.
    assert len(drawn) == 24
    assert len(set(drawn)) == 24


# ---- An update ----


def loss_with_slope(slope):
    """A loss whose gradient is `slope` for the toy's first weight, and 0 for the others."""
    return lambda model, batch, update: (slope * model.table[0, 0, 0], {})


ANY_BATCH = [spg.Completion(PROMPT, [0, 1, 1, 0], advantage=1.0, index=0)]


def test_an_update_clips_the_gradient_and_takes_an_adamw_step():
    model = Toy(4)
    trainer = make_trainer(model, max_grad_norm=0.2)
    lr = 0.5
    weight = model.table[0, 0, 0].item()
    mean = 0
    mean_square = 0

    # Only the second gradient is longer than 0.2.
    for step, slope, clipped in [(1, 0.05, 0.05), (2, -30, -0.2), (3, 0.01, 0.01)]:
        trainer.loss = loss_with_slope(slope)
        stats = trainer.update(ANY_BATCH, round=1, number=step - 1, lr=lr)
        assert dict(stats)["grad_norm"] == approx([abs(slope)])

        # AdamW by hand, with betas of 0.9 and 0.99 and a weight decay of 0.1.
        mean = 0.9 * mean + 0.1 * clipped
        mean_square = 0.99 * mean_square + 0.01 * clipped**2
        direction = mean / (1 - 0.9**step) / math.sqrt(mean_square / (1 - 0.99**step))
        weight -= lr * (direction + 0.1 * weight)
        assert model.table[0, 0, 0].item() == approx(weight, abs=1e-5)


@pytest.mark.parametrize(
    "settings, rates",
    [
        ({}, [4, 4, 4, 4, 4, 4]),
        ({"lr_warmup": 1}, [4, 4, 4, 4, 4, 4]),
        ({"lr_warmup": 4}, [1, 2, 3, 4, 4, 4]),
        ({"lr_warmup": 4, "lr_half_life": 1}, [1, 2, 1.5, 2, 1, 1]),
    ],
)
def test_the_rate_warms_up_by_updates_and_halves_by_rounds(settings, rates):
    trainer = make_trainer(Toy(4), loss_with_slope(1), lr=4, updates=2, **settings)
    used = []
    trainer.optimizer.step = lambda: used.append(trainer.optimizer.param_groups[0]["lr"])
    for round in (1, 2, 3):
        trainer.run_round([PROBLEM], round)
    assert used == approx(rates)


@pytest.mark.parametrize("slope", [0, math.inf, math.nan])
def test_an_update_with_no_signal_or_an_overflow_takes_no_step(slope):
    # A first step leaves momentum, which would move the weights even on a gradient of 0.
    model = Toy(4)
    trainer = make_trainer(model, loss_with_slope(1))
    trainer.update(ANY_BATCH, round=1, number=0, lr=0.1)
    before = model.table.detach().clone()

    trainer.loss = loss_with_slope(slope)
    trainer.update(ANY_BATCH, round=1, number=1, lr=0.1)
    assert model.table.equal(before)


# ---- The warm start ----


def test_the_warm_start_masks_as_pretraining_does_with_no_blocks_and_a_clean_prompt():
    class Blind(Toy):
        """A completion of several blocks is too long for a table, so all positions share a row."""

        def logits(self, state):
            return self.table[0, 0].expand(*state.shape, 4)

    model = Blind(1)
    model.n = 64
    trainer = make_trainer(model, gen_length=64, block_length=32, warm_steps=10)
    spg.warm_start(trainer, [PROBLEM], teacher=lambda problem, rng: "1" * 64)

    # Random masks hide about half of each block. Block-wise ones would hide 1/4 and 3/4.
    is_masked = (torch.cat(model.inputs) == MASK).float()
    prompt, first_block, second_block = is_masked.split([4, 32, 32], dim=1)
    assert not prompt.any()
    assert first_block.mean().item() == approx(0.5, abs=0.1)
    assert second_block.mean().item() == approx(0.5, abs=0.1)


def test_the_warm_start_refuses_to_cut_a_demonstration():
    trainer = make_trainer(Toy(4), warm_steps=1)
    spg.warm_start(trainer, [PROBLEM], teacher=lambda problem, rng: "0110")
    with pytest.raises(ValueError, match="--gen-length"):
        spg.warm_start(trainer, [PROBLEM], teacher=lambda problem, rng: "01101")
