"""A model and a task of your own, trained by the paper's recipe with nothing of ours but spg.py.

    python -m examples.sorting --seed 0

The prompt is eight digits, and the reward is 1 for sorting them upwards. In pretraining the model
mostly sees them sorted downwards. So RL brings out what it can already do, as it does at 8B.
"""

import argparse
from random import Random

import torch
from torch import Tensor, nn

import spg

DIGITS = "012345"
LENGTH = 8


class Transformer(nn.Module):
    """Any network whose attention looks both ways will do. `spg.Model` says what it must offer."""

    mask_id = len(DIGITS)
    eos_id = len(DIGITS) + 1
    context = 2 * LENGTH  # the longest prompt, and then the completion

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        vocabulary = len(DIGITS) + 2
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(self.context, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True)
        # Nested tensors are for rows that are padded on the right, and ours are on the left.
        self.layers = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor, is_real: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
        # Positions count from the right, so the padding on the left shifts nothing.
        T = ids.shape[1]
        x = self.tokens(ids) + self.positions.weight[-T:]  # (rows, T, width)
        x = self.layers(x, src_key_padding_mask=~is_real)
        return self.head(x[at])


class Digits:
    """The tokenizer. Each digit is its own token."""

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return [DIGITS.index(digit) for digit in text]

    def decode(self, ids: list[int]) -> str:
        return "".join(DIGITS[i] for i in ids)


class Sorting:
    """The task."""

    def prompt(self, problem: spg.Problem) -> str:
        return problem["digits"]

    def grade(self, problem: spg.Problem, text: str) -> tuple[float, bool]:
        is_correct = list(text) == sorted(problem["digits"])
        return float(is_correct), is_correct


def teacher(problem: spg.Problem, rng: Random) -> str:
    is_downwards = rng.random() < 0.6
    return "".join(sorted(problem["digits"], reverse=is_downwards))


def main(seed: int, warm_steps: int = 2000, rounds: int = 100) -> None:
    # Draw distinct problems, and set some aside for the test.
    rng = Random(0)
    drawn = {"".join(rng.choices(DIGITS, k=LENGTH)) for _ in range(10_000)}
    problems = [{"digits": digits} for digits in rng.sample(sorted(drawn), len(drawn))]
    test, train = problems[:256], problems[256:]

    # We write two blocks, a token at a time. All that we leave out is as in the paper: the mixture
    # with omega = 0.5, block-wise masks, m = 2 copies, mu = 4 updates a round, and AdamW.
    settings = spg.Recipe(
        gen_length=LENGTH,
        block_length=LENGTH // 2,
        denoise_steps=LENGTH,
        light_masking=0.15,  # This hides part of the prompt. If your task learns badly, try 0.
        lr=1.5e-4,
        warm_steps=warm_steps,
        rounds=rounds,
        seed=seed,
    )
    torch.manual_seed(seed)
    trainer = spg.Trainer(Sorting(), Transformer(), Digits(), settings)

    spg.warm_start(trainer, train, teacher, peak_lr=5e-3)
    before, _ = trainer.evaluate(test, "test")
    trainer.learn(train)
    after, _ = trainer.evaluate(test, "test")
    print(f"Sorted upwards: {before['accuracy']:.1%} before SPG, and {after['accuracy']:.1%} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Teach a small transformer to sort, by SPG.")
    parser.add_argument("--seed", type=int, default=0)
    torch.set_num_threads(1)  # The tensors are too small to share out.
    main(parser.parse_args().seed)
