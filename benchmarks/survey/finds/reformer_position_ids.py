"""Reformer pads its input to a multiple of the chunk length, and fails to pad `position_ids` with it.

Any such length with explicit positions raises.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"reformer": ["causal.padded", "padding.contents", "padding.amount"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "reformer",
    vocab_size=64,
    hidden_size=32,
    axial_pos_embds=False,
    attn_layers=["local", "local"],
    local_attn_chunk_length=8,
    is_decoder=True,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 64, (1, 9))
model(tokens)
try:
    model(tokens, position_ids=torch.arange(9)[None])
except RuntimeError as error:
    print(f"a length of 9 with position_ids raises: {error}")
    sys.exit(1)
