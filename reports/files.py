"""Reports on disk."""

import os
import re
import uuid
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from .errors import ReportError
from .migration import migrate_report
from .model import Report
from .recognition import holds_report

Kind = Literal["json", "html", "junit", "markdown"]
LARGEST_BYTES = 256 * 2**20
NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}  # JSON has no such numbers, so they are strings
_RENDERERS = {"html": ".page", "junit": ".junit", "markdown": ".markdown"}
_SAVE_AGAIN = "Write it again with --json."
_NOT_UTF8 = f"is not UTF-8 text: it may be UTF-16, as Windows PowerShell saves it, or binary. {_SAVE_AGAIN}"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with the whole of `content`, or leave it as it was."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device, such as /dev/stdout, must not be replaced
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_report(report: Report, path: str | Path, kind: Kind) -> None:
    """Write `report` to a new file or over an earlier report, or append it to the summary of a GitHub step.

    Raises `ReportError` if `path` holds anything else.
    """
    if kind not in get_args(Kind):
        raise ValueError(f"There is no {kind!r} report. Choose from {', '.join(get_args(Kind))}.")
    path = Path(path).expanduser()
    check_report_path(path, kind)
    if kind == "json":
        write_json(report, path)
    elif kind == "markdown" and _is_step_summary(path):
        _append_summary(report, path)
    else:
        write_atomically(path, import_module(_RENDERERS[kind], __package__).render(report).encode())


def check_report_path(path: Path, kind: Kind) -> None:
    """Raise `ReportError` if writing a report of this `kind` to `path` would destroy anything but an earlier one."""
    if not path.is_file() or _is_our_output(path) or (kind == "markdown" and _is_step_summary(path)):
        return
    if not holds_report(path, kind):
        raise ReportError(
            f"{path} is not an earlier {kind} report, and would be lost. Pass another path, or delete it."
        )


def discard_report(path: Path, kind: Kind) -> None:
    """Remove the earlier report that `write_report` would replace."""
    is_descriptor = path.parent.resolve().name == "fd" and path.name.isdecimal()  # its name would be lost with it
    if path.is_file() and not (is_descriptor or _is_step_summary(path) or _is_our_output(path)):
        check_report_path(path, kind)
        path.resolve().unlink()


def _is_step_summary(path: Path) -> bool:
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    return bool(summary and Path(summary).resolve() == path.resolve())


def _is_our_output(path: Path) -> bool:
    """As /dev/stdout is, where the shell has sent that to a file."""
    return any(os.path.samestat(path.stat(), os.fstat(stream)) for stream in (1, 2))


def write_json(report: Report, path: str | Path) -> None:
    write_atomically(Path(path), to_json(_portable(report.model_dump()), indent=2) + b"\n")


def _portable(value: Any) -> Any:
    """Spell out what JSON in UTF-8 cannot hold: infinities, NaN, and the surrogates of an undecodable file name."""
    if isinstance(value, dict):
        return {_portable(key): _portable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(each) for each in value]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return NOT_FINITE.get(str(value), value) if isinstance(value, float) else value


def _append_summary(report: Report, path: Path) -> None:
    from .markdown import SUMMARY_BYTES, render

    with path.open("ab") as file:
        gap = b"\n\n" * bool(file.tell())  # ends any table or HTML block before ours
        room = SUMMARY_BYTES - file.tell() - len(gap)
        content = render(report, room).encode()
        if len(content) <= room:  # or GitHub would drop what is there already
            file.write(gap + content)


def read_report(path: str | Path) -> Report:
    """Raises `ReportError`, whatever is wrong with the file."""
    fields = _parsed(path, _text(path))
    if not isinstance(fields, dict) or "schema_version" not in fields:
        raise ReportError(f"{path} is JSON, but not a report: it has no schema_version. Give a file that --json wrote.")
    version, known = fields["schema_version"], Report.model_fields["schema_version"].default
    if isinstance(version, int) and version > known:
        raise ReportError(f"{path} has schema_version {version}, and this release reads {known}. Upgrade decodercheck.")
    try:
        return migrate_report(Report.model_validate(fields))
    except ValidationError as error:
        first, *others = error.errors()
        field = ".".join(map(str, first["loc"]))
        more = f" ({len(others) + 1} fields are wrong)" * bool(others)
        raise ReportError(f"{path} has a wrong field, {field}: {first['msg']}{more}. {_SAVE_AGAIN}") from error


def _text(path: str | Path) -> str:
    too_large = f"{path} is past the limit of {LARGEST_BYTES // 2**20} MiB for a report. Check the path."
    file = Path(path)
    try:
        if file.is_dir():
            raise ReportError(f"{path} is a folder. Name a file that --json wrote.")
        if file.stat().st_size > LARGEST_BYTES:
            raise ReportError(too_large)
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(LARGEST_BYTES + 1)  # a pipe has no size
    except FileNotFoundError as error:
        raise ReportError(f"There is no file {path}. Check the path, or write it with --json.") from error
    except OSError as error:
        raise ReportError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        is_cut = error.reason == "unexpected end of data"
        raise ReportError(f"{path} is truncated. {_SAVE_AGAIN}" if is_cut else f"{path} {_NOT_UTF8}") from error
    if len(text) > LARGEST_BYTES:
        raise ReportError(too_large)
    return text


def _parsed(path: str | Path, text: str) -> Any:
    try:
        return from_json(text.rstrip())  # a final newline would hide that a string was cut short
    except ValueError as error:
        raise ReportError(f"{path} {_why_not_json(text, str(error))}") from error


def _why_not_json(text: str, complaint: str) -> str:
    if not text.strip():
        return f"is empty. {_SAVE_AGAIN}"
    if "\0" in text:
        return _NOT_UTF8
    if re.search("^<{7} ", text, re.MULTILINE):
        return "has git conflict markers. Keep one side whole, or write it again with --json."
    if complaint.startswith("EOF"):
        return f"is truncated: {complaint}. {_SAVE_AGAIN}"
    return f"is not JSON: {complaint}. Give a file that --json wrote."
