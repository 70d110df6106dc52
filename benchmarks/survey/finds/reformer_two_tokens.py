"""Reformer's local attention crashes on two new tokens after a cache, with a mismatch of shapes.

Its LSH attention refuses such a step with a message, but a local layer runs first, and has no such check.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"reformer": ["shape.cache", "causal.cached", "cache.chunked"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "reformer", vocab_size=64, hidden_size=32, axial_pos_embds=False, attn_layers=["local", "lsh"], is_decoder=True
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 64, (1, 3))
cache = model(tokens[:, :1], use_cache=True).past_buckets_states
try:
    model(tokens[:, 1:], past_buckets_states=cache, use_cache=True)
except RuntimeError as error:
    print(f"a step of two tokens raises: {error}")
    sys.exit(1)
