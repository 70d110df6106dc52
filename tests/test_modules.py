"""Plain modules that share no code with the reference."""

import copy
import random

import pytest
import styles
import torch
from helpers import EXAMPLES, families_held, laws_with, result_of
from torch import nn

from decodercheck import DecoderCheckError, Spec, check, preset


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("style", styles.WITH_BLOCKS)
@pytest.mark.lengthy
def test_correct_styles_pass(style, dtype):
    report = check(styles.WITH_BLOCKS[style], dtype=dtype, profile="quick")
    assert report.verdict == "pass", report
    assert {"residual.identity", "residual.equation", "norm.moments", "causal.diagonal"} <= laws_with(report, "pass")


def with_block(forward, block=styles.PreNorm):
    model = styles.Model(block, layers=3)
    middle = model.blocks[1]
    middle.forward = lambda x, keep: forward(middle, x)
    return model


def attended(b, x):
    return x + b.attention(b.n1(x))


@pytest.mark.parametrize(
    ("law", "block", "forward"),
    [
        ("residual.equation", styles.PreNorm, lambda b, x: x + b.mlp(b.n2(attended(b, x)))),
        ("residual.identity", styles.PreNorm, lambda b, x: (h := attended(b, x) - 0.01 * x) + b.mlp(b.n2(h))),
        ("residual.equation", styles.PreNorm, lambda b, x: (h := attended(b, x)) + 0 * b.mlp(b.n2(h))),
        ("residual.equation", styles.PreNorm, lambda b, x: (attended(b, x), x + b.mlp(b.n2(x)))[1]),
        ("residual.identity", styles.PostNorm, lambda b, x: b.n2(b.mlp(b.n1(x + b.attention(x))))),
        ("norm.applied", styles.PreNorm, lambda b, x: (h := attended(b, x)) + b.mlp(b.n1(h))),
    ],
    ids=["stale skip", "scaled skip", "zeroed", "dropped", "no skip", "norm reused"],
)
def test_block_faults_are_found_with_no_spec(law, block, forward):
    result = check(with_block(forward, block), laws=law, profile="quick").results[0]
    assert (result.status, result.layer) == ("fail", 1)


@pytest.mark.parametrize(
    ("block", "spec"),
    [(styles.Parallel, "gpt2"), (styles.PostNorm, "gpt2"), (styles.PreNorm, "llama"), (styles.PreNorm, Spec(window=3))],
)
@pytest.mark.lengthy
def test_a_spec_forbids_what_is_otherwise_a_choice(block, spec):
    laws = ["residual", "norm", "causal.window"]
    assert check(styles.Model(block), spec=spec, laws=laws, profile="quick").verdict == "fail"


def test_a_preset_fits_a_model_of_any_size():
    report = check(styles.Model, spec=preset("gpt2", activation="gelu"), profile="quick")
    assert report.verdict == "pass" and "parity" in families_held(report)
    with pytest.raises(DecoderCheckError, match="layers = 5, but the decoder has 2"):
        check(styles.Model, spec=Spec(layers=5))


def test_a_returned_cache_is_driven():
    assert "cache" in families_held(check(f"{EXAMPLES}/tiny_gpt.py:build", profile="quick"))
    assert laws_with(check(f"{EXAMPLES}/tiny_gpt.py:build_with_fault", profile="quick"), "fail") == {"cache.chunked"}


def test_a_cache_held_inside_is_driven():
    assert {"cache.steps", "cache.chunked", "cache.reset"} <= laws_with(check(styles.StartPos, laws="cache"), "pass")


class FillsCache(styles.Model):
    """The caller brings a dict. It is filled with the tokens, which is as good as keys and values."""

    def forward(self, tokens, attention_mask=None, cache=None):
        new = tokens.shape[1]
        if cache is not None:
            assert "tokens" not in cache or new == 1
            tokens = cache["tokens"] = torch.cat([cache.get("tokens", tokens[:, :0]), tokens], 1)
        if attention_mask is not None and attention_mask.dtype != torch.bool:
            raise TypeError("the mask must be boolean")
        return self.head(self.hidden(tokens, attention_mask))[:, -new:]


