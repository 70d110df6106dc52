"""Switching a module's gradient checkpointing. Its adapter must be running, so that only a copy changes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..errors import Unsupported

_FLAG = re.compile("_?(use_|enable_)?(grad(ient)?_|activation_)?(checkpoint(ing|_activations)?|ckpt)")
_METHODS = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
_NOT_OFFERED = "No checkpointing was found. Offer gradient_checkpointing_enable(), or a gradient_checkpointing flag."


def set_checkpointing(module: Any, on: bool) -> None:
    """Also starts training mode, by its flags: a `train` method may rewrite weights, which copies share."""
    flags = [
        (each, name)
        for each in module.modules()
        for name, value in vars(each).items()
        if isinstance(value, bool) and _FLAG.fullmatch(name)
    ]
    # A wrapper leaves the method to the model inside it.
    methods = [getattr(each, name) for each in module.modules() for name in _METHODS if hasattr(each, name)]
    if not (flags or methods) or not getattr(module, "supports_gradient_checkpointing", True):
        raise Unsupported(_NOT_OFFERED)
    for each in module.modules():
        each.training = True
    if on and methods:
        methods[0]()
    else:
        for each, name in flags:
            setattr(each, name, on)


@contextmanager
def reruns(modules: Iterable[nn.Module]) -> Iterator[list[nn.Module]]:
    """Around a backward pass: those of the modules that it runs again."""
    again: list[nn.Module] = []
    with ExitStack() as hooks:
        for each in modules:
            hooks.enter_context(each.register_forward_pre_hook(lambda called, _: again.append(called)))
        yield again
