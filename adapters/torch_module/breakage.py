"""Where a module's calls raise, or first give values that are not finite, on whichever path they take."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as hooks

from ..sites import Breakage, Site, Structure
from .tensors import first_float


@contextmanager
def watching(root: nn.Module, structure: Structure | None) -> Iterator[list[Breakage]]:
    """The hooks are torch's global ones, since every copy of the module's state has hooks of its own."""
    names = {module: name for name, module in root.named_modules()}
    sites = {site.name: site for site in structure.sites} if structure else {}
    found: list[Breakage] = []
    widths: dict[str, int] = {}  # of the last output of each module

    def site_of(name: str) -> Site | None:
        around = [name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)]
        if known := next((sites[each] for each in around if each in sites), None):
            return known
        layer = None if structure else re.match(r"(.*?\.(\d+))(\.|$)", name)  # a pass that raises leaves no trace
        return layer and Site(layer[1], "block", int(layer[2]))

    def leave(module: nn.Module, args: Any, result: Any) -> None:
        if found or module not in names:
            return
        name, given, output = names[module], first_float(args), first_float(result)
        site = site_of(name)
        if result is None and site:  # it raised
            last = next(reversed(widths), "")
            is_own = site.kind == "block" and name == site.name and last.startswith(f"{name}.")
            found.append(Breakage(site, is_own and given is not None and widths[last] != given.shape[-1]))
        elif output is not None and output.ndim:
            widths.pop(name, None)
            widths[name] = output.shape[-1]
            if site and name == site.name and not output.isfinite().all():
                is_passed_on = given is not None and not given.isfinite().all()
                found.append(Breakage(None if is_passed_on else site))

    with hooks.register_module_forward_hook(leave, always_call=True):
        yield found
