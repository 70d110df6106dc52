"""A fault is a subclass of one part of the reference, planted by changing that part's class."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from ..causes import Cause
from ..reference import Cache, Decoder, Spec, preset
from ..reference.attention import SelfAttention
from ..reference.context import Context

Part = TypeVar("Part", bound=type)
FAULTS: dict[str, "Fault"] = {}


@dataclass(frozen=True)
class Fault:
    """Its part may have an `amount`, other `amounts` that a diagnosis tries, and a `measure` that words one."""

    part: type
    cause: Cause | None  # None: it has no signature
    laws: tuple[str, ...]  # those that it was written for; it may break others too
    spec: Spec

    @property
    def description(self) -> str:
        return self.part.__doc__ or ""

    @property
    def original(self) -> type:
        return next(base for base in self.part.__mro__ if base.__module__.startswith("decodercheck.reference"))

    @property
    def is_in_blocks(self) -> bool:
        return self.original not in (Decoder, Cache)

    def build(self, layer: int | None = None) -> Decoder:
        """In every layer, or in one."""
        decoder = Decoder(self.spec)
        for module, part in self._swaps(decoder, layer, self.part):
            module.__class__ = part
        return decoder

    @contextmanager
    def planted(
        self, decoder: nn.Module, layer: int | None, amount: object, *, when_warm: bool, only: str
    ) -> Iterator[None]:
        part = self.part if amount is None else type(self.part.__name__, (self.part,), {"amount": amount})
        part = _on_warm_cache(part) if when_warm else part
        originals = []
        try:
            for module, swapped in self._swaps(decoder, layer, part, only):
                originals.append((module, type(module)))
                module.__class__ = swapped
            yield
        finally:
            for module, original in originals:
                module.__class__ = original

    def _swaps(self, decoder: nn.Module, layer: int | None, part: type, only: str = "") -> list[tuple[nn.Module, type]]:
        if self.original is Cache:
            return [(decoder, type(Decoder.__name__, (Decoder,), {"new_cache": staticmethod(part)}))]
        scope = decoder.get_submodule(f"blocks.{layer}") if layer is not None and self.is_in_blocks else decoder
        return [(module, part) for module in scope.get_submodule(only).modules() if type(module) is self.original]


def _on_warm_cache(part: type) -> type:
    """As in a decoding kernel that the prefill does not use."""

    class Switch(SelfAttention):
        def forward(self, x: Tensor, context: Context) -> Tensor:
            self.__class__ = part if context.keep.shape[1] > x.shape[1] else SelfAttention
            try:
                return self.forward(x, context)
            finally:
                self.__class__ = Switch

    return Switch


def fault(cause: Cause | None, *laws: str, base: str = "llama", **changes: Any) -> Callable[[Part], Part]:
    """`base` and `changes` give a spec under which it shows."""

    def register(part: Part) -> Part:
        FAULTS[part.__name__] = Fault(part, cause, laws, preset(base, **changes))
        return part

    return register
