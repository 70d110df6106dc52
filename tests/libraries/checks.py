"""Other libraries' decoders, with no adapter. `make test-libraries` installs them and runs this."""

import copy

import litgpt
import peft
import pytest
import styles
import torch
import x_transformers
from helpers import CORE, families_held, laws_with, result_of, tiny
from torch import nn
from torchao import quantization
from torchtune.models import gemma2, llama3, qwen2

from decodercheck import check

SIZES = {"vocab_size": 100, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32, "max_seq_len": 64}


def lit(name, **changes):
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_query_groups": 2, "head_size": 8, "intermediate_size": 48}
    sizes |= {"block_size": 64, "vocab_size": 100, "padded_vocab_size": 100}
    return litgpt.GPT(litgpt.Config.from_name(name, **sizes | changes))


def x(**options):
    layers = x_transformers.Decoder(dim=32, depth=2, heads=4, attn_dim_head=8, **options)
    return x_transformers.TransformerWrapper(num_tokens=100, max_seq_len=64, attn_layers=layers)


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, **options), 2)


def wrapped(config):
    return peft.get_peft_model(tiny("llama"), config)


def quantised(model, config):
    quantization.quantize_(model := copy.deepcopy(model), config)
    return model


def set_up(model):
    model.setup_caches(1, torch.float32)
    return model


PLAIN = {
    "litgpt llama": lambda: lit("Llama-3-8B"),
    "litgpt pythia": lambda: lit("pythia-14m", n_query_groups=4),
    "litgpt mixtral": lambda: lit("Mixtral-8x7B-v0.1"),
    "x-transformers": x,
    "x-transformers rotary": lambda: x(rotary_pos_emb=True, use_rmsnorm=True, ff_glu=True, attn_flash=True),
    "x-transformers post-norm": lambda: x(pre_norm=False),
    "x-transformers sandwich": lambda: x(sandwich_norm=True, alibi_pos_bias=True),
    "x-transformers cross": lambda: x(cross_attend=True),
    "x-transformers wrapper": lambda: x_transformers.AutoregressiveWrapper(x()),
    "torchtune llama": lambda: llama3.llama3(**SIZES),
    "torchtune qwen": lambda: qwen2.qwen2(**SIZES, intermediate_dim=48, tie_word_embeddings=True),
    "torchtune set up": lambda: set_up(llama3.llama3(**SIZES)),
    "lora": lambda: wrapped(peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")),
    "lora with no task": lambda: wrapped(peft.LoraConfig(lora_dropout=0.1, init_lora_weights=False)),
    "dora": lambda: wrapped(peft.LoraConfig(use_dora=True, task_type="CAUSAL_LM")),
    "ia3": lambda: wrapped(peft.IA3Config(task_type="CAUSAL_LM")),
    "prefix": lambda: wrapped(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
    "lora on a plain module": lambda: peft.get_peft_model(lit("Llama-3-8B"), peft.LoraConfig(target_modules=["qkv"])),
}
SCHEMES = {
    "int8": quantization.Int8WeightOnlyConfig(),
    "int8 activations": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4": quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=quantization.PerGroup(16)),
    "float8": quantization.Float8WeightOnlyConfig(),
}


@pytest.mark.parametrize("name", PLAIN)
def test_plain_configurations_pass(name):
    report = check(PLAIN[name])
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE


def test_prompt_tuning_passes():
    assert check(wrapped(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)))


def test_the_plain_torch_encoder_passes():
    assert check(encoder)


def test_the_torch_encoders_fast_path_gives_nan():
    assert "not finite" in result_of(check(encoder(batch_first=True)), "padding.contents").reason


def test_litgpts_gemma2_cache_leaks():
    model = lit("gemma-2-2b")
    assert laws_with(check(model), "fail") == {"causal.cached", "cache.steps", "cache.chunked"}
    tokens = torch.tensor([[1, 2]])
    model.set_kv_cache(1)
    assert not torch.allclose(model(tokens, torch.arange(2)), model(tokens), atol=1e-3)


def test_litgpts_ring_cache_is_overwritten_by_a_chunk():
    model = lit("Mistral-7B-v0.1", sliding_window_size=8)
    assert laws_with(check(model), "fail") == {"causal.cached", "cache.chunked"}
    tokens, places = torch.arange(9)[None], torch.arange(9)
    model.set_kv_cache(1)
    chunks = [model(tokens[:, part], places[part]) for part in (slice(3), slice(3, None))]
    assert not torch.allclose(torch.cat(chunks, 1), model(tokens), atol=1e-3)


def test_x_transformers_token_shift_ignores_the_cache():
    model = x(shift_tokens=1).eval()
    assert laws_with(check(model), "fail") == {"cache.steps", "cache.padded"}
    tokens = torch.tensor([[1, 2]])
    cache = model(tokens[:, :1], return_intermediates=True)[1]
    assert not torch.allclose(model(tokens, cache=cache), model(tokens)[:, 1:], atol=1e-3)


def test_torchtunes_gemma2_loses_its_window_in_the_cache():
    model = gemma2.gemma2(**SIZES, intermediate_dim=48, head_dim=8, sliding_window_size=8).eval()
    assert laws_with(check(model), "fail") == {"cache.steps", "cache.chunked"}
    tokens, places, mask = torch.arange(12)[None], torch.arange(12), torch.ones(1, 12, 64).tril().bool()
    whole, model = model(tokens), set_up(model)
    steps = [model(tokens[:, at], mask=mask[:, at], input_pos=places[at]) for at in (slice(11), slice(11, None))]
    assert torch.allclose(steps[0], whole[:, :11], atol=1e-3) and not torch.allclose(steps[1], whole[:, 11:], atol=1e-3)


def test_a_fault_under_lora_is_found():
    model = wrapped(peft.LoraConfig(task_type="CAUSAL_LM"))
    block = model.get_base_model().model.layers[1]
    block.register_forward_hook(lambda _, args, output: output - args[0])
    assert result_of(check(model, laws="residual"), "residual.identity").layer == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_models_pass_alone_and_against_their_source(scheme, dtype):
    source = tiny("llama").to(dtype)
    model = quantised(source, SCHEMES[scheme])
    report = check(model)
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE | {"parity"}
    assert result_of(check(model, against=source, laws="parity"), "parity.forward").status == "pass"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_model_with_a_wrong_weight_fails(scheme):
    source = styles.Model()
    other = copy.deepcopy(source)
    other.blocks[0].attention.out.weight.data *= -3
    assert check(quantised(other, SCHEMES[scheme]), against=source, laws="parity.forward").verdict == "fail"


def test_one_scale_for_all_tokens_is_named():
    config = quantization.Int8DynamicActivationInt8WeightConfig(granularity=quantization.PerTensor(), version=2)
    assert "per-tensor" in check(quantised(styles.Model(), config), laws="causal.future").failures[0].cause
