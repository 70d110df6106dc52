"""A Llama under other names, with fused projections and interleaved RoPE, and its converter from transformers.

decodercheck check examples/fused_llama.py:build --against hf:HuggingFaceTB/SmolLM2-135M
decodercheck check examples/fused_llama.py:build_with_faults --against hf:HuggingFaceTB/SmolLM2-135M
"""

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM

SOURCE = "HuggingFaceTB/SmolLM2-135M"


def rope(x: torch.Tensor, start: int, base: float) -> torch.Tensor:
    """Turns neighbouring channels of `[batch, heads, length, size]`."""
    length, size = x.shape[-2:]
    frequencies = base ** (-torch.arange(0, size, 2, device=x.device).float() / size)
    angles = torch.arange(start, start + length, device=x.device)[:, None] * frequencies
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    pairs = even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even * angles.sin()
    return torch.stack(pairs, -1).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, size: int, base: float) -> None:
        super().__init__()
        self.counts, self.size, self.base = [heads, kv_heads, kv_heads], size, base
        self.wqkv = nn.Linear(width, sum(self.counts) * size, bias=False)
        self.wo = nn.Linear(heads * size, width, bias=False)

    def forward(self, x: torch.Tensor, past: tuple | None) -> tuple[torch.Tensor, tuple]:
        q, k, v = self.wqkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.counts, 1)
        start = past[0].shape[2] if past else 0
        q, k = rope(q, start, self.base), rope(k, start, self.base)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=x.device).tril(start)
        heads = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return self.wo(heads.transpose(1, 2).flatten(2)), (k, v)


class FeedForward(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.w13, self.w2 = nn.Linear(width, 2 * inner, bias=False), nn.Linear(inner, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.w13(x).chunk(2, -1)
        return self.w2(functional.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config, size: int, base: float) -> None:
        super().__init__()
        width = config.hidden_size
        self.attn_norm, self.ffn_norm = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.attn = Attention(width, config.num_attention_heads, config.num_key_value_heads, size, base)
        self.ffn = FeedForward(width, config.intermediate_size)

    def forward(self, x: torch.Tensor, past: tuple | None) -> tuple[torch.Tensor, tuple]:
        attended, present = self.attn(self.attn_norm(x), past)
        x = x + attended
        return x + self.ffn(self.ffn_norm(x)), present


class FusedLlama(nn.Module):
    def __init__(self, config) -> None:
        super().__init__()
        base = getattr(config, "rope_theta", None) or config.rope_parameters["rope_theta"]
        self.tok = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, config.head_dim, base) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.out = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, tokens: torch.Tensor, cache: list | None = None) -> tuple[torch.Tensor, list]:
        x, presents = self.tok(tokens), []
        for layer, past in zip(self.layers, cache or [None] * len(self.layers), strict=True):
            x, present = layer(x, past)
            presents.append(present)
        return self.out(self.norm(x)), presents


def interleaved(weight: torch.Tensor, size: int) -> torch.Tensor:
    """transformers pairs the two halves of each head, and this port pairs neighbours."""
    return weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


def convert(source: nn.Module) -> FusedLlama:
    port, size = FusedLlama(source.config), source.config.head_dim
    weights = {"tok": source.model.embed_tokens.weight, "norm": source.model.norm.weight, "out": source.lm_head.weight}
    for index, layer in enumerate(source.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        q, k = (interleaved(each.weight, size) for each in (attention.q_proj, attention.k_proj))
        parts = {
            "attn_norm": layer.input_layernorm.weight,
            "attn.wqkv": torch.cat([q, k, attention.v_proj.weight]),
            "attn.wo": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "ffn.w13": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
            "ffn.w2": mlp.down_proj.weight,
        }
        weights |= {f"layers.{index}.{name}": weight for name, weight in parts.items()}
    port.load_state_dict({f"{name}.weight": weight for name, weight in weights.items()})
    return port


def build() -> FusedLlama:
    return convert(AutoModelForCausalLM.from_pretrained(SOURCE).float())


def build_with_faults() -> FusedLlama:
    """Layer 7's output projection is transposed, and layer 21's gate and up projections have changed places."""
    port = build()
    output, gate_and_up = port.layers[7].attn.wo.weight, port.layers[21].ffn.w13.weight
    output.data, gate_and_up.data = output.data.T.contiguous(), gate_and_up.data.roll(len(gate_and_up) // 2, 0)
    return port
