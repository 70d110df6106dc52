"""Making a failing case small. Hypothesis shrinks only what it drew, and boundary cases fail first."""

from collections.abc import Callable, Iterator

from .cases import Bounds, Case, KernelCase
from .judge import Outcome


def shrink(failed: Outcome, bounds: Bounds, attempt: Callable[[Case], Outcome | None], attempts: int) -> Outcome:
    tried = {failed.case}
    while True:
        for case in map(bounds.fit, _simpler(failed.case, bounds)):
            if case in tried or _size(case) >= _size(failed.case):
                continue
            if len(tried) > attempts:
                return failed
            tried.add(case)
            outcome = attempt(case)
            if outcome and outcome.failure and _size(outcome.case) < _size(failed.case):
                failed = outcome
                break
        else:
            return failed


def _size(case: Case) -> tuple[int, ...]:
    pads = sum(case.left + case.right)
    size = case.length, case.batch, len(case.cuts), pads, case.regime != "own", case.wide, sum(case.cuts)
    kernel = case.kernel
    return (*size, kernel.past, kernel.heads, kernel.group, len(kernel.views), kernel.scores != 1) if kernel else size


def _simpler(case: Case, bounds: Bounds) -> Iterator[Case]:
    yield case.but(batch=1, length=1)
    yield case.but(batch=1)
    yield case.but(batch=case.batch - 1)
    yield case.but(batch=case.batch - 1, left=case.left[1:], right=case.right[1:])
    if len(case.cuts) > 1:
        half = len(case.cuts) // 2
        yield from (case.but(cuts=cuts) for cuts in (case.cuts[half:], case.cuts[:half], case.cuts[1:]))
    for less in _halvings(case.length - 1):
        yield case.but(length=case.length - less)
        if case.cuts:
            yield case.but(length=case.length - less, cuts=tuple(cut - less for cut in case.cuts))
    yield case.but(left=())
    yield case.but(right=())
    yield case.but(left=tuple(pads // 2 for pads in case.left), right=tuple(pads // 2 for pads in case.right))
    if "own" in bounds.plan.regimes:
        yield case.but(regime="own")
    if case.regime != "huge_scores":
        yield case.but(wide=False)
    yield case.but(cuts=tuple(cut - 1 for cut in case.cuts))
    if case.kernel:
        yield from (case.but(kernel=kernel) for kernel in _simpler_calls(case.kernel))


def _simpler_calls(kernel: KernelCase) -> Iterator[KernelCase]:
    yield from (kernel.but(past=kernel.past - less) for less in _halvings(kernel.past))
    if kernel.heads:
        yield kernel.but(heads=kernel.group)
    if kernel.group > 1:
        yield from (kernel.but(heads=heads, group=group) for heads, group in ((1, 1), (2, 2), (4, 2)))
    yield from (kernel.but(views=()), kernel.but(scores=1.0))
    yield from (kernel.but(views=(view,)) for view in kernel.views)


def _halvings(number: int) -> Iterator[int]:
    while number:
        yield number
        number //= 2
