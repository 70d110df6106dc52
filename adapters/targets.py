"""From whatever the user names to an adapter."""

import importlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from decodercheck.reference import Decoder, load_spec

from .arrays import ArrayAdapter, takes_tokens
from .devices import usable
from .errors import AdapterError, Unsupported, describe
from .graph.settings import is_graph_target
from .hf.settings import SCHEMES, parse_settings
from .importing import beside, make_importable
from .kernels import Kernel, KernelAdapter
from .native.settings import is_native_target
from .protocol import Adapter
from .randomness import seeded_for_factories
from .reference import ReferenceAdapter, build_reference
from .settings import require_file
from .torch_module import ModuleAdapter
from .torch_module.execution import BACKENDS, uncompiled
from .torch_module.proving.inputs import OnlyWraps
from .torch_module.runner import OURS
from .torch_module.signature import only_child

_FORMS = "file.py:factory, package.module:factory, hf:NAME, hf-tiny:NAME, reference:PRESET, model.onnx or impl.cpp"


class Opened(str):
    """A TARGET that has been loaded already."""

    adapter: Adapter

    def __new__(cls, target: str, adapter: Adapter) -> "Opened":
        opened = super().__new__(cls, target)
        opened.adapter = adapter
        return opened


class _Request(NamedTuple):
    dtype: torch.dtype | None
    device: torch.device | None
    sdpa: str | None
    sanitize: bool
    timeout: float | None


def adapt(
    subject: object,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    *,
    sdpa: str | None = None,
    sanitize: bool = False,
    timeout: float | None = None,
    caller_passes_mask: bool = True,
) -> Adapter:
    """An adapter for a TARGET string, a factory, a module, a kernel, an onnxruntime session or an adapter."""
    if sdpa is not None and sdpa not in BACKENDS:
        raise AdapterError(f"There is no SDPA backend {sdpa!r}. Choose from {', '.join(BACKENDS)}.")
    with seeded_for_factories():
        adapter = _adapt(subject, _Request(dtype, device, sdpa, sanitize, timeout))
    if adapter.traits.needs_caller_mask and not caller_passes_mask:
        adapter = adapter.without_caller_mask()
    traits = adapter.traits
    if sanitize and not traits.is_native:
        raise AdapterError(f"{traits.name} is not native code, so there is nothing to sanitize. Leave out --sanitize.")
    if traits.is_export and dtype not in (None, traits.dtype):
        own = str(traits.dtype).removeprefix("torch.")
        raise AdapterError(f"{traits.name} is a {own} graph. Leave out --dtype, or export it in that one.")
    try:
        if not (traits.is_export or traits.is_native or traits.kernel):
            if dtype not in (None, traits.dtype):
                adapter = adapter.variant(dtype)
            if device is not None and str(device := usable(device)) != adapter.traits.device:
                adapter = adapter.on_device(device)
        return adapter.on_backend(sdpa) if sdpa and not traits.kernel else adapter
    except Unsupported as error:
        raise AdapterError(str(error)) from None


def require_onnx(*packages: str) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it once, as it is imported
    if missing := [name for name in ("onnx", "onnxruntime", *packages) if importlib.util.find_spec(name) is None]:
        raise AdapterError(
            f"ONNX graphs need {', '.join(missing)}. Install decodercheck's [onnx] extra, or [gpu] for CUDA."
        )


