"""A failure's picture, measured on the case that the diagnosis found clearest."""

from collections.abc import Callable
from contextlib import suppress

import torch

from ..adapters.randomness import seeded
from ..judge import Outcome
from ..laws import Law
from ..reports import Result
from ..reports.picture import Picture
from .error_map import error_map
from .influence import influence
from .symptoms import Clinic

_WITHOUT_POSITIONS = ("grad", "sampling")  # their claims are about weights and frequencies


def picture_of(clinic: Clinic, law: Law, failed: Outcome, result: Result) -> Picture | None:
    """None unless it shows the breach. A law that follows from another leaves the picture to that one."""
    assert failed.failure
    if failed.failure.crashed or result.follows_from or result.family in _WITHOUT_POSITIONS:
        return None
    subject = clinic.subject
    draws: tuple[Callable[[], Picture | None], ...] = (
        lambda: influence(clinic.schedule, clinic.clearest(law, failed)),
        lambda: error_map(subject, clinic.clearest(law, failed), result.layer),
    )
    # The verdict stands without one, and a subject that has raised is not called again.
    with suppress(Exception, SystemExit), torch.no_grad():
        for draw in draws:
            if subject.adapter.is_lost():
                break
            with seeded(failed.case.seed):
                if (picture := draw()) and picture.shows_a_breach:
                    return picture
    return None
