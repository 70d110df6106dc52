"""A large decoder is checked with no copy of its weights. Small ones stand in for it here."""

import weakref

import pytest
import torch
from helpers import EXAMPLES, laws_with, tiny
from torch import nn

from decodercheck import check, preset
from decodercheck.adapters import WeightRule, adapt
from decodercheck.faults import FAULTS
from decodercheck.reference import Decoder
from decodercheck.regimes import Variants


@pytest.fixture
def as_large(monkeypatch):
    def begin():
        monkeypatch.setattr("decodercheck.adapters.large.LARGE_DECODER", 0)
        monkeypatch.setattr("decodercheck.adapters.large.LARGE_MATRIX", 0)
        monkeypatch.setattr("decodercheck.adapters.torch_module.precision._VALUES_AT_ONCE", 0)

    return begin


def addresses(adapter):
    return {each.untyped_storage().data_ptr() for each in adapter.named_weights()[0].values() if each.ndim > 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_its_float64_copy_gives_what_a_real_one_does(as_large, family, dtype):
    model, x = tiny(family, vocab_size=300).to(dtype), torch.arange(10).view(2, 5)
    truth = adapt(model).variant(torch.float64).forward(x)
    as_large()
    own = adapt(model)
    wide = own.variant(torch.float64)
    assert addresses(wide) == addresses(own) == {each.data_ptr() for each in model.parameters() if each.ndim > 1}
    torch.testing.assert_close(wide.forward(x), truth, rtol=1e-12, atol=1e-14)


def test_redrawn_layers_differ_and_share_their_memory(as_large):
    as_large()
    counts = []
    for layers in (2, 8):
        variants = Variants(adapt(Decoder(preset("llama", layers=layers))), 0)
        weights = variants.get("huge_scores", wide=True).named_weights()[0]
        counts.append(len(addresses(variants.get("huge_scores", wide=True))))
    first, second = (weights[f"blocks.{layer}.attention.key.weight"].flatten() for layer in (0, 1))
    assert counts[0] == counts[1] and abs(torch.cosine_similarity(first, second, 0)) < 0.1
    silenced = variants.own.variant(weight_rule=WeightRule(zeroed=frozenset(weights)))
    assert not any(each.any() for each in silenced.named_weights()[0].values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.lengthy
def test_correct_decoders_pass(as_large, dtype):
    as_large()
    report = check("reference:llama", dtype=dtype, profile="quick")
    assert report and {"parity.forward", "parity.blocks", "grad.layers", "grad.checkpointing"} <= laws_with(
        report, "pass"
    )
    assert check(
        f"{EXAMPLES}/tiny_gpt.py:build",
        spec=preset("gpt2", activation="gelu"),
        dtype=dtype,
        laws="parity",
        require="parity.forward",
    )


@pytest.mark.parametrize(("name", "dtype"), [("ScaleOffByOne", "bfloat16"), ("GateAndUpSwapped", "float32")])
def test_a_fault_is_found_and_named(as_large, name, dtype):
    as_large()
    (failure,) = check(FAULTS[name].build(layer=1), dtype=dtype, laws="parity.forward").failures
    assert (failure.layer, failure.cause_id) == (1, FAULTS[name].cause.id)


def test_a_layer_that_merges_in_evaluation_mode_is_left_as_it_was(as_large):
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 0.01 * (not mode)
            return super().train(mode)

    as_large()
    model = tiny("llama")
    layer = model.model.layers[0].mlp.up_proj
    layer.__class__, before = Merging, layer.weight.clone()
    assert check(model, laws="shape.output", profile="quick") and torch.equal(layer.weight, before)


def test_no_copy_of_a_heavy_decoder_outlives_its_check(monkeypatch):
    monkeypatch.setattr("decodercheck.checker._MANY_WEIGHTS", 0)
    model, copies = tiny("llama"), []
    model.lm_head.register_forward_hook(lambda layer, *_: copies.append(weakref.ref(layer.weight)))
    assert check(model, laws=["causal.future", "parity.forward"], profile="quick")
    assert copies and not any(copy() is not None for copy in copies)


def test_code_that_wants_weights_in_its_own_dtype_still_gets_a_float64_copy(as_large):
    as_large()
    model, x = tiny("llama"), torch.arange(6).view(2, 3)
    head = model.lm_head
    head.forward = lambda hidden: torch.tensordot(hidden, head.weight, ([2], [1]))
    assert adapt(model).variant(torch.float64).forward(x).dtype == torch.float64


WRITES = {
    "in_place": lambda layer: layer.weight.clamp_(-0.01, 0.01),
    "data": lambda layer: layer.weight.data.clamp_(-0.01, 0.01),
    "view": lambda layer: layer.weight.T[2].zero_(),
    "out": lambda layer: torch.clamp(layer.weight, -0.01, 0.01, out=layer.weight.detach()),
    "foreach": lambda layer: torch._foreach_zero_([layer.weight]),
    "max_norm": lambda layer: nn.functional.embedding(torch.arange(4), layer.weight, max_norm=0.01),
    "numpy": lambda layer: layer.weight.detach().numpy().fill(0),
    "storage": lambda layer: layer.weight.untyped_storage().fill_(0),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_only_a_weight_that_forward_modifies_is_copied(as_large, write):
    @torch.no_grad()
    def modify_weight(layer, _):
        write(layer)

    model, tokens = tiny("llama", num_hidden_layers=1), torch.arange(6).view(2, 3)
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_pre_hook(modify_weight)
    original_weight, expected = layer.weight.clone(), adapt(model).forward(tokens)
    as_large()
    adapter = adapt(model)
    assert torch.equal(adapter.forward(tokens), expected) and torch.equal(layer.weight, original_weight)
    matrix_addresses = {weight.data_ptr() for weight in model.parameters() if weight.ndim > 1}
    assert matrix_addresses - addresses(adapter) == {layer.weight.data_ptr()}


def test_a_write_through_a_closure_is_undone_when_the_call_raises(as_large):
    model = tiny("llama", num_hidden_layers=1)
    weight, original_weight = model.lm_head.weight, model.lm_head.weight.clone()

    def write_and_raise(_, inputs):
        if inputs[0].shape[1] == 37:
            weight.data.zero_()
            raise RuntimeError("after the write")

    model.lm_head.register_forward_pre_hook(write_and_raise)
    as_large()
    with pytest.raises(RuntimeError, match="after the write"):
        adapt(model).forward(torch.arange(37)[None])
    assert torch.equal(weight, original_weight)


def test_writes_accumulate_in_the_private_copy_only(as_large):
    def scale_weight(layer, _):
        layer.weight.data.mul_(1.01)

    model = tiny("llama", num_hidden_layers=1)
    model.lm_head.register_forward_pre_hook(scale_weight)
    original_weight = model.lm_head.weight.clone()
    as_large()
    adapter, tokens = adapt(model), torch.arange(6).view(2, 3)
    assert not torch.equal(adapter.forward(tokens), adapter.forward(tokens))
    assert torch.equal(model.lm_head.weight, original_weight)
