"""What the sampling laws ask of a decoder."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from torch import Tensor

from .errors import NotApplicable
from .monitoring import GuardedCalls

Setting = Literal["temperature", "top_k", "top_p", "min_p"]
Settings = Mapping[Setting, float]
_OWN_LOOP_ONLY = "It applies to a generate method that the module itself defines."


def spelt(settings: Settings) -> str:
    return " and ".join(f"{name}={value:.6g}" for name, value in settings.items())


class Draw(NamedTuple):
    tokens: Tensor  # [B]
    probabilities: Tensor | None = None  # [B, n], where they can be seen, in any order and perhaps without the zeros
    chosen: Tensor | None = None  # [B]: which of those was drawn


class Sampler(GuardedCalls):
    """A decoder's own way of drawing tokens."""

    settings: Collection[Setting] = ()

    def draw(self, prompt: Tensor, memory: Tensor | None, settings: Settings) -> Draw:
        """The next token of each row, with every other setting switched off."""
        raise NotImplementedError

    def list_penalties(self) -> list[str]:
        """The names of the arguments that penalize repeated tokens. Raises `Unsupported` if there is none."""
        raise NotApplicable(_OWN_LOOP_ONLY)

    def record_scores(
        self, prompt: Tensor, continuation: Tensor, memory: Tensor | None, penalties: Mapping[str, float]
    ) -> Tensor:
        """`[batch, steps, vocab]`: the logits or probabilities of each step, with `continuation` teacher-forced."""
        raise NotImplementedError

    def get_stop_argument(self) -> str:
        """The name of the argument that takes a stop token. Raises `Unsupported` if there is none."""
        raise NotApplicable(_OWN_LOOP_ONLY)

    def generate_until_stop(
        self, prompt: Tensor, count: int, memory: Tensor | None, stop_token: int, pad_token: int
    ) -> list[list[int]]:
        """Each row's new tokens under greedy decoding. `pad_token` is passed only if the loop has no default."""
        raise NotImplementedError
