"""What happens before a run: checking its settings, joining the ranks, and making the model."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from spg import RANKS, Settings, Tokenizer
from spg_support.console import as_flag, say
from spg_support.errors import InputError
from spg_support.model import gpu
from spg_support.model.lora import add_lora, load_adapter
from spg_support.model.network import Network, TinyTokenizer, tiny_model
from spg_support.model.pretrained import check_gpu_for, load_llada
from spg_support.run import ask, folder, reuse
from spg_support.run.refusals import check_own_model, check_settings, check_source
from spg_support.task import Splits, Task

DEFAULT_MODEL = "GSAI-ML/LLaDA-8B-Instruct"

# How long a rank waits for the others. NCCL's own 10 minutes are less than a slow download.
PATIENCE = timedelta(hours=6)

GENERATOR_LOCK = threading.Lock()


@contextmanager
def launched(s: Settings, task: Task, has_model: bool, model: Any = None) -> Iterator[None]:
    """Surround a run: check its settings, fill in its model and folder, and lock the folder."""
    check_settings(s)
    if s.from_run and not reuse.resumes_with_weights(s):
        check_source(s, has_model)
    if model is not None and not s.resume:
        check_own_model(s, model)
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


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New weights come from torch's one global generator, so runs in threads take turns at it."""
    with GENERATOR_LOCK:
        torch.manual_seed(seed)
        yield


def check_device(s: Settings, device: str, has_model: bool) -> None:
    warning = gpu.unusable_gpu_warning()
    if warning:
        say(warning)
    if RANKS > 1 and not s.tiny and gpu.is_out_of_reach():
        advice = "to run on the CPU all the same, add --tiny or set CUDA_VISIBLE_DEVICES="
        raise InputError(f"torch cannot use the GPUs that these {RANKS} ranks are for; {advice}")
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
    try:
        return task.load(s.train_data, s.eval_data, is_training)
    except (InputError, FileNotFoundError) as error:
        # The name of a missing file may have come from a stored run, so say where to change it.
        missing = getattr(error.__cause__ or error, "filename", None)
        for name in reuse.DATA_FILES:
            path = getattr(s, name)
            if missing == path and not os.path.exists(path):
                flag = as_flag(name)
                raise InputError(
                    f"{flag} {path} is not there; give its path with {flag}"
                ) from error
        raise


def make_model(s: Settings, device: str) -> tuple[Network, Tokenizer]:
    """The tiny model, or a frozen LLaDA with an adapter. On a GPU it fills in the batch sizes."""
    if s.tiny:
        say(
            "Using the tiny model." if s.from_run else f"Using the tiny model. {what_about_llada()}"
        )
        return tiny_model(), TinyTokenizer()

    config = reuse.adapter_config(s)
    say(f"Loading {s.model}")
    dtype = torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16
    model, tokenizer = load_llada(s.model, device, dtype, s.keep_template)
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


def load_run(run: str | os.PathLike, model: Any, tokenizer: Any, device: Any) -> tuple[Any, Any]:
    """The work of `spg.load`."""
    stored = reuse.stored_settings(os.fspath(run), {}, Settings)
    kept = {name: stored[name] for name in ("model", "tiny", "keep_template") if name in stored}
    s = Settings(**kept, from_run=os.fspath(run))
    if isinstance(model, str | os.PathLike):
        s.model = os.fspath(model)
        model = None
    check_source(s, has_model=model is not None)

    if model is None:
        with torch.random.fork_rng(devices=[]):  # The weights that it draws are about to go.
            model, its_tokenizer = make_model(s, device or device_for(s))
        tokenizer = tokenizer or its_tokenizer
    reuse.load_into({name: p for name, p in model.named_parameters() if p.requires_grad}, s)
    return model.to(device), tokenizer


def what_about_llada() -> str:
    if not torch.cuda.is_available():
        return "It is the default without a GPU; --model picks a LLaDA."
    shortcoming = gpu.gpu_shortcoming()
    if shortcoming:
        return f"LLaDA-8B {shortcoming}."
    return "This GPU could run LLaDA-8B."
