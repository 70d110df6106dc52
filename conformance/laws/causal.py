"""A token sees itself and its past, and nothing else."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import floors
from ..adapters import Adapter, Site, Unsupported
from ..bans import zero_banned
from ..cases import Plan, Regime
from ..claims import Claim, Close, Identical, Moves, Output, Witness
from ..trial import Inputs, Trial
from .registry import law

_REGIMES: tuple[Regime, ...] = ("random", "own", "huge_scores")
_TRAINING_SEEDS = 3
_FIXED_ROUTING = "causal.training holds the routing fixed, so an expert capacity limit in training is not a failure."


def _prefix(trial: Trial) -> int:
    return trial.subject.declared("prefix") or 0


def _sparsity_shows(trial: Trial, query: int, key: int) -> bool:
    """Whether the declared block-sparse pattern, if there is one, promises this key to this query."""
    size, local, stride = map(trial.subject.declared, ("sparse_block", "sparse_local", "sparse_stride"))
    return not size or query // size - key // size < (local or 1) or bool(stride and (key // size + 1) % stride == 0)


def sure_reach(trial: Trial) -> int:
    """Unless a spec rules out a window, only its own position and the next are sure to see a token."""
    subject = trial.subject
    knows_window = subject.adapter.spec is not None or subject.declared("window")
    return min(filter(None, subject.windows), default=trial.case.length if knows_window else 2)


def _require_parallel_positions(trial: Trial) -> None:
    if trial.subject.traits.by_prefixes:
        raise Unsupported(
            "It holds by construction, as each output comes from a call that ends at its position. "
            "Return every position's output, or pass --against."
        )
    if trial.subject.is_stepwise:
        raise Unsupported("It holds by construction, as the decoder is fed one token at a time.")


def _earlier_outputs_stay(trial: Trial) -> Iterator[Claim]:
    _require_parallel_positions(trial)
    inputs = trial.inputs
    before = trial.forward(inputs)
    for cut in trial.case.cuts:
        later = trial.positions >= cut
        after = trial.forward(trial.changed(inputs, later))
        earlier = ~later & inputs.real
        yield Identical(after[earlier], before[earlier], f"with other tokens from position {cut} on")
        yield Witness(after.values[:, cut:], before.values[:, cut:])


@law("causal.future", Plan(cuts="changes", regimes=_REGIMES, reach="far", essential=True))
def future(trial: Trial) -> Iterator[Claim]:
    """Later tokens must never move earlier outputs."""
    return _earlier_outputs_stay(trial)


@law("causal.padded", Plan(cuts="changes", padding="any", min_length=3, regimes=_REGIMES))
def padded(trial: Trial) -> Iterator[Claim]:
    """Later tokens must never move earlier outputs in a padded batch."""
    return _earlier_outputs_stay(trial)


@law("causal.training", Plan(cuts="changes", effort="few", optional=True))
def training(trial: Trial) -> Iterator[Claim]:
    """Later tokens must never move earlier outputs in training mode, or when labels are passed."""
    inputs, masks_padding = trial.inputs, trial.subject.traits.masks_padding
    changed_x = trial.changed(inputs, trial.positions >= trial.case.cuts[0]).x
    for index, runner in enumerate(trial.adapter.get_mode_runners()):
        # Stochastic depth may skip the faulty layer under one seed, and a padding mask may select another path.
        for seed in range(_TRAINING_SEEDS if runner.is_training and not index else 1):
            keep = inputs.real if seed == 1 and masks_padding else None
            yield from _check_mode(trial, index, replace(inputs, keep=keep), changed_x, trial.case.seed + seed)
        if masks_padding:
            try:
                yield from _check_mode(trial, index, _pad_inputs(trial), changed_x, trial.case.seed)
            except Unsupported as error:
                trial.notes.append(f"causal.training leaves out padded batches. {error}")


def _pad_inputs(trial: Trial) -> Inputs:
    """Row 0 ends with a pad. Row 1 starts with one, unless that would move positions or a prefix."""
    keep = trial.inputs.real
    keep[0, -1] = False
    keep[1:2, 0] = not trial.subject.aligns_padding or bool(_prefix(trial))
    return replace(trial.inputs, keep=keep)


def _check_mode(trial: Trial, index: int, inputs: Inputs, changed_x: Tensor, seed: int) -> Iterator[Claim]:
    runner, cut = trial.adapter.get_mode_runners()[index], trial.case.cuts[0]
    run = partial(_run_in_mode, index, inputs, seed)
    before, after = run(trial.adapter), run(trial.adapter, changed_x)
    real = inputs.real[:, : before.shape[1]]
    earlier = real & (trial.positions[:, : before.shape[1]] < cut)
    if runner.is_training and not torch.equal(after[earlier], before[earlier]):
        # An expert capacity limit couples tokens by design, and routing shifts the draws of dropout.
        after = run(trial.adapter, changed_x, fixes_routing=True)
        if trial.subject.traits.routes:
            trial.notes.append(_FIXED_ROUTING)
    floor = partial(floors.of_subject, trial.subject, trial.case.regime, before, run, real)
    expected = Output.of(before, partial(floors.of_wide_copy, trial.subject, before) if trial.case.wide else floor)
    description = runner.description if inputs.real.all() else f"{runner.description}, in a padded batch"
    yield Identical(after[earlier], expected[earlier], f"{description}, with other tokens from position {cut} on")
    yield Witness(after[real & ~earlier], before[real & ~earlier])


def _run_in_mode(
    index: int,
    inputs: Inputs,
    seed: int,
    adapter: Adapter,
    other_x: Tensor | None = None,
    *,
    fixes_routing: bool = False,
) -> Tensor:
    """One pass on `inputs`, or on `other_x` in their place. With `fixes_routing`, it is routed as `inputs` are."""
    x, keep, memory = inputs.copied(adapter.traits.dtype)
    runner = adapter.get_mode_runners()[index]
    output = runner.run_forward(
        x if other_x is None else other_x, keep, memory, seed, routed_as=x if fixes_routing else None
    )
    return zero_banned(output, adapter.traits.vocab)


@law("causal.cached", Plan(cuts="chunks", min_length=3))
def cached(trial: Trial) -> Iterator[Claim]:
    """Later tokens must never move earlier outputs of the same chunk, on a cold cache or a warm one."""
    inputs, chunks = trial.inputs, trial.case.chunks
    before, seen = trial.decode(inputs, chunks)
    ends = torch.tensor(chunks).cumsum(0)[torch.tensor(chunks) > 1].tolist()
    ends = [end for end in ends if end > _prefix(trial)]
    whole = trial.like_forward(before, inputs, seen)
    # Any step may return its last position alone.
    if ends and not (ends := [end for end in ends if end - 2 in seen]):
        raise Unsupported("A step returns only its last position, so cache.chunked covers this.")
    for end in dict.fromkeys(ends[:1] + ends[-1:]):
        after, seen_after = trial.decode(trial.changed(inputs, trial.positions >= end - 1), chunks)
        common = seen[torch.isin(seen, seen_after)]
        earlier, later = common[common < end - 1], common[common >= end - 1]
        observed = after[:, torch.isin(seen_after, earlier)]
        yield Identical(observed, whole[:, torch.isin(seen, earlier)], f"with other tokens from position {end - 1} on")
        yield Witness(after[:, torch.isin(seen_after, later)], before[:, torch.isin(seen, later)])


@law("causal.prefix", Plan(cuts="changes", widen=True, other_lengths=True))
def prefix(trial: Trial) -> Iterator[Claim]:
    """A prefix alone must give the outputs that it has in the whole sequence."""
    _require_parallel_positions(trial)
    whole = trial.forward(trial.inputs)
    for cut in trial.case.cuts:
        yield Close(trial.forward(trial.inputs.span(0, cut)), whole[:, :cut], f"with the first {cut} alone")


# Stock weights may start with attention shut, so influence is demanded only of random ones.
@law("causal.past", Plan(cuts="changes", regimes=("random",)))
def past(trial: Trial) -> Iterator[Claim]:
    """A token must move its own output and those after it."""
    changed, reach = trial.case.length - 1 - trial.case.cuts[0], sure_reach(trial)
    pair = [trial.inputs, trial.changed(trial.inputs, trial.positions == changed)]
    before, after = (trial.forward(each.softened()).values for each in pair)
    for position in range(changed, min(changed + reach, trial.case.length)):
        stays = position > changed and (after == before)[:, position].all(-1).any()
        if _sparsity_shows(trial, position, changed) and not (stays and trial.adapter.picks_keys(trial.case.length)):
            message = f"position {position} does not move when the token at position {changed} changes"
            yield Moves(after[:, position], before[:, position], message)


def _before_and_after(trial: Trial, sites: Collection[Site], changed: Tensor) -> Iterator[tuple[Site, Tensor, Tensor]]:
    """The sites' outputs, with every block fed hidden states that differ only where `changed` is True."""
    first = trial.normal(trial.case.batch, trial.case.length, trial.adapter.structure().width or 0)
    second = torch.where(changed[..., None], trial.normal(*first.shape), first)
    before, after = (
        trial.observe(sites, feed={each.site: x for each in trial.subject.blocks}) for x in (first, second)
    )
    for site in sites:
        yield site, before[site].output, after[site].output


