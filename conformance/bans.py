"""Tokens that a decoder bans with a logit of -inf or a huge negative one, beside which no error would count."""

import torch
from torch import Tensor

# A constant of -1e4, as bfloat16 rounds it, is a ban. Real logits that low come with others in between.
BAN_CEILING, _ORDINARY_FLOOR = -9_000, -900


def find_banned(logits: Tensor, vocab: int | None) -> Tensor | None:
    """A mask like `logits`, or None if nothing is banned. A position that bans every token is left as it is."""
    if not (logits.numel() and logits.is_floating_point() and logits.min() <= BAN_CEILING):
        return None
    banned = logits == torch.finfo(logits.dtype).min
    if vocab:
        is_low = logits <= BAN_CEILING
        has_gap = (is_low | (logits.abs() < -_ORDINARY_FLOOR)).all(-1, keepdim=True)
        banned |= (logits.isneginf() | (is_low & has_gap)) & ~is_low.all(-1, keepdim=True)
    return banned if banned.any() else None


def zero_banned(logits: Tensor, vocab: int | None) -> Tensor:
    """Two outputs that ban different tokens still differ after this."""
    banned = find_banned(logits, vocab)
    return logits if banned is None else logits.masked_fill(banned, 0)
