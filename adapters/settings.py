"""Settings for a target that is a file: a table in `[tool.decodercheck]`, and `FILE,key=value`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from decodercheck.reference.spec_file import parse_toml

from .errors import AdapterError

Settings = TypeVar("Settings", bound=BaseModel)


def split_target(target: str) -> tuple[str, list[str]]:
    """The path, and each `key=value` after it."""
    parts = target.split(",")
    # A path may have commas of its own.
    found = (count for count in range(len(parts), 0, -1) if exists(",".join(parts[:count])))
    count = next(found, None) or next((index for index, part in enumerate(parts) if index and "=" in part), len(parts))
    return ",".join(parts[:count]), parts[count:]


def exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111  # Path raises on text that is no path


def require_file(path: Path) -> None:
    if not path.is_file():
        raise AdapterError(f"There is no file {path}. Check the path; it starts from {Path.cwd()}.")


def read_table(model: type[Settings], title: str, folder: Path, pairs: Iterable[str]) -> Settings:
    table = _project_table(title.lower(), folder)
    for key, _, value in (pair.partition("=") for pair in pairs):
        group, _, name = key.strip().partition(".")
        if name and not isinstance(table.setdefault(group, {}), dict):
            raise AdapterError(f"The {title} setting {group} has one value, so {key.strip()} cannot be set. Drop one.")
        table[group] = table[group] | {name: value.strip()} if name else value.strip()
    try:
        return model.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        raise AdapterError(
            f"The {title} setting {problem['loc'][0]} is wrong: {problem['msg'].removeprefix('Value error, ')}. "
            f"The settings are: {', '.join(model.model_fields)}."
        ) from None


def _project_table(name: str, folder: Path) -> dict[str, Any]:
    """From the pyproject.toml nearest to the working folder, or else to the target."""
    for start in (Path.cwd(), folder.resolve()):
        project = next(filter(Path.is_file, (each / "pyproject.toml" for each in (start, *start.parents))), None)
        if project and b"decodercheck" in project.read_bytes().replace(b"\0", b""):
            try:
                tools = parse_toml(project.read_text(encoding="utf-8-sig")).get("tool", {})
                if table := tools.get("decodercheck", {}).get(name):
                    return dict(table)
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                raise AdapterError(
                    f"Cannot read [tool.decodercheck.{name}] in {project}: {error}. Correct it."
                ) from None
    return {}
