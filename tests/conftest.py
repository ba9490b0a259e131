import json
import os
from pathlib import Path

import pytest
import torch
from helpers import CONFIG
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import spg

torch.set_num_threads(1)  # The tensors are small, and some tests run several processes.


@pytest.fixture(scope="session")
def shared():
    """The folder of reference checkpoints, verdicts and data, which the project does not ship."""
    if not os.environ.get("SPG_SHARED_DIR"):
        pytest.skip("SPG_SHARED_DIR is not set, so the reference files are not at hand")
    return Path(os.environ["SPG_SHARED_DIR"]).resolve()


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def llada(tmp_path_factory):
    """A folder in LLaDA's format, with random weights and a tokenizer of single bytes."""
    folder = tmp_path_factory.mktemp("llada")
    torch.manual_seed(0)
    state = spg.Network(CONFIG).state_dict()
    weights = {f"model.transformer.{name}": p.bfloat16() for name, p in state.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|mdm_mask|>", "<|eot_id|>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    template = "{{ messages[0].content }}<|eot_id|>"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder
