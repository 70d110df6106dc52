"""One short input switches BigBird from block-sparse to full attention for good, with a logged warning.

A long input then gives other logits than it gave before.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"big_bird": ["state.history"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "big_bird",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    block_size=8,
    is_decoder=True,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 64, (1, 96))
before, again = (model(tokens, use_cache=False).logits for _ in range(2))
model(tokens[:, :4], use_cache=False)
gap = (model(tokens, use_cache=False).logits - before).abs().max()
print(f"a repeated call moves by {(again - before).abs().max():.1e}, and by {gap:.1e} after a short call")
sys.exit(int(gap > 1e-4))
