"""The planted faults, by name."""

from . import attention, blocks, decoding, masks, norms, positions, reported, training, unnamed  # noqa: F401
from .planting import FAULTS, Fault

__all__ = ["FAULTS", "Fault"]
