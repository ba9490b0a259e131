"""What a run tells the user: its plan at the start, and its test scores."""

from __future__ import annotations

import importlib.metadata
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from spg_support.blocks import steps_per_block
from spg_support.console import say
from spg_support.ranks import RANKS
from spg_support.task import Splits

if TYPE_CHECKING:
    from spg import Settings, Trainer

PACKAGES = ("torch", "transformers", "safetensors")  # whose versions a run records


def announce(trainer: Trainer, data: Splits, usable: int) -> dict[str, Any]:
    """Say what is about to run, and on what. Returns the same for the summary.

    `usable` counts the training problems whose prompts fit the model.
    """
    weight = next(trainer.model.parameters())
    device = torch.cuda.get_device_name(weight.device) if weight.is_cuda else "cpu"
    trained = sum(p.numel() for p in trainer.weights.values())
    say(f"{trained:,} weights to train on {RANKS} x {device}, in {weight.dtype}")

    sizes = f"{usable} training, {len(data.validation)} validation, {len(data.test)} test problems"
    say(f"{trainer.task.name}: {sizes}")
    say(describe_plan(trainer.settings))

    for note in data.notes:
        say(note)
    too_long = len(data.train) - usable
    if too_long:
        say(f"Skipping {too_long} training prompt(s) too long for the model.")
    if not data.validation and not trainer.settings.eval_only:
        say("Warning: there is no validation set, so the run will keep its last weights.")

    return {
        "settings": asdict(trainer.settings),
        "device": device,
        "ranks": RANKS,
        "dtype": str(weight.dtype),
        "versions": {name: importlib.metadata.version(name) for name in PACKAGES},
    }


def describe_plan(s: Settings) -> str:
    work = f"{s.rounds} rounds of {s.prompts} prompts x {s.group_size} completions"
    if s.eval_only:
        work = "Test only"

    blocks = f"{s.gen_length // s.block_length} block(s) of {s.block_length} tokens"
    steps = steps_per_block(s.gen_length, s.denoise_steps, s.block_length)
    test_steps = steps_per_block(s.gen_length, s.eval_steps, s.block_length)
    return f"{work}; {blocks}, with {steps} step(s) each ({test_steps} in tests)"


def show_test(when: str, score: dict[str, Any]) -> None:
    lowest, highest = score["interval"]
    line = f"Test {when}: {score['accuracy']:.1%} of {score['n']} correct"
    line += f" (95% interval {lowest:.1%} to {highest:.1%})"
    for name, value in score.items():
        if value and name not in ("accuracy", "n", "interval"):
            line += f", {name} {value:.3g}"
    say(line)
