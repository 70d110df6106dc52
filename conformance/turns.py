"""Runs that write one file take turns, or one would check the other's file and report on its own."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock

Writer = TypeVar("Writer", bound=Callable[..., Any])


def one_at_a_time(write: Writer) -> Writer:
    """For a function of a subject and an output path. A lock ends with its process, however that ends."""

    @wraps(write)
    def in_turn(subject: object, output: str | Path, **keywords: Any) -> Any:
        name = hashlib.sha256(bytes(Path(output).expanduser().resolve())).hexdigest()[:16]
        with ExitStack() as turn:
            with suppress(OSError, NotImplementedError):  # another user's lock, or a file system with none
                turn.enter_context(FileLock(Path(tempfile.gettempdir(), f"decodercheck-{name}.lock")))
            return write(subject, output, **keywords)

    return cast(Writer, in_turn)
