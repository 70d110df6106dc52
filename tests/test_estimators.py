"""`grad.backward` in training mode, and on gradients that are estimates by design."""

from unittest import mock

import pytest
import styles
import torch
from helpers import run_law
from styles import D
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def get_status(module):
    model = styles.Model()
    model.blocks[1].mlp.append(module)
    with mock.patch("decodercheck.search.shrink", lambda outcome, *_: outcome):
        return run_law(model, "grad.backward").status


class InTraining(nn.Linear):
    def __init__(self, function):
        super().__init__(D, D)
        self.function = function

    def forward(self, x):
        x = super().forward(x)
        return self.function(x) if self.training else x


def run_checkpointed_dropout(x, preserve_rng_state):
    return checkpoint(functional.dropout, x, use_reentrant=True, preserve_rng_state=preserve_rng_state)


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (lambda x: x * (0.7 + torch.rand(len(x), 1, 1)).floor(), "pass"),
        (lambda x: x + ((x * 16).round() / 16 - x).detach(), "pass"),
        (lambda x: run_checkpointed_dropout(x, True), "pass"),
        (lambda x: run_checkpointed_dropout(x, False), "fail"),
        (lambda x: x * x.sigmoid().detach(), "fail"),
        (lambda x: functional.dropout(x.tanh(), inplace=True), "fail"),
    ],
)
def test_the_backward_pass_is_checked_in_training_mode(function, status):
    assert get_status(InTraining(function)) == status


class AddAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


class InjectsRouterLoss(styles.Mixture):
    def forward(self, x):
        output = super().forward(x)
        return AddAuxiliaryLoss.apply(output, self.router(x).square().mean()) if self.training else output


@pytest.mark.parametrize("build", [InjectsRouterLoss, lambda: nn.utils.spectral_norm(nn.Linear(D, D))])
def test_training_gradients_that_differ_by_design_pass(build):
    assert get_status(build()) == "pass"


class QuantizedLinear(nn.Linear):
    def __init__(self, quantize, combine):
        super().__init__(D, D)
        self.quantize, self.combine = quantize, combine

    def forward(self, x):
        scale = self.weight.abs().mean()
        return functional.linear(x, self.combine(self.weight, self.quantize(self.weight / scale) * scale))


def pass_straight_through(weight, quantized):
    return weight + (quantized - weight).detach()


@pytest.mark.parametrize(
    ("quantize", "combine", "status"),
    [
        (torch.round, pass_straight_through, "pass"),
        (lambda weight: torch.where(weight > 0, 1.0, -1.0), pass_straight_through, "pass"),
        (lambda weight: weight.to(torch.float8_e4m3fn).to(weight), pass_straight_through, "pass"),
        (torch.round, lambda weight, quantized: pass_straight_through(quantized, weight), "fail"),
        (torch.round, lambda weight, quantized: quantized.detach(), "fail"),
        (torch.tanh, pass_straight_through, "fail"),
    ],
)
def test_a_straight_through_estimator_is_told_from_a_misplaced_detach(quantize, combine, status):
    assert get_status(QuantizedLinear(quantize, combine)) == status
