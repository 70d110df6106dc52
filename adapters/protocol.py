"""The one way in which laws call a decoder.

Only tensors and plain data cross it, so an adapter may stand for a module, a graph or a child process.
Tensors cross on the CPU, and a returned tensor belongs to the caller.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from decodercheck.reference import Spec

from . import large
from .errors import NotApplicable, Unsupported
from .monitoring import GuardedCalls
from .sampling import Sampler
from .sites import Breakage, Site, Structure
from .timing import Shape, Timer
from .training import ModeRunner, Training
from .weights import Quantisation, WeightRule

_NO_INSIDES = "The decoder's insides cannot be seen. Implement structure, observe and run_site in its adapter."
_NO_JOIN = "Rows cannot join the cache. Give it a join(other) method."

KernelKind = Literal["attention", "norm", "add_norm", "rope"]
Kind = Literal["decoder", "native", KernelKind]
View = Literal["transposed", "sliced", "packed", "strided"]
KernelArguments = Mapping[str, Tensor | float | None]  # in the order of the call; heads as [B, T, heads, d]


@dataclass(frozen=True)
class KernelTraits:
    kind: KernelKind
    sizes: tuple[int, ...]  # of a head, or of a norm's last axis; the usual one first
    length_multiple: int = 1
    groups: bool = False  # query heads may share keys and values
    longest_past: int | None = 0  # how many tokens may come before the first; None: any number
    views: bool = True
    centres: bool = False
    base: float = 10_000.0
    consecutive: bool = False  # RoPE takes one run of positions for all rows
    adjacent: bool = False  # RoPE pairs neighbouring channels, rather than the two halves


@dataclass(frozen=True)
class Limits:
    """Bounds that the subject states. Laws stay inside them."""

    length: int | None = None
    batch: int | None = None
    chunk: int | None = None  # new tokens in one step on a warm cache
    windows: tuple[int | None, ...] = ()  # by layer
    landmarks: tuple[int, ...] = ()  # other lengths at which the config says that something changes
    reserved_ids: frozenset[int] = frozenset()
    chunk_batch: int | None = None  # rows, in a step of several tokens on a warm cache
    steady_length: int | None = None  # past it, every output depends on the total length, by design
    lone_pads: bool = True  # a step of one token may be a pad
    lone_tokens: bool = True  # a whole pass may be of one token


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a law needs to know before the first call. Give `vocab` or `input_width`."""

    name: str
    vocab: int | None = None
    input_width: int | None = None
    output_width: int | None = None  # where the subject states it
    memory_width: int | None = None  # for cross-attention
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    convention: str = "an adapter"
    masks_padding: bool = False  # takes `keep`
    aligns_padding: bool = False  # pads on the left do not move the real tokens' positions
    pad_ids: frozenset[int] = frozenset()  # that it looks for among its tokens
    relative_positions: bool = False  # its config says that only distances count
    routes: bool = False  # sends tokens to experts, so that one token can regroup another's sums
    by_prefixes: bool = False  # `forward` makes one call for each position
    by_steps: bool = False  # `forward` is made of single cached steps
    weights: int = 1_000_000  # about how many multiplications a token costs
    layers: int = 1
    limits: Limits = field(default_factory=Limits)
    notes: tuple[str, ...] = ()
    is_export: bool = False  # made from another decoder, and run by a runtime; its cache is part of its interface
    is_origin: bool = False  # an export has just been given its very weights and cache, so none need be matched
    runtime: str | None = None  # what runs it, and how
    rounding: float | None = None  # the epsilon of steps that are coarser than `dtype`, as under TF32
    quantisation: Quantisation | None = None
    inexact_gradients: frozenset[str] = frozenset()  # weights whose gradient is, by design, not the forward slope
    sums_in_any_order: bool = False  # and has no float64 copy to show that its order is all that differs
    is_native: bool = False  # hand-written, behind the C header
    needs_caller_mask: bool = False  # takes tokens, and is causal only because an optional mask or flag is passed
    omits_caller_mask: bool = False  # it needs one, and is called without it
    kernel: KernelTraits | None = None  # one operator, rather than a decoder

    @property
    def is_large(self) -> bool:
        """Too large for each weight regime and precision to have a copy of its weights."""
        return self.weights > large.LARGE_DECODER

    @property
    def kinds(self) -> set[Kind]:
        if self.kernel:
            return {self.kernel.kind}
        return {"decoder", "native"} if self.is_native else {"decoder"}


class Observation(NamedTuple):
    input: Tensor
    output: Tensor


