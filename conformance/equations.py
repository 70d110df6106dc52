"""A decoder's structure, in words and equations."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from .adapters import Adapter, Block, NormSite, Site, StreamNorm, Structure, Sublayer
from .adapters.probing import sample
from .reports.identity import Anatomy, BlockGroup

_REMARKS = {
    "discarded": "The decoder's output does not depend on it.",
    "inline_norms": "It also has norms that are not modules, which are not shown.",
    "lacks_norm": "It lacks a norm that the other blocks have.",
}


def anatomy_of(adapter: Adapter, structure: Structure) -> Anatomy:
    norms, reads = {norm.site.name: norm for norm in structure.norms}, _norms_read(adapter, structure)
    members: dict[tuple[tuple[str, ...], tuple[int | None, ...]], list[int]] = {}
    for layer, block in enumerate(structure.blocks):
        steps = _steps(block, _generic_names(block), norms, reads)
        layout = [f"{equation}   {what}" if "Norm" in what else equation for equation, what in steps]
        layout += [*_remarks(block), *["It is opaque."] * bool(block.opaque)]  # the reason may name its modules
        members.setdefault((tuple(layout), tuple(each.head_size for each in block.sublayers)), []).append(layer)
    groups = []
    for (key, _), layers in members.items():
        first = structure.blocks[layers[0]]
        remarks = [*_remarks(first), *[f"These steps are not its whole equation: {first.opaque}."] * bool(first.opaque)]
        shown = tuple(_steps(first, _short_names(first), norms, reads))
        groups.append(BlockGroup(tuple(layers), first.site.name, shown, tuple(remarks), key))
    return Anatomy(tuple(groups), _other_norms(structure), tuple(_remarks_on_whole(structure, adapter)))


def _steps(
    block: Block, names: Mapping[Site, str], norms: Mapping[str, NormSite], reads: Mapping[Site, Site]
) -> Iterator[tuple[str, str]]:
    branching = [norm.site for norm in block.norms if not norm.replaces]
    variables = {site: f"h{index + 1}" if branching[1:] else "h" for index, site in enumerate(branching)}
    offered, last_sublayer = "x", None
    for step in block.steps:
        if isinstance(step, StreamNorm):
            offered = variables.get(step.site, "x")
            stream = f"x before {names[last_sublayer.entry]}" if step.parallel and last_sublayer else "x"
            yield f"{offered} = {names[step.site]}({stream})", _norm_kind(norms.get(step.site.name))
            continue
        read = variables.get(reads.get(step.entry, step.entry), offered)
        what = step.exit.kind + f", heads of {step.head_size}" * bool(step.head_size)
        term = f"{names[step.entry]}({read})"
        if step.ends_in_norm:
            term, what = f"{names[step.exit]}({term})", f"{what}, then {_norm_kind(norms.get(step.exit.name))}"
        elif names[step.exit] != names[step.entry]:
            term = f"{names[step.exit]}(... {term})"
        yield f"x = {'skip * ' * block.learned_skip}x + {'scale * ' * step.scaled}{term}", what
        last_sublayer = step
        if offered != "x":  # the order of the steps does not say whether the next one shares this norm
            offered = "x" if block.lacks_norm else "?"


def _norms_read(adapter: Adapter, structure: Structure) -> dict[Site, Site]:
    """The norm whose output each sublayer takes, which in a parallel block only a pass can show."""
    pairs = [(each.entry, norm.site) for block in structure.blocks for each in block.sublayers for norm in block.norms]
    with suppress(Exception):  # the order of the steps is then all that there is
        x, memory = sample(adapter, 1, adapter.longest(3))
        seen = adapter.fresh().observe(x, {site for pair in pairs for site in pair}, memory=memory)
        # Two new norms give equal outputs, so each sublayer is matched with its own first.
        own = [pair for block in structure.blocks for pair in zip(block.sublayers, block.norms, strict=False)]
        pairs += [(sublayer.entry, norm.site) for sublayer, norm in own]
        return {entry: norm for entry, norm in pairs if seen[entry].input.equal(seen[norm].output)}
    return {}


def _sites(block: Block) -> list[Site]:
    return [norm.site for norm in block.norms] + [site for each in block.sublayers for site in (each.entry, each.exit)]


def _short_names(block: Block) -> dict[Site, str]:
    shared = os.path.commonprefix([site.name for site in _sites(block)])  # noqa: RUF071  # cut just below
    prefix = re.sub(r"[^./]*$", "", shared)
    return {site: site.name.removeprefix(prefix) or site.kind for site in _sites(block)}


def _generic_names(block: Block) -> dict[Site, str]:
    names = dict.fromkeys(_sites(block), "norm")
    for each in block.sublayers:
        names |= dict.fromkeys(_computing(each), each.exit.kind.replace("-", "_"))
    return names


def _computing(sublayer: Sublayer) -> list[Site]:
    return [sublayer.entry] if sublayer.ends_in_norm else [sublayer.entry, sublayer.exit]


def _norm_kind(norm: NormSite | None) -> str:
    if norm is None:
        return "Norm of an unknown kind"
    parts = [
        "LayerNorm" if norm.centres else "RMSNorm",
        "epsilon not declared" if norm.eps is None else f"epsilon {norm.eps:.6g}",
        *["no gain"] * (not norm.has_gain),
        *[f"{norm.gain_offset:g} + gain"] * bool(norm.gain_offset),
        *["bias" if norm.has_bias else "no bias"] * (norm.has_bias != norm.centres),
    ]
    return ", ".join(parts)


def _other_norms(structure: Structure) -> tuple[tuple[str, str], ...]:
    shown = {site.name for block in structure.blocks for site in _sites(block)}
    names: dict[str, list[str]] = {}
    for norm in structure.norms:
        if norm.site.name not in shown:
            inside = ", inside a sublayer" * (not norm.on_stream and norm.site.layer is not None)
            names.setdefault(_norm_kind(norm) + inside, []).append(norm.site.name)
    return tuple((kind, some_of(each)) for kind, each in names.items())


def _remarks(block: Block) -> list[str]:
    return [remark for flag, remark in _REMARKS.items() if getattr(block, flag)]


def _remarks_on_whole(structure: Structure, adapter: Adapter) -> Iterator[str]:
    if not structure.blocks and not adapter.traits.kernel:
        yield "No blocks were found."
    if idle := [*structure.idle_norms, *(name for block in structure.blocks for name in block.idle_norms)]:
        yield f"Norms that are never applied: {some_of(idle)}."
    if structure.idle_blocks:
        yield f"Blocks that are never run: {some_of([site.name for site in structure.idle_blocks])}."


def some_of(names: list[str]) -> str:
    return ", ".join(names[:2]) + f" and {len(names) - 2} more" * (len(names) > 2)
