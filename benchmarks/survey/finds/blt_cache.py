"""BLT cannot make its cache, because `BltConfig` has no `num_hidden_layers`.

So `generate` raises with the config's own `use_cache=True`.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {"blt": ["cache.generate", "sampling.*"]}

torch.manual_seed(0)
torch.set_grad_enabled(False)
part = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
local = part | {"hidden_size_global": 64}
config = AutoConfig.for_model(
    "blt",
    encoder_hash_byte_group_vocab=64,
    patcher_config=part,
    encoder_config=local,
    decoder_config=local,
    global_config=part | {"hidden_size": 64},
)
model = AutoModelForCausalLM.from_config(config).eval()
try:
    model.generate(torch.randint(5, 64, (1, 4)), max_new_tokens=2)
except AttributeError as error:
    print(f"generate raises: {error}")
    sys.exit(1)
