"""Moshi's cache keeps only `sliding_window` keys, but its mask has no window.

Past the window, one pass sees every earlier token and a cached step does not. The default window is as long
as `max_position_embeddings`, so it takes a longer input or a shorter window to show.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"moshi": ["cache.steps", "cache.chunked", "cache.padded", "cache.reorder", "cache.generate", "batch.leave"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "moshi", vocab_size=64, hidden_size=32, ffn_dim=64, num_hidden_layers=2, num_attention_heads=2, sliding_window=8
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, gaps = torch.randint(5, 64, (1, 12)), []
for past in (7, 11):
    cache = model(tokens[:, :past], use_cache=True).cache
    step = model(tokens[:, past : past + 1], cache=cache).logits[:, 0]
    gaps.append((step - model(tokens).logits[:, past]).abs().max())
print(f"a step is off by {gaps[0]:.1e} inside the window, and by {gaps[1]:.1e} past it")
sys.exit(int(gaps[1] > 1e-4))
