"""A fault is a subclass of one part of a correct decoder, which takes that part's place and keeps its weights."""

import re
import zlib
from dataclasses import dataclass

from torch import nn

from decodercheck.causes import Cause

from ..hosts import HOSTS, Host

FAULTS = {}


@dataclass(frozen=True)
class Fault:
    name: str
    host: Host
    cause: Cause | None  # None: no cause describes it
    part: type
    only: str | None  # the part's attribute name, where several have its class
    is_in_blocks: bool
    spares_last: bool
    dtypes: tuple[str, ...] | None  # the only ones in which it computes anything wrong

    @property
    def layer(self):
        """Where it goes when it is planted in one layer."""
        choices = self.host.spec.layers - self.spares_last
        return zlib.crc32(self.name.encode()) % choices if self.is_in_blocks else None

    def build(self, layer=None, seed=0):
        """The weights are those of `host.build(seed)`."""
        model = self.host.build(seed)
        blocks = next(module for module in model.children() if isinstance(module, nn.ModuleList))
        scope = model if not self.is_in_blocks else blocks if layer is None else blocks[layer]
        parts = [
            module
            for path, module in scope.named_modules()
            if type(module) is self.part.__base__ and self.only in (None, path.rpartition(".")[2])
        ]
        assert parts, f"{self.name} has no part to replace"
        for module in parts:
            module.__class__ = self.part
        return model


def fault(host, cause, *, only=None, in_blocks=True, spares_last=False, dtypes=None):
    def register(part):
        name = re.sub(r"(?<!^)(?=[A-Z])", "-", part.__name__).lower()
        assert name not in FAULTS, name
        FAULTS[name] = Fault(name, HOSTS[host], cause, part, only, in_blocks, spares_last, dtypes)
        part.__name__ = part.__base__.__name__  # a real fault does not announce itself
        return part

    return register
