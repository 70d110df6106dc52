"""Real decoders whose times are dictated, so that no test depends on the clock."""

from decodercheck.adapters import Timer
from decodercheck.adapters.reference import ReferenceAdapter
from decodercheck.reference import Decoder, preset


class Scripted(ReferenceAdapter):
    def __init__(self, factor=1.0):
        super().__init__(Decoder(preset("llama", layers=1)))
        self.factor = factor

    def timer(self, shape):
        factor = self.factor

        class Dictated(Timer):
            def prefill(self):
                return 0.001 * shape.prompt * factor

            def decode(self):
                return 0.002 * factor

        return Dictated(self, shape)


def usual():
    return Scripted()


def slower():
    return Scripted(1.1)
