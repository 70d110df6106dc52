"""Whose fault a broken law is, where an export, a compiler or a runtime stands between a source and its outputs."""

from contextlib import suppress

from .adapters import Adapter, AdapterError, Unsupported
from .judge import Outcome, judge
from .laws import Law
from .reference import Spec
from .subject import Subject

THE_SOURCE = "the source, which breaks this law too"


def at_fault(law: Law, subject: Subject, failed: Outcome) -> str | None:
    """Runs the smallest case again with one suspect after another taken away."""

    def holds_on(adapter: Adapter, against: Adapter | None, spec: Spec | None) -> bool | None:
        with suppress(Unsupported, AdapterError):
            other = Subject(adapter, spec=spec, against=against, seed=subject.variants.seed)
            return not judge(law, other, failed.case, failed.drawn).failure
        return None

    is_undecided = False
    for suspect, adapter in subject.adapter.retries():
        holds = holds_on(adapter, subject.against, subject.spec)
        if holds:
            return suspect
        if is_undecided := holds is None:
            break
    if not subject.traits.is_export:
        return None
    if subject.against and not law.plan.against and holds_on(subject.against, None, None) is False:
        return THE_SOURCE
    return None if is_undecided else "the export: the law also breaks unoptimised, and with ONNX's reference operators"
