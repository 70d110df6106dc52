"""GPT-1 gives hidden positions a score of -10,000, which wins wherever the real scores are lower still.

It takes huge weights to show, so a trained checkpoint is unlikely to meet it.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"openai-gpt": ["causal.future", "causal.padded", "causal.blocks"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model("openai-gpt", vocab_size=64, n_embd=32, n_layer=2, n_head=2)
model = AutoModelForCausalLM.from_config(config).eval()
for block in model.transformer.h:
    block.attn.c_attn.weight[:, :64] *= 10_000  # queries and keys
tokens = torch.randint(5, 63, (8, 2))
gap = (model(tokens).logits - model(tokens + torch.tensor([0, 1])).logits)[:, 0].abs().max()
print(f"changing the second token moves the first one's logits by {gap:.1e}")
sys.exit(int(gap > 0))
