"""In float64 the reference equals independent implementations, given the same weights."""

import math

import pytest
import torch
import transformers
from helpers import IS_OLD, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from styles import D, H, TorchDecoder
from torch.nn import functional
from transformers.models.marian.modeling_marian import MarianSinusoidalPositionalEmbedding
from transformers.models.xmod.modeling_xmod import XmodOutput

from decodercheck.adapters import Unsupported, WeightRule, adapt
from decodercheck.adapters.hf.families import family_of, spec_of
from decodercheck.adapters.reference import ReferenceOracle
from decodercheck.adapters.torch_module.precision import promoted
from decodercheck.reference import PRESETS, Decoder, Spec, preset
from decodercheck.reference.attention import Convolution, CrossAttention
from decodercheck.reference.context import Context
from decodercheck.reference.feed_forward import FeedForward
from decodercheck.reference.positions import sinusoidal
from decodercheck.reference.sampling import distribution

TORCH_NAMES = {
    "self_attn": "attention",
    "multihead_attn": "cross_attention",
    "linear1": "feed_forward.up",
    "linear2": "feed_forward.down",
    "norm1": "attention_norm",
    "norm2": "cross_attention_norm",
    "norm3": "feed_forward_norm",
}


def assert_equal(ours, theirs):
    assert ours.dtype == theirs.dtype == torch.float64 and ours.shape == theirs.shape
    gap = (ours - theirs).abs().max().item()
    print(f"largest difference {gap:.1e}")
    assert gap < 1e-9


def redrawn(module):
    for weight in module.double().parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module.eval()


def from_torch(decoder):
    weights = {}
    for name, weight in decoder.layers.state_dict().items():
        layer, module, *rest = name.split(".")
        prefix = f"blocks.{layer}.{TORCH_NAMES[module]}"
        if rest[0].startswith("in_proj"):
            parts = zip(("query", "key", "value"), weight.chunk(3), strict=True)
            weights |= {f"{prefix}.{part}.{rest[0].removeprefix('in_proj_')}": each for part, each in parts}
        elif rest[0] == "out_proj":
            weights[f"{prefix}.output.{rest[1]}"] = weight
        else:
            weights[f"{prefix}.{'gain' if 'norm' in module and rest[0] == 'weight' else rest[0]}"] = weight
    return weights


def test_equals_torch_transformer_decoder():
    theirs = redrawn(TorchDecoder())
    bare = {"vocab": None, "positions": "none", "scale_embeddings": False, "tie_embeddings": False}
    ours = Decoder(preset("original", width=D, heads=H, cross_attention=True, **bare)).double()
    ours.load_state_dict(from_torch(theirs.decoder))
    x, memory = torch.randn(3, 40, D).double(), torch.randn(3, 7, D).double()
    assert_equal(ours(x, memory=memory), theirs(x, memory))


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | parameters}


LLAMA3 = {"original_max_position_embeddings": 40, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"head_dim": 32, "max_position_embeddings": 4096}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5}
MODELS = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {}),
    "window": ("mistral", {"sliding_window": 7}),
    "multi-query": ("llama", {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", rope("linear")),
    "dynamic": ("llama", rope("dynamic") | {"max_position_embeddings": 32}),
    "llama3": ("llama", rope("llama3", **LLAMA3)),
    "yarn": ("llama", rope("yarn", original_max_position_embeddings=20)),
    "long yarn": ("llama", rope("yarn", original_max_position_embeddings=1024) | LONG),
    "glu": ("llama", {"hidden_act": "sigmoid"}),
    "geglu": ("llama", {"hidden_act": "gelu"}),
    "squared relu": ("gpt2", {"activation_function": "relu2"}),
    "silu": ("gpt2", {"activation_function": "silu"}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 3, "experts_implementation": "eager"}),
    "gemma2": ("gemma2", CAPS | {"sliding_window": 7, "num_hidden_layers": 3, "attn_implementation": "eager"}),
    "qwen3": ("qwen3", {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48, "rotary_pct": 0.5}),
    "serial gpt_neox": ("gpt_neox", {"intermediate_size": 48, "use_parallel_residual": False}),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "alibi": ("mpt", {"max_seq_len": 80}),
    "alibi, 6 heads": ("mpt", {"max_seq_len": 80, "hidden_size": 48, "num_attention_heads": 6}),
}


def in_float64(model_type, **changes):
    with promoted():  # so that its own formulas fill its tables in float64
        model = tiny(model_type, **changes).double()
    return adapt(model).variant(torch.float64, WeightRule(seed=0))  # float32 casts are promoted too


