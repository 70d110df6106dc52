"""The decoder of a transformers encoder-decoder, driven through the whole model."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..errors import Unsupported
from ..protocol import Traits
from ..torch_module import signature
from ..torch_module.cache_parts import CachePart
from ..torch_module.convention import Convention
from ..torch_module.encoder import NOT_CHECKED
from ..torch_module.masks import MaskForm
from .adapter import TransformersAdapter


class EncoderDecoderAdapter(TransformersAdapter):
    def _convention(self) -> Convention:
        names, encoder = signature.parameters_of(self.model, "forward"), self.model.get_encoder()
        self.apart = tuple(name for name, each in self.module.named_modules() if each is encoder)
        self.note(NOT_CHECKED)
        positions = "decoder_position_ids" if "decoder_position_ids" in names else None
        # A mask of sound or pixels is not one of the encoder's outputs.
        masks_source = "attention_mask" in names and encoder.main_input_name == "input_ids"
        return replace(
            super()._convention(),
            main="decoder_input_ids",
            mask=MaskForm("decoder_attention_mask", dtype=torch.long, stated=True),
            positions=positions,
            aligns_padding=positions is not None,
            memory="encoder_outputs",
            memory_mask=MaskForm("attention_mask", dtype=torch.long, stated=True) if masks_source else None,
        )

    def _inputs(self) -> Traits:
        return replace(super()._inputs(), memory_width=self.model.get_encoder().config.hidden_size)

    def _enter(self, x: Tensor, keywords: dict[str, Any]) -> Any:
        return super()._enter(x, keywords | {"encoder_outputs": BaseModelOutput(keywords["encoder_outputs"])})

    def cache_parts(self) -> list[CachePart]:
        raise Unsupported("It holds the source's keys and values too, which no graph input stands for.")

    def _generate(self, prompt: Tensor, memory: Tensor | None) -> Tensor:
        # Any other start would be put before the prompt.
        self.model.generation_config.decoder_start_token_id = prompt[:, 0].tolist()
        # The shared loop, since a speech model's own starts from sound.
        return transformers.GenerationMixin.generate(
            self.model, decoder_input_ids=prompt, encoder_outputs=BaseModelOutput(memory)
        )
