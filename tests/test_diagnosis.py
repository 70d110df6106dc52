"""A failure names its first wrong sublayer and its cause, or says that it cannot."""

import copy

import pytest
from graphs import Flat, traced
from helpers import result_of
from natives import changed
from scoreboard.faults import FAULTS as PLANTED
from scoreboard.hosts import HOSTS
from test_kernels import WRAPPERS
from torch import nn

from decodercheck import check, norm_kernel, preset
from decodercheck.adapters import Adapter, Session, Traits
from decodercheck.causes import Cause
from decodercheck.faults import FAULTS


def diagnosed(name, law, *, layer=1, spec=True, **options):
    fault = PLANTED[name]
    report = check(fault.build(layer), spec=fault.host.spec if spec else None, laws=law, save_to=None, **options)
    result = result_of(report, law)
    assert result.status == "fail" and not result.notes, report
    return result


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "law", "sublayer"),
    [
        ("triangle-at-first-key", "cache.chunked", "self-attention"),
        ("key-heads-tiled", "parity.forward", "self-attention"),
        ("relu-for-gelu", "parity.forward", "feed-forward"),
        ("unbiased-variance", "parity.forward", "norm"),
        ("padding-ignored", "padding.contents", "self-attention"),
        ("keys-detached", "grad.backward", "self-attention"),
    ],
)
@pytest.mark.lengthy
def test_the_sublayer_the_cause_and_the_fix_are_named(name, law, sublayer, dtype):
    result, cause = diagnosed(name, law, dtype=dtype), PLANTED[name].cause
    assert result.layer == 1 and result.evidence.site.startswith(f"layer 1, {sublayer}")
    assert result.cause.startswith(cause.phrase) and result.fix == cause.fix


def test_an_amount_is_measured():
    assert diagnosed("scaled-by-model-width", "parity.forward").cause.endswith("0.5 times the right one")


def test_a_cause_needs_no_spec():
    assert diagnosed("rope-restarts-in-each-call", "cache.steps", spec=False).cause == Cause.POSITIONS_RESTART.phrase


@pytest.mark.parametrize(
    "name",
    ["gain-offset-added", "keys-not-normalised", "pre-norm-in-post-norm-model", "feed-forward-reads-block-input"],
)
def test_a_cause_is_named_against_another_decoder(name):
    result = diagnosed(name, "parity.forward", spec=False, against=PLANTED[name].host.build())
    assert (result.layer, result.fix) == (1, PLANTED[name].cause.fix)


def test_one_norms_epsilon_is_measured_against_another_decoder():
    port = HOSTS["llama"].build()
    port.layers[1].ffn_norm.eps = 1e-5
    result = check(port, against=HOSTS["llama"].build(), laws="parity.forward").failures[0]
    assert (result.layer, result.cause) == (1, "a wrong epsilon: it is 1e-05")


def test_what_the_reference_lacks_of_the_source_is_not_put_down_to_a_fault():
    name = "prefix-masked-causally"
    assert diagnosed(name, "parity.forward", layer=None, spec=False, against=PLANTED[name].host.build()).cause is None


def test_float16_scores_that_overflow_are_caught_on_the_weights_that_make_them():
    fault = PLANTED["tiled-scores-in-model-precision"]
    faulty, sound = fault.build(1), fault.host.build()
    for attention in (each.layers[1].self_attn for each in (faulty, sound)):
        attention.q_proj.weight.data *= 1500
        attention.k_proj.weight.data *= 1500
    assert check(faulty, laws="shape.finite", dtype="float16").failures[0].layer == 1
    assert check(sound, laws="shape.finite", dtype="float16")


def test_a_fault_with_no_signature_is_placed_and_not_guessed_at():
    result = diagnosed("last-hidden-units-dropped", "parity.forward")
    assert (result.layer, result.cause, result.fix) == (1, None, None)


@pytest.mark.lengthy
def test_one_fault_that_breaks_many_laws_is_shown_once():
    report = check(FAULTS["SeesNextToken"].build(layer=1), profile="quick", save_to=None)
    assert len(report.failures) >= 6 and len(report.faults) == 1
    assert str(report).count("behaves like") == 1 and "also breaks" in str(report)


def test_a_fault_below_half_precisions_rounding_is_shown_once():
    fault = PLANTED["scaled-by-model-width"]
    report = check(fault.build(), spec=fault.host.spec, laws=["parity.forward", "grad.training"], dtype="bfloat16")
    assert len(report.faults) == 1


