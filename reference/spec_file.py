"""Reading a `Spec` from a preset's name or a file."""

import json
import sys
from pathlib import Path
from typing import Any

from .presets import PRESETS, preset
from .spec import Spec, SpecError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 2**20
parse_toml = tomllib.loads


def spec_from_fields(fields: dict[str, Any]) -> Spec:
    return preset(fields.pop("preset"), **fields) if "preset" in fields else Spec.of(fields)


def load_spec(source: str | Path) -> Spec:
    """A preset by name, or a TOML or JSON file of fields, which may start from `preset = NAME`."""
    if source in PRESETS:
        return preset(str(source))
    path = Path(source).expanduser()
    if not path.is_file():
        raise SpecError(
            f"The spec {source} is neither a file nor a preset. "
            f"Give a .toml or .json file, or one of {', '.join(PRESETS)}."
        )
    if path.stat().st_size > MAX_BYTES:
        raise SpecError(f"The spec {path} is over 1 MiB. Give a short .toml or .json file of fields.")
    parse = json.loads if path.suffix.lower() == ".json" else parse_toml
    try:
        fields = parse(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise SpecError(f"Cannot read the spec {path}: {error}. Save it as UTF-8 TOML or JSON.") from None
    if not isinstance(fields, dict) or not fields:
        raise SpecError(f'The spec {path} holds no fields. Write some, such as preset = "llama".')
    try:
        return spec_from_fields(fields)
    except SpecError as error:
        raise SpecError(f"In the spec {path}: {error}") from None
