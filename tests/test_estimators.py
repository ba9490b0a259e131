"""The bounds, the loss and its gradient, against the values from facebookresearch/SPG."""

import json
from pathlib import Path

import pytest
import torch

import spg

REFERENCE = json.loads(Path(__file__).with_name("estimators.json").read_text())
every_case = pytest.mark.parametrize("case", REFERENCE["cases"], ids=lambda case: case["name"])


def inputs(case, device):
    return [torch.tensor(case[key], device=device) for key in ("logp", "masks", "valid")]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), torch.tensor(expected), **REFERENCE["tolerance"])


@every_case
def test_bounds(case, device):
    assert_close(spg.elbo(*inputs(case, device)), case["expected"]["elbo"])
    assert_close(spg.eubo(*inputs(case, device), case["beta"]), case["expected"]["eubo"])


@every_case
@pytest.mark.parametrize("mode", ["mix", "eubo", "elbo", "zero"])
def test_loss_and_gradient(case, mode, device):
    logp, is_masked, is_valid = inputs(case, device)
    logp.requires_grad_()
    advantages = torch.tensor(case["advantages"], device=device)
    omega = {"eubo": 1, "elbo": 0}.get(mode, case["omega"])
    advantages = advantages.clamp(min=0) if mode == "zero" else advantages
    loss = spg.sandwich_loss(logp, is_masked, is_valid, advantages, case["beta"], omega)
    loss.backward()
    assert_close(loss, case["expected"]["loss"][mode])
    assert_close(logp.grad, case["expected"]["grad"][mode])


@every_case
def test_unscored_entries_have_no_effect_even_when_infinite(case):
    logp, is_masked, is_valid = inputs(case, "cpu")
    logp = logp.where(is_masked & is_valid, -torch.inf).requires_grad_()
    advantages = torch.tensor(case["advantages"])
    spg.sandwich_loss(logp, is_masked, is_valid, advantages, case["beta"], case["omega"]).backward()
    assert_close(logp.grad, case["expected"]["grad"]["mix"])
