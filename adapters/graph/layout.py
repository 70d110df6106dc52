"""How a graph wants its cache: the axes of each tensor, and whether it grows or is written in place."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .graph import Graph, attributes
from .signature import Key, Port, Signature

_WRITES_IN_PLACE = re.compile(".*Scatter.*|Where")
_STATE = re.compile(".*state.*|conv|recurrent|ssm")
_TIME = re.compile("past|seq|len|total|time")


@dataclass(frozen=True)
class Slot:
    """One tensor of the cache."""

    sizes: tuple[int | None, ...]  # None: the batch, a length that is free, or a size that is not declared
    batch_axis: int
    time_axis: int | None  # None for a state that the graph manages itself
    of_memory: bool  # cross-attention's keys and values, which the prefill makes once

    @property
    def undeclared(self) -> list[int]:
        free = (self.batch_axis, self.time_axis)
        return [axis for axis, size in enumerate(self.sizes) if size is None and axis not in free]

    def guessing(self, size: int) -> "Slot":
        return self.like([size] * len(self.sizes))

    def like(self, shape: Sequence[int]) -> "Slot":
        """With the undeclared sizes taken from this shape."""
        sizes = tuple(shape[axis] if axis in self.undeclared else size for axis, size in enumerate(self.sizes))
        return replace(self, sizes=sizes)

    def empty(self, batch: int) -> Tensor:
        given = {self.batch_axis: batch, self.time_axis: 0}
        return torch.zeros([given.get(axis, size or 0) for axis, size in enumerate(self.sizes)])


@dataclass(frozen=True)
class Layout:
    slots: Mapping[Key, Slot]
    in_place: bool = False  # the present is the past, with the new tokens written into its spare room
    shared: bool = False  # and both are one buffer
    new_only: bool = False  # it returns only the new tokens' entries

    @classmethod
    def of(cls, graph: Graph, step: Signature) -> "Layout":
        slots = {key: _windowed(graph, past) or _slot(key, past, step) for key, past in step.pasts.items()}
        timed = [step.pasts[key].name for key, slot in slots.items() if slot.time_axis is not None]
        # An output that calls itself the present promises the whole of it.
        new_only = any(
            "present" not in each.name and step.x.shape[1:2] == (each.shape[axis],) != (step.pasts[key].shape[axis],)
            for key, each in step.presents.items()
            if key in slots and (axis := slots[key].time_axis) is not None and axis < len(each.shape)
        )
        return cls(slots, in_place=any(_is_written(graph, name) for name in timed), new_only=new_only)

    @property
    def is_pieced(self) -> bool:
        """The next past is put together here, rather than being the present as it came."""
        return self.new_only or bool(self.fixed_past)

    @cached_property
    def timed(self) -> dict[Key, int]:
        """The time axis of each tensor that has one entry for each token."""
        return {key: s.time_axis for key, s in self.slots.items() if s.time_axis is not None and not s.of_memory}

    @cached_property
    def shared_keys(self) -> set[Key]:
        """The tensors whose past and present are one buffer. onnxruntime-genai keeps LFM2's conv state in two."""
        has_recurrent_state = any("recurrent" in key for key in self.slots)
        return {key for key in self.slots if self.shared and (has_recurrent_state or "conv" not in key)}

    @cached_property
    def fixed_past(self) -> int | None:
        return next((self.slots[key].sizes[axis] for key, axis in self.timed.items()), None)


def _is_written(graph: Graph, name: str) -> bool:
    return any(
        _is_written(graph, node.output[0])
        if node.op_type in ("Transpose", "Cast", "Identity", "Slice", "Gather")
        else bool(_WRITES_IN_PLACE.fullmatch(node.op_type))
        for node in graph.readers.get(name, ())
    )


def _windowed(graph: Graph, past: Port) -> Slot | None:
    """GroupQueryAttention can keep a window's keys in a buffer of just that size."""
    for settings in map(attributes, graph.readers.get(past.name, ())):
        if settings.get("sliding_window_cache"):
            return Slot((None, past.fixed(1), settings["local_window_size"], past.fixed(3)), 0, None, False)
    return None


def _slot(key: Key, past: Port, step: Signature) -> Slot:
    present, axes = step.presents.get(key, past), range(len(past.shape))
    batch = step.x.shape[:1]
    batch_axis = (
        past.shape.index(batch[0]) if batch and batch[0] and isinstance(batch[0], str) and batch[0] in past.shape else 0
    )
    if not batch_axis and len(past.shape) == 5 and past.fixed(0) == 2:  # keys and values, stacked
        batch_axis = 1
    free = [axis for axis in axes if axis != batch_axis and not past.fixed(axis) and not present.fixed(axis)]
    growing = [axis for axis in axes if axis != batch_axis and past.fixed(axis) != present.fixed(axis)]
    usual = len(past.shape) - 2
    if free:
        time_axis: int | None = min(free, key=lambda axis: (not _TIME.search(str(past.shape[axis])), axis != usual))
    elif growing:
        time_axis = min(growing, key=lambda axis: (not past.fixed(axis), axis != usual))
    else:
        time_axis = None if any(map(_STATE.fullmatch, key)) else usual
    sizes = tuple(past.fixed(axis) or (None if axis == time_axis else present.fixed(axis)) for axis in axes)
    return Slot(sizes, batch_axis, time_axis, "encoder" in key)
