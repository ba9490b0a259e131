"""From lists of tokens to tensors, in batches that fit in memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from spg import Completion, Model, Settings


def pad(
    model: Model, prompts: list[list[int]], completions: list[list[int]], length: int
) -> tuple[Tensor, Tensor]:
    """Lay out the model's input, so that all completions begin in one column.

        . . a b c   x y # #        . is padding, and # a mask
        d e f g h   z # # #        each completion is filled out to `length`

    Returns ids and is_real, both (rows, T). is_real is False on the padding.
    """
    device = next(model.parameters()).device
    width = max(len(prompt) for prompt in prompts)

    rows = []
    paddings = []
    for prompt, completion in zip(prompts, completions):
        padding = [model.eos_id] * (width - len(prompt))
        masks = [model.mask_id] * (length - len(completion))
        rows.append(padding + prompt + completion + masks)
        paddings.append(len(padding))

    ids = torch.tensor(rows, device=device)
    columns = torch.arange(width + length, device=device)
    is_real = columns >= torch.tensor(paddings, device=device)[:, None]
    return ids, is_real


def pad_right(rows: list[list], length: int, filler: int, device: torch.device) -> Tensor:
    """Fill each row out to `length`. -> (rows, length)"""
    return torch.tensor([row + [filler] * (length - len(row)) for row in rows], device=device)


def micro_batches(lengths: list[int], budget: int) -> list[list[int]]:
    """Group indices by like length, into batches of at most `budget` tokens with their padding.

    A row that is over the budget by itself still gets a batch.
    """
    longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])

    batches = []
    while longest_first:
        width = lengths[longest_first[0]]
        rows = max(budget // max(width, 1), 1)
        batches.append(longest_first[:rows])
        longest_first = longest_first[rows:]
    return batches


def cut_to_fit(batch: list[Completion], settings: Settings) -> list[list[Completion]]:
    """Cut an update's batch into parts of at most --batch-tokens, counting every masked copy."""
    lengths = [settings.copies * (len(c.prompt) + settings.gen_length) for c in batch]
    parts = micro_batches(lengths, settings.batch_tokens)
    return [[batch[i] for i in part] for part in parts]
