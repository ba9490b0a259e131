"""A LoRA adapter's two files, as the PEFT library writes and reads them."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from spg_support.checkpoint import State, header_of, write, write_tensors
from spg_support.failures import reading

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model.model.transformer."  # what PEFT puts before the names of our layers
SHAPE = ("r", "lora_alpha", "target_modules")
RECORDED = ("base", "seen", "seen_all", "only_validated", "preambles")  # of a run's state
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # owner/name

# PEFT has many options, and gains more. Any but these must be off, or we might load it wrongly.
HARMLESS = {
    *SHAPE,
    *("base_model_name_or_path", "revision", "auto_mapping", "task_type", "peft_version"),
    *("inference_mode", "lora_dropout"),  # They matter only in PEFT's own training.
    *("megatron_core", "qalora_group_size", "eva_config"),  # They matter only with another option.
}
ALLOWED: dict[str, list] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # Other ways to begin an adapter, such as PiSSA and OLoRA, also change the base's weights.
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def read_shape(folder: str | Path) -> dict[str, Any]:
    """An adapter's rank, alpha and targets. Anything but plain LoRA is refused."""
    with reading(f"--adapter {folder}"):
        config = json.loads(Path(folder, CONFIG).read_bytes())
        for option, value in config.items():
            if value and option not in HARMLESS and value not in ALLOWED.get(option, []):
                raise ValueError(f"only plain LoRA loads, and its {option} is {value!r}")
        return {key: config[key] for key in SHAPE}


def read_base(folder: str | Path) -> str:
    """The model that an adapter names as its base, or "" if it names none."""
    with reading(f"--adapter {folder}"):
        config = json.loads(Path(folder, CONFIG).read_bytes())
        base = config.get("base_model_name_or_path") or ""
        if base and not HUB_ID.fullmatch(base) and not Path(base).is_dir():
            raise ValueError(f"its base {base!r} is not here; give that model with --model")
    return base


def read_record(folder: str | Path) -> State:
    """What an adapter says of itself. One that we did not write gives only its shape and base."""
    shape = read_shape(folder)
    config = json.loads(Path(folder, CONFIG).read_bytes())
    revision = config.get("revision")
    revisions = {config.get("base_model_name_or_path"): revision} if revision else {}

    with reading(f"--adapter {folder}: fetch {WEIGHTS} again, as it"):
        ours = json.loads(header_of(Path(folder, WEIGHTS)).get("spg", "{}"))
    with reading(f"--adapter {folder}"):
        return State({"--model": ours.pop("model", "")}, lora=shape, revisions=revisions, **ours)


def read_weights(folder: str | Path) -> dict[str, Tensor]:
    with reading(f"--adapter {folder}"):
        stored = safetensors.torch.load_file(Path(folder, WEIGHTS))
    return {name.removeprefix(PREFIX): tensor for name, tensor in stored.items()}


def save(
    folder: Path, state: State, weights: Mapping[str, Tensor], when_ready: Callable = lambda: None
) -> None:
    assert state.lora is not None
    model = state.fixed["--model"]
    config = {"peft_type": "LORA", "base_model_name_or_path": model or None} | state.lora
    config["revision"] = state.revisions.get(model)

    def write_config() -> None:
        write(folder / CONFIG, json.dumps(config))
        when_ready()

    # PEFT would object to keys of ours in its config, so they go in the header of the weights.
    ours = {"model": model} | {name: getattr(state, name) for name in RECORDED}
    tensors = {PREFIX + name: weight for name, weight in weights.items()}
    header = {"format": "pt", "spg": json.dumps(ours)}
    write_tensors(folder / WEIGHTS, tensors, header, write_config)
