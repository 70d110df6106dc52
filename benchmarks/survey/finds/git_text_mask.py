"""On a warm cache, GIT puts ones for an image before the padding mask even when it was given no image.

The mask is then out of step with the keys, and pads are seen.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"git": ["cache.padded"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "git",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    vision_config={"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2},
    bos_token_id=1,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, mask = torch.randint(5, 64, (1, 6)), torch.tensor([[0, 0, 1, 1, 1, 1]])
cache = model(tokens[:, :5], attention_mask=mask[:, :5], use_cache=True).cache
step = model(tokens[:, 5:], attention_mask=mask, cache=cache).logits
gap = (step - model(tokens, attention_mask=mask).logits[:, 5:]).abs().max()
print(f"after two pads, a step is {gap:.1e} from one pass")
sys.exit(int(gap > 1e-4))
