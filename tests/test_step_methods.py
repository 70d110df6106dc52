"""Caches behind methods other than `forward`."""

import pytest
import step_styles
from helpers import laws_with, run_law

from decodercheck import check


@pytest.mark.parametrize("style", step_styles.ALL)
@pytest.mark.lengthy
def test_a_correct_step_passes_and_its_faulty_twin_fails(style):
    report = check(style, laws=["cache", "causal.cached", "batch.leave"], profile="quick")
    assert report.verdict == "pass" and {"cache.steps", "cache.reset"} <= laws_with(report, "pass"), report
    faulty = style()
    faulty.position_scale = 0
    assert run_law(faulty, "cache.steps").status == "fail"


def test_a_step_beside_a_cached_forward_is_checked_too():
    model = step_styles.BesideCachedForward()
    assert run_law(model, "cache.reset", "default").status == "pass"
    model.position_scale = 0
    assert run_law(model, "cache.steps", "default").status == "fail"


def test_the_size_of_a_preallocated_cache_is_a_limit():
    report = check(step_styles.Preallocated, laws="cache.steps", profile="quick")
    assert "length up to 20" in report.subjects[0].limits


class IgnoresCache(step_styles.Plain):
    def decode_step(self, token, cache):
        return self(token)


class RaisesOnWarmCache(step_styles.Plain):
    def decode_step(self, token, cache):
        return self._extend(token, cache and (cache[0].mT, cache[1]))


class AnchorsMaskAtFirstKey(step_styles.Plain):
    def decode_step(self, tokens, cache=None):
        return self._extend(tokens, cache, is_causal=tokens.shape[1] > 1)


class ResetKeepsCache(step_styles.HeldInside):
    def reset_cache(self):
        self.kv = getattr(self, "kv", None)


class MakerRaises(step_styles.Made):
    def init_cache(self, batch_size):
        return self.store_type()


class NeedsAngles(step_styles.Plain):
    def decode_step(self, token, cache, angles):
        return self._extend(token, cache)


class ReturnsToken(step_styles.Plain):
    def decode_step(self, token, cache=None):
        logits, cache = self._extend(token, cache)
        return logits.argmax(-1), cache


class NeedsUnknownCache(step_styles.Plain):
    def decode_step(self, token, cache):
        return self._extend(token, cache.read())


class NotImplementedStep(step_styles.Plain):
    def decode_step(self, token, cache):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("model", "law", "status", "reason"),
    [
        (IgnoresCache, "cache.steps", "fail", "off by"),
        (RaisesOnWarmCache, "cache.steps", "fail", "decode_step("),
        (AnchorsMaskAtFirstKey, "cache.chunked", "fail", "off by"),
        (ResetKeepsCache, "cache.reset", "fail", "after another session"),
        (MakerRaises, "cache.steps", "fail", "init_cache()"),
        (NeedsAngles, "cache.steps", "error", "angles"),
        (ReturnsToken, "cache.steps", "error", "no outputs"),
        (NeedsUnknownCache, "cache.steps", "error", "new_cache()"),
        (NotImplementedStep, "cache.steps", "skip", "no cache"),
        (step_styles.NotSteps, "cache.steps", "skip", "no cache"),
    ],
)
def test_the_status_of_a_step_that_does_not_match(model, law, status, reason):
    result = run_law(model, law)
    assert result.status == status and reason in result.reason, result


class DecodingSession:
    def __init__(self, model, store):
        self.model, self.store = model, store

    def feed(self, token_ids):
        logits, self.store["kv"] = self.model._extend(token_ids, self.store.get("kv"))
        return logits


class PrefillSession(DecodingSession):
    feed = None

    def prefill(self, token_ids):
        return super().feed(token_ids)[:, -1]

    def step(self, token):
        return super().feed(token[:, None])[:, -1]


@pytest.mark.parametrize("session_type", [DecodingSession, PrefillSession])
def test_a_session_object_is_driven(session_type):
    class WithSession(step_styles.Plain):
        shared_store = None

        def open_session(self):
            return session_type(self, {} if self.shared_store is None else self.shared_store)

    model = WithSession()
    report = check(model, laws=["cache", "causal.cached", "shape.cache"], profile="quick")
    assert report.verdict == "pass" and {"cache.steps", "cache.reset"} <= laws_with(report, "pass"), report
    model.shared_store = {}
    assert run_law(model, "cache.reset").status == "fail"
    model.shared_store, model.position_scale = None, 0
    assert run_law(model, "cache.steps").status == "fail"


def test_methods_that_are_not_session_steps_are_never_called():
    calls = []

    class Uploader:
        def push(self, tokens):
            calls.append("push")

    class WithUploader(step_styles.Plain):
        def start(self):
            calls.append("start")
            return Uploader()

    assert run_law(WithUploader(), "cache.steps").status == "skip" and not calls
