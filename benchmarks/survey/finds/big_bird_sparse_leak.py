"""With `is_decoder=True`, BigBird's default block-sparse attention has no causal mask.

The model falls back to full attention for cross-attention, a given cache or a short input. Any other pass sees later
tokens, with no warning. With the default blocks, that takes more than 704 tokens.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {
    "big_bird": [
        "causal.future",
        "causal.padded",
        "causal.cached",
        "causal.prefix",
        "causal.blocks",
        "cache.steps",
        "cache.chunked",
        "cache.padded",
        "padding.amount",
    ]
}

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
tokens, gaps = torch.randint(5, 63, (1, 96)), []
for kind in ("block_sparse", "original_full"):
    model.bert.set_attention_type(kind)
    before, after = (model(each, use_cache=False).logits for each in (tokens, tokens + (torch.arange(96) >= 48)))
    gaps.append((before - after)[:, :48].abs().max())
print(f"later tokens move earlier logits by {gaps[0]:.1e} with sparse attention, and by {gaps[1]:.1e} with full")
sys.exit(int(gaps[0] > 1e-5))
