"""Subjects that are made for a diagnosis: with some sublayers silenced, or with the reference in their place."""

import copy
from collections.abc import Callable, Container
from functools import cache, partial

from ..adapters import Adapter, Unsupported, WeightRule
from ..cases import Regime
from ..oracle import Oracle
from ..regimes import Source, Variants
from ..subject import Subject


def silenced(adapter: Adapter, live: Container[int]) -> Adapter:
    """By its weights, so that it works on every path: cached, padded or generating."""
    every = adapter.structure().sublayers
    kept = {name for index, each in enumerate(every) if index in live for name in each.weights}
    zeroed = frozenset(name for each in every for name in each.weights) - kept
    return adapter.variant(weight_rule=WeightRule(zeroed=zeroed)) if zeroed else adapter.fresh()


def _silencing(source: Source, live: Container[int]) -> Source:
    return cache(lambda regime, *, wide: silenced(source(regime, wide=wide), live))


class _Given(Variants):
    def __init__(self, source: Source, like: Variants) -> None:
        super().__init__(like.own, like.seed)
        self._source = source

    def get(self, regime: Regime, *, wide: bool) -> Adapter:
        return self._source(regime, wide=wide)


class _SilencedOracle(Oracle):
    def __init__(self, whole: Callable[[], Oracle], live: Container[int]) -> None:
        self._whole, self.name = whole, "the oracle"
        self._source = _silencing(lambda regime, *, wide: whole().decoder(regime, wide=wide), live)

    @property
    def shares_weights(self) -> bool:
        return self._whole().shares_weights

    @property
    def shares_constants(self) -> bool:
        return self._whole().shares_constants

    def sees_below_rounding(self) -> bool:
        return self._whole().sees_below_rounding()

    def decoder(self, regime: Regime, *, wide: bool) -> Adapter:
        return self._source(regime, wide=wide).fresh()


def running(subject: Subject, source: Source) -> Subject:
    """With the same traits, and so the same inputs for a case, but with its calls made to `source`."""
    other = copy.copy(subject)
    other.variants = _Given(source, subject.variants)
    return other


def with_only(subject: Subject, live: Container[int]) -> Subject:
    """With the other sublayers silenced, in its oracle too."""
    if not any(each.weights for each in subject.adapter.structure().sublayers):
        raise Unsupported("The sublayers' weights are not known.")
    other = running(subject, _silencing(subject.variants.get, live))
    other.oracle = _SilencedOracle(partial(getattr, subject, "oracle"), live)
    return other
