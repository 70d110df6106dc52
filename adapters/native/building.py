"""From a source file to a shared library, built once for each content."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from ..errors import AdapterError
from .build_cache import LINKER_TRACE_FLAGS, BuildCache

INCLUDE = Path(__file__).parent
_COMPILERS = {".c": ("CC", "cc"), ".cpp": ("CXX", "c++"), ".cc": ("CXX", "c++"), ".cu": ("CUDACXX", "nvcc")}
# Hidden, or a function called `step` or `encode` would be replaced by the C library's.
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden")
_NAMES_ARCHITECTURE = re.compile("-arch|-gencode|--gpu-architecture|--generate-code")
_GOLD_TRACE = re.compile(r"ld\.gold: [A-Z]")  # its errors and warnings are in lower case
_SHOWN_LINES = 40


def tool(suffix: str) -> list[str]:
    variable, usual = _COMPILERS[suffix]
    command = shlex.split(os.environ.get(variable, "")) or [usual]
    return [find_program(command[0], f"Install it, or set {variable}."), *command[1:]]


def find_program(name: str, remedy: str) -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if found := shutil.which(name) or shutil.which(name, path=toolkit):
        return found
    raise AdapterError(f"{name} is needed, and is not on the PATH. {remedy}")


def build(source: Path, flags: Sequence[str], *, architecture: str | None = None, sanitize: bool = False) -> Path:
    suffix = source.suffix
    if suffix == ".cu":
        ours = ["-O3", "-lineinfo", "-Xcompiler", ",".join(_HOST_FLAGS)]
        ours += [f"-arch={architecture}"] if architecture and not any(map(_NAMES_ARCHITECTURE.match, flags)) else []
    else:
        ours = ["-O2", "-g", *_HOST_FLAGS, *["-fsanitize=address"] * sanitize]
    compiler = tool(suffix)
    command = [*compiler, *ours, f"-I{INCLUDE}", str(source.absolute()), *flags]
    version, make_rules = _run(source, [*compiler, "--version"]).stdout, _run(source, [*command, "-M"]).stdout
    cache = BuildCache(source.absolute(), command, version, make_rules)
    if library := cache.find_library():
        return library
    try:
        cache.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache.directory) as build_directory:
            built, start_time_ns = Path(build_directory, "built.so"), time.time_ns()
            result = _run(source, [*command, "-shared", "-lm", *LINKER_TRACE_FLAGS, "-o", str(built)])
            return cache.store_library(built, f"{result.stdout}\n{result.stderr}", start_time_ns)
    except OSError as error:
        raise AdapterError(
            f"Cannot build in {cache.directory}: {error.strerror}. Set XDG_CACHE_HOME to another directory."
        ) from None


def _run(source: Path, command: list[str]) -> "subprocess.CompletedProcess[str]":
    with subprocess.Popen(
        command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True, errors="replace", start_new_session=True
    ) as compiler:
        try:
            output, errors = compiler.communicate()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(compiler.pid, signal.SIGTERM)  # the work is done by its children, which would go on
            raise
    if compiler.returncode:
        lines = [line for line in (errors or output).strip().splitlines() if not _GOLD_TRACE.search(line)]
        start = max(0, next((index for index, line in enumerate(lines) if "error" in line), 0) - 3)
        message = "\n".join(line[:300] for line in lines[start : start + _SHOWN_LINES])
        raise AdapterError(f"{source.name} does not compile. {Path(command[0]).name} says:\n{message}")
    return subprocess.CompletedProcess(command, 0, output, errors)
