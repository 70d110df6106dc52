"""BLT applies `attention_mask` to its local layers alone.

Pads still enter its hashed n-grams, its patches and its global layers.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"blt": ["padding.contents", "padding.amount"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
part = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
local = part | {"hidden_size_global": 64}
config = AutoConfig.for_model(
    "blt",
    encoder_hash_byte_group_vocab=64,
    patcher_config=part,
    encoder_config=local,
    decoder_config=local,
    global_config=part | {"hidden_size": 64},
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, mask = torch.randint(5, 63, (1, 6)), torch.tensor([[0, 0, 1, 1, 1, 1]])
before, after = (model(each, attention_mask=mask, use_cache=False).logits for each in (tokens, tokens + 1 - mask))
gap = (before - after)[:, 2:].abs().max()
print(f"changing two masked pads moves the real tokens' logits by {gap:.1e}")
sys.exit(int(gap > 1e-5))
