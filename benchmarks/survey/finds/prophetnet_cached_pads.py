"""ProphetNet's decoder drops its `attention_mask` once the cache is warm.

A cached step attends to the pads of the prompt.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"prophetnet": ["cache.padded"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "prophetnet",
    vocab_size=64,
    hidden_size=32,
    decoder_ffn_dim=64,
    num_decoder_layers=2,
    num_decoder_attention_heads=2,
    num_encoder_layers=2,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens, mask = torch.randint(5, 63, (1, 6)), torch.tensor([[0, 0, 1, 1, 1, 1]])
for layer in model.prophetnet.decoder.layers:
    layer.self_attn.relative_pos_embeddings.weight.zero_()  # they leak too: see prophetnet_leak.py


def passes(tokens):
    cache = model(tokens[:, :5], attention_mask=mask[:, :5], use_cache=True).cache
    step = model(tokens[:, 5:], attention_mask=mask, cache=cache).logits
    return torch.cat([model(tokens, attention_mask=mask).logits[:, 5], step[:, 0]])


whole, cached = (passes(tokens) - passes(tokens + 1 - mask)).abs().amax(1)
print(f"changing two masked pads moves the last logits by {whole:.1e} in one pass, and by {cached:.1e} in a step")
sys.exit(int(cached > 1e-4))
