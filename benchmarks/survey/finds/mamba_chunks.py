"""Mamba's scan starts from a zero state when several tokens follow a warm cache.

`mamba_scan_forward` reads the cached state, but does not give it to `mamba_selective_scan`.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {
    "falcon_mamba": ["cache.chunked", "cache.padded"],
    "jamba": ["cache.chunked", "cache.padded"],
    "mamba": ["cache.chunked", "cache.padded"],
    "zamba": ["cache.chunked", "cache.padded"],
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
hybrid = {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "use_mamba_kernels": False}
extras = {
    "jamba": hybrid | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "zamba": hybrid | {"layers_block_type": ["hybrid", "hybrid"]},
}
tokens, shown = torch.randint(5, 64, (1, 6)), []
for name in EXPLAINS:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes, **extras.get(name, {}))).eval()
    whole, gaps = model(tokens).logits[:, 4], []
    for chunk in (tokens[:, 4:5], tokens[:, 4:6]):
        cache = model(tokens[:, :4], use_cache=True).cache
        gaps.append((model(chunk, cache=cache, use_cache=True).logits[:, 0] - whole).abs().max())
    print(f"{name}: position 4 is off by {gaps[0]:.1e} when fed alone, and by {gaps[1]:.1e} in a chunk of two")
    shown.append(gaps[1] > 100 * gaps[0] + 1e-5)
sys.exit(int(all(shown)))
