"""What the names of a module's methods and their arguments suggest about cached decoding outside `forward`."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ..protocol import Traits
from .convention import Convention, room
from .signature import CACHE_FLAGS, CACHE_LIKE, CACHES, LABELS, MEMORY_LIKE, PADDING_MASKS, PLACE_LIKE
from .step_methods import PositionForm, StepMethod, TokenForm

_VERB = "(decode|decoding|forward|infer|inference|incremental|cached|recurrent|stream)"
_SINGLE = "((one|single|next)(_step|_token)?|step|token)"
STEP_NAME = re.compile(
    f"{_VERB}_{_SINGLE}|(step|single|incremental|cached)_{_VERB}|{_VERB}_(with_(kv_)?cache|cached|incremental|decode)"
)
_AMBIGUOUS_NAMES = ("step", "decode")  # of an optimizer's step, a tokenizer, or the decoder of an encoder-decoder
_PREFILL_NAME = re.compile("([a-z]+_)?prefill(_[a-z]+)?")
_STORE = "(empty_|initial_|inference_|decode_|decoding_)?((kv_?)?caches?|kv|states?)"
_MAKER_NAME = re.compile(f"(new|make|init|initial|create|empty|build|allocate|alloc|get|setup|start)_{_STORE}")
_SETUP_NAME = re.compile(f"(setup|set_up|set|init|initiali[sz]e|allocate|alloc|enable)_{_STORE}")
_RESET_NAME = re.compile(f"(reset|clear)(_{_STORE})?|(start|begin|reset)_(decode|decoding|generation|sequence|stream)")
_STATE = re.compile("(.*_)?(states?|carry|mems|history)")
_RECURRENT_STATE = ("h", "hidden", "mem", "memory", "memories", "context", "ctx")  # with no cross-attention
_CAPACITY = re.compile("max_(seq_|cache_|total_)?(len|length|tokens|size)|capacity")
_POSITION = re.compile("[tin]|index|timestep|time|(.*_)?(len|length|seqlens?)|n_past|(cache|step|time)_(idx|index)")
TOKEN_ARGUMENT = re.compile("(.*_)?(tok|tokens?|ids?|idx|input|inputs|prompt)(_.*)?|[xy](_.*)?|tgt|trg")
_ONE_TOKEN = re.compile("(.*_)?(tok|token|id)|.*_t|(last|next)_.*")
_NOT_A_STEP = re.compile("generat|sampl|search|loss|train|reorder|rewind")


def list_methods(module: nn.Module | type) -> list[str]:
    names = dict.fromkeys([*dir(module if isinstance(module, type) else type(module)), *vars(module)])
    public = [name for name in names if not name.startswith("_") and not hasattr(nn.Module, name)]
    return [name for name in public if isinstance(inspect.getattr_static(module, name), FunctionType | MethodType)]


def read_method(owner: nn.Module | type, name: str, convention: Convention, traits: Traits) -> StepMethod | None:
    """`owner` is the module, or the class of its session objects. None if no argument is left for the tokens."""
    session_type = owner if isinstance(owner, type) else None
    parameters = list(inspect.signature(getattr(owner, name)).parameters.values())[1 if session_type else 0 :]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    fixed: dict[str, Any] = {key: True for key in named if key in CACHE_FLAGS or key == "return_logits"}
    fixed |= {key: True for key in named if re.fullmatch("return_(kv|state|past)s?", key)}
    fixed |= {key: room(traits) for key in named if _CAPACITY.fullmatch(key) and named[key].default is named[key].empty}
    free = [key for key in named if key not in fixed and not isinstance(named[key].default, bool)]
    positions = [key for key in free if (PLACE_LIKE.search(key) or _POSITION.fullmatch(key)) and "max" not in key]
    # `t` may be the token.
    position = next((key for key in positions if key != free[0] or any(map(TOKEN_ARGUMENT.fullmatch, free))), None)
    caches = [key for key in free if key != position and _is_cache(key, is_first=key == free[0], traits=traits)]
    mask = next((form for form in PADDING_MASKS if form.name in free), None)
    if mask and convention.mask and mask.name == convention.mask.name:
        mask = convention.mask
    memory = next(filter(MEMORY_LIKE.search, free), None) if traits.memory_width else None
    rest = [key for key in free if key not in (position, *caches, memory, mask and mask.name)]
    if not rest:
        return None
    tokens = next(filter(TOKEN_ARGUMENT.fullmatch, rest), rest[0])
    required = frozenset(key for key, parameter in named.items() if parameter.default is parameter.empty)
    unused = tuple(key for key in rest if key != tokens)
    fixed |= {key: None for key in unused if key in required and "mask" in key}
    counters = tuple(key for key in unused if type(named[key].default) is int and named[key].default == 0)
    return StepMethod(
        name, tokens, tuple(caches), position, mask, memory, fixed, required, unused, counters, session_type
    )


def _is_cache(name: str, *, is_first: bool, traits: Traits) -> bool:
    if name in ("hidden_states", *_RECURRENT_STATE):
        return not (is_first or traits.memory_width)
    return bool(name in CACHES or CACHE_LIKE.search(name) or _STATE.fullmatch(name))


def find_step_methods(module: nn.Module, convention: Convention, traits: Traits) -> Iterator[tuple[StepMethod, bool]]:
    """Each method that may be a step, and whether its name declares that it is one."""
    names = list_methods(module)
    has_companion = any(pattern.fullmatch(name) for name in names for pattern in (_PREFILL_NAME, _RESET_NAME))
    for name in names:
        if name == convention.method or _PREFILL_NAME.fullmatch(name):
            continue
        if not (method := read_method(module, name, convention, traits)):
            continue
        takes_tokens = TOKEN_ARGUMENT.fullmatch(method.tokens)
        if not method.caches and any(map(LABELS.fullmatch, method.unused)):
            continue  # a training step
        if STEP_NAME.fullmatch(name):
            yield method, bool(method.caches or method.position or takes_tokens)
        elif name in _AMBIGUOUS_NAMES:
            if method.caches or (takes_tokens and (method.position or has_companion or takes_one_token(method))):
                yield method, bool(method.caches or method.position or any(map(_PREFILL_NAME.fullmatch, names)))
        elif method.caches and takes_tokens and not _NOT_A_STEP.search(name):
            yield method, False


def find_prefill(module: nn.Module | type, convention: Convention, traits: Traits) -> StepMethod | None:
    names = filter(_PREFILL_NAME.fullmatch, list_methods(module))
    return next(filter(None, (read_method(module, name, convention, traits) for name in names)), None)


def read_holder(module: nn.Module, step: StepMethod) -> Convention:
    """The methods that make, set up and reset the cache of `step`."""

    def find_name(pattern: re.Pattern[str]) -> str | None:
        return max(filter(pattern.fullmatch, list_methods(module)), key=len, default=None)

    if step.session_factory:
        return Convention(method=step.name, cache_maker=step.session_factory)
    if step.caches:
        return Convention(method=step.name, cache=step.caches[0], cache_maker=find_name(_MAKER_NAME))
    reset, setup = find_name(_RESET_NAME), find_name(_SETUP_NAME)
    if reset and inspect.signature(getattr(module, reset)).parameters:  # it takes sizes, as a setup does
        reset, setup = None, setup or reset
    return Convention(method=step.name, cache_reset=reset, setup=setup)


def takes_one_token(method: StepMethod) -> bool:
    return bool(_ONE_TOKEN.fullmatch(method.tokens))


def promises_chunks(method: StepMethod) -> bool:
    """A name such as `forward_with_cache` promises several tokens a call, as `forward` does. `decode_step` does not."""
    is_forward = "forward" in method.name and not re.search(f"{_SINGLE}|decode", method.name)
    return is_forward and not takes_one_token(method) and not any("mask" in name for name in method.unused)


def list_forms(method: StepMethod, convention: Convention, *, is_prefill: bool = False) -> list[StepMethod]:
    """`method` with each form of its tokens and its position, likeliest first."""
    usual: dict[str, TokenForm] = {"time first": "[length, batch]", "unbatched": "[length]"}
    token_forms: list[TokenForm] = [usual.get(convention.axes, "[batch, length]")]
    token_forms += [] if is_prefill else ["[batch]", "an int"]
    position_forms: list[PositionForm] = ["an int", "[length]", "[batch, length]", "[batch]", "a scalar tensor"]
    if method.position == "position_ids":
        position_forms.sort(key=lambda form: form != "[batch, length]")
    if re.search("len", method.position or "") and not re.search("past|cache", method.position or ""):
        position_forms.append("the total length")
    return [
        replace(method, token_form=token_form, position_form=position_form)
        for token_form in token_forms
        for position_form in (position_forms if method.position else position_forms[:1])
    ]
