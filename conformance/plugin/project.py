"""Locating the pyproject.toml that has `[tool.decodercheck]`."""

import os
import re
from pathlib import Path

import pytest

_TABLE = re.compile(rb"tool\W+decodercheck")
_PACKAGE_TABLE = re.compile(rb"^\s*\[(project|build-system|tool\.poetry)\]", re.MULTILINE)


def find_project_file(config: pytest.Config) -> Path | None:
    """Search upward from the test paths, then from the rootdir, which any ini file can move."""
    test_paths = [os.path.normpath(config.invocation_params.dir / arg.partition("::")[0]) for arg in config.args]
    common_path = Path(os.path.commonpath(test_paths or [str(config.invocation_params.dir)]))
    return _search_parents(common_path) or _search_parents(config.rootpath)


def _search_parents(start: Path) -> Path | None:
    """The search ends at the root of a package or repository: a table above it belongs to another project."""
    for directory in filter(os.path.isdir, (start, *start.parents)):
        path = directory / "pyproject.toml"
        content = path.read_bytes() if path.is_file() else b""
        if _TABLE.search(content):
            return path
        if _PACKAGE_TABLE.search(content) or (directory / "setup.py").exists() or (directory / ".git").exists():
            break
    return None
