"""Answering the parent's requests."""

import ctypes
import os
import resource
import select
import socket
import threading
from multiprocessing.connection import Connection

from .library import Declined, Library
from .spaces import Harm

_LINE_BUFFERED = 1


def serve(address: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and dumps would fill the user's folder
    libc = ctypes.CDLL(None)
    libc.setvbuf(
        ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0
    )  # or a crash would lose what it printed
    line = socket.socket(socket.AF_UNIX)
    line.connect(address)
    parent, library = Connection(line.detach()), Library()
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    while True:
        try:
            request, *args = parent.recv()
        except EOFError:
            os._exit(0)
        try:
            parent.send(("done", getattr(library, request)(*args)))
        except (Declined, Harm, MemoryError) as error:
            parent.send((type(error).__name__, str(error)))


def _end_with(parent: Connection) -> None:
    """An endless loop must not outlive a checker that was killed."""
    hangup = select.poll()
    hangup.register(parent.fileno(), select.POLLHUP)
    hangup.poll()
    os._exit(0)
