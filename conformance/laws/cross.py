"""Cross-attention reads the whole source, and none of its pads."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import NotApplicable, Site, Unsupported
from ..adapters.protocol import Layout
from ..cases import Plan
from ..claims import Claim, Close, Identical, Moves, Output, Witness
from ..trial import Inputs, Trial
from .registry import law

_PADS = 2


def _source(trial: Trial) -> Tensor:
    if not trial.subject.traits.memory_width or trial.inputs.memory is None:
        raise NotApplicable("It applies to decoders with cross-attention, which take a memory argument.")
    return trial.inputs.memory


def _padded(trial: Trial) -> tuple[Inputs, Tensor]:
    """The first source ends in pads, the second starts with one, and the third is full."""
    keep = torch.ones(_source(trial).shape[:2], dtype=torch.bool)
    keep[0::3, -_PADS:] = keep[1::3, :1] = False
    return replace(trial.inputs, layout=Layout(memory_keep=keep)), keep


def _changed(trial: Trial, inputs: Inputs, at: Tensor) -> Inputs:
    """Another source at the positions `[B, S]` that are True."""
    source = _source(trial)
    return replace(inputs, memory=torch.where(at[..., None], trial.normal(*source.shape), source))


def _watcher(trial: Trial) -> Callable[[Inputs], dict[Site | None, Output]]:
    """Each visible cross-attention's output, with its block's input held fixed, and then the decoder's."""
    sites: list[Site] = []
    with suppress(Unsupported):
        sublayers = [each for block in trial.subject.blocks if not block.opaque for each in block.sublayers]
        sites = [each.exit for each in sublayers if "cross-attention" in (each.entry.kind, each.exit.kind)]
    x = trial.normal(*trial.positions.shape, trial.adapter.structure().width or 0) if sites else None
    feed = {} if x is None else {block.site: x for block in trial.subject.blocks}

    def outputs(inputs: Inputs) -> dict[Site | None, Output]:
        seen = trial.observe(sites, feed=feed, inputs=inputs) if sites else {}
        return {site: trial.by_formula(seen[site].output) for site in sites} | {None: trial.forward(inputs)}

    return outputs


# Stock weights may start with cross-attention shut, so influence is demanded only of random ones.
@law("cross.source", Plan(regimes=("random",), reach="short"))
def source(trial: Trial) -> Iterator[Claim]:
    """Every real source position must be able to move every output, the first included."""
    everywhere = torch.ones(_source(trial).shape[:2], dtype=torch.bool)
    calls, outputs = [(trial.inputs, everywhere)], _watcher(trial)
    with suppress(Unsupported):  # a mask may take another path
        _padded(trial)[0].arrange(trial.adapter)
        calls.append(_padded(trial))
    for inputs, keep in calls:
        before = outputs(inputs.softened())
        for position, real in enumerate(keep.T):
            changed = _changed(trial, inputs, torch.arange(keep.shape[1]) == position)
            message = f"some position does not move when source position {position} changes"
            for site, after in outputs(changed.softened()).items():
                yield Moves(after.values[real], before[site].values[real], message, site)


@law("cross.pads", Plan(regimes=("random", "own", "huge_scores"), reach="short"))
def pads(trial: Trial) -> Iterator[Claim]:
    """What the source's pads hold must not move any output."""
    (inputs, keep), outputs = _padded(trial), _watcher(trial)
    before = outputs(inputs)
    for site, after in outputs(_changed(trial, inputs, ~keep)).items():
        yield Identical(after, before[site], "with other pads in the source", site)
    yield Witness(trial.forward(_changed(trial, inputs, keep)).values, before[None].values)


@law("cross.amount", Plan(regimes=("random",), reach="short", widen=True))
def amount(trial: Trial) -> Iterator[Claim]:
    """A source that ends in pads must give the outputs that it gives with none."""
    padded = trial.forward(_padded(trial)[0])
    unpadded = replace(trial.inputs, memory=_source(trial)[:, :-_PADS])
    yield Close(trial.forward(unpadded)[0::3], padded[0::3], "without the source's pads")


@law("cross.cached", Plan(cuts="chunks", regimes=("random",), reach="short", widen=True))
def cached(trial: Trial) -> Iterator[Claim]:
    """Cached decoding over a padded source must equal one pass."""
    inputs, _ = _padded(trial)
    decoded, seen = trial.decode(inputs, trial.case.chunks)
    yield Close(decoded, trial.forward(inputs)[:, seen])
