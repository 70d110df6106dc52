"""What `identify` found out about one decoder, and its text."""

import json
from dataclasses import dataclass, field
from itertools import groupby
from textwrap import fill
from typing import Any, Literal

from rich.text import Text

from .terminal import with_rows
from .wording import printable

SpecSource = Literal["declared", "fitted", "partial"]


@dataclass(frozen=True)
class BlockGroup:
    """The blocks that have one layout."""

    layers: tuple[int, ...]
    example: str  # the first of them, whose modules' names the steps use
    steps: tuple[tuple[str, str], ...]  # each equation, and what its module is
    remarks: tuple[str, ...]
    layout: tuple[str, ...]  # the same without names, so that two decoders can be compared

    @property
    def label(self) -> str:
        runs = [[layer for _, layer in run] for _, run in groupby(enumerate(self.layers), lambda at: at[1] - at[0])]
        ranges = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        return f"layer{'s' * (len(self.layers) > 1)} {ranges}"


@dataclass(frozen=True)
class Anatomy:
    blocks: tuple[BlockGroup, ...] = ()
    other_norms: tuple[tuple[str, str], ...] = ()  # outside the blocks' equations: what kind, and which
    remarks: tuple[str, ...] = ()


@dataclass(frozen=True)
class FoundSpec:
    source: SpecSource
    fields: dict[str, Any]  # the known ones; None where the decoder has no such thing
    unsettled: dict[str, Any] = field(default_factory=dict)  # with the best guess at each
    usual: frozenset[str] = frozenset()  # those of `fields` that are at their defaults
    notes: tuple[str, ...] = ()

    @property
    def toml(self) -> str:
        """For `--spec`. TOML has no null, and a field that is left out is absent or is read from the decoder."""
        lines = [f"{name} = {toml_value(value)}" for name, value in self.fields.items() if value is not None]
        lines += [f"# {name} = {toml_value(guess)}  # not settled" for name, guess in self.unsettled.items()]
        return "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class Identity:
    name: str
    facts: dict[str, str]  # how it is called, by label
    notes: tuple[str, ...]
    anatomy: Anatomy
    spec: FoundSpec | None  # a kernel has none

    def render(self) -> Text:
        parts = [section(self.name, [*self.facts.items(), *(("note", note) for note in self.notes)])]
        parts.append(section("Structure", self._structure_rows()))
        if self.spec:
            title = "No spec was found" if self.spec.source == "partial" else f"Spec, {self.spec.source}"
            comments = [fill(note, 100, initial_indent="# ", subsequent_indent="# ") for note in self.spec.notes]
            body = printable("\n".join([*comments, self.spec.toml]).rstrip())
            parts.append(Text.assemble((f"# {title}\n", "bold"), body))
        return Text("\n\n").join(part for part in parts if part)

    def _structure_rows(self) -> list[tuple[str, str]]:
        rows = []
        for group in self.anatomy.blocks:
            width = min(60, max((len(equation) for equation, _ in group.steps), default=0))
            steps = [f"  {equation:<{width}}   {what}" for equation, what in group.steps]
            example = f", as in {group.example}" * bool(group.example)
            rows.append(("blocks", "\n".join([group.label + example, *steps, *group.remarks])))
        rows += [("other norms", f"{kind}: {names}") for kind, names in self.anatomy.other_norms]
        return rows + [("note", remark) for remark in self.anatomy.remarks]

    def __str__(self) -> str:
        return self.render().plain


def section(title: str, rows: list[tuple[str, str]]) -> Text:
    """Empty if there are no rows."""
    return with_rows(Text.assemble((printable(title), "bold")), [*rows]) if rows else Text()


def toml_value(value: object) -> str:
    return json.dumps(value)  # the same, for a spec's numbers, truths and words
