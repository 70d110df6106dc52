"""The bit widths and levels of quantised number formats."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from onnx import TensorProto


class NumberFormat(NamedTuple):
    bits: int
    levels: tuple[float, ...] = ()  # as `Quantisation.levels`; empty for integers


def _build_symmetric_levels(magnitudes: Iterable[float]) -> tuple[float, ...]:
    levels = sorted({sign * magnitude for magnitude in magnitudes for sign in (-1, 1)})
    return tuple(level / levels[-1] for level in levels)


def build_float_format(exponent_bits: int, mantissa_bits: int) -> NumberFormat:
    step_count = 2**mantissa_bits
    normals = [(step_count + step) * 2**power for power in range(2**exponent_bits - 1) for step in range(step_count)]
    return NumberFormat(1 + exponent_bits + mantissa_bits, _build_symmetric_levels([*range(step_count), *normals]))


def get_number_format(data_type: int) -> NumberFormat | None:
    """None for a `TensorProto` data type that is not a quantised format."""
    name = TensorProto.DataType.Name(data_type)
    if match := re.fullmatch("U?INT(2|4|8|16)", name):
        return NumberFormat(int(match[1]))
    if match := re.match(r"FLOAT\d+E(\d)M([1-9])", name):
        return build_float_format(int(match[1]), int(match[2]))
    return None


FLOAT4, FLOAT8 = build_float_format(2, 1), build_float_format(4, 3)
# bitsandbytes' two formats (Dettmers et al. 2023), indexed by MatMulBnb4's quant_type.
BNB4_FORMATS = (
    NumberFormat(4, _build_symmetric_levels([0, 0.0625, 2, 3, 4, 6, 8, 12])),
    NumberFormat(
        4,
        (
            *(-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0),
            *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0),
        ),
    ),
)
