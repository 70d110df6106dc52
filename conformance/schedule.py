"""Which cases a law gets: boundaries first, then what Hypothesis draws, within a budget of work."""

import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, zip_longest

import torch

from .adapters import NotApplicable, Unsupported, WeightRule, timing
from .adapters.monitoring import calling_oracle
from .adapters.probing import MAX_BATCH
from .cases import Bounds, Case, Plan, Regime
from .laws import Law
from .options import PROFILES, Options
from .shapes import draw_shapes
from .subject import Subject
from .sweeps import Sweeper
from .trial import steady_length

_SHORT, _LONG = 12, 70
_POOLED = 48  # a mean divergence over fewer positions is too erratic
_TILES = (16, 32, 64, 128)
_LONGEST_LANDMARK = 4200
_CUTS_AT_ONCE = 16
_MOST_OUTPUTS = 2**26  # of a timed shape; a law holds several copies, some in float64
_POOL = 8  # times the cases that one law takes from it


class Schedule:
    def __init__(self, subject: Subject, options: Options, user_inputs: Sequence[Sequence[int]] = ()) -> None:
        self.subject, self.options, self.user_inputs = subject, options, user_inputs
        self.profile = PROFILES[options.profile]
        self.timed: Sequence[timing.Shape] = ()  # by a benchmark; a fast path may be for one shape alone
        self.prefix: int = subject.declared("prefix") or 0
        declared = map(subject.declared, ("trained_length", "sparse_block", "prefix"))
        self.landmarks = sorted({*filter(None, (*subject.windows, *declared)), *subject.traits.limits.landmarks})

    def call_work(self, batch: int, length: int) -> float:
        """Reading the weights costs about 16 tokens, and Python about ten million multiplications a layer."""
        traits, tokens = self.subject.traits, batch * length
        work = (tokens + 16) * traits.weights + traits.layers * (1e7 + 600 * tokens * length)
        return work * (5 * length if traits.by_prefixes else 1)

    def work(self, plan: Plan, case: Case) -> float:
        whole = self.call_work(case.batch, case.length)
        extra = whole if plan.cuts == "changes" else self.call_work(case.batch, 1)
        return 3 * whole + len(case.cuts[1:]) * extra

    @cached_property
    def wanted(self) -> int:
        if self.options.max_length:
            return self.options.max_length
        crossings = [] if self.profile.brief else [size + 3 for size in self.landmarks if size < _LONGEST_LANDMARK]
        lengths = [*self.profile.lengths, *crossings]
        affordable = [length for length in lengths if self.call_work(1, length) <= self.profile.call_work]
        kernel = self.subject.traits.kernel
        several_tiles = 4 * kernel.length_multiple if kernel else 0
        timed = [shape.prompt + shape.steps for shape in self.timed]
        return max([self.prefix + lengths[0], *affordable, *map(len, self.user_inputs), several_tiles, *timed])

    @cached_property
    def longest(self) -> int:
        subject = self.subject
        wanted = min(self.wanted, subject.declared("max_length") or self.wanted)
        if subject.traits.is_export and subject.against:  # a trace drops the checks that state its source's limit
            with calling_oracle():
                wanted = subject.against.longest(wanted)
        return subject.adapter.longest(wanted)

    @cached_property
    def _longest_for_both(self) -> int:
        length = self.longest
        with calling_oracle():
            return self.subject.against.longest(length) if self.subject.against else length

    @cached_property
    def can_redraw(self) -> bool:
        try:
            self.subject.adapter.variant(weight_rule=WeightRule())
        except Unsupported:
            return False
        return True

    def bounds(self, plan: Plan) -> Bounds:
        subject = self.subject
        if not subject.is_covered_by(plan):
            raise NotApplicable(_why_not(plan, subject))
        others = [subject.against.traits] if plan.against and subject.against else []
        length = self._longest_for_both if plan.against else self.longest
        if plan.mixes_lengths or any(traits.by_prefixes or traits.by_steps for traits in (subject.traits, *others)):
            steady = [steady_length(subject), *(traits.limits.steady_length for traits in others)]
            length = min([length, *filter(None, steady)])
        batch = min(traits.limits.batch or MAX_BATCH for traits in (subject.traits, *others))
        shortest = Bounds(plan, length, batch, left_pads=False, prefix=self.prefix).shortest
        if batch < plan.min_batch or length < shortest:
            raise Unsupported(f"It needs a batch of {plan.min_batch} and a length of {shortest}, past the limits.")
        aligned = subject.aligns_padding and all(traits.aligns_padding for traits in others)
        # Two decoders that are called alike must agree on left pads, whatever those do to positions.
        aligned |= bool(others) and subject.is_called_like_source
        if plan.against and subject.loses_by_design:
            plan = replace(plan, min_length=min(_POOLED, length))
        return Bounds(
            plan,
            length=min(length, plan.max_length or length),
            batch=min(batch, MAX_BATCH),
            left_pads=plan.padding == "any" or aligned,
            single_steps=subject.traits.limits.chunk == 1,
            chunk_batch=subject.traits.limits.chunk_batch,
            lone_pads=subject.traits.limits.lone_pads,
            multiple=subject.traits.kernel.length_multiple if subject.traits.kernel else 1,
            prefix=self.prefix,
        )

    def cases(self, law: Law) -> Iterator[Case]:
        """The same for a given seed, whichever other laws run."""
        plan, bounds = law.plan, self.bounds(law.plan)
        seed = zlib.crc32(f"{self.options.seed}:{law.name}".encode())
        if plan.sweep:
            yield from Sweeper(self.subject.traits, bounds, self.profile, random.Random(seed)).cases(self.work)
            return
        if plan.effort == "costly" and self.profile.brief and self.call_work(1, 1) > self.profile.law_work:
            raise Unsupported("The quick profile leaves it out at this size. Give --profile default.")
        maker = _Maker(self, bounds, random.Random(seed))
        always = list(maker.essentials())
        rest: list[Case] = []
        if self.profile.brief:
            always, rest = list(maker.least()), always
        always += [*maker.from_user(), *maker.timed()]
        yield from dict.fromkeys(always)
        if plan.effort != "search" and self.options.profile != "thorough":
            return
        drawn = list(maker.drawn())
        left = self.profile.law_work
        for case in chain(rest, *zip_longest(maker.boundaries(), drawn), maker.every_cut()):
            if case and self.work(plan, case) <= left:
                left -= self.work(plan, case)
                yield case


