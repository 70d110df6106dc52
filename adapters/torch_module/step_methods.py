"""Cached decoding through methods other than `forward`, such as `prefill` and `decode_step`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ..errors import Refused, Unsupported
from . import caching
from .convention import Convention
from .masks import MaskForm
from .signature import CACHES
from .tensors import NoOutput, outputs_in
from .tensors import field as get_field

if TYPE_CHECKING:
    from .adapter import ModuleAdapter

TokenForm = Literal["[batch, length]", "[batch]", "[length, batch]", "[length]", "an int"]
PositionForm = Literal["an int", "[length]", "[batch, length]", "[batch]", "a scalar tensor", "the total length"]


@dataclass(frozen=True)
class StepMethod:
    """The argument that plays each part in one method, and the form that it is passed in."""

    name: str
    tokens: str
    caches: tuple[str, ...] = ()
    position: str | None = None
    mask: MaskForm | None = None
    memory: str | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    unused: tuple[str, ...] = ()  # whose meaning is unknown
    counters: tuple[str, ...] = ()  # those of `unused` that start at 0
    session_type: type | None = None  # set if it is a method of a session object, which then serves as the cache
    session_factory: str | None = None  # the module's method that returns that object
    token_form: TokenForm = "[batch, length]"
    position_form: PositionForm = "an int"

    def __str__(self) -> str:
        position = self.position and f"{self.position} as {self.position_form}"
        arguments = [
            f"{self.tokens} as {self.token_form}",
            *self.caches,
            position,
            self.mask.name if self.mask else None,
        ]
        fixed = [f"{name}={value}" for name, value in self.fixed.items()]
        prefix = f"{self.session_type.__name__}." if self.session_type else ""
        return f"{prefix}{self.name}({', '.join(filter(None, [*arguments, self.memory, *fixed]))})"


@dataclass(frozen=True)
class StepInterface:
    step: StepMethod
    prefill: StepMethod | None
    holder: Convention  # whose cache fields say how the cache is made, set up and reset
    output_width: int
    refeeds: bool = False  # a step is passed every token so far
    takes_cold_chunks: bool = False  # `step` takes several tokens on an empty cache
    takes_warm_chunks: bool = False
    max_batch: int | None = None

    def __str__(self) -> str:
        return " then ".join(map(str, filter(None, (self.prefill, self.step))))

    def start_decoding(self, adapter: "ModuleAdapter", batch: int, memory: Tensor | None) -> "StepDecoding":
        return StepDecoding(adapter, self, batch, memory)


class StepDecoding:
    """One run of cached decoding on the state of `adapter`. The subject's exceptions pass through unchanged."""

    def __init__(self, adapter: "ModuleAdapter", interface: StepInterface, batch: int, memory: Tensor | None) -> None:
        self.adapter, self.interface, self.memory = adapter, interface, memory
        if batch > (interface.max_batch or batch):
            raise Refused(f"{interface.step.name}() takes a batch of at most {interface.max_batch}.")
        self.keep = torch.ones(batch, 0, dtype=torch.bool)
        self.fed: Tensor | None = None
        self.is_padded = False
        self.last_call = interface.step
        self.call_count = 0  # that returned
        with adapter.running():
            self.cache = caching.empty(adapter.module, interface.holder, batch, adapter.traits)
        if (session_type := interface.step.session_type) and not isinstance(self.cache, session_type):
            raise Unsupported(f"{interface.step.session_factory}() returns no {session_type.__name__}.")

    def step(self, chunk: Tensor, keep: Tensor | None = None) -> Tensor:
        """Outputs `[B, n, width]` for the new tokens, or `[B, 1, width]` for the last."""
        interface, is_cold = self.interface, not self.keep.shape[1]
        self.is_padded |= keep is not None
        keep = torch.ones(chunk.shape[:2], dtype=torch.bool) if keep is None else keep
        if is_cold and interface.prefill:
            return self._call(interface.prefill, chunk, keep)
        if interface.takes_cold_chunks if is_cold else interface.takes_warm_chunks:
            return self._call(interface.step, chunk, keep)
        pairs = zip(chunk.split(1, 1), keep.split(1, 1), strict=True)
        return torch.cat([self._call(interface.step, *pair) for pair in pairs], 1)

    def _call(self, method: StepMethod, chunk: Tensor, keep: Tensor) -> Tensor:
        adapter, past = self.adapter, self.keep.shape[1]
        self.last_call, self.keep = method, torch.cat([self.keep, keep], 1)
        self.fed = chunk if self.fed is None else torch.cat([self.fed, chunk], 1)
        keywords = self._build_keywords(method, self.fed if self.interface.refeeds else chunk, past)
        with adapter.running(hooked=adapter.around_call is None), (adapter.around_call or nullcontext)():
            result = getattr(self.cache if method.session_type else adapter.module, method.name)(**keywords)
        self.call_count += 1
        output = self._find_output(result, method, chunk)
        self._adopt_cache(result, output)
        if output is None and method is self.interface.prefill:  # it returns the cache alone
            return adapter.fresh().forward(chunk, keep if self.is_padded else None, self.memory)[:, -1:]
        if output is None:
            raise NoOutput(f"it returned no outputs of width {self.interface.output_width}")
        if output.ndim == 3 and method.token_form == "[length, batch]":
            output = output.transpose(0, 1)
        return output.detach().to("cpu", copy=True).reshape(len(chunk), -1, output.shape[-1])[:, -chunk.shape[1] :]

    def _build_keywords(self, method: StepMethod, x: Tensor, past: int) -> dict[str, Any]:
        adapter, convention = self.adapter, self.adapter.convention
        has_row_positions = method.position and method.position_form in ("[batch, length]", "[batch]")
        if self.is_padded and not (method.mask and (has_row_positions or not convention.positions or not past)):
            raise Unsupported(f"{method.name}() takes no padding mask, or no position for each row.")
        if adapter.layout.given:
            raise Unsupported(f"{method.name}() takes no {' or '.join(adapter.layout.given)}.")
        keywords = {**method.fixed, method.tokens: _format_tokens(adapter.to_device(x), method.token_form)}
        caches = self.cache if len(method.caches) > 1 and self.cache else [self.cache] * len(method.caches)
        keywords |= dict(zip(method.caches, caches, strict=True))
        keep = adapter.to_device(self.keep)
        if method.position:
            keywords[method.position] = _format_position(keep, past, method.position_form, convention)
        if method.mask and (self.is_padded or method.mask.name in method.required):
            keywords[method.mask.name] = method.mask.of(keep[:, past:] if method.mask.name == "keep" else keep, x.dtype)
        if method.memory and self.memory is not None:
            keywords[method.memory] = convention.arrange(adapter.to_device(self.memory))
        return keywords

    def _find_output(self, result: Any, method: StepMethod, chunk: Tensor) -> Tensor | None:
        """A tensor that is returned by itself comes before any inside the cache."""
        if method.name != self.interface.step.name and self.interface.step.caches and _is_cache_alone(result):
            return None
        items = [item for item in result if isinstance(item, Tensor)] if isinstance(result, tuple | list) else []
        batch, width = len(chunk), self.interface.output_width
        sizes = {batch * width * length for length in (1, chunk.shape[1], self.keep.shape[1])}
        for tensor in (*items, *outputs_in(result)):
            if tensor.is_floating_point() and tensor.shape[-1:] == (width,) and tensor.ndim <= 3:
                return tensor if tensor.numel() in sizes else None
        return None

    def _adopt_cache(self, result: Any, output: Tensor | None) -> None:
        names = self.interface.step.caches
        if not names or result is None or result is output:
            return
        if output is None:
            self.cache = result
        elif isinstance(result, tuple | list):
            rest = [item for item in result if item is not output and not isinstance(item, int | None)]
            # A bare tensor is more often a loss or attention weights.
            ranked = sorted(rest, key=lambda item: (type(item) is not type(self.cache), isinstance(item, Tensor)))
            self.cache = tuple(rest) if len(rest) == len(names) > 1 else next(iter(ranked), self.cache)
        else:
            fields = (get_field(result, name) for name in (*names, *CACHES))
            self.cache = next((cache for cache in fields if cache is not None), self.cache)


def _is_cache_alone(result: Any) -> bool:
    """Whether a prefill's result has no tensor at its top level, and no logits."""
    items = result if isinstance(result, tuple | list) else [result, get_field(result, "logits")]
    return not any(isinstance(item, Tensor) for item in items)


def _format_tokens(x: Tensor, form: TokenForm) -> Any:
    if form == "an int":
        return x.item()
    if form == "[length, batch]":
        return x.transpose(0, 1).contiguous()
    return (x.squeeze(1) if form == "[batch]" else x.squeeze(0) if form == "[length]" else x).clone()


def _format_position(keep: Tensor, past: int, form: PositionForm, convention: Convention) -> Any:
    total = keep.shape[1]
    # Pads take up positions, unless the full forward pass is told otherwise.
    counted = keep if convention.positions else torch.ones_like(keep)
    positions = (counted.cumsum(1) - 1).clamp(min=0)[:, past:]
    forms = {
        "an int": past,
        "the total length": total,
        "a scalar tensor": torch.tensor(past, device=keep.device),
        "[length]": torch.arange(past, total, device=keep.device),
        "[batch, length]": positions,
        "[batch]": positions[:, 0],
    }
    return forms[form]