def test_a_block_that_never_runs_is_named_and_not_blamed_on_the_spec():
    model = HOSTS["llama"].build()
    model.layers.append(copy.deepcopy(model.layers[0]))
    model.layers.__class__ = type("Short", (nn.ModuleList,), {"__iter__": lambda self: iter([self[0], self[1]])})
    result = check(model, spec=preset("llama", layers=3), laws="residual.stack").failures[0]
    assert (result.layer, result.reason) == (2, "it is never run")


def test_two_faults_are_shown_apart():
    decoder = FAULTS["PositionsRestart"].build(layer=0)
    decoder.blocks[1].feed_forward.__class__ = FAULTS["GateAndUpSwapped"].part
    report = check(decoder, laws=["cache.steps", "parity.forward"], save_to=None)
    found = {(first.layer, first.cause) for first, *_ in report.faults}
    assert found == {(0, Cause.POSITIONS_RESTART.phrase), (1, Cause.GATE_SWAPPED.phrase)}


def test_a_diagnosis_does_not_depend_on_which_laws_are_selected():
    decoder = FAULTS["SeesNextToken"].build(layer=1)
    alone, together = (
        check(decoder, laws=laws, profile="quick", save_to=None) for laws in ("cache.steps", ["causal", "cache.steps"])
    )
    assert result_of(alone, "cache.steps") == result_of(together, "cache.steps")


@pytest.mark.parametrize(
    ("fault", "law", "cause"),
    [
        ("no causal mask", "causal.future", Cause.MASK_MISSING),
        ("ignored mask", "padding.contents", Cause.PADS_SEEN),
        ("misaligned chunk", "cache.chunked", Cause.MASK_ANCHORED),
    ],
)
def test_a_graph_is_diagnosed(fault, law, cause):
    result = check(traced(Flat(fault)), laws=law).results[0]
    assert (result.layer, result.cause) == (0, cause.phrase)


@pytest.mark.parametrize(
    ("change", "law", "cause"),
    [
        (("float(HEAD)", "float(HEAD + 1)"), "parity.forward", Cause.SCORE_SCALE),
        (("score - maximum", "score"), "shape.finite", Cause.SOFTMAX_OVERFLOW),
    ],
)
def test_native_code_is_diagnosed(change, law, cause):
    result = check(changed(*change), laws=law).results[0]
    assert result.layer == 0 and result.cause.startswith(cause.phrase)


class BlackBox(Adapter):
    def __init__(self, decoder):
        self.decoder, self.traits = decoder, Traits(name="black box", vocab=256)

    def forward(self, x, keep=None, memory=None):
        return self.decoder(x)

    def session(self, batch, memory=None):
        session, cache = Session(), self.decoder.new_cache()
        session.step = lambda chunk, keep=None: self.decoder(chunk, cache=cache)
        return session


def test_a_black_box_gets_a_cause_and_no_layer():
    result = check(BlackBox(FAULTS["DropoutStaysOn"].build()), laws="state.repeatable").results[0]
    assert (result.layer, result.cause) == (None, Cause.DROPOUT.phrase)


def test_a_norm_kernel_is_diagnosed():
    def unbiased(x, weight, bias, eps):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + eps).sqrt() * weight + bias

    assert check(norm_kernel(unbiased), laws="norm.moments").results[0].cause == Cause.UNBIASED_VARIANCE.phrase


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("kind", "fault", "law", "cause"),
    [
        ("attention", "anchored at the first key", "kernel.offsets", Cause.MASK_ANCHORED),
        ("attention", "wrong groups", "kernel.groups", Cause.HEAD_GROUPING),
        ("attention", "wrong scale", "kernel.tiles", Cause.SCORE_SCALE),
        ("attention", "no maximum", "kernel.scores", Cause.SOFTMAX_OVERFLOW),
        ("attention", "does not rescale", "kernel.tiles", None),
        ("attention", "ignores strides", "kernel.views", None),
        ("rope", "wrong base", "kernel.tiles", Cause.ROPE_BASE),
        ("rope", "uses the first row's positions", "kernel.offsets", None),
    ],
)
def test_attention_and_rope_kernels_are_diagnosed(kind, fault, law, cause, dtype):
    result = check(WRAPPERS[kind](fault), laws=law, dtype=dtype).failures[0]
    assert result.fix == (cause and cause.fix) and not result.notes
