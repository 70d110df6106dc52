"""Finding a graph's layout and limits by calling it, and saying what was found."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from .. import probing
from ..devices import TF32_EPS
from ..errors import AdapterError, Unsupported, describe
from ..protocol import Limits
from .adapter import GraphAdapter
from .anatomy import Anatomy, Feeds
from .files import Deployment
from .layout import Layout
from .quantisation import miscalibrated
from .runtime import CPU, shape_of
from .session import GraphSession, Stage
from .settings import GraphSettings
from .stated import Stated, apply_rope_boundary

_HEAD_SIZES = (64, 128, *range(4, 513, 4))


class Proving:
    """Each step corrects the adapter. A graph that refuses a valid call is left for the laws to report."""

    def __init__(self, adapter: GraphAdapter, stages: Sequence[Stage], settings: GraphSettings) -> None:
        self.adapter, self.stages, self.settings = adapter, stages, settings
        self.first, self.step = stages[0].signature, stages[-1].signature
        self.batch = min(probing.BATCH, self.first.x.fixed(0) or probing.BATCH)

    def _set(self, **traits: object) -> None:
        self.adapter.traits = replace(self.adapter.traits, **traits)  # type: ignore[arg-type]

    def _decode(self, layout: Layout, batch: int, *chunks: int) -> tuple[torch.Tensor, Feeds]:
        x, memory = probing.sample(self.adapter, batch, sum(chunks))
        session = GraphSession(self.stages, layout, batch, memory, None)
        return [session.step(chunk) for chunk in x.split(chunks, 1)][-1], session.feeds

    def _feeds(self, layout: Layout, *chunks: int) -> Feeds | str:
        for batch in (self.batch, 1):
            try:
                return self._decode(layout, batch, *chunks)[1]
            except Exception as error:
                refusal = f"a valid input raised {describe(error)}"
        return refusal

    def find_layout(self, head_size: int | None) -> None:
        adapter, layout = self.adapter, Layout.of(self.adapter.graphs[-1], self.step)
        if missing := layout.slots.keys() - self.first.presents.keys():
            raise AdapterError(
                f"The decoding step takes {self.step.pasts[min(missing)].name}, which the prefill lacks."
            )
        if self.first.pasts and any(slot.undeclared for slot in layout.slots.values()):
            layout = self._with_sizes(layout, head_size)
        length = min(probing.LENGTH, self.first.x.fixed(1) or probing.LENGTH)
        feeds = [self._feeds(layout, length), *[self._feeds(layout, length, 1) for _ in self.stages[1:]]]
        quantised = adapter.traits.quantisation is not None
        adapter.anatomy = Anatomy(adapter.graphs, adapter.signatures, layout, feeds, quantised=quantised)
        shared = bool(self.settings.share_buffer and self.first.pasts)
        adapter.layout = replace(layout, in_place=True, shared=True) if shared else layout

    def _with_sizes(self, layout: Layout, head_size: int | None) -> Layout:
        """An empty past must still have the right sizes, which a graph need not declare."""
        refusals = []
        for size in (head_size,) if head_size else _HEAD_SIZES:
            guess = replace(layout, slots={key: slot.guessing(size) for key, slot in layout.slots.items()})
            x, memory = probing.sample(self.adapter, 1, 2)
            session = GraphSession(self.stages, guess, 1, memory, None)
            if not (refusal := probing.raised_by(partial(session.step, x))):
                # Joining may have ignored the empty past's sizes, so the present has the last word.
                sized = {key: slot.like(shape_of(session.cache[key])) for key, slot in layout.slots.items()}
                return replace(layout, slots=sized)
            if head_size:
                return guess
            refusals.append(re.sub(r"\b\d+\b", "N", describe(refusal)))
        past = next(self.step.pasts[key] for key, slot in layout.slots.items() if slot.undeclared)
        raise AdapterError(
            f"The cache's sizes are not declared ({past}), and no head size runs: {min(refusals, key=refusals.count)}"
        )

    def prove_decoder(self) -> None:
        adapter, length = self.adapter, self.first.x.fixed(1) or probing.LENGTH
        try:
            output = self._decode(adapter.anatomy.unshared_layout, self.batch, length)[0]
        except Exception:
            return
        if length > 1 or output.ndim != 3:
            adapter.traits = probing.accepting(adapter.traits, output, self.batch)
        if adapter.traits.by_prefixes and self.first.x.fixed(1):
            raise AdapterError(
                f"{adapter.traits.name} takes exactly {length} tokens and returns only the last position, so no "
                "other can be seen. Export every position's logits, or a free length."
            )
        with suppress(Unsupported):
            found = adapter.anatomy.insides(0)
            self._set(layers=max(1, len(found.structure.blocks)), routes=not found.ops.isdisjoint(probing.ROUTING))
            self._set(weights=sum(weight.numel() for weight in adapter.anatomy.real(0).weights.values()))
            if length > 1:
                probing.prove_decoder(adapter, found.ops - {"mean", "sum", "concat"})

    def state_limits(self, metadata: dict[str, str], path: Path | None, deployment: Deployment | None) -> None:
        adapter, layout, traits = self.adapter, self.adapter.anatomy.unshared_layout, self.adapter.traits
        layers = traits.layers if traits.layers > 1 else None
        stated = adapter.anatomy.stated = Stated.of(metadata, path, traits.vocab, layers)
        stated.limits = apply_rope_boundary(stated.limits, metadata)
        adapter.spec = stated.full_spec()
        lengths = [stated.limits.length, deployment.length if deployment else None, self._fixed_length(layout)]
        single = self.step.x.fixed(1) == 1 and bool(layout.slots)
        limits = replace(
            stated.limits,
            length=min(filter(None, lengths), default=None),
            batch=self.first.x.fixed(0) or stated.limits.batch,
            chunk=1 if single else stated.limits.chunk,
            reserved_ids=stated.limits.reserved_ids | self._pad_ids(),
            windows=stated.limits.windows or (deployment.windows if deployment else ()),
        )
        self._set(limits=replace(limits, chunk_batch=1) if self._refuses_batched_chunks(layout, limits) else limits)
        mask = self.first.port("mask")
        self._set(
            masks_padding=mask is not None and self.settings.padding != "none",
            aligns_padding=stated.aligns_padding or self.first.port("positions") is not None,
            convention=" then ".join(dict.fromkeys(each.describe() for each in (self.first, self.step))),
        )
        if mask is None:
            self._note(
                "The graph has no attention_mask, so it takes no padded batch. Exporters drop one that seems unused."
            )
        elif len(mask.shape) > 2:
            self._note("The graph takes its causal mask as an input, so it is given a right one.")
        if not layout.slots and any(len(each.shape) > 3 for each in self.first.presents.values()):
            if mask and re.search("past|total", str(mask.shape[-1:])):
                raise AdapterError(
                    f"The graph returns a cache, and its mask spans a past ({mask}), but it takes no past. An exporter "
                    "drops inputs that have no effect, so the decoder may have ignored its cache."
                )
            self._note("The graph returns a cache but takes none, so it is checked as a prefill alone.")
        if self.first.x.fixed(1) == 1:
            self._set(by_steps=True)
            self._note(probing.BY_STEPS)
        elif self.first.x.fixed(1):
            self._note(f"The graph takes {self.first.x.fixed(1)} tokens. Fewer are filled up on the right.")

    def _fixed_length(self, layout: Layout) -> int | None:
        prompt, step, mask = self.first.x.fixed(1), self.step.x.fixed(1), self.first.port("mask")
        if layout.in_place:
            room = layout.fixed_past or (mask.fixed(-1) if mask else None)
            return room and room - room % (step or 1)
        if len(self.stages) > 1 and prompt:
            # Past the prefill's length, a whole pass is built from the very steps that it would be compared with.
            return prompt if self.step.port("mask") or not layout.fixed_past else prompt + (step or 0)
        if layout.fixed_past and step:
            return (
                layout.fixed_past + 1 if len(self.stages) > 1 or step == 1 else layout.fixed_past // step * step or step
            )
        return None if layout.slots else prompt

    def _pad_ids(self) -> set[int]:
        """A graph that looks for a special id in its input treats that token as a pad."""
        graph = self.adapter.graphs[0]
        tests = [node for node in graph.readers.get(self.first.x.name, ()) if node.op_type == "Equal"]
        values = [graph.weights[name] for node in tests for name in node.input if name in graph.weights]
        return {int(value) for value in values if value.numel() == 1 and 0 <= int(value) < probing.SPECIAL_IDS}

    def _refuses_batched_chunks(self, layout: Layout, limits: Limits) -> bool:
        """GroupQueryAttention takes several tokens on a warm cache only at a batch size of 1."""
        has_gqa = any(node.op_type == "GroupQueryAttention" for node in self.adapter.graphs[-1].nodes)
        if not has_gqa or limits.chunk == 1 or self.batch == 1 or not layout.slots:
            return False
        batched_chunk, single_row_chunk, batched_step = (
            probing.raised_by(partial(self._decode, layout, *sizes)) for sizes in ((2, 2, 2), (1, 2, 2), (2, 2, 1))
        )
        return batched_chunk is not None and single_row_chunk is None and batched_step is None

    def _note(self, text: str) -> None:
        self._set(notes=(*self.adapter.traits.notes, text))

    def describe_runtime(self) -> None:
        adapter, runtime = self.adapter, self.adapter.runtime
        parts = [runtime.describe(), *["past and present share a buffer"] * adapter.layout.shared]
        if any(stage.runner.is_emulated for stage in self.stages):
            parts.append("bfloat16 emulated")
            self._note(
                "onnxruntime lacks bfloat16 CPU kernels for this graph, so each node ran in float32 and its output was "
                "rounded to bfloat16. Pass --device cuda to check the CUDA kernels."
            )
        if runtime.provider != CPU:
            parts.append(self._placement())
        if adapter.traits.masks_padding and self._counts_the_mask():
            self._note(
                "GroupQueryAttention only counts the mask's ones, so it cannot see pads on the left. If your batches "
                "are never padded, add ,padding=none to the target."
            )
        tf32 = runtime.uses_tf32 and adapter.traits.dtype == torch.float32
        self._set(runtime="; ".join(parts), device=runtime.device, rounding=TF32_EPS if tf32 else None)

    def describe_quantisation(self) -> None:
        if not (scheme := self.adapter.traits.quantisation):
            return
        coarse = None
        with suppress(Unsupported):
            coarse = miscalibrated(self.adapter.graphs[0], self.adapter.anatomy.insides(0).spans)
        self._set(
            quantisation=replace(scheme, coupling_allowed=self.settings.allow_coupling, miscalibrated=bool(coarse))
        )
        self._note(f"The graph is quantised: {scheme}.")
        if coarse:
            self._note(f"The range stored for {coarse} is far wider than its values, so parity excuses no activation.")

    def _counts_the_mask(self) -> bool:
        nodes = self.adapter.graphs[0].nodes
        return any(node.op_type == "GroupQueryAttention" and not any(node.input[10:11]) for node in nodes)

    def _placement(self) -> str:
        left: dict[str, int] = {}
        for stage, graph in zip(self.stages, self.adapter.graphs, strict=True):
            active = graph.downstream([stage.signature.x.name])
            counts = stage.runner.compute_on_cpu({n.name for n in graph.nodes if n.name and n.output[0] in active})
            if counts is None:
                return "where its nodes run was not recorded (session.record_ep_graph_assignment_info)"
            if stage.runner.all_on_cpu():
                raise AdapterError(
                    f"{self.adapter.runtime.provider} took none of the nodes, so all would run on the CPU."
                )
            left |= counts
        listed = ", ".join(f"{count} {op_type}" for op_type, count in sorted(left.items()))
        return f"compute nodes on the CPU: {listed or 'none'}"
