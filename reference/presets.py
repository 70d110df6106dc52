"""Published architectures, as `Spec` fields."""

from typing import Any

from .spec import WEIGHT_FIELDS, Spec, SpecError

# A preset states only what every member of its family shares, so it can describe a model of any size.
PRESETS: dict[str, dict[str, Any]] = {
    # Vaswani et al. 2017, "Attention Is All You Need"
    "original": {
        "norm_placement": "post",
        "norm": "layer",
        "positions": "sinusoidal",
        "activation": "relu",
        "scale_embeddings": True,
        "tie_embeddings": True,
    },
    # Radford et al. 2019, "Language Models are Unsupervised Multitask Learners"
    "gpt2": {
        "norm_placement": "pre",
        "norm": "layer",
        "norm_eps": 1e-5,
        "positions": "learned",
        "activation": "gelu_tanh",
        "tie_embeddings": True,
    },
    # Touvron et al. 2023, "Llama 2"; with a window, Jiang et al. 2023, "Mistral 7B"
    "llama": {
        "norm_placement": "pre",
        "norm": "rms",
        "positions": "rope",
        "rope_fraction": 1.0,
        "activation": "swiglu",
        "attention_bias": False,
        "ff_bias": False,
    },
    # Chowdhery et al. 2022, "PaLM: Scaling Language Modeling with Pathways"
    "palm": {
        "norm_placement": "parallel",
        "shared_norm": True,
        "norm": "layer",
        "norm_bias": False,
        "positions": "rope",
        "rope_fraction": 1.0,
        "kv_heads": 1,
        "activation": "swiglu",
        "attention_bias": False,
        "ff_bias": False,
        "tie_embeddings": True,
    },
    # Hoffmann et al. 2022, after Rae et al. 2021. The reference lacks its Transformer-XL positions, so none are stated.
    "chinchilla": {"norm_placement": "pre", "norm": "rms"},
    # Gemma Team 2024, "Gemma 2: Improving Open Language Models at a Practical Size"
    "gemma2": {
        "norm_placement": "sandwich",
        "norm": "rms",
        "norm_eps": 1e-6,
        "gain_offset": 1,
        "positions": "rope",
        "rope_fraction": 1.0,
        "global_every": 2,
        "attention_softcap": 50.0,
        "activation": "geglu_tanh",
        "attention_bias": False,
        "ff_bias": False,
        "scale_embeddings": True,
        "tie_embeddings": True,
        "logit_softcap": 30.0,
    },
}
# Jiang et al. 2024, "Mixtral of Experts"
PRESETS["mixtral"] = PRESETS["llama"] | {"active_experts": 2, "renormalise_experts": True}
_TINY_SIZES: dict[str, dict[str, Any]] = {
    "gpt2": {"max_length": 512},
    "llama": {"kv_heads": 2, "ff_width": 176},
    "chinchilla": {"positions": "rope", "activation": "gelu"},
    "gemma2": {"kv_heads": 2, "ff_width": 176, "window": 8},
    "mixtral": {"kv_heads": 2, "ff_width": 48, "experts": 4},
}


def preset(name: str, /, **changes: Any) -> Spec:
    """A tiny member of the named family, with any fields changed."""
    if not isinstance(name, str) or name not in PRESETS:
        raise SpecError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
    fields = PRESETS[name] | changes
    sizes = dict(_TINY_SIZES.get(name, {}))
    if "heads" in changes:
        sizes.pop("kv_heads", None)  # it might not divide the new count
    # A family's members differ in biases and tying, so a preset gives those to its reference without stating them.
    return Spec.of(sizes | fields).stating(PRESETS[name].keys() - WEIGHT_FIELDS | changes.keys())
