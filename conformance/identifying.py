"""`identify`: what a decoder is, and how it differs from another. No law runs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import overload

import torch
from torch import Tensor

from .adapters import Adapter, AdapterError, Unsupported
from .adapters.errors import describe
from .adapters.probing import sample
from .adapters.protocol import KernelTraits
from .checker import Checker
from .equations import anatomy_of, some_of
from .found_spec import found_spec
from .isolation import isolated
from .options import Options, dtype_name
from .reports.comparison import Comparison
from .reports.identity import Anatomy, Identity

_LENGTH = 3


@overload
def identify(subject: object, against: None = None) -> Identity: ...
@overload
def identify(subject: object, against: object) -> Comparison: ...
def identify(subject: object, against: object = None) -> Identity | Comparison:
    """Describe anything that `check` takes, or with `against` say how the two differ. Print the result.

    Raises `DecoderCheckError` if either cannot be loaded.
    """
    with ExitStack() as stack, isolated():
        # Each on its own, since the two need not take the same inputs.
        checkers = []
        for each in [subject] if against is None else [subject, against]:
            checkers.append(Checker(each, Options()))
            stack.callback(checkers[-1].release)
        identities = [_identity(checker) for checker in checkers]
        if against is None:
            return identities[0]
        return Comparison(identities[0], identities[1], *_compare_weights(*(each.subject.adapter for each in checkers)))


def _identity(checker: Checker) -> Identity:
    adapter, traits = checker.subject.adapter, checker.subject.traits
    facts = {"called as": traits.convention, "dtype": f"{checker.dtype} on {traits.device}", "runs on": traits.runtime}
    if traits.kernel:
        facts |= {"kernel": _kernel(traits.kernel)}
    else:
        facts |= {"takes": _takes(adapter), "returns": _returns(adapter), "cache": _cache(adapter)}
    facts["limits"] = "; ".join(_limits(checker)) or "none found"
    notes = checker.adapter_notes
    if not (checker.length_limit or traits.kernel):
        notes.append(f"It states no longest input, and no limit was met up to {checker.schedule.longest} tokens.")
    try:
        structure = adapter.structure()
        anatomy = anatomy_of(adapter, structure)
    except Unsupported as reason:
        structure, anatomy = None, Anatomy(remarks=(str(reason),))
    spec = None if traits.kernel else found_spec(adapter, structure)
    known = {label: fact for label, fact in facts.items() if fact}
    return Identity(checker.name, known, tuple(notes), anatomy, spec)


def _kernel(kernel: KernelTraits) -> str:
    kind = {"norm": "LayerNorm" if kernel.centres else "RMSNorm"}.get(kernel.kind, kernel.kind)
    return f"{kind}, at sizes {', '.join(map(str, kernel.sizes))}. It is one operator, so it has no blocks or spec."


def _takes(adapter: Adapter) -> str:
    traits = adapter.traits
    first = f"tokens [batch, length], of {traits.vocab} ids"
    parts = [first if traits.vocab else f"hidden states [batch, length, {traits.input_width}]"]
    parts += ["a padding mask"] * traits.masks_padding
    parts += [f"memory [batch, source length, {traits.memory_width}]"] * bool(traits.memory_width)
    return "; ".join(parts)


def _returns(adapter: Adapter) -> str:
    try:
        x, memory = sample(adapter, 1, adapter.longest(_LENGTH))
        output = adapter.fresh().forward(x, None, memory)
    except Exception as error:
        return f"nothing: a short input raised {describe(error)}"
    last_only = ", for the last position only" * adapter.traits.by_prefixes
    length = "length, " * (not last_only)
    return f"{dtype_name(output.dtype)} [batch, {length}{output.shape[-1]}]{last_only}"


def _cache(adapter: Adapter) -> str:
    x, memory = sample(adapter, 1, adapter.longest(_LENGTH))
    session = None
    try:
        session = adapter.fresh().session(1, memory)
        for token in x.split(1, 1):
            session.step(token)
    except (Unsupported, AdapterError) as reason:
        has_none = isinstance(reason, Unsupported) and session is None
        return f"{'none to drive' if has_none else 'cannot be driven'}. {reason}"
    except Exception as error:
        return f"cannot be driven: it raised {describe(error)}"
    return "yes, and it can be driven"


def _limits(checker: Checker) -> Iterator[str]:
    traits = checker.subject.traits
    yield from checker.summary().limits
    for window in dict.fromkeys(filter(None, windows := checker.subject.windows)):
        yield f"a window of {window} in {windows.count(window)} of {len(windows)} layers"
    if traits.limits.reserved_ids:
        yield f"reserved ids {some_of([str(each) for each in sorted(traits.limits.reserved_ids)])}"


def _compare_weights(first: Adapter, second: Adapter) -> tuple[tuple[str, ...], bool]:
    try:
        pairs = list(zip(("weights", "constants"), first.named_weights(), second.named_weights(), strict=True))
    except Unsupported as reason:
        return (f"Not at all. {reason}",), False
    lines, differ = [], False
    for kind, a, b in pairs:
        if a or b:
            differences = list(_differences(a, b))
            lines.append(f"{kind}: A has {_count(a)}, and B has {_count(b)}")
            lines += [f"  {line}" for line in differences or ["the same names, shapes and values"]]
            differ |= bool(differences)
    return tuple(lines), differ


def _count(tensors: Mapping[str, Tensor]) -> str:
    distinct = {id(each): each for each in tensors.values()}  # tied weights count once
    return f"{sum(each.numel() for each in distinct.values()):,} under {len(tensors)} names"


def _differences(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> Iterator[str]:
    shared = [name for name in a if name in b]
    if a and b and not shared:
        yield "no name is in both, so no values were compared"
        return
    reshaped = [name for name in shared if a[name].shape != b[name].shape]
    alike = [name for name in shared if name not in reshaped]
    changed = [name for name in alike if not _equal(a[name], b[name])]
    found = {
        "only in A": [name for name in a if name not in b],
        "only in B": [name for name in b if name not in a],
        "of another shape": [f"{name} {list(a[name].shape)} / {list(b[name].shape)}" for name in reshaped],
        "of the same shape, with other values": changed,
    }
    yield from (f"{len(names)} {how}: {some_of(names)}" for how, names in found.items() if names)
    if any(found.values()) and (same := len(alike) - len(changed)):
        yield f"{same} the same"


def _equal(a: Tensor, b: Tensor) -> bool:
    a, b = (each.detach().to("cpu", torch.promote_types(a.dtype, b.dtype)) for each in (a, b))
    return a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
