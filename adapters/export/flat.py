"""A decoder as a function of flat tensors, under optimum's names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..probing import sample
from ..torch_module import ModuleAdapter
from ..torch_module.cache_parts import CachePart, continuing, leaves, prefilled
from .branching import ExampleBranches, sizes_as_in_the_example

BATCH, LENGTH, PAST, TOTAL = "batch_size", "sequence_length", "past_sequence_length", "total_sequence_length"
_EXAMPLE = {LENGTH: 3, PAST: 2}  # a tracer takes a size of 0 or 1 for a constant


class FlatDecoder(nn.Module):
    """With `parts`, it gives the cache out; with `takes_past`, it takes it in too."""

    def __init__(self, adapter: ModuleAdapter, parts: Sequence[CachePart], *, takes_past: bool) -> None:
        super().__init__()
        traits, self.parts, self.takes_past = adapter.traits, parts, takes_past
        self.batch, past = min(2, traits.limits.batch or 2), _EXAMPLE[PAST] * takes_past
        self.session = prefilled(adapter, self.batch, past) if parts else None
        self.adapter = self.session.adapter if self.session else adapter.fresh()
        self.module, self.branches = adapter.module, ExampleBranches()
        self.tokens = [part for part in parts if part.kind == "tokens"]
        self.cache_names = list(_cache_names(self.tokens))
        self.outputs = ["logits" if traits.vocab else "last_hidden_state", *(f"present.{n}" for n in self.cache_names)]

        length = (traits.limits.chunk if takes_past else None) or _EXAMPLE[LENGTH]
        x, memory = sample(adapter, self.batch, length)
        tokens = {0: BATCH} if length == 1 else {0: BATCH, 1: LENGTH}
        self.examples = {"input_ids" if traits.vocab else "inputs_embeds": (x, tokens)}
        if traits.masks_padding:
            mask = torch.ones(self.batch, past + length, dtype=torch.long)
            mask[0, 0] = 0  # code that skips a mask of all ones must not do so here
            self.examples["attention_mask"] = mask, {0: BATCH, 1: TOTAL if takes_past else LENGTH}
        if adapter.convention.positions:
            self.examples["position_ids"] = torch.arange(past, past + length).repeat(self.batch, 1), tokens
        if memory is not None:
            self.examples["encoder_hidden_states"] = memory, {0: BATCH, 1: "encoder_sequence_length"}
        if self.session and takes_past:
            with self.adapter.running():
                self.held = leaves(self.session)
            for part, name in zip(self.tokens, self.cache_names, strict=True):
                entries = part.entries(self.held[part.path], self.batch, past).detach().clone().contiguous()
                self.examples[f"past_key_values.{name}"] = entries, {0: BATCH, 2: PAST}
        if self.batch == 1:
            self.examples = {
                name: (each, {axis: size for axis, size in axes.items() if axis})
                for name, (each, axes) in self.examples.items()
            }

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        with sizes_as_in_the_example():
            return self._outputs(tensors)

    def _outputs(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        x, given = tensors[0], dict(zip(self.examples, tensors, strict=True))
        pasts = tensors[len(tensors) - len(self.tokens) :] if self.takes_past else []
        past = pasts[0].shape[2] if pasts else 0
        keep = given["attention_mask"].bool() if "attention_mask" in given else None
        memory, positions = given.get("encoder_hidden_states"), given.get("position_ids")
        with continuing(self.session, dict(self._state(pasts, keep))) if self.session else nullcontext() as session:
            step = {"past": past, "cache": session.cache} if session else {}
            with self.branches:
                result = self.adapter.invoke(x, keep, memory, positions=positions, **step)
            output = self.adapter.convention.output(result, x)
            output = output[:, None] if output.ndim == 2 else output
            if session is None:
                return (output,)
            session.adopt_cache(result)
            held = leaves(session)
            return output, *(part.entries(held[part.path], x.shape[0], past + x.shape[1]) for part in self.tokens)

    def _state(self, pasts: Sequence[Tensor], keep: Tensor | None) -> Iterator[tuple[tuple[Any, ...], Any]]:
        entries = iter(pasts)
        for part in self.parts if pasts else ():
            batch, past, like = pasts[0].shape[0], pasts[0].shape[2], self.held[part.path]
            if part.kind == "tokens":
                yield part.path, part.holding(next(entries), like)
            elif part.kind == "keep":
                yield part.path, (torch.ones(batch, past) if keep is None else keep[:, :past]).to(like.dtype)
            elif isinstance(like, Tensor):
                shape = (batch,) if like.shape == (self.batch,) else like.shape
                yield part.path, torch.full(shape, past, dtype=like.dtype)
            else:
                yield part.path, past


def _cache_names(parts: Sequence[CachePart]) -> Iterator[str]:
    """Where their own names do not say, keys and values are taken to alternate."""
    layers: Counter[str] = Counter()
    for index, part in enumerate(parts):
        kind = "value" if (index % 2 if part.is_value is None else part.is_value) else "key"
        yield f"{layers[kind]}.{kind}"
        layers[kind] += 1
