"""A single-token step of RWKV mixes the rows of a batch.

The state `[batch, width]` is added to the token `[batch, 1, width]`, which broadcasts to `[batch, batch, width]`.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"rwkv": ["shape.cache", "causal.cached", "cache.*", "batch.leave"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model("rwkv", vocab_size=64, hidden_size=32, num_hidden_layers=2)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 64, (2, 4))
state = model(tokens[:, :3], use_cache=True).state
shape = list(model(tokens[:, 3:], state=state).logits.shape)
print(f"a step of 2 rows by 1 token gives logits of shape {shape}")
sys.exit(int(shape != [2, 1, 64]))
