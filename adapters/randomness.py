"""Seeding that leaves the caller's generators as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy
import torch


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]  # none for CUDA until it is in use


def reseed(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(seed)


def reseed_all(seed: int) -> None:
    """Python's and NumPy's generators too. Call it inside `seeded`, which puts them back."""
    with suppress(RuntimeError):  # a GPU that an illegal access has left unusable
        reseed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    states = {}
    try:
        with suppress(RuntimeError):
            for generator in _generators():
                states[generator] = generator.get_state()
        reseed_all(seed)
        yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        with suppress(RuntimeError):
            for generator, state in states.items():
                generator.set_state(state)


@contextmanager
def seeded_for_factories() -> Iterator[None]:
    """The same weights in every run and every replay, also from a factory that is the first to use CUDA."""
    if starts_cuda := not torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(0)
    try:
        with seeded(0):
            yield
    finally:
        if starts_cuda:
            with suppress(RuntimeError):
                torch.cuda.manual_seed_all(torch.initial_seed())
