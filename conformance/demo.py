"""The decoders that `decodercheck demo` checks."""

from .faults import FAULTS
from .reference import Decoder

FAULT = FAULTS["AnchoredAtFirstKey"]


def correct() -> Decoder:
    return Decoder(FAULT.spec)


def faulty() -> Decoder:
    return FAULT.build(layer=1)
