"""Causes that show in who sees whom and when, whatever the constants. They need no reference."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..cases import Case
from ..causes import Cause, Explanation
from ..laws.gradients import STEP, arguments, groups, noise, outer, projection
from ..reference.attention import SelfAttention
from ..reference.context import Context
from ..subject import Subject
from ..trial import Inputs, Trial
from .locating import Place, breakage
from .stand_ins import with_only
from .symptoms import LENGTH, Clinic, Symptom

# Once the more basic laws hold, each of these can fail in one way only, or nearly.
_IMPLIED = {
    "shape.blocks": Cause.WRONG_WIDTH,
    "causal.diagonal": Cause.DIAGONAL_HIDDEN,
    "causal.reach": Cause.PAST_HIDDEN,
    "causal.bidirectional": Cause.PREFIX_CAUSAL,
    "state.masks": Cause.STALE_MASK,
    "state.inputs": Cause.IN_PLACE,
    "cache.reset": Cause.CACHE_NOT_RESET,
    "cache.reorder": Cause.STALE_REORDER,
    "batch.leave": Cause.STALE_REORDER,
    "cache.rewind": Cause.STALE_REWIND,
    "sampling.temperature": Cause.TEMPERATURE,
    "sampling.top_k": Cause.TOP_K,
    "sampling.top_p": Cause.TOP_P,
    "sampling.min_p": Cause.MIN_P,
    "sampling.penalty": Cause.PENALTY,
    "sampling.stop": Cause.STOP_TOKEN,
    "padding.ids": Cause.PADS_BY_ID,
    "sampling.combined": Cause.TEMPERATURE,
    "padding.documents": Cause.DOCUMENTS_SEEN,
    "cross.pads": Cause.SOURCE_PADS_SEEN,
    "grad.future": Cause.WRONG_BACKWARD,
    "grad.checkpointing": Cause.CHECKPOINTING,
}
_DECODING = ("cache.steps", "cache.chunked")


class Behaviour:
    def __init__(self, clinic: Clinic, symptom: Symptom, place: Place) -> None:
        self.clinic, self.subject, self.place = clinic, clinic.subject, place
        self.symptom, self.name, self.case = symptom, symptom.law.name, symptom.case
        self.in_attention = place.is_in("self-attention")

    def of_crash(self) -> Explanation | None:
        if breakage(self.subject, self.symptom).wrong_width:
            return Explanation(Cause.WRONG_WIDTH)
        is_second_session = self.name == "cache.reset" and not self.clinic.test("cache.steps", self.case)
        return Explanation(Cause.CACHE_NOT_RESET) if is_second_session else None

    def before_signatures(self) -> Explanation | None:
        """Faults whose errors are random, or not finite, or depend on a constant."""
        if self.name in ("grad.layers", "grad.backward"):
            return Explanation(Cause.GRADIENT_CUT if self._is_cut() else Cause.WRONG_BACKWARD)
        if self.symptom.is_not_finite:
            return self._not_finite() if self.in_attention else None
        if self.name == "state.repeatable":
            trial = Trial(self.subject, self.case)
            first, second = (trial.forward(trial.inputs).values for _ in range(2))
            return Explanation(Cause.DROPOUT) if first.equal(second) else None  # under the same seed
        if self.case.regime == "huge_scores" and self.name.startswith(("causal", "padding", "cross")):
            return Explanation(Cause.FINITE_MASK)
        return None

    def _is_cut(self) -> bool:
        """Whether weights that get no gradient at all do move the outputs, as a dead unit's would not."""
        if self.name == "grad.layers":
            return not self.symptom.is_not_finite
        if self.place.is_in("norm"):
            return False
        trial = Trial(self.subject, self.case.but(wide=True))
        training, given = trial.adapter.training(), arguments(trial, trial.adapter)
        every = [*groups(trial.adapter), (None, outer(trial.adapter))]
        names = [name for site, names in every if site == self.symptom.finding.site for name in names]
        found = training.gradients(*given, projection(trial), names)
        cut = {name: (each == 0) * noise(each.shape, 0) * STEP for name, each in found.weights.items()}
        moved = (training.outputs(*given, cut) - found.outputs).norm()
        return bool(moved > STEP**1.5 * found.outputs.norm())

    def _not_finite(self) -> Explanation | None:
        if self.case.regime == "huge_scores":
            return Explanation(Cause.SOFTMAX_OVERFLOW)
        if any(self.case.left):
            return Explanation(Cause.EMPTY_ROW)
        site = self.place.site
        assert site
        broken = ~Trial(self.subject, self.case).observe([site])[site].output.isfinite().all(-1).all(0)
        if broken.sum() == 1 and len(broken) > 1 and (broken[0] or broken[-1]):
            return Explanation(Cause.DIAGONAL_HIDDEN if broken[0] else Cause.PAST_HIDDEN)
        return None

    def after_signatures(self, *, had_reference: bool) -> Explanation | None:
        name, routes = self.name, self.subject.traits.routes and self.place.is_in("feed-forward")
        if name in _IMPLIED:
            return Explanation(_IMPLIED[name])
        if routes and name in ("batch.rows", "causal.future", "causal.prefix", "padding.contents", "batch.alone"):
            return Explanation(Cause.EXPERT_CAPACITY)
        if name == "batch.rows":
            return Explanation(Cause.ROWS_MIXED)
        if name == "state.history" and self.case.length > LENGTH and self.in_attention:
            return Explanation(Cause.STAYS_STRETCHED)
        if name == "position.shift" and not self.case.wide:  # it holds in float64
            return Explanation(Cause.ANGLE_PRECISION)
        if name == "cross.source":
            return self._source()
        if name == "cache.generate":
            return self._generation()
        if self.place.sublayer is None:
            return None
        if not self.in_attention:  # a feed-forward can depend on the cache only by carrying tokens over
            return Explanation(Cause.STATE_RESTARTS) if name in _DECODING and self._shifts_tokens() else None
        if name == "parity.forward" and self.subject.declared("sparse_block"):
            return self._sparse()
        if name == "parity.forward":
            return self._other_window()
        if name == "padding.contents":
            return Explanation(Cause.PADS_SEEN)
        if name in ("causal.future", "causal.padded", "causal.cached"):
            return self._leak(had_reference)
        if name == "causal.window":
            return self._window()
        return self._cached() if name in _DECODING else None

    def _alone(self) -> Subject:
        assert self.place.sublayer is not None
        return with_only(self.subject, [self.place.sublayer])

    def _sight(self, case: Case, run: Callable[[Trial, Inputs], Tensor], keys: range) -> Tensor:
        """`[queries, keys]`: True where that sublayer carries a change of the key to the query's output."""
        trial = Trial(self._alone(), case)
        before = run(trial, trial.inputs)
        moved = [run(trial, trial.changed(trial.inputs, trial.positions == key)) != before for key in keys]
        return torch.stack(moved, -1).any(-2)[-1]

    def _run(self, trial: Trial, inputs: Inputs) -> Tensor:
        if self.symptom.law.plan.cuts not in ("steps", "chunks"):
            return trial.forward(inputs).values
        outputs, seen = trial.decode(inputs, trial.case.chunks)
        return outputs.new_zeros(*inputs.x.shape[:2], outputs.shape[-1]).index_copy(1, seen, outputs)

    def _leak(self, had_reference: bool) -> Explanation | None:
        case = self.case
        last = case.length - 1 - (case.right or [0])[-1]
        seers = self._sight(case, self._run, range(last, last + 1))[:last, 0].nonzero().flatten().tolist()
        if not seers or seers != list(range(seers[0], last)) or self.subject.declared("conv_width"):
            return None
        if self.name == "causal.future" and case.length > LENGTH and len(seers) > 1:
            return Explanation(Cause.MASK_ENDS)
        start = max([*case.left[-1:], case.cuts[-1] if self.name == "causal.cached" else 0])
        if seers[0] > start:
            return Explanation(Cause.MASK_SHIFTED, f"a token sees {len(seers)} ahead") if len(seers) < 4 else None
        # With a reference, a mask that was merely missing would have been matched.
        return Explanation(Cause.MASK_MISSING) if not had_reference and self._averages() else None

    def _averages(self) -> bool:
        """Whether equal tokens give equal outputs, as they do under any mask, and not with scrambled heads."""
        assert self.place.sublayer is not None and self.place.layer is not None
        trial = Trial(self.subject, self.case.but(left=(), right=()))
        site, block = (
            self.subject.adapter.structure().sublayers[self.place.sublayer].exit,
            self.subject.blocks[self.place.layer],
        )
        same = trial.normal(1, 1, trial.adapter.structure().width or 0).expand(trial.case.batch, trial.case.length, -1)
        output = trial.observe([site], feed={block.site: same})[site].output.double()
        return bool((output - output[:1, :1]).norm() < trial.eps**0.5 * output.norm())

    def _window(self) -> Explanation | None:
        assert self.place.layer is not None
        window = self.subject.windows[self.place.layer] or 0
        length = min(2 * window + 3, self.clinic.schedule.longest)
        seen = self._sight(self.case.but(batch=1, length=length), self._run, range(1))[:, 0]
        reach = int(seen.nonzero().max()) + 1
        if reach == length > window + 2:
            return Explanation(Cause.WINDOW_LOST)
        return Explanation(Cause.WINDOW_SIZE, f"a token sees {reach}") if reach not in (window, length) else None

    def _other_window(self) -> Explanation | None:
        """One in a layer that should have none."""
        if any(self.subject.windows[self.place.layer :][:1]) or self.subject.declared("conv_width"):
            return None
        seen, next_seen = self._sight(self.case.but(batch=1), self._run, range(min(2, self.case.length))).T[[0, -1]]
        reach = int(seen.sum())
        is_band = 1 < reach < len(seen) - 1 and seen[:reach].all() and next_seen.equal(seen.roll(1))  # it slides
        return Explanation(Cause.WINDOW_SIZE, f"a token sees {reach}, and the spec has none here") if is_band else None

    def _sparse(self) -> Explanation | None:
        assert self.subject.spec and self.place.layer is not None
        case = self.case.but(batch=1)
        places = torch.arange(case.length)[None]
        with torch.device("meta"):
            attention = SelfAttention(self.subject.spec, self.place.layer)
        declared = attention.visible(case.length, Context.plain(places))[0, 0]
        is_other = not declared.equal(self._sight(case, self._run, range(case.length)))
        return Explanation(Cause.SPARSE_PATTERN) if is_other and not self.subject.declared("conv_width") else None

    def _shifts_tokens(self) -> bool:
        case = self.case.but(batch=1, length=2, cuts=(1,))
        return bool(self._sight(case, lambda trial, inputs: trial.forward(inputs).values, range(1))[1])

    def _cached(self) -> Explanation | None:
        """Whom the last token sees, after a prefill that is longer than its chunk."""
        new = 1 if self.name == "cache.steps" else 3
        case = self.case.but(batch=1, length=6 + new, cuts=(6,))
        if any(self.subject.windows) or self.subject.declared("sparse_block") or self.subject.declared("prefix"):
            return None
        seen = self._sight(case, self._run, range(case.length - 1))[-1].nonzero().flatten().tolist()
        if seen == list(range(new)):
            return Explanation(Cause.MASK_ANCHORED)
        return Explanation(Cause.CACHE_LOSES_PAST) if seen == list(range(6, case.length - 1)) else None

    def _source(self) -> Explanation | None:
        """Under a causal mask, the last source position moves the outputs from its own position on."""
        trial = Trial(self._alone() if self.place.sublayer else self.subject, self.case)
        inputs = trial.inputs.softened()
        assert inputs.memory is not None
        other = torch.cat([inputs.memory[:, :-1], -inputs.memory[:, -1:]], 1)
        moved = (trial.forward(inputs).values != trial.forward(replace(inputs, memory=other)).values).any(-1)[0]
        is_triangle = moved[-1] and not moved[0] and moved.equal(moved.sort().values)
        return Explanation(Cause.SOURCE_CAUSAL) if is_triangle else None

    def _generation(self) -> Explanation | None:
        """The cache is sound, so the loop feeds it the wrong token or position, or reads the wrong output."""
        return None if self.symptom.finding.ratio is None else Explanation(Cause.GENERATE_OFF)
