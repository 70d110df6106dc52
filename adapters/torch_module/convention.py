"""How a module wants to be called."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from ..protocol import Layout, Traits
from .encoder import Encoder
from .masks import MaskForm, triangle
from .tensors import main_output

Axes = Literal["batch first", "time first", "unbatched"]
_TARGET_LENGTHS = re.compile("(tgt|trg|target|dec|decoder)_(seq_?|valid_)?(lengths|lens)")
# Beside a memory, these may count the source's tokens.
_INPUT_LENGTHS = re.compile("((input|token|text|x)_)?((seq|sequence|valid)_?)?(lengths|lens)")
_LARGEST_ROOM = 4224  # past every length that a profile tries by itself


@dataclass(frozen=True)
class Convention:
    """The name of the argument or method that plays each part, or None."""

    method: str = "forward"
    main: str | None = None  # where the tokens or hidden states are not the first argument
    axes: Axes = "batch first"
    output_width: int | None = None  # which tells the output from other tensors that are returned
    flattens: bool = False  # batch and length, in its output
    trims: bool = False  # its output starts with positions of its own
    mask: MaskForm | None = None  # of pads
    mask_spans_cache: bool = True  # rather than the new tokens alone
    square: MaskForm | None = None  # causal, which the caller makes
    square_for: Literal["every call", "steps", "nothing"] = "every call"
    square_spans_room: bool = False  # in a step, all the slots of a static cache
    positions: str | None = None
    first_position: int = 0
    aligns_padding: bool = False
    memory: str | None = None
    memory_mask: MaskForm | None = None
    encoder: Encoder | None = None  # which `memory` feeds
    documents: str | None = None
    shift: str | None = None
    labels: str | None = None
    lengths: str | None = None
    source_ids: str | None = None  # beside the memory, for the decoder to find its pads in
    cache: str | None = None
    cache_flag: str | None = None
    cache_maker: str | None = None
    empty_cache: Any = None  # what the first step is given a copy of, where no method makes one
    build_cache: Callable[[int, Traits], Any] | None = None  # for a batch size, from a class of the decoder's
    cache_reset: str | None = None
    setup: str | None = None  # makes room in a cache that is held inside
    offset: str | None = None
    slots: str | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    optional: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()  # optional arguments that start at 0
    cache_comes_last: bool = False  # in a returned tuple
    stateless: bool = False  # takes a position, but keeps nothing
    counts_positions: bool = False  # works out the next position from its cache, unless there are pads
    refeeds: bool = False  # a step is given every token so far, and drops those that are cached
    passes: Literal["plain", "prefill", "steps"] = "plain"  # what a whole pass is made of

    @property
    def arguments(self) -> list[str]:
        square = None if self.square_for == "nothing" else self.square
        masks = map(_name, (self.mask, square))
        parts = (*masks, self.positions, self.memory, self.cache, self.cache_flag, self.offset, self.slots)
        return [name for name in (*parts, self.labels, self.lengths, self.source_ids) if name]

    @property
    def known(self) -> set[str]:
        others = (self.main, _name(self.memory_mask), self.documents)
        return {*self.arguments, *filter(None, others), *self.fixed}

    def not_passed(self, pattern: str) -> list[str]:
        """Optional arguments with such a name, whose meaning is unknown."""
        return [name for name in self.optional if re.search(pattern, name) and name not in self.known]

    def find_lengths_argument(self) -> str | None:
        """Return the argument that counts the tokens before each row's right pads."""
        patterns = [_TARGET_LENGTHS] if self.memory else [_INPUT_LENGTHS, _TARGET_LENGTHS]
        names = [self.lengths or "", *self.fixed, *self.not_passed("")]
        return next((name for pattern in patterns for name in names if pattern.fullmatch(name)), None)

    @property
    def has_cache(self) -> bool:
        signs = (self.cache, self.cache_flag, self.slots, self.offset, self.setup, self.cache_reset)
        return any(signs) and not self.stateless

    @property
    def masks_padding(self) -> bool:
        return bool(self.mask or (self.square and self.square_for == "every call" and "b" in self.square.axes))

    def describe(self, first: str) -> str:
        masked = {_name(form) for form in (self.mask, self.square, self.memory_mask)}
        fixed = [f"{name}={value}" for name, value in self.fixed.items() if name not in masked]
        first = f"{self.main}={first}" if self.main else first
        parts = [
            f"{self.method}({', '.join([first, *self.arguments, *fixed])})",
            self.axes != "batch first" and self.axes,
            self.flattens and "the output is [batch * length, width]",
            self.mask,
            self.square and self.square_for != "nothing" and f"the causal {self.square}",
            self.memory_mask,
            self.setup and f"{self.setup}() before {'decoding' if self.passes == 'plain' else 'every call'}",
            self.refeeds and "a step is given every token so far",
        ]
        return "; ".join(map(str, filter(None, parts)))

    def arrange(self, tensor: Tensor) -> Tensor:
        """From batch first to the module's order."""
        if self.axes == "unbatched":
            return tensor.squeeze(0)
        return tensor.transpose(0, 1).contiguous() if self.axes == "time first" else tensor

    def output(self, result: Any, x: Tensor) -> Tensor:
        """The logits or hidden states in a call's result, batch first."""
        output, batch = main_output(result, self.output_width), x.shape[0]
        if self.trims:
            return output[:, -x.shape[1] :]
        if self.axes == "unbatched":
            return output[None]
        if self.flattens:
            output = output.unflatten(0, (-1, batch) if self.axes == "time first" else (batch, -1))
        return output.transpose(0, 1) if self.axes == "time first" and output.ndim == 3 else output

    def keywords(
        self,
        x: Tensor,
        keep: Tensor | None,
        memory: Tensor | None,
        traits: Traits,
        *,
        past: int | None = None,
        cache: Any = None,
        positions: Tensor | None = None,
        layout: Layout = Layout(),  # noqa: B008
    ) -> dict[str, Any]:
        """The keywords for a whole pass, or for a step after `past` tokens. `keep` covers those too."""
        stepping, start = past is not None, 0 if past is None else past
        length = x.shape[1] - start if self.refeeds else x.shape[1]
        whole = keep if keep is not None else torch.ones(x.shape[0], start + length, dtype=torch.bool, device=x.device)
        if self.positions and positions is None:
            positions = _laid_out(layout, length)
        needs_positions = positions is not None or (stepping and not self.counts_positions)
        if self.positions and positions is None:
            needs_positions |= keep is not None and not bool(keep[:, 0].all())
            positions = (whole.cumsum(1) - 1).clamp(min=0)[:, 0 if self.refeeds else start :]
        packed, needs_square = "documents" in layout.given, self.square_for == "every call"
        needs_square |= stepping and self.square_for == "steps"

        def square() -> Tensor:
            keys = room(traits) if stepping and self.square_spans_room else whole.shape[1]
            return triangle(torch.ones_like(whole) if self.mask else whole, length, keys)

        def source_keep() -> Tensor:
            assert memory is not None
            return layout.given.get("memory_keep", torch.ones_like(memory[..., 0], dtype=torch.bool))

        def source() -> Tensor | None:
            if memory is None:
                return None
            return self.arrange(self.encoder.source(source_keep(), traits.dtype) if self.encoder else memory)

        def masked(form: MaskForm | None, visible: Callable[[], Tensor]) -> Callable[[], Any]:
            return lambda: form and form.of(visible(), traits.dtype)

        # Each part: its value, and whether a caller would pass it unasked.
        parts: Mapping[str | None, tuple[Callable[[], Any], bool]] = {
            _name(self.mask): (
                masked(self.mask, lambda: whole if self.mask_spans_cache else whole[:, start:]),
                keep is not None,
            ),
            _name(self.square): (masked(self.square if needs_square else None, square), needs_square),
            _name(self.memory_mask): (
                masked(self.memory_mask, lambda: source_keep()[:, None].expand(-1, length, -1)),
                "memory_keep" in layout.given,
            ),
            self.positions: (lambda: positions is not None and positions + self.first_position, needs_positions),
            self.memory: (source, True),
            self.documents: (lambda: layout.given.get("documents", torch.ones_like(whole[:, start:]).long()), packed),
            self.shift: (lambda: layout.shift, "shift" in layout.given),
            self.labels: (lambda: self.arrange(x.clone()), True),
            self.lengths: (lambda: torch.full(x.shape[:1], whole.shape[1], device=x.device), True),
            self.source_ids: (lambda: self.arrange(Encoder().source(source_keep(), traits.dtype)), True),
            self.cache: (lambda: cache, cache is not None),
            self.cache_flag: (lambda: stepping, True),
            self.offset: (lambda: start, stepping),
            self.slots: (lambda: torch.arange(start, start + length, device=x.device), stepping),
        }
        made = {name: make() for name, (make, usual) in parts.items() if name and (usual or name in self.required)}
        if layout.lengths is not None and (lengths_name := self.find_lengths_argument()):
            made[lengths_name] = layout.lengths.clamp(max=length)  # `x` may be a prefix
        return {**self.fixed, **made}


def room(traits: Traits) -> int:
    """How many tokens a cache is set up for."""
    return min(traits.limits.length or traits.limits.steady_length or _LARGEST_ROOM, _LARGEST_ROOM)


def _name(form: MaskForm | None) -> str | None:
    return form.name if form else None


def _laid_out(layout: Layout, length: int) -> Tensor | None:
    """Positions that restart in each document, that are shifted, or that are listed."""
    if layout.positions is not None:
        return layout.positions[:, :length]
    if layout.documents is not None:
        return (layout.documents[:, :, None] == layout.documents[:, None]).tril(-1).sum(-1)
    if layout.shift is not None:
        return layout.shift[:, None] + torch.arange(length, device=layout.shift.device)
    return None