def _self_attentions(trial: Trial) -> dict[Site, int]:
    """With their layers."""
    sites = {
        sublayer.exit: layer
        for layer, block in enumerate(trial.subject.blocks)
        for sublayer in block.sublayers[:1]
        if sublayer.exit.kind == "self-attention" and not block.opaque
    }
    if not sites:
        raise Unsupported("No self-attention sublayer was found.")
    return sites


# It names the layer, and it alone sees a leak in a decoder that returns only its last position.
@law("causal.blocks", Plan(cuts="changes", regimes=("random", "huge_scores")))
def blocks(trial: Trial) -> Iterator[Claim]:
    """Later positions must never move a block's earlier outputs."""
    cut, sites = trial.case.cuts[-1], [block.site for block in trial.subject.blocks]
    for site, before, after in _before_and_after(trial, sites, trial.positions >= cut):
        what = f"with other inputs from position {cut} on"
        yield Identical(after[:, :cut], trial.by_formula(before)[:, :cut], what, site)


@law("causal.diagonal", Plan(regimes=("random",), reach="short", max_length=1))
def diagonal(trial: Trial) -> Iterator[Claim]:
    """Attention must let a token see itself, which the skip connection would otherwise hide."""
    for site, before, after in _before_and_after(trial, _self_attentions(trial), trial.positions == 0):
        yield Moves(after, before, "a lone token's attention does not depend on that token", site)


