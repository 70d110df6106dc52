"""Calling a module on a private copy of its state, in a chosen precision and on a chosen backend."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .. import large, probing
from ..devices import TF32_EPS, can_compute, convolves_in_tf32, full_float32, product_rounding
from ..distributed.calling import CALLER
from ..errors import AdapterError, Unsupported, describe, is_out_of_memory
from ..monitoring import guard_call
from ..protocol import Adapter, Layout, Traits
from . import caching, execution, packed, probes
from .convention import Convention
from .precision import HALF, FastHalfProducts, TiesByIndex, blur, cast, promoted
from .state import Convert, ModuleState
from .tensors import is_dtensor, with_whole_output

Self = TypeVar("Self", bound="ModuleRunner")
MaybeTensor = TypeVar("MaybeTensor", Tensor, None, Tensor | None)
OURS: WeakSet[nn.Module] = WeakSet()  # that nobody else holds, so their weights need no copy
_FAST_PRODUCTS_FROM = 5_000_000  # multiplications in a call; below it the mode's overhead is the greater


class ModuleRunner(Adapter):
    share_weights = False
    convention: Convention
    mask_error: str | None = None  # why a padded call cannot be made, although a mask argument is declared
    last_session: Any = None  # whose cache the next session resets and reuses
    around_call: Callable[[], AbstractContextManager[None]] | None = None  # a timer's, open for the module's call alone

    def __init__(self, module: nn.Module) -> None:
        name = type(module).__name__
        weights = [weight for weight in module.parameters() if weight.is_floating_point()]
        if any(weight.is_meta for weight in weights) and not all(weight.is_meta for weight in weights):
            raise AdapterError(
                f"Some of {name}'s weights are on the meta device: they are offloaded, or were never loaded. "
                "Give it with each weight on the device that computes with it."
            )
        if not weights or any(weight.is_meta or nn.parameter.is_lazy(weight) for weight in weights):
            raise AdapterError(f"{name} holds no weights, so it is not a decoder. Give a module with its weights.")
        if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
            raise AdapterError(f"{name} holds TorchScript, which cannot be copied. Give the module before scripting.")
        self.module, self.layout = module, Layout()
        self._entry = module  # what is called: the module, or what torch.compile made of it
        self._promoted = self._compiled = self._unties = False
        self._eager = self._holds_compiled = False
        self._backend: str | None = None
        self._plain, self._blur = False, 0.0
        self._narrow: frozenset[int] = frozenset()  # the addresses of weights that a float64 copy has not widened
        count = sum(map(Tensor.numel, weights))
        shares = self.share_weights or module in OURS
        copy_on_write = not shares and count > large.LARGE_DECODER
        self._pristine = ModuleState.of(module, share_weights=shares, copy_on_write=copy_on_write)
        self._states: dict[int | None, ModuleState] = {}  # a cache that is set up keeps its batch size
        self._rows: int | None = None
        self._top_ks: dict[int, set[int]] = {}  # by length; shared by every copy
        self._shortages: set[str] = set()  # of memory, in any copy's calls
        largest = max(weights, key=Tensor.numel)
        self._devices = {str(weight.device) for weight in weights}
        # One that is spread over devices takes its input where its first weights lie.
        first = next((weight for weight in weights if weight.ndim > 1), largest)
        self.traits = Traits(name=name, dtype=largest.dtype, device=str(first.device), weights=count)
        self._packed = {name: each for name, each in self._pristine.parameters().items() if packed.is_packed(each)}
        self._activation_eps: float | None = None
        if self._packed:
            scheme, self._activation_eps = packed.scheme_of(module, self._packed)
            self.traits = replace(self.traits, quantisation=scheme)
            self.note("Its own weights run quantised. Other weights, and float64, run on unpacked copies.")

    def _reweigh(self, parameter: Convert, dtype: torch.dtype | None, *, lean: bool = True) -> None:
        """For a copy that is being made. A large one, or an export's, widens its matrices only as they are used."""
        is_lean = (dtype or self.traits.dtype) == torch.float64 and (self.traits.is_large or self.traits.is_origin)
        is_lean = is_lean and lean and not any(map(is_dtensor, self.module.parameters()))

        def constant(name: str, tensor: Tensor) -> Tensor:
            return cast(tensor, dtype) if dtype else tensor

        def converted(name: str, weight: Tensor) -> Tensor:
            weight = parameter(name, weight)
            return weight if is_lean and large.is_large(weight) else constant(name, weight)

        self._pristine = self._pristine.copy(converted, constant)
        narrow = [each for each in self._pristine.parameters().values() if is_lean and each.dtype != torch.float64]
        self._narrow = frozenset(each.untyped_storage().data_ptr() for each in narrow)

    def unpacked(self: Self) -> Self:
        """With plain tensors for any quantised weights."""
        if not self._packed:
            return self.fresh()
        return self._with(_pristine=self._pristine.copy(packed.unpacked), _packed={}, _activation_eps=None)

    def _describe_execution(self) -> None:
        traits, rounding = self.traits, None
        if traits.dtype == torch.float32 and not self._plain:
            convolves = any(isinstance(each, nn.Conv1d | nn.Conv2d) for each in self.module.modules())
            by_cudnn = convolves and traits.device.startswith("cuda") and convolves_in_tf32()
            rounding = product_rounding(traits.device) or (TF32_EPS if by_cudnn else None)
        parts = [
            self._compiled and "torch.compile",
            self._backend and f"the {self._backend} attention backend",
            rounding and f"{'TF32' if rounding == TF32_EPS else 'bfloat16'} products, and judged at that precision",
            self._packed and traits.quantisation,
            self._activation_eps and "activations rounded to 8 bits, and judged at that precision",
        ]
        rounding = self._activation_eps or rounding
        self.traits = replace(traits, rounding=rounding, runtime="; ".join(map(str, filter(None, parts))) or None)

    def _with(self: Self, **attributes: object) -> Self:
        other = self.fresh()
        vars(other).update(attributes)
        other._describe_execution()
        return other

    def called_through(self: Self, compiled: nn.Module) -> Self:
        return self._with(_entry=compiled, _compiled=True, _holds_compiled=True)

    def on_backend(self: Self, sdpa: str) -> Self:
        execution.prove_attention(self.traits.name, partial(probes.run, self, 1, 2))
        return self._with(_backend=sdpa)

    def plain(self) -> Adapter:
        if not (self._compiled or self._backend or self._eager):
            return super().plain()
        return self._with(_eager=True, _compiled=False, _backend="math", _plain=True)

    def retries(self) -> list[tuple[str, Adapter]]:
        if not (self._compiled or self._backend) or self.is_lost():
            return []
        eager = self._with(_eager=True, _compiled=False)
        suspects: list[tuple[str, Adapter]] = [("torch.compile: the law holds without it", eager)] * self._compiled
        if self._backend not in (None, "math"):
            suspects.append((f"the {self._backend} backend: the law holds on math", eager._with(_backend="math")))
        return suspects

    def untied(self, length: int) -> Adapter:
        return self._with(_unties=True) if not self._compiled and self._top_k_among(length) else super().untied(length)

    def picks_keys(self, length: int) -> bool:
        return length in self._top_k_among(length)

    def _top_k_among(self, length: int) -> set[int]:
        """How many values each top-k of a pass picks from. Sparse attention has one only past some length."""
        if length not in self._top_ks:
            with TiesByIndex() as mode:
                probing.raised_by(partial(probes.run, self._with(_eager=True), 1, length))
            self._top_ks[length] = mode.sizes
        return self._top_ks[length]

    def is_lost(self) -> bool:
        return not can_compute(self.traits.device)

    def amend(self, **changes: Any) -> None:
        self.convention = replace(self.convention, **changes)

    def amended(self: Self, **changes: Any) -> Self:
        other = self.fresh()
        other.amend(**changes)
        return other

    def limit(self, **limits: Any) -> None:
        self.traits = replace(self.traits, limits=replace(self.traits.limits, **limits))

    def note(self, text: str) -> None:
        self.traits = replace(self.traits, notes=tuple(dict.fromkeys([*self.traits.notes, text])))

    @property
    def state(self) -> ModuleState:
        """What this adapter's calls run on and may change."""
        return self._state_for(self._rows)

    def _state_for(self, rows: int | None) -> ModuleState:
        if rows not in self._states:
            self._states[rows] = self._pristine.copy()
        return self._states[rows]

    def as_it_is(self: Self) -> Self:
        """A copy whose own copies start from the present state."""
        return self._with(_pristine=self.state)

    def emptied(self: Self, batch: int) -> tuple[Self, Any]:
        """The same decoder with any cache that it holds ready for this many rows, and the cache to pass in."""
        other = copy.copy(self)
        other._rows = batch if self.convention.setup else None
        with other.running():
            return other, caching.empty(self.module, self.convention, batch, self.traits)

    @contextmanager
    def running(self, x: Tensor | None = None, *, grad: bool = False, hooked: bool = False) -> Iterator[None]:
        """While this is open, `self.module` holds this adapter's state and computes in its precision."""
        sets_up = x is not None and self.convention.setup and self.convention.passes != "plain"
        with ExitStack() as stack:
            stack.enter_context(self._state_for(len(x) if sets_up and x is not None else self._rows).installed())
            # A dispatch mode would slow a timed call and cannot see into compiled code. Eager probes precede both.
            if not self.around_call and (not self._compiled or self._promoted or hooked):
                stack.enter_context(self._pristine.protect_shared_weights())
            stack.enter_context(torch.set_grad_enabled(grad))
            # Compiled code runs no hooks and no dispatch modes. The stance is set only where it is needed, since in
            # torch 2.7 each change drops references to None, until Python aborts.
            if self._holds_compiled and (self._eager or self._promoted or hooked):
                stack.enter_context(execution.eagerly())
            elif self._compiled:
                stack.enter_context(execution.always_compiling())
            if self.convention.square and self.convention.mask:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Support for mismatched")  # torch's, of our two masks' dtypes
            if self._unties:
                stack.enter_context(TiesByIndex())
            if self._plain:
                stack.enter_context(full_float32())
            if self._backend and not self._promoted:
                stack.enter_context(execution.attention_backend(self._backend))
            if self._promoted:
                stack.enter_context(promoted(self._blur, self._narrow))
            elif x is not None and not (self._compiled or self.around_call) and self._is_slow_in_half(x):
                stack.enter_context(FastHalfProducts())
            with guard_call(None, x):  # innermost, so that a timeout cannot interrupt the restoring of state
                yield

    def _is_slow_in_half(self, x: Tensor) -> bool:
        work = x.shape[0] * x.shape[1] * self.traits.weights
        return self.traits.dtype in HALF and self.traits.device == "cpu" and work > _FAST_PRODUCTS_FROM

    def to_device(self, tensor: MaybeTensor) -> MaybeTensor:
        return tensor if tensor is None else tensor.to(self.traits.device)

    def call(self, x: Tensor, keep: Tensor | None, memory: Tensor | None, *, grad: bool = False, **step: Any) -> Any:
        """Whatever the module returns."""
        moved = self.to_device(x), self.to_device(keep), self.to_device(memory)
        with self.running(x, grad=grad):
            result = self.invoke(*moved, **step)
        for given, used in zip((x, keep, memory), moved, strict=True):
            if given is not None and used is not None and used is not given and not given.equal(used.cpu()):
                given.data = used.detach().cpu()  # so that a change in place shows, as it does on the CPU
        return result

    def invoke(self, x: Tensor, keep: Tensor | None, memory: Tensor | None, **step: Any) -> Any:
        """The adapter must be running."""
        convention = self.convention
        if keep is not None and self.mask_error:
            raise AdapterError(self.mask_error)
        if "past" not in step and not self.traits.limits.lone_tokens and x.shape[1] == 1:
            raise Unsupported("Its own check refuses a whole pass of one token.")
        if "past" not in step and convention.passes != "plain":
            step |= {"past": 0, "cache": caching.empty(self.module, convention, x.shape[0], self.traits)}
        elif "past" not in step and not (convention.cache or convention.cache_flag or convention.setup):
            caching.empty(self.module, convention, x.shape[0], self.traits)
        layout = Layout(**{part: tensor.to(x.device, copy=True) for part, tensor in self.layout.given.items()})
        if layout.documents is not None:  # every position may be rebuilt from prefixes
            layout = layout._replace(documents=layout.documents[:, : x.shape[1]])
        keywords = convention.keywords(x, keep, memory, self.traits, layout=layout, **step)
        with convention.encoder.replaced_by(memory, self.module) if convention.encoder else nullcontext():
            if caller := CALLER.get():
                return caller.call(self._enter, convention.arrange(x), keywords, may_pad=not convention.has_cache)
            return self._enter(convention.arrange(x), keywords)

    def classify_error(self, error: Exception, call: str, remedy: str) -> Exception:
        """An error of a float64 copy is left as it is, since the conversion may be its cause."""
        return error if self._promoted else probing.classify_error(error, call, remedy)

    def _enter(self, x: Tensor, keywords: dict[str, Any]) -> Any:
        method, main = self.convention.method, self.convention.main
        entry = self._entry if method == "forward" else getattr(self.module, method)
        try:
            with guard_call(f"{method}()", x), (self.around_call or nullcontext)():
                result = entry(**{main: x}, **keywords) if main else entry(x, **keywords)
            return with_whole_output(result) if CALLER.get() else result
        except Exception as error:
            self._shortages.update([describe(error)] * is_out_of_memory(error))
            raise

    @contextmanager
    def _probing(self) -> Iterator[None]:
        """A probe that lacked memory would read as a capability that the decoder lacks."""
        try:
            yield
        except Exception:
            if not self._shortages:
                raise
        if self._shortages:
            raise AdapterError(f"Memory ran out on the first, small calls. Free some. {min(self._shortages)}")

    def forward(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        if self.convention.passes == "steps":
            return super().forward(x, keep, memory)
        return self._every_position(x, keep, memory, grad=False)

    def forward_with_grad(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        if self.convention.passes == "steps":
            return super().forward_with_grad(x, keep, memory)
        return self._every_position(x, keep, memory, grad=True)

    def _every_position(self, x: Tensor, keep: Tensor | None, memory: Tensor | None, *, grad: bool) -> Tensor:
        def upto(end: int) -> Tensor:
            prefix = x, keep
            if end < x.shape[1]:
                prefix = x[:, :end].contiguous(), keep if keep is None else keep[:, :end]
            output = self.convention.output(self.call(prefix[0], prefix[1], memory, grad=grad), prefix[0])
            if str(output.device) not in self._devices:
                raise ValueError(f"the output is on {output.device}, and the weights are on {self.traits.device}")
            return output.detach().to("cpu", copy=True)

        return probing.every_position(upto, x, self.traits)

    def blurred(self: Self, eps: float, *, vectors: bool) -> Self:
        def constant(name: str, tensor: Tensor) -> Tensor:
            return blur(tensor, eps) if vectors or tensor.ndim != 1 else tensor

        return self._with(_pristine=self._pristine.copy(constant=constant), _blur=eps)

    def on_device(self: Self, device: torch.device) -> Self:
        moved = self._pristine.copy(*[lambda name, tensor: tensor.to(device)] * 2)
        return self._with(_pristine=moved, _devices={str(device)}, traits=replace(self.traits, device=str(device)))

    def fresh(self: Self) -> Self:
        other = copy.copy(self)
        other._states, other._rows, other.last_session = {}, None, None
        return other

    def named_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        return (self.unpacked() if self._packed else self)._pristine.parameters(), self._pristine.constants()
