"""`bench`: check each target quickly, then time them side by side."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from .baseline import Baseline
from .checker import Checker
from .environment import environment
from .errors import DecoderCheckError
from .halting import reporting_halts
from .isolation import isolated
from .latency import machine
from .latency.settings import Settings
from .latency.stage import Contender, Stage
from .laws import select
from .options import DEFAULT_FOLDER, Options
from .reference import Spec
from .reports import Report
from .runner import Progress
from .stopping import keeping, raise_if_stopped


def bench(
    *subjects: object,
    batch: int | Sequence[int] = (),
    prompt: int | Sequence[int] = (),
    baseline: str | Path | None = None,
    gate: bool | None = None,
    max_slowdown: float = 5,
    max_seconds: float = 10,
    threads: int | None = None,
    against: object = None,
    spec: Spec | str | Path | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    sdpa: str | None = None,
    laws: Sequence[str] = (),
    xfail: Mapping[str, str] | None = None,
    save_to: str | Path | None = DEFAULT_FOLDER,
    timeout: float | None = None,
    caller_passes_mask: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Time prefill and decoding. It fails on a broken law, or on a slowdown of over `max_slowdown` percent.

    A slowdown is against the `baseline` file, or of the second of two subjects against the first. `gate` turns
    that on for more subjects, or off.
    """
    if not subjects:
        raise DecoderCheckError("bench was given no decoder. Give a module, a factory or a TARGET.")
    if gate and len(subjects) == 1 and not baseline:
        raise DecoderCheckError("A gate needs something to compare with. Give a second target, or --baseline.")
    gate = bool(baseline or len(subjects) == 2) if gate is None else gate
    settings = Settings(batch, prompt, gate, max_slowdown, max_seconds, threads)
    stored = Baseline(baseline) if baseline else None
    if stored and not stored.report.latency:
        raise DecoderCheckError(f"The baseline {baseline} holds no times. Write one with decodercheck bench --json.")
    options = Options(
        profile="quick",
        laws=laws,
        xfail=xfail or {},
        sdpa=sdpa,
        save_to=save_to,
        baseline=baseline,
        timeout=timeout,
        caller_passes_mask=caller_passes_mask,
    )
    chosen, report = select(options), Report(environment=environment("quick", 0))
    count, note = _threads(settings, stored)
    tell = progress or (lambda *_: None)
    with keeping(report), reporting_halts(report), machine.using_threads(count), ExitStack() as children:
        checkers: list[Checker] = []
        given = partial(Checker, options=options, against=against, spec=spec, dtype=dtype, device=device)
        for subject in subjects:
            checkers.append(given(subject, taken=[checker.name for checker in checkers], alone=len(subjects) == 1))
            children.callback(checkers[-1].subject.adapter.restart)
            if stored and not checkers[-1].expected.earlier:
                raise DecoderCheckError(f"The baseline {baseline} has no {checkers[-1].name}. Write it again.")
        call_timeout = max(checker.timeout for checker in checkers)
        only_subject = checkers[0].name if len(subjects) == 1 else None
        with isolated(call_timeout, only_subject):
            shapes = settings.shapes(checkers)
        total, contenders = len(checkers) * len(chosen) + len(shapes), []
        while checkers:  # each is dropped once it is done, and its copies of the weights with it
            checkers[0].schedule.timed = shapes
            report.subjects.append(checkers[0].summary())
            for law in chosen:
                tell(law.name, len(report.results), total)
                results = checkers[0].run(law)
                raise_if_stopped()
                report.results += results
            checkers[0].release()
            contenders.append(Contender.of(checkers.pop(0), report.results_of(report.subjects[-1])))
        report.subjects[0].notes += note
        report.environment.machine = machine.describe_machine([each.device for each in report.subjects])
        with isolated(call_timeout, only_subject, "while it was timed"):
            stage = Stage(contenders, settings, report)
            for done, shape in enumerate(shapes, total - len(shapes)):
                tell(f"timing {shape.batch} x {shape.prompt}", done, total)
                stage.time(shape)
                raise_if_stopped()
    return report


def _threads(settings: Settings, baseline: Baseline | None) -> tuple[int, list[str]]:
    """How many, and any note on why."""
    then, usual = baseline and baseline.report.environment.machine, torch.get_num_threads()
    if count := settings.threads or (then and min(then.threads, len(machine.cores()))):
        return count, []
    idle = machine.idle_cores()
    if idle >= usual:
        return usual, []
    return idle, [f"Other processes keep cores busy, so {idle} of torch's {usual} threads are used. Give --threads."]
