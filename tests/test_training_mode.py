"""Causality in training mode, and with labels."""

import copy
import random

import numpy
import pytest
import styles
import torch
from helpers import run_law, tiny
from styles import D, V
from torch import nn
from torch.nn import functional

from decodercheck import check

LAW = "causal.training"


def build_with(module):
    model = styles.Model()
    model.blocks[1].mlp.append(module)
    return model


class Noise(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        drawn = torch.from_numpy(numpy.random.rand(*x.shape)).to(x) + random.random()
        return x * drawn * x.new_empty(len(x), 1, 1).bernoulli_(0.7)


class RunningMean(nn.Module):
    """It updates a buffer and a parameter in place, and reads them in the next call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(D))
        self.bias = nn.Parameter(torch.zeros(D))

    def forward(self, x):
        y = x - self.mean + self.bias
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
            self.bias.data += self.mean
        return y


class TokenBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class FrozenBatchNorm(TokenBatchNorm):
    def train(self, mode=True):
        return super().train(False)


class CapacityInTraining(styles.Mixture):
    """Router noise, dropout in the experts, and a capacity that the highest scores fill first."""

    def forward(self, x):
        flat = x.flatten(0, 1)
        scores = self.router(flat) + torch.randn(len(flat), 4) * self.training
        (weights, chosen), y = scores.softmax(-1).max(-1), torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            rows = (chosen == index).nonzero()[:, 0]
            if self.training:
                rows = rows[weights[rows].argsort(descending=True)[: len(flat) // 4]]
            y[rows] = weights[rows, None] * expert(flat[rows])
        return y.view_as(x)


class ShiftsInTraining(nn.Module):
    def forward(self, x):
        return x.roll(-1, 1) if self.training else x


class Unseeded(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(numpy.random.default_rng().random(x.shape)).to(x) if self.training else x


class NanoGpt(styles.Model):
    label_weight = 0

    def forward(self, idx, targets=None):
        if targets is None:
            return self.head(self.hidden(idx)[:, [-1]]), None
        logits = self.head(self.hidden(idx) + self.label_weight * self.tokens(targets))
        return logits, functional.cross_entropy(logits.view(-1, V), targets.view(-1))


class ReturnsLoss(NanoGpt):
    """Its auxiliary head reads the next token, as in multi-token prediction."""

    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(D, V)

    def forward(self, idx, labels=None):
        if labels is None:
            return self.head(self.hidden(idx))
        return super().forward(idx, labels)[1] + self.auxiliary(self.tokens(labels)).mean()


class FlattensLogits(NanoGpt):
    def forward(self, idx, targets=None):
        if targets is None:
            assert not self.training, "training needs targets"
            return self.head(self.hidden(idx)), None
        logits, loss = super().forward(idx, targets)
        return logits.view(-1, V), loss


class ForInference(styles.Model):
    def forward(self, tokens):
        assert not self.training
        return super().forward(tokens)


@pytest.mark.parametrize(
    ("build", "status"),
    [
        (lambda: styles.Model(styles.TimeFirstInside), "pass"),
        (lambda: styles.Model(styles.Experts), "pass"),
        (lambda: build_with(Noise()), "pass"),
        (lambda: build_with(FrozenBatchNorm(D)), "pass"),
        (lambda: build_with(CapacityInTraining()), "pass"),
        (lambda: tiny("mixtral", router_jitter_noise=0.1, attention_dropout=0.1), "pass"),
        (lambda: build_with(nn.Sequential(CapacityInTraining(), ShiftsInTraining())), "fail"),
        (lambda: build_with(Unseeded()), "error"),
        (ForInference, "skip"),
    ],
)
def test_randomness_and_routing_are_no_leak_and_hide_none(build, status):
    result = run_law(build(), LAW, "default")
    assert result.status == status, result


def test_a_batch_norm_fails_in_its_layer():
    result = check(build_with(TokenBatchNorm(D)), laws=LAW, profile="quick").results[0]
    assert (result.status, result.layer) == ("fail", 1)


@pytest.mark.parametrize("build", [NanoGpt, ReturnsLoss, FlattensLogits])
def test_labels_must_not_reach_the_outputs(build):
    model = build()
    assert run_law(model, LAW).status == "pass"
    model.label_weight = 1
    assert run_law(model, LAW).status == "fail"


def test_the_module_is_left_as_it_was():
    model = build_with(RunningMean()).eval()
    weights = copy.deepcopy(model.state_dict())
    assert run_law(model, LAW, "default").status == "pass"
    assert all(tensor.equal(weights[name]) for name, tensor in model.state_dict().items())
    assert not any(module.training or module._forward_hooks for module in model.modules())


def test_training_mode_is_run_with_pads():
    model = tiny("llama")
    assert run_law(model, LAW).status == "pass"

    def leak_with_pads(module, args, kwargs, output):
        mask = kwargs.get("attention_mask")
        if module.training and mask is not None and not mask.all():
            output.logits = output.logits + output.logits.mean(1, keepdim=True)

    model.register_forward_hook(leak_with_pads, with_kwargs=True)
    result = run_law(model, LAW)
    assert result.status == "fail" and "padded" in result.reason
