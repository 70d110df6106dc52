"""Reformer's LSH attention applies no `attention_mask` in a cached step.

The step attends to the pads of the prompt.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"reformer": ["cache.padded"]}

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
tokens, gaps = torch.randint(5, 64, (1, 6)), []
for pads in (0, 2):
    mask = (torch.arange(6) >= pads).long()[None]
    cache = model(tokens[:, :5], attention_mask=mask[:, :5], use_cache=True).past_buckets_states
    step = model(tokens[:, 5:], attention_mask=mask, past_buckets_states=cache, use_cache=True).logits
    gaps.append((step - model(tokens, attention_mask=mask).logits[:, 5:]).abs().max())
print(f"a step is off by {gaps[0]:.1e} with no pads, and by {gaps[1]:.1e} with two")
sys.exit(int(gaps[1] > 1e-4))
