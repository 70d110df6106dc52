"""The description of a decoder's architecture."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MAX_SIZE, MAX_LAYERS = 2**24, 1024
Size = Annotated[int, Field(gt=0, le=MAX_SIZE, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Scale = Annotated[float, Field(ge=1e-6, le=1e6, allow_inf_nan=False)]  # so that products stay within float32
Activation = Literal["relu", "relu_squared", "gelu", "gelu_tanh", "silu", "glu", "geglu", "geglu_tanh", "swiglu"]
# These say which weights there are, and change no equation.
WEIGHT_FIELDS = ("attention_bias", "ff_bias", "head_bias", "norm_bias", "tie_embeddings")
MAX_EXPERTS = 2**17  # over all layers; each is a module to build


class SpecError(ValueError):
    """A spec that cannot be read, or that contradicts itself."""


class Spec(BaseModel):
    """One decoder architecture. The default sizes are tiny, for tests."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    vocab: Size | None = 256  # None: hidden states in and out
    width: Size = 64
    layers: Annotated[Size, Field(le=MAX_LAYERS)] = 2
    heads: Size = 4
    kv_heads: Size | None = None  # None: one for each query head
    head_size: Size | None = None  # None: width / heads
    ff_width: Size | None = None  # None: 4 * width
    max_length: Size | None = None

    norm_placement: Literal["pre", "post", "sandwich", "parallel", "rezero"] = "pre"
    shared_norm: bool = True  # by a parallel block's sublayers
    final_norm: bool | None = None  # None: unless the blocks are post-norm or ReZero
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: Positive = 1e-5
    norm_bias: bool = True  # of a LayerNorm
    skip_scale: Scale = 1.0  # multiplies each skip connection, as DeepNorm's alpha does
    gain_offset: Literal[0, 1] = 0  # 1: norms multiply by 1 + gain

    positions: Literal["none", "sinusoidal", "learned", "rope", "alibi"] = "none"
    counts_pads: bool = False  # pads on the left move the real tokens' positions
    sinusoids: Literal["interleaved", "halves"] = "interleaved"
    rope_base: Annotated[float, Field(gt=1, allow_inf_nan=False)] = 10_000.0
    rope_pairing: Literal["halves", "adjacent"] = "halves"
    rope_fraction: Annotated[Positive, Field(le=1)] = 1.0  # of each head's channels, from the first
    rope_scaling: Literal["none", "linear", "ntk", "dynamic_ntk", "llama3", "yarn"] = "none"
    rope_factor: Annotated[float, Field(ge=1, le=1e6, allow_inf_nan=False)] = 1.0
    trained_length: Size | None = None  # before the scaling
    rope_frequency_dtype: Literal["float64", "float32", "float16", "bfloat16"] = "float64"

    window: Size | None = None  # how many tokens a token sees, itself included
    global_every: Size | None = None  # the last of each so many layers has no window
    sparse_block: Size | None = None  # tokens in a block, under block-sparse attention
    sparse_local: Size = 1  # how many blocks a block sees, itself included
    sparse_stride: Size | None = None  # the last of each so many blocks is seen by all later ones
    prefix: Size | None = None  # the first so many tokens all see one another
    conv_width: Annotated[Size, Field(le=64)] | None = None  # of a depthwise convolution of queries, keys and values
    qk_norm: bool = False
    attention_scale: Scale | None = None  # None: 1 / sqrt(head size)
    attention_softcap: Scale | None = None
    cross_attention: bool = False
    adapter_width: Size | None = None  # of a bottleneck after cross-attention

    activation: Activation = "relu"
    experts: Annotated[Size, Field(le=4096)] | None = None
    active_experts: Size = 2
    renormalise_experts: bool = True  # the softmax is over the chosen experts alone

    attention_bias: bool = True
    ff_bias: bool = True
    head_bias: bool = False
    scale_embeddings: bool = False
    tie_embeddings: bool = False
    logit_scale: Scale = 1.0
    logit_softcap: Scale | None = None
    output: Literal["logits", "log_probabilities", "probabilities"] = "logits"
    banned_tokens: bool = False  # the decoder may give some tokens a logit of -inf; the reference never does
    sampling_order: Literal["temperature_first", "top_p_first"] = "temperature_first"

    @property
    def key_value_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def key_value_width(self) -> int:
        return self.key_value_heads * self.head_width

    @property
    def inner_width(self) -> int:
        return self.ff_width or 4 * self.width

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rope_fraction)

    @property
    def is_gated(self) -> bool:
        return "glu" in self.activation

    @property
    def ends_in_norm(self) -> bool:
        return self.norm_placement not in ("post", "rezero") if self.final_norm is None else self.final_norm

    def window_of(self, layer: int) -> int | None:
        return None if self.global_every and (layer + 1) % self.global_every == 0 else self.window

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Spec":
        """Build a spec, with each problem put in one plain sentence."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise SpecError(" ".join(map(_sentence, error.errors()))) from None

    def stated(self) -> dict[str, Any]:
        """The fields that were given, as opposed to left at their defaults."""
        return self.model_dump(exclude_unset=True)

    def stating(self, fields: Iterable[str]) -> "Spec":
        """The same values, of which only these count as given."""
        return Spec.model_construct(_fields_set=set(fields), **self.model_dump())

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> "Spec":
        if self.head_size is None and self.width % self.heads:
            raise ValueError(
                f"width {self.width} does not split into {self.heads} heads. Change one, or set head_size."
            )
        if self.heads * self.head_width > MAX_SIZE:
            raise ValueError(f"{self.heads} heads of {self.head_width} are over {MAX_SIZE:,} channels. Lower one.")
        if self.heads % self.key_value_heads:
            raise ValueError(
                f"{self.heads} heads cannot share {self.kv_heads} kv_heads. Make heads a multiple of kv_heads."
            )
        if self.positions == "rope" and (self.rotary_width % 2 or not self.rotary_width):
            raise ValueError(f"rope turns pairs of channels, and has {self.rotary_width} in a head. Make it even.")
        if self.rope_scaling in ("dynamic_ntk", "llama3", "yarn") and self.trained_length is None:
            raise ValueError(f"{self.rope_scaling} scaling needs the length before it. Set trained_length.")
        if self.rope_scaling != "none" and self.positions != "rope":
            raise ValueError('rope_scaling needs rope. Set positions = "rope".')
        if "ntk" in self.rope_scaling and self.rotary_width < 4:
            raise ValueError("NTK scaling needs two pairs of channels. Make the heads wider.")
        if self.adapter_width and not self.cross_attention:
            raise ValueError("the adapter follows cross-attention. Set cross_attention = true.")
        if self.experts and self.active_experts > self.experts:
            raise ValueError(f"{self.active_experts} of {self.experts} experts cannot be active. Lower active_experts.")
        if self.layers * (self.experts or 1) > MAX_EXPERTS:
            raise ValueError(f"{self.layers} layers of {self.experts} experts are over {MAX_EXPERTS:,}. Lower one.")
        if self.positions == "learned" and self.max_length is None:
            raise ValueError("learned positions need the size of their table. Set max_length.")
        if self.tie_embeddings and self.vocab is None:
            raise ValueError("tie_embeddings needs a vocabulary. Set vocab, or tie_embeddings = false.")
        return self


def _sentence(problem: Mapping[str, Any]) -> str:
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"{field!r} is not a field. The fields are: {', '.join(Spec.model_fields)}."
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{field} is {problem['input']!r}: {problem['msg']}."
