"""Finding where the encoder of a whole encoder-decoder ends."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...errors import AdapterError
from ...probing import BATCH, LENGTH, SOURCE_LENGTH, raised_by, sample
from ..encoder import NOT_CHECKED, Encoder
from ..interception import intercepting
from ..probes import run
from ..tensors import first_float

if TYPE_CHECKING:
    from ..adapter import ModuleAdapter


def prove_encoder(adapter: "ModuleAdapter") -> None:
    """It is the last module, other than a lone projection, through which all that the source says must pass."""
    start = adapter.convention.encoder
    assert start
    ends = _source_shaped(adapter, start)
    for index, (encoder, width) in reversed(list(enumerate(ends))):
        if isinstance(adapter.module.get_submodule(encoder.end or ""), nn.Linear):
            continue
        adapter.traits = replace(adapter.traits, memory_width=width)
        if not raised_by(lambda: _require_cut(adapter, encoder)):  # noqa: B023
            adapter.amend(encoder=encoder)
            adapter.apart = tuple(dict.fromkeys(each.end or "" for each, _ in ends[: index + 1]))
            adapter.note(NOT_CHECKED)
            return
    raise AdapterError(
        f"{adapter.traits.name} looks like an encoder-decoder, but no module returns its encoder's output. "
        "Give its decoder, or wrap it in a module with forward(tokens, memory)."
    )


def _source_shaped(adapter: "ModuleAdapter", start: Encoder) -> list[tuple[Encoder, int]]:
    """Each call that returns one vector for each source position, with its width."""
    found: list[tuple[Encoder, int]] = []
    calls: Counter[str] = Counter()

    def leave(name: str, result: Any) -> Any:
        output = first_float(result)
        if output is not None and output.ndim == 3 and sorted(output.shape[:2]) == [BATCH, SOURCE_LENGTH]:
            found.append((replace(start, end=name, call=calls[name], time_first=len(output) != BATCH), output.shape[2]))
        calls[name] += 1
        return result

    probe, (x, memory) = adapter.fresh(), sample(adapter)
    with probe.running(x), intercepting(dict(adapter.module.named_modules()), leave=leave):
        raised_by(lambda: probe.call(x, None, memory))
    return found


def _require_cut(adapter: "ModuleAdapter", encoder: Encoder) -> None:
    outputs = []
    for token in (encoder.token, encoder.token + 1):
        adapter.amend(encoder=replace(encoder, token=token))
        with torch.random.fork_rng(devices=[]):
            outputs.append(run(adapter, BATCH, LENGTH).nan_to_num())
    if not torch.equal(*outputs):
        raise LookupError("the source reaches the output by another way")
