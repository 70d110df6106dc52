"""The norms of a function trace: modules, functions, and operators that are written inline."""

from contextlib import suppress
from dataclasses import replace

import torch

from ..dataflow.nodes import Flow
from ..dataflow.norms import FoundNorm, find_norms
from ..sites import NormSite, Site
from .function_trace import FunctionTrace
from .interception import Function
from .norm_replay import NormReplay
from .norm_sites import NORMALISING, RunNorm, affine_names, describe_norm, get_declared_name, norms_under
from .trace import Call


def collect_norms(trace: FunctionTrace, flow: Flow) -> dict[FoundNorm, Call | None]:
    """Return each norm with its module or function call. Such a call counts even if it fails to normalise."""
    norms: dict[FoundNorm, Call | None] = dict.fromkeys(find_norms(flow))
    for call in norms_under(trace.root, trace):
        if call.input is None or call.output is None or call.output not in flow.sources or call.output is call.input:
            continue
        inside = flow.between([call.input], call.output)
        if any(node.index < call.start for node in inside):
            continue  # it is conditioned on another value
        overlapping = [norm for norm in norms if not set(inside).isdisjoint(norm.inside)]
        if isinstance(call.module, Function) and any(norm.output.index > call.output.index for norm in overlapping):
            continue  # the caller applies the gain
        for norm in overlapping:
            del norms[norm]
        centres = any(norm.centres for norm in overlapping)
        norms[FoundNorm(call.input, call.output, tuple(inside), centres, True, None, None)] = call
    return dict(sorted(norms.items(), key=lambda item: item[0].output.index))


def describe_inline_norm(
    trace: FunctionTrace,
    norm: FoundNorm,
    call: Call | None,
    site: Site,
    run_norm: RunNorm,
    dtype: torch.dtype,
    *,
    on_stream: bool,
) -> tuple[NormSite, NormReplay] | None:
    """Return None unless the norm is a function of its input's last axis that runs on other shapes too."""
    output = next((call.result for call in trace.function_calls if call.result.node is norm.output), None)
    if output is None or output.tensor.ndim < 2 or output.tensor.shape[-1] == trace.input_shape[1]:
        return None
    replay = NormReplay(norm.input, output, dtype)
    if not replay.covers(norm.inside):
        return None
    # Only a mean under a square root declares a kind. Any other rescaling is a norm if it gives a unit RMS.
    is_standard = norm.averages and any(node.op in NORMALISING | {"pow"} for node in norm.inside)
    declared_name = ("layer_norm" if norm.centres else "rms_norm") if is_standard else ""
    replayed = Call(site.name, replay, 0, norm.inside[0].index, 1, norm.input, replay.input_shape)
    with suppress(RuntimeError):  # it reshapes to the traced batch size or length
        described = describe_norm(
            replayed,
            site,
            run_norm,
            dtype,
            on_stream=on_stream,
            traced_eps=getattr(call and call.module, "eps", None) or trace.find_epsilon(norm.inside),
            declared_name=get_declared_name(call.module) if call else declared_name,
        )
        if described:
            slices = {role: replay.weight_slices.get(name) for role, name in affine_names(replay).items()}
            return replace(described, weights=tuple((role, part.name) for role, part in slices.items() if part)), replay
    return None
