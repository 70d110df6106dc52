"""RWKV takes an `attention_mask` and ignores it, with a logged warning.

Left pads enter its state.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"rwkv": ["padding.contents", "padding.amount"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model("rwkv", vocab_size=64, hidden_size=32, num_hidden_layers=2)
model = AutoModelForCausalLM.from_config(config).eval()
for weight in model.parameters():
    weight.normal_(std=0.3)
tokens, mask = torch.randint(5, 63, (1, 6)), torch.tensor([[0, 0, 1, 1, 1, 1]])
before, after = (model(each, attention_mask=mask).logits for each in (tokens, tokens + 1 - mask))
gap = (before - after)[:, 2:].abs().max()
print(f"changing two masked pads moves the real tokens' logits by {gap:.1e}")
sys.exit(int(gap > 1e-5))
