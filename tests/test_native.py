"""Native decoders: the examples, faults that only they can have, and the ways in which they may be called."""

import shutil
from pathlib import Path

import pytest
from helpers import CORE, EXAMPLES, families_held, laws_with, result_of
from natives import EXAMPLE, STEP, changed, means

from decodercheck import check, replay
from decodercheck.adapters.native.building import build

ONE_PASS = """
    for (int i = 0; i < WIDTH; i++) variance += x[i] * x[i] / WIDTH;
    variance -= mean * mean;
    if (false)"""
# The change, the law that it breaks, what is observed, and the smallest length.
FAULTS = {
    "a partial tile dropped": (("tile < rows;", "!tile || tile + TILE <= rows;"), "shape.finite", "not finite", 9),
    "a write past the end": (
        (
            "i < rows * FF_WIDTH; i++) inner[i] = std::max(inner[i], 0.0f)",
            "i < rows * FF_WIDTH + 2; i++) inner[i] = fmaxf(inner[i], 0)",
        ),
        "shape.output",
        "8 bytes past the end of the buffer 'feed_forward.up'",
        1,
    ),
    "a write past the output": (
        (
            "    decoder->past +=",
            "    static_cast<float *>(output.data)[count] += input.length > 2;\n    decoder->past +=",
        ),
        "shape.output",
        "4 bytes past the end of its output",
        3,
    ),
    "output left unwritten": (
        ("stream.get(), count, static", "stream.get(), std::min(count, 4 * WIDTH), static"),
        "shape.output",
        "left 64 of 320 output values unwritten, from channel 0 of position 4",
        5,
    ),
    "a stale cache": (("    decoder->past = 0;", ""), "cache.reset", "not finite", 2),
    "spare cache read": (
        (
            "t < seen; t++)\n        for (int i = 0; i < HEAD; i++) y[i] += scores[t]",
            "t <= seen; t++)\n        for (int i = 0; i < HEAD; i++) y[i] += (t < seen ? scores[t] : 0)",
        ),
        "shape.finite",
        "not finite",
        1,
    ),
    "a softmax without its maximum": (("score - maximum", "score"), "shape.finite", "not finite", 1),
    "a one-pass variance": (
        ("branch[i]) / WIDTH;", "branch[i]) / WIDTH;" + ONE_PASS),
        "norm.large",
        "with an offset of 724",
        1,
    ),
    "a segfault": (
        (STEP, "    if (input.length > 5) *(volatile int *)nullptr = 0;\n" + STEP),
        "causal.future",
        "dc_forward on [1, 6, 64] crashed: Segmentation fault",
        6,
    ),
    "an endless loop": (
        (STEP, "    for (volatile int past = decoder->past; past > 2;);\n" + STEP),
        "cache.steps",
        "dc_step on [1, 1, 64] at position 3 did not return in time",
        4,
    ),
    "an exception": ((STEP, '    if (input.batch > 2) decoder->weights.at("");\n' + STEP), "batch.rows", "map::at", 1),
    "an error": ((STEP, '    if (input.length > 3) return fail("oh no");\n' + STEP), "shape.output", "oh no", 4),
    "a changed input": (
        ("    decoder->past +=", "    *static_cast<float *>(input.data) = 0;\n    decoder->past +="),
        "state.inputs",
        "changed its input",
        1,
    ),
    "an unchecked width": (("input.width != WIDTH", "false"), "shape.width", "accepted width 65", 1),
    "a dropped skip": (("x[i] += branch[i]", "x[i] = branch[i]"), "norm.affine", "with random weights", 1),
    "a wrong scale": (("float(HEAD)", "float(HEAD + 1)"), "parity.blocks", "rounding noise", 2),
    "a fault at one length": (
        (
            "    decoder->past +=",
            "    static_cast<float *>(output.data)[0] += input.length == 63;\n    decoder->past +=",
        ),
        "kernel.edges",
        "rounding noise",
        64,
    ),
}


