"""Causes that show in the structures of two decoders that hold the same weights."""

from ..adapters import Block
from ..causes import Cause, Explanation
from ..subject import Subject


def explain_by_structure(subject: Subject, layer: int | None) -> Explanation | None:
    """Redrawn gains follow each side's own offset, so no signature would show a wrong one."""
    if not (subject.against and subject.oracle.shares_weights):
        return None
    ours, theirs = subject.adapter.structure(), subject.against.structure()
    offsets = {norm.site.name: norm.gain_offset for norm in theirs.norms}
    for norm in ours.norms:
        if layer in (None, norm.site.layer) and offsets.get(norm.site.name, norm.gain_offset) != norm.gain_offset:
            return Explanation(Cause.GAIN_OFFSET)
    for pair in zip(ours.blocks, theirs.blocks, strict=False):
        is_read = all(not block.opaque and len(block.norms) == len(block.sublayers) for block in pair)
        if layer in (None, pair[0].site.layer) and is_read and _ends(pair[0]) != _ends(pair[1]):
            return Explanation(Cause.NORM_ORDER)
    return None


def _ends(block: Block) -> list[type]:
    """Whether it starts, and ends, with a norm or a sublayer."""
    return [type(step) for step in (*block.steps[:1], *block.steps[-1:])]
