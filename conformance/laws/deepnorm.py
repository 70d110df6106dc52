"""The constant by which a post-norm decoder multiplies its skip connections (Wang et al. 2022)."""

import statistics
from itertools import pairwise

from ..adapters import StreamNorm, Sublayer
from ..cases import Case
from ..trial import Trial

_FIT_LENGTH = 4
_LEAST_SCALE = 1.05  # DeepNorm's smallest, for one layer, is 1.19


def get_deepnorm_scale(trial: Trial) -> float:
    """One scale for all blocks, so that one that departs from it fails. It is 1 unless most have a larger one."""
    subject = trial.subject
    if all(block.has_plain_skip for block in subject.blocks):
        return 1.0  # a skip that is added twice counts double too, and is a fault
    if subject.deepnorm_scale is None:
        is_wide = subject.variants.can_widen
        case = Case(batch=1, length=_FIT_LENGTH, regime="random" if is_wide else "own", wide=is_wide)
        scale = statistics.median_low(_fit_skip_scales(Trial(subject, case)) or [1.0])
        subject.deepnorm_scale = scale if scale > _LEAST_SCALE else 1.0
    return subject.deepnorm_scale


def _fit_skip_scales(trial: Trial) -> list[float]:
    """By least squares, for each sublayer that a norm of the stream follows."""
    sums = []  # for each: the site that the skip comes from, and whether from its output; the sublayer; the norm
    for block in trial.subject.blocks:
        source = block.site, False
        for sublayer, norm in pairwise(block.steps):
            if isinstance(sublayer, Sublayer) and isinstance(norm, StreamNorm) and norm.replaces and not block.opaque:
                sums.append((source, sublayer.exit, norm.site))
                source = norm.site, True
    seen = trial.observe({site for (source_site, _), *sites in sums for site in (source_site, *sites)})
    scales = []
    for (source_site, is_output), sublayer_site, norm_site in sums:
        skip = (seen[source_site].output if is_output else seen[source_site].input).double()
        total, update = seen[norm_site].input.double(), seen[sublayer_site].output.double()
        if skip.shape == total.shape == update.shape:
            scales.append(float((((total - update) * skip).sum() / skip.square().sum()).nan_to_num(1, 1, 1)))
    return scales
