"""Building modules that have shapes and no values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class _Undrawn(torch.overrides.TorchFunctionMode):
    """Drawing a meta embedding imports the compiler, which takes longer than a small check."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is torch.nn.init.normal_ else func(*args, **(kwargs or {}))


@contextmanager
def weightless() -> Iterator[None]:
    with torch.device("meta"), _Undrawn():
        yield
