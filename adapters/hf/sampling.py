"""Sampling through transformers' `generate`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..errors import Misbehaviour, Unsupported, describe
from ..sampling import Draw, Sampler, Settings, spelt
from ..torch_module.drawing import DrawWatcher

if TYPE_CHECKING:
    from .adapter import TransformersAdapter


class TransformersSampler(Sampler):
    settings = ("temperature", "top_k", "top_p")

    def __init__(self, adapter: "TransformersAdapter") -> None:
        self.adapter = adapter

    def draw(self, prompt: Tensor, memory: Tensor | None, settings: Settings) -> Draw:
        adapter, every = self.adapter.fresh(), {"temperature": 1.0, "top_k": 0, "top_p": 1.0, **settings}
        with adapter.running(prompt, hooked=True), DrawWatcher() as watcher:
            try:
                tokens = adapter.generated(prompt, memory, max_new_tokens=1, do_sample=True, **every)
            except Unsupported:
                raise
            except Exception as error:
                kind = Unsupported if adapter.traits.dtype == torch.float64 else Misbehaviour
                raise kind(f"{spelt(settings)} raised {describe(error)}") from error
        return watcher.draw(tokens[:, -1])
