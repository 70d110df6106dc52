"""The tracer that `export` tries before torch's."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import onnxruntime
import pytest
import styles
import torch
from helpers import IS_OLD, laws_with, tiny
from torch import nn
from torch.nn import functional as F

from decodercheck import check, export
from decodercheck.adapters import adapt
from decodercheck.adapters.export import saving, tracing
from decodercheck.adapters.export.direct import values

PARITY = ["parity.forward", "parity.cached", "parity.padded"]
TABLE = torch.linspace(-1, 1, 40 * styles.D).view(40, styles.D)


class Around(styles.Model):
    """Applies a function to the hidden states `[batch, length, 32]`."""

    def __init__(self, function):
        nn.Module.__init__(self)
        self.embed, self.block = nn.Embedding(styles.V, styles.D), styles.PreNorm()
        self.function, self.head = function, nn.Linear(styles.D, styles.V)
        self.register_buffer("table", TABLE.clone())

    def forward(self, tokens):
        return self.head(self.function(self, self.block(self.embed(tokens))))


def heads(x):
    return x.unflatten(-1, (4, 8)).transpose(1, 2)


def attended(x, groups=4, **options):
    shared = heads(x)[:, :groups]
    return F.scaled_dot_product_attention(heads(x), shared, shared * 2, **options).permute(0, 2, 1, 3).flatten(2)


def places(x):
    return torch.arange(x.size(1))


def before(x):
    """The first query sees nothing."""
    return places(x)[:, None] > places(x)


TRACED = {
    "reflected": lambda _, x: 1 - 2 / (x.abs() + 1) + 2 ** x.tanh() - x.square().sqrt() + (-x).exp().log() * x.erf(),
    "activations": lambda _, x: F.gelu(x) + F.gelu(x, approximate="tanh") * F.silu(x) + F.relu(x).sin() * x.sigmoid(),
    "choices": lambda _, x: torch.where(((x > 0) & ~(x >= 1)) | (x < -1), x, 3).masked_fill(x <= -2, 7).clamp(-1, 5),
    "extremes": lambda _, x: torch.maximum(x, x.cos()) + torch.minimum(x, x.cos()) * (places(x) != 1)[:, None],
    "reductions": lambda _, x: x.cumsum(1) + x.sum(-1)[..., None] + x.mean((1, 2), keepdim=True) + x.softmax(1),
    "norms": lambda m, x: F.layer_norm(x, [32]) + F.rms_norm(x, [32], m.block.n1.weight * 2, 0.1),
    "sizes": lambda _, x: x * x.shape[1] + (2 - x.shape[1]) // 3 + (1 - x.shape[1]) % 4 + x.numel() // 32 + len(x),
    "window": lambda _, x: x + x[:, -min(x.shape[1], 5) :].sum(1, True) + x[:, : max([x.shape[1] - 4, 1])].sum(1, True),
    "short slice": lambda _, x: x * x[:, :2].shape[1] + x[:, -1, None] + x[:, x.shape[1] - 1][:, None],
    "table": lambda m, x: x + m.table[: x.shape[1]] + m.table[places(x) * 2] + m.table[torch.arange(3, 3 + x.size(1))],
    "gathered": lambda _, x: x[torch.arange(len(x))[:, None], places(x) * 0],
    "pieces": lambda _, x: torch.stack([torch.cat(x.split([8, 24], -1)[::-1], -1)[..., ::2], x[..., 1::2]], -1).flatten(
        2
    ),
    "unbound": lambda _, x: (
        torch.cat(x.view(len(x), -1, 2, 16).unbind(2)[::-1], 2) + x[..., :8].repeat_interleave(4, -1)
    ),
    "moved": lambda m, x: (x.movedim(0, 2).reshape(-1, len(x)).t().view(x.shape) @ m.table[:32].T).mT.mT,
    "filled": lambda _, x: (
        torch.ones(x.size(1), x.size(1)).tril(-1) @ x + torch.full(x.shape, 2.0).triu(1) + x.new_zeros(32)
    ),
    "expanded": lambda _, x: x[:, :1].expand(-1, x.shape[1], 32) + torch.ones_like(x) * torch.tensor(x.shape[1]),
    "rounded": lambda _, x: x + (places(x) / 2).long().float()[:, None],
    "causal": lambda _, x: attended(x, is_causal=True),
    "blind query": lambda _, x: attended(x, attn_mask=before(x), scale=0.2),
    "added mask": lambda _, x: attended(x, attn_mask=torch.where(before(x), 0.5, -torch.inf)),
    "grouped": lambda _, x: attended(x, 2, is_causal=True, enable_gqa=True),
}


def changed_through_a_view(_, x):
    x[..., :2].mul_(2)
    return x


def swallowing(_, x):
    try:
        return x * int(x.shape[1])
    except Exception:
        return x


def in_autocast(module, x):
    with torch.autocast("cpu"):
        return (x @ module.table[:32]).float()


LEFT_TO_TORCH = {
    "unknown operator": lambda _, x: x.flip(1),
    "unknown argument": lambda _, x: torch.add(x, x, alpha=2),
    "in place": changed_through_a_view,
    "in place by keyword": lambda _, x: F.relu(x, inplace=True),
    "size as a number": lambda _, x: x / x.shape[1] ** 0.5,
    "swallowed": swallowing,
    "comparison as a number": lambda _, x: x * (x.shape[1] > 2),
    "branch for one size": lambda _, x: x * 2 if x.shape[1] == 3 else x,
    "value as a number": lambda _, x: x / x.sum((0, 1, 2)).item(),
    "through numpy": lambda _, x: torch.from_numpy(x.detach().numpy()),
    "foreign tensor": lambda _, x: x + TABLE[0],
    "random": lambda _, x: x + torch.rand(32) * 0,
    "autocast": in_autocast,
}


def directly(module):
    return tracing.Tracing(adapt(module), cache=False).directly()


def assert_same_at_other_sizes(module):
    saving.save(directly(module), Path("model.onnx"), Path("unused"))
    session = onnxruntime.InferenceSession("model.onnx")
    for shape in ((1, 1), (2, 3), (3, 2), (1, 17)):
        tokens = torch.randint(styles.V, shape)
        logits = torch.from_numpy(session.run(None, {"input_ids": tokens.numpy()})[0])
        torch.testing.assert_close(logits, module.eval()(tokens).detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", TRACED)
def test_operators_are_right_at_other_sizes(name):
    assert_same_at_other_sizes(Around(TRACED[name]))


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_what_is_not_certain_is_left_to_torch(name):
    assert directly(Around(LEFT_TO_TORCH[name])) is None
    assert (min.__module__, torch.compiler.is_compiling()) == ("builtins", False)


def test_layers_that_differ_only_past_the_example_keep_their_differences():
    model = Around(lambda module, x: module.layers(x))
    model.layers = nn.Sequential(*(nn.Identity() for _ in range(4)))
    for layer, window, scale in zip(model.layers, (9, 9, 6, 9), (0.1, 0.1, 0.1, 0.101), strict=True):
        layer.forward = lambda x, window=window, scale=scale: x + x[:, -min(x.shape[1], window) :].sum(1, True) * scale
    assert_same_at_other_sizes(model)


@pytest.mark.skipif(IS_OLD, reason="transformers 4 writes its masks in place")
@pytest.mark.parametrize(
    ("family", "changes", "dtype"),
    [("llama", {"tie_word_embeddings": True}, None), ("gpt2", {}, "float16"), ("gemma2", {"sliding_window": 6}, None)],
)
def test_usual_models_need_no_other_tracer(family, changes, dtype):
    report = export(tiny(family, **changes), "model.onnx", dtype=dtype, laws=PARITY, profile="quick")
    assert laws_with(report, "pass") == set(PARITY) and onnx.load("model.onnx").producer_name == "decodercheck"


def test_a_wrong_rule_costs_time_and_no_verdict(monkeypatch):
    monkeypatch.setitem(values.RULES, F.gelu, values.RULES[F.relu])
    assert export(styles.Model(layers=1), "model.onnx", laws="parity.forward", profile="quick")
    assert onnx.load("model.onnx").producer_name == "pytorch"
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["model.onnx"]


def test_other_threads_and_later_callers_see_no_stand_in():
    seen, kept = [], []

    def look():
        seen.append((torch.compiler.is_compiling(), torch.compiler.is_exporting(), torch.onnx.is_in_onnx_export()))

    def looking(_, x):
        if torch.compiler.is_exporting():
            kept.append(torch.compiler.is_exporting)
            look()
            with ThreadPoolExecutor() as pool:
                pool.submit(look).result()
        return x

    before = min, max, torch.compiler.is_exporting, F.scaled_dot_product_attention
    assert directly(Around(looking)) and seen == [(True,) * 3, (False,) * 3] and not kept[0]()
    assert (min, max, torch.compiler.is_exporting, F.scaled_dot_product_attention) == before and "len" not in globals()


EITHER_TRACER = pytest.mark.parametrize("first", [lambda x: x, lambda x: x.flip(2)], ids=["direct", "by torch alone"])


@EITHER_TRACER
def test_a_frozen_branch_is_a_length_to_reach(first):
    model = Around(lambda _, x: first(x) * (2 if x.shape[1] > 80 else 1))
    report = export(model, "model.onnx", laws="parity.forward", profile="quick")
    assert any("no case reached: 80" in note for note in report.subjects[0].notes)
    assert adapt("model.onnx").traits.limits.landmarks == (80,)


@pytest.mark.parametrize(
    "is_long", [lambda n: n - 80 > 0, lambda n: (n + 79) // 80 > 1, lambda n: min(n, 80) < n, lambda n: n == 80]
)
def test_a_branch_on_a_derived_size_is_one_too(is_long):
    traced = tracing.Tracing(adapt(Around(lambda _, x: x * (2 if is_long(x.shape[1]) else 1))), cache=True)
    assert traced.directly() and traced.turns.lengths == {80}


@EITHER_TRACER
def test_a_frozen_branch_on_the_batch_is_named(first):
    model = Around(lambda _, x: first(x) * (2 if x.shape[0] > 16 else 1))
    report = export(model, "model.onnx", laws="parity.forward", profile="quick")
    assert "a batch of over 16" in report.subjects[0].notes[-1] and not adapt("model.onnx").traits.limits.landmarks


def test_a_table_that_is_given_new_axes_still_states_its_length():
    export(Around(lambda m, x: x + m.table[None, : x.shape[1]]), "model.onnx", laws="parity.forward", profile="quick")
    assert check("model.onnx", laws="shape.output", max_length=2000).verdict == "pass"
