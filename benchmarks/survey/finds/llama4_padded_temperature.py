"""Llama 4 scales the queries of its layers without RoPE by their slot in the row, not by `position_ids`.

Left pads count, so the scale steps up early. With the released `floor_scale`, that takes 8,192 slots.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"llama4": ["padding.amount"], "llama4_text": ["padding.amount"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 16}
layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "no_rope_layers": [1, 0]}
tokens, mask, gaps = torch.randint(5, 64, (1, 9)), (torch.arange(9) >= 3).long()[None], []
for tuning in (True, False):
    config = AutoConfig.for_model(
        "llama4_text", **sizes, **layers, floor_scale=8, attn_temperature_tuning=tuning, initializer_range=0.2
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    padded = model(tokens, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    gaps.append((padded[:, 3:] - model(tokens[:, 3:]).logits).abs().max())
print(f"three pads move the logits by {gaps[0]:.1e}, and by {gaps[1]:.1e} without temperature tuning")
sys.exit(int(gaps[0] > 1e-3))
