"""The GPU: whether there is one that can run LLaDA, and if not, why."""

import os
import subprocess
from typing import Any

import torch

from spg_support.ranks import LOCAL_RANK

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


def gpu_by_the_driver() -> str | None:
    """The first GPU's name and its driver's version, or None without one."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return listing.stdout.strip().partition("\n")[0] or None
