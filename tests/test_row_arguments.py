"""Arguments that differ between the rows of a batch: position ids and lengths."""

import pytest
import torch
from helpers import run_law
from torch import nn
from torch.nn import functional

VOCAB_SIZE, WIDTH = 40, 16


class Decoder(nn.Module):
    """One attention layer, in which only the distances between positions count."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCAB_SIZE, WIDTH), nn.Linear(WIDTH, VOCAB_SIZE)
        self.qkv, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def compute_logits(self, input_ids, positions=None, visible=True, dropout_rate=0.0):
        x, indices = self.tokens(input_ids), torch.arange(input_ids.shape[1])
        positions = indices[None] if positions is None else positions
        bias = (positions[:, None] - positions[:, :, None]).to(x.dtype)
        bias = torch.where((indices <= indices[:, None]) & visible, bias, -torch.inf)
        attended = functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), bias, dropout_rate)
        return self.head(x + self.output(attended))


class TakesPositions(Decoder):
    def __init__(self, transform):
        super().__init__()
        self.transform = transform

    def forward(self, input_ids, position_ids=None):
        return self.compute_logits(input_ids, None if position_ids is None else self.transform(position_ids))


def require_consecutive(position_ids):
    assert (position_ids.diff().abs() == 1).all()
    return position_ids


@pytest.mark.parametrize(
    ("transform", "status"),
    [
        pytest.param(lambda ids: ids, "pass", id="own row"),
        pytest.param(lambda ids: ids / (1 + ids.max()), "pass", id="scaled by the largest id"),
        pytest.param(lambda ids: ids[:1], "fail", id="first row"),
        pytest.param(lambda ids: ids[-1:], "fail", id="last row"),
        pytest.param(require_consecutive, "skip", id="consecutive only"),
    ],
)
def test_each_row_uses_its_own_position_ids(transform, status):
    assert run_law(TakesPositions(transform), "batch.positions").status == status


class TakesLengths(Decoder):
    def __init__(self, transform=lambda lengths: lengths, dropout_rate=0.0):
        super().__init__()
        self.transform, self.dropout_rate = transform, dropout_rate

    def forward(self, input_ids, valid_lens=None):
        if valid_lens is None:
            return self.compute_logits(input_ids)
        visible = torch.arange(input_ids.shape[1]) < self.transform(valid_lens)[:, None, None]
        return self.compute_logits(input_ids, visible=visible, dropout_rate=self.dropout_rate)


class RequiresLengths(TakesLengths):
    def forward(self, input_ids, lengths):
        return super().forward(input_ids, lengths.long())


class PacksByLengths(Decoder):
    def forward(self, input_ids, seq_lens=None):
        if seq_lens is None:
            return self.compute_logits(input_ids)
        documents = torch.bucketize(torch.arange(input_ids.shape[1]), seq_lens.cumsum(0), right=True)
        return self.compute_logits(input_ids, visible=documents == documents[:, None])


def require_descending(lengths):
    assert (lengths.diff() <= 0).all()
    return lengths


@pytest.mark.parametrize(
    ("build", "status"),
    [
        pytest.param(TakesLengths, "pass", id="optional"),
        pytest.param(RequiresLengths, "pass", id="required"),
        pytest.param(lambda: TakesLengths(require_descending), "pass", id="descending only"),
        pytest.param(lambda: TakesLengths(dropout_rate=0.1), "fail", id="dropout"),
        pytest.param(lambda: TakesLengths(lambda lengths: lengths - 1), "fail", id="off by one"),
        pytest.param(lambda: TakesLengths(lambda lengths: lengths[:1]), "fail", id="first row"),
        pytest.param(lambda: RequiresLengths(lambda lengths: lengths.min()[None]), "fail", id="shortest row"),
        pytest.param(PacksByLengths, "skip", id="packed documents"),
    ],
)
def test_lengths_hide_only_the_right_pads(build, status):
    result = run_law(build(), "padding.lengths")
    assert result.status == status
    assert status != "fail" or result.evidence.violation == "wrong_output"
