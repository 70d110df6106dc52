"""A trace that also records which call of a torch function produced each value."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..dataflow.nodes import Node
from ..sites import WeightSlice
from .function_calls import CallKey, FunctionCallMode
from .interception import Arguments
from .tensors import first_float, local, tensors_in
from .trace import Trace


@dataclass(eq=False)
class Value:
    """A tensor at one point of the pass."""

    tensor: Tensor
    node: Node | None
    producer: "FunctionCall | None" = None
    weight_slice: WeightSlice | None = None  # if it is a view of a parameter


@dataclass(eq=False)
class FunctionCall:
    key: CallKey
    function: Callable[..., Any]
    arguments: Any  # (args, kwargs), with a Value for each tensor
    inputs: list[Value]
    nodes: list[Node]  # empty for a view, or a cast to the same dtype
    end: int  # the index of the next node
    outputs: list[Value] = field(default_factory=list)

    @property
    def result(self) -> Value:
        return next(value for value in self.outputs if value.tensor.is_floating_point())


class FunctionTrace(Trace):
    """Runs the pass of `trace` again. A function mode disables torch's fused paths, so the first trace has none."""

    def __init__(self, trace: Trace) -> None:
        self.function_calls: list[FunctionCall] = []
        self._values: dict[int, Value] = {}  # by the tensor's id
        self._partial_writes: dict[int, list[tuple[range, Node]]] = {}  # by the storage's address
        self._merged_writes: dict[tuple[Node, ...], Node] = {}
        self._written_tensors: list[Tensor] = []  # kept alive, so that no address is reused
        module, x, memory, run_pass, convention = trace.arguments
        mode = FunctionCallMode(self._record_call)

        def run_with_mode() -> object:
            with mode:
                return run_pass()

        super().__init__(module, x, memory, run_with_mode, convention)
        self.call_counts = mode.call_counts
        self.input_shape = tuple(x.shape)

    def _record_call(self, key: CallKey, function: Callable[..., Any], arguments: Arguments) -> Any:
        inputs = {id(tensor): self._get_value(tensor) for tensor in tensors_in(arguments)}
        start = len(self.nodes)
        result = function(*arguments[0], **arguments[1])
        if first_float(result) is None:
            return result
        nodes = self.nodes[start:]
        if id(result) in inputs and not nodes:
            # `x.float()` returns x itself in float32. A new object separates its readers from those of x.
            result = result.view_as(result)
        recorded = tree_map_only(Tensor, lambda tensor: inputs.get(id(tensor), tensor), arguments)
        values = [inputs[id(tensor)] for tensor in tensors_in(arguments)]
        call = FunctionCall(key, inspect.unwrap(function), recorded, values, nodes, len(self.nodes))
        for tensor in tensors_in(result):
            call.outputs.append(Value(tensor, self._node(tensor), call, self.get_weight_slice(tensor)))
            self._values[id(tensor)] = call.outputs[-1]
        self.function_calls.append(call)
        return result

    def _get_value(self, tensor: Tensor) -> Value:
        node = self._node(tensor)
        if id(tensor) not in self._values or self._values[id(tensor)].node is not node:  # written through a view
            self._values[id(tensor)] = Value(tensor, node, None, self.get_weight_slice(tensor))
        return self._values[id(tensor)]

    def _hold(self, tensor: Tensor, node: Node) -> None:
        """Track writes by address range, or a cache that stacks all layers would connect them to one another."""
        address, extent = _get_extent(tensor)
        storage_size = local(tensor).untyped_storage().nbytes() // tensor.element_size()
        if node.active and node.parents and 0 < len(extent) < storage_size:
            self._partial_writes.setdefault(address, []).append((extent, node))
            self._written_tensors.append(tensor)
            return
        self._partial_writes.pop(address, None)
        super()._hold(tensor, node)

    def _node(self, tensor: Tensor | None) -> Node | None:
        if tensor is None:
            return None
        address, extent = _get_extent(tensor)
        writes = self._partial_writes.get(address, [])
        overlapping = [(span, node) for span, node in writes if span.start < extent.stop and extent.start < span.stop]
        if not overlapping:
            return super()._node(tensor)
        last_span, last_node = overlapping[-1]
        if len(overlapping) == 1 or (last_span.start <= extent.start and extent.stop <= last_span.stop):
            return last_node
        parents = tuple(node for _, node in overlapping)
        if parents not in self._merged_writes:
            from_memory = any(node.from_memory for node in parents)
            self.nodes.append(Node(len(self.nodes), "cat", parents, True, from_memory, width=last_node.width))
            self._merged_writes[parents] = self.nodes[-1]
        return self._merged_writes[parents]


def _get_extent(tensor: Tensor) -> tuple[int, range]:
    """Return the storage's address, and the range of its elements that `tensor` spans."""
    tensor = local(tensor)
    start = int(tensor.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.untyped_storage().data_ptr(), range(start, start + length if tensor.numel() else start)
