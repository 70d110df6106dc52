"""Each family's config as `Spec` fields. A setting that no field can express is refused, never approximated."""

from collections.abc import Mapping
from typing import Any

from decodercheck.reference import PRESETS

from .errors import no_reference
from .limits import rope_parameters

Fields = dict[str, Any]

_PLAIN = {
    "relu": "relu",
    "relu2": "relu_squared",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
_GATED = {
    "sigmoid": "glu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
    "silu": "swiglu",
    "swish": "swiglu",
}
_SCALINGS = {"default": "none", "linear": "linear", "dynamic": "dynamic_ntk", "llama3": "llama3", "yarn": "yarn"}
_ROPE_FIELDS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_ROPE_CONSTANTS = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "mscale": 1,
    "partial_rotary_factor": 1,
}
_ADJACENT = {"rope_pairing": "adjacent"}
_NO_WINDOW = {"window": None, "global_every": None}


def _require(settings: Mapping[str, Any], **expected: Any) -> None:
    for name, value in expected.items():
        if settings.get(name, value) != value:
            raise no_reference(f"{name} = {settings[name]!r}")


def _activation(name: str, known: Mapping[str, str]) -> str:
    if name not in known:
        raise no_reference(f"the activation {name}")
    return known[name]


def _get_rope_setting(config: Any, name: str) -> Any:
    """transformers 5 keeps it in `rope_parameters`, and transformers 4 on the config. Only None means unset."""
    value = rope_parameters(config).get(name)
    return getattr(config, name, None) if value is None else value


def _rope(config: Any, *, partial: bool = False) -> Fields:
    rope = dict(rope_parameters(config))
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _SCALINGS:
        raise no_reference(f"{kind} RoPE scaling")
    fields = {"positions": "rope", "rope_base": _get_rope_setting(config, "rope_theta")}
    if partial:
        rope.pop("partial_rotary_factor", None)
        fraction = _get_rope_setting(config, "partial_rotary_factor")
        if fraction == 0:
            return {"positions": "none"}
        fields["rope_fraction"] = 1 if fraction is None else fraction
    if kind == "default":
        return fields
    _require(rope, **dict.fromkeys(rope.keys() - _ROPE_FIELDS) | _ROPE_CONSTANTS)
    trained = config.max_position_embeddings if kind == "dynamic" else rope.get("original_max_position_embeddings")
    # Some releases of transformers 4 take YaRN's factor from the two lengths, and others from the field.
    is_old_yarn = kind == "yarn" and trained and not hasattr(config, "rope_parameters")
    if is_old_yarn and rope["factor"] != config.max_position_embeddings / trained:
        raise no_reference("a YaRN factor that differs from the ratio of the lengths, under transformers 4")
    return fields | {"rope_scaling": _SCALINGS[kind], "rope_factor": rope["factor"], "trained_length": trained}


def _windows(config: Any) -> Fields:
    kinds = list(config.layer_types)
    if set(kinds) == {"full_attention"}:
        return _NO_WINDOW
    every = kinds.index("full_attention") + 1 if "full_attention" in kinds else None
    for layer, kind in enumerate(kinds, 1):
        if kind != ("full_attention" if every and layer % every == 0 else "sliding_attention"):
            raise no_reference("this order of layers with and without a window")
    return {"window": config.sliding_window, "global_every": every}


def _qwen_windows(config: Any) -> Fields:
    if hasattr(config, "layer_types"):
        return _windows(config)
    _require(vars(config), use_sliding_window=False)  # which layers it reaches depends on the release and the kernel
    return _NO_WINDOW


def shared(config: Any) -> Fields:
    if getattr(config, "use_bidirectional_attention", False) or getattr(config, "is_causal", True) is False:
        raise no_reference("bidirectional attention")
    return {
        "vocab": config.vocab_size,
        "width": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "max_length": getattr(config, "max_position_embeddings", None),
    }


def _llama_sizes(config: Any) -> Fields:
    return {
        "kv_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", None),
        "ff_width": config.intermediate_size,
    }


