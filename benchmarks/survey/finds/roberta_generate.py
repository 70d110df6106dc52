"""RoBERTa and its kin count positions from the padding id plus one, but `generate` passes positions from zero.

So `generate` reads other rows of the position table than `forward` and training do.
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM

EXPLAINS = {
    "camembert": ["cache.generate", "sampling.*"],
    "data2vec-text": ["cache.generate", "sampling.*"],
    "roberta": ["cache.generate", "sampling.*"],
    "roberta-prelayernorm": ["cache.generate", "sampling.*"],
    "xlm-roberta": ["cache.generate", "sampling.*"],
    "xlm-roberta-xl": ["cache.generate", "sampling.*"],
    "xmod": ["cache.generate", "sampling.*"],
}

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
tokens, gaps = torch.randint(5, 64, (1, 6)), []
for name in EXPLAINS:
    config = AutoConfig.for_model(name, is_decoder=True, default_language="en_XX", **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    generated = model.generate(tokens, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]
    gaps.append((generated - model(tokens).logits[:, -1]).abs().max())
    from_zero = (generated - model(tokens, position_ids=torch.arange(6)[None]).logits[:, -1]).abs().max()
    print(f"{name}: generate is {gaps[-1]:.1e} from forward, and {from_zero:.1e} from forward with positions from 0")
sys.exit(int(min(gaps) > 1e-4))
