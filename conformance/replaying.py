"""`replay`: one saved counterexample, run again."""

from pathlib import Path

from . import counterexample
from .checker import Checker
from .environment import environment
from .errors import DecoderCheckError
from .halting import reporting_halts
from .laws import all_laws
from .options import Options
from .ranks import across_ranks
from .reports import Report
from .stored_targets import get_refusal_reason


@across_ranks
def replay(file: str | Path, subject: object = None, *, against: object = None, timeout: float | None = None) -> Report:
    """Run a saved counterexample again, on `subject` or else on the target that the file names.

    A target from the file is refused if it would run code from outside the working directory.
    """
    saved, draws = counterexample.load(Path(file))
    if subject is None:
        subject = _require_stored_target(file, saved.target, "--target")
    if against is None and (saved.has_against or saved.against):
        against = _require_stored_target(file, saved.against, "--against")
    if saved.law not in all_laws():
        raise DecoderCheckError(f"{file} is about the law {saved.law}. Install the package that defines it.")
    options = Options(
        seed=saved.seed,
        sdpa=saved.sdpa,
        sanitize=saved.sanitize,
        save_to=None,
        timeout=timeout,
        caller_passes_mask=saved.caller_passes_mask,
    )
    spec = saved.spec and saved.spec.stating(saved.stated)
    report = Report(environment=environment("replay", saved.seed))
    with reporting_halts(report):
        checker = Checker(subject, options, against=against, spec=spec, dtype=saved.dtype, device=saved.device)
        report.subjects.append(checker.summary().model_copy(update={"notes": [f"One saved case, from {file}."]}))
        report.results += checker.replay_case(all_laws()[saved.law], saved.case, draws)
    return report


def _require_stored_target(file: str | Path, target: str | None, option: str) -> str:
    if target is None:
        raise DecoderCheckError(f"{file} came from an object that has no TARGET. Give {option} file.py:factory.")
    if reason := get_refusal_reason(target):
        raise DecoderCheckError(f"{file} names {target!r}, which {reason}. If you trust it, pass it as {option}.")
    return target
