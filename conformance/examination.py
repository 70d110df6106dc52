"""Measuring a law's claims on one trial."""

import traceback
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .adapters import Adapter, AdapterError, Misbehaviour, Session, Site, Unsupported
from .adapters.errors import OUT_OF_MEMORY, NativeError, describe, is_out_of_memory
from .adapters.randomness import reseed_all
from .causes import Explanation
from .claims import THRESHOLD, Agrees, Close, Finite, Floor, Holds, Identical, Moves, Output, Witness, distance, rms
from .divergence import mean_divergence
from .laws import Law
from .reports import Divergence
from .reports.model import ViolationKind
from .trial import Trial

DIVERGENCE_THRESHOLD = 3.0  # a mean over many positions has no heavy tail to allow for
BLIND_FLOOR = 0.05  # of the output's RMS: above it, a comparison can show nothing
EXPLAINED_EPS = 256  # a floor above this many roundings is not taken on trust
_UNMEASURED = "a lower bound"


@dataclass(frozen=True)
class Finding:
    message: str
    site: Site | None = None
    ratio: float | None = None
    floor_source: str | None = None
    explanation: Explanation | None = None  # where the law itself can tell
    crashed: bool = False  # no output came back
    is_not_finite: bool = False

    @property
    def kind(self) -> ViolationKind:
        return "crash" if self.crashed else "not_finite" if self.is_not_finite else "wrong_output"


@dataclass
class Examination:
    """The first finding of each kind."""

    trial: Trial
    claims: int = 0
    breach: Finding | None = None  # wrong at any precision
    unmoved: Finding | None = None
    unequal: Finding | None = None
    largest_gap: float = 0.0  # relative to the output
    excess: Finding | None = None
    ratios: dict[int, Tensor] = field(default_factory=dict)  # by claim, then by position
    settled: bool = False  # the excess is over a floor that has no heavy tail, so it needs no confirming
    largest: Finding | None = None
    doubtful: bool = False  # some floor is high enough to hide a fault
    blind: bool = False  # most floors are
    witnessed: bool | None = None  # None: the law asks for no witness
    pooled: bool = False  # its ratios are means over positions, of an error that float64 does not remove
    divergence: Divergence | None = None


def examine(law: Law, trial: Trial, *, exact: bool = True) -> Examination:
    found = Examination(trial)
    reseed_all(trial.case.seed)
    try:
        with torch.no_grad():
            for claim in law.claims(trial):
                found.claims += 1
                if isinstance(claim, Witness):
                    found.witnessed = found.witnessed or not torch.equal(claim.after, claim.before)
                elif isinstance(claim, Holds):
                    breach = Finding(
                        claim.otherwise,
                        claim.site,
                        explanation=claim.explanation,
                        is_not_finite=isinstance(claim, Finite),
                    )
                    found.breach = None if claim.fact else breach
                elif isinstance(claim, Agrees):
                    _weigh(claim, found)
                elif isinstance(claim, Moves):
                    if not found.unmoved and not (claim.after != claim.before).any(-1).all():
                        found.unmoved = Finding(claim.otherwise, claim.site)
                else:
                    _compare(claim, found, exact=exact and isinstance(claim, Identical))
                if found.breach:
                    break
    except Misbehaviour as error:
        found.breach = Finding(str(error), crashed=True)
    except AdapterError:
        raise
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise AdapterError(OUT_OF_MEMORY) from error
        if isinstance(error, Unsupported):
            raise
        if isinstance(error, NativeError):
            found.breach = Finding(f"on a valid input, {error}", crashed=True)
            return found
        if trial.case.wide:
            raise Unsupported(f"The float64 copy raised {describe(error)}.") from error
        if not _came_from_subject(error):
            raise AdapterError(f"The law itself raised {describe(error)}. Report this to its author.") from error
        found.breach = Finding(f"a valid input raised {describe(error)}", crashed=True)
    return found


