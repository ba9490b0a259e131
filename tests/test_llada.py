"""The network, its loader and its sampler, against LLaDA's own code and transformers' Llama."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from helpers import CONFIG, gradient, make_trainer
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

import spg
from tasks import InputError


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "reference/llada-mini-expected.json").read_text())


@pytest.fixture
def mini(shared, device):
    return spg.load_llada(shared / "reference/llada-mini", device=device)[0]


def test_logits_match_the_original(mini, expected, device):
    for case in expected["logits"]:
        logits = mini(torch.tensor([case["input_ids"]], device=device))[0, case["positions"]]
        torch.testing.assert_close(
            logits.cpu(), torch.tensor(case["logits"]), atol=expected["atol"], rtol=0
        )
    case = expected["padded"]
    ids, is_real = (
        torch.tensor(case[key], device=device) for key in ("input_ids", "attention_mask")
    )
    logits = mini(ids, is_real.bool())[:, case["positions"]]
    torch.testing.assert_close(
        logits.cpu(), torch.tensor(case["logits"]), atol=expected["atol"], rtol=0
    )


def test_generations_match_the_original_alone_and_padded(mini, expected):
    prompts = [chat["input_ids"] for chat in expected["chat"]]
    cases = expected["generations"] + [
        case for case in expected["cached_generations"] if case["cache"] == "dual"
    ]
    assert len(cases) == 7 + 2
    for case in cases:
        sampler = case["gen_length"], case["steps"], case["block_length"], 0, "cache" in case
        assert spg.generate(mini, prompts, *sampler).tolist() == case["output_ids"]
        assert [spg.generate(mini, [prompt], *sampler)[0].tolist() for prompt in prompts] == case[
            "output_ids"
        ]


def test_prompts_match_the_original(shared, expected):
    trainer = make_trainer(shared / "reference/llada-mini")
    for chat in expected["chat"]:
        assert trainer.encode(chat["messages"][0]["content"]) == chat["input_ids"]


def test_the_real_config_gives_the_real_tensors(shared):
    folder = shared / "reference/llada-8b"
    with torch.device("meta"):
        model = spg.Network(json.loads((folder / "config.json").read_text())).requires_grad_(False)
        names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert {f"model.transformer.{name}" for name in model.state_dict()} == set(names)
        assert sum(p.numel() for p in model.parameters()) == 8_015_581_184
        spg.add_lora(model, 128, 64)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 167_772_160


def test_the_network_is_a_llama_that_looks_both_ways():
    torch.manual_seed(0)
    sizes = dict(
        vocab_size=264,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    llama = LlamaForCausalLM(
        LlamaConfig(**sizes, rms_norm_eps=1e-5, rope_theta=500000.0, attn_implementation="eager")
    )
    names = {
        "model.embed_tokens": "wte",
        "model.norm": "ln_f",
        "lm_head": "ff_out",
        "model.layers": "blocks",
    }
    names |= {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ff_norm",
        "self_attn.": "",
        "mlp.": "",
    }
    names |= {"o_proj": "attn_out", "gate_proj": "ff_proj", "down_proj": "ff_out"}
    weights, model = {}, spg.Network(CONFIG)
    for name, p in llama.named_parameters():
        for theirs, ours in names.items():
            name = name.replace(theirs, ours)
        weights[name] = torch.nn.init.normal_(p, std=0.4).data
    model.load_state_dict(weights)
    ids = torch.randint(264, (2, 40))
    wanted = llama(
        ids, attention_mask=torch.zeros(2, 1, 40, 40)
    ).logits  # An explicit mask that hides nothing.
    torch.testing.assert_close(model(ids), wanted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(wanted, llama(ids).logits, atol=0.01)


def test_bf16_stays_close_at_far_positions_and_trains_in_float32(llada, device):
    ids = torch.randint(256, (1, 1500), device=device)
    exact, rough = (
        spg.load_llada(llada, device, dtype)[0](ids) for dtype in (torch.float32, torch.bfloat16)
    )
    assert rough.dtype == torch.bfloat16 and (exact - rough).abs().max() < 0.05
    trainer = make_trainer(llada, device=device, dtype=torch.bfloat16, cache=True, lr=3e-6)
    trainer.model.recompute = True
    before = [p.clone() for p in trainer.weights.values()]
    assert trainer.run_round([{"question": "a"}, {"question": "bcd"}], 1)["grad_norm"] > 0
    assert gradient(trainer).dtype == torch.float32
    assert all((p != old).float().mean() > 0.9 for p, old in zip(trainer.weights.values(), before))


HEAD = "model.transformer.ff_out.weight"


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda config, tensors: tensors.pop(HEAD), "ff_out.weight is absent"),
        (
            lambda config, tensors: tensors.update(extra=torch.ones(1)),
            "extra is .* should be absent",
        ),
        (
            lambda config, tensors: tensors.update({HEAD: torch.ones(3, 32)}),
            r"ff_out.weight is .*\[3, 32\]",
        ),
        (
            lambda config, tensors: config.update(model_type="bert"),
            "model_type is bert; examples/masked_lm.py",
        ),
        (lambda config, tensors: config.update(alibi=True), "alibi is True"),
        (lambda config, tensors: config.pop("d_model"), "d_model"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(llada, tmp_path, damage, cause):
    folder = shutil.copytree(llada, tmp_path / "model")
    config, tensors = dict(CONFIG), load_file(llada / "model.safetensors")
    damage(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=f"^--model .*{cause}"):
        spg.load_llada(folder)


def test_a_damaged_shard_is_named(llada, tmp_path):
    folder = shutil.copytree(llada, tmp_path / "model")
    (folder / "two.safetensors").write_bytes(b"cut short")
    shards = {"a": "model.safetensors", "b": "two.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(InputError, match="its file two.safetensors cannot be loaded"):
        spg.load_llada(folder)


def test_a_small_gpu_is_told_before_the_weights_are_downloaded(tmp_path, monkeypatch):
    big = CONFIG | dict(d_model=4096, n_layers=32, mlp_hidden_size=12288, embedding_size=126464)
    (tmp_path / "config.json").write_text(json.dumps(big))
    fetched = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, **only: fetched.append(only) or tmp_path
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (15 * 2**30, 16 * 2**30))
    with pytest.raises(InputError, match="needs over 19 GiB, but the GPU has 15"):
        spg.load_llada("some/llada", "cuda", torch.bfloat16)
    assert fetched == [{"allow_patterns": ["*.json", "*.jinja"]}]
