"""What a torch device can do, and how precisely it multiplies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .errors import AdapterError

TF32_EPS = 2.0**-10
# torch's `fp32_precision` settings as (backend, operator). An operator set to "none" inherits from the parents.
_PARENT_SETTINGS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_OPERATOR_SETTINGS = (("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn"))


def usable(device: torch.device) -> torch.device:
    """With its index filled in."""
    try:
        return torch.ones(1, device=device).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise unusable_device(device, error) from None


def unusable_device(device: object, error: Exception) -> AdapterError:
    cause = str(error).partition("\n")[0][:200]
    return AdapterError(f"The device {str(device)!r} cannot be used: {cause}. Choose another.")


def can_compute(device: str, dtype: torch.dtype = torch.float32) -> bool:
    """Some devices have no float64, and after an illegal access CUDA refuses everything in that process."""
    try:
        return device == "cpu" or bool(torch.ones(1, device=device, dtype=dtype))
    except (RuntimeError, TypeError):
        return False


def product_rounding(device: str) -> float | None:
    """The epsilon of a float32 matrix product, if it is coarser than float32's. Flags alone do not tell."""
    identity = torch.eye(128, dtype=torch.float32, device=device)
    for eps in (torch.finfo(torch.bfloat16).eps, TF32_EPS):
        if (torch.full_like(identity, 1 + eps / 4) @ identity)[0, 0] == 1:
            return eps
    return None


def convolves_in_tf32() -> bool:
    """cuDNN does by default."""
    cudnn = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32)


@contextmanager
def full_float32() -> Iterator[None]:
    """For a trusted run. With TF32 in it, its floor would excuse errors 8,192 times too large."""
    with ExitStack() as restore:
        if hasattr(torch.backends, "fp32_precision"):  # since torch 2.9
            for setting, precision in _read_operator_precisions().items():
                restore.callback(torch._C._set_fp32_precision_setter, *setting, precision)
                torch._C._set_fp32_precision_setter(*setting, "ieee")
        # The legacy setting is readable only now: torch raises if an operator's precision contradicts it.
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        # cuDNN's initial TF32 setting has no setter in torch 2.13, so it could not be restored.
        restore.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        yield


def _read_operator_precisions() -> dict[tuple[str, str], str]:
    """Return the values as they were set. torch's getter resolves inheritance, so the parents are cleared meanwhile."""
    # The public `mkldnn.fp32_precision` property writes the generic setting.
    get_precision, set_precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    with ExitStack() as restore:
        for setting in _PARENT_SETTINGS:
            restore.callback(set_precision, *setting, get_precision(*setting))
            set_precision(*setting, "none")
        return {setting: get_precision(*setting) for setting in _OPERATOR_SETTINGS}


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


class CheckedLookups(torch.overrides.TorchFunctionMode):
    """Raises as the CPU does on an index past an embedding, which would leave a GPU unusable."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.embedding and ((args[0] < 0) | (args[0] >= len(args[1]))).any():
            raise IndexError("index out of range")
        return func(*args, **(kwargs or {}))
