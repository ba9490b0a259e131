"""Adapters, both ways between this project and the real `peft` package."""

import json
import shutil

import pytest
import torch
from helpers import LETTERS, ROOT, best_at_validation, lines, run, start
from safetensors.torch import load_file

import spg

IDS = torch.arange(20)[None]


def as_the_original(llada):
    """PEFT names a layer by its path, which in the original code begins with model.transformer."""
    outer = torch.nn.ModuleDict(
        {"model": torch.nn.ModuleDict({"transformer": spg.load_llada(llada)[0]})}
    )
    return outer, outer.model.transformer


def ours(llada, folder):
    spg.load_adapter(model := spg.load_llada(llada)[0], folder)
    return model


@pytest.fixture(scope="module")
def trained(llada, tmp_path_factory):
    run("--model", llada, "--out", folder := tmp_path_factory.mktemp("trained"))
    return folder


def test_a_new_process_gives_the_same_answers(llada, trained, tmp_path):
    flags = ["--model", llada, "--eval-only"]
    process = start(
        ROOT / "tests/helpers.py",
        *flags,
        "--adapter",
        trained / "adapter",
        "--out",
        tmp_path / "with",
    )
    run(*flags, "--out", tmp_path / "without")
    assert process.wait(120) == 0
    wanted, found, base = (
        lines(out / "generations.jsonl")
        for out in (trained, tmp_path / "with", tmp_path / "without")
    )
    assert found == wanted != base
    assert "before" not in json.loads((tmp_path / "with/summary.json").read_text())


def test_the_adapter_is_the_best_on_validation_not_the_last(llada, tmp_path, capsys):
    task = best_at_validation(1)
    assert run("--model", llada, "--out", tmp_path / "long", task=task)["best_round"] == 2
    assert "weights of round 2" in capsys.readouterr().out
    run("--model", llada, "--rounds", 2, "--out", tmp_path / "short")
    long, short = (
        [(out / "adapter/adapter_model.safetensors").read_bytes()]
        + [row["completion"] for row in lines(out / "generations.jsonl")]
        for out in (tmp_path / "long", tmp_path / "short")
    )
    assert long == short


def test_peft_loads_ours(llada, trained):
    peft, (outer, network) = pytest.importorskip("peft"), as_the_original(llada)
    base = network(IDS)
    peft.PeftModel.from_pretrained(outer, trained / "adapter")
    torch.testing.assert_close(network(IDS), ours(llada, trained / "adapter")(IDS))
    assert not torch.allclose(network(IDS), base, atol=1e-2)


@pytest.mark.parametrize(
    "targets",
    [
        ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "gate_proj"],
        ["ff_out"],
        r".*\.1\.attn_out",
    ],
)
def test_we_load_and_train_peft_s(llada, tmp_path, targets):
    peft, (outer, network) = pytest.importorskip("peft"), as_the_original(llada)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(outer, config).save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(ours(llada, tmp_path / "theirs")(IDS), network(IDS))
    run("--model", llada, "--adapter", tmp_path / "theirs", "--lr", 1e-4, "--out", tmp_path / "run")
    before, after = (
        load_file(tmp_path / name / "adapter_model.safetensors")
        for name in ("theirs", "run/adapter")
    )
    assert before.keys() == after.keys() and all(
        0 < (after[k] - before[k]).abs().max() < 0.01 for k in before
    )


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"r": 5}, "lora_A.weight is"),
        ({"target_modules": ["q_proj"]}, "should be absent"),
        (
            {"target_modules": ["q_proj", "k_proj", "v_proj", "up_proj", "attn_out"]},
            "attn_out.lora_A.weight is absent",
        ),
        ({"use_dora": True}, "use_dora"),
        ({"use_rslora": True}, "use_rslora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"target_modules": ["query"]}, "match no linear layer"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes its base"),
        ({"init_lora_weights": "olora"}, "changes its base"),
        ({"init_lora_weights": "a later invention"}, "changes its base"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(llada, trained, tmp_path, change, cause):
    path = shutil.copytree(trained / "adapter", tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SystemExit, match=f"^error: (--|the )adapter.*{cause}"):
        run("--model", llada, "--adapter", path.parent, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_no_run_writes_an_adapter_that_peft_would_find_empty(llada, tmp_path):
    wrapper, _ = as_the_original(llada)
    spg.add_lora(wrapper, 4, 8)
    with pytest.raises(spg.InputError, match="add_lora is for spg.Network"):
        spg.fit(LETTERS, wrapper, spg.TinyTokenizer(), out=tmp_path)


def test_a_folder_that_is_no_whole_model_says_what_to_do(llada, trained, tmp_path):
    bare = shutil.copytree(llada, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    advice = {trained / "adapter": "give it as --adapter", trained: "--from-run", bare: "copy the"}
    for folder, words in advice.items():
        with pytest.raises(SystemExit, match=f"^error: --model {folder} .*{words}.*$"):
            run("--model", folder, "--out", tmp_path / "run")