def _adapt(subject: object, request: _Request) -> Adapter:
    dtype, device = request.dtype, request.device
    if isinstance(subject, Opened):
        return subject.adapter
    if isinstance(subject, Adapter):
        return _complete(subject)
    for recognise in _registered():
        if (adapter := attempt(f"The adapter {recognise.__name__}", recognise, subject)) is not None:
            return _complete(adapter)
    if isinstance(subject, str | Path) and is_native_target(str(subject)):
        from .native.opening import open_native

        return open_native(str(subject), dtype, device, sanitize=request.sanitize, timeout=request.timeout)
    is_session = any(base.__name__ == "InferenceSession" for base in type(subject).__mro__)
    if is_session or (isinstance(subject, str | Path) and is_graph_target(str(subject))):
        require_onnx()
        from .graph.opening import open_graph

        return open_graph(subject, device)
    if isinstance(subject, str | Path):
        with loaded(str(subject), dtype) as named:
            if isinstance(named, nn.Module) and str(subject).startswith(("hf:", "hf-tiny:", "reference:")):
                OURS.update(named.modules())
            return _adapt(named, request)
    if isinstance(subject, Kernel):
        return KernelAdapter(subject, dtype or torch.float32, str(usable(device or torch.device("cpu"))), request.sdpa)
    if isinstance(subject, nn.Module) and uncompiled(subject) is not subject:
        adapter = _adapt(uncompiled(subject), request)
        return adapter.called_through(subject) if isinstance(adapter, ModuleAdapter) else ModuleAdapter(subject)
    if isinstance(subject, Decoder):
        return ReferenceAdapter(subject)
    if isinstance(subject, nn.Module):
        if any(map(_is_transformers, subject.modules() if type(subject).__module__.startswith("peft.") else [subject])):
            from .hf.opening import open_model

            return open_model(subject)
        try:
            return ModuleAdapter(subject)
        except OnlyWraps:
            if not (name := only_child(subject)):
                raise
        adapter = _adapt(subject.get_submodule(name), request)
        note = f"{type(subject).__name__} returns no logits, so only its {name} is checked."
        adapter.traits = replace(adapter.traits, notes=(note, *adapter.traits.notes))
        return adapter
    if callable(subject):
        name = getattr(subject, "__name__", type(subject).__name__)
        if _takes_heads(subject):
            raise AdapterError(f"{name} looks like a kernel. Give decodercheck.attention_kernel({name}) instead.")
        if takes_tokens(subject):
            return ArrayAdapter(subject, dtype)
        built = attempt(f"The factory {name}(), called with no arguments,", subject)
        is_factory = callable(built) and not (isinstance(built, nn.Module) or takes_tokens(built))
        if isinstance(built, str) or is_factory or built is None:
            raise AdapterError(
                f"{name}() returned {type(built).__name__}. Return a module, a function of tokens or an Adapter."
            )
        return _adapt(built, request)
    raise AdapterError(
        f"A {type(subject).__name__} is not a decoder. Give a torch.nn.Module, an InferenceSession, a kernel, "
        "a function of NumPy tokens, an Adapter, or a function that returns one."
    )


def _is_transformers(module: nn.Module) -> bool:
    return any(base.__module__ == "transformers.modeling_utils" for base in type(module).__mro__)


def _takes_heads(function: object) -> bool:
    return getattr(getattr(function, "__code__", None), "co_varnames", ())[:3] in (
        ("q", "k", "v"),
        ("query", "key", "value"),
    )


def _complete(adapter: Adapter) -> Adapter:
    kind = type(adapter)
    if kind is KernelAdapter:
        return adapter
    if kind.forward is Adapter.forward and kind.session is Adapter.session:
        raise AdapterError(f"{kind.__name__} cannot be called. Implement forward or session.")
    if not hasattr(adapter, "traits") or not (adapter.traits.vocab or adapter.traits.input_width):
        raise AdapterError(f"{kind.__name__} does not say what it takes. Set traits, with vocab or input_width.")
    return adapter


@cache
def _registered() -> list[Callable[[object], Adapter | None]]:
    points = sorted(entry_points(group="decodercheck.adapters"), key=lambda point: point.name)
    return [attempt(f"Loading the adapter {point.value}", point.load) for point in points]


@contextmanager
def loaded(target: str, dtype: torch.dtype | None) -> Iterator[object]:
    """What the target names. Call a factory while this is open, since it may import too."""
    source = target.rpartition(":")[0]
    is_file = source.endswith(".py") and Path(source).expanduser().is_file()
    with beside(Path(source).expanduser()) if is_file else nullcontext():
        yield _load(target, dtype)


def _load(target: str, dtype: torch.dtype | None) -> object:
    scheme, _, rest = target.partition(":")
    if scheme in SCHEMES:
        if importlib.util.find_spec("transformers") is None:
            raise AdapterError(f"{scheme}: targets need transformers. Install it, or decodercheck's [hf] extra.")
        from .hf.loading import load_pretrained, load_tiny

        name, trust_remote_code = parse_settings(rest)
        return (load_pretrained if scheme == "hf" else load_tiny)(name, dtype, trust_remote_code)
    if scheme == "reference":
        return build_reference(load_spec(rest))
    source, _, attribute = target.rpartition(":")
    if not source or not attribute.isidentifier():
        missing = "" if ":" in target or Path(target).exists() else "There is no such file, and "
        raise AdapterError(f"{missing}{target!r} is not a target that this release can check. Write {_FORMS}.")
    module = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import_module(source)
    if not hasattr(module, attribute):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise AdapterError(f"{source} has no {attribute!r}. Name one of: {', '.join(own) or 'it defines nothing'}.")
    return getattr(module, attribute)


def _import_file(path: Path) -> ModuleType:
    require_file(path)
    path = path.resolve()
    # Two files may share a stem, and neither may shadow an installed module.
    name = f"{path.stem}_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    attempt(f"Importing {path.name}", spec.loader.exec_module, module)
    return module


def _import_module(name: str) -> ModuleType:
    make_importable(Path.cwd())
    return attempt(f"Importing {name}", importlib.import_module, name)


def attempt(doing: str, function: Callable[..., Any], *args: object) -> Any:
    try:
        return function(*args)
    except AdapterError:
        raise
    except (Exception, SystemExit) as error:
        raise AdapterError(f"{doing} raised {describe(error)}. Fix that, then check again.") from error
