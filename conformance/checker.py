"""One loaded subject, and each law's result on it."""

import copy
import gc
import math
import os
import shlex
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from weakref import WeakSet

import torch
from torch import Tensor

from .adapters import NotApplicable, Unsupported, adapt
from .adapters.devices import unusable_device
from .adapters.errors import describe
from .adapters.monitoring import calling_oracle
from .adapters.probing import BY_STEPS
from .baseline import Baseline
from .blame import at_fault
from .cases import Case
from .causes import Cause
from .counterexample import Counterexample
from .diagnosis import Diagnosis, Diagnostician
from .diagnosis.pictures import picture_of
from .divergence import pooled
from .errors import DecoderCheckError
from .expectations import Expectations
from .halting import CallHalted
from .isolation import isolated
from .judge import Outcome, judge
from .laws import Law
from .options import DEFAULT_TIMEOUT, Options, dtype_name
from .ranks import on_every_rank
from .reference import Spec, SpecError, load_spec
from .reports import Evidence, Result, SubjectSummary
from .requirements import PARITY, Requirements, get_parity_fields, has_oracle
from .schedule import Schedule
from .search import Search, by_site, search
from .stored_targets import get_refusal_reason
from .subject import Subject
from .user_inputs import UserInputs

SOURCE_AGAINST_SPEC = "the source, which was compared with the spec"
_CALLER_MASK_FIX = "Make the call without the mask causal. If every caller passes the mask, add --caller-passes-mask."
_FIELD_OF = {Cause.ROPE_BASE: "rope_base", Cause.ROPE_SCALING: "rope_scaling", Cause.ACTIVATION: "activation"}
_MANY_WEIGHTS = 2**24
_heavy: WeakSet[Subject] = WeakSet()


def free_copies() -> None:
    """A checker that has been dropped still holds its copies of the weights, in cycles."""
    if _heavy:
        gc.collect()


