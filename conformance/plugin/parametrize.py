"""The laws as parameters of a test that the user writes."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import pytest

from ..errors import DecoderCheckError
from ..options import Options
from ..reference import Spec
from .matrix import law_tests

Test = Callable[..., Any]


def parametrize_with_laws(
    *subjects: object,
    against: object = None,
    spec: Spec | str | Path | None = None,
    dtype: object = None,
    device: object = None,
    **options: Any,
) -> Callable[[Test], Test]:
    """Make one test for each subject, source, dtype and law. `against` and `dtype` may be lists.

    The other keywords are those of `check`.

    The test's first argument is the law: `def test_decoder(law): law()`. A factory or a TARGET is built only
    when one of its tests runs.
    """
    every_subject = [each for subject in subjects for each in _several(subject)]
    if not every_subject:
        raise DecoderCheckError("parametrize_with_laws was given no decoder. Give a factory, a TARGET or a module.")

    def decorate(test: Test) -> Test:
        argument = next((name for name in inspect.signature(test).parameters if name != "self"), None)
        if argument is None:
            raise DecoderCheckError(f"{test.__name__} takes no law. Write def {test.__name__}(law): law()")

        @wraps(test)
        def run(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            kwargs[argument].has_run = False
            test(*args, **kwargs)
            if not kwargs[argument].has_run:  # a body that forgets the call must not pass for nothing
                kwargs[argument]()

        tests = law_tests(every_subject, _several(against), _several(dtype), spec, device, Options(**options))
        cases = [pytest.param(each, id=each.id, marks=pytest.mark.decodercheck) for each in tests]
        return pytest.mark.parametrize(argument, cases)(run)

    return decorate


def _several(value: object) -> list[object]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]
