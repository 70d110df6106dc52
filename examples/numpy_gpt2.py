"""GPT-2 in NumPy, checked against distilgpt2 as a function, or through files as a port in any language would be.

decodercheck check examples/numpy_gpt2.py:build --against hf:distilbert/distilgpt2

decodercheck record hf:distilbert/distilgpt2 -o recording
python examples/numpy_gpt2.py recording          # add --fault to plant one
decodercheck check recording
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

SOURCE = "distilbert/distilgpt2"


class GPT2:
    def __init__(self, weights: dict[str, np.ndarray], heads: int) -> None:
        # decodercheck matches an attribute of this name with the source's weights.
        self.weights = {
            name.removeprefix("transformer."): each for name, each in weights.items() if not name.endswith(".attn.bias")
        }
        self.heads, self.layers = heads, sum(name.endswith("ln_1.weight") for name in weights)

    def linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return product(x, self.weights[f"{name}.weight"]) + self.weights[f"{name}.bias"]

    def norm(self, name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attention(self, layer: int, x: np.ndarray) -> np.ndarray:
        batch, length, _ = x.shape
        fused = self.linear(f"h.{layer}.attn.c_attn", self.norm(f"h.{layer}.ln_1", x))
        q, k, v = fused.reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = np.where(np.tri(length, dtype=bool), q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]), -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        heads = shares / shares.sum(-1, keepdims=True) @ v
        return x + self.linear(f"h.{layer}.attn.c_proj", heads.swapaxes(1, 2).reshape(x.shape))

    def feed_forward(self, layer: int, x: np.ndarray) -> np.ndarray:
        inner = self.linear(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x))
        gelu = 0.5 * inner * (1 + np.tanh(math.sqrt(2 / math.pi) * (inner + 0.044715 * inner * inner * inner)))
        return x + self.linear(f"h.{layer}.mlp.c_proj", gelu)

    def stage(self, index: int, x: np.ndarray) -> np.ndarray:
        """From the residual stream before a sublayer to the stream after it."""
        return (self.feed_forward if index % 2 else self.attention)(index // 2, x)

    def __call__(self, tokens: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The logits are enough for a verdict. With the stream as well, every wrong sublayer is named."""
        stream = [self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][: tokens.shape[1]]]
        for index in range(2 * self.layers):
            stream.append(self.stage(index, stream[-1]))
        return product(self.norm("ln_f", stream[-1]), self.weights["wte.weight"].T), stream


def product(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)


def build() -> GPT2:
    config = json.loads(Path(hf_hub_download(SOURCE, "config.json")).read_text())
    return GPT2(load_file(hf_hub_download(SOURCE, "model.safetensors")), config["n_head"])


def build_with_fault() -> GPT2:
    """Layer 3's square output projection is transposed."""
    model = build()
    model.weights["h.3.attn.c_proj.weight"] = model.weights["h.3.attn.c_proj.weight"].T
    return model


def answer(model: GPT2, folder: Path) -> None:
    """Run each case of a recording."""
    for case in json.loads((folder / "recording.json").read_text())["cases"]:
        tokens, stream = (np.load(folder / "cases" / f"{case['name']}.{part}.npy") for part in ("tokens", "stream"))
        isolated = [model.stage(index, given) for index, given in enumerate(stream[:-1])]
        np.save(folder / "outputs" / f"{case['name']}.logits.npy", model(tokens)[0])
        np.save(folder / "outputs" / f"{case['name']}.isolated.npy", isolated)


if __name__ == "__main__":
    answer(build_with_fault() if "--fault" in sys.argv else build(), Path(sys.argv[1]))
