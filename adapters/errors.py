"""The ways in which an adapter's call ends without an output."""

import logging
import re
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NOT_THE_SUBJECT = {"torch", "decodercheck", "importlib", "onnxruntime", "triton", "contextlib"}
# HTTP clients' errors that are no built-in `ConnectionError`, by package and class.
_CLIENT_ERRORS = {
    ("urllib", "URLError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
    ("httpx", "TransportError"),
}
OUT_OF_MEMORY = "Memory ran out. Free some, or give a smaller --max-length."
# As torch, CUDA and its libraries, onnxruntime, XLA and C++ put it.
_NO_MEMORY = re.compile(
    "can(no|')t allocate memory|out of memory|failed to allocate memory|bad.alloc|_ALLOC_FAILED", re.I
)


class AdapterError(Exception):
    """The subject cannot be loaded or driven. The message gives the cause and what to do next."""


class Unsupported(Exception):
    """The subject lacks a capability, so the laws that need it are skipped. The message says how to supply it."""


class NotApplicable(Unsupported):
    """The law is about another kind of subject, so nothing that the user supplies would make it run."""


class Refused(Unsupported):
    """The subject's own check turns this call down. The case is left out, and the report says so."""


class Misbehaviour(Exception):
    """The subject crashed, hung, misused memory or returned something malformed, which breaks the running law."""


class SubjectExit(Misbehaviour):
    """A call raised `SystemExit`, or called `os._exit`."""


class NativeError(Exception):
    """Native code returned an error, and said why."""


@contextmanager
def without_logging() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(disabled)


def is_out_of_memory(error: BaseException | None) -> bool:
    """It says nothing about the subject: it is neither a fault nor a limit."""
    if error is None or isinstance(error, Misbehaviour):
        return False
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    cause = None if error.__cause__ is error else error.__cause__
    return named or bool(_NO_MEMORY.search(str(error))) or is_out_of_memory(cause)


def is_outage(error: BaseException | None) -> bool:
    """Whether the connection to an engine failed, which says nothing about the subject."""
    if error is None or isinstance(error, Misbehaviour):
        return False
    is_network_error = isinstance(error, ConnectionError | TimeoutError | socket.gaierror) or any(
        (base.__module__.partition(".")[0], base.__name__) in _CLIENT_ERRORS for base in type(error).__mro__
    )
    cause = error.__cause__ or error.__context__
    return is_network_error or (cause is not error and is_outage(cause))


def get_source_location(error: BaseException) -> str:
    """The innermost line of the subject's code in the traceback, as ` (file, line N)`, or an empty string."""
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_SUBJECT:
            location = f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return location


def describe(error: BaseException) -> str:
    """An exception and the innermost line of the subject's code that led to it."""
    return ": ".join(filter(None, (type(error).__name__, str(error).strip()[:600]))) + get_source_location(error)
