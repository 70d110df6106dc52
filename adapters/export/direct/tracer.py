"""Running a decoder once, while each of its operators is written down."""

import builtins
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...graph.graph import CODES
from ..flat import BATCH, LENGTH, PAST, TOTAL, FlatDecoder
from ..patching import standing_in
from ..turns import Turns
from . import arithmetic, layers, movement  # noqa: F401  # they fill RULES
from .sizes import Builder, Formula, Size, Untraceable, example_of, require, total
from .values import RULES, Call, Made, Traced

# What a tensor says of itself at any size. A branch on its values goes the way of the example.
_FACTS = {"dtype", "device", "ndim", "dim", "requires_grad", "is_cuda", "is_floating_point", "__bool__", "equal"}
_IR_VERSION = 10
_FORMULAS: dict[str, Formula] = {
    BATCH: lambda sizes: sizes.batch,
    LENGTH: lambda sizes: sizes.length,
    PAST: lambda sizes: sizes.past,
    TOTAL: total,
}


class _Tracer(TorchFunctionMode):
    def __init__(self, graph: Builder) -> None:
        super().__init__()
        self.graph = graph
        self.known: dict[int, Traced] = {}  # each holds its tensor, so that no id is used again

    def hold(self, tensor: Tensor, name: str | None = None) -> None:
        """A weight if it has a name, and otherwise a constant."""
        if id(tensor) not in self.known:
            value = self.graph.store(tensor, name)
            self.known[id(tensor)] = Traced(tensor, value, tuple(tensor.shape), is_constant=name is None)

    def of(self, tensor: Tensor) -> Traced:
        require(type(tensor) in (Tensor, nn.Parameter) and id(tensor) in self.known, "a tensor of unknown origin")
        return self.known[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS or func in (torch.sym_min, torch.sym_max):
            return func(*args, **kwargs)
        if name == "shape" or func is Tensor.size:
            shape, axes = torch.Size(self.of(args[0]).shape), [*args[1:], *kwargs.values()]  # type: ignore[arg-type]
            return shape[axes[0]] if axes else shape
        if func is Tensor.numel:
            return math.prod(self.of(args[0]).shape)
        if func is Tensor.__len__:
            return operator.index(self.of(args[0]).shape[0])
        if name == "mT" or (name == "T" and args[0].ndim == 2):
            func, args = Tensor.transpose, (args[0], -2, -1)
        operands: list[Traced | Size] = []

        def traced(leaf: Any) -> Any:
            leaf = self.of(leaf) if isinstance(leaf, Tensor) else leaf
            operands.extend([leaf] if isinstance(leaf, Traced | Size) else [])
            return leaf

        arguments, keywords = _mapped(traced, (args, kwargs))
        if func not in RULES and not operands and name in ("_set_grad_enabled", "promote_types"):
            return func(*args, **kwargs)
        require(func in RULES, name)
        require(not kwargs.get("inplace") and "out" not in kwargs, f"{name} in place")
        require(not torch.is_autocast_enabled("cpu"), "autocast")
        result = func(*_mapped(example_of, args), **_mapped(example_of, kwargs))
        results = [result] if isinstance(result, Tensor) else result
        if all(isinstance(each, Traced) and each.is_constant for each in operands):
            for each in results:
                self.hold(each)
            return result
        try:
            made = RULES[func](Call(self.graph, func, result), *arguments, **keywords)
            for each, part in zip(results, [made] if isinstance(result, Tensor) else made, strict=True):
                self._note(each, part)
        except Exception as error:
            raise Untraceable(f"{name} with these arguments") from error
        return result

    def _note(self, result: Tensor, made: Made) -> None:
        value, sizes = made
        shape = tuple(
            self.graph.size(value, axis, result.shape[axis]) if size is None else size
            for axis, size in enumerate(sizes)
        )
        require(tuple(map(example_of, shape)) == result.shape, "a shape that its rule did not foresee")
        self.known.setdefault(id(result), Traced(result, value, shape))


def _mapped(function: Callable[[Any], Any], held: Any) -> Any:
    if isinstance(held, tuple | list):
        return (list if isinstance(held, list) else tuple)(_mapped(function, each) for each in held)
    if isinstance(held, dict):
        return {key: _mapped(function, each) for key, each in held.items()}
    if isinstance(held, slice):
        return slice(*map(function, (held.start, held.stop, held.step)))
    return function(held)


@contextmanager
def _as_under_export() -> Iterator[None]:
    """The decoder takes the paths that it keeps for exporters, and the lesser of two sizes is no branch."""

    def extreme(usual: Any, symbolic: Any) -> Any:
        def function(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 1:
                args = (list(args[0]),)
            values = args[0] if len(args) == 1 else args
            is_free = not kwargs and any(isinstance(each, Size) for each in values)
            return reduce(symbolic, values) if is_free else usual(*args, **kwargs)

        return function

    with ExitStack() as patches:
        for home, name, stand_in in (
            (builtins, "min", extreme(min, torch.sym_min)),
            (builtins, "max", extreme(max, torch.sym_max)),
            (torch.compiler, "is_compiling", lambda: True),
            (torch.compiler, "is_exporting", lambda: True),
            (torch.onnx, "is_in_onnx_export", lambda: True),
        ):
            patches.enter_context(standing_in(home, name, getattr(home, name), stand_in))
        yield


def trace(flat: FlatDecoder, opset: int, turns: Turns) -> ir.Model:
    """The adapter must be running. Raises `Untraceable`, or whatever the decoder makes of a free size."""
    tracer, state = _Tracer(Builder(turns)), flat.adapter.state
    for name, weight in state.parameters().items():
        tracer.hold(weight, f"module.{name}")
    for constant in (*state.held(), *(flat.held.values() if flat.takes_past else ())):
        if isinstance(constant, Tensor):
            tracer.hold(constant)
    free: dict[str, Size] = {}
    for name, (example, axes) in flat.examples.items():
        value, shape = ir.Value(name=name), list(example.shape)
        for axis, size in axes.items():
            shape[axis] = free.setdefault(size, tracer.graph.size(value, axis, shape[axis], _FORMULAS[size]))  # type: ignore[call-overload]
        tracer.known[id(example)] = Traced(example, value, tuple(shape))
    examples = [example for example, _ in flat.examples.values()]
    with _as_under_export(), tracer:
        results = flat(examples)
    inputs, outputs = [_port(tracer.of(each)) for each in examples], []
    for name, result in zip(flat.outputs, map(tracer.of, results), strict=True):
        value = result.value
        while value.producer() is None or value in outputs:
            value = tracer.graph.op("Identity", value)
        value.name = name
        outputs.append(_port(Traced(result.example, value, result.shape)))
    graph = _finished(tracer.graph, inputs, outputs, opset)
    return ir.Model(graph, ir_version=_IR_VERSION, producer_name="decodercheck")


def _port(traced: Traced) -> ir.Value:
    value = traced.value
    value.dtype = ir.DataType(CODES[traced.example.dtype])
    value.shape = ir.Shape([repr(size) if isinstance(size, Size) else size for size in traced.shape])
    return value


def _finished(built: Builder, inputs: list[ir.Value], outputs: list[ir.Value], opset: int) -> ir.Graph:
    """Only what the outputs need. A weight that is only ever transposed is stored so."""
    needed: Counter[ir.Value | None] = Counter(outputs)
    nodes = []
    for node in reversed(built.nodes):
        if needed[node.outputs[0]]:
            nodes.append(node)
            needed.update(node.inputs)
    stored = {value: tensor for value, tensor in built.stored.items() if needed[value]}
    kept = []
    for node in reversed(nodes):
        source, result = node.inputs[0], node.outputs[0]
        if node.op_type == "Transpose" and source in stored and needed[source] == 1 and result not in outputs:
            assert source is not None
            folded = ir.Value(name=f"{source.name}.transposed")
            stored[folded] = stored.pop(source).permute(*node.attributes["perm"].as_ints())
            ir.convenience.replace_all_uses_with(result, folded)
        else:
            kept.append(node)
    for value, tensor in stored.items():
        value.const_value = ir.Tensor(tensor.numpy(force=True), name=value.name)
    return ir.Graph(inputs, outputs, nodes=kept, initializers=list(stored), opset_imports={"": opset}, name="decoder")
