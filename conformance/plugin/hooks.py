"""What pytest loads in every run, so it imports nothing heavy until a decoder is named."""

from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from ..errors import DecoderCheckError
from ..outputs import KINDS
from .arguments import add_options, add_short_options, get_option, has_setting_options, parse_test_paths
from .project import find_project_file

_SEAT, _WORKER_ERROR = "decodercheck_seat", "decodercheck_error"


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    early_config.known_args_namespace.file_or_dir = parse_test_paths(parser, args)
    try:
        return (yield)
    finally:
        add_short_options(parser, args)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "decodercheck: a test of one law on one decoder")
    paths = {kind: get_option(config, kind) for kind in KINDS}
    if any(paths.values()):
        from .reporting import Reporter

        config.pluginmanager.register(Reporter(paths))
    if seat := getattr(config, "workerinput", {}).get(_SEAT):
        from .workers import Seat, Worker

        Worker.seat = Seat(*seat)
    elif _is_default_distribution(config) and (get_option(config, "targets") or find_project_file(config)):
        config.option.dist = "worksteal"  # each worker keeps to one run of tests, and so builds few decoders


def _is_default_distribution(config: pytest.Config) -> bool:
    chosen, used = (getattr(each, "dist", None) for each in (config.known_args_namespace, config.option))
    return (chosen, used) == ("no", "load") and find_spec("xdist.scheduler.worksteal") is not None


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """pytest-xdist's, for each worker that it starts."""
    from .workers import seat_of

    node.workerinput[_SEAT] = tuple(seat_of(node.gateway.spec, node.nodemanager.specs))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """pytest-xdist's, for each worker that ends."""
    if message := getattr(node, "workeroutput", {}).get(_WORKER_ERROR):
        pytest.exit(message, returncode=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> Generator[None, None, None]:
    """Before other plugins, so that -k, -m and --lf apply to the laws too."""
    config, project = session.config, find_project_file(session.config)
    if project or has_setting_options(config):
        from .collection import law_items

        try:
            items += law_items(session, project, _names_only_files(config))
        except DecoderCheckError as error:
            if not hasattr(config, "workeroutput"):
                pytest.exit(f"decodercheck: {error}", returncode=2)
            # pytest-xdist reports a worker's exit as a crash, so the controller exits instead.
            config.workeroutput[_WORKER_ERROR] = f"decodercheck: {error}"
            items.clear()
    return (yield)


def pytest_collection_finish(session: pytest.Session) -> None:
    """`session.items` is now the final selection, and is the same on every worker."""
    if marked_items := [item for item in session.items if item.get_closest_marker("decodercheck")]:
        from .collection import record_selection

        record_selection(marked_items)


def _names_only_files(config: pytest.Config) -> bool:
    """`pytest tests/test_one.py` asks for that file alone."""
    asked = config.args_source is pytest.Config.ArgsSource.ARGS
    return asked and not any(Path(config.invocation_params.dir, arg).is_dir() for arg in config.args)
