"""How many tokens fit on the GPU at once. `python -m experiments.memory` checks these sums.

Shapes: D width, F the feed-forward width, V vocabulary. Activations are bf16, at 2 bytes each.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from spg_support.devices import GIB
from spg_support.llada import Network

if TYPE_CHECKING:
    from spg import Settings

RESERVE = 1.5 * GIB  # for CUDA's workspaces and NCCL's buffers
USABLE_SHARE = 0.9  # The allocator loses some memory between tensors of changing sizes.
MOST_ROLLOUT_TOKENS = 32768  # By then any GPU is busy, and more would only cost memory.


@dataclass
class Plan:
    batch_tokens: int  # the largest backward pass that fits with its activations kept
    rollout_tokens: int


def plan(model: Network, s: Settings, free_bytes: float) -> Plan:
    """Size the batches for the memory that is free once the model and its adapter are loaded."""
    # Each weight that trains has yet to get a gradient and Adam's two averages, in float32. A pass
    # also keeps a bf16 copy of it.
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    to_come = trained * (3 * 4 + 2)
    room = (free_bytes - to_come - RESERVE) * USABLE_SHARE

    batch_tokens = int(room / bytes_to_train_on_a_token(model))
    rollout_tokens = int(room / bytes_to_sample_a_token(model, s))

    # A batch always holds one row, however small its budget. So 1 means one row at a time.
    return Plan(max(batch_tokens, 1), max(min(rollout_tokens, MOST_ROLLOUT_TOKENS), 1))


def bytes_to_train_on_a_token(model: Network) -> int:
    """What a forward pass keeps for the backward pass, if at worst the token is scored."""
    D, F, V = sizes(model)
    norms = 2 * (4 + 2) * D  # two of them, each with its input in float32 and its output
    attention = 4 * 2 * D  # queries, keys, values and the result
    feed_forward = 3 * 2 * F  # the gate before and after its SiLU, and what it multiplies
    head = 13 * V  # a little over three float32 tensors: the log-probabilities, and two gradients
    return len(model.blocks) * (norms + attention + feed_forward) + head


def bytes_to_sample_a_token(model: Network, s: Settings) -> float:
    """The sampler keeps only one layer's activations at a time, and any cache."""
    D, F, V = sizes(model)
    one_layer = 24 * D + 8 * F
    cache = len(model.blocks) * 2 * 2 * D if s.cache else 0  # keys and values

    # Logits are made for one block of each row. At worst a row has no prompt to share that cost.
    drawing = 28 * V * s.block_length / s.gen_length
    return one_layer + cache + drawing


def sizes(model: Network) -> tuple[int, int, int]:
    vocabulary, width = model.wte.weight.shape
    return width, model.hidden_width, vocabulary


def fit_to_gpu(model: Network, s: Settings, free_bytes: float) -> None:
    """Fill in the batch sizes that are 0, and recompute only the passes that would not fit."""
    planned = plan(model, s, free_bytes)
    s.batch_tokens = s.batch_tokens or planned.batch_tokens
    s.rollout_tokens = s.rollout_tokens or planned.rollout_tokens
    if not s.recompute:
        model.recompute_above = planned.batch_tokens
