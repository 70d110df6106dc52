"""Single operators as subjects: attention, norms and RoPE."""

from .adapter import KernelAdapter
from .calling import Kernel

__all__ = ["Kernel", "KernelAdapter"]
