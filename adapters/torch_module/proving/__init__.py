"""Proving a guessed convention before any law relies on it. Each step corrects the adapter that it is given.

A probe asks whether a call runs and has an effect, never whether outputs agree: that would excuse faults.
Step methods alone are ranked by agreement, among calls that differ only in the types and shapes of their arguments.
"""

from .caches import prove_cache
from .inputs import prove_inputs, prove_stated_inputs
from .masks import CALLER_MASK_NOTE, prove_masks
from .options import (
    prove_batch,
    prove_block_size,
    prove_layout,
    prove_optional_memory,
    prove_single_token,
    reserve_pad_ids,
)
from .steps import prove_step_methods

__all__ = [
    "CALLER_MASK_NOTE",
    "prove_batch",
    "prove_block_size",
    "prove_cache",
    "prove_inputs",
    "prove_layout",
    "prove_masks",
    "prove_optional_memory",
    "prove_single_token",
    "prove_stated_inputs",
    "prove_step_methods",
    "reserve_pad_ids",
]
