"""What the names of a module's arguments and methods suggest about how to call it. Probes then prove it."""

import inspect
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from .convention import Convention
from .encoder import Encoder
from .masks import MaskForm

_stated = partial(MaskForm, stated=True)
PADDING_MASKS = (
    _stated("keep"),
    _stated("attention_mask", dtype=torch.long),
    *(_stated(f"{side}key_padding_mask", meaning="hide") for side in ("", "tgt_", "src_")),
)
_MEMORY_MASKS = (
    _stated("memory_keep"),
    _stated("encoder_attention_mask", dtype=torch.long),
    _stated("memory_key_padding_mask", meaning="hide"),
)
_POSITIONS = ("position_ids",)
_OFFSETS = ("start_pos", "offset", "pos_offset", "position_offset", "past_length", "past_len")
_SLOTS = ("input_pos", "cache_position")
_DOCUMENTS = ("documents", "document_ids", "doc_ids", "segment_ids")
CACHES = (
    *("cache", "past_key_values", "cache_params", "past_key_value", "kv_cache", "kv_caches", "caches"),
    *("past", "past_kv", "past_kvs", "layer_past", "state", "incremental_state"),
)
CACHE_FLAGS = ("use_cache", "use_kv_cache", "return_cache", "return_kv_cache", "use_kv", "kv_caching")
_CACHE_MAKER = re.compile("(new|make|init|create|empty|build|allocate)_(empty_|inference_)?(kv_?)?caches?")
_CACHE_RESET = re.compile("(reset|clear)_(kv_?)?caches?|(reset|clear)_kv")
_CACHE_SETUP = re.compile("(setup|set_up|set|init|initiali[sz]e|allocate|enable)_(kv_?)?caches?")
CACHE_LIKE = re.compile("^(?!.*(pos|len|size|mask|use|return|include|reset|clear|detach)).*(cache|past|kv)")
MEMORY_LIKE = re.compile(
    "^(?!.*(mask|pad|len|pos|cache|kv|keep))(memory|mem|context|ctx|xa|(e|enc|encoder|encoded|encoding|cross)(_.*)?"
    "|.*_(enc|encoder|encoded|memory|context))$"
)
_SOURCE_LIKE = re.compile("^(?!.*(mask|pad|len))(src|source|enc|encoder)(_|$)")
_TARGET_LIKE = re.compile("^(?!.*(mask|pad|len))(tgt|trg|tar|targets?|dec|decoder|y)(_|$)")
_SOURCE_IDS = "_in|src|source|ids|tok"
LABELS = re.compile("(lm_)?(labels?|targets?|tgts?|ys?)(_(ids|idx|tokens|seq))?")
TRAINING_FLAGS = ("training", "train", "is_training")
_TOKENS = ("idx", "input_ids", "tokens", "x")
PLACE_LIKE = re.compile("^(?!.*(emb|enc|bias|mask|max|freq|rope))(.*_)?(pos|positions?|start|offset|step)(_|$)")
SOURCE_MASK = re.compile("(^|_)(src|source|e|enc|encoder|mem|memory|cross|context|ctx)(_|$)")
# Switches that must stand so for the output to be that of an evaluation, at every position.
_SWITCHES = {"return_logits": True, "return_loss": False, **dict.fromkeys(TRAINING_FLAGS, False)}

Parameters = Mapping[str, inspect.Parameter]


def read(module: nn.Module) -> Convention:
    """The plainest reading: the first argument is the input, and only names that state their part count."""
    parameters = parameters_of(module, "forward")
    return _by_name(module, parameters, next(iter(parameters), ""))