def test_the_cpp_example_passes():
    report = check(EXAMPLE, require=["residual", "norm", "parity.forward", "parity.cached", "parity.blocks"])
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE | {"parity", "kernel"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_cuda_example_compiles():
    assert b"dc_step" in build(EXAMPLES / "llama.cu", []).read_bytes()


@pytest.mark.whole_budget
@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.lengthy
def test_a_planted_fault_is_caught_shrunk_and_replayed(name):
    change, law, observed, length = FAULTS[name]
    result = result_of(check(changed(*change) + ",timeout=1" * ("loop" in name), laws=law), law)
    assert result.status == "fail"
    assert observed in result.reason
    case = result.evidence.case
    assert case["length"] <= length and case["batch"] * case["length"] <= max(length + 1, 3)
    assert replay(result.evidence.counterexample).results[0].reason == result.reason


@pytest.mark.lengthy
def test_the_run_goes_on_after_a_crash():
    report = check(changed(*FAULTS["a segfault"][0]), profile="quick")
    assert {"shape.output", "parity.forward"} <= laws_with(report, "fail")
    assert {"shape.single_token", "shape.dtype", "norm.applied"} <= laws_with(report, "pass")


@pytest.mark.lengthy
def test_the_sanitizer_sees_a_stray_read_and_names_its_line():
    stray = changed("float total = 0;", "float total = 0; volatile float stray = scores[seen];")
    line = Path(stray).read_text().partition("stray")[0].count("\n") + 1
    assert check(stray, laws="shape.output", profile="quick")
    result = check(stray, laws="shape.output", profile="quick", sanitize=True).results[0]
    assert "heap-buffer-overflow" in result.reason and f"changed.cpp:{line}" in result.reason
    assert replay(result.evidence.counterexample).verdict == "fail"


def test_the_cpp_example_is_clean_under_the_sanitizer():
    assert check(EXAMPLE, laws=["shape", "cache", "residual"], profile="quick", max_length=20, sanitize=True)


@pytest.mark.lengthy
def test_taps_on_blocks_and_norms_alone_unlock_residual_norm_and_parity():
    untapped = ['tap("attention", DC_INPUT, x);', "", 'tap("feed_forward", DC_INPUT, x);', ""]
    untapped += ["tap(sublayer, DC_OUTPUT, branch.get());", ""]
    report = check(changed(*untapped), laws=["residual", "norm", "parity"], profile="quick")
    assert {"residual.identity", "norm.affine", "parity.blocks"} <= laws_with(report, "pass"), report
    assert "Tap attention" in result_of(report, "residual.equation").reason
    doubled = changed(
        *untapped, "tap(norm, DC_INPUT,", "for (int i = 0; i < rows * WIDTH; i++) x[i] *= 2;\ntap(norm, DC_INPUT,"
    )
    result = check(doubled, laws="residual.identity").results[0]
    assert (result.status, result.layer) == ("fail", 0)


def test_it_equals_the_reference_given_as_a_target():
    Path("spec.json").write_text('{"vocab": null, "ff_width": 128, "norm_placement": "post"}')
    assert check(EXAMPLE, against="reference:spec.json", laws="parity", profile="quick")


def test_float64_is_used_where_the_decoder_has_it():
    source = EXAMPLE.read_text().replace("float", "double").replace("0.0f", "0.0").replace("1e-5f", "1e-5")
    wide = changed(
        "const double *values, size_t",
        "const float *values, size_t",
        "    info->max_l",
        "    info->dtype = DC_FLOAT64, info->max_l",
        source=source,
    )
    report = check(wide, profile="quick", max_length=20)
    assert (report.verdict, report.subjects[0].dtype) == ("pass", "float64"), report


def test_half_precision_is_judged_with_float32_as_its_wide_copy():
    half = means(
        "    argument =", "    asked = context->dtype;\n    argument =",
        "static const char *argument;", "static const char *argument;\nstatic dc_dtype asked;",
        DESCRIBE="info->dtype = asked == DC_BFLOAT16 ? asked : DC_FLOAT32, info->float32_output = 1",
        STEP="if (d->past) d->counts[0][0] += 0.01f",
    )  # fmt: skip
    result = check(half, dtype="bfloat16", laws="cache.steps").results[0]
    assert result.status == "fail" and result.evidence.case["wide"]


@pytest.mark.parametrize(
    ("settings", "macros", "note"),
    [
        (
            ",length=16n",
            {"FORWARD": "assert(in.length % 16 == 0)", "STEP": "assert(in.length % 16 < 2)"},
            "multiple of 16",
        ),
        (",length=24,batch=4", {"FORWARD": "assert(in.length == 24 && in.batch == 4)"}, "a batch that is 4"),
        (",batch=3n", {"STEP": "assert(in.batch % 3 == 0)"}, "multiple of 3"),
        ("", {"DESCRIBE": "info->last_position_only = 1"}, "rebuilt from prefixes"),
        ("", {"DESCRIBE": "info->steps = DC_PREFILL_THEN_ONE", "STEP": "assert(!d->past || in.length == 1)"}, ""),
        ("", {"DESCRIBE": "info->steps = DC_ONE_TOKEN", "STEP": "assert(in.length == 1)", "NO_FORWARD": ""}, "single"),
        (
            "",
            {"DESCRIBE": "info->max_length = 9, info->max_batch = 2", "FORWARD": "assert(in.length * in.batch < 19)"},
            "",
        ),
        ("", {"NO_CACHE": ""}, ""),
    ],
)
@pytest.mark.lengthy
def test_calls_stay_inside_what_is_declared(settings, macros, note):
    report = check(means(**macros) + settings, max_length=40)
    assert report.verdict == "pass", report
    assert note in " ".join(report.subjects[0].notes)


def test_an_undeclared_limit_is_a_fault():
    result = check(means(FORWARD="assert(in.length % 16 == 0)"), laws="shape.output").results[0]
    assert result.status == "fail" and "in.length % 16 == 0" in result.reason


def test_padding_to_a_fixed_length_does_not_hide_a_leak():
    leaks = means(FORWARD="empty.counts[0][((int32_t *)in.data)[1]] += 1")
    assert check(f"{leaks},length=32", laws="causal.future").verdict == "fail"


def test_a_fault_that_needs_one_rare_token_is_not_taken_for_rounding():
    rare = means(STEP="int *x = in.data; if (d->past && x[0] == 7) d->counts[0][0] += 1")
    assert check(rare, laws="cache.steps").verdict == "fail"


def test_a_fault_that_needs_earlier_calls_says_so():
    counting = means(FORWARD='static int calls; if (++calls == 9) printf("the ninth\\n"), abort()')
    reason = check(counting, laws="shape.output").results[0].reason
    assert "the ninth" in reason and "may not replay" in reason


def test_float16_with_no_wider_form_still_meets_large_scores():
    rounded = [
        "    info->max_l", "    info->dtype = DC_FLOAT16, info->float32_output = 1, info->max_l",
        "static_cast<const float *>(input.data)", "static_cast<const _Float16 *>(input.data)",
    ]  # fmt: skip
    assert check(changed(*rounded), laws="shape.finite")
    assert not check(changed(*rounded, "score - maximum", "score"), laws="shape.finite")


def test_a_decoders_own_weights_are_replaced_only_in_other_regimes():
    spoilt = "int dc_load(dc_decoder *d, const char *name, const float *x, size_t count) { d->past = -1; return 0; }"
    own = means(
        "#ifndef NO_CACHE",
        f"{spoilt}\n#ifndef NO_CACHE",
        DESCRIBE='info->spec = "llama", info->layers = info->heads = 1, info->ff_width = 8, info->has_weights = 1',
        FORWARD="empty.past = d->past",
    )
    report = check(own, laws=["shape.finite", "parity.forward"], require="shape.output")
    assert result_of(report, "shape.output").status == "pass"
    assert result_of(report, "shape.finite").evidence.case["regime"] == "random"
    assert "has_weights" in result_of(report, "parity.forward").reason


def test_one_native_decoder_is_compared_with_another():
    other = means("+= 1;", "+= 1.001f;", name="other.c")
    assert check(means(), against=means(name="same.c"), laws="parity", profile="quick")
    assert check(means(), against=other, laws="parity", profile="quick").verdict == "fail"
