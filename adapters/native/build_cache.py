"""Reuse of a built library, while every input of its build is unchanged.

The preprocessor (`-M`) and the linker (`--verbose`) name their inputs. A build with an input that neither names is
never reused, since a stale library would get another version's verdict.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

LINKER_TRACE_FLAGS = ("-Xlinker", "--verbose")
# GNU ld and gold also name each path that they tried in vain, where a new file would shadow a later one.
_LINKER_INPUT = re.compile(r"[Aa]ttempt to open (.+) (?:succeeded|failed)$|opened script file (.+)$", re.MULTILINE)
_RESPONSE_FILE = re.compile(r"(?:^|[\s,=])(?:@|-optf|--options-file)")
_ASSEMBLER_INCLUDE = re.compile(rb'\.inc(?:bin|lude\s+\\?")')
# These differ between shells or tests. Any other variable may be read by some part of the toolchain.
_SESSION_VARIABLES = re.compile(r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|PYTEST_\w+")
_MAX_HASHED_BYTES = 2**26


class BuildCache:
    """The cache entry of one command, in the current environment and with the current sources and headers."""

    def __init__(self, source: Path, command: Sequence[str], compiler_version: str, make_rules: str) -> None:
        self.directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "decodercheck")
        environment = {name: value for name, value in os.environ.items() if not _SESSION_VARIABLES.fullmatch(name)}
        arguments = [*command, *(value for name, value in environment.items() if re.search("FLAGS|LIBRARY_PATH", name))]
        prerequisites = _parse_make_rules(make_rules)
        # Specs files and plugins are named only by an argument, and GCC omits a search directory until it exists.
        words = [word for argument in arguments for word in (argument, *re.split(r"[\s,=:]+", argument))]
        self._compiler_inputs = _fingerprint_files([*prerequisites, *words])
        self._is_traceable = (
            str(source) in prerequisites  # not so if a flag such as -MF redirects the rules
            and not any(map(_RESPONSE_FILE.search, arguments))
            and not any(map(_has_untraced_content, prerequisites))
        )
        key = [command, compiler_version, environment, self._compiler_inputs]
        self._key = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
        self._manifest = self.directory / f"{self._key}.json"

    def find_library(self) -> Path | None:
        with suppress(OSError, ValueError):
            name, linker_inputs = json.loads(self._manifest.read_bytes())
            if (self.directory / name).is_file() and _fingerprint_files(linker_inputs) == linker_inputs:
                return self.directory / name
        return None

    def store_library(self, built: Path, linker_trace: str, start_time_ns: int) -> Path:
        """Move `built` from its temporary directory into the cache, under a name that no other content has."""
        library = self.directory / f"{self._key}-{hashlib.sha256(built.read_bytes()).hexdigest()[:16]}.so"
        built.replace(library)
        linker_inputs = _fingerprint_files(path or script for path, script in _LINKER_INPUT.findall(linker_trace))
        linked_files = list(filter(os.path.isfile, linker_inputs))
        if (
            self._is_traceable
            and linked_files  # lld and mold do not trace their search
            and not any(map(_has_untraced_content, linked_files))
            and all(Path(path).stat().st_ctime_ns <= start_time_ns for path in linked_files)
            and _fingerprint_files(self._compiler_inputs) == self._compiler_inputs
        ):
            manifest = built.with_suffix(".json")
            manifest.write_text(json.dumps([library.name, linker_inputs]))
            manifest.replace(self._manifest)
        return library


def _parse_make_rules(make_rules: str) -> list[str]:
    words = re.findall(r"(?:\\.|[^\s\\])+", make_rules)
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words if not word.endswith(":")]


def _fingerprint_files(paths: Iterable[str]) -> dict[str, str]:
    return {path: _fingerprint_file(path) for path in dict.fromkeys(paths)}


def _fingerprint_file(path: str) -> str:
    # os.path, since Path raises on text that is no path.
    if not os.path.isfile(path):  # noqa: PTH113
        return "directory" if os.path.isdir(path) else "missing"  # noqa: PTH112
    status = Path(path).stat()
    if status.st_size > _MAX_HASHED_BYTES:  # cuBLAS has hundreds of megabytes
        return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _has_untraced_content(path: str) -> bool:
    """No tool names the members of a thin archive, or the files that the assembler includes."""
    with suppress(OSError), Path(path).open("rb") as file:
        content = file.read(_MAX_HASHED_BYTES)
        return content.startswith(b"!<thin>") or bool(_ASSEMBLER_INCLUDE.search(content))
    return False
