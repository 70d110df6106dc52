"""Sublayers and norms, grouped into the blocks of a `Structure`."""

from collections.abc import Sequence
from dataclasses import replace

from ..sites import Block, Site, SiteKind, StreamNorm, Sublayer
from .branches import Branch, BranchFinder
from .nodes import RESHAPING, SCALING, Flow, Node, upstream
from .norms import FoundNorm

Step = Branch | FoundNorm
_STARTS_A_BLOCK = ("self-attention", "sublayer")


class StreamReader:
    """`kept` are other outputs, such as the cache. `ends` gives each site's input and output."""

    def __init__(self, flow: Flow, norms: Sequence[FoundNorm], output: Node, kept: Sequence[Node] = ()) -> None:
        finder = BranchFinder(flow, norms, output)
        self.flow, self.width, self.joins = flow, finder.width, finder.joins
        self.branches = sorted(finder.branches(), key=self._turn)
        inside = {node for branch in self.branches for node in branch.inside}
        self.stream_norms = [
            norm
            for norm in norms
            if norm.output in finder.stream and norm.output not in inside and norm.input.width == self.width
        ]
        self._norm_outputs = {flow.unshaped(norm.output) for norm in norms}
        self._norm_before = {flow.unshaped(norm.output): norm for norm in self.stream_norms}
        joined = [branch for branch in self.branches if branch.join]
        pre = [branch for branch in joined if branch.reads in self._norm_before and not self._skips_from_norm(branch)]
        self.pre_norm = 2 * len(pre) >= len(joined) and bool(pre or (self.branches and not joined))
        self.ends: dict[Site, tuple[Node, Node]] = {}
        self.layers: dict[Node, int] = {}
        self.steps: dict[Site, list[Step]] = {}  # by block
        groups: list[list[Step] | Node] = [*self._groups(), *self._dropped(kept, set(finder.used))]
        groups.sort(key=lambda group: (group.index, 0) if isinstance(group, Node) else (self._input(group).index, 1))
        self.blocks = _with_missing_norms([self._block(group, layer) for layer, group in enumerate(groups)])
        last = max((self.ends[block.site][1].index for block in self.blocks), default=0)
        self.normed_output = any(norm.input.index >= last and norm.output in finder.stream for norm in norms)

    def _turn(self, branch: Branch) -> tuple[int, bool]:
        """By the latest sublayer that it has seen; of those that run in parallel, attention first."""
        seen = [node.index for node in upstream([branch.reads], self.joins) if node.matrices or node in self.joins]
        return max(seen, default=-1), branch.kind == "feed-forward"

    def _skips_from_norm(self, branch: Branch) -> bool:
        return branch.join is not None and branch.reads in upstream([branch.join], since=branch.reads.index)

    def _groups(self) -> list[list[Step]]:
        groups: list[list[Step]] = []
        placed: set[FoundNorm] = set()
        for branch in self.branches:
            mixed = groups and any(isinstance(step, Branch) and step.kind in _STARTS_A_BLOCK for step in groups[-1])
            if not groups or (mixed and branch.kind in _STARTS_A_BLOCK):
                groups.append([])
            before, after = self._norm_before.get(branch.reads), self._norm_after(branch)
            # Before the first sublayer, a norm that the stream goes on from is the embedding's.
            is_outside = branch is self.branches[0] and self._skips_from_norm(branch)
            for step in (None if is_outside else before, branch, after):
                if isinstance(step, Branch) or (step and step not in placed):
                    groups[-1].append(step)
                    placed |= {step} if isinstance(step, FoundNorm) else set()
        return groups

    def _norm_after(self, branch: Branch) -> FoundNorm | None:
        """The norm that the stream goes on from, right after this sublayer."""
        end = branch.join or branch.exit
        later = self.branches[self.branches.index(branch) + 1 :]
        norm = next((norm for norm in self.stream_norms if norm.input.index >= end.index), None)
        if norm is None or any((each.join or each.exit).index <= norm.input.index for each in later):
            return None
        readers = [each for each in later if each.reads is self.flow.unshaped(norm.output)]
        if self.pre_norm:
            return norm if later and not readers and later[0].kind not in _STARTS_A_BLOCK else None
        is_post_norm = any(each.reads in self._norm_before for each in self.branches[1:]) or len(self.branches) == 1
        return norm if is_post_norm and all(not each.join or self._skips_from_norm(each) for each in readers) else None

    def _dropped(self, kept: Sequence[Node], used: set[Node]) -> list[Node]:
        """Where the stream is read by a layer that fills its cache and adds nothing to the output."""
        readings = set()
        for value in kept:
            unused = self.flow.between(used, value) if value in self.flow.sources else []
            if any(node.matrices for node in unused):
                read = self.flow.unshaped(self.flow.sources[unused[0]][0])
                readings.add(self._norm_before[read].input if read in self._norm_before else read)
        return [self.flow.unshaped(node) for node in readings]

    def _input(self, steps: list[Step]) -> Node:
        return self.flow.unshaped(steps[0].reads if isinstance(steps[0], Branch) else steps[0].input)

    def _output(self, steps: list[Step]) -> Node:
        """The last step's result, and any scaling of the whole stream that follows it."""
        ends = [step.join or step.exit if isinstance(step, Branch) else step.output for step in steps]
        end = max(ends, key=lambda node: node.index)
        node = end
        while len(readers := self.flow.readers[node]) == 1 and len(self.flow.sources[readers[0]]) == 1:
            node = readers[0]
            if node.op not in SCALING | RESHAPING:
                break
            if node.op in SCALING and any(branch.reads.index >= node.index for branch in self.branches):
                end = node
        return end

    def _site(self, name: str, kind: SiteKind, layer: int, ends: tuple[Node, Node]) -> Site:
        site = Site(name, kind, layer)
        while site in self.ends:  # a torch trace has no names
            site = replace(site, call=site.call + 1)
        self.ends[site] = ends
        return site

    def _block(self, steps: list[Step] | Node, layer: int) -> Block:
        if isinstance(steps, Node):
            site = self._site(f"after {steps.name}", "block", layer, (steps, steps))
            return Block(site, (), discarded=True, opaque="its result is not used")
        first, last = self._input(steps), self._output(steps)
        self.layers |= {node: layer for step in steps for node in step.inside}
        branches = [step for step in steps if isinstance(step, Branch)]
        norms = [step for step in steps if isinstance(step, FoundNorm)]
        self.layers |= {branch.join: layer for branch in branches if branch.join}
        results = {first, *(branch.exit for branch in branches), *(norm.output for norm in norms)}
        stream = upstream([last, *(norm.input for norm in norms)], results, since=first.index) - results
        joining = [node for node in stream if node in self.flow.sources]
        scalings = [node for node in joining if node.op in SCALING]
        skips = {first, *(norm.output for norm in norms)}
        on_skip = [node for node in scalings if not skips.isdisjoint(upstream([node], results, since=first.index))]
        learned = [node for node in on_skip if any(parent.parameters for parent in node.parents)]
        scaled = upstream(set(scalings) - set(on_skip) | set(learned), results, since=first.index)
        # As in a block of modules, a * x + b * f(x) is a design.
        sums = [set(node.parents) for node in joining if node.op == "add"]
        is_weighted = any(terms & set(on_skip) and terms & (set(scalings) - set(on_skip)) for terms in sums)

        described: list[Sublayer | StreamNorm] = []
        for before, step in zip([None, *steps], steps, strict=False):
            if isinstance(step, Branch):
                site = self._site(step.exit.name, step.kind, layer, (step.reads, step.exit))
                matrices = tuple(name for node in step.inside for name in sorted(node.matrices))
                is_normed = self.flow.unshaped(step.exit) in self._norm_outputs
                described.append(Sublayer(site, site, step.exit in scaled, matrices, is_normed))
            else:
                site = self._site(step.output.name, "norm", layer, (step.input, step.output))
                replaces = isinstance(before, Branch) and self._norm_after(before) is step
                seen = upstream([step.input], results, since=first.index)
                parallel = isinstance(before, Branch) and not replaces and before.exit not in seen
                described.append(StreamNorm(site, replaces, parallel))

        opaque = None
        if any(node.index < first.index for node in joining) and first in upstream([last], since=first.index):
            opaque = "a second stream flows into it"
        elif any(node.op == "add" and any(parent.parameters for parent in node.parents) for node in joining):
            opaque = "it adds a parameter to the stream"
        site = self._site(last.name, "block", layer, (first, last))
        self.steps[site] = steps
        return Block(
            site, tuple(described), learned_skip=bool(learned) or is_weighted, has_plain_skip=not on_skip, opaque=opaque
        )


def _with_missing_norms(blocks: list[Block]) -> tuple[Block, ...]:
    """A graph keeps no trace of a norm that was skipped, so only its fellow blocks show that one is missing."""

    def kinds(block: Block) -> list[SiteKind]:
        return [sublayer.exit.kind for sublayer in block.sublayers]

    complete = [kinds(block) for block in blocks if len(block.norms) >= len(block.sublayers)]
    return tuple(
        # The first sublayer may rely on the embedding's norm.
        replace(
            block,
            lacks_norm=len(block.norms) + (not layer and isinstance(block.steps[0], Sublayer)) < len(kinds(block)),
        )
        if block.steps and kinds(block) in complete
        else block
        for layer, block in enumerate(blocks)
    )