@law("causal.bidirectional", Plan(min_length=2, regimes=("random",), reach="short", optional=True))
def bidirectional(trial: Trial) -> Iterator[Claim]:
    """The tokens of a declared prefix must all see one another."""
    size = min(_prefix(trial), trial.case.length)
    if size < 2:
        raise Unsupported("No bidirectional prefix is declared. If there is one, give it in --spec.")
    if trial.subject.traits.by_prefixes or trial.subject.traits.by_steps:
        raise Unsupported("A whole pass is rebuilt a position at a time. Return every position's output.")
    before = trial.forward(trial.inputs.softened()).values
    for changed in {size - 1, size // 2}:
        message = f"a position of the prefix does not move when the token at position {changed} changes"
        with suppress(Unsupported):  # one layer that sees ahead would hide another that does not
            for site, *pair in _before_and_after(trial, _self_attentions(trial), trial.positions == changed):
                yield Moves(pair[1][:, :size], pair[0][:, :size], message, site)
        after = trial.forward(trial.changed(trial.inputs, trial.positions == changed).softened()).values
        yield Moves(after[:, :size], before[:, :size], message)


@law("causal.reach", Plan(regimes=("random",), reach="short", min_length=2, max_length=2))
def reach(trial: Trial) -> Iterator[Claim]:
    """In every layer, attention must let the second token see the first."""
    layers, windows = _self_attentions(trial), trial.subject.windows
    if trial.subject.declared("sparse_block") == 1:
        raise Unsupported("The declared blocks may part the two.")
    for site, before, after in _before_and_after(trial, layers, trial.positions == 0):
        if windows[layers[site] :][:1] != (1,):
            yield Moves(after[:, 1], before[:, 1], "the second token's attention does not depend on the first", site)


@law("causal.window", Plan(regimes=("random",), reach="far"))
def window(trial: Trial) -> Iterator[Claim]:
    """A sliding window must end exactly where it is declared to."""
    windows, last = trial.subject.windows, trial.case.length - 1
    if not any(windows):
        raise Unsupported("No window is declared. If there is one, give it in --spec.")
    if not (sizes := {size for size in windows if size and max(size, _prefix(trial)) <= last}):
        raise Unsupported(f"No case was longer than the window of {min(filter(None, windows))}. Give --max-length.")
    layers = _self_attentions(trial)
    for size in sorted(sizes):
        for site, before, after in _before_and_after(trial, layers, trial.positions == last - size):
            if windows[layers[site] :][:1] == (size,):
                message = f"with a window of {size}, a token does not see {size - 1} back"
                if _sparsity_shows(trial, last - 1, last - size):
                    yield Moves(after[:, last - 1], before[:, last - 1], message, site)
                what = f"with a window of {size} and another token {size} back"
                yield Identical(after[:, last:], trial.by_formula(before)[:, last:], what, site)
