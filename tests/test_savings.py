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
    per_block = steps // (L // B)
    for start in range(len(prompt), len(x), B):
        for step in range(per_block):
            p = model(x[None])[0].softmax(-1)
            p[:, model.mask_id] = 0
            todo = [i for i in range(start, start + B) if x[i] == model.mask_id]
            todo.sort(key=lambda i: -p[i].max())
            for i in todo[: len(range(step, B, per_block))]:
                x[i] = p[i].argmax()
    return x[len(prompt) :].tolist()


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

    # This model never ends, so let its commonest token stand for EOS.
    model.eos_id = eos = mode(sum(wanted, []))
    wanted = [tokens[: tokens.index(eos) + 1] if eos in tokens else tokens for tokens in wanted]
    blocks = [(len(tokens) + 3) // 4 for tokens in wanted]
    assert min(blocks) < max(blocks)
    calls = count_rows(model)
    written = spg.generate(model, prompts, 20, 15, 4).tolist()
    assert [spg.valid_tokens(row, eos) for row in written] == wanted
    assert sum(rows for rows, _ in calls) == 3 * sum(blocks)

    # The head sees masked tokens only.
    assert sum(positions for _, positions in calls) == (4 + 2 + 1) * sum(blocks)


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
    together = spg.generate(model, prompts, 8, 4, 4, 1.0, seeds=list(range(6)))
    for seed, prompt in enumerate(prompts):
        assert spg.generate(model, [prompt], 8, 4, 4, 1.0, seeds=[seed])[0].equal(together[seed])


def mixed_batch():
    rng = Random(0)
    tokens = [rng.choices(range(256), k=length) + [256] for length in (7, 0, 3, 4, 7, 2)]
    advantages = [1, -0.5, 0, -2, 0, 1.5]
    return list(map(spg.Completion, random_prompts(2, 6), tokens, advantages, range(6)))


def plain_loss(model, batch, update):
    """Each copy alone, unpadded, with a softmax everywhere. Only the masks' seeds are shared."""
    s = update.settings
    L = s.gen_length
    logp = torch.zeros(s.copies, len(batch), L)
    is_masked = torch.zeros(s.copies, len(batch), L, dtype=torch.bool)
    for row, c in enumerate(batch):
        rng = Random(f"masks {s.seed} {update.round} {update.number} {c.index}")
        x = torch.tensor(c.prompt + c.tokens + [model.eos_id] * (L - len(c.tokens)))
        masks = spg.block_masks(rng, len(c.tokens), s.copies, s.block_length, s.light_masking)
        for copy, mask in enumerate(masks):
            in_prompt = [rng.random() < s.light_masking for _ in c.prompt]
            is_hidden = torch.tensor(in_prompt + mask + [True] * (L - len(mask)))
            logits = model(x.masked_fill(is_hidden, model.mask_id)[None])[0]
            logp[copy, row] = logits.log_softmax(-1)[range(len(x)), x][-L:]
            is_masked[copy, row] = is_hidden[-L:]

    is_valid = torch.tensor([[i < len(c.tokens) for i in range(L)] for c in batch])
    advantages = torch.tensor([c.advantage for c in batch])
    return spg.sandwich_loss(logp, is_masked, is_valid, advantages, s.beta, s.omega), {}


@pytest.mark.parametrize("batch_tokens", [1, 80, 10_000])
@pytest.mark.parametrize("recompute_above", [0, 10_000])
def test_the_gradient_is_the_plain_one_for_any_batch_size(llada, batch_tokens, recompute_above):
    plain = make_trainer(llada, loss=plain_loss, max_grad_norm=1e9)
    ours = make_trainer(llada, batch_tokens=batch_tokens, max_grad_norm=1e9)
    ours.model.recompute_above = recompute_above
    calls = count_rows(ours.model)
    for trainer in (plain, ours):
        trainer.update(mixed_batch(), 3, 1, lr=0)
    assert gradient(plain).norm() > 0.01
    torch.testing.assert_close(gradient(ours), gradient(plain), atol=1e-6, rtol=1e-4)
    assert sum(rows for rows, _ in calls) == 2 * 4  # two copies, where the advantage is not 0


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_hold_every_row_once_within_the_budget_and_by_length(seed):
    lengths = Random(seed).choices(range(1, 120), k=40)
    batch = [spg.Completion([0] * length, [], 0.0, i) for i, length in enumerate(lengths)]
    parts = spg.cut_to_fit(batch, L=5, most_tokens=100)
    assert sorted(c.index for part in parts for c in part) == list(range(40))
    assert [len(c.prompt) for part in parts for c in part] == sorted(lengths, reverse=True)
    for part in parts:
        assert len(part) == 1 or len(part) * max(len(c.prompt) + 5 for c in part) <= 100


def test_evaluation_is_greedy_keeps_its_order_and_never_uses_the_cache(llada):
    problems = LETTERS.load("", "", False).test
    trainer = make_trainer(llada, rollout_tokens=30, cache=True)
    _, answers = trainer.evaluate(problems, "test")
    for problem, answer in zip(problems, answers, strict=True):
        prompt = spg.encode_prompt(trainer.tokenizer, problem["question"])
        wanted = plain_generate(trainer.model, prompt, 8, 4, 4)
        assert answer["completion"] == trainer.tokenizer.decode(wanted)

    trainer.settings = replace(trainer.settings, rollout_tokens=10_000)
    assert trainer.evaluate(problems, "test")[1] == answers


def test_the_cache_reuses_what_lies_outside_the_block(llada):
    model, _ = spg.load_llada(llada)
    ids = torch.arange(12)[None]
    at = (torch.tensor([0, 0]), torch.tensor([8, 11]))
    cached = model.with_cache(slice(8, 12))
    first = cached(ids, None, at)

    ids[:, :8] = 0  # The second step takes these from the cache, so it cannot notice.
    torch.testing.assert_close(cached(ids, None, at), first)
    assert not torch.allclose(model(ids, None, at), first, atol=1e-3)


def test_attention_gets_a_mask_only_where_there_is_padding(llada, monkeypatch):
    has_mask = []
    attend = torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, v, attn_mask):
        has_mask.append(attn_mask is not None)
        return attend(q, k, v, attn_mask)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    trainer = make_trainer(llada, cache=True)
    assert trainer.run_round([{"question": "ab"}, {"question": "cd"}], 1)["grad_norm"] > 0
    assert not any(has_mask)

    ids = torch.arange(6)[None]
    torch.testing.assert_close(trainer.model(ids, ids > 0)[:, 1:], trainer.model(ids[:, 1:]))
    assert any(has_mask)
