"""Where each of a transformers model's weights goes in the reference."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from decodercheck.reference import Decoder, Spec

from .errors import no_reference


@dataclass(frozen=True)
class WeightMap:
    blocks: str
    modules: Mapping[str, str]  # theirs to ours; "a|b" splits a fused layer, and "*" is an expert's number
    block_modules: Mapping[str, str]
    transposed: bool = False  # the blocks' matrices are stored [in, out]
    fused_by_head: bool = False  # a fused layer holds one key head's queries, key and value, then the next one's
    reserved_positions: int = 0  # rows of the position table before that of position 0
    optional: tuple[str, ...] = ()  # endings of our names that it may lack: such a bias is zero, and such a gain one

    def apply(self, theirs: Mapping[str, Tensor], spec: Spec) -> dict[str, Tensor]:
        ours = dict(pair for name, weight in theirs.items() for pair in self._parts(name, weight.detach(), spec))
        return self._neutral(spec, next(iter(ours.values()))) | ours if self.optional else ours

    def _parts(self, name: str, weight: Tensor, spec: Spec) -> Iterator[tuple[str, Tensor]]:
        path, prefix, known = name, "", self.modules
        if match := re.fullmatch(rf"{re.escape(self.blocks)}\.(\d+)\.(.+)", name):
            path, prefix, known = match[2], f"blocks.{match[1]}.", self.block_modules
            weight = weight.t() if self.transposed else weight
        layers = dict(enumerate(weight if weight.ndim == 3 else [weight]))
        if expert := re.fullmatch(r"(.+\.experts)\.(\d+)\.(.+)", path):  # transformers 4 does not stack them
            path, layers = f"{expert[1]}.*.{expert[3]}", {int(expert[2]): weight}
        module, _, leaf = path.rpartition(".") if path not in known else (path, "", "weight")
        if module not in known or ("*" in known[module] and not expert) != (weight.ndim == 3):
            raise no_reference(f"the weight {name}")
        targets = known[module].split("|")
        for index, fused in layers.items():
            for target, part in zip(targets, self._split(name, fused, targets, spec), strict=True):
                kind = "gain" if target.endswith("norm") and leaf == "weight" else leaf
                rows = part[self.reserved_positions :] if target == "position_embedding" else part
                yield f"{prefix}{target.replace('*', str(index))}.{kind}", rows

    def _split(self, name: str, fused: Tensor, targets: list[str], spec: Spec) -> list[Tensor]:
        if len(targets) == 1:
            return [fused]
        shares = [spec.heads // spec.key_value_heads if target.endswith("query") else 1 for target in targets]
        groups = spec.key_value_heads if self.fused_by_head else 1
        rows, spare = divmod(len(fused), groups * sum(shares))
        if spare:
            raise no_reference(f"the weight {name} of shape {list(fused.shape)}")
        parts = fused.unflatten(0, (groups, -1)).split([rows * share for share in shares], 1)
        return [part.flatten(0, 1) for part in parts]

    def _neutral(self, spec: Spec, like: Tensor) -> dict[str, Tensor]:
        with torch.device("meta"):
            wanted = Decoder(spec).state_dict()
        return {
            name: like.new_full(slot.shape, 1 - spec.gain_offset if name.endswith("gain") else 0)
            for name, slot in wanted.items()
            if name.endswith(self.optional)
        }

    def adding(self, block_modules: Mapping[str, str], modules: Mapping[str, str] | None = None) -> "WeightMap":
        blocks = {**self.block_modules, **block_modules}
        return replace(self, block_modules=blocks, modules={**self.modules, **(modules or {})})


_QKV = "attention.query|attention.key|attention.value"
GPT2 = WeightMap(
    "transformer.h",
    {
        "transformer.wte": "embedding",
        "transformer.wpe": "position_embedding",
        "transformer.ln_f": "final_norm",
        "lm_head": "head",
    },
    {
        "ln_1": "attention_norm",
        "attn.c_attn": _QKV,
        "attn.c_proj": "attention.output",
        "ln_2": "feed_forward_norm",
        "mlp.c_fc": "feed_forward.up",
        "mlp.c_proj": "feed_forward.down",
    },
    transposed=True,
)
GPT_BIGCODE = replace(GPT2, transposed=False, fused_by_head=True)
GPTJ = WeightMap(
    "transformer.h",
    {"transformer.wte": "embedding", "transformer.ln_f": "final_norm", "lm_head": "head"},
    {
        "ln_1": "attention_norm",
        "attn.q_proj": "attention.query",
        "attn.k_proj": "attention.key",
        "attn.v_proj": "attention.value",
        "attn.out_proj": "attention.output",
        "mlp.fc_in": "feed_forward.up",
        "mlp.fc_out": "feed_forward.down",
    },
)
GPT_NEOX = WeightMap(
    "gpt_neox.layers",
    {
        "gpt_neox.embed_in": "embedding",
        "gpt_neox.final_layer_norm": "final_norm",
        "lm_head": "head",
        "embed_out": "head",  # in transformers 4
    },
    {
        "input_layernorm": "attention_norm",
        "attention.query_key_value": _QKV,
        "attention.dense": "attention.output",
        "post_attention_layernorm": "feed_forward_norm",
        "mlp.dense_h_to_4h": "feed_forward.up",
        "mlp.dense_4h_to_h": "feed_forward.down",
    },
    fused_by_head=True,
)
FALCON = WeightMap(
    "transformer.h",
    {"transformer.word_embeddings": "embedding", "transformer.ln_f": "final_norm", "lm_head": "head"},
    {
        "input_layernorm": "attention_norm",
        "ln_attn": "attention_norm",
        "self_attention.query_key_value": _QKV,
        "self_attention.dense": "attention.output",
        "post_attention_layernorm": "feed_forward_norm",
        "ln_mlp": "feed_forward_norm",
        "mlp.dense_h_to_4h": "feed_forward.up",
        "mlp.dense_4h_to_h": "feed_forward.down",
    },
    fused_by_head=True,
)
OPT = WeightMap(
    "model.decoder.layers",
    {
        "model.decoder.embed_tokens": "embedding",
        "model.decoder.embed_positions": "position_embedding",
        "model.decoder.final_layer_norm": "final_norm",
        "lm_head": "head",
    },
    {
        "self_attn_layer_norm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.out_proj": "attention.output",
        "final_layer_norm": "feed_forward_norm",
        "fc1": "feed_forward.up",
        "fc2": "feed_forward.down",
    },
    reserved_positions=2,
    optional=("gain",),
)
BIOGPT = WeightMap(
    "biogpt.layers",
    {
        "biogpt.embed_tokens": "embedding",
        "biogpt.embed_positions": "position_embedding",
        "biogpt.layer_norm": "final_norm",
        "output_projection": "head",
    },
    OPT.block_modules,
    reserved_positions=2,
)
MPT = WeightMap(
    "transformer.blocks",
    {"transformer.wte": "embedding", "transformer.norm_f": "final_norm", "lm_head": "head"},
    {
        "norm_1": "attention_norm",
        "attn.Wqkv": _QKV,
        "attn.out_proj": "attention.output",
        "norm_2": "feed_forward_norm",
        "ffn.up_proj": "feed_forward.up",
        "ffn.down_proj": "feed_forward.down",
    },
)
LLAMA = WeightMap(
    "model.layers",
    {"model.embed_tokens": "embedding", "model.norm": "final_norm", "lm_head": "head"},
    {
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.query",
        "self_attn.k_proj": "attention.key",
        "self_attn.v_proj": "attention.value",
        "self_attn.o_proj": "attention.output",
        "post_attention_layernorm": "feed_forward_norm",
        "mlp.gate_proj": "feed_forward.gate",
        "mlp.up_proj": "feed_forward.up",
        "mlp.down_proj": "feed_forward.down",
    },
)
OLMO = replace(LLAMA, optional=("gain",))
QWEN2 = replace(LLAMA, optional=("attention.output.bias",))
SEED_OSS = replace(LLAMA, optional=("query.bias", "key.bias", "value.bias", "attention.output.bias"))
STARCODER2 = LLAMA.adding({"mlp.c_fc": "feed_forward.up", "mlp.c_proj": "feed_forward.down"})
PHI = LLAMA.adding(
    {
        "self_attn.q_layernorm": "attention.query_norm",
        "self_attn.k_layernorm": "attention.key_norm",
        "self_attn.dense": "attention.output",
        "mlp.fc1": "feed_forward.up",
        "mlp.fc2": "feed_forward.down",
    },
    {"model.final_layernorm": "final_norm"},
)
_GATE_UP = {"mlp.gate_up_proj": "feed_forward.gate|feed_forward.up"}
PHI3 = LLAMA.adding({"self_attn.qkv_proj": _QKV} | _GATE_UP)
GLM = QWEN2.adding(_GATE_UP)
GLM4 = GLM.adding(
    {"post_self_attn_layernorm": "attention_output_norm", "post_mlp_layernorm": "feed_forward_output_norm"}
)
QWEN3 = LLAMA.adding({"self_attn.q_norm": "attention.query_norm", "self_attn.k_norm": "attention.key_norm"})
_EXPERTS = {
    "mlp.gate": "feed_forward.router",
    "mlp.experts.gate_up_proj": "feed_forward.experts.*.gate|feed_forward.experts.*.up",
    "mlp.experts.down_proj": "feed_forward.experts.*.down",
    # in transformers 4
    "mlp.experts.*.gate_proj": "feed_forward.experts.*.gate",
    "mlp.experts.*.up_proj": "feed_forward.experts.*.up",
    "mlp.experts.*.down_proj": "feed_forward.experts.*.down",
    "block_sparse_moe.gate": "feed_forward.router",
    "block_sparse_moe.experts.*.w1": "feed_forward.experts.*.gate",
    "block_sparse_moe.experts.*.w3": "feed_forward.experts.*.up",
    "block_sparse_moe.experts.*.w2": "feed_forward.experts.*.down",
}
MIXTRAL = LLAMA.adding(_EXPERTS)
QWEN3_MOE = QWEN3.adding(_EXPERTS)
GEMMA2 = LLAMA.adding(
    {
        "post_attention_layernorm": "attention_output_norm",
        "pre_feedforward_layernorm": "feed_forward_norm",
        "post_feedforward_layernorm": "feed_forward_output_norm",
    }
)
