"""A declared feature that raises is broken, not absent."""

import sys

import cache_styles
import foreign
import pytest
import step_styles
import styles
import torch
from helpers import run_law
from styles import D
from torch import nn

from decodercheck import check
from decodercheck.adapters import Misbehaviour, ModuleAdapter
from decodercheck.adapters.probing import is_explicit, raised_by
from decodercheck.adapters.protocol import Layout


def crash():
    return torch.ones(2) @ torch.ones(3)


def reject():
    raise ValueError("unsupported argument")


def omit():
    raise NotImplementedError


class Generates(styles.Model):
    def generate(self, tokens, max_new_tokens):
        self.feature()


class SamplesWithTopK(styles.Model):
    def generate(self, tokens, max_new_tokens, temperature=1.0, top_k=None):
        if top_k:
            self.feature()
        return torch.multinomial((self(tokens)[:, -1] / temperature).softmax(-1), 1).expand(-1, max_new_tokens)


class TakesMask(styles.Model):
    def forward(self, tokens, attention_mask=None):
        if attention_mask is not None:
            self.feature()
        return super().forward(tokens)


class TakesDocuments(styles.Model):
    def forward(self, tokens, document_ids=None):
        if document_ids is not None:
            self.feature()
        return super().forward(tokens)


class TakesSourceMask(styles.TorchDecoder):
    def forward(self, x, memory, memory_key_padding_mask=None):
        if memory_key_padding_mask is not None:
            self.feature()
        return super().forward(x, memory)


class TakesCache(step_styles.Plain):
    def forward(self, tokens, cache=None):
        if cache:
            self.feature()
        return self._extend(tokens, None)


class Reorders(cache_styles.Counter):
    def reorder_cache(self, rows):
        self.feature()


class ResetsCacheObject(step_styles.Made):
    def init_cache(self, batch_size):
        store = step_styles.Store()
        store.reset = self.feature
        return store


class TakesLabels(styles.Model):
    def forward(self, tokens, labels=None):
        if labels is not None:
            self.feature()
        return super().forward(tokens)


@pytest.mark.parametrize(
    ("build", "law", "status_if_absent"),
    [
        (Generates, "cache.generate", "skip"),
        (SamplesWithTopK, "sampling.top_k", "skip"),
        (TakesMask, "padding.contents", "skip"),
        (TakesDocuments, "padding.documents", "skip"),
        (TakesSourceMask, "cross.pads", "skip"),
        (TakesCache, "cache.steps", "skip"),
        (Reorders, "cache.reorder", "skip"),
        (ResetsCacheObject, "cache.reset", "pass"),
        (TakesLabels, "causal.training", "pass"),
    ],
)
def test_the_exception_decides_the_status(build, law, status_if_absent):
    model = build()
    for model.feature, status in [(crash, "fail"), (reject, "error"), (omit, status_if_absent)]:
        assert run_law(model, law).status == status, model.feature


class SetupRaises(styles.Model):
    def setup_caches(self, max_batch_size):
        crash()

    def forward(self, tokens, input_pos=None):
        return super().forward(tokens)


class CheckpointingRaises(styles.Model):
    def gradient_checkpointing_enable(self):
        raise RuntimeError("not implemented for in-place blocks")


class GreedyBranchRaises(styles.Model):
    def generate(self, tokens, max_new_tokens, temperature=1.0, top_k=None):
        if temperature == 0:
            crash()
        return self(tokens)[:, -1:].argmax(-1).expand(-1, max_new_tokens)


class GeneratesOneTooFew(styles.Model):
    def generate(self, tokens, max_new_tokens):
        return torch.cat([tokens, tokens[:, :1].expand(-1, max_new_tokens - 1)], 1)


class GenerateNeedsTokenizer(styles.Model):
    def generate(self, tokens, tokenizer, max_new_tokens):
        return tokenizer.decode(tokens)


class IgnoresMask(styles.Model):
    def forward(self, tokens, mask=None):
        return super().forward(tokens)


class UnstatedMaskRaises(styles.Model):
    def forward(self, tokens, attn_mask=None):
        return super().forward(tokens) if attn_mask is None else attn_mask.to_dense_mask()


class ExitsInGenerate(styles.Model):
    def generate(self, tokens, max_new_tokens):
        sys.exit()


@pytest.mark.parametrize(
    ("build", "law", "status", "reason"),
    [
        (SetupRaises, "cache.steps", "fail", "setup_caches()"),
        (CheckpointingRaises, "grad.checkpointing", "fail", "checkpointing"),
        (GreedyBranchRaises, "cache.generate", "fail", "temperature=0.0"),
        (GeneratesOneTooFew, "cache.generate", "fail", "returned 2 new tokens"),
        (GenerateNeedsTokenizer, "cache.generate", "error", "tokenizer"),
        (IgnoresMask, "padding.contents", "error", "hides no token"),
        (UnstatedMaskRaises, "padding.contents", "error", "to_dense_mask"),
        (ExitsInGenerate, "cache.generate", "fail", "SystemExit"),
    ],
)
def test_a_broken_feature_is_named(build, law, status, reason):
    result = run_law(build, law)
    assert result.status == status and reason in result.reason, result


