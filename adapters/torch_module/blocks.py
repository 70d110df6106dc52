"""Blocks and their sublayers, found by dataflow.

A skip connection is never used to recognise the sublayer that it skips, since it is the thing under test.
"""

import math
from collections.abc import Iterator
from enum import Enum
from itertools import pairwise

from torch import nn

from ..dataflow.attention import kind_of
from ..dataflow.nodes import RESHAPING, SCALING, Node, upstream
from ..sites import Block, Site, SiteKind, StreamNorm, Sublayer
from .norm_sites import NORMALISING, idle_norms
from .trace import Call, Trace

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_JOINING = SCALING | RESHAPING | {"add", "sub", "neg", "clamp"}


class _Opacity(Enum):
    NO_SUBLAYERS = "it has no sublayer modules"
    HIDDEN_OUTPUT = "no module is given its output"
    INLINE_WEIGHTS = "it applies weights outside any submodule"
    INLINE_NORM = "it normalises the stream outside any submodule"
    INLINE_SUBLAYER_END = "a sublayer ends outside any submodule"
    STACKED_STREAMS = "it keeps its input among several streams"
    SECOND_STREAM = "a second stream flows into it"
    TOKEN_GATE = "a sublayer is gated token by token"
    ADDED_PARAMETER = "it adds a parameter to the stream"


_OUTSIDE_MODULES = {
    _Opacity.NO_SUBLAYERS,
    _Opacity.HIDDEN_OUTPUT,
    _Opacity.INLINE_WEIGHTS,
    _Opacity.INLINE_NORM,
    _Opacity.INLINE_SUBLAYER_END,
}


