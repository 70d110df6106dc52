"""A recording's folder, and its manifest."""

import hashlib
import json
import shlex
from pathlib import Path
from typing import Annotated, Literal

import safetensors.torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from ..adapters.sites import Site, SiteKind
from ..errors import DecoderCheckError

MANIFEST, CASES, TRUTH, OUTPUTS = "recording.json", "cases", "truth", "outputs"
VERSION = 1
_MAX_BYTES = 2**24
_AGAIN = "Write it again with `decodercheck record`."


class RecordedStage(BaseModel):
    layer: int
    kind: SiteKind

    @property
    def site(self) -> Site:
        return Site("", self.kind, self.layer)


class RecordedCase(BaseModel):
    name: Annotated[str, Field(pattern=r"^[a-z0-9]+-[0-9a-f]{8}$")]  # ends in a hash of its files
    batch: int
    length: int

    @property
    def label(self) -> str:
        return self.name.partition("-")[0]

    def files(self, folder: Path) -> tuple[Path, Path, Path]:
        """Its tokens, its stream and its truth."""
        cases = folder / CASES
        return (
            cases / f"{self.name}.tokens.npy",
            cases / f"{self.name}.stream.npy",
            folder / TRUTH / f"{self.name}.safetensors",
        )


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    source: str
    seed: int
    vocab: int
    real_tokens: int | None = None  # where the rest are known to be padding
    width: int | None
    stages: list[RecordedStage]
    dtypes: list[str]  # that have floors
    centred: bool  # the stream's mean has no effect
    routes: bool
    cases: Annotated[list[RecordedCase], Field(min_length=1)]
    earlier_outputs: dict[str, int] = {}  # by name, when each that was there already had been written, in nanoseconds
    notes: list[str] = []

    @property
    def block_starts(self) -> list[int]:
        """The point of the stream at which each block starts."""
        layers = [stage.layer for stage in self.stages]
        return [layers.index(layer) for layer in dict.fromkeys(layers)]

    def instructions(self, folder: Path) -> str:
        count, blocks = len(self.stages), len(self.block_starts)
        stream = f"batch, length, {self.width}]"
        rows = [
            ("read", f"{CASES}/NAME.tokens.npy", "int64 [batch, length]"),
            ("write", f"{OUTPUTS}/NAME.logits.npy", f"[batch, length, {self.vocab}]"),
        ]
        inside = [
            (
                "read",
                f"{CASES}/NAME.stream.npy",
                f"float32 [{count + 1}, {stream}: the input of each of {count} stages, and the last's output",
            ),
            (
                "write",
                f"{OUTPUTS}/NAME.isolated.npy",
                f"[{count}, {stream}: what each stage of the port makes of its input",
            ),
            (
                "or",
                f"{OUTPUTS}/NAME.stream.npy",
                f"[{blocks + 1}, {stream}: the port's own, before the first block and after each",
            ),
        ]
        lines = [f"Recorded {self.source} in {folder}.", *self.notes, "", "For each NAME:"]
        lines += [f"  {case.name:<18}batch {case.batch}, length {case.length}" for case in self.cases]
        for title, group in (("the port must:", rows), ("and to have its wrong layers named:", inside * bool(count))):
            lines += [title] * bool(group) + [f"  {verb:<7}{path:<28}{holds}" for verb, path, holds in group]
        return "\n".join([*lines, "", f"Then run: {shlex.join(['decodercheck', 'check', str(folder)])}"])


def is_recording(target: object) -> bool:
    if not isinstance(target, str | Path):
        return False
    try:
        path = Path(target).expanduser()
        is_whole = (path / MANIFEST).is_file() or (path.name == MANIFEST and path.is_file())
        return is_whole or ((path / CASES).is_dir() and (path / TRUTH).is_dir())
    except (OSError, RuntimeError, ValueError):  # text that is no path
        return False


def digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in contents)).hexdigest()[:8]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise DecoderCheckError(f"{path} is over {_MAX_BYTES // 2**20} MiB. {_AGAIN}")
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        if isinstance(version := fields["format_version"], int) and version > VERSION:
            raise DecoderCheckError(f"{path} was written by a later release. Upgrade decodercheck.")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise DecoderCheckError(f"{path} has a wrong field, {field}: {problem['msg']}. {_AGAIN}") from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DecoderCheckError(f"Cannot read {path} ({type(error).__name__}: {error}). {_AGAIN}") from None


def read_truth(folder: Path, case: RecordedCase) -> dict[str, Tensor]:
    """Once its files are seen to be as they were written."""
    try:
        contents = [path.read_bytes() for path in case.files(folder)]
    except OSError as error:
        raise DecoderCheckError(f"Cannot read {error.filename}: {error.strerror}. {_AGAIN}") from None
    if not case.name.endswith(digest(*contents)):
        files = ", ".join(map(str, case.files(folder)))
        raise DecoderCheckError(f"One of {files} has changed since it was recorded. {_AGAIN}")
    return safetensors.torch.load(contents[-1])
