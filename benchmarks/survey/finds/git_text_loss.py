"""With labels, GIT drops the logits of an image's tokens even when it was given no image, and its loss raises."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"git": ["causal.training"]}

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
config = AutoConfig.for_model("git", vocab_size=64, vision_config=sizes, bos_token_id=1, **sizes)
tokens = torch.randint(5, 64, (1, 6))
try:
    AutoModelForCausalLM.from_config(config)(tokens, labels=tokens)
except ValueError as error:
    print(f"text with labels raised: {error}")
    sys.exit(1)