class Layout(NamedTuple):
    """What a call may say besides its tokens, their padding and the memory."""

    memory_keep: Tensor | None = None  # [B, S]: False at the source's pads
    documents: Tensor | None = None  # [B, T]: which of the documents packed into its row a token is in, from 1
    shift: Tensor | None = None  # [B]: added to every position of a row
    positions: Tensor | None = None  # [B, T]: each token's position id, from 0
    lengths: Tensor | None = None  # [B]: how many tokens precede each row's right pads

    @property
    def given(self) -> dict[str, Tensor]:
        return {part: tensor for part, tensor in self._asdict().items() if tensor is not None}

    def rows(self, rows: Any) -> "Layout":
        return Layout(**{part: tensor[rows] for part, tensor in self.given.items()})


class Session(GuardedCalls):
    """One run of cached decoding."""

    def step(self, chunk: Tensor, keep: Tensor | None = None) -> Tensor:
        """Outputs for the new tokens `[B, n, ...]`, or for the last of them only `[B, 1, ...]`."""
        raise NotImplementedError

    def length(self) -> int | None:
        """How many positions the cache says that it holds, if it says."""
        return None

    def stored_dtype(self) -> torch.dtype | None:
        """The dtype of the cached keys and values, if they can be seen."""
        return None

    def contents(self) -> Mapping[str, Tensor]:
        """Each cached tensor as `[B, positions, channels]`, by name. It may hold only the latest positions."""
        raise Unsupported("The cache's contents cannot be read. Implement contents in an adapter's session.")

    def reorder(self, rows: Tensor) -> None:
        """Row i continues from the old row `rows[i]`. Rows that are not named leave."""
        raise Unsupported("The cache cannot be reordered. Give it a reorder(rows) method.")

    def rewind(self, tokens: int) -> None:
        """Forget the last tokens."""
        raise Unsupported("The cache cannot be rewound. Give it a rewind(tokens) method.")

    def newcomers(self, batch: int, memory: Tensor | None = None) -> "Session":
        """A second session, which runs beside this one until it joins."""
        raise Unsupported(_NO_JOIN)

    def join(self, other: "Session") -> None:
        """Take in the newcomers' rows below these. The shorter of the two pasts is padded on the left."""
        raise Unsupported(_NO_JOIN)


