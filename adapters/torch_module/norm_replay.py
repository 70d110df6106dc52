"""A norm that is not a module, extracted from a trace so that it can run on other inputs."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ..dataflow.nodes import Node
from ..sites import WeightSlice
from .function_trace import FunctionCall, Value
from .tensors import tensors_in


class NormReplay(nn.Module):
    """Repeats the function calls from `input_node` to `output`. Each constant of the norm's width is a parameter."""

    def __init__(self, input_node: Node, output: Value, dtype: torch.dtype) -> None:
        super().__init__()
        self._input_node, self._output, self._dtype = input_node, output, dtype
        self._calls: list[FunctionCall] = []
        self._inputs: list[Value] = []
        self._constants: dict[Value, str] = {}
        self.weight_slices: dict[str, WeightSlice] = {}  # by the name of its own parameter
        self.input_shape = tuple(output.tensor.shape)
        self._collect_calls(output)

    def covers(self, nodes: Collection[Node]) -> bool:
        """Return whether the replay computes all of `nodes`, from one tensor of the output's shape."""
        replayed = {node for call in self._calls for node in call.nodes}
        has_one_input = {(value.node, value.tensor.shape) for value in self._inputs} == {
            (self._input_node, self.input_shape)
        }
        return has_one_input and replayed.issuperset(nodes)

    def _collect_calls(self, value: Value) -> None:
        call, is_active = value.producer, bool(value.node and value.node.active)
        if call in self._calls or value in self._constants:
            return
        if call is None:
            is_replayed = False
        elif value.weight_slice or (value.node and is_active and value.node.index <= self._input_node.index):
            # A cast dispatches no operator in the traced dtype, but does in another.
            source = call.inputs[0] if call.inputs else None
            is_alias = source is not None and source.node is value.node
            is_replayed = is_alias and source is not None and source.tensor.shape == value.tensor.shape
        else:
            is_replayed = is_active or bool(value.node and value.node.parameters)
        if call and is_replayed:
            for argument in call.inputs:
                self._collect_calls(argument)
            self._calls.append(call)
        elif is_active:
            self._inputs.append(value)
        else:
            self._add_constant(value)

    def _add_constant(self, value: Value) -> None:
        name = self._constants[value] = f"constant{len(self._constants)}"
        with torch.inference_mode(False):  # grad.backward differentiates through it
            tensor = value.tensor.detach().clone()
            if not tensor.is_floating_point() or tensor.numel() != self.input_shape[-1]:
                self.register_buffer(name, tensor)
                return
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        if value.weight_slice:
            self.weight_slices[name] = value.weight_slice

    def forward(self, x: Tensor) -> Tensor:
        rank = len(self.input_shape)
        shaped = x.flatten(0, 1) if rank == 2 else x.reshape(*x.shape[:2], *[1] * (rank - 3), -1)
        tensors = {value: shaped.to(self._get_input_dtype(value, x)) for value in self._inputs}
        for value, name in self._constants.items():
            constant = getattr(self, name)
            tensors[value] = constant.to(x.device, x.dtype if constant.dtype == self._dtype else constant.dtype)

        def resolve_argument(argument: Any) -> Any:
            if isinstance(argument, Value):
                return tensors[argument]
            if isinstance(argument, torch.device):
                return x.device
            # float32 is an upcast of the statistics. Any other dtype of the decoder's was read from a tensor.
            return x.dtype if argument is self._dtype and argument is not torch.float32 else argument

        for call in self._calls:
            args, kwargs = tree_map(resolve_argument, call.arguments)
            tensors.update(zip(call.outputs, tensors_in(call.function(*args, **kwargs)), strict=True))
        return tensors[self._output].reshape(x.shape)

    def _get_input_dtype(self, traced: Value, x: Tensor) -> torch.dtype:
        """A half-precision decoder may keep its residual stream in float32."""
        return x.dtype if traced.tensor.dtype == self._dtype else torch.promote_types(x.dtype, traced.tensor.dtype)
