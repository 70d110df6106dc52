"""`decodercheck.h`, for ctypes."""

from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

VERSION = 1
DTYPES = ("float32", "float16", "bfloat16", "float64")
ITEM_SIZES = (4, 2, 2, 8)
HOST, CUDA = range(2)
ANY_CHUNKS, PREFILL_THEN_ONE, ONE_TOKEN = range(3)
INPUT, OUTPUT = range(2)

Allocate = CFUNCTYPE(c_void_p, c_char_p, c_size_t, c_int)
Release = CFUNCTYPE(None, c_void_p)
Tap = CFUNCTYPE(None, c_int, c_char_p, c_int, c_void_p, c_void_p, c_size_t)
SIZES = ("vocab", "width", "layers", "heads", "kv_heads", "head_size", "ff_width", "max_length")
_MODES = ("dtype", "memory", "steps", "float32_output", "last_position_only", "tf32", "has_weights")


class Tensor(Structure):
    _fields_ = (("data", c_void_p), ("batch", c_int), ("length", c_int), ("width", c_int))


class Context(Structure):
    _fields_ = (("argument", c_char_p), ("dtype", c_int), ("allocate", Allocate), ("release", Release), ("tap", Tap))


class Info(Structure):
    _fields_ = (
        *((name, c_int) for name in (*SIZES, "max_batch")),
        ("spec", c_char_p),
        *((name, c_int) for name in _MODES),
    )


# The result, then the arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dc_version": (c_int,),
    "dc_create": (c_void_p, POINTER(Context)),
    "dc_describe": (None, c_void_p, POINTER(Info)),
    "dc_destroy": (None, c_void_p),
    "dc_last_error": (c_char_p,),
    "dc_forward": (c_int, c_void_p, Tensor, Tensor),
    "dc_reset": (c_int, c_void_p, c_int),
    "dc_step": (c_int, c_void_p, Tensor, Tensor),
    "dc_load": (c_int, c_void_p, c_char_p, c_char_p, c_size_t),
}
