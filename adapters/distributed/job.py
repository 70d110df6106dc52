"""One check by the ranks of a job: how they meet, load the decoder, and part."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import AdapterError
from ..probing import raised_by
from ..protocol import Adapter
from ..torch_module import ModuleAdapter, probes
from .adapter import ShardedAdapter
from .calling import Caller
from .channel import Channel, all_arrive, c10d, patience
from .collectives import guarded
from .lockstep import Lockstep
from .serving import Kept, Request, Server, run_task
from .shards import widen_vocabulary

Load = Callable[[], Adapter]
_SHARD = 64  # tokens
_IF_THEY_MAY = 30  # seconds to wait for ranks that need not come


class Outcome(NamedTuple):
    """Rank 0's last word."""

    value: Any


class Served(BaseException):
    """Takes a rank other than 0 out of the check that it entered, with rank 0's outcome."""

    def __init__(self, outcome: Any) -> None:
        self.outcome = outcome


class Job:
    _meetings = 0

    def __init__(self, topic: str, *, sends_target: bool = False) -> None:
        """Only ranks that name the same topic meet."""
        self._topic, self._sends_target = topic, sends_target
        if dist.is_initialized():
            self._store, self.rank, self.size = (
                c10d.distributed_c10d._get_default_store(),
                dist.get_rank(),
                dist.get_world_size(),
            )
        else:
            self._store, self.rank, self.size = _rendezvous()
        self._caller = Caller(Lockstep(self.rank, self.require_all), self.size)
        self._guard = ExitStack()
        self._server: Server | None = None
        self._subject: Adapter | None = None
        self._has_spare_group = False  # started here, for a decoder that turned out not to need it
        self.judged = [0]

    @property
    def channel(self) -> Channel | None:
        """None while this rank may be checking a decoder of its own."""
        return self._caller.lockstep.channel

    @property
    def is_serving(self) -> bool:
        """Whether other ranks wait for this one's calls."""
        return self._subject is not None

    @contextmanager
    def active(self) -> Iterator[None]:
        token = JOB.set(self)
        try:
            with self._guard:
                yield
        finally:
            JOB.reset(token)
            if self.channel:
                self.channel.close()
            if self._has_spare_group and dist.is_initialized():
                dist.destroy_process_group()  # the script may go on to start its own

    def meet(self, seconds: float = _IF_THEY_MAY) -> Channel | None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        store = c10d.PrefixStore(f"decodercheck/{attempt}/{Job._meetings}/{self._topic}", self._store)
        if not self.channel and all_arrive(store, self.size, seconds):
            Job._meetings += 1
            self._caller.lockstep.channel = Channel(store, self.rank, self.size)
        return self.channel

    def require_all(self) -> Channel:
        if channel := self.meet(patience()):
            return channel
        raise AdapterError(f"Not all of the {self.size} ranks came. Run the same check on every rank.")

    def subject(self, load: Load) -> Adapter:
        """On rank 0, or on a rank that turns out to be alone. Any other serves rank 0, and raises `Served`."""
        if self._subject:
            return self._subject
        if self._sends_target:
            self.require_all().exchange("next", load)
        adapter = self._load(load)
        if not self._server:
            return adapter
        if self.rank:
            raise Served(self.serve())
        self._subject = ShardedAdapter(self._server, Kept(0, adapter), self._notes())
        return self._subject

    def serve(self) -> Any:
        """Until rank 0 gives its outcome."""
        channel = self.require_all()
        while not isinstance(message := channel.exchange("next", is_idle=True)[0], Outcome):
            try:
                if isinstance(message, Request) and self._server:
                    self._server.answer(message)
                elif message:
                    self._load(message)
            except (Exception, SystemExit):
                if channel.is_closed:  # or else rank 0 has raised it too
                    raise
        return message.value

    def finish(self, value: Any) -> None:
        """The outcome stands if a rank has gone by now: a pass has had its roll call, in `judge_another`."""
        with suppress(AdapterError):
            self.require_all().exchange("next", Outcome(value))

    def judge_another(self) -> bool:
        """Turns to a rank whose outputs have differed from those of all that were judged, if there is one."""
        if not self._server:
            return False
        self._server.channel.exchange("next")  # a rank that was lost must not leave a pass
        seen = {self._server.outputs[rank] for rank in self.judged}
        if unseen := [rank for rank, each in enumerate(self._server.outputs) if each not in seen]:
            self._server.judged = unseen[0]
            self.judged.append(unseen[0])
        return bool(unseen)

    @property
    def outputs_differ(self) -> bool:
        return self._server is not None and len(set(self._server.outputs)) > 1

    def _load(self, load: Load) -> Adapter:
        self._guard.enter_context(guarded(self._caller.lockstep))
        if starts_group := not dist.is_initialized() and self.meet():
            _start_group(starts_group)
        try:
            adapter: Adapter = run_task(self._caller, partial(self._probed, load), on_error=self.meet)
        except AdapterError as error:
            if not (starts_group and "process group twice" in str(error)):
                raise
            dist.destroy_process_group()  # the factory starts its own, whether or not there is one
            adapter, starts_group = run_task(self._caller, partial(self._probed, load)), None
        if starts_group:
            self._has_spare_group = not any(starts_group.exchange("spare", self._caller.lockstep.has_communicated))
        if (channel := self.channel) and (self.size > 1 or self._caller.lockstep.has_communicated):
            run_task(self._caller, partial(widen_vocabulary, adapter, channel))
            ways = channel.exchange("calling", _way_of_calling(adapter))
            if odd := next((rank for rank, each in enumerate(ways) if each != ways[0]), None):
                part = next(name for name in ways[0] if ways[0][name] != ways[odd][name])
                raise AdapterError(
                    f"The ranks' decoders differ in their {part}: {ways[0][part]} on rank 0, and {ways[odd][part]} on "
                    f"rank {odd}. Have every rank take the whole batch and return the whole output."
                )
            self._server = Server(self._caller, channel, adapter)
        return adapter

    def _probed(self, load: Load) -> Adapter:
        """Some decoders share out only inputs that are long enough, or that divide evenly, as no probe's does."""
        adapter = load()
        if isinstance(adapter, ModuleAdapter) and not adapter.traits.by_prefixes:
            longest = adapter.longest(_SHARD * self.size)
            raised_by(partial(probes.run, adapter, 1, longest - longest % (2 * self.size) or longest))
        return adapter

    def _notes(self) -> list[str]:
        backend = f", with the backend {dist.get_backend()}" if dist.is_initialized() else ""
        notes = [f"It runs on {self.size} rank{'s' * (self.size > 1)}{backend}."]
        if self.size > 1 and not self._caller.lockstep.has_communicated:
            notes.append("Its ranks were not seen to communicate, so it is not sharded, or lacks every collective.")
        if self._caller.added:
            notes.append("It refuses lengths that do not fill whole shards, so tokens are added at the end of those.")
        return notes


