"""Standing in for a public function while a decoder is traced, as no other thread can tell."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def standing_in(home: object, name: str, usual: Callable[..., Any], stand_in: Callable[..., Any]) -> Iterator[None]:
    """Other threads get the usual function, and so does code that holds on to this one afterwards."""
    threads = {threading.get_ident()}

    def function(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() in threads else usual)(*args, **kwargs)

    with mock.patch.object(home, name, function, create=True):
        try:
            yield
        finally:
            threads.clear()
