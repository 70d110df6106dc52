"""Running a command's work in a child process, so that a segfault, an exit or a hang in C code still gets a report."""

import ctypes
import faulthandler
import mmap
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from . import stopping
from .errors import DecoderCheckError
from .halting import CallHalted

if TYPE_CHECKING:
    from .reports import Report

HANG_GRACE_SECONDS = 10.0  # past the timeout, for the child to interrupt the call itself
_POLL_SECONDS, _EXIT_SECONDS = 0.2, 10.0
_CALL_BYTES = 2**16
_PR_SET_PDEATHSIG = 1
_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS")

Publish = Callable[["Report"], None]


class ChildLost(NamedTuple):
    error: DecoderCheckError
    report: "Report | None"  # the last one that the child published


def run_supervised(work: Callable[[Publish], Any]) -> Any:
    """Return what `work` returns in a forked child, or `ChildLost` if the child ends or is killed before that."""
    from rich.console import Console

    current_call = mmap.mmap(-1, _CALL_BYTES)  # shared memory, since a message for each call would disturb timings
    _write_call(current_call, None, 0)
    receiver, sender = Pipe(duplex=False)
    sys.stdout.flush()
    if not (process_id := os.fork()):
        receiver.close()
        _run_child(work, sender, current_call)
    sender.close()
    stopping.let_finish()
    child = _Child(process_id)
    try:
        return _supervise_child(child, receiver, current_call)
    finally:
        child.kill()
        if child.exit_code:
            Console(stderr=True).show_cursor()  # which the child's progress bar had hidden
        receiver.close()


def _run_child(work: Callable[[Publish], Any], sender: Connection, current_call: mmap.mmap) -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    process_id = os.getpid()

    def publish_call(call: Any, event_count: int) -> None:
        if os.getpid() == process_id:
            _write_call(current_call, call and tuple(call), event_count)

    with stopping.signals_as_interrupts():
        from .adapters.monitoring import Monitor

        Monitor.listener = publish_call
        sender.send((True, work(lambda report: sender.send((False, report)))))
    sys.exit()  # not `os._exit`: finalizers end the child's own children


def _write_call(buffer: mmap.mmap, call: tuple[str, str | None, float] | None, event_count: int) -> None:
    content = pickle.dumps((call, event_count))
    buffer[: len(content)] = content


class _Child:
    def __init__(self, process_id: int) -> None:
        self.process_id = process_id
        self.exit_code: int | None = None

    def wait(self, seconds: float = 0) -> bool:
        """Whether it has ended within `seconds`."""
        deadline = time.monotonic() + seconds
        while self.exit_code is None:
            process_id, status = os.waitpid(self.process_id, os.WNOHANG)
            if process_id:
                self.exit_code = os.waitstatus_to_exitcode(status)
            elif time.monotonic() < deadline:
                time.sleep(0.01)
            else:
                return False
        return True

    def kill(self) -> None:
        if not self.wait():
            os.kill(self.process_id, signal.SIGKILL)
            self.wait(_EXIT_SECONDS)


def _supervise_child(child: _Child, receiver: Connection, current_call: mmap.mmap) -> Any:
    report, last_state, stalled_seconds, stop_deadline = None, b"", 0.0, None
    while True:
        has_ended = child.wait()
        try:
            while receiver.poll(0 if has_ended else _POLL_SECONDS):
                is_final, message = receiver.recv()
                if is_final:
                    child.wait(_EXIT_SECONDS)
                    return message
                report = message
        except (EOFError, OSError):
            has_ended = child.wait(_POLL_SECONDS)
        if has_ended:
            assert child.exit_code is not None
            return ChildLost(_explain_exit(child.exit_code, pickle.loads(current_call)[0]), report)
        if (stop := stopping.stopped_by()) and stop_deadline is None:
            os.kill(child.process_id, stop)
            stop_deadline = time.monotonic() + stopping.GRACE_SECONDS
        if stop_deadline and time.monotonic() > stop_deadline:
            return ChildLost(DecoderCheckError("The decoder did not stop."), report)
        state = current_call[:]
        stalled_seconds, last_state = stalled_seconds + _POLL_SECONDS if state == last_state else 0.0, state
        if stalled_seconds > HANG_GRACE_SECONDS and (call := pickle.loads(state)[0]):
            description, subject, timeout = call
            if stalled_seconds > HANG_GRACE_SECONDS + timeout:
                outcome = f"did not return within {timeout:g} s"
                return ChildLost(CallHalted(description, outcome, subject, is_hang=True), report)


def _explain_exit(exit_code: int, call: tuple[str, str | None, float] | None) -> DecoderCheckError:
    if exit_code >= 0:
        outcome = f"ended the process with exit code {exit_code}"
    elif (name := signal.Signals(-exit_code).name) in _CRASH_SIGNALS:
        outcome = f"crashed the process with {name} ({signal.strsignal(-exit_code)})"
    else:
        return DecoderCheckError(f"The check was killed by {name}, as when memory runs out. Free some, and rerun it.")
    if call is None:
        return DecoderCheckError(f"Code outside any call of the decoder, such as its import or factory, {outcome}.")
    return CallHalted(call[0], outcome, call[1])
