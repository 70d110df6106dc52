"""Decoding with a cache equals one pass over the whole sequence."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..adapters import NotApplicable, Session, Unsupported
from ..cases import Plan
from ..claims import Claim, Close, Holds, Identical, Output, taken
from ..trial import Inputs, Trial
from .registry import law


def _decoding_equals(trial: Trial, expected: Output) -> Iterator[Claim]:
    """The case's chunks, fed to a cache, against outputs for the whole sequence."""
    if trial.subject.traits.by_steps or (trial.subject.is_stepwise and max(trial.case.chunks) == 1):
        raise Unsupported("A whole pass is made of the same single steps. Give --against, so that parity checks them.")
    decoded, seen = trial.decode(trial.inputs, trial.case.chunks)
    real = trial.inputs.real[:, seen]
    yield Close(taken(decoded, real), expected[:, seen][real])


def continues(trial: Trial, session: Session, inputs: Inputs, start: int, what: str) -> Close:
    """The rest of `inputs`, a token at a time, against a whole pass."""
    decoded, _ = trial.decode(inputs.span(start, None), [1] * (inputs.x.shape[1] - start), session)
    return Close(decoded, trial.forward(inputs)[:, start:], what)


@law("cache.steps", Plan(cuts="steps", reach="far", widen=True))
def steps(trial: Trial) -> Iterator[Claim]:
    """A prefill and then one token at a time must equal one pass."""
    return _decoding_equals(trial, trial.forward(trial.inputs))


@law("cache.chunked", Plan(cuts="chunks", widen=True))
def chunked(trial: Trial) -> Iterator[Claim]:
    """Feeding tokens in chunks must equal one pass."""
    if trial.subject.traits.limits.chunk == 1:
        raise Unsupported("A warm cache takes only 1 token at a time.")
    return _decoding_equals(trial, trial.forward(trial.inputs))


@law("cache.padded", Plan(cuts="chunks", padding="any", widen=True))
def padded(trial: Trial) -> Iterator[Claim]:
    """Decoding a padded batch must equal one pass over it."""
    return _decoding_equals(trial, trial.forward(trial.inputs))


@law("cache.reset", Plan(cuts="steps", regimes=("random",), reach="short"))
def reset(trial: Trial) -> Iterator[Claim]:
    """A new session must remember nothing of the one before."""
    inputs, chunks = trial.inputs, trial.case.chunks
    first, seen_first = trial.decode(inputs, chunks)
    trial.decode(trial.draw(trial.case.batch, trial.case.length), [trial.case.length])
    second, seen_second = trial.decode(inputs, chunks)
    expected = trial.like_forward(first, inputs, seen_first)[:, torch.isin(seen_first, seen_second)]
    yield Identical(second[:, torch.isin(seen_second, seen_first)], expected, "after another session")


@law("cache.reorder", Plan(cuts="steps", min_batch=2, regimes=("random",), reach="short", widen=True))
def reorder(trial: Trial) -> Iterator[Claim]:
    """After its rows are reordered, as in beam search, each row must continue from its new past."""
    cut, rows = trial.case.cuts[0], (torch.arange(trial.case.batch) + 1) % trial.case.batch
    rows[2:] = 1  # beams are duplicated too
    session = trial.session(trial.inputs)
    trial.decode(trial.inputs.span(0, cut), [cut], session)
    session.reorder(rows)
    yield continues(trial, session, trial.inputs.rows(rows), cut, f"after reordering to {rows.tolist()}")


@law("cache.rewind", Plan(cuts="steps", regimes=("random",), reach="short", widen=True))
def rewind(trial: Trial) -> Iterator[Claim]:
    """After a rewind, as for a rejected draft, the dropped tokens must have no effect."""
    cut, length = trial.case.cuts[0], trial.case.length
    session = trial.session(trial.inputs)
    trial.decode(trial.changed(trial.inputs, trial.positions >= cut), [length], session)
    session.rewind(length - cut)
    yield continues(trial, session, trial.inputs, cut, f"after rewinding {length - cut}")


@law("cache.generate", Plan(cuts="steps", regimes=("random",), reach="short", widen=True))
def generate(trial: Trial) -> Iterator[Claim]:
    """The decoder's own greedy loop must pick the tokens that recomputing finds likeliest."""
    if not trial.subject.traits.vocab:
        raise NotApplicable("It applies to decoders that take tokens.")
    cut, count = trial.case.cuts[0], len(trial.case.cuts)
    prompt, _, memory = trial.inputs.span(0, cut).copied(trial.dtype)
    new = trial.adapter.generate(prompt, count, memory)
    yield Holds(new.shape == (len(prompt), count), f"asked for {count} tokens a row, it gave shape {list(new.shape)}")
    if any(token in trial.subject.traits.limits.reserved_ids for token in new.flatten().tolist()):
        raise Unsupported("It generated reserved tokens, which a whole pass treats differently.")
    logits = trial.forward(replace(trial.inputs, x=torch.cat([prompt, new], 1)))[:, cut - 1 : -1]
    # A near tie may go either way, so it is the picked token's logit that must be the best, up to rounding.
    yield Holds(bool(((new >= 0) & (new < logits.values.shape[-1])).all()), "it generated an id that is no token")
    picked = logits.scores.gather(-1, new[..., None])
    yield Holds(not picked.isneginf().any(), "it generated a token that the forward pass bans")
    shortfall = logits.scores.amax(-1, keepdim=True) - picked
    yield Close(logits.values - shortfall / 2, logits, "the logit of the token that it picked")
