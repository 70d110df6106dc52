"""How far a quantised decoder's predictions are from its source's."""

from collections.abc import Iterable

from torch import Tensor

from .reports import Divergence


def mean_divergence(truth: Tensor, other: Tensor, *, logits: bool) -> float:
    """KL divergence in nats a position. Hidden states are no distribution, so they get their relative error."""
    truth, other = truth.double(), other.double()
    if not logits:
        return float((truth - other).norm() / truth.norm())
    expected = truth.log_softmax(-1)
    return float((expected.exp() * (expected - other.log_softmax(-1))).sum(-1).mean())


def pooled(parts: Iterable[Divergence]) -> Divergence | None:
    parts = list(parts)
    if not (positions := sum(part.positions for part in parts)):
        return None
    fields = ("kl", "explained_kl", "top_token_agreement")
    means = {field: sum(getattr(part, field) * part.positions for part in parts) / positions for field in fields}
    return Divergence(positions=positions, **means)
