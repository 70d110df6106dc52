"""Without `position_ids`, Bamba numbers each call's tokens from zero, whatever its cache holds.

`generate` passes positions, so only a decoding loop of one's own meets this.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"bamba": ["cache.steps", "cache.chunked", "cache.padded", "cache.reorder", "batch.leave"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "bamba",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    mamba_n_heads=4,
    attn_layer_indices=[1],
    initializer_range=0.2,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, gaps = torch.randint(5, 64, (1, 6)), []
for positions in (None, torch.tensor([[5]])):
    cache = model(tokens[:, :5], use_cache=True).cache
    step = model(tokens[:, 5:], cache=cache, position_ids=positions).logits
    gaps.append((step - model(tokens).logits[:, 5:]).abs().max())
print(f"a step is off by {gaps[0]:.1e} with no position_ids, and by {gaps[1]:.1e} with them")
sys.exit(int(gaps[0] > 1e-3))
