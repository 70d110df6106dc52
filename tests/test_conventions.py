"""Calling conventions that must not be mistaken for faults, nor hide them."""

import pytest
import styles
import torch
from helpers import laws_with, result_of
from styles import D, V
from torch import nn

from decodercheck import DecoderCheckError, check


def quick(model, **options):
    return check(model, profile="quick", **options)


def test_a_leak_is_found_where_only_the_last_position_is_returned():
    model = styles.LastOnly()
    attention = model.blocks[0].attention
    attention.forward = lambda x, keep: styles.Attention.forward(attention, x.flip(1)).flip(1)
    result = result_of(quick(model), "causal.blocks")
    assert (result.status, result.layer) == ("fail", 0)


def test_a_last_position_with_a_padded_vocabulary_passes():
    model = styles.LastOnly()
    model.head = nn.Linear(D, V + 14)
    assert quick(model)


def test_a_pad_id_that_the_decoder_looks_for_is_never_drawn():
    class FindsPads(styles.Model):
        def forward(self, tokens):
            return self.head(self.hidden(tokens)) / (tokens != 0)[..., None]

    report = quick(FindsPads)
    assert report.verdict == "pass", report
    assert "id 0" in report.subjects[0].notes[0]


class WholeCache(styles.Model):
    """Keeps its tokens in a buffer of a fixed batch size, and always needs their positions."""

    def __init__(self, batch):
        super().__init__()
        self.register_buffer("cache", torch.zeros(batch, 80, 1, dtype=torch.long))

    def forward(self, tokens, input_pos=None):
        self.cache[:, input_pos, 0] = tokens
        return super().forward(self.cache[:, : input_pos[-1] + 1, 0].clone())[:, input_pos]


def test_a_cache_of_one_row_is_a_limit():
    report = quick(WholeCache(1))
    assert report.verdict == "pass", report
    assert "cache.steps" in laws_with(report, "pass")
    assert "batch up to 1" in report.subjects[0].limits


def test_a_cache_of_a_fixed_batch_is_refused():
    with pytest.raises(DecoderCheckError, match="batch of 1"):
        quick(WholeCache(4))


class Recomputes(styles.Model):
    def step(self, tokens, past):
        whole = tokens if past is None else torch.cat([*past, tokens], 1)
        return styles.Model.forward(self, whole)[:, -tokens.shape[1] :], (whole,)


class OddName(Recomputes):
    def forward(self, tokens, kvs=None):
        logits, cache = self.step(tokens, kvs)
        return logits, {"loss": 0.0}, cache


class Full(Recomputes):
    def forward(self, tokens, cache=None):
        if cache is not None and cache[0].shape[1] + tokens.shape[1] > 30:
            raise ValueError("the cache is full")
        return self.step(tokens, cache)


@pytest.mark.parametrize("model", [OddName, Full])
def test_other_caches_are_driven(model):
    assert {"cache.steps", "cache.chunked"} <= laws_with(quick(model, laws="cache"), "pass")


def test_an_unknown_counter_is_not_blamed_on_the_decoder():
    class Counts(Recomputes):
        def forward(self, tokens, cache=None, seen=0):
            return self.step(tokens, cache)

    report = quick(Counts, laws="cache.steps")
    assert report.verdict == "error"
    assert "argument seen" in report.results[0].reason


@pytest.mark.parametrize(("writes", "status"), [(True, "fail"), (False, "skip")])
def test_a_cache_that_is_written_and_never_read_is_a_fault(writes, status):
    class Forgetful(styles.Model):
        def forward(self, tokens, offset=0):
            if writes:
                setattr(self, f"chunk{offset}", tokens)
            return super().forward(tokens)

    assert quick(Forgetful, laws="cache.steps").results[0].status == status


def test_a_final_norm_whose_result_is_dropped_is_found():
    class Drops(styles.Model):
        def forward(self, tokens):
            x = self.blocks[1](self.blocks[0](self.tokens(tokens)))
            self.norm(x)
            return self.head(x)

    assert quick(Drops, laws="norm.applied").verdict == "fail"


def test_unused_weights_and_unchecked_fields_are_named():
    model = styles.Model()
    model.blocks[1].spare = nn.Linear(D, D)
    notes = " ".join(quick(model, spec="gpt2", laws="shape.dtype").subjects[0].notes)
    assert "blocks.1.spare.weight" in notes and "were mapped" in notes
    model.blocks[0].extra = nn.Parameter(torch.zeros(D))
    model.blocks[0].forward = lambda x, keep: styles.PreNorm.forward(model.blocks[0], x + model.blocks[0].extra)
    (result,) = quick(model, spec="gpt2", laws="parity.forward").results
    assert result.status == "error" and "The spec states activation, positions" in result.reason