class BlockReader:
    def __init__(self, trace: Trace, norms: set[Call]) -> None:
        self.trace, self.norms = trace, norms
        self.functional_blocks: set[Call] = set()  # opaque only because some steps are not modules
        self.attentions: dict[Call, list[list[Node]]] = {}  # the operators of each, in the blocks that were read

    def find(self) -> list[Call]:
        """The calls that make up the stack."""
        root = self.trace.root
        candidates = [call for call in root.walk() if self._could_be_block(call)]
        containers = [set(each.children()) for each in root.module.modules() if isinstance(each, _CONTAINERS)]
        stacks = [[call for call in candidates if call.module in members] for members in containers]
        needed = max((len(self._projections([call])) for call in candidates), default=0)
        for stack in sorted(stacks, key=lambda stack: -len(self._projections(stack))):
            # A list of one block's sublayers is not a stack.
            if stack and 2 * len(self._projections(stack)) > needed and self._is_stack(stack):
                return stack
        outermost = list(_outermost(root, set(candidates)))
        is_stack = self._is_stack(outermost) and not any(map(self._is_passed_by, outermost))
        return outermost if is_stack else []

    def _could_be_block(self, call: Call) -> bool:
        if not call.input or not call.input.active or not call.output:
            return False
        if self.trace.grid not in (sorted(call.input_shape[:-1]), [1, *call.input_shape[:-1]]):
            return False
        if call.input_shape[:-1] != call.output_shape[:-1] or len(self._projections([call])) < 2:
            return False
        return _carries(call.output, call) or (
            call.input_shape == call.output_shape and any(each in self.norms for each in call.walk())
        )

    def _is_stack(self, calls: list[Call]) -> bool:
        """With no skip inside them, they are blocks only if the stream does not flow around them either."""
        if any(_carries(call.output, call) for call in calls):
            return True
        in_a_row = all(second.input is first.output for first, second in pairwise(calls))
        return in_a_row and not any(map(self._is_passed_by, calls))

    def _is_passed_by(self, call: Call) -> bool:
        """Whether it has no skip of its own, and the stream flows around it."""
        if _carries(call.output, call):
            return False
        later = self.trace.nodes[call.end :]
        joins = [node for node in later if node.op == "add" and call.output in upstream([node], since=call.end)]
        return any(node.active and node.index < call.start for node in upstream(joins, since=call.start))

    def _projections(self, calls: list[Call]) -> list[Node]:
        return [node for call in calls for node in self.trace.inside(call) if node.matrices]

    def read(self, block: Call, layer: int) -> Block:
        parts = list(self._parts(block, block))
        norms = [part for part in parts if part in self.norms and _carries(part.input, block)]
        outputs = {part.output for part in parts} | {block.input}
        stream = upstream([block.output, *(norm.input for norm in norms)], outputs, since=block.start)
        branches = [
            branch
            for joined in _branches([part for part in parts if part not in norms], block)
            for branch in _forks(joined, stream)
            if branch[-1].output in stream or self._is_dropped(branch[-1], block, outputs)
        ]
        joining = {node for node in stream - outputs if node.active and node.index >= block.start}
        scalings = {node for node in joining if node.op in SCALING}
        on_skip = {node for node in scalings if _carries(node, block)}
        learned = {node for node in on_skip if any(parent.parameters for parent in node.parents)}
        scaled = upstream(scalings - on_skip | learned, outputs)
        # a * x + b * f(x) is nobody's slip of the pen.
        sums = [set(node.parents) for node in joining if node.op == "add"]
        weighted = bool(learned) or any(terms & on_skip and terms & (scalings - on_skip) for terms in sums)
        # A block with more sublayers than these is a whole stack, written without a module for each layer.
        known_layer = layer if len(branches) <= 4 else None

        def site(call: Call, kind: SiteKind) -> Site:
            return Site(call.name, kind, known_layer, call.occurrence)

        kinds = [kind_of(self._nodes(branch)) for branch in branches]
        steps: dict[int, Sublayer | StreamNorm] = {
            branch[-1].start: Sublayer(
                site(branch[0], kind),
                site(branch[-1], kind),
                branch[-1].output in scaled,
                self._weights(branch),
                branch[-1] in self.norms,
                self._head_size(branch),
            )
            for branch, kind in zip(branches, kinds, strict=True)
        }
        for norm, (replaces, parallel) in zip(norms, self._norm_roles(norms, branches, outputs), strict=True):
            carries_on = weighted and norm.output in stream
            steps[norm.start] = StreamNorm(site(norm, "norm"), replaces or carries_on, parallel)
        opaque = self._opacity(block, parts, stream - outputs, joining) if branches else _Opacity.NO_SUBLAYERS
        if opaque in _OUTSIDE_MODULES:
            self.functional_blocks.add(block)
        described = Block(
            site(block, "block"),
            tuple(step for _, step in sorted(steps.items())),
            discarded=self.trace.is_discarded(block.output),
            learned_skip=weighted,
            has_plain_skip=not on_skip,
            inline_norms=self._has_inline_norms(block),
            idle_norms=self._idle_norms(block),
            opaque=opaque.value if opaque else None,
        )
        attentions = [each for each, kind in zip(branches, kinds, strict=True) if kind.endswith("attention")]
        self.attentions[block] = list(map(self._nodes, attentions))
        return described

    def _nodes(self, branch: list[Call]) -> list[Node]:
        """Those that its result comes from, since another sublayer may run among them."""
        used = upstream([branch[-1].output], since=branch[0].start, through_projections=True)
        return [node for node in self.trace.nodes[branch[0].start : branch[-1].end] if node.active and node in used]

    def _weights(self, branch: list[Call]) -> tuple[str, ...]:
        """Those that the pass did not use, such as an idle expert's, come last."""
        held = [name for call in branch for name, _ in call.module.named_parameters(call.name)]
        nodes = self.trace.nodes[branch[0].start : branch[-1].end]
        used = [name for node in nodes if node.active for parent in node.parents for name in sorted(parent.parameters)]
        return tuple(dict.fromkeys([*filter(set(held).__contains__, used), *held]))

    def _head_size(self, branch: list[Call]) -> int | None:
        return next((node.summed for node in self._nodes(branch) if node.summed and not node.matrices), None)

    def idle(self, stack: list[Call]) -> tuple[Site, ...]:
        """Members of the stack's container that are built like a block, and were never called."""
        root, called = self.trace.root, {call.module for call in self.trace.root.walk()}
        builds = {_build(call.module) for call in stack}
        return tuple(
            Site(f"{path}.{name}".lstrip("."), "block", index)
            for path, container in root.module.named_modules()
            if isinstance(container, _CONTAINERS) and stack and stack[0].module in container.children()
            for index, (name, each) in enumerate(container.named_children())
            if _build(each) in builds and called.isdisjoint(each.modules())
        )

    def _is_dropped(self, end: Call, block: Call, outputs: set[Node | None]) -> bool:
        """Whether a result that never joins the stream should have: it has the shape, and is not a gate."""
        products = [node for node in self.trace.nodes[end.end : block.end] if node.op == "mul"]
        gates = [node for node in products if end.output in upstream([node], outputs) and _carries(node, block)]
        is_gate = any(not _carries(parent, block) and parent.active for node in gates for parent in node.parents)
        return math.prod(end.output_shape) == math.prod(block.input_shape) and not is_gate

    def _norm_roles(
        self, norms: list[Call], branches: list[list[Call]], outputs: set[Node | None]
    ) -> Iterator[tuple[bool, bool]]:
        """For each norm of the stream: whether it replaces the stream, and whether it runs in parallel."""
        post_norm = bool(norms and branches) and branches[0][0].start < norms[0].start
        # Where the last skip connection is missing, the last norm is found as the end of its sublayer.
        ends = [branch[-1] in self.norms for branch in branches]
        post_norm = post_norm and (branches[-1][-1].start < norms[-1].start or ends[-1] > ends[0])
        projected = [parent for branch in branches for node in self._projections(branch) for parent in node.parents]
        read_by_branches = upstream(projected, outputs)
        for previous, norm in pairwise([None, *norms]):
            assert norm is not None
            start = previous.end if previous else 0
            just_run = {branch[-1].output for branch in branches if start <= branch[-1].end <= norm.start}
            skips_them = bool(just_run) and just_run.isdisjoint(upstream([norm.input], outputs))
            yield post_norm or norm.output not in read_by_branches, skips_them and not post_norm

    def _parts(self, parent: Call, block: Call) -> Iterator[Call]:
        """The norms, and the largest modules that lie wholly off the residual stream."""
        for call in parent.children:
            if call in self.norms:
                yield call
            elif _carries(call.output, block) or any(
                each in self.norms and _carries(each.input, block) for each in call.walk()
            ):
                yield from self._parts(call, block)
            elif self._projections([call]):
                yield call
            else:
                yield from self._parts(call, block)

    def _has_inline_norms(self, block: Call) -> bool:
        in_norms = {node for norm in self.norms for node in self.trace.inside(norm)}
        return any(node.op in NORMALISING and node.active and node not in in_norms for node in self.trace.inside(block))

    def _idle_norms(self, block: Call) -> tuple[str, ...]:
        used = {name for node in self._projections([block]) for name in node.matrices}
        if any(p.ndim > 1 and name not in used for name, p in block.module.named_parameters(block.name)):
            return ()  # a sublayer is switched off, and its norm with it
        return idle_norms(block, self.trace)

    def _opacity(self, block: Call, parts: list[Call], stream: set[Node], joining: set[Node]) -> _Opacity | None:
        if block.span and block.span.ends_early:
            return _Opacity.HIDDEN_OUTPUT
        if len(self._projections([block])) > len(self._projections(parts)):
            return _Opacity.INLINE_WEIGHTS
        if any(part in self.norms and len(part.input_shape) > len(block.input_shape) for part in parts):
            return _Opacity.STACKED_STREAMS
        if any(node.op in NORMALISING for node in joining):
            return _Opacity.INLINE_NORM
        if block.streams > 1 or any(node.active and node.index < block.start for node in stream):
            return _Opacity.SECOND_STREAM
        if any(node.op not in _JOINING and not _carries(node, block) for node in joining):
            return _Opacity.INLINE_SUBLAYER_END
        if any(
            sum(p.active for p in node.parents) > 1 and node.op in SCALING and not _carries(node, block)
            for node in joining
        ):
            return _Opacity.TOKEN_GATE
        if any(node.op == "add" and any(parent.parameters for parent in node.parents) for node in joining):
            return _Opacity.ADDED_PARAMETER
        return None


