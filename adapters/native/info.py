"""What a native decoder says of itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from decodercheck.reference import PRESETS, Spec, SpecError
from decodercheck.reference.spec_file import parse_toml, spec_from_fields

from ..errors import AdapterError
from .child import abi

_CHOICES = {"dtype": len(abi.DTYPES), "memory": 2, "steps": 3}
_LARGEST = 2**24


@dataclass(frozen=True)
class Info:
    asked: torch.dtype
    dtype: torch.dtype
    sizes: Mapping[str, int]  # those that are stated
    spec_text: str
    max_batch: int
    memory: int
    steps: int
    float32_output: bool
    last_position_only: bool
    tf32: bool
    has_weights: bool

    @classmethod
    def of(cls, fields: dict[str, Any], asked: torch.dtype) -> "Info":
        text = (fields.pop("spec") or b"").decode(errors="replace")
        for name, value in fields.items():
            if not 0 <= value < _CHOICES.get(name, _LARGEST + 1):
                raise AdapterError(f"dc_describe sets {name} to {value}, which is out of range. Correct it.")
        sizes = {name: size for name in abi.SIZES if (size := fields.pop(name))}
        if not sizes.keys() & {"vocab", "width"}:
            raise AdapterError(
                "dc_describe does not say what the decoder takes. Set vocab, or width for hidden states."
            )
        dtype = getattr(torch, abi.DTYPES[fields.pop("dtype")])
        return cls(asked, dtype, sizes, text, **fields)

    @property
    def vocab(self) -> int | None:
        return self.sizes.get("vocab")

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.float32 if self.float32_output else self.dtype

    def output_shape(self, batch: int, length: int) -> tuple[int, int, int]:
        return batch, 1 if self.last_position_only else length, self.vocab or self.sizes["width"]

    @property
    def weights(self) -> int:
        width = self.sizes.get("width", 256)
        return (12 * self.sizes.get("layers", 2) * width + (self.vocab or 0)) * width

    def spec(self) -> Spec | None:
        if not self.spec_text:
            return None
        try:
            fields = {"preset": self.spec_text} if self.spec_text in PRESETS else parse_toml(self.spec_text)
            return spec_from_fields(fields | {"vocab": None} | dict(self.sizes))
        except SpecError as error:
            raise AdapterError(f"In the spec and sizes from dc_describe: {error}") from None
        except ValueError as error:
            raise AdapterError(
                f"The spec from dc_describe is neither a preset ({', '.join(PRESETS)}) nor TOML: {error}. Correct it."
            ) from None
