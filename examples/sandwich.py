"""See the sandwich, on models small enough that nothing is estimated: python -m examples.sandwich"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from examples.toy import Toy, exact_elbo, exact_eubo, gradient, log_likelihood, save_plot, sequences
from tasks import InputError

L, V, MODELS = 4, 3, 100
BETAS = [1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0]
BOUNDS: dict[str, Callable] = {"ELBO": exact_elbo, "EUBO": partial(exact_eubo, beta=1.5)}


def sample_cases() -> list[tuple[Toy, Tensor]]:
    """Random models, each with a completion x (1, L) that it wrote itself."""
    models, every, stream = [Toy(L, V, seed) for seed in range(MODELS)], sequences(L, V), torch.Generator()
    stream.manual_seed(0)
    return [(m, every[torch.multinomial(log_likelihood(m, every).exp(), 1, generator=stream)]) for m in models]


@torch.no_grad()
def show_bounds(cases: list[tuple[Toy, Tensor]]) -> Tensor:
    """Returns each case's ELBO, log pi, and EUBO at each beta. -> (cases, 2 + betas)"""
    rows = [[exact_elbo(m, x), log_likelihood(m, x), *(exact_eubo(m, x, beta) for beta in BETAS)] for m, x in cases]
    values = torch.stack([torch.cat(row) for row in rows])
    elbo, logp, eubos = values[:, 0], values[:, 1], values[:, 2:]
    print(f"1. The bounds, averaged over {len(cases)} random models of {L} tokens, and how often each fails")
    print(f"   ELBO              {elbo.mean():7.3f}   above log pi in {(elbo > logp).sum()}")
    print(f"   log pi            {logp.mean():7.3f}")
    for beta, eubo in zip(BETAS, eubos.T):
        print(f"   EUBO, beta = {beta:<5g}{eubo.mean():7.3f}   below log pi in {(eubo < logp).sum()}")
    print(f"   The EUBO is sure to be a bound only from beta = {L}, the number of tokens.")
    return values


class TwoOrders(Toy):
    """Two tokens and one weight. x = (0, 0) has chance p * p if written right to left, and (1 - p)^2 left to right."""

    def __init__(self, p: float) -> None:
        nn.Module.__init__(self)
        self.length, self.vocabulary, self.mask_id = 2, 2, 2
        self.logit = nn.Parameter(torch.tensor(p, dtype=torch.float64).logit())

    def forward(self, ids: Tensor, is_real: Tensor | None = None, at: Any = ...) -> Tensor:
        is_shown = ids != self.mask_id
        is_right_to_left = torch.stack([is_shown[:, 1], ~is_shown[:, 0]], -1)  # for each of the two positions
        zero = torch.where(is_right_to_left, self.logit, -self.logit)  # token 0's logit
        return torch.stack([zero, torch.zeros_like(zero), torch.full_like(zero, -1e4)], -1)[at]


def push_down(bound: Callable, steps: int = 20) -> Tensor:
    """Punish x by gradient descent on one bound. Returns the ELBO, log pi and the EUBO at each step, (steps + 1, 3)."""
    model, x, path = TwoOrders(0.9), torch.zeros(1, 2, dtype=torch.long), []
    for _ in range(steps + 1):
        path.append(torch.cat([f(model, x) for f in (BOUNDS["ELBO"], log_likelihood, BOUNDS["EUBO"])]).detach())
        model.logit.data -= 0.5 * gradient(bound(model, x).sum(), model)[0]
    return torch.stack(path)


def show_motive() -> dict[str, Tensor]:
    paths = {name: push_down(bound) for name, bound in BOUNDS.items()}
    print("\n2. Punishing a completion that is likely in one order and unlikely in the other (beta = 1.5)")
    for name, path in paths.items():
        (before, after), chance = path[[0, -1], 0 if name == "ELBO" else 2], path[:, 1].exp()
        print(f"   The {name} falls from {before:.2f} to {after:.2f}: pi goes from {chance[0]:.2f} to {chance[-1]:.2f}")
    return paths


def show_how_typical(cases: list[tuple[Toy, Tensor]]) -> None:
    print(f"\n3. That case was built to fail. On the {len(cases)} random models, the cosine with log pi's gradient is")
    exact = torch.stack([gradient(log_likelihood(m, x).sum(), m) for m, x in cases])
    for name, bound in BOUNDS.items():
        cosine = torch.cosine_similarity(exact, torch.stack([gradient(bound(m, x).sum(), m) for m, x in cases]))
        error = cosine.std() / len(cases) ** 0.5
        print(f"   {name}  {cosine.mean():.3f} +- {error:.3f} (standard error), at worst {cosine.min():.3f}")


def draw(values: Tensor, paths: dict[str, Tensor], left: Any, *others: Any) -> None:
    gaps = values - values[:, 1:2]
    left.plot(BETAS, gaps[:, 2:].T, color="C3", alpha=0.12, linewidth=0.8)
    left.plot(BETAS, gaps[:, 2:].mean(0), color="C3", linewidth=2.5, label="EUBO: each model, and the mean")
    left.axhline(0, color="black", label="log π")
    left.axhline(gaps[:, 0].mean(), color="C0", label="ELBO: the mean")
    left.axvline(L, color="grey", linestyle=":")
    left.set(title=f"The EUBO is a sure bound from β = {L}", xlabel="β", ylabel="bound − log π (nats)")
    left.set_ylim(bottom=-2.5)  # room for the legend
    left.legend(fontsize=9, loc="lower right")
    for axis, (name, path) in zip(others, paths.items()):
        for values, label, color in zip(path.T, ["ELBO", "log π", "EUBO, β = 1.5"], ["C0", "black", "C3"]):
            axis.plot(values, label=label, color=color)
        title = f"Lowering the {name}: π goes {path[0, 1].exp():.2f} → {path[-1, 1].exp():.2f}"
        axis.set(title=title, xlabel="gradient steps", ylabel="nats", ylim=(-3.5, -0.4), xticks=range(0, len(path), 5))
        axis.legend(fontsize=9, loc="lower right")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print and plot the ELBO, the exact log-likelihood and the EUBO.")
    parser.error = lambda message: sys.exit(f"error: {message}")  # type: ignore[method-assign, assignment]
    parser.add_argument("--plot", default="runs/sandwich.png", help="where to save the plot [%(default)s]")
    plot = parser.parse_args(argv).plot
    torch.set_num_threads(1)  # The tensors are too small to share out.
    cases = sample_cases()
    values, paths = show_bounds(cases), show_motive()
    show_how_typical(cases)
    try:
        save_plot(plot, 3, partial(draw, values, paths))
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
