"""A report as the workflow commands of GitHub Actions."""

import os
import re
import secrets
from pathlib import Path

from . import wording
from .model import Report, Result
from .wording import one_line, printable

_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})
# What may follow a target's path: a factory, a setting, or the file that a merged run came from.
_AFTER_A_PATH = re.compile(r"[:,]| \(|\Z")


def render(report: Report) -> str:
    """An error annotation on each line, or nothing for a pass. GitHub shows a step's first ten, and logs them all."""
    error = wording.run_error(report)
    lines = [_annotation(error, title="decodercheck could not check")] if error else []
    lines += [_problem(report, results) for results in wording.problems(report) if results[0].status != "xfail"]
    return "".join(lines)


def inert(text: str) -> str:
    """`text` between two lines that keep the runner from obeying it. Print it whole, to one stream."""
    token = secrets.token_hex(16)
    return f"::stop-commands::{token}\n{text}\n::{token}::\n"


def _problem(report: Report, results: list[Result]) -> str:
    first = results[0]
    rows = [f"{label}: {value}" for label, value in wording.problem_rows(report, *results)]
    title = f"{first.status.upper()} {first.law} of {wording.subject_label(report, first.subject, first.dtype)}"
    return _annotation("\n".join([first.statement, *rows]), file=_file_of(first.subject), title=title)


def _annotation(message: str, **properties: str | None) -> str:
    given = [f"{name}={one_line(value).translate(_PROPERTY_ESCAPES)}" for name, value in properties.items() if value]
    return f"::error {','.join(given)}::{printable(message).translate(_MESSAGE_ESCAPES)}\n"


def _file_of(subject: str) -> str | None:
    """From the top of the repository, which a step's working folder may be below."""
    top = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    for end in reversed(list(_AFTER_A_PATH.finditer(subject))):
        name = subject[: end.start()]
        if os.path.isfile(name):  # noqa: PTH113  # Path raises on text that is no path
            path = Path(name).resolve()
            return path.relative_to(top).as_posix() if path.is_relative_to(top) else None
    return None
