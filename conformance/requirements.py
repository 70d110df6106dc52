"""Which laws must not be skipped, because a pass without them would not say what the user asked."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from .adapters import Unsupported
from .laws import Law, all_laws, matches
from .reference.spec import WEIGHT_FIELDS, Spec
from .subject import Subject

PARITY = "parity.forward"
# The fields that a law checks without the reference. Every other field needs parity with it.
_LAW_OF_FIELD = {
    **dict.fromkeys(("norm_placement", "shared_norm", "skip_scale"), "residual.equation"),
    **dict.fromkeys(("width", "layers"), "shape.blocks"),
    **dict.fromkeys(("window", "global_every"), "causal.window"),
    **dict.fromkeys(WEIGHT_FIELDS, "shape.weights"),
    "norm": "norm.shift",
    "norm_eps": "norm.epsilon",
    "gain_offset": "norm.affine",
    "final_norm": "norm.applied",
    "prefix": "causal.bidirectional",
    "cross_attention": "cross.source",
    "vocab": "shape.output",
    "banned_tokens": "shape.finite",
}
# These bound the cases, or hold wherever the subject has the feature.
_CONDITIONAL_FIELDS = ("max_length", "counts_pads", "sampling_order")
_ABSENT_FEATURES = {("window", None), ("global_every", None), ("prefix", None), ("cross_attention", False)}


def get_parity_fields(spec: Spec) -> list[str]:
    """The stated fields that only parity with the reference can check."""
    return sorted(spec.stated().keys() - {*_LAW_OF_FIELD, *_CONDITIONAL_FIELDS})


def has_oracle(subject: Subject) -> bool:
    with suppress(Unsupported):
        return subject.oracle is not None
    return False


class Requirements:
    def __init__(
        self, subject: Subject, globs: Sequence[str], spec: Spec | None, has_reference: Callable[[], bool]
    ) -> None:
        """`spec` is the user's, and `has_reference` says whether parity with the reference can check it."""
        self.subject, self.globs, self.spec, self.has_reference = subject, globs, spec, has_reference

    def get_reason(self, law: Law) -> str | None:
        """Why `law` is required, or None if it may be skipped."""
        if self.spec and (fields := self._get_unchecked_fields(law, self.spec)):
            return f"The spec states {', '.join(fields)}, which could not be checked."
        if self._matches_globs(law):
            return "It is required, but could not run."
        if law.name == "causal.future" and not self._has_other_evidence_of_causality():
            return "No law could check causality."
        return None

    def _get_unchecked_fields(self, law: Law, spec: Spec) -> list[str]:
        if law.name == PARITY:
            fields = get_parity_fields(spec)
        else:
            stated = spec.stated().items() - _ABSENT_FEATURES
            fields = sorted(field for field, _ in stated if _LAW_OF_FIELD.get(field) == law.name)
        return [] if not fields or (law.name != PARITY and self.has_reference()) else fields

    def _matches_globs(self, law: Law) -> bool:
        subject = self.subject
        globs = [*self.globs, "kernel.tiles" if subject.traits.kernel else "shape.output"]
        if law.plan.for_exports and not subject.traits.is_export:
            return law.name in globs
        usual = [
            name for name, other in all_laws().items() if subject.is_covered_by(other.plan) and not other.plan.optional
        ]
        if law.name not in usual:  # then only a glob that would otherwise require nothing counts
            globs = [glob for glob in globs if not any(matches(name, [glob]) for name in usual)]
        return matches(law.name, globs) or (law.name == PARITY and subject.against is not None)

    def _has_other_evidence_of_causality(self) -> bool:
        """A decoder that is fed one token at a time cannot leak. One that returns only its last position can."""
        subject = self.subject
        if subject.traits.kernel or subject.is_stepwise:
            return True
        if not subject.traits.by_prefixes:
            return False
        for get_evidence in (
            lambda: subject.blocks,
            lambda: subject.oracle,
            lambda: subject.adapter.fresh().session(1),
        ):
            with suppress(Unsupported):
                get_evidence()  # for causal.blocks, parity.forward or cache.steps
                return True
        return False
