"""Calls of a decoder that do not return: they exit, hang, or lose their connection."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from inspect import isfunction
from typing import Any, ClassVar, NamedTuple, NoReturn

from .errors import AdapterError, SubjectExit, describe, get_source_location, is_outage

_POLL_SECONDS = 0.25
_CALL_METHODS = (
    *("forward", "forward_with_grad", "session", "generate", "observe", "hidden_states", "run_site", "run_kernel"),
    *("step", "reorder", "rewind", "join", "draw", "record_scores", "generate_until_stop"),
)


class Call(NamedTuple):
    description: str
    subject: str | None  # None: the callee is not under test, so its failure is no verdict
    timeout: float


class CallTimeout(BaseException):
    """Not an `Exception`, so that no probe mistakes it for a missing feature and waits for the next one."""


@dataclass
class Monitor:
    timeout: float
    subject: str | None
    activity: str  # completes a call's description, such as ", in causal.future,"
    calls: list[tuple[Call, bool]] = field(default_factory=list)  # outermost first, and whether each has a name
    event_count: int = 0
    expired_event: int | None = None
    first_exit: tuple[Call, str] | None = None
    hang: tuple[Call, str] | None = None
    listener: ClassVar[Callable[[Call | None, int], None] | None] = None  # for a supervising process

    @property
    def current_call(self) -> Call | None:
        """The outermost one that has a name."""
        return max(self.calls, key=lambda entry: entry[1])[0] if self.calls else None

    def record_event(self) -> None:
        self.event_count += 1
        if Monitor.listener:
            Monitor.listener(self.current_call, self.event_count)


_monitor: ContextVar[Monitor | None] = ContextVar("monitor", default=None)
_is_oracle: ContextVar[bool] = ContextVar("is_oracle", default=False)


@contextmanager
def calling_oracle() -> Iterator[None]:
    """The calls made inside are of the decoder that the subject is compared with."""
    token = _is_oracle.set(True)
    try:
        yield
    finally:
        _is_oracle.reset(token)


@contextmanager
def monitor_calls(monitor: Monitor) -> Iterator[None]:
    """Raise `CallTimeout` in a guarded call that outlasts `monitor.timeout`, and `SystemExit` for `os._exit`."""
    thread, process_id, exit_process = threading.current_thread(), os.getpid(), os._exit

    def raise_if_expired(*_: object) -> None:
        if monitor.expired_event == monitor.event_count:
            raise CallTimeout

    def intercept_exit(status: int) -> NoReturn:
        if os.getpid() == process_id and _monitor.get():
            raise SystemExit(status)
        exit_process(status)

    def interrupt_call() -> None:
        assert thread.ident is not None
        if uses_signal:  # which also ends a sleep or a wait for a lock
            signal.pthread_kill(thread.ident, signal.SIGVTALRM)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(CallTimeout))

    with ExitStack() as cleanup:
        cleanup.callback(_monitor.reset, _monitor.set(monitor))
        if uses_signal := thread is threading.main_thread() and hasattr(signal, "pthread_kill"):
            cleanup.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, raise_if_expired))
            cleanup.callback(setattr, os, "_exit", exit_process)
            os._exit = intercept_exit
        finished = threading.Event()
        watchdog = threading.Thread(target=_run_watchdog, args=[monitor, finished, interrupt_call], daemon=True)
        watchdog.start()
        cleanup.callback(watchdog.join)
        cleanup.callback(finished.set)
        yield


def _run_watchdog(monitor: Monitor, finished: threading.Event, interrupt_call: Callable[[], None]) -> None:
    """Counts polls instead of reading a clock, so that a suspended process does not time out."""
    last_progress, elapsed = None, 0.0
    while not finished.wait(_POLL_SECONDS):
        progress = monitor.event_count, len(sys.modules)  # a first call may spend seconds on lazy imports
        elapsed = elapsed + _POLL_SECONDS if monitor.calls and progress == last_progress else 0.0
        last_progress = progress
        if elapsed >= monitor.timeout:
            monitor.expired_event, elapsed = progress[0], 0.0
            interrupt_call()


@contextmanager
def guard_call(name: str | None, first_argument: object = None) -> Iterator[None]:
    """One call into the decoder's code. Each nested call restarts the timeout."""
    shape = getattr(first_argument, "shape", None)
    description = (name or "a call") + ("" if shape is None else f" on input of shape {list(shape)}")
    monitor = _monitor.get() or Monitor(0, None, "")
    subject = None if _is_oracle.get() else monitor.subject
    monitor.calls.append((Call(description + monitor.activity, subject, monitor.timeout), name is not None))
    call = monitor.current_call
    assert call
    monitor.record_event()
    location = ""
    try:
        yield
    except SystemExit as error:
        outcome = f"tried to exit the process, with {describe(error)}"
        monitor.first_exit = monitor.first_exit or (call, outcome)
        raise SubjectExit(f"{call.description} {outcome}") from error
    except CallTimeout as error:
        location = get_source_location(error)
        raise
    except Exception as error:
        if is_outage(error) and not isinstance(error, AdapterError):
            raise AdapterError(f"{description} lost its connection: {describe(error)}. Restore it.") from error
        raise
    finally:
        has_expired = monitor.expired_event == monitor.event_count
        monitor.calls.pop()
        monitor.record_event()
        if has_expired:  # also if the decoder caught the exception
            monitor.hang = call, f"did not return within {call.timeout:g} s{location}"
            raise CallTimeout


class GuardedCalls:
    """Puts each method of a subclass that calls the decoder under `guard_call`, in users' adapters too."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in _CALL_METHODS:
            if isfunction(method := vars(cls).get(name)):
                setattr(cls, name, _guard_method(method, name))


def _guard_method(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)
    def call_guarded(self: object, *args: Any, **keywords: Any) -> Any:
        with guard_call(f"{name}()", args[0] if args else None):
            return method(self, *args, **keywords)

    return call_guarded
