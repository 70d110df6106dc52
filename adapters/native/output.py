"""The child process's stdout and stderr, and the sanitizer's messages in them."""

import os
import re
import select
import threading
from collections import deque
from typing import IO

_MAX_LINE_COUNT, _MAX_LINE_LENGTH, _SHOWN_LINE_COUNT = 200, 1000, 6
_PIPE_CAPACITY = 2**20
# The first line of a compute-sanitizer message. It may follow unterminated output, and is no "=== banner ===".
_HEADLINE = re.compile(r"(?<!=)={9} ([^\s=](?:.*[^\s=])?)\s*$")
_MEMORY_ERROR = re.compile(
    "(Potential )?invalid|Misaligned|Out-of-range|Hardware|Illegal|Warp |Stack overflow|Malloc/Free error"
    "|Use-after-free|Use-before-alloc|Tensor Memory",
    re.IGNORECASE,
)
# Any headline that is neither a memory error nor one of these means that the sanitizer is not checking every launch.
_INFORMATIONAL = re.compile(
    "COMPUTE-SANITIZER|(ERROR|LEAK) SUMMARY|Target application returned an error|Error: process didn't terminate"
    "|Program hit|CUDA API |Malloc/Free warning|.* clearing it before target process launch",
    re.IGNORECASE,
)
_ASAN_FAILURE = re.compile("AddressSanitizer:? (CHECK failed|failed to|(allocator is )?out of memory)")
_REPORT_DETAIL = re.compile(r"^SUMMARY|^(READ|WRITE) of|^========= +(at |Device Frame|Access|Address|and is)")


class ChildOutput:
    """Reads `pipe` in a thread, so that the child never blocks on it."""

    def __init__(self, pipe: IO[bytes], *, is_sanitized: bool) -> None:
        self._report_lines: list[str] = []  # the informative lines of the sanitizer's first report
        self.has_memory_error = False
        self.sanitizer_failure: str | None = None
        self._pipe, self._is_sanitized = pipe, is_sanitized
        self._lines: deque[str] = deque(maxlen=_MAX_LINE_COUNT)
        self._partial_line = b""
        self._lock = threading.Lock()
        os.set_blocking(pipe.fileno(), False)
        self._reader = threading.Thread(target=self._read_until_closed, args=[pipe.fileno()], daemon=True)
        self._reader.start()

    def read_available(self) -> None:
        """Process all that has been written so far, which the thread may not have reached."""
        with self._lock:
            if self._pipe.closed:
                return
            try:
                chunk = os.read(self._pipe.fileno(), _PIPE_CAPACITY)
            except BlockingIOError:
                return
            *lines, partial_line = (self._partial_line + (chunk or b"\n")).split(b"\n")
            self._partial_line = partial_line[-_MAX_LINE_LENGTH:]
            for line in lines:
                self._add_line(line[-_MAX_LINE_LENGTH:].decode(errors="replace").strip())
            if not chunk:
                self._pipe.close()

    def clear_lines(self) -> None:
        self._lines.clear()

    def wait_until_closed(self, timeout: float) -> None:
        self._reader.join(timeout)

    def format_excerpt(self) -> str:
        with self._lock:
            lines = self._report_lines[:_SHOWN_LINE_COUNT] or list(self._lines)[-_SHOWN_LINE_COUNT:]
        return "".join(f"\n{line}" for line in lines)

    def _read_until_closed(self, descriptor: int) -> None:
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        while not self._pipe.closed:
            poller.poll()
            self.read_available()

    def _add_line(self, line: str) -> None:
        if line:
            self._lines.append(line)
        if not self._is_sanitized:
            return
        headline = match[1] if (match := _HEADLINE.search(line)) else ""
        if _ASAN_FAILURE.search(line):
            self.sanitizer_failure = self.sanitizer_failure or line
        elif "ERROR: AddressSanitizer" in line:
            self.has_memory_error = True
        elif _MEMORY_ERROR.match(headline):
            self.has_memory_error = True
            self._report_lines.append(headline)
        elif headline and not _INFORMATIONAL.match(headline):
            self.sanitizer_failure = self.sanitizer_failure or headline
        elif self.has_memory_error and _REPORT_DETAIL.search(line):
            self._report_lines.append(line.lstrip("= "))
