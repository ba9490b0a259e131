"""The tiny model: LLaDA's network, small enough to train in full on a CPU."""

import re
from typing import Any

from spg_support.llada import Network

# The settings that differ from the paper's. A task's `tiny_defaults` may override these in turn.
TINY_DEFAULTS: dict[str, Any] = {
    "tiny": True,
    "warm_steps": 20,
    "rounds": 5,
    "prompts": 12,
    "updates": 1,
    "beta": 1.0,
    "lr": 5e-4,
    "lr_half_life": 200,
    "max_grad_norm": 1.0,
    "light_masking": 0.0,  # It would hide a puzzle's clues.
    "gen_length": 8,
    "block_length": 4,
    "denoise_steps": 4,
    "temperature": 1.0,
    "eval_every": 0,
    "save_every": 40,
}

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
