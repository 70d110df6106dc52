"""Each transformers family's Spec and weight map, in whichever release is installed."""

import pytest
import torch
import transformers
from helpers import IS_OLD, laws_with, result_of

from decodercheck import check
from decodercheck.adapters import Unsupported, WeightRule, adapt
from decodercheck.adapters.hf.families import _FAMILIES, family_of, spec_of
from decodercheck.adapters.reference import ReferenceOracle
from decodercheck.adapters.torch_module.precision import promoted

SIZES = {"vocab_size": 90, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 80, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
OWN_SIZES = {
    "biogpt": {"intermediate_size": 48},
    "falcon": {},
    "gemma2": GROUPED | {"sliding_window": 7, "attn_implementation": "eager"},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
    "mixtral": GROUPED | EXPERTS | {"num_local_experts": 3},
    "mpt": {"max_seq_len": 80},
    "opt": {"ffn_dim": 48},
    "qwen3_moe": GROUPED | EXPERTS | {"num_experts": 3, "moe_intermediate_size": 16},
}


def scaling(kind, **parameters):
    return {"rope_scaling": {"rope_type": kind, "factor": 4.0} | parameters}


YARN = scaling("yarn", original_max_position_embeddings=20)
LONGROPE = {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}}
FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}
VARIANTS = [(name, {}) for name in _FAMILIES] + [
    ("arcee", scaling("yarn", original_max_position_embeddings=20, mscale=1.0) | {"mlp_bias": True}),
    ("biogpt", {"scale_embedding": False}),
    ("cohere", {"attention_bias": True, "logit_scale": 0.3}),
    ("ernie4_5", {"use_bias": True, "head_dim": 16}),
    ("falcon", FALCON_40B),
    ("falcon", FALCON_40B | {"num_ln_in_parallel_attn": 1}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("gemma", {"num_key_value_heads": 1, "head_dim": 16, "hidden_act": "gelu"}),
    ("glm4", {"attention_bias": False, "partial_rotary_factor": 1.0}),
    ("gpt_bigcode", {"multi_query": False}),
    ("helium", {"attention_bias": True, "mlp_bias": True}),
    ("opt", {"do_layer_norm_before": False}),
    ("opt", {"_remove_final_layer_norm": True}),
    ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False, "activation_function": "gelu"}),
    ("phi", {"qk_layernorm": True, "partial_rotary_factor": 0.75}),
    ("phi", scaling("linear")),
    ("phi3", {"sliding_window": 7, "partial_rotary_factor": 0.5}),
    ("qwen2", YARN | {"tie_word_embeddings": True, "rope_theta": 500.0}),
    ("qwen3_moe", {"norm_topk_prob": True, "attention_bias": True}),
    ("seed_oss", {"attention_bias": False, "attention_out_bias": True}),
    ("stablelm", {"use_qkv_bias": True, "use_parallel_residual": True}),
    ("starcoder2", {"sliding_window": 7, "use_bias": False}),
]
if not IS_OLD:
    VARIANTS.append(("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0}))


def config_of(name, **changes):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release has no {name}")
    return transformers.AutoConfig.for_model(name, **SIZES | OWN_SIZES.get(name, GROUPED) | changes)


def model_of(name, **changes):
    return transformers.AutoModelForCausalLM.from_config(config_of(name, **changes))


def label(value):
    return ",".join(value) if isinstance(value, dict) else value


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=label)
def test_the_reference_equals_each_family_in_float64(name, changes):
    if name == "mpt" and IS_OLD:
        pytest.skip("its mask overflows in float64")
    with promoted():  # so that its own formulas fill its tables in float64
        model = model_of(name, **changes).double()
    theirs = adapt(model).variant(torch.float64, WeightRule(seed=0))
    ours = ReferenceOracle(theirs.spec, theirs.reference_weights(), torch.float64)
    tokens = torch.randint(3, 90, (2, 30))
    assert (ours.forward(tokens) - theirs.forward(tokens)).abs().max() < 1e-9


@pytest.mark.parametrize("name", ["qwen2", "opt", "olmo"])
def test_weights_that_the_map_fills_in_or_cuts_pass_the_laws(name):
    report = check(model_of(name), laws=["parity", "grad.parity", "norm", "residual"], profile="quick")
    assert report.verdict == "pass", report
    assert laws_with(report, "pass") >= {"parity.forward", "parity.blocks", "grad.parity"}


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("cohere", {"use_qk_norm": True}, "use_qk_norm"),
        ("falcon", {"alibi": True}, "alibi"),
        ("gemma", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gpt_bigcode", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("olmo", {"clip_qkv": 8.0}, "clip_qkv"),
        ("opt", {"word_embed_proj_dim": 16}, "word_embed_proj_dim"),
        ("phi3", LONGROPE, "longrope"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "order of layers|use_sliding_window"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("stablelm", {"qk_layernorm": True}, "qk_layernorm"),
    ],
    ids=label,
)
def test_what_no_spec_expresses_is_refused(name, changes, reason):
    with pytest.raises(Unsupported, match=f"no counterpart of .*({reason})"):
        spec_of(config_of(name, **changes))


def test_a_refusal_skips_parity_and_says_why():
    report = check(model_of("olmo", clip_qkv=0.1), laws=["parity", "shape"], profile="quick")
    assert report.verdict == "pass", report
    assert "clip_qkv" in result_of(report, "parity.forward").reason


def test_a_fused_layer_of_another_size_is_refused():
    with pytest.raises(Unsupported, match=r"qkv_proj.weight of shape \[63, 32\]"):
        family_of(config_of("phi3")).weights({"model.layers.0.self_attn.qkv_proj.weight": torch.zeros(63, 32)})


def test_experts_may_be_modules_of_their_own():
    weight = torch.zeros(48, 32)
    ours = family_of(config_of("mixtral")).weights({"model.layers.1.block_sparse_moe.experts.2.w3.weight": weight})
    assert list(ours) == ["blocks.1.feed_forward.experts.2.up.weight"]


def test_parity_catches_a_position_table_read_one_row_early():
    model = model_of("opt")
    model.model.decoder.embed_positions.offset = 1
    assert "parity.forward" in laws_with(check(model, laws="parity.forward", profile="quick"), "fail")


@pytest.mark.skipif(not IS_OLD, reason="later releases refuse to run Gemma 2 under sdpa")
def test_parity_catches_gemma2s_soft_cap_that_sdpa_drops():
    model = model_of("gemma2", attn_implementation="sdpa")
    assert "parity.forward" in laws_with(check(model, laws="parity.forward", profile="quick"), "fail")
