"""The module behind a TARGET, before any adapter has tried to call it."""

import os
from pathlib import Path

from torch import nn

from .adapters.randomness import seeded_for_factories
from .adapters.targets import attempt, loaded
from .errors import DecoderCheckError
from .isolation import isolated


def load_module(target: str, start: str | Path = ".") -> nn.Module:
    """Build the `nn.Module` that a TARGET names, as `check` would. Its paths start from the folder `start`."""
    before = Path.cwd()
    os.chdir(start)
    try:
        with isolated(), seeded_for_factories(), loaded(target, None) as built:
            if callable(built) and not isinstance(built, nn.Module):
                built = attempt(f"The factory {target}, called with no arguments,", built)
    finally:
        os.chdir(before)
    if not isinstance(built, nn.Module):
        raise DecoderCheckError(f"{target} gives a {type(built).__name__}. Name a torch.nn.Module or its factory.")
    return built
