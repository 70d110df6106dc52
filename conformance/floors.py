"""How far rounding alone moves an output."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from .adapters import Adapter, Unsupported
from .adapters.devices import full_float32
from .adapters.monitoring import calling_oracle
from .cases import Regime
from .claims import Floor, distance, rms
from .subject import Subject

Compute = Callable[[Adapter], Tensor]
FLOAT32_EPS = torch.finfo(torch.float32).eps
_SHALLOW_MODEL_EPS = 17  # the most that correct shallow models were measured to lose
_BLOCK_OF_A_SUM = 1024
_LARGEST_GUESS = 0.03
_WIDE_EPS = 128 * FLOAT32_EPS


def measured(run: Tensor, truth: Tensor, source: str, keep: Tensor | None = None) -> Floor:
    """A position's floor is the larger of its own and its row's median, as one measurement may be low by luck."""
    own = distance(run, truth)
    if keep is not None:
        own = own.masked_fill(~keep, torch.nan)
    return Floor(torch.fmax(own, own.nanmedian(1, keepdim=True).values), source)


def of_trusted_run(subject: Subject, run: Tensor, truth: Tensor, source: str, keep: Tensor | None = None) -> Floor:
    """Another decoder's rounding at the subject's dtype, scaled up if the subject declares coarser steps."""
    floor = measured(run, truth, source, keep)
    is_unknown = subject.traits.sums_in_any_order and not subject.is_half
    order = in_any_order(subject.against) if is_unknown and subject.against else 1
    return floor._replace(size=floor.size * (order * subject.coarsest_eps / subject.eps))


def in_any_order(trusted: Adapter) -> float:
    """How much more float32 loses when its longest sums are taken a term at a time, not in blocks as by torch."""
    with suppress(Unsupported):
        weights, sublayers = trusted.named_weights()[0], trusted.structure().sublayers
        sizes = [size for each in sublayers for name in each.weights if name in weights for size in weights[name].shape]
        return (max([_BLOCK_OF_A_SUM, *sizes]) / _BLOCK_OF_A_SUM) ** 0.5
    return 1.0


def of_subject(subject: Subject, regime: Regime, run: Tensor, compute: Compute, keep: Tensor | None) -> Floor:
    """From the best source that works. `compute` makes `run` again on another decoder."""
    with suppress(Exception):  # whatever stops a copy from running says nothing about the subject
        truth = compute(subject.variants.get(regime, wide=True).fresh())
        return measured(run, truth, "the decoder in float64", keep)._replace(self_measured=True)
    with suppress(Exception), full_float32(), calling_oracle():
        trusted, truth = (compute(subject.oracle.decoder(regime, wide=wide)) for wide in (False, True))
        if torch.finfo(trusted.dtype).eps >= torch.finfo(run.dtype).eps:
            return of_trusted_run(subject, trusted, truth, subject.oracle.name, keep)
    with suppress(Exception):
        nudged = compute(subject.variants.nudged(regime).fresh())
        return measured(run, nudged, "the decoder with nudged weights", keep)._replace(self_measured=True)
    return of_dtype(run, subject.coarsest_eps)


def of_dtype(values: Tensor, eps: float) -> Floor:
    return Floor(rms(values) * min(_SHALLOW_MODEL_EPS * eps, _LARGEST_GUESS), "the dtype alone")


def of_wide_copy(subject: Subject, values: Tensor) -> Floor:
    """A float64 copy still holds constants, such as position tables, that were rounded to the subject's dtype."""
    return Floor(rms(values) * (subject.eps / 6 if subject.is_half else _WIDE_EPS), "its stored constants")


def of_wide_pair(
    subject: Subject, sides: tuple[Adapter, Adapter], truth: Tensor, compute: Compute, keep: Tensor | None
) -> Floor:
    """Lower than that where the constants are seen to matter less to the difference between two float64 copies."""
    assumed = of_wide_copy(subject, truth)
    if not (subject.loses_by_design or subject.oracle.shares_constants):
        return _of_own_tables(subject, sides, truth, compute, keep)
    with suppress(Exception):
        if subject.is_half:
            # Frequencies that the reference has rounded alike cause no difference.
            spec = sides[1].spec
            vectors = spec is None or spec.rope_frequency_dtype not in ("float16", "bfloat16")
            ours, theirs = (compute(each.blurred(subject.eps, vectors=vectors)) for each in sides)
            moved = measured(ours - theirs, compute(sides[0].fresh()) - truth, assumed.source, keep).size
            return assumed._replace(size=moved.clamp(rms(truth) * _WIDE_EPS, assumed.size))
    return assumed


def _of_own_tables(
    subject: Subject, sides: tuple[Adapter, Adapter], truth: Tensor, compute: Compute, keep: Tensor | None
) -> Floor:
    """Each side rounded its own. An excess in float64 is final, so a row's worst position sets its floor."""
    assert subject.against
    size, relative = rms(truth), torch.full(truth.shape[:2], _WIDE_EPS)
    for side, traits in zip(sides, (subject.traits, subject.against.traits), strict=True):
        # Redrawn weights are given to a copy of the source that is cast to the subject's dtype.
        eps = max(torch.finfo(traits.dtype).eps, subject.eps * subject.oracle.shares_weights)
        if eps > FLOAT32_EPS:
            moved = distance(compute(side.blurred(eps, vectors=True)), compute(side.fresh())) / size
            moved = moved.nan_to_num(0, 0) if keep is None else moved.nan_to_num(0, 0).masked_fill(~keep, 0)
            relative = relative + moved.amax(1, keepdim=True)
    return Floor(size * relative, "its stored constants")
