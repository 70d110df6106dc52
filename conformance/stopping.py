"""A run that ends early: the signals that ask for it, and the results that it had by then."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .reports import Report

GRACE_SECONDS = 20.0
_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_FINISHED = "decodercheck_report"
_PATIENCE = 2  # `timeout` and make send a signal twice: to the process, and to its group
_received: list[signal.Signals] = []
_is_finishing = threading.Event()
current_report: ContextVar["Report | None"] = ContextVar("current_report", default=None)


@contextmanager
def keeping(report: "Report") -> Iterator[None]:
    """Whatever ends the run early carries the report so far."""
    token = current_report.set(report)
    try:
        yield
    except BaseException as error:
        vars(error)[_FINISHED] = report
        raise
    finally:
        current_report.reset(token)


def finished_before(error: BaseException) -> "Report | None":
    return vars(error).get(_FINISHED)


def let_finish() -> None:
    """From here on a signal is only noted, unless it keeps coming, since the results are being written."""
    _is_finishing.set()


def stopped_by(error: BaseException | None = None) -> signal.Signals | None:
    """Code that was interrupted may raise anything."""
    return next(iter(_received), signal.SIGINT if isinstance(error, KeyboardInterrupt) else None)


def raise_if_stopped() -> None:
    """The subject may have swallowed the interrupt, or made an error of it, which would break a law."""
    if _received:
        raise KeyboardInterrupt


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind as Ctrl-C does, so that drafts are removed and children ended."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(_received.clear)
            _is_finishing.clear()
            for number in _SIGNALS:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):  # nohup ignores one
                    undo.callback(signal.signal, number, signal.signal(number, _interrupt))
        yield


def _interrupt(number: int, _: object) -> None:
    _received.append(signal.Signals(number))
    is_unwinding = isinstance(sys.exc_info()[1], KeyboardInterrupt)
    if len(_received) > _PATIENCE or not (is_unwinding or _is_finishing.is_set()):
        raise KeyboardInterrupt


def _forget_in_child() -> None:
    """A pool that terminates its workers is not stopping this run."""
    for number in _SIGNALS:
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
