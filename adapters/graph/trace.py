"""One call of a graph, with every value seen, as the nodes that the dataflow rules read."""

from collections.abc import Mapping
from dataclasses import replace

from onnx import NodeProto
from torch import Tensor

from ..dataflow.nodes import Node
from .graph import CODES, DTYPES, FLOAT_TYPES, SHAPE_READERS, Graph, attributes, reads
from .quantisation import UNIT_SCALE
from .runtime import PLAIN, Value, as_tensor
from .signature import Signature

_TORCH_NAMES = {
    "view": "Identity Reshape Transpose Squeeze Unsqueeze Flatten Expand Dropout",
    "to_copy": "Cast CastLike",
    "bmm": "MatMul FusedMatMul Gemm Einsum",
    "native_layer_norm": "LayerNormalization",
    "fused_rms_norm": "SimplifiedLayerNormalization RMSNormalization",
    "mean": "ReduceMean",
    "sum": "ReduceSum",
    "linalg_vector_norm": "ReduceL2",
    "clamp": "Clip",
    "convolution": "Conv CausalConvWithState",
    "add": "Add Sum",
    "embedding": "Gather GatherBlockQuantized",
    "topk": "TopK MoE QMoE",
}
_OPS = {op_type: name for name, op_types in _TORCH_NAMES.items() for op_type in op_types.split()}
_APPLIES_MATRICES = ("MatMul", "FusedMatMul", "Gemm", "Einsum", "Conv", "MoE", "QMoE", "Attention", "MatMulNBits")


def every_value(graph: Graph, feeds: Mapping[str, Value]) -> tuple[dict[str, int], dict[str, Tensor]]:
    """Their types and their contents."""
    runner = PLAIN.open(replace(graph, outputs=tuple(graph.makers)))
    fetch = [name for name in graph.makers if runner.types[name] in DTYPES]
    given = {name: as_tensor(value) for name, value in feeds.items()}
    values = given | {name: as_tensor(value) for name, value in runner.run(given, fetch).items()}
    types = {name: CODES[weight.dtype] for name, weight in graph.weights.items()}
    return types | {name: each.data_type for name, each in graph.packed.items()} | runner.types, values


class GraphTrace:
    """A node's name is that of its value."""

    def __init__(self, graph: Graph, signature: Signature, feeds: Mapping[str, Value]) -> None:
        self.graph = graph
        self.types, values = every_value(graph, feeds)
        self.shapes = {name: tuple(value.shape) for name, value in (values | dict(graph.weights)).items()}
        self.spans = {
            name: float(value.max().clamp(min=0) - value.min().clamp(max=0))
            for name, value in values.items()
            if value.is_floating_point() and value.numel()
        }
        self.nodes: dict[str, Node] = {}
        self._computed: set[Node] = set()  # from hidden states, as a router's choices are
        for name, weight in graph.weights.items():
            is_parameter = weight.is_floating_point() and (weight.ndim > 0 or name == UNIT_SCALE)
            self._add(name, "parameter", parameters=frozenset([name] * is_parameter))
        for port, role in signature.roles.items():
            kind = {"x": "input", "memory": "memory"}.get(role, role)
            self._add(port.name, kind, active=role in ("x", "memory"), from_memory=role == "memory")
        for node in graph.nodes:
            for name in filter(None, node.output):
                self._operator(node, name)

    def _add(self, name: str, op: str, parents: tuple[Node, ...] = (), **facts: object) -> Node:
        width = (1, *self.shapes[name])[-1] if self.types.get(name) in FLOAT_TYPES and name in self.shapes else 0
        node = self.nodes[name] = Node(len(self.nodes), op, parents, width=width, name=name)
        vars(node).update(facts)
        return node

    def _operator(self, made_by: NodeProto, name: str) -> None:
        kind = made_by.op_type
        inputs = [] if kind in SHAPE_READERS else reads(made_by)[: 1 if kind == "CastLike" else None]
        parents = tuple(self.nodes[each] for each in inputs if each in self.nodes)
        op = "attention" if "Attention" in kind else _OPS.get(kind, kind.lower())
        node = self._add(name, op, parents, from_memory=any(parent.from_memory for parent in parents))
        node.active = any(parent.active for parent in parents)
        parameters = frozenset[str]().union(*(parent.parameters for parent in parents))
        if op in ("embedding", "gathernd"):
            table = self.nodes.get(inputs[0])
            if table and table.active:
                node.op = "select" if op == "embedding" else op
            elif self.nodes.get(inputs[1]) in self._computed:  # an expert's weights
                node.active = False
        elif node.width and any(each.op == "embedding" and not each.width and each.active for each in parents):
            node.op = "embedding"  # from a table of integers
        if node.active and (node.width or not self._computed.isdisjoint(parents)):
            self._computed.add(node)
        if not node.active:
            node.parameters = parameters
        elif UNIT_SCALE in parameters:
            node.op = "rescale"
        elif kind in _APPLIES_MATRICES and (kind != "Attention" or made_by.domain):
            node.matrices = frozenset(each for each in parameters if sum(size > 1 for size in self.shapes[each]) > 1)

    def scalar(self, node: Node) -> float | None:
        """The number, if this is one constant."""
        while node.op in ("view", "to_copy") and node.parents:
            node = node.parents[0]
        weight = self.graph.weights.get(node.name)
        return float(weight) if weight is not None and weight.numel() == 1 else None

    def setting(self, node: Node, name: str, default: float) -> float:
        return attributes(self.graph.makers[node.name]).get(name, default)
