"""A setting is obeyed or refused. These are the refusals, which come before any long work."""

import os
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from spg import Settings
from spg_support.console import as_flag, dashed, say
from spg_support.errors import InputError
from spg_support.model.lora import check_adapter
from spg_support.model.network import Network
from spg_support.run import checkpoint
from spg_support.run.checkpoint import CHECKPOINT_FILE
from spg_support.run.folder import nearest_existing
from spg_support.run.reuse import adapter_config, resumes_with_weights
from spg_support.task import Task, Teachers

MOST_ROLLOUTS = 100_000  # in one round. Far more would hang, or fill the memory.


def check_given(
    s: Settings, task: Task, given: dict[str, Any], stored: dict[str, Any], has_model: bool
) -> None:
    """What can be judged only by knowing which settings the user gave, and which are defaults."""
    if given.get("ask") == "":
        raise InputError("--ask is blank")
    if s.resume:
        return

    # An adapter that exists already has its shape.
    shape = {"lora_rank": "r", "lora_alpha": "lora_alpha"}
    if shape.keys() & given and (s.from_run or s.adapter) and not (s.tiny or has_model):
        config = adapter_config(s) or check_adapter(s.adapter)
        for name, key in shape.items():
            if given.get(name, config[key]) != config[key]:
                source = f"the adapter of {s.from_run or s.adapter} has {config[key]}"
                raise InputError(f"{as_flag(name)} {given[name]} is for a new adapter; {source}")

    # One command may be meant for both a laptop and a GPU, so these get only a warning.
    unused = []
    if s.tiny or has_model:
        unused += [*shape, "recompute", "keep_activations", "keep_template"]
    if s.from_run or has_model or not s.tiny:
        unused += ["warm_steps", "teacher"]
    elif not isinstance(task.demonstrate, Teachers):
        unused += ["teacher"]
    for name in unused:
        if given.get(name) and given[name] != stored.get(name):
            say(f"Warning: {as_flag(name)} has no effect on the model that this run starts from.")


def check_own_model(s: Settings, model: Any) -> None:
    if s.adapter and getattr(model, "adapter_folder", None) != Path(s.adapter):
        advice = "call spg.load_adapter(model, folder) first"
        raise InputError(f"--adapter is not loaded into a model that a program brings: {advice}")

    # A run names its adapter's weights as PEFT does for LLaDA. On another model none would load.
    is_training = not (s.eval_only or s.ask)
    if is_training and hasattr(model, "lora") and not isinstance(model, Network):
        raise InputError("add_lora is for spg.Network: adapt other models with the peft package")


def check_settings(s: Settings) -> None:
    """Refuse what cannot work, before any long work begins."""
    for setting in fields(s):
        check_range(setting, getattr(s, setting.name))

    if s.prompts * s.group_size > MOST_ROLLOUTS:
        raise InputError(f"--prompts times --group-size must be at most {MOST_ROLLOUTS:,}")
    if s.gen_length % s.block_length:
        raise InputError(
            f"--gen-length {s.gen_length} must be a multiple of --block-length {s.block_length}"
        )
    if s.tiny and (s.model or s.adapter):
        raise InputError(
            "--tiny does not go with --model or --adapter, and an --adapter needs its --model"
        )
    if s.adapter and not s.from_run and not resumes_with_weights(s):
        check_adapter(s.adapter)
    if (s.last or s.first) and not s.from_run:
        raise InputError(f"{'--last' if s.last else '--first'} needs --from-run")
    if s.last and s.first:
        raise InputError("--first does not go with --last")
    if s.ask and (s.resume or s.check):
        raise InputError("--ask does not go with --resume or --check: name a run with --from-run")
    needs_folder = s.out or not (s.ask or s.check)
    if needs_folder and not os.access(nearest_existing(Path(s.out)), os.W_OK | os.X_OK):
        raise InputError(f"--out {s.out or 'runs/'} is not a folder that can be written")
    if s.resume and (s.eval_only or not s.out):
        raise InputError("--resume needs --out, and does not go with --eval-only")
    if s.check and s.eval_only:
        raise InputError("--check tries out training, so it does not go with --eval-only")
    if s.recompute and s.keep_activations:
        raise InputError("--recompute does not go with --keep-activations")


def check_range(setting: Field, value: Any) -> None:
    if not isinstance(value, int | float):
        return
    least, most = setting.metadata["range"]
    if value > most:
        raise InputError(f"{dashed(setting)} must be at most {most:,.13g}")
    if not value >= least:  # Put this way round, it refuses NaN too.
        raise InputError(f"{dashed(setting)} must be at least {least:g}")


def check_source(s: Settings, has_model: bool) -> None:
    """Refuse, before a model is loaded, a --from-run that has no weights to give."""
    path = Path(s.from_run, CHECKPOINT_FILE)
    state = checkpoint.read_state(path, "--from-run")
    source = f"--from-run {s.from_run}"
    if state["before"] is None:
        raise InputError(f"{source} was stopped before it had saved any weights")
    if s.first and not any(name.startswith("first/") for name in checkpoint.names_in(path)):
        advice = "start a new run with its flags and --seed, which begins as it did"
        raise InputError(f"--first: {s.from_run} has not kept its first weights; {advice}")
    if s.adapter and ("lora" in state or not state["fixed"]["--adapter"]):
        raise InputError(f"{source} has its own weights, so it does not go with --adapter")
    if state["fixed"]["--tiny"] != s.tiny:
        kind = "the tiny model, and not LLaDA" if state["fixed"]["--tiny"] else "no tiny model"
        raise InputError(f"{source} trained {kind}")
    if not (has_model or s.tiny or state["fixed"]["--model"]):
        raise InputError(f"{source} trained a program's own model: use that program")


def refuse_if_used(s: Settings) -> None:
    """A new run must overwrite no other, unless that one failed before its first round."""
    folder = Path(s.out)
    if s.from_run and Path(s.from_run).resolve() == folder.resolve():
        raise InputError(f"--from-run {s.from_run} is also --out: choose another folder")

    has_rounds = (folder / "metrics.jsonl").exists()
    has_checkpoint = (folder / CHECKPOINT_FILE).exists()
    if has_checkpoint and not has_rounds:
        has_rounds = bool(checkpoint.read_state(folder / CHECKPOINT_FILE, "--out")["metrics"])

    # A test would leave its summary beside another run's checkpoint.
    if has_rounds or (folder / "summary.json").exists() or (has_checkpoint and s.eval_only):
        advice = "choose another folder"
        if has_checkpoint and s.eval_only:
            advice = f"to test it, pass --from-run {s.out} in place of --out"
        elif has_checkpoint:
            advice = "add --resume, or choose another folder"
        raise InputError(f"--out {s.out} already holds a run: {advice}")

    may_write_adapter = not s.eval_only or s.from_run
    if may_write_adapter and (folder / "adapter").exists():
        raise InputError(f"--out {s.out} already holds an adapter/: choose another folder")
