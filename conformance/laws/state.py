"""A call depends on its inputs alone, and changes nothing."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..adapters import NotApplicable, Refused
from ..adapters.errors import describe
from ..cases import Plan
from ..claims import Claim, Close, Holds, Identical
from ..trial import Trial
from .registry import law


@law("state.repeatable", Plan(reach="short"))
def repeatable(trial: Trial) -> Iterator[Claim]:
    """The same call must give the same output."""
    first = trial.forward(trial.inputs)
    yield Identical(trial.forward(trial.inputs, random_seed=1), first, "in a second call")


@law("state.history", Plan(min_length=2, regimes=("random",), reach="far", widen=True))
def history(trial: Trial) -> Iterator[Claim]:
    """Earlier calls, longer or shorter, must not change a call's output."""
    short = trial.draw(1, min(trial.case.length - 1, 4))
    first = trial.forward(short)
    after_short = trial.forward(trial.inputs)
    yield Close(trial.forward(short), first, "after a longer call")
    yield Close(after_short, trial.forward(trial.inputs, trial.adapter.fresh()), "after a shorter call")


@law("state.masks", Plan(padding="any", min_length=3, regimes=("random",), reach="short"))
def masks(trial: Trial) -> Iterator[Claim]:
    """An earlier call's padding must not change a call of the same shape."""
    later = replace(trial.inputs, keep=trial.positions < trial.case.length - 1)
    trial.forward(trial.inputs)
    expected = trial.forward(later, trial.adapter.fresh())
    yield Identical(trial.forward(later)[later.real], expected[later.real], "after a call with other pads")


@law("state.inputs", Plan(regimes=("own",), reach="short"))
def inputs(trial: Trial) -> Iterator[Claim]:
    """A call must leave its arguments as they were."""
    x, _, memory = trial.inputs.copied(trial.dtype)
    keep = trial.positions < max(1, trial.case.length - 1) if trial.subject.traits.masks_padding else None
    arguments = {"input": x, "mask": keep, "memory": memory}
    originals = {name: each.clone() for name, each in arguments.items() if each is not None}
    trial.adapter.forward(x, keep, memory)
    for name, original in originals.items():
        now = arguments[name]
        yield Holds(now is not None and torch.equal(now, original), f"the call changed its {name} in place")


@law("state.strides", Plan(min_batch=2, min_length=3, regimes=("random",), reach="short", effort="few", optional=True))
def strides(trial: Trial) -> Iterator[Claim]:
    """A transposed view must give the outputs of its contiguous copy, or be refused."""
    if trial.subject.traits.is_export or trial.subject.traits.is_native:
        raise NotApplicable("It applies to decoders that are handed torch's own tensors.")
    expected = trial.forward(trial.inputs)
    try:
        observed = trial.forward(replace(trial.inputs, time_first=True))
    except RuntimeError as error:
        raise Refused(f"It refuses a view, with {describe(error)}") from error
    yield Close(observed, expected, "as a view of time-first memory")


@law("state.registered", Plan(regimes=("own",), reach="short", max_length=1, effort="few", optional=True))
def check_registration(trial: Trial) -> Iterator[Claim]:
    """Every trainable tensor that the output depends on must be a registered parameter."""
    unregistered = trial.adapter.find_unregistered_weights()
    yield Holds(
        not unregistered,
        f"parameters() and state_dict() omit {', '.join(unregistered[:3])}. "
        "Use nn.ModuleList, nn.ModuleDict, nn.ParameterList or an nn.Parameter attribute",
    )


@law("state.grad", Plan(regimes=("random",), reach="short", widen=True))
def grad(trial: Trial) -> Iterator[Claim]:
    """Recording gradients must not change the output."""
    without = trial.forward(trial.inputs)
    yield Close(trial.forward(trial.inputs, grad=True), without, "with gradients on")
