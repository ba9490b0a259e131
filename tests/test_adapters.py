"""Adapters, both ways between this project and the real `peft` package."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import LETTERS, best_at_validation, refused, run, stored, texts, trainable
from safetensors.torch import load_file, save_file

import spg
from experiments import evaluate
from spg_support import adapters, origins

pytestmark = pytest.mark.usefixtures("here")
IDS = torch.arange(20)[None]


def as_the_original(llada):
    """PEFT names a layer by its path, which in the original code begins with model.transformer."""
    network, _ = spg.load_llada(llada)
    return torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"transformer": network})}), network


def ours(llada, folder):
    origin = origins.of_adapter(folder)
    model, _ = spg.make_model(spg.Settings(model=str(llada)), origin.state, "cpu")
    origin.copy_into(model)
    return model


@pytest.fixture(scope="module")
def trained(llada, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run("--model", llada, "--out", folder, task=best_at_validation(1))
    return folder


def copy_adapter(trained, **changes):
    path = Path(shutil.copytree(trained / "adapter", "adapter"), "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_adapter_has_the_best_weights_and_gives_the_run_s_answers(llada, trained):
    adapter = trainable(ours(llada, trained / "adapter"))
    assert adapter == stored(trained, "best") != stored(trained, "now")

    run("--model", llada, "--eval-only", "--adapter", trained / "adapter", "--out", "with")
    run("--model", llada, "--eval-only", "--out", "without")
    wanted = texts(trained / "generations.jsonl")
    assert texts("with/generations.jsonl") == wanted != texts("without/generations.jsonl")


def test_the_last_weights_can_be_had_as_an_adapter(llada, trained):
    run("--from-run", trained, "--last", "--eval-only", "--out", "last")
    assert trainable(ours(llada, "last/adapter")) == stored(trained, "now")


def test_the_adapter_is_written_only_when_the_best_round_changes(llada, monkeypatch):
    written = []
    monkeypatch.setattr(adapters, "save", lambda _, state, *__: written.append(state.best_round))
    run("--model", llada, "--eval-every", 1, "--save-every", 1, task=best_at_validation(2))
    assert written in ([0, 2], [1, 2])


def test_peft_loads_ours(llada, trained):
    peft = pytest.importorskip("peft")
    outer, network = as_the_original(llada)
    base = network(IDS)
    loaded = peft.PeftModel.from_pretrained(outer, trained / "adapter", torch_device="cpu")
    assert loaded.peft_config["default"].base_model_name_or_path == str(llada)
    torch.testing.assert_close(network(IDS), ours(llada, trained / "adapter")(IDS))
    assert not torch.allclose(network(IDS), base, atol=1e-2)


@pytest.mark.parametrize(
    "targets",
    [["q_proj", "k_proj", "o_proj", "up_proj", "gate_proj"], ["ff_out"], r".*\.1\.attn_out"],
)
def test_we_load_and_train_peft_s(llada, targets):
    peft = pytest.importorskip("peft")
    outer, network = as_the_original(llada)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(outer, config).save_pretrained("theirs")
    torch.testing.assert_close(ours(llada, "theirs")(IDS), network(IDS))

    flags = ["--model", llada, "--adapter", "theirs", "--lr", 1e-4, "--out", "run"]
    run(*flags, task=best_at_validation(2))
    before = load_file("theirs/adapter_model.safetensors")
    after = load_file("run/adapter/adapter_model.safetensors")
    assert before.keys() == after.keys()
    assert all(0 < (after[name] - before[name]).abs().max() < 0.01 for name in before)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"r": 5}, "lora_A.weight"),
        ({"target_modules": ["q_proj"]}, "absent"),
        ({"target_modules": [*spg.TARGETS, "attn_out"]}, "attn_out.lora_A.weight"),
        ({"target_modules": ["query"]}, "query"),
        ({"use_dora": True}, "use_dora"),
        ({"use_rslora": True}, "use_rslora"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"init_lora_weights": "a later invention"}, "init_lora_weights"),
        ({"use_a_later_invention": True}, "use_a_later_invention"),
    ],
)
def test_an_adapter_that_we_would_load_wrongly_is_refused(llada, trained, change, cause):
    copy_adapter(trained, **change)
    with refused(cause):
        run("--model", llada, "--adapter", "adapter", "--out", "run")
    assert not os.path.exists("run")


WAYS_IN = {
    "flags": lambda: run("--adapter", "adapter"),
    "settings": lambda: spg.train(LETTERS, settings=spg.Settings(adapter="adapter")),
    "evaluate": lambda: evaluate.main(["--task=countdown", "--adapter=adapter", "--eval-data="]),
}


@pytest.mark.parametrize("way", WAYS_IN)
@pytest.mark.parametrize(
    "named, loaded", [("GSAI-ML/LLaDA-1.5",) * 2, ("adapter",) * 2, (None, spg.LLADA)]
)
def test_an_adapter_s_base_is_the_default_model(trained, monkeypatch, way, named, loaded):
    def load_llada(name, *_):
        raise ValueError(f"we would load {name}.")

    monkeypatch.setattr(spg, "load_llada", load_llada)
    copy_adapter(trained, base_model_name_or_path=named)
    with refused(f"we would load {loaded}\\."):
        WAYS_IN[way]()


@pytest.mark.parametrize("named", ["/their/llada", "../llada", "llada", "a/b/c", r"C:\llada"])
def test_a_base_that_is_not_here_has_to_be_given(llada, trained, named):
    copy_adapter(trained, base_model_name_or_path=named)
    for way in WAYS_IN.values():
        with refused(f"{re.escape(repr(named))}.*--model"):
            way()
    assert run("--adapter", "adapter", "--model", llada, "--eval-only")["after"]


def test_the_named_base_beats_the_task_s_and_outlasts_the_adapter(llada, trained):
    copy_adapter(trained)
    task = replace(LETTERS, defaults=LETTERS.defaults | {"model": "another/base"})
    settings = spg.fit(task, adapter="adapter", rounds=1, out="a")["settings"]
    assert settings["model"] == str(llada)

    shutil.rmtree("adapter")
    again = spg.Settings(**settings | {"model": "", "resume": True})
    assert spg.train(task, settings=again)["settings"]["model"] == str(llada)


@pytest.mark.parametrize("flag", ["--from-run", "--adapter", "--resume"])
def test_a_base_may_move_but_not_change(llada, trained, flag):
    shutil.copytree(trained, "a")
    shutil.copytree(llada, "moved")
    shutil.copytree(llada, "tuned")
    weights = load_file(llada / "model.safetensors")
    weights["model.transformer.blocks.1.ff_out.weight"] *= 1.1
    save_file(weights, "tuned/model.safetensors")

    source = {"--from-run": ["a"], "--adapter": ["a/adapter"], "--resume": ["--out", "a"]}[flag]
    with refused("base"):
        run("--model", "tuned", flag, *source)
    assert run("--model", "moved", flag, *source)["after"]


def test_a_base_has_one_fingerprint_in_every_dtype_and_on_every_device(llada, device):
    on_cpu, _ = spg.load_llada(llada)
    in_bf16, _ = spg.load_llada(llada, device, torch.bfloat16)
    assert origins.fingerprint(on_cpu) == origins.fingerprint(in_bf16)


@pytest.mark.parametrize("source", ["adapter", "from_run"])
def test_a_program_s_own_model_must_have_the_stored_alpha(llada, trained, source):
    def tested(alpha):
        model, tokenizer = spg.load_llada(llada)
        spg.add_lora(model, 4, alpha)
        where = {source: trained / "adapter" if source == "adapter" else trained}
        spg.fit(LETTERS, model, tokenizer, eval_only=True, **where)
        return trainable(model)

    assert tested(alpha=64) == stored(trained, "best")
    with pytest.raises(ValueError, match="alpha"):
        tested(alpha=8)


@pytest.mark.parametrize("flag", ["--lora-rank", "--lora-alpha"])
def test_an_adapter_keeps_its_shape(llada, trained, flag):
    for source in (["--from-run", trained], ["--adapter", trained / "adapter"]):
        with refused(flag):
            run("--model", llada, *source, flag, 9)
        assert run("--model", llada, *source, "--lora-rank", 4, "--eval-only")["after"]


def test_add_lora_refuses_a_model_whose_adapter_peft_would_find_empty(llada):
    wrapper, _ = as_the_original(llada)
    with pytest.raises(ValueError, match="spg.Network"):
        spg.add_lora(wrapper, 4, 8)
