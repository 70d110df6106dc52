"""Any `torch.nn.Module` as a subject."""

from .adapter import ModuleAdapter

__all__ = ["ModuleAdapter"]