@pytest.mark.parametrize("name", MODELS)
def test_equals_transformers(name):
    model_type, changes = MODELS[name]
    if IS_OLD and model_type == "mpt":
        pytest.skip("its mask overflows in float64")
    theirs = in_float64(model_type, **changes)
    ours = ReferenceOracle(theirs.spec, theirs.reference_weights(), torch.float64)
    tokens = torch.randint(3, 90, (3, 70))
    keep = torch.arange(70) >= torch.tensor([[0], [9], [30]])
    assert theirs.forward(tokens).std() > 0.3
    assert_equal(*(torch.cat([each.forward(tokens, mask)[keep] for mask in (None, keep)]) for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("llama", rope("llama3", **LLAMA3 | {"high_freq_factor": 8.0}), "high_freq_factor = 8.0"),
        ("llama", rope("yarn", original_max_position_embeddings=20, attention_factor=1.0), "attention_factor"),
        ("llama", rope("yarn", original_max_position_embeddings=20, truncate=False), "truncate"),
        ("llama", rope("linear", factor=0.5), "rope_factor is 0.5"),
        ("llama", {"hidden_act": "relu"}, "the activation relu"),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, "order of layers|use_sliding_window"),
        ("mpt", {"attn_config": {"clip_qkv": 8.0}}, "clip_qkv"),
    ],
)
def test_what_no_spec_expresses_is_refused(model_type, changes, reason):
    with pytest.raises(Unsupported, match=reason):
        adapt(tiny(model_type, **changes)).reference_weights()


@pytest.mark.parametrize("name", ["block_sparse_moe.experts.0.w4.weight", "mlp.experts.gate_up_proj"])
def test_another_layout_of_experts_is_refused(name):
    with pytest.raises(Unsupported, match=name):
        family_of(tiny("mixtral").config).weights({f"model.layers.0.{name}": torch.zeros(48, 32)})


def llama_pair(config=None, **fields):
    """A transformers Llama as a function, and the reference on its weights with these fields changed."""
    with promoted():
        model = redrawn(tiny("llama", **config or {}))
    ours = Decoder(Spec.of(spec_of(model.config).model_dump() | fields)).double()
    ours.load_state_dict(family_of(model.config).weights(model.state_dict()))

    def theirs(tokens, **keywords):
        with promoted():
            return model(tokens, use_cache=False, **keywords).logits

    return ours, theirs


def test_a_scale_on_the_logits_equals_granites():
    with promoted():
        model = redrawn(tiny("granite", logits_scaling=4.0, attention_multiplier=0.2))
        theirs = model(tokens := torch.randint(90, (2, 20))).logits
    llama = tiny("llama").config
    ours = Decoder(Spec.of(spec_of(llama).model_dump() | {"logit_scale": 0.25, "attention_scale": 0.2})).double()
    ours.load_state_dict(family_of(llama).weights(model.state_dict()))
    assert_equal(ours(tokens), theirs)


def test_static_ntk_equals_dynamic_ntk_at_one_length():
    config = rope("dynamic", factor=1.0) | {"max_position_embeddings": 10}
    ours, theirs = llama_pair(config, rope_scaling="ntk", rope_factor=4.0)
    tokens = torch.randint(90, (2, 40))
    assert_equal(ours(tokens), theirs(tokens))


def test_a_prefix_equals_llama_under_that_mask():
    ours, theirs = llama_pair(prefix=6)
    tokens, visible = torch.randint(90, (1, 20)), torch.ones(20, 20, dtype=torch.bool).tril()
    visible[:6, :6] = True
    assert_equal(ours(tokens), theirs(tokens, attention_mask=visible[None, None]))


def test_block_sparse_equals_llama_under_that_mask():
    ours, theirs = llama_pair(sparse_block=4, sparse_local=2, sparse_stride=3)
    layout = ["x......", "xx.....", ".xx....", "..xx...", "..xxx..", "..x.xx.", "..x..xx"]
    blocks = torch.tensor([[mark == "x" for mark in row] for row in layout])
    tokens, visible = torch.randint(90, (1, 28)), blocks.kron(torch.ones(4, 4, dtype=torch.bool)).tril()
    assert_equal(ours(tokens), theirs(tokens, attention_mask=visible[None, None]))


def test_packed_documents_equal_llama_on_each():
    ours, theirs = llama_pair()
    tokens, lengths = torch.randint(90, (1, 20)), [7, 1, 12]
    documents = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None]
    assert_equal(ours(tokens, documents=documents), torch.cat([theirs(each) for each in tokens.split(lengths, 1)], 1))


def test_a_shift_equals_gpt2s_position_ids():
    """Under RoPE a shift changes nothing, so it takes a table to show one."""
    model = redrawn(tiny("gpt2"))
    ours = Decoder(spec_of(model.config)).double()
    ours.load_state_dict(family_of(model.config).weights(model.state_dict()))
    tokens, shift = torch.randint(90, (2, 20)), torch.tensor([3, 50])
    assert_equal(ours(tokens, shift=shift), model(tokens, position_ids=torch.arange(20) + shift[:, None]).logits)


