"""Choosing the adapter for a transformers model, bare or wrapped by PEFT."""

from dataclasses import replace
from typing import Any

import transformers
from torch import nn

from ..torch_module.convention import Convention
from .adapter import TransformersAdapter
from .encoder_decoder import EncoderDecoderAdapter

_DORA = "DoRA holds its weight's norm constant in the backward pass, so grad.backward leaves out its two factors."


def open_model(module: nn.Module) -> TransformersAdapter:
    model: Any = next(each for each in module.modules() if isinstance(each, transformers.PreTrainedModel))
    peft = getattr(module, "active_peft_config", None) if module is not model else None
    if model.config.is_encoder_decoder:
        adapter: TransformersAdapter = EncoderDecoderAdapter(module, model)
    else:
        adapter = (_PromptAdapter if peft and peft.is_prompt_learning else TransformersAdapter)(module, model)
    if getattr(peft, "use_dora", False):
        factors = frozenset(
            name for name, _ in module.named_parameters() if "lora_" in name and "magnitude" not in name
        )
        adapter.traits = replace(adapter.traits, inexact_gradients=factors)
        adapter.note(_DORA)
    return adapter


class _PromptAdapter(TransformersAdapter):
    """PEFT puts learned tokens before those of every call, so only its own `generate` can keep a cache."""

    def _convention(self) -> Convention:
        peft: Any = self.module.active_peft_config
        self._virtual = peft.num_virtual_tokens
        self.note(f"Its {self._virtual} learned tokens come before those of every call.")
        plain = super()._convention()
        return replace(plain, cache=None, cache_flag=None, positions=None, aligns_padding=False, trims=True)

    def _stated_limits(self) -> Any:
        limits = super()._stated_limits()
        return replace(limits, length=limits.length and limits.length - self._virtual, windows=())
