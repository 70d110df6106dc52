"""`hf-tiny:`: an architecture at a small size with random weights, from its config alone."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..errors import AdapterError, describe
from . import tiny_rules as rules
from .tiny_layers import with_few_layers
from .tiny_sizes import Scale

MOST_WEIGHTS = 50_000_000


def shrunk(config: Any) -> Any:
    """A new, small config with the same kinds of layer, attention, positions and experts."""
    try:
        return _shrunk(config, _token_ids(config))
    except Exception as error:
        raise AdapterError(f"Cannot shrink this {config.model_type} config: {_one_line(error)}") from error


def build_tiny(
    config: Any, dtype: torch.dtype | None = None, *, auto_class: Any = None, trust_remote_code: bool = False
) -> Any:
    """The shrunk model, in float32 unless told otherwise. The same config always gives the same weights."""
    small = shrunk(config)
    if trust_remote_code and hasattr(config, "auto_map"):
        small.auto_map, small.name_or_path = config.auto_map, config.name_or_path
    if auto_class is None:
        auto_class = transformers.AutoModelForCausalLM
        _make_causal(small)

    def build() -> Any:
        try:
            return auto_class.from_config(copy.deepcopy(small), trust_remote_code=trust_remote_code)
        except Exception as error:
            raise AdapterError(
                f"transformers cannot build a small {config.model_type}: {_one_line(error)}\n"
                "Build a small one yourself and give file.py:factory."
            ) from error

    with suppress(Exception):  # building the model reports the error
        import_model_class(auto_class, small, trust_remote_code)
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            _refuse_if_large(build(), config.model_type)
        torch.default_generator.manual_seed(0)
        with _empty_as_nan():
            model = build()
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data = weight.data.where(~weight.isnan(), 0.02 * torch.randn_like(weight))
    _cast(model, dtype or torch.float32)
    return model.eval()


def import_model_class(auto_class: Any, config: Any, trust_remote_code: bool) -> None:
    """Call this before building on the meta device, where module-level tensors would have no data."""
    if trust_remote_code and (reference := getattr(config, "auto_map", {}).get(auto_class.__name__)):
        get_class_from_dynamic_module(reference, config.name_or_path)
    else:
        auto_class._model_mapping[type(config)]


def _one_line(error: Exception) -> str:
    return " ".join(describe(error).split())


def _refuse_if_large(model: Any, name: str) -> None:
    sizes = {key: each.numel() for key, each in (*model.named_parameters(), *model.named_buffers())}
    if (total := sum(sizes.values())) > MOST_WEIGHTS:
        largest = max(sizes, key=sizes.__getitem__)
        raise AdapterError(
            f"Shrunk, this {name} still has {total:,} weights, {sizes[largest]:,} of them in {largest}: a size in its "
            "config was not recognised. Lower that size in a copy of config.json."
        )


@contextmanager
def _empty_as_nan() -> Iterator[None]:
    """In deterministic mode `torch.empty` gives NaN, so a weight that nothing initialises can be found."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` does, which leaves RoPE's frequencies and some named weights in float32."""
    kept = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        kept |= set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        stays = dtype.itemsize < 4 and any(part in name for part in (*kept, "inv_freq"))
        if tensor.is_floating_point() and not stays:
            tensor.data = tensor.data.to(dtype)


def _make_causal(config: Any) -> None:
    for each in (config, config.get_text_config(decoder=True)):
        for name, (open_values, causal) in rules.CAUSAL_FLAGS.items():
            if name in vars(each) and getattr(each, name) in open_values:
                setattr(each, name, False if causal is None and getattr(each, name) is True else causal)


def _is_config(value: Any) -> bool:
    return isinstance(value, transformers.PretrainedConfig)


def _token_ids(config: Any) -> dict[int, int]:
    """Large ids move to the top of the small vocabulary, in their order."""

    def ids(config: Any) -> Iterator[Any]:
        for name, value in vars(config).items():
            if _is_config(value):
                yield from ids(value)
            elif re.search(rules.TOKEN_IDS, name):
                yield from value if isinstance(value, list | tuple) else [value]

    large = sorted({each for each in ids(config) if type(each) is int and each >= rules.VOCAB // 2})
    return (
        {}
        if max(large, default=0) < rules.VOCAB
        else {each: new for new, each in enumerate(large, rules.VOCAB - len(large))}
    )


def _shrunk(config: Any, ids: Mapping[int, int], outer: Scale | None = None) -> Any:
    large = {name: value for name, value in vars(config).items() if not re.search(rules.DROPPED, name)}
    nested = {name: large.pop(name) for name in list(large) if _is_config(large[name])}
    large = copy.deepcopy(large)
    if overrides := config.to_dict().get("per_layer_config"):
        large["per_layer_config"] = overrides
    _complete(large)
    scale = Scale.of(large, ids, outer)
    few = with_few_layers(large)
    small = _restoring_equations(large, scale.fields(few))
    for layer, own in few.get("per_layer_config", {}).items():
        whole = _restoring_equations(large | own, scale.fields(few | own))
        differing = [name for name in whole if whole[name] != small.get(name) and name != "per_layer_config"]
        small["per_layer_config"][layer] = {name: whole[name] for name in differing}
    _restate_layouts(large, small)
    if "text_config" in nested:  # the other parts project into its width
        scale = Scale.of(vars(nested["text_config"]), ids, outer)
    parts = {name: _shrunk(each, ids, scale) for name, each in nested.items()}
    if parts:
        with suppress(TypeError, AttributeError):  # before version 5, some take their parts only as dicts
            return type(config)(**copy.deepcopy(small), **parts)
    return type(config)(**small, **{name: part.to_dict() for name, part in parts.items()})


def _complete(fields: dict[str, Any]) -> None:
    for name, default in rules.WHEN_UNSET.items():
        with suppress(AttributeError, TypeError):
            if fields.get(name) is None and (value := default(SimpleNamespace(**fields))):
                fields[name] = value
    kinds = fields.get("layer_types") or []
    if set(kinds) == {"linear_attention"} and "num_attention_heads" in fields:  # a hybrid that lists no attention
        kinds[-1] = "full_attention"
    if kinds and fields.get("rope_parameters") == {}:
        fields["rope_parameters"] = {kind: {"rope_type": "default", "rope_theta": 10_000.0} for kind in kinds}


def _restoring_equations(large: Mapping[str, Any], small: dict[str, Any]) -> dict[str, Any]:
    for name, equation in rules.EQUATIONS:
        with suppress(AttributeError, KeyError, TypeError, ZeroDivisionError):
            if large[name] == equation(SimpleNamespace(**large)):
                small[name] = equation(SimpleNamespace(**small))
    return small


def _restate_layouts(large: Mapping[str, Any], small: dict[str, Any]) -> None:
    """The fields that spell out another one in a form of their own."""
    if "attention_types" in large and "attention_layers" in large:
        small["attention_types"] = [[small["attention_layers"], 1]]
    if "axial_pos_shape" in large:
        width = small["hidden_size"]
        small |= {"axial_pos_shape": (16, rules.LENGTH // 16), "axial_pos_embds_dim": (16, width - 16)}
