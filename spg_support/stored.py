"""Start from a stored run's weights (--from-run), or rebuild the adapter that it trained."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spg_support import checkpoint, lora
from spg_support.console import say
from spg_support.errors import InputError, check_fit
from spg_support.failures import CHECKPOINT_FILE, reading

if TYPE_CHECKING:
    from spg import Settings, Trainer


def check_source(s: Settings, has_model: bool) -> None:
    """Refuse, before a model is loaded, a --from-run that has no weights to give."""
    state = checkpoint.read_state(Path(s.from_run, CHECKPOINT_FILE), "--from-run")
    source = f"--from-run {s.from_run}"
    if state["before"] is None:
        raise InputError(f"{source} was stopped before it had saved any weights")
    if s.adapter and ("lora" in state or not state["fixed"]["--adapter"]):
        raise InputError(f"{source} has its own weights, so it does not go with --adapter")
    if state["fixed"]["--tiny"] != s.tiny:
        kind = "the tiny model, and not LLaDA" if state["fixed"]["--tiny"] else "no tiny model"
        raise InputError(f"{source} trained {kind}")
    if not (has_model or s.tiny or state["fixed"]["--model"]):
        raise InputError(f"{source} trained a program's own model: use that program")


def load_weights(trainer: Trainer) -> None:
    """Give the trainer the best weights of --from-run, or with --last its latest."""
    s = trainer.settings
    state, tensors = checkpoint.load(Path(s.from_run, CHECKPOINT_FILE), "--from-run")

    # A run that was stopped before its first validation has only its latest weights.
    if state["best_round"] and not s.last:
        weights = checkpoint.of_kind(tensors, "best")
        say(f"Starting from the best weights of {s.from_run}: round {state['best_round']}")
    else:
        weights = checkpoint.of_kind(tensors, "now")
        say(f"Starting from the last weights of {s.from_run}: round {len(state['metrics'])}")

    check_fit(f"--from-run {s.from_run}", weights, trainer.weights)
    for name, weight in trainer.weights.items():
        weight.data.copy_(weights[name])


def resumes_with_weights(s: Settings) -> bool:
    """Such a run has no more need of the --adapter or the --from-run that it began with."""
    path = Path(s.out, CHECKPOINT_FILE)
    return s.resume and path.exists() and checkpoint.read_state(path)["before"] is not None


def adapter_config(s: Settings) -> dict[str, Any] | None:
    """The shape of the adapter, if a stored run is going to give its weights."""
    if resumes_with_weights(s):
        folder, flag = Path(s.out), "--resume"
    elif s.from_run:
        folder, flag = Path(s.from_run), "--from-run"
    else:
        return None

    state = checkpoint.read_state(folder / CHECKPOINT_FILE, flag)
    if state.get("lora"):
        return state["lora"]

    # Version 0.1.0 did not store the config. A new adapter's follows from the settings.
    fixed = state["fixed"]
    if not fixed["--adapter"]:
        return lora.config_for(fixed["--lora-rank"], fixed["--lora-alpha"], lora.TARGETS)

    # Any other is in the run's own adapter once it has one, and in the adapter that it began with.
    for place in (folder / "adapter", s.adapter or fixed["--adapter"]):
        path = Path(place, lora.CONFIG_FILE)
        if path.exists():
            with reading(f"{flag}: {path}"):
                config = json.loads(path.read_bytes())
                return lora.config_for(config["r"], config["lora_alpha"], config["target_modules"])
    raise InputError(
        f"{flag}: {folder} began with the adapter {fixed['--adapter']}, whose {lora.CONFIG_FILE}"
        " it still needs. If that folder has moved, name it with --adapter"
    )
