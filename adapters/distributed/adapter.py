"""Rank 0's view of a decoder that runs on every rank."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import Unsupported
from ..probing import sample
from ..protocol import Adapter, KernelArguments, Layout, Observation, Session, View
from ..sampling import Draw, Sampler, Settings
from ..sites import Site, Structure
from ..training import Training
from ..weights import WeightRule
from . import shards
from .serving import Kept, Server, Wanted
from .shards import Weights
from .states import own_states, slots_of_positions


class _Proxy:
    """Stands for one object on each rank."""

    def __init__(self, server: Server, kept: Kept) -> None:
        self._server, self._handle = server, kept.handle
        if kept.handle:
            weakref.finalize(self, server.dropped.append, kept.handle)

    def _ask(self, wanted: Wanted, method: str | Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        return self._server.ask(wanted, self._handle, method, *args, **keywords)


@dataclass
class _Shared:
    """By every copy of one decoder."""

    notes: tuple[str, ...]
    structure: Structure | str | None = None
    replicated: set[str] | None = None
    slots: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # by length and judged rank


class ShardedAdapter(_Proxy, Adapter):
    def __init__(self, server: Server, kept: Kept, notes: Sequence[str] = (), shared: _Shared | None = None) -> None:
        super().__init__(server, kept)
        self._shared, traits = shared or _Shared(tuple(notes)), kept.here.traits
        self.traits = replace(traits, notes=(*self._shared.notes, *traits.notes))

    def _derived(self, method: str, *args: Any, **keywords: Any) -> "ShardedAdapter":
        return ShardedAdapter(self._server, self._ask("keep", method, *args, **keywords), shared=self._shared)

    def forward(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        return self._ask("output", "forward", x, keep, memory)

    def forward_with_grad(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        return self._ask("output", "forward_with_grad", x, keep, memory)

    def session(self, batch: int, memory: Tensor | None = None) -> Session:
        return _ShardedSession(self._server, self._ask("keep", "session", batch, memory))

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None) -> Tensor:
        return self._ask("output", "generate", prompt, count, memory)

    def sampler(self) -> Sampler:
        return _ShardedSampler(self._server, self._ask("keep", "sampler"))

    def training(self) -> Training:
        raise Unsupported("Gradients are not checked across ranks. Check the single-process twin's.")

    def fresh(self) -> Adapter:
        return ShardedAdapter(self._server, self._server.fresh(self._handle), shared=self._shared)

    def arranged(self, layout: Layout) -> Adapter:
        return self._derived("arranged", layout)

    def plain(self) -> Adapter:
        return self._derived("plain")

    def untied(self, length: int) -> Adapter:
        return self._derived("untied", length)

    def blurred(self, eps: float, *, vectors: bool) -> Adapter:
        return self._derived("blurred", eps, vectors=vectors)

    def variant(self, dtype: torch.dtype | None = None, weight_rule: WeightRule | None = None) -> Adapter:
        """A rule draws by name, so what was the same on every rank stays so, unless they see it in other roles."""
        other = self._derived("variant", dtype, weight_rule and shards.RuleForShards(**vars(weight_rule)))
        if weight_rule and (parted := self._replicated() - other._same_everywhere()):
            raise Unsupported(f"The ranks would not redraw {min(parted)} alike.")
        return other

    def picks_keys(self, length: int) -> bool:
        return any(self._ask("every", "picks_keys", length))

    def is_lost(self) -> bool:
        return self.traits.device != "cpu" and any(self._ask("every", "is_lost"))

    def restart(self) -> bool:
        return self.traits.is_native and any(self._ask("every", "restart"))

    def longest(self, wanted: int) -> int:
        return min(self._ask("every", "longest", wanted))

    def farthest(self, wanted: int) -> int:
        return min(self._ask("every", "farthest", wanted))

    def encode(self, text: str) -> list[int]:
        return self._ask("value", "encode", text)

    def structure(self) -> Structure:
        if self._shared.structure is None:
            try:
                first, *others = self._ask("every", "structure")
                # Rank 0 alone may hold a bias, but a site must be one that every rank can be fed at.
                is_shared = all(_outline(each) == _outline(first) for each in others)
                self._shared.structure = first if is_shared else "The ranks' blocks and norms are not built alike."
            except Unsupported as reason:
                self._shared.structure = str(reason)
        if isinstance(self._shared.structure, str):
            raise Unsupported(self._shared.structure)
        return self._shared.structure

    def observe(
        self,
        x: Tensor,
        sites: Collection[Site],
        *,
        memory: Tensor | None = None,
        feed: Mapping[Site, Tensor] | None = None,
        silence: Collection[Site] = (),
    ) -> dict[Site, Observation]:
        # Within a block, ranks hold different values by design.
        wanted: Wanted = "output" if all(site.kind in ("block", "head") for site in sites) else "value"
        seen = self._ask(wanted, "observe", x, list(sites), memory=memory, feed=feed, silence=list(silence))
        inner = {norm.site for norm in self.structure().norms if not norm.on_stream}
        for site, sides in seen.items():
            if site.name and site not in inner and any(side.shape[:2] != x.shape[:2] for side in sides):
                raise Unsupported(f"At {site}, a rank holds only some of the positions.")
        return seen

    def run_site(self, site: Site, x: Tensor, weights: Weights) -> Tensor:
        return self._ask("value", "run_site", site, x, weights)

    def run_kernel(self, arguments: KernelArguments, views: Mapping[str, View] = {}) -> list[Tensor]:
        return self._ask("output", "run_kernel", arguments, views)

    def hidden_states(self, x: Tensor, memory: Tensor | None = None) -> Sequence[Tensor]:
        judged = self._server.judged

        def by_rank(row: Tensor, at: int = 0) -> list[list[Tensor]]:
            every = self._ask("every", own_states, row, None if memory is None else memory[at : at + 1])
            return every[judged:] + every[:judged]

        if (key := (x.shape[1], judged)) not in self._shared.slots:
            row = sample(self, 1, x.shape[1] + 1)[0]
            self._shared.slots[key] = slots_of_positions(by_rank, row[:, :-1].clone(), row[:, 1:].clone())
        rows = [
            torch.cat([torch.stack(each) for each in by_rank(row, at)], 1)[:, self._shared.slots[key]]
            for at, row in enumerate(x.split(1))
        ]
        return list(torch.stack(rows, 1))

    def named_weights(self) -> tuple[Weights, Weights]:
        parts = zip(*self._ask("every", shards.unshared_weights, self._replicated()), strict=True)
        own = self._ask("first", shards.whole_weights)
        parameters, constants = ({**ours, **shards.stacked(each)} for ours, each in zip(own, parts, strict=True))
        return parameters, constants

    def _replicated(self) -> set[str]:
        if self._shared.replicated is None:
            self._shared.replicated = self._same_everywhere()
        return self._shared.replicated

    def _same_everywhere(self) -> set[str]:
        first, *others = self._ask("every", shards.checksums)
        return {name for name, value in first.items() if all(each.get(name) == value for each in others)}


def _outline(structure: Structure) -> object:
    return structure.width, structure.sites, [(norm.site, norm.width, norm.has_bias) for norm in structure.norms]


class _ShardedSession(_Proxy, Session):
    def step(self, chunk: Tensor, keep: Tensor | None = None) -> Tensor:
        return self._ask("output", "step", chunk, keep)

    def length(self) -> int | None:
        """Ranks that share the positions out each count only their own."""
        return None

    def stored_dtype(self) -> torch.dtype | None:
        return self._ask("value", "stored_dtype")

    def reorder(self, rows: Tensor) -> None:
        self._ask("value", "reorder", rows)

    def rewind(self, tokens: int) -> None:
        self._ask("value", "rewind", tokens)


class _ShardedSampler(_Proxy, Sampler):
    def __init__(self, server: Server, kept: Kept) -> None:
        super().__init__(server, kept)
        self.settings = kept.here.settings

    def draw(self, prompt: Tensor, memory: Tensor | None, settings: Settings) -> Draw:
        return self._ask("output", "draw", prompt, memory, settings)
