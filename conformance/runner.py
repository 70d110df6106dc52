"""`check`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from .checker import Checker, free_copies
from .environment import environment
from .errors import DecoderCheckError
from .halting import reporting_halts
from .laws import select
from .options import DEFAULT_FOLDER, Options
from .ranks import across_ranks
from .recording.checking import RecordingChecker
from .recording.format import is_recording
from .reference import Spec
from .reports import Report
from .stopping import keeping, raise_if_stopped

Progress = Callable[[str, int, int | None], None]  # the law about to run, how many are done, and of how many


@across_ranks
def check(
    subject: object,
    *,
    against: object = None,
    spec: Spec | str | Path | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    profile: str = "default",
    seed: int = 0,
    laws: Sequence[str] = (),
    require: Sequence[str] = (),
    xfail: Mapping[str, str] | None = None,
    inputs: str | Path | None = None,
    max_length: int | None = None,
    sdpa: str | None = None,
    sanitize: bool = False,
    save_to: str | Path | None = DEFAULT_FOLDER,
    baseline: str | Path | None = None,
    timeout: float | None = None,
    caller_passes_mask: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Run the laws on a module, a kernel, an adapter, a function or a TARGET string, and leave it as it was.

    Raises `DecoderCheckError` if the check cannot be made at all.
    """
    options = Options(
        profile=profile,
        seed=seed,
        laws=laws,
        require=require,
        xfail=xfail or {},
        inputs=inputs,
        max_length=max_length,
        sdpa=sdpa,
        sanitize=sanitize,
        save_to=save_to,
        baseline=baseline,
        timeout=timeout,
        caller_passes_mask=caller_passes_mask,
    )
    chosen = select(options)
    report = Report(environment=environment(profile, seed))
    with keeping(report), reporting_halts(report), ExitStack() as cleanup:
        cleanup.callback(free_copies)
        checker = checker_for(subject, options, against=against, spec=spec, dtype=dtype, device=device)
        cleanup.callback(checker.release)
        report.subjects.append(checker.summary())
        for done, law in enumerate(chosen):
            if progress:
                progress(law.name, done, len(chosen))
            results = checker.run(law)
            raise_if_stopped()
            report.results += results
        del checker
    return report


def checker_for(
    subject: object,
    options: Options,
    *,
    against: object,
    spec: Spec | str | Path | None,
    dtype: object,
    device: object,
    alone: bool = True,
) -> Checker | RecordingChecker:
    if is_recording(against):
        raise DecoderCheckError(f"{against} is a recording, which cannot be called. Give it as the TARGET instead.")
    if not is_recording(subject):
        return Checker(subject, options, against=against, spec=spec, dtype=dtype, device=device, alone=alone)
    given = {"spec": spec, "device": device, "inputs": options.inputs, "max-length": options.max_length}
    given |= {"sdpa": options.sdpa, "sanitize": options.sanitize}
    if unusable := [f"--{name}" for name, value in given.items() if value]:
        raise DecoderCheckError(f"{subject} is a recording, whose cases have been run. Leave out {unusable[0]}.")
    return RecordingChecker(str(subject), options, against, dtype, alone=alone)