def _came_from_subject(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(isinstance(frame.f_locals.get("self"), Adapter | Session) for frame, _ in frames)


def _compare(claim: Close, found: Examination, *, exact: bool) -> None:
    observed, expected = claim.observed.values if isinstance(claim.observed, Output) else claim.observed, claim.expected
    subject = f"{claim.what}: " if claim.what else ""
    if observed.shape != expected.values.shape:
        shapes = f"got shape {list(observed.shape)}, expected {list(expected.values.shape)}"
        found.breach = Finding(subject + shapes, claim.site)
        return
    if not observed.numel():
        found.claims -= 1
        return

    if exact and torch.equal(observed, expected.values) and observed.sum().isfinite():
        return

    def place(score: Tensor) -> str:
        row, position = expected.places.reshape(-1, 2)[score.argmax()].tolist()
        return f"{subject}position {position}" + (f" of row {row}" if found.trial.case.batch > 1 else "")

    def gap(score: Tensor) -> float:
        index = score.argmax()
        pair = [each.reshape(-1, each.shape[-1])[index].double() for each in (observed, expected.values)]
        return float((pair[0] - pair[1]).abs().max())

    error, scale = distance(observed, expected.values), rms(expected.values)
    if not error.isfinite().all():
        found.breach = Finding(f"{place((~error.isfinite()).int())} is not finite", claim.site, is_not_finite=True)
        return
    scale = scale.clamp(min=torch.finfo(scale.dtype).tiny ** 0.5)
    found.largest_gap = max(found.largest_gap, float((error / scale).max()))
    if exact:
        if error.any():
            message = f"{place(error)} moved by {gap(error):.3g}, and must not move at all"
            found.unequal = found.unequal or Finding(message, claim.site, explanation=claim.explain())
        return

    floor = _floor(expected, error, scale, found)
    ratio = found.ratios[found.claims] = error / floor.size
    worst = float(ratio.max())
    if worst > THRESHOLD and not found.excess:
        message = off_by(place(ratio), gap(ratio), worst)
        found.excess = Finding(message, claim.site, worst, floor.source, claim.explain())
        found.settled = floor.derived
    if floor.source == _UNMEASURED:
        return
    if not found.largest or worst > (found.largest.ratio or 0):
        found.largest = Finding("", claim.site, worst, floor.source)


def off_by(place: str, gap: float, ratio: float) -> str:
    return f"{place} is off by {gap:.3g}, which is {float(f'{ratio:.2g}'):,.10g} times rounding noise"


def _weigh(claim: Agrees, found: Examination) -> None:
    observed, truth, logits = claim.observed, claim.truth, claim.logits
    if observed.shape != truth.shape:
        found.breach = Finding(f"got shape {list(observed.shape)}, expected {list(truth.shape)}")
        return
    if not observed.isfinite().all():
        found.breach = Finding(f"{claim.what or 'the output'} is not finite", is_not_finite=True)
        return
    lost, explained = mean_divergence(truth, observed, logits=logits), max(claim.explained, found.trial.eps**2)
    ratio, agreement = lost / explained, float((observed.argmax(-1) == truth.argmax(-1)).double().mean())
    if logits and not found.trial.case.wide:
        found.divergence = Divergence(
            kl=lost, explained_kl=explained, top_token_agreement=agreement, positions=len(truth)
        )
    # If another position's values would pass, so would any decoder's.
    unrelated = mean_divergence(truth, truth.roll(truth.shape[-2] // 2, -2), logits=logits)
    found.blind = (found.blind or not found.pooled) and unrelated < DIVERGENCE_THRESHOLD * explained
    found.pooled, found.ratios[found.claims] = True, torch.tensor([ratio * THRESHOLD / DIVERGENCE_THRESHOLD])
    measure = "the KL divergence" if logits else f"the relative error of {claim.what or 'the output'}"
    message = f"{measure} is {lost:.2g}, which is {float(f'{ratio:.2g}'):,.10g} times what the bit width explains"
    finding = Finding(message + f"; the top token agrees at {agreement:.0%}" * logits, None, ratio, "the bit width")
    if not found.largest or ratio > (found.largest.ratio or 0):
        found.largest = finding
    if ratio > DIVERGENCE_THRESHOLD:
        found.excess = found.excess or finding


def _floor(expected: Output, error: Tensor, scale: Tensor, found: Examination) -> Floor:
    trial = found.trial
    least = scale * trial.eps / 2  # rounding the output itself
    if (error <= THRESHOLD * least).all():
        return Floor(least, _UNMEASURED)  # it passes whatever the floor is, so that is not worth a run
    floor = expected.floor()
    size = torch.fmax(floor.size.nan_to_num(posinf=0.0) * trial.coarseness, least)
    if not trial.case.wide:
        limit = min(BLIND_FLOOR, EXPLAINED_EPS * trial.eps) if floor.self_measured else BLIND_FLOOR
        found.doubtful |= bool((size / scale).max() > limit)
        found.blind |= bool((size / scale).median() > BLIND_FLOOR)
    return floor._replace(size=size)
