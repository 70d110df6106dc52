"""Tracing a decoder into an ONNX model."""

import hashlib
import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace

import onnx_ir as ir
import torch

from ..errors import AdapterError, Unsupported, describe, without_logging
from ..graph.loading import BRANCH
from ..graph.stated import METADATA_KEY, Stated
from ..protocol import Adapter
from ..torch_module import ModuleAdapter
from ..torch_module.cache_parts import CachePart
from .branching import symbolic_sizes
from .direct import tracer
from .direct.sizes import Untraceable
from .flat import BATCH, LENGTH, PAST, TOTAL, FlatDecoder
from .turns import Turns

OPSET = 18
_ALWAYS_CROSSED, _UNBOUNDED = 3, 2**31  # sizes
_ONE_AT_A_TIME = threading.Lock()  # patches must be undone in order, and torch's exporter is not for two threads
_NO_CACHE = "Give --no-cache to export whole passes alone."


class Tracing:
    """One decoder, for either tracer."""

    def __init__(self, source: Adapter, *, cache: bool) -> None:
        if not isinstance(source, ModuleAdapter):
            raise AdapterError(f"{source.traits.name} is not a PyTorch module, so it cannot be exported.")
        if source.traits.dtype not in (torch.float32, torch.float16):
            raise AdapterError(
                f"An export is in float32 or float16, and the decoder is {source.traits.dtype}. Give --dtype."
            )
        self.adapter = adapter = source.for_export()
        self.parts: list[CachePart] = []
        self.turns = Turns()  # by either tracer's word
        if adapter.traits.by_steps:
            raise AdapterError(f"{source.traits.name} takes one token a call, so it has no whole pass to export.")
        if cache and adapter.convention.refeeds:
            raise AdapterError(f"The cache cannot be exported, as each step wants every token so far. {_NO_CACHE}")
        if cache and adapter.convention.has_cache:
            try:
                self.parts = adapter.cache_parts()
            except (Unsupported, AdapterError) as reason:
                raise AdapterError(f"The cache cannot be exported. {reason} {_NO_CACHE}") from None

    def directly(self) -> ir.Model | None:
        """None if the decoder needs torch's exporter."""
        try:
            return self._model(_directly)
        except Untraceable:
            return None

    def by_torch(self) -> ir.Model:
        return self._model(_by_torch)

    def _model(self, trace: Callable[[FlatDecoder, Turns], ir.Model]) -> ir.Model:
        adapter, parts, limits = self.adapter, self.parts, self.adapter.traits.limits
        with _ONE_AT_A_TIME:
            model = trace(FlatDecoder(adapter, parts, takes_past=bool(parts)), self.turns)
            if parts and limits.chunk == 1:  # its step cannot take a prompt
                model = _merged(trace(FlatDecoder(adapter, parts, takes_past=False), self.turns), model)
        length = limits.length or _own_limit(adapter)
        # A check crosses each landmark, or says that it did not.
        turns = {size for size in self.turns.lengths if _ALWAYS_CROSSED < size < (length or _UNBOUNDED)}
        stated = Stated(
            limits=replace(limits, length=length, landmarks=tuple(sorted({*limits.landmarks, *turns}))),
            aligns_padding=adapter.traits.aligns_padding,
            spec=adapter.spec.stated() if adapter.spec else None,
        )
        model.metadata_props[METADATA_KEY] = stated.model_dump_json(exclude_defaults=True)
        return model


