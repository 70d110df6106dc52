"""A case is the structure of one test input, as plain data. A plan says which cases suit a law."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from .adapters.protocol import Kind, View

Regime = Literal["own", "random", "huge_scores", "tiny_inputs"]
Sweep = Literal["tiles", "sizes", "groups", "offsets", "views", "scores", "mixed", "edges"]
_REGIME_WORDS = {
    "own": "own weights",
    "random": "random weights",
    "huge_scores": "random weights with huge attention scores",
    "tiny_inputs": "random weights with tiny activations",
}


class KernelCase(BaseModel):
    """What a kernel's call has besides a batch and a length."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: int  # of a head, or of a norm's last axis
    heads: int = 0  # 0: it has none
    group: int = 1  # query heads for each key and value
    past: int = 0  # tokens before the first
    scores: float = 1.0  # their spread
    values: Literal["plain", "large", "offset"] = "plain"  # of a norm's input
    views: tuple[tuple[str, View], ...] = ()  # by argument

    def but(self, **changes: Any) -> "KernelCase":
        return self.model_copy(update=changes)

    def __str__(self) -> str:
        parts = [f"{self.heads} head{'s' * (self.heads > 1)} of {self.size}" if self.heads else f"width {self.size}"]
        parts += [f"{self.group} to a key"] * (self.group > 1) + [f"{self.past} earlier"] * (self.past > 0)
        parts += [f"scores near {self.scores:,g}"] * (self.scores != 1)
        parts += [f"{self.values} values"] * (self.values != "plain")
        return ", ".join(parts + [f"{name} {view}" for name, view in self.views])


class Case(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    batch: int
    length: int
    cuts: tuple[int, ...] = ()  # where the tokens start to differ, or where a chunk starts
    left: tuple[int, ...] = ()  # pads, by row
    right: tuple[int, ...] = ()
    regime: Regime = "own"
    wide: bool = False  # on a float64 copy, where rounding hides nothing
    seed: int = 0
    tokens: tuple[int, ...] | None = None  # the user's own, for the first row
    kernel: KernelCase | None = None

    @property
    def chunks(self) -> list[int]:
        return [end - start for start, end in pairwise([0, *self.cuts, self.length])]

    def but(self, **changes: Any) -> "Case":
        return self.model_copy(update=changes)


@dataclass(frozen=True, kw_only=True)
class Plan:
    min_batch: int = 1
    min_length: int = 1
    max_length: int | None = None
    cuts: Literal["changes", "chunks", "steps", "documents"] | None = None
    # "aligned": pads go on the left only where that leaves the real tokens' positions alone.
    padding: Literal["any", "aligned"] | None = None
    regimes: tuple[Regime, ...] = ("random", "own")
    reach: Literal["short", "long", "far"] = "long"
    # "few": only `thorough` goes past the essential cases. "costly": and `quick` leaves it out on a large decoder.
    effort: Literal["search", "few", "costly"] = "search"
    widen: bool = False  # in half precision, also look below the rounding on a float64 copy
    essential: bool = False  # even `quick` tries the subject's own weights
    against: bool = False  # the other decoder's limits hold too
    for_exports: bool = False  # so that requiring its family asks nothing more of other decoders
    optional: bool = False  # few decoders have the means, so requiring its family does not require it
    applies_to: tuple[Kind, ...] = ("decoder",)
    sweep: Sweep | None = None  # cases along one of a kernel's dimensions, instead of the usual ones
    by_site: bool = False  # each site that its claims name is judged apart, and gets a result if it is wrong
    other_lengths: bool = False  # it compares calls of different total lengths, though it feeds no cache

    @property
    def mixes_lengths(self) -> bool:
        return self.other_lengths or self.cuts in ("chunks", "steps", "documents")

    @property
    def shortest(self) -> int:
        return max(self.min_length, 2 if self.cuts or self.padding else 1)

    def describe(self, case: Case, dtype: str, *, has_weights: bool = True) -> str:
        parts = [f"batch {case.batch}"]
        if self.cuts == "steps":
            parts.append(f"a prefill of {case.chunks[0]} then {len(case.cuts)} single")
        elif self.cuts in ("chunks", "documents"):
            parts.append(f"{self.cuts} {case.chunks}")
        else:
            parts.append(f"length {case.length}")
        if self.cuts == "changes":
            parts.append(f"cut at {', '.join(map(str, case.cuts))}")
        parts += [
            f"{side} pads {list(pads)}" for side, pads in (("left", case.left), ("right", case.right)) if any(pads)
        ]
        if case.tokens:
            parts.append("your tokens")
        if case.kernel or has_weights:
            parts.append(str(case.kernel or _REGIME_WORDS[case.regime]))
        parts.append(f"{dtype} widened to float64" if case.wide else dtype)
        return ", ".join(parts)


@dataclass(frozen=True)
class Bounds:
    """What one subject allows one law."""

    plan: Plan
    length: int
    batch: int
    left_pads: bool
    single_steps: bool = False  # a warm cache takes one token at a time
    chunk_batch: int | None = None  # or it does in a batch larger than this
    lone_pads: bool = True  # a step of one token may be a pad
    multiple: int = 1  # of every length
    prefix: int = 0  # real tokens that see one another, so that no cut may part them

    @property
    def shortest(self) -> int:
        return self.plan.shortest + (max(self.prefix - 1, 0) if self.plan.cuts else 0)

    def fit(self, case: Case) -> Case:
        """The nearest valid case."""
        plan = self.plan
        length = min(max(case.length, self.shortest), self.length)
        length = max(length // self.multiple, 1) * self.multiple
        if case.kernel:
            case = case.but(kernel=case.kernel.but(past=case.kernel.past // self.multiple * self.multiple))
        batch = min(max(case.batch, plan.min_batch), self.batch)
        if plan.cuts == "chunks" and not plan.padding:
            batch = min(batch, self.chunk_batch or batch)
        left, right = self._pads(case, batch, length) if plan.padding else ([], [])
        first = self.prefix + max(left, default=0) if self.prefix else 1
        cuts = sorted({min(max(cut, first), length - 1) for cut in case.cuts or [length - 1]}) if plan.cuts else []
        if plan.cuts == "steps":
            cuts = list(range(cuts[0], length))
        elif plan.cuts == "chunks" and (self.single_steps or batch > (self.chunk_batch or batch)):
            cuts = list(range(cuts[-1], length))
        if plan.cuts == "chunks" and not self.lone_pads:
            cuts = [cut for before, cut in pairwise([0, *cuts]) if cut - before > 1 or cut > max(left, default=0)]
        return case.but(batch=batch, length=length, cuts=tuple(cuts), left=tuple(left), right=tuple(right))

    def _pads(self, case: Case, batch: int, length: int) -> tuple[list[int], list[int]]:
        room = (length - 1 - (self.prefix if self.plan.cuts else 0)) * self.left_pads
        left = [min(pads, room) for pads in (case.left + (0,) * batch)[:batch]]
        right = [min(pads, length - 1 - before) for pads, before in zip(case.right + (0,) * batch, left, strict=False)]
        if not any(left + right):
            (left if room else right)[0] = 1
        return left, right
