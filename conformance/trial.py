"""One case on one fresh copy of the subject: what a law is given to work with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import floors
from .adapters import Adapter, AdapterError, Misbehaviour, Observation, Session, Site, Unsupported
from .adapters.devices import full_float32
from .adapters.errors import describe
from .adapters.monitoring import calling_oracle
from .adapters.protocol import Layout
from .adapters.randomness import reseed
from .bans import find_banned, zero_banned
from .cases import Case
from .claims import Agrees, Close, Floor, Output, rms
from .divergence import mean_divergence
from .porting.logits import aligned
from .reports import Unusual
from .subject import Subject

_MEMORY_LENGTH = 5
Measured = TypeVar("Measured")


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    keep: Tensor | None = None
    memory: Tensor | None = None
    layout: Layout = Layout()  # noqa: RUF009
    time_first: bool = False  # in memory

    @property
    def real(self) -> Tensor:
        return torch.ones(self.x.shape[:2], dtype=torch.bool) if self.keep is None else self.keep

    def rows(self, rows: Any) -> "Inputs":
        keep, memory = (None if each is None else each[rows] for each in (self.keep, self.memory))
        return Inputs(self.x[rows], keep, memory, self.layout.rows(rows))

    def span(self, start: int | None, end: int | None) -> "Inputs":
        return replace(self, x=self.x[:, start:end], keep=None if self.keep is None else self.keep[:, start:end])

    def arrange(self, adapter: Adapter) -> Adapter:
        """A decoder is told of a layout only if there is one."""
        return adapter.arranged(self.layout) if self.layout.given else adapter

    def softened(self) -> "Inputs":
        """Large hidden states can saturate a softmax, which then shuts a token out."""
        return replace(self, x=self.x / 16) if self.x.is_floating_point() else self

    def copied(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Arguments that a decoder of this dtype may do what it likes with."""

        def copy(tensor: Tensor) -> Tensor:
            tensor = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            return tensor.transpose(0, 1).contiguous().transpose(0, 1) if self.time_first else tensor.contiguous()

        keep, memory = (None if each is None else copy(each) for each in (self.keep, self.memory))
        return copy(self.x), keep, memory


