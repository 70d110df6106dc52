"""A recording as a subject, and each law's result on it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import torch

from ..adapters import Unsupported, adapt
from ..adapters.sites import EMBEDDING, HEAD, Site
from ..baseline import Baseline
from ..causes import Cause, Explanation
from ..diagnosis.signatures import Signatures
from ..diagnosis.stages import Sample, StageSignatures
from ..errors import DecoderCheckError
from ..expectations import Expectations
from ..isolation import isolated
from ..judge import GROSS
from ..laws import Law, matches
from ..options import Options, dtype_name
from ..porting.logits import are_unrelated
from ..reports import Evidence, Result, SubjectSummary
from ..subject import Subject
from .format import MANIFEST, read_manifest
from .judging import FLOOR_SOURCE, CaseJudge, Comparison
from .reading import read_outputs

_FORWARD, _CACHED, _SUBLAYERS = "parity.forward", "parity.cached", "parity.sublayers"
_NOT_WRITTEN = {
    _CACHED: "The port wrote no cached logits. Write NAME.cached.npy, from decoding a token at a time.",
    _SUBLAYERS: "The port wrote only logits. To find the wrong layers, write NAME.isolated.npy or NAME.stream.npy.",
}
_SIGNATURE_LENGTH = 32


class RecordingChecker:
    def __init__(self, target: str | Path, options: Options, against: object, dtype: object, *, alone: bool) -> None:
        """`against` is the source, which is needed only to name causes."""
        self.options, self.name, self._against = options, str(target), against
        folder = Path(target).expanduser()
        folder = folder.parent if folder.name == MANIFEST else folder
        self.manifest = manifest = read_manifest(folder)
        outputs = read_outputs(folder, manifest)
        written = max((each["logits"].dtype for each in outputs.values()), key=lambda each: torch.finfo(each).eps)
        self.dtype = dtype_name(dtype or written).replace("float64", "float32")
        if self.dtype not in manifest.dtypes:
            raise DecoderCheckError(f"{target} has floors for {', '.join(manifest.dtypes)}, and none for {self.dtype}.")
        self.kinds = sorted(next(iter(outputs.values())))
        self._is_unrelated = False
        self._fits = [each for each in manifest.dtypes if each != "float32" == self.dtype]
        self._found: dict[str, list[Comparison]] = {_FORWARD: [], _CACHED: [], _SUBLAYERS: []}
        for case in manifest.cases:
            judge = CaseJudge(folder, manifest, case, outputs.pop(case.name), self.dtype)
            self._found[_FORWARD].append(judge.logits("logits"))
            self._found[_CACHED] += [judge.logits("cached")] if "cached" in self.kinds else []
            self._found[_SUBLAYERS] += judge.stages()
            if _failures(self._found[_FORWARD]):
                self._fits = [each for each in self._fits if not judge.at(each).logits("logits").failure]
            if case.label == "short":
                self._is_unrelated = are_unrelated(judge.outputs["logits"], judge.truth["logits"])
        self._require_the_recorded_stream()
        baseline = Baseline(options.baseline) if options.baseline else None
        earlier = baseline.of(self.name, self.dtype, manifest.source, alone=alone) if baseline else None
        self._expected = Expectations(options, self.name, earlier)

    def _require_the_recorded_stream(self) -> None:
        gross = [each for each in self._found[_SUBLAYERS] if each.failure and each.ratio > GROSS]
        if gross and self.dtype == "float32" and not _failures(self._found[_FORWARD]):
            raise DecoderCheckError(
                f"In {self.name}, the logits are right, and what is written for {gross[0].site} is not the source's "
                "stream. Write the residual stream itself, after the skip connection and before any norm."
            )

    def summary(self) -> SubjectSummary:
        notes = ["Only parity is checked, since the port cannot be called.", *self.manifest.notes]
        is_everywhere = len(self._wrong_stages) >= len(self.manifest.block_starts) or self.kinds == ["logits"]
        if self._fits and _failures(self._found[_FORWARD]) and is_everywhere:
            notes.append(f"Its logits are as near as {self._fits[0]} gets. If it stores weights in that, give --dtype.")
        if self._against is None and self._wrong_stages:
            notes.append(f"To name causes, add --against {self.manifest.source}.")
        return SubjectSummary(
            name=self.name,
            dtype=self.dtype,
            device="its own device",
            convention=f"files of {', '.join(self.kinds)}",
            against=self.manifest.source,
            notes=notes + self._expected.notes,
        )

    def release(self) -> None:
        """It starts nothing."""

    def run(self, law: Law) -> list[Result]:
        is_required = law.name == _FORWARD or law.name in self.options.require
        is_required |= law.name == _CACHED and matches(law.name, self.options.require)
        is_required |= any(matches(law.name, [glob]) and not matches(_FORWARD, [glob]) for glob in self.options.require)
        requirement = "It is required, but could not run." if is_required else None
        return [self._expected.judge(result, requirement=requirement) for result in self._results(law)]

    def _results(self, law: Law) -> list[Result]:
        found = self._found.get(law.name, [])
        result = Result(law=law.name, statement=law.statement, subject=self.name, dtype=self.dtype, status="skip")
        if not found:
            result.reason = _NOT_WRITTEN.get(law.name, "It applies to decoders that can be called.")
            result.is_applicable = law.name in _NOT_WRITTEN
            return [result]
        cases = {each.case.name for each in found}
        result.cases, result.longest = len(cases), max(each.case.length for each in found)
        result.inconclusive = len(cases - {each.case.name for each in found if not each.inconclusive})
        result.regimes, result.floor_source = ["own"], FLOOR_SOURCE
        result.notes = list(dict.fromkeys(note for each in found for note in each.notes))
        if failures := self._wrong_stages if law.name == _SUBLAYERS else _failures(found)[:1]:
            return [self._failed(result, each) for each in failures]
        if result.inconclusive == result.cases:
            result.reason = "Rounding noise is too large to show anything. Run the port in a wider dtype."
        else:
            result.status, result.ratio = "pass", max(each.ratio for each in found)
        return [result]

    @cached_property
    def _wrong_stages(self) -> list[Comparison]:
        """Each on the shortest case that shows it. A chain shows a later fault on a case that an earlier one spares."""
        first: dict[Site | None, Comparison] = {}
        for each in _failures(self._found[_SUBLAYERS]):
            first.setdefault(each.site, each)
        order = [EMBEDDING, *(each.site for each in self._found[_SUBLAYERS])]
        return sorted(first.values(), key=lambda each: (order.index(each.site), each.site and each.site.layer))

    def _failed(self, like: Result, found: Comparison) -> Result:
        assert found.failure
        site, explanation, root = found.site, None, None
        whole = _failures(self._found[_FORWARD])
        if site is None and whole and self._wrong_stages:
            site, root = self._wrong_stages[0].site, _SUBLAYERS
        elif site is None and whole:
            site = HEAD if "stream" in self.kinds and self.dtype == "float32" else None
            root = _FORWARD if like.law == _CACHED else None
        if whole and self._is_unrelated and site in (None, EMBEDDING):
            explanation = Explanation(Cause.UNRELATED, "their logits have nothing in common")
        elif site:
            explanation = self._explanations.get(site)
        description = f"{found.case.name}: batch {found.case.batch}, length {found.case.length}, {self.dtype}"
        place = str(site) if site else None
        evidence = Evidence(case=found.case.model_dump(), description=description, observed=found.failure, site=place)
        evidence.site_kind = site.kind if site else None
        return like.model_copy(
            update={
                "status": "fail",
                "reason": found.failure,
                "evidence": evidence,
                "ratio": found.ratio,
                "layer": site.layer if site else None,
                "cause": explanation and str(explanation),
                "cause_id": explanation and explanation.cause.id,
                "fix": explanation and explanation.cause.fix,
                "follows_from": root,
            }
        )

    @cached_property
    def _explanations(self) -> dict[Site, Explanation | None]:
        if self._against is None:
            return {}
        samples = {each.site: each.sample for each in _failures(self._found[_SUBLAYERS]) if each.case.batch > 1}
        found = {}
        with isolated(), suppress(Unsupported):
            signatures = StageSignatures(Signatures(Subject(adapt(self._against), spec=None, against=None, seed=0)))
            for site, sample in samples.items():
                if site and sample:
                    found[site] = signatures.explain(site, _row(sample, 0), partial(_row, sample, 1))
        return found


def _row(sample: Sample, row: int) -> Sample:
    return Sample(*(each[row : row + 1, :_SIGNATURE_LENGTH] for each in sample[:4]))


def _failures(found: Sequence[Comparison]) -> list[Comparison]:
    return [each for each in found if each.failure]
