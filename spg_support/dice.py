"""The sampler's random numbers.

torch.multinomial draws for a whole batch from one generator, so a completion would depend on its
neighbours. Instead each row rolls all its numbers beforehand, from a seed of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Dice:
    """For every row, step and position, two uniform numbers: for the token and for the order."""

    token_numbers: Tensor  # (rows, steps, L)
    order_numbers: Tensor
    first_column: int  # where the completion begins in a row of the model's input

    @staticmethod
    def roll(
        rows: int, steps: int, columns: range, seeds: list[int] | None, device: torch.device
    ) -> Dice:
        """Without seeds, the numbers come from torch's global generator."""
        pairs = []
        for row in range(rows):
            generator = torch.Generator().manual_seed(seeds[row]) if seeds else None
            pairs.append(torch.rand(steps, len(columns), 2, generator=generator))
        token_numbers, order_numbers = torch.stack(pairs).to(device).unbind(dim=-1)
        return Dice(token_numbers, order_numbers, columns.start)

    def of_rows(self, is_wanted: Tensor) -> Dice:
        return Dice(self.token_numbers[is_wanted], self.order_numbers[is_wanted], self.first_column)

    def for_tokens(self, step: int, columns: Tensor) -> Tensor:
        """columns (rows, k) -> (rows, k)"""
        return self.token_numbers[:, step].gather(1, columns - self.first_column)

    def for_order(self, step: int, columns: Tensor) -> Tensor:
        """columns (rows, k) -> (rows, k)"""
        return self.order_numbers[:, step].gather(1, columns - self.first_column)


def pick(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Sample with given uniform numbers. probabilities (..., V), uniform (...) -> tokens (...).

    Lay the probabilities end to end, and see whose stretch the number falls in:

        |--- token 0 ---|- 1 -|------ 2 ------|
        0                  ^                  1
    """
    ends = probabilities.cumsum(dim=-1, dtype=torch.float64)
    total = ends[..., -1:]  # 1, but for rounding
    tokens = torch.searchsorted(ends, uniform[..., None] * total, right=True)

    # NaN falls off the end. Keep it in the vocabulary, so that the sampler lives to report it.
    last_token = probabilities.shape[-1] - 1
    return tokens.squeeze(-1).clamp(max=last_token)
