"""Muon, the optimiser that the tiny model needs in place of the paper's AdamW.

The gradient of a weight matrix is lopsided: a few directions are large, and the rest are faint.
Muon (Jordan et al., 2024) steps equally far in all of them. If the singular value decomposition
of the momentum is U S V^T, its step is U V^T, which has 1 in place of every singular value.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.99)  # Adam's memory for the gradient, and for its square
MOMENTUM = 0.9  # Muon's memory for the gradient


class Muon(torch.optim.Optimizer):
    """Muon for the matrices inside the blocks, and Adam for the rest, with no weight decay.

    The embeddings and the head are tables with a row for each token, and the norms' gains are
    vectors. Neither maps one hidden state to another, which is what Muon's step is made for.

    torch.optim.Muon computes in bfloat16, which is slow on most CPUs, so ours uses float32.
    """

    def __init__(self, weights: dict[str, nn.Parameter], lr: float = 1e-3) -> None:
        super().__init__([{"params": list(weights.values())}], {"lr": lr})  # There may be none.

        # Matrices of one shape go together: a stack of small ones is far quicker than each alone.
        self.stacks: dict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        self.others: list[nn.Parameter] = []
        for name, weight in weights.items():
            if "blocks." in name and weight.ndim == 2:
                self.stacks[weight.shape].append(weight)
            else:
                self.others.append(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        lr = self.param_groups[0]["lr"]
        for matrices in self.stacks.values():
            self.muon_step(matrices, lr)
        for weight in self.others:
            self.adam_step(weight, lr)

    def muon_step(self, matrices: list[nn.Parameter], lr: float) -> None:
        """Move matrices of one shape, each along its own orthogonalised momentum."""
        momenta = torch.stack([self.look_ahead(matrix) for matrix in matrices])
        directions = orthogonalise(momenta)

        # The entries of U V^T have a size of 1 / sqrt(the longer side), and those of Adam's steps
        # about 0.2. We match the two, so that one learning rate serves both (Liu et al., 2025).
        scale = 0.2 * math.sqrt(max(matrices[0].shape))
        for matrix, direction in zip(matrices, directions):
            matrix.sub_(direction, alpha=lr * scale)

    def look_ahead(self, matrix: nn.Parameter) -> Tensor:
        """Add the gradient to the momentum. Returns Nesterov's guess at the next momentum."""
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)

        state["momentum"] = MOMENTUM * state["momentum"] + matrix.grad
        return MOMENTUM * state["momentum"] + matrix.grad

    def adam_step(self, weight: nn.Parameter, lr: float) -> None:
        """Move each entry by its mean gradient, over the root of its mean square."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)

        state["step"] += 1
        state["exp_avg"].lerp_(weight.grad, 1 - BETAS[0])
        state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - BETAS[1])

        # Both means began at 0, so at first they are too small by a known factor.
        steps = state["step"].item()
        mean = state["exp_avg"] / (1 - BETAS[0] ** steps)
        mean_square = state["exp_avg_sq"] / (1 - BETAS[1] ** steps)
        weight.addcdiv_(mean, mean_square.sqrt() + 1e-8, value=-lr)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Turn each U S V^T into about U V^T, by Newton-Schulz steps. (N, rows, columns) -> the same.

    A real decomposition is slow. But X X^T X = U S^3 V^T, so products of X can apply an odd
    polynomial to the singular values, and leave U and V alone:

        s  ->  a s + b s^3 + c s^5

    This one is steep at 0. Five times over, it takes any s from 0.002 to 1 to between 0.68 and
    1.21, which is near enough to 1.
    """
    a, b, c = 3.4445, -4.7750, 2.0315

    # X X^T is smaller if X lies on its long side.
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return orthogonalise(matrices.mT).mT

    # No singular value exceeds the norm, so this brings them all to 1 or below.
    norms = matrices.norm(dim=(1, 2), keepdim=True)
    x = matrices.float() / norms.clamp(min=1e-7)

    for _ in range(5):
        gram = x @ x.mT  # U S^2 U^T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
