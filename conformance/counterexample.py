"""A failing case on disk: its random draws as tensors, and the rest as JSON in the safetensors header."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from .cases import Case
from .errors import DecoderCheckError
from .reference import Spec
from .reports import write_atomically

_KEY = "decodercheck"


class Counterexample(BaseModel):
    format_version: Literal[1] = 1
    law: str
    case: Case
    seed: int
    dtype: str
    device: str | None
    target: str | None  # None for an object that has no TARGET
    against: str | None
    has_against: bool
    spec: Spec | None
    stated: list[str]  # the spec's fields that were given
    sdpa: str | None = None
    sanitize: bool = False
    caller_passes_mask: bool = False

    def save(self, draws: Mapping[str, Tensor], folder: Path) -> Path:
        """Named by its content, so that it never replaces a different one."""
        # Older releases of safetensors write a broken header for no tensors.
        content = safetensors.torch.save(dict(draws) or {"none": torch.empty(0)}, {_KEY: self.model_dump_json()})
        path = folder / f"{self.law}-{hashlib.sha256(content).hexdigest()[:8]}.safetensors"
        write_atomically(path, content)
        return path


def load(path: Path) -> tuple[Counterexample, dict[str, Tensor]]:
    if not path.is_file():
        raise DecoderCheckError(f"There is no file {path}. Give the one named on a failure's replay line.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[_KEY])
            if fields["format_version"] > 1:
                raise DecoderCheckError(f"{path} was saved by a later release. Upgrade decodercheck.")
            return Counterexample.model_validate(fields), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise DecoderCheckError(
            f"{path} is not a whole counterexample ({type(error).__name__}: {error}). Run the check again to save one."
        ) from None
