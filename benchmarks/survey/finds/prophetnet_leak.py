"""ProphetNet's predicting streams read relative-position terms that were computed from other positions.

`get_predict_relative_pos_embeddings` flattens them by position, stream and head, and reads them back by stream, head
and position. Later tokens then move earlier logits, so no cached or shorter run can equal one pass.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {
    "prophetnet": [
        "causal.future",
        "causal.padded",
        "causal.prefix",
        "cache.steps",
        "cache.reorder",
        "cache.rewind",
        "cache.generate",
        "batch.leave",
        "padding.amount",
    ]
}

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
    init_std=0.2,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 63, (1, 16))


def gaps():
    whole = model(tokens).logits
    changed = model(tokens + (torch.arange(16) >= 3)).logits
    step = model(tokens[:, 15:], cache=model(tokens[:, :15], use_cache=True).cache).logits
    return (whole - changed)[:, :3].abs().max(), (step - whole[:, 15:]).abs().max()


leak, cached = gaps()
print(f"later tokens move earlier logits by {leak:.1e}, and a cached step is off by {cached:.1e}")
for layer in model.prophetnet.decoder.layers:
    layer.self_attn.relative_pos_embeddings.weight.zero_()
print("with the relative-position terms at zero: {:.1e} and {:.1e}".format(*gaps()))
sys.exit(int(leak > 1e-4))
