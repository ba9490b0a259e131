"""How a setting is declared, and which values are refused. spg.py lists the settings themselves."""

from __future__ import annotations

import os
from dataclasses import Field, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spg_support.errors import InputError
from spg_support.lora import check_adapter

if TYPE_CHECKING:
    from spg import Settings

# Far above any real run's. Past these a slip of the finger would hang, or fill the memory.
CEILINGS = {
    "prompts": 10_000,
    "group_size": 1000,
    "updates": 1000,
    "copies": 1000,
    "gen_length": 32_768,
    "block_length": 32_768,
    "lora_rank": 4096,
    "rounds": 10_000_000,
    "warm_steps": 10_000_000,
    "beta": 10_000,
    "lr": 100,
    "temperature": 1000,
}
MOST_ROLLOUTS = 100_000  # in one round


def flag(group: str, default: Any, help: str, least: float = 0, most: float = 1e12) -> Any:
    """A field of the settings. On --resume, only the groups "run" and "memory" may change."""
    return field(default=default, metadata={"group": group, "help": help, "range": (least, most)})


def dashed(setting: Field) -> str:
    return "--" + setting.name.replace("_", "-")


def with_zeros_filled(s: Settings) -> Settings:
    """A copy of the settings, in which each 0 that stands for "choose for me" is a real number."""
    denoise_steps = s.denoise_steps or s.gen_length // 2
    return replace(
        s,
        denoise_steps=denoise_steps,
        eval_steps=s.eval_steps or denoise_steps,
        # For LLaDA on a GPU, memory.py has chosen these already. The others get the defaults.
        batch_tokens=s.batch_tokens or type(s).batch_tokens,
        rollout_tokens=s.rollout_tokens or type(s).rollout_tokens,
    )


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
    if s.adapter and not s.resume and not s.from_run:
        check_adapter(s.adapter)
    if s.last and not s.from_run:
        raise InputError("--last needs --from-run")
    if s.ask and (s.resume or s.check):
        raise InputError("--ask does not go with --resume or --check: name a run with --from-run")
    if not os.access(nearest_existing(Path(s.out)), os.W_OK | os.X_OK):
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
    most = min(most, CEILINGS.get(setting.name, most))
    if value > most:
        raise InputError(f"{dashed(setting)} must be at most {most:,.13g}")
    if not value >= least:  # Put this way round, it refuses NaN too.
        raise InputError(f"{dashed(setting)} must be at least {least:g}")


def nearest_existing(folder: Path) -> Path:
    """The folder itself if it exists, or else the one above it in which it would be made."""
    nearest = folder.absolute()
    while not os.path.exists(nearest):
        nearest = nearest.parent
    return nearest
