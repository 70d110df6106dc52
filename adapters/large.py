"""Other weights for a decoder that is too large to be copied."""

import zlib

import psutil
import torch
from torch import Tensor

LARGE_DECODER, LARGE_MATRIX = 2**28, 2**16  # weights
_WIDE_COPIES = 4  # one for each regime that is kept, and one for the oracle
_ALIGNMENT, _STARTS, _AT_ONCE = 16, 2**16, 2**22


def is_large(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.numel() >= LARGE_MATRIX


def has_room_to_widen(weights: int, device: str) -> bool:
    free = torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else psutil.virtual_memory().available
    return _WIDE_COPIES * torch.float64.itemsize * weights < free


class Pools:
    """Matrices of one size and spread are windows on one run of noise. Each starts elsewhere, so they are unrelated."""

    def __init__(self) -> None:
        self._runs: dict[object, Tensor] = {}
        self._scaled: list[Tensor] = []  # held, so that no address is used again

    def window(self, like: Tensor, deviation: float, seed: int, place: int) -> Tensor:
        key = like.numel(), deviation, like.dtype, like.device
        if key not in self._runs:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{key[:2]}".encode()))
            self._runs[key] = run = like.new_zeros(like.numel() + _ALIGNMENT * _STARTS)
            for part in run.split(_AT_ONCE) if deviation else ():
                part.copy_(torch.empty(len(part), dtype=torch.float32).normal_(0, deviation, generator=generator))
        start = place % _STARTS * _ALIGNMENT
        return self._runs[key][start : start + like.numel()].view(like.shape)

    def scaled(self, weight: Tensor, scale: float) -> Tensor:
        """The same window on a scaled copy of its run."""
        key = weight.untyped_storage().data_ptr(), weight.device, scale
        if key not in self._runs:
            self._scaled.append(weight)
            self._runs[key] = weight.new_empty(0).set_(weight.untyped_storage()) * scale
        return self._runs[key].as_strided(weight.shape, weight.stride(), weight.storage_offset())
