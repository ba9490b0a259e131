"""LLaDA's network: a Llama whose attention looks both ways. The tiny model is a small one.

The layers are named as in LLaDA's checkpoints, whose own code we never run.
Shapes: N rows, T tokens, D width, H heads, V vocabulary.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from spg import BlockCache
from spg_support.errors import check_fit

EVERYWHERE = ...  # As an index, this picks every position.


class Block(nn.Module):
    """One layer: attention, then a gated feed-forward network."""

    def __init__(self, width: int, heads: int, hidden: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.attn_norm = nn.RMSNorm(width, eps)
        self.ff_norm = nn.RMSNorm(width, eps)

        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)
        self.attn_out = nn.Linear(width, width, bias=False)

        self.ff_proj = nn.Linear(width, hidden, bias=False)  # the gate
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.ff_out = nn.Linear(hidden, width, bias=False)

    def forward(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        is_real: Tensor | None,
        at: Any,
        cache: BlockCache | dict | None,
    ) -> Tensor:
        """x (N, T, D) -> the layer's output[at]."""
        attended = self.attend(self.attn_norm(x), cos, sin, is_real, as_block_cache(cache))

        # From here on each position is on its own, so we can drop those that are not wanted.
        x = x[at] + self.attn_out(attended[at])
        return x + self.feed_forward(self.ff_norm(x))

    def attend(
        self, x: Tensor, cos: Tensor, sin: Tensor, is_real: Tensor | None, cache: BlockCache | None
    ) -> Tensor:
        N, T, D = x.shape
        q = self.q_proj(x).view(N, T, self.heads, -1)
        k = self.k_proj(x).view(N, T, self.heads, -1)
        v = self.v_proj(x).view(N, T, self.heads, -1)

        q = rotate(q, cos, sin).transpose(1, 2)  # (N, H, T, D / H)
        k = rotate(k, cos, sin).transpose(1, 2)
        v = v.transpose(1, 2)
        if cache is not None:
            k, v = cache.update(self, k, v)

        # There is no causal mask. Every token sees every other, except for the padding.
        is_visible = None if is_real is None else is_real[:, None, None, :]
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=is_visible)
        return attended.transpose(1, 2).reshape(N, T, D)

    def feed_forward(self, x: Tensor) -> Tensor:
        gate = F.silu(self.ff_proj(x))
        return self.ff_out(gate * self.up_proj(x))


class Network(nn.Module):
    def __init__(self, config: dict[str, Any], learn_positions: bool = False) -> None:
        super().__init__()
        width = config["d_model"]
        heads = config["n_heads"]
        hidden = config["mlp_hidden_size"]
        vocabulary = config["embedding_size"]
        eps = config["rms_norm_eps"]

        self.mask_id = config["mask_token_id"]
        self.eos_id = config["eos_token_id"]
        self.context = config["max_sequence_length"]
        self.theta = config["rope_theta"]
        self.head_width = width // heads
        self.hidden_width = hidden

        # To save memory, the backward pass can compute the activations again, for 38% more work.
        # With `recompute` on, it does so for batches of more than `recompute_above` tokens.
        self.recompute = False
        self.recompute_above = 0

        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Embedding(self.context, width) if learn_positions else None
        self.blocks = nn.ModuleList()
        for _ in range(config["n_layers"]):
            self.blocks.append(Block(width, heads, hidden, eps))
        self.ln_f = nn.RMSNorm(width, eps)
        self.ff_out = nn.Linear(width, vocabulary, bias=False)  # the head

    def forward(
        self,
        ids: Tensor,
        is_real: Tensor | None = None,
        at: Any = EVERYWHERE,
        cache: BlockCache | dict | None = None,
    ) -> Tensor:
        """ids (N, T) -> logits (N, T, V), or with at = (rows, columns) just logits[at].

        is_real (N, T) is False on padding.
        """
        # Any attention mask rules out the fastest kernel, so we pass one only when we must.
        if is_real is not None and not has_padding(is_real):
            is_real = None

        # Positions count from the right, so padding on the left shifts nothing.
        positions = torch.arange(-ids.shape[1], 0, device=ids.device)

        # Once the cache is filled, only the block's own tokens run.
        cache = as_block_cache(cache)
        if cache is not None and self.blocks[0] in cache.layers:
            ids = ids[:, cache.block]
            positions = positions[cache.block]
            rows, columns = at
            at = (rows, columns - cache.block.start)

        x = self.wte(ids)
        if self.wpe is not None:
            x = x + self.wpe(positions % self.context)
        cos, sin = rotary_angles(positions, self.head_width, self.theta)

        is_too_large = self.recompute and ids.numel() > self.recompute_above
        for block in self.blocks:
            # Nothing attends to the last layer's output, so it is needed only where we predict.
            wanted = at if block is self.blocks[-1] else EVERYWHERE
            if is_too_large and torch.is_grad_enabled():
                x = checkpoint(block, x, cos, sin, is_real, wanted, cache, use_reentrant=False)
            else:
                x = block(x, cos, sin, is_real, wanted, cache)
        return self.ff_out(self.ln_f(x))


