"""Cases along one dimension of hand-written code, with the others kept plain, so that a failure names its cause."""

import random
from collections.abc import Callable, Iterator
from itertools import chain, count, product, takewhile
from typing import Any, get_args

import torch

from .adapters import Traits, Unsupported
from .adapters.protocol import KernelTraits, View
from .cases import Bounds, Case, KernelCase, Plan
from .options import Profile
from .regimes import HUGE_SCORES

_GROUPS = ((2, 2), (4, 2), (8, 4), (6, 3), (6, 2), (8, 8))  # query heads, and how many share a key
_VIEWED = {"attention": ("q", "k", "v"), "add_norm": ("x", "residual"), "norm": ("x",), "rope": ("x",)}
_MODEST = 70
_FLOAT16_PRODUCTS = 2.0**12  # the spread of q k before scaling, at which correct code still stays in range


class Sweeper:
    def __init__(self, traits: Traits, bounds: Bounds, profile: Profile, rng: random.Random) -> None:
        self.traits, self.bounds, self.profile, self.rng = traits, bounds, profile, rng
        tiles = takewhile(lambda tile: tile <= bounds.length, (2**power for power in count(3)))
        self.edges = [tile + step for tile in tiles for step in (0, -1, 1)]

    @property
    def kernel(self) -> KernelTraits:
        assert self.traits.kernel
        return self.traits.kernel

    def cases(self, work: Callable[[Plan, Case], float]) -> Iterator[Case]:
        """A kernel is cheap, and gets them all. A decoder gets those that the profile pays for."""
        left = self.profile.law_work
        for index, case in enumerate(getattr(self, f"_along_{self.bounds.plan.sweep}")()):
            left -= 0 if self.traits.kernel else work(self.bounds.plan, case)
            if index and left < 0:
                return
            yield case

    def _case(self, batch: int, length: int, cuts: tuple[int, ...] = (), **call: Any) -> Case:
        heads = 0 if "norm" in self.kernel.kind else 2
        kernel = KernelCase(size=self.kernel.sizes[0], heads=heads).but(**call)
        return self.bounds.fit(Case(batch=batch, length=length, cuts=cuts, kernel=kernel, seed=self._seed()))

    def _seed(self) -> int:
        return self.rng.getrandbits(31)

    def _any_length(self) -> int:
        return self.rng.randint(2, _MODEST)

    def _along_tiles(self) -> Iterator[Case]:
        for length in (1, 2, 3, *self.edges):
            cut = self.rng.randint(length // 2, length) | 1
            yield self._case(2 if length < _MODEST else 1, length, (cut,))
        for _ in range(self.profile.examples):
            length = self.rng.randint(2, min(self.bounds.length, 3 * _MODEST))
            heads = {} if "norm" in self.kernel.kind else {"heads": self.rng.randint(1, 5)}
            yield self._case(self.rng.randint(1, 4), length, (self.rng.randint(1, length),), **heads)

    def _along_sizes(self) -> Iterator[Case]:
        """Tile sizes often depend on the head size, so each gets a few tokens, and then more than a tile."""
        for size in self.kernel.sizes:
            yield self._case(2, 3, size=size)
            if not self.profile.brief:
                yield self._case(1, self.rng.choice((33, 65, 129)), size=size)

    def _along_groups(self) -> Iterator[Case]:
        if not self.kernel.groups:
            raise Unsupported("The kernel is declared to have no grouped heads.")
        for heads, group in _GROUPS:
            yield self._case(2, self._any_length(), heads=heads, group=group)

    def _along_offsets(self) -> Iterator[Case]:
        limit = self.kernel.longest_past
        if limit == 0:
            raise Unsupported("The kernel is declared to take as many queries as keys.")
        end = limit or self.bounds.length
        shapes = [(1, 1), (2, 1), *((1, edge - 1) for edge in self.edges)]
        shapes += [(self.rng.randint(2, _MODEST), edge) for edge in self.edges if edge < 2 * _MODEST]
        for length, past in (*shapes, (3, end // 2), (3, end - 3)):
            length = self._case(1, length).length
            if (past := min(past, end - length)) >= self.bounds.multiple:
                yield self._case(2, length, past=past)

    def _along_views(self) -> Iterator[Case]:
        if not self.kernel.views:
            raise Unsupported("The kernel is declared to take contiguous tensors only.")
        names = _VIEWED[self.kernel.kind]
        # One at a time too, since a kernel may use one argument's strides for another.
        for view, viewed in product(get_args(View), dict.fromkeys([names, *zip(names)])):
            yield self._case(2, self._any_length() | 1, views=tuple((name, view) for name in viewed))

    def _along_scores(self) -> Iterator[Case]:
        is_float16 = self.traits.dtype == torch.float16
        most = _FLOAT16_PRODUCTS / self.kernel.sizes[0] ** 0.5 if is_float16 else HUGE_SCORES
        for scores, length in product((8.0, 128.0, most), (7, _MODEST, 2 * _MODEST)):
            yield self._case(2, length, scores=float(round(scores)))

    def _along_mixed(self) -> Iterator[Case]:
        """Kernels have paths of their own for one query and for some sizes, so each path meets each other trait."""
        kernel, rng = self.kernel, self.rng
        sizes: list[dict[str, Any]] = [{"size": size} for size in kernel.sizes]
        groups = [{"heads": heads, "group": group} for heads, group in _GROUPS] * kernel.groups
        views = [{"views": tuple(product(_VIEWED[kernel.kind], [view]))} for view in get_args(View)] * kernel.views
        if "norm" in kernel.kind:  # the norm laws stop at a middling width
            yield from (self._case(2, 3, values=values, **size) for size in sizes for values in ("large", "offset"))
        dimensions: list[list[Any]] = [each for each in (sizes, groups, views) if each]
        calls = [(length, call) for call in chain(*dimensions) for length in (1, self._any_length())]
        for _ in range(4 * self.profile.examples):
            together = {name: value for each in dimensions for name, value in rng.choice(each).items()}
            calls.append((rng.choice((1, self._any_length())), together))
        for length, call in calls[:: 3 if self.profile.brief else 1]:
            room = (kernel.longest_past or self.bounds.length) - self._case(1, length).length
            past = 0 if kernel.longest_past == 0 or room < 1 else rng.randint(1, min(room, _MODEST))
            scores = rng.choice((1.0, 1.0, 128.0)) if kernel.kind == "attention" else 1.0
            yield self._case(2, length, past=past, scores=scores, **call)

    def _along_edges(self) -> Iterator[Case]:
        """A decoder's first chunk ends at the edge, and in turn its second chunk is that long."""
        for index, edge in enumerate(self.edges):
            cuts = (3, edge + 3) if index % 2 else (edge,)
            batch = 2 if edge < _MODEST else 1
            yield self.bounds.fit(Case(batch=batch, length=edge + 5, cuts=cuts, seed=self._seed()))
        yield self.bounds.fit(Case(batch=1, length=self.bounds.length, seed=self._seed()))
