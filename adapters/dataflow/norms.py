"""Norms: one fused operator, or any run of operators that rescales a token by a statistic of its own size."""

from dataclasses import dataclass

from .attention import is_attention_product
from .nodes import RESHAPING, SCALING, Flow, Node

_FUSED = {"native_layer_norm": True, "fused_rms_norm": False}  # whether it centres
_AVERAGES = {"mean", "var", "std", "var_mean"}
_REDUCTIONS = _AVERAGES | {"sum", "linalg_vector_norm"}
_MAGNITUDES = (_REDUCTIONS - {"mean", "sum"}) | {"pow", "abs"}
_LONGEST = 24  # operators


@dataclass(frozen=True, eq=False)
class FoundNorm:
    input: Node
    output: Node
    inside: tuple[Node, ...]  # from after the input up to the output
    centres: bool
    averages: bool  # a sum in its place may be meant to give unit length
    gain: Node | None
    bias: Node | None


def find_norms(flow: Flow) -> list[FoundNorm]:
    norms: list[FoundNorm] = []
    taken: set[Node] = set()
    for node in flow.sources:
        if node not in taken and (start := _start(flow, node)):
            norms.append(_with_affine(flow, start, node))
            taken.update(norms[-1].inside)
    return norms


def _start(flow: Flow, node: Node) -> Node | None:
    """The input of the norm in which `node` does the rescaling, if it does."""
    if node.op in _FUSED:
        return flow.sources[node][0]
    start = flow.dominator(node)
    if node.op not in SCALING or len(flow.sources[node]) != 2 or start is None:
        return None
    inside = flow.between([start], node)
    if len(inside) > _LONGEST or any(each.matrices or is_attention_product(each) for each in inside):
        return None
    squares = any(each.op in _MAGNITUDES or (each.op == "mul" and len(set(each.parents)) == 1) for each in inside)
    if not squares or not any(each.op in _REDUCTIONS for each in inside):
        return None
    centred = flow.unshaped(start)
    if centred.op == "sub" and (uncentred := flow.dominator(centred)):
        centring = {each.op for each in flow.between([uncentred], centred)}
        if centring & _REDUCTIONS and centring <= _REDUCTIONS | RESHAPING | SCALING | {"sub"}:
            start = uncentred
    while start.op == "to_copy":
        start = flow.sources[start][0]
    return start


def _with_affine(flow: Flow, start: Node, end: Node) -> FoundNorm:
    inside = flow.between([start], end)
    fused, averages = end.op in _FUSED, end.op in _FUSED or any(each.op in _AVERAGES for each in inside)
    gain, bias = [*end.parents[1:], None, None][:2] if fused else (None, None)
    step = end
    while len(flow.readers[step]) == 1:
        step = flow.readers[step][0]
        constant = flow.constant_of(step)
        by_channel = constant is not None and bool(constant.parameters) and constant.width == end.width
        if step.op == "mul" and by_channel and not gain and not bias:
            gain = constant
        elif step.op == "add" and by_channel and not bias:
            bias = constant
        elif step.op in SCALING and (constant or len(step.parents) == 1) and not gain and not bias:
            if averages:
                continue  # a factor is part of the norm only if its gain follows
        elif step.op != "to_copy":
            break
        elif flow.sources[step][0] is not end:
            continue
        end = step
    centres = _FUSED[inside[-1].op] if fused else any(each.op == "sub" for each in inside)
    return FoundNorm(start, end, tuple(flow.between([start], end)), centres, averages, gain, bias)
