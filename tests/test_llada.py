"""The network, its loader and its sampler, against LLaDA's own code and transformers' Llama."""

import json
import shutil

import pytest
import torch
from helpers import CONFIG, gradient, make_trainer, refused, run
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

import spg
from tasks import TASKS, worked_example


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "reference/llada-mini-expected.json").read_text())


@pytest.fixture
def mini(shared, device):
    return spg.load_llada(shared / "reference/llada-mini", device=device)[0]


def test_logits_match_the_original(mini, expected, device):
    def assert_matches(logits, case):
        wanted = torch.tensor(case["logits"], device=device)
        torch.testing.assert_close(logits, wanted, atol=expected["atol"], rtol=0)

    for case in expected["logits"]:
        ids = torch.tensor([case["input_ids"]], device=device)
        assert_matches(mini(ids)[0, case["positions"]], case)

    case = expected["padded"]
    ids = torch.tensor(case["input_ids"], device=device)
    is_real = torch.tensor(case["attention_mask"], device=device).bool()
    assert_matches(mini(ids, is_real)[:, case["positions"]], case)


def test_generations_match_the_original_alone_and_padded(mini, expected):
    prompts = [chat["input_ids"] for chat in expected["chat"]]
    cached = [case for case in expected["cached_generations"] if case["cache"] == "dual"]
    assert (len(expected["generations"]), len(cached)) == (7, 2)
    for case in expected["generations"] + cached:
        sampler = case["gen_length"], case["steps"], case["block_length"], 0, "cache" in case
        together = spg.generate(mini, prompts, *sampler).tolist()
        alone = [spg.generate(mini, [prompt], *sampler)[0].tolist() for prompt in prompts]
        assert together == alone == case["output_ids"]


def test_prompts_match_the_original(shared, expected):
    _, tokenizer = spg.load_llada(shared / "reference/llada-mini")
    for chat in expected["chat"]:
        assert spg.encode_prompt(tokenizer, chat["messages"][0]["content"]) == chat["input_ids"]


@pytest.fixture(scope="module")
def real_tokenizer(shared):
    return spg.load_tokenizer(shared / "reference/llada-tokenizer", keep_template=False)


def test_the_real_tokenizer_gives_a_prompt_its_published_ids(real_tokenizer):
    question = (
        "Lily can run 12 kilometers per hour for 4 hours. After that, she runs 6 kilometers per"
        " hour. How many kilometers can she run in 8 hours?"
    )
    published = """
        126080 126346 3840 126347 198 198 86059 560 2001 220 16 17 44137 854 6984 352 220 19 3871 13
        4474 378 11 1285 9660 220 21 44137 854 6984 13 2071 1494 44137 560 1285 2001 296 220 23 3871
        30 126348 126346 598 10450 126347 198 198
    """
    assert spg.encode_prompt(real_tokenizer, question) == list(map(int, published.split()))


def test_a_worked_sudoku_fits_in_a_completion(shared, real_tokenizer):
    data = TASKS["sudoku"].load("", str(shared / "data/test_sudoku_split_new.csv"), True)
    longest = {}  # by the number of blanks
    for problem in data.train[::20] + data.test:
        reply = "".join(worked_example(problem).partition("<reasoning>")[1:]).rstrip()
        ids = real_tokenizer.encode(f"{reply}<|eot_id|><|endoftext|>", add_special_tokens=False)
        blanks = problem["puzzle"].count("0")
        longest[blanks] = max(len(ids), longest.get(blanks, 0))
        assert ids[-2:] == [126348, 126081]
    assert sorted(longest) == [7, 8, 9, 10, 11, 12] and max(longest.values()) <= 256


@pytest.mark.parametrize("token", ["<|mdm_mask|>", "<|endoftext|>", "<|eot_id|>"])
def test_a_question_that_spells_a_special_token_stays_text(llada, token):
    _, tokenizer = spg.load_llada(llada)
    question = f"What is {token}{token} or <{token}?"
    *ids, end_of_turn = spg.encode_prompt(tokenizer, question)
    assert max(ids) < 256 and tokenizer.decode(ids) == question and end_of_turn == 258


@pytest.mark.parametrize("template", [None, "<|start_header_id|>user"])
def test_a_base_model_gets_bos_and_plain_text(llada, tmp_path, capsys, template):
    folder = shutil.copytree(llada, tmp_path / "model")
    config = {"chat_template": template, "bos_token": "<|mdm_mask|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    # A model that has chat tokens but no template has lost it.
    if template is None:
        with pytest.raises(ValueError, match="template"):
            spg.load_llada(folder)
        path = folder / "tokenizer.json"
        path.write_text(path.read_text().replace("eot_id", "spare"))

    _, tokenizer = spg.load_llada(folder)
    assert spg.encode_prompt(tokenizer, "ab") == [257, 64, 65]
    assert "--keep-template" in capsys.readouterr().out


def test_a_tuned_base_model_keeps_its_template_when_told_and_its_run_remembers(llada, here):
    folder = shutil.copytree(llada, here / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "<|a|>"}))
    run("--model", folder, "--keep-template", "--rounds", 1, "--out", "a")
    _, tokenizer = spg.load("a")
    assert tokenizer.decode(spg.encode_prompt(tokenizer, "b")) == "<|a|>"


