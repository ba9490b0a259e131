"""Muon, against a singular value decomposition and against torch's own optimisers."""

import pytest
import torch
from torch import nn

from spg_support.muon import Muon, orthogonalise

SHAPES = [(12, 12), (24, 8), (8, 24)]


@pytest.mark.parametrize("shape", SHAPES)
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape):
    torch.manual_seed(0)
    u, _, vt = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    values = torch.logspace(0, -2, min(shape))
    sizes = torch.tensor([1e-3, 1, 1e3])[:, None, None]  # No matrix may depend on its neighbours.

    in_their_basis = u.mT @ orthogonalise(sizes * (u * values) @ vt) @ vt.mT

    levelled = in_their_basis.diagonal(dim1=1, dim2=2)
    assert levelled.min() > 0.68 and levelled.max() < 1.21
    torch.testing.assert_close(in_their_basis, levelled.diag_embed(), atol=1e-3, rtol=0)


def test_a_matrix_without_a_gradient_stays_where_it_is():
    assert not orthogonalise(torch.zeros(1, 4, 4)).any()


def after_five_steps(make_optimizer, shapes):
    """Where weights that start at 0 end up, under gradients that are the same in every call."""
    torch.manual_seed(0)
    weights = {name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}
    optimizer = make_optimizer(weights)
    optimizer.param_groups[0]["lr"] = 0.1
    for _ in range(5):
        for weight in weights.values():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    return list(weights.values())


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from version 2.9")
def test_the_blocks_matrices_move_as_under_torchs_muon():
    def torch_muon(weights):
        return torch.optim.Muon(
            weights.values(), momentum=0.9, weight_decay=0, adjust_lr_fn="match_rms_adamw"
        )

    shapes = {f"blocks.{i}.weight": shape for i, shape in enumerate(SHAPES + SHAPES)}
    for ours, theirs in zip(after_five_steps(Muon, shapes), after_five_steps(torch_muon, shapes)):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()  # Theirs rounds to bfloat16.


def test_the_other_weights_move_as_under_torchs_adam():
    def torch_adam(weights):
        return torch.optim.Adam(weights.values(), betas=(0.9, 0.99))

    shapes = {"wte.weight": (10, 4), "blocks.0.attn_norm.weight": (4,), "ff_out.weight": (10, 4)}
    torch.testing.assert_close(after_five_steps(Muon, shapes), after_five_steps(torch_adam, shapes))