class Checker:
    def __init__(
        self,
        subject: object,
        options: Options,
        *,
        against: object = None,
        spec: Spec | str | Path | None = None,
        dtype: object = None,
        device: object = None,
        taken: Collection[str] = (),
        alone: bool = True,
    ) -> None:
        """Unless it is `alone` in its run, some names may be `taken`, and a baseline must know it by its own."""
        baseline = Baseline(options.baseline) if options.baseline else None  # a bad one is reported before a long load
        given = UserInputs(options.inputs)
        self.options, self.device = options, device_of(device)
        self.target, self.against_target = target_of(subject), target_of(against)
        precision = None if dtype is None else getattr(torch, dtype_name(dtype))
        self.timeout = options.timeout or DEFAULT_TIMEOUT
        with isolated(self.timeout, self.target or getattr(subject, "__name__", type(subject).__name__)):
            self.spec = spec_of(spec)
            load = partial(
                adapt,
                subject,
                precision,
                self.device,
                sdpa=options.sdpa,
                sanitize=options.sanitize,
                timeout=options.timeout,
                caller_passes_mask=options.caller_passes_mask,
            )
            adapter = on_every_rank(load)
            with calling_oracle():
                other = None if against is None else adapt(against)
            self.subject = Subject(adapter, spec=self.spec, against=other, seed=options.seed)
            inputs = given.ids([adapter, *filter(None, [other])])
            self.schedule = Schedule(self.subject, options, inputs)
        if adapter.traits.is_native:
            self.timeout = math.inf  # its own process bounds each call
        if adapter.traits.weights > _MANY_WEIGHTS:
            _heavy.add(self.subject)
        self.diagnostician = Diagnostician(self.schedule)
        name, self.dtype = self.target or adapter.traits.name, dtype_name(adapter.traits.dtype)
        self.name = next(each for n in count(1) if (each := name + f" #{n}" * (n > 1)) not in taken)
        self.against_name = (self.against_target or other.traits.name) if other else None
        earlier = baseline.of(self.name, self.dtype, self.against_name, alone=alone) if baseline else None
        self.expected = Expectations(options, self.name, earlier)

    def run(self, law: Law) -> list[Result]:
        """One result, unless the law gives one for each wrong site."""
        try:
            with isolated(self.timeout, self.name, f"in {law.name}"):
                results = self._collect_results(law, lambda law, checker: search(law, checker.schedule))
                is_skipped = any(result.status == "skip" for result in results)
                requirement = self._get_requirement(law) if is_skipped else None
        except CallHalted:
            raise
        except DecoderCheckError as error:
            results = [self.result(law, Search()).model_copy(update={"status": "error", "reason": str(error)})]
            requirement = None
        finally:
            self.subject.measured.clear()
        if results[0].status == "fail" and self.subject.adapter.is_lost():
            return results  # no expectation excuses it, since the remaining laws cannot run
        prompts = [shape.prompt for shape in self.schedule.timed]
        return [self.expected.judge(each, requirement=requirement, prompts=prompts) for each in results]

    def replay_case(self, law: Law, case: Case, draws: Mapping[str, Tensor]) -> list[Result]:
        def judge_case(law: Law, checker: Checker) -> Search:
            try:
                checker.schedule.bounds(law.plan)  # if the law is for another kind of subject, this says so
                outcome = judge(law, checker.subject, case, draws)
            except Unsupported as reason:
                return Search(unsupported=reason)
            return Search([outcome], outcome if outcome.failure else None)

        with isolated(self.timeout, self.name, f"in {law.name}"):
            return self._collect_results(law, judge_case)

    def _collect_results(self, law: Law, run_search: "Callable[[Law, Checker], Search]") -> list[Result]:
        """Given both `against` and a spec, parity must hold with each."""
        if not (self.spec and self.subject.against and law.name in (PARITY, "shape.weights")):
            return [self.result(law, found) for found in by_site(law, lambda law: run_search(law, self))]
        checker = self._spec_checker
        is_source = checker.subject.adapter is not self.subject.adapter
        with calling_oracle() if is_source else nullcontext():
            spec_result = checker.result(law, run_search(law, checker))
        if is_source and spec_result.status != "pass":
            spec_result.at_fault = SOURCE_AGAINST_SPEC
        if law.name != PARITY:
            return [spec_result]
        result = self.result(law, run_search(law, self))
        if spec_result.status == "pass":
            result.notes.append(f"{'Its source' if is_source else 'It'} also equals the reference under the spec.")
        if spec_result.status == "pass" or (spec_result.status == "skip" and not get_parity_fields(self.spec)):
            return [result]
        spec_result.statement = "One pass must equal the reference's, as the spec describes it."
        return [spec_result] if result.status == "pass" else [result, spec_result]

    @cached_property
    def _spec_checker(self) -> "Checker":
        """This one with the reference in place of `against`. A source stands in for a subject with no weight map."""
        if not self.subject.against:
            return self
        subject = Subject(self.subject.adapter, spec=self.spec, against=None, seed=self.options.seed)
        subject.variants = self.subject.variants
        if not has_oracle(subject):
            with calling_oracle():
                source = Subject(self.subject.against, spec=self.spec, against=None, seed=self.options.seed)
                subject = source if has_oracle(source) or subject.traits.is_export else subject
        checker = copy.copy(self)
        checker.subject, checker.schedule = subject, Schedule(subject, self.options, self.schedule.user_inputs)
        checker.diagnostician = Diagnostician(checker.schedule)
        return checker

    def _get_requirement(self, law: Law) -> str | None:
        def has_reference() -> bool:
            return has_oracle(self._spec_checker.subject)

        return Requirements(self.subject, self.options.require, self.spec, has_reference).get_reason(law)

    def release(self) -> None:
        """End any child process now, since it may hold a GPU's memory until the collector gets to it."""
        for adapter in filter(None, (self.subject.adapter, self.subject.against)):
            adapter.restart()

    def _describe(self, law: Law, case: Case) -> str:
        return law.plan.describe(case, self.dtype, has_weights=not self.subject.traits.kernel)

    def result(self, law: Law, found: Search) -> Result:
        outcomes = found.outcomes
        result = Result(
            law=law.name,
            statement=law.statement,
            subject=self.name,
            dtype=self.dtype,
            status="pass",
            cases=len(outcomes),
            inconclusive=sum(outcome.inconclusive for outcome in outcomes),
            longest=max((outcome.case.length for outcome in outcomes), default=0),
            regimes=sorted({outcome.case.regime for outcome in outcomes}),
            notes=list(dict.fromkeys(note for outcome in outcomes for note in outcome.notes)),
            unusual=list(dict.fromkeys(design for outcome in outcomes for design in outcome.unusual)),
            divergence=pooled(outcome.divergence for outcome in outcomes if outcome.divergence),
        )
        if found.refused and outcomes:
            case, refusal = found.refused[0]
            left_out = f"{len(found.refused)} of its cases, such as {self._describe(law, case)}"
            result.notes.append(f"{law.name} left out {left_out}. {refusal}")
        finding = max(filter(None, (each.largest for each in outcomes)), key=lambda each: each.ratio or 0, default=None)
        if found.failed and found.failed.failure:
            finding = found.failed.failure
            result.status, result.reason = "fail", finding.message
            diagnosis = self._diagnose(law, found.failed, result.notes)
            site, explanation, result.follows_from = diagnosis[:3]
            cause = explanation and explanation.cause
            if reason := self._why_nothing_is_proven(law, diagnosis):
                return result.model_copy(update={"status": "error", "reason": reason, "follows_from": None})
            result.layer = site.layer if site else None
            result.cause, result.fix = (str(explanation), explanation.cause.fix) if explanation else (None, None)
            result.cause_id = cause.id if cause else None
            if law.name == "causal.future" and self.subject.traits.omits_caller_mask:
                result.fix = _CALLER_MASK_FIX
            if cause is not Cause.QUANTISATION_COUPLES:
                result.at_fault = at_fault(law, self.subject, found.failed)
            result.evidence = Evidence(
                case=found.failed.case.model_dump(mode="json"),
                description=self._describe(law, found.failed.case),
                observed=finding.message,
                violation=finding.kind,
                site=str(site) if site else None,
                site_kind=site.kind if site else None,
                wrong_sites=diagnosis.wrong_sites,
                picture=picture_of(self.diagnostician.clinic, law, found.failed, result),
            )
            if self.options.save_to is not None and not self.expected.reason_to_fail(law.name):
                self._save(law, found.failed, result.evidence, Path(self.options.save_to))
        elif reason := found.why_nothing_was_shown:
            result.status, result.reason = "skip", reason
            result.is_applicable = bool(outcomes) or not isinstance(found.unsupported, NotApplicable)
        if finding:
            result.ratio, result.floor_source = finding.ratio, finding.floor_source
        return result

    def _diagnose(self, law: Law, failed: Outcome, notes: list[str]) -> Diagnosis:
        assert failed.failure
        try:
            return self.diagnostician.diagnose(law, failed)
        except Exception as error:  # the verdict stands without one
            notes.append(f"The diagnosis of {law.name} raised {describe(error)}.")
            return Diagnosis(failed.failure.site, None)

    def _why_nothing_is_proven(self, law: Law, diagnosis: Diagnosis) -> str | None:
        """A difference from the reference may come from a field that had to be guessed."""
        found, (site, explanation, root) = self.subject.mapped if law.plan.against else None, diagnosis[:3]
        if not found or root not in (None, "parity.forward"):
            return None
        # Such a field shows in the first sublayer that it shapes.
        kinds = found.unsettled if site is None else ["embedding", "norm", *[site.kind] * (not site.layer)]
        fields = [field for kind in kinds for field in found.unsettled.get(kind, ())]
        if not fields or (explanation and _FIELD_OF.get(explanation.cause) not in fields):
            return None
        return (
            f"It differs from the reference, but that may be for want of {' or '.join(fields)}. State that in --spec."
        )

    def _save(self, law: Law, failed: Outcome, evidence: Evidence, folder: Path) -> None:
        saved = Counterexample(
            law=law.name,
            case=failed.case,
            seed=self.options.seed,
            dtype=self.dtype,
            device=str(self.device) if self.device else None,
            target=self.target,
            against=self.against_target,
            has_against=self.subject.against is not None,
            spec=self.spec,
            stated=sorted(self.spec.stated()) if self.spec else [],
            sdpa=self.options.sdpa,
            sanitize=self.options.sanitize,
            caller_passes_mask=self.options.caller_passes_mask,
        )
        try:
            evidence.counterexample = str(saved.save(failed.drawn, folder))
        except OSError as error:
            evidence.replay = f"not saved: {error}"  # the verdict stands
            return
        command = ["decodercheck", "replay", evidence.counterexample]
        targets = {"--target": saved.target} | ({"--against": saved.against} if saved.has_against else {})
        for option, target in targets.items():
            if target is None or get_refusal_reason(target):
                command += [option, target or "TARGET"]
        evidence.replay = shlex.join(command)

    def _notes_on_spec(self) -> list[str]:
        if not self.spec or self.subject.adapter.spec or self.subject.against or not (found := self.subject.mapped):
            return []
        stated = self.spec.stated()
        usual = Spec().model_dump() | stated
        fitted = [f"{name} = {value}" for name, value in found.spec.model_dump().items() if value != usual[name]]
        return [
            "Its weights were mapped to the reference's" + f", which showed {', '.join(fitted)}" * bool(fitted) + "."
        ]

    @property
    def length_limit(self) -> int | None:
        schedule = self.schedule
        return schedule.longest if schedule.longest < schedule.wanted else self.subject.traits.limits.length

    @property
    def adapter_notes(self) -> list[str]:
        traits = self.subject.traits
        return [*traits.notes, *[BY_STEPS] * (self.subject.is_stepwise and not traits.by_steps)]

    def summary(self) -> SubjectSummary:
        with isolated(self.timeout, self.name):
            return self._summarize()

    def _summarize(self) -> SubjectSummary:
        subject, schedule, traits = self.subject, self.schedule, self.subject.traits
        limit, notes = self.length_limit, self.adapter_notes
        limits = {"length": limit, "batch": traits.limits.batch, "tokens a cached step": traits.limits.chunk}
        limits["batch for several tokens on a warm cache"] = traits.limits.chunk_batch
        multiple = traits.kernel.length_multiple if traits.kernel else 1
        named = [size for size in schedule.landmarks if size >= schedule.longest and size < (limit or size + 1)]
        unreached = named + ([limit] if limit and limit > schedule.longest and not traits.kernel else [])
        if unreached and not schedule.timed:
            notes.append(
                f"Lengths that its config or code names but no case reached: {', '.join(map(str, unreached))}. "
                "Give --max-length to go further."
            )
        notes += self._notes_on_spec()
        notes += self.expected.notes
        if cut := sum(len(tokens) > schedule.longest for tokens in schedule.user_inputs):
            notes.append(f"{cut} of your inputs were cut to {schedule.longest} tokens.")
        return SubjectSummary(
            name=self.name,
            dtype=self.dtype,
            device=traits.device,
            convention=traits.convention,
            runtime=traits.runtime,
            against_runtime=subject.against.traits.runtime if subject.against else None,
            against=self.against_name,
            spec=subject.spec.stated() if subject.spec else None,
            limits=[f"{name} up to {size}" for name, size in limits.items() if size]
            + ["at least 2 tokens in a whole pass"] * (not traits.limits.lone_tokens)
            + ["no pad as a cached step of its own"] * (traits.masks_padding and not traits.limits.lone_pads)
            + ([f"lengths in multiples of {multiple}"] if multiple > 1 else []),
            kind="kernel" if traits.kernel else "decoder",
            notes=notes,
        )


def target_of(subject: object) -> str | None:
    """The TARGET that builds this subject again, if there is one."""
    if isinstance(subject, str | Path):
        return str(subject)
    name, home = getattr(subject, "__qualname__", ""), sys.modules.get(getattr(subject, "__module__", ""))
    # Importing a script would run its check again.
    if home is None or home.__name__ == "__main__" or getattr(home, name, None) is not subject:
        return None
    file = getattr(home, "__file__", None)
    return f"{os.path.relpath(file) if file and not home.__package__ else home.__name__}:{name}"


def spec_of(spec: object) -> Spec | None:
    if spec is None or isinstance(spec, Spec):
        return spec
    if isinstance(spec, str | Path):
        return load_spec(spec)
    raise SpecError(f"The spec is a {type(spec).__name__}. Give a Spec, a preset's name or a file.")


def device_of(device: object) -> torch.device | None:
    if device is None:
        return None
    try:
        return torch.device(str(device))
    except RuntimeError as error:
        raise DecoderCheckError(str(unusable_device(device, error))) from None
