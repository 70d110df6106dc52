"""A graph's structure, and a copy of it in which the sites can be watched, fed and silenced."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from onnx import NodeProto, TensorProto

from ..dataflow.nodes import Flow, Node
from ..dataflow.norms import find_norms
from ..dataflow.stream import StreamReader
from ..sites import Site, Structure
from ..weights import Role
from .graph import Graph, op, port, rewired
from .norm_sites import NormCutter, NormGraph
from .roles import weight_uses
from .signature import Signature
from .trace import GraphTrace


@dataclass(frozen=True)
class Insides:
    structure: Structure
    ends: Mapping[Site, tuple[str, str]]  # the values that are a site's input and output
    norms: Mapping[Site, NormGraph]
    uses: list[tuple[str, Role]]
    types: Mapping[str, int]
    time_first: frozenset[str]
    ops: frozenset[str]  # those that hidden states pass through
    stored: frozenset[str]  # the values that any half-precision decoder would round
    layers: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]
    spans: Mapping[str, float]  # the range that each value took


def read_insides(trace: GraphTrace, deployed: Graph, signature: Signature) -> Insides:
    flow, output = Flow(list(trace.nodes.values())), trace.nodes[signature.output.name]
    ops = frozenset(node.op for node in trace.nodes.values() if node.active and not node.matrices)
    if output not in flow.sources:
        return Insides(
            Structure(None, (), ()),
            {},
            {},
            [],
            trace.types,
            frozenset(),
            ops,
            frozenset(),
            {},
            trace.shapes,
            trace.spans,
        )
    norms = find_norms(flow)
    kept = [trace.nodes[each.name] for each in signature.presents.values() if len(each.shape) > 3]
    reader = StreamReader(flow, norms, output, [node for node in kept if not node.from_memory])
    on_stream, cutter = set(reader.stream_norms), NormCutter(trace, deployed)
    cuts = [
        cutter.cut(norm, Site(norm.output.name, "norm", reader.layers.get(norm.output)), on_stream=norm in on_stream)
        for norm in norms
    ]
    graphs = {norm.site: graph for norm, graph in filter(None, cuts)}
    described = tuple(norm for norm, _ in filter(None, cuts))
    ends = {site: (first.name, last.name) for site, (first, last) in reader.ends.items()}
    grid = trace.shapes[signature.x.name][:2]
    projections = [node for node in flow.sources if node.matrices]
    stored: list[Node] = [*projections, *reader.joins, *(flow.sources[node][0] for node in projections)]
    return Insides(
        Structure(reader.width, reader.blocks, described, reader.normed_output),
        ends,
        graphs,
        list(weight_uses(trace, flow, norms, reader.branches)),
        trace.types,
        frozenset(name for pair in ends.values() for name in pair if grid != trace.shapes[name][:2] == grid[::-1]),
        ops,
        frozenset(node.name for node in stored),
        {node.name: layer for node, layer in reader.layers.items()},
        trace.shapes,
        trace.spans,
    )


def as_made(name: str) -> str:
    """A value's name in the instrumented graph, before anything replaces it."""
    return f"{name}/made"


def as_used(name: str) -> str:
    return f"{name}/used"


def controls(name: str) -> tuple[str, str]:
    """The inputs that say whether to replace a value, and with what."""
    return f"{name}/replace", f"{name}/replacement"


def replaceable(insides: Insides) -> set[str]:
    """Each block's input and each sublayer's output."""
    return {ends[site.kind != "block"] for site, ends in insides.ends.items() if site.kind != "norm"}


def instrumented(graph: Graph, insides: Insides, signature: Signature) -> Graph:
    watched, steered = {name for ends in insides.ends.values() for name in ends}, replaceable(insides)
    inputs = list(graph.inputs)
    nodes: list[NodeProto] = []
    if signature.x.name in watched:  # hidden states that go straight into the first block
        x = signature.x.name
        nodes += _taps(x, f"{x}/next", True, insides, x)
        graph = replace(
            graph, nodes=tuple(rewired(n, [f"{x}/next" if e == x else e for e in n.input]) for n in graph.nodes)
        )
    for node in graph.nodes:
        nodes.append(rewired(node, outputs=[f"{name}/raw" if name in watched else name for name in node.output]))
        for name in watched.intersection(node.output):
            nodes += _taps(f"{name}/raw", name, name in steered, insides, name)
    for name in sorted(steered):
        inputs += [port(controls(name)[0], TensorProto.BOOL), port(controls(name)[1], insides.types[name])]
    taps = [tap(name) for name in sorted(watched) for tap in (as_made, as_used)]
    tapped = replace(graph, nodes=tuple(nodes), inputs=tuple(inputs))
    return tapped.computing([*taps, *(each.name for each in signature.presents.values())])


def _taps(made: str, used: str, steered: bool, insides: Insides, name: str) -> Iterator[NodeProto]:
    """From the value as it is made to the value as it is used. The taps are batch first."""

    def in_order(source: str, result: str) -> NodeProto:
        return (
            op("Transpose", [source], result, perm=[1, 0, 2])
            if name in insides.time_first
            else op("Identity", [source], result)
        )

    yield in_order(made, as_made(name))
    if steered:
        wanted, replacement = controls(name)
        yield in_order(replacement, f"{name}/ordered")
        yield op("Shape", [made], f"{name}/shape")
        yield op("Reshape", [f"{name}/ordered", f"{name}/shape"], f"{name}/fitted")
        yield op("Where", [wanted, f"{name}/fitted", made], used)
    else:
        yield op("Identity", [made], used)
    yield in_order(used, as_used(name))
