"""See the sandwich, on models small enough that nothing is estimated.

    python -m examples.sandwich

It shows how the bounds lie round log pi, why a bad completion needs the upper one, and how typical
that need is. A completion is L tokens from a vocabulary of V.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from examples.toy import Toy, exact_elbo, exact_eubo, log_likelihood

L = 4
V = 3
MODELS = 100
BETAS = [1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0]

# The three quantities, each a function of a model and a completion.
QUANTITIES: dict[str, Callable] = {
    "ELBO": exact_elbo,
    "log π": log_likelihood,
    "EUBO": partial(exact_eubo, beta=1.5),
}
BOUNDS = ["ELBO", "EUBO"]

Cases = list[tuple[Toy, Tensor]]


def sample_cases() -> Cases:
    """Random models, each with a completion x (1, L) that it wrote itself."""
    every = torch.tensor(list(product(range(V), repeat=L)))
    stream = torch.Generator().manual_seed(0)

    cases = []
    for seed in range(MODELS):
        model = Toy(L, V, seed)
        chances = log_likelihood(model, every).exp()
        x = every[torch.multinomial(chances, 1, generator=stream)]
        cases.append((model, x))
    return cases


# ---- 1. The bounds ----


@torch.no_grad()
def show_bounds(cases: Cases) -> tuple[Tensor, Tensor]:
    """Returns how far above log pi the ELBO is, (cases,), and the EUBO, (betas, cases)."""
    print(f"1. The bounds on {len(cases)} random models of {L} tokens: their means and failures")
    log_pi = torch.cat([log_likelihood(model, x) for model, x in cases])
    elbo = torch.cat([exact_elbo(model, x) for model, x in cases])
    print(f"   ELBO              {elbo.mean():7.3f}   above log pi in {(elbo > log_pi).sum()}")
    print(f"   log pi            {log_pi.mean():7.3f}")

    eubos = []
    for beta in BETAS:
        eubo = torch.cat([exact_eubo(model, x, beta) for model, x in cases])
        failures = (eubo < log_pi).sum()
        print(f"   EUBO, beta = {beta:<5g}{eubo.mean():7.3f}   below log pi in {failures}")
        eubos.append(eubo)
    print(f"   Below beta = {L}, the number of tokens, only beta / {L} times it is a sure bound.")
    return elbo - log_pi, torch.stack(eubos) - log_pi


# ---- 2. Why lowering the floor is not enough ----


class TwoOrders(nn.Module):
    """A `spg.Model` of two tokens and one weight.

    x = (0, 0) has chance p^2 if it is written right to left, and (1 - p)^2 left to right.
    """

    mask_id = 2
    eos_id = 3
    context = 2

    def __init__(self, p: float) -> None:
        super().__init__()
        self.logit = nn.Parameter(torch.tensor(p, dtype=torch.float64).logit())

    def forward(self, ids: Tensor, is_real: Tensor | None = None, at: Any = ...) -> Tensor:
        # Each position can tell the order from whether the other one has been written.
        is_shown = ids != self.mask_id
        left_is_second = is_shown[:, 1]
        right_is_first = ~is_shown[:, 0]
        is_right_to_left = torch.stack([left_is_second, right_is_first], dim=-1)  # (N, 2)

        # Token 0 has chance p in that order, and 1 - p in the other. The mask has none.
        token_0 = torch.where(is_right_to_left, self.logit, -self.logit)
        token_1 = torch.zeros_like(token_0)
        mask_token = torch.full_like(token_0, -1e4)
        return torch.stack([token_0, token_1, mask_token], dim=-1)[at]


def push_down(bound: str, steps: int = 20) -> dict[str, Tensor]:
    """Punish x by gradient descent on one bound. Returns each quantity's path, (steps + 1,)."""
    model = TwoOrders(p=0.9)
    x = torch.tensor([[0, 0]])

    paths = {name: torch.zeros(steps + 1) for name in QUANTITIES}
    for step in range(steps + 1):
        for name, quantity in QUANTITIES.items():
            paths[name][step] = quantity(model, x).item()
        (slope,) = gradient(QUANTITIES[bound], model, x)
        model.logit.data -= 0.5 * slope
    return paths


