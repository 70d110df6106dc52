"""What is stated about a graph: in the metadata of our exports, or in the config.json beside it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import isclose
from pathlib import Path
from statistics import mode
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel, ValidationError

from decodercheck.reference import Spec

from ..errors import AdapterError
from ..hf.limits import stated_limits
from ..protocol import Limits
from ..sites import NormSite, Structure
from .files import read_json

METADATA_KEY = "decodercheck"
_ROPE_INPUT_KEY = "com.microsoft.genai.rope_context_length_input"
_ROPE_BOUNDARY_KEY = "com.microsoft.genai.original_context_length"
_EPSILON = re.compile("(norm|ln|rms).*eps")
_SAME_EPS, _LEAST_EPS = 0.05, 1.2e-7  # float16 holds a small epsilon no closer


class Stated(BaseModel):
    limits: Limits = Limits()
    aligns_padding: bool = False
    spec: dict[str, Any] | None = None
    epsilons: list[float] = []

    @classmethod
    def of(cls, metadata: Mapping[str, str], path: Path | None, vocab: int | None, layers: int | None) -> "Stated":
        if METADATA_KEY in metadata:
            try:
                return cls.model_validate_json(metadata[METADATA_KEY])
            except ValidationError:
                raise AdapterError(f"The graph's {METADATA_KEY} metadata is damaged. Export it again.") from None
        if path is None:
            return cls()
        folder = path.parent.parent if path.parent.name == "onnx" else path.parent
        config = read_json(folder / "config.json") or {}
        config = config.get("text_config") or config
        depth = next((config[key] for key in ("num_hidden_layers", "n_layer", "n_layers") if key in config), None)
        if not vocab or config.get("vocab_size") != vocab or (layers and depth not in (None, layers)):
            return cls()  # it describes some other model
        epsilons = [value for key, value in config.items() if _EPSILON.search(key) and isinstance(value, float)]
        return cls(limits=stated_limits(SimpleNamespace(**config)), epsilons=epsilons)

    def full_spec(self) -> Spec | None:
        return None if self.spec is None else Spec.of(self.spec)

    def holding(self, structure: Structure) -> Structure:
        """A graph's norm declares nothing but what it does, so it is held to the config and to its fellows."""
        stream = [norm for norm in structure.norms if norm.on_stream]
        by_site = {norm.site: norm for norm in stream}
        places: dict[tuple[int, int], list[NormSite]] = {}
        for block in structure.blocks:
            for place, step in enumerate(block.norms):
                places.setdefault((len(block.norms), place), []).extend(filter(None, [by_site.get(step.site)]))
        for fellows in places.values():
            for field in ("centres", "eps"):
                if not all(_same(getattr(norm, field), getattr(fellows[0], field)) for norm in fellows):
                    usual = mode(getattr(norm, field) for norm in stream)
                    by_site |= {norm.site: replace(by_site[norm.site], **{field: usual}) for norm in fellows}
        for site, norm in by_site.items():
            if norm.eps and self.epsilons and not any(_same(norm.eps, eps) for eps in self.epsilons):
                by_site[site] = replace(norm, eps=self.epsilons[0])
        return replace(structure, norms=tuple(by_site.get(norm.site, norm) for norm in structure.norms))


def get_metadata_names(metadata: Mapping[str, str]) -> dict[str, str]:
    """The input names that onnxruntime-genai's metadata declares, each with its standard name."""
    return {metadata[_ROPE_INPUT_KEY]: "total_sequence_length"} if _ROPE_INPUT_KEY in metadata else {}


def apply_rope_boundary(limits: Limits, metadata: Mapping[str, str]) -> Limits:
    """A LongRoPE graph switches its tables past this length, and onnxruntime-genai then recomputes the cache."""
    if (text := metadata.get(_ROPE_BOUNDARY_KEY)) is None:
        return limits
    if not text.isdecimal() or not (boundary := int(text)):
        raise AdapterError(f"The graph's {_ROPE_BOUNDARY_KEY} metadata must be a positive integer, got {text!r}.")
    # The graph takes the total length as an input, so unlike a trace it is valid past the boundary.
    length = None if limits.length == boundary else limits.length
    return replace(limits, length=length, steady_length=boundary, landmarks=(*limits.landmarks, boundary))


def _same(first: float | None, second: float | None) -> bool:
    return isclose(first or 0, second or 0, rel_tol=_SAME_EPS, abs_tol=_LEAST_EPS)