class Trial:
    def __init__(
        self, subject: Subject, case: Case, stored: Mapping[str, Tensor] | None = None, *, untied: bool = False
    ) -> None:
        self.subject, self.case, self._untied = subject, case, untied
        self.drawn: dict[str, Tensor] = {}
        self.notes: list[str] = []
        self.unusual: list[Unusual] = []
        self.coarseness = 1.0  # how much coarser than the subject its cache is
        self._stored = stored or {}
        self._oracles: dict[bool, Adapter] = {}
        self._generator = torch.Generator().manual_seed(case.seed)
        self.dtype = torch.float64 if case.wide else subject.traits.dtype
        self.eps = floors.FLOAT32_EPS if case.wide else subject.eps

    @cached_property
    def adapter(self) -> Adapter:
        adapter = self.subject.variants.get(self.case.regime, wide=self.case.wide).fresh()
        return adapter.untied(self.case.length) if self._untied else adapter

    @cached_property
    def inputs(self) -> Inputs:
        """The case's own inputs, with its padding."""
        case = self.case
        inputs = self.draw(case.batch, case.length)
        if case.tokens:
            inputs.x[0, : len(case.tokens)] = torch.tensor(case.tokens[: case.length])
        if not case.left:
            return inputs
        if not self.subject.traits.masks_padding:
            if self.subject.traits.is_native:
                raise Unsupported("The C interface has no padding mask.")
            raise Unsupported("The decoder takes no padding mask. Give it a keep or attention_mask argument.")
        left, right = torch.tensor(case.left)[:, None], torch.tensor(case.right)[:, None]
        return replace(inputs, keep=(self.positions >= left) & (self.positions < case.length - right))

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.case.length).expand(self.case.batch, -1)

    def draw(self, batch: int, length: int) -> Inputs:
        traits = self.subject.traits
        memory = self.normal(batch, _MEMORY_LENGTH, traits.memory_width) if traits.memory_width else None
        if traits.input_width:
            return Inputs(self.normal(batch, length, traits.input_width), None, memory)
        return Inputs(self.subject.token_ids[self._integers(len(self.subject.token_ids), batch, length)], None, memory)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal values that the subject's dtype holds exactly."""
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return self._record(values).to(self.subject.traits.dtype).to(self.dtype, copy=True)

    def changed(self, inputs: Inputs, at: Tensor) -> Inputs:
        """Other tokens at the positions `[B, T]` that are True."""
        x = inputs.x
        if x.is_floating_point():
            return replace(inputs, x=torch.where(at[..., None], self.normal(*x.shape), x))
        ids = self.subject.token_ids
        others = (torch.searchsorted(ids, x.contiguous()) + 1 + self._integers(len(ids) - 1, *x.shape)) % len(ids)
        return replace(inputs, x=torch.where(at, ids[others], x))

    def _integers(self, below: int, *shape: int) -> Tensor:
        return self._record(torch.randint(below, shape, generator=self._generator)) % below

    def _record(self, values: Tensor) -> Tensor:
        key = str(len(self.drawn))
        if key in self._stored and self._stored[key].shape == values.shape:
            values = self._stored[key]
        self.drawn[key] = values
        return values

    def once(self, measure: Callable[["Trial"], Measured]) -> Measured:
        """What a law measures for all its sites together, shared by the trials of this case until the law is done."""
        key, kept = (measure, self.case, self._untied), self.subject.measured
        if key not in kept:
            kept[key] = self, measure(self)
        first, measured = kept[key]
        self.drawn, self.notes = first.drawn, list(first.notes)
        return measured

    def forward(
        self, inputs: Inputs, adapter: Adapter | None = None, *, random_seed: int = 0, grad: bool = False
    ) -> Output:
        """One whole pass."""
        adapter = adapter or self.adapter
        values = run_forward(adapter, inputs, random_seed, grad=grad)
        if (banned := find_banned(values, adapter.traits.vocab)) is None:
            return self.like_forward(values, inputs)
        return replace(self.like_forward(values.masked_fill(banned, 0), inputs), banned=banned)

    @cached_property
    def banned(self) -> Tensor | None:
        """The logits that the subject bans on the case's inputs."""
        return self.forward(self.inputs).banned if self.subject.traits.vocab else None

    def like_forward(self, values: Tensor, inputs: Inputs, positions: Tensor | slice = slice(None)) -> Output:
        """Outputs for `inputs` at these positions, however they were come by, with their floor."""
        if self.case.wide:
            return Output.of(values, lambda: floors.of_wide_copy(self.subject, values))

        def compute(adapter: Adapter) -> Tensor:
            return whole_pass(adapter, inputs)[:, positions]

        return Output.of(
            values, lambda: floors.of_subject(self.subject, self.case.regime, values, compute, inputs.keep)
        )

    def session(self, inputs: Inputs) -> Session:
        return inputs.arrange(self.adapter).session(len(inputs.x), inputs.copied(self.dtype)[2])

    def decode(self, inputs: Inputs, chunks: Sequence[int], session: Session | None = None) -> tuple[Tensor, Tensor]:
        """Feed the chunks to a cache. Returns the outputs, and the positions that they belong to."""
        session = session or self.session(inputs)
        outputs, end = [], 0
        positions: list[int] = []
        for size in chunks:
            end += size
            output = session.step(*inputs.span(end - size, end).copied(self.dtype)[:2])
            if output.ndim != 3 or output.shape[:2] not in ((len(inputs.x), size), (len(inputs.x), 1)):
                raise Misbehaviour(f"a step of {len(inputs.x)} rows by {size} returned {list(output.shape)}")
            outputs.append(zero_banned(output, self.subject.vocab))
            positions += range(end - output.shape[1], end)
        stored = session.stored_dtype()
        if stored and not self.case.wide and torch.finfo(stored).eps > self.eps:
            self.coarseness = torch.finfo(stored).eps / self.eps
            self.notes.append(f"The cache is stored in {stored}, and is judged at that precision.")
        return torch.cat(outputs, 1), torch.tensor(positions)

    def observe(
        self,
        sites: Collection[Site],
        *,
        feed: Mapping[Site, Tensor] | None = None,
        silence: Collection[Site] = (),
        inputs: Inputs | None = None,
    ) -> dict[Site, Observation]:
        inputs = inputs or self.inputs
        x, _, memory = inputs.copied(self.dtype)
        seen = inputs.arrange(self.adapter).observe(x, sites, memory=memory, feed=feed, silence=silence)
        if missing := [site for site in sites if site not in seen]:
            raise Unsupported(f"On these inputs the decoder does not run {missing[0]}.")
        return seen

    def by_formula(self, values: Tensor, scale: Tensor | None = None) -> Output:
        """The result of a few operations, whose floor is one rounding of `scale`, the size of the operands."""
        size = rms(values) if scale is None else torch.maximum(scale, rms(values))
        return Output.of(values, lambda: Floor(size * self.eps, "the dtype"))

    def truth(self, inputs: Inputs) -> Output:
        """The oracle's whole pass."""
        kept = self.subject.truths if self.subject.truths is not None and inputs is self.inputs else {}
        if self.case not in kept:
            kept[self.case] = self.from_oracle(lambda adapter: whole_pass(adapter, inputs), inputs.keep)
        return kept[self.case]

    def equals(self, observed: Tensor, truth: Output) -> Close:
        """An output against the oracle's. Another decoder's logits may be padded or shifted."""
        if self.subject.against and self.subject.vocab:
            observed, truth, notes = aligned(observed, truth, self.subject.vocab, self.eps)
            self.notes += notes
        return Close(observed, truth)

    def agrees(
        self, observed: Tensor, truth: Tensor, compute: floors.Compute, *, logits: bool, what: str = ""
    ) -> Agrees:
        """Up to what the source loses when its weights are rounded alike, plus what rounding activations loses."""
        subject, scheme = self.subject, self.subject.traits.quantisation
        explained = mean_divergence(truth, compute(self._quantised_oracle), logits=logits)
        if scheme and not self.case.wide and not scheme.miscalibrated:
            with suppress(Unsupported):
                unrounded = compute(subject.variants.get(self.case.regime, wide=True))
                explained += mean_divergence(unrounded, compute(self.adapter), logits=logits)
        return Agrees(observed, truth, explained, logits, what)

    @cached_property
    def _quantised_oracle(self) -> Adapter:
        assert self.subject.traits.quantisation
        return self.subject.oracle.quantised(self.subject.traits.quantisation)

    def oracle_decoder(self, *, wide: bool) -> Adapter:
        if wide not in self._oracles:
            self._oracles[wide] = self.subject.oracle.decoder(self.case.regime, wide=wide)
        return self._oracles[wide]

    def require_oracle(self) -> None:
        if self.case.wide and not (self.subject.loses_by_design or self.subject.oracle.sees_below_rounding()):
            raise Unsupported("The two decoders were rounded apart.")

    def from_oracle(self, compute: floors.Compute, keep: Tensor | None = None) -> Output:
        subject, oracle = self.subject, self.subject.oracle
        self.require_oracle()

        def run(*, wide: bool) -> Tensor:
            adapter = self.oracle_decoder(wide=wide)
            if keep is not None and not adapter.traits.masks_padding:
                raise Unsupported("The other decoder takes no padding mask. Give it a keep or attention_mask argument.")
            try:
                with full_float32(), calling_oracle():
                    values = compute(adapter)
            except Exception as error:
                kind = Unsupported if wide else AdapterError
                raise kind(f"Parity cannot run, as {oracle.name} raised {describe(error)}.") from error
            return values

        try:
            truth = run(wide=True)
        except Unsupported:
            if self.case.wide:
                raise
            plain = run(wide=False)
            return Output.of(plain, lambda: self._floor_without_truth(plain, compute, keep))
        if not (truth if keep is None else truth[keep]).sum().isfinite():
            raise Unsupported(f"Parity cannot run, as {oracle.name} gives values that are not finite.")
        if self.case.wide:
            sides = self.adapter, self.oracle_decoder(wide=True)
            return Output.of(truth, lambda: floors.of_wide_pair(subject, sides, truth, compute, keep))
        return Output.of(truth, lambda: self._oracle_floor(run(wide=False), truth, keep))

    def from_willing_oracle(self, compute: floors.Compute, lacking: str = "") -> Output:
        """An oracle that cannot do this is a reason to skip, since it was given for the sake of its outputs."""

        def skipping(measure: Callable[[], Measured]) -> Measured:
            try:
                return measure()
            except AdapterError as error:
                if isinstance(error.__cause__, Unsupported | Misbehaviour):
                    raise Unsupported(f"{lacking}{error.__cause__}") from error
                raise

        truth = skipping(lambda: self.from_oracle(compute))
        return replace(truth, floor=lambda: skipping(truth.floor))

    def _oracle_floor(self, trusted: Tensor, truth: Tensor, keep: Tensor | None) -> Floor:
        if self.subject.traits.dtype == torch.float64:
            return floors.of_wide_copy(self.subject, truth)
        return floors.of_trusted_run(self.subject, trusted, truth, self.subject.oracle.name, keep)

    def _floor_without_truth(self, plain: Tensor, compute: floors.Compute, keep: Tensor | None) -> Floor:
        """The other decoder has no float64 form, so the subject's own rounding stands in for both."""
        floor = floors.of_subject(self.subject, self.case.regime, compute(self.adapter), compute, keep)
        return Floor(floor.size * max(1.0, torch.finfo(plain.dtype).eps / self.eps), floor.source)


def steady_length(subject: Subject) -> int | None:
    """The total length past which every output depends on it, by design."""
    declared = subject.declared("trained_length") if subject.declared("rope_scaling") == "dynamic_ntk" else None
    return min(filter(None, (declared, subject.traits.limits.steady_length)), default=None)


def whole_pass(adapter: Adapter, inputs: Inputs) -> Tensor:
    return zero_banned(run_forward(adapter, inputs), adapter.traits.vocab)


def run_forward(adapter: Adapter, inputs: Inputs, random_seed: int = 0, *, grad: bool = False) -> Tensor:
    adapter = inputs.arrange(adapter)
    # With the same draws in every pass, dropout that was left on breaks `state`, and not every exact law.
    reseed(random_seed)
    values = (adapter.forward_with_grad if grad else adapter.forward)(*inputs.copied(adapter.traits.dtype))
    if values.ndim != 3 or values.shape[:2] != inputs.x.shape[:2]:
        raise Misbehaviour(f"an input of shape {list(inputs.x.shape)} gave an output of shape {list(values.shape)}")
    return values
