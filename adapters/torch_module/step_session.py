"""The session of a module that has step methods."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import Refused, describe
from ..probing import LENGTH, is_argument_check
from ..protocol import Session
from .caching import reuse_cache
from .session import ModuleSession
from .step_methods import StepDecoding, StepInterface

if TYPE_CHECKING:
    from .adapter import ModuleAdapter


class StepMethodSession(ModuleSession):
    """Where a module has several cached interfaces, the length of the first chunk selects one, so cases cover all."""

    def __init__(
        self, adapter: "ModuleAdapter", batch: int, memory: Tensor | None, previous: ModuleSession | None = None
    ) -> None:
        super().__init__(adapter, batch, memory, previous)
        self._interfaces: list[StepInterface | None] = [*adapter.step_interfaces]
        if adapter.convention.has_cache:
            self._interfaces.insert(0, None)  # forward
        self._previous = previous.decoding if isinstance(previous, StepMethodSession) else None
        self.decoding: StepDecoding | None = None

    def step(self, chunk: Tensor, keep: Tensor | None = None) -> Tensor:
        self._select_interface(chunk, keep)
        return super().step(chunk, keep) if self.uses_forward else self.advance(chunk, keep)

    def advance(self, chunk: Tensor, keep: Tensor | None = None) -> Any:
        self._select_interface(chunk, keep)
        decoding = self.decoding
        if decoding is None:
            return super().advance(chunk, keep)
        # The cache methods of the base class work on these attributes.
        decoding.cache, decoding.keep, decoding.memory, decoding.fed = self.cache, self.keep, self.memory, self.fed
        try:
            output = decoding.step(chunk, keep)
        except Exception as error:
            call = f"{decoding.last_call} for {chunk.shape[1]} tokens after {self.keep.shape[1]}"
            if is_argument_check(error) and not self.keep.shape[1] and chunk.shape[1] > LENGTH:
                raise Refused(f"{call} raised {describe(error)}.") from error
            raise self.adapter.classify_error(error, call, "Accept that call, or write an adapter.") from error
        self.cache, self.keep, self.fed = decoding.cache, decoding.keep, decoding.fed
        return output

    def _select_interface(self, chunk: Tensor, keep: Tensor | None) -> None:
        if self.keep.shape[1] or self.decoding:
            return
        needs_forward = self._interfaces[0] is None and (keep is not None or self.adapter.layout.given)
        interface = self._interfaces[0 if needs_forward else chunk.shape[1] % len(self._interfaces)]
        if interface is None:
            return
        previous = self._previous if self._previous and self._previous.interface is interface else None
        # Without a method that resets it, a cache that is held inside is empty only in a new copy.
        is_reused = previous and (interface.step.caches or interface.step.session_type or interface.holder.cache_reset)
        self.adapter = previous.adapter if previous and is_reused else self.adapter.fresh()
        self.decoding = interface.start_decoding(self.adapter, len(chunk), self.memory)
        self.uses_forward, self.cache, self._previous = False, self.decoding.cache, None
        if previous and len(previous.keep) == len(chunk):
            self.cache = reuse_cache(self.adapter, previous.cache, self.cache)
        self._length_is_capacity = bool(getattr(self.cache, "length", 0))

    def contents(self) -> dict[str, Tensor]:
        return super().contents() if self.uses_forward else dict(Session.contents(self))

    def newcomers(self, batch: int, memory: Tensor | None = None) -> Session:
        if self._interfaces[0] is not None or not self.uses_forward:
            return Session.newcomers(self, batch, memory)
        self._interfaces = [None]
        other = super().newcomers(batch, memory)
        assert isinstance(other, StepMethodSession)
        other._interfaces = [None]
        return other
