import copy

import pytest
import torch
import transformers
from helpers import (
    CORE,
    EXAMPLES,
    IS_OLD,
    NOT_IN_OLD_TRANSFORMERS,
    families_held,
    laws_with,
    result_of,
    skipped_under,
    tiny,
)

from decodercheck import DecoderCheckError, Spec, check, load_module


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("model_type", "changes"), [("gpt2", {}), ("llama", {}), ("mistral", {"sliding_window": 6})])
@pytest.mark.lengthy
def test_mapped_families_pass_with_parity(model_type, changes, dtype):
    report = check(tiny(model_type, **changes).to(dtype))
    assert report.verdict == "pass", report
    skipped = laws_with(report, "skip") - (NOT_IN_OLD_TRANSFORMERS if IS_OLD else set())
    assert skipped == skipped_under(Spec.of(report.subjects[0].spec)) - {"batch.positions", "grad.loss"} | {
        "batch.join"
    }


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gemma2", {"sliding_window": 5}),
        ("granite", {"residual_multiplier": 0.2}),
        ("gpt_neox", {"intermediate_size": 48}),
        ("bloom", {}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        ("bert", {"is_decoder": True, "intermediate_size": 48}),
        ("olmo2", {}),
        ("mixtral", {}),
    ],
)
@pytest.mark.lengthy
def test_other_architectures_pass_the_core_families(model_type, changes):
    report = check(tiny(model_type, **changes), profile="quick")
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE


@pytest.mark.skipif(IS_OLD, reason="this release of transformers has no doge")
def test_doge_passes_in_the_current_release():
    assert check(f"{EXAMPLES}/doge.py:build").verdict == "pass"


def test_an_encoder_is_not_causal():
    assert "causal.future" in laws_with(check(tiny("bert", intermediate_size=48), laws="causal.future"), "fail")


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "pass"), (1.01, "fail")])
def test_a_patch_that_closes_over_the_original_is_what_gets_checked(scale, verdict):
    model = tiny("llama")
    original = model.model.layers[1].mlp.forward
    model.model.layers[1].mlp.forward = lambda x: original(x) * scale
    assert check(model, laws="parity", profile="quick").verdict == verdict


def test_an_epsilon_that_differs_from_the_config_is_found():
    model = tiny("llama")
    model.model.layers[1].input_layernorm.variance_epsilon = 1e-5
    result = result_of(check(model, laws="norm", profile="quick"), "norm.epsilon")
    assert (result.status, result.layer) == ("fail", 1)


def test_a_window_past_every_case_is_listed_as_unreached():
    report = check(tiny("mistral", sliding_window=500, max_position_embeddings=600), laws="causal", profile="quick")
    assert "500, 600" in report.subjects[0].notes[0]
    assert result_of(report, "causal.window").status == "skip"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.lengthy
def test_against_another_decoder(dtype):
    source = tiny("qwen2")
    port = tiny("qwen2", attn_implementation="eager").to(dtype)
    port.load_state_dict(source.state_dict())
    assert len(laws_with(check(port, against=source, laws="parity"), "pass")) == 6
    port.model.layers[1].self_attn.scaling *= 1.1
    assert result_of(check(port, against=source, laws="parity"), "parity.blocks").layer == 1


def test_against_finds_a_wrong_weight():
    source = tiny("qwen2")
    port = copy.deepcopy(source)
    weight = port.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.T.contiguous()
    assert "parity.forward" in laws_with(check(port, against=source, laws="parity", profile="quick"), "fail")


def test_against_an_unrelated_decoder_is_refused():
    with pytest.raises(DecoderCheckError, match="vocab is 90 in the subject and 256"):
        check(tiny("gpt2"), against="reference:gpt2")


def test_a_saved_folder_is_a_target():
    tiny("llama").save_pretrained("saved")
    assert check("hf:saved", dtype="bfloat16", profile="quick").verdict == "pass"
    with pytest.raises(DecoderCheckError, match="There is no folder"):
        check("hf:./missing")


@pytest.mark.lengthy
def test_distilgpt2_passes_on_its_own_text(tmp_path):
    (tmp_path / "inputs.txt").write_text("The quick brown fox jumps over the lazy dog, twice, and then once more.\n")
    report = check("hf:distilbert/distilgpt2", profile="quick", inputs="inputs.txt")
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE | {"parity"}
    assert result_of(report, "parity.forward").longest > 12


@pytest.mark.parametrize("model_type", ["t5", "bart", "whisper"])
@pytest.mark.lengthy
def test_encoder_decoders_pass_with_cross_attention(model_type):
    report = check(f"hf-tiny:{model_type}", profile="quick")
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE | {"cross"} and "cache.generate" in laws_with(report, "pass")
    assert result_of(report, "cross.pads").status == ("skip" if model_type == "whisper" else "pass")


def test_a_source_mask_that_one_layer_drops_is_found():
    model = load_module("hf-tiny:bart")
    attention = model.model.decoder.layers[1].encoder_attn
    attention.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"attention_mask": None}), with_kwargs=True
    )
    result = check(model, laws="cross.pads", profile="quick").results[0]
    assert (result.status, result.layer) == ("fail", 1)


def test_a_config_alone_is_a_tiny_target():
    transformers.AutoConfig.for_model("mistral").save_pretrained("large")
    report = check("hf-tiny:large", profile="quick", laws=["causal.window", "parity.forward"])
    assert len(laws_with(report, "pass")) == 2
    with pytest.raises(DecoderCheckError, match="There is no folder"):
        check("hf-tiny:./missing")


def test_a_spec_need_not_state_a_mapped_familys_biases():
    assert check(tiny("qwen2", rms_norm_eps=1e-5), spec="llama", laws="parity.forward", profile="quick")


@pytest.mark.parametrize(("rotary_pct", "verdict"), [(0.0, "pass"), (1.0, "fail")])
def test_a_zero_rotary_factor_means_no_rotation(rotary_pct, verdict):
    model = tiny("gpt_neox", intermediate_size=48, rotary_pct=0.0)
    source = tiny("gpt_neox", intermediate_size=48, rotary_pct=rotary_pct).gpt_neox
    model.gpt_neox.rotary_emb, model.gpt_neox.layers = source.rotary_emb, source.layers
    assert check(model, laws="parity.forward", profile="quick").verdict == verdict


@pytest.mark.parametrize(
    ("dtype", "is_tied", "activation", "verdict"),
    [
        ("bfloat16", True, "tanh", "pass"),
        ("float16", False, "tanh", "pass"),
        ("bfloat16", True, "none", "fail"),
    ],
)
def test_a_half_precision_port_with_a_zero_padding_row(dtype, is_tied, activation, verdict):
    source = tiny("gemma", num_hidden_layers=1, initializer_range=0.2, tie_word_embeddings=is_tied)
    port = copy.deepcopy(source)
    mlp = port.model.layers[0].mlp
    mlp.act_fn = torch.nn.GELU(activation)
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj)  # renamed, so weights are matched by value
    assert check(port, against=source, dtype=dtype, laws="parity.sublayers").verdict == verdict
