"""Feeding a graph: its masks, positions and cache, and the filler that a fixed shape needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..errors import Unsupported
from ..protocol import Session
from .graph import DTYPES
from .layout import Layout
from .runtime import Runner, Value, as_tensor, shape_of
from .signature import Key, Port, Signature

_SPARE_ROOM = 16
_JUNK = 3.0  # fills the spare room, so that reading it shows


@dataclass(frozen=True)
class Stage:
    """One graph of a decoder. The first takes the prompt, and the last takes every later step."""

    signature: Signature
    runner: Runner


class GraphSession(Session):
    def __init__(
        self, stages: Sequence[Stage], layout: Layout, batch: int, memory: Tensor | None, dtype: torch.dtype | None
    ) -> None:
        self.stages, self.layout, self.dtype = stages, layout, dtype
        self._set_batch(batch)
        self.memory = None if memory is None else memory[self.rows]
        self.keep = torch.ones(len(self.rows), 0, dtype=torch.bool)
        self.cache: dict[Key, Value] = {key: slot.empty(len(self.rows)) for key, slot in layout.slots.items()}
        self.feeds: dict[str, Value] = {}  # of the latest call

    def step(self, chunk: Tensor, keep: Tensor | None = None) -> Tensor:
        outputs = self.run(chunk, keep, {}, ())[None]
        return outputs if self.dtype is None or not outputs.is_floating_point() else outputs.to(self.dtype)

    def run(
        self, x: Tensor, keep: Tensor | None, extra: Mapping[str, Tensor], watch: Sequence[str]
    ) -> dict[str | None, Tensor]:
        """The watched values, or else the output under None. `extra` inputs with three axes go token by token."""
        keep = torch.ones(x.shape[:2], dtype=torch.bool) if keep is None else keep
        pieces, start = [], 0
        while start < x.shape[1]:
            stage = self.stages[-1 if self.keep.shape[1] else 0]
            span = (self.rows, slice(start, start + (stage.signature.x.fixed(1) or x.shape[1])))
            given = {name: each[span] if each.ndim == 3 else each for name, each in extra.items()}
            pieces.append(self._call(stage, x[span], keep[span], given, watch))
            start = span[1].stop
        if len(pieces) == 1:
            return pieces[0]
        return {name: torch.cat([piece[name] for piece in pieces], 1) for name in pieces[0]}

    def _call(
        self, stage: Stage, x: Tensor, keep: Tensor, extra: Mapping[str, Tensor], watch: Sequence[str]
    ) -> dict[str | None, Tensor]:
        signature, past, new = stage.signature, self.keep.shape[1], x.shape[1]
        length = signature.x.fixed(1) or new
        filled = partial(_filled, length=length)
        before = self._room_before(signature, past)
        seen = torch.cat(
            [keep.new_zeros(len(keep), before), self.keep, keep, keep.new_zeros(len(keep), length - new)], 1
        )
        pasts = self._laid_out(stage, before, seen.shape[1])
        self.feeds = {
            **{port.name: self._input(port, role, filled(x), seen, before) for port, role in signature.roles.items()},
            **{signature.pasts[key].name: value for key, value in pasts.items()},
            **{name: filled(each) if each.ndim == 3 else each for name, each in extra.items()},
        }
        wanted = [key for key, slot in self.layout.slots.items() if not (past and slot.of_memory)]
        buffers = {
            signature.presents[key].name: pasts.get(key) if key in self.layout.shared_keys else None for key in wanted
        }
        results = stage.runner.run(self.feeds, watch or [signature.output.name], buffers)

        for key in wanted:
            self.cache[key] = results[signature.presents[key].name]
            if key in self.layout.timed and not self.layout.in_place and (self.layout.is_pieced or length > new):
                self.cache[key] = self._compact(key, pasts.get(key), seen.shape[1]).narrow(
                    self.layout.timed[key], before, past + new
                )
        self.keep = torch.cat([self.keep, keep], 1)
        if watch:
            return {name: as_tensor(results[name]).reshape(len(x), length, -1)[: self.batch, :new] for name in watch}
        output = as_tensor(results[signature.output.name])
        output = output[:, None] if output.ndim == 2 else output
        spare_rows, spare_tokens = len(self.rows) - self.batch, length - new
        return {None: output[: len(output) - spare_rows, : output.shape[1] - spare_tokens]}

    def _room_before(self, signature: Signature, past: int) -> int:
        """A past of fixed length is filled up from the left, and the filler is masked."""
        fixed = self.layout.fixed_past
        if not fixed or self.layout.in_place or not signature.pasts or (not past and len(self.stages) > 1):
            return 0
        if past and not signature.x.fixed(1):
            if past != fixed:
                raise ValueError(f"the graph's past is frozen at {fixed} tokens, so it cannot take its own present")
        elif past != fixed and not signature.port("mask"):
            error = Unsupported if signature.x.fixed(1) else ValueError
            raise error(f"The graph takes only a past of exactly {fixed} tokens, and no mask to hide filler with.")
        return fixed - past

    def _laid_out(self, stage: Stage, before: int, total: int) -> dict[Key, Value]:
        pasts = {key: self.cache[key] for key in stage.signature.pasts}
        for key, axis in self.layout.timed.items():
            if key not in pasts:
                continue
            held, room = shape_of(pasts[key])[axis], self.layout.fixed_past or total + _SPARE_ROOM
            if before:
                pasts[key] = _padded(as_tensor(pasts[key]), axis, before, 0)
            elif self.layout.in_place and held < total:
                pasts[key] = self.cache[key] = _padded(as_tensor(pasts[key]), axis, 0, room - held)
        for key, value in pasts.items():
            if key in self.layout.shared_keys and isinstance(value, Tensor):
                pasts[key] = stage.runner.place(stage.signature.pasts[key].name, value)
        return pasts

    def _compact(self, key: Key, past: Value | None, total: int) -> Tensor:
        """A graph may return only its newest entries."""
        present, axis = as_tensor(self.cache[key]), self.layout.timed[key]
        if past is None or present.shape[axis] >= total:
            return present
        return torch.cat([as_tensor(past).narrow(axis, 0, total - present.shape[axis]).to(present), present], axis)

    def _input(self, port: Port, role: str, x: Tensor, seen: Tensor, before: int) -> Tensor:
        length, start = x.shape[1], seen.shape[1] - x.shape[1]
        if role == "x":
            return x
        if role == "mask":
            return self._mask(port, seen, length)
        if role == "positions":
            positions = (seen.cumsum(1) - 1).clamp(min=0)[:, start:]
            if len(port.shape) == 3:  # one row for each axis of a multimodal RoPE
                return positions.expand(port.fixed(0) or 3, -1, -1)
            return positions[0] if len(port.shape) == 1 else positions[: port.fixed(0)]
        if role == "slots":
            return torch.arange(start, start + length)
        if role in ("memory", "memory_mask"):
            assert self.memory is not None
            if port.fixed(1) not in (None, self.memory.shape[1]):
                raise Unsupported(f"The graph takes only a memory of {port.fixed(1)} positions.")
            return self.memory if role == "memory" else torch.ones(self.memory.shape[:2])
        past_length = start - before
        number = {"count": past_length, "total": past_length + length, "branch": int(past_length > 0), "zeros": 0}[role]
        return torch.full([port.fixed(axis) or x.shape[axis] for axis in range(len(port.shape))], number)

    def _mask(self, port: Port, seen: Tensor, length: int) -> Tensor:
        total = width = seen.shape[1]
        if self.layout.in_place and not self.layout.shared:  # it spans the spare room too
            width = max([shape_of(self.cache[key])[axis] for key, axis in self.layout.timed.items()] + [total])
        width = max(port.fixed(-1) or width, total) if self.layout.in_place else width
        mask = torch.cat([seen, seen.new_zeros(len(seen), width - total)], 1)
        if len(port.shape) < 3:
            return mask
        distance = torch.arange(total - length, total)[:, None] - torch.arange(width)
        visible = (mask[:, None] & (distance >= 0)) | (distance == 0)
        visible = visible if len(port.shape) == 3 else visible[:, None].expand(-1, port.fixed(1) or 1, -1, -1)
        if not port.is_real:
            return visible
        return torch.zeros(visible.shape).masked_fill(~visible, max(torch.finfo(DTYPES[port.code]).min, -1e38))

    def length(self) -> int | None:
        if self.layout.in_place or not self.layout.timed:
            return None
        held = max(shape_of(self.cache[key])[axis] for key, axis in self.layout.timed.items())
        return None if 1 < held < self.keep.shape[1] else held  # a window may drop its oldest keys

    def stored_dtype(self) -> torch.dtype | None:
        ports = self.stages[-1].signature.pasts.values()
        dtypes = [DTYPES[port.code] for port in ports if port.is_real]
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def contents(self) -> dict[str, Tensor]:
        contents = {}
        for key, axis in self.layout.timed.items():
            held = as_tensor(self.cache[key]).movedim((self.layout.slots[key].batch_axis, axis), (0, 1))
            contents[self.stages[0].signature.presents[key].name] = held[: self.batch, : self.keep.shape[1]].flatten(2)
        return contents

    def _set_batch(self, batch: int) -> None:
        self.batch = batch
        self.rows = torch.arange(self.stages[0].signature.x.fixed(0) or batch) % batch  # spare rows repeat real ones

    def reorder(self, rows: Tensor) -> None:
        self._set_batch(len(rows))
        rows = rows[self.rows]
        self.keep, self.memory = self.keep[rows], None if self.memory is None else self.memory[rows]
        for key, slot in self.layout.slots.items():
            self.cache[key] = as_tensor(self.cache[key]).index_select(slot.batch_axis, rows)

    def rewind(self, tokens: int) -> None:
        end = self.keep.shape[1] - tokens
        if any(slot.time_axis is None for slot in self.layout.slots.values()):
            raise Unsupported("The cache holds a state that cannot be rewound.")
        for key, axis in self.layout.timed.items() if not self.layout.in_place else ():
            if shape_of(self.cache[key])[axis] < end + tokens:
                raise Unsupported("The cache has dropped the keys that rewinding needs.")
            self.cache[key] = as_tensor(self.cache[key]).narrow(axis, 0, end)
        self.keep = self.keep[:, :end]


def _filled(tensor: Tensor, length: int) -> Tensor:
    """Up to `length` positions, by repeating the last."""
    return tensor[:, torch.arange(length).clamp(max=tensor.shape[1] - 1)]


def _padded(tensor: Tensor, axis: int, before: int, after: int) -> Tensor:
    sizes = [0, 0] * (tensor.ndim - 1 - axis) + [before, after]
    return torch.nn.functional.pad(tensor, sizes, value=_JUNK)
