"""What happens before a run: checking its settings, joining the ranks, and making the model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from spg import RANKS, Settings, Tokenizer
from spg_support.console import say
from spg_support.model import gpu
from spg_support.model.lora import add_lora, load_adapter
from spg_support.model.network import Network, TinyTokenizer, tiny_model
from spg_support.model.pretrained import check_gpu_for, load_llada
from spg_support.run import ask, folder, reuse
from spg_support.run.refusals import check_settings, check_source
from spg_support.task import Splits, Task

DEFAULT_MODEL = "GSAI-ML/LLaDA-8B-Instruct"

# How long a rank waits for the others. NCCL's own 10 minutes are less than a slow download.
PATIENCE = timedelta(hours=6)


@contextmanager
def launched(s: Settings, task: Task, has_model: bool) -> Iterator[None]:
    """Surround a run: check its settings, fill in its model and folder, and lock the folder."""
    check_settings(s)
    if s.from_run and not reuse.resumes_with_weights(s):
        check_source(s, has_model)
    if needs_warm_start(s, task, has_model):
        task.teacher(s.teacher, problems=[])  # This refuses an unknown name.
    if s.ask:
        ask.read_problem(task, s.ask)
    if not (s.model or s.tiny or has_model):
        s.model = DEFAULT_MODEL

    device = device_for(s)
    with joined(device), one_thread() if s.tiny else nullcontext():
        check_device(s, device, has_model)
        if not s.out:
            s.out = folder.new_name(task.name)

        is_writing = not (s.check or s.ask)
        with folder.locked(Path(s.out)) if is_writing else nullcontext():
            yield


@contextmanager
def joined(device: str) -> Iterator[None]:
    """Connect to the other ranks for a while, unless the caller has done so already."""
    if device == "cuda":
        torch.cuda.set_device(gpu.LOCAL_RANK)
    if RANKS == 1 or dist.is_initialized():
        yield
        return

    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=PATIENCE)
    yield
    # We do not get here after a failure, when parting could wait for ever on the other ranks.
    dist.destroy_process_group()


@contextmanager
def one_thread() -> Iterator[None]:
    """More threads gain the tiny model little, and on a busy machine they wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if os.getenv("OMP_NUM_THREADS") else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_device(s: Settings, device: str, has_model: bool) -> None:
    warning = gpu.unusable_gpu_warning()
    if warning:
        say(warning)
    if device == "cuda":
        gpu.avoid_cudnn_attention()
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

    config = reuse.adapter_config(s)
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
        gpu.fit_to_gpu(model, s, gpu.free_bytes())
        say(f"Batches: --batch-tokens {s.batch_tokens} --rollout-tokens {s.rollout_tokens}")
    return model, tokenizer


def what_about_llada() -> str:
    if not torch.cuda.is_available():
        return "It is the default without a GPU; --model picks a LLaDA."
    shortcoming = gpu.gpu_shortcoming()
    if shortcoming:
        return f"LLaDA-8B {shortcoming}."
    return "This GPU could run LLaDA-8B."
