"""The decoder equals the reference on its weights, or the decoder given as `against`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from ..adapters import Adapter, NotApplicable, Unsupported
from ..adapters.errors import describe
from ..cases import Plan
from ..claims import Claim, Close, Holds, Output, taken
from ..porting.caches import PERMUTED_CACHE, twin_of
from ..trial import Trial, whole_pass
from .registry import law


def _matches(trial: Trial, truth: Output, values: Tensor, seen: Tensor) -> Claim:
    """`values` belong to the positions `seen`."""
    real = trial.inputs.real[:, seen]
    if not trial.subject.loses_by_design:
        return trial.equals(taken(values, real), truth[:, seen][real])
    vocab = trial.subject.vocab
    shared = slice(None if values.shape[-1] == truth.values.shape[-1] else vocab)

    def again(adapter: Adapter) -> Tensor:
        return whole_pass(adapter, trial.inputs)[:, seen, shared][real]

    return trial.agrees(values[..., shared][real], truth.values[:, seen, shared][real], again, logits=bool(vocab))


def _check_spec_fits(trial: Trial) -> Iterator[Claim]:
    """The reference follows the decoder's weights where they rule out a stated field, so its outputs would agree."""
    if contradictions := trial.subject.contradictions:
        yield Holds(False, "; ".join(map(str, contradictions)))


def _equals_truth(trial: Trial) -> Iterator[Claim]:
    yield from _check_spec_fits(trial)
    truth = trial.truth(trial.inputs)
    output = trial.forward(trial.inputs)
    yield _matches(trial, _apply_bans(trial, truth, output.banned), output.values, torch.arange(trial.case.length))


def _apply_bans(trial: Trial, truth: Output, banned: Tensor | None) -> Output:
    """A spec does not say which tokens are banned, so the reference takes the subject's. A source has its own."""
    if banned is None or trial.subject.against or banned.shape != truth.values.shape:
        return truth
    return replace(truth, values=truth.values.masked_fill(banned, 0))


@law(
    "parity.forward",
    Plan(regimes=("random", "own", "tiny_inputs"), reach="far", widen=True, against=True),
)
def forward(trial: Trial) -> Iterator[Claim]:
    """One pass must equal the reference's, or the other decoder's."""
    return _equals_truth(trial)


@law("parity.padded", Plan(padding="aligned", widen=True, against=True))
def padded(trial: Trial) -> Iterator[Claim]:
    """A padded batch must equal the reference's, or the other decoder's."""
    return _equals_truth(trial)


@law("parity.cached", Plan(cuts="chunks", widen=True, against=True))
def cached(trial: Trial) -> Iterator[Claim]:
    """Cached decoding must equal one pass of the reference, or of the other decoder."""
    trial.session(trial.inputs)  # with no cache, stop before the oracle runs
    yield from _check_spec_fits(trial)
    truth = trial.truth(trial.inputs)
    decoded, positions = trial.decode(trial.inputs, trial.case.chunks)
    if not decoded.all():  # a ban shows as a zero
        truth = _apply_bans(trial, truth, trial.banned)
    yield _matches(trial, truth, decoded, positions)
    if (source := trial.subject.source) and source.permutes_cache:
        trial.notes.append(PERMUTED_CACHE)


@law("parity.contents", Plan(cuts="chunks", regimes=("own",), against=True, for_exports=True))
def contents(trial: Trial) -> Iterator[Claim]:
    """An export's cache must hold the keys and values of its source's, in any order of channels."""
    if not trial.subject.traits.is_export:
        raise NotApplicable("It applies to ONNX graphs.")
    trial.oracle_decoder(wide=False)  # with none, this says why

    @cache
    def held_by(adapter: Adapter) -> Mapping[str, Tensor]:
        x, _, memory = trial.inputs.copied(adapter.traits.dtype)
        session = adapter.session(len(x), memory)
        if adapter is trial.adapter:
            trial.decode(trial.inputs, trial.case.chunks, session)
        else:
            session.step(x)
        return session.contents()

    ours = held_by(trial.adapter)
    try:
        theirs = held_by(trial.oracle_decoder(wide=False))
    except Exception as error:
        raise Unsupported(f"The other decoder's cache cannot be read: {describe(error)}") from error

    def aligned(name: str, twin: str, latest: slice, channels: Tensor, adapter: Adapter) -> Tensor:
        is_subject = trial.subject.loses_by_design and adapter.traits.quantisation
        return held_by(adapter)[name][:, latest] if is_subject else held_by(adapter)[twin][:, latest, channels]

    for name, held in ours.items():
        twin, latest, channels = twin_of(held, theirs)
        compute = partial(aligned, name, twin, latest, channels)
        truth = trial.from_oracle(compute)
        if trial.subject.loses_by_design:
            yield trial.agrees(held[:, latest], truth.values, compute, logits=False, what=name)
        else:
            yield Close(held[:, latest], truth, name)


@law("parity.blocks", Plan(widen=True, against=True))
def blocks(trial: Trial) -> Iterator[Claim]:
    """Each block must equal its counterpart on the same input, so that depth hides nothing."""
    yield from _check_spec_fits(trial)
    oracle, count = trial.subject.oracle, len(trial.subject.blocks)
    if not oracle.shares_weights or len(oracle.decoder("own", wide=False).structure().blocks) != count:
        raise Unsupported("The two decoders' blocks cannot be paired, as their weights differ in name or value.")
    x = trial.normal(trial.case.batch, trial.case.length, trial.adapter.structure().width or 0)

    def every_block(adapter: Adapter) -> Tensor:
        """The blocks' outputs, one below the other."""
        sites = [block.site for block in adapter.structure().blocks]
        tokens, _, memory = trial.inputs.copied(adapter.traits.dtype)
        seen = adapter.observe(tokens, sites, memory=memory, feed=dict.fromkeys(sites, x))
        return torch.cat([seen[site].output for site in sites])

    truth, observed = trial.from_oracle(every_block), every_block(trial.adapter)
    places = truth.places[: len(x)]
    for layer, block in enumerate(trial.subject.blocks):
        rows = slice(layer * len(x), (layer + 1) * len(x))
        yield Close(observed[rows], replace(truth[rows], places=places), site=block.site)
