"""The machine that times are taken on, and fixed work that shows how fast it is just now."""

import math
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch.nn import functional

from ..adapters import Traits
from ..adapters.devices import can_compute
from ..adapters.timing import Stopwatch
from ..reports import Machine

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LOOKS, _LOOK_SECONDS = 2, 0.1
_PRIVATE_BYTES = 2**20  # a core's own cache; the next is shared with whatever else runs on the host
_UNCACHED_BYTES = 2**27


def cores() -> list[int]:
    process = psutil.Process()
    return process.cpu_affinity() if hasattr(process, "cpu_affinity") else list(range(psutil.cpu_count() or 1))


def idle_cores() -> int:
    """A thread that has to share its core makes all the others wait, up to a thousand times as long."""
    most = 0.0
    for _ in range(_LOOKS):
        busy = psutil.cpu_percent(_LOOK_SECONDS, percpu=True)
        most = max(most, sum(1 - busy[core] / 100 for core in cores() if core < len(busy)))
        if round(most) >= torch.get_num_threads():
            break
    return max(1, round(most))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.dict(os.environ, dict.fromkeys(_THREAD_VARIABLES, str(count))):  # for native code
            yield
    finally:
        torch.set_num_threads(before)


def describe_machine(devices: list[str]) -> Machine:
    cpuinfo = Path("/proc/cpuinfo")
    fields = (
        dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpuinfo.read_text(), re.M))
        if cpuinfo.exists()
        else {}
    )
    processor = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields:  # a virtual machine gives several generations one name
        processor += f" (family {fields['cpu family']}, model {fields.get('model')})"
    gpus = [torch.cuda.get_device_name(each) for each in devices if each.startswith("cuda") and can_compute(each)]
    gpu = ", ".join(dict.fromkeys(gpus)) or None
    return Machine(processor=processor, cores=len(cores()), threads=torch.get_num_threads(), gpu=gpu)


def _size_class(traits: Traits) -> int:
    """Reading as much as its weights meets the caches as it does. A small change of size must keep the name."""
    size = traits.weights * traits.dtype.itemsize
    return min(2 ** math.ceil(math.log2(size)), _UNCACHED_BYTES) if size > _PRIVATE_BYTES else 0


def yardsticks(subjects: list[Traits]) -> dict[str, Callable[[], float]]:
    """Each gives its seconds. Baselines hold their times by name, so other work needs another name."""
    device = next((each.device for each in subjects if each.device != "cpu" and can_compute(each.device)), "cpu")
    stopwatch, side = Stopwatch(device), 256 if device == "cpu" else 2048
    ones = partial(torch.ones, dtype=torch.float32, device=device)
    vector, rows, matrix = ones(64), ones(16, 64), ones(side, side)
    work: dict[str, Callable[[], object]] = {
        "calls": lambda: [functional.silu(vector + vector).view(8, 8) for _ in range(50)],
        "threads": lambda: [rows.softmax(-1) for _ in range(50)],  # twice as slow when the host parts the cores
        "products": lambda: matrix @ matrix,
    }
    for size in {_size_class(each) for each in subjects} - {0}:
        work[f"cache of {size}" if size < _UNCACHED_BYTES else "memory"] = ones(size // 4).sum

    def timed(call: Callable[[], object]) -> Callable[[], float]:
        def seconds() -> float:
            with stopwatch:
                call()
            return stopwatch.read()

        return seconds

    return {name: timed(call) for name, call in work.items()}
