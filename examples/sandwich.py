"""See the sandwich, on models small enough that nothing is estimated.

    python -m examples.sandwich

It shows how the bounds lie round log pi, why a bad completion needs the upper one, and how typical
that need is. A completion is L tokens from a vocabulary of V.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from examples.toy import NEVER, Toy, exact_elbo, exact_eubo, gradient, log_likelihood, sequences
from experiments import figures
from spg_support.run.flags import Parser
from tasks import InputError

L = 4
V = 3
MODELS = 100
BETAS = [1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0]
BOUNDS: dict[str, Callable] = {"ELBO": exact_elbo, "EUBO": partial(exact_eubo, beta=1.5)}

# The tables below have their columns in the sandwich's order. There may be several EUBOs.
ELBO, LOG_PI, EUBO = 0, 1, 2


def sample_cases() -> list[tuple[Toy, Tensor]]:
    """Random models, each with a completion x (1, L) that it wrote itself."""
    every = sequences(L, V)
    stream = torch.Generator().manual_seed(0)

    cases = []
    for seed in range(MODELS):
        model = Toy(L, V, seed)
        chance = log_likelihood(model, every).exp()
        x = every[torch.multinomial(chance, 1, generator=stream)]
        cases.append((model, x))
    return cases


# ---- 1. The bounds ----


@torch.no_grad()
def show_bounds(cases: list[tuple[Toy, Tensor]]) -> Tensor:
    """Returns each case's ELBO, log pi, and EUBO at each beta. -> (cases, 2 + betas)"""
    rows = []
    for model, x in cases:
        eubos = [exact_eubo(model, x, beta) for beta in BETAS]
        rows.append(torch.cat([exact_elbo(model, x), log_likelihood(model, x), *eubos]))
    values = torch.stack(rows)

    print(
        f"1. The bounds, averaged over {len(cases)} random models of {L} tokens, "
        "and how often each fails"
    )
    elbo = values[:, ELBO]
    logp = values[:, LOG_PI]
    failures = (elbo > logp).sum()
    print(f"   ELBO              {elbo.mean():7.3f}   above log pi in {failures}")
    print(f"   log pi            {logp.mean():7.3f}")

    for column, beta in enumerate(BETAS, start=EUBO):
        eubo = values[:, column]
        failures = (eubo < logp).sum()
        print(f"   EUBO, beta = {beta:<5g}{eubo.mean():7.3f}   below log pi in {failures}")
    print(f"   The EUBO is sure to be a bound only from beta = {L}, the number of tokens.")
    return values


# ---- 2. Why lowering the floor is not enough ----


class TwoOrders(Toy):
    """Two tokens and one weight.

    x = (0, 0) has chance p^2 if it is written right to left, and (1 - p)^2 left to right.
    """

    def __init__(self, p: float) -> None:
        nn.Module.__init__(self)  # This skips the toy's own weights.
        self.length = 2
        self.vocabulary = 2
        self.mask_id = 2
        self.eos_id = 3
        self.logit = nn.Parameter(torch.tensor(p, dtype=torch.float64).logit())

    def forward(self, ids: Tensor, is_real: Tensor | None = None, at: Any = ...) -> Tensor:
        # Each position can tell the order from whether the other one has been written.
        is_shown = ids != self.mask_id
        left_is_second = is_shown[:, 1]
        right_is_first = ~is_shown[:, 0]
        is_right_to_left = torch.stack([left_is_second, right_is_first], -1)  # (n, 2)

        # Token 0 has chance p in that order, and 1 - p in the other.
        token_0 = torch.where(is_right_to_left, self.logit, -self.logit)
        token_1 = torch.zeros_like(token_0)
        mask_token = torch.full_like(token_0, NEVER)
        return torch.stack([token_0, token_1, mask_token], -1)[at]


def push_down(bound: Callable, steps: int = 20) -> Tensor:
    """Punish x by gradient descent on one bound.

    Returns the path: the ELBO, log pi and the EUBO at each step. -> (steps + 1, 3)
    """
    model = TwoOrders(p=0.9)
    x = torch.tensor([[0, 0]])
    lr = 0.5

    path = []
    for _ in range(steps + 1):
        # Record where we stand.
        lower = BOUNDS["ELBO"](model, x)
        upper = BOUNDS["EUBO"](model, x)
        path.append(torch.cat([lower, log_likelihood(model, x), upper]).detach())

        # Step downhill, in the model's one weight.
        slope = gradient(bound(model, x).sum(), model)[0]
        model.logit.data -= lr * slope
    return torch.stack(path)


def show_motive() -> dict[str, Tensor]:
    """Returns `push_down`'s path for each bound."""
    paths = {name: push_down(bound) for name, bound in BOUNDS.items()}

    print(
        "\n2. Punishing a completion that is likely in one order and unlikely in the other "
        "(beta = 1.5)"
    )
    for name, path in paths.items():
        bound = path[:, ELBO if name == "ELBO" else EUBO]
        pi = path[:, LOG_PI].exp()
        print(
            f"   The {name} falls from {bound[0]:.2f} to {bound[-1]:.2f}: "
            f"pi goes from {pi[0]:.2f} to {pi[-1]:.2f}"
        )
    return paths


# ---- 3. How typical that is ----


def gradients_of(score: Callable, cases: list[tuple[Toy, Tensor]]) -> Tensor:
    """The gradient of score(model, x) in each case. -> (cases, weights)"""
    return torch.stack([gradient(score(model, x).sum(), model) for model, x in cases])


def show_how_typical(cases: list[tuple[Toy, Tensor]]) -> None:
    print(
        f"\n3. That case was built to fail. On the {len(cases)} random models, "
        "the cosine with log pi's gradient is"
    )
    exact = gradients_of(log_likelihood, cases)
    for name, bound in BOUNDS.items():
        cosine = torch.cosine_similarity(exact, gradients_of(bound, cases))  # (cases,)
        error = cosine.std() / len(cases) ** 0.5
        print(
            f"   {name}  {cosine.mean():.3f} +- {error:.3f} (standard error), "
            f"at worst {cosine.min():.3f}"
        )


# ---- The plot and the command ----


def draw(values: Tensor, paths: dict[str, Tensor], left: Any, *others: Any) -> None:
    gaps = values - values[:, LOG_PI, None]
    figures.bound_gaps(left, BETAS, gaps[:, ELBO], gaps[:, EUBO:], n=L)
    for axis, (name, path) in zip(others, paths.items()):
        figures.descent(axis, name, path[:, ELBO], path[:, LOG_PI], path[:, EUBO])


def main(argv: list[str] | None = None) -> None:
    parser = Parser(description="Print and plot the ELBO, the exact log-likelihood and the EUBO.")
    parser.add_argument(
        "--plot", default="runs/sandwich.png", help="where to save the plot [%(default)s]"
    )
    flags = parser.parse_args(argv)
    torch.set_num_threads(1)  # The tensors are too small to share out.

    cases = sample_cases()
    values = show_bounds(cases)
    paths = show_motive()
    show_how_typical(cases)

    try:
        figures.save_plot(flags.plot, panels=3, draw=partial(draw, values, paths))
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
