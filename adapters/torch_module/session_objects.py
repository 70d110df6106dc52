"""Step methods of a session object, such as `model.open_session().feed(tokens)`.

They are found without calling anything: a factory qualifies only if its code or return annotation names a class
that has a step method. So a `start()` that launches a server is never called.
"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType

from torch import nn

from ..protocol import Traits
from . import caching
from .convention import Convention
from .step_methods import StepMethod
from .step_signatures import STEP_NAME, TOKEN_ARGUMENT, list_methods, read_method

_FACTORY_NAME = re.compile(
    "((open|new|start|begin|create|make|init)_)?([a-z]+_)?session|start|begin"
    "|(open|new|start|begin|create|make)_(stream|decoder|decoding|decode|generation|sequence)"
)
_STEP_NAME = re.compile(
    f"(feed|append|extend|advance)(_tokens?|_ids)?|step|decode|forward|__call__|{STEP_NAME.pattern}"
)
_TOKEN_IDS = re.compile("tok|ids?$|idx")  # `prompt` and `input` may be text


def find_session_steps(module: nn.Module, convention: Convention, traits: Traits) -> list[tuple[StepMethod, bool]]:
    """Each method that may be a step, and whether it must be one."""
    steps = []
    for factory_name in filter(_FACTORY_NAME.fullmatch, list_methods(module)):
        factory = getattr(module, factory_name)
        names = inspect.signature(factory).parameters
        takes_tokens = any(TOKEN_ARGUMENT.fullmatch(name) and "max" not in name for name in names)
        if takes_tokens or caching.find_unknown_arguments(module, factory, traits):
            continue
        for session_type in _find_referenced_classes(module, inspect.unwrap(factory)):
            for name in filter(_STEP_NAME.fullmatch, dir(session_type)):
                is_method = isinstance(inspect.getattr_static(session_type, name), FunctionType)
                step = read_method(session_type, name, convention, traits) if is_method else None
                if step and TOKEN_ARGUMENT.fullmatch(step.tokens) and not step.caches:
                    steps.append(replace(step, session_factory=factory_name))
    return [(step, len(steps) == 1 and _is_declared_step(step)) for step in steps]


def _is_declared_step(step: StepMethod) -> bool:
    """`decode` may detokenize, and a context manager may be unusable until it is entered."""
    return (
        bool(_TOKEN_IDS.search(step.tokens)) and step.name != "decode" and not hasattr(step.session_type, "__enter__")
    )


def _find_referenced_classes(module: nn.Module, factory: FunctionType) -> Iterator[type]:
    if not hasattr(factory, "__code__") or inspect.isgeneratorfunction(factory):
        return
    annotation = inspect.signature(factory).return_annotation
    names = [*factory.__code__.co_names, *re.findall(r"\w+", str(annotation))]
    values = [annotation, *inspect.getclosurevars(factory).nonlocals.values()]
    values += [inspect.getattr_static(module, name, factory.__globals__.get(name)) for name in names]
    yield from dict.fromkeys(filter(inspect.isclass, values))
