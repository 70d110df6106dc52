"""What was asked for is checked, or the verdict is no pass."""

import copy

import pytest
import styles
import torch
from helpers import laws_with, result_of, tiny

from decodercheck import Spec, check, export, preset, replay
from decodercheck.adapters import Adapter, Limits, Session, Traits

GPT = preset("gpt2", activation="gelu")
QUICK = {"profile": "quick", "laws": "parity.forward"}


def build_function(model, positions=slice(None)):
    return lambda tokens: model(torch.from_numpy(tokens))[:, positions].detach().numpy()


@pytest.mark.parametrize("wrap", [copy.deepcopy, build_function], ids=["module", "function"])
def test_a_spec_holds_beside_against(wrap):
    source = styles.Model().eval()
    assert check(wrap(source), against=source, spec=GPT, **QUICK).verdict == "pass"
    report = check(wrap(source), against=source, spec=preset("gpt2", activation="relu"), **QUICK)
    (failure,) = report.results
    assert failure.status == "fail" and failure.cause_id == "activation"
    assert replay(failure.evidence.counterexample, wrap(source), against=source).verdict == "fail"


def test_a_spec_holds_in_an_export():
    report = export(styles.Model(), "right.onnx", spec=GPT, **QUICK)
    assert report.verdict == "pass"
    report = export(styles.Model(), "wrong.onnx", spec=preset("gpt2", activation="relu"), **QUICK)
    assert report.verdict == "fail" and report.failures[0].at_fault.startswith("the source")
    report = check("right.onnx", spec=GPT, **QUICK)
    assert report.verdict == "error" and "The spec states activation, positions" in report.results[0].reason


@pytest.mark.parametrize(
    ("spec", "unchecked_law"),
    [
        (Spec(activation="gelu"), "parity.forward"),
        (Spec(window=4), "causal.window"),
        (Spec(norm_eps=1e-5), "norm.epsilon"),
        (Spec(attention_bias=False), "shape.weights"),
        (Spec(vocab=styles.V, max_length=20), None),
    ],
)
def test_a_stated_field_that_no_law_can_check_is_an_error(spec, unchecked_law):
    report = check(build_function(styles.Model().eval()), spec=spec, profile="quick")
    assert laws_with(report, "error") == {unchecked_law} - {None}
    assert report.verdict == ("error" if unchecked_law else "pass")


@pytest.mark.parametrize(
    ("build", "field", "actual"),
    [
        (styles.Model, "attention_bias", True),
        (styles.Model, "tie_embeddings", False),
        (lambda: tiny("qwen2"), "attention_bias", True),
    ],
)
def test_stated_biases_and_tying_are_checked(build, field, actual):
    assert check(build, spec=Spec(**{field: actual}), laws="shape.weights").verdict == "pass"
    assert check(build, spec=Spec(**{field: not actual}), laws="shape.weights").verdict == "fail"


def test_a_law_that_holds_by_construction_satisfies_no_requirement():
    source = styles.Model().eval()
    last_position = build_function(source, slice(-1, None))
    report = check(last_position, profile="quick")
    assert report.verdict == "error" and "No law could check causality" in result_of(report, "causal.future").reason
    report = check(last_position, against=source, profile="quick")
    assert report.verdict == "pass" and {"causal.future", "causal.prefix"} <= laws_with(report, "skip")
    assert check(styles.LastOnly, profile="quick", laws="causal").verdict == "pass"
    assert check(styles.LastOnly, profile="quick", laws="causal", require="causal.future").verdict == "error"


def test_a_stepwise_adapter_passes_but_not_by_construction():
    model = styles.Model().eval()

    class Steps(Session):
        tokens = None

        def step(self, chunk, keep=None):
            self.tokens = chunk if self.tokens is None else torch.cat([self.tokens, chunk], 1)
            return model(self.tokens)[:, -chunk.shape[1] :]

    class Stepwise(Adapter):
        traits = Traits(name="stepwise", vocab=styles.V, limits=Limits(length=12))

        def session(self, batch, memory=None):
            return Steps()

    report = check(Stepwise(), profile="quick")
    assert report.verdict == "pass" and "causal.future" in laws_with(report, "skip")
    assert "cache.chunked" in laws_with(report, "pass")


def test_two_adapters_need_not_agree_on_positions_after_left_pads():
    model = styles.Model().eval()

    class CountsPads(Adapter):
        traits = Traits(name="engine", vocab=styles.V, masks_padding=True, limits=Limits(length=20))

        def forward(self, x, keep=None, memory=None):
            return model.head(model.hidden(x, keep))

    class SkipsPads(CountsPads):
        def forward(self, x, keep=None, memory=None):
            if keep is None:
                return model(x)
            output = torch.zeros(*x.shape, styles.V)
            for row, is_real in enumerate(keep):
                output[row, is_real] = model(x[row, is_real][None])[0]
            return output

    assert check(SkipsPads(), against=CountsPads(), laws="parity.padded").verdict == "pass"
