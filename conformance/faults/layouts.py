"""Faults with packed documents, with shifted positions, and with rows that leave or join a running batch."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..causes import Cause
from ..reference import Cache, Decoder
from ..reference.attention import SelfAttention
from ..reference.context import Context
from .fault import fault


@fault(Cause.DOCUMENTS_SEEN, "padding.documents", "padding.packed")
class SeesOtherDocuments(SelfAttention):
    """The documents' ids are left out of the mask."""

    def same_document(self, documents: Tensor) -> Tensor:
        return torch.ones_like(super().same_document(documents))


@fault(Cause.DOCUMENTS_SEEN, "padding.documents")
class SeesEndOfLastDocument(SelfAttention):
    """Each boundary is one token early for the keys, so a document sees the token before it."""

    def same_document(self, documents: Tensor) -> Tensor:
        return super().same_document(documents) | (documents[:, None, :, None] == documents.roll(-1, 1)[:, None, None])


@fault(Cause.DOCUMENTS_SEEN, "padding.documents")
class FirstRowsDocuments(SelfAttention):
    """Every row is given the first row's boundaries."""

    def same_document(self, documents: Tensor) -> Tensor:
        return super().same_document(documents[:1])


@fault(Cause.POSITIONS_SPAN_DOCUMENTS, "padding.packed", base="gpt2")
class PositionsSpanDocuments(Decoder):
    """Positions count from the start of the row."""

    def places(self, keep: Tensor, documents: Tensor | None) -> Tensor:
        return super().places(keep, None)


@fault(Cause.ANGLE_PRECISION, "position.shift")
class AnglesInFloat16(SelfAttention):
    """The angles pass through float16."""

    def angles(self, positions: Tensor, frequencies: Tensor, like: Tensor) -> Tensor:
        exact = super().angles(positions, frequencies, like)
        return exact.half().to(exact.dtype)


@fault(None, "position.shift")
class KeysIgnoreGivenPositions(SelfAttention):
    """Queries are turned by the positions that are given, and keys by their count from the start."""

    def placed(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return super().placed(q, k, context)[0], super().placed(q, k, replace(context, positions=context.places))[1]


@fault(Cause.STALE_REORDER, "batch.leave")
class LastRowsLeave(Cache):
    """Whichever rows leave, the cache is cut down to its first ones."""

    def reorder(self, rows: Tensor) -> None:
        shrinks = self.keep is not None and len(rows) < len(self.keep)
        super().reorder(torch.arange(len(rows), device=rows.device) if shrinks else rows)


@fault(Cause.PADS_SEEN, "batch.join")
class JoinsWithoutMask(Cache):
    """The zeros that fill out the shorter past count as tokens."""

    def join(self, other: Cache) -> None:
        super().join(other)
        assert self.keep is not None
        self.keep = torch.ones_like(self.keep)


@fault(None, "batch.join")
class JoinsAtWrongEnd(Cache):
    """The shorter past's keys and values are filled out on the right, and its mask on the left."""

    def join(self, other: Cache) -> None:
        length = max(self.length, other.length)
        for each in (self, other):
            each._map(lambda held: functional.pad(held, [0, 0, 0, length - held.shape[2]]))
        super().join(other)
