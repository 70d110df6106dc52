"""How two identified decoders differ."""

from dataclasses import dataclass
from textwrap import fill

from rich.text import Text

from .identity import Identity, section, toml_value


@dataclass(frozen=True)
class Comparison:
    """`subject` is shown as A, and `against` as B."""

    subject: Identity
    against: Identity
    weights: tuple[str, ...]  # what comparing them showed
    weights_differ: bool

    @property
    def facts(self) -> dict[str, tuple[str, str]]:
        """Those that differ, in the calling convention, the limits and the like."""
        return _differing(self.subject.facts, self.against.facts)

    @property
    def structure(self) -> dict[str, tuple[str, str]]:
        """Modules' names do not count."""
        if not (self.subject.anatomy.blocks and self.against.anatomy.blocks):
            return {}
        return _differing(_outline(self.subject), _outline(self.against))

    @property
    def spec_fields(self) -> dict[str, tuple[object, object]]:
        """Those that are known of both, and differ."""
        a, b = (each.spec.fields if each.spec else {} for each in (self.subject, self.against))
        return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}

    @property
    def differs(self) -> bool:
        return bool(self.facts or self.structure or self.spec_fields or self.weights_differ)

    def render(self) -> Text:
        sides = {"A": self.subject, "B": self.against}
        unseen = [
            ("not compared", f"{side}: {' '.join(each.anatomy.remarks) or 'It has no blocks.'}")
            for side, each in sides.items()
            if not each.anatomy.blocks
        ]
        verdict = "They differ." if self.differs else "No difference was found."
        parts = [
            section("Comparing", [(side, each.name) for side, each in sides.items()]),
            section("Calling", _stacked(self.facts) or [("differences", "none")]),
            section("Structure", unseen or _stacked(self.structure) or [("differences", "none")]),
            section("Spec", self._spec_rows()),
            section("Weights", [("compared", "\n".join(self.weights))]),
            Text.assemble(
                (verdict, "bold"), " No outputs were compared: `decodercheck check A --against B` does that."
            ),
        ]
        return Text("\n\n").join(part for part in parts if part)

    def _spec_rows(self) -> list[tuple[str, str]]:
        a, b = self.subject.spec, self.against.spec
        if not (a and b):
            return []
        table = [("", f"A, {a.source}", f"B, {b.source}")]
        table += [(name, _shown(left), _shown(right)) for name, (left, right) in self.spec_fields.items()]
        lines = [f"{name:<22}{left:<20}{right}" for name, left, right in table]
        rows = [("differences", "\n".join(lines) if self.spec_fields else f"none (A {a.source}, B {b.source})")]
        for side, own, other in (("A", a, b), ("B", b, a)):
            telling = [*own.unsettled, *(name for name in other.fields if name not in other.usual)]
            if unknown := [name for name in dict.fromkeys(telling) if name not in own.fields]:
                rows.append(("not compared", fill(f"not known of {side}: {', '.join(unknown)}", 100)))
        if "fitted" in (a.source, b.source):
            rows.append(("note", "A fitted spec says what the code does, not what it should do."))
        return rows

    def __str__(self) -> str:
        return self.render().plain


def _outline(identity: Identity) -> dict[str, str]:
    groups = identity.anatomy.blocks
    return {
        "blocks": "\n".join("\n  ".join([group.label, *group.layout]) for group in groups),
        "other norms": "\n".join(sorted(kind for kind, _ in identity.anatomy.other_norms)) or "none",
    }


def _differing(a: dict[str, str], b: dict[str, str]) -> dict[str, tuple[str, str]]:
    return {label: (a.get(label, "-"), b.get(label, "-")) for label in a | b if a.get(label) != b.get(label)}


def _stacked(pairs: dict[str, tuple[str, str]]) -> list[tuple[str, str]]:
    return [
        (label, "\n".join(f"{side}  " + text.replace("\n", "\n   ") for side, text in zip("AB", pair, strict=True)))
        for label, pair in pairs.items()
    ]


def _shown(value: object) -> str:
    return "-" if value is None else toml_value(value)
