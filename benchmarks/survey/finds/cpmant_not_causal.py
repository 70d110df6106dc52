"""CPM-Ant's forward pass marks every token as context, which all tokens see, and it ignores `attention_mask`.

That suits a prompt. But the model is offered as a causal one, and its loss is computed on the same pass.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {
    "cpmant": [
        "causal.future",
        "causal.training",
        "causal.padded",
        "causal.prefix",
        "cache.generate",
        "padding.contents",
        "padding.amount",
    ]
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "cpmant", vocab_size=64, hidden_size=32, dim_ff=64, dim_head=16, num_hidden_layers=2, num_attention_heads=2
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, mask = torch.randint(5, 63, (1, 6)), torch.tensor([[1, 1, 1, 1, 1, 0]])
before, after = (model(each, attention_mask=mask).logits for each in (tokens, tokens + 1 - mask))
gap = (before - after)[:, 0].abs().max()
print(f"changing the last token, which is masked too, moves the first one's logits by {gap:.1e}")
sys.exit(int(gap > 1e-4))
