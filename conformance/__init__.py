"""decodercheck tells you whether your Transformer decoder is right.

Names load on first use, so that `--help`, and a pytest run that checks no decoder, never import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .benchmarking import bench
    from .errors import DecoderCheckError
    from .exporting import export
    from .identifying import identify
    from .kernels import add_norm_kernel, attention_kernel, norm_kernel, rope_kernel
    from .loading import load_module
    from .plugin.parametrize import parametrize_with_laws
    from .recording.writing import record
    from .reference import Spec, preset
    from .replaying import replay
    from .reports import Report, read_report, write_report
    from .runner import check

__all__ = [
    "DecoderCheckError",
    "Report",
    "Spec",
    "add_norm_kernel",
    "attention_kernel",
    "bench",
    "check",
    "export",
    "identify",
    "load_module",
    "norm_kernel",
    "parametrize_with_laws",
    "preset",
    "read_report",
    "record",
    "replay",
    "rope_kernel",
    "write_report",
]
_HOMES = {
    "DecoderCheckError": "errors",
    "Report": "reports",
    "Spec": "reference",
    "add_norm_kernel": "kernels",
    "attention_kernel": "kernels",
    "bench": "benchmarking",
    "check": "runner",
    "export": "exporting",
    "identify": "identifying",
    "load_module": "loading",
    "norm_kernel": "kernels",
    "parametrize_with_laws": "plugin.parametrize",
    "preset": "reference",
    "read_report": "reports",
    "record": "recording.writing",
    "replay": "replaying",
    "rope_kernel": "kernels",
    "write_report": "reports",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
