"""What a decoder's structure and the shapes of its weights say of its spec, before anything is fitted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import Unsupported
from ..protocol import Adapter
from ..sites import Block, NormSite, Site, Structure, Sublayer
from .layouts import Weights, bias_name

SUBLAYER_NAMES = {"self-attention": "attention", "cross-attention": "cross_attention", "feed-forward": "feed_forward"}

_BY_TOKEN = ("embedding.weight", "head.weight", "head.bias")


def unlike_the_reference(why: str) -> Unsupported:
    return Unsupported(f"Its weights cannot be mapped to the reference's: {why}.")


@dataclass(frozen=True)
class Part:
    """One sublayer, with its weights by name."""

    layer: int
    name: str  # the reference's
    sublayer: Sublayer
    matrices: tuple[str, ...]
    convolutions: tuple[str, ...]
    head_norms: tuple[NormSite, ...]
    head_gains: tuple[str, ...]  # of queries and keys that are normalised by no module
    has_experts: bool


def get_mappable_weights(adapter: Adapter) -> dict[str, Tensor]:
    """Return the parameters and their slices, with each bias under the `bias_name` of its matrix."""
    structure, weights = adapter.structure(), dict(adapter.named_weights()[0])
    for name, weight in weights.items():
        if set(weight.shape[2:]) == {1} and min(weight.shape[:2]) > 1:  # a pointwise convolution's [out, in, 1]
            weights[name] = weight.flatten(1)
    for part in structure.weight_slices:
        parameter = weights[part.parameter].contiguous()
        weights[part.name] = parameter.as_strided(part.shape, part.strides, parameter.storage_offset() + part.offset)
    biases = {matrix: bias for matrix, bias in structure.biases if matrix in weights and bias in weights}
    renamed = {bias_name(matrix): weights[bias] for matrix, bias in biases.items()}
    replaced = {*biases.values(), *(part.parameter for part in structure.weight_slices)}
    replaced -= {name for norm in structure.norms for _, name in norm.weights} | structure.token_table | structure.head
    return {name: weight for name, weight in weights.items() if name not in replaced} | renamed


def _get_weight_names(sublayer: Sublayer) -> tuple[str, ...]:
    return sublayer.weight_slices or sublayer.weights


class Outline:
    def __init__(self, adapter: Adapter) -> None:
        structure, self._shapes = adapter.structure(), get_mappable_weights(adapter)
        if not structure.blocks or not structure.width:
            raise unlike_the_reference("no blocks were found")
        self.blocks, self._norms = structure.blocks, {norm.site.name: norm for norm in structure.norms}
        self.norms: dict[str, NormSite] = {}  # by the reference's names
        self.copied: dict[str, str] = {}  # the reference's name, and the decoder's
        self.parts = [part for layer, block in enumerate(self.blocks) for part in self._read_block(layer, block)]
        first = self.blocks[0]
        self.fields: dict[str, Any] = {
            "vocab": adapter.traits.vocab,
            "width": structure.width,
            "layers": len(self.blocks),
            "norm_placement": _placement(first),
            "shared_norm": len(first.norms) == 1 or _placement(first) != "parallel",
            "cross_attention": len(first.sublayers) == 3,
        }
        if any(part.head_norms or part.head_gains for part in self.parts):
            self.fields["qk_norm"] = True
        self._read_ends(structure, adapter.traits.vocab)

    def _norm(self, site: Site) -> NormSite:
        if site.name not in self._norms:
            raise unlike_the_reference(f"{site.name} is no plain norm")
        return self._norms[site.name]

    def _read_block(self, layer: int, block: Block) -> Iterator[Part]:
        if block.opaque:
            raise unlike_the_reference(f"in layer {layer}, {block.opaque}")
        sublayers = sorted(block.sublayers, key=lambda each: [*SUBLAYER_NAMES, each.exit.kind].index(each.exit.kind))
        names = [SUBLAYER_NAMES.get(each.exit.kind, "") for each in sublayers]
        if names not in (["attention", "feed_forward"], list(SUBLAYER_NAMES.values())):
            raise unlike_the_reference(f"layer {layer} runs {', '.join(each.exit.kind for each in sublayers)}")
        # Norms come in the order of the sublayers that they serve.
        served = [SUBLAYER_NAMES[each.exit.kind] for each in block.sublayers] if len(block.norms) > 1 else names
        for name, norm in zip(served, block.norms, strict=False):
            self.norms[f"blocks.{layer}.{name}_norm"] = self._norm(norm.site)
        inside = {weight for sublayer in sublayers for weight in _get_weight_names(sublayer)}
        inside |= set(map(bias_name, inside))
        gates = [name for name in self._shapes if name.startswith(f"{block.site.name}.") and name not in inside]
        for index, (name, sublayer) in enumerate(zip(names, sublayers, strict=True)):
            if sublayer.ends_in_norm:
                self.norms[f"blocks.{layer}.{name}_output_norm"] = self._norm(sublayer.exit)
            if gates and not block.norms:
                self.copied[f"blocks.{layer}.{name}_gate"] = gates[index % len(gates)]
            yield self._part(layer, name, sublayer)

    def _part(self, layer: int, name: str, sublayer: Sublayer) -> Part:
        owners = {weight: norm for norm in self._norms.values() for _, weight in norm.weights}
        names = [weight for weight in _get_weight_names(sublayer) if weight in self._shapes]
        norms = dict.fromkeys(owners[weight] for weight in names if weight in owners)
        biases = set(map(bias_name, names))
        shapes = {weight: self._shapes[weight].shape for weight in names if weight not in biases}
        convolutions = [weight for weight, shape in shapes.items() if len(shape) == 3 and shape[1] == 1]
        matrices = [weight for weight, shape in shapes.items() if len(shape) > 1 and weight not in convolutions]
        head_norms = [norm for norm in norms if norm.site.name != sublayer.exit.name]
        if len(head_norms) not in (0, 2 * (name == "attention")) or len(convolutions) not in (0, 3):
            raise unlike_the_reference(f"{sublayer.exit} holds norms or convolutions that the reference lacks")
        has_experts = name == "feed_forward" and (len(matrices) > 3 or any(len(shapes[each]) > 2 for each in matrices))
        vectors = tuple(weight for weight, shape in shapes.items() if len(shape) == 1 and weight not in owners)
        gains = vectors if name == "attention" and len(vectors) == 2 and not head_norms else ()
        return Part(layer, name, sublayer, tuple(matrices), tuple(convolutions), tuple(head_norms), gains, has_experts)

    def _read_ends(self, structure: Structure, vocab: int | None) -> None:
        outside = [norm for norm in structure.norms if norm.site.layer is None]
        if structure.normed_output and outside:
            self.norms["final_norm"] = outside[-1]
        used = {weight for part in self.parts for weight in _get_weight_names(part.sublayer)}
        used |= {*map(bias_name, used), *self.copied.values()}
        used |= {weight for norm in self.norms.values() for _, weight in norm.weights}
        used |= structure.idle_weights
        rest = {name: weight for name, weight in self._shapes.items() if name not in used}
        # `x @ head` stores the head as [width, vocab].
        self._is_head_transposed = any(rest[name].shape[-1] != structure.width for name in structure.head & rest.keys())
        tables = [
            name
            for name, weight in rest.items()
            if weight.ndim > 1 and (weight.shape[-1] == structure.width or name in structure.head)
        ]
        if vocab:
            heads = [name for name in tables if name in structure.head]
            tokens = [name for name in tables if name in structure.token_table]
            if not heads or not tokens:
                raise unlike_the_reference("its embedding or its head was not found")
            self.copied |= {"embedding.weight": tokens[0], "head.weight": heads[0]}
            tied = [name for name in tables if rest[name] is rest[tokens[0]] or rest[name] is rest[heads[0]]]
            for bias in rest.keys() & map(bias_name, tied):
                self.copied["head.bias"] = bias
            tables = [name for name in tables if name not in tied and name not in heads]
            rest = {name: weight for name, weight in rest.items() if name not in tied}
            self.fields |= {"head_bias": "head.bias" in self.copied}
            self.fields |= {"tie_embeddings": self._shapes[tokens[0]] is self._shapes[heads[0]]}
        if tables:
            self.copied["position_embedding.weight"] = tables[0]
            self.fields |= {"positions": "learned", "max_length": rest[tables[0]].shape[-2]}
        self.fields["final_norm"] = "final_norm" in self.norms
        if spare := [name for name in rest if name not in self.copied.values()]:
            raise unlike_the_reference(f"it has no counterpart of {spare[0]}")

    def outer_weights(self, weights: Weights) -> dict[str, Tensor]:
        """All but the sublayers'."""
        found = {ours: weights[theirs] for ours, theirs in self.copied.items()}
        if self._is_head_transposed and "head.weight" in found:
            found["head.weight"] = found["head.weight"].mT
        found |= {name: each.flatten(0, -2) for name, each in found.items() if each.ndim > 2}
        found |= {name: each.flatten() for name, each in found.items() if name.endswith("_gate")}
        # A vocabulary may be padded to a round size, and the logits cut back.
        found |= {name: each[: self.fields["vocab"]] for name, each in found.items() if name in _BY_TOKEN}
        return found | norm_weights(self.norms, weights)


def norm_weights(norms: dict[str, NormSite], weights: Weights) -> dict[str, Tensor]:
    found = {f"{name}.gain": torch.ones(norm.width) for name, norm in norms.items()}
    return found | {
        f"{name}.{role}": weights[weight].flatten() for name, norm in norms.items() for role, weight in norm.weights
    }


def _placement(block: Block) -> str:
    if not block.norms:
        return "rezero"
    if len(block.norms) == 1 or any(norm.parallel for norm in block.norms) or block.steps[1] in block.norms[1:]:
        return "parallel"
    if all(sublayer.ends_in_norm for sublayer in block.sublayers):
        return "sandwich"
    return "pre" if block.steps[0] in block.norms else "post"
