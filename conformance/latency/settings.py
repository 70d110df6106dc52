"""What to time, and how strictly."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import psutil

from ..adapters.timing import Shape
from ..checker import Checker
from ..errors import DecoderCheckError
from ..options import MAX_LENGTH

PROMPTS = (16, 64, 256)
STEPS = 32
_MAX_BATCH, _MAX_SHAPES, _MAX_THREADS = 4096, 256, 1024
_MAX_PERCENT, _MAX_SECONDS = 1000, 3600


class Settings:
    def __init__(
        self,
        batch: int | Sequence[int],
        prompt: int | Sequence[int],
        gate: bool,
        max_slowdown: float,
        max_seconds: float,
        threads: int | None,
    ) -> None:
        self.batches, self.prompts = _counts("batch", batch, _MAX_BATCH), _counts("prompt", prompt, MAX_LENGTH)
        self.threads = None if threads is None else _counts("number of threads", threads, _MAX_THREADS)[0]
        self.gate, self.limit = gate, _amount("largest slowdown, in percent,", max_slowdown, _MAX_PERCENT) / 100
        self.seconds = _amount("time for a row, in seconds,", max_seconds, _MAX_SECONDS)
        if (count := len(self.batches or [1]) * len(self.prompts or PROMPTS)) > _MAX_SHAPES:
            raise DecoderCheckError(f"That is {count:,} shapes, past the limit of {_MAX_SHAPES}. Give fewer.")

    def shapes(self, checkers: Sequence[Checker]) -> list[Shape]:
        """Those asked for. What is left out is as in the baseline, or else a default that every target takes."""
        sizes = {kernel.sizes[0] for checker in checkers if (kernel := checker.subject.traits.kernel)}
        if len(sizes) > 1:
            raise DecoderCheckError(
                f"Kernels are timed at their first size, here {sorted(sizes)}. Put one first in all."
            )
        rows = [row for checker in checkers if (earlier := checker.expected.earlier) for row in earlier.latency]
        batches = self.batches or sorted({row.batch for row in rows}) or [1]
        prompts = self.prompts or sorted({row.prompt for row in rows})
        limit, shortest = min(
            ((_longest(checker, max(prompts or PROMPTS) + STEPS), checker) for checker in checkers), key=lambda x: x[0]
        )
        if prompts and max(prompts) >= limit:
            raise DecoderCheckError(
                f"{shortest.name} takes up to {limit} tokens, and decoding needs one. Give a --prompt below {limit}."
            )
        prompts = prompts or sorted({min(each, limit - min(STEPS, limit // 2)) for each in _usual_prompts(checkers)})
        for checker in checkers:
            _require_room(checker, max(batches), max(prompts))
        return [Shape(batch, prompt, min(STEPS, limit - prompt)) for batch, prompt in product(batches, prompts)]


def _longest(checker: Checker, wanted: int) -> int:
    subject = checker.subject
    return subject.adapter.longest(min(wanted, subject.declared("max_length") or wanted))


def _usual_prompts(checkers: Sequence[Checker]) -> list[int]:
    kernels = [checker.subject.traits.kernel for checker in checkers]
    multiple = max((kernel.length_multiple for kernel in kernels if kernel), default=1)
    return [-(-prompt // multiple) * multiple for prompt in PROMPTS]


def _require_room(checker: Checker, batch: int, prompt: int) -> None:
    traits = checker.subject.traits
    if batch > (traits.limits.batch or batch):
        raise DecoderCheckError(f"{checker.name} takes a batch of up to {traits.limits.batch}. Lower --batch.")
    positions = batch * (1 if traits.by_prefixes or traits.by_steps else prompt)
    size = positions * (traits.output_width or traits.vocab or traits.input_width or 0) * traits.dtype.itemsize
    if traits.device == "cpu" and size > (memory := psutil.virtual_memory().total):
        raise DecoderCheckError(
            f"At batch {batch}, prompt {prompt}, the output of {checker.name} alone takes {size / 1e9:,.0f} GB, "
            f"and this machine has {memory / 1e9:,.0f}. Lower --batch or --prompt."
        )


def _counts(name: str, given: int | Sequence[int], most: int) -> list[int]:
    values: list[Any] = list(given) if isinstance(given, list | tuple | range) else [given]
    for value in values:
        if type(value) is not int or not 1 <= value <= most:
            raise DecoderCheckError(f"The {name} is {value!r}. Give a whole number from 1 to {most:,}.")
    return sorted(set(values))


def _amount(name: str, value: float, most: int) -> float:
    if type(value) not in (int, float) or not 0 < value <= most:
        raise DecoderCheckError(f"The {name} is {value!r}. Give a number above 0, up to {most:,}.")
    return value
