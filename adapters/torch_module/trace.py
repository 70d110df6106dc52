"""One forward pass, recorded as a graph of operators under a tree of module calls."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dataflow.attention import is_attention_product
from ..dataflow.nodes import RESHAPING, Node, upstream
from ..sites import WeightSlice
from .convention import Convention
from .interception import Arguments, intercepting
from .precision import OperatorMode
from .tensors import first_float, local, main_output, tensors_in
from .weight_slices import describe_slice

_ELEMENTWISE = ("add", "sub", "mul", "div")
_LOOKUPS = ("embedding", "index", "index_select", "mm")  # mm: of one-hot tokens
_FUSED_NORMS = ("native_layer_norm", "fused_rms_norm")
# A default such as rms_norm's follows the dtype, so it declares no epsilon.
_MACHINE_EPSILONS = {torch.finfo(dtype).eps for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


class Span(NamedTuple):
    """Where the two ends of a run of calls can be seen. Each call goes by its name and occurrence."""

    first: tuple[str, int]  # takes its input
    last: tuple[str, int]  # returns its output, or is the next to take it
    last_takes: bool
    ends_early: bool = False  # no call shows its output, so its last sublayer's stands in


@dataclass(eq=False)
class Call:
    name: str
    module: nn.Module
    occurrence: int
    start: int
    arguments: int  # how many tensors it was given
    input: Node | None
    input_shape: tuple[int, ...]
    end: int = 0
    output: Node | None = None
    output_shape: tuple[int, ...] = ()
    children: list["Call"] = field(default_factory=list)
    streams: int = 1  # how many different tensors of hidden states it was given
    span: "Span | None" = None  # for a block that is no module

    @property
    def key(self) -> tuple[str, int]:
        return self.name, self.occurrence

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Trace(OperatorMode):
    """Values are keyed by their memory, so a view is its base and an in-place operator moves it on."""

    def __init__(
        self, module: nn.Module, x: Tensor, memory: Tensor | None, run: Callable[[], object], convention: Convention
    ) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._held: dict[int, tuple[Tensor, Node]] = {}
        self.arguments = module, x, memory, run, convention
        self.weight_slices: dict[Node, tuple[WeightSlice, ...]] = {}  # that an operator reads, or a constant is from
        self._scalars: dict[Node, float] = {}  # an operator's float argument
        self._hidden: set[Node] = set()  # values that are computed from hidden states
        self._parameters = dict(module.named_parameters())
        for name, weight in self._parameters.items():
            self._hold(weight, Node(-1, "parameter", parameters=frozenset([name]), width=_width(weight)))
        self.input = Node(-1, "input", active=True, width=_width(x))
        self._hold(x, self.input)
        self.grid = sorted(x.shape[:2])
        self.compared_ids: set[int] = set()  # numbers that the input is compared with
        if memory is not None:
            self._hold(memory, Node(-1, "memory", active=True, from_memory=True))
        self._seen: Counter[str] = Counter()
        self._open: list[Call] = []
        with (
            intercepting(
                dict(module.named_modules()), self._enter, self._leave, functions=True, method=convention.method
            ),
            self,
        ):
            result = run()
        self.output = output = self._node(main_output(result, convention.output_width))
        # Empty if the dataflow was lost, as in an operator that bypasses the dispatcher.
        self.used = upstream([output], through_projections=True) if output and output.active else set()
        self._held.clear()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dispatched_op = func.overloadpacket.__name__.strip("_")
        op = _get_equivalent_op(dispatched_op, args)
        fused_sum = self._record_fused_sum(op, args, kwargs)
        result = func(*args, **kwargs)
        if fused_sum:
            self._hold(result, fused_sum)
        if func.is_view or fused_sum:
            return result
        borrows_shape = op.endswith("_like") or op.startswith("new_")
        operands = [] if borrows_shape else list(tensors_in([args, kwargs]))
        parents = tuple(filter(None, map(self._node, operands)))
        parameters = frozenset[str]().union(*(parent.parameters for parent in parents))
        node = Node(len(self.nodes), op, parents, any(p.active for p in parents), any(p.from_memory for p in parents))
        slices = [(operand, part) for operand in operands for part in self._get_source_slices(operand)]
        if slices:
            self.weight_slices[node] = tuple(dict.fromkeys(part for _, part in slices))
        if not node.active:
            node.parameters = parameters
        elif op not in _ELEMENTWISE:
            # One row of a stacked tensor of gains or biases is no matrix.
            node.matrices = frozenset(
                part.parameter for operand, part in slices if operand.ndim > 1 and is_matrix(part)
            )
        if scalars := [argument for argument in args if type(argument) is float]:
            self._scalars[node] = scalars[0]
        if op in ("eq", "ne", "gt") and len(parents) == 1 and self._is_input(parents[0]) and type(args[1]) is int:
            self.compared_ids.add(args[1])
        node.width = _width(next(tensors_in(result), None))
        if dispatched_op == "convolution" != op:
            node.width = result.shape[1]  # channels precede positions
        self._mark_lookup(node)
        if args and is_attention_product(node) and isinstance(left := args[op == "baddbmm"], Tensor):
            node.summed = _width(left)
        self.nodes.append(node)
        # A collective fills its first argument, and need not return it.
        for tensor in tensors_in([result, args[0] if func.namespace == "c10d" else None]):
            self._hold(tensor, node)
        return result

    def _record_fused_sum(self, op: str, args: Any, kwargs: dict[str, Any]) -> Node | None:
        """Record an operator that scales and adds as separate operators, so that a scaled skip connection shows."""

        def multiply(tensor: Tensor, factor: Any) -> Tensor:
            return self.run(torch.ops.aten.mul.Tensor, (tensor, factor), {})

        if op == "addcmul":
            terms = args[0], multiply(args[1], args[2])
        elif op == "lerp":
            terms = multiply(args[0], args[2]), multiply(args[1], args[2])
        elif op == "add" and kwargs.get("alpha", 1) != 1 and isinstance(args[1], Tensor):
            terms = args[0], multiply(args[1], kwargs["alpha"])
        else:
            return None
        return self._node(self.run(torch.ops.aten.add.Tensor, terms, {}))

    def _mark_lookup(self, node: Node) -> None:
        """Rename `table[tokens]` to an embedding. An index that is computed from hidden states selects experts."""
        is_from_hidden = any(parent in self._hidden or parent.from_memory for parent in node.parents)
        is_lookup = node.op in _LOOKUPS and (node.matrices or self.input in node.parents)
        if is_lookup and node.width and not (is_from_hidden or self.input.width):
            node.op = "embedding"
        if is_from_hidden or (node.active and node.width and node.op not in RESHAPING):
            self._hidden.add(node)

    def get_weight_slice(self, tensor: Tensor) -> WeightSlice | None:
        """Return the part of a parameter that `tensor` is a view of."""
        node = self._node(tensor)
        if node is None or node.op != "parameter":
            return None
        (name,) = node.parameters
        return describe_slice(name, self._parameters[name], tensor)

    def _get_source_slices(self, tensor: Tensor) -> tuple[WeightSlice, ...]:
        if part := self.get_weight_slice(tensor):
            return (part,)
        node = self._node(tensor)
        return self.weight_slices.get(node, ()) if node and not node.active else ()

    def find_epsilon(self, nodes: Iterable[Node]) -> float | None:
        """Return the constant that a norm's operators add to its statistic."""
        candidates = (node for node in nodes if node.op in _FUSED_NORMS or (node.op == "add" and node.width == 1))
        eps = next(filter(None, map(self._scalars.get, candidates)), None)
        return None if eps in _MACHINE_EPSILONS else eps

    def _is_input(self, node: Node) -> bool:
        return node is self.input or (node.op == "clone" and node.parents == (self.input,))

    def is_discarded(self, node: Node | None) -> bool:
        return bool(self.used) and node not in self.used

    def inside(self, call: Call) -> list[Node]:
        return self.nodes[call.start : call.end]

    def _hold(self, tensor: Tensor, node: Node) -> None:
        if tensor.numel():
            self._held[local(tensor).untyped_storage().data_ptr()] = tensor, node  # alive, so no address is reused

    def _node(self, tensor: Tensor | None) -> Node | None:
        held = None if tensor is None else self._held.get(local(tensor).untyped_storage().data_ptr())
        return held[1] if held else None

    def _enter(self, name: str, module: nn.Module, arguments: Arguments) -> Arguments:
        x, count = first_float(arguments), len(list(tensors_in(arguments)))
        call = Call(name, module, self._seen[name], len(self.nodes), count, self._node(x), _shape(x))
        if is_plain_group_norm(module) and set(call.input_shape[2:]) == {1}:
            call.input_shape = call.input_shape[:2]  # [tokens, channels, 1]
        call.streams = len({local(each).data_ptr() for each in tensors_in(arguments) if self._is_like(each, x)})
        self._seen[name] += 1
        if self._open:
            self._open[-1].children.append(call)
        else:
            self.root = call
        self._open.append(call)
        return arguments

    def _is_like(self, tensor: Tensor, x: Tensor | None) -> bool:
        """Hidden states of the same tokens and width, or a stack of them."""
        if x is None or not (node := self._node(tensor)) or not node.active or not tensor.is_floating_point():
            return False
        return tensor.shape[:2] == x.shape[:2] and tensor.shape[-1:] == x.shape[-1:]

    def _leave(self, name: str, result: Any) -> Any:
        call, y = self._open.pop(), first_float(result)
        call.end, call.output, call.output_shape = len(self.nodes), self._node(y), _shape(y)
        if is_plain_group_norm(call.module):
            call.output_shape = call.input_shape
        return result


def _get_equivalent_op(op: str, args: Any) -> str:
    """Return the operator that a pointwise convolution or a one-group norm of each token is equal to, or else `op`."""
    if op == "convolution":
        _, weight, _, stride, padding, _, is_transposed, _, group_count = args
        is_pointwise = {*weight.shape[2:], *stride, group_count} == {1} and not any(padding) and not is_transposed
        return "addmm" if is_pointwise else op
    if op == "native_group_norm":
        position_count, group_count = args[5:7]
        return "native_layer_norm" if position_count == group_count == 1 else op
    return op


def is_plain_group_norm(module: nn.Module) -> bool:
    """Return whether it is torch's GroupNorm, which takes its channels on axis 1."""
    return type(module).forward is nn.GroupNorm.forward


def is_matrix(weight: Tensor | WeightSlice) -> bool:
    return len(weight.shape) == 2 or sum(size > 1 for size in weight.shape) >= 2


def _width(tensor: Tensor | None) -> int:
    return (1, *tensor.shape)[-1] if tensor is not None and tensor.is_floating_point() else 0


def _shape(tensor: Tensor | None) -> tuple[int, ...]:
    return () if tensor is None else tuple(tensor.shape)