JOB: ContextVar[Job | None] = ContextVar("job", default=None)


def alone(load: Load) -> Adapter:
    """Outside a `Job` nothing keeps the ranks in step, so a decoder that needs them would hang or be misjudged."""

    def refuse() -> Channel:
        raise AdapterError(
            "The decoder communicates with other ranks, which only check and replay keep in step. "
            "In a test, call decodercheck.check on every rank."
        )

    lockstep = Lockstep(0, refuse)
    try:
        with guarded(lockstep):
            return lockstep.task(load)
    finally:
        if lockstep.has_communicated:  # a probe may have caught the refusal
            refuse()


@cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(c10d.rendezvous("env://"))


def _start_group(channel: Channel) -> None:
    """It outlives the check of a decoder that uses it, since a factory that would have started one now has not."""
    has_gpus = dist.is_nccl_available() and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend, store = "cpu:gloo,cuda:nccl" if has_gpus else "gloo", c10d.PrefixStore("group", channel.store)
    dist.init_process_group(backend, store=store, rank=channel.rank, world_size=channel.size)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _way_of_calling(adapter: Adapter) -> dict[str, object]:
    traits = adapter.traits
    return {"vocabulary": traits.vocab, "dtype": traits.dtype, "calls": traits.convention, "limits": traits.limits}
