"""Which device a run uses, and how many tokens fit on it at once."""

from __future__ import annotations

import os
import subprocess
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from spg_support.ranks import LOCAL_RANK

if TYPE_CHECKING:
    from spg import Network, Settings

GIB = 2**30
LLADA_NEEDS_GIB = 21


def device_for(s: Settings, has_own_model: bool = False) -> str:
    if not (s.tiny or has_own_model):
        refuse_if_unusable()
    return "cuda" if torch.cuda.is_available() and not s.tiny else "cpu"


def has_bf16() -> bool:
    """torch can emulate bf16 on older GPUs such as the V100, but far too slowly for this."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def why_not_llada() -> str | None:
    """Why this machine cannot train LLaDA-8B, however idle it may be. None if it can."""
    if not torch.cuda.is_available():
        return "needs a GPU"
    total = torch.cuda.get_device_properties(LOCAL_RANK).total_memory / GIB
    if total < LLADA_NEEDS_GIB:
        return f"needs a GPU of {LLADA_NEEDS_GIB} GiB, and this one has {total:.1f}"
    if not has_bf16():
        return "needs bf16, which this GPU lacks"
    return None


def refuse_if_unusable() -> None:
    """Refuse to go on with the CPU, if the driver shows a GPU and nobody has hidden it."""
    if torch.cuda.is_available() or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(command, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError):
        return
    if not listing:
        return

    if torch.version.cuda is None:
        cause = "this torch was built without CUDA"
    else:
        cause = f"its driver may be too old for CUDA {torch.version.cuda}"
    raise ValueError(
        f"torch cannot use the GPU that nvidia-smi shows ({listing[0]}): {cause}. Install a build"
        " of torch for the CUDA version that nvidia-smi prints, from pytorch.org. To use the CPU,"
        " add --tiny or set CUDA_VISIBLE_DEVICES="
    )


# ---- Batch sizes. `python -m experiments.speed` checks these sums. ----
# Shapes: D width, F the feed-forward width, V vocabulary. Activations are bf16, at 2 bytes each.

RESERVE = 1.5 * GIB  # for CUDA's workspaces and NCCL's buffers
USABLE_SHARE = 0.9  # The allocator loses some memory between tensors of changing sizes.
MOST_ROLLOUT_TOKENS = 32768  # By then any GPU is busy, and more would only cost memory.


def sizes(model: Network) -> tuple[int, int, int]:
    vocabulary, width = model.wte.weight.shape
    return width, model.get_parameter("blocks.0.up_proj.weight").shape[0], vocabulary


def bytes_to_train_on_a_token(model: Network) -> int:
    """What a forward pass keeps for the backward pass, if at worst the token is scored."""
    D, F, V = sizes(model)
    norms = 2 * (4 + 2) * D  # two of them, each with its input in float32 and its output
    attention = 4 * 2 * D  # queries, keys, values and the result
    feed_forward = 3 * 2 * F  # the gate before and after its SiLU, and what it multiplies
    head = 13 * V  # a little over three float32 tensors: the log-probabilities, and two gradients
    return len(model.blocks) * (norms + attention + feed_forward) + head


def bytes_to_sample_a_token(model: Network, s: Settings) -> float:
    """The sampler keeps only one layer's activations at a time, and any cache."""
    D, F, V = sizes(model)
    one_layer = 24 * D + 8 * F
    cache = len(model.blocks) * 2 * 2 * D if s.cache else 0  # keys and values

    # Logits are made for one block of each row. At worst a row has no prompt to share that cost.
    drawing = 28 * V * s.block_length / s.gen_length
    return one_layer + cache + drawing


def room_for_batches(model: Network, free_bytes: float) -> float:
    # Each weight that trains has yet to get a gradient and Adam's two averages, in float32. A pass
    # also keeps a bf16 copy of it.
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    to_come = trained * (3 * 4 + 2)
    return (free_bytes - to_come - RESERVE) * USABLE_SHARE


def size_batches(model: Network, s: Settings, free_bytes: float | None = None) -> Settings:
    """The settings, with a size for each batch that has 0. The model recomputes larger passes."""
    if free_bytes is None:
        torch.cuda.empty_cache()  # What loading has let go of should count as free.
        free_bytes, _ = torch.cuda.mem_get_info(model.wte.weight.device)
    room = room_for_batches(model, free_bytes)

    # A batch always holds one row, however small its budget. So 1 means one row at a time.
    to_train = max(int(room / bytes_to_train_on_a_token(model)), 1)
    to_sample = max(int(room / bytes_to_sample_a_token(model, s)), 1)

    model.recompute_above = 0 if s.recompute else to_train
    rollout_tokens = s.rollout_tokens or min(to_sample, MOST_ROLLOUT_TOKENS)
    return replace(s, batch_tokens=s.batch_tokens or to_train, rollout_tokens=rollout_tokens)
