"""One way to call the three styles, as a user would write for their own tests."""

import torch
from torch import nn

from .decoders.classic import Translator
from .decoders.gpt import GPT
from .decoders.llama import Llama


class Wrapped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.has_cache = isinstance(model, GPT | Llama)
        self.eval()

    def forward(self, input_ids, attention_mask=None, memory=None, memory_mask=None):
        if isinstance(self.model, GPT):
            return self.model(input_ids, attention_mask)[0]
        if isinstance(self.model, Llama):
            return self.model(input_ids, attention_mask)
        pads = None if attention_mask is None else attention_mask == 0
        if isinstance(self.model, Translator):
            return self.model(input_ids, memory, pads, None if memory_mask is None else memory_mask == 0)
        return self.model(input_ids, pads)

    def start(self):
        return self.model.new_cache() if isinstance(self.model, Llama) else None

    def step(self, chunk, state):
        if isinstance(self.model, Llama):
            return self.model(chunk, cache=state), state
        return self.model(chunk, past_key_values=state)

    def in_chunks(self, tokens, sizes):
        state, outputs = self.start(), []
        for chunk in tokens.split(sizes, 1):
            output, state = self.step(chunk, state)
            outputs.append(output)
        return torch.cat(outputs, 1)

    def greedy(self, prompt, count):
        if isinstance(self.model, GPT):
            return self.model.generate(prompt, count, temperature=0)
        state, chunks = self.start(), [prompt]
        for _ in range(count):
            logits, state = self.step(chunks[-1], state)
            chunks.append(logits[:, -1:].argmax(-1))
        return torch.cat(chunks, 1)


def sample(spec, batch, length, dtype, seed):
    """Keyword arguments for `Wrapped`, unpadded."""
    generator = torch.Generator().manual_seed(seed)

    def states(count):
        return torch.randn(batch, count, spec.width, generator=generator).to(dtype)

    tokens = torch.randint(spec.vocab, (batch, length), generator=generator) if spec.vocab else states(length)
    if not spec.cross_attention:
        return {"input_ids": tokens}
    memory_mask = torch.ones(batch, 7, dtype=torch.long)
    memory_mask[0, -2:] = 0
    return {"input_ids": tokens, "memory": states(7), "memory_mask": memory_mask}


def with_other_future(spec, inputs, cut):
    tokens = inputs["input_ids"].clone()
    tokens[:, cut:] = (tokens[:, cut:] + 1) % spec.vocab if spec.vocab else -tokens[:, cut:]
    return inputs | {"input_ids": tokens}


def full_mask(inputs):
    return torch.ones(inputs["input_ids"].shape[:2], dtype=torch.long)
