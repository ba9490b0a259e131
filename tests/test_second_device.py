"""The command in bf16, on a device that refuses the CPU's tensors as CUDA does.

second_device.py changes torch for good, so the runs are made by this file as a script.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import LETTERS, lines, outcome, start, texts

import spg

LACKS_PRIVATE_PARTS = 77  # the script's exit status


def rehearse(llada):
    """Returns what cannot be read from the runs' folders."""
    found = {"devices": set()}

    def loss(model, batch, update):
        found["devices"] |= {weight.device.type for weight in model.parameters()}
        return spg.spg_loss(model, batch, update)

    def fit(**settings):
        small = {"model": llada, "rounds": 2, "eval_every": 1, "prompts": 2, "eval_limit": 2}
        return spg.fit(LETTERS, loss=loss, **small | settings)

    found["whole"] = fit(out="whole", batch_tokens=10_000)
    fit(out="resumed", batch_tokens=10_000, rounds=1)
    fit(out="resumed", resume=True)
    found["cache"] = fit(out="cache", cache=True, rounds=1)
    found["check"] = fit(check=True)
    fit(out="test", adapter="whole/adapter", eval_only=True)
    found["ask"] = fit(from_run="whole", ask='{"question": "0"}')["completion"]

    # Off CUDA no memory is measured, so LLaDA always recomputes. This run keeps its activations.
    fit(out="recomputed", recompute=True, rounds=1)
    with patch.object(spg, "checkpoint", lambda layer, *inputs, use_reentrant: layer(*inputs)):
        fit(out="kept", rounds=1)

    def careless_loss(model, batch, update):
        return loss(model, batch, update)[0] * torch.tensor([1.0]), {}

    with pytest.raises(RuntimeError) as caught:
        spg.fit(LETTERS, model=llada, loss=careless_loss, eval_limit=1)
    return found | {"devices": sorted(found["devices"]), "careless": str(caught.value)}


@pytest.fixture(scope="module")
def folder(llada, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    process = start(__file__, llada, cwd=folder)
    _, errors = process.communicate(timeout=600)
    if process.returncode == LACKS_PRIVATE_PARTS:
        pytest.skip(f"torch {torch.__version__} lacks the private parts of the second device")
    assert process.returncode == 0, errors
    return folder


@pytest.fixture
def found(folder):
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", ["whole", "cache"])
def test_it_trains_there_in_bf16(found, name):
    assert found["devices"] == ["second"]
    assert found[name]["dtype"] == "torch.bfloat16" and found[name]["has_stepped"]


def test_a_resumed_run_is_the_unbroken_one(folder):
    assert outcome(folder / "resumed") == outcome(folder / "whole")


def test_recomputing_changes_nothing(folder):
    assert outcome(folder / "recomputed") == outcome(folder / "kept")
    assert lines(folder / "kept/metrics.jsonl")[0]["grad_norm"] > 0


def test_the_check_passes(found):
    assert found["check"]["share_with_signal"] > 0


def test_a_test_and_a_question_get_the_run_s_own_answers(folder, found):
    answers = texts(folder / "whole/generations.jsonl")
    assert texts(folder / "test/generations.jsonl") == answers and found["ask"] == answers[0]


def test_it_catches_a_tensor_that_is_left_on_the_cpu(found):
    assert "expected all tensors on one device" in found["careless"]


if __name__ == "__main__":
    try:
        import second_device
    except (ImportError, AttributeError):
        sys.exit(LACKS_PRIVATE_PARTS)

    with second_device.watching(), patch("spg_support.gpu.device_for", lambda *_: "second"):
        Path("found.json").write_text(json.dumps(rehearse(sys.argv[1])))
