"""The sampler's blocks: how many steps each one gets, and the cache that makes them cheap."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from spg_support.errors import InputError


def steps_per_block(gen_length: int, denoise_steps: int, block_length: int) -> int:
    """An equal share of the steps, but at least one, and at most one for each token."""
    if gen_length % block_length:
        message = f"gen_length {gen_length} must be a multiple of block_length {block_length}"
        raise InputError(message)
    blocks = gen_length // block_length
    share = denoise_steps // blocks
    return min(max(share, 1), block_length)


@dataclass
class BlockCache:
    """Every layer's keys and values, kept while one block is written (arXiv 2505.22618).

    The block's first step runs the whole sequence and fills the cache. Its other steps run only the
    block's own tokens. That is an approximation: attention looks both ways, so the entries outside
    the block go stale as it fills.
    """

    block: slice  # the columns being written
    layers: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def update(self, layer: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store what a layer has just computed. Returns its keys and values for all columns."""
        if layer in self.layers:
            all_keys, all_values = self.layers[layer]  # (rows, heads, T, head width)
            all_keys[:, :, self.block] = keys
            all_values[:, :, self.block] = values
        else:
            self.layers[layer] = (keys, values)
        return self.layers[layer]


def as_block_cache(cache: BlockCache | dict | None) -> BlockCache | None:
    """A caller may also give a dict with the "block", in which the layers then store."""
    if isinstance(cache, dict):
        return BlockCache(cache["block"], layers=cache) if cache else None
    return cache


class CachedModel(nn.Module):
    """A model that passes one cache to every call."""

    def __init__(self, model: Any, cache: BlockCache) -> None:
        super().__init__()
        self.model = model
        self.cache = cache
        self.mask_id = model.mask_id

    def forward(self, ids: Tensor, is_real: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
        return self.model(ids, is_real, at, self.cache)


def with_block_cache(model: Any, block: slice) -> Any:
    return CachedModel(model, BlockCache(block))
