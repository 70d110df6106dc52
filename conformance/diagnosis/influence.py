"""Which inputs move which outputs: the law's own first call, made again with one position changed at a time."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters import Observation, Session, Site
from ..claims import Output, distance, rms
from ..laws.causal import sure_reach
from ..reports.picture import BROKEN, FREE, HELD, MISSING, Line, Picture
from ..schedule import Schedule
from ..trial import Inputs, Trial
from .symptoms import Symptom

_SIDE = 16  # each column costs a call
_LONGEST = 512
_LEAST_LENGTH = 8


class _Token(NamedTuple):
    row: int
    position: int


class _Call(NamedTuple):
    inputs: Inputs
    run: Callable[[Inputs, Tensor | None], Tensor]
    fed: Tensor | None = None  # the hidden states that every block is given


class _Replay(Trial):
    """Keeps the first call that the law makes for the decoder's output, or for each site's."""

    def __init__(self, schedule: Schedule, symptom: Symptom) -> None:
        super().__init__(schedule.subject, symptom.case)
        self.site, self._calls = symptom.finding.site, dict[Site | None, _Call]()
        next(_ for _ in symptom.law.claims(self) if self.site in self._calls)
        self.call = self._calls[self.site]

    def forward(self, inputs: Inputs, *arguments: Any, **options: Any) -> Output:
        self._calls.setdefault(None, _Call(inputs, lambda given, _: Trial.forward(self, given).values))
        return super().forward(inputs, *arguments, **options)

    def decode(self, inputs: Inputs, chunks: Sequence[int], session: Session | None = None) -> tuple[Tensor, Tensor]:
        self._calls.setdefault(None, _Call(inputs, lambda given, _: Trial.decode(self, given, chunks)[0]))
        return super().decode(inputs, chunks, session)

    def observe(
        self, sites: Collection[Site], *, feed: Mapping[Site, Tensor] | None = None, **options: Any
    ) -> dict[Site, Observation]:
        if feed and (site := self.site) and site in sites:

            def run(given: Inputs, fed: Tensor | None) -> Tensor:
                assert fed is not None
                return Trial.observe(self, sites, feed=dict.fromkeys(feed, fed), inputs=given)[site].output

            self._calls.setdefault(site, _Call(options.get("inputs") or self.inputs, run, next(iter(feed.values()))))
        return super().observe(sites, feed=feed, **options)

    def output(self, changed: _Token | None = None, *, in_source: bool = False) -> Tensor:
        inputs, run, fed = self.call
        if changed is None:
            return run(inputs, fed)
        if in_source and inputs.memory is not None:
            return run(replace(inputs, memory=self._other(inputs.memory, changed)), fed)
        if fed is not None:
            return run(inputs, self._other(fed, changed))
        return run(replace(inputs, x=self._other(inputs.x, changed)), None)

    def _other(self, given: Tensor, changed: _Token) -> Tensor:
        at = torch.zeros(given.shape[:2], dtype=torch.bool)
        at[changed] = True
        other = self.changed(Inputs(given), at).x
        if given.is_floating_point():  # as small as the law made them, or a saturated softmax could shut it out
            other[changed] *= rms(given).mean()
        return other

    @property
    def window(self) -> int:
        """Of the site's layer."""
        exits = [[each.exit for each in block.sublayers] for block in self.subject.blocks]
        return next(size for size, own in zip(self.subject.windows, exits, strict=False) if size and self.site in own)

    @property
    def prefix(self) -> int:
        return self.subject.declared("prefix") or 0

    def given(self, part: str, token: _Token) -> int:
        return int(self.call.inputs.layout.given[part][token])


def _no_future(trial: _Replay, source: _Token, output: _Token) -> bool | None:
    first = trial.prefix + max(trial.case.left, default=0) if trial.prefix else 0
    return False if source.position > output.position and source.position >= first else None


def _past(trial: _Replay, source: _Token, output: _Token) -> bool | None:
    return 0 <= output.position - source.position < sure_reach(trial) or None


def _window(trial: _Replay, source: _Token, output: _Token) -> bool | None:
    back = output.position - source.position
    if back >= trial.window:
        return False if output.position >= trial.prefix else None
    return back >= 0 or None


def _real_source(trial: _Replay, source: _Token, output: _Token) -> bool:
    return trial.call.inputs.layout.memory_keep is None or bool(trial.given("memory_keep", source))


