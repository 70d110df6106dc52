"""A port's files against a recording's truth."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..adapters.sites import EMBEDDING, Site
from ..bans import zero_banned
from ..claims import THRESHOLD, Floor, Output, distance, rms
from ..diagnosis.stages import Sample
from ..examination import BLIND_FLOOR, off_by
from ..judge import RECURRENCES, is_gross
from ..porting.logits import aligned
from .format import Manifest, RecordedCase, read_truth

FLOOR_SOURCE = "the recording"
_OFTEN = 8  # excesses in all, and at one position in so many in most rows
_TIES = 4  # rounding steps within which a router's choice may flip


@dataclass(frozen=True)
class Comparison:
    case: RecordedCase
    site: Site | None
    ratio: float
    failure: str | None
    inconclusive: bool
    notes: tuple[str, ...] = ()
    sample: Sample | None = None  # of a wrong stage


class CaseJudge:
    def __init__(self, folder: Path, manifest: Manifest, case: RecordedCase, outputs: dict[str, Tensor], dtype: str):
        self.manifest, self.case, self.outputs, self.dtype = manifest, case, outputs, dtype
        self.truth = read_truth(folder, case)
        self.stream = torch.from_numpy(np.load(case.files(folder)[1]))

    @property
    def eps(self) -> float:
        return torch.finfo(getattr(torch, self.dtype)).eps

    def at(self, dtype: str) -> "CaseJudge":
        other = copy.copy(self)
        other.dtype = dtype
        return other

    def _floor(self, name: str) -> Tensor:
        return self.truth[f"floor.{self.dtype}.{name}"]

    def logits(self, kind: str) -> Comparison:
        truth = Output.of(self.truth["logits"], lambda: Floor(self._floor("logits"), FLOOR_SOURCE))
        observed = zero_banned(self.outputs[kind], self.manifest.vocab)
        observed, truth, notes = aligned(observed, truth, min(observed.shape[-1], self.manifest.vocab), self.eps)
        return self._compare(None, observed, truth.values, truth.floor().size, tuple(notes))

    def stages(self) -> Iterator[Comparison]:
        """Every stage that was run alone. Of the port's own stream, those up to the first wrong one."""
        if (stream := self.outputs.get("stream")) is not None:
            sites, points = self._cut(len(stream) - 1)
            for at, site in enumerate([EMBEDDING, *sites[: len(sites) * ("isolated" not in self.outputs)]]):
                given = stream[at - 1] if at else None
                yield (found := self._stage(site, given, stream[at], points[at], self._floor("stream")[points[at]]))
                if found.failure:
                    break
        if (isolated := self.outputs.get("isolated")) is not None:
            sites, points = self._cut(len(isolated))
            floors = self._floor("stages" if len(isolated) == len(self.manifest.stages) else "blocks")
            for at, site in enumerate(sites):
                yield self._stage(site, self.stream[points[at]], isolated[at], points[at + 1], floors[at])

    def _cut(self, count: int) -> tuple[list[Site], list[int]]:
        """The sites of this many stages, and the recorded points around them."""
        stages, starts = self.manifest.stages, self.manifest.block_starts
        if count == len(stages):
            return [stage.site for stage in stages], list(range(count + 1))
        return [Site("", "block", stages[at].layer) for at in starts], [*starts, len(stages)]

    def _stage(self, site: Site, given: Tensor | None, observed: Tensor, point: int, floor: Tensor) -> Comparison:
        observed, truth = observed.double(), self.stream[point].double()
        if self.manifest.centred:
            observed, truth = (each - each.mean(-1, keepdim=True) for each in (observed, truth))
        return self._compare(site, observed, truth, floor, given=given)

    def _beyond_chance(self, ratio: Tensor, gap: Tensor) -> Tensor:
        """The excesses that rounding's heavy tail does not explain. The rows are one another's fresh inputs."""
        is_over, gross = ratio > THRESHOLD, torch.as_tensor(is_gross(ratio, gap))
        if self.manifest.routes:  # a tie in a router is gross too, but rare
            rare = _TIES * self.eps * len(self.manifest.block_starts or [0]) * gross.numel()
            gross &= gross.sum() > rare + (len(ratio) > 1)
        # As from a fault on some tokens, or in one expert.
        is_frequent = (is_over.sum() >= _OFTEN) & (is_over.double().mean(1).median() > 1 / _OFTEN)
        return gross | (is_over & (is_frequent | (is_over.sum(0) > RECURRENCES)))

    def _compare(
        self,
        site: Site | None,
        observed: Tensor,
        truth: Tensor,
        floor: Tensor,
        notes: tuple[str, ...] = (),
        given: Tensor | None = None,
    ) -> Comparison:
        scale = rms(truth).clamp(min=1e-18)
        floor = torch.fmax(floor.nan_to_num(posinf=0.0), scale * self.eps / 2)
        error = distance(observed, truth)
        ratio = (error / floor).nan_to_num(torch.inf, torch.inf)
        is_over, wrong = ratio > THRESHOLD, ratio.isinf() | self._beyond_chance(ratio, error / scale)
        if not wrong.any():
            is_blind = (floor / scale).median() > BLIND_FLOOR or (len(ratio) == 1 and is_over.any())
            return Comparison(self.case, site, float(ratio.median(0).values.max()), None, bool(is_blind), notes)
        row, position = divmod(int(ratio.masked_fill(~wrong, 0).argmax()), ratio.shape[1])
        place, worst = f"position {position}" + f" of row {row}" * (len(ratio) > 1), float(ratio[row, position])
        gap = float((observed[row, position].double() - truth[row, position]).abs().max())
        failure = off_by(place, gap, worst) if worst < torch.inf else f"{place} is not finite"
        sample = None if given is None else Sample(given, observed, truth, floor)
        return Comparison(self.case, site, worst, failure, False, notes, sample)
