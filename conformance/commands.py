"""Running a command to its end: its progress, its output, its errors and its exit code."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import typer

from .errors import DecoderCheckError
from .halting import CallHalted
from .outputs import Outputs
from .stopping import current_report, finished_before, let_finish, raise_if_stopped, signals_as_interrupts, stopped_by
from .supervisor import ChildLost, Publish, run_supervised

if TYPE_CHECKING:
    from .reports import Report
    from .runner import Progress

Outcome = TypeVar("Outcome")
supervises = False  # set by the command's own process, which has no threads yet and so can fork


class _Ending(NamedTuple):
    value: Any  # what the command returned, or after an error any report so far
    error: str | None = None
    stop: int | None = None  # the signal


@signals_as_interrupts()
def reported(
    run: Callable[["Progress"], "Report"],
    outputs: Outputs | None = None,
    profile: str = "default",
    seed: int = 0,
    *,
    runs_decoder: bool = True,
) -> "Report":
    from .environment import environment
    from .reports import Report
    from .reports.wording import printable

    if outputs:
        outputs.discard_earlier()
    ending = _run_supervised(run, outputs) if runs_decoder else _run_in_process(run, outputs)
    if isinstance(ending, ChildLost):
        report = Report(environment=environment(profile, seed)) if ending.report is None else ending.report
        if isinstance(ending.error, CallHalted) and not stopped_by():
            ending.error.add_to_report(report)
        else:
            report.error = _explained(ending.error)
        ending = _Ending(report)
    report = Report(environment=environment(profile, seed)) if ending.value is None else ending.value
    report.error, stop = ending.error or report.error, ending.stop
    if outputs and report.has_verdicts:
        outputs.discard_earlier(keep_baseline=False)
    problems = []
    try:
        _show(report, annotated=bool(outputs) and os.environ.get("GITHUB_ACTIONS") == "true")
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        problems += [f"Cannot print the report: {error.strerror}."] * (not isinstance(error, BrokenPipeError))
    try:
        if outputs and (notice := outputs.write(report)):
            typer.echo(printable(notice), err=True)
    except DecoderCheckError as error:
        problems.append(str(error))
    stop = stop or stopped_by()
    if problems:
        give_up(" ".join(problems), stop)
    if stop:
        raise typer.Exit(128 + stop)
    return report


def _show(report: "Report", *, annotated: bool) -> None:
    from rich.console import Console

    from .reports import github
    from .reports.terminal import render

    console = Console(stderr=not report.results, soft_wrap=True)
    with console.capture() as shown:
        console.print(render(report))
    console.file.write(github.inert(shown.get()) + github.render(report) if annotated else shown.get())
    console.file.flush()


@signals_as_interrupts()
def or_give_up(run: Callable[["Progress"], Outcome]) -> Outcome:
    ending = _run_supervised(run)
    if isinstance(ending, ChildLost):
        give_up(_explained(ending.error), stopped_by())
    if ending.error:
        give_up(ending.error, ending.stop)
    return ending.value


def _run_supervised(run: Callable[["Progress"], object], outputs: Outputs | None = None) -> _Ending | ChildLost:
    work = partial(_run_in_process, run, outputs)
    return run_supervised(work) if supervises else work()


def _run_in_process(
    run: Callable[["Progress"], object], outputs: Outputs | None, publish: Publish | None = None
) -> _Ending:
    def report_progress(law: str, done: int, total: int | None) -> None:
        update_bar(law, done, total)
        if (report := current_report.get()) is None:
            return
        if outputs and not done:  # the subject has loaded
            outputs.discard_earlier(keep_baseline=False)
        if publish:
            publish(report)

    try:
        # What the subject prints must not mix with our output.
        with redirect_stdout(sys.stderr), _progress_bar() as update_bar:
            value = run(report_progress)
        raise_if_stopped()
        let_finish()
        return _Ending(value)
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        let_finish()
        return _Ending(finished_before(error), _explained(error), stopped_by(error))


def _explained(error: BaseException) -> str:
    """Our own bugs are caught too, since exit code 1 would blame the decoder."""
    from .reports import ReportError

    if stop := stopped_by(error):
        return f"The run was stopped by {'Ctrl-C' if stop.name == 'SIGINT' else stop.name} before its end."
    if isinstance(error, DecoderCheckError | ReportError):
        return str(error)
    traceback.print_exception(error)
    return f"decodercheck itself raised {type(error).__name__}: {error}. Report it, with the lines above."


@contextmanager
def _progress_bar() -> Iterator["Progress"]:
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr)
    label = progress.TextColumn("{task.description:<20}", markup=False)
    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("loading", total=None)
        yield lambda law, done, total: bar.update(task, description=law, completed=done, total=total)


def give_up(message: str, signal: int | None = None) -> NoReturn:
    from .reports.wording import printable

    typer.echo(f"ERROR  {printable(message)}", err=True)
    raise typer.Exit(128 + signal if signal else 2)
