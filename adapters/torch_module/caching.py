"""Making, setting up and emptying caches through a module's own methods and classes."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from ..errors import without_logging
from ..protocol import Traits
from .convention import Convention, room
from .probes import CONFIG_NAMES, stated_number
from .signature import parameters_of

if TYPE_CHECKING:
    from .runner import ModuleRunner

Builder = Callable[[int, Traits], Any]
_HAS_RUN = "_decodercheck_has_run"  # in the private copy of the module's state
_LENGTH = "^(?!.*(rope|encoder)).*(len|seq|context|ctx|capacity|tokens|block_size|max_size|cache_size)"
_HEADS = (
    *("n_kv_head", "n_kv_heads", "num_kv_heads", "num_key_value_heads", "n_kv_groups", "kv_heads"),
    *("n_head", "n_heads", "num_heads", "num_attention_heads", "heads"),
)
_HEAD_SIZES = ("head_dim", "head_size", "d_head", "d_k")


def empty(module: nn.Module, convention: Convention, batch: int, traits: Traits) -> Any:
    """Empties any cache that is held inside, and returns the one to pass in. The module must be running."""
    if convention.cache_reset:
        # Before its first call, a module may have nothing to reset.
        with nullcontext() if _HAS_RUN in vars(module) else suppress(Exception):
            getattr(module, convention.cache_reset)()
        vars(module)[_HAS_RUN] = True
    if convention.setup:  # again too, since a reset may have freed it
        with without_logging():  # libraries warn when they are set up twice
            call_for(module, getattr(module, convention.setup), batch, traits, room(traits))
    if convention.build_cache:
        return convention.build_cache(batch, traits)
    if convention.cache_maker:
        return call_for(module, getattr(module, convention.cache_maker), batch, traits)
    return copy.deepcopy(convention.empty_cache)


def reuse_cache(adapter: "ModuleRunner", used: Any, new: Any) -> Any:
    """The cache for a second session: `used` after its own `reset()`, if it has one and is of the type of `new`."""
    # The reset() of transformers' dynamic caches zeroes the entries and keeps the length.
    if not callable(getattr(used, "reset", None)) or type(used).__module__.startswith("transformers."):
        return new
    parameters = inspect.signature(used.reset).parameters.values()
    if any(parameter.default is parameter.empty for parameter in parameters):
        return new
    try:
        with adapter.running():
            used.reset()
    except NotImplementedError:
        return new
    except Exception as error:
        raise adapter.classify_error(error, "the cache's reset()", "Let it run after a step.") from error
    return used if type(used) is type(new) else new


def starts(module: nn.Module, convention: Convention, layers: int) -> Iterator[dict[str, Any]]:
    """What a cache that is passed in may start as, as fields of a convention."""
    if convention.cache_maker:
        yield {}
    empties: list[Any] = [None, {}, [None] * layers, [{} for _ in range(layers)], [], [(None, None)] * layers]
    for each in empties:
        yield {"empty_cache": each, "cache_maker": None}
    parameter = parameters_of(module, convention.method).get(convention.cache or "")
    for kind in _cache_classes(module, str(parameter and parameter.annotation)):
        whole = partial(call_for, module, kind)
        yield from ({"build_cache": each} for each in (whole, partial(_for_each_layer, whole)))


def _cache_classes(module: nn.Module, annotation: str) -> list[type]:
    """Those in the argument's annotation, and those that the decoder's files call a cache."""
    own = {type(each).__module__ for each in module.modules()}
    packages = {name.rpartition(".")[0] for name in own if not name.startswith("torch.")} - {""}
    # Only files that are imported already, since importing runs them.
    files = [file for name, file in list(sys.modules.items()) if name in own or name.rpartition(".")[0] in packages]
    held = {
        name: each
        for file in files
        for name, each in vars(file).items()
        if inspect.isclass(each) and each.__module__.partition(".")[0] not in ("torch", "typing", "builtins")
    }
    names = [*re.findall(r"\w+", annotation), *(name for name in held if "cache" in name.lower())]
    return list(dict.fromkeys(held[name] for name in names if name in held))


def _for_each_layer(build: Builder, batch: int, traits: Traits) -> list[Any]:
    return [build(batch, traits) for _ in range(traits.layers)]


def call_for(module: nn.Module, maker: Callable[..., Any], batch: int, traits: Traits, length: int = 0) -> Any:
    """Call a method or class with the sizes that the names of its arguments ask for."""
    return maker(**_build_keywords(module, maker, batch, traits, length))


def find_unknown_arguments(module: nn.Module, maker: Callable[..., Any], traits: Traits) -> list[str]:
    """The arguments for which `call_for` has no value."""
    return [name for name, value in _build_keywords(module, maker, 1, traits, 0).items() if value is None]


def _build_keywords(
    module: nn.Module, maker: Callable[..., Any], batch: int, traits: Traits, length: int
) -> dict[str, Any]:
    usual = {"batch|^(bs?z?|B)$": batch, "dtype": traits.dtype, "device": traits.device, "layer": traits.layers}
    usual[_LENGTH] = length or traits.limits.length or room(traits)
    keywords = {}
    for name, parameter in inspect.signature(maker).parameters.items():
        values = [value for pattern, value in usual.items() if re.search(pattern, name)]
        if not values and (parameter.default is parameter.empty or name in CONFIG_NAMES):
            values = [_held_by(module, name)]
        if values and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            keywords[name] = values[0]
    return keywords


def _held_by(module: nn.Module, name: str) -> Any:
    if name in CONFIG_NAMES:
        return next(filter(None, (getattr(module, each, None) for each in CONFIG_NAMES)), None)
    names = next((group for group in (_HEADS, _HEAD_SIZES) if name in group), (name,))
    sizes = (stated_number(each, (key,), least=1) for key in names for each in module.modules())
    return next(filter(None, sizes), None)
