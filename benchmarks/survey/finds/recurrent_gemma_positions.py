"""RecurrentGemma reads its cache's length from the first layer, which is recurrent and never writes to the cache.

Without `position_ids`, each step is at position 0, which restarts the recurrence. `generate` passes positions.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

EXPLAINS = {"recurrent_gemma": ["cache.steps"]}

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
for positions in (None, torch.tensor([[5]])):
    cache = DynamicCache(config=config)
    model(tokens[:, :5], cache=cache, use_cache=True)
    step = model(tokens[:, 5:], cache=cache, use_cache=True, position_ids=positions).logits
    gaps.append((step - whole[:, 5:]).abs().max())
print(f"a step is off by {gaps[0]:.1e} with no position_ids, and by {gaps[1]:.1e} with them")
sys.exit(int(gaps[0] > 1e-4))
