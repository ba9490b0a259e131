"""Check the batch sizes that a GPU gets, against a trace of LLaDA-8B at its real size.

    python -m experiments.memory

It needs no GPU. The model's tensors have shapes but no data, and we add up the sizes of those that
are alive after each operation. The trace cannot see CUDA's workspaces or the allocator's waste.
"""

import argparse
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spg
from experiments.speed import (
    CARDS,
    REAL_LAYERS,
    REAL_WIDTH,
    free_on,
    random_llada,
    without_generators,
)
from spg import with_block_cache
from spg_support.model.gpu import GIB, fit_to_gpu
from spg_support.model.network import Network
from spg_support.run.flags import Parser


class Trace(TorchDispatchMode):
    """Follows the bytes of the tensors that are made inside a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = 0
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))

        # A view or an operation in place gives back memory that is counted already.
        known = {id(storage) for storage in storages_in([args, kwargs])}
        for storage in storages_in(result):
            if id(storage) not in known:
                self.alive += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result

    def release(self, size: int) -> None:
        self.alive -= size


def storages_in(nest: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


@contextmanager
def fused_attention() -> Iterator[None]:
    """Without data, torch would keep attention's T x T weights. A GPU's kernels do not."""

    def attend(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None) -> Tensor:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]

    with patch.object(F, "scaled_dot_product_attention", attend):
        yield


def trace_update(model: Network, rows: int, width: int, s: spg.Settings) -> int:
    """The peak bytes of a forward and backward pass that scores every token of the completions."""
    ids = torch.zeros(rows, width, dtype=torch.long, device="meta")
    scored = ids.new_zeros(rows * s.gen_length)
    with fused_attention(), without_generators(), Trace() as trace:
        logits = model(ids, None, (scored, scored))
        loss = F.cross_entropy(logits.float(), scored)
        del logits
        loss.backward()
    return trace.peak


@torch.no_grad()
def trace_rollout(model: Network, rows: int, width: int, s: spg.Settings) -> int:
    """The peak bytes of a block's first two steps, after which memory only falls."""
    ids = torch.zeros(rows, width, dtype=torch.long, device="meta")
    at = (ids.new_zeros(rows, 1), ids.new_zeros(rows, s.block_length))
    uniform = torch.zeros(rows, s.block_length, device="meta")
    predict = with_block_cache(model, slice(0, s.block_length)) if s.cache else model
    with fused_attention(), Trace() as trace:
        for _ in range(2):
            logits = predict(ids, None, at)
            spg.draw(logits, s.temperature, uniform, model.mask_id)
    return trace.peak


@dataclass
class Outcome:
    settings: spg.Settings
    completions: int  # in one backward pass
    is_recomputed: bool
    update_gib: float  # both peaks count the weights, the adapter, its gradient and Adam
    rollout_gib: float


def trace_card(card: int, prompt: int, cache: bool = True) -> Outcome:
    """What a GPU of `card` GB chooses for prompts of this length, and the memory that it takes."""
    model = random_llada(REAL_WIDTH, REAL_LAYERS, "meta")
    s = spg.Settings(batch_tokens=0, rollout_tokens=0, cache=cache)
    model.recompute = True
    fit_to_gpu(model, s, free_on(card, model))

    # The trainer makes the gradients beforehand, and Adam keeps two more tensors of their size.
    held = sum(weight.nbytes for weight in model.parameters())
    for weight in model.parameters():
        if weight.requires_grad:
            weight.grad = torch.zeros_like(weight)
            held += 3 * weight.nbytes

    width = prompt + s.gen_length
    completions = max(s.batch_tokens // (s.copies * width), 1)
    rows = completions * s.copies
    update = trace_update(model, rows, width, s)
    rollout = trace_rollout(model, max(s.rollout_tokens // width, 1), width, s)
    is_recomputed = rows * width > model.recompute_above
    return Outcome(s, completions, is_recomputed, (held + update) / GIB, (held + rollout) / GIB)


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", nargs="+", type=int, default=[200, 1200], help="their tokens")
    parser.add_argument("--exact", action="store_true", help="sample without the block cache")
    flags = parser.parse_args(argv)
    if not all(0 <= prompt <= 3840 for prompt in flags.prompts):
        parser.error("--prompts must be from 0 to 3840 tokens, which fills LLaDA's context")

    columns = ["GPU", "Usable, GiB", "Prompt", "`--batch-tokens`", "Completions a pass"]
    columns += ["Recomputed", "Update, GiB", "`--rollout-tokens`", "Rollout, GiB"]
    print(f"| {' | '.join(columns)} |\n|" + "---|" * len(columns))
    for card, usable in CARDS.items():
        for prompt in flags.prompts:
            found = trace_card(card, prompt, cache=not flags.exact)
            cells = [f"{card} GB", usable, prompt, found.settings.batch_tokens, found.completions]
            cells += ["yes" if found.is_recomputed else "no", f"{found.update_gib:.1f}"]
            cells += [found.settings.rollout_tokens, f"{found.rollout_gib:.1f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
