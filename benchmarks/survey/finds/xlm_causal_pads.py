"""With `causal=True`, XLM's attention mask is the triangle alone.

Left pads are zeroed but still attended to, so they take a share of every softmax.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"xlm": ["padding.amount"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model("xlm", vocab_size=64, emb_dim=32, n_layers=2, n_heads=2, causal=True, init_std=0.2)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, mask = torch.randint(6, 64, (1, 6)), torch.tensor([[0, 0, 1, 1, 1, 1]])
padded = model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
gap = (padded[:, 2:] - model(tokens[:, 2:]).logits).abs().max()
print(f"two masked pads move the real tokens' logits by {gap:.1e}")
sys.exit(int(gap > 1e-4))
