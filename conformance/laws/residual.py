"""Every sublayer adds to a stream that also flows past it."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..adapters import Block, Observation, Site, Sublayer, Unsupported
from ..cases import Plan
from ..causes import Cause, Explanation
from ..claims import Claim, Close, Holds, distance, rms
from ..reports import Unusual
from ..trial import Trial
from .deepnorm import get_deepnorm_scale
from .registry import law

_FIT_TOKENS = 4  # fitting a scale to fewer would explain anything
_EXPLAINED = 0.05  # of an error, which a named cause may leave
_STALE, _SCALED, _DISCARDED = map(Explanation, (Cause.STALE_STREAM, Cause.TERM_SCALED, Cause.BLOCK_DISCARDED))
_PARALLEL = Unusual(
    id="parallel_block",
    description="A block's sublayers run in parallel on the same input, as in GPT-J and PaLM.",
    confirm='norm_placement = "parallel"',
)


@law("residual.identity", Plan(regimes=("random",), reach="short", min_length=_FIT_TOKENS, widen=True))
def identity(trial: Trial) -> Iterator[Claim]:
    """With its sublayers silenced, a pre-norm block must be the identity and a post-norm block its norms."""
    blocks = _readable_blocks(trial)
    x = trial.normal(trial.case.batch, trial.case.length, trial.adapter.structure().width or 0)
    silenced = [sublayer.exit for block in blocks for sublayer in block.sublayers]
    seen = trial.observe(_sites(blocks), feed={block.site: x for block in blocks}, silence=silenced)
    for block in blocks:
        yield from _Equation(trial, block, seen, silenced=True).claims()


@law("residual.equation", Plan(min_length=_FIT_TOKENS, widen=True))
def equation(trial: Trial) -> Iterator[Claim]:
    """Each block must equal its equation: x + f(norm(x)) or norm(x + f(x)), sublayer after sublayer."""
    blocks = _readable_blocks(trial)
    seen = trial.observe(_sites(blocks))
    for block in blocks:
        yield from _Equation(trial, block, seen, silenced=False).claims()


@law("residual.stack", Plan(regimes=("own",), reach="short", max_length=1))
def stack(trial: Trial) -> Iterator[Claim]:
    """Every block's output must reach the decoder's output."""
    for block in trial.subject.blocks:
        yield Holds(not block.discarded, "its output is thrown away", block.site, _DISCARDED)
    for site in trial.adapter.structure().idle_blocks:
        yield Holds(False, "it is never run", site, _DISCARDED)


def _readable_blocks(trial: Trial) -> list[Block]:
    blocks = trial.subject.blocks
    opaque = [f"The equation of {block.site} cannot be read: {block.opaque}." for block in blocks if block.opaque]
    if len(opaque) == len(blocks):
        raise Unsupported(opaque[0])
    trial.notes += opaque[:1]
    return [block for block in blocks if not block.opaque]


def _sites(blocks: list[Block]) -> list[Site]:
    sites = [site for block in blocks for each in block.sublayers for site in (each.entry, each.exit)]
    return sites + [norm.site for block in blocks for norm in block.norms] + [block.site for block in blocks]


class _Equation:
    """Follows the stream through a block, and checks it wherever it can be seen.

    A spec says what the equation is. Without one, any scale or parallel layout that the block shows is accepted.
    """

    def __init__(self, trial: Trial, block: Block, seen: Mapping[Site, Observation], *, silenced: bool) -> None:
        self.trial, self.block, self.seen, self.silenced = trial, block, seen, silenced
        self.placement = trial.subject.declared("norm_placement")
        self.fixes_scales = self.placement not in (None, "rezero")
        self.stream = seen[block.site].input
        self.skip_scale = trial.subject.declared("skip_scale")
        self.pending: list[Sublayer] = []

    def claims(self) -> Iterator[Claim]:
        offered, normed_inputs = [self.stream], []
        for step in self.block.steps:
            if isinstance(step, Sublayer):
                if self.placement == "rezero":  # no norm shows the stream, so the sublayer's input does
                    yield from self._stream_is(read := self.seen[step.entry].input, step.entry)
                    self.stream, self.pending, offered = read, [], [read]
                if self.placement and not self.block.inline_norms:
                    yield from self._reads(step, offered)
                self.pending.append(step)
                continue
            given, normed = self.seen[step.site]
            normed_inputs.append(normed)
            offered = normed_inputs if self.placement == "parallel" else [normed]
            if self.placement == "parallel" or (step.parallel and not self.placement):
                if not self.placement:
                    self.trial.unusual.append(_PARALLEL)
                what = "it does not read the block's input"
                yield Close(given, self.trial.by_formula(self.stream), what, step.site, lambda: _STALE)
                continue
            yield from self._stream_is(given, step.site, stale=step.parallel, is_post_norm=step.replaces)
            replaces = self.placement == "post" if self.placement else step.replaces
            self.stream, self.pending = normed if replaces else given, []
        yield from self._stream_is(self.seen[self.block.site].output, self.block.site)

    def _get_skip_scale(self, is_post_norm: bool) -> float:
        if self.skip_scale or self.placement or self.block.learned_skip or not is_post_norm:
            return self.skip_scale or 1.0
        scale = get_deepnorm_scale(self.trial)
        if scale != 1:
            description = f"Each skip connection is multiplied by {scale:.4g} before its norm, as in DeepNorm."
            confirm = f"skip_scale = {scale:.10g}"
            self.trial.unusual.append(Unusual(id="skip_scale", description=description, confirm=confirm))
        return scale

    def _reads(self, sublayer: Sublayer, offered: list[Tensor]) -> Iterator[Claim]:
        read = self.seen[sublayer.entry].input
        if read.shape == offered[0].shape:
            nearest = min(offered, key=lambda each: float(distance(each, read).sum()))
            what = f"its input is not {'' if self.placement in ('post', 'rezero') else 'its norm of '}the stream"
            known = [each for pair in self.seen.values() for each in pair if each is not read]
            is_stale = any(map(read.equal, known))
            yield Close(
                read, self.trial.by_formula(nearest), what, sublayer.entry, lambda: _STALE if is_stale else None
            )

    def _stream_is(
        self, observed: Tensor, site: Site, *, stale: bool = False, is_post_norm: bool = False
    ) -> Iterator[Claim]:
        is_last = site == self.block.site
        skip_scale = self._get_skip_scale(is_post_norm) if self.pending else 1.0
        terms = [(self.stream.double() * skip_scale, self.block.learned_skip and bool(self.pending))]
        terms += [(self.seen[each.exit].output, each.scaled and not self.silenced) for each in self.pending]
        if self.pending and not stale:
            site = self.pending[-1].exit
        if wrong := [list(term.shape) for term, _ in terms if term.shape != observed.shape]:
            yield Holds(False, f"a term of shape {wrong[0]} joins a stream of shape {list(observed.shape)}", site)
            return
        parts = [term.double() for term, scaled in terms if self.fixes_scales or not scaled]
        if free := [term.double() for term, scaled in terms if scaled and not self.fixes_scales]:
            if not self.placement:
                self.trial.notes.append("The scales in the blocks' equations were fitted. A spec would hold them to 1.")
            fitted = _fit(observed.double() - sum(parts), free)
            shut = any(
                term.any() and rms(part).max() < 1e-6 * rms(term).max() for term, part in zip(free, fitted, strict=True)
            )
            yield Holds(not shut or self.trial.case.regime == "own", "a term is multiplied by zero", site, _SCALED)
            parts += fitted
        if not self.pending:
            what = "the stream does not pass unchanged"
        elif self.silenced:
            what = "with the sublayer silenced, the stream does not pass unchanged"
        else:
            what = "the stream is not its input plus the sublayer's output"
        size = torch.stack([rms(part) for part in parts]).amax(0)
        reads = [self.seen[each.entry].input for each in self.pending[-1:]]
        given = self.seen[self.block.site].input

        def explain() -> Explanation | None:
            if is_last and observed.equal(given) and not self.silenced:
                return _DISCARDED
            return _STALE if stale else _explain(observed, [term for term, _ in terms], reads, given)

        yield Close(observed, self.trial.by_formula(torch.stack(parts).sum(0), size), what, site, explain)


def _explain(observed: Tensor, terms: list[Tensor], reads: list[Tensor], first: Tensor) -> Explanation | None:
    """By which sum of the terms the stream is. The skip may have started at the sublayer's input or the block's."""
    for skip in [terms[0], *(each for each in (*reads, first) if each.shape == observed.shape)]:
        columns = torch.stack([each.flatten() for each in (skip, *terms[1:])], 1).double()
        target = observed.flatten().double()
        scales = torch.linalg.pinv(columns.nan_to_num()) @ target
        if (columns @ scales - target).norm() <= _EXPLAINED * (torch.stack(terms).sum(0).flatten() - target).norm():
            if skip is not terms[0]:
                return Explanation(Cause.SKIP_TOO_EARLY if skip is first else Cause.SKIP_AFTER_NORM)
            if abs(scales[0]) < _EXPLAINED:
                return Explanation(Cause.NO_SKIP)
            sizes = ", ".join(f"{round(float(each), 2):g}" for each in scales[1:])
            detail = f"the skip counts {scales[0]:.3g} times" + f", and the sublayer {sizes}" * bool(sizes)
            return _SCALED._replace(detail=detail)
    return None


def _fit(target: Tensor, terms: list[Tensor]) -> list[Tensor]:
    """Each term times the scale, one for each channel, that best explains the target."""
    columns = torch.stack(terms, -1).flatten(0, 1).transpose(0, 1).nan_to_num()
    scales = torch.linalg.pinv(columns) @ target.flatten(0, 1).T[..., None]
    return [term * scale for term, scale in zip(terms, scales[..., 0].T, strict=True)]
