"""Parity with the reference from a spec alone, on decoders that share no code with it."""

import pytest
import torch
from helpers import laws_with, result_of
from scoreboard.decoders.gpt import GPT, GPTConfig
from scoreboard.decoders.llama import Llama, ModelArgs
from scoreboard.faults import FAULTS
from scoreboard.hosts import HOSTS
from torch import nn

from decodercheck import Spec, check, preset
from decodercheck.adapters import ModuleAdapter
from decodercheck.subject import Subject


def parity(model, spec, **options):
    return check(model, spec=spec, laws="parity.forward", save_to=None, **options)


def notes(report):
    return " ".join(report.subjects[0].notes)


@pytest.mark.parametrize("name", HOSTS)
def test_every_style_equals_the_reference(name):
    assert laws_with(parity(HOSTS[name].build(), HOSTS[name].spec, profile="quick"), "pass") == {"parity.forward"}


@pytest.mark.parametrize(("base", "interleaved"), [(5e5, False), (1e6, True), (640_000.0, False), (20_000.0, True)])
def test_what_a_preset_leaves_open_is_found_and_stated(base, interleaved):
    report = parity(Llama(ModelArgs(rope_theta=base, interleaved=interleaved)), "llama")
    assert report.verdict == "pass", report
    assert f"rope_base = {base}" in notes(report)
    assert ("rope_pairing = adjacent" in notes(report)) == interleaved


def test_what_is_stated_is_never_fitted():
    report = parity(Llama(ModelArgs(rope_theta=5e5)), preset("llama", rope_base=1e4))
    assert report.failures[0].cause == "a wrong RoPE base: it is 500,000"


def with_attention(model, **methods):
    for layer in model.layers:
        layer.self_attn.__class__ = type("Attention", (type(layer.self_attn),), methods)
    return model


@pytest.mark.parametrize("scale", [1.0, 1 / 3, 1 / 8])
@pytest.mark.lengthy
def test_a_fault_in_every_layer_is_not_fitted_away(scale):
    usual, unusual = (
        parity(with_attention(Llama(ModelArgs(rope_theta=base)), logits=lambda self, q, k: q @ k.mT * scale), "llama")
        for base in (1e4, 5e5)
    )
    assert usual.failures[0].cause.startswith("a wrong attention scale")
    assert unusual.verdict != "pass"


def test_a_fault_among_the_heads_does_not_change_their_number():
    report = parity(FAULTS["key-heads-tiled"].build(), "llama")
    assert report.failures[0].cause == FAULTS["key-heads-tiled"].cause.phrase


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.lengthy
def test_a_difference_that_an_open_field_may_explain_is_neither_a_pass_nor_a_failure(dtype):
    report = parity(HOSTS["yarn"].build(), "llama", dtype=dtype)
    assert report.verdict == "error"
    assert "rope_scaling" in report.results[0].reason


def test_an_open_field_does_not_excuse_another_sublayer():
    model = HOSTS["llama"].build()
    model.layers[0].mlp.act = lambda x: nn.functional.silu(x).clamp(max=1)
    assert parity(model, "llama", dtype="bfloat16").verdict == "fail"


def test_a_window_that_the_spec_lacks_is_measured():
    assert "a token sees 19" in parity(HOSTS["mistral"].build(), "llama").failures[0].cause


@pytest.mark.parametrize("output", ["log_probabilities", "probabilities"])
def test_a_final_softmax_is_found_unless_logits_are_stated(output):
    class Normalised(Llama):
        def capped(self, logits):
            return logits.softmax(-1) if output == "probabilities" else logits.log_softmax(-1)

    report = parity(Normalised(ModelArgs()), "llama", profile="quick")
    assert report.verdict == "pass" and f"output = {output}" in notes(report)
    assert parity(Normalised(ModelArgs()), preset("llama", output="logits"), profile="quick").verdict == "fail"


def test_a_padded_head_is_cut_to_the_vocabulary():
    model = Llama(ModelArgs())
    model.lm_head, model.capped = nn.Linear(32, 72, bias=False), lambda logits: logits[..., :64]
    assert parity(model, "llama", profile="quick").verdict == "pass"