def readings(module: nn.Module) -> Iterator[Convention]:
    """Likeliest first. Masks that are required, and whose names state no form, are left at None."""
    method = "decode" if not has_forward(module) and hasattr(module, "decode") else "forward"
    parameters = parameters_of(module, method)
    for convention in _with_inputs(module, parameters):
        convention = replace(convention, method=method)
        unknown = [name for name in parameters if name in convention.required - convention.known]
        for parts in product(*(_parts_for(name, parameters, convention) for name in unknown)):
            found = {key: name for key, name in zip(parts, unknown, strict=True) if key != "fixed"}
            fixed = {name: None for name in unknown if name not in found.values()} | {**convention.fixed}
            changes: dict[str, Any] = {**found, "fixed": fixed}
            yield replace(convention, **changes, aligns_padding=convention.aligns_padding or "positions" in found)


def has_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def _with_inputs(module: nn.Module, parameters: Parameters) -> Iterator[Convention]:
    """Which argument is the decoder's input, and which its memory or its encoder's input."""
    first, *others = list(parameters) or [""]
    targets = [name for name in others if _TARGET_LIKE.search(name)]
    if "mask" in first:
        first = _first(_TOKENS, others) or first
    plain = _by_name(module, parameters, first)
    whole = []
    for target in targets[:1]:
        convention = _by_name(module, parameters, target, memory=first)
        whole = [replace(convention, encoder=Encoder()), replace(convention, encoder=Encoder(width=1))]
        if MEMORY_LIKE.search(first):  # encoder_input may be a source, and encoder_output is not
            whole = [convention, *whole] if not re.search(_SOURCE_IDS, first) else [*whole, convention]
    if whole and (_SOURCE_LIKE.search(first) or MEMORY_LIKE.search(first)):
        yield from (*whole, plain)
        return
    yield from (plain, *whole * (not plain.required.isdisjoint(targets)))
    if not plain.memory:
        parameters = {**parameters, **_passed_on(module)}
        for name in filter(MEMORY_LIKE.search, list(parameters)[1:]):
            yield _by_name(module, parameters, first, memory=name)


def _parts_for(name: str, parameters: Parameters, convention: Convention) -> list[str]:
    """What a required argument may be, as fields of a convention. `fixed` leaves it at None."""
    if "mask" in name:
        return ["fixed"]
    if PLACE_LIKE.search(name):
        return [*places_for(parameters[name]), "fixed"]
    if re.fullmatch("(.*_)?(lengths|lens)", name):
        return ["fixed", "lengths"]
    if re.search("label|target|^y$", name):
        return ["fixed", "labels"]
    return ["fixed", "source_ids"] if convention.memory else ["memory", "fixed"]


def places_for(parameter: inspect.Parameter) -> list[str]:
    """The ways in which an argument may tell the tokens' positions, as fields of a convention."""
    is_number = type(parameter.default) is int or re.search(r"\bint\b", str(parameter.annotation))
    if is_number or re.search("start|offset|step|index|cur", parameter.name):
        return ["offset", "slots", "positions"]
    return ["positions", "slots", "offset"]


def _by_name(module: nn.Module, parameters: Parameters, main: str, memory: str | None = None) -> Convention:
    others = [each for name, each in parameters.items() if name != main]
    names = [each.name for each in others]
    required = frozenset(each.name for each in others if each.default is each.empty)
    objects = [
        each.name
        for each in others
        if (each.default is None or each.name in required) and each.name not in _SLOTS + _OFFSETS
    ]
    flags = [parameter.name for parameter in others if parameter.default is False and CACHE_LIKE.search(parameter.name)]
    outputs_first = sorted(required, key=lambda name: (bool(re.search(_SOURCE_IDS, name)), name))
    memory = memory or _first(["memory"], names) or _matching(MEMORY_LIKE.search, outputs_first)
    masks = [form for form in PADDING_MASKS if form.name in names and not (memory and SOURCE_MASK.search(form.name))]
    methods = _methods(module)
    cache = _first(CACHES, [name for name in names if name not in flags]) or _matching(CACHE_LIKE.search, objects)
    return Convention(
        main=None if main == next(iter(parameters), "") else main,
        mask=next(iter(masks), None),
        mask_spans_cache="keep" not in names,
        positions=_first(_POSITIONS, names),
        aligns_padding=_first(_POSITIONS, names) is not None,
        memory=memory,
        memory_mask=next((form for form in _MEMORY_MASKS if memory and form.name in names), None),
        documents=_first(_DOCUMENTS, names),
        cache=cache,
        cache_flag=_first(CACHE_FLAGS, names) or next(iter(flags), None),
        cache_maker=_matching(_CACHE_MAKER.fullmatch, methods) if cache else None,
        cache_reset=_matching(_CACHE_RESET.fullmatch, methods[::-1]),
        setup=None if cache else _matching(_CACHE_SETUP.fullmatch, methods),
        offset=_first(_OFFSETS, names),
        slots=_first(_SLOTS, names),
        fixed={
            each.name: _SWITCHES[each.name]
            for each in others
            if _SWITCHES.get(each.name, each.default) is not each.default
        },
        required=required,
        counters=tuple(each.name for each in others if type(each.default) is int and each.default == 0),
        optional=tuple(name for name in names if name not in required),
    )


