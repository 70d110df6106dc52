"""Every law has a faulty decoder that it catches and a correct one that it passes."""

from dataclasses import replace

import pytest
from helpers import CORE, EXAMPLES, FOR_ROW_ARGUMENTS, NOT_FOR_MODULES, laws_with, result_of, skipped_under

from decodercheck import check, preset, replay
from decodercheck.diagnosis.diagnostician import Diagnosis, Diagnostician
from decodercheck.faults import FAULTS
from decodercheck.laws import all_laws
from decodercheck.reference import PRESETS, Decoder


def test_every_law_has_a_fault():
    elsewhere = NOT_FOR_MODULES | {"shape.weights", "grad.loss"}  # in test_mapping.py and test_loss.py
    elsewhere |= FOR_ROW_ARGUMENTS | {"state.registered"}  # and test_registration.py
    assert {law for fault in FAULTS.values() for law in fault.laws} == set(all_laws()) - elsewhere


@pytest.fixture
def undiagnosed(request, monkeypatch):
    """A diagnosis takes most of a failure's time, and has tests of its own."""
    if not request.config.getoption("whole_budget"):
        monkeypatch.setattr(Diagnostician, "diagnose", lambda _, law, failed: Diagnosis(failed.failure.site, None))


@pytest.mark.usefixtures("undiagnosed")
@pytest.mark.parametrize("name", FAULTS)
def test_the_law_catches_its_fault_and_replays_it(name):
    fault, decoder = FAULTS[name], FAULTS[name].build()
    report = check(decoder, laws=fault.laws)
    assert laws_with(report, "fail") == set(fault.laws)
    for failure in report.failures:
        assert replay(failure.evidence.counterexample, decoder).results[0].reason == failure.reason
        assert replay(failure.evidence.counterexample, Decoder(fault.spec)).verdict != "fail"
    assert laws_with(check(Decoder(fault.spec), laws=fault.laws, profile="quick"), "pass") == set(fault.laws)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.lengthy
def test_presets_pass(name, dtype):
    report = check(f"reference:{name}", dtype=dtype)
    assert report.verdict == "pass", report
    assert laws_with(report, "skip") == skipped_under(preset(name))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.lengthy
def test_cross_attention_and_windows_pass(dtype):
    report = check(Decoder(preset("original", cross_attention=True, window=4)), dtype=dtype, profile="quick")
    no_means = {"shape.width", "shape.weights", "causal.bidirectional", "position.shift", "grad.loss"}
    no_means |= NOT_FOR_MODULES
    no_means |= FOR_ROW_ARGUMENTS
    assert laws_with(report, "pass") == set(all_laws()) - no_means, report


def test_scaled_hidden_states_do_not_hide_the_past():
    spec = preset("original", layers=1, vocab=None, tie_embeddings=False)
    assert check(Decoder(spec), laws="causal.past")


def test_requiring_a_family_leaves_out_its_laws_for_graphs():
    assert check("reference:gpt2", laws="parity", require="parity", profile="quick")
    assert check("reference:gpt2", laws="parity", require="parity.contents", profile="quick").verdict == "error"


def test_requiring_a_family_leaves_out_the_laws_that_few_have_the_means_for():
    options = {"laws": "batch", "profile": "quick"}
    assert check(f"{EXAMPLES}/tiny_gpt.py:build", require="batch", **options)
    assert check(f"{EXAMPLES}/tiny_gpt.py:build", require="batch.join", **options).verdict == "error"


def test_a_one_pass_variance_shows_in_a_wide_norm():
    fault = FAULTS["OnePassVariance"]
    wide = replace(fault, spec=preset("gpt2", width=4096, layers=1, heads=1, head_size=8, ff_width=8))
    assert check(wide.build(), laws="norm.large", profile="quick").verdict == "fail"


def test_a_plain_leak_shrinks_to_two_tokens():
    case = check(FAULTS["SeesNextToken"].build(), laws="causal.future").results[0].evidence.case
    assert (case["batch"], case["length"], case["regime"]) == (1, 2, "own")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_leak_past_64_tokens_is_found_by_default(dtype):
    case = check(FAULTS["LeaksPast64"].build(), laws="causal.future", dtype=dtype).results[0].evidence.case
    assert (case["batch"], case["length"]) == (1, 66)


@pytest.mark.usefixtures("undiagnosed")
@pytest.mark.parametrize("name", ["ScaleOffByOne", "UnbiasedVariance", "WrongRopeBase", "PositionsInBfloat16"])
@pytest.mark.lengthy
def test_faint_faults_show_in_bfloat16(name):
    assert check(FAULTS[name].build(), laws=FAULTS[name].laws, dtype="bfloat16").verdict == "fail"


@pytest.mark.parametrize("name", ["NoSkip", "WrongEpsilon", "ScaleOffByOne", "HidesDiagonalQuietly"])
def test_laws_that_look_inside_name_the_layer(name):
    law = FAULTS[name].laws[-1]
    assert result_of(check(FAULTS[name].build(layer=1), laws=law), law).layer == 1


def test_a_wrong_rope_base_does_not_break_the_cache():
    assert check(FAULTS["WrongRopeBase"].build(), laws="cache", profile="quick").verdict == "pass"


PLAIN = {
    "shape": "HidesDiagonal",
    "causal": "SeesNextToken",
    "residual": "NoSkip",
    "norm": "DropsBias",
    "cache": "PositionsRestart",
}


@pytest.mark.parametrize("family", sorted(CORE))
def test_quick_catches_a_plain_fault_with_no_work_to_spare(family, monkeypatch):
    monkeypatch.setattr("decodercheck.schedule.Schedule.work", lambda *_: float("inf"))  # as on a large model
    assert check(FAULTS[PLAIN[family]].build(), laws=family, profile="quick").verdict == "fail"
