"""What a run found. Every renderer reads this model and nothing else."""

import re
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from .latency import Latency
from .picture import Picture

Status = Literal["pass", "fail", "xfail", "skip", "error"]
Verdict = Literal["pass", "fail", "error"]
ViolationKind = Literal["wrong_output", "not_finite", "crash"]


class WrongSite(BaseModel, frozen=True):
    """A sublayer, norm or block that fails a law by itself."""

    layer: int | None
    kind: str
    cause_id: str | None = None


class Evidence(BaseModel):
    """The smallest case found that breaks a law."""

    case: dict[str, Any]
    description: str
    observed: str
    violation: ViolationKind | None = None
    site: str | None = None
    site_kind: str | None = None  # such as `self-attention`
    wrong_sites: list[WrongSite] | None = None  # all of them, where `site` is the first; None if not measured
    counterexample: str | None = None
    replay: str | None = None
    picture: Picture | None = None


class Divergence(BaseModel):
    """A quantised decoder against its source, as means over positions."""

    kl: float  # in nats
    explained_kl: float  # by the bit width
    top_token_agreement: float
    positions: int


class Unusual(BaseModel, frozen=True):
    """A published design that is also a common mistake. It is no failure unless a spec says otherwise."""

    id: str
    description: str
    confirm: str  # the line of a spec that declares it


class Result(BaseModel):
    law: str
    statement: str
    subject: str
    dtype: str
    status: Status
    reason: str | None = None
    is_applicable: bool = True  # False if it is skipped because the law is about another kind of subject
    evidence: Evidence | None = None
    layer: int | None = None
    cause: str | None = None
    cause_id: str | None = None  # stable, where `cause` is prose
    fix: str | None = None  # the usual one for that cause
    follows_from: str | None = None  # a more basic law that the same fault breaks
    at_fault: str | None = None  # such as the export, the optimiser, the provider or the compiler
    divergence: Divergence | None = None
    cases: int = 0
    inconclusive: int = 0
    longest: int = 0
    regimes: list[str] = []
    ratio: float | None = None  # error over floor: the failure's, or the largest that passed
    floor_source: str | None = None
    notes: list[str] = []
    unusual: list[Unusual] = []

    @property
    def family(self) -> str:
        return self.law.partition(".")[0]

    @property
    def site_kind(self) -> str | None:
        return self.evidence.site_kind if self.evidence else None

    @property
    def mark(self) -> tuple[str | None, ...]:
        """What it shares with the results of the same law at other sites that behave alike, in any layer's tensors."""
        return (
            self.subject,
            self.dtype,
            self.law,
            self.cause_id or self.site_kind,
            re.sub(r"\.\d+\.", ".", self.cause or ""),
            self.at_fault,
        )


class Machine(BaseModel):
    """What times depend on."""

    processor: str
    cores: int
    threads: int
    gpu: str | None = None

    def __str__(self) -> str:
        used = f"{self.threads} thread{'s' * (self.threads > 1)} on {self.cores} core{'s' * (self.cores > 1)}"
        return ", ".join(filter(None, (self.gpu, self.processor, used)))


class Environment(BaseModel):
    python: str
    platform: str
    packages: dict[str, str]
    profile: str
    seed: int
    machine: Machine | None = None  # where something was timed


class SubjectSummary(BaseModel):
    name: str
    dtype: str
    device: str
    convention: str
    kind: Literal["decoder", "kernel"] = "decoder"
    runtime: str | None = None
    against: str | None = None
    against_runtime: str | None = None
    spec: dict[str, Any] | None = None
    limits: list[str] = []
    notes: list[str] = []
    environment: Environment | None = None  # in merged runs, where it is not the report's


class Report(BaseModel):
    schema_version: Literal[1] = 1
    environment: Environment
    error: str | None = None  # why nothing could be checked
    subjects: list[SubjectSummary] = []
    results: list[Result] = []
    latency: list[Latency] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        statuses = {result.status for result in self.results}
        if "fail" in statuses:
            return "fail"
        held = any(result.status in ("pass", "xfail") and result.family != "latency" for result in self.results)
        if self.error or "error" in statuses or not held or any(row.conformance == "error" for row in self.latency):
            return "error"
        return "pass"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def unusual(self) -> list[Unusual]:
        return list(dict.fromkeys(design for result in self.results for design in result.unusual))

    @property
    def has_verdicts(self) -> bool:
        """Whether any law passed or failed, so that the report can serve as a baseline."""
        return any(result.status in ("pass", "fail", "xfail") and result.family != "latency" for result in self.results)

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "error": 2}[self.verdict]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "fail"]

    @property
    def faults(self) -> list[list[Result]]:
        """The failures, grouped by the fault that they show. The most basic law of each group comes first."""
        groups: dict[tuple[object, ...], list[Result]] = {}
        for result in sorted(self.failures, key=lambda result: result.follows_from is not None):
            fault = result.cause_id or result.follows_from or (result.law if result.evidence else id(result))
            groups.setdefault((result.subject, result.dtype, fault, result.layer, result.at_fault), []).append(result)
        # A law may be broken at many sites. Those that behave alike are one fault, as in code that all layers share.
        faults: list[list[Result]] = []
        for group in groups.values():
            marks = {each.mark for each in group if each.evidence}
            alike = next((fault for fault in faults if any(each.mark in marks for each in fault)), None)
            if alike is None:
                faults.append(group)
            else:
                alike += group
        return faults

    @property
    def implementations(self) -> list[tuple[str, str]]:
        """Each name and dtype that anything in the report is about."""
        keys = [(each.name, each.dtype) for each in self.subjects]
        keys += [(each.subject, each.dtype) for each in self.results]
        return list(dict.fromkeys(keys + [(each.subject, each.dtype) for each in self.latency]))

    def results_of(self, subject: SubjectSummary) -> list[Result]:
        return [each for each in self.results if (each.subject, each.dtype) == (subject.name, subject.dtype)]

    def latency_of(self, subject: SubjectSummary) -> list[Latency]:
        return [each for each in self.latency if (each.subject, each.dtype) == (subject.name, subject.dtype)]

    def __bool__(self) -> bool:
        """So that `assert check(model)` cannot pass a faulty model."""
        return self.verdict == "pass"

    def __str__(self) -> str:
        from .terminal import render

        return render(self).plain