class Adapter(GuardedCalls):
    """Set `traits` and implement `forward` or `session`. Every other method unlocks more laws."""

    traits: Traits
    spec: Spec | None = None

    def forward(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        """Tokens `[B, T]` or hidden states `[B, T, D]` to every position's output. `keep` is False at pads."""
        session = self.session(len(x), memory)
        keeps = [None] * x.shape[1] if keep is None else keep.split(1, 1)
        return torch.cat([session.step(*step) for step in zip(x.split(1, 1), keeps, strict=True)], 1)

    def session(self, batch: int, memory: Tensor | None = None) -> Session:
        """Start decoding with an empty cache. Any earlier session is over."""
        raise Unsupported("The decoder has no cache. Implement session(batch) in its adapter.")

    def arranged(self, layout: Layout) -> "Adapter":
        """The same decoder in the same state, whose calls and sessions are all given this layout."""
        raise Unsupported(f"The decoder takes no {' or '.join(layout.given)}. Implement arranged in its adapter.")

    def farthest(self, wanted: int) -> int:
        """How many positions there are for a shifted input to lie in, up to `wanted`."""
        return min(wanted, self.traits.limits.length or wanted)

    def generate(self, prompt: Tensor, count: int, memory: Tensor | None = None) -> Tensor:
        """`[B, count]` new tokens from the subject's own greedy loop."""
        raise Unsupported("No greedy loop is known. Implement generate(prompt, count) in an adapter.")

    def sampler(self) -> Sampler:
        raise Unsupported("No sampling loop is known. Implement sampler in an adapter.")

    def training(self) -> Training:
        raise Unsupported("The decoder gives no gradients. They are checked on PyTorch modules.")

    def get_mode_runners(self) -> Sequence[ModeRunner]:
        """One for each mode of a full forward pass other than the plain one: in training mode, or with labels."""
        raise Unsupported("The decoder has no training mode. It is checked on PyTorch modules.")

    def without_caller_mask(self) -> "Adapter":
        """The same decoder, called without the optional mask or flag of `Traits.needs_caller_mask`."""
        return self

    def forward_with_grad(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Tensor:
        """`forward`, with gradients being recorded."""
        raise Unsupported("The decoder records no gradients. Implement forward_with_grad in its adapter.")

    def structure(self) -> Structure:
        raise Unsupported(_NO_INSIDES)

    def observe(
        self,
        x: Tensor,
        sites: Collection[Site],
        *,
        memory: Tensor | None = None,
        feed: Mapping[Site, Tensor] | None = None,
        silence: Collection[Site] = (),
    ) -> dict[Site, Observation]:
        """Watch sites in one pass. `feed` replaces sites' inputs, and `silence` zeroes their outputs.

        The output of `HEAD` is the decoder's own. An adapter may leave that one out.
        """
        raise Unsupported(_NO_INSIDES)

    def hidden_states(self, x: Tensor, memory: Tensor | None = None) -> Sequence[Tensor]:
        """With no sites to feed: the stream before the first block, and after each block or each sublayer."""
        raise Unsupported("The decoder's insides cannot be seen. Implement hidden_states in its adapter.")

    def run_site(self, site: Site, x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
        """Run one site alone, with some of its weights replaced by role (`gain`, `bias`)."""
        raise Unsupported(_NO_INSIDES)

    def run_kernel(self, arguments: KernelArguments, views: Mapping[str, View] = {}) -> list[Tensor]:
        """A kernel's outputs, with the named arguments laid out as views."""
        raise NotApplicable("It applies to kernels.")

    def variant(self, dtype: torch.dtype | None = None, weight_rule: WeightRule | None = None) -> "Adapter":
        """A copy in another precision or with other weights. In float64, every step must be in float64."""
        raise Unsupported("The decoder cannot change its dtype or weights. Implement variant in its adapter.")

    def timer(self, shape: Shape) -> Timer:
        """Any earlier session is over."""
        return Timer(self.fresh(), shape)

    def on_device(self, device: torch.device) -> "Adapter":
        raise Unsupported("The decoder cannot change its device. Implement on_device in its adapter.")

    def on_backend(self, sdpa: str) -> "Adapter":
        raise Unsupported("Only a PyTorch module or a kernel has an attention backend. Leave out --sdpa.")

    def is_lost(self) -> bool:
        """Whether a fault has left its device unusable in this process."""
        return False

    def plain(self) -> "Adapter":
        """The same computation with no optimisation, and rounding exactly where it is written to."""
        raise NotApplicable("It applies to ONNX graphs, compiled modules and a backend chosen with --sdpa.")

    def untied(self, length: int) -> "Adapter":
        """The same decoder, in which a top-k always takes the first of equal values."""
        raise Unsupported("It takes no top-k at this length.")

    def picks_keys(self, length: int) -> bool:
        """Whether, at this length, attention is only to the keys that a top-k picks."""
        return False

    def retries(self) -> list[tuple[str, "Adapter"]]:
        """Suspects for a broken law, each with the decoder as it runs without that suspect."""
        return []

    def first_not_finite(self, x: Tensor, keep: Tensor | None = None, memory: Tensor | None = None) -> Site | None:
        """Where the infinity or NaN in this call's output starts, if that can be seen."""
        if keep is not None:
            return None
        sites = self.structure().sites
        seen = self.observe(x, sites, memory=memory)
        return next((site for site in sites if site in seen and not seen[site].output.isfinite().all()), None)

    def watching(self) -> AbstractContextManager[list[Breakage]]:
        """While it is open, the list gets the first place at which any call raises or stops being finite."""
        raise Unsupported(_NO_INSIDES)

    def blurred(self, eps: float, *, vectors: bool) -> "Adapter":
        """A float64 copy whose stored tables, and vectors too if asked, are moved as if rounded once more."""
        raise Unsupported("Its constants cannot be changed.")

    def fresh(self) -> "Adapter":
        """The same decoder, with no trace of earlier calls where that can be arranged."""
        return self

    def restart(self) -> bool:
        """Drop even what `fresh` cannot, such as a process's globals. False if there is nothing of the kind."""
        return False

    def longest(self, wanted: int) -> int:
        """The longest valid input, up to `wanted`."""
        return min(wanted, self.traits.limits.length or wanted)

    def named_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        """Parameters and constants under the subject's own names. The caller only reads them."""
        raise Unsupported("The decoder's weights cannot be read. Implement named_weights in its adapter.")

    def find_unregistered_weights(self) -> Sequence[str]:
        """Describe each trainable tensor that the output depends on, and that is no registered parameter or buffer."""
        raise NotApplicable("It applies to PyTorch modules in one process.")

    def reference_weights(self) -> Mapping[str, Tensor]:
        """The weights under the reference decoder's names. The caller only reads them."""
        raise Unsupported(
            "There is nothing to compare with. Give --against, a decoder that it should equal, or for a module --spec."
        )

    def encode(self, text: str) -> list[int]:
        raise Unsupported("The decoder has no tokenizer. Give token ids instead of text.")

    def count_tokens(self) -> int:
        """Those that its tokenizer knows, which may be fewer than it takes."""
        raise Unsupported("The decoder has no tokenizer.")
