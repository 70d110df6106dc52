import gc
import os
from dataclasses import replace
from itertools import groupby

import old_releases
import pytest
import torch

from decodercheck.options import PROFILES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--whole-budget", action="store_true", help="run every test, with the whole search")


def pytest_collection_modifyitems(config, items):
    """Of a lengthy test, CI runs every third case, or none if it has only one."""
    if config.getoption("whole_budget") or config.args_source == pytest.Config.ArgsSource.ARGS:  # tests were named
        return
    left_out = []
    for _, cases in groupby(items, lambda item: (item.path, item.originalname)):
        first, *others = cases
        if first.get_closest_marker("lengthy"):
            left_out += [each for index, each in enumerate(others, 1) if index % 3] if others else [first]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or every full collection would search all that has been imported


def pytest_unconfigure():
    gc.unfreeze()


def pytest_itemcollected(item):
    old_releases.mark(item)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.chdir(tmp_path)  # counterexamples are saved in the working folder
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _less_search(request, monkeypatch):
    """To keep CI short. The cases that always run are the same."""
    if not (request.config.getoption("whole_budget") or request.node.get_closest_marker("whole_budget")):
        monkeypatch.setitem(PROFILES, "default", replace(PROFILES["default"], law_work=5e8, examples=2))
