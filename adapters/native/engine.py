"""The library's calls, in tensors. After a crash or a hang, the next call starts another process."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import AdapterError, Misbehaviour
from ..timing import Stopwatch
from ..unwritten import unwritten
from .child import abi
from .child.library import Feed, Point, Reading, TapTime
from .info import Info
from .process import EnvironmentFailure, Hang, Launcher, Process
from .settings import NativeSettings

_REQUIRED = ("dc_create", "dc_describe", "dc_destroy", "dc_last_error")
_SETUP_SECONDS, _CALL_SECONDS = 120, 10
_SECONDS_AFTER_A_HANG = {abi.HOST: 0.3, abi.CUDA: 2.0}
_SLOWDOWN = 100  # over the best pace so far
_SLOWEST_MULTIPLICATION = 1e-7
_SANITIZER_SLOWDOWN = 6


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def from_bytes(content: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)


def _for_loading(tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    return {name: as_bytes(each.float()) for name, each in tensors.items()}


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Tensor]
    key: int = field(default_factory=count().__next__)


@dataclass(eq=False)
class Instance:
    """A decoder that is created when it is first called, and again if another has taken its place."""

    info: Info
    weights: Weights | None
    stopwatch: Stopwatch | None = None  # with one, calls are timed and give empty outputs
    marks: list[TapTime] | None = None  # of a timed instance; without them, its taps cost nothing


class Engine:
    def __init__(self, name: str, library: Path, settings: NativeSettings, launcher: Launcher, gpu: int | None) -> None:
        self.name, self.settings, self.gpu = name, settings, gpu
        self._library, self._launcher, self._folder = library, launcher, Path.cwd()
        self._process: Process | None = None
        self.current: Instance | None = None
        self._kept: set[int] = set()
        self._pace: float | None = None  # the fewest seconds that a unit of work has taken
        self._has_hung = False
        self._failure: EnvironmentFailure | None = None  # permanent, or a caller that only probes would hide it
        self._infos: dict[torch.dtype, Info] = {}

    @cached_property
    def functions(self) -> list[str]:
        version, found = self._start()
        if version is None:
            raise AdapterError(f'{self.name} has no dc_version. Add #include "decodercheck.h", which defines it.')
        if version != abi.VERSION:
            remedy = "Upgrade decodercheck" if version > abi.VERSION else "Build it again"
            raise AdapterError(
                f"{self.name} was built with version {version} of decodercheck.h, and this is {abi.VERSION}. {remedy}."
            )
        cached = {"dc_reset", "dc_step"}
        needed = [*_REQUIRED, *(sorted(cached) if cached.intersection(found) else ["dc_forward"])]
        if missing := [name for name in needed if name not in found]:
            raise AdapterError(
                f"{self.name} does not define {', '.join(missing)}. Define each exactly as decodercheck.h declares it."
            )
        return found

    def _start(self) -> tuple[int | None, list[str]]:
        if self._failure:
            raise EnvironmentFailure(*self._failure.args)
        self._process, self.current, self._kept = Process(self._launcher, self._folder), None, set()
        arguments = str(self._library), self.gpu or 0, self.gpu is not None, not self._launcher.sanitizes
        return self._ask("loading the library", _SETUP_SECONDS, "open", *arguments)

    def stop(self) -> None:
        self.current = None
        if self._process:
            self._process.kill()

    def _ask(self, doing: str, seconds: float, *request: object) -> Any:
        assert self._process
        try:
            return self._process.ask(doing, seconds, *request)
        except BaseException as error:
            self._has_hung |= isinstance(error, Hang)
            self._failure = error if isinstance(error, EnvironmentFailure) else self._failure
            self.current = None
            raise

    def _set_up(self, doing: str, *request: object) -> Any:
        return self._ask(doing, self.settings.timeout or _SETUP_SECONDS, *request)

    def _create(self, dtype: torch.dtype, *, taps: bool = True) -> Info:
        if not (self._process and self._process.is_alive):
            self._start()
        self.current = None
        self._set_up("dc_destroy", "destroy")
        code = abi.DTYPES.index(str(dtype).removeprefix("torch."))
        return Info.of(self._set_up("dc_create", "create", code, self.settings.argument, taps), asked=dtype)

    def describe(self, dtype: torch.dtype) -> Info:
        """What the decoder says of itself when it is asked for this dtype."""
        if dtype not in self._infos:
            self._infos[dtype] = self._create(dtype)
        return self._infos[dtype]

    def use(self, instance: Instance) -> None:
        if self.current is instance:
            return
        self._create(instance.info.asked, taps=instance.stopwatch is None or instance.marks is not None)
        if weights := instance.weights:
            if weights.key not in self._kept:
                self._set_up("dc_load", "keep", weights.key, _for_loading(weights.tensors))
                self._kept.add(weights.key)
            self._set_up("dc_load", "load", weights.key)
        self.current = instance

    def load(self, instance: Instance, tensors: Mapping[str, Tensor]) -> None:
        self.use(instance)
        self._set_up("dc_load", "load", _for_loading(tensors))

    def reset(self, instance: Instance, batch: int) -> None:
        self.use(instance)
        self._ask(f"dc_reset for a batch of {batch}", self._patience(instance.info, 1), "reset", batch)

    def run(
        self,
        instance: Instance,
        function: str,
        x: Tensor,
        past: int,
        watched: Collection[Point] | None,
        feeds: Mapping[Point, Feed | None],
    ) -> tuple[Tensor, list[Reading]]:
        self.use(instance)
        info, (batch, length) = instance.info, x.shape[:2]
        content = as_bytes(x.to(torch.int32 if info.vocab else info.dtype))
        shapes = (batch, length, 1 if info.vocab else x.shape[2]), info.output_shape(batch, length)
        size = torch.Size(shapes[1]).numel() * info.output_dtype.itemsize
        doing = f"{function} on {list(x.shape)}" + f" at position {past}" * (past > 0)
        work, start = batch * length * (1 + (past + length) / 128), time.monotonic()
        if instance.stopwatch:
            seconds, marks = self._ask(doing, self._patience(info, work), "time", function, content, shapes, size)
            instance.stopwatch.add(seconds)
            if instance.marks is not None:
                instance.marks += marks
            return torch.empty(*shapes[1][:2], 0), []
        answer = self._ask(doing, self._patience(info, work), "run", function, content, shapes, size, watched, feeds)
        pace = (time.monotonic() - start) / work
        self._pace = min(self._pace or pace, pace)
        output = from_bytes(answer[0], info.output_dtype).view(shapes[1])
        if missing := unwritten(output):
            raise Misbehaviour(f"{doing} {missing}")
        return output, answer[1]

    def peak_bytes(self) -> int | None:
        """Since the decoder was created, or since this was last asked."""
        return self._set_up("measuring its memory", "peak_bytes")

    def _patience(self, info: Info, work: float) -> float:
        """Generous until the first hang. The verdict is settled then, and every other law may hang too."""
        if self.settings.timeout and not self._has_hung:
            return self.settings.timeout
        least = _SECONDS_AFTER_A_HANG[info.memory] if self._has_hung else _CALL_SECONDS
        least *= _SANITIZER_SLOWDOWN if self._launcher.sanitizes else 1
        pace = _SLOWDOWN * self._pace if self._pace else _SLOWEST_MULTIPLICATION * info.weights
        return min(least + pace * work, self.settings.timeout or float("inf"))
