"""`hf:NAME_OR_FOLDER` and `hf-tiny:NAME_OR_FOLDER`."""

import copy
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import transformers
from packaging.version import Version

from decodercheck.reference.spec import MAX_LAYERS

from ..errors import AdapterError
from .hub import disable_hub_side_effects, remove_hub_kernels
from .load_info import LOAD_INFO, LoadInfo
from .tiny import build_tiny, import_model_class

_TASKS = ("Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText")
_MAX_CONFIG_BYTES = 2**24
_LAYERS = re.compile("(n|num)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers")


def load_pretrained(name: str, dtype: torch.dtype | None, trust_remote_code: bool | None = None) -> Any:
    """Load the model, in float32 by default. The checkpoint's code runs only if `trust_remote_code` is True."""
    name, dtype = _place(name), dtype or torch.float32
    keyword = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"
    with disable_hub_side_effects(), _loading(name):
        config, load_info = _load_config(name, trust_remote_code)
        auto_class = _whole_class(config, load_info.trust_remote_code) or transformers.AutoModelForCausalLM
        options = {keyword: dtype, "trust_remote_code": load_info.trust_remote_code, "output_loading_info": True}
        if Version(transformers.__version__).major >= 5:
            options["use_kernels"] = False  # by default, 5.27 replaces layers with Hub kernels
        with _restore_registry(auto_class):
            _require_room(name, auto_class, config, dtype, load_info.trust_remote_code)
            model, loaded = auto_class.from_pretrained(name, config=config, **options)
    LOAD_INFO[model] = load_info
    if missing := sorted(loaded["missing_keys"]):
        raise AdapterError(
            f"{name} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}, so they "
            "would be random. Give a complete checkpoint, or load it yourself and give file.py:factory."
        )
    return model


def load_tiny(name: str, dtype: torch.dtype | None, trust_remote_code: bool | None = None) -> Any:
    """A small model with random weights, from a checkpoint's config alone or from a model type's default one."""
    name = _place(name)
    with disable_hub_side_effects():
        with _loading(name):
            if name in transformers.CONFIG_MAPPING and not Path(name).exists():
                config, load_info = transformers.AutoConfig.for_model(name), LoadInfo()
            else:
                config, load_info = _load_config(name, trust_remote_code)
        auto_class = _whole_class(config, load_info.trust_remote_code)
        with _restore_registry(auto_class or transformers.AutoModelForCausalLM):
            model = build_tiny(config, dtype, auto_class=auto_class, trust_remote_code=load_info.trust_remote_code)
    LOAD_INFO[model] = load_info
    return model


def _load_config(name: str, trust_remote_code: bool | None) -> tuple[Any, LoadInfo]:
    """Its fields are read first, since some configs build a list with an entry for each layer."""
    file = Path(name, "config.json")
    if file.is_file() and file.stat().st_size > _MAX_CONFIG_BYTES:
        raise AdapterError(f"{file} is over {_MAX_CONFIG_BYTES // 2**20} MiB. Give the config that was saved.")
    fields = transformers.PretrainedConfig.get_config_dict(name)[0]
    _require_few_layers(name, fields)
    notes = [] if trust_remote_code else _check_custom_classes(name, fields, trust_remote_code)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=bool(trust_remote_code))
    fields, removed = remove_hub_kernels(fields)
    if removed:
        config = type(config).from_dict(fields | {"model_type": config.model_type}, name_or_path=name)
        notes.append(
            f"Checked on torch's operators, without the kernels that its config selects: {', '.join(removed)}."
        )
    return config, LoadInfo(bool(trust_remote_code), tuple(notes))


def _check_custom_classes(name: str, fields: dict[str, Any], trust_remote_code: bool | None) -> list[str]:
    """Return a note on the `auto_map` classes that are not run. Raise unless the user asked for the stock ones."""
    auto_map = fields.get("auto_map") or {}
    keys = ["AutoConfig", "AutoModelForCausalLM"]
    if auto_map and "AutoConfig" not in auto_map:
        stock_config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        keys = [(_whole_class(stock_config, True) or transformers.AutoModelForCausalLM).__name__]
    if not (classes := ", ".join(str(auto_map[key]) for key in keys if key in auto_map)):
        return []
    has_stock_class = fields.get("model_type") in transformers.CONFIG_MAPPING
    if trust_remote_code is False and has_stock_class:
        return [f"Checked as transformers' stock {fields['model_type']}, not as its auto_map's {classes}."]
    alternative = ", or ,trust_remote_code=false to check transformers' stock class" if has_stock_class else ""
    raise AdapterError(
        f"The auto_map in the config of {name} selects the checkpoint's own code: {classes}. "
        f"Append ,trust_remote_code=true to the target to run and check that code{alternative}."
    )


def _restore_registry(auto_class: Any) -> AbstractContextManager[Any]:
    """transformers may register a checkpoint's class for its config type, and later loads would then get it."""
    return mock.patch.dict(auto_class._model_mapping._extra_content)


def _require_few_layers(name: str, fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, dict):
            _require_few_layers(name, value)
        elif _LAYERS.fullmatch(key) and isinstance(value, int) and value > MAX_LAYERS:
            raise AdapterError(f"In the config of {name}, {key} is {value:,}, past the limit of {MAX_LAYERS:,}.")


def _require_room(name: str, auto_class: Any, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> None:
    """Before any download. transformers also fills in whatever the config names and the checkpoint lacks."""
    if getattr(config, "quantization_config", None):
        return
    try:
        import_model_class(auto_class, config, trust_remote_code)
        with torch.device("meta"):
            count = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code).num_parameters()
    except Exception:  # loading it will say why
        return
    size, memory = count * dtype.itemsize, psutil.virtual_memory().total + psutil.swap_memory().total
    if size > memory:
        raise AdapterError(
            f"By its config, the weights of {name} take {size / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:,.0f}. Give a narrower --dtype, or hf-tiny:{name}."
        )


def _place(name: str) -> str:
    if not name.startswith((".", "/", "~")):
        return name
    if not (path := Path(name).expanduser()).exists():
        raise AdapterError(f"There is no folder {path}. Give the one that holds config.json.")
    return str(path)


def _cause(error: Exception) -> str:
    first, *more = str(error).strip().splitlines() or [type(error).__name__]
    if isinstance(error, KeyError):
        return f"{first[:400]} is not known"
    if "ignore_mismatched_sizes" in first:
        return "the sizes in its config are not those of its weights."
    if isinstance(error.__context__, JSONDecodeError | UnicodeDecodeError):  # transformers drops the place
        return f"{first} {error.__context__}"
    return " ".join([first, *(line.strip() for line in more[: first.endswith(":")])])[:400]


def _whole_class(config: Any, trust_remote_code: bool) -> Any:
    """For an encoder-decoder, the class that loads all of it."""
    kinds = (getattr(transformers, f"AutoModelFor{task}") for task in _TASKS if config.is_encoder_decoder)
    auto_map = (getattr(config, "auto_map", None) or {}) if trust_remote_code else {}
    return next((kind for kind in kinds if kind.__name__ in auto_map or type(config) in kind._model_mapping), None)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except AdapterError:
        raise
    except Exception as error:
        cause = _cause(error)
        raise AdapterError(
            f"Cannot load {name!r} as a causal language model or an encoder-decoder: {cause}\n"
            "Check the name or folder, or load it yourself and give file.py:factory."
        ) from error
