"""The plugin's command-line options.

Each is declared as `--decodercheck[-NAME]`. A project may have its own `--decoder[-NAME]`, so that spelling is declared
only after the initial conftest files have loaded, and only if it was passed and is still unknown.
"""

import os
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytest

from ..outputs import KINDS

# Suffix of the option: (field of `Settings`, or report kind; metavar, or None for a flag; help; argparse attributes).
_REPEATABLE = {"action": "append"}
_OPTIONS: dict[str, tuple[str, str | None, str, dict[str, Any]]] = {
    "": ("targets", "TARGET", "Run the laws on this decoder. Repeatable.", _REPEATABLE),
    "-against": ("against", "TARGET", "A decoder that it should equal. Repeatable.", _REPEATABLE),
    "-dtype": ("dtypes", "DTYPE", "Check in this dtype. Repeatable.", _REPEATABLE),
    "-law": ("laws", "GLOB", "Run only these laws. Repeatable.", _REPEATABLE),
    "-require": ("require", "GLOB", "Fail if these laws are skipped. Repeatable.", _REPEATABLE),
    "-spec": ("spec", "FILE|PRESET", "The architecture that it should have.", {}),
    "-device": ("device", "DEVICE", "A torch device.", {}),
    "-sdpa": ("sdpa", "BACKEND", "PyTorch's attention backend: math, flash, efficient or cudnn.", {}),
    "-sanitize": ("sanitize", None, "Run native code under its sanitizer.", {}),
    "-profile": ("profile", "PROFILE", "quick, default or thorough.", {}),
    "-seed": ("seed", "N", "The same seed gives the same cases.", {"type": int}),
    "-timeout": ("timeout", "SECONDS", "The longest that one call may take.", {"type": float}),
    "-caller-passes-mask": ("caller_passes_mask", None, "Every caller passes the causal mask.", {}),
    "-baseline": ("baseline", "FILE", "An earlier JSON report. Fail only on what is worse.", {}),
    "-bench": ("bench", None, "Time them, and fail on a slowdown.", {}),
    **{f"-{kind}": (kind, "FILE", f"Write a report as {kind}.", {}) for kind in KINDS},
}
_PREFIX, _SHORT_PREFIX = "--decodercheck", "--decoder"


def add_options(parser: pytest.Parser) -> None:
    for suffix, (_, _, description, _) in _OPTIONS.items():
        _add_option(parser, _PREFIX, suffix, f"Or {_SHORT_PREFIX}{suffix}. {description}")


def add_short_options(parser: pytest.Parser, args: list[str]) -> None:
    for suffix in _find_undeclared_suffixes(parser, args):
        _add_option(parser, _SHORT_PREFIX, suffix, f"Same as {_PREFIX}{suffix}.")


def parse_test_paths(parser: pytest.Parser, args: list[str]) -> list[str]:
    """Return the positional `args`, without the values of short options, which pytest would take for test paths."""
    names = {_SHORT_PREFIX + suffix for suffix in _find_undeclared_suffixes(parser, args) if _OPTIONS[suffix][1]}
    dropped_indices = set()
    for index, (name, value) in enumerate(pairwise(args)):
        # A project's own flag may precede an option, or the test path whose conftest file declares the flag.
        if name in names and not value.startswith("-") and not _is_python_path(value):
            dropped_indices |= {index, index + 1}
    return parser.parse_known_args([arg for index, arg in enumerate(args) if index not in dropped_indices]).file_or_dir


def get_option(config: pytest.Config, field: str) -> Any:
    """Return the command line's value for `field`, or None."""
    return config.getoption(f"decodercheck_{field}", None)


def has_setting_options(config: pytest.Config) -> bool:
    return any(get_option(config, field) for field, *_ in _OPTIONS.values() if field not in KINDS)


def _add_option(parser: pytest.Parser, prefix: str, suffix: str, description: str) -> None:
    field, metavar, _, attributes = _OPTIONS[suffix]
    attributes = attributes | ({"metavar": metavar} if metavar else {"action": "store_true"})
    group = parser.getgroup("decodercheck", "checking Transformer decoders")
    group.addoption(prefix + suffix, dest=f"decodercheck_{field}", default=None, help=description, **attributes)


def _find_undeclared_suffixes(parser: pytest.Parser, args: list[str]) -> list[str]:
    unknown_names = {arg.partition("=")[0] for arg in parser.parse_known_and_unknown_args(args)[1]}
    return [suffix for suffix in _OPTIONS if _SHORT_PREFIX + suffix in unknown_names]


def _is_python_path(arg: str) -> bool:
    path = arg.partition("::")[0]
    return path.endswith(".py") or (os.path.isdir(path) and any(Path(path).glob("*.py")))  # noqa: PTH112  # Path raises on text that is no path
