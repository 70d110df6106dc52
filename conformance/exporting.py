"""`export`: write a graph, then check it against its source."""

import gc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .adapters import Adapter, adapt
from .adapters.probing import MAX_BATCH
from .adapters.targets import Opened, require_onnx
from .baseline import Baseline
from .blame import THE_SOURCE
from .checker import SOURCE_AGAINST_SPEC, device_of, spec_of
from .errors import DecoderCheckError
from .isolation import isolated
from .laws import select
from .options import DEFAULT_TIMEOUT, Options, dtype_name
from .reference import Spec
from .reports import Report
from .runner import Progress, check
from .turns import one_at_a_time
from .user_inputs import UserInputs


@one_at_a_time
def export(
    subject: object,
    output: str | Path,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    spec: Spec | str | Path | None = None,
    cache: bool = True,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Export a PyTorch decoder to ONNX, and run the laws and parity on the result. Other keywords are `check`'s.

    A file that is already there is replaced only by an export that passes. One that does not is left beside it.
    """
    output = Path(output).expanduser()
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise DecoderCheckError(f"The output is {output}. Name a file that ends in .onnx.")
    given = Options(**options)
    select(given)  # bad input is named before the slow part
    for path, read in ((given.inputs, UserInputs), (given.baseline, Baseline)):
        if path and not Path(path).is_fifo():  # a pipe can be read only once
            read(path)
    if options.get("laws"):
        options["require"] = [*given.require, "parity.forward"]
    with isolated(given.timeout or DEFAULT_TIMEOUT):
        require_onnx("onnxscript")
        from .adapters.export import saving
        from .adapters.export.tracing import Tracing
        from .adapters.graph.opening import prove_device

        architecture = spec_of(spec)
        prove_device(device_of(device))
        precision = None if dtype is None else getattr(torch, dtype_name(dtype))
        source = adapt(subject, precision, caller_passes_mask=given.caller_passes_mask)
        if progress:
            progress("exporting", 0, None)
        tracing = Tracing(source, cache=cache)
    written, data = saving.unused_name(output), saving.unused_name(output.with_name(f"{output.name}.data"))
    against = _as_origin(source, subject) if dtype is None else subject  # unrounded

    def write(model: Any) -> None:
        try:
            with isolated():
                output.parent.mkdir(parents=True, exist_ok=True)
                saving.save(model, written, data)
        except OSError as error:
            raise DecoderCheckError(
                f"Cannot write {output}: {error.strerror or error}. Give -o another path."
            ) from None

    def discard() -> None:
        written.unlink()
        data.unlink(missing_ok=True)

    def checked() -> Report:
        try:
            return check(written, against=against, spec=architecture, device=device, progress=progress, **options)
        except BaseException:
            discard()
            raise

    def directly() -> Report | None:
        with isolated(timeout=None):  # tracing is much slower than a call
            model = tracing.directly()
        if model:
            with suppress(DecoderCheckError):  # one that is not the direct tracer's doing comes again
                write(model)
                del model
                return checked()
        return None

    def by_torch(earlier: Report | None) -> Report:
        if progress:
            progress("exporting by torch", 0, None)
        try:
            with isolated(timeout=None):
                model = tracing.by_torch()
        except DecoderCheckError:
            if earlier is None:
                raise
            return earlier  # the graph that was checked stands
        if earlier is not None:
            discard()
            for saved in {each.evidence.counterexample for each in earlier.results if each.evidence}:
                if saved:
                    Path(saved).unlink(missing_ok=True)
        write(model)
        del model
        gc.collect()  # the trace holds the weights in cycles
        return checked()

    report = directly()
    if report is None or _may_be_mistraced(report):
        report = by_torch(report)
    if unreached := sorted(size for size in tracing.turns.batches if size >= MAX_BATCH):
        note = f"Its code branches on a batch of over {unreached[0]}, which no case reached. The graph does not branch."
        report.subjects[0].notes.append(note)
    if written != output and report:
        written.replace(output)
        if data.name != f"{output.name}.data" and data.exists():
            report.subjects[0].notes.append(f"Its weights are in {data}. The old export's were left for you to delete.")
        report.subjects[0].name = str(output)
        for result in report.results:
            result.subject = str(output)
    elif written != output:
        report.subjects[0].notes.append(f"{output} is as it was. This export did not pass, and is kept as {written}.")
    return report


def _as_origin(source: Adapter, subject: object) -> object:
    """By its name, if it has one."""
    origin = source.fresh()
    origin.traits = replace(origin.traits, is_origin=True)
    return Opened(subject, origin) if isinstance(subject, str) else origin


def _may_be_mistraced(report: Report) -> bool:
    return any(
        each.status in ("fail", "error") and each.at_fault not in (THE_SOURCE, SOURCE_AGAINST_SPEC)
        for each in report.results
    )
