"""Tests for `--decoder` and `[tool.decodercheck]`, which have no test file."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..options import Options
from .arguments import get_option
from .settings import read_settings, read_settings_by_group

if TYPE_CHECKING:
    from .matrix import LawTest
    from .timing import LatencyTest


class LawItem(pytest.Item):
    def __init__(self, *, test: "LawTest | LatencyTest", **arguments: Any) -> None:
        super().__init__(**arguments)
        self.test = test
        self.add_marker("decodercheck")

    def runtest(self) -> None:
        self.test()

    def reportinfo(self) -> tuple[Path, int, str]:
        # Not the bare name, whose dots pytest would print as "::".
        return self.config.rootpath / "decodercheck", 0, f"law {self.name}"


def law_items(session: pytest.Session, project: Path | None, only_files: bool) -> list[LawItem]:
    config = session.config
    settings = read_settings(config, project)
    is_requested = any(get_option(config, field) for field in ("targets", "against", "spec", "require"))
    if not settings.targets or (only_files and not is_requested):
        return []
    from .matrix import law_tests
    from .timing import latency_tests

    tests: list[LawTest | LatencyTest] = []
    for group in read_settings_by_group(config, project):
        options = Options(**group.model_dump(include={field.name for field in fields(Options)}))
        arguments = group.targets, group.against, group.dtypes, group.spec, group.device, options
        tests += law_tests(*arguments, has_other_subjects=group.targets != settings.targets)
    tests += latency_tests(settings)
    items = [LawItem.from_parent(session, name=test.id, nodeid=f"decodercheck::{test.id}", test=test) for test in tests]
    for item in items:
        session.ihook.pytest_itemcollected(item=item)
    session.ihook.pytest_collectreport(report=pytest.CollectReport("decodercheck", "passed", None, list(items)))
    return items


def record_selection(items: list[pytest.Item]) -> None:
    """Tell each decoder which of its laws remain after -k, -m, --deselect, --lf and node ids."""
    from .matrix import LawTest

    for item in items:
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        for test in [item.test] if isinstance(item, LawItem) else parameters:
            if isinstance(test, LawTest):
                test.setup.selected_laws[test.name] = test.law
