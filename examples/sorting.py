"""A model of your own, trained on the sorting task of `spg.demo` with nothing of ours but spg.py.

    python -m examples.sorting --seed 0

`spg.Model` says what a model must offer. This one is made of torch's own layers.
"""

import argparse

import torch
from torch import Tensor, nn

import spg

TOKENS = spg.TinyTokenizer.tokens


class Transformer(nn.Module):
    """Any network whose attention looks both ways will do."""

    mask_id = TOKENS.index("<mask>")
    eos_id = TOKENS.index("<eos>")
    context = 12  # the longest prompt, and then the completion

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.tokens = nn.Embedding(len(TOKENS), width)
        self.positions = nn.Embedding(self.context, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True)
        # Nested tensors are for rows that are padded on the right, and ours are on the left.
        self.layers = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)
        self.head = nn.Linear(width, len(TOKENS))

    def forward(self, ids: Tensor, is_real: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
        # Positions count from the right, so the padding on the left shifts nothing.
        T = ids.shape[1]
        x = self.tokens(ids) + self.positions.weight[-T:]  # (rows, T, width)
        x = self.layers(x, src_key_padding_mask=~is_real)
        return self.head(x[at])


def main(seed: int, warm_steps: int = 2000, rounds: int = 100) -> None:
    """This network learns more slowly than spg.py's own, so it gets more steps."""
    torch.manual_seed(seed)
    spg.demo(Transformer(), seed=seed, warm_steps=warm_steps, rounds=rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Teach a small transformer to sort, by SPG.")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # The tensors are too small to share out.
    main(parser.parse_args().seed)
