"""Keeping ranks in step, so that none waits for one that has raised or gone another way.

Before each collective and at the end of each call, every rank says where it stands. All see the same answers, and so
draw the same conclusion. A collective starts only once all of its ranks are there, which leaves the decoder's own
process groups usable after any exception.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from ..errors import AdapterError, Misbehaviour, describe
from ..probing import is_explicit
from .channel import Channel

Result = TypeVar("Result")


@dataclass(frozen=True)
class Failure:
    """An exception, as another rank raises it."""

    rank: int
    stage: int
    kind: type[Exception]
    message: str
    explicit: bool = False

    @classmethod
    def of(cls, error: BaseException, rank: int, stage: int) -> "Failure":
        if known := getattr(error, "failure", None):
            return replace(known, stage=stage)
        kind = next(each for each in type(error).__mro__ if _is_everywhere(each))
        is_ours = kind.__module__.startswith("decodercheck")
        text = str(error) if is_ours else describe(error).removeprefix(f"{kind.__name__}: ")
        explicit = isinstance(error, Exception) and is_explicit(error)
        kind = kind if issubclass(kind, Exception) else RuntimeError
        place = f"On rank {rank}: " if is_ours else f"on rank {rank}, "
        return cls(rank, stage, kind, place * bool(rank) + text, explicit)

    def error(self) -> Exception:
        error = self.kind(self.message)
        vars(error).update(failure=replace(self, rank=-1), is_explicit=self.explicit)
        return error


def _is_everywhere(kind: type) -> bool:
    """Whether any rank can make one from a message alone."""
    return kind.__module__ in ("builtins", "torch", AdapterError.__module__) and not issubclass(kind, UnicodeError)


class Collective(NamedTuple):
    group: str
    ranks: tuple[int, ...]
    what: str  # the operator, and all that its ranks must agree on
    sent: tuple[int, ...] = ()  # in an all-to-all, the bytes for each of its ranks
    received: tuple[int, ...] = ()

    def can_start(self, awaited: list["Collective | Transfer | None"]) -> bool:
        """Given what each of its ranks waits for."""
        there = [each for each in awaited if isinstance(each, Collective) and each[:3] == self[:3]]
        arriving = list(zip(*(each.sent for each in there), strict=False))
        return len(there) == len(self.ranks) and arriving == [each.received for each in there if each.received]


class Transfer(NamedTuple):
    """One end of a send and its receive."""

    route: tuple[str, int, int, int]  # the group, the tag, and the ranks that it is from and to
    size: str
    number: int = 0  # among those on its route

    @property
    def what(self) -> str:
        return f"a transfer of {self.size} from rank {self.route[2]} to rank {self.route[3]}"


class _Stand(NamedTuple):
    stage: int  # goes up as a call starts and as it ends
    awaits: Collective | Transfer | None  # None: it is at the end of the call
    offers: tuple[Transfer, ...]
    failure: Failure | None
    is_done: bool  # with its whole task


class _Abandoned(BaseException):
    """Unwinds a decoder that waits in vain, past its own `except Exception`."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Lockstep:
    def __init__(self, rank: int, connect: Callable[[], Channel]) -> None:
        self.rank, self._connect = rank, connect
        self.channel: Channel | None = None  # until then, this rank may be the only one that checks
        self.has_communicated = self._in_task = False
        self._stage = 0
        self._failure: Failure | None = None  # of the last call that had one
        self._offers: dict[Transfer, Callable[[], Any]] = {}
        self._counts: Counter[Hashable] = Counter()

    def task(self, run: Callable[[], Result], on_error: Callable[[], object] = lambda: None) -> Result:
        """What every rank runs. If one raises, all do."""
        self._stage, self._failure, self._in_task = 0, None, True
        try:
            return self._together(run, on_error, is_done=True)
        finally:
            self._in_task = False

    def call(self, run: Callable[[], Result]) -> Result:
        """One call of the decoder within a task. A probe may catch what it raises, and must do so on every rank."""
        if not self._in_task or self._stage % 2:
            return run()
        self._stage += 1
        try:
            return self._together(run, lambda: None, is_done=False)
        finally:
            self._stage += 1

    def _together(self, run: Callable[[], Result], on_error: Callable[[], object], *, is_done: bool) -> Result:
        own: BaseException | None = None
        try:
            result = run()
        except (Exception, SystemExit, _Abandoned) as error:
            own, self._failure = error, Failure.of(error, self.rank, self._stage)
            on_error()
        try:
            failure = self._wait(None, self._failure if own else None, is_done) if self.channel else None
        except AdapterError as lost:
            if own and self._failure and is_done and str(own) != str(lost):
                raise AdapterError(f"{self._failure.message} {lost}") from own
            raise
        finally:
            self._offers.clear()
            self._counts.clear()
        # Only rank 0 reports, so elsewhere the error that ends a task is worded as it is there.
        if own and (not failure or (failure.rank == self.rank and not (is_done and self.rank))):
            raise own
        if failure:
            raise failure.error() from None
        return result

    def offer(self, transfer: Transfer, start: Callable[[], Any]) -> Transfer:
        """It is started once the other end is offered too."""
        self._join()
        self._counts[transfer.route] += 1
        transfer = transfer._replace(number=self._counts[transfer.route])
        self._offers[transfer] = start
        return transfer

    def wait_for(self, wanted: Collective | Transfer) -> None:
        self._join()
        if isinstance(wanted, Transfer) and wanted not in self._offers:
            return
        earlier = self._failure if self._failure and self._failure.stage < self._stage else None
        if failure := self._wait(wanted, earlier, False):
            raise _Abandoned(replace(failure, rank=-1))

    def _join(self) -> None:
        if not self._in_task:
            raise AdapterError(
                "A collective was called on this rank alone. Give --against a single-process twin, and have the "
                "decoder that is checked communicate on short inputs too."
            )
        self.has_communicated = True
        self.channel = self.channel or self._connect()

    def _wait(self, awaits: Collective | Transfer | None, failure: Failure | None, is_done: bool) -> Failure | None:
        assert self.channel
        while True:
            own = _Stand(self._stage, awaits, tuple(self._offers), failure, is_done)
            stands: list[_Stand] = self.channel.exchange("standing", own)
            moved = self._start_transfers(stands)
            # A rank that is ahead only answers, until the others have caught up.
            behind = min((each.is_done, each.stage * (not each.is_done)) for each in stands)
            live = {
                at: each for at, each in enumerate(stands) if (each.is_done, each.stage * (not each.is_done)) == behind
            }
            if self.rank not in live:
                continue
            if not any(each.awaits for each in live.values()):
                return _first([each.failure for each in live.values()])
            ready = [at for at, each in live.items() if _is_ready(each.awaits, live, moved)]
            if self.rank in ready:
                return None
            if awaits and not ready:
                raised = [each.failure for each in stands if each.failure and _explains(each, self._stage)]
                return _first(raised) or Failure(-1, self._stage, Misbehaviour, _deadlock(stands))

    def _start_transfers(self, stands: list[_Stand]) -> set[Transfer]:
        ends = Counter((each.stage, offer) for each in stands for offer in each.offers)
        moved = sorted(offer for (_, offer), count in ends.items() if count == 2)
        for work in [self._offers.pop(offer)() for offer in moved if offer in self._offers]:
            work.wait()
        return set(moved)


def _is_ready(awaits: Collective | Transfer | None, live: dict[int, _Stand], moved: set[Transfer]) -> bool:
    if isinstance(awaits, Collective):
        return awaits.can_start([live[rank].awaits for rank in awaits.ranks if rank in live])
    return awaits in moved


def _explains(stand: _Stand, stage: int) -> bool:
    """Whether this rank's exception is why it will not come."""
    return stand.is_done or (stand.failure is not None and stand.failure.stage == stage)


def _first(failures: list[Failure | None] | list[Failure]) -> Failure | None:
    """The earliest, and one that a rank raised itself before one that it was told of."""
    return min(filter(None, failures), key=lambda each: (each.stage, each.rank < 0), default=None)


def _doing(awaits: Collective | Transfer | None) -> str:
    if isinstance(awaits, Collective) and awaits.sent:
        return f"waits for {awaits.what}, to send {list(awaits.sent)} bytes and receive {list(awaits.received)}"
    return f"waits for {awaits.what}" if awaits else "has returned"


def _deadlock(stands: list[_Stand]) -> str:
    doings = (_doing(each.awaits) for each in stands)
    return "the ranks would hang: " + ", and ".join(f"rank {rank} {doing}" for rank, doing in enumerate(doings))
