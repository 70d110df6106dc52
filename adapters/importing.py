"""Importing a user's file with its own neighbours, even when another checkout's are loaded under the same names."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_MARKS_A_PROJECT = (".git", "pyproject.toml", "setup.py")
_INSTALLED = {"site-packages", "dist-packages"}


def make_importable(*folders: Path) -> None:
    """The last comes first. They stay, since the model may import as it runs."""
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.insert(0, folder)


@contextmanager
def beside(file: Path) -> Iterator[None]:
    """Without this, `old/model.py` and `new/model.py` would share one `layers.py`, and be found equal."""
    folders = _folders_of(file.resolve())
    make_importable(Path.cwd(), *reversed(folders))
    clashes = {name for name in list(sys.modules) if "." not in name and _is_anothers(name, folders)}

    def loaded() -> list[str]:
        return [name for name in sys.modules if name.partition(".")[0] in clashes]

    others = {name: sys.modules.pop(name) for name in loaded()}
    sys.path[:0] = map(str, folders)
    try:
        yield
    finally:
        for folder in map(str, folders):
            if folder in sys.path:
                sys.path.remove(folder)
        for name in loaded():
            del sys.modules[name]
        sys.modules.update(others)


def _folders_of(file: Path) -> list[Path]:
    """Its own, the one that holds its package, and its project's."""
    above_package = next((each for each in file.parents if not (each / "__init__.py").exists()), file.parent)
    project = next((each for each in file.parents if any((each / mark).exists() for mark in _MARKS_A_PROJECT)), None)
    return list(dict.fromkeys([file.parent, above_package, project or file.parent]))


def _is_anothers(name: str, folders: list[Path]) -> bool:
    """Installed packages are never swapped, nor is a package for a folder that only has its name."""
    own, used = PathFinder.find_spec(name, list(map(str, folders))), getattr(sys.modules.get(name), "__spec__", None)
    if not (own and used) or used.has_location > own.has_location or name in ("__main__", __name__.partition(".")[0]):
        return False
    if (place := _place(used)) is None or place == _place(own):
        return False
    return _INSTALLED.isdisjoint(place.parts) and not place.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def _place(spec: ModuleSpec) -> Path | None:
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return next((Path(place).resolve() for place in places if place), None)
