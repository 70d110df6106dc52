"""Finding the way to call a module's step methods."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING
from unittest import mock

import torch
from torch import Tensor

from ...errors import AdapterError, Misbehaviour, Unsupported, describe
from ...probing import BATCH, LENGTH, MAX_BATCH, classify_error, is_explicit, is_not_implemented, raised_by, sample
from ...weights import WeightRule
from .. import caching, step_signatures
from ..probes import run_and_decode
from ..session_objects import find_session_steps
from ..step_methods import StepDecoding, StepInterface, StepMethod
from ..tensors import NoOutput, tensors_in

if TYPE_CHECKING:
    from ..adapter import ModuleAdapter

_CHUNKS = (2, 1, 1, 1)
_REMEDY = "Offer decode_step(tokens, cache) -> (logits, cache) and new_cache(), or write an adapter"


@dataclass
class _Attempt:
    interface: StepInterface
    error: Exception | None = None
    decoding: StepDecoding | None = None
    output: Tensor | None = None  # of the last chunk
    difference: float = torch.inf  # from the full forward pass, relative to it

    @property
    def call_count(self) -> int:
        return self.decoding.call_count if self.decoding else -1

    @property
    def has_filled_cache(self) -> bool:
        return self.decoding is not None and any(True for _ in tensors_in(self.decoding.cache, attributes=4))


def prove_step_methods(adapter: "ModuleAdapter") -> None:
    candidates = list(step_signatures.find_step_methods(adapter.module, adapter.convention, adapter.traits))
    candidates += find_session_steps(adapter.module, adapter.convention, adapter.traits)
    if not candidates or raised_by(lambda: adapter.fresh().forward(sample(adapter, 1)[0], None, sample(adapter, 1)[1])):
        return
    helpers = _find_called_methods(adapter, [method.name for method, _ in candidates if not method.session_type])
    search, interfaces, problems = _Search(adapter), [], []
    for method, is_declared in candidates:
        is_helper = method.name in helpers and not method.session_type
        if is_helper and (adapter.convention.cache or not is_declared):
            continue
        try:
            interfaces.append(search.find_interface(method, is_declared=is_declared, is_helper=is_helper))
        except (AdapterError, Misbehaviour) as error:
            if is_declared:
                problems.append(error)
        except Unsupported:
            continue
    if not (interfaces or problems):
        return
    convention = adapter.convention
    # Then the methods that reset or set up a cache, or a flag that returns one, are for the step methods.
    is_driven_by_flag = convention.cache_flag and convention.cache_reset and not adapter.undrivable
    if not (convention.cache or convention.offset or convention.slots or is_driven_by_flag):
        adapter.amend(stateless=True, setup=None if convention.passes == "plain" else convention.setup)
        adapter.undrivable = adapter.cache_failure = None
        adapter.limit(chunk=None)
    adapter.step_interfaces = tuple(interfaces)
    for problem in problems:
        adapter.undrivable = adapter.undrivable or str(problem)
        adapter.cache_failure = adapter.cache_failure or (str(problem) if isinstance(problem, Misbehaviour) else None)
    if not adapter.convention.has_cache and not any(interface.takes_warm_chunks for interface in interfaces):
        adapter.limit(chunk=1)


def _find_called_methods(adapter: "ModuleAdapter", names: list[str]) -> set[str]:
    """Those that `forward` calls itself, which are checked through it."""
    probe, module = adapter.fresh(), adapter.module
    with probe.running():
        spies = {name: mock.Mock(wraps=getattr(module, name)) for name in names}
        # A function, since a copy of the state would copy a mock.
        vars(module).update(
            {name: lambda *args, spy=spy, **kwargs: spy(*args, **kwargs) for name, spy in spies.items()}
        )
    raised_by(partial(run_and_decode, probe.as_it_is(), 1, 2))
    return {name for name, spy in spies.items() if spy.called}


def _explain_unknown_argument(method: StepMethod, name: str) -> AdapterError:
    return AdapterError(f"the meaning of the argument {name} of {method.name}() is unknown. {_REMEDY}")


class _Search:
    """It works on redrawn weights, under which a wrong form of an argument has a large effect."""

    def __init__(self, adapter: "ModuleAdapter") -> None:
        self.probe = adapter.fresh()
        with suppress(Unsupported):
            self.probe = adapter.variant(weight_rule=WeightRule(seed=0))
        self.batch = min(BATCH, adapter.traits.limits.batch or BATCH)
        self.x, self.memory = sample(adapter, self.batch, LENGTH)
        if raised_by(lambda: self.probe.fresh().forward(self.x, None, self.memory)):
            self.batch, (self.x, self.memory) = 1, sample(adapter, 1, LENGTH)
        self.expected = self.probe.fresh().forward(self.x, None, self.memory).double()
        self.tolerance = torch.finfo(adapter.traits.dtype).eps ** 0.5  # it ranks calls, and decides no verdict

    def find_interface(self, step: StepMethod, *, is_declared: bool, is_helper: bool) -> StepInterface:
        """Raises `Misbehaviour` if the method is broken, `AdapterError` if that is unknown, else `Unsupported`."""
        attempts = []
        for interface in self._list_interfaces(step):
            attempts.append(attempt := self._try(interface, 1))
            if is_not_implemented(attempt.error):
                raise Unsupported(f"{step.name}() is not implemented.")
            if attempt.difference < self.tolerance and self._try(interface, self.batch).difference < self.tolerance:
                return self._find_limits(interface)
        running = [attempt for attempt in attempts if not attempt.error]
        if is_helper and not any(attempt.output is not None or attempt.has_filled_cache for attempt in attempts):
            raise Unsupported(f"{step.name}() is a part of forward, and takes or returns something else.")
        if not running:
            raise self._explain_errors(step, attempts)
        best = max(running, key=lambda attempt: (attempt.difference < self.tolerance, attempt.has_filled_cache))
        if best.difference >= self.tolerance:
            self._require_known_call(best, attempts, is_declared=is_declared)
        return self._find_limits(best.interface)

    def _list_interfaces(self, step: StepMethod) -> Iterator[StepInterface]:
        module, convention, traits = self.probe.module, self.probe.convention, self.probe.traits
        prefill = step_signatures.find_prefill(step.session_type or module, convention, traits)
        for method in filter(None, (step, prefill)):
            if unknown := [name for name in method.unused if name in method.required and name not in method.fixed]:
                raise _explain_unknown_argument(method, unknown[0])
        holder = step_signatures.read_holder(module, step)
        holders = [holder]
        # A method that makes the cache must work, unless it needs arguments that are unknown.
        maker = holder.cache_maker and getattr(module, holder.cache_maker)
        is_made = maker and not caching.find_unknown_arguments(module, maker, traits)
        if step.caches and not is_made and not (prefill and not prefill.caches):
            holders = [replace(holder, **start) for start in caching.starts(module, holder, traits.layers)]
        prefills: list[StepMethod | None] = [None]
        if prefill:
            prefills = [*step_signatures.list_forms(prefill, convention, is_prefill=True)]
        elif not step.session_type and (
            forward := step_signatures.read_method(module, convention.method, convention, traits)
        ):
            prefills += step_signatures.list_forms(forward, convention, is_prefill=True)[:1]
        steps = step_signatures.list_forms(step, convention)
        for first, holder, method in product(prefills, holders, steps):
            yield StepInterface(method, first, holder, self.expected.shape[-1])
        if step_signatures.takes_one_token(step) or not step.caches:
            return
        for holder in holders:
            interface = StepInterface(steps[0], prefills[0], holder, self.expected.shape[-1], refeeds=True)
            if self._drops_cached_tokens(interface):
                yield interface

    def _try(
        self, interface: StepInterface, batch: int, chunks: tuple[int, ...] = _CHUNKS, x: Tensor | None = None
    ) -> _Attempt:
        attempt, rows = _Attempt(interface), torch.arange(batch) % self.batch
        tokens, memory = (self.x if x is None else x)[rows], None if self.memory is None else self.memory[rows]

        def decode() -> None:
            attempt.decoding = interface.start_decoding(self.probe.fresh(), batch, memory)
            for chunk in tokens[:, : sum(chunks)].split(chunks, 1):
                output = attempt.decoding.step(chunk).double()
            expected = self.expected[rows, sum(chunks) - output.shape[1] : sum(chunks)]
            attempt.output = output
            attempt.difference = float(((output - expected).norm() / expected.norm()).nan_to_num(torch.inf))

        attempt.error = raised_by(decode)
        return attempt

    def _drops_cached_tokens(self, interface: StepInterface) -> bool:
        """A method that recomputes the whole sequence would also match, and has no cache."""
        outputs = []

        def decode(first_index: int) -> None:
            decoding = interface.start_decoding(self.probe.fresh(), self.batch, self.memory)
            decoding.step(self.x[:, :2])
            decoding.fed = self.x[:, first_index : first_index + 2]
            outputs.append(decoding.step(self.x[:, 4:]))

        return not raised_by(lambda: list(map(decode, (0, 2)))) and torch.equal(*outputs)

    def _explain_errors(self, step: StepMethod, attempts: list[_Attempt]) -> Exception:
        furthest = max(attempts, key=lambda attempt: attempt.call_count)
        interface, decoding, error = furthest.interface, furthest.decoding, furthest.error
        assert error
        holder = interface.holder
        maker = holder.cache_maker or holder.setup
        call = str(decoding.last_call) if decoding else f"{maker or holder.cache_reset}()"
        is_cache_known = bool(
            maker or not step.caches or furthest.has_filled_cache or step.caches[0] not in step.required
        )
        if maker and caching.find_unknown_arguments(
            self.probe.module, getattr(self.probe.module, maker), self.probe.traits
        ):
            is_cache_known = False
        takes_memory = step.memory or not self.probe.traits.memory_width
        is_call_known = takes_memory and None not in step.fixed.values() and not isinstance(error, NoOutput)
        verdict = classify_error(error, call, _REMEDY)
        if isinstance(verdict, Misbehaviour) and not (is_cache_known and is_call_known):
            return AdapterError(f"{call} raised {describe(error)}. {_REMEDY}")
        return verdict

    def _require_known_call(self, best: _Attempt, attempts: list[_Attempt], *, is_declared: bool) -> None:
        """No call matches the full forward pass. The laws report that, unless the call may be at fault."""
        step, output = best.interface.step, best.output
        assert output is not None and best.decoding
        holder = best.interface.holder
        is_stateless = not (
            step.caches or step.position or best.interface.prefill or holder.cache_reset or holder.setup
        )
        before, after = self.probe.fresh().state.held(), best.decoding.adapter.state.held()
        has_kept_nothing = len(before) == len(after) and all(map(torch.equal, before, after))
        if has_kept_nothing and not (best.has_filled_cache or step.session_type):
            if not is_declared or (is_stateless and not step_signatures.takes_one_token(step)):
                raise Unsupported(f"{step.name}() keeps nothing: it takes the whole sequence.")
            if not step.caches and (unknown := [name for name in step.unused if "mask" not in name]):
                raise _explain_unknown_argument(step, unknown[0])
            errors = (attempt.error for attempt in attempts if attempt.interface.step == step)
            if step.caches and (error := next(filter(None, errors), None)):
                raise AdapterError(f"{step} filled no cache, or raised {describe(error)}. {_REMEDY}")
        if step.counters and not step.position:
            raise _explain_unknown_argument(step, step.counters[0])
        expected = self.expected[:1, -1:]
        if any(
            output.allclose(other, atol=self.tolerance) for other in (expected.softmax(-1), expected.log_softmax(-1))
        ):
            raise AdapterError(f"{step.name}() returns probabilities, and forward does not. Return logits from both")
        if self.probe.traits.memory_width and not (step.memory or best.interface.prefill):
            raise AdapterError(f"{step.name}() takes no memory. Add a memory argument, or write an adapter")

    def _find_limits(self, interface: StepInterface) -> StepInterface:
        step = interface.step
        if step.token_form not in ("[batch]", "an int") and not step_signatures.takes_one_token(step):
            interface = replace(
                interface,
                takes_cold_chunks=not interface.prefill and self._takes_chunks(interface, (3,)),
                takes_warm_chunks=self._takes_chunks(interface, (2, 3)),
            )
        for batch in range(2, min(MAX_BATCH, self.probe.traits.limits.batch or MAX_BATCH) + 1):
            error = self._try(interface, batch, (2, 1)).error
            # A cache that is held inside has a fixed number of rows. Any other error is for the laws to report.
            if error and (is_explicit(error) or not step.caches or step.token_form == "an int"):
                return replace(interface, max_batch=batch - 1)
        return interface

    def _takes_chunks(self, interface: StepInterface, chunks: tuple[int, ...]) -> bool:
        """Whether the last of `chunks` is meant to be passed whole. A step for one token has no causal mask."""
        chunked = replace(interface, takes_cold_chunks=len(chunks) == 1, takes_warm_chunks=True)
        attempt = self._try(chunked, 1, chunks)
        if step_signatures.promises_chunks(interface.step):
            return not (attempt.error and is_explicit(attempt.error))
        if attempt.output is None or attempt.difference < self.tolerance:
            return attempt.output is not None
        other_x = self.x.clone()
        other_x[:, sum(chunks) - 1] = self.x[:, 0]
        other = self._try(chunked, 1, chunks, other_x).output
        return other is not None and other.shape[1] > 1 and other[:, 0].equal(attempt.output[:, 0])
