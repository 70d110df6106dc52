"""What a run was made with."""

import platform
from importlib import metadata

from .reports import Environment


def environment(profile: str, seed: int) -> Environment:
    names = ("decodercheck", "torch", "transformers", "hypothesis", "onnx", "onnxruntime", "onnxruntime-gpu")
    versions = {name: found.version for name in names for found in list(metadata.distributions(name=name))[:1]}
    return Environment(
        python=platform.python_version(), platform=platform.platform(), packages=versions, profile=profile, seed=seed
    )
