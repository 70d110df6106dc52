"""How pytest-xdist's workers share a host's cores and GPUs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple


class Seat(NamedTuple):
    """A worker's place among those on its host."""

    number: int = 0
    of: int = 1


class Worker:
    seat: ClassVar[Seat] = Seat()
    has_chosen_gpu: ClassVar[bool] = False


def seat_of(spec: Any, specs: Sequence[Any]) -> Seat:
    """From execnet's specs. A worker that replaces a crashed one has its spec."""

    def host(each: Any) -> object:
        return each.ssh or each.vagrant_ssh or (each.socket or "").rpartition(":")[0], each.via

    beside = [each for each in specs if host(each) == host(spec)]
    return Seat(next((number for number, each in enumerate(beside) if each is spec), 0), len(beside))


def own_device(device: object) -> object:
    """Plain `cuda` is this worker's GPU. That is put first, so that every worker's report says cuda:0."""
    if str(device) != "cuda" or not Worker.seat.number or Worker.has_chosen_gpu:
        return device
    import torch

    if torch.cuda.is_initialized():  # the order has been read
        return f"cuda:{Worker.seat.number % torch.cuda.device_count()}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus := visible.split(",") if visible else list(map(str, range(torch.cuda.device_count()))):
        first = Worker.seat.number % len(gpus)
        os.environ["CUDA_VISIBLE_DEVICES"], Worker.has_chosen_gpu = ",".join(gpus[first:] + gpus[:first]), True
    return device


@contextmanager
def own_threads() -> Iterator[None]:
    """Each worker would take every core, and all would wait for one another's spinning threads."""
    import torch

    threads = torch.get_num_threads()
    if Worker.seat.of == 1 or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(max(1, threads // Worker.seat.of))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
