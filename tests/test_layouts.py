"""Prefixes, sparsity, stretched and shifted positions, sources, packed documents, and rows that come and go."""

import pytest
import torch
from helpers import IS_OLD, NOT_IN_OLD_TRANSFORMERS, laws_with, result_of, tiny
from torch import nn
from torch.nn import functional

from decodercheck import Spec, check, preset
from decodercheck.cases import Bounds, Case, Plan
from decodercheck.faults import FAULTS
from decodercheck.reference import Decoder

DTYPES = ["float32", "float16", "bfloat16"]
PACKING = {"padding.documents", "padding.packed"}
CROSS = {"cross.source", "cross.pads", "cross.amount", "cross.cached"}
MOVING = {"batch.leave", "batch.join"}
ROPE = Spec(positions="rope")


def quick(subject, laws, **options):
    return check(subject, laws=sorted(laws), profile="quick", save_to=None, **options)


class Past:
    def __init__(self):
        self.kv = None

    def add(self, kv):
        self.kv = kv if self.kv is None else torch.cat([self.kv, kv], 1)
        return self.kv

    def reorder(self, rows):
        self.kv = self.kv[rows]

    def join(self, other):
        length = max(self.kv.shape[1], other.kv.shape[1])
        self.kv = torch.cat([functional.pad(kv, [0, 0, length - kv.shape[1], 0]) for kv in (self.kv, other.kv)])


class BeamsOnly(Past):
    def reorder(self, rows):
        self.kv.copy_(self.kv[rows])


class JoinsAbove(Past):
    def join(self, other):
        self.kv, other.kv = other.kv, self.kv
        super().join(other)


class Rotary(nn.Module):
    """One head with RoPE, which shares no code with the reference."""

    def __init__(self, angles=torch.float32, table=None, past=Past, prefix=0, packs=True):
        super().__init__()
        self.angles, self.past, self.prefix, self.packs = angles, past, prefix, packs
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.qkv, self.norm = nn.Linear(32, 96), nn.LayerNorm(32)
        self.register_buffer("table", table and self.waves(torch.arange(table)))

    def waves(self, positions):
        angle = (positions[..., None] * 1e4 ** (-torch.arange(16) / 16)).to(self.angles).float()
        return torch.cat([angle.cos(), angle.sin()], -1)

    def new_cache(self):
        return self.past()

    def forward(self, tokens, attention_mask=None, position_ids=None, cache=None, doc_ids=None):
        x, length = self.embedding(tokens), tokens.shape[1]
        positions = torch.arange(length)[None] if position_ids is None else position_ids
        cos, sin = (self.waves(positions) if self.table is None else self.table[positions]).to(x.dtype).chunk(2, -1)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        if cache is not None:
            k, v = cache.add(torch.cat([k, v], -1)).chunk(2, -1)
        keys = torch.arange(k.shape[1])
        queries = keys[-length:, None]
        seen = (keys <= queries) | (keys < self.prefix)
        if attention_mask is not None:
            seen = (seen & attention_mask[:, None].bool()) | (keys == queries)
        if doc_ids is not None and self.packs:
            seen = seen & (doc_ids[:, :, None] == doc_ids[:, None])
        return self.head(x + functional.scaled_dot_product_attention(q, k, v, seen))


class Translator(nn.Module):
    def __init__(self, unmasked=None, causal=None):
        super().__init__()
        self.unmasked, self.causal = unmasked, causal
        self.layers = nn.ModuleList(nn.TransformerDecoderLayer(32, 4, 48, batch_first=True) for _ in range(2))

    def forward(self, x, memory, memory_key_padding_mask=None):
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        later = torch.ones(x.shape[1], memory.shape[1], dtype=torch.bool).triu(2)
        for index, layer in enumerate(self.layers):
            pads = None if index == self.unmasked else memory_key_padding_mask
            x = layer(x, memory, future, later if index == self.causal else None, memory_key_padding_mask=pads)
        return x


class TokenTypes(Rotary):
    def forward(self, tokens, segment_ids=None):
        return super().forward(tokens if segment_ids is None else (tokens + segment_ids) % 50)


class IgnoresPositions(Rotary):
    def forward(self, tokens, position_ids=None):
        return super().forward(tokens)


@pytest.mark.parametrize(
    "changes",
    [
        {"sparse_block": 2, "sparse_stride": 3, "window": 5},
        {"prefix": 6, "window": 3},
        {"rope_scaling": "dynamic_ntk", "rope_factor": 2.0, "trained_length": 16},
    ],
)
@pytest.mark.lengthy
def test_declared_variants_pass(changes):
    report = quick(Decoder(preset("llama", **changes)), {"causal", "cache", "padding", "batch", "position"})
    assert report.verdict == "pass", report
    assert laws_with(report, "pass") >= PACKING | MOVING | {"position.shift", "causal.cached", "causal.past"}


