"""Watching and steering sites, for one pass."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Refused, Unsupported
from ..probing import LENGTH
from ..protocol import Observation
from ..sites import Site
from .function_calls import intercept_boundaries
from .insides import Insides
from .interception import Arguments, Enter, Leave, intercepting
from .tensors import first_float, is_dtensor, replaced
from .trace import Span

Key = tuple[str, int]


@contextmanager
def intercepting_sites(
    root: nn.Module,
    method: str,
    insides: Insides,
    names: set[str],
    enter: Enter,
    leave: Leave,
    *,
    require_traced_path: bool = False,
) -> Iterator[None]:
    """The named modules alone, unless a name is a function's, which any module may call."""
    if (taps := insides.taps) is None:
        functions = not names.isdisjoint(insides.functions)
        modules = dict(root.named_modules()) if functions else {name: root.get_submodule(name) for name in names}
        with intercepting(modules, enter, leave, functions=functions, method=method):
            yield
        return
    modules = {name: root.get_submodule(name) for name in names - taps.site_names - insides.functions.keys()}
    with intercepting(modules, enter, leave), intercept_boundaries(root, method, taps, names, enter, leave) as counts:
        yield
    if require_traced_path and any(counts[location] != count for location, count in taps.call_counts.items()):
        raise Refused("On this input its blocks run other code than in the traced pass, so they cannot be observed.")


def _refuse_dtensor(site: Site, value: Tensor) -> None:
    if is_dtensor(value):
        raise Unsupported(f"At {site}, the values are DTensors, which cannot be fed or watched.")


class Observer:
    def __init__(
        self,
        insides: Insides,
        grid: tuple[int, int],
        sites: Collection[Site],
        feed: Mapping[Site, Tensor],
        silence: Collection[Site],
    ) -> None:
        self.insides, self.grid, self.feed, self.silence = insides, grid, feed, silence
        self.observed: dict[Site, Observation] = {}
        self._entries: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._inputs: dict[Site, Tensor] = {}
        self._starts, self._ends_before, self._ends = (defaultdict[Key, list[Site]](list) for _ in range(3))
        # A block that is no module starts before the call that it starts with.
        for site in sorted(dict.fromkeys([*sites, *feed, *silence]), key=lambda site: site.kind != "block"):
            key = site.name, site.call
            span = insides.spans.get(key, Span(key, key, last_takes=False))
            self._starts[span.first].append(site)
            (self._ends_before if span.last_takes else self._ends)[span.last].insert(0, site)

    def attached(self, root: nn.Module, method: str) -> AbstractContextManager[None]:
        names = {name for name, _ in (*self._starts, *self._ends_before, *self._ends)}
        return intercepting_sites(root, method, self.insides, names, self._enter, self._leave, require_traced_path=True)

    def _enter(self, name: str, module: nn.Module, arguments: Arguments) -> Arguments:
        key, given = (name, self._entries[name]), first_float(arguments)
        self._entries[name] += 1
        if given is None:
            return arguments
        x = given
        for site in self._ends_before.get(key, ()):
            self._record(site, x)
        for site in self._starts.get(key, ()):
            _refuse_dtensor(site, x)
            if site in self.feed:
                new = self._swap_axes(site, self.feed[site]).to(x, copy=True).contiguous()
                new = new.flatten(0, 1) if x.ndim == 2 else new
                if new.shape[:-1] != x.shape[:-1]:
                    raise Unsupported(f"On these inputs, {site} is given another number of positions.")
                # The skip connection of a block that is no module holds this same tensor.
                x = x.copy_(new) if (site.name, site.call) in self.insides.spans else new
            self._inputs[site] = self._copy_out(site, x)
        return replaced(arguments, given, x)

    def _leave(self, name: str, result: Any) -> Any:
        key, given = (name, self._calls[name]), first_float(result)
        self._calls[name] += 1
        if given is None:
            return result
        y = given
        for site in self._ends.get(key, ()):
            y = torch.zeros_like(y) if site in self.silence else y
            self._record(site, y)
        return result if y is given else replaced(result, given, y)

    def _record(self, site: Site, output: Tensor) -> None:
        _refuse_dtensor(site, output)
        if site in self._inputs:
            self.observed[site] = Observation(self._inputs[site], self._copy_out(site, output, is_output=True))

    def _swap_axes(self, site: Site, tensor: Tensor, *, is_output: bool = False) -> Tensor:
        """Between batch first and the site's own order."""
        shape = self.insides.shapes[site.name, site.call]
        if is_output:
            shape = self.insides.output_shapes.get((site.name, site.call), shape)
        if tensor.ndim != 3 or len(shape) != 3:
            return tensor
        if shape[0] == LENGTH:
            return tensor.transpose(0, 1)
        return tensor.mT if shape[2] == LENGTH != shape[1] else tensor  # a convolution's [batch, channels, length]

    def _copy_out(self, site: Site, tensor: Tensor, *, is_output: bool = False) -> Tensor:
        tensor = self._swap_axes(site, tensor.detach().to("cpu", copy=True), is_output=is_output)
        if len(self.insides.shapes[site.name, site.call]) == 2 and set(tensor.shape[2:]) == {1}:
            tensor = tensor.flatten(1)  # a GroupNorm's [tokens, channels, 1]
        flattened = tensor.ndim == 2 and len(tensor) == self.grid[0] * self.grid[1]
        return tensor.unflatten(0, self.grid) if flattened else tensor