def joined(decoder, short, long):
    """The last 3 positions of both, decoded in one batch after separate prefills."""
    cache, other = decoder.new_cache(), decoder.new_cache()
    decoder(short[:, :-3], cache=cache), decoder(long[:, :-3], cache=other)
    cache.join(other)
    return decoder(torch.cat([short[:, -3:], long[:, -3:]]), cache=cache)


def test_joined_caches_equal_llama_on_each_row():
    ours, theirs = llama_pair()
    rows = torch.randint(90, (1, 7)), torch.randint(90, (2, 15))
    assert_equal(joined(ours, *rows), torch.cat([theirs(each)[:, -3:] for each in rows]))


@pytest.mark.parametrize(
    "fields", [{"conv_width": 6}, {"positions": "alibi"}, {"sparse_block": 2, "sparse_stride": 2}, {"prefix": 3}]
)
def test_joining_and_packing_leave_each_variant_alone(fields):
    ours = redrawn(Decoder(preset("llama", **fields)))
    short, long = torch.randint(90, (1, 7)), torch.randint(90, (1, 15))
    assert_equal(joined(ours, short, long), torch.cat([ours(short)[:, -3:], ours(long)[:, -3:]]))
    packed = ours(torch.cat([short, long], 1), documents=(torch.arange(22) >= 7).long()[None])
    assert_equal(packed, torch.cat([ours(short), ours(long)], 1))


def test_glu_equals_torchs():
    ours, x = redrawn(FeedForward(Spec(activation="glu"))), torch.randn(2, 5, 64).double()
    assert_equal(ours(x), ours.down(functional.glu(torch.cat([ours.up(x), ours.gate(x)], -1))))


def test_the_convolution_equals_torchs():
    spec, x = Spec(conv_width=3), torch.randn(2, 9, 64).double()
    ours, places = redrawn(Convolution(spec, 64, (0, 0))), torch.arange(9).expand(2, -1)
    heads = ours(x.unflatten(-1, (4, 16)).transpose(1, 2), Context(places >= 0, places, places, None, None, None, None))
    theirs = functional.conv1d(x.mT, ours.weight, ours.bias, padding=2, groups=64)[..., :9].mT
    assert_equal(heads.transpose(1, 2).flatten(2), theirs)


def test_the_adapter_equals_xmods():
    config = transformers.XmodConfig(hidden_size=64, adapter_reduction_factor=8, adapter_reuse_layer_norm=False)
    theirs, x = redrawn(XmodOutput(config)), torch.randn(2, 5, 64).double()
    ours, (bottleneck,) = CrossAttention(Spec(cross_attention=True, adapter_width=8)), theirs.adapter_modules.values()
    ours.double().adapter_down.load_state_dict(bottleneck.dense1.state_dict())
    ours.adapter_up.load_state_dict(bottleneck.dense2.state_dict())
    assert_equal(ours.adapted(x), theirs.lang_adapter(torch.zeros(2), x))


@pytest.mark.skipif(IS_OLD, reason="its table has no method of its own")
@pytest.mark.parametrize("width", [16, 7])
def test_sinusoids_in_halves_equal_marians(width, monkeypatch):
    monkeypatch.setattr(torch, "FloatTensor", torch.from_numpy)  # or it rounds its table to float32
    theirs = MarianSinusoidalPositionalEmbedding(70, width).double().create_weight()
    assert_equal(sinusoidal(torch.arange(70)[None], theirs, halves=True)[0], theirs)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.7, None, None), (1.0, 5, None), (1.0, 500, 1.0), (1.5, None, 0.8), (0.6, 10, 0.9), (1.0, None, 0.0)],
)
def test_sampling_equals_transformers_warpers(temperature, top_k, top_p):
    logits = 2 * torch.randn(50, 90).double()
    warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(temperature)])
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p is not None else []
    assert_equal(distribution(logits, temperature, top_k, top_p), warpers(None, logits).softmax(-1))


def test_sinusoids_follow_the_paper():
    table = sinusoidal(torch.tensor([[0, 7]]), torch.zeros(1, 2, 6, dtype=torch.float64))[0]
    expected = [f(7 / 10_000 ** (2 * i / 6)) for i in range(3) for f in (math.sin, math.cos)]
    assert table[0].tolist() == [0, 1] * 3
    assert table[1].tolist() == pytest.approx(expected, abs=1e-12)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(PRESETS)), st.lists(st.integers(1, 5), min_size=1, max_size=5), st.sampled_from([None, 3]))
def test_any_chunks_equal_one_pass(name, chunks, window):
    decoder = Decoder(preset(name, window=window)).double()
    tokens, cache = torch.randint(256, (2, sum(chunks))), decoder.new_cache()
    decoded = torch.cat([decoder(chunk, cache=cache) for chunk in tokens.split(chunks, 1)], 1)
    assert (decoded - decoder(tokens)).abs().max() < 1e-12
