"""What a user says about a function, so that it can be checked as a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from .adapters.kernels import Kernel
from .adapters.protocol import KernelTraits
from .errors import DecoderCheckError

# The first is the usual one, which laws that are not about sizes use.
HEAD_SIZES = (64, 32, 128, 16, 24, 40, 48, 72, 80, 96, 112, 160, 192, 224, 256)
WIDTHS = (64, 128, 1024, 8, 31, 32, 33, 63, 65, 100, 127, 129, 255, 257, 513, 768, 1023, 1025, 2048, 4096, 4097, 8192)
MAX_SIZE = 2**16
MAX_POSITION = 2**24

Function = Callable[..., Any]


def attention_kernel(
    fn: Function,
    layout: str = "bhtd",
    *,
    head_sizes: Sequence[int] = HEAD_SIZES,
    length_multiple: int = 1,
    grouped: bool | None = None,
    short_queries: bool = True,
    views: bool = True,
) -> Kernel:
    """`fn(q, k, v)` is causal attention, scaled by 1/sqrt(d), in which the last query sees every key."""
    traits = KernelTraits(
        "attention",
        _sizes("head_sizes", head_sizes),
        length_multiple=_sizes("length_multiple", [length_multiple])[0],
        groups=grouped is not False,
        longest_past=None if short_queries else 0,
        views=views,
    )
    return _kernel(fn, traits, layout, must_group=bool(grouped))


def norm_kernel(fn: Function, kind: str = "layer", *, widths: Sequence[int] = WIDTHS, views: bool = True) -> Kernel:
    """`fn(x, weight, bias, eps)` is a `layer` or `rms` norm over the last axis. For `rms`, `bias` is None."""
    centres = _choice("kind", kind, "layer", "rms")
    return _kernel(fn, KernelTraits("norm", _sizes("widths", widths), views=views, centres=centres))


def add_norm_kernel(fn: Function, kind: str = "layer", *, widths: Sequence[int] = WIDTHS, views: bool = True) -> Kernel:
    """`fn(x, residual, weight, bias, eps)` returns the norm of `x + residual`, or that and the sum."""
    centres = _choice("kind", kind, "layer", "rms")
    return _kernel(fn, KernelTraits("add_norm", _sizes("widths", widths), views=views, centres=centres))


def rope_kernel(
    fn: Function,
    layout: str = "bhtd",
    *,
    base: float = 10_000.0,
    pairing: str = "halves",
    head_sizes: Sequence[int] = HEAD_SIZES,
    max_position: int = 2048,
    consecutive: bool = False,
    views: bool = True,
) -> Kernel:
    """`fn(x, positions)` turns each head's pairs of channels. `positions` is `[batch, length]`."""
    sizes = _sizes("head_sizes", head_sizes)
    if any(size % 2 for size in sizes) or not (isinstance(base, int | float) and 0 < base < float("inf")):
        raise DecoderCheckError(
            f"RoPE needs even head sizes and a positive base, and was given {list(sizes)} and {base!r}."
        )
    traits = KernelTraits(
        "rope",
        sizes,
        longest_past=_sizes("max_position", [max_position], MAX_POSITION)[0],
        views=views,
        base=base,
        consecutive=consecutive,
        adjacent=_choice("pairing", pairing, "adjacent", "halves"),
    )
    return _kernel(fn, traits, layout)


def _kernel(fn: Function, traits: KernelTraits, layout: str = "bthd", *, must_group: bool = False) -> Kernel:
    if not callable(fn):
        raise DecoderCheckError(f"A {type(fn).__name__} is not a kernel. Give a function.")
    if not isinstance(layout, str) or sorted(layout) != sorted("bthd"):
        raise DecoderCheckError(f"The layout is {layout!r}. Give the letters b, h, t and d in the axes' order.")
    return Kernel(fn, traits, layout, must_group)


def _sizes(name: str, sizes: Sequence[int], most: int = MAX_SIZE) -> tuple[int, ...]:
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not given or not all(type(size) is int and 1 <= size <= most for size in given):
        raise DecoderCheckError(
            f"{name} takes whole numbers from 1 to {most:,}, and was given {', '.join(map(repr, given))}."
        )
    return given


def _choice(name: str, given: str, true: str, false: str) -> bool:
    if given not in (true, false):
        raise DecoderCheckError(f"The {name} is {given!r}. Give {true!r} or {false!r}.")
    return given == true
