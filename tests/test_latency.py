"""The statistics of a benchmark, on a simulated clock."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from decodercheck.latency import drift, sampling
from decodercheck.latency.gate import Gate
from decodercheck.latency.sampling import TIGHT, Series, sample
from decodercheck.latency.statistics import Estimate, percentile
from decodercheck.reports import Latency


@pytest.fixture
def series(monkeypatch):
    """Makes a series whose call number n, at time t, takes `seconds(n, t)`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(
        sampling, "time", SimpleNamespace(perf_counter=lambda: clock.now, thread_time=lambda: clock.now)
    )
    monkeypatch.setattr(sampling, "gc", SimpleNamespace(collect=lambda: None))

    def make(seconds):
        calls = iter(range(10**9))

        def call():
            taken = seconds(next(calls), clock.now)
            clock.now += taken
            return taken

        return Series(call)

    return make


@pytest.mark.parametrize(("share", "fewest"), [(0.5, 6), (0.9, 36), (0.99, 368)])
def test_a_percentile_needs_enough_samples(share, fewest):
    assert percentile(range(fewest - 1), share).interval is None
    low, high = percentile(range(fewest), share).interval
    assert low <= share * (fewest - 1) <= high


@pytest.mark.parametrize("share", [0.5, 0.9])
@pytest.mark.parametrize("spell", [1, 20])
def test_intervals_cover_the_truth_when_noise_comes_in_spells(share, spell):
    rng = np.random.default_rng(0)
    intervals = [percentile(rng.random(2000 // spell).repeat(spell), share).interval for _ in range(300)]
    assert np.mean([low <= share <= high for low, high in intervals]) > 0.9


def test_a_warm_up_that_pauses_is_still_left_out(series):
    rng = random.Random(0)
    target = series(lambda n, _: (3 if n == 0 else 0.008 if n < 45 else 0.002) * rng.uniform(0.99, 1.01))
    sample([target], {}, 5, lambda: 0)
    assert max(target.samples) < 0.0021 and target.warmups >= 45


def test_sampling_stops_once_the_interval_is_tight_or_the_time_is_up(series):
    rng, spent = random.Random(0), []
    for noise in (0.01, 0.1, 2):
        target = series(lambda *_, noise=noise: 0.005 * rng.lognormvariate(0, noise))
        sample([target], {}, 5, lambda: 0)
        spent.append(sum(target.samples))
        assert (target.median.width <= TIGHT) == (noise < 1)
    assert spent[0] < 0.6 < spent[1] < 4 and spent[2] < 6


def verdict_of_pair(series, rng, slowdown, noise):
    def seconds(factor):
        # The machine is half as fast for a second at a time, and one call in ten is interrupted.
        return lambda _, now: (
            0.005 * factor * (1 + int(now) % 2) * rng.lognormvariate(0, noise) + 0.02 * (rng.random() < 0.1)
        )

    def gate():
        return Gate("first", second.over(first), 0.05)

    first, second = series(seconds(1)), series(seconds(1 + slowdown))
    sample([first, second], {}, 2, lambda: 4 * (not gate().is_settled))
    return gate().status


@pytest.mark.parametrize(("slowdown", "verdict"), [(0, "pass"), (0.1, "fail"), (-0.3, "pass")])
def test_taking_turns_cancels_a_machine_that_changes(series, slowdown, verdict):
    rng = random.Random(0)
    assert {verdict_of_pair(series, rng, slowdown, noise=0.05) for _ in range(20)} == {verdict}


@pytest.mark.parametrize("seconds", [0.0005, 0.05])
def test_a_stall_in_every_fourth_call_is_a_slowdown(series, seconds):
    first, second = series(lambda *_: seconds), series(lambda n, _: seconds * (3 if n % 4 == 0 else 1))
    second.least_samples = 48
    sample([first, second], {}, 1, lambda: 0)
    assert second.median.value == seconds and Gate("first", second.over(first), 0.05).status == "fail"
    assert second.typical_mean == pytest.approx(1.5 * seconds, rel=0.1)


def test_too_much_noise_is_no_verdict(series):
    rng = random.Random(0)
    assert {verdict_of_pair(series, rng, 0, noise=2) for _ in range(5)} == {"error"}
    assert Gate("first", Estimate(1.0, None), 0.05).status == "error"


def row(ms, yardstick_ms, wavers=0.01):
    return Latency(
        **{"subject": "x", "dtype": "float32", "device": "cpu", "phase": "decode", "batch": 1, "prompt": 1},
        **{"conformance": "pass", "p50_ms": ms, "tokens_per_second": 1, "samples": 100, "warmups": 1},
        quartiles_ms=(ms * (1 - wavers), ms, ms * (1 + wavers)),
        yardsticks_ms={"calls": (yardstick_ms * 0.99, yardstick_ms, yardstick_ms * 1.01)},
    )


@pytest.mark.parametrize(
    ("ms", "yardstick_ms", "wavers", "verdict"),
    [
        (1.0, 1.0, 0.01, "pass"),
        (1.1, 1.0, 0.01, "fail"),
        (1.05, 1.05, 0.01, "pass"),  # the machine is slower
        (1.3, 1.3, 0.01, "pass"),
        (1.0, 0.7, 0.01, "error"),  # a faster one may hide a slowdown
        (2.0, 1.3, 0.01, "fail"),
        (1.1, 1.3, 0.0001, "fail"),  # a time that does not follow the machine
        (1.1, 1.0, 0.1, "error"),
    ],
)
def test_a_stored_time_allows_for_the_machine(ms, yardstick_ms, wavers, verdict):
    assert against_stored(row(ms, yardstick_ms, wavers), row(1.0, 1.0, wavers)) == verdict


def against_stored(now, then):
    return Gate("baseline", drift.ratio(now, then), 0.05, drift.explained(now, then)).status


def test_a_change_that_one_yardstick_may_explain_is_no_verdict_unless_the_time_is_spent_waiting():
    now, then = row(1.2, 1.0), row(1.0, 1.0)
    now.yardsticks_ms["threads"], then.yardsticks_ms["threads"] = (1.99, 2, 2.01), (0.99, 1, 1.01)
    assert against_stored(now, then) == "error"
    now.computing_share = then.computing_share = 0.02
    assert against_stored(now, then) == "fail"
