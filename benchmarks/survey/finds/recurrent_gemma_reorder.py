"""RecurrentGemma keeps its recurrent states in its modules, where `reorder_cache` does not reach them.

In beam search, a beam then continues from another beam's past.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

EXPLAINS = {"recurrent_gemma": ["cache.reorder", "batch.leave"]}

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
tokens, gaps = torch.randint(5, 64, (2, 6)), []
whole = model(tokens, use_cache=False).logits
for rows in torch.tensor([[0, 1], [1, 0]]):
    cache = DynamicCache(config=config)
    model(tokens[:, :5], cache=cache, use_cache=True)
    cache.reorder_cache(rows)
    step = model(tokens[rows, 5:], cache=cache, use_cache=True, position_ids=torch.full((2, 1), 5)).logits
    gaps.append((step - whole[rows, 5:]).abs().max())
print(f"a step is off by {gaps[0]:.1e} with the rows in place, and by {gaps[1]:.1e} with them swapped")
sys.exit(int(gaps[1] > 1e-4))
