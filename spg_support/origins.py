"""Where a run starts: from nothing, or from the weights of --resume, --from-run or --adapter."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from spg_support import adapters, flags, stored
from spg_support.checkpoint import DATA, State, of_kind, overwrite
from spg_support.show import say

if TYPE_CHECKING:
    from spg import Model, Settings, Trainer

OPTIMIZER_KINDS = ("step", "exp_avg", "exp_avg_sq", "momentum")  # all that AdamW and Muon keep


def fingerprint(model: Model) -> str:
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
    read_weights: Callable[[], dict[str, Tensor]]

    def copy_into(self, model: Model) -> None:
        """Overwrite the weights that train, unless the stored ones are for another model."""
        if self.state.base and self.state.base != fingerprint(model):
            base = self.state.fixed["--model"] or "its program's own model"
            raise ValueError(f"{self.name} was trained on other base weights: those of {base}")

        # Another rank shows in the shapes, but another alpha would only change the scale.
        lora = getattr(model, "lora", None)
        if lora and self.state.lora and lora["lora_alpha"] != self.state.lora["lora_alpha"]:
            alphas = f"{self.state.lora['lora_alpha']}, and this model {lora['lora_alpha']}"
            raise ValueError(f"{self.name} has the LoRA alpha {alphas}")

        found = self.read_weights()
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name in [*weights, *found]:
            has = list(found[name].shape) if name in found else "absent"
            needs = list(weights[name].shape) if name in weights else "absent"
            if has != needs:
                raise ValueError(f"{self.name} does not fit: its {name} is {has}, and not {needs}")
        overwrite(weights, found)


def of_run(s: Settings, has_own_model: bool) -> Origin:
    """The best weights of --from-run, or with --first or --last those."""
    name = f"--from-run {s.from_run}"
    state, _ = stored.read_to_start(s.from_run, "--from-run", s.adapter, with_tensors=False)
    if not state.before:
        raise ValueError(f"{name} was stopped before it had saved any weights")
    if state.fixed["--tiny"] != s.tiny:
        raise ValueError(f"{name} trained {'no' if s.tiny else 'the'} tiny model")
    if not (has_own_model or s.tiny or state.fixed["--model"]):
        raise ValueError(f"{name} trained a program's own model: use that program")
    no_first = f"--first: {s.from_run} has not kept its first weights; start anew with its flags"
    if s.first and not s.tiny:
        raise ValueError(no_first)

    def read_weights() -> dict[str, Tensor]:
        # A run that is still going may have saved since we looked.
        latest, tensors = stored.read(s.from_run, "--from-run", with_tensors=True)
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

    return Origin(name, state, read_weights)


def of_adapter(folder: str) -> Origin:
    record = adapters.read_record(folder)
    return Origin(f"--adapter {folder}", record, partial(adapters.read_weights, folder))


@dataclass
class Start:
    state: State  # the run's own: new, or with --resume from its checkpoint
    tensors: dict[str, Tensor]  # and that checkpoint's, if it has any yet
    origin: Origin | None
    old_limit: int  # the --eval-limit that a resumed run had

    def load_into(self, trainer: Trainer) -> None:
        """Give the trainer any stored weights. Only a resumed run has an optimiser's state too."""
        if self.origin:
            self.origin.copy_into(trainer.model)
        for kind in OPTIMIZER_KINDS:
            for name, tensor in of_kind(self.tensors, kind).items():
                weight = trainer.weights[name]
                trainer.optimizer.state[weight][kind] = tensor.to(weight.device)


def resumed(s: Settings, new: State, old: State, has_own_model: bool) -> State:
    """The checkpoint's state, if it is that of the run which the settings describe."""
    # A setting that is younger than the checkpoint had its own default.
    then = flags.to_store(type(s)(), is_changeable=False) | old.fixed
    now = new.fixed | {DATA: then[DATA]}  # That is compared once the data is loaded.
    if old.base or has_own_model or s.model == then["--model"]:
        then["--model"] = now["--model"]  # It may have moved. Its weights are checked later.
    for flag in ("--adapter", "--from-run"):  # They need not be repeated, or still be there.
        if not now[flag] or os.path.abspath(now[flag]) == os.path.abspath(then[flag]):
            now[flag] = then[flag]
        elif Path(now[flag]).name == Path(then[flag]).name and not os.path.exists(then[flag]):
            then[flag] = now[flag]  # It has moved.
    for flag in [*now, *then]:
        if now.get(flag) != then.get(flag):
            values = f"{then.get(flag)!r}, and not {now.get(flag)!r}"
            raise ValueError(f"--resume: the run's {flag} is {values}")

    if old.own_code is not None and old.own_code != new.own_code:
        parts = " and ".join(sorted(set(old.own_code) ^ set(new.own_code or [])))
        raise ValueError(f"--resume: {s.out} was trained with another {parts}; use its program")

    done = len(old.metrics)
    if s.rounds < done:
        raise ValueError(f"--rounds must be at least the {done} that the checkpoint has run")
    return replace(old, fixed=now, changeable=new.changeable, own_code=new.own_code)


def start_of(s: Settings, task_name: str, own_code: list[str], has_own_model: bool) -> Start:
    fixed = flags.to_store(s, is_changeable=False) | {"--task": task_name}
    state = State(fixed, flags.to_store(s, is_changeable=True), own_code)
    tensors: dict[str, Tensor] = {}
    old_limit = 0
    if s.resume:
        old, tensors = stored.read_to_start(s.out, "--resume", s.adapter, with_tensors=True)
        state = resumed(s, state, old, has_own_model)
        old_limit = old.changeable.get("--eval-limit", 0)

    origin = None
    if tensors:
        origin = Origin(f"--resume: {s.out}", state, partial(of_kind, tensors, "now"))
    elif s.from_run:
        origin = of_run(s, has_own_model)
    elif s.adapter:
        origin = of_adapter(s.adapter)

    # Weights have seen what their origin has. Of a program's own model, we know nothing.
    is_fresh = not (state.fixed["--adapter"] or state.fixed["--from-run"])
    past = origin.state if origin else State(fixed={})
    state.lora = past.lora
    state.revisions = past.revisions | state.revisions
    state.seen = past.seen
    state.only_validated = past.only_validated
    state.preambles = past.preambles
    state.seen_all = (is_fresh or past.seen_all) and not has_own_model
    return Start(state, tensors, origin, old_limit)