def _llama_kind(config: Any, activation: str | None = None, *, gated: bool = True, partial: bool = False) -> Fields:
    own = {
        "norm_eps": config.rms_norm_eps,
        "activation": _activation(activation or config.hidden_act, _GATED if gated else _PLAIN),
    }
    return PRESETS["llama"] | _llama_sizes(config) | _rope(config, partial=partial) | own


def _layer_norm_kind(config: Any, eps: float, *, gated: bool, partial: bool = False) -> Fields:
    """Llama's attention between LayerNorms."""
    own = {"norm_eps": eps, "activation": _activation(config.hidden_act, _GATED if gated else _PLAIN)}
    return _llama_sizes(config) | _rope(config, partial=partial) | own


def _biases(attention: bool, feed_forward: bool = False) -> Fields:
    return {"attention_bias": attention, "ff_bias": feed_forward}


def llama(config: Any) -> Fields:
    return _llama_kind(config) | _biases(config.attention_bias, config.mlp_bias)


def arcee(config: Any) -> Fields:
    return _llama_kind(config, gated=False) | _biases(config.attention_bias, config.mlp_bias)


def helium(config: Any) -> Fields:
    return llama(config) | _ADJACENT


def ernie4_5(config: Any) -> Fields:
    return _llama_kind(config) | _biases(config.use_bias, config.use_bias) | _ADJACENT


def seed_oss(config: Any) -> Fields:
    return _llama_kind(config) | _biases(config.attention_bias or config.attention_out_bias, config.mlp_bias)


def glm(config: Any) -> Fields:
    return _llama_kind(config, partial=True) | _biases(config.attention_bias) | _ADJACENT


def glm4(config: Any) -> Fields:
    return glm(config) | {"norm_placement": "sandwich"}


def mistral(config: Any) -> Fields:
    return _llama_kind(config) | {"window": config.sliding_window}


def mixtral(config: Any) -> Fields:
    return mistral(config) | {"experts": config.num_local_experts, "active_experts": config.num_experts_per_tok}


def phi3(config: Any) -> Fields:
    return _llama_kind(config, partial=True) | {"window": config.sliding_window}


def qwen2(config: Any) -> Fields:
    return _llama_kind(config) | _qwen_windows(config) | _biases(attention=True)


def qwen3(config: Any) -> Fields:
    return qwen2(config) | _biases(config.attention_bias) | {"qk_norm": True}


def qwen3_moe(config: Any) -> Fields:
    _require(vars(config), decoder_sparse_step=1, mlp_only_layers=[], use_sliding_window=False)
    return qwen3(config) | {
        "ff_width": config.moe_intermediate_size,
        "experts": config.num_experts,
        "active_experts": config.num_experts_per_tok,
        "renormalise_experts": config.norm_topk_prob,
    }


def gemma(config: Any, activation: str | None = None) -> Fields:
    own = {"gain_offset": 1, "scale_embeddings": True}
    return _llama_kind(config, activation) | _biases(config.attention_bias) | own


def gemma2(config: Any) -> Fields:
    alternating = {"window": config.sliding_window, "global_every": 2}
    own = {
        "norm_placement": "sandwich",
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "attention_softcap": config.attn_logit_softcapping,
        "logit_softcap": config.final_logit_softcapping,
    }
    windows = _windows(config) if hasattr(config, "layer_types") else alternating
    return gemma(config, config.hidden_activation) | windows | own


def olmo(config: Any) -> Fields:
    _require(vars(config), clip_qkv=None)
    return _layer_norm_kind(config, 1e-5, gated=True) | _biases(config.attention_bias) | {"norm_bias": False}


def cohere(config: Any) -> Fields:
    if config.use_qk_norm:
        raise no_reference("use_qk_norm, with a gain for each head")
    own = {"norm_placement": "parallel", "norm_bias": False, "logit_scale": config.logit_scale} | _ADJACENT
    return _layer_norm_kind(config, config.layer_norm_eps, gated=True) | _biases(config.attention_bias) | own


def stablelm(config: Any) -> Fields:
    _require(vars(config), qk_layernorm=False)  # each head has a norm of its own
    own = {"norm_placement": "parallel" if config.use_parallel_residual else "pre", "head_size": None}
    own |= _biases(config.use_qkv_bias)
    return _layer_norm_kind(config, config.layer_norm_eps, gated=True, partial=True) | own


