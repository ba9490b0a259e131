"""Each branch that depends on the GPU, with a stand-in for one, and the batch sizes."""

import json
import os
import re
import shutil
import socket
import sys
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from helpers import ENV, LETTERS, ROOT, gradient, make_trainer, run, start

import spg
from experiments import memory as traces
from experiments.speed import CARDS
from spg_support.model.gpu import GIB, fit_to_gpu
from spg_support.run import launch


@pytest.fixture
def gpu(monkeypatch):
    """Call it to plug in a GPU. Tensors stay on the CPU."""

    def plug_in(gib, has_bf16=True):
        def is_bf16_supported(including_emulation=True):
            return has_bf16 or including_emulation

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "set_device", lambda number: None)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (gib * 2**30, gib * 2**30))
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_bf16_supported)
        monkeypatch.setattr(launch, "load_llada", lambda name, *_: spg.load_llada(name))
        # With CUDA available, the optimiser asks whether a CUDA graph is being captured.
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        if hasattr(torch, "accelerator"):  # Newer versions of torch ask through this instead.
            monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)

    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    yield plug_in
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def settings(*flags):
    return spg.parse_flags(argv=list(flags))[1]


def test_the_default_model_depends_on_the_machine(monkeypatch, gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert settings().tiny and not settings("--model", "x").tiny
    gpu(24)
    assert not settings().tiny and settings("--tiny").tiny


def test_a_gpu_on_which_cuda_cannot_start_leads_to_the_tiny_model(gpu, monkeypatch):
    def busy(device):
        raise RuntimeError("CUDA error: out of memory\nCompile with ...")

    gpu(80)
    monkeypatch.setattr(torch.cuda, "mem_get_info", busy)
    assert settings().tiny
    assert launch.what_about_llada().endswith("(CUDA error: out of memory).")


UNFIT = [(16, True, "needs over 19 GiB, but the GPU has 16.0"), (32, False, "needs bf16")]


@pytest.mark.parametrize("gib, has_bf16, reason", UNFIT)
def test_an_unfit_gpu_leads_to_the_tiny_model(gpu, gib, has_bf16, reason, tmp_path, capsys):
    gpu(gib, has_bf16)
    summary = run("--rounds", 1, "--out", tmp_path)
    assert summary["settings"]["tiny"] and summary["device"] == "cpu"
    assert f"Using the tiny model. LLaDA-8B {reason}" in capsys.readouterr().out


@pytest.mark.parametrize("gib, has_bf16, reason", UNFIT)
def test_with_a_model_it_is_refused_before_any_download(
    gpu, gib, has_bf16, reason, tmp_path, monkeypatch
):
    gpu(gib, has_bf16)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("model"))
    task = replace(LETTERS, load=lambda *_: pytest.fail("data"))
    with pytest.raises(SystemExit, match=f"^error: --model GSAI-ML/LLaDA-1.5 {reason}.*--tiny$"):
        run("--model", "GSAI-ML/LLaDA-1.5", "--out", tmp_path / "run", task=task)
    assert not list(tmp_path.iterdir())


def test_a_small_model_runs_on_a_small_gpu_without_cudnn(gpu, llada, tmp_path):
    gpu(8)
    torch.backends.cuda.enable_cudnn_sdp(True)
    used = run("--model", llada, "--rollout-tokens", 99, "--out", tmp_path)["settings"]
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert used["rollout_tokens"] == 99 and used["batch_tokens"] > 100_000

    # What was left to the GPU is chosen anew for the next one.
    gpu(5)
    again = run("--out", tmp_path, "--resume")["settings"]
    assert again["rollout_tokens"] == 99 and again["batch_tokens"] < used["batch_tokens"]


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(
    "script, cuda, hidden, cause",
    [
        ("echo 'RTX 4090, 470.1'", None, None, "built without CUDA"),
        ("echo 'RTX 4090, 470.1'", "13.0", None, "driver is too old for this torch's CUDA 13.0"),
        ("echo 'RTX 4090, 470.1'", "13.0", "", "CUDA_VISIBLE_DEVICES='' hides it"),
        ("echo 'No devices were found'; exit 6", "13.0", None, None),
        (None, "13.0", None, None),
    ],
)
def test_a_gpu_that_torch_cannot_use(tmp_path, monkeypatch, capsys, script, cuda, hidden, cause):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if hidden is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)

    run("--rounds", 1, "--out", tmp_path / "run")
    said = capsys.readouterr().out
    if cause:
        assert said.startswith("====") and "RTX 4090, 470.1" in said and cause in said
    else:
        assert "WARNING" not in said


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.skipif(torch.cuda.is_available(), reason="this torch can use its GPU")
@pytest.mark.parametrize(
    "flags, hidden, status",
    [([], None, 1), (["--model", "x"], "0,1", 1), (["--tiny"], None, 0), ([], "", 0)],
)
def test_ranks_use_the_cpu_only_when_asked_to(tmp_path, monkeypatch, flags, hidden, status):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'H100, 470.1'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setitem(ENV, "PATH", str(tmp_path))
    if hidden is not None:
        monkeypatch.setitem(ENV, "CUDA_VISIBLE_DEVICES", hidden)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={port}", "--local-addr=127.0.0.1"]
    process = start(*torchrun, ROOT / "tests/helpers.py", "--rounds", 1, *flags, cwd=tmp_path)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == status, errors
    assert ("add --tiny or set CUDA_VISIBLE_DEVICES=" in errors) == (status == 1)


