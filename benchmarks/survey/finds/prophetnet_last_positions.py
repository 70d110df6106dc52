"""ProphetNet's decoder raises on the last two lengths that `max_position_embeddings` allows.

It clamps positions to its table, and then looks up each position plus one for the predicting streams.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"prophetnet": ["shape.output", "state.history"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config = AutoConfig.for_model(
    "prophetnet",
    vocab_size=64,
    hidden_size=32,
    decoder_ffn_dim=64,
    num_decoder_layers=2,
    num_decoder_attention_heads=2,
    max_position_embeddings=32,
)
model = AutoModelForCausalLM.from_config(config).eval()
tokens = torch.randint(5, 64, (1, 31))
model(tokens[:, :30], use_cache=False)
try:
    model(tokens, use_cache=False)
except IndexError as error:
    print(f"with max_position_embeddings=32, a length of 31 raises: {error}")
    sys.exit(1)
