"""The stored weights that a run starts from: those of --resume, --from-run or --adapter."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from spg_support import adapters, checkpoint
from spg_support.checkpoint import State, of_kind
from spg_support.data import Splits
from spg_support.show import say


def fingerprint(model: Any) -> str:
    """Tell one base from another, by a hash of about a thousand entries of each frozen weight."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        if not weight.requires_grad:
            sample = weight.flatten()[:: weight.numel() // 997 + 1].cpu()

            # After both roundings it is the same, whichever dtype the model was loaded in.
            digest.update(sample.bfloat16().half().numpy().tobytes())
    return digest.hexdigest()[:16]


@dataclass
class Origin:
    name: str  # for messages, such as "--from-run runs/mine"
    state: State  # what is recorded about the weights
    lora: dict[str, Any] | None  # their shape, if they are an adapter's
    read_weights: Callable[[], dict[str, Tensor]]

    def copy_into(self, model: Any) -> None:
        """Overwrite the weights that train, unless the stored ones are for another model."""
        if self.state.base and self.state.base != fingerprint(model):
            base = self.state.fixed["--model"] or "its program's own model"
            raise ValueError(f"{self.name} was trained on other base weights: those of {base}")

        # Another rank shows in the shapes, but another alpha would only change the scale.
        lora = getattr(model, "lora", None)
        if lora and self.lora and lora["lora_alpha"] != self.lora["lora_alpha"]:
            alphas = f"{self.lora['lora_alpha']}, and this model {lora['lora_alpha']}"
            raise ValueError(f"{self.name} has the LoRA alpha {alphas}")

        stored = self.read_weights()
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name in [*weights, *stored]:
            has = list(stored[name].shape) if name in stored else "absent"
            needs = list(weights[name].shape) if name in weights else "absent"
            if has != needs:
                raise ValueError(f"{self.name} does not fit: its {name} is {has}, and not {needs}")
        for name, weight in weights.items():
            weight.data.copy_(stored[name])


def needs_its_adapter(folder: str, state: State) -> bool:
    """Version 0.1.0 stored no adapter's shape. Until its run writes one, only --adapter has it."""
    has_shape = state.lora or Path(folder, "adapter", adapters.CONFIG).exists()
    return bool(state.fixed["--adapter"]) and not has_shape


def lora_of(folder: str, state: State, adapter: str) -> dict[str, Any] | None:
    """The shape of a stored run's adapter. `adapter` says where its first one has moved to."""
    if state.lora or state.base or state.fixed["--tiny"]:
        return state.lora
    if needs_its_adapter(folder, state):
        return adapters.read_shape(adapter or state.fixed["--adapter"])
    if Path(folder, "adapter", adapters.CONFIG).exists():
        return adapters.read_shape(Path(folder, "adapter"))
    if not state.fixed["--model"]:  # a program's own
        return None
    shape = {"r": state.fixed["--lora-rank"], "lora_alpha": state.fixed["--lora-alpha"]}
    return shape | {"target_modules": ["q_proj", "k_proj", "v_proj", "up_proj"]}


def rebuilt_preambles(state: State, task: Any, data: Splits) -> dict[str, str]:
    """Formats 1 and 2 kept no worked examples. They follow from the test set, if it is at hand."""
    if state.fixed.get("--task") != task.name:
        return {}

    def is_the_run_s(splits: Splits) -> bool:
        *_, of_the_test = json.loads(state.fixed[checkpoint.DATA])
        return checkpoint.checksum(splits.test) == str([of_the_test])

    if not is_the_run_s(data):
        with suppress(ValueError):  # The file may be gone.
            data = task.load("", state.changeable.get("--eval-data", ""), True)
    return {task.name: data.preamble} if is_the_run_s(data) else {}


def named_base(s: Any) -> str:
    """The model that a resumed run or an adapter names as its base, or "" if none does."""
    if s.resume and s.out:
        return checkpoint.read_state(s.out, "--resume").fixed["--model"]
    return adapters.read_base(s.adapter) if s.adapter else ""


def of_run(s: Any, has_own_model: bool) -> Origin:
    """The best weights of --from-run, or with --first or --last those."""
    name = f"--from-run {s.from_run}"
    state = checkpoint.read_state(s.from_run, "--from-run")
    if not state.before:
        raise ValueError(f"{name} was stopped before it had saved any weights")
    if s.adapter and not needs_its_adapter(s.from_run, state):
        raise ValueError(f"{name} has its own weights, so it does not go with --adapter")
    if state.fixed["--tiny"] != s.tiny:
        raise ValueError(f"{name} trained {'no' if s.tiny else 'the'} tiny model")
    if not (has_own_model or s.tiny or state.fixed["--model"]):
        raise ValueError(f"{name} trained a program's own model: use that program")
    no_first = f"--first: {s.from_run} has not kept its first weights; start anew with its flags"
    if s.first and not s.tiny:
        raise ValueError(no_first)

    def read_weights() -> dict[str, Tensor]:
        # A run that is still going may have saved since we looked.
        latest, tensors = checkpoint.read(s.from_run, "--from-run", with_tensors=True)
        if s.first:
            kind, round = "first", 0
        elif s.last or latest.best_round is None:  # Before any validation, the last must do.
            kind, round = "now", len(latest.metrics)
        else:
            kind, round = "best", latest.best_round

        weights = of_kind(tensors, kind)
        if not weights:
            raise ValueError(no_first)
        say(f"Starting from the weights that {s.from_run} had after round {round}")
        return weights

    return Origin(name, state, lora_of(s.from_run, state, s.adapter), read_weights)


def of_adapter(folder: str) -> Origin:
    record = adapters.read_record(folder)
    return Origin(f"--adapter {folder}", record, record.lora, lambda: adapters.read_weights(folder))


def of_start(s: Any, has_own_model: bool) -> Origin | None:
    """Where a run that has no weights of its own yet takes them from, if from anywhere."""
    if s.from_run:
        return of_run(s, has_own_model)
    if s.adapter:
        return of_adapter(s.adapter)
    return None
