"""The adapter for ONNX graphs."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from onnx import TensorProto
from torch import Tensor

from .. import probing
from ..errors import AdapterError, Unsupported, describe
from ..protocol import Adapter, Observation, Session, Traits
from ..sites import Site, Structure
from ..timing import Shape, Timer
from ..weights import WeightRule
from . import insides, precision, retyping
from .anatomy import Anatomy
from .graph import Graph
from .layout import Layout
from .overflow import first_not_finite
from .reference_runner import ReferenceRunner
from .runtime import CPU, PLAIN, Runner, Runtime
from .session import GraphSession, Stage
from .signature import Signature
from .timing import GraphTimer, runners_to_time

Convert = Callable[[Graph, precision.Types], Graph]
_RUNTIME_AT_FAULT = f"the runtime, onnxruntime {onnxruntime.__version__}: the law holds with ONNX's reference operators"
_READS_TABLES = ("Gather", "GatherND", "Slice", "RotaryEmbedding", "GroupQueryAttention")


class GraphAdapter(Adapter):
    """The decoder itself runs in the sessions that it was opened with. Each copy is a graph rewritten from it."""

    anatomy: Anatomy
    sources: Sequence[Path | bytes]
    tokenizer: Path | None = None
    timed_runners: Sequence[Runner] = ()

    def __init__(
        self, traits: Traits, graphs: Sequence[Graph], stages: Sequence[Stage], layout: Layout, runtime: Runtime
    ) -> None:
        self.traits, self.graphs, self.layout, self.runtime = traits, graphs, layout, runtime
        self.signatures: list[Signature] = [stage.signature for stage in stages]
        self.weights = [graph.weights for graph in graphs]
        self._convert: Convert | None = None
        self._plain: GraphAdapter | None = None
        self._uses_reference_operators = False
        self._runners: dict[object, Runner | str] = {index: stage.runner for index, stage in enumerate(stages)}

    def _copy(self, runtime: Runtime | None = None, convert: Convert | None = None) -> "GraphAdapter":
        other = copy.copy(self)
        other.runtime, other._convert, other._runners = runtime or self.runtime, convert or self._convert, {}
        other._plain = None
        if runtime:
            other.traits = replace(self.traits, device=runtime.device, rounding=None)
        if convert:
            other.layout = self.anatomy.unshared_layout
        return other

    def _runner(self, key: object, build: Callable[[], Graph], runtime: Runtime | None = None) -> Runner:
        if key not in self._runners:
            try:
                open_runner = ReferenceRunner if self._uses_reference_operators else (runtime or self.runtime).open
                self._runners[key] = open_runner(build())
            except AdapterError as error:
                self._runners[key] = f"A rewritten copy of the graph does not run. {error}"
        if isinstance(runner := self._runners[key], str):
            raise Unsupported(runner)
        return runner

    def _weighted(self, graph: Graph, index: int) -> Graph:
        return replace(graph, weights={name: self.weights[index].get(name, own) for name, own in graph.weights.items()})

    def _graph(self, index: int) -> Graph:
        if self._convert is None:
            return self._weighted(self.graphs[index], index)
        return self._convert(self._weighted(self.anatomy.real(index), index), self.anatomy.types(index))

    def _session(self, batch: int, memory: Tensor | None, layout: Layout, stages: int = 2) -> GraphSession:
        chosen = [
            Stage(signature, self._runner(index, partial(self._graph, index)))
            for index, signature in enumerate(self.signatures[:stages])
        ]
        return GraphSession(chosen, layout, batch, memory, self.traits.dtype if self._convert else None)

    def forward(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        stages = 2 if x.shape[1] > (self.signatures[0].x.fixed(1) or x.shape[1]) else 1

        def upto(end: int) -> Tensor:
            session = self._session(len(x), memory, self.anatomy.unshared_layout, stages)
            return session.step(x[:, :end], keep if keep is None else keep[:, :end])

        return probing.every_position(upto, x, self.traits)

    def forward_with_grad(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        raise Unsupported("A graph records no gradients.")

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None) -> Tensor:
        raise Unsupported("A graph has no greedy loop of its own.")

    def session(self, batch: int, memory: Tensor | None = None) -> Session:
        step = self.signatures[-1]
        if not self.layout.slots:
            raise Unsupported("The graph takes no cache. Export it with past and present tensors.")
        if self.layout.fixed_past and step.x.fixed(1) and not (step.port("mask") or self.layout.in_place):
            raise Unsupported(f"The graph takes only a past of {self.layout.fixed_past}, and no mask to hide filler.")
        return self._session(batch, memory, self.layout)

    def timer(self, shape: Shape) -> Timer:
        self.timed_runners = self.timed_runners or runners_to_time(self)
        return GraphTimer(self, shape, self.timed_runners)

    def longest(self, wanted: int) -> int:
        if self.traits.limits.length:
            return super().longest(wanted)
        tables = {
            size
            for graph in self.graphs
            for node in graph.nodes
            if node.op_type in _READS_TABLES
            for name in node.input
            for size in graph.stored_shape(name)[: None if node.op_type == "Slice" else -1]
        }
        # A GPU reads past the end of a table without a word.
        probe = self if self.runtime.provider == CPU else self._copy(PLAIN)

        def run(length: int) -> None:
            x, memory = probing.sample(probe, 1, length)
            probe._session(1, memory, self.anatomy.unshared_layout).step(x)

        return probing.largest_accepted(run, 2, wanted, tables)

    def structure(self) -> Structure:
        return self.anatomy.structure()

    def observe(
        self,
        x: Tensor,
        sites: Collection[Site],
        *,
        memory: Tensor | None = None,
        feed: Mapping[Site, Tensor] | None = None,
        silence: Collection[Site] = (),
    ) -> dict[Site, Observation]:
        found, signature = self.anatomy.insides(0), self.signatures[0]
        if x.shape[1] > (signature.x.fixed(1) or x.shape[1]) and len(self.signatures) > 1:
            raise Unsupported("Only the prefill's insides can be watched.")

        def build() -> Graph:
            graph = insides.instrumented(self._weighted(self.anatomy.readable(0), 0), found, signature)
            return self._convert(graph, found.types) if self._convert else graph

        given = {found.ends[site][0]: value for site, value in (feed or {}).items()}
        replaced = given.keys() | {found.ends[site][1] for site in silence}
        extra: dict[str, Tensor] = {}
        for name in insides.replaceable(found):
            wanted, replacement = insides.controls(name)
            zeros = torch.zeros(*x.shape[:2], found.shapes[name][-1])
            extra |= {wanted: torch.tensor([name in replaced]), replacement: given.get(name, zeros)}
        taps = {
            site: (insides.as_used(first), (insides.as_used if site in silence else insides.as_made)(last))
            for site, (first, last) in found.ends.items()
            if site in sites
        }
        stage = Stage(signature, self._runner("instrumented", build, self.runtime.unoptimised()))
        session = GraphSession([stage], self.anatomy.unshared_layout, len(x), memory, None)
        try:
            seen = session.run(x, None, extra, list({name for pair in taps.values() for name in pair}))
        except RuntimeError as error:  # if the graph itself raises, the laws that only call it say so
            raise Unsupported(f"The graph's sites cannot be watched: {describe(error)}.") from error
        return {site: Observation(*(seen[name] for name in pair)) for site, pair in taps.items()}

    def run_site(self, site: Site, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        norm = self.anatomy.insides(0).norms[site]
        convert, runtime = self._convert, self.runtime
        if not convert and self._computes_wider() and len(norm.graph.nodes) > 1:
            convert, runtime = _strictly, PLAIN
        runner = self._runner(norm, lambda: convert(norm.graph, norm.types) if convert else norm.deployed, runtime)
        return norm.run(runner, x, weights)

    def _computes_wider(self) -> bool:
        return self.traits.dtype == torch.float16 and self.runtime.provider == CPU

    def variant(self, dtype: torch.dtype | None = None, weight_rule: WeightRule | None = None) -> "GraphAdapter":
        other = self._copy()
        if weight_rule:
            other.weights = [
                {**weights, **{name: weight_rule.apply(*use, weights[name]) for name, use in roles.items()}}
                for weights, roles in zip(self.weights, self.anatomy.roles(weight_rule), strict=True)
            ]
        return other._in(dtype) if dtype and dtype != self.traits.dtype else other

    def _in(self, dtype: torch.dtype) -> "GraphAdapter":
        """Float64 is a true copy. A half precision only stands in for an export in it, to measure a floor."""
        stages = range(len(self.graphs))
        graphs = [self._weighted(self.anatomy.real(index), index) for index in stages]
        if dtype == torch.float64:
            other, partly = self._copy(PLAIN, precision.widened), any(map(self.anatomy.widens_partly, stages))
            other.weights = [retyping.retyped(replace(graph, nodes=()), dtype).weights for graph in graphs]
            other.traits = replace(
                other.traits, dtype=dtype, rounding=torch.finfo(torch.float32).eps if partly else None
            )
            return other
        stored = {name for index in stages for name in self.anatomy.insides(index).stored}
        other = self._copy(PLAIN, lambda graph, _: retyping.rounding(graph, stored, dtype))
        other.weights = [
            {**graph.weights, **{name: graph.weights[name].to(dtype) for name, _ in self.anatomy.insides(index).uses}}
            for index, graph in enumerate(graphs)
        ]
        other.traits = replace(other.traits, dtype=dtype)
        return other

    def plain(self) -> "GraphAdapter":
        if trace_error := self.anatomy.get_trace_error():
            # Without a trace, the laws on blocks and norms cannot run, so the check must not pass.
            raise AdapterError(
                f"{trace_error} Its blocks, norms and float64 copy were not checked. Export it with operators that "
                "the CPU provider has, or select the other laws with --law."
            )
        return self._get_plain_copy()

    def _get_plain_copy(self) -> "GraphAdapter":
        if self._convert:
            return self
        self._plain = self._plain or self._copy(PLAIN, _strictly)
        return self._plain

    def retries(self) -> list[tuple[str, Adapter]]:
        retries: list[tuple[str, Adapter]] = []
        if self.layout.shared:
            apart = copy.copy(self)
            apart.layout = self.anatomy.unshared_layout
            retries.append(("the shared cache buffer: the law holds with past and present apart", apart))
        if self.runtime.optimisation != "none":
            unoptimised = self._copy()
            unoptimised.runtime = self.runtime.unoptimised()
            retries.append(("the optimiser: the law holds with optimisation=none", unoptimised))
        if self.runtime.provider != CPU:
            retries.append((f"the provider, {self.runtime.provider}: the law holds on the CPU", self._copy(PLAIN)))
        reference = self._copy(PLAIN)
        reference.layout, reference._uses_reference_operators = self.anatomy.unshared_layout, True
        return [*retries, (_RUNTIME_AT_FAULT, reference)]

    def first_not_finite(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Site | None:
        plain = self._get_plain_copy()
        session = plain._session(len(x), memory, plain.layout, stages=1)
        span = slice(self.signatures[0].x.fixed(1))
        session.step(x[:, span], keep if keep is None else keep[:, span])
        value = first_not_finite(plain._graph(0), self.signatures[0], session.feeds)
        if value is None:
            return None
        value = value.removesuffix("/rounded").removesuffix("/exact")
        node = self.anatomy.real(0).makers[value]
        return Site(f"{node.op_type} {node.name or value}", "node", self.anatomy.insides(0).layers.get(value))

    def named_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        named = {
            f"{index}/{name}": each for index, weights in enumerate(self.weights) for name, each in weights.items()
        }
        return named, {}

    def reference_weights(self) -> Mapping[str, Tensor]:
        raise Unsupported("A graph holds no map to the reference's weights. Give --against, the decoder it came from.")

    def encode(self, text: str) -> list[int]:
        if self.tokenizer is None:
            return super().encode(text)
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self.tokenizer)).encode(text).ids


def _strictly(graph: Graph, types: precision.Types) -> Graph:
    """Every float16 value is rounded, as the graph says."""
    halves = {name for name, code in types.items() if code == TensorProto.FLOAT16}
    return retyping.rounding(graph, halves, torch.float16) if halves else graph