def as_block_cache(cache: BlockCache | dict | None) -> BlockCache | None:
    """A caller may also give a dict with the "block", in which the layers then store."""
    if isinstance(cache, dict):
        return BlockCache(cache["block"], layers=cache) if cache else None
    return cache


def has_padding(is_real: Tensor) -> bool:
    """Finding out makes us wait for the GPU. A block's steps share one tensor, so we ask once."""
    if is_real.is_meta:  # It has no values to look at.
        return True
    edits = 0 if is_real.is_inference() else is_real._version
    return any_false(is_real, edits)


@lru_cache(maxsize=1)
def any_false(flags: Tensor, edits: int) -> bool:
    return not flags.all()


def rotary_angles(positions: Tensor, head_width: int, theta: float) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines that `rotate` takes. positions (T,) -> (T, 1, D / H) each.

    They are made afresh in float32. A stored table would be cast to bf16 with the weights, and be
    off by whole radians at far positions.
    """
    exponents = torch.arange(0, head_width, 2, device=positions.device) / head_width
    frequencies = theta**-exponents
    angles = positions[:, None, None] * frequencies
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn a head's two halves (a, b) into (a cos - b sin, b cos + a sin). (N, T, H, D / H)."""
    swapped = x.roll(x.shape[-1] // 2, dims=-1)  # (b, a)
    return torch.addcmul(x * cos, swapped, sin).to(x.dtype)


def copy_weights(source: str, stored: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """Overwrite weights with stored ones, which must have the same names and shapes."""
    check_fit(source, stored, weights)
    for name, weight in weights.items():
        weight.data.copy_(stored[name])


# ---- The tiny model, which is small enough to train in full on a CPU ----

CONFIG = {
    "d_model": 64,
    "n_heads": 4,
    "n_layers": 3,
    "mlp_hidden_size": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "embedding_size": 100,
    "mask_token_id": 1,
    "eos_token_id": 2,
    "max_sequence_length": 4096,
}


class TinyTokenizer:
    """One token for each answer tag and printable ASCII character. All others become token 0."""

    chat_template: str | None = None
    tokens = ["?", "<mask>", "<eos>", "<answer>", "</answer>", *map(chr, range(32, 127))]

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        pieces = re.findall(r"</?answer>|.", text, re.DOTALL)
        return [self.tokens.index(piece) if piece in self.tokens else 0 for piece in pieces]

    def decode(self, ids: list[int]) -> str:
        return "".join(self.tokens[i] for i in ids)


def tiny_model() -> Network:
    # Unlike LLaDA it also learns a table of positions: on a grid, where a token stands is most of
    # what it means.
    model = Network(CONFIG, learn_positions=True)

    # Whatever writes to the residual stream starts small. A quiet stream learns much faster.
    writers: list[Any] = [model.wte, model.wpe]
    for block in model.blocks:
        writers += [block.attn_out, block.ff_out]
    for layer in writers:
        layer.weight.data *= 0.05
    return model