def _build(module: nn.Module) -> tuple[object, ...]:
    return type(module), *(name for name, _ in module.named_parameters())


def _carries(node: Node | None, block: Call) -> bool:
    """Whether the block's input reaches this value with no projection on the way."""
    return block.input in upstream([node], since=block.start)


def _branches(parts: list[Call], block: Call) -> list[list[Call]]:
    """Parts that feed one another, such as a feed-forward's two linear layers, are one sublayer."""
    branches: list[list[Call]] = []
    for part in parts:
        outputs = {each.output for branch in branches for each in branch}
        sources = set() if _carries(part.input, block) else upstream([part.input], outputs, since=block.start)
        feeding = [branch for branch in branches if any(each.output in sources for each in branch)]
        joined = sorted([part, *(each for branch in feeding for each in branch)], key=lambda call: call.start)
        branches = [branch for branch in branches if branch not in feeding] + [joined]
    return branches


def _forks(branch: list[Call], stream: set[Node]) -> list[list[Call]]:
    """Parallel sublayers may start with one fused projection, and join the stream apart."""
    ends = [call for call in branch if call.output in stream]
    if len(ends) < 2:
        return [branch]
    sources = (upstream([end.output], since=branch[0].start, through_projections=True) for end in ends)
    return [[call for call in branch if call.output in used] for used in sources]


def _outermost(call: Call, wanted: set[Call]) -> Iterator[Call]:
    inner = [found for child in call.children for found in _outermost(child, wanted)]
    # A module that only strings blocks together is not itself the block.
    if call in wanted and not (inner and all(_carries(each.output, each) and len(each.children) > 2 for each in inner)):
        yield call
    else:
        yield from inner
