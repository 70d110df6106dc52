"""Cached decoding on a module: a cache that is returned, one that is mutated, or one held inside."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import Refused, Unsupported, describe
from ..probing import LENGTH, is_explicit, is_not_implemented, raised_by
from ..protocol import Session
from .cache_parts import leaves
from .caching import reuse_cache
from .signature import CACHE_LIKE, CACHES
from .tensors import field, main_output, tensors_in

if TYPE_CHECKING:
    from .adapter import ModuleAdapter


class ModuleSession(Session):
    uses_forward = True  # rather than a step method
    keep: Tensor

    def __init__(
        self, adapter: "ModuleAdapter", batch: int, memory: Tensor | None, previous: "ModuleSession | None" = None
    ) -> None:
        (self.adapter, self.cache), self.memory = adapter.emptied(batch), memory
        if previous and len(previous.keep) == batch and previous.uses_forward:
            self.cache = reuse_cache(self.adapter, previous.cache, self.cache)
        self.keep = torch.ones(batch, 0, dtype=torch.bool)
        self.fed: Tensor | None = None  # so far, where every step is given all of it
        self.masked = False
        self._length_is_capacity = bool(getattr(self.cache, "length", 0))

    def holds_something(self) -> bool:
        if isinstance(self.cache, dict | list):
            return any(True for _ in tensors_in(self.cache, attributes=3))
        return self.cache is not None

    def step(self, chunk: Tensor, keep: Tensor | None = None) -> Tensor:
        if self.adapter.convention.passes == "steps" and chunk.shape[1] > 1:
            keeps = [None] * chunk.shape[1] if keep is None else keep.split(1, 1)
            return torch.cat([self.step(*step) for step in zip(chunk.split(1, 1), keeps, strict=True)], 1)
        result = self.advance(chunk, keep)
        output = self.adapter.convention.output(result, chunk if self.fed is None else self.fed)
        output = output.detach().to("cpu", copy=True)
        return output[:, None] if output.ndim == 2 else output

    def advance(self, chunk: Tensor, keep: Tensor | None = None) -> Any:
        """Whatever one call of the module returns."""
        past = self.keep.shape[1]
        self.masked |= keep is not None
        new = torch.ones(chunk.shape[:2], dtype=torch.bool) if keep is None else keep
        self.keep = torch.cat([self.keep, new], 1)
        if self.adapter.convention.refeeds:
            chunk = self.fed = chunk if self.fed is None else torch.cat([self.fed, chunk], 1)
        try:
            result = self.adapter.call(
                chunk, self.keep if self.masked else None, self.memory, past=past, cache=self.cache
            )
        except Exception as error:
            # A ring of keys may hold no more than its window at once.
            if past == 0 and chunk.shape[1] > LENGTH and is_explicit(error) and not isinstance(error, Unsupported):
                raise Refused(f"It refuses so long a prefill, with {describe(error)}") from error
            raise
        self.adopt_cache(result)
        return result

    def adopt_cache(self, result: Any) -> None:
        self.cache = next((cache for cache in self._returned(result) if cache is not None), self.cache)

    def _returned(self, result: Any) -> Iterator[Any]:
        """Whatever in a call's result may be the next cache, likeliest first."""
        convention = self.adapter.convention
        yield from (field(result, name) for name in (convention.cache, *CACHES) if name)
        if isinstance(result, tuple | list):
            output = main_output(result, convention.output_width)
            rest = [item for item in result if item is not output]
            if convention.cache_comes_last:
                rest.reverse()
            if self.holds_something():
                rest = [item for item in rest if type(item) is type(self.cache)]
            # A bare tensor is more often a loss or attention weights.
            yield from sorted(rest, key=lambda item: isinstance(item, Tensor))

    def length(self) -> int | None:
        length = getattr(self.cache, "length", None)
        return length if isinstance(length, int) and not self._length_is_capacity else None

    def stored_dtype(self) -> torch.dtype | None:
        dtypes = {tensor.dtype for tensor in tensors_in(self.cache, attributes=2) if tensor.is_floating_point()}
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def contents(self) -> dict[str, Tensor]:
        parts = [part for part in self.adapter.cache_parts() if part.kind == "tokens"]
        with self.adapter.running():
            held = leaves(self) if self.keep.shape[1] else {}
        entries = {str(part.path): part.entries(held[part.path], *self.keep.shape) for part in parts if held}
        return {name: each.transpose(1, 2).flatten(2).to("cpu", copy=True) for name, each in entries.items()}

    def reorder(self, rows: Tensor) -> None:
        shapes = self._shapes()
        error = raised_by(lambda: self._call_cache_method("reorder", self.adapter.to_device(rows)))
        # Beam search never changes the number of rows, so a cache may be written for that alone.
        if len(rows) != len(self.keep) and not isinstance(error, Unsupported) and (error or self._shapes() == shapes):
            raise Unsupported("The cache keeps its number of rows. Let its reorder(rows) take fewer.")
        if error:
            raise error
        self.adapter = self.adapter.given(self.adapter.layout.rows(rows))
        self.keep = self.keep[rows]
        self.fed = None if self.fed is None else self.fed[rows]
        self.memory = None if self.memory is None else self.memory[rows]

    def _shapes(self) -> list[torch.Size]:
        return [tensor.shape for tensor in tensors_in([self.cache, self.adapter.state.held()], attributes=3)]

    def _call_cache_method(self, verb: str, argument: Any) -> None:
        """Call `cache.verb(argument)`, or the module's `verb_cache([cache,] argument)`."""
        module, names = self.adapter.module, (verb, f"{verb}_cache", f"{verb}_kv_cache")
        calls = [(name, getattr(self.cache, name), [argument]) for name in names if hasattr(self.cache, name)]
        arguments = [argument] if self.cache is None else [self.cache, argument]
        for name in filter(partial(hasattr, module), names):
            parameters = list(inspect.signature(getattr(module, name)).parameters)
            if len(parameters) == len(arguments) and (self.cache is None or CACHE_LIKE.search(parameters[0])):
                calls.append((name, getattr(module, name), arguments))
        if not calls:
            getattr(super(), verb)(argument)  # which says how to offer it
        name, method, arguments = calls[0]
        try:
            with self.adapter.running():
                result = method(*arguments)
        except Exception as error:
            remedy = f"Accept the argument that docs/adapters.md gives for {verb}, or raise NotImplementedError."
            raise self.adapter.classify_error(error, f"{name}({argument})", remedy) from error
        if self.cache is not None and isinstance(result, type(self.cache)):
            self.cache = result

    def newcomers(self, batch: int, memory: Tensor | None = None) -> Session:
        convention = self.adapter.convention
        # A cache that is yet to be returned may turn out to have the method.
        can_join = self.cache is None or hasattr(self.cache, "join")
        if not (convention.cache and can_join) or convention.cache_reset or convention.refeeds:
            return super().newcomers(batch, memory)
        return type(self)(self.adapter, batch, memory)

    def join(self, other: Session) -> None:
        assert isinstance(other, ModuleSession)
        if not hasattr(self.cache, "join"):
            super().join(other)  # which says how to offer it
        lengths = self.keep.shape[1], other.keep.shape[1]
        if error := raised_by(lambda: self.cache.join(other.cache)):
            if is_not_implemented(error):
                raise Unsupported(f"join() raised {describe(error)}.") from error
            is_limit = lengths[0] != lengths[1] and is_explicit(error)
            raise Unsupported(f"The cache refuses rows of another length: {error}") if is_limit else error
        keeps = [functional.pad(keep, [max(lengths) - keep.shape[1], 0]) for keep in (self.keep, other.keep)]
        self.keep = torch.cat(keeps)
        self.masked |= not self.keep.all()
        if self.memory is not None and other.memory is not None:
            self.memory = torch.cat([self.memory, other.memory])

    def rewind(self, tokens: int) -> None:
        self._rewind_cache(tokens)
        self.keep = self.keep[:, :-tokens]
        self.fed = None if self.fed is None else self.fed[:, :-tokens]

    def _rewind_cache(self, tokens: int) -> None:
        self._call_cache_method("rewind", tokens)