def test_attention_gets_a_mask_only_where_there_is_padding(llada, monkeypatch):
    has_mask, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, v, attn_mask):
        has_mask.append(attn_mask is not None)
        return attend(q, k, v, attn_mask)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    trainer = make_trainer(llada, cache=True)
    assert trainer.run_round([{"question": "ab"}, {"question": "cd"}], 1)["grad_norm"] > 0
    assert set(has_mask) == {False}

    # The same tensor, edited, must not get the answer that it got before.
    ids, is_real = torch.arange(6)[None], torch.ones(1, 6, dtype=torch.bool)
    trainer.model(ids, is_real)
    is_real[0, 0] = False
    torch.testing.assert_close(trainer.model(ids, is_real)[:, 1:], trainer.model(ids[:, 1:]))
    assert True in has_mask


@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: bytes(sys.maxsize // 2),
        lambda: (_ for _ in ()).throw(torch.OutOfMemoryError()),
    ],
)
def test_running_out_of_memory_names_the_flags(tmp_path, fail):
    with pytest.raises(SystemExit, match="^error: out of memory; lower --batch-tokens 8192 or"):
        run("--tiny", "--out", tmp_path, loss=lambda *_: fail())


def test_any_other_runtime_error_keeps_its_traceback(tmp_path):
    with pytest.raises(RuntimeError, match="size"):
        run("--tiny", "--out", tmp_path, loss=lambda *_: torch.ones(2) + torch.ones(3))


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("asked_for, used", [("", 1), ("2", 2)])
def test_a_tiny_run_begins_on_one_thread_unless_told(
    two_threads, monkeypatch, tmp_path, asked_for, used
):
    monkeypatch.setenv("OMP_NUM_THREADS", asked_for)
    counts = set()

    def reward(problem, text):
        counts.add(torch.get_num_threads())
        return 0

    task = replace(LETTERS, reward=reward)
    run("--tiny", "--warm-steps", 0, "--eval-only", "--out", tmp_path, task=task)
    assert counts == {used}
    assert torch.get_num_threads() == 2


# ---- Prompts for models that are not chat models ----


@pytest.mark.parametrize(
    "template, said",
    [(None, "Warning: .* no chat template"), ("<|start_header_id|>user", "is a base model")],
)
def test_a_model_without_chat_tokens_gets_bos_and_plain_text(
    llada, tmp_path, capsys, template, said
):
    folder = shutil.copytree(llada, tmp_path / "model")
    config = {"chat_template": template, "bos_token": "<|mdm_mask|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert make_trainer(folder).encode("ab") == [257, 64, 65]
    assert re.search(said, capsys.readouterr().out)

    assert make_trainer(llada).encode("ab") == [64, 65, 258]
    assert not capsys.readouterr().out


def test_a_tuned_base_model_keeps_its_template_when_told_and_its_run_remembers(
    llada, tmp_path, capsys
):
    folder = shutil.copytree(llada, tmp_path / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "<|a|>"}))
    spg.load_llada(folder)
    assert "add --keep-template" in capsys.readouterr().out

    run("--model", folder, "--keep-template", "--rounds", 1, "--out", tmp_path / "run")
    tokenizer = spg.load(tmp_path / "run")[1]
    assert tokenizer.decode(spg.encode_prompt(tokenizer, "b")) == "<|a|>"


# ---- Batch sizes ----


def test_only_a_pass_that_would_not_fit_is_recomputed(llada):
    def passes_through_a_layer(free_bytes, **changes):
        trainer, calls = make_trainer(llada, batch_tokens=0, **changes), []
        trainer.model.recompute = True
        fit_to_gpu(trainer.model, trainer.settings, free_bytes)
        trainer.model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
        trainer.update([spg.Completion([1, 2], [3, 4, 5], 1.0, 0)], 1, 0, lr=0)
        return len(calls), gradient(trainer)

    roomy, cramped = passes_through_a_layer(2 * GIB), passes_through_a_layer(0)
    assert (roomy[0], cramped[0]) == (1, 2)
    assert passes_through_a_layer(2 * GIB, recompute=True)[0] == 2
    torch.testing.assert_close(roomy[1], cramped[1])


@pytest.mark.parametrize(
    "card, prompt, is_recomputed", [(24, 200, True), (40, 20, False), (80, 1200, False)]
)
def test_the_chosen_batches_fit_llada_at_its_real_size(card, prompt, is_recomputed):
    found = traces.trace_card(card, prompt)
    assert found.is_recomputed == is_recomputed
    assert 17.4 < found.rollout_gib < CARDS[card] - 2
    floor = 0.54 if torch.__version__.startswith("2.5.") else 0.55  # That version keeps less.
    assert floor * CARDS[card] < found.update_gib < CARDS[card] - 2
