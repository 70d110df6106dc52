"""One check, and one report, from all the ranks of a job. torch is imported only where there is one."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec

from .errors import DecoderCheckError

if TYPE_CHECKING:
    from .adapters import Adapter
    from .adapters.distributed.job import Job, Load
    from .reports import Report

Arguments = ParamSpec("Arguments")


def is_launched() -> bool:
    """By torchrun. A single rank counts, as its decoder needs a process group too."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def _is_in_job() -> bool:
    import torch.distributed as dist

    return dist.is_available() and (is_launched() or (dist.is_initialized() and dist.get_world_size() > 1))


def on_every_rank(load: "Load") -> "Adapter":
    """The subject of a check."""
    if not _is_in_job():
        return load()
    from .adapters.distributed.job import JOB, alone

    return job.subject(load) if (job := JOB.get()) else alone(load)


def across_ranks(check: Callable[Arguments, "Report"]) -> Callable[Arguments, "Report"]:
    """Rank 0 checks while the others serve it, and all return its report or raise its error."""

    @wraps(check)
    def run(*args: Arguments.args, **keywords: Arguments.kwargs) -> "Report":
        if not _is_in_job():
            return check(*args, **keywords)
        from .adapters import AdapterError
        from .adapters.distributed.job import JOB, Job, Served

        once = partial(check, *args, **keywords)
        subject = args[0] if args else keywords.get("subject")
        name = subject if isinstance(subject, str | Path) else getattr(subject, "__name__", type(subject).__name__)
        try:
            if command := JOB.get():
                return _on_each_distinct_rank(command, once)
            with (job := Job(str(name))).active():
                return _shared(job, once)
        except Served as served:
            if isinstance(served.outcome, str):
                raise DecoderCheckError(served.outcome) from None
            return served.outcome
        except AdapterError as error:
            raise DecoderCheckError(str(error)) from error

    return run


def _shared(job: "Job", check: Callable[[], "Report"]) -> "Report":
    try:
        report = _on_each_distinct_rank(job, check)
    except Exception as error:
        if job.is_serving:
            job.finish(str(error))
        raise
    if job.is_serving:
        job.finish(report)
    return report


def _on_each_distinct_rank(job: "Job", check: Callable[[], "Report"]) -> "Report":
    """A pass on rank 0 says nothing of a rank that returned something else."""
    report = check()
    while report.verdict == "pass" and job.judge_another():
        report = check()
    if job.outputs_differ:
        *passed, last = job.judged
        note = f"The ranks' outputs differ, as after a missing all-reduce. These are the results of rank {last}."
        report.subjects[0].notes.append(note + f" Rank {', '.join(map(str, passed))} passed." * bool(passed))
    for evidence in (each.evidence for each in report.results if job.is_serving):
        if evidence and evidence.counterexample:
            evidence.replay = f"torchrun --nproc-per-node {job.size} -m {evidence.replay}"
    return report


def on_first_rank(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """The others serve rank 0, and exit only after it has written: torchrun kills all as soon as one has failed."""

    @wraps(command)
    def run(*args: Arguments.args, **keywords: Arguments.kwargs) -> None:
        if not is_launched():
            return command(*args, **keywords)
        import typer

        from .adapters import AdapterError
        from .adapters.distributed.job import Job

        code = 0
        try:
            with (job := Job("command", sends_target=True)).active():
                job.require_all()
                if job.rank:
                    with redirect_stdout(sys.stderr):
                        code = job.serve()
                else:
                    try:
                        command(*args, **keywords)
                    except typer.Exit as end:
                        code = end.exit_code
                    job.finish(code)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that the slower ranks exit with the same code
        except AdapterError as error:
            typer.echo(f"ERROR  {error}", err=True)
            code = max(code, 2)
        raise typer.Exit(code)

    return run
