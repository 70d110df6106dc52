"""The reference decoder as a subject, and as the oracle for other subjects' weights."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from decodercheck.reference import Decoder, Spec

from .errors import AdapterError
from .protocol import Adapter, Limits
from .torch_module import ModuleAdapter, proving
from .torch_module.convention import Convention
from .weightless import weightless

MAX_REFERENCE_WEIGHTS = 2_000_000_000


def count_weights(spec: Spec) -> int:
    """Every layer has as many, and a thousand layers of experts take seconds to build even with no storage."""
    with weightless():
        decoder = Decoder(spec.model_copy(update={"layers": 1}))
    whole, layer = (sum(weight.numel() for weight in each.parameters()) for each in (decoder, decoder.blocks))
    return whole + (spec.layers - 1) * layer


def build_reference(spec: Spec) -> Decoder:
    if (count := count_weights(spec)) > MAX_REFERENCE_WEIGHTS:
        raise AdapterError(f"That spec has {count:,} weights, past the limit of {MAX_REFERENCE_WEIGHTS:,}. Shrink it.")
    return Decoder(spec)


class ReferenceAdapter(ModuleAdapter):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder, spec=decoder.spec.stating(Spec.model_fields))

    def _convention(self) -> Convention:
        assert self.spec is not None
        memory = "memory" if self.spec.cross_attention else None
        return replace(super()._convention(), memory=memory, shift="shift", aligns_padding=not self.spec.counts_pads)

    def _stated_limits(self) -> Limits:
        assert self.spec is not None
        return Limits(length=self.spec.max_length)

    def _prove_inputs(self) -> None:
        assert self.spec is not None
        spec = self.spec
        takes = replace(self.traits, vocab=spec.vocab, input_width=None if spec.vocab else spec.width)
        memory_width = spec.width if spec.cross_attention else None
        proving.prove_stated_inputs(
            self, replace(takes, output_width=spec.vocab or spec.width, memory_width=memory_width)
        )

    def _prove_options(self) -> None:
        """There is nothing to guess about the reference."""

    def _why_not_taken(self, part: str) -> None:
        """It takes every layout."""

    longest = Adapter.longest
    farthest = Adapter.farthest

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None) -> Tensor:
        assert isinstance(self.module, Decoder)
        with self.running(prompt):
            return self.module.generate(self.to_device(prompt), count, self.to_device(memory)).cpu()


class ReferenceOracle(ReferenceAdapter):
    """The reference decoder for a spec, reading another decoder's weights in place."""

    share_weights = True

    def __init__(self, spec: Spec, weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        with weightless():
            decoder = Decoder(spec)
        try:
            decoder.load_state_dict({name: each.to(dtype) for name, each in _together(weights).items()}, assign=True)
        except RuntimeError as error:
            problem = str(error).splitlines()[1].strip()[:300]
            raise AdapterError(f"The spec does not fit the decoder's weights. Correct it: {problem}") from None
        super().__init__(decoder)

    def reading(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> "ReferenceOracle":
        other = self.fresh()
        weights = _together(weights)
        other._devices = {str(next(iter(weights.values())).device)}
        other.traits = replace(self.traits, dtype=dtype, device=min(other._devices))
        other._reweigh(lambda name, _: weights[name], dtype)
        other._promoted = bool(other._narrow)
        return other


def _together(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The reference runs on one device, so weights that are spread over several are gathered on the CPU."""
    is_spread = len({each.device for each in weights.values()}) > 1
    return {name: each.detach().cpu() if is_spread else each.detach() for name, each in weights.items()}
