"""A port equals its source part by part."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from ..adapters import Adapter, NotApplicable, Site, Unsupported
from ..adapters.sites import EMBEDDING, HEAD
from ..bans import zero_banned
from ..cases import Case, Plan
from ..causes import Cause, Explanation
from ..claims import THRESHOLD, Claim, Close, Holds, Output, distance
from ..oracle import Against
from ..porting.matching import WeightMatch, slot
from ..porting.pairing import is_like
from ..trial import Trial
from .registry import law

_FAR_OFF = 100  # times the floor, which no rounding reaches
_BY_SITE = Plan(regimes=("own",), effort="few", against=True, optional=True, by_site=True)


class Stages(NamedTuple):
    claims: list[Close]
    given: dict[Site, torch.Tensor]
    memory: torch.Tensor | None


def source_of(trial: Trial) -> Against:
    if not (source := trial.subject.source):
        raise NotApplicable("It applies to decoders that are given --against.")
    if trial.subject.loses_by_design:
        raise NotApplicable("It applies to decoders that are no more quantised than their source.")
    return source


@law("parity.sublayers", replace(_BY_SITE, widen=True))
def sublayers(trial: Trial) -> Iterator[Claim]:
    """On the same input, each part of a port must equal its source's."""
    claims = trial.once(_paired)
    trial.notes += source_of(trial).pairing.notes
    yield from claims


def _paired(trial: Trial) -> list[Close]:
    claims = trial.once(stages).claims
    if off := [claim.site for claim in claims if ratio_of(claim) > THRESHOLD]:
        is_nowhere = off[0] == EMBEDDING and all(claim.site in (*off, HEAD) for claim in claims)
        if is_nowhere and not _shares_a_basis(trial, claims[0]):
            raise Unsupported("Its stream agrees with the source's nowhere, so their sublayers cannot be paired.")
        if site := _cut_elsewhere(trial):
            raise Unsupported(f"Its stream differs from the source's by design, after {site}: the outputs are equal.")
    return claims


def _shares_a_basis(trial: Trial, embedding: Close) -> bool:
    source = source_of(trial)
    assert isinstance(embedding.observed, torch.Tensor)
    if is_like(embedding.observed, embedding.expected.values):
        return True
    theirs = source.weights.theirs if source.has_weights else None
    return bool(theirs and 2 * sum(map(theirs.is_exact, theirs.matrices)) > len(theirs.matrices))


def stages(trial: Trial) -> Stages:
    source = source_of(trial)
    pairing, (x, _, memory) = source.pairing, trial.inputs.copied(trial.dtype)
    trial.require_oracle()
    points = pairing.points(trial.adapter, source.other, x, memory)
    # A port that only shows its states gives its later stages nothing to work on after a NaN.
    sound = next((at for at, each in enumerate(points) if not each.isfinite().all()), len(points))
    given = [each.nan_to_num(0, 0, 0) for each in points]

    def outputs(adapter: Adapter) -> torch.Tensor:
        return pairing.outputs(adapter, x, memory, given)

    truth, observed = trial.from_willing_oracle(outputs), pairing.outputs(trial.adapter, x, memory, points)
    claims = []
    for at, site in enumerate(pairing.sites[: sound + 1]):
        rows = slice(at * len(x), (at + 1) * len(x))
        if at or pairing.shows_embedding:
            claims.append(Close(observed[rows], replace(truth[rows], places=truth.places[: len(x)]), site=site))
    if pairing.has_head and sound == len(points):
        with suppress(Unsupported):

            def logits(adapter: Adapter) -> torch.Tensor:
                return zero_banned(pairing.logits(adapter, x, memory, points), trial.subject.vocab)

            claims.append(_at_head(trial, logits(trial.adapter), trial.from_willing_oracle(logits)))
    return Stages(claims, dict(zip(pairing.sites[1:], given, strict=False)), memory)


def _at_head(trial: Trial, observed: torch.Tensor, truth: Output) -> Close:
    """Either may return the last position alone."""
    last = slice(-min(observed.shape[1], truth.values.shape[1]), None)
    return replace(trial.equals(observed[:, last], truth[:, last]), site=HEAD)


