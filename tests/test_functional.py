"""Blocks, sublayers and norms that are computed by functions."""

import pytest
import styles
import torch
from functional_styles import (
    WIDTH,
    InlineLayerNorm,
    LinearContainers,
    LlamaLoop,
    Stacked,
    build_block_modules,
)
from helpers import laws_with
from torch import nn

from decodercheck import Spec, check
from decodercheck.adapters import ModuleAdapter
from decodercheck.adapters.errors import Refused

BLOCK_LAWS = {"residual.identity", "residual.equation", "causal.blocks", "causal.reach", "norm.affine", "norm.epsilon"}


def check_quickly(model, laws, **options):
    return check(model, laws=sorted(laws), profile="quick", save_to=None, **options)


class FusedSkips(Stacked):
    def run_layer(self, x, layer):
        x = torch.add(x, self.run_sublayer(self.standardize(x, layer, 0), layer, 0), alpha=0.5)
        return torch.addcmul(x, self.run_sublayer(self.standardize(x, layer, 1), layer, 1), self.b[layer, 0])


class DiscardsLayer(Stacked):
    def run_layer(self, x, layer):
        result = super().run_layer(x, layer)
        return x if layer == 1 else result


class ChunksFeedForward(Stacked):
    def run_layer(self, x, layer):
        x = x + self.run_sublayer(self.standardize(x, layer, 0), layer, 0)
        chunks = [self.run_sublayer(self.standardize(chunk, layer, 1), layer, 1) for chunk in x.split(8, 1)]
        return x + torch.cat(chunks, 1)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda: Stacked(2, last_only=True), None),
        (lambda: Stacked(1, "parallel"), None),
        (lambda: InlineLayerNorm(layers=1, placement="post"), "bfloat16"),
        (LlamaLoop, None),
        (build_block_modules, None),
        (LinearContainers, None),
        (lambda: FusedSkips(1), None),
    ],
    ids=["last position", "parallel", "inline post-norm", "cache", "block modules", "containers", "fused skips"],
)
def test_correct_functional_decoders_pass_the_block_laws(build, dtype):
    report = check_quickly(build(), BLOCK_LAWS, dtype=dtype)
    assert laws_with(report, "pass") == BLOCK_LAWS, report


@pytest.mark.parametrize(
    ("build", "law", "layer"),
    [
        (lambda: Stacked(2, missing_skips=[(0, 0), (0, 1), (1, 0), (1, 1)]), "residual.identity", 0),
        (lambda: Stacked(2, "post", missing_skips=[(1, 1)]), "residual.identity", 1),
        (lambda: Stacked(2, "parallel", missing_skips=[(1, 0)]), "residual.equation", 1),
        (lambda: build_block_modules([True, False]), "residual.equation", 1),
        (DiscardsLayer, "residual.stack", 1),
        (lambda: Stacked(2, unmasked_layer=1, last_only=True), "causal.blocks", 1),
        (lambda: InlineLayerNorm(unbiased=True, layers=1), "norm.moments", 0),
    ],
    ids=["no skips", "post-norm", "parallel", "block modules", "discarded", "no mask", "unbiased variance"],
)
def test_functional_faults_are_found_in_their_layer(build, law, layer):
    result = check_quickly(build(), [law]).results[0]
    assert (result.status, result.layer) == ("fail", layer)


def test_a_pass_that_leaves_the_traced_path_is_refused():
    adapter = ModuleAdapter(ChunksFeedForward(2))
    sites = adapter.structure().sites
    assert set(adapter.observe(torch.zeros(1, 8, dtype=torch.long), sites)) == set(sites)
    with pytest.raises(Refused):
        adapter.observe(torch.zeros(1, 9, dtype=torch.long), sites)


@pytest.mark.parametrize(
    ("build", "spec"),
    [(LlamaLoop, "llama"), (lambda: InlineLayerNorm(layers=2), Spec(positions="learned", max_length=24))],
    ids=["parameter lists", "stacked parameters"],
)
def test_functional_weights_are_mapped_to_the_reference(build, spec):
    assert laws_with(check_quickly(build(), ["parity.forward"], spec=spec), "pass") == {"parity.forward"}


class UnconventionalNorm(nn.Module):
    """No attribute's name says which parameter is the gain, or what the epsilon is."""

    def __init__(self, width, is_eps_under_root=True):
        super().__init__()
        self.p, self.q = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.ones(width))
        self.is_eps_under_root = is_eps_under_root

    def forward(self, x):
        variance = x.var(-1, keepdim=True, unbiased=False)
        deviation = (variance + 1e-5).sqrt() if self.is_eps_under_root else variance.sqrt() + 1e-5
        return (x - x.mean(-1, keepdim=True)) / deviation * self.q + self.p


@pytest.mark.parametrize(("is_eps_under_root", "status"), [(True, "pass"), (False, "fail")])
def test_gain_bias_and_epsilon_are_found_under_any_name(is_eps_under_root, status):
    model = styles.Model(lambda: styles.PreNorm(lambda _: UnconventionalNorm(WIDTH, is_eps_under_root)), layers=1)
    norm = ModuleAdapter(model).structure().norms[0]
    assert dict(norm.weights) == {"gain": "blocks.0.n1.q", "bias": "blocks.0.n1.p"}
    assert check_quickly(model, ["norm.epsilon"]).results[0].status == status
