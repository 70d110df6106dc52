"""One wrong stage's signature: what the reference's block, on the source's weights, gives with each fault planted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters import ModuleAdapter, Site
from ..causes import Explanation
from ..porting.pairing import comparable
from ..reference.context import Context
from .locating import Place
from .signatures import Signatures, parity
from .suspects import Suspect, closest, is_explained


class Sample(NamedTuple):
    """One stage on one input. All but the floor `[B, T]` are `[B, T, width]`."""

    given: Tensor
    observed: Tensor
    truth: Tensor
    floor: Tensor
    memory: Tensor | None = None

    def scaled(self, other: Tensor) -> Tensor:
        """How far what was observed is from this, in floors, so that no one position outweighs the rest."""
        return ((self.observed - other) / self.floor[..., None]).flatten()


class StageSignatures:
    def __init__(self, signatures: Signatures) -> None:
        self.signatures = signatures
        self._found: list[Suspect] = []  # a fault in shared code is in every layer

    def explain(self, site: Site, sample: Sample, fresh: Callable[[], Sample]) -> Explanation | None:
        """A signature that was picked from so many must also fit a `fresh` input."""
        if site.layer is None or not (twin := self.signatures.twin) or not sample.observed.isfinite().all():
            return None
        reference = twin.decoder("own", wide=True)
        assert isinstance(reference, ModuleAdapter)
        with torch.no_grad(), reference.running():
            left = partial(self._left, reference, site)
            own = left(sample._replace(observed=sample.truth), None)
            size = float(sample.scaled(sample.truth).norm())
            if own is None or not own.norm() < size / 10 + _noise(sample):  # the source is unlike the reference
                return None
            earlier = [replace(each, layer=site.layer) for each in self._found]
            known = (each for each in earlier if _fits(left(sample, each), sample))
            match = next(chain(known, self._closest(site, partial(left, sample), sample)), None)
        if match is None:
            return None
        again = fresh()
        with torch.no_grad(), reference.running():
            is_clear = again.scaled(again.truth).norm() > _noise(again)
            if is_clear and not _fits(left(again, match), again):
                return None
        self._found += [match] * (match not in earlier)
        return match.explanation

    def _closest(self, site: Site, left: Callable[[Suspect], Tensor | None], sample: Sample) -> Iterator[Suspect]:
        suspects = self.signatures.suspects(parity(), Place(site))
        in_block = (each for each in suspects if each.fault.is_in_blocks and not each.only)
        best = closest(in_block, left, float(sample.scaled(sample.truth).norm()))
        if best and _fits(best[1], sample):
            yield best[0]

    def _left(self, reference: ModuleAdapter, site: Site, sample: Sample, suspect: Suspect | None) -> Tensor | None:
        with suppress(Exception), ExitStack() as stack:  # a fault that cannot run under this spec is no suspect
            if suspect:
                stack.enter_context(suspect.planted(reference.module))
            return sample.scaled(comparable(_run(reference, site, sample), reference.structure()))
        return None


def _run(reference: ModuleAdapter, site: Site, sample: Sample) -> Tensor:
    assert site.layer is not None
    block, device = reference.structure().blocks[site.layer], reference.traits.device
    others: Sequence[Site] = [each.exit for each in block.sublayers if not each.exit.lies_in(site)]
    x = sample.given.to(device, torch.float64, copy=True)
    context = Context.plain(torch.arange(x.shape[1], device=device).expand(len(x), -1))
    with ExitStack() as stack:
        for other in others:
            module = reference.site_module(other)
            vars(module)["forward"] = lambda x, **_: torch.zeros_like(x)
            stack.callback(vars(module).pop, "forward")
        memory = None if sample.memory is None else sample.memory.to(x)
        return reference.site_module(block.site)(x, replace(context, memory=memory)).cpu()


def _noise(sample: Sample) -> float:
    return sample.observed.numel() ** 0.5


def _fits(left: Tensor | None, sample: Sample) -> bool:
    return is_explained(left, float(sample.scaled(sample.truth).norm()), _noise(sample))
