"""Finding the way to drive a module's cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...errors import describe
from ...probing import LENGTH, is_argument_check, is_explicit, is_not_implemented, raised_by, sample
from .. import caching, signature
from ..cache_parts import prefilled
from ..convention import Convention
from ..encoder import is_within
from ..interception import Arguments, intercepting
from ..probes import adopt_first_that_runs, decode, run
from ..tensors import first_float, tensors_in
from .inputs import ANY_BATCH

if TYPE_CHECKING:
    from ..adapter import ModuleAdapter

_POSITION_LIKE = "(^|_)(pos|position|positions|start|offset|step|len|length)(_|$)"


def prove_cache(adapter: "ModuleAdapter") -> str | None:
    """Why the cache cannot be driven, if there is one and it cannot."""
    if not adapter.convention.has_cache:
        return None
    start = adapter.convention
    if reason := _prove_cache_methods(adapter):
        return reason
    error = _find_a_step(adapter)
    if is_not_implemented(error):
        adapter.convention = replace(start, stateless=True)
        return None
    if not (start.positions or start.offset or start.slots or start.counts_positions or adapter.convention.refeeds):
        if placed := _with_a_place(adapter, start):
            adapter.convention = placed
            error = _find_a_step(adapter)
        elif start.cache or start.cache_flag:
            for unknown in (*start.not_passed(_POSITION_LIKE), *start.counters):
                return f"the meaning of its argument {unknown} is unknown. Name it start_pos or position_ids"
            if not (start.cache or start.cache_reset or start.setup):
                return "it is neither passed in nor emptied by a reset_cache() method"
    if error:
        adapter.cache_failure = _find_failing_step(adapter, start)
        hint = ". If it takes an instance of a cache class, import that class in the factory" * bool(start.cache)
        return f"driving it raised {describe(error)}{hint}"
    convention = adapter.convention
    if not (convention.cache or convention.cache_flag):
        first, second = (decode(adapter, 2, 1, shift=shift) for shift in (0, 1))
        if len(first) != 1:
            return f"it runs only at its own batch size. {ANY_BATCH}"
        if torch.equal(first, second) and _keeps_nothing(adapter) and not _has_empty_store(adapter):
            if start.setup:
                setup_error = raised_by(partial(_empty, adapter, start))
                if not is_not_implemented(setup_error):
                    outcome = f"raised {describe(setup_error)}" if setup_error else "makes it keep nothing"
                    return f"{start.setup}() {outcome}"
            adapter.amend(stateless=True)  # an argument for the position promises no cache
            return None
    refusal = raised_by(lambda: decode(adapter, 2, 2))
    if (refusal and is_explicit(refusal)) or (convention.refeeds and _computed(adapter, 2) == 1):
        adapter.limit(chunk=1)
    if convention.mask:
        guesses = [convention, replace(convention, mask_spans_cache=not convention.mask_spans_cache)]
        adopt_first_that_runs(
            adapter, guesses, lambda: decode(adapter, 3, adapter.traits.limits.chunk or 2, padded=True)
        )
    return None


def _empty(adapter: "ModuleAdapter", convention: Convention) -> None:
    probe = adapter.fresh()
    probe.convention = convention
    probe.emptied(1)


def _prove_cache_methods(adapter: "ModuleAdapter") -> str | None:
    """A method that makes or sets up the cache must run, even where the cache can be driven without it."""
    convention = adapter.convention
    name = convention.cache_maker or convention.setup
    if not name or not (error := raised_by(partial(_empty, adapter, convention))):
        return None
    if is_not_implemented(error) or is_argument_check(error):
        return None
    if caching.find_unknown_arguments(adapter.module, getattr(adapter.module, name), adapter.traits):
        return None
    adapter.cache_failure = f"{name}() raised {describe(error)}"
    return adapter.cache_failure


def _find_failing_step(adapter: "ModuleAdapter", start: Convention) -> str | None:
    """The call that raised, if the decoder is at fault: it fails on its own cache, and no argument is left to try."""
    labels = signature.find_labels_argument(start)
    if start.square or any(name != labels for name in adapter.convention.not_passed("")):
        return None
    probe = adapter.fresh()
    probe.convention = start
    if start.cache and not start.cache_maker and raised_by(lambda: decode(probe, 2)):
        return None  # it may need a cache of another type
    error = raised_by(lambda: decode(probe, 2, 1))
    if error is None or is_explicit(error):
        return None
    return f"{start.method}() with its cache, for a prefill of 2 tokens and a step of 1, raised {describe(error)}"


def _find_a_step(adapter: "ModuleAdapter") -> Exception | None:
    def step() -> None:
        width = decode(adapter, 2, 1).shape[-1]
        if adapter.convention.cache_flag != start.cache_flag and width != run(adapter, 1, 2).shape[-1]:
            raise ValueError("the flag asks for another output")
        if adapter.convention.refeeds and _computed(adapter, 1) != 1:
            raise ValueError("it computes cached tokens again")
        if adapter.convention.build_cache and not _fills(adapter):
            raise LookupError("it leaves the cache that it is given empty")

    start = adapter.convention
    if error := adopt_first_that_runs(adapter, _guesses(adapter), step):
        return error
    # One that is given two new tokens and computes only one takes the other for a cached one.
    plain = adapter.convention
    if not (plain.refeeds or plain.passes == "steps" or plain.counts_positions) and _computed(adapter, 2) == 1:
        adopt_first_that_runs(adapter, [replace(plain, refeeds=True), plain], step)
    return None


def _guesses(adapter: "ModuleAdapter") -> Iterator[Convention]:
    given, layers = adapter.convention, adapter.traits.layers
    squares: list[dict[str, Any]] = [{}]
    if given.square and not given.square_spans_room:
        use = "steps" if given.square_for == "nothing" else given.square_for
        squares += [{"square_for": use}] * (use == "steps") + [{"square_for": use, "square_spans_room": True}]
    holders: list[dict[str, Any]] = [{}, {"setup": None}] if given.setup and given.passes == "plain" else [{}]
    if given.cache:
        starts = list(caching.starts(adapter.module, given, layers)) if given.passes == "plain" else [{}]
        flags = [] if given.cache_flag else given.not_passed("^(return|output)_")
        holders = [{**start, "cache_comes_last": last} for start in starts for last in (False, True)]
        holders[2:2] = [{"cache_flag": flag} for flag in flags]  # it may be returned only when asked for
    for refeeds, holder, square in product((False, True), holders, squares):
        yield replace(given, refeeds=refeeds, **holder, **square)


def _computed(adapter: "ModuleAdapter", new: int) -> int | None:
    """How many positions reach the first matrix, in a step of this many new tokens on a warm cache."""
    x, memory = sample(adapter, 1, 2 + new)
    session = adapter.session_type(adapter.fresh(), 1, memory)
    counts: list[int] = []
    projections = {
        name: each
        for name, each in adapter.module.named_modules()
        if not isinstance(each, nn.Embedding) and any(weight.ndim == 2 for weight in each.parameters(recurse=False))
        if name and not is_within(name, adapter.apart)
    }

    def enter(name: str, module: nn.Module, arguments: Arguments) -> Arguments:
        if (given := first_float(arguments)) is not None and given.ndim == 3 and given.shape[-1] == width:
            counts.append(given[..., 0].numel())
        return arguments

    def steps() -> None:
        session.step(x[:, :2])
        with session.adapter.running(x), intercepting(projections, enter):
            session.step(x[:, 2:])

    width = adapter.stream_width
    raised_by(steps)  # one that has dropped a token may well fail further on
    return next(iter(counts), None)


def _with_a_place(adapter: "ModuleAdapter", given: Convention) -> Convention | None:
    """A reading of an argument that may tell the position. Spelling out a whole pass's must change nothing."""
    parameters = signature.parameters_of(adapter.module, given.method)
    for name in given.not_passed(signature.PLACE_LIKE.pattern):
        for part in signature.places_for(parameters[name]):
            changes: dict[str, Any] = {part: name, "aligns_padding": part == "positions"}
            try:
                spelt = run(adapter.amended(**changes, required=given.required | {name}), 1, LENGTH)
                if torch.allclose(spelt, run(adapter, 1, LENGTH), rtol=0.01, atol=0.01):
                    return replace(given, **changes)
            except Exception:
                continue
    return None


def _fills(adapter: "ModuleAdapter") -> bool:
    """Whether a step changes the cache that it is given, or returns another."""
    session = prefilled(adapter, 1, 0)
    before = [each.nan_to_num() for each in tensors_in(session.cache, attributes=5)]
    session.step(sample(adapter, 1, 2)[0])
    after = [each.nan_to_num() for each in tensors_in(session.cache, attributes=5)]
    return len(before) != len(after) or not all(map(torch.equal, before, after))


def _has_empty_store(adapter: "ModuleAdapter") -> bool:
    """Then it means to keep something, and the laws will show that it does not."""
    held = prefilled(adapter, 1, 2).adapter.state.held()
    return any(
        each.ndim > 2 and each.is_floating_point() and each.shape[-1] > 1 and each.numel() and not each.any()
        for each in held
    )


def _keeps_nothing(adapter: "ModuleAdapter") -> bool:
    """Whether two copies that were fed different tokens hold the same afterwards."""
    sessions = (prefilled(adapter, 1, 2, other_tokens=other) for other in (False, True))
    first, second = (each.adapter.state.held() for each in sessions)
    return len(first) == len(second) and all(map(torch.equal, first, second))
