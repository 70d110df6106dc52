"""The test that times decoders, and fails on a slowdown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from ..benchmarking import bench
from ..errors import DecoderCheckError
from ..options import dtype_name
from ..reports.terminal import render
from ..reports.wording import printable
from .matrix import release_subject
from .reporting import Reporter, label_of
from .settings import Settings


@dataclass
class LatencyTest:
    id: str
    targets: Sequence[str]
    keywords: Mapping[str, Any]  # of `bench`

    def __call__(self) -> None:
        release_subject()
        try:
            report = bench(*self.targets, **self.keywords)
        except DecoderCheckError as error:
            Reporter.record_error(self.id, str(error), self.keywords["baseline"])
            pytest.fail(f"ERROR  {printable(str(error))}", pytrace=False)
        for subject in report.subjects:
            part = {"subjects": [subject], "results": report.results_of(subject), "latency": report.latency_of(subject)}
            Reporter.record(label_of(subject), report.model_copy(update=part), self.keywords["baseline"])
        if not report:
            pytest.fail(render(report).plain, pytrace=False)
        print(render(report).plain)


def latency_tests(settings: Settings) -> Iterator[LatencyTest]:
    """One for each dtype, of all the targets side by side."""
    keywords = settings.model_dump(
        include={"spec", "device", "sdpa", "laws", "xfail", "baseline", "timeout", "caller_passes_mask"}
    )
    keywords |= settings.latency.model_dump(exclude_none=True) | {"against": next(iter(settings.against), None)}
    for dtype in ([dtype_name(each) for each in settings.dtypes] or [""]) if settings.bench else ():
        name = f"{dtype}-latency".lstrip("-")
        yield LatencyTest(name, settings.targets, keywords | {"dtype": dtype or None})
