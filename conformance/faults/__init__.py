"""Faulty decoders, each the reference with one part swapped. The demo, the tests and the diagnosis share them."""

from importlib import import_module
from pkgutil import iter_modules

from .fault import FAULTS, Fault

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["FAULTS", "Fault"]