def _why_not(plan: Plan, subject: Subject) -> str:
    if not subject.traits.kernel:
        return f"It applies to {'native decoders' if 'native' in plan.applies_to else 'kernels'}."
    return (
        "It applies to decoders." if {"decoder", "native"} >= set(plan.applies_to) else "It applies to other kernels."
    )


class _Maker:
    def __init__(self, schedule: Schedule, bounds: Bounds, rng: random.Random) -> None:
        self.schedule, self.bounds, self.plan, self.rng = schedule, bounds, bounds.plan, rng
        redraws = schedule.can_redraw and (not self.plan.against or schedule.subject.oracle.shares_weights)
        self.regimes: tuple[Regime, ...] = self.plan.regimes if redraws else ("own",)
        self.widen = self.plan.widen and schedule.subject.is_coarse

    def case(self, batch: int, length: int, regime: Regime | None = None, **given: object) -> Case:
        # A case that would end about where a bidirectional prefix does is put after it.
        start = self.bounds.prefix if length <= self.bounds.prefix + 2 and "tokens" not in given else 0
        if start and isinstance(cuts := given.get("cuts"), tuple):
            given["cuts"] = tuple(start + cut for cut in cuts)
        regime, length = regime or self.regimes[0], min(start + length, self.bounds.length)
        # Products of huge scores would overflow float16 in correct code.
        subject = self.schedule.subject
        overflows = regime == "huge_scores" and subject.traits.dtype == torch.float16 and subject.variants.can_widen
        # Row 0 is padded on the left and row 1 on the right; row 2 is full.
        pads = [self.rng.randint(1, max(1, length // 2)) for _ in range(batch)]
        case = Case(
            batch=batch,
            length=length,
            cuts=self._cuts(length, regime),
            left=tuple(count * (row % 3 == 0) for row, count in enumerate(pads)),
            right=tuple(count * (row % 3 == 1) for row, count in enumerate(pads)),
            regime=regime,
            wide=overflows,
            seed=self.rng.getrandbits(31),
        )
        return self.bounds.fit(case.but(**given))

    def _cuts(self, length: int, regime: Regime) -> tuple[int, ...]:
        if self.plan.cuts == "steps":
            return (length - 3,)
        if self.plan.cuts in ("chunks", "documents"):
            return (length // 3, length // 3 + 1) if length > 4 else (1,)
        if regime == "huge_scores":
            return (2,)  # the fewer keys a query sees, the likelier that a hidden one outscores them all
        # Odd, so inside a tile, and late, so past any length at which a leak might start.
        return (self.rng.randrange(length // 2, length) | 1,) if length <= _SHORT else (length - 3 | 1,)

    def least(self) -> Iterator[Case]:
        # Parity sees a batch, and on a cache a prefill, a chunk and a step.
        yield self.case(2, 5, cuts=(2, 4)) if self.plan.against else self.case(1, 4, cuts=(2,))
        if self.plan.essential:
            yield self.case(1, 4, "own")

    def essentials(self) -> Iterator[Case]:
        for index, regime in enumerate(self.regimes):
            batch, length = (2, 16) if regime == "huge_scores" else (3, 6) if index % 2 else (2, 7)
            yield self.case(batch, length, regime)
        if self.widen:
            yield self.case(2, 9, wide=True)
            if self.plan.against:  # a position table is exact at the first position
                yield self.case(2, 1, wide=True)
        if self.plan.reach != "short":
            length = self.bounds.length if self.plan.reach == "far" else _LONG
            yield self.case(1, length)
            for size in self.schedule.landmarks:
                if size < length - 1:
                    yield self._across(size)

    def _across(self, size: int) -> Case:
        """Steps and chunks that cross `size`."""
        return self.case(1, size + 3, cuts=(size - 2, size + 1))

    def from_user(self) -> Iterator[Case]:
        if self.plan.reach != "short" and "own" in self.regimes:
            for tokens in self.schedule.user_inputs:
                yield self.case(1, len(tokens), "own", tokens=tuple(tokens))

    def timed(self) -> Iterator[Case]:
        traits = self.schedule.subject.traits
        most = _MOST_OUTPUTS // (traits.output_width or traits.vocab or traits.input_width or 1)
        for batch, prompt, steps in self.schedule.timed if self.plan.reach == "far" and "own" in self.regimes else ():
            decodes = self.plan.cuts == "steps"
            length = min(prompt + steps * decodes, most)
            case = self.case(min(batch, most // length), length, "own")
            case = self.bounds.fit(case.but(cuts=(case.length - steps,))) if decodes else case
            # Rebuilding every position from prefixes would cost as many passes as there are tokens.
            if not traits.by_prefixes or length <= _LONG:
                yield case

    def boundaries(self) -> Iterator[Case]:
        yield self.case(1, 1)
        yield self.case(3, 3)  # a mask of the wrong shape broadcasts when sizes coincide
        if self.plan.reach == "short":
            return
        yield self.case(1, 2, self.regimes[-1])
        yield self.case(4, 4)
        if "own" in self.regimes:
            yield self.case(2, _LONG, "own")
        for size in self.schedule.landmarks:
            if size < min(self.bounds.length, _LONG):
                yield self.case(2, 2 * size + 2, cuts=(max(1, size - 1), size + 1), wide=self.widen)
                yield self.case(1, size + 1, cuts=(size,))
        if self.plan.padding or self.plan.min_batch > 1:
            yield from (self.case(batch, 5) for batch in range(1, MAX_BATCH + 1) if batch not in (2, 3, 4))
        far = self.plan.reach == "far"
        yield from (self._across(tile) for tile in _TILES if tile < self.bounds.length)
        yield from (self.case(1, tile) for tile in (_TILES if far else [self.rng.choice(_TILES)]))
        if self.plan.cuts == "steps":
            yield self.case(1, _LONG, cuts=(1,))
            yield from (self._across(tile) for tile in (256, 512) if tile < self.bounds.length)
        if self.widen:
            yield self.case(1, _LONG, wide=True)

    def every_cut(self) -> Iterator[Case]:
        """A leak between just two positions shows only at a cut between them."""
        if self.plan.cuts == "changes" and self.plan.essential:
            length = min(self.bounds.length, _TILES[-1] + 2)
            for start in range(1, length, _CUTS_AT_ONCE):
                yield self.case(1, length, cuts=tuple(range(start, start + _CUTS_AT_ONCE)))

    def drawn(self) -> Iterator[Case]:
        schedule, plan = self.schedule, self.plan
        if schedule.work(plan, self.case(1, 1)) > schedule.profile.law_work:
            return
        shapes = draw_shapes(schedule.options.seed, _POOL * schedule.profile.examples)
        for shape in self.rng.sample(shapes, min(schedule.profile.examples, len(shapes))):
            length = (shape.length - 1) % _SHORT + 1 if plan.reach == "short" else shape.length
            cuts, left, right = (
                tuple(each % length for each in part) for part in (shape.cuts, shape.left, shape.right)
            )
            if plan.cuts not in ("chunks", "documents"):
                cuts = (max(cuts[0], length - _SHORT if plan.cuts == "steps" else 0),)
            yield self.case(len(left), length, self.rng.choice(self.regimes), cuts=cuts, left=left, right=right)
