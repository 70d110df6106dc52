"""RecurrentGemma keeps its convolution's state in the module, and a new, empty cache does not clear it.

A prompt of one token then reads the end of the sequence before, in `generate` too.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"recurrent_gemma": ["causal.cached", "cache.reset"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "recurrent_gemma",
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=3,
    num_attention_heads=2,
    lru_width=32,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 64, (1, 6))


def first_logits(prompt):
    return model.generate(prompt, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]


before = first_logits(tokens[:, :1])
first_logits(tokens)
gap = (first_logits(tokens[:, :1]) - before).abs().max()
print(f"another call of generate in between moves a one-token prompt's logits by {gap:.1e}")
sys.exit(int(gap > 1e-4))
