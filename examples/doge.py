"""A tiny Doge model. It sees the future under transformers 5.17.0, and not under the current release.

decodercheck check examples/doge.py:build
"""

from transformers import DogeConfig, DogeForCausalLM


def build():
    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 96, "max_position_embeddings": 256}
    return DogeForCausalLM(DogeConfig(**sizes, num_hidden_layers=2, num_attention_heads=4))
