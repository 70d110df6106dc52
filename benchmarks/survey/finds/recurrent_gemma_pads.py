"""RecurrentGemma's convolution is not masked.

The recurrence restarts at position 0, but the convolution before it still reads the pads on the left.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"recurrent_gemma": ["padding.contents", "padding.amount"]}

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
tokens, mask = torch.randint(5, 63, (1, 6)), torch.tensor([[0, 0, 1, 1, 1, 1]])
positions = (mask.cumsum(1) - 1).clamp(min=0)
before, after = (
    model(each, attention_mask=mask, position_ids=positions).logits for each in (tokens, tokens + 1 - mask)
)
gap = (before - after)[:, 2:].abs().max()
print(f"changing two masked pads moves the real tokens' logits by {gap:.1e}")
sys.exit(int(gap > 1e-5))
