"""Load a LLaDA checkpoint from the Hub or a folder, as plain tensors and without its code."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from spg_support.errors import InputError, check_fit
from spg_support.failures import reading
from spg_support.llada import Network

PREFIX = "model.transformer."  # what a checkpoint puts before the names of our layers

# LLaDA's config can ask for many architectures. This is the one that Network is.
ARCHITECTURE = {
    "model_type": "llada",
    "block_type": "llama",
    "layer_norm_type": "rms",
    "activation_type": "silu",
    "rope": True,
    "alibi": False,
    "scale_logits": False,
    "input_emb_norm": False,
    "weight_tying": False,
    "include_bias": False,
    "include_qkv_bias": False,
    "attention_layer_norm": False,
    "clip_qkv": None,
}


def load_llada(
    name: str | Path, device: Any = "cpu", dtype: torch.dtype = torch.float32
) -> tuple[Network, Any]:
    """Load a frozen LLaDA and its tokenizer, holding only one copy of the weights."""
    # This import takes seconds, which the tiny model is spared.
    from transformers import PreTrainedTokenizerFast

    source = f"--model {name}"
    with reading(source):
        # The small files come first: we may refuse the model before 16 GB are downloaded.
        folder = fetch(name, ["*.json", "*.jinja"])
        model = empty_network(folder, source)
        check_room(model, device, dtype, source)

        fetch(name, ["model*.safetensors"])
        tensors = read_weights(folder, device, dtype)
        check_fit(source, tensors, model.state_dict())
        model.load_state_dict(tensors, assign=True)
        model.requires_grad_(False)

        # AutoTokenizer would stop to ask whether it may run the checkpoint's code.
        return model, PreTrainedTokenizerFast.from_pretrained(folder)


def fetch(name: str | Path, patterns: list[str]) -> Path:
    """The folder that holds these files of a model. A Hub id is downloaded to the Hub's cache."""
    if os.path.isdir(name):
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=patterns))


def empty_network(folder: Path, source: str) -> Network:
    """The network that a folder's config describes, with shapes but no memory for its weights."""
    config = json.loads((folder / "config.json").read_bytes())
    architecture = {key: config.get(key) for key in ARCHITECTURE}
    check_fit(source, architecture, ARCHITECTURE)
    with torch.device("meta"):
        return Network(config)


def check_room(model: Network, device: Any, dtype: torch.dtype, source: str) -> None:
    if torch.device(device).type != "cuda":
        return
    weights = sum(p.numel() for p in model.parameters()) * dtype.itemsize / 2**30
    needed = weights + 4  # with LoRA, Adam and CUDA
    free = torch.cuda.mem_get_info(device)[0] / 2**30
    if free < needed:
        raise InputError(
            f"{source} needs over {needed:.0f} GiB, but the GPU has {free:.0f} GiB free; try --tiny"
        )


def read_weights(folder: Path, device: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """Read the tensors of every shard, under the names of our layers."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        shard_of = json.loads(index.read_bytes())["weight_map"]
        shards = sorted(set(shard_of.values()))
    else:
        shards = ["model.safetensors"]

    tensors = {}
    for shard in shards:
        for name, tensor in safetensors.torch.load_file(folder / shard).items():
            tensors[name.removeprefix(PREFIX)] = tensor.to(device, dtype)
    return tensors
