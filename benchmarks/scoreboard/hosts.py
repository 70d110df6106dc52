"""The correct decoders, each with the Spec that describes it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from decodercheck import Spec

from .decoders.classic import Stack, Translator
from .decoders.gpt import GPT, GPTConfig
from .decoders.llama import Llama, ModelArgs


@dataclass(frozen=True)
class Host:
    make: Callable
    spec: Spec

    def build(self, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self.make().eval()

    @property
    def needs_spec(self):
        """Later tokens move earlier outputs by design, which is a fault unless it is declared."""
        return bool(self.spec.prefix) or self.spec.rope_scaling == "dynamic_ntk"


COMMON = {"width": 32, "heads": 4, "head_size": 8, "max_length": 100, "gain_offset": 0, "qk_norm": False}
COMMON |= {"cross_attention": False, "head_bias": False, "scale_embeddings": False, "tie_embeddings": False}
COMMON |= {"sampling_order": "temperature_first"}
BIASED = {"norm": "layer", "norm_eps": 1e-5, "norm_bias": True, "attention_bias": True, "ff_bias": True, "kv_heads": 4}


def gpt(options, **fields):
    family = {"vocab": 67, "layers": 3, "ff_width": 128, "norm_placement": "pre", "final_norm": True}
    family |= {"positions": "learned", "counts_pads": False, "activation": "gelu_tanh", "tie_embeddings": True}
    return Host(lambda: GPT(GPTConfig(**options)), Spec(**COMMON | BIASED | family | fields))


def llama(options, **fields):
    family = {"vocab": 64, "layers": 2, "kv_heads": 2, "ff_width": 80, "norm_placement": "pre", "final_norm": True}
    family |= {"norm": "rms", "norm_eps": 1e-6, "activation": "swiglu", "attention_bias": False, "ff_bias": False}
    family |= {"positions": "rope", "rope_base": 10_000.0, "rope_pairing": "halves", "rope_fraction": 1.0}
    family |= {"rope_scaling": "none"}
    return Host(lambda: Llama(ModelArgs(**options)), Spec(**COMMON | family | fields))


def classic(make, **fields):
    family = {"layers": 2, "ff_width": 64, "norm_placement": "post", "final_norm": False, "activation": "relu"}
    return Host(make, Spec(**COMMON | BIASED | family | fields))


HOSTS = {
    "gpt": gpt({}),
    "alibi": gpt({"alibi": True, "n_layer": 2}, positions="alibi", layers=2),
    "parallel": gpt({"parallel": True, "n_layer": 2}, norm_placement="parallel", shared_norm=False, layers=2),
    "prefix": gpt({"prefix": 5, "n_layer": 2}, prefix=5, layers=2),
    "sparse": gpt({"sparse": (4, 2, 3), "n_layer": 2}, sparse_block=4, sparse_local=2, sparse_stride=3, layers=2),
    "llama": llama({}),
    "flash": llama({"interleaved": True, "tile": 32, "rope_theta": 5e5}, rope_pairing="adjacent", rope_base=5e5),
    "long": llama({"max_seq_len": 320}, max_length=320),
    "mistral": llama({"sliding_window": 19}, window=19),
    "gemma": llama(
        {"gemma": True, "sliding_window": 11, "attn_softcap": 5.0, "final_softcap": 3.0},
        norm_placement="sandwich",
        gain_offset=1,
        activation="geglu_tanh",
        window=11,
        global_every=2,
        attention_softcap=5.0,
        logit_softcap=3.0,
        scale_embeddings=True,
        tie_embeddings=True,
    ),
    "qwen": llama({"qk_norm": True, "partial_rotary_factor": 0.5}, qk_norm=True, rope_fraction=0.5),
    "yarn": llama(
        {"rope_scaling": "yarn", "rope_factor": 4.0, "original_max_seq_len": 25},
        rope_scaling="yarn",
        rope_factor=4.0,
        trained_length=25,
    ),
    "dynamic": llama(
        {"rope_scaling": "dynamic", "rope_factor": 2.0, "original_max_seq_len": 50},
        rope_scaling="dynamic_ntk",
        rope_factor=2.0,
        trained_length=50,
    ),
    "mixtral": llama(
        {"n_experts": 4, "hidden_dim": 48}, experts=4, active_experts=2, renormalise_experts=True, ff_width=48
    ),
    "primer": llama({"conv_size": 3}, conv_width=3),
    "translator": classic(
        Translator, vocab=60, positions="sinusoidal", sinusoids="interleaved", cross_attention=True, head_bias=True
    ),
    "tutorial": classic(Stack, vocab=None, positions="none"),
}
