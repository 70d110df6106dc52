"""Messages between ranks, on a gloo group of our own that the decoder never sees."""

import os
import pickle
import time
from datetime import timedelta
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..errors import AdapterError

c10d: Any = torch.distributed  # whose stores have no public types
_FRAME, _HEADER = 1024, 8  # bytes; most messages fit in one frame
_UNLIMITED = timedelta(days=30)  # a rank waits for as long as rank 0 judges. One that dies closes its sockets.
_VARIABLE = "DECODERCHECK_RANK_TIMEOUT"


def patience() -> int:
    """The seconds for which a rank waits for one that should be at the same place."""
    given = os.environ.get(_VARIABLE, "600")
    if not given.isdecimal() or not 0 < int(given) <= _UNLIMITED.total_seconds():
        raise AdapterError(f"{_VARIABLE} is {given!r}. Give a whole number of seconds, from 1 to 30 days' worth.")
    return int(given)


class Channel:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self._lost = "A rank has stopped. Its own output may say why."
        self._group: Any = c10d.ProcessGroupGloo(c10d.PrefixStore("channel", store), rank, size, _UNLIMITED)

    def exchange(self, about: str, message: object = None, *, is_idle: bool = False) -> list[Any]:
        """Every rank's message, once each has given one. A rank that was interrupted speaks of something else."""
        if self.is_closed:
            raise AdapterError(self._lost)
        timeout, start = _UNLIMITED if is_idle else timedelta(seconds=patience()), time.monotonic()
        try:
            with _disable_current_modes():  # the decoder may be being traced
                said = self._exchange((about, message), timeout)
            if all(each == about for each, _ in said):
                return [each for _, each in said]
        except RuntimeError:
            if time.monotonic() - start >= timeout.total_seconds():
                self._lost = f"A rank has not answered for {patience()} s. If it is only slow, raise {_VARIABLE}."
        except BaseException:
            self.close()
            raise
        self.close()
        raise AdapterError(self._lost)

    def _exchange(self, message: object, timeout: timedelta) -> list[Any]:
        body = pickle.dumps(message)
        whole = bytearray((len(body).to_bytes(_HEADER, "little") + body).ljust(_FRAME, b"\0"))
        others = [rank for rank in range(self.size) if rank != self.rank]
        heads = self._swap(whole[:_FRAME], dict.fromkeys(others, _FRAME), timeout)
        sizes = {rank: int.from_bytes(head[:_HEADER], "little") + _HEADER - _FRAME for rank, head in heads.items()}
        tails = self._swap(whole[_FRAME:], sizes, timeout)
        return [
            pickle.loads(heads[rank][_HEADER:] + tails[rank]) if rank in heads else message for rank in range(self.size)
        ]

    def _swap(self, ours: bytearray, sizes: dict[int, int], timeout: timedelta) -> dict[int, bytearray]:
        theirs = {rank: bytearray(max(size, 0)) for rank, size in sizes.items()}
        moves = [(self._group.recv, each, rank) for rank, each in theirs.items()]
        moves += [(self._group.send, ours, rank) for rank in theirs]
        for work in [move([torch.frombuffer(data, dtype=torch.uint8)], rank, 0) for move, data, rank in moves if data]:
            work.wait(timeout)
        return theirs

    @property
    def is_closed(self) -> bool:
        return self._group is None

    def close(self) -> None:
        """Any rank that waits for this one then gets an error."""
        self._group = None


def all_arrive(store: Any, size: int, seconds: float) -> bool:
    """A roll call, with the same answer for all who are in it at one time."""
    if store.add("present", 1) == size:
        store.set("complete", "yes")
    end = time.monotonic() + seconds
    while not store.check(["complete"]):
        if time.monotonic() > end:
            return store.add("present", -1) == size - 1
        time.sleep(0.01)
    return True