# True: the source must move the output. False: it must not. None: the law does not say.
_RULES: dict[str, Callable[[_Replay, _Token, _Token], bool | None]] = {
    **dict.fromkeys(("causal.future", "causal.padded", "causal.cached", "causal.blocks"), _no_future),
    "causal.past": _past,
    "causal.window": _window,
    "causal.diagonal": lambda trial, source, output: source.position == output.position == 0 or None,
    "causal.reach": lambda trial, source, output: (source.position, output.position) == (0, 1) or None,
    "causal.bidirectional": lambda trial, source, output: max(source.position, output.position) < trial.prefix or None,
    "padding.contents": lambda trial, source, output: None if trial.call.inputs.real[source] else False,
    "padding.documents": lambda trial, source, output: (
        None if trial.given("documents", source) == trial.given("documents", output) else False
    ),
    "batch.rows": lambda trial, source, output: None if source.row == output.row else False,
    "cross.source": lambda trial, source, output: _real_source(trial, source, output) or None,
    "cross.pads": lambda trial, source, output: None if _real_source(trial, source, output) else False,
}


def influence(schedule: Schedule, symptom: Symptom) -> Picture | None:
    law, case, subject = symptom.law, symptom.case, schedule.subject
    # Where rounding may move an output, to have moved is no breach.
    if law.name not in _RULES or symptom.finding.ratio or subject.traits.routes or case.length > _LONGEST:
        return None
    is_sparse = subject.declared("sparse_block") or subject.adapter.picks_keys(case.length)
    if is_sparse and law.name in ("causal.past", "causal.window"):
        return None
    if law.plan.max_length:
        symptom = replace(symptom, case=case.but(length=max(case.length, min(_LEAST_LENGTH, schedule.longest))))
    trial = _Replay(schedule, symptom)
    before, real = trial.output(), trial.call.inputs.real
    if not before[real].isfinite().all() or not torch.equal(trial.output()[real], before[real]):
        return None
    ends = list(dict.fromkeys((0, case.batch - 1)))
    pictures = (_measure(trial, symptom, before, rows) for rows in ([ends] if law.name == "batch.rows" else zip(ends)))
    return next((picture for picture in pictures if picture.shows_a_breach), None)


def _measure(trial: _Replay, symptom: Symptom, before: Tensor, rows: Sequence[int]) -> Picture:
    law, case, inputs = symptom.law, trial.case, trial.call.inputs
    memory = inputs.memory if law.name.startswith("cross.") else None
    side = _SIDE // len(rows)
    focus = case.length if law.name == "causal.window" else next(iter(case.cuts), 0)
    heard = _around(focus, side, case.length)
    spoken = range(memory.shape[1]) if memory is not None else heard
    if law.name == "causal.window":
        spoken = _around(case.length - 1 - trial.window, side, case.length)
    sources = [_Token(*each) for each in product(rows, spoken)]
    outputs = [_Token(*each) for each in product(rows, heard) if inputs.real[each]]
    moves = [distance(trial.output(each, in_source=memory is not None), before) for each in sources]
    scale = rms(before)[inputs.real].mean().clamp(min=torch.finfo(torch.float32).tiny)

    def name(token: _Token) -> str:
        return f"{token.row}:{token.position}" if len(rows) > 1 else str(token.position)

    def line(output: _Token) -> Line:
        sizes = [float(f"{float(moved[output] / scale):.3g}") for moved in moves]
        asked = [_RULES[law.name](trial, source, output) for source in sources]
        return Line(label=name(output), sizes=[*sizes], marks="".join(map(_mark, asked, sizes)))

    notes = [f"It shows row {rows[0]}."] * (len(rows) == 1 < case.batch)
    if len(heard) < case.length:
        notes.append(f"Cropped to outputs {heard[0]} to {heard[-1]} and inputs {spoken[0]} to {spoken[-1]}.")
    if len(outputs) < len(rows) * len(heard):
        notes.append("Outputs at pads are left out.")
    if trial.site:
        notes.append(f"Measured at {trial.site}, with random hidden states given to the block.")
    unit = "row:position" if len(rows) > 1 else "position"
    return Picture(
        kind="influence",
        case=symptom.described(trial.subject),
        across=f"changed {'input' if memory is None else 'source'} {unit}",
        down=f"output {unit}",
        columns=[name(source) for source in sources],
        lines=[line(output) for output in outputs],
        notes=notes,
    )


def _around(position: int, count: int, length: int) -> range:
    start = max(0, min(position - count // 2, length - count))
    return range(start, min(start + count, length))


def _mark(must_move: bool | None, size: float) -> str:
    if must_move is None:
        return FREE
    return HELD if must_move == (size != 0) else MISSING if must_move else BROKEN
