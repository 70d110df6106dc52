"""The child process, from the outside: starting it, asking it, and saying how it died."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..errors import AdapterError, Misbehaviour, NativeError
from .output import ChildOutput

_START_SECONDS, _EXIT_SECONDS = 60, 2
_START = "import sys; sys.path.append(sys.argv[1]); from child.serving import serve; serve(sys.argv[2])"
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Hang(Misbehaviour):
    pass


class EnvironmentFailure(AdapterError):
    """The process was killed from outside, or its sanitizer failed. Neither says anything about the code."""


@dataclass(frozen=True)
class Launcher:
    command: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def sanitizes(self) -> bool:
        return bool(self.command or self.environment)


class Process:
    def __init__(self, launcher: Launcher, folder: Path) -> None:
        with tempfile.TemporaryDirectory() as private, socket.socket(socket.AF_UNIX) as listener:
            address = str(Path(private, "s"))
            listener.bind(address)
            listener.listen()
            self._child = subprocess.Popen(
                [*launcher.command, sys.executable, "-IS", "-c", _START, str(Path(__file__).parent), address],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=os.environ | launcher.environment,
                start_new_session=True,
            )
            self.kill = weakref.finalize(self, _kill, self._child)
            assert self._child.stdout
            self._output = ChildOutput(self._child.stdout, is_sanitized=launcher.sanitizes)
            self._line = self._accept(listener)

    def _accept(self, listener: socket.socket) -> Connection:
        listener.settimeout(0.1)
        end = time.monotonic() + _START_SECONDS
        while self._child.poll() is None and time.monotonic() < end:
            with suppress(TimeoutError):
                line = listener.accept()[0]
                line.setblocking(True)
                return Connection(line.detach())
        self.kill()
        self._output.wait_until_closed(_EXIT_SECONDS)
        self._check_sanitizer()
        raise AdapterError(f"The process for native code did not start.{self._output.format_excerpt()}")

    @property
    def is_alive(self) -> bool:
        return self.kill.alive

    def ask(self, doing: str, seconds: float, *request: object) -> Any:
        """`doing` names the call in messages."""
        try:
            self._line.send(request)
            if not self._line.poll(seconds):
                self._check_sanitizer()
                raise Hang(f"{doing} did not return in time. If it is only slow, raise ,timeout=SECONDS on the target")
            status, answer = self._line.recv()
        except (EOFError, ConnectionError):
            raise Misbehaviour(f"{doing} {self._ending()}{self._output.format_excerpt()}") from None
        except BaseException:  # an interrupt too, whose answer would be taken for the next request's
            self.kill()
            raise
        self._check_sanitizer()
        if status in ("done", "Declined") and self._output.has_memory_error:
            status, answer = "Harm", "was stopped by the sanitizer"
        if status == "done":
            self._output.clear_lines()
            return answer
        if status == "Declined":
            raise NativeError(f"{doing} failed: {answer}")
        self._ending()
        if status == "MemoryError":
            raise MemoryError
        raise Misbehaviour(f"{doing} {answer}{self._output.format_excerpt()}")

    def _ending(self) -> str:
        self._line.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
        code = self._child.returncode
        self.kill()
        self._output.wait_until_closed(_EXIT_SECONDS)
        self._check_sanitizer()
        if code is None:
            return "stopped answering"
        if -code in _FROM_OUTSIDE:
            name = signal.Signals(-code).name
            raise EnvironmentFailure(
                f"The native code's process got {name}, as when memory runs out. Free some, and check again."
            )
        return f"crashed: {signal.strsignal(-code)}" if code < 0 else f"ended its process with status {code}"

    def _check_sanitizer(self) -> None:
        """Raise if the sanitizer has reported a failure of its own, unless it has also found a memory error."""
        self._output.read_available()
        if self._output.sanitizer_failure and not self._output.has_memory_error:
            self.kill()
            raise EnvironmentFailure(
                f"The sanitizer did not check the code. It reported: {self._output.sanitizer_failure}\n"
                "Resolve that, or omit --sanitize."
            )


def _kill(child: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)  # with a sanitizer, the library is in a grandchild
    child.wait()
