"""Pointwise convolutions are matrices, and a one-group GroupNorm of each token is LayerNorm."""

import pytest
import torch
from helpers import laws_with, run_law
from torch import nn
from torch.nn import functional

from decodercheck import check

VOCAB_SIZE, WIDTH, MAX_LENGTH = 40, 16, 24


class PointwiseConvolution(nn.Conv1d):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features, 1)

    def forward(self, x):
        return super().forward(x.mT).mT


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.output = PointwiseConvolution(WIDTH, 3 * WIDTH), PointwiseConvolution(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.output(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def apply_to_rows(norm, x):
    return norm(x.flatten(0, 1)).view_as(x)


def apply_to_columns(norm, x):
    return norm(x.reshape(-1, WIDTH, 1)).view_as(x)


def apply_as_function(norm, x):
    return functional.group_norm(x.flatten(0, 1), 1, norm.weight, norm.bias, norm.eps).view_as(x)


class Block(nn.Module):
    def __init__(self, apply_norm, group_count, activation):
        super().__init__()
        self.apply_norm, self.attention = apply_norm, Attention()
        self.norm1, self.norm2 = nn.GroupNorm(group_count, WIDTH), nn.GroupNorm(group_count, WIDTH)
        self.mlp = nn.Sequential(nn.Conv1d(WIDTH, 4 * WIDTH, 1), activation, nn.Conv1d(4 * WIDTH, WIDTH, 1))

    def forward(self, x):
        x = x + self.attention(self.apply_norm(self.norm1, x))
        return x + self.mlp(self.apply_norm(self.norm2, x).mT).mT


class ConvolutionalGpt2(nn.Module):
    def __init__(self, apply_norm=apply_to_rows, group_count=1, activation=None):
        super().__init__()
        self.apply_norm = apply_norm
        self.tokens, self.positions = nn.Embedding(VOCAB_SIZE, WIDTH), nn.Embedding(MAX_LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(apply_norm, group_count, activation or nn.GELU("tanh")) for _ in range(2)))
        self.norm, self.head = nn.GroupNorm(1, WIDTH), nn.Linear(WIDTH, VOCAB_SIZE, bias=False)

    def forward(self, input_ids):
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        return self.head(self.apply_norm(self.norm, self.blocks(x)))


@pytest.mark.parametrize("apply_norm", [apply_to_rows, apply_to_columns, apply_as_function])
def test_equivalent_operators_satisfy_gpt2(apply_norm):
    laws = {"residual.equation", "norm.applied", "norm.affine", "norm.epsilon", "parity.forward"}
    report = check(ConvolutionalGpt2(apply_norm), spec="gpt2", laws=sorted(laws), profile="quick")
    assert laws_with(report, "pass") == laws, report


@pytest.mark.parametrize(
    ("changes", "law"), [({"group_count": 2}, "norm.applied"), ({"activation": nn.ReLU()}, "parity.forward")]
)
def test_other_operators_contradict_gpt2(changes, law):
    assert run_law(ConvolutionalGpt2(**changes), law, spec="gpt2").status == "fail"
