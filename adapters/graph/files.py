"""What an export's folder holds: its graphs, and the configs that say how they are deployed."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import AdapterError
from .runtime import SESSION_NUMBERS, provider_named, select_provider
from .settings import GraphSettings, Optimisation

_PAIRS = (("prefill.onnx", "decode.onnx"), ("decoder_model.onnx", "decoder_with_past_model.onnx"))
_USUAL = ("model.onnx", "decoder_model_merged.onnx", "prefill.onnx", "decoder_model.onnx")
_GENAI = "genai_config.json"
_GENAI_CACHE_ROLE = re.compile("(past|present)(?:_(.+))?_names")
# A captured graph replays fixed addresses, and every case has its own.
_CAPTURES_GRAPH = re.compile("(cuda|hip)_graph|graph_?capture", re.IGNORECASE)
# A check opens many rewritten graphs, which must not overwrite or reuse the deployment's compiled files.
_WRITES_FILES = re.compile(
    r"ep\.context_|share_ep_contexts|ep_context_|optimized_model|_to_file|state_file|dump|profiling_file|"
    "(engine|timing|tactic)_cache|cache_?(dir|path)",
    re.IGNORECASE,
)
_GENAI_LEVELS: dict[str, Optimisation] = {
    "ORT_DISABLE_ALL": "none",
    "ORT_ENABLE_BASIC": "basic",
    "ORT_ENABLE_EXTENDED": "extended",
    "ORT_ENABLE_ALL": "all",
}


def graph_files(path: Path) -> list[Path]:
    """One file, or a prefill and its decoding step."""
    if path.is_dir():
        path = _main_file(path)
    if not path.is_file():
        raise AdapterError(f"There is no such file: {path}. Check the path; it starts from {Path.cwd()}.")
    pairs = [[path.with_name(name) for name in pair] for pair in _PAIRS if path.name in pair]
    return next((pair for pair in pairs if all(each.is_file() for each in pair)), [path])


def _main_file(folder: Path) -> Path:
    if deployment := Deployment.beside(folder, None):
        return folder / deployment.filename
    found = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    usual = [path for name in _USUAL for path in found if path.name == name]
    if usual or len(found) == 1:
        return (usual or found)[0]
    if found:
        raise AdapterError(f"{folder} holds several graphs. Name one of: {', '.join(path.name for path in found)}.")
    hint = f" For a transformers model, write hf:{folder}." if (folder / "config.json").is_file() else ""
    raise AdapterError(f"The folder {folder} holds no .onnx file.{hint}")


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise AdapterError(f"Cannot read {path} as a JSON object: {error}. Correct it, or move it away.") from None


def _filter_options(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in options.items() if not (_CAPTURES_GRAPH.search(key) or _WRITES_FILES.search(key))
    }


def _translate_genai_role(role: str) -> str:
    """From a key of `inputs` or `outputs` to a standard name: `past_conv_names` becomes `past.*.conv`."""
    match = _GENAI_CACHE_ROLE.fullmatch(role)
    return ".".join(filter(None, (match[1], "*", match[2]))) if match else role


@dataclass(frozen=True)
class Deployment:
    """What genai_config.json says."""

    filename: str
    settings: GraphSettings
    length: int | None
    head_size: int | None
    windows: tuple[int | None, ...]

    @classmethod
    def beside(cls, folder: Path, filename: str | None) -> "Deployment | None":
        config = read_json(folder / _GENAI)
        try:
            found = None if config is None else cls._of(config)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise AdapterError(
                f"{folder / _GENAI} is not laid out as onnxruntime-genai writes it ({type(error).__name__}: {error})."
            ) from None
        return found if found and filename in (None, found.filename) else None

    @classmethod
    def _of(cls, config: dict[str, Any]) -> "Deployment":
        decoder = config["model"]["decoder"]
        session = decoder.get("session_options", {})
        provider, options = next(
            (each for entry in session.get("provider_options", []) for each in entry.items()), (None, {})
        )
        entries = session | session.get("config_entries", {})
        names = decoder.get("inputs", {}) | decoder.get("outputs", {})
        settings = GraphSettings(
            provider=provider and provider_named(provider),
            provider_options=_filter_options(options),
            session_options=_filter_options(
                {key: value for key, value in entries.items() if key in SESSION_NUMBERS or "." in key}
            ),
            optimisation=_GENAI_LEVELS.get(session.get("graph_optimization_level")),
            share_buffer=config.get("search", {}).get("past_present_share_buffer"),
            names={name.replace("%d", "*"): _translate_genai_role(role) for role, name in names.items()},
        )
        length, head_size = (
            int(size) if size else None for size in (config["model"].get("context_length"), decoder.get("head_size"))
        )
        sliding, layers = decoder.get("sliding_window", {}), range(decoder.get("num_hidden_layers", 0))
        windows = tuple(int(sliding["window_size"]) if each in sliding.get("layers", ()) else None for each in layers)
        return cls(str(decoder["filename"]), settings, length, head_size, windows)

    def under(self, given: GraphSettings, device: torch.device | None) -> GraphSettings:
        """The user's settings win, and options that were meant for another provider go."""
        own = self.settings
        provider = select_provider(given.provider or own.provider, device)
        if provider != select_provider(own.provider, None):
            own = own.model_copy(update={"provider": provider, "provider_options": {}})
        merged = {
            key: getattr(own, key) | value if isinstance(value, dict) else value
            for key, value in given.model_dump(exclude_unset=True).items()
        }
        return own.model_copy(update=merged)
