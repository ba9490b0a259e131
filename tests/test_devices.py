"""Each branch that depends on the GPU, with a stand-in for one."""

import json
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from helpers import CONFIG, LETTERS, SMALL, gradient, make_trainer, outcome, refused, run

import spg
from spg_support import checkpoint, gpu, launch, ranks
from spg_support.stored import read_state

pytestmark = pytest.mark.usefixtures("here")
GIB = 2**30
BIG = CONFIG | dict(d_model=4096, n_layers=32, mlp_hidden_size=12288, embedding_size=126464)


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(total, free=None, has_bf16=True):
        stand_ins = {
            "is_available": lambda: True,
            "set_device": lambda number: None,
            "get_device_properties": lambda number: SimpleNamespace(total_memory=total * GIB),
            "mem_get_info": lambda *_: ((free or total) * GIB, total * GIB),
            "is_bf16_supported": lambda including_emulation=True: has_bf16 or including_emulation,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    return plug_in


@pytest.fixture
def hub(llada, here, monkeypatch):
    """A Hub whose one model is at the revision `abc`. Gives the list of what is fetched."""
    fetched = []
    shutil.copytree(llada, here / "abc")

    def snapshot_download(name, **options):
        fetched.append(options)
        return here / "abc"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return fetched


@pytest.mark.parametrize(
    "total, free, has_bf16, is_tiny",
    [(22, 22, True, False), (79, 3, True, False), (20, 20, True, True), (32, 32, False, True)],
)
def test_a_gpu_is_admitted_by_its_total_memory(plug_in, capsys, total, free, has_bf16, is_tiny):
    plug_in(total, free, has_bf16)
    assert spg.parse_flags(argv=[])[1].tiny == is_tiny == ("tiny" in capsys.readouterr().out)
    assert spg.parse_flags(argv=["--tiny"])[1].tiny


def test_without_a_gpu_the_default_is_the_tiny_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert spg.parse_flags(argv=[])[1].tiny and not spg.parse_flags(argv=["--model=x"])[1].tiny


@pytest.mark.parametrize(
    "total, free, has_bf16, cause",
    [(20, 20, True, "too small"), (79, 19.5, True, "busy"), (32, 32, False, "bf16")],
)
def test_an_unfit_gpu_is_refused_before_the_weights_are_fetched(
    plug_in, hub, here, total, free, has_bf16, cause
):
    plug_in(total, free, has_bf16)
    (here / "abc/config.json").write_text(json.dumps(BIG))
    with refused(cause):
        run("--model", "some/llada", "--out", "a")
    assert "safetensors" not in str(hub) and not (here / "a").exists()


def test_a_gpu_on_which_cuda_cannot_start_is_called_busy(plug_in, monkeypatch):
    def full():
        raise RuntimeError("CUDA error: out of memory\nCompile with ...")

    plug_in(79)
    monkeypatch.setattr(torch.cuda, "mem_get_info", full)
    with refused("busy"):
        run()


def test_the_weights_are_of_the_revision_that_the_config_came_from(hub):
    spg.load_llada("some/llada")
    assert [options.get("revision") for options in hub] == [None, "abc"]


def test_stored_weights_keep_their_base_s_revision_when_the_hub_moves_on(llada, here, monkeypatch):
    for revision in ("old", "new"):
        shutil.copytree(llada, here / revision)
    (here / "new/tokenizer_config.json").write_text(json.dumps({"chat_template": "Changed."}))
    hub = SimpleNamespace(main="old", served=set())

    def snapshot_download(name, revision=None, **_):
        hub.served.add(revision or hub.main)
        return here / (revision or hub.main)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    run("--model=some/llada", "--out=whole")
    run("--model=some/llada", "--rounds=2", "--out=a")
    hub.main = "new"
    run("--resume", "--rounds=4", "--out=a")
    assert outcome("a") == outcome("whole")

    run("--from-run=a", "--rounds=1", "--out=b")
    run("--adapter=b/adapter", "--eval-only")
    spg.load("b")
    assert hub.served == {"old"}

    # The field is PEFT's own. It says nothing of another model.
    assert json.loads((here / "b/adapter/adapter_config.json").read_text())["revision"] == "old"
    run("--adapter=b/adapter", "--model=a/mirror", "--eval-only")
    assert hub.served == {"old", "new"}


@pytest.mark.parametrize("kept", [0, 20, -20, "pointer"])
@pytest.mark.parametrize("file", ["base/model.safetensors", "a/adapter/adapter_model.safetensors"])
def test_weights_that_were_not_fetched_whole_are_named(llada, here, file, kept):
    run("--model", shutil.copytree(llada, "base"), "--rounds=1", "--out=a")
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
    (here / file).write_bytes(pointer if kept == "pointer" else (here / file).read_bytes()[:kept])
    with refused("fetch.*again") as refusal:
        run("--adapter=a/adapter", "--eval-only")
    assert os.path.basename(file) in str(refusal.value)


@pytest.mark.skipif(os.name != "posix", reason="the stand-in for nvidia-smi is a shell script")
@pytest.mark.parametrize(
    "script, cuda, visible, cause",
    [
        ("echo 'RTX 4090, 470.1'", None, "0", "without CUDA"),
        ("echo 'RTX 4090, 470.1'", "13.0", "0", "driver"),
        ("echo 'RTX 4090, 470.1'", "13.0", "", None),
        ("echo 'No devices were found'; exit 6", "13.0", "0", None),
    ],
)
def test_a_gpu_that_torch_cannot_use(llada, here, monkeypatch, script, cuda, visible, cause):
    run("--model", llada, "--rounds=1", "--out=lora")
    (here / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (here / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(here))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)

    # The tiny model, and a program's own, may always have the CPU.
    assert run("--tiny", "--rounds=1", "--out=tiny")["device"] == "cpu"
    assert run("--resume", "--out=tiny")["after"] and spg.load("tiny")
    assert spg.fit(LETTERS, spg.tiny_model(), spg.TinyTokenizer(), rounds=1)["after"]

    remedy = f"{cause}.*pytorch.org.*--tiny"
    for flags in ([], ["--check"], ["--model", llada], ["--resume", "--out=lora"]):
        with refused(remedy) if cause else nullcontext():
            run("--rounds=1", *flags)
    with pytest.raises(ValueError, match=remedy) if cause else nullcontext():
        spg.load("lora")


def test_several_ranks_with_an_unfit_gpu_do_not_fall_back_on_the_tiny_model(plug_in, monkeypatch):
    plug_in(20)
    monkeypatch.setattr(ranks, "RANKS", 2)
    assert not spg.parse_flags(argv=[])[1].tiny


def test_only_the_wait_for_a_download_is_longer_than_an_hour(monkeypatch):
    waits = []
    monkeypatch.setattr(launch, "RANKS", 2)
    monkeypatch.setattr(launch, "RANK", 1)
    stand_in = SimpleNamespace(is_initialized=lambda: False, destroy_process_group=lambda *_: None)
    stand_in.init_process_group = lambda _, timeout: setattr(stand_in, "usual", timeout)
    stand_in.new_group = lambda timeout: timeout
    stand_in.all_gather_object = lambda _, __, group: waits.append(group or stand_in.usual)
    monkeypatch.setattr(launch, "dist", stand_in)

    with launch.connected("cpu"):
        with launch.first_rank_first():
            assert waits[-1] == timedelta(hours=6)
        launch.wait_for_all()
    assert waits[-1] == timedelta(hours=1)


@pytest.mark.parametrize("asked_for, used", [("", 1), ("2", 2)])
def test_a_tiny_run_has_one_thread_unless_told(monkeypatch, request, asked_for, used):
    monkeypatch.setenv("OMP_NUM_THREADS", asked_for)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    counts = []
    spg.fit(LETTERS, tiny=True, rounds=1, on_round=lambda _: counts.append(torch.get_num_threads()))
    assert counts == [used] and torch.get_num_threads() == 2


def test_only_a_pass_that_would_not_fit_is_recomputed(llada):
    def update(free_bytes, **changes):
        trainer = make_trainer(llada, batch_tokens=0, rollout_tokens=99, **changes)
        trainer.settings = gpu.size_batches(trainer.model, trainer.settings, free_bytes)
        assert trainer.settings.rollout_tokens == 99  # What was given stays.

        passes = []
        trainer.model.blocks[0].register_forward_pre_hook(lambda *_: passes.append(1))
        trainer.update([spg.Completion([1, 2], [3, 4, 5], 1.0, 0)], 1, 0, lr=0)
        return len(passes), gradient(trainer)

    roomy, cramped, told = update(2 * GIB), update(0), update(2 * GIB, recompute=True)
    assert (roomy[0], cramped[0], told[0]) == (1, 2, 2)
    torch.testing.assert_close(roomy[1], cramped[1])


def test_sizes_from_the_memory_are_reported_but_neither_stored_nor_put_in_the_caller_s_settings(
    llada, monkeypatch
):
    make_model, size_batches = spg.make_model, gpu.size_batches
    monkeypatch.setattr(launch, "take_device", lambda *_: "cuda")
    monkeypatch.setattr(spg, "make_model", lambda s, state, _: make_model(s, state, "cpu"))
    monkeypatch.setattr(gpu, "size_batches", lambda model, s: size_batches(model, s, 2 * GIB))
    given = spg.Settings(**SMALL, model=str(llada), batch_tokens=0)
    before = replace(given)

    used = spg.train(LETTERS, settings=given)["settings"]
    assert given == before and used["batch_tokens"] > 0
    assert read_state(used["out"], "").changeable["--batch-tokens"] == 0

    with refused(f"--batch-tokens {used['batch_tokens']} "):
        spg.train(LETTERS, loss=lambda *_: bytes(2**62), settings=given)
    with refused("--out runs/letters-"):
        spg.train(LETTERS, loss=lambda *_: checkpoint.sync("absent"), settings=given)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_chooses_its_batches_anew_on_resume(llada, monkeypatch):
    first = run("--model", llada, "--rollout-tokens", 99, "--out", "a")
    assert first["dtype"] == "torch.bfloat16" and not torch.backends.cuda.cudnn_sdp_enabled()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (6 * GIB, 6 * GIB))
    again = run("--out", "a", "--resume")["settings"]
    assert again["rollout_tokens"] == 99
    assert again["batch_tokens"] < first["settings"]["batch_tokens"]
