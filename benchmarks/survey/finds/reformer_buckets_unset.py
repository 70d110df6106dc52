"""Reformer chooses its default `num_buckets` only in a whole pass that is longer than a chunk.

Cached decoding from a shorter prompt raises when it reaches the chunk length, in `generate` too.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"reformer": ["cache.steps", "cache.reorder", "cache.generate", "batch.leave"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "reformer",
    vocab_size=64,
    hidden_size=32,
    axial_pos_embds=False,
    attn_layers=["lsh", "lsh"],
    lsh_attn_chunk_length=8,
    is_decoder=True,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 64, (1, 8))
cache = model(tokens[:, :7], use_cache=True).past_buckets_states
try:
    model(tokens[:, 7:], past_buckets_states=cache, use_cache=True)
except TypeError as error:
    print(f"with chunks of 8, the step to the eighth token raises: {error}")
    sys.exit(1)
