"""`record`: a source's cases, truth and floors."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..adapters import Adapter, Unsupported, adapt
from ..adapters.devices import full_float32
from ..adapters.errors import describe
from ..adapters.probing import sample
from ..adapters.stream import Stream, is_a_chain, stages_of
from ..cases import Case
from ..checker import device_of, target_of
from ..errors import DecoderCheckError
from ..floors import in_any_order, measured
from ..isolation import isolated
from ..judge import FRESH_INPUTS
from ..options import Options
from ..porting.logits import real_tokens
from ..porting.pairing import comparable, ignores_mean, separable
from ..reports import write_atomically
from ..schedule import Schedule
from ..subject import Subject
from ..trial import Inputs, Trial, whole_pass
from ..user_inputs import UserInputs
from .format import (
    CASES,
    MANIFEST,
    OUTPUTS,
    TRUTH,
    Manifest,
    RecordedCase,
    RecordedStage,
    digest,
    is_recording,
    read_manifest,
)

_DTYPES = ("float32", "float16", "bfloat16")
_ROWS = 1 + FRESH_INPUTS  # an excess must recur, and the port cannot be asked again
_SHORT, _LONG, _LONGEST_LANDMARK = 7, 70, 260
_MOST_VALUES = 2**29  # in one case


def record(
    source: object,
    folder: str | Path,
    *,
    device: torch.device | str | None = None,
    seed: int = 0,
    inputs: str | Path | None = None,
    max_length: int | None = None,
    progress: Callable[[str, int, int | None], None] | None = None,
) -> Manifest:
    """Write what a port needs to be checked where decodercheck cannot call it. Then give the folder to `check`.

    Raises `DecoderCheckError` if it cannot be done.
    """
    options, folder = Options(seed=seed, inputs=inputs, max_length=max_length), Path(folder).expanduser()
    earlier, given = _earlier_files(folder), UserInputs(inputs)
    with isolated(), torch.no_grad(), full_float32():
        adapter = adapt(source, None, device_of(device))
        recorder = _Recorder(Subject(adapter, spec=None, against=None, seed=seed), options)
        planned = dict(recorder.cases(given))
        cases: list[RecordedCase] = []
        for label, case in planned.items():
            if progress:
                progress(label, len(cases), len(planned))
            cases.append(_save(folder, label, case, recorder.contents(case)))
        manifest = recorder.manifest(target_of(source) or adapter.traits.name, cases)
    try:
        (folder / OUTPUTS).mkdir(exist_ok=True)
        manifest.earlier_outputs = {path.name: path.stat().st_mtime_ns for path in (folder / OUTPUTS).iterdir()}
        write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=2).encode() + b"\n")
        for path in earlier - {path for case in cases for path in case.files(folder)}:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise _cannot_write(folder, error) from None
    return manifest


def _earlier_files(folder: Path) -> set[Path]:
    """Those of an earlier recording, which are all that may be removed."""
    if (folder / MANIFEST).is_file():
        try:
            return {path for case in read_manifest(folder).cases for path in case.files(folder)}
        except DecoderCheckError:
            if not is_recording(folder) or not (folder / TRUTH).is_dir():
                raise DecoderCheckError(
                    f"{folder / MANIFEST} is not ours, and would be lost. Give another folder."
                ) from None
    elif folder.exists() and not (
        folder.is_dir() and {each.name for each in folder.iterdir()} <= {CASES, TRUTH, OUTPUTS}
    ):
        raise DecoderCheckError(f"{folder} holds something other than a recording. Give a new or empty folder.")
    return set()


def _cannot_write(folder: Path, error: OSError) -> DecoderCheckError:
    return DecoderCheckError(f"Cannot write the recording in {folder}: {error.strerror}. Give another folder.")


def _save(folder: Path, label: str, case: Case, contents: list[bytes]) -> RecordedCase:
    saved = RecordedCase(name=f"{label}-{digest(*contents)}", batch=case.batch, length=case.length)
    try:
        for path, content in zip(saved.files(folder), contents, strict=True):
            write_atomically(path, content)
    except OSError as error:
        raise _cannot_write(folder, error) from None
    return saved


class _Recorder:
    def __init__(self, subject: Subject, options: Options) -> None:
        self.subject, self.options, source = subject, options, subject.adapter
        name = source.traits.name
        if not source.traits.vocab or source.traits.memory_width:
            raise DecoderCheckError(f"{name} takes more than tokens, so it cannot be recorded. Give it as --against.")
        try:
            self.truth = subject.variants.get("own", wide=True)
        except Unsupported as reason:
            raise DecoderCheckError(f"{name} has no float64 form to take the truth from. {reason}") from None
        self.copies: dict[str, Adapter] = {}
        for dtype in _DTYPES:
            with suppress(Unsupported):
                self.copies[dtype] = (
                    source if getattr(torch, dtype) == source.traits.dtype else source.variant(getattr(torch, dtype))
                )
        self.real_tokens = real_tokens(source)
        subject.token_ids = subject.token_ids[subject.token_ids < self.real_tokens]
        self.notes: list[str] = []
        self.split: list[bool] = []
        try:
            self.split = list(map(is_a_chain, separable(source, *sample(source, 1), "The source").blocks))
        except Unsupported as reason:
            self.notes.append(f"Only logits are recorded. {reason}")
        self.stages = stages_of(source.structure().blocks, self.split) if self.split else []

    def cases(self, inputs: UserInputs) -> Iterator[tuple[str, Case]]:
        options, source = self.options, self.subject.adapter
        given = inputs.ids([source])
        landmarks = Schedule(self.subject, options).landmarks
        crossings = [size + 3 for size in landmarks if size < _LONGEST_LANDMARK]
        wanted = options.max_length or max(_LONG, *crossings, *map(len, given), 0)
        self._require_room(_ROWS, min(wanted, source.traits.limits.length or wanted))
        longest = source.longest(wanted)
        lengths = {"single": 1} if source.traits.limits.lone_tokens else {}
        lengths |= {"short": min(_SHORT, longest)} | ({"long": longest} if longest > _SHORT else {})
        if unreached := [size for size in landmarks if size >= longest]:
            self.notes.append(f"Lengths that the config names but no case reaches: {', '.join(map(str, unreached))}.")
        for label, length in lengths.items():
            yield label, Case(batch=_ROWS, length=length, seed=(options.seed + length) % 2**31)
        for number, tokens in enumerate(given, 1):
            yield f"input{number}", Case(batch=1, length=min(len(tokens), longest), tokens=tuple(tokens))

    def _require_room(self, batch: int, length: int) -> None:
        width = self.subject.adapter.structure().width or 0 if self.stages else 0
        each = batch * ((self.subject.traits.vocab or 0) + (len(self.stages) + 1) * width)
        if each * length > _MOST_VALUES:
            raise DecoderCheckError(
                f"A case of {length:,} tokens would take over {4 * _MOST_VALUES // 2**30} GiB. "
                f"Give a --max-length of at most {_MOST_VALUES // each:,}."
            )

    def contents(self, case: Case) -> list[bytes]:
        x = Trial(self.subject, case).inputs.x
        try:
            logits, stream = self._logits(self.truth, x).float(), self._stream(self.truth, x, self.split).float()
        except Exception as error:
            raise DecoderCheckError(f"The source raised {describe(error)}. Check it alone first.") from error
        if not (logits.isfinite().all() and stream.isfinite().all()):
            raise DecoderCheckError("The source gives values that are not finite. Check it alone first.")
        truth = {"logits": logits}
        for dtype, copy in list(self.copies.items()):
            try:
                scale = in_any_order(self.subject.adapter) if dtype == "float32" else 1
                floors = self._floors(copy, x, logits, stream)
                truth |= {f"floor.{dtype}.{name}": floor * scale for name, floor in floors}
            except Exception as error:
                self.notes.append(f"There are no floors for {dtype}, in which the source raised {describe(error)}.")
                del self.copies[dtype]
        return [
            _npy(x),
            _npy(stream),
            safetensors.torch.save({name: each.contiguous() for name, each in truth.items()}),
        ]

    def _logits(self, adapter: Adapter, x: Tensor) -> Tensor:
        return torch.cat([whole_pass(adapter.fresh(), Inputs(rows)) for rows in self._batches(x)])

    def _batches(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split(self.subject.traits.limits.batch or len(x))

    def _stream(self, adapter: Adapter, x: Tensor, split: list[bool], points: Tensor | None = None) -> Tensor:
        """Its own, or what each stage makes of the given points."""
        if not self.stages:
            return torch.empty(0, *x.shape, 0)
        parts, start = [], 0
        for rows in self._batches(x):
            stream, given = Stream(adapter, split, rows), slice(start, start := start + len(rows))
            parts.append(torch.stack(stream.follow() if points is None else stream.isolate(list(points[:, given]))[1:]))
        return torch.cat(parts, 1)

    def _floors(self, copy: Adapter, x: Tensor, logits: Tensor, stream: Tensor) -> Iterator[tuple[str, Tensor]]:
        yield "logits", measured(self._logits(copy, x), logits, "").size
        if not self.stages:
            return

        def floor(run: Tensor, truth: Tensor) -> Tensor:
            run, truth = (comparable(each.double(), copy.structure()).flatten(0, 1) for each in (run, truth))
            return measured(run, truth, "").size.unflatten(0, (-1, len(x))).float()

        ends = [at for at, stage in enumerate(self.stages) if not stage.sublayer] + [len(self.stages)]
        yield "stream", floor(self._stream(copy, x, self.split), stream)
        yield "stages", floor(self._stream(copy, x, self.split, stream), stream[1:])
        yield "blocks", floor(self._stream(copy, x, [False] * len(self.split), stream[ends]), stream[ends[1:]])

    def manifest(self, name: str, cases: list[RecordedCase]) -> Manifest:
        source = self.subject.adapter
        return Manifest(
            source=name,
            seed=self.options.seed,
            vocab=source.traits.vocab or 0,
            real_tokens=self.real_tokens,
            width=source.structure().width if self.stages else None,
            stages=[RecordedStage(layer=each.site.layer or 0, kind=each.site.kind) for each in self.stages],
            dtypes=list(self.copies),
            centred=bool(self.stages) and ignores_mean(source.structure()),
            routes=source.traits.routes,
            cases=cases,
            notes=self.notes,
        )


def _npy(tensor: Tensor) -> bytes:
    np.save(buffer := io.BytesIO(), tensor.contiguous().numpy())
    return buffer.getvalue()
