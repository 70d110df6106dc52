"""How each model of an `hf:` or `hf-tiny:` target was loaded, for its adapter."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn


@dataclass(frozen=True)
class LoadInfo:
    trust_remote_code: bool = False
    notes: tuple[str, ...] = ()


LOAD_INFO: WeakKeyDictionary[nn.Module, LoadInfo] = WeakKeyDictionary()