def phi(config: Any) -> Fields:
    own = {"norm_placement": "parallel", "qk_norm": config.qk_layernorm, "head_bias": True}
    return _layer_norm_kind(config, config.layer_norm_eps, gated=False, partial=True) | own


def starcoder2(config: Any) -> Fields:
    own = _biases(config.use_bias, config.use_bias) | {"window": config.sliding_window}
    return _layer_norm_kind(config, config.norm_epsilon, gated=False) | own


def falcon(config: Any) -> Fields:
    _require(vars(config), alibi=False)  # it scales the slopes along with the scores, and rounds them to bfloat16
    is_new = config.new_decoder_architecture
    own = {
        "kv_heads": 1 if config.multi_query and not is_new else config.num_kv_heads,
        "ff_width": config.ffn_hidden_size,
        "norm_placement": "parallel" if config.parallel_attn else "pre",
        "shared_norm": not is_new or config.num_ln_in_parallel_attn == 1,
        "norm_eps": config.layer_norm_epsilon,
        "activation": _activation(config.activation, _PLAIN),
    }
    return _rope(config) | _biases(config.bias, config.bias) | own


def opt(config: Any) -> Fields:
    _require(vars(config), word_embed_proj_dim=config.hidden_size)
    return _biases(config.enable_bias, config.enable_bias) | {
        "positions": "learned",
        "ff_width": config.ffn_dim,
        "norm_placement": "pre" if config.do_layer_norm_before else "post",
        "final_norm": config.do_layer_norm_before and not config._remove_final_layer_norm,
        "norm_bias": config.layer_norm_elementwise_affine,
        "activation": _activation(config.activation_function, _PLAIN),
    }


def biogpt(config: Any) -> Fields:
    return {
        "positions": "learned",
        "ff_width": config.intermediate_size,
        "norm_eps": 1e-5,  # its norms do not read layer_norm_eps
        "activation": _activation(config.hidden_act, _PLAIN),
        "scale_embeddings": config.scale_embedding,
    }


def _gpt_kind(config: Any) -> Fields:
    return {
        "ff_width": config.n_inner,
        "norm_eps": config.layer_norm_epsilon,
        "activation": _activation(config.activation_function, _PLAIN),
    }


def gpt2(config: Any) -> Fields:
    _require(vars(config), scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return PRESETS["gpt2"] | _gpt_kind(config)


def gpt_bigcode(config: Any) -> Fields:
    return gpt2(config) | {"kv_heads": 1 if config.multi_query else None}


def gptj(config: Any) -> Fields:
    head_size = config.n_embd // config.n_head
    fraction = (config.rotary_dim or 0) / head_size
    if int(head_size * fraction) != config.rotary_dim:
        raise no_reference(f"rotary_dim = {config.rotary_dim}")
    return _gpt_kind(config) | {
        "norm_placement": "parallel",
        "positions": "rope",
        "rope_pairing": "adjacent",
        "rope_fraction": fraction,
        "attention_bias": False,
        "head_bias": True,
    }


def gpt_neox(config: Any) -> Fields:
    return _rope(config, partial=True) | {
        "norm_placement": "parallel" if config.use_parallel_residual else "pre",
        "shared_norm": False,
        "ff_width": config.intermediate_size,
        "norm_eps": config.layer_norm_eps,
        "activation": _activation(config.hidden_act, _PLAIN),
        "attention_bias": config.attention_bias,
    }


def mpt(config: Any) -> Fields:
    attention = vars(config.attn_config)
    _require(attention, alibi=True, alibi_bias_max=8, attn_type="multihead_attention")
    _require(attention, clip_qkv=None, qk_ln=False, prefix_lm=False)
    _require(vars(config), expansion_ratio=4, no_bias=True, logit_scale=None)
    return {
        "max_length": config.max_seq_len,
        "positions": "alibi",
        "norm_eps": config.layer_norm_epsilon,
        "norm_bias": False,
        "attention_scale": attention["softmax_scale"],
        "activation": "gelu",
        "attention_bias": False,
        "ff_bias": False,
    }
