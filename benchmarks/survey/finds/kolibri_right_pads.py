"""Kolibri 1.1's indexer takes every pad to be on the left, as its docstring says, and nothing checks that.

In a row padded on the right, the tokens attend to later slots.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"kolibri1_1": ["causal.padded", "causal.training", "cache.padded", "padding.contents", "padding.amount"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "kolibri1_1",
    vocab_size=64,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    index_num_heads=2,
    mlp_only_intermediate_size=64,
    layer_types=["sliding_attention", "indexed_attention"],
    pad_token_id=0,
    eos_token_id=1,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, mask = torch.randint(5, 63, (1, 6)), torch.tensor([[1, 1, 1, 1, 0, 0]])
before, after = (model(each, attention_mask=mask).logits for each in (tokens, tokens + 1 - mask))
gap = (before - after)[:, :4].abs().max()
print(f"changing two masked pads on the right moves the real tokens' logits by {gap:.1e}")
sys.exit(int(gap > 1e-5))
