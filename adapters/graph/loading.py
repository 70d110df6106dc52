"""From a file to graphs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from torch import Tensor

from ..errors import AdapterError
from . import wire
from .graph import DTYPES, Graph, attributes, convert_to_tensor, op, reads, view_as_numpy

BRANCH = "use_cache_branch"
_LFS = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFile:
    model: ModelProto
    folder: Path
    _mapped: dict[str, Any] = field(default_factory=dict)  # external data, by file

    @classmethod
    def read(cls, source: Path | bytes) -> "ModelFile":
        name, folder = (source, source.parent) if isinstance(source, Path) else ("The session's model", Path())
        with source.open("rb") if isinstance(source, Path) else BytesIO(source) as stream:
            start = stream.read(len(_LFS))
        if not start:
            raise AdapterError(f"{name} is empty. Export or download it again.")
        if start == _LFS:
            raise AdapterError(f"{name} is a Git LFS pointer, not the model. Run git lfs pull.")
        try:
            model = onnx.load_model_from_string(wire.outline(source) if isinstance(source, Path) else source)
        except DecodeError:
            model = ModelProto()
        if not model.graph.output or not model.opset_import:
            raise AdapterError(f"{name} is truncated, or is not an ONNX model. Export or download it again.")
        file = cls(onnx.inliner.inline_local_functions(model) if model.functions else model, folder)
        for path, size in file.external_data().items():
            if not path.is_file():
                raise AdapterError(f"{name} keeps its weights in the external data file {path}, which is missing.")
            if path.stat().st_size < size:
                raise AdapterError(f"The external data file {path} is truncated: {name} needs {size:,} bytes of it.")
        return file

    def external_data(self) -> dict[Path, int]:
        """Each file of weights, and how long it must be."""
        sizes: dict[Path, int] = {}
        for info in map(ExternalDataInfo, filter(uses_external_data, _iter_graph_tensors(self.model.graph))):
            path = self.folder / info.location
            sizes[path] = max(sizes.get(path, 0), (info.offset or 0) + (info.length or 0))
        return sizes

    @property
    def inputs(self) -> list[ValueInfoProto]:
        """Old models list their weights as inputs too."""
        weights = {tensor.name for tensor in self.model.graph.initializer}
        return [each for each in self.model.graph.input if each.name not in weights]

    @property
    def has_bfloat16(self) -> bool:
        graph = self.model.graph
        types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
        types += [attribute.i for node in graph.node for attribute in node.attribute if attribute.name == "to"]
        return TensorProto.BFLOAT16 in [*types, *(tensor.data_type for tensor in _iter_graph_tensors(graph))]

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.model.metadata_props}

    def graphs(self) -> list[Graph]:
        """One, or the prefill and the decoding step of a merged model. The runtime must have accepted the file."""
        nodes = self.model.graph.node
        choice = next((node for node in nodes if node.op_type == "If" and node.input[0] == BRANCH), None)
        shared = self._load_initializers(self.model.graph)
        if choice is None:
            return [self._graph(nodes, shared)]
        graphs = []
        for branch in (attributes(choice)[name] for name in ("else_branch", "then_branch")):
            pairs = zip(branch.output, choice.output, strict=True)
            inlined = [*branch.node, *(op("Identity", [own.name], name) for own, name in pairs if own.name != name)]
            flat = [each for node in nodes for each in (inlined if node == choice else [node])]
            graphs.append(self._graph(flat, shared | self._load_initializers(branch)))
        return graphs

    def _load_initializers(self, graph: GraphProto) -> dict[str, Tensor | TensorProto]:
        weights = {tensor.name: self._weight(tensor) for tensor in graph.initializer}
        return weights | {sparse.values.name: self._load_sparse(sparse) for sparse in graph.sparse_initializer}

    def _load_sparse(self, sparse: SparseTensorProto) -> Tensor:
        values, indices = (torch.as_tensor(self._weight(tensor)) for tensor in (sparse.values, sparse.indices))
        dense = values.new_zeros(list(sparse.dims))
        if indices.ndim == 1:
            dense.view(-1)[indices] = values
        else:
            dense[indices.unbind(1)] = values
        return dense

    def _graph(self, nodes: Sequence[NodeProto], held: dict[str, Tensor | TensorProto]) -> Graph:
        """Constants, and weights that are only renamed or transposed, become weights in their own right."""
        weights = {name: weight for name, weight in held.items() if isinstance(weight, Tensor)}
        packed = {name: weight for name, weight in held.items() if isinstance(weight, TensorProto)}
        outputs = [output.name for output in self.model.graph.output]
        kept = []
        for node in _sorted(nodes):
            source = weights.get(node.input[0]) if node.input else None
            folded: Tensor | TensorProto | None = None
            if node.op_type == "Constant":
                value = helper.get_attribute_value(node.attribute[0])
                if isinstance(value, TensorProto):
                    folded = self._weight(value)
                elif node.attribute[0].name.startswith(("value_int", "value_float")):
                    folded = torch.tensor(
                        value, dtype=torch.int64 if "int" in node.attribute[0].name else torch.float32
                    )
            elif source is not None and node.op_type == "Identity":
                folded = source
            elif source is not None and node.op_type == "Transpose":
                folded = source.permute(attributes(node).get("perm", [*range(source.ndim)][::-1])).contiguous()
            if isinstance(folded, Tensor) and node.output[0] not in outputs:
                weights[node.output[0]] = folded
            elif isinstance(folded, TensorProto) and node.output[0] not in outputs:
                folded.name, packed[node.output[0]] = node.output[0], folded
            else:
                kept.append(NodeProto.FromString(node.SerializeToString()))  # a view would keep the whole file alive
                for tensor in _iter_node_tensors(kept[-1]):
                    self._inline_external_data(tensor)
        inputs = tuple(ValueInfoProto(name=each.name, type=each.type) for each in self.inputs)
        opsets = {opset.domain: opset.version for opset in self.model.opset_import}
        return Graph(tuple(kept), weights, packed, inputs, (), opsets).computing(outputs)

    def _weight(self, tensor: TensorProto) -> Tensor | TensorProto:
        if tensor.data_type not in DTYPES:
            packed = TensorProto.FromString(tensor.SerializeToString())
            self._inline_external_data(packed)
            return packed
        if not uses_external_data(tensor):
            return convert_to_tensor(tensor)
        dtype = DTYPES[tensor.data_type]
        storage_dtype, count = view_as_numpy(torch.empty(0, dtype=dtype)).dtype, math.prod(tensor.dims)
        values = numpy.require(numpy.frombuffer(self._stored(tensor), storage_dtype, count), None, "A")
        return torch.from_numpy(values).view(dtype).reshape(list(tensor.dims))

    def _inline_external_data(self, tensor: TensorProto) -> None:
        """Rewritten graphs are loaded from memory, where a relative `location` cannot be resolved."""
        if uses_external_data(tensor):
            tensor.raw_data, tensor.data_location = self._stored(tensor).tobytes(), TensorProto.DEFAULT
            del tensor.external_data[:]

    def _stored(self, tensor: TensorProto) -> Any:
        info = ExternalDataInfo(tensor)
        if info.location not in self._mapped:
            self._mapped[info.location] = numpy.memmap(self.folder / info.location, mode="c")
        return self._mapped[info.location][info.offset or 0 :][: info.length or None]


def _iter_graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _iter_node_tensors(node)


def _iter_node_tensors(node: NodeProto) -> Iterator[TensorProto]:
    """The tensors in the node's attributes and, recursively, in its subgraphs."""
    for attribute in node.attribute:
        yield from attribute.tensors
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        elif attribute.HasField("g"):
            yield from _iter_graph_tensors(attribute.g)


def _sorted(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The runtime takes nodes in any order, and graph editors leave them so."""
    pending = {name for node in nodes for name in node.output}
    ordered: list[NodeProto] = []
    while nodes:
        waiting = []
        for node in nodes:
            if pending.isdisjoint(reads(node)):
                ordered.append(node)
                pending.difference_update(node.output)
            else:
                waiting.append(node)
        if len(waiting) == len(nodes):
            return ordered + waiting  # a subgraph reuses an outer name
        nodes = waiting
    return ordered
