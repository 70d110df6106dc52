"""What the gradient laws and `causal.training` ask of a decoder."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from .errors import Unsupported
from .sites import Site

Loss = Callable[[Tensor], Tensor]  # from the outputs `[B, T, ...]` to terms whose sum is differentiated
Update = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], None]  # changes the weights, given their gradients


class Gradients(NamedTuple):
    outputs: Tensor
    weights: Mapping[str, Tensor]  # zero for a weight that no gradient reaches
    inputs: Tensor | None  # `[B, T, ...]`, of the hidden states or of the embeddings, where those are found
    recomputed: bool = False  # checkpointing ran some of the forward pass again


class Mode(NamedTuple):
    is_training: bool = False
    seed: int = 0  # of every random draw
    labels: Tensor | None = None  # with them, the output is a returned loss, as `[1, 1, 1]`
    loss_index: int = 0  # among those of `ModeRunner.compute_losses`


class ModeRunner:
    """Full forward passes in training mode, with labels, or both. Each starts from the decoder's own state."""

    description: str  # such as "in training mode, with labels"
    is_training: bool
    takes_labels: bool = False  # one for each position
    omits_last_label: bool = False  # labels are `[B, T - 1]`

    def run_forward(
        self, x: Tensor, keep: Tensor | None, memory: Tensor | None, seed: int, *, routed_as: Tensor | None = None
    ) -> Tensor:
        """Outputs `[B, T, ...]`, which may lack the last position. `seed` fixes every random draw.

        With `routed_as`, discrete decisions such as the choice of experts are those made for that input.
        """
        raise NotImplementedError

    def compute_losses(
        self, x: Tensor, labels: Tensor, memory: Tensor | None, seed: int, *, needs_logits: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The sum of each returned tensor that may be a loss, and the logits if they are returned too.

        With `needs_logits`, the plain call's logits stand in if its hidden states are the same.
        Raises `Unsupported` if they are not, or if the call raises.
        """
        raise NotImplementedError


class Training:
    """A private copy of a decoder, which may be trained. Each call starts from the decoder's own state."""

    def in_mode(self, mode: Mode) -> "Training":
        """A copy whose `gradients` and `outputs` run in `mode`."""
        raise Unsupported("The adapter gives gradients in evaluation mode only.")

    def find_quantized_weights(self, x: Tensor, memory: Tensor | None) -> set[str]:
        """The weights that the forward pass quantizes, whose gradient is a straight-through estimate.

        Raises `Unsupported` if, in training mode, no weight's gradient is meant to equal the slope.
        """
        return set()

    def trainable(self) -> Mapping[str, Tensor]:
        """The weights that are not frozen, by the names in `structure`. The caller only reads them."""
        raise NotImplementedError

    def trains_inputs(self) -> bool:
        """Whether training needs a gradient to reach the inputs, as it does unless the embeddings are frozen."""
        raise NotImplementedError

    def gradients(
        self, x: Tensor, memory: Tensor | None, loss: Loss, names: Collection[str], *, checkpointing: bool | None = None
    ) -> Gradients:
        """In evaluation mode. With `checkpointing` given, in training mode, and always on the same random draws."""
        raise NotImplementedError

    def outputs(self, x: Tensor, memory: Tensor | None, shifts: Mapping[str, Tensor]) -> Tensor:
        """The outputs of `gradients`, with these added to the named weights."""
        raise NotImplementedError

    def site_gradient(self, site: Site, x: Tensor, loss: Loss) -> Tensor:
        """Of the input of one site, which is run alone."""
        raise NotImplementedError

    def losses(
        self, x: Tensor, memory: Tensor | None, loss: Loss, names: Collection[str], update: Update, steps: int
    ) -> list[Tensor]:
        """Before the first update and after each. Half precision runs under autocast, on float32 weights."""
        raise NotImplementedError
