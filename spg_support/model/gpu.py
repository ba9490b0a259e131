"""The GPU: whether it can run LLaDA, and how many tokens fit on it at once."""

import os
import subprocess
from dataclasses import dataclass
from typing import Any

import torch

from spg import Settings
from spg_support.model.network import Network

LOCAL_RANK = int(os.getenv("LOCAL_RANK", "0"))  # which of this machine's GPUs is ours
GIB = 2**30
LLADA_NEEDS_GIB = 19  # the 8B model's weights in bf16, its adapter, Adam, and one completion


def free_bytes(device: Any = LOCAL_RANK) -> int:
    return torch.cuda.mem_get_info(device)[0]


def gpu_shortcoming(needed_gib: float = LLADA_NEEDS_GIB, device: Any = LOCAL_RANK) -> str | None:
    """Why a model cannot run on this GPU, in words that follow the model's name. None if it can."""
    try:
        free = free_bytes(device) / GIB
    except RuntimeError as error:  # Another program may fill the GPU, or have sole use of it.
        return f"cannot start on this GPU ({str(error).splitlines()[0]})"
    if free < needed_gib:
        return f"needs over {needed_gib:.0f} GiB, but the GPU has {free:.1f} GiB free"

    # torch can emulate bf16 on older GPUs such as the V100, but far too slowly for this.
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return "needs bf16, which this GPU lacks (NVIDIA's have it from Ampere on)"
    return None


def avoid_cudnn_attention() -> None:
    """Recent GPUs would use cuDNN for attention with a mask, which does not suit us.

    It plans each new shape for up to 0.4 s, and a run has about a thousand. It is also reported to
    give NaN gradients at some lengths (pytorch/pytorch 196678). Attention is under 5% of our work.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def unusable_gpu_warning() -> str | None:
    """If the driver shows a GPU that torch does not, say so, with the likely cause."""
    if torch.cuda.is_available():
        return None
    gpu = gpu_by_the_driver()
    if gpu is None:
        return None

    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} was built without CUDA, as PyPI's for Windows is."
        cause += "\nInstall a CUDA build: https://pytorch.org/get-started/locally/"
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        cause = f"CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} hides it,"
        cause += f"\nor the driver is too old for this torch's CUDA {torch.version.cuda}."
    else:
        cause = f"the driver is too old for this torch's CUDA {torch.version.cuda}."
        cause += "\nUpdate the driver, or install a torch that is built for an older CUDA."

    rule = "=" * 80
    found = f"WARNING: torch cannot use the GPU that nvidia-smi shows ({gpu})."
    return f"{rule}\n{found}\nThis run is on the CPU. The likely cause: {cause}\n{rule}"


def is_out_of_reach() -> bool:
    """Whether there is a GPU that torch cannot use, although nobody has hidden it on purpose."""
    is_hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and unusable_gpu_warning() is not None


def gpu_by_the_driver() -> str | None:
    """The first GPU's name and its driver's version, or None without one."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return listing.stdout.strip().partition("\n")[0] or None


# ---- Batch sizes. `python -m experiments.memory` checks these sums. ----
# Shapes: D width, F the feed-forward width, V vocabulary. Activations are bf16, at 2 bytes each.

RESERVE = 1.5 * GIB  # for CUDA's workspaces and NCCL's buffers
USABLE_SHARE = 0.9  # The allocator loses some memory between tensors of changing sizes.
MOST_ROLLOUT_TOKENS = 32768  # By then any GPU is busy, and more would only cost memory.


@dataclass
class Plan:
    batch_tokens: int  # the largest backward pass that fits with its activations kept
    rollout_tokens: int


def plan(model: Network, s: Settings, free_bytes: float) -> Plan:
    """Size the batches for the memory that is free once the model and its adapter are loaded."""
    # Each weight that trains has yet to get a gradient and Adam's two averages, in float32. A pass
    # also keeps a bf16 copy of it.
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    to_come = trained * (3 * 4 + 2)
    room = (free_bytes - to_come - RESERVE) * USABLE_SHARE

    batch_tokens = int(room / bytes_to_train_on_a_token(model))
    rollout_tokens = int(room / bytes_to_sample_a_token(model, s))

    # A batch always holds one row, however small its budget. So 1 means one row at a time.
    return Plan(max(batch_tokens, 1), max(min(rollout_tokens, MOST_ROLLOUT_TOKENS), 1))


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


def sizes(model: Network) -> tuple[int, int, int]:
    vocabulary, width = model.wte.weight.shape
    return width, model.hidden_width, vocabulary


def fit_to_gpu(model: Network, s: Settings, free_bytes: float) -> None:
    """Fill in the batch sizes that are 0, and recompute only the passes that would not fit."""
    planned = plan(model, s, free_bytes)
    s.batch_tokens = s.batch_tokens or planned.batch_tokens
    s.rollout_tokens = s.rollout_tokens or planned.rollout_tokens
    if not s.recompute:
        model.recompute_above = planned.batch_tokens
