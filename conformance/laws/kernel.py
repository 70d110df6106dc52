"""Hand-written code is right at every length, size and stride. Each call is also watched for misused memory."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from .. import formulas
from ..adapters import Unsupported
from ..adapters.protocol import KernelArguments, Kind
from ..cases import Plan, Sweep
from ..claims import Claim, Close, Floor, Identical, Output, Witness, rms
from ..trial import Trial
from .registry import law

_KERNELS: tuple[Kind, ...] = ("attention", "norm", "add_norm", "rope")
_EPSILON = 1e-5
_LAST_CHANNELS = 8


def _along(sweep: Sweep, *kinds: Kind) -> Plan:
    return Plan(sweep=sweep, applies_to=kinds or _KERNELS, regimes=("own",))


def draw_arguments(trial: Trial) -> tuple[KernelArguments, list[formulas.Expected]]:
    """With what each output must be."""
    kernel, case, call = trial.subject.traits.kernel, trial.case, trial.case.kernel
    assert kernel and call
    eps = trial.subject.coarsest_eps
    if kernel.kind == "attention":
        q = trial.normal(case.batch, case.length, call.heads, call.size)
        k, v = (trial.normal(case.batch, call.past + case.length, call.heads // call.group, call.size) for _ in "kv")
        q, k = q * call.scores**0.5, k * call.scores**0.5
        return {"q": q, "k": k, "v": v}, [formulas.attention(q, k, v, eps)]
    if kernel.kind == "rope":
        x = trial.normal(case.batch, case.length, call.heads, call.size)
        positions = trial.positions + call.past
        if call.past and not kernel.consecutive:  # other rows start elsewhere, skip and start again, as packed ones do
            positions[1:] = (3 * trial.positions[1:] + call.past // 2) % (call.past + case.length)
        return {"x": x, "positions": positions}, [
            formulas.rope(x, positions, kernel.base, eps, adjacent=kernel.adjacent)
        ]
    names = ("x", "residual") if kernel.kind == "add_norm" else ("x",)
    # Off centre, or channels left out of a mean would hardly move it.
    scale, offset = (
        1000 if call.values == "large" else 1,
        formulas.cancelling_offset(eps) if call.values == "offset" else 1,
    )
    terms = {name: (trial.normal(case.batch, case.length, call.size) + offset) * scale for name in names}
    gain, bias = 1 + trial.normal(call.size) / 2, trial.normal(call.size) / 2 if kernel.centres else None
    total = torch.stack(list(terms.values())).double().sum(0)
    expected = [formulas.norm(total, gain, bias, _EPSILON, eps, centres=kernel.centres)]
    expected.append(formulas.Expected(total, rms(total) * eps))
    return {**terms, "weight": gain, "bias": bias, "eps": _EPSILON}, expected


def _output(values: Tensor, floor: Tensor) -> Output:
    return Output.of(values, lambda: Floor(floor, "the formula", derived=True))


def _equals_formula(trial: Trial) -> Iterator[Claim]:
    assert trial.case.kernel
    arguments, expected = draw_arguments(trial)
    outputs = trial.adapter.run_kernel(arguments, dict(trial.case.kernel.views))
    for got, (values, floor), name in zip(outputs, expected, ("", "the sum"), strict=False):
        # In parts, since a mean over all channels would thin out an error in a few.
        if values.ndim == 4:
            for head in range(values.shape[2]):
                yield Close(got[:, :, head], _output(values[:, :, head], floor[:, :, head]), f"head {head}")
        else:
            yield Close(got, _output(values, floor), name)
            last = (..., slice(-_LAST_CHANNELS, None))
            yield Close(got[last], _output(values[last], floor), f"the last channels of {name or 'the output'}")


@law("kernel.tiles", _along("tiles"))
def tiles(trial: Trial) -> Iterator[Claim]:
    """A kernel must equal its formula at lengths around every tile size."""
    return _equals_formula(trial)


@law("kernel.sizes", _along("sizes"))
def sizes(trial: Trial) -> Iterator[Claim]:
    """A kernel must equal its formula at every head size or width."""
    return _equals_formula(trial)


@law("kernel.views", _along("views"))
def views(trial: Trial) -> Iterator[Claim]:
    """A kernel must follow its arguments' strides, and read nothing that lies between their values."""
    return _equals_formula(trial)


@law("kernel.groups", _along("groups", "attention"))
def groups(trial: Trial) -> Iterator[Claim]:
    """With fewer heads for keys and values, neighbouring query heads must share one."""
    return _equals_formula(trial)


@law("kernel.offsets", _along("offsets", "attention", "rope"))
def offsets(trial: Trial) -> Iterator[Claim]:
    """After earlier tokens, the last query must see every key, and RoPE must turn by the true position."""
    return _equals_formula(trial)


@law("kernel.scores", _along("scores", "attention"))
def scores(trial: Trial) -> Iterator[Claim]:
    """Huge scores must neither overflow the softmax nor outweigh the mask."""
    return _equals_formula(trial)


@law("kernel.mixed", _along("mixed"))
def mixed(trial: Trial) -> Iterator[Claim]:
    """A kernel must equal its formula where sizes, views, groups and offsets come together, as in decoding."""
    return _equals_formula(trial)


@law("kernel.causal", Plan(sweep="tiles", applies_to=("attention",), regimes=("own",), cuts="changes", max_length=260))
def causal(trial: Trial) -> Iterator[Claim]:
    """Later queries, keys and values must never move earlier outputs."""
    arguments, [expected] = draw_arguments(trial)
    cut = trial.case.cuts[0]
    changed = {
        name: torch.cat([each[:, :cut], trial.normal(*each.shape)[:, cut:]], 1)
        for name, each in arguments.items()
        if isinstance(each, Tensor)
    }
    before, after = (trial.adapter.run_kernel(each)[0].flatten(2) for each in (arguments, changed))
    yield Identical(
        after[:, :cut], _output(before, rms(expected.floor))[:, :cut], f"with others from position {cut} on"
    )
    yield Witness(after[:, cut:], before[:, cut:])


@law("kernel.edges", Plan(sweep="edges", applies_to=("native",), regimes=("own",), cuts="chunks"))
def edges(trial: Trial) -> Iterator[Claim]:
    """A native decoder's passes and chunks must agree at lengths around every tile size."""
    if trial.subject.traits.by_steps:
        raise Unsupported("It takes one token at a time. Give --against, so that parity checks its steps.")
    whole, size = trial.forward(trial.inputs), max(trial.case.chunks)
    yield Close(trial.forward(trial.inputs.span(0, size)), whole[:, :size], f"with the first {size} alone")
    with suppress(Unsupported):  # without a cache
        decoded, seen = trial.decode(trial.inputs, trial.case.chunks)
        yield Close(decoded, whole[:, seen], "in chunks")
