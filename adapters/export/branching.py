"""Getting ordinary Python past the tracer.

A branch that it cannot keep goes the way the example went. That freezes it, which is sound only because every
export is then checked against its source.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as tracer_config
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .patching import standing_in


class ExampleBranches(TorchFunctionMode):
    """Remembers what each `if tensor:` gave on real tensors, and answers the same under the tracer.

    Like any function mode, it also turns off torch's fused Transformer layers, which have no ONNX form.
    """

    def __init__(self) -> None:
        super().__init__()
        self.recording = True
        self._taken: dict[tuple[str, int], bool] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in ("__bool__", "equal"):
            return func(*args, **(kwargs or {}))
        caller = sys._getframe(1)
        place = caller.f_code.co_filename, caller.f_lineno
        if self.recording:
            self._taken[place] = func(*args)
        return self._taken[place] if place in self._taken else func(*args)


def sizes_as_in_the_example() -> AbstractContextManager[Any]:
    """Otherwise an older torch cannot tell that a slice by the past's length fits, and then fails on its own trace."""
    if torch.__version__ < "2.13" and getattr(tracer_config, "backed_size_oblivious", False):
        return tracer_config.patch(backed_size_oblivious=False)  # type: ignore[attr-defined]
    return nullcontext()


@contextmanager
def symbolic_sizes(module: nn.Module) -> Iterator[None]:
    """`len(tensor)` would freeze the batch, and attention refuses an `is_causal` that was worked out from sizes."""
    attend = functional.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        if "is_causal" in kwargs:
            kwargs["is_causal"] = bool(kwargs["is_causal"])
        return attend(*args, **kwargs)

    def length(value: Any) -> int:
        return value.shape[0] if isinstance(value, Tensor) else len(value)

    homes = {base.__module__ for each in module.modules() for base in type(each).__mro__[:-1]}
    with ExitStack() as patches:
        patches.enter_context(standing_in(functional, "scaled_dot_product_attention", attend, attention))
        for name in homes & sys.modules.keys():
            if name.partition(".")[0] != "torch" and "len" not in vars(sys.modules[name]):
                patches.enter_context(standing_in(sys.modules[name], "len", len, length))
        yield
