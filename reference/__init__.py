"""`Spec` and the plain decoder that defines "right"."""

from .cache import Cache
from .decoder import Decoder
from .presets import PRESETS, preset
from .spec import Spec, SpecError
from .spec_file import load_spec

__all__ = ["PRESETS", "Cache", "Decoder", "Spec", "SpecError", "load_spec", "preset"]
