"""Calls that exit, hang or lose their connection, in the caller's own process. test_stress.py has the CLI's."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import URLError

import pytest
import styles
import torch

from decodercheck import DecoderCheckError, bench, check, read_report
from decodercheck.adapters import Adapter, Limits, Traits

OPTIONS = {"laws": ["shape.output", "causal.future"], "save_to": None}


def build_module(misbehave, min_length=21):
    class Misbehaving(styles.Model):
        def forward(self, tokens):
            if tokens.shape[-1] >= min_length:
                misbehave()
            return super().forward(tokens)

    torch.manual_seed(0)
    return Misbehaving()


def build_function(misbehave, min_length=21):
    module = build_module(misbehave, min_length)
    return lambda tokens: module(torch.from_numpy(tokens)).detach().numpy()


def build_adapter(misbehave, min_length=21):
    module = build_module(misbehave, min_length)

    class Custom(Adapter):
        traits = Traits(name="custom", vocab=styles.V, limits=Limits(length=30))

        def forward(self, x, keep=None, memory=None):
            return module(x)

    return Custom()


BUILDERS = [build_module, build_function, build_adapter]


def spin_and_swallow():
    deadline = time.monotonic() + 30
    try:
        while time.monotonic() < deadline:
            pass
    except BaseException:
        pass


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("min_length", [1, 21])
@pytest.mark.parametrize("misbehave", [sys.exit, lambda: os._exit(0)], ids=["sys.exit", "os._exit"])
def test_an_exit_is_a_failure_that_names_the_call(build, misbehave, min_length):
    report = check(build(misbehave, min_length), **OPTIONS)
    assert report.verdict == "fail"
    assert "on input of shape" in report.failures[0].reason and "tried to exit" in report.failures[0].reason


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("misbehave", [lambda: time.sleep(30), spin_and_swallow], ids=["sleep", "swallow"])
def test_a_hang_is_a_failure_that_no_xfail_excuses(build, misbehave):
    exit_process, handler = os._exit, signal.getsignal(signal.SIGVTALRM)
    (failure,) = check(build(misbehave), timeout=0.5, xfail={"shape": "known"}, **OPTIONS).failures
    assert "on input of shape" in failure.reason and "did not return within 0.5 s" in failure.reason
    assert os._exit is exit_process and signal.getsignal(signal.SIGVTALRM) is handler


def test_a_hang_leaves_the_module_as_it_was():
    module = build_module(lambda: time.sleep(30)).train()
    addresses = [weight.data_ptr() for weight in module.parameters()]
    assert bench(module, timeout=0.5, laws="shape.output").verdict == "fail"
    assert module.training and addresses == [weight.data_ptr() for weight in module.parameters()]


def test_a_hang_is_interrupted_outside_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check, build_module(spin_and_swallow), timeout=0.5, **OPTIONS).result().verdict == "fail"


def test_the_timeout_bounds_one_call_and_not_their_sum():
    adapter = build_adapter(lambda: time.sleep(0.15), min_length=1)
    report = check(adapter, timeout=0.5, profile="quick", laws="causal.future")
    assert report.verdict == "pass" and report.results[0].cases >= 3


def test_a_hang_in_the_other_decoder_is_no_verdict():
    with pytest.raises(DecoderCheckError, match="did not return"):
        check(build_module(lambda: None), against=build_module(lambda: time.sleep(30)), timeout=0.5, laws="parity")


@pytest.mark.parametrize("error", [ConnectionResetError(), TimeoutError(), URLError("no route")])
def test_an_outage_is_an_error_and_no_limit(error):
    def lose_connection():
        raise RuntimeError("the engine failed") from error

    report = check(build_adapter(lose_connection), **OPTIONS)
    assert report.verdict == "error" and "lost its connection" in report.results[0].reason
    with pytest.raises(DecoderCheckError, match="lost its connection"):
        check(build_function(lose_connection), **OPTIONS)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(DecoderCheckError, match="positive number of seconds"):
        check("reference:llama", timeout=timeout)


def test_pytest_reports_a_hang_once_and_fails_every_test(pytester):
    pytester.makepyfile(
        model="""
        import time, styles

        class Hangs(styles.Model):
            def forward(self, tokens):
                time.sleep(30 * (tokens.shape[-1] > 20))
                return super().forward(tokens)
        """
    )
    options = ["--decoder=model.py:Hangs", "--decoder-law=state", "--decoder-timeout=0.5", "--decoder-json=r.json"]
    assert set(pytester.runpytest(*options).parseoutcomes()) == {"failed"}
    (failure,) = read_report("r.json").failures
    assert "did not return within 0.5 s" in failure.reason
