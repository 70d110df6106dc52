"""The decoder. One forward path serves a whole pass, a prefill and a decoding step."""

import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import soft_cap
from .block import Block
from .cache import Cache
from .context import Context
from .norms import Norm
from .positions import sinusoidal
from .sampling import distribution
from .spec import Spec


class Decoder(nn.Module):
    """Tokens `[B, T]` to logits `[B, T, vocab]`; with no vocabulary, hidden states to hidden states."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.gradient_checkpointing = False
        if spec.vocab:
            self.embedding = nn.Embedding(spec.vocab, spec.width)
        if spec.positions == "learned" and spec.max_length:
            self.position_embedding = nn.Embedding(spec.max_length, spec.width)
        self.blocks = nn.ModuleList(Block(spec, layer) for layer in range(spec.layers))
        self.final_norm = Norm(spec) if spec.ends_in_norm else nn.Identity()
        self.head = nn.Linear(spec.width, spec.vocab, spec.head_bias) if spec.vocab else nn.Identity()
        if spec.tie_embeddings:
            self.head.weight = self.embedding.weight
        for weight in self.parameters():
            if weight.ndim == 2 and not weight.is_meta:
                nn.init.normal_(weight, std=0.02)

    def forward(
        self,
        x: Tensor,
        keep: Tensor | None = None,
        memory: Tensor | None = None,
        cache: Cache | None = None,
        *,
        memory_keep: Tensor | None = None,
        documents: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        """`keep` is `[B, T]`, False at padding. With a cache, `x` and `keep` hold only the new tokens.

        `documents` is `[B, T]` and numbers those packed into a row. `shift` is `[B]` and is added to every position.
        """
        if self.spec.cross_attention and memory is None:
            raise ValueError("a decoder with cross-attention needs memory")
        if documents is not None and cache is not None:
            raise ValueError("packed documents cannot be cached")
        if keep is None:
            keep = torch.ones(x.shape[:2], dtype=torch.bool, device=x.device)
        if cache is not None:
            keep = cache.admit(keep)
        places = self.places(keep, documents)
        positions = self.places(torch.ones_like(keep), documents) if self.spec.counts_pads else places
        positions = positions if shift is None else positions + shift[:, None]
        context = Context(keep, places, positions, documents, memory, memory_keep, cache)
        logits = self.logits(self.stack(self.embed(x, positions[:, -x.shape[1] :]), context))
        if self.spec.output == "logits":
            return logits
        return logits.softmax(-1) if self.spec.output == "probabilities" else logits.log_softmax(-1)

    def places(self, keep: Tensor, documents: Tensor | None) -> Tensor:
        """A token's place is the number of real tokens before it in its document."""
        if documents is None:
            return (keep.cumsum(1) - 1).clamp(min=0)
        counted = (documents[:, :, None] == documents[:, None]).tril() & keep[:, None]
        return (counted.sum(-1) - 1).clamp(min=0)

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.spec.vocab:
            x = self.embedding(x)
        elif x.shape[-1] != self.spec.width:
            raise ValueError(f"expected hidden states of width {self.spec.width}, got {x.shape[-1]}")
        x = self.scaled(x)
        if self.spec.positions == "sinusoidal":
            return x + sinusoidal(positions, x, halves=self.spec.sinusoids == "halves")
        if self.spec.positions == "learned":
            return x + self.position_embedding(positions)
        return x

    def scaled(self, x: Tensor) -> Tensor:
        return x * math.sqrt(self.spec.width) if self.spec.scale_embeddings else x

    def stack(self, x: Tensor, context: Context) -> Tensor:
        for block in self.blocks:
            x = self.checkpointed(block, x, context) if self.gradient_checkpointing else block(x, context)
        return x

    def checkpointed(self, block: nn.Module, x: Tensor, context: Context) -> Tensor:
        return checkpoint(block, x, context, use_reentrant=False)

    def logits(self, x: Tensor) -> Tensor:
        logits = self.head(self.final_norm(x))
        scaled = logits if self.spec.logit_scale == 1 else logits * self.spec.logit_scale
        return soft_cap(scaled, self.spec.logit_softcap)

    def new_cache(self) -> Cache:
        return Cache()

    def generate(
        self,
        prompt: Tensor,
        count: int,
        memory: Tensor | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Tensor:
        """The next `count` tokens, one at a time. At a temperature of 0 they are the likeliest."""
        cache, chunks = self.new_cache(), [prompt]
        for _ in range(count):
            logits = self(chunks[-1], memory=memory, cache=cache)[:, -1]
            logits = logits.log() if self.spec.output == "probabilities" else logits
            chunks.append(self.sample(logits, temperature, top_k, top_p) if temperature else logits.argmax(-1, True))
        return torch.cat(chunks[1:], 1)

    def sample(
        self, logits: Tensor, temperature: float, top_k: int | None = None, top_p: float | None = None
    ) -> Tensor:
        top_p_first = self.spec.sampling_order == "top_p_first"
        return distribution(logits, temperature, top_k, top_p, top_p_first=top_p_first).multinomial(1)
