"""The files that a port wrote into a recording."""

import re
from pathlib import Path

import numpy as np
import safetensors.torch
from torch import Tensor

from ..adapters.arrays import as_tensor
from ..errors import DecoderCheckError
from .format import OUTPUTS, Manifest, RecordedCase

KINDS = ("logits", "cached", "stream", "isolated")
_FILE = re.compile(rf"([a-z0-9]+-[0-9a-f]{{8}})\.(?:(?:{'|'.join(KINDS)})\.(?:npy|safetensors)|safetensors)")
_RUN_AGAIN = "Remove what is in that folder, and run the port again."


def read_outputs(folder: Path, manifest: Manifest) -> dict[str, dict[str, Tensor]]:
    """By the case's name, and then by kind. Every case has the same kinds."""
    found: dict[str, dict[str, Tensor]] = {case.name: {} for case in manifest.cases}
    cases, outputs = {case.name: case for case in manifest.cases}, folder / OUTPUTS
    for path in sorted(outputs.iterdir()) if outputs.is_dir() else ():
        if path.name.startswith(".") or path.suffix.lower() not in (".npy", ".safetensors", ".npz"):
            continue
        if not (named := _FILE.fullmatch(path.name)):
            example = manifest.cases[0].name
            raise DecoderCheckError(f"{path} is not named as an output is, such as {example}.logits.npy. Rename it.")
        if named[1] not in cases:
            raise DecoderCheckError(f"{path} is stale: its case is from another recording. {_RUN_AGAIN}")
        if manifest.earlier_outputs.get(path.name) == path.stat().st_mtime_ns:
            raise DecoderCheckError(f"{path} is stale: it was written before this recording. {_RUN_AGAIN}")
        for kind, tensor in _tensors(path).items():
            if kind in found[named[1]]:
                raise DecoderCheckError(f"{path} holds {kind} that another file has too, so one is stale. {_RUN_AGAIN}")
            found[named[1]][kind] = _shaped(tensor, kind, cases[named[1]], manifest, path)
    for kind in ("logits", *(kind for kinds in found.values() for kind in kinds)):
        if missing := [str(outputs / f"{name}.{kind}.npy") for name in found if kind not in found[name]]:
            raise DecoderCheckError(
                f"The port's output is missing: there is no {', '.join(missing[:4])}{' and more' * bool(missing[4:])}. "
                f"Run the port on each of {folder / 'cases'}/*.tokens.npy, and write its {kind} there."
            )
    return found


def _tensors(path: Path) -> dict[str, Tensor]:
    kind = path.name.split(".")[1]
    try:
        if path.suffix == ".npy":
            return {kind: as_tensor(np.load(path, mmap_mode="r"))}
        held = safetensors.torch.load_file(path)
    except (OSError, ValueError, TypeError, EOFError, safetensors.SafetensorError) as error:
        raise DecoderCheckError(f"{path} is not a whole array of numbers ({error}). Write it again.") from None
    if kind in KINDS and len(held) == 1:
        return {kind: next(iter(held.values()))}
    if kind in KINDS or not held or not held.keys() <= set(KINDS):
        wanted = "one tensor" if kind in KINDS else f"tensors named {', '.join(KINDS)}"
        raise DecoderCheckError(f"{path} holds {', '.join(held) or 'nothing'}. Write {wanted}.")
    return held


def _shaped(tensor: Tensor, kind: str, case: RecordedCase, manifest: Manifest, path: Path) -> Tensor:
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise DecoderCheckError(
            f"{path} holds {str(tensor.dtype).removeprefix('torch.')}. Write floating-point {kind}."
        )
    shape, grid = list(tensor.shape), [case.batch, case.length]
    if kind in ("logits", "cached"):
        if shape[:-1] == grid and shape[-1] >= (manifest.real_tokens or manifest.vocab):
            return tensor
        wanted = [[*grid, manifest.vocab]]
    elif not manifest.stages:
        raise DecoderCheckError(f"{path} holds {kind}, but only logits were recorded. Leave it out.")
    else:
        counts = dict.fromkeys((len(manifest.stages), len(manifest.block_starts)))
        wanted = [[count + (kind == "stream"), *grid, manifest.width or 0] for count in counts]
    if shape not in wanted:
        raise DecoderCheckError(f"In {path}, the shape of {kind} is {shape}. Write {' or '.join(map(str, wanted))}.")
    return tensor
