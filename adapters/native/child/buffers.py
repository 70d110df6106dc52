"""Poisoned buffers between guard zones."""

from typing import NamedTuple

from . import poison
from .spaces import Harm, Host

_FRONT, _BACK = 2**10, 2**15


class _Buffer(NamedTuple):
    name: str
    space: Host
    size: int
    guard: bytes


class Buffers:
    def __init__(self, *, guarded: bool) -> None:
        """Guard zones would hide an overrun from a sanitizer, which sees stray reads too."""
        self._front, self._back = (_FRONT, _BACK) if guarded else (0, 0)
        self._live: dict[int, _Buffer] = {}

    def allocate(self, name: str, space: Host, size: int, *, is_output: bool = False) -> int:
        guard = poison.GUARD if is_output else poison.SPARE
        size += size % 2
        start = space.allocate(self._front + size + self._back)
        space.fill(start, self._front + size + self._back, guard)
        if is_output:
            space.fill(start + self._front, size, poison.UNWRITTEN)
        self._live[start + self._front] = _Buffer(name, space, size, guard)
        return start + self._front

    def release(self, address: int) -> None:
        if address not in self._live:
            raise Harm("released memory that was not allocated, or was released before")
        self._live[address].space.wait()
        self._check(address)
        self._live.pop(address).space.free(address - self._front)

    def release_all(self) -> None:
        for address in list(self._live):
            self.release(address)

    def check_all(self) -> None:
        for address in self._live:
            self._check(address)

    def _check(self, address: int) -> None:
        name, space, size, guard = self._live[address]
        if self._back:
            zones = space.read(address - self._front, self._front), space.read(address + size, self._back)
            if overrun := poison.overrun(name, *zones, guard):
                raise Harm(overrun)
