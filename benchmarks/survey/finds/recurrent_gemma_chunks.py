"""RecurrentGemma's convolution starts from zeros when several tokens follow a warm cache.

It takes any call of more than one token for a prefill.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

EXPLAINS = {"recurrent_gemma": ["cache.chunked", "cache.padded"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "recurrent_gemma",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=3,
    num_attention_heads=2,
    lru_width=32,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, gaps = torch.randint(5, 64, (1, 6)), []
whole = model(tokens, use_cache=False).logits
for past in (5, 4):
    cache = DynamicCache(config=config)
    model(tokens[:, :past], cache=cache, use_cache=True)
    step = model(tokens[:, past:], cache=cache, use_cache=True, position_ids=torch.arange(past, 6)[None]).logits
    gaps.append((step - whole[:, past:]).abs().max())
print(f"a step of one token is off by {gaps[0]:.1e}, and a step of two by {gaps[1]:.1e}")
sys.exit(int(gaps[1] > 1e-4))
