"""Small calls that find out how a module behaves."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..probing import raised_by, sample
from ..protocol import Layout
from .convention import Convention

if TYPE_CHECKING:
    from .adapter import ModuleAdapter
    from .runner import ModuleRunner

CONFIG_NAMES = ("config", "cfg", "args", "params")
PAD_NAMES = ("pad_token_id", "pad_idx", "pad_id", "padding_idx", "pad_index", "trg_pad_idx", "tgt_pad_idx")
_PARTS = ("", "lm_", "text_", "decoder_", "dec_")
_LENGTH_NAMES = (
    *("max_position_embeddings", "max_length", "max_len", "max_seq_len", "max_seq_length", "max_positions"),
    *("block_size", "context_length", "n_ctx", "n_positions"),
    *("max_sequence_length", "max_context_length", "context_len", "ctx_len", "max_target_positions"),
)


def run(adapter: "ModuleRunner", batch: int, length: int, keep: Tensor | None = None) -> Tensor:
    x, memory = sample(adapter, batch, length)
    return output_of(adapter, x, keep, memory)


def output_of(adapter: "ModuleRunner", x: Tensor, keep: Tensor | None, memory: Tensor | None, **given: Any) -> Tensor:
    """Of one call on a fresh copy."""
    if adapter.convention.passes == "steps":
        return adapter.fresh().forward(x, keep, memory)
    return adapter.convention.output(adapter.fresh().call(x.clone(), keep, memory, **given), x)


def influence(adapter: "ModuleRunner", batch: int, at: tuple[int, int], *, source: bool = False) -> Tensor:
    """How far each output `[batch, length]` moves when the token, or the source's position, at one place changes."""
    x, memory = sample(adapter, batch)
    outputs = []
    for _ in range(2):
        with torch.random.fork_rng(devices=[]):  # dropout may have been left on
            outputs.append(output_of(adapter, x, None, memory).cpu())
        changed = memory if source and memory is not None else x
        changed[at] = changed[at[0], 2].clone()
    return (outputs[0] - outputs[1]).reshape(batch, -1, outputs[0].shape[-1]).abs().amax(-1).float()


def adopt_first_that_runs(
    adapter: "ModuleRunner", guesses: Iterable[Convention], call: Callable[[], object]
) -> Exception | None:
    """If none does, the first guess stays, and its exception is returned."""
    failed = []
    for adapter.convention in guesses:
        if (error := raised_by(call)) is None:
            return None
        failed.append((adapter.convention, error))
    adapter.convention, error = failed[0]
    return error


def run_with(adapter: "ModuleAdapter", length: int, **layout: Tensor) -> Tensor:
    return run(adapter.given(Layout(**layout)), 1, length)


def run_ending_at(adapter: "ModuleAdapter", end: int) -> Tensor:
    return run_with(adapter, 2, shift=torch.tensor([end - 2]))


def stated_number(module: object, names: tuple[str, ...], *, least: int) -> int | None:
    """A number that the module or its config holds under one of the usual names."""
    holders = [module, *(getattr(module, name, None) for name in CONFIG_NAMES)]
    values = (h.get(name) if isinstance(h, dict) else getattr(h, name, None) for name in names for h in holders)
    return next((value for value in values if type(value) is int and value >= least), None)


def stated_length(module: object, without: str = "") -> int | None:
    # A config that several models share puts a word for the decoder first.
    return stated_number(
        module, tuple(f"{part}{name}" for part in _PARTS for name in _LENGTH_NAMES if name != without), least=2
    )


def decode(adapter: "ModuleAdapter", *chunks: int, batch: int = 1, padded: bool = False, shift: int = 0) -> Tensor:
    """The last chunk's output. `shift` changes the tokens of the first chunk."""
    x, memory = sample(adapter, batch, sum(chunks))
    x[:, : chunks[0]] = x.roll(shift, 1)[:, : chunks[0]]
    keep = torch.arange(x.shape[1]).expand(batch, -1) > 0
    session = adapter.session_type(adapter.fresh(), batch, memory)
    for chunk, kept in zip(x.split(chunks, 1), keep.split(chunks, 1), strict=True):
        output = session.step(chunk, kept if padded else None)
        if not output.shape[1]:
            raise LookupError("a step returned no position")
        if adapter.convention.cache and not session.holds_something():
            raise LookupError(f"forward takes {adapter.convention.cache}, but returns no cache and fills none")
    return output


def run_every_interface(adapter: "ModuleAdapter", length: int) -> None:
    """A full forward pass, and cached decoding through forward and through each step method."""
    run_and_decode(adapter, 1, length)
    x, memory = sample(adapter, 1, length)
    for interface in adapter.step_interfaces:
        decoding = interface.start_decoding(adapter.fresh(), 1, memory)
        for chunk in x.split([length - 1, 1], 1):
            decoding.step(chunk)


def run_and_decode(adapter: "ModuleAdapter", batch: int, length: int) -> None:
    run(adapter, batch, length)
    if adapter.convention.has_cache and not adapter.undrivable:
        decode(adapter, length - 1, 1, batch=batch)
