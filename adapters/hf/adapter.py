"""The adapter for a transformers model: a module whose config says what probing would have to guess."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn

from decodercheck.reference import Spec

from ..errors import Unsupported
from ..probing import is_explicit, raised_by, sample
from ..protocol import Layout, Limits, Session, Traits
from ..sampling import Sampler
from ..torch_module import ModuleAdapter, probes, proving, signature
from ..torch_module.cache_parts import prefilled
from ..torch_module.caching import call_for
from ..torch_module.convention import Convention
from ..torch_module.encoder import is_within
from ..torch_module.precision import HALF
from ..torch_module.session import ModuleSession
from ..weights import WeightRule
from .families import family_of, spec_of
from .limits import rope_parameters, stretching_limits
from .load_info import LOAD_INFO, LoadInfo
from .sampling import TransformersSampler

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class TransformersSession(ModuleSession):
    def length(self) -> int | None:
        """Only a cache of keys and values has a length; a recurrent state does not."""
        layers = getattr(self.cache, "layers", [])
        return int(self.cache.get_seq_length()) if layers and all(hasattr(each, "keys") for each in layers) else None

    def newcomers(self, batch: int, memory: Tensor | None = None) -> Session:
        raise Unsupported("A transformers cache takes in no new rows. Implement join in an adapter's session.")

    def _rewind_cache(self, tokens: int) -> None:
        layers = getattr(self.cache, "layers", [])
        if not layers or any(type(layer).__name__ not in _PLAIN_LAYERS for layer in layers):
            raise Unsupported("This kind of cache cannot be rewound. Implement rewind in an adapter's session.")
        if any(self.keep.shape[1] >= getattr(layer, "sliding_window", 2**62) for layer in layers):
            raise Unsupported("A full sliding window has dropped the keys that rewinding needs.")
        if refusal := raised_by(lambda: self.cache.crop(-tokens)):
            raise Unsupported(f"The cache refuses to be rewound: {refusal}") if is_explicit(refusal) else refusal


class TransformersAdapter(ModuleAdapter):
    session_type = TransformersSession

    def __init__(self, module: nn.Module, model: Any) -> None:
        """`module` is what is called: the model, or a wrapper of it."""
        side = {"decoder": True} if model.config.is_encoder_decoder else {}
        self.model, self.config = model, model.config.get_text_config(**side)
        super().__init__(module)
        self._load_info = LOAD_INFO.get(model, LoadInfo())
        for note in self._load_info.notes:
            self.note(note)
        self.traits = replace(self.traits, relative_positions=self._has_rope_alone())
        self._no_reference: str | None = None
        try:
            if "head.weight" not in family_of(self.config).weights(self.named_weights()[0]):
                raise Unsupported("It has no language-model head. Give --against, a decoder that it should equal.")
            self.spec = spec_of(self.config)
            if self.traits.limits.steady_length:  # the config's length is then only where stretching starts
                self.spec = Spec.of(self.spec.stated() | {"max_length": self.traits.limits.length})
        except Unsupported as reason:
            self._no_reference = str(reason)
        self._note_rounded_frequencies()

    def _has_rope_alone(self) -> bool:
        """A table, a recurrence or a kind of layer without RoPE may each use a position as it stands."""
        config, rope = self.config, rope_parameters(self.config)
        tables = [name for name, each in self.model.named_modules() if isinstance(each, torch.nn.Embedding)]
        return (
            bool(rope or hasattr(config, "rope_theta") or hasattr(config, "rotary_dim"))
            and all(rope.get(kind, True) for kind in self._layer_kinds)
            and not any("compress" in kind for kind in self._layer_kinds)
            and not any("pos" in name for name in tables)
            and not self._has_recurrence()
        )

    def _has_recurrence(self) -> bool:
        convolves = any(isinstance(each, torch.nn.Conv1d) for each in self._own_modules())
        is_linear = any("linear" in kind for kind in self._layer_kinds)
        return convolves or is_linear or getattr(self.model, "_is_stateful", False)

    def _own_modules(self) -> list[nn.Module]:
        """Without those of an encoder."""
        return [each for name, each in self.module.named_modules() if not is_within(name, self.apart)]

    @property
    def _layer_kinds(self) -> set[str]:
        return set(getattr(self.config, "layer_types", None) or ())

    def _note_rounded_frequencies(self) -> None:
        """`model.to(dtype)` rounds RoPE's frequencies along with the weights, so the reference's are rounded too."""
        stored = {tensor.dtype for name, tensor in self.named_weights()[1].items() if name.endswith("inv_freq")}
        if len(stored) == 1 and (dtype := stored.pop()) in HALF:
            name = str(dtype).removeprefix("torch.")
            self.note(
                f"RoPE's frequencies are stored in {name}, which blurs far positions. "
                "from_pretrained(dtype=...) keeps them in float32."
            )
            self.spec = self.spec and Spec.of(self.spec.model_dump() | {"rope_frequency_dtype": name})

    def variant(self, dtype: torch.dtype | None = None, weight_rule: WeightRule | None = None) -> "TransformersAdapter":
        other = super().variant(dtype, weight_rule)
        other._note_rounded_frequencies()
        return other

    def _convention(self) -> Convention:
        # RoBERTa and its kin count positions from just past the padding id.
        offsets = [
            module.padding_idx + 1
            for module in self.model.modules()
            if hasattr(module, "create_position_ids_from_input_ids") and hasattr(module, "padding_idx")
        ]
        return replace(
            signature.read(self.model), first_position=max(offsets, default=0), counts_positions=True, slots=None
        )

    def _stated_limits(self) -> Limits:
        limits = stretching_limits(self.config)
        length = limits.length and limits.length - self.convention.first_position
        # transformers says so where it makes the mask of a recurrent layer.
        return replace(limits, length=length, lone_pads=not self._has_recurrence())

    def _inputs(self) -> Traits:
        width = getattr(self.config, "unpadded_vocab_size", None) or self.config.vocab_size
        stated = width if self.model.get_output_embeddings() is not None else None
        return replace(self.traits, vocab=self.config.vocab_size, output_width=stated)

    def _prove_inputs(self) -> None:
        proving.prove_stated_inputs(self, self._inputs())

    def _prove_options(self) -> None:
        """The mask's meaning is fixed, so an exception on a padded batch is for the laws to report."""
        self.undrivable = proving.prove_cache(self)
        cache = prefilled(self, 1, 2).cache if self.convention.has_cache and not self.undrivable else None
        # In transformers 4, a static cache that the model makes itself has room for the first call alone.
        if getattr(cache, "max_cache_len", None) == 2 and not hasattr(cache, "layers"):
            self.amend(build_cache=partial(call_for, self.model, type(cache)), slots="cache_position")

    def longest(self, wanted: int) -> int:
        return min(wanted, self.traits.limits.length) if self.traits.limits.length else super().longest(wanted)

    def farthest(self, wanted: int) -> int:
        """Past the length that they were first trained on, some models scale their queries by position."""
        trained = rope_parameters(self.config).get("original_max_position_embeddings")
        return super().farthest(min(wanted, trained or wanted))

    def _why_not_taken(self, part: str) -> str | None:
        if part == "documents":
            apart = "transformers does not keep this model's packed documents apart. Wrap it with a documents argument."
            return None if self._packs() else apart
        reason = super()._why_not_taken(part)
        if part == "shift" and not reason and self._has_gains_after_rope():
            return "It multiplies queries or keys by a gain after turning them, so it is not relative, by design."
        return reason

    def _has_gains_after_rope(self) -> bool:
        """A lone token attends to itself alone, so its position reaches only what lies between RoPE and the scores."""
        sites = [
            norm.site
            for norm in self.structure().norms
            if norm.site.layer == 0 and norm.has_gain and not norm.on_stream
        ]
        if not sites:
            return False
        x = sample(self, 1, 1)[0]
        near, far = (self.fresh().given(Layout(shift=torch.tensor([by]))).observe(x, sites) for by in (0, 1))
        return any(not torch.equal(near[site].input, far[site].input) for site in near)

    def _packs(self) -> bool:
        """Whether it looks for restarts in its position_ids, and mixes tokens only under the mask made from them."""
        masks, finder = getattr(transformers, "masking_utils", None), "find_packed_sequence_indices"
        if (
            not (self.convention.positions and hasattr(masks, finder))
            or self._has_recurrence()
            or getattr(self.config, "sub_configs", None)  # several stacks, as of bytes and of their patches
            or not self._layer_kinds <= {"full_attention", "sliding_attention"}
        ):
            return False
        with mock.patch.object(masks, finder, wraps=getattr(masks, finder)) as spy:
            raised_by(lambda: probes.run_with(self._with(_eager=True), 2, documents=torch.tensor([[1, 2]])))
        return bool(spy.called)

    def for_export(self) -> ModuleAdapter:
        other = super().for_export()
        if self.convention.has_cache and not self.undrivable:
            layers = getattr(prefilled(self, 1, 2).cache, "layers", [])
            # A window's cache branches on its length. One that keeps every key does not, and the mask still ends it.
            if layers and all(type(layer).__name__ in _PLAIN_LAYERS for layer in layers):
                other.convention = replace(self.convention, empty_cache=transformers.DynamicCache())
        if self.traits.routes and hasattr(self.model, "set_experts_implementation"):
            with other.running():
                self.model.set_experts_implementation("batched_mm")  # the one with no loop over the chosen experts
            other = other.as_it_is()
        return other

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None) -> Tensor:
        if not self._has_library_loop:
            return super().generate(prompt, count, memory)
        with self.running(prompt):
            return self.generated(prompt, memory, max_new_tokens=count, do_sample=False)[:, prompt.shape[1] :]

    def generated(self, prompt: Tensor, memory: Tensor | None, **settings: Any) -> Tensor:
        """The prompt and what follows it. The adapter must be running."""
        if self._appends_tokens:
            raise Unsupported("Its loop predicts a masked token that it appends, not the one after the last.")
        # The checkpoint's own settings might sample, penalise repeats, ban tokens or stop early.
        for each in (self.module, self.model):
            each.generation_config = transformers.GenerationConfig(**settings)
        return self._generate(self.to_device(prompt), self.to_device(memory)).cpu()

    @cached_property
    def _appends_tokens(self) -> bool:
        prompt = self.to_device(sample(self, 1, 2)[0])
        with suppress(Exception):
            return self.model.prepare_inputs_for_generation(prompt)["input_ids"].shape[1] > prompt.shape[1]
        return False

    def _generate(self, prompt: Tensor, memory: Tensor | None) -> Tensor:
        module: Any = self.module
        return module.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt))

    def sampler(self) -> Sampler:
        return TransformersSampler(self) if self._has_library_loop else super().sampler()

    @property
    def _has_library_loop(self) -> bool:
        """One that a subclass writes itself reads no generation config."""
        return self.model.can_generate() and self.model.generate.__module__.startswith("transformers.")

    def reference_weights(self) -> Mapping[str, Tensor]:
        if self._no_reference:
            raise Unsupported(self._no_reference)
        return family_of(self.config).weights(self.named_weights()[0])

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            is_trusted = self._load_info.trust_remote_code
            return transformers.AutoTokenizer.from_pretrained(self.model.name_or_path, trust_remote_code=is_trusted)
        except Exception as error:
            raise Unsupported("The model's tokenizer cannot be loaded. Give token ids instead of text.") from error

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def count_tokens(self) -> int:
        if not self.encode("a"):  # with no tokenizer, this says so
            return super().count_tokens()
        return max(self._tokenizer.get_vocab().values()) + 1