class Offset(GPT):
    def embed(self, idx, pos, seen):
        return super().embed(idx, pos + 2, seen)


def test_a_position_table_may_keep_rows_for_pads():
    model = Offset(GPTConfig())
    model.wpe = nn.Embedding(102, 32)
    assert parity(model, "gpt2").verdict == "pass"
    assert parity(model, preset("gpt2", max_length=100), profile="quick").verdict == "pass"
    assert parity(model, preset("gpt2", max_length=102), profile="quick").verdict == "fail"


def test_a_spec_that_leaves_the_architecture_open_blames_nothing_on_parity():
    report = check(
        FAULTS["scores-not-scaled"].build(), spec=Spec(norm="layer"), laws=["parity.forward", "shape.output"]
    )
    assert "State them in --spec" in result_of(report, "parity.forward").reason
    assert laws_with(report, "skip") == {"parity.forward"}


def test_weights_that_the_reference_lacks_are_named():
    model = Llama(ModelArgs())
    model.factors = nn.Parameter(torch.ones(64))
    model.capped = lambda logits: logits * model.factors
    report = check(model, spec="llama", laws=["parity.forward", "shape.output"], profile="quick")
    assert "no counterpart of factors" in result_of(report, "parity.forward").reason


def test_a_bias_is_mapped_under_any_name():
    model = Llama(ModelArgs())
    model.shift = nn.Parameter(torch.randn(64))
    model.capped = lambda logits: logits + model.shift
    assert parity(model, "llama", profile="quick").verdict == "pass"


@pytest.mark.parametrize("has_gains", [True, False])
@pytest.mark.parametrize("stated", [{}, {"qk_norm": True}])
def test_queries_and_keys_may_be_normalised_by_no_module(has_gains, stated):
    def encode(self, q, k, positions):
        gains = (self.q_norm.weight, self.k_norm.weight) if has_gains else (None, None)
        return self.rotary(
            *(nn.functional.rms_norm(x, [8], g, 1e-6) for x, g in zip((q, k), gains, strict=True)), positions
        )

    model = with_attention(Llama(ModelArgs(qk_norm=has_gains)), encode=encode)
    laws = {"parity.forward", "shape.weights"}
    assert laws_with(check(model, spec=preset("llama", **stated), laws=list(laws), profile="quick"), "pass") == laws


def test_an_unused_head_is_a_fault_only_if_the_spec_gives_it_its_own_weights():
    model, laws = FAULTS["untied-head-uses-embeddings"].build(), ["shape.weights", "parity.forward"]
    assert laws_with(check(model, spec="llama", laws=laws, profile="quick"), "pass") == set(laws)
    assert check(model, spec=preset("llama", tie_embeddings=False), laws="shape.weights").verdict == "fail"


def test_weights_must_have_the_stated_sizes():
    assert check(HOSTS["llama"].build(), spec=HOSTS["llama"].spec, laws="shape.weights").verdict == "pass"
    assert (
        check(HOSTS["llama"].build(), spec=preset("llama", kv_heads=4, heads=4), laws="shape.weights").verdict == "fail"
    )


@pytest.mark.parametrize(
    ("host", "spec", "fields"),
    [
        ("gpt", Spec(positions="rope"), {"positions"}),
        ("llama", Spec(positions="learned", max_length=64, activation="gelu"), {"positions", "activation"}),
        ("llama", preset("llama", heads=4, kv_heads=4), {"kv_heads"}),
    ],
)
def test_a_decoder_that_maps_only_without_its_spec_contradicts_it(host, spec, fields):
    model = GPT(GPTConfig()) if host == "gpt" else Llama(ModelArgs())
    weight_map = Subject(ModuleAdapter(model), spec=spec, against=None, seed=0).weight_map
    assert {contradiction.field for contradiction in weight_map.contradictions} == fields


def test_a_contradicted_spec_fails_parity():
    result = parity(GPT(GPTConfig()), Spec(positions="rope"), profile="quick").results[0]
    assert result.status == "fail" and "positions = rope" in result.reason
