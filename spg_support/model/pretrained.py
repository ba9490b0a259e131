"""Load a LLaDA checkpoint from the Hub or a folder, as plain tensors and without its code."""

import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from spg_support.console import say
from spg_support.errors import InputError, check_fit, reading
from spg_support.model import gpu
from spg_support.model.network import Network

PREFIX = "model.transformer."  # what a checkpoint puts before the names of our layers
SMALL_FILES = ["*.json", "*.jinja"]  # the config and the tokenizer
PLAIN_TEMPLATE = "{{ bos_token }}{{ messages[0]['content'] }}"  # how a base model is prompted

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
    name: str | Path,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
    keep_template: bool = False,
) -> tuple[Network, Any]:
    """Load a frozen LLaDA and its tokenizer, holding only one copy of the weights."""
    source = f"--model {name}"
    if torch.device(device).type == "cuda":
        check_gpu_for(name, dtype, device)
        gpu.avoid_cudnn_attention()

    with reading(source):
        # The small files come first: we may refuse the model before 16 GB are downloaded.
        folder = fetch(name, SMALL_FILES)
        model = empty_network(folder, source)
        tokenizer = load_tokenizer(folder, source, keep_template)

        fetch(name, ["model*.safetensors"])
        tensors = read_weights(folder, device, dtype, source)
        check_fit(source, tensors, model.state_dict())
        model.load_state_dict(tensors, assign=True)
        model.requires_grad_(False)
        return model, tokenizer


def fetch(name: str | Path, patterns: list[str]) -> Path:
    """The folder that holds these files of a model. A Hub id is downloaded to the Hub's cache."""
    if os.path.isdir(name):
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=patterns))


def empty_network(folder: Path, source: str) -> Network:
    """The network that a folder's config describes, with shapes but no memory for its weights."""
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{source} is an adapter: give it as --adapter, and its base as --model"
            )
        raise InputError(f"{source} has no config.json: name a LLaDA, or a run with --from-run")

    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "llada":
        advice = "examples/masked_lm.py shows how to train other models"
        raise InputError(
            f"{source} is no LLaDA: its model_type is {config.get('model_type')}; {advice}"
        )
    architecture = {key: config.get(key) for key in ARCHITECTURE}
    check_fit(source, architecture, ARCHITECTURE)
    with torch.device("meta"):
        return Network(config)


def check_gpu_for(
    name: str | Path, dtype: torch.dtype = torch.bfloat16, device: Any = gpu.LOCAL_RANK
) -> None:
    """Refuse a GPU that cannot run this model. At most its small files are downloaded."""
    source = f"--model {name}"
    is_published = str(name).startswith("GSAI-ML/LLaDA") and not os.path.isdir(name)
    if is_published and dtype == torch.bfloat16:  # These all have one size.
        needed_gib: float = gpu.LLADA_NEEDS_GIB
    else:
        with reading(source):
            model = empty_network(fetch(name, SMALL_FILES), source)
        weights = sum(p.numel() for p in model.parameters()) * dtype.itemsize
        needed_gib = weights / gpu.GIB + 4  # with the adapter, Adam and one completion

    shortcoming = gpu.gpu_shortcoming(needed_gib, device)
    if shortcoming:
        raise InputError(f"{source} {shortcoming}; try --tiny")


def read_weights(folder: Path, device: Any, dtype: torch.dtype, source: str) -> dict[str, Tensor]:
    """Read the tensors of every shard, under the names of our layers."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        shard_of = json.loads(index.read_bytes())["weight_map"]
        shards = sorted(set(shard_of.values()))
    else:
        shards = ["model.safetensors"]

    tensors = {}
    for shard in shards:
        with reading(f"{source}: its file {shard}"):
            for name, tensor in safetensors.torch.load_file(folder / shard).items():
                tensors[name.removeprefix(PREFIX)] = tensor.to(device, dtype)
    return tensors


def load_tokenizer(folder: Path, source: str, keep_template: bool = False) -> Any:
    """A model's tokenizer, with a template that prompts the model as it was trained."""
    if not (folder / "tokenizer.json").exists():
        advice = "copy the tokenizer's files from the model that it was made from"
        raise InputError(f"{source} has no tokenizer.json: {advice}")

    # The import takes seconds, which the tiny model is spared. AutoTokenizer would stop to ask
    # whether it may run the checkpoint's code.
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    if not tokenizer.chat_template:
        if keep_template:
            raise InputError(f"--keep-template: {source} has no chat template")
        say(
            f"Warning: {source} has no chat template, so prompts are given as plain text. If it is"
            " an Instruct model, put the original's tokenizer files in its folder."
        )
        tokenizer.chat_template = PLAIN_TEMPLATE
        return tokenizer

    # LLaDA-8B-Base ships Instruct's template, but lacks the tokens that it marks turns with.
    markers = set(re.findall(r"<\|\w+\|>", str(tokenizer.chat_template)))
    if markers - tokenizer.get_vocab().keys() and not keep_template:
        say(
            f"{source} is a base model, without chat tokens, so prompts are given as plain text."
            " If it was tuned on its chat template, add --keep-template."
        )
        tokenizer.chat_template = PLAIN_TEMPLATE
    return tokenizer
