"""Which targets may be loaded on the word of a file, since a counterexample can come from anyone."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from .adapters.graph.settings import is_graph_target
from .adapters.native.settings import is_native_target
from .adapters.settings import split_target

_OWN_TARGETS = ("decodercheck.demo:correct", "decodercheck.demo:faulty")
_OUTSIDE = "is code from outside the working directory"
# Any other setting may name a compiler plugin, a library to load or a file to write.
_INERT_SETTINGS = ("batch", "length", "timeout", "optimisation", "share_buffer", "padding", "allow_coupling", "names")


def get_refusal_reason(target: str) -> str | None:
    """Why loading `target` could run code that is not the user's own, or None if it could not."""
    if target in _OWN_TARGETS:
        return None
    path, settings = split_target(target)
    keys = [setting.partition("=")[0].strip() for setting in settings]
    if key := next((key for key in keys if key.partition(".")[0] not in _INERT_SETTINGS), None):
        return f"has the setting {key}"
    if is_native_target(target):
        return None if _is_project_path(path) else _OUTSIDE
    if is_graph_target(target) or target.startswith(("hf:", "hf-tiny:", "reference:")):
        return None
    source = target.rpartition(":")[0]
    paths = [source] if source.endswith(".py") else _find_module_paths(source)
    return None if all(map(_is_project_path, paths)) else _OUTSIDE


def _is_project_path(path: str | None) -> bool:
    """A virtual environment may be inside the working directory, and its packages are not the project's."""
    if path is None:
        return False
    resolved, root = Path(path).expanduser().resolve(), Path.cwd().resolve()
    prefix = Path(sys.base_prefix).resolve()
    if not resolved.is_relative_to(root) or (resolved.is_relative_to(prefix) and not root.is_relative_to(prefix)):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(resolved.relative_to(root).parts)


def _find_module_paths(name: str) -> list[str | None]:
    """Where importing `name` would find its top-level package, without importing it. None is a built-in module."""
    package = name.partition(".")[0]
    if not package.isidentifier():
        return []
    if package in sys.modules:
        module = sys.modules[package]
        return list(getattr(module, "__path__", ())) or [getattr(module, "__file__", None)]
    paths: list[str | None] = []
    for spec in filter(None, (PathFinder.find_spec(package, [str(Path.cwd())]), find_spec(package))):
        paths += spec.submodule_search_locations or []
        if not spec.submodule_search_locations:
            paths.append(spec.origin if spec.has_location else None)
    return paths
