"""How a module's operators are run: compiled or eagerly, and on which attention backend."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import AdapterError, Refused
from ..probing import raised_by

BACKENDS = {
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_REFUSALS = ("No available kernel", "No viable backend")
_RECOMPILATIONS = 10_000


def _may_compile() -> bool:
    """Importing the compiler takes longer than a small check."""
    return "torch._dynamo" in sys.modules


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def eagerly() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if _may_compile() else nullcontext()


def always_compiling() -> AbstractContextManager[Any]:
    """After eight shapes the compiler would give up, and the laws would check eager code instead."""
    if not _may_compile():
        return nullcontext()
    return torch._dynamo.config.patch(recompile_limit=_RECOMPILATIONS, accumulated_recompile_limit=_RECOMPILATIONS)


def is_compiled(module: nn.Module, run: Callable[[], object]) -> bool:
    """Whether any part of it is, be that a module or a function that it calls."""
    if not _may_compile():
        return False
    if any(uncompiled(each) is not each or each._compiled_call_impl for each in module.modules()):
        return True
    # No code can have been compiled under this mode, so whatever is to be compiled must be compiled anew.
    with torch.compiler.set_stance("fail_on_recompile"), _AttentionSpy():
        return "fail_on_recompile" in str(raised_by(run))


def prove_attention(name: str, run: Callable[[], object]) -> None:
    with eagerly(), _AttentionSpy() as spy:
        raised_by(run)
    if not spy.used:
        raise AdapterError(f"{name} never calls scaled_dot_product_attention. Leave out --sdpa.")


@contextmanager
def attention_backend(name: str) -> Iterator[None]:
    with sdpa_kernel(BACKENDS[name]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Triggered internally.*sdp_utils")  # ten lines for each refusal
        try:
            yield
        except RuntimeError as error:
            if any(refusal in str(error) for refusal in _REFUSALS):
                raise Refused(f"The {name} backend has no kernel for this dtype, mask or shape.") from None
            raise


class _AttentionSpy(torch.overrides.TorchFunctionMode):
    """Notes whether a call reaches scaled_dot_product_attention, as torch's own attention modules may."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = ("scaled_dot_product_attention", "multi_head_attention_forward")
        self.used |= getattr(func, "__name__", "") in names and not (kwargs or {}).get("need_weights")
        return func(*args, **(kwargs or {}))
