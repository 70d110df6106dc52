"""Reformer's LSH attention sorts all tokens by bucket and cuts them into chunks before it masks later ones.

Later tokens thus decide which earlier keys a query sees. This comes with the algorithm, even with a fixed hash.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"reformer": ["causal.future", "causal.prefix", "causal.blocks"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "reformer",
    vocab_size=64,
    hidden_size=32,
    axial_pos_embds=False,
    attn_layers=["lsh", "lsh"],
    lsh_attn_chunk_length=8,
    is_decoder=True,
    num_buckets=4,
    hash_seed=0,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 63, (1, 64))


def gaps():
    whole, changed = (model(each).logits[:, :32] for each in (tokens, tokens + (torch.arange(64) >= 32)))
    return (whole - changed).abs().max(), (whole - model(tokens[:, :32]).logits).abs().max()


leak, prefix = gaps()
print(f"later tokens move earlier logits by {leak:.1e}, and a prefix alone is off by {prefix:.1e}")
for layer in model.reformer.encoder.layers:
    layer.attention.self_attention.chunk_length = 64
print("with one chunk for all tokens: {:.1e} and {:.1e}".format(*gaps()))
sys.exit(int(leak > 1e-4))