def unchecked(convention: Convention) -> list[str]:
    """Arguments that look as if they mattered, and that no law uses."""
    has_square = convention.square and convention.square_for != "nothing"
    return convention.not_passed(f"{MEMORY_LIKE.pattern}|^mems$" + "|mask" * (not has_square))


def find_labels_argument(convention: Convention) -> str | None:
    """The argument that takes the tokens to predict."""
    unused = [name for name, value in convention.fixed.items() if value is None] + convention.not_passed("")
    names = sorted(filter(LABELS.fullmatch, unused), key=len)
    return convention.labels or next(iter(names), None)


def _methods(module: nn.Module) -> list[str]:
    """Those of a cache, which a wrapper may pass on."""
    held = (*dir(type(module)), *vars(module), *dir(type(_wrapped(module))))
    names = [name for name in held if "cache" in name or "kv" in name]
    return [name for name in names if callable(getattr(module, name, None))]


def only_child(module: nn.Module) -> str | None:
    """The one that holds all the weights."""
    count = len(list(module.parameters()))
    return next((name for name, each in module.named_children() if len(list(each.parameters())) == count), None)


def _wrapped(module: nn.Module) -> nn.Module:
    """The module inside any that name no arguments of their own, and pass them all on."""
    kinds = [each.kind for each in inspect.signature(module.forward).parameters.values()]
    passes_on = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    return _wrapped(module.get_submodule(name)) if passes_on and (name := only_child(module)) else module


def _passed_on(module: nn.Module) -> Parameters:
    """What its children take for a source, where its own `**kwargs` may reach them."""
    if not any(each.kind == each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values()):
        return {}
    return {
        name: parameter.replace(default=None)
        for child in module.children()
        for name, parameter in list(parameters_of(child, "forward").items())[1:]
        if MEMORY_LIKE.search(name) or re.fullmatch(f"{SOURCE_MASK.pattern}mask", name)
    }


def parameters_of(module: nn.Module, method: str) -> dict[str, inspect.Parameter]:
    """The named arguments, looking through wrappers that pass `**kwargs` on."""
    module = _wrapped(module) if method == "forward" else module
    versions = [getattr(module, method)]
    versions += [vars(base)[method].__get__(module) for base in type(module).__mro__[:-1] if method in vars(base)]
    named: dict[str, inspect.Parameter] = {}
    for version in versions:
        parameters = inspect.signature(version).parameters.values()
        own = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        inherited = [p.replace(default=None) for p in own[1:]]
        named |= {p.name: p for p in (inherited if named else own) if p.name not in named}
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            break
        # Such as kwargs.get("start_pos").
        words = getattr(getattr(inspect.unwrap(version), "__code__", None), "co_consts", ())
        for name in (name for name in (*_OFFSETS, "input_pos") if name in words):
            named.setdefault(name, inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
    return named


def _first(candidates: Iterable[str], present: Container[str]) -> str | None:
    return next((name for name in candidates if name in present), None)


def _matching(test: Callable[[str], object], names: Iterable[str]) -> str | None:
    return next(filter(test, names), None)
