"""How a graph is run: `[tool.decodercheck.onnx]`, and `model.onnx,key=value`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from ..settings import exists, read_table, split_target

Optimisation = Literal["none", "basic", "extended", "all"]
_TABLES = ("provider_options", "session_options", "names")


class GraphSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    provider: str | None = None
    provider_options: dict[str, str] = {}
    session_options: dict[str, str] = {}
    optimisation: Optimisation | None = None
    share_buffer: bool | None = None
    padding: Literal["any", "none"] = "any"
    allow_coupling: bool = False
    names: dict[str, str] = {}

    @field_validator(*_TABLES, mode="before")
    @classmethod
    def _as_text(cls, table: object) -> object:
        """The runtime takes every option as text, and true as 1."""
        if not isinstance(table, Mapping):
            return table
        truths = {"true": "1", "false": "0"}
        return {key: truths.get(str(value).lower(), str(value)) for key, value in flattened(table).items()}


def flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads an unquoted `a.b = ...` as a table in a table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = flattened(value) if isinstance(value, Mapping) else None
        flat |= {key: value} if inner is None else {f"{key}.{name}": each for name, each in inner.items()}
    return flat


def is_graph_target(target: str) -> bool:
    path = split_target(target)[0]
    return path.lower().endswith(".onnx") or (exists(path) and Path(path).expanduser().is_dir())


def read_settings(folder: Path, pairs: list[str]) -> GraphSettings:
    return read_table(GraphSettings, "ONNX", folder, pairs)
