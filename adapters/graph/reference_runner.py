"""Running a graph on ONNX's reference operators, to tell a bug in onnxruntime's kernels from a bug in the graph."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy
import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import OrtValue

from .graph import CODES, DTYPES, Graph, port, reads, subgraphs
from .runtime import PLAIN, Runner, Value, as_tensor

Kernel = Callable[[Mapping[str, Value]], dict[str, Value]]  # from a node's inputs to its outputs, by name
_HALF_DTYPES = (torch.float16, torch.bfloat16)


class ReferenceRunner(Runner):
    """A node without a reference implementation, such as a contrib operator, still runs in onnxruntime."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.types = PLAIN.open(replace(graph, outputs=tuple(graph.makers))).types
        self.types |= {name: CODES[weight.dtype] for name, weight in graph.weights.items()}
        self._steps = [self._build_step(node) for node in graph.nodes]

    def _build_step(self, node: NodeProto) -> tuple[list[str], Kernel]:
        input_names = [name for name in dict.fromkeys(reads(node)) if name in self.types]
        output_names = tuple(filter(None, node.output))
        has_torch_types = all(self.types.get(name) in DTYPES for name in (*node.input, *node.output) if name)
        if has_torch_types and not any(subgraphs(node)):
            with suppress(NotImplementedError, RuntimeError):  # how onnx reports an operator that it lacks
                outputs = [ValueInfoProto(name=name) for name in output_names]
                graph = helper.make_graph([node], "node", [ValueInfoProto(name=name) for name in input_names], outputs)
                evaluator = ReferenceEvaluator(graph, opsets=dict(self._graph.opsets))
                return input_names, partial(self._run_reference, evaluator)
        inputs = tuple(port(name, self.types[name]) for name in input_names)
        runner = PLAIN.open(replace(self._graph, nodes=(node,), weights={}, inputs=inputs).computing(output_names))
        fetched = [name for name in output_names if self.types[name] in DTYPES]
        kept = dict.fromkeys(name for name in output_names if name not in fetched)
        return input_names, partial(runner.run, fetch=fetched, keep=kept)

    def _run_reference(self, evaluator: ReferenceEvaluator, inputs: Mapping[str, Value]) -> dict[str, Value]:
        """Half precision is computed in float32, and each output is rounded."""
        tensors = {name: as_tensor(value) for name, value in inputs.items()}
        arrays = {name: (x.float() if x.dtype in _HALF_DTYPES else x).numpy() for name, x in tensors.items()}
        with numpy.errstate(all="ignore"):
            results = evaluator.run(None, arrays)
        outputs: dict[str, Value] = {}
        for name, result in zip(evaluator.output_names, results, strict=True):
            array = numpy.array(result, numpy.float32 if self.types[name] == TensorProto.BFLOAT16 else None)
            outputs[name] = torch.from_numpy(array).to(DTYPES[self.types[name]])
        return outputs

    def run(
        self, feeds: Mapping[str, Value], fetch: Sequence[str], keep: Mapping[str, OrtValue | None] = {}
    ) -> dict[str, Value]:
        values: dict[str, Value] = dict(self._graph.weights)
        values |= {name: as_tensor(value).to(DTYPES[self.types[name]]) for name, value in feeds.items()}
        for input_names, kernel in self._steps:
            values |= kernel({name: values[name] for name in input_names})
        return {name: values[name] for name in (*fetch, *keep)}
