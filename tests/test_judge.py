"""What passes as rounding, what does not, and what shows nothing."""

import pytest
import styles
import torch
from helpers import result_of
from hypothesis import given, settings
from hypothesis import strategies as st

from decodercheck import DecoderCheckError, check
from decodercheck.cases import Bounds, Case
from decodercheck.faults import FAULTS
from decodercheck.laws import all_laws
from decodercheck.reference import Cache, Decoder, preset
from decodercheck.reference.attention import SelfAttention


def with_cache(kind):
    decoder = Decoder(preset("llama"))
    vars(decoder)["new_cache"] = kind
    return decoder


def with_attention(kind):
    decoder = Decoder(preset("llama"))
    for block in decoder.blocks:
        block.attention.__class__ = kind
    return decoder


def test_a_coupling_that_is_only_rounding_passes_and_says_so():
    class SubtractsMaximumFirst(SelfAttention):
        def hide(self, scores, visible):
            return super().hide(scores - scores.amax(-1, keepdim=True), visible)

    result = check(with_attention(SubtractsMaximumFirst), laws="causal.future", profile="quick").results[0]
    assert result.status == "pass"
    assert "allow for rounding" in result.notes[0]


def test_a_leak_as_small_as_rounding_is_still_a_leak():
    class Whispers(SelfAttention):
        def attend(self, q, k, v, *rest):
            return super().attend(q, k, v + 3e-7 * v.mean(2, keepdim=True), *rest)

    assert check(with_attention(Whispers), laws="causal.future").verdict == "fail"


def test_a_leak_in_one_dtype_alone_is_a_leak():
    class HalfPath(SelfAttention):
        def hide(self, scores, visible):
            return scores if scores.dtype == torch.bfloat16 else super().hide(scores, visible)

    assert check(with_attention(HalfPath), laws="causal.future", dtype="bfloat16").verdict == "fail"


def test_a_cache_that_secretly_loses_precision_fails():
    class Rounds(Cache):
        def update(self, layer, keys, values):
            return super().update(layer, keys.half().to(keys), values.half().to(values))

    assert check(with_cache(Rounds), laws="cache.steps").verdict == "fail"


def test_a_cache_seen_to_be_in_half_precision_gets_its_own_floor():
    class Half(Cache):
        def update(self, layer, keys, values):
            return tuple(each.to(keys) for each in super().update(layer, keys.half(), values.half()))

    result = check(with_cache(Half), laws="cache.steps", profile="quick").results[0]
    assert result.status == "pass"
    assert "float16" in result.notes[0]


def test_a_noisy_subject_cannot_excuse_a_fault():
    class Noisy(SelfAttention):
        def attend(self, q, k, v, *rest):
            drift = 1.003 if q.shape[2] == 1 else 1.0
            return super().attend(q, k, v, *rest).bfloat16().to(q) * drift

    result = check(with_attention(Noisy), laws="cache.steps").results[0]
    assert result.status == "fail"


def test_a_fault_on_one_rare_token_is_found_with_the_users_inputs(tmp_path):
    decoder = Decoder(preset("llama", vocab=20_000))
    decoder.embedding.register_forward_hook(lambda _, args, y: y * (1 + (args[0] == 12_345)[..., None]))
    (tmp_path / "ids.txt").write_bytes(b"\xef\xbb\xbf7, 12345, 9\r\n\r\n")
    assert check(decoder, laws="parity.forward", profile="quick").verdict == "pass"
    assert check(decoder, laws="parity.forward", profile="quick", inputs="ids.txt").verdict == "fail"


@pytest.mark.parametrize(("content", "message"), [("1 2 999", "id 999"), ("hello", "no tokenizer"), ("", "0 inputs")])
def test_bad_inputs_are_named(tmp_path, content, message):
    (tmp_path / "ids.txt").write_text(content)
    with pytest.raises(DecoderCheckError, match=message):
        check("reference:gpt2", inputs="ids.txt")


def test_a_law_that_could_not_have_failed_is_no_pass():
    class Constant(styles.Model):
        def forward(self, tokens):
            return super().forward(tokens) * 0

    report = check(Constant, laws="causal.future", profile="quick")
    assert report.verdict == "error"
    assert "could not have failed" in report.results[0].reason


def test_skips_alone_are_no_pass():
    assert check(styles.Model, laws="cache").verdict == "error"
    assert check(styles.Model, laws="shape.dtype", require="cache.steps").verdict == "error"


@pytest.mark.lengthy
def test_a_result_depends_on_the_seed_and_not_on_other_laws():
    decoder = FAULTS["StaysStretched"].build()
    whole = check(decoder, profile="quick", seed=3)
    assert check(decoder, profile="quick", seed=3) == whole
    assert check(decoder, profile="quick", seed=3, laws="state.history").results == [result_of(whole, "state.history")]
    assert check(decoder, profile="quick", seed=4).results != whole.results


def test_an_expected_failure_needs_a_reason_and_goes_stale():
    expected = {"laws": "cache.chunked", "xfail": {"cache.chunked": "known"}, "profile": "quick"}
    report = check(FAULTS["AnchoredAtFirstKey"].build(), **expected)
    assert (report.verdict, report.results[0].status, report.results[0].reason) == ("pass", "xfail", "known")
    assert "stale" in check("reference:llama", **expected).failures[0].reason
    with pytest.raises(DecoderCheckError, match="needs a reason"):
        check("reference:llama", xfail={"cache.chunked": " "})


numbers = st.lists(st.integers(-3, 60), max_size=5).map(tuple)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(all_laws().values())), st.integers(-1, 12), st.integers(-1, 60), numbers, numbers, numbers)
def test_fitting_makes_any_case_valid(law, batch, length, cuts, left, right):
    bounds = Bounds(law.plan, law.plan.max_length or 40, 8, left_pads=batch % 2 == 0)
    pads = {"left": tuple(map(abs, left)), "right": tuple(map(abs, right))}
    case = bounds.fit(Case(batch=batch, length=length, cuts=cuts, **pads))
    assert law.plan.min_batch <= case.batch <= 8 and law.plan.min_length <= case.length <= bounds.length
    assert min(case.chunks) >= 1 and sum(case.chunks) == case.length
    assert all(before + after < case.length for before, after in zip(case.left, case.right, strict=True))
    assert any(case.left + case.right) == bool(law.plan.padding)
    assert bounds.fit(case) == case