def gradient(quantity: Callable, model: nn.Module, x: Tensor) -> Tensor:
    """A quantity's gradient in all the weights, as one vector."""
    parts = torch.autograd.grad(quantity(model, x), list(model.parameters()))
    return torch.cat([part.flatten() for part in parts]).double()


def show_motive() -> None:
    print("\n2. Punishing a completion that is likely in one order and unlikely in the other")
    for bound in BOUNDS:
        paths = push_down(bound)
        fall = f"{paths[bound][0]:.2f} to {paths[bound][-1]:.2f}"
        pi = paths["log π"].exp()
        print(f"   The {bound} falls from {fall}: pi goes from {pi[0]:.2f} to {pi[-1]:.2f}")


# ---- 3. How typical that is ----


def show_how_typical(cases: Cases) -> None:
    print("\n3. That was built to fail. On the random models, the cosine with log pi's gradient is")
    exact = torch.stack([gradient(log_likelihood, model, x) for model, x in cases])
    for bound in BOUNDS:
        gradients = torch.stack([gradient(QUANTITIES[bound], model, x) for model, x in cases])
        cosines = torch.cosine_similarity(exact, gradients)  # (cases,)
        error = cosines.std() / len(cases) ** 0.5
        mean = f"{cosines.mean():.3f} +- {error:.3f} (standard error)"
        print(f"   {bound}  {mean}, at worst {cosines.min():.3f}")
    print("   In parts 2 and 3, beta is 1.5.")


# ---- The plot and the command ----

COLOURS = {"ELBO": "C3", "log π": "black", "EUBO": "C2"}


def draw(elbo_gaps: Tensor, eubo_gaps: Tensor, path: Path) -> None:
    """One panel for part 1, and two for part 2."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12.6, 3.6), layout="constrained")
    left, *others = figure.subplots(1, 3)

    left.plot(BETAS, eubo_gaps, color="C2", alpha=0.12, linewidth=0.8)
    left.plot(BETAS, eubo_gaps.mean(dim=1), color="C2", label="EUBO: each model, and the mean")
    left.axhline(0, color="black", label="log π")
    left.axhline(elbo_gaps.mean(), color="C3", label="ELBO: the mean")
    left.axvline(L, color="grey", linestyle=":")
    left.set_title(f"The EUBO is a sure bound from β = {L}")
    left.set(xlabel="β", ylabel="bound − log π (nats)", ylim=(-2.7, None))
    left.legend(loc="lower right", fontsize="small")

    for axis, bound in zip(others, BOUNDS):
        paths = push_down(bound)
        for name, values in paths.items():
            axis.plot(values, color=COLOURS[name], label=name)
        pi = paths["log π"].exp()
        axis.set_title(f"Lowering the {bound}: π goes {pi[0]:.2f} → {pi[-1]:.2f}")
        axis.set(xlabel="gradient steps", ylabel="nats", ylim=(-3.5, -0.4), xticks=range(0, 21, 5))
        axis.legend(loc="lower right", title="β = 1.5")

    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"Wrote {path}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print and plot the ELBO, log pi and the EUBO.")
    parser.add_argument("--plot", help="where to save the plot [runs/sandwich.png]")
    given = parser.parse_args(argv).plot
    path = Path(given or "runs/sandwich.png").expanduser()
    can_draw = find_spec("matplotlib") is not None
    if given and not can_draw:
        sys.exit("error: --plot needs matplotlib: pip install matplotlib")
    torch.set_num_threads(1)  # The tensors are too small to share out.

    cases = sample_cases()
    elbo_gaps, eubo_gaps = show_bounds(cases)
    show_motive()
    show_how_typical(cases)

    if not can_draw:
        print("For a plot, run `pip install matplotlib` and then this command again.")
        return
    try:
        draw(elbo_gaps, eubo_gaps, path)
    except (OSError, ValueError) as error:
        sys.exit(f"error: --plot cannot be written: {error}")


if __name__ == "__main__":
    main()
