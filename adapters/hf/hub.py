"""Loading a checkpoint without side effects: no conversion pull request and no kernel from the Hub."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest import mock

import transformers
from huggingface_hub.utils.tqdm import progress_bar_states
from transformers import modeling_utils
from transformers.integrations import hub_kernels

_IMPLEMENTATION_KEY = re.compile("_?(attn|experts)_implementation(_internal)?")
# A repository id, or flash attention, which transformers replaces with a Hub kernel.
_HUB_ATTENTION = re.compile("/|flash")
_BUILTIN_EXPERTS = ("auto", "eager", "batched_mm", "grouped_mm")
# These `quant_method` values run on Hub kernels unless `dequantize` is set.
_DEQUANTIZED_METHODS = ("fp8", "gguf", "metal", "mxfp4", "mxfp8")


@contextmanager
def disable_hub_side_effects() -> Iterator[None]:
    """Disable safetensors conversion, kernel downloads and progress bars, and restore each on exit."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="true"))
        # transformers reads that variable only since 4.57.
        stack.enter_context(mock.patch.object(modeling_utils, "auto_conversion", lambda *args, **kwargs: None))
        # Some architectures request a kernel on import or construction, whatever their config says.
        for module, name in ((hub_kernels, "get_kernel_hub"), (sys.modules.get("kernels"), "get_kernel")):
            if hasattr(module, name):
                stack.enter_context(mock.patch.object(module, name, _refuse_kernel))
        stack.enter_context(mock.patch.dict(progress_bar_states))  # transformers' switch overwrites these
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
        transformers.logging.disable_progress_bar()
        yield


def _refuse_kernel(repo_id: str, *args: object, **kwargs: object) -> NoReturn:
    # On this error type, an architecture that has a torch implementation falls back to it.
    raise FileNotFoundError(f"it requests the Hub kernel {repo_id}, and decodercheck loads none.")


def remove_hub_kernels(fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the config `fields` without those that select a Hub kernel, and each removed one as `key=value`."""
    kept, removed = {}, []
    for key, value in fields.items():
        if _selects_hub_kernel(key, value):
            removed.append(f"{key}={value}")
        elif key == "quantization_config" and isinstance(value, dict) and _needs_dequantization(value):
            kept[key] = value | {"dequantize": True}
            removed.append(f"{key}.quant_method={value['quant_method']}")
        elif isinstance(value, dict):
            kept[key], nested = remove_hub_kernels(value)
            removed += [f"{key}.{setting}" for setting in nested]
        else:
            kept[key] = value
    return kept, removed


def _selects_hub_kernel(key: str, value: Any) -> bool:
    if not (match := _IMPLEMENTATION_KEY.fullmatch(key)):
        return False
    values = value.values() if isinstance(value, dict) else [value]  # a dict has an entry for each sub-config
    names = [name for name in values if isinstance(name, str)]
    if match[1] == "attn":
        return any(map(_HUB_ATTENTION.search, names))
    return any(name not in _BUILTIN_EXPERTS for name in names)


def _needs_dequantization(quantization: Mapping[str, Any]) -> bool:
    return quantization.get("quant_method") in _DEQUANTIZED_METHODS and not quantization.get("dequantize")
