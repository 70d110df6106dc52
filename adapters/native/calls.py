"""Any batch and length, as the calls that a native decoder takes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import AdapterError, Unsupported
from ..protocol import Session
from .child import abi
from .engine import Engine, Instance
from .taps import Taps

NO_CALL = "The C interface has no call for it."


class NativeSession(Session):
    def __init__(self, engine: Engine, instance: Instance, batch: int, taps: Taps | None = None) -> None:
        if "dc_step" not in engine.functions:
            raise Unsupported("The decoder has no cache. Define dc_reset and dc_step.")
        self.engine, self.instance, self.taps, self.past = engine, instance, taps or Taps(), 0
        engine.reset(instance, engine.settings.batch.padded(batch))

    def step(self, chunk: Tensor, keep: Tensor | None = None) -> Tensor:
        if self.engine.current is not self.instance:
            raise AdapterError("A native decoder was called in the middle of a session, which ended it.")
        outputs = []
        for piece in chunk.split(self._pieces(chunk.shape[1]), 1):
            outputs.append(call(self.engine, self.instance, "dc_step", piece, self.past, self.taps))
            self.past += piece.shape[1]
        joined = torch.cat(outputs, 1)
        return joined if joined.shape[1] == chunk.shape[1] else joined[:, -1:]

    def _pieces(self, length: int) -> list[int]:
        """Pads would stay in the cache, so what does not fill a chunk goes in a token at a time."""
        steps, multiple = self.instance.info.steps, self.engine.settings.length.multiple
        is_single = steps == abi.ONE_TOKEN or (steps == abi.PREFILL_THEN_ONE and self.past > 0)
        first = 0 if is_single else length // multiple * multiple
        return [first] * (first > 0) + [1] * (length - first)

    def reorder(self, rows: Tensor) -> None:
        raise Unsupported(NO_CALL)

    def rewind(self, tokens: int) -> None:
        raise Unsupported(NO_CALL)


def whole_pass(engine: Engine, instance: Instance, x: Tensor, taps: Taps | None = None) -> Tensor:
    if "dc_forward" not in engine.functions:
        return NativeSession(engine, instance, len(x), taps).step(x)
    return call(engine, instance, "dc_forward", x, 0, taps or Taps())


def call(engine: Engine, instance: Instance, function: str, x: Tensor, past: int, taps: Taps) -> Tensor:
    """Padded with later tokens and other rows, which by the laws themselves must not matter."""
    (batch, length), settings, info = x.shape[:2], engine.settings, instance.info
    shape = settings.batch.padded(batch), settings.length.padded(length) if function == "dc_forward" else length
    feeds = taps.feeds(lambda whole: _padded(shape, whole[:, past : past + length]).to(info.dtype))
    output, readings = engine.run(instance, function, _padded(shape, x), past, taps.watched, feeds)
    taps.record(readings, info.dtype, (*shape, info.sizes.get("width", 0)))
    return output[:batch, :length]


def _padded(shape: tuple[int, int], x: Tensor) -> Tensor:
    return pad(x, [0, 0] * (x.ndim - 2) + [0, shape[1] - x.shape[1], 0, shape[0] - len(x)])
