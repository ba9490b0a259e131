"""Every shortcut that is on by default must give the plain algorithm's answers and gradients."""

from dataclasses import replace
from random import Random
from statistics import mode

import pytest
import torch
from helpers import LETTERS, gradient, make_trainer

import spg


def plain_generate(model, prompt, L, steps, B):
    """One row, logits everywhere, and every step run."""
    x = torch.tensor(prompt + [model.mask_id] * L)
    for start in range(len(prompt), len(x), B):
        for step in range(per_block := steps // (L // B)):
            p = model(x[None])[0].softmax(-1)
            p[:, model.mask_id] = 0
            todo = sorted(
                (i for i in range(start, start + B) if x[i] == model.mask_id),
                key=lambda i: -p[i].max(),
            )
            for i in todo[: len(range(step, B, per_block))]:
                x[i] = p[i].argmax()
    return x[len(prompt) :].tolist()


def valid(tokens, eos):
    return tokens[: tokens.index(eos) + 1] if eos in tokens else tokens


def random_prompts(seed, count):
    rng = Random(seed)
    return [rng.choices(range(256), k=rng.randint(1, 12)) for _ in range(count)]


def count_rows(model):
    calls = []
    model.register_forward_hook(
        lambda _, inputs, logits: calls.append((len(inputs[0]), logits.shape[:-1].numel()))
    )
    return calls


def test_rows_stop_early_with_the_same_answers(llada):
    model, prompts = spg.load_llada(llada)[0], random_prompts(0, 12)
    wanted = [plain_generate(model, prompt, 20, 15, 4) for prompt in prompts]
    model.eos_id = eos = mode(
        sum(wanted, [])
    )  # This model never ends, so let its commonest token stand for EOS.
    wanted = [valid(tokens, eos) for tokens in wanted]
    blocks = [(len(tokens) + 3) // 4 for tokens in wanted]
    assert min(blocks) < max(blocks)
    calls = count_rows(model)
    assert [valid(row, eos) for row in spg.generate(model, prompts, 20, 15, 4).tolist()] == wanted
    assert sum(rows for rows, _ in calls) == 3 * sum(blocks)
    assert sum(positions for _, positions in calls) == (4 + 2 + 1) * sum(
        blocks
    )  # The head sees masked tokens only.


@pytest.mark.parametrize("steps, passes", [(16, 16), (8, 8), (7, 6), (1, 2), (99, 16)])
@pytest.mark.parametrize("cache", [False, True])
def test_forward_passes_match_the_settings(llada, steps, passes, cache):
    model, widths = spg.load_llada(llada)[0], []
    model.eos_id = 263
    model.ff_out.weight[263] = 0  # so that no row ends early
    model.blocks[0].register_forward_hook(lambda _, inputs, output: widths.append(output.shape[1]))
    spg.generate(model, [[1, 2, 3]], 16, steps, 8, cache=cache)
    assert widths == 2 * ([19] + [8 if cache else 19] * (passes // 2 - 1))


def test_a_seeded_row_is_the_same_in_any_batch(llada):
    model, prompts = spg.load_llada(llada)[0], random_prompts(1, 6)
    together = spg.generate(model, prompts, 8, 4, 4, 1.0, seeds=list(range(6))).tolist()
    assert together == [
        spg.generate(model, [p], 8, 4, 4, 1.0, seeds=[i])[0].tolist() for i, p in enumerate(prompts)
    ]


def test_a_block_s_steps_never_wait_for_the_device(llada):
    """Reading a value, or selecting by a mask, makes the host wait. More steps must add none."""

    def waits(steps, cache):
        with torch.profiler.profile() as profile:
            spg.generate(spg.load_llada(llada)[0], [[1], [2, 3]], 8, steps, 8, 1.0, cache)
        return sum(
            event.name in ("aten::nonzero", "aten::is_nonzero", "aten::item")
            for event in profile.events()
        )

    assert waits(1, False) == waits(8, False) == waits(8, True)


def mixed_batch():
    rng = Random(0)
    tokens = [rng.choices(range(256), k=length) + [256] for length in (7, 0, 3, 4, 7, 2)]
    return [
        spg.Completion(*c, i)
        for i, c in enumerate(zip(random_prompts(2, 6), tokens, (1, -0.5, 0, -2, 0, 1.5)))
    ]


def plain_loss(model, batch, update):
    """Each copy alone, unpadded, with a softmax everywhere. Only the masks' seeds are shared."""
    s, rows = update.settings, []
    for c in batch:
        rng = Random(f"masks {s.seed} {update.round} {update.number} {c.index}")
        x = torch.tensor(c.prompt + c.tokens + [model.eos_id] * (s.gen_length - len(c.tokens)))
        for mask in spg.block_masks(rng, len(c.tokens), s.copies, s.block_length, s.light_masking):
            is_masked = (
                [rng.random() < s.light_masking for _ in c.prompt]
                + mask
                + [True] * (s.gen_length - len(mask))
            )
            logp = model(x.masked_fill(torch.tensor(is_masked), model.mask_id)[None])[
                0
            ].log_softmax(-1)
            rows.append(
                (logp[range(len(x)), x][-s.gen_length :], torch.tensor(is_masked[-s.gen_length :]))
            )
    logp, is_masked = (
        torch.stack(part).view(len(batch), s.copies, -1).transpose(0, 1) for part in zip(*rows)
    )
    is_valid = torch.tensor([[i < len(c.tokens) for i in range(s.gen_length)] for c in batch])
    return spg.sandwich_loss(
        logp, is_masked, is_valid, torch.tensor([c.advantage for c in batch]), s.beta, s.omega
    ), {}


@pytest.mark.parametrize("batch_tokens", [1, 80, 10_000])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_is_the_plain_one_for_any_micro_batch_size(llada, batch_tokens, recompute):
    plain = make_trainer(llada, loss=plain_loss, max_grad_norm=1e9)
    ours = make_trainer(llada, batch_tokens=batch_tokens, max_grad_norm=1e9)
    ours.model.recompute, calls = recompute, count_rows(ours.model)
    for trainer in (plain, ours):
        trainer.update(mixed_batch(), 3, 1, lr=0)
    assert gradient(plain).norm() > 0.01
    torch.testing.assert_close(gradient(ours), gradient(plain), atol=1e-6, rtol=1e-4)
    assert (
        sum(rows for rows, _ in calls) == 2 * 4
    )  # two copies of each completion whose advantage is not 0


def test_each_update_draws_new_masks(llada):
    trainer, gradients = make_trainer(llada), []
    for round, number in [(1, 0), (1, 0), (1, 1), (2, 0)]:
        trainer.update(mixed_batch(), round, number, lr=0)
        gradients.append(tuple(gradient(trainer).tolist()))
    assert gradients[0] == gradients[1] and len(set(gradients)) == 3


@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_hold_every_row_once_within_the_budget_and_by_length(seed):
    lengths = Random(seed).choices(range(1, 120), k=40)
    batches = spg.micro_batches(lengths, 100)
    assert sorted(sum(batches, [])) == list(range(40))
    assert all(
        len(rows) == 1 or len(rows) * max(lengths[i] for i in rows) <= 100 for rows in batches
    )
    assert [lengths[i] for rows in batches for i in rows] == sorted(lengths, reverse=True)


def test_evaluation_keeps_its_order_and_never_uses_the_cache(llada):
    problems, trainer = (
        LETTERS.load("", "", False).test,
        make_trainer(llada, rollout_tokens=30, cache=True),
    )
    wanted = [
        plain_generate(trainer.model, trainer.encode(p["question"]), 8, 4, 4) for p in problems
    ]
    answers = trainer.evaluate(problems, "test")[1]
    assert [answer["completion"] for answer in answers] == [
        trainer.tokenizer.decode(tokens) for tokens in wanted
    ]
    trainer.settings = replace(trainer.settings, rollout_tokens=10_000)
    assert trainer.evaluate(problems, "test")[1] == answers


def test_a_dict_serves_as_the_cache(llada):
    model, ids = spg.load_llada(llada)[0], torch.arange(12)[None]
    at, cache = (torch.tensor([0, 0]), torch.tensor([8, 11])), {"block": slice(8, 12)}
    first = model(ids, None, at, cache)
    ids[:, :8] = 0  # The second step takes these from the cache, so it cannot notice.
    torch.testing.assert_close(model(ids, None, at, cache), first)
    assert not torch.allclose(model(ids, None, at), first, atol=1e-3)
