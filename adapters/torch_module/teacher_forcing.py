"""Teacher forcing of a generation loop, which records the scores that it selects each token from."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class TeacherForcing(TorchFunctionMode):
    """Makes `multinomial`, and `argmax` over the vocabulary, select the successive columns of `tokens`."""

    def __init__(self, tokens: Tensor, vocab_size: int) -> None:
        super().__init__()
        self._tokens, self._vocab_size = tokens, vocab_size
        self._sort_indices: Tensor | None = None
        self.scores: list[Tensor] = []  # [batch, vocab] for each step, indexed by token id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in ("multinomial", "argmax", "sort", "argsort", "topk"):
            return func(*args, **kwargs)
        scores = torch.atleast_1d(args[0] if args else kwargs["input"])
        if name == "multinomial" and scores.isnan().any():  # it would leave a GPU unusable
            raise FloatingPointError("multinomial was given NaN")
        result = func(*args, **kwargs)
        batch_size, step_count = self._tokens.shape
        width = scores.shape[-1]
        if scores.numel() != batch_size * width or (name != "multinomial" and width < self._vocab_size):
            return result  # such as an expert router's call
        scores = scores.detach().reshape(batch_size, width).to("cpu", copy=True)
        is_sorted = bool((scores[:, :-1] >= scores[:, 1:]).all())
        if name in ("sort", "argsort", "topk"):
            if not is_sorted:
                self._sort_indices = (result if name == "argsort" else result[1]).reshape(batch_size, -1).cpu()
            return result
        if result.numel() != batch_size or len(self.scores) == step_count:
            return result
        indices = self._tokens[:, len(self.scores)]
        if is_sorted and self._sort_indices is not None and self._sort_indices.shape[1] >= width:
            token_ids = self._sort_indices[:, :width]
            indices = (token_ids == indices[:, None]).int().argmax(1)
            scores = scores.new_zeros(batch_size, max(width, int(token_ids.max()) + 1)).scatter(1, token_ids, scores)
        self.scores.append(functional.pad(scores, [0, max(0, self._vocab_size - scores.shape[1])]))
        return indices.clamp(max=width - 1).to(result, copy=True).view_as(result)
