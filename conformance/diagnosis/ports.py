"""Why one stage of a port differs from its source's."""

from contextlib import suppress
from functools import partial

import torch

from ..adapters import Site, Unsupported
from ..cases import Case
from ..causes import Cause, Explanation
from ..claims import THRESHOLD
from ..laws.port import ratio_of, stages
from ..subject import Subject
from ..trial import Trial
from .conversion import Conversion
from .signatures import Signatures
from .stages import Sample, StageSignatures

_LENGTH = 32  # over which bases and scalings of RoPE come apart


class Ports:
    def __init__(self, subject: Subject, signatures: Signatures, longest: int) -> None:
        self.subject, self.signatures, self.length = subject, StageSignatures(signatures), min(_LENGTH, longest)

    def explain(self, site: Site, case: Case) -> Explanation | None:
        with torch.no_grad():
            conversion = self._conversion(site, case)
            if found := conversion and conversion.beside_other_layers():
                return found
            signature, alone = self._by_signature(site, case), conversion.alone() if conversion else None
        # A norm that was never loaded keeps a gain of one and a bias of zero.
        is_default = signature and signature.cause in (Cause.GAIN_DROPPED, Cause.BIAS_DROPPED)
        return alone if is_default and alone and conversion and conversion.spare else signature or alone

    def _conversion(self, site: Site, case: Case) -> Conversion | None:
        source = self.subject.source
        assert source
        with suppress(Unsupported):
            claims = Trial(self.subject, case).once(stages).claims
            right = [claim.site for claim in claims if claim.site and ratio_of(claim) <= THRESHOLD]
            sizes = (each.head_size for each in source.pairing.source.sublayers if each.exit.lies_in(site))
            return Conversion(source.weights, site, right, next(sizes, None))
        return None

    def _by_signature(self, site: Site, case: Case) -> Explanation | None:
        usual = Case(batch=1, length=self.length)
        for each in (usual.but(wide=True), usual, case) if site.layer is not None else ():
            with suppress(Unsupported):
                sample = self._sample(site, each)
                if sample.scaled(sample.truth).square().mean() > THRESHOLD**2 or each is case:
                    fresh = partial(self._sample, site, each.but(seed=each.seed + 1, tokens=None))
                    return self.signatures.explain(site, sample, fresh)
        return None

    def _sample(self, site: Site, case: Case) -> Sample:
        found = Trial(self.subject, case).once(stages)
        claim = next((each for each in found.claims if each.site == site), None)
        if claim is None or not isinstance(claim.observed, torch.Tensor):
            raise Unsupported("An earlier stage gives it nothing to work on.")
        truth = claim.expected
        floor = truth.floor().size.clamp(min=1e-30)
        return Sample(found.given[site], claim.observed, truth.values, floor, found.memory)
