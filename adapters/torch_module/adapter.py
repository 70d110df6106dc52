"""The adapter for a `torch.nn.Module`."""

import copy
import warnings
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from decodercheck.reference import Decoder, Spec

from .. import probing
from ..devices import can_compute
from ..errors import AdapterError, Misbehaviour, NotApplicable, Unsupported, describe
from ..large import Pools, has_room_to_widen, is_large
from ..protocol import Layout, Limits, Observation, Session
from ..sampling import Sampler
from ..sites import HEAD, Breakage, Site, Structure
from ..timing import Shape, Timer
from ..training import ModeRunner, Training
from ..weights import WeightRule
from . import breakage, execution, generation, modes, probes, proving, registration, signature, tables
from .cache_parts import CachePart, find_parts
from .convention import Convention, room
from .insides import Insides, read_insides
from .norm_sites import affine_names, wrap_group_norm
from .observing import Observer
from .runner import ModuleRunner
from .session import ModuleSession
from .step_methods import StepInterface
from .step_session import StepMethodSession
from .tensors import main_output
from .timing import ModuleTimer
from .trace import Trace
from .training import ModuleTraining, why_inexact

Self = TypeVar("Self", bound="ModuleAdapter")


class ModuleAdapter(ModuleRunner):
    """Checks a private copy of the module's state, in evaluation mode."""

    session_type = ModuleSession

    def __init__(self, module: nn.Module, *, spec: Spec | None = None) -> None:
        super().__init__(module)
        self.spec = spec
        self._cache_parts: list[CachePart] = []
        self._proven: set[str] = set()  # parts of a layout; shared by every copy
        self._stays_lean: list[bool] = []  # once it has been tried in float64; shared too
        self.undrivable: str | None = None
        self.cache_failure: str | None = None  # the call of an undrivable cache that raised, if the decoder is at fault
        self.step_interfaces: tuple[StepInterface, ...] = ()  # cached decoding through methods other than forward
        self.caller_mask: str | None = None  # the argument that makes it causal
        self.generate_calls: list[generation.GenerateCall] = []  # at most one; shared by every copy
        self._mode_calls: list[modes.ModeCall] = []  # shared too
        self.apart: tuple[str, ...] = ()  # the modules of an encoder, which is not checked
        self.convention = self._convention()
        self.traits = replace(self.traits, limits=self._stated_limits())
        with warnings.catch_warnings(), execution.eagerly(), self._probing():  # or each probe would be compiled
            warnings.simplefilter("ignore")  # of calls that were only guesses
            self._prove_inputs()
            self.read_insides()
            self._prove_options()
        self._describe_convention()
        if not isinstance(self._insides, str) and (unused := self._insides.unused) and not self.traits.routes:
            self.note(f"No output depends on {len(unused)} of its matrices, such as {unused[0]}.")
        self._compiled = self._holds_compiled = execution.is_compiled(module, partial(probes.run, self, 1, 2))
        self._describe_execution()

    def _describe_convention(self) -> None:
        calls = [self.convention.describe("tokens" if self.traits.vocab else "hidden states"), *self.step_interfaces]
        self.traits = replace(
            self.traits,
            masks_padding=self.convention.masks_padding or self.mask_error is not None,
            aligns_padding=self.convention.aligns_padding,
            convention="; ".join(map(str, calls)),
        )

    def without_caller_mask(self: Self) -> Self:
        if not self.traits.needs_caller_mask:
            return self
        name, square = self.caller_mask, self.convention.square
        other = self.amended(
            square=None if square and square.name == name else square,
            fixed={key: value for key, value in self.convention.fixed.items() if key != name},
        )
        notes = tuple(note for note in self.traits.notes if note != proving.CALLER_MASK_NOTE.format(name))
        other.traits = replace(self.traits, needs_caller_mask=False, omits_caller_mask=True, notes=notes)
        other.caller_mask, other._cache_parts, other._mode_calls = None, [], []
        with execution.eagerly():
            other.read_insides()
        other._describe_convention()
        return other

    def _convention(self) -> Convention:
        return signature.read(self.module)

    def _stated_limits(self) -> Limits:
        return Limits(
            probes.stated_length(self.module), probes.stated_number(self.module, ("max_batch_size",), least=1)
        )

    def _prove_inputs(self) -> None:
        proving.prove_inputs(self)

    def _prove_options(self) -> None:
        proving.prove_optional_memory(self)
        proving.prove_masks(self)
        self.undrivable = proving.prove_cache(self)
        proving.prove_step_methods(self)
        proving.prove_batch(self)
        proving.prove_block_size(self)
        proving.prove_single_token(self)
        if unchecked := signature.unchecked(self.convention):
            self.note(f"Not used, so not checked: {', '.join(unchecked)}.")

    def read_insides(self) -> None:
        self._insides: Insides | str
        for batch in (min(probing.BATCH, self.traits.limits.batch or probing.BATCH), 1):
            probe = self.unpacked()
            x, memory = probing.sample(self, batch, 1 if self.traits.by_steps else probing.LENGTH)
            x, memory = self.to_device(x), self.to_device(memory)
            try:
                with probe.running(x):
                    trace = Trace(self.module, x, memory, partial(probe.invoke, x, None, memory), self.convention)
                    self._insides = insides = read_insides(trace, probe._run_norm, self.traits.dtype, self.apart)
                break
            except Exception as error:
                self._insides = f"Tracing the decoder raised {describe(error)}. Implement structure in an adapter."
        else:
            return
        operators = {node.op for node in trace.nodes if node.active}
        probing.prove_decoder(self, operators)
        proving.reserve_pad_ids(self, trace.compared_ids)
        layers = max(1, len(insides.structure.blocks))
        self.traits = replace(self.traits, routes=not probing.ROUTING.isdisjoint(operators), layers=layers)
        if reason := why_inexact(probe, trace):
            self.traits = replace(self.traits, inexact_gradients=frozenset(insides.roles))
            self.note(f"{reason}, so grad.backward checks its norms alone.")

    def arranged(self: Self, layout: Layout) -> Self:
        for part in layout.given:
            self._require(part)
        return self.given(layout)

    def given(self: Self, layout: Layout) -> Self:
        """`arranged`, without asking whether the module takes the layout."""
        other = copy.copy(self)
        other.layout = layout
        return other

    def _require(self, part: str) -> None:
        if part == "positions" and (self.traits.by_steps or not self.convention.positions):
            raise Unsupported("The decoder's full forward pass takes no position_ids argument.")
        if part == "lengths" and (self.traits.by_steps or not self.convention.find_lengths_argument()):
            raise NotApplicable("It applies to decoders whose full forward pass takes a lengths argument.")
        if part not in self._proven:
            if reason := self._why_not_taken(part):
                raise Unsupported(reason)
            self._proven.add(part)

    def _why_not_taken(self, part: str) -> str | None:
        return proving.prove_layout(self._with(_eager=True, layout=Layout()), part)

    def session(self, batch: int, memory: Tensor | None = None) -> Session:
        if self.cache_failure:
            raise Misbehaviour(self.cache_failure)
        if self.undrivable:
            raise AdapterError(
                f"The decoder has a cache, but {self.undrivable}. See docs/adapters.md for the ways to offer one."
            )
        if not (self.convention.has_cache or self.step_interfaces):
            raise Unsupported("The decoder has no cache. Give forward a cache argument, as docs/adapters.md shows.")
        session_type = StepMethodSession if self.step_interfaces else self.session_type
        previous, self.last_session = self.last_session, None
        self.last_session = session_type(self, batch, memory, previous)
        return self.last_session

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None) -> Tensor:
        return generation.greedy(self, prompt, count, memory)

    def sampler(self) -> Sampler:
        return generation.sampler(self)

    def training(self) -> Training:
        if self._activation_eps:
            raise Unsupported("Activations that are rounded to 8 bits pass no gradient on.")
        return ModuleTraining(self)

    def get_mode_runners(self) -> list[ModeRunner]:
        if not self._mode_calls:
            self._mode_calls += modes.find_mode_calls(self)
        return [modes.ModuleModeRunner(self, call) for call in self._mode_calls]

    def with_private_weights(self: Self) -> Self:
        """A copy whose weights may be written in place. A large decoder shares the matrices of plain modules."""
        overriding = tuple(
            f"{name}."
            for name, module in self.module.named_modules()
            if type(module).train is not nn.Module.train
            and not any(isinstance(child, nn.ModuleList) for child in module.modules())
        )

        def clone(name: str, weight: Tensor) -> Tensor:
            is_shared = self.traits.is_large and is_large(weight) and not name.startswith(overriding)
            return weight if is_shared else weight.clone()

        other = self.fresh()
        other._reweigh(clone, None, lean=self._stays_lean != [False])
        return other

    def timer(self, shape: Shape) -> Timer:
        # Compiled code runs no hooks.
        return ModuleTimer(self, shape, None if self._compiled or isinstance(self._insides, str) else self._insides)

    def cache_parts(self) -> list[CachePart]:
        if not self._cache_parts:
            if self.cache_failure:
                raise AdapterError(f"{self.cache_failure}. Fix that call.")
            self.fresh().session(1)  # with no cache to drive, this says why
            if not self.convention.has_cache:
                raise Unsupported("Only a cache that forward takes or holds can be read.")
            self._cache_parts += find_parts(self)  # in place, so that every copy has them
        return self._cache_parts

    def for_export(self) -> "ModuleAdapter":
        """The same decoder, in a form that traces well."""
        other = self.fresh() if self.traits.device == "cpu" else self.on_device(torch.device("cpu"))
        return other._with(_cache_parts=[], _entry=self.module, _eager=True, _compiled=False)

    def longest(self, wanted: int) -> int:
        # A table that is shorter than the stated length is a fault, not a limit.
        sizes = set() if self.traits.limits.length else self._table_sizes()
        wanted = min(wanted, room(self.traits)) if self.convention.setup else wanted
        return self._largest(probes.run_every_interface, super().longest(wanted), sizes)

    def farthest(self, wanted: int) -> int:
        self._require("shift")
        # Nothing promises positions past a call's own length, so any refusal of one is a limit.
        return self._largest(probes.run_ending_at, super().farthest(wanted), range(wanted))

    def _largest(self, call: Callable[["ModuleAdapter", int], object], wanted: int, sizes: Container[int]) -> int:
        probe = self._with(_eager=True)
        # An index past a table would leave a GPU unusable. A large decoder leaves it only if one is in sight.
        if self.traits.device != "cpu" and (
            min(self._table_sizes(ndim=2), default=wanted) < wanted
            or not (self.traits.is_large or (self.traits.limits.length and not sizes))
        ):
            on_cpu = probe.on_device(torch.device("cpu"))._with(_backend=None)
            probe = probe if probing.raised_by(partial(call, on_cpu, 2)) else on_cpu
        return probing.largest_accepted(partial(call, probe), 2, wanted, sizes)

    def _table_sizes(self, ndim: int = 0) -> set[int]:
        """Of position tables, masks and caches, whose size states a limit."""
        constants = [each for each in self._pristine.constants().values() if each.ndim >= ndim]
        sizes = {size for tensor in constants for size in tensor.shape[:-1] or tensor.shape}
        return sizes | tables.find_table_limits(self._with(_eager=True))

    def _seen_insides(self) -> Insides:
        if isinstance(self._insides, str):
            raise Unsupported(self._insides)
        return self._insides

    @property
    def stream_width(self) -> int | None:
        return None if isinstance(self._insides, str) else self._insides.structure.width

    def structure(self) -> Structure:
        return self._seen_insides().structure

    def observe(
        self,
        x: Tensor,
        sites: Collection[Site],
        *,
        memory: Tensor | None = None,
        feed: Mapping[Site, Tensor] | None = None,
        silence: Collection[Site] = (),
    ) -> dict[Site, Observation]:
        def watch(part: slice, **step: int) -> dict[Site, Observation]:
            fed, chunk = {site: each[:, part] for site, each in (feed or {}).items()}, x[:, part]
            inside = [site for site in sites if site != HEAD]
            observer = Observer(self._seen_insides(), (chunk.shape[0], chunk.shape[1]), inside, fed, silence)
            with observer.attached(self.module, self.convention.method):
                result = self.invoke(self.to_device(chunk), None, self.to_device(memory), **step)
            if HEAD in sites:
                output = self.convention.output(result, chunk).detach().to("cpu", copy=True)
                observer.observed[HEAD] = Observation(chunk, output[:, None] if output.ndim == 2 else output)
            return observer.observed

        with self.running(x, hooked=True):
            if not self.traits.by_steps:
                return watch(slice(None))
            steps = [watch(slice(1)), *(watch(slice(past, past + 1), past=past) for past in range(1, x.shape[1]))]
        sides = {site: zip(*(step[site] for step in steps), strict=True) for site in steps[0]}
        return {site: Observation(*(torch.cat(side, 1) for side in pair)) for site, pair in sides.items()}

    def site_module(self, site: Site) -> nn.Module:
        return self._seen_insides().functions.get(site.name) or wrap_group_norm(self.module.get_submodule(site.name))

    def run_site(self, site: Site, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        return self._run_norm(self.site_module(site), x, weights)

    def _run_norm(self, module: nn.Module, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        with self.running(hooked=True):
            names, own = affine_names(module), dict(module.named_parameters())
            given = {names[role]: new.to(own[names[role]]).view_as(own[names[role]]) for role, new in weights.items()}
            result = torch.func.functional_call(module, given, (x.to(self.traits.device, copy=True),))
        return main_output(result).cpu()

    def variant(self: Self, dtype: torch.dtype | None = None, weight_rule: WeightRule | None = None) -> Self:
        if dtype == torch.float64 and not can_compute(self.traits.device, dtype):
            return self.on_device(torch.device("cpu")).variant(dtype, weight_rule)
        roles = self._seen_insides().roles if weight_rule else {}
        pools = Pools() if self.traits.is_large else None

        def parameter(name: str, weight: Tensor) -> Tensor:
            is_redrawn = name in roles and weight.is_floating_point()
            return weight_rule.apply(name, roles[name], weight, pools) if weight_rule and is_redrawn else weight

        if self._packed and dtype not in (None, torch.float64):
            raise Unsupported("Quantised weights keep their dtype. Convert the decoder before it is quantised.")
        other = self.unpacked()
        other._reweigh(parameter, dtype, lean=self._stays_lean != [False])
        if dtype:
            other.traits, other._promoted = replace(self.traits, dtype=dtype), dtype == torch.float64
            other._describe_execution()
        if other._narrow and not self._stays_lean:  # some code wants its weights in the dtype of its inputs
            runs = not probing.raised_by(partial(probes.run, other.fresh(), 1, 2))
            self._stays_lean.append(runs or not has_room_to_widen(self.traits.weights, self.traits.device))
            return other if self._stays_lean[0] else self.variant(dtype, weight_rule)
        return other

    def watching(self) -> AbstractContextManager[list[Breakage]]:
        if self._compiled:
            return super().watching()
        return breakage.watching(self.module, None if isinstance(self._insides, str) else self._insides.structure)

    def find_unregistered_weights(self) -> list[str]:
        self._seen_insides()  # raises if it cannot be traced
        return registration.find_unregistered_weights(self.unpacked())

    def reference_weights(self) -> Mapping[str, Tensor]:
        if isinstance(self.module, Decoder):
            return self.named_weights()[0]
        return super().reference_weights()
