"""What else a module takes: an optional memory, layouts, pad ids and batch sizes."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ...errors import Unsupported
from ...probing import LENGTH, MAX_BATCH, SPECIAL_IDS, is_explicit, largest_accepted, raised_by, sample
from ...protocol import Layout
from ..cache_parts import prefilled
from ..masks import MaskForm
from ..probes import (
    PAD_NAMES,
    influence,
    output_of,
    run,
    run_and_decode,
    run_every_interface,
    run_with,
    stated_length,
    stated_number,
)
from ..signature import MEMORY_LIKE, SOURCE_MASK, parameters_of, places_for

if TYPE_CHECKING:
    from ..adapter import ModuleAdapter

_LARGEST_TILE = 128


def prove_optional_memory(adapter: "ModuleAdapter") -> None:
    """An argument that may be left out is the memory if it sets cross-attention running beside self-attention."""
    for name in adapter.convention.not_passed(MEMORY_LIKE.pattern) if not adapter.convention.memory else ():
        probe = adapter.amended(memory=name)
        probe.traits = replace(probe.traits, memory_width=adapter.stream_width)
        probe.read_insides()
        try:
            kinds = {each.exit.kind for each in probe.structure().sublayers}
        except Unsupported:
            continue
        if kinds >= {"self-attention", "cross-attention"}:
            vars(adapter).update(vars(probe))
            return


def prove_batch(adapter: "ModuleAdapter") -> None:
    stated = min(adapter.traits.limits.batch or MAX_BATCH, MAX_BATCH)
    rows = largest_accepted(lambda batch: run_and_decode(adapter, batch, 2), 1, stated, _find_cache_rows(adapter))
    adapter.limit(batch=rows if rows < MAX_BATCH else None)


def _find_cache_rows(adapter: "ModuleAdapter") -> set[int]:
    """The row counts of the preallocated tensors that a prefill writes to."""
    if not adapter.convention.has_cache or adapter.undrivable:
        return set()
    before, after = adapter.fresh().state.held(), prefilled(adapter, 1, 2).adapter.state.held()
    shapes = {tensor.shape for tensor in before if tensor.ndim > 2}
    return {
        len(tensor)
        for tensor in after
        if tensor.shape in shapes and not any(tensor.dtype == old.dtype and tensor.equal(old) for old in before)
    }


def prove_block_size(adapter: "ModuleAdapter") -> None:
    """`block_size` may be a tile's size. If longer inputs run, it bounds only the laws that compare two lengths."""
    size = adapter.traits.limits.length
    if not size or size > _LARGEST_TILE or stated_length(adapter.module, without="block_size"):
        return
    # On the CPU, since an index past a table would leave a GPU unusable.
    probe, length = adapter.on_device(torch.device("cpu")), 2 * size + 1
    if not raised_by(partial(run_every_interface, probe, length)) and run(probe, 1, length).shape[:2] == (1, length):
        adapter.limit(length=None, steady_length=size)


def prove_single_token(adapter: "ModuleAdapter") -> None:
    refusal = raised_by(lambda: run(adapter, 1, 1))
    if refusal and is_explicit(refusal) and not raised_by(lambda: run(adapter, 1, 2)):
        adapter.limit(lone_tokens=False)


def prove_layout(adapter: "ModuleAdapter", part: str) -> str | None:
    """Why the module takes no such part of a layout. If it declares one and the call raises, so does this."""
    return {
        "memory_keep": _prove_memory_mask,
        "documents": _prove_documents,
        "shift": _prove_positions,
        "positions": _prove_repeated_positions,
        "lengths": _prove_lengths,
    }[part](adapter)


def _prove_memory_mask(adapter: "ModuleAdapter") -> str | None:
    convention, memory = adapter.convention, sample(adapter, 1)[1]
    if convention.encoder and convention.encoder.pad is not None:
        return None
    if memory is not None:
        keep = torch.ones(memory.shape[:2], dtype=torch.bool)
        if convention.memory_mask:
            error = raised_by(lambda: run_with(adapter, 2, memory_keep=keep))
            _raise_classified(adapter, error, convention.memory_mask.name, "a mask [batch, source length]")
            return None
        # Every form with a batch axis has raised already. An encoder's own mask has other forms.
        for name in filter(SOURCE_MASK.search, [] if convention.encoder else convention.not_passed("mask")):
            probe = adapter.amended(memory_mask=MaskForm(name, "qk"))
            if error := raised_by(partial(run_with, probe, 2, memory_keep=keep)):
                _raise_classified(adapter, error, name, "a mask [batch, source length]")
    return "The decoder takes no mask for its source. Give it a memory_keep or memory_key_padding_mask argument."


