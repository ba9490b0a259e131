"""LoRA adapters, stored as the PEFT library stores them."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch.nn.functional as F
from torch import Tensor, nn

from spg_support.errors import InputError, check_fit, reading
from spg_support.model.network import copy_weights
from spg_support.model.pretrained import PREFIX

PEFT_PREFIX = f"base_model.model.{PREFIX}"  # what an adapter's file puts before our layers' names
CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

TARGETS = ("q_proj", "k_proj", "v_proj", "up_proj")  # the layers that the authors' code adapts
PLAIN_LORA = {"peft_type": "LORA", "use_dora": False, "use_rslora": False, "alpha_pattern": False}

# PEFT's other ways to begin an adapter, such as PiSSA and OLoRA, also change the base's weights.
HARMLESS_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


def add_lora(model: Any, rank: int, alpha: float, targets: Sequence[str] = TARGETS) -> None:
    """Turn frozen layers W x into W x + (alpha / rank) B A x, where only A and B train."""
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and is_target(PREFIX + name, targets)
    ]
    if not layers:
        raise InputError(f"the adapter's targets {targets} match no linear layer of this model")

    for layer in layers:
        # A and B are kept in float32, since steps of 3e-6 would vanish in bf16.
        device = layer.weight.device
        layer.lora_A = nn.Linear(layer.in_features, rank, bias=False).to(device)
        layer.lora_B = nn.Linear(rank, layer.out_features, bias=False).to(device)
        nn.init.zeros_(layer.lora_B.weight)  # so that the model starts as it was
        layer.register_forward_hook(partial(add_low_rank_term, alpha / rank))

    model.lora = config_for(rank, alpha, targets)


def config_for(rank: int, alpha: float, targets: Sequence[str]) -> dict[str, Any]:
    return {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}


def is_target(path: str, targets: Sequence[str]) -> bool:
    """As in PEFT, `targets` is a pattern for a layer's whole path, or lists how paths may end."""
    if isinstance(targets, str):
        return re.fullmatch(targets, path) is not None
    return any(f".{path}".endswith(f".{target}") for target in targets)


def add_low_rank_term(scale: float, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    (x,) = inputs
    A = layer.lora_A.weight.to(output.dtype)
    B = layer.lora_B.weight.to(output.dtype)
    return output.add_(F.linear(F.linear(x, A), B), alpha=scale)


def check_adapter(folder: str | Path) -> dict[str, Any]:
    """Refuse any adapter but plain LoRA on an unchanged base. Returns its config."""
    source = f"--adapter {folder}"
    if not Path(folder, WEIGHTS_FILE).is_file():
        raise InputError(f"{source} must be a folder that holds {WEIGHTS_FILE}")

    with reading(source):
        config = json.loads(Path(folder, CONFIG_FILE).read_bytes())
        variant = {key: config.get(key) or False for key in PLAIN_LORA}
        check_fit(source, variant, PLAIN_LORA)

        start = config.get("init_lora_weights")
        if start not in HARMLESS_STARTS:
            advice = "have PEFT convert it to plain LoRA, or merge it into the base"
            raise InputError(f"{source} changes its base (init_lora_weights {start!r}); {advice}")
        return config_for(config["r"], config["lora_alpha"], config["target_modules"])


def load_adapter(model: Any, folder: str | Path) -> None:
    """Add a stored adapter to a model that has none."""
    source = f"--adapter {folder}"
    config = check_adapter(folder)
    with reading(source):
        add_lora(model, config["r"], config["lora_alpha"], config["target_modules"])
        stored = safetensors.torch.load_file(Path(folder, WEIGHTS_FILE))
        weights = {PEFT_PREFIX + name: p for name, p in model.named_parameters() if p.requires_grad}
        copy_weights(source, stored, weights)
    model.adapter_folder = Path(folder)
