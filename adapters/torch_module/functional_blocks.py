"""Blocks, sublayers and norms that are computed by functions, found by the dataflow rules that also read graphs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from ..dataflow.attention import is_attention_product
from ..dataflow.branches import Branch
from ..dataflow.nodes import RESHAPING, Flow, Node
from ..dataflow.norms import FoundNorm
from ..dataflow.stream import StreamReader
from ..sites import Block, NormSite, Site, SiteKind, StreamNorm, Sublayer, WeightSlice
from .function_calls import Boundary, CallKey, FunctionTaps, Tap
from .function_trace import FunctionCall, FunctionTrace, Value
from .functional_norms import collect_norms, describe_inline_norm
from .interception import Function
from .norm_replay import NormReplay
from .norm_sites import RunNorm, describe_norm, idle_norms
from .trace import Call


class UnreadableStream(Exception):
    """The dataflow does not divide into blocks whose inputs and outputs can be intercepted."""


class FunctionalReader:
    """Raises `UnreadableStream` rather than guess, since a wrong boundary would fail a correct decoder."""

    def __init__(self, trace: FunctionTrace, run_norm: RunNorm, dtype: torch.dtype) -> None:
        self.trace, self._flow = trace, Flow([trace.input, *trace.nodes])
        if trace.output is None or trace.output not in self._flow.sources:
            raise UnreadableStream("the output does not depend on hidden states")
        self._producers = {node: call for call in trace.function_calls for node in call.nodes}
        self._norm_calls = collect_norms(trace, self._flow)
        self._stream = StreamReader(self._flow, list(self._norm_calls), trace.output, self._find_discarded_attention())
        self._check_coverage()
        self.width = self._stream.width
        self._names: dict[CallKey, str] = {}
        self._name_counts: Counter[str] = Counter()
        self._ends: dict[Site, tuple[Node, Node]] = {}
        self.norms: dict[FoundNorm, NormSite] = {}
        self.replays: dict[str, NormReplay] = {}
        self._norm_names = {norm: self._get_norm_name(norm) for norm in self._norm_calls}
        self._describe_norms(run_norm, dtype)
        self._slices = {branch: self._get_weight_slices(branch) for branch in self._stream.branches}
        self.blocks = tuple(map(self._describe_block, self._stream.blocks))
        self.end_index = max(self._ends[block.site][1].index for block in self.blocks) + 1
        self.normed_output = self._stream.normed_output
        self.attentions = [list(branch.inside) for branch in self._stream.branches if branch.kind.endswith("attention")]
        self.shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        self.output_shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        self.taps = self._build_taps()

    def _find_discarded_attention(self) -> list[Node]:
        """Return unused attention from the same source line as used attention, which excludes auxiliary heads."""
        locations = {node: self._producers[node].key.location for node in self._producers if _is_attention(node)}
        used_locations = {location for node, location in locations.items() if node in self.trace.used}
        return [node for node in locations if node not in self.trace.used and locations[node] in used_locations]

    def _check_coverage(self) -> None:
        stream = self._stream
        ends = [stream.ends[block.site] for block in stream.blocks if not block.discarded]
        if not any(branch.kind == "self-attention" for branch in stream.branches):
            raise UnreadableStream("no sublayer is self-attention")
        if any(second[0].index < self._flow.unshaped(first[1]).index for first, second in pairwise(ends)):
            raise UnreadableStream("blocks overlap")
        covered = {node for branch in stream.branches for node in branch.inside}
        for node in self._flow.sources.keys() & self.trace.used - covered:
            in_stack = ends[0][0].index < node.index <= ends[-1][1].index and self._flow.sources[node]
            if _is_attention(node) or (node.matrices and in_stack):
                raise UnreadableStream(f"{node.op} belongs to no sublayer")

    def _get_call_name(self, node: Node, reader: Node | None = None) -> str:
        """Name a value by its producer, or by `reader` if it was assigned by index."""
        if not (call := self._producers.get(node) or (reader and self._producers.get(reader))):
            raise UnreadableStream(f"no torch function returned the result of {node.op}")
        key = call.key
        if key not in self._names:
            (caller, line_number), function = key.location.stack[0], key.location.function
            prefix = f"{caller}:{line_number} {function}#"
            self._names[key] = f"{prefix}{1 + sum(name.startswith(prefix) for name in self._names.values())}"
        return self._names[key]

    def _get_norm_name(self, norm: FoundNorm) -> str:
        call = self._norm_calls[norm]
        return call.name if call and not isinstance(call.module, Function) else self._get_call_name(norm.output)

    def _find_module_call(self, first: Node, last: Node) -> Call | None:
        """Return the outermost module call that computes exactly `last` from `first`."""
        for call in self.trace.root.walk():
            is_module = (
                call.name and not isinstance(call.module, Function) and call.name not in self._norm_names.values()
            )
            if is_module and call.input in self._flow.sources and call.output in self._flow.sources:
                assert call.input and call.output
                if all(map(self._is_same_value, (call.input, call.output), (first, last))):
                    return call
        return None

    def _is_same_value(self, first: Node, second: Node) -> bool:
        return self._flow.unshaped(first) is self._flow.unshaped(second)

    def _describe_norms(self, run_norm: RunNorm, dtype: torch.dtype) -> None:
        in_sublayers = {node for branch in self._stream.branches for node in branch.inside}
        for norm, call in self._norm_calls.items():
            site = Site(self._norm_names[norm], "norm", self._stream.layers.get(norm.output))
            on_stream = norm.output not in in_sublayers
            if call and not isinstance(call.module, Function):
                eps = self.trace.find_epsilon(norm.inside)
                described = describe_norm(call, site, run_norm, dtype, on_stream=on_stream, traced_eps=eps)
            elif inline := describe_inline_norm(self.trace, norm, call, site, run_norm, dtype, on_stream=on_stream):
                described, self.replays[site.name] = inline
            else:
                continue
            if described:
                self.norms[norm] = described

    def _add_site(self, name: str, kind: SiteKind, layer: int | None, first: Node, last: Node) -> Site:
        site = Site(name, kind, layer, self._name_counts[name])
        self._name_counts[name] += 1
        self._ends[site] = first, last
        return site

    def _describe_block(self, block: Block) -> Block:
        first, last = self._stream.ends[block.site]
        call = None if block.discarded else self._find_module_call(first, last)
        name = call.name if call else f"block {block.site.layer}"
        site = self._add_site(name, "block", block.site.layer, first, last)
        steps: list[Sublayer | StreamNorm] = []
        for step, source in zip(block.steps, self._stream.steps.get(block.site, ()), strict=True):
            if isinstance(step, Sublayer) and isinstance(source, Branch):
                steps.append(self._describe_sublayer(step, source, site))
            elif isinstance(step, StreamNorm) and isinstance(source, FoundNorm):
                norm_site = self._add_site(self._norm_names[source], "norm", site.layer, source.input, source.output)
                steps.append(replace(step, site=norm_site))
        unused_norms = idle_norms(call, self.trace) if call else ()
        return replace(block, site=site, steps=tuple(steps), idle_norms=unused_norms)

    def _describe_sublayer(self, sublayer: Sublayer, branch: Branch, block_site: Site) -> Sublayer:
        norms = (norm for norm in self._norm_calls if self._is_same_value(norm.output, branch.exit))
        output_norm = next(norms, None)
        last = output_norm.input if output_norm else branch.exit
        call = self._find_module_call(branch.reads, last)
        name = call.name if call and call.name != block_site.name else self._get_call_name(last, branch.join)
        entry = exit = self._add_site(name, branch.kind, block_site.layer, branch.reads, last)
        if output_norm:
            exit = self._add_site(self._norm_names[output_norm], branch.kind, block_site.layer, last, branch.exit)
        own_slices = self._slices[branch]
        # Zeroing a parameter that also holds other sublayers' slices would not ablate this sublayer alone.
        other_slices = {part for other, parts in self._slices.items() if other is not branch for part in parts}
        shared = {part.parameter for part in other_slices.difference(own_slices)}
        exclusive = [part for part in own_slices if part.parameter not in shared]
        owns_matrices = all(part in exclusive for part in own_slices if len(part.shape) > 1)
        return replace(
            sublayer,
            entry=entry,
            exit=exit,
            weights=tuple(dict.fromkeys(part.parameter for part in exclusive)) if owns_matrices else (),
            weight_slices=tuple(part.name for part in own_slices),
            head_size=next((node.summed for node in branch.inside if node.summed and not node.matrices), None),
        )

    def _get_weight_slices(self, branch: Branch) -> list[WeightSlice]:
        return list(dict.fromkeys(part for node in branch.inside for part in self.trace.weight_slices.get(node, ())))

    def _build_taps(self) -> FunctionTaps:
        ends: dict[Tap | None, list[Boundary]] = defaultdict(list)
        starts: dict[Tap | None, list[Boundary]] = defaultdict(list)
        for site, (first, last) in self._ends.items():  # a block precedes its parts
            (start_tap, input_shape), (end_tap, output_shape) = self._find_tap(first), self._find_tap(last)
            self.shapes[site.name, site.call], self.output_shapes[site.name, site.call] = input_shape, output_shape
            starts[start_tap].append(Boundary(site.name, is_start=True))
            if start_tap == end_tap:
                starts[end_tap].append(Boundary(site.name, is_start=False))
            else:
                ends[end_tap].insert(0, Boundary(site.name, is_start=False))
        boundaries = {tap: [*ends[tap], *starts[tap]] for tap in {*ends, *starts}}
        locations = {tap.call.location for tap in boundaries if tap}
        return FunctionTaps(boundaries, {location: self.trace.call_counts[location] for location in locations})

    def _find_tap(self, node: Node) -> tuple[Tap | None, tuple[int, ...]]:
        """Return where this value has one row for each token, before any operator reads it."""
        if self._flow.unshaped(node) is self.trace.input:
            return None, self.trace.root.input_shape
        calls = self._iter_calls_returning(self._flow.unshaped(node))
        candidates = [*self._iter_joining_arguments(node), *((Tap(call.key), call.result) for call in calls)]
        batch_size, length = self.trace.input_shape[:2]
        for leading_shapes in ([(batch_size, length), (length, batch_size)], [(batch_size * length,)]):
            for tap, value in candidates:
                if value.tensor.shape[:-1] in leading_shapes:
                    return tap, tuple(value.tensor.shape)
        raise UnreadableStream(f"no call returns the result of {node.op} with one row for each token")

    def _iter_joining_arguments(self, node: Node) -> Iterator[tuple[Tap, Value]]:
        """A sublayer's last call may vary with the input, as among experts. The call that adds it does not."""
        readers = self._flow.readers[node]
        is_joined = any(branch.exit is node and branch.join for branch in self._stream.branches)
        if is_joined and len(readers) == 1 and (call := self._producers.get(readers[0])):
            yield from ((Tap(call.key, index), value) for index, value in enumerate(call.inputs) if value.node is node)

    def _iter_calls_returning(self, node: Node) -> Iterator[FunctionCall]:
        aliases, first_read = {node}, len(self.trace.nodes)
        for later in self.trace.nodes[node.index + 1 :]:
            if later.op in RESHAPING and aliases.issuperset(later.parents) and later.parents:
                aliases.add(later)
            elif not aliases.isdisjoint(later.parents):
                first_read = later.index
                break
        for call in self.trace.function_calls:
            if call.result.node in aliases and (call.end <= first_read or node in call.nodes):
                yield call


def _is_attention(node: Node) -> bool:
    return node.active and not node.matrices and is_attention_product(node)
