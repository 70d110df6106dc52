"""From `impl.cu`, `.cpp`, `.c` or `.so` to an adapter."""

import os
import subprocess
from pathlib import Path

import torch

from ..errors import AdapterError, Misbehaviour, NativeError
from ..settings import require_file
from .adapter import NativeAdapter
from .building import build, find_program, tool
from .engine import Engine
from .process import Launcher, Process
from .settings import read_target

_DRIVER_SECONDS = 120


def open_native(
    target: str, dtype: torch.dtype | None, device: torch.device | None, *, sanitize: bool, timeout: float | None
) -> NativeAdapter:
    path, settings = read_target(target)
    settings = settings.model_copy(update={"timeout": settings.timeout or timeout})
    require_file(path)
    is_built = path.suffix == ".so"
    binary = path.read_bytes() if is_built else b""
    is_cuda = path.suffix == ".cu" or b".nv_fatbin" in binary
    wants_cuda = is_cuda if device is None else device.type == "cuda"
    gpu = ((device and device.index) or 0) if wants_cuda else None
    architecture, no_gpu = _architecture(gpu) if gpu is not None else (None, None)
    library = path.absolute() if is_built else build(path, settings.flags, architecture=architecture, sanitize=sanitize)
    if no_gpu:
        compiles = "is CUDA code" if is_built else "compiles"
        raise AdapterError(f"{path.name} {compiles}, but there is no GPU to run it on: {no_gpu}.")
    if device is not None and device.type != "cuda" and (is_cuda or device.type != "cpu"):
        raise AdapterError(f"{path.name} decides where it runs, and that is not {device}. Leave out --device.")
    if sanitize and not is_cuda and b"__asan_init" not in library.read_bytes():
        remedy = "Build it with -fsanitize=address." if is_built else "Remove -fno-sanitize from its flags."
        raise AdapterError(f"{path.name} was built without AddressSanitizer. {remedy}")
    launcher, runtime = Launcher(), "a child process"
    if sanitize:
        launcher = _compute_sanitizer() if is_cuda else _address_sanitizer()
        runtime += f", under {'compute-sanitizer' if is_cuda else 'AddressSanitizer'}"
    runtime += f", on {architecture}" if architecture else ""
    try:
        adapter = _described(Engine(path.name, library, settings, launcher, gpu), dtype, runtime)
    except (NativeError, Misbehaviour) as error:
        raise AdapterError(f"{path.name} cannot be set up: {error}") from None
    except MemoryError:
        raise AdapterError(f"{path.name} cannot be set up: memory ran out.") from None
    if wants_cuda and not is_cuda and adapter.traits.device == "cpu":
        raise AdapterError(f"{path.name} decides where it runs, and that is not {device}. Leave out --device.")
    return adapter


def _described(engine: Engine, dtype: torch.dtype | None, runtime: str) -> NativeAdapter:
    engine.functions  # noqa: B018  # says what is missing
    info = engine.describe(dtype or torch.float32)
    if dtype not in (None, info.dtype):
        own = str(info.dtype).removeprefix("torch.")
        raise AdapterError(f"{engine.name} computes in {own}, whatever dc_create is asked for. Leave out --dtype.")
    adapter = NativeAdapter(engine, info, runtime)
    adapter.prove_loading()
    return adapter


def _architecture(gpu: int) -> tuple[str | None, str | None]:
    """Or why there is none. It is asked in a child, since a process that has started CUDA cannot fork."""
    process = Process(Launcher(), Path.cwd())
    try:
        return process.ask("looking for one", _DRIVER_SECONDS, "architecture", gpu), None
    except Misbehaviour as error:
        return None, str(error)
    finally:
        process.kill()


def _compute_sanitizer() -> Launcher:
    program = find_program("compute-sanitizer", "Install the CUDA toolkit, or leave out --sanitize.")
    return Launcher(
        (program, "--tool", "memcheck", "--show-backtrace", "device", "--print-limit", "1", "--report-api-errors", "no")
    )


def _address_sanitizer() -> Launcher:
    """Python was not built with it, so its runtime must be loaded first, and C++'s for its hook on exceptions."""
    compiler = tool(".c")
    asked = ([*compiler, f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    found = [subprocess.run(command, capture_output=True, text=True).stdout.strip() for command in asked]
    if not Path(found[0]).is_absolute():
        raise AdapterError(f"{compiler[0]} has no AddressSanitizer runtime. Install libasan, or leave out --sanitize.")
    options = f"detect_leaks=0:{os.environ.get('ASAN_OPTIONS', '')}"
    return Launcher(
        (), {"LD_PRELOAD": " ".join(each for each in found if Path(each).is_absolute()), "ASAN_OPTIONS": options}
    )
