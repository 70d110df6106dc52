"""`[tool.decodercheck]`, and the options that override it."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from ..errors import DecoderCheckError
from .arguments import get_option

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

OneOrMore = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class LatencySettings(BaseModel):
    """What is left out keeps the default of `bench`."""

    model_config = ConfigDict(extra="forbid")

    batch: int | list[int] | None = None
    prompt: int | list[int] | None = None
    gate: bool | None = None
    max_slowdown: float | None = None
    max_seconds: float | None = None
    threads: int | None = None


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    targets: OneOrMore = []
    against: OneOrMore = []
    dtypes: OneOrMore = []
    spec: str | None = None
    device: str | None = None
    profile: str = "default"
    seed: int = 0
    laws: OneOrMore = []
    require: OneOrMore = []
    xfail: dict[str, str] = {}
    inputs: str | None = None
    max_length: int | None = None
    sdpa: str | None = None
    sanitize: bool = False
    timeout: float | None = None
    caller_passes_mask: bool = False
    baseline: str | None = None
    bench: bool = False
    latency: LatencySettings = LatencySettings()
    # These two are read when a file is opened.
    onnx: dict[str, Any] = {}
    native: dict[str, Any] = {}


def read_settings_by_group(config: pytest.Config, project: Path | None) -> list[Settings]:
    """Return the settings of the targets that the table lists and those of the others, in the targets' order."""
    table = _from_project(project) if project else Settings()
    groups: dict[bool, list[str]] = {}
    for target in get_option(config, "targets") or table.targets:
        groups.setdefault(_is_listed(target, table), []).append(target)
    return [read_settings(config, project, targets) for targets in groups.values()]


def read_settings(config: pytest.Config, project: Path | None, targets: list[str] | None = None) -> Settings:
    settings = _from_project(project) if project else Settings()
    given = {name: get_option(config, name) for name in Settings.model_fields}
    given["targets"] = targets or given["targets"]
    if settings.targets and not all(_is_listed(target, settings) for target in given["targets"] or ()):
        # These describe the project's own decoders, not the one named now.
        own: dict[str, Any] = {"against": [], "spec": None, "xfail": {}, "inputs": None, "baseline": None}
        own["caller_passes_mask"] = False
        settings = settings.model_copy(update=own)
    settings = settings.model_copy(update={name: value for name, value in given.items() if value is not None})
    if not settings.targets and any(value is not None for value in given.values()):
        raise DecoderCheckError(
            "No decoder is named. Pass --decoder TARGET (--decodercheck TARGET if the project has its own --decoder), "
            "or set targets in [tool.decodercheck]."
        )
    return settings


def _is_listed(target: str, table: Settings) -> bool:
    return _normalize_target(target) in map(_normalize_target, table.targets)


def _normalize_target(target: str) -> str:
    """Resolve the path in `target`, so that `./model.py:build` equals `model.py:build`."""
    return re.sub(
        r"^(hf:|hf-tiny:|reference:)?([^:,]+)", lambda match: f"{match[1]}{os.path.realpath(match[2])}", target
    )


def _from_project(project: Path) -> Settings:
    try:
        table = tomllib.loads(project.read_text(encoding="utf-8-sig")).get("tool", {}).get("decodercheck", {})
        if isinstance(table.get("xfail"), dict):
            table["xfail"] = _flattened(table["xfail"])
        settings = Settings.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        table_type = LatencySettings if key.startswith("latency.") else Settings
        hint = f"The keys are: {', '.join(table_type.model_fields)}."
        if key.startswith("xfail"):
            hint = 'An expected failure needs a reason: xfail = { "cache.chunked" = "why" }.'
        raise DecoderCheckError(f"In [tool.decodercheck] of {project}, {key}: {problem['msg']}. {hint}") from None
    except (ValueError, AttributeError) as error:
        raise DecoderCheckError(f"Cannot read [tool.decodercheck] in {project}: {error}. Correct it.") from None
    settings.targets = [_anchored(target, project.parent) for target in settings.targets]
    settings.against = [_anchored(target, project.parent) for target in settings.against]
    settings.spec = settings.spec and _anchored(settings.spec, project.parent)
    settings.inputs = settings.inputs and _anchored(settings.inputs, project.parent)
    settings.baseline = settings.baseline and os.path.relpath(project.parent / Path(settings.baseline).expanduser())
    return settings


def _flattened(table: dict[str, Any]) -> dict[str, Any]:
    """TOML reads an unquoted `cache.chunked = ...` as a table in a table."""
    flat = {key: value for key, value in table.items() if not isinstance(value, dict)}
    return flat | {f"{key}.{name}": each for key in table.keys() - flat.keys() for name, each in table[key].items()}


def _anchored(text: str, root: Path) -> str:
    """A path in the project's file starts from that file, wherever pytest is run."""
    scheme = next((each for each in ("hf:", "hf-tiny:", "reference:") if text.startswith(each)), "")
    graph, comma, settings = text.partition(",")
    if "=" in settings:
        return _anchored(graph, root) + comma + settings
    path, colon, factory = text.removeprefix(scheme).partition(":")
    if root == Path.cwd() or not (root / path).exists() or (colon and not path.endswith(".py")):
        return text
    return f"{scheme}{os.path.relpath(root / path)}{colon}{factory}"