def _raise_classified(adapter: "ModuleAdapter", error: Exception | None, name: str, form: str) -> None:
    if error:
        call = f"{adapter.convention.method}() with {name} as {form}"
        raise adapter.classify_error(error, call, f"Accept {name} in that form, or wrap the decoder.")


def _prove_documents(adapter: "ModuleAdapter") -> str | None:
    name, outputs = adapter.convention.documents, []
    if not name:
        return "The decoder takes no packed documents. Give it a documents argument, of ids [batch, length]."

    def run_document(number: int) -> None:
        outputs.append(run_with(adapter, 2, documents=torch.full((1, 2), number)))

    _raise_classified(adapter, raised_by(partial(run_document, 1)), name, "ids [batch, length]")
    # A table of token types may have no row 2.
    if name == "segment_ids" and (raised_by(partial(run_document, 2)) or not torch.equal(*outputs)):
        return "segment_ids are taken for token types, as their values matter. If they pack, name them documents."
    return None


def _prove_positions(adapter: "ModuleAdapter") -> str | None:
    convention = adapter.convention
    if not convention.positions:
        parameters = parameters_of(adapter.module, convention.method)  # a wrapper may lack its model's
        for name in filter(parameters.__contains__, convention.not_passed("^(pos|positions?)(_ids)?$")):
            parts = places_for(parameters[name])
            changes: list[dict[str, Any]] = [{part: name, "required": convention.required | {name}} for part in parts]
            errors = [raised_by(partial(run, adapter.amended(**change), 1, LENGTH)) for change in changes]
            if all(errors):
                _raise_classified(adapter, errors[0], name, "an int, or indices [length] or [batch, length]")
        return "The decoder takes no positions. Give it a position_ids argument."
    x, memory = sample(adapter, 1, 2)
    keep = None if adapter.mask_error else torch.ones(1, 2, dtype=torch.bool)
    indices, outputs = adapter.to_device(torch.arange(2)[None]), []

    def run_at(positions: torch.Tensor) -> None:
        outputs.append(output_of(adapter, x, keep, memory, positions=positions))

    _raise_classified(adapter, raised_by(partial(run_at, indices)), convention.positions, "indices [batch, length]")
    has_effect = raised_by(partial(run_at, indices.flip(1))) or not torch.equal(*outputs)
    return None if has_effect else "Its position_ids have no effect, so no shift could have."


def _prove_repeated_positions(adapter: "ModuleAdapter") -> str | None:
    if reason := _prove_positions(adapter):
        return reason
    error = raised_by(partial(run_with, adapter, LENGTH, positions=torch.arange(LENGTH).clamp(min=1)[None]))
    return "Its own check refuses position_ids that are not consecutive." if error and is_explicit(error) else None


def _prove_lengths(adapter: "ModuleAdapter") -> str | None:
    name, shapes = adapter.convention.find_lengths_argument(), []
    assert name
    if _packs_by_lengths(adapter):
        return f"{name} holds the lengths of packed documents. Take a documents argument, of ids [batch, length]."
    error = raised_by(lambda: shapes.append(run_with(adapter, LENGTH, lengths=torch.tensor([LENGTH])).shape))
    _raise_classified(adapter, error, name, "token counts [batch]")
    return None if shapes == [run(adapter, 1, LENGTH).shape] else f"With {name}, it does not return every position."


def _packs_by_lengths(adapter: "ModuleAdapter") -> bool:
    """Return whether two lengths divide one row into two documents, of which the second does not see the first."""
    probe, changes = adapter.given(Layout(lengths=torch.tensor([2, LENGTH - 2]))), list[torch.Tensor]()
    if raised_by(lambda: changes.extend(influence(probe, 1, (0, index))[0] for index in (0, 3))):
        return False
    by_first_document, by_second_document = changes
    return len(by_first_document) == LENGTH and not by_first_document[2:].any() and bool(by_second_document[-1] > 0)


def reserve_pad_ids(adapter: "ModuleAdapter", compared: set[int]) -> None:
    """A decoder that looks for a pad id in its input treats that token as a pad, not as a word."""
    named = {stated_number(each, PAD_NAMES, least=0) for each in adapter.module.modules()}
    known = adapter.traits.limits.reserved_ids
    if pads := {
        token for token in compared - known if adapter.traits.vocab and (token in named or 0 <= token < SPECIAL_IDS)
    }:
        adapter.limit(reserved_ids=known | pads)
        adapter.traits = replace(adapter.traits, pad_ids=frozenset(pads))
        adapter.note(f"The decoder looks for the id {min(pads)}, so that is taken for a pad and never drawn.")
