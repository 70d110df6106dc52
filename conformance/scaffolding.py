"""`init`: a test file and a workflow for one decoder, and an adapter to fill in if it needs one."""

import os
import re
import sys
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from .adapters import Adapter, adapt
from .errors import DecoderCheckError
from .isolation import isolated
from .laws import all_laws
from .loading import load_module
from .reports import Report
from .runner import Progress, check
from .templates import adapter_text, tests_text
from .workflow import EXAMPLE, VARIABLE, installed_source, workflow_text

_TESTS, _ADAPTER = "test_decodercheck.py", "decodercheck_adapter.py"
_WORKFLOW = Path(".github/workflows/decodercheck.yml")
_SCHEME = r"^(hf:|hf-tiny:|reference:)?"


@dataclass
class Scaffold:
    files: list[str] = field(default_factory=list)  # what became of each
    notes: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def create(self, path: Path, text: str) -> bool:
        """Whatever is there stays, a dangling link too."""
        try:
            if not os.path.lexists(path.parent):
                path.parent.mkdir(parents=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            if isinstance(error, FileExistsError) and os.path.lexists(path):
                self.files.append(f"left   {path}, which is already there. Delete it to have it written again.")
            else:
                self.problems.append(f"Cannot write {path}: {error.strerror}.")
            return False
        self.files.append(f"wrote  {path}")
        return True

    def __str__(self) -> str:
        steps = ["Next:", *(f"  {step}" for step in self.next_steps)] * (not self.problems)
        return "\n\n".join("\n".join(part) for part in (self.files, self.notes, steps) if part)


def init(target: str, progress: Progress | None = None) -> Scaffold:
    """Write into the working folder. Raises `DecoderCheckError`, with nothing written, if the target cannot load."""
    scaffold, imported = Scaffold(), set(sys.modules)
    target = _from_here(target)
    tests = Path("tests" if Path("tests").is_dir() else "", _TESTS)
    depth, adapter = len(tests.parts) - 1, None
    try:
        with isolated():
            adapter = adapt(target)
    except DecoderCheckError as cause:
        try:
            module = load_module(target)
        except DecoderCheckError:
            raise cause from None
        wrapper = tests.with_name(_ADAPTER)
        scaffold.create(wrapper, adapter_text(target, depth, _ADAPTER, module, str(cause)))
        scaffold.notes.append(f"The model loads, but needs an adapter. {cause}")
        scaffold.next_steps.append(f"Fill in Wrapper.forward in {wrapper}. The tests fail until then.")
        required = ["shape.output", "causal.future"]
        text = tests_text(f"{wrapper.as_posix()}:build", depth, required, known=False, hints_at_parity=True)
    else:
        # Only running a law shows that it can run.
        report = check(adapter, profile="quick", save_to=None, progress=progress)
        required = _globs({result.law for result in report.results if result.status != "skip"})
        lacks_parity = not (adapter.traits.kernel or any(name.startswith("parity") for name in required))
        text = tests_text(target, depth, required, known=True, hints_at_parity=lacks_parity)
        scaffold.notes.append(_first_look(report))
    scaffold.create(tests, text)
    scaffold.next_steps.append(f"pytest {tests.as_posix()}")
    _add_workflow(scaffold, target, tests, adapter, set(sys.modules) - imported)
    return scaffold


def _from_here(target: str) -> str:
    """A path inside the project must also work in another checkout of it."""
    return re.sub(_SCHEME + re.escape(f"{Path.cwd()}{os.sep}"), r"\1./", target)


def _globs(runnable: set[str]) -> list[str]:
    """A family's name stands for its laws, apart from the optional ones."""
    globs = []
    for family, members in groupby(all_laws().values(), lambda law: law.name.partition(".")[0]):
        laws = list(members)
        usual = {law.name for law in laws if not (law.plan.optional or law.plan.for_exports)}
        covered = usual if usual <= runnable else set()
        globs += [family] * bool(covered) + [law.name for law in laws if law.name in runnable - covered]
    return globs


def _first_look(report: Report) -> str:
    ran = [result for result in report.results if result.status != "skip"]
    failing = sum(result.status != "pass" for result in ran)
    outcome = f"{failing} did not hold; the tests will say why" if failing else "all held"
    return f"In a quick check, {len(ran)} of {len(report.results)} laws could run, and {outcome}."


def _add_workflow(scaffold: Scaffold, target: str, tests: Path, adapter: Adapter | None, imported: set[str]) -> None:
    here, source = Path.cwd(), installed_source()
    # GitHub reads workflows only at the top of a repository.
    top = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    on_cpu = adapter is None or adapter.traits.device == "cpu"
    needs = {
        "hf": target.startswith(("hf:", "hf-tiny:")) or "transformers" in imported,
        "onnx" if on_cpu else "gpu": bool(adapter and adapter.traits.is_export) or "onnxruntime" in imported,
    }
    extras = [extra for extra, is_needed in needs.items() if is_needed]
    text = workflow_text(here.relative_to(top).as_posix(), tests.as_posix(), extras, source, on_cpu=on_cpu)
    if not scaffold.create(Path(os.path.relpath(top / _WORKFLOW)), text):
        return
    if not source:
        scaffold.next_steps.append(f"For CI, set {VARIABLE} in {_WORKFLOW} to a pip URL, such as {EXAMPLE}")
    if not on_cpu:
        scaffold.next_steps.append("The decoder is on a GPU, so set the workflow's runs-on to a runner that has one.")
    path = re.sub(_SCHEME, "", target)
    if path.startswith(("/", "~", "..")) and not Path(os.path.abspath(path)).is_relative_to(top):  # noqa: PTH100
        scaffold.next_steps.append("The target lies outside the repository, so add a step that brings it to CI.")
