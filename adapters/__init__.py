"""Adapters make any implementation callable one way. They give no verdicts."""

from .errors import AdapterError, Misbehaviour, NotApplicable, Refused, Unsupported
from .protocol import Adapter, Layout, Limits, Observation, Session, Traits
from .sites import Block, NormSite, Site, StreamNorm, Structure, Sublayer
from .targets import adapt
from .timing import Timer
from .torch_module import ModuleAdapter
from .weights import WeightRule

__all__ = [
    "Adapter",
    "AdapterError",
    "Block",
    "Layout",
    "Limits",
    "Misbehaviour",
    "ModuleAdapter",
    "NormSite",
    "NotApplicable",
    "Observation",
    "Refused",
    "Session",
    "Site",
    "StreamNorm",
    "Structure",
    "Sublayer",
    "Timer",
    "Traits",
    "Unsupported",
    "WeightRule",
    "adapt",
]
