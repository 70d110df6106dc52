"""Float32 norms at width 4,096 that sum sequentially, on subjects without a float64 copy."""

import numpy
import onnx
import pytest
import torch
from graphs import node_named
from helpers import laws_with
from onnx import helper
from torch import nn

from decodercheck import check

WIDTH, INNER_WIDTH, VOCAB_SIZE, EPSILON = 4096, 8, 32, 1e-5


def compute_sequential_mean(values):
    return values.cumsum(-1, dtype=numpy.float32)[..., -1:] / numpy.float32(values.shape[-1])


class SequentialNorm(nn.LayerNorm):
    def __init__(self, fault):
        super().__init__(WIDTH, EPSILON)
        self.fault = fault

    def forward(self, x):
        if x.dtype != torch.float32:
            raise TypeError(f"x must be float32, got {x.dtype}")
        values = x.detach().numpy()
        mean = compute_sequential_mean(values)
        variance = compute_sequential_mean((values - mean) ** 2)
        if self.fault == "unbiased_variance":
            variance *= WIDTH / (WIDTH - 1)
        elif self.fault == "one_pass_variance":
            # With float64 sums, the most accurate form of this fault.
            moments = [(values**power).mean(-1, numpy.float64, keepdims=True).astype("float32") for power in (1, 2)]
            mean, variance = moments[0], moments[1] - moments[0] ** 2
        elif self.fault == "dropped_channel":
            mean = compute_sequential_mean(values[..., :-1])
        epsilon = 1.01 * EPSILON if self.fault == "wrong_epsilon" else EPSILON
        return torch.from_numpy((values - mean) / numpy.sqrt(variance + epsilon)) * self.weight + self.bias


class Block(nn.Module):
    def __init__(self, build_norm):
        super().__init__()
        self.norm1, self.norm2 = build_norm(), build_norm()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * INNER_WIDTH), nn.Linear(INNER_WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, INNER_WIDTH), nn.ReLU(), nn.Linear(INNER_WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x))[:, None].split(INNER_WIDTH, -1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])
        return x + self.mlp(self.norm2(x))


def build_decoder(build_norm):
    torch.manual_seed(0)
    layers = nn.Embedding(VOCAB_SIZE, WIDTH), Block(build_norm), build_norm(), nn.Linear(WIDTH, VOCAB_SIZE)
    return nn.Sequential(*layers).eval()


def test_a_module_that_sums_sequentially_passes():
    report = check(build_decoder(lambda: SequentialNorm(None)), laws="norm", profile="quick")
    assert report.verdict == "pass", report
    assert {"norm.moments", "norm.shift", "norm.affine", "norm.epsilon", "norm.large"} <= laws_with(report, "pass")


@pytest.mark.parametrize(
    ("fault", "law"),
    [
        ("unbiased_variance", "norm.moments"),
        ("dropped_channel", "norm.moments"),
        ("wrong_epsilon", "norm.epsilon"),
        ("one_pass_variance", "norm.large"),
    ],
)
def test_a_fault_in_a_wide_norm_fails(fault, law):
    assert check(build_decoder(lambda: SequentialNorm(fault)), laws=law, profile="quick").verdict == "fail"


@pytest.mark.filterwarnings("ignore")
def test_a_graph_with_a_fused_skip_norm_passes():
    source = build_decoder(lambda: nn.LayerNorm(WIDTH))
    axes = {"input_ids": {0: "batch", 1: "length"}}
    tokens = torch.ones(2, 3, dtype=torch.long)
    torch.onnx.export(source, (tokens,), "model.onnx", input_names=list(axes), dynamic_axes=axes, dynamo=False)
    model = onnx.load("model.onnx")
    norm = node_named(model.graph, "/1/norm2/LayerNormalization")
    add = next(node for node in model.graph.node if node.output[0] == norm.input[0])
    inputs, outputs = [*add.input, *norm.input[1:]], [norm.output[0], "", "", add.output[0]]
    norm.CopyFrom(helper.make_node("SkipLayerNormalization", inputs, outputs, domain="com.microsoft", epsilon=EPSILON))
    model.graph.node.remove(add)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, "model.onnx")
    report = check("model.onnx", against=source, laws=["norm", "runtime.plain", "parity.forward"], profile="quick")
    assert report.verdict == "pass", report
    assert {"norm.large", "norm.shift", "parity.forward"} <= laws_with(report, "pass")
