"""What happens before a run: checking its settings, joining the ranks, and making the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from spg_support import asking, devices, folder, memory, ranks, stored
from spg_support.console import say
from spg_support.llada import Network
from spg_support.loading import check_gpu_for, load_llada
from spg_support.lora import add_lora, check_adapter, load_adapter
from spg_support.settings import check_settings
from spg_support.task import Splits, Task
from spg_support.text import Tokenizer
from spg_support.threads import tiny_threads
from spg_support.tiny import TinyTokenizer, tiny_model

if TYPE_CHECKING:
    from spg import Settings

DEFAULT_MODEL = "GSAI-ML/LLaDA-8B-Instruct"


@contextmanager
def launched(s: Settings, task: Task, has_model: bool) -> Iterator[None]:
    """Surround a run: check its settings, fill in its model and folder, and lock the folder."""
    check_settings(s)
    check_starting_point(s, has_model)
    if needs_warm_start(s, task, has_model):
        task.teacher(s.teacher, problems=[])  # This refuses an unknown name.
    if s.ask:
        asking.read_problem(task, s.ask)
    if not (s.model or s.tiny or has_model):
        s.model = DEFAULT_MODEL

    device = device_for(s)
    with ranks.joined(device), tiny_threads() if s.tiny else nullcontext():
        check_device(s, device, has_model)
        if not s.out:
            s.out = folder.new_name(task.name)

        is_writing = not (s.check or s.ask)
        with folder.locked(Path(s.out)) if is_writing else nullcontext():
            yield


def check_starting_point(s: Settings, has_model: bool) -> None:
    if stored.resumes_with_weights(s):
        return
    if s.from_run:
        stored.check_source(s, has_model)
    elif s.adapter:
        check_adapter(s.adapter)


def check_device(s: Settings, device: str, has_model: bool) -> None:
    warning = devices.unusable_gpu_warning()
    if warning:
        say(warning)
    if device == "cuda":
        devices.avoid_cudnn_attention()
        if not has_model:
            check_gpu_for(s.model)


def device_for(s: Settings) -> str:
    return "cuda" if torch.cuda.is_available() and not s.tiny else "cpu"


def needs_warm_start(s: Settings, task: Task, has_model: bool) -> bool:
    """Only a tiny model that we make from nothing does, and only if the task can teach it."""
    is_new = s.tiny and not has_model and not s.from_run
    return is_new and s.warm_steps > 0 and task.demonstrate is not None


def load_data(s: Settings, task: Task, has_model: bool) -> Splits:
    """Read the sets that this run needs, and so download no others."""
    is_training = needs_warm_start(s, task, has_model) or not (s.eval_only or s.ask)
    if s.ask and not is_training and task.asking and not task.asking.has_preamble:
        return Splits(train=[], validation=[], test=[])
    return task.load(s.train_data, s.eval_data, is_training)


def make_model(s: Settings, device: str) -> tuple[Network, Tokenizer]:
    """The tiny model, or a frozen LLaDA with an adapter. On a GPU it fills in the batch sizes."""
    if s.tiny:
        say(f"Using the tiny model. {what_about_llada()}")
        return tiny_model(), TinyTokenizer()

    config = stored.adapter_config(s)
    say(f"Loading {s.model}")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model, tokenizer = load_llada(s.model, device, dtype)
    if config:
        add_lora(model, config["r"], config["lora_alpha"], config["target_modules"])
    elif s.adapter:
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