def _own_limit(adapter: ModuleAdapter) -> int | None:
    """One that an explicit check states, which the trace drops. A graph shows its own tables."""
    probed = 130
    return longest if (longest := adapter.longest(probed)) < probed else None


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter's warnings are about torch's own insides. What they could hint at, the laws check."""
    with without_logging(), warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def _directly(flat: FlatDecoder, turns: Turns) -> ir.Model:
    try:
        with _quiet(), flat.adapter.running(), symbolic_sizes(flat.module):
            model = tracer.trace(flat, OPSET, turns)
    except Exception as error:
        raise Untraceable(describe(error)) from error
    _name_ports(model.graph, flat)
    return model


def _by_torch(flat: FlatDecoder, turns: Turns) -> ir.Model:
    examples, free_axes = zip(*flat.examples.values(), strict=True)
    automatic = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free_axes]
    try:
        with _quiet(), flat.adapter.running(), symbolic_sizes(flat.module):
            flat(list(examples))
            flat.branches.recording = False
            program = torch.onnx.export(
                flat.eval(),
                (list(examples),),
                input_names=list(flat.examples),
                output_names=flat.outputs,
                dynamic_shapes=(automatic,),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        lines = describe(cause).splitlines()
        place = lines[-1][lines[-1].rfind(" (") :] if len(lines) > 1 and lines[-1].endswith(")") else ""
        raise AdapterError(f"torch cannot export {flat.adapter.traits.name}: {lines[0]}{place}") from error
    assert program is not None
    graph = program.model.graph
    assert program.exported_program
    ranges = program.exported_program.range_constraints
    frozen = {str(symbol): int(bounds.lower) for symbol, bounds in ranges.items() if bounds.lower == bounds.upper}
    for symbol, bounds in ranges.items():
        if bounds.upper < _UNBOUNDED:
            is_batch = str(symbol) == _sizes(graph.inputs[0])[0]
            (turns.batches if is_batch else turns.lengths).add(int(bounds.upper))
    for value, axes in zip(graph.inputs, free_axes, strict=True):
        for axis, name in axes.items():
            if isinstance(size := frozen.get(str(_sizes(value)[axis]), _sizes(value)[axis]), int):
                advice = f" {_NO_CACHE}" if name == PAST else ""
                raise AdapterError(
                    f"Tracing {flat.adapter.traits.name} freezes {name} at {size}, so the graph would take no other. "
                    f"Its code turns that size into a Python number, as int() or a loop over it does.{advice}"
                )
    _name_ports(graph, flat)
    for node in ir.traversal.RecursiveGraphIterator(graph):
        node.metadata_props.clear()  # stack traces, with this machine's paths
        for value in node.outputs:
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = None  # in the tracer's names, and true only of its example's branch
    return program.model


def _name_ports(graph: ir.Graph, flat: FlatDecoder) -> None:
    for value, (_, axes) in zip(graph.inputs, flat.examples.values(), strict=True):
        _name_axes(value, axes)
    batch = {0: BATCH} if flat.batch > 1 else {}
    _name_axes(graph.outputs[0], batch | {1: LENGTH})
    for value in graph.outputs[1:]:
        _name_axes(value, batch | {2: TOTAL})


def _sizes(value: ir.Value) -> list[int | str]:
    return [int(str(size)) if str(size).isdecimal() else str(size) for size in value.shape or ()]


def _name_axes(value: ir.Value, names: dict[int, str]) -> None:
    sizes = enumerate(_sizes(value))
    value.shape = ir.Shape([size if isinstance(size, int) else names.get(axis, size) for axis, size in sizes])


def _merged(prefill: ir.Model, step: ir.Model) -> ir.Model:
    """One model that runs either graph, as optimum's merged decoders do."""
    free = {value.name: value for value in prefill.graph.inputs}
    inputs = {}
    for value in step.graph.inputs:
        shape = (value if value.name == "attention_mask" else free.get(value.name, value)).shape
        inputs[value.name] = ir.Value(name=value.name, type=value.type, shape=shape)
    outputs = [ir.Value(name=each.name, type=each.type, shape=each.shape) for each in prefill.graph.outputs]
    weights: dict[bytes, ir.Value] = {}
    for prefix, graph in (("prefill", prefill.graph), ("step", step.graph)):
        for value in graph.inputs:
            ir.convenience.replace_all_uses_with(value, inputs[value.name])
        graph.inputs.clear()
        for value in list(graph.initializers.values()):
            tensor = value.const_value
            assert tensor is not None
            key = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode() + tensor.tobytes()).digest()
            shared = ir.Value(name=f"{prefix}.{value.name}", type=value.type, shape=value.shape, const_value=tensor)
            ir.convenience.replace_all_uses_with(value, weights.setdefault(key, shared))
        graph.initializers.clear()
        for node in graph:
            for value in node.outputs:
                value.name = f"{prefix}.{value.name}"
    flag = ir.Value(name=BRANCH, type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([1]))
    choice = ir.node("If", [flag], {"then_branch": step.graph, "else_branch": prefill.graph}, outputs=outputs)
    whole = ir.Graph(
        [*inputs.values(), flag],
        outputs,
        nodes=[choice],
        initializers=list(weights.values()),
        opset_imports=step.opset_imports,
        name="decoder",
    )
    return ir.Model(whole, ir_version=step.ir_version, producer_name=step.producer_name)
