"""A transformers model in the reference's terms: its `Spec`, and where each weight goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from decodercheck.reference import Spec, SpecError

from ..errors import Unsupported
from . import fields, weight_maps
from .errors import no_reference

_FAMILIES = {
    "arcee": (fields.arcee, weight_maps.LLAMA),
    "biogpt": (fields.biogpt, weight_maps.BIOGPT),
    "cohere": (fields.cohere, weight_maps.LLAMA),
    "ernie4_5": (fields.ernie4_5, weight_maps.LLAMA),
    "falcon": (fields.falcon, weight_maps.FALCON),
    "gemma": (fields.gemma, weight_maps.LLAMA),
    "gemma2": (fields.gemma2, weight_maps.GEMMA2),
    "glm": (fields.glm, weight_maps.GLM),
    "glm4": (fields.glm4, weight_maps.GLM4),
    "gpt2": (fields.gpt2, weight_maps.GPT2),
    "gpt_bigcode": (fields.gpt_bigcode, weight_maps.GPT_BIGCODE),
    "gpt_neox": (fields.gpt_neox, weight_maps.GPT_NEOX),
    "gptj": (fields.gptj, weight_maps.GPTJ),
    "helium": (fields.helium, weight_maps.QWEN2),
    "llama": (fields.llama, weight_maps.LLAMA),
    "mistral": (fields.mistral, weight_maps.LLAMA),
    "mixtral": (fields.mixtral, weight_maps.MIXTRAL),
    "mpt": (fields.mpt, weight_maps.MPT),
    "olmo": (fields.olmo, weight_maps.OLMO),
    "opt": (fields.opt, weight_maps.OPT),
    "phi": (fields.phi, weight_maps.PHI),
    "phi3": (fields.phi3, weight_maps.PHI3),
    "qwen2": (fields.qwen2, weight_maps.QWEN2),
    "qwen3": (fields.qwen3, weight_maps.QWEN3),
    "qwen3_moe": (fields.qwen3_moe, weight_maps.QWEN3_MOE),
    "seed_oss": (fields.seed_oss, weight_maps.SEED_OSS),
    "stablelm": (fields.stablelm, weight_maps.QWEN2),
    "starcoder2": (fields.starcoder2, weight_maps.STARCODER2),
}


@dataclass(frozen=True)
class Family:
    spec: Spec
    weight_map: weight_maps.WeightMap

    def weights(self, theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.weight_map.apply(theirs, self.spec)


def family_of(config: Any) -> Family:
    if config.model_type not in _FAMILIES:
        raise Unsupported(f"There is no weight map for {config.model_type}. Give --spec or --against.")
    own, weight_map = _FAMILIES[config.model_type]
    try:
        tied = {"tie_embeddings": bool(config.tie_word_embeddings)}  # a preset's is only the usual choice
        spec = Spec.of(fields.shared(config) | own(config) | tied)
    except (AttributeError, KeyError, SpecError) as error:  # another release's config, or a value out of range
        raise no_reference(f"this {config.model_type} config ({str(error).rstrip('.')})") from None
    return Family(spec.stating(Spec.model_fields), weight_map)


def spec_of(config: Any) -> Spec:
    return family_of(config).spec
