"""Real decoders, made to take a known time, or a known share longer."""

import runpy
import time
from pathlib import Path

TinyGPT = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tiny_gpt.py"))["TinyGPT"]


def spin_until(end):
    while time.perf_counter() < end:
        pass


class Paced(TinyGPT):
    """A call takes `step` seconds for one token on a warm cache, and otherwise `prefill`."""

    def __init__(self, prefill, step):
        super().__init__(layers=1)
        self.prefill, self.step = prefill, step

    def forward(self, tokens, cache=None):
        end = time.perf_counter() + (self.step if cache else self.prefill)
        result = super().forward(tokens, cache)
        spin_until(end)
        return result


class Slowed(TinyGPT):
    """Each call goes on for a share of the time that it took."""

    def __init__(self, share, **sizes):
        super().__init__(**sizes)
        self.share = share

    def forward(self, tokens, cache=None):
        start = time.perf_counter()
        result = super().forward(tokens, cache)
        spin_until(start + (time.perf_counter() - start) * (1 + self.share))
        return result