def test_position_ids_that_raise_are_broken():
    class TakesPositions(styles.Model):
        def forward(self, tokens, position_ids=None):
            return super().forward(tokens) if position_ids is None else crash()

    with pytest.raises(Misbehaviour, match="position_ids"):
        ModuleAdapter(TakesPositions()).arranged(Layout(shift=torch.tensor([0])))


class Loop(styles.Model):
    read_index = -1

    def pick(self, tokens):
        return torch.multinomial(self(tokens)[:, self.read_index].softmax(-1), 1)


class TotalLength(Loop):
    def generate(self, tokens, max_length=20, eos_token_id=3):
        while tokens.shape[1] < max_length:
            tokens = torch.cat([tokens, self.pick(tokens)], 1)
            if (tokens[:, -1] == eos_token_id).all():
                break
        return tokens


class YieldsFromList(Loop):
    def generate(self, prompt, max_tokens):
        for _ in range(max_tokens):
            prompt = prompt + [self.pick(torch.tensor([prompt])).item()]  # noqa: RUF005
            yield prompt[-1]


@pytest.mark.parametrize("build", [TotalLength, YieldsFromList])
def test_other_loops_are_checked(build):
    model = build()
    assert run_law(model, "cache.generate").status == "pass"
    model.read_index = 0
    assert run_law(model, "cache.generate").status == "fail"


def test_an_exit_is_neither_a_limit_nor_the_end_of_the_check():
    class Exits(styles.Model):
        def forward(self, tokens):
            if tokens.shape[1] > 9:
                raise SystemExit
            return super().forward(tokens)

    result = run_law(Exits, "shape.output", "default")
    assert (result.status, result.evidence.case["length"]) == ("fail", 10)


def test_a_refusal_is_recognized_without_its_source():
    namespace = {"torch": torch}
    exec("def refuse(): raise ValueError\ndef overrun(): torch.ones(1)[2]", namespace)
    assert is_explicit(raised_by(namespace["refuse"])) and not is_explicit(raised_by(namespace["overrun"]))


@pytest.mark.parametrize(
    ("table", "look_up"),
    [
        (nn.Parameter(torch.randn(21, D)), lambda table, length: table[:length]),
        (nn.Parameter(torch.randn(1, 21, D)), lambda table, length: table[:, :length]),
        (nn.Parameter(torch.randn(D, 21)), lambda table, length: table.T[torch.arange(length)]),
        (nn.Parameter(torch.randn(23, D)), lambda table, length: table[2 : 2 + length]),
        ([torch.randn(D, 21)], lambda table, length: table[0].narrow(1, 0, length).T),
    ],
)
def test_a_position_table_under_any_name_states_the_limit(table, look_up):
    model = styles.Model()
    model.w = table
    model.positions.forward = lambda indices: look_up(model.w, len(indices))
    assert ModuleAdapter(model).longest(64) == 21


def test_the_size_of_the_vocabulary_is_no_limit():
    class Crashes(styles.Model):
        def forward(self, tokens):
            return super().forward(tokens) + torch.zeros(min(tokens.shape[1], styles.V), 1)

    assert ModuleAdapter(Crashes()).longest(64) == 64


def test_a_block_size_that_is_a_tile_hides_no_leak():
    class LeaksAcrossTiles(styles.Model):
        block_size = 8

        def forward(self, tokens):
            return super().forward(tokens if tokens.shape[1] <= self.block_size else tokens.roll(-1, 1))

    assert run_law(LeaksAcrossTiles, "causal.future", "default").status == "fail"


class FlagOff(foreign.Stack):
    def forward(self, tokens, is_causal=False):
        assert isinstance(is_causal, bool)
        return self.head(
            self.hidden(tokens, torch.ones(tokens.shape[1], tokens.shape[1]).tril() if is_causal else None)
        )


@pytest.mark.parametrize("build", [foreign.CallerMasks, FlagOff])
def test_the_plain_call_of_a_model_that_needs_its_callers_mask_fails(build):
    adapter = ModuleAdapter(build())
    assert (
        adapter.traits.needs_caller_mask and run_law(adapter, "causal.future", caller_passes_mask=True).status == "pass"
    )
    plain = adapter.without_caller_mask()
    assert run_law(plain.variant(torch.bfloat16).fresh(), "causal.future").status == "fail"
    assert not plain.traits.notes and check(plain, laws="shape.output", profile="quick")


@pytest.mark.parametrize("build", [foreign.NeedsMasks, foreign.torch_encoder, styles.Masked])
def test_a_required_mask_or_a_building_block_needs_no_declaration(build):
    adapter = ModuleAdapter(build())
    assert not adapter.traits.needs_caller_mask and adapter.without_caller_mask() is adapter
