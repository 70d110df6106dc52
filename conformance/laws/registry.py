"""Defining laws, and finding them: ours, and those that other packages register."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from ..adapters.errors import describe
from ..cases import Plan
from ..claims import Claim
from ..errors import DecoderCheckError
from ..options import Options
from ..trial import Trial

Claims = Callable[[Trial], Iterable[Claim]]
_MODULES = (
    *("shape", "causal", "residual", "norm", "cache", "sampling", "generation", "padding", "batch", "position"),
    *("cross", "state", "runtime", "kernel", "parity", "port", "grad", "loss"),
)


@dataclass(frozen=True)
class Law:
    name: str
    statement: str
    plan: Plan
    claims: Claims


def law(name: str, plan: Plan = Plan()) -> Callable[[Claims], Law]:  # noqa: B008
    """`name` is `family.name`."""

    def define(claims: Claims) -> Law:
        if not claims.__doc__ or not all(part.isidentifier() for part in name.partition(".")[::2]):
            raise DecoderCheckError(f"The law {name!r} needs a name like family.name, and a docstring that states it.")
        return Law(name, claims.__doc__.strip().partition("\n")[0], plan, claims)

    return define


@cache
def all_laws() -> dict[str, Law]:
    sources: list[object] = [import_module(f".{name}", __package__) for name in _MODULES]
    for point in sorted(entry_points(group="decodercheck.laws"), key=lambda point: point.name):
        try:
            sources.append(point.load())
        except Exception as error:
            raise DecoderCheckError(
                f"Loading the laws in {point.value} raised {describe(error)}. Fix or remove it."
            ) from error
    laws: dict[str, Law] = {}
    for source in sources:
        for each in [source] if isinstance(source, Law) else vars(source).values():
            if isinstance(each, Law) and laws.setdefault(each.name, each) is not each:
                raise DecoderCheckError(f"Two laws are named {each.name}. Rename the one that was added.")
    families = list(dict.fromkeys(name.partition(".")[0] for name in laws))
    return dict(sorted(laws.items(), key=lambda item: families.index(item[0].partition(".")[0])))


def matches(name: str, globs: Iterable[str]) -> bool:
    """A family's name matches all its laws."""
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in globs)


def select(options: Options) -> list[Law]:
    """A glob that matches nothing is an error, or a typing slip would pass with nothing checked."""
    laws = all_laws()
    for glob in (*options.laws, *options.require, *options.xfail):
        if not any(matches(name, [glob]) for name in laws):
            raise DecoderCheckError(f"No law matches {glob!r}. `decodercheck laws` lists them.")
    return [each for name, each in laws.items() if not options.laws or matches(name, [*options.laws, *options.require])]