@pytest.mark.parametrize("cuts", ["changes", "chunks", "steps", "documents"])
def test_no_cut_parts_a_prefix(cuts):
    bounds = Bounds(Plan(cuts=cuts, padding="any"), 9, 8, left_pads=True, prefix=4)
    for length in range(1, 12):
        case = bounds.fit(Case(batch=2, length=length, cuts=(1, 6), left=(0, 7)))
        assert 4 + max(case.left) <= case.cuts[0] < case.length and bounds.fit(case) == case


@pytest.mark.parametrize(("actual", "broken"), [(4, set()), (3, {"causal.bidirectional"}), (5, {"causal.future"})])
def test_a_prefix_ends_where_it_is_declared_to(actual, broken):
    report = check(Rotary(prefix=actual), laws=["causal.future", "causal.bidirectional"], spec=Spec(prefix=4))
    assert laws_with(report, "fail") == broken and not laws_with(report, "skip")


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        | {"original_max_position_embeddings": 16},
    ],
)
def test_only_calls_of_one_length_pass_a_stretching_models_trained_length(rope):
    length = 16 if "factor" in rope else 32
    model = tiny("llama", max_position_embeddings=length, rope_scaling={"factor": 2.0} | rope)
    report = check(model, laws=["causal.future", "state.history", "cache.steps", "position"])
    assert report.verdict == "pass", report
    assert result_of(report, "cache.steps").longest == 16 < result_of(report, "causal.future").longest


@pytest.mark.parametrize("dtype", DTYPES)
def test_correct_plain_modules_pass(dtype):
    laws = PACKING | MOVING | {"position.shift"}
    for table in (None, 600):
        assert laws_with(quick(Rotary(table=table), laws, spec=ROPE, dtype=dtype), "pass") == laws
    assert laws_with(quick(Translator(), CROSS, dtype=dtype), "pass") == CROSS - {"cross.cached"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("angles", [torch.float16, torch.bfloat16])
def test_coarse_angles_show_with_no_reference(angles, dtype):
    assert check(Rotary(angles), laws="position", spec=ROPE, dtype=dtype).verdict == "fail"


@pytest.mark.parametrize("name", ["PositionsInBfloat16", "AnglesInBfloat16"])
def test_coarse_angles_show_in_one_layer(name):
    assert check(FAULTS[name].build(layer=1), laws="position", dtype="bfloat16").verdict == "fail"


def test_faults_of_plain_modules_are_caught():
    assert laws_with(quick(Rotary(packs=False), PACKING), "fail") == PACKING
    assert laws_with(quick(Rotary(past=JoinsAbove), MOVING), "fail") == {"batch.join"}
    for law, decoder in [("cross.pads", Translator(unmasked=1)), ("cross.source", Translator(causal=1))]:
        result = result_of(quick(decoder, {law}), law)
        assert (result.status, result.layer) == ("fail", 1)


@pytest.mark.parametrize(
    ("make", "law", "spec", "reason"),
    [
        (Rotary, "position.shift", None, "--spec"),
        (IgnoresPositions, "position.shift", ROPE, "no effect"),
        (TokenTypes, "padding.packed", None, "token types"),
        (lambda: Rotary(past=BeamsOnly), "batch.leave", None, "keeps its number of rows"),
        (Rotary, "cross.source", None, "cross-attention"),
    ],
)
def test_what_is_not_offered_is_skipped(make, law, spec, reason):
    result = result_of(quick(make(), {law}, spec=spec), law)
    assert result.status == "skip" and reason in result.reason


@pytest.mark.parametrize(
    ("model_type", "dtype", "held"),
    [
        ("llama", "bfloat16", PACKING | {"position.shift"}),
        ("gpt_neox", "float16", PACKING | {"position.shift"}),
        ("qwen3", "float32", PACKING | {"position.shift"}),
        ("gpt2", "float32", PACKING),
        ("hunyuan_v1_dense", "float32", PACKING),  # its gains follow RoPE
        ("bloom", "float32", set()),
    ],
)
def test_transformers_models_are_asked_what_they_support(model_type, dtype, held):
    report = quick(tiny(model_type), PACKING | MOVING | {"position", "shape.dtype"}, dtype=dtype)
    expected = held | {"batch.leave", "shape.dtype"}
    if IS_OLD:
        expected -= NOT_IN_OLD_TRANSFORMERS & laws_with(report, "skip")
    assert report.verdict == "pass" and laws_with(report, "pass") == expected, report