def test_a_cache_that_is_filled_one_token_at_a_time_is_driven():
    report = check(FillsCache, profile="quick")
    assert report.verdict == "pass", report
    assert {"cache.steps", "cache.padded", "causal.cached"} <= laws_with(report, "pass")
    assert "tokens a cached step up to 1" in report.subjects[0].limits


def test_a_final_norm_that_is_never_applied_is_found():
    class Forgets(styles.Model):
        def forward(self, tokens):
            return self.head(self.blocks[1](self.blocks[0](self.tokens(tokens))))

    assert "norm is never applied" in check(Forgets, laws="norm.applied").failures[0].reason


def test_a_table_shorter_than_the_stated_length_is_a_fault():
    model = styles.Model()
    model.max_seq_len = 100
    assert check(model, laws="shape.output").failures[0].evidence.case["length"] == 81


def test_a_cache_that_cannot_be_driven_is_an_error():
    class Swallows(styles.Model):
        def forward(self, tokens, cache=None):
            return super().forward(tokens)

    report = check(Swallows, profile="quick")
    assert report.verdict == "error"
    assert "returns no cache" in result_of(report, "cache.steps").reason


def test_a_declared_mask_that_is_ignored_is_a_fault():
    class Ignores(styles.Model):
        def forward(self, tokens, attention_mask=None):
            return super().forward(tokens)

    assert check(Ignores, laws="padding").verdict == "fail"


@pytest.mark.parametrize(("model", "limit"), [(styles.Model, 80), (styles.LastOnly, 20)])
def test_a_stated_limit_is_printed_and_kept(model, limit):
    report = check(model, laws="shape.output")
    assert (report.verdict, report.results[0].longest) == ("pass", limit)
    assert report.subjects[0].limits == [f"length up to {limit}"]


def test_any_other_exception_fails_the_law():
    class Crashes(styles.Model):
        def forward(self, tokens):
            return super().forward(tokens) + torch.zeros(min(tokens.shape[1], 40), 1)

    result = check(Crashes, laws="shape.output").results[0]
    assert (result.status, result.evidence.case["length"]) == ("fail", 41)
    assert "RuntimeError" in result.reason


@pytest.mark.whole_budget
def test_a_leak_between_two_positions_is_found():
    def leaky(block, x):
        y = styles.PreNorm.forward(block, x)
        return torch.cat([y[:, :41], y[:, 41:42] + 1e-3 * y[:, 42:43], y[:, 42:]], 1) if x.shape[1] > 42 else y

    assert check(with_block(leaky), laws="causal.future").results[0].evidence.case["cuts"] == [42]


def test_the_subject_and_the_process_are_left_as_they_were():
    model = styles.StartPos().train()
    model.blocks[0].eval()
    model.head.register_forward_hook(lambda *_: None)
    weights, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    modes = [module.training for module in model.modules()]
    generators = torch.get_rng_state(), random.getstate()
    assert check(model, dtype="bfloat16", profile="quick")
    assert all(torch.equal(weights[name], each) for name, each in model.state_dict().items())
    assert all(old is new and old.grad is None for old, new in zip(parameters, model.parameters(), strict=True))
    assert [module.training for module in model.modules()] == modes
    assert sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()) == 1
    assert not model.blocks[0].attention.keys.any()
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32


def test_it_works_inside_inference_mode():
    with torch.inference_mode():
        assert check(styles.Model(), profile="quick")


@pytest.mark.parametrize(
    "thing",
    [
        nn.Linear(4, 4),
        nn.ReLU(),
        nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)),
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()),
        {"weights": 1},
    ],
    ids=["linear", "no weights", "bigram", "images", "dict"],
)
def test_what_is_no_decoder_is_refused(thing):
    with pytest.raises(DecoderCheckError, match=r"not a decoder|cannot be called"):
        check(thing)
