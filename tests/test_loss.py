"""The loss that a module returns for labels."""

from unittest import mock

import pytest
import styles
import torch
from helpers import run_law
from torch.nn import functional


@pytest.fixture(autouse=True)
def disable_shrinking():
    with mock.patch("decodercheck.search.shrink", lambda outcome, *_: outcome):
        yield


class WithLoss(styles.Model):
    def __init__(self, compute_loss, returns_logits=True):
        super().__init__(layers=1)
        self.compute_loss, self.returns_logits = compute_loss, returns_logits

    def forward(self, tokens, labels=None):
        logits = super().forward(tokens)
        if labels is None:
            return logits
        loss = self.compute_loss(logits, labels)
        return (logits, loss) if self.returns_logits else loss


def compute_entropy(logits, labels, shift=0, **options):
    return functional.cross_entropy(logits[:, : labels.shape[1] - shift].mT, labels[:, shift:], **options)


def compute_after_prefix(logits, labels):
    """As in prompt tuning, logits that are not returned score the first label."""
    prefix_logits = torch.linspace(-1, 1, styles.V).to(logits).expand(len(logits), 1, -1)
    return compute_entropy(torch.cat([prefix_logits, logits], 1), labels)


def compute_row_means(logits, labels):
    return (compute_entropy(logits, labels, reduction="none").sum(1) / (labels >= 0).sum(1)).mean()


def compute_with_z_loss(logits, labels):
    return compute_entropy(logits, labels, 1, label_smoothing=0.1) + 0.01 * logits.logsumexp(-1).square().mean()


def compute_with_own_mask(logits, labels):
    return compute_entropy(logits, labels.clamp(min=0), reduction="none")[labels != -1].mean()


def compute_chunk_means(logits, labels):
    chunks = zip(logits.split(32, 1), labels.split(32, 1), strict=True)
    return torch.stack([compute_entropy(*chunk) for chunk in chunks]).mean()


def compute_with_wrong_gradient(logits, labels):
    """The backward pass does not mask the ignored labels."""
    unmasked = compute_entropy(logits, labels.clamp(min=0))
    return compute_entropy(logits, labels).detach() + (unmasked - unmasked.detach())


@pytest.mark.parametrize(
    ("compute_loss", "status"),
    [
        (lambda logits, labels: compute_entropy(logits, labels, ignore_index=-1, reduction="sum"), "pass"),
        (lambda logits, labels: compute_entropy(logits, labels, 1, reduction="none"), "pass"),
        (lambda logits, labels: -logits.log_softmax(-1).gather(-1, labels[..., None]).mean(), "pass"),
        (compute_after_prefix, "pass"),
        (compute_row_means, "pass"),
        (compute_with_own_mask, "pass"),
        (compute_with_z_loss, "pass"),
        (lambda logits, labels: compute_entropy(logits, labels) + compute_entropy(logits.flip(-1), labels, 1), "skip"),
        (compute_chunk_means, "fail"),
        (lambda logits, labels: compute_entropy(logits[:, :32], labels[:, :32]), "fail"),
        (lambda logits, labels: compute_entropy(logits, labels, reduction="none").mean(), "pass"),
        (lambda logits, labels: compute_entropy(logits, labels, 2), "fail"),
        (lambda logits, labels: compute_entropy(logits.softmax(-1), labels), "fail"),
    ],
)
def test_conventions_pass_and_unequal_weights_fail(compute_loss, status):
    result = run_law(WithLoss(compute_loss), "grad.loss", "default", max_length=64)
    assert result.status == status, result


@pytest.mark.parametrize(("compute_loss", "status"), [(compute_entropy, "pass"), (compute_with_wrong_gradient, "fail")])
def test_the_gradient_is_checked_where_only_the_loss_is_returned(compute_loss, status):
    result = run_law(WithLoss(compute_loss, returns_logits=False), "grad.loss")
    assert result.status == status, result