@pytest.mark.parametrize("tokens, length, text", [([256, 65], 2, "a"), ([258, 65, 256], 4, "a")])
def test_text_after_the_end_is_never_graded(llada, tokens, length, text):
    _, tokenizer = spg.load_llada(llada)
    valid = spg.valid_tokens([64, *tokens], eos_id=256)
    assert len(valid) == length and spg.decode_completion(tokenizer, valid, 256) == text


def test_the_real_config_gives_the_real_tensors(shared):
    folder = shared / "reference/llada-8b"
    with torch.device("meta"):
        model = spg.Network(json.loads((folder / "config.json").read_text())).requires_grad_(False)
        names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert {f"model.transformer.{name}" for name in model.state_dict()} == set(names)
        assert sum(p.numel() for p in model.parameters()) == 8_015_581_184
        spg.add_lora(model, 128, 64)
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 167_772_160


OUR_NAMES = {
    "model.embed_tokens": "wte",
    "model.norm": "ln_f",
    "lm_head": "ff_out",
    "model.layers": "blocks",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "self_attn.": "",
    "mlp.": "",
    "o_proj": "attn_out",
    "gate_proj": "ff_proj",
    "down_proj": "ff_out",
}


def test_the_network_is_a_llama_that_looks_both_ways():
    torch.manual_seed(0)
    config = dict(vocab_size=264, hidden_size=32, intermediate_size=48, num_hidden_layers=2)
    config |= dict(num_attention_heads=4, rms_norm_eps=1e-5, rope_theta=500000.0)
    llama = LlamaForCausalLM(LlamaConfig(**config, attn_implementation="eager"))

    weights = {}
    for name, p in llama.named_parameters():
        for theirs, ours in OUR_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = torch.nn.init.normal_(p, std=0.4).data
    model = spg.Network(CONFIG)
    model.load_state_dict(weights)

    ids = torch.randint(264, (2, 40))
    hides_nothing = torch.zeros(2, 1, 40, 40)
    wanted = llama(ids, attention_mask=hides_nothing).logits
    torch.testing.assert_close(model(ids), wanted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(wanted, llama(ids).logits, atol=0.01)


def test_bf16_stays_close_at_far_positions_and_trains_in_float32(llada, device):
    ids = torch.randint(256, (1, 1500), device=device)
    exact = spg.load_llada(llada, device, torch.float32)[0](ids)
    rough = spg.load_llada(llada, device, torch.bfloat16)[0](ids)
    assert rough.dtype == torch.bfloat16 and (exact - rough).abs().max() < 0.05
    trainer = make_trainer(llada, device=device, dtype=torch.bfloat16, cache=True, lr=3e-6)
    before = [p.clone() for p in trainer.weights.values()]
    assert trainer.run_round([{"question": "a"}, {"question": "bcd"}], 1)["grad_norm"] > 0
    assert gradient(trainer).dtype == torch.float32
    assert all((p != old).float().mean() > 0.9 for p, old in zip(trainer.weights.values(), before))


def test_the_norm_computes_in_float32(device):
    """LLaDA's does. Before torch 2.7, nn.RMSNorm rounded to bf16 on the way."""
    torch.manual_seed(0)
    norm = spg.Layer(4096, 1, 1, eps=1e-5).attn_norm.to(device, torch.bfloat16)
    torch.nn.init.normal_(norm.weight)
    x = (30 * torch.randn(64, 4096)).to(device, torch.bfloat16)
    exact = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-5).sqrt()
    assert (norm(x) != (exact * norm.weight).bfloat16()).float().mean() < 0.001


@pytest.mark.parametrize("temperature", [0, 1])
def test_damaged_weights_are_reported(llada, temperature):
    model, _ = spg.load_llada(llada)
    model.ln_f.weight[0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        spg.generate(model, [[1]], 4, 4, 4, temperature)


HEAD = "model.transformer.ff_out.weight"


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda config, tensors: tensors.pop(HEAD), "ff_out.weight"),
        (lambda config, tensors: tensors.update(extra=torch.ones(1)), "extra"),
        (lambda config, tensors: tensors.update({HEAD: torch.ones(3, 32)}), "ff_out.weight"),
        (lambda config, tensors: config.update(model_type="bert"), "bert"),
        (lambda config, tensors: config.update(alibi=True), "alibi"),
        (lambda config, tensors: config.pop("d_model"), "d_model"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(llada, here, damage, cause):
    folder = shutil.copytree(llada, here / "model")
    config = dict(CONFIG)
    tensors = load_file(llada / "model.safetensors")
    damage(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    with refused(f"--model .*{cause}"):
        run("--model", folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(llada, here, name):
    shutil.copytree(llada, "model", ignore=shutil.ignore_patterns(name))
    with refused(f"--model model .*{name}"):
        run("--model", "model")
