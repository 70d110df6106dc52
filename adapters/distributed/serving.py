"""What every rank does with a request of rank 0's."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from ..protocol import Adapter
from ..randomness import reseed
from .calling import CALLER, Caller
from .channel import Channel
from .shards import checksum

# Whose result comes back: nobody's, rank 0's, the judged rank's, that too with a note of who differs, or all ranks'.
Wanted = Literal["keep", "first", "value", "output", "every"]


class Request(NamedTuple):
    handle: int
    method: str | Callable[..., Any]  # of the object with that handle, or a function of it
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    wanted: Wanted
    judged: int
    seed: int
    copied: list[int]  # handles that rank 0 has made a fresh copy of since its last request
    dropped: list[int]


class Kept(NamedTuple):
    handle: int
    here: Any


class Server:
    def __init__(self, caller: Caller, channel: Channel, adapter: Adapter) -> None:
        self.caller, self.channel = caller, channel
        self.judged = 0  # the rank whose results are returned
        self.outputs: list[int] = [0] * channel.size  # a running checksum of each rank's
        self.dropped: list[int] = []
        self._kept: dict[int, Any] = {0: adapter}
        self._handles = 0
        self._copied: list[int] = []

    def fresh(self, handle: int) -> Kept:
        """On rank 0. Every case starts so, and the others need not know until the next request."""
        kept = self._keep(self._kept[handle].fresh())
        self._copied.append(handle)
        return kept

    def ask(self, wanted: Wanted, handle: int, method: str | Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """On rank 0."""
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        seed = checksum(torch.get_rng_state())  # the same draws on every rank
        request = Request(handle, method, args, keywords, wanted, self.judged, seed, self._copied, dropped)
        self._copied = []
        self.channel.exchange("next", request)
        return self.answer(request)

    def answer(self, request: Request) -> Any:
        for handle in request.copied if self.channel.rank else ():
            self._keep(self._kept[handle].fresh())
        for handle in request.dropped:
            del self._kept[handle]
        held, method = self._kept[request.handle], request.method
        function = getattr(held, method) if isinstance(method, str) else partial(method, held)
        rank, wanted = self.channel.rank, request.wanted
        is_sent = rank and (wanted == "every" or (wanted in ("value", "output") and rank == request.judged))

        def run() -> tuple[Any, tuple[int, bytes]]:
            """All that may raise on one rank alone."""
            reseed(request.seed)
            result = function(*request.arguments, **request.keywords)
            return result, (checksum(result) if wanted == "output" else 0, pickle.dumps(result) if is_sent else b"")

        result, answer = run_task(self.caller, run)
        if wanted in ("keep", "first"):
            return self._keep(result) if wanted == "keep" else result
        answers = self.channel.exchange("answer", answer)
        self.outputs = [hash((before, each)) for before, (each, _) in zip(self.outputs, answers, strict=True)]
        results = [pickle.loads(sent) if sent and not rank else result for _, sent in answers]
        return results if wanted == "every" else results[request.judged]

    def _keep(self, result: Any) -> Kept:
        self._handles += 1
        self._kept[self._handles] = result
        return Kept(self._handles, result)


def run_task(caller: Caller, run: Callable[[], Any], on_error: Callable[[], object] = lambda: None) -> Any:
    token = CALLER.set(caller)
    try:
        return caller.lockstep.task(run, on_error)
    finally:
        CALLER.reset(token)
