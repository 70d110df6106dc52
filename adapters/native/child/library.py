"""A loaded library and its one live decoder. The public methods are the requests that the parent may send."""

import ctypes
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from typing import Any

from . import abi
from .buffers import Buffers
from .spaces import Cuda, Harm, Host

Point = tuple[int, str, int]  # layer, part, side
Reading = tuple[Point, bytes, bytes | None]
TapTime = tuple[float, str, int]  # when, part, side
Shape = tuple[int, int, int]
Feed = tuple[bytes, bytes, bytes]  # the values, and two terms that add up to them


class Declined(Exception):
    """The library returned an error."""


class Library:
    def __init__(self) -> None:
        self._spaces = {abi.HOST: Host()}
        self._decoder: int | None = None
        self._weights: dict[int, Mapping[str, bytes]] = {}
        self._trouble: Exception | None = None
        self._watched: Collection[Point] | None = ()
        self._feeds: dict[Point, list[BytesIO] | None] = {}
        self._readings: list[Reading] = []
        self._tap_times: list[TapTime] | None = None

    def open(self, path: str, gpu: int, uses_gpu: bool, guarded: bool) -> tuple[int | None, list[str]]:
        """The header's version, and the functions that are there."""
        self._gpu, self._buffers = gpu, Buffers(guarded=guarded)
        if uses_gpu:
            self._space(abi.CUDA)
        try:
            self._library = ctypes.CDLL(path, os.RTLD_NOW)
        except OSError as error:
            raise Declined(str(error).replace(f"{path}: ", "")) from None
        found = [name for name in abi.SIGNATURES if hasattr(self._library, name)]
        for name in found:
            function = getattr(self._library, name)
            function.restype, *function.argtypes = abi.SIGNATURES[name]
        return self._library.dc_version() if "dc_version" in found else None, found

    def architecture(self, gpu: int) -> str:
        return Cuda(gpu).architecture()

    def create(self, dtype: int, argument: str, taps: bool) -> dict[str, Any]:
        kinds: dict[Any, Any] = {abi.Allocate: self._allocate, abi.Release: self._release, abi.Tap: self._tap}
        callbacks = [kind(self._from_c(method)) for kind, method in kinds.items()]
        if not taps:  # it is to be timed, and a call into Python would count as its own
            callbacks[-1] = ctypes.cast(ctypes.CDLL(None).abs, abi.Tap)
            self._at_rest = {memory: space.start_counting() for memory, space in self._spaces.items()}
        self._context = abi.Context(os.fsencode(argument), dtype, *callbacks)
        self._decoder = self._library.dc_create(self._context)
        self._settle(0 if self._decoder else -1)
        self._info = abi.Info()
        self._library.dc_describe(self._decoder, self._info)
        return {field[0]: getattr(self._info, field[0]) for field in self._info._fields_}

    def destroy(self) -> None:
        if self._decoder:
            self._library.dc_destroy(self._decoder)
        self._decoder = None
        self._settle(0)
        self._buffers.release_all()

    def keep(self, key: int, weights: Mapping[str, bytes]) -> None:
        """So that each case can load them without their being sent again."""
        self._weights[key] = weights

    def load(self, weights: int | Mapping[str, bytes]) -> None:
        for name, values in (self._weights[weights] if isinstance(weights, int) else weights).items():
            if self._library.dc_load(self._decoder, name.encode(), values, len(values) // 4):
                raise Declined(f"{name}: {self._last_error()}")
        self._settle(0)

    def reset(self, batch: int) -> None:
        self._settle(self._library.dc_reset(self._decoder, batch))

    def run(
        self,
        function: str,
        content: bytes,
        shapes: tuple[Shape, Shape],
        output_size: int,
        watched: Collection[Point] | None,
        feeds: Mapping[Point, Feed | None],
    ) -> tuple[bytes, list[Reading]]:
        """With `watched` None, every tap is read. A feed of None is zeros."""
        space = self._space(self._info.memory)
        with self._tensors(content, shapes, output_size) as (source, result):
            self._watched, self._readings = watched, []
            self._feeds = {point: feed and list(map(BytesIO, feed)) for point, feed in feeds.items()}
            code = getattr(self._library, function)(self._decoder, source, result)
            self._watched, self._feeds = (), {}
            self._settle(code)
            if space.read(source.data, len(content)) != content:
                raise Harm("changed its input")
            return space.read(result.data, output_size), self._readings

    def time(
        self, function: str, content: bytes, shapes: tuple[Shape, Shape], output_size: int
    ) -> tuple[float, list[TapTime]]:
        with self._tensors(content, shapes, output_size) as tensors:
            call, times = getattr(self._library, function), list[TapTime]()
            self._tap_times, start = times, self._now()
            code = call(self._decoder, *tensors)
            seconds, self._tap_times = self._now() - start, None
            self._settle(code)
        return seconds, times

    def peak_bytes(self) -> int | None:
        memory = abi.CUDA if abi.CUDA in self._at_rest else abi.HOST
        return max(self._spaces[memory].peak() - self._at_rest[memory], 0) or None

    @contextmanager
    def _tensors(self, content: bytes, shapes: tuple[Shape, Shape], output_size: int) -> Iterator[list[abi.Tensor]]:
        space = self._space(self._info.memory)
        source = self._buffers.allocate("its input", space, len(content))
        result = self._buffers.allocate("its output", space, output_size, is_output=True)
        space.write(source, content)
        yield [abi.Tensor(source, *shapes[0]), abi.Tensor(result, *shapes[1])]
        self._buffers.release(source)
        self._buffers.release(result)

    def _now(self) -> float:
        for space in self._spaces.values():
            space.wait()
        return time.perf_counter()

    def _settle(self, code: int) -> None:
        """What must be looked at after any call."""
        if self._trouble:
            raise self._trouble
        for space in self._spaces.values():
            space.wait()
        self._buffers.check_all()
        if code:
            raise Declined(self._last_error())

    def _last_error(self) -> str:
        return (self._library.dc_last_error() or b"dc_last_error gives no reason").decode(errors="replace")

    def _space(self, memory: int) -> Host:
        if memory == abi.CUDA and memory not in self._spaces:
            gpu = Cuda(self._gpu)
            gpu.make_current()
            self._spaces[memory] = gpu
        if memory not in self._spaces:
            raise Harm(f"named the memory {memory}, which is neither DC_HOST nor DC_CUDA")
        return self._spaces[memory]

    def _from_c(self, callback: Callable[..., int | None]) -> Callable[..., int | None]:
        """An exception cannot pass through C, so it waits until the call is over."""

        def run(*args: Any) -> int | None:
            try:
                return callback(*args)
            except (Harm, MemoryError) as error:
                self._trouble = self._trouble or error
                return None

        return run

    def _allocate(self, name: bytes | None, size: int, memory: int) -> int:
        label = f"the buffer {(name or b'').decode(errors='replace')!r}"
        return self._buffers.allocate(label, self._space(memory), size)

    def _release(self, address: int | None) -> None:
        if address:
            self._buffers.release(address)

    def _tap(self, layer: int, part: bytes | None, side: int, values: int, addend: int | None, count: int) -> None:
        name = (part or b"").decode(errors="replace")
        if self._tap_times is not None:
            self._tap_times.append((self._now(), name, side))
            return
        point = (-1 if name == "final_norm" else layer, name, side)
        if self._watched is not None and point not in self._watched and point not in self._feeds:
            return
        if not values:
            raise Harm(f"tapped {name} with NULL")
        space, size = self._space(self._info.memory), count * abi.ITEM_SIZES[self._info.dtype]
        space.wait()
        if point in self._feeds:
            feed = self._feeds[point]
            whole, first, second = [each.read(size) for each in feed] if feed else [bytes(size)] * 3
            space.write(values, first if addend else whole)
            if addend:
                space.write(addend, second)
        self._readings.append((point, space.read(values, size), space.read(addend, size) if addend else None))
