"""With `attn_type="uni"`, XLNet adds a batch's padding mask in place to a causal mask made for one row.

Any batch of two or more rows with a mask raises.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {
    "xlnet": [
        "causal.padded",
        "cache.padded",
        "padding.contents",
        "padding.amount",
        "padding.ids",
        "state.masks",
        "state.inputs",
    ]
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model("xlnet", vocab_size=64, d_model=32, d_inner=64, n_layer=2, n_head=2, attn_type="uni")
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(6, 64, (2, 4))
try:
    model(tokens, attention_mask=torch.ones(2, 4))
except RuntimeError as error:
    print(f"a batch of two with a mask raises: {error}")
    sys.exit(1)
