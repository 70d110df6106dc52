"""`MiniMaxCache.reorder_cache` leaves the linear-attention states where they were.

In beam search, a beam then continues from another beam's past.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"minimax": ["cache.reorder", "batch.leave"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "minimax",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    initializer_range=0.2,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, rows = torch.randint(5, 64, (2, 6)), torch.tensor([1, 0])
whole, gaps = model(tokens).logits[:, 5:], []
for order in (torch.arange(2), rows):
    cache = model(tokens[:, :5], use_cache=True).cache
    cache.reorder_cache(order)
    gaps.append((model(tokens[order, 5:], cache=cache).logits - whole[order]).abs().max())
print(f"a step is off by {gaps[0]:.1e} with the rows in place, and by {gaps[1]:.1e} after swapping them")
sys.exit(int(gaps[1] > 1e-3))
