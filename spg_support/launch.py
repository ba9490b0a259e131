"""What happens before a run: checking its settings, joining the ranks, and making the model."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from spg_support import devices, memory, ranks
from spg_support.console import say
from spg_support.failures import one_line_failures
from spg_support.llada import Network
from spg_support.loading import check_gpu_for, load_llada
from spg_support.lora import add_lora, load_adapter
from spg_support.settings import check_settings
from spg_support.task import Task
from spg_support.text import Tokenizer
from spg_support.tiny import TinyTokenizer, tiny_model

if TYPE_CHECKING:
    from spg import Settings

DEFAULT_MODEL = "GSAI-ML/LLaDA-8B-Instruct"


@contextmanager
def launched(settings: Settings, task_name: str, has_model: bool) -> Iterator[Settings]:
    """Surround a run. Gives a copy of the settings, with the model and the folder filled in."""
    s = replace(settings)
    with one_line_failures(s):
        check_settings(s)
        if not (s.model or s.tiny or has_model):
            s.model = DEFAULT_MODEL

        device = device_for(s)
        with ranks.joined(device):
            check_device(s, device, has_model)
            if not s.out:
                s.out = new_folder_name(task_name)
            yield s


def check_device(s: Settings, device: str, has_model: bool) -> None:
    warning = devices.unusable_gpu_warning()
    if warning:
        say(warning)
    if device == "cuda":
        devices.avoid_cudnn_attention()
        if not has_model:
            check_gpu_for(s.model)


def new_folder_name(task_name: str) -> str:
    name = f"runs/{task_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return ranks.gather([name])[0]  # All ranks take the name that rank 0 chose.


def device_for(s: Settings) -> str:
    return "cuda" if torch.cuda.is_available() and not s.tiny else "cpu"


def needs_warm_start(s: Settings, task: Task, has_model: bool) -> bool:
    """Only a tiny model that we make ourselves does, and only if the task can teach it."""
    return s.tiny and not has_model and s.warm_steps > 0 and task.demonstrate is not None


def make_model(s: Settings, device: str) -> tuple[Network, Tokenizer]:
    """The tiny model, or a frozen LLaDA with an adapter. On a GPU it fills in the batch sizes."""
    if s.tiny:
        say(f"Using the tiny model. {what_about_llada()}")
        return tiny_model(), TinyTokenizer()

    say(f"Loading {s.model}")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model, tokenizer = load_llada(s.model, device, dtype)
    if s.adapter:
        load_adapter(model, s.adapter)
    else:
        add_lora(model, s.lora_rank, s.lora_alpha)

    model.recompute = not s.keep_activations
    if device == "cuda":
        torch.cuda.empty_cache()  # What loading has let go of should count as free.
        memory.fit_to_gpu(model, s, devices.free_bytes())
        say(f"Batches: --batch-tokens {s.batch_tokens} --rollout-tokens {s.rollout_tokens}")
    return model, tokenizer


def what_about_llada() -> str:
    if not torch.cuda.is_available():
        return "It is the default without a GPU; --model picks a LLaDA."
    shortcoming = devices.gpu_shortcoming()
    if shortcoming:
        return f"LLaDA-8B {shortcoming}."
    return "This GPU could run LLaDA-8B."
