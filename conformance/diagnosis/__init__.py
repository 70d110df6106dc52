"""Where a broken law goes wrong, and why."""

from .diagnostician import Diagnosis, Diagnostician

__all__ = ["Diagnosis", "Diagnostician"]
