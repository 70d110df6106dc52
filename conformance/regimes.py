"""Copies of one decoder, under each weight regime and in float64."""

from functools import cached_property
from typing import Protocol

import torch

from .adapters import Adapter, ModuleAdapter, Unsupported, WeightRule
from .cases import Regime

# Powers of two, so that a copy and its float64 twin hold exactly the same weights.
TINY_INPUTS = 2.0**-8
HUGE_SCORES = 2.0**14  # beats a mask constant of -1e4, and not one of -1e9
HUGE_FLOAT16_SCORES = 2.0**12  # stays above a mask constant of -65,504
LARGE_SCORES = 2.0**7  # overflows an exponential, and not float16
SCALED = ("huge_scores", "tiny_inputs")  # the regimes that are made from the random one


class Source(Protocol):
    def __call__(self, regime: Regime, *, wide: bool) -> Adapter: ...


class Variants:
    def __init__(self, own: Adapter, seed: int) -> None:
        self.own, self.seed = own, seed
        self._made: dict[tuple[Regime, bool], Adapter] = {("own", False): own}
        self._nudged: dict[Regime, Adapter] = {}

    def get(self, regime: Regime, *, wide: bool) -> Adapter:
        if (regime, wide) not in self._made:
            self._make_room(regime, wide)
            self._made[regime, wide] = self._make(regime, wide)
        return self._made[regime, wide]

    def _make_room(self, regime: Regime, wide: bool) -> None:
        """A large decoder keeps few copies, and pays for that by making them again."""
        if not self.own.traits.is_large:
            return
        shares_memory = isinstance(self.own, ModuleAdapter)
        for kept, is_wide in list(self._made):
            is_other_scaling = regime in SCALED and kept in SCALED and kept != regime
            if is_other_scaling or (wide and is_wide and not shares_memory and (kept == "own") != (regime == "own")):
                del self._made[kept, is_wide]

    @cached_property
    def can_widen(self) -> bool:
        try:
            self.get("random", wide=True)
        except Unsupported:
            return False
        return True

    def nudged(self, regime: Regime) -> Adapter:
        if regime not in self._nudged:
            self._nudged[regime] = self.get(regime, wide=False).variant(weight_rule=WeightRule(nudge=True))
        return self._nudged[regime]

    def _make(self, regime: Regime, wide: bool) -> Adapter:
        if regime == "huge_scores":
            scale = HUGE_SCORES
            if self.own.traits.dtype == torch.float16:
                scale = HUGE_FLOAT16_SCORES if self.can_widen else LARGE_SCORES
            return self.get("random", wide=wide).variant(weight_rule=WeightRule(score_scale=scale))
        if regime == "tiny_inputs":
            if not self.own.traits.vocab:
                raise Unsupported("There are no embeddings to shrink.")
            return self.get("random", wide=wide).variant(weight_rule=WeightRule(input_scale=TINY_INPUTS))
        if wide:
            return self.get(regime, wide=False).variant(torch.float64)
        return self.own.variant(weight_rule=WeightRule(seed=self.seed))
