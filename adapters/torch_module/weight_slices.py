"""Which part of a parameter an operator reads, as where all layers are stacked in one tensor."""

from torch import Tensor, nn

from ..sites import WeightSlice


def describe_slice(name: str, parameter: Tensor, view: Tensor) -> WeightSlice:
    """Describe `view` in the parameter's own axis order, without transposition or broadcast axes."""
    whole = WeightSlice(name, name, tuple(parameter.shape))
    if not {type(parameter), type(view)} <= {Tensor, nn.Parameter} or not parameter.is_contiguous():
        return whole
    axes = sorted(((stride, size) for stride, size in zip(view.stride(), view.shape, strict=True)), reverse=True)
    axes = [(stride, size) for stride, size in axes if stride and size > 1]
    shape, strides = tuple(size for _, size in axes), tuple(stride for stride, _ in axes)
    offset = int(view.storage_offset() - parameter.storage_offset())
    part = WeightSlice(f"{name}[{offset}:{'x'.join(map(str, shape))}]", name, shape, strides, offset)
    return part if offset >= 0 and part.numel < whole.numel else whole
