"""A graph's norms, each cut out as a small graph of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from onnx import NodeProto
from torch import Tensor

from ..dataflow.norms import FoundNorm
from ..errors import AdapterError
from ..sites import NormSite, Site
from .graph import Graph, op, port, reads, rewired
from .lowering import SKIP_NORMS, skip_norm_inputs
from .runtime import PLAIN, Runner, as_tensor
from .trace import GraphTrace

_DEFAULT_EPS = 1e-5


@dataclass(frozen=True, eq=False)
class NormGraph:
    graph: Graph
    deployed: Graph  # the same, as the fused kernel that the decoder runs it in
    types: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]  # of x, gain and bias

    def run(self, runner: Runner, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        rank = len(self.shapes["x"])
        shaped = x.flatten(0, 1) if rank == 2 else x.reshape(*x.shape[:2], *[1] * (rank - 3), -1)
        feeds = {"x": shaped} | {role: each.reshape(self.shapes[role]) for role, each in weights.items()}
        y = as_tensor(runner.run(feeds, ["y"])["y"])
        return y.reshape(x.shape) if y.numel() == x.numel() else y


class NormCutter:
    """Norms that are made alike share one graph."""

    def __init__(self, trace: GraphTrace, deployed: Graph) -> None:
        self.trace, self.deployed = trace, deployed
        self._made: dict[object, NormGraph | None] = {}

    def cut(self, norm: FoundNorm, site: Site, *, on_stream: bool) -> tuple[NormSite, NormGraph] | None:
        """None for a norm that is not a plain function of its input's last axis."""
        width, weights = norm.input.width, {"gain": norm.gain, "bias": norm.bias}
        given = {node.name: role for role, node in ({"x": norm.input} | weights).items() if node}
        shapes = {role: self.trace.shapes[name] for name, role in given.items()}
        if any(torch.Size(shape).numel() != width for role, shape in shapes.items() if role != "x"):
            return None
        whole = self.trace.graph
        nodes = _needed(whole, norm.output.name, given)
        names = given | {norm.output.name: "y"}
        for name in (name for node in nodes for name in (*reads(node), *node.output) if name):
            names.setdefault(name, f"v{len(names)}")
        graph = replace(
            whole,
            nodes=tuple(_renamed(node, names.__getitem__) for node in nodes),
            weights={
                new: whole.weights[old] for old, new in names.items() if old in whole.weights and old not in given
            },
            packed={},
            inputs=tuple(port(role, self.trace.types[name]) for name, role in given.items()),
            outputs=("y",),
        )
        fused = self.deployed.makers.get(norm.output.name)
        deployed = _as_fused(graph, fused) if fused and fused.op_type in SKIP_NORMS else graph
        key = (graph.model()[0], deployed.model()[0], str(shapes))
        if key not in self._made:
            types = {new: self.trace.types[old] for old, new in names.items()}
            self._made[key] = _if_plain(NormGraph(graph, deployed, types, shapes), norm.averages)
        if (made := self._made[key]) is None:
            return None
        eps = self._epsilon(norm)
        return NormSite(site, width, norm.centres, eps, "gain" in shapes, "bias" in shapes, on_stream=on_stream), made

    def _epsilon(self, norm: FoundNorm) -> float | None:
        for node in norm.inside:
            if node.op in ("native_layer_norm", "fused_rms_norm"):
                return self.trace.setting(node, "epsilon", _DEFAULT_EPS)
            if node.op == "add" and node.width == 1 and norm.averages:
                return next(filter(None, map(self.trace.scalar, node.parents)), None)
        return None


def _needed(graph: Graph, output: str, given: Mapping[str, str]) -> list[NodeProto]:
    """Depth first, which costs the norm's size and not the graph's."""
    nodes: list[NodeProto] = []
    seen = set(given)

    def visit(name: str) -> None:
        if name not in seen and name in graph.makers and len(seen) < 200:
            seen.update(graph.makers[name].output)
            for each in reads(graph.makers[name]):
                visit(each)
            nodes.append(graph.makers[name])

    visit(output)
    return nodes


def _renamed(node: NodeProto, rename: Callable[[str], str]) -> NodeProto:
    copy = rewired(node, *([name and rename(name) for name in names] for names in (node.input, node.output)))
    copy.name = ""
    return copy


def _as_fused(graph: Graph, fused: NodeProto) -> Graph:
    """The kernel is given half of x as the sublayer's output, and half as the skip."""
    inputs = ["half", "rest", "gain", *["bias"] * bool(skip_norm_inputs(fused)[3])]
    if len(graph.nodes) > 1 or len(graph.inputs) != len(inputs) - 1:
        return graph
    kernel = _renamed(rewired(fused, inputs, ["y"]), str)
    halves = [
        op("CastLike", ["two", "x"], "divisor"),
        op("Div", ["x", "divisor"], "half"),
        op("Sub", ["x", "half"], "rest"),
    ]
    return replace(graph, nodes=(*halves, kernel), weights={"two": torch.tensor(2.0)})


def _if_plain(norm: NormGraph, averages: bool) -> NormGraph | None:
    width = norm.shapes["x"][-1]
    neutral = {role: torch.full([width], float(role == "gain")) for role in norm.shapes if role != "x"}
    x = torch.randn(1, 2, width, generator=torch.Generator().manual_seed(0))
    try:
        y = norm.run(PLAIN.open(norm.graph), x, neutral)
    except (AdapterError, RuntimeError):
        return None  # it takes a shape from elsewhere in the graph
    return norm if averages or 0.8 < y.float().square().mean() < 1.25 else None