def ratio_of(claim: Close) -> float:
    observed, expected = claim.observed, claim.expected
    assert isinstance(observed, torch.Tensor)
    if observed.shape != expected.values.shape:
        return torch.inf
    floor = expected.floor().size.clamp(min=torch.finfo(torch.float32).eps * float(expected.values.abs().mean()))
    return float((distance(observed, expected.values) / floor).nan_to_num(torch.inf).max())


def _cut_elsewhere(trial: Trial) -> Site | None:
    """A port may move a bias or a scale from one stage to another. One token shows that, free of position tables."""
    for wide in dict.fromkeys((trial.subject.is_coarse, False)):
        with suppress(Unsupported):
            probe = Trial(trial.subject, Case(batch=1, length=1, wide=wide))
            if ratio_of(probe.equals(probe.forward(probe.inputs).values, probe.truth(probe.inputs))) > THRESHOLD:
                return None
            claims, is_sharp = probe.once(stages).claims, wide or not trial.subject.is_coarse
            off = [claim.site for claim in claims if ratio_of(claim) > (_FAR_OFF if is_sharp else THRESHOLD)]
            # Coarse logits may hide one wrong stage, but hardly most of them.
            return off[0] if len(off) > (0 if is_sharp else len(claims) // 2) else None
    return None


@law("parity.weights", replace(_BY_SITE, reach="short", max_length=1))
def weights(trial: Trial) -> Iterator[Claim]:
    """A kind of matrix that is copied from the source must be copied whole, in every layer and expert."""
    source = source_of(trial)
    match = source.weights
    trial.notes += [] if source.other.traits.is_origin else match.notes()  # they would list a tracer's constants
    if not match.is_related:
        raise Unsupported("None of its matrices has a partner in the source.")
    theirs = match.theirs
    faults: dict[Site | None, Holds] = {}
    for name in theirs.weights:
        site = theirs.sites.get(name)
        if _is_lost(match, name, routes=source_of(trial).other.traits.routes):
            why = Explanation(Cause.NOT_LOADED, f"the source's {theirs.describe(name)}")
            faults.setdefault(site, Holds(False, f"{why.detail} has no partner", site, why))
        elif site == EMBEDDING and (moved := _moved_row(match, name)):
            why = Explanation(Cause.ROWS_PERMUTED, f"the source's {name}")
            faults.setdefault(site, Holds(False, moved, site, why))
    yield from (replace(each, site=_as_the_ports(trial, each.site)) for each in faults.values())
    yield Holds(True, "")


def _is_lost(match: WeightMatch, name: str, *, routes: bool) -> bool:
    """No case reaches every token, position and expert. But two changed matrices may make up for one another."""
    ours, theirs = match.ours, match.theirs
    site, size = theirs.sites.get(name), theirs.weights[name].numel()
    is_table = site == EMBEDDING and any(link.is_faithful for link in theirs.links[name])
    is_copied = slot(name) in theirs.usual_slots or (is_table and 2 * theirs.lacking(name) < size)
    if theirs.weights[name].ndim < 2 or not theirs.lacking(name) or not is_copied:
        return False
    beside = [each for each in theirs.at(site) if theirs.lacking(each)] if site and site != EMBEDDING else [name]
    if len(beside) > 1 and not (routes and set(map(slot, beside)) <= theirs.usual_slots):
        return False
    stand_ins = {link.ours for link in theirs.links[name]} or (site and ours.at(site)) or ours.weights
    return any(2 * ours.lacking(each) >= theirs.lacking(name) for each in stand_ins if each not in ours.idle)


def _moved_row(match: WeightMatch, name: str) -> str | None:
    """A table's rows are looked up by number, so nothing can make up for another order."""
    for link in match.theirs.links[name]:
        if link.our_lines and link.their_lines and link.their_lines.axis == -1 and link.is_faithful:
            rows, table = len(match.theirs.weights[name]), match.theirs.weights[name]
            ours, theirs = link.our_lines.indices[:rows], link.their_lines.indices[:rows]
            if torch.equal(ours, torch.arange(rows)) and len(moved := (table[theirs] != table).any(1).nonzero()):
                row = int(moved[0])
                return f"row {row} of {link.ours} is row {int(theirs[row])} of the source's {name}"
    return None


def _as_the_ports(trial: Trial, site: Site | None) -> Site | None:
    with suppress(Unsupported):
        return next((each for each in source_of(trial).pairing.sites if site and site.lies_in(each)), site)
    return site and replace(site, name="")
