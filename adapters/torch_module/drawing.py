"""Watching the probabilities that a loop draws from."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..sampling import Draw


class DrawWatcher(TorchFunctionMode):
    """Sees `multinomial`, and so `Categorical` too."""

    def __init__(self, *, forces_greedy: bool = False) -> None:
        """With `forces_greedy`, a draw of one sample returns the likeliest index."""
        super().__init__()
        self.forces_greedy, self.has_divided_by_zero = forces_greedy, False
        self._calls: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "div" in name and len(args) > 1 and isinstance(args[1], float) and args[1] == 0:
            self.has_divided_by_zero = True
        if name not in ("multinomial", "argmax"):
            return func(*args, **kwargs)
        given = args[0] if args else kwargs["input"]
        if given.isnan().any():  # argmax would hide it, and multinomial would leave a GPU unusable
            raise FloatingPointError(f"{name} was given NaN")
        if name == "multinomial" and self.forces_greedy and kwargs.get("num_samples", args[1:2] and args[1]) == 1:
            return given.argmax(-1, keepdim=True)
        result = func(*args, **kwargs)
        if name == "multinomial":
            self._calls.append(
                (given.detach().reshape(-1, given.shape[-1]).cpu().clone(), result.flatten().cpu().clone())
            )
        return result

    def draw(self, tokens: Tensor) -> Draw:
        """The probabilities count only if each token came of exactly one draw."""
        rows = [row for probabilities, _ in self._calls for row in probabilities]
        if not len(tokens) == len(rows) == sum(len(chosen) for _, chosen in self._calls):
            return Draw(tokens)
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return Draw(tokens, padded, torch.cat([chosen for _, chosen in self._calls]))
