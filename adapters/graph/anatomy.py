"""What is worked out once about a decoder's graphs, for all its copies."""

import zlib
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from ..errors import Unsupported, describe
from ..sites import Structure
from ..weights import Role, WeightRule
from . import precision
from .graph import Graph, view_as_numpy
from .insides import Insides, read_insides
from .layout import Layout
from .lowering import unfused
from .quantisation import dequantised
from .runtime import Value
from .signature import Signature
from .stated import Stated
from .trace import GraphTrace

Feeds = dict[str, Value]


class Anatomy:
    """`feeds` holds a call that each graph has accepted, or why there is none."""

    def __init__(
        self,
        graphs: Sequence[Graph],
        signatures: Sequence[Signature],
        layout: Layout,
        feeds: Sequence[Feeds | str],
        *,
        quantised: bool,
    ) -> None:
        self._graphs, self._signatures, self._feeds, self._quantised = graphs, signatures, feeds, quantised
        self.unshared_layout, self.stated = layout, Stated()
        self._readable: dict[int, Graph] = {}
        self._real: dict[int, Graph] = {}
        self._insides: dict[int, Insides | str] = {}

    def real(self, index: int) -> Graph:
        """With no fused add-and-norm and no integer arithmetic: what the graph stands for."""
        if index not in self._real:
            graph = unfused(self._graphs[index])
            self._real[index] = dequantised(graph, clip=True) if self._quantised else graph
        return self._real[index]

    def readable(self, index: int) -> Graph:
        """With no calibrated ranges either, since the laws feed the blocks values of their own."""
        if index not in self._readable:
            clips = any(node.op_type == "QuantizeLinear" for node in self._graphs[index].nodes)
            self._readable[index] = dequantised(unfused(self._graphs[index]), clip=False) if clips else self.real(index)
        return self._readable[index]

    def insides(self, index: int) -> Insides:
        if index not in self._insides:
            self._insides[index] = self._read(index)
        if isinstance(found := self._insides[index], str):
            raise Unsupported(found)
        return found

    def get_trace_error(self) -> str | None:
        """Why a graph that runs cannot be traced, or None. If the graph itself raises, the laws report that."""
        for index, feeds in enumerate(self._feeds):
            try:
                self.insides(index)
            except Unsupported as error:
                if not isinstance(feeds, str):
                    return str(error)
        return None

    def _read(self, index: int) -> Insides | str:
        feeds, signature = self._feeds[index], self._signatures[index]
        if isinstance(feeds, str):
            return f"The graph cannot be traced, as {feeds}."
        try:
            return read_insides(GraphTrace(self.readable(index), signature, feeds), self._graphs[index], signature)
        except Exception as error:
            return f"Tracing the graph on the CPU raised {describe(error)}."

    def structure(self) -> Structure:
        if not (structure := self.insides(0).structure).blocks:
            raise Unsupported("No residual stream was found between the graph's input and its output.")
        return self.stated.holding(structure)

    def types(self, index: int) -> precision.Types:
        return self.insides(index).types

    def widens_partly(self, index: int) -> bool:
        graph = self.real(index)
        return any(precision.lacks_float64(node, graph, self.types(index)) for node in graph.nodes)

    def roles(self, rule: WeightRule) -> list[dict[str, tuple[str, Role]]]:
        """For each graph, its weights with the name that seeds their redrawing, and their role."""
        if self._quantised and not rule.nudge:
            raise Unsupported("A quantised graph's weights cannot be redrawn.")
        uses = [
            [(name, role) for name, role in self.insides(index).uses if name in graph.weights]
            for index, graph in enumerate(self._graphs)
        ]
        if len(uses) == 1:
            return [{name: (name, role) for name, role in reversed(uses[0])}]
        # A prefill and its step name one weight differently, so they are paired by value.
        keyed = [
            [(name, (_fingerprint(graph.weights[name]), role)) for name, role in reversed(each)]
            for graph, each in zip(self._graphs, uses, strict=True)
        ]
        if Counter(use for _, use in keyed[0]) != Counter(use for _, use in keyed[1]):
            raise Unsupported("The prefill and the decoding step hold their weights in different forms.")
        return [dict(each) for each in keyed]


def _fingerprint(weight: Tensor) -> str:
    return f"{tuple(weight.shape)}:{zlib.crc32(view_as_numpy(weight).data)}"
