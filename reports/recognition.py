"""Telling an earlier report from a user's file, by its content."""

import re
from pathlib import Path

_HEAD_BYTES = 2**20
_ENVIRONMENT = r'"environment":\s*\{[^[]*?"packages":\s*\{[^[]*?"profile":[^[]*?"seed":'
_PATTERNS = {
    # As written, even if truncated or in a merge conflict; or with its keys sorted by a formatter.
    "json": r'\{\s*("schema_version":\s*\d+,\s*)?' + _ENVIRONMENT,
    "html": r'<!doctype html>.*?<p class="brand">decodercheck</p>',
    "junit": r'<\?xml[^>]*>\s*<testsuites name="decodercheck"',
    "markdown": r"## \S+ decodercheck: (PASS|FAIL|ERROR)\s",
}


def holds_report(path: Path, kind: str) -> bool:
    """Whether the file is a report of this `kind`, or is empty, as `mktemp` leaves one."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(_HEAD_BYTES).lstrip()
    return not head or re.match(_PATTERNS[kind], head, re.DOTALL) is not None
