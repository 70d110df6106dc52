"""Timing a graph: the run alone, with its inputs bound before it and its outputs left on the device."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..errors import Unsupported
from ..protocol import Session
from ..timing import PARTS, Part, Phase, Shape, Timer, Usage
from .layout import Layout
from .runtime import Runner, as_tensor
from .session import GraphSession, Stage

if TYPE_CHECKING:
    from .adapter import GraphAdapter

Event = dict[str, Any]
# As onnxruntime runs by default, except that its threads rest between runs, while another target is timed.
_SPINNING = {"session.intra_op.allow_spinning": "1", "session.force_spinning_stop": "1"}
_CONTAINERS = ("If", "Loop", "Scan")  # their nodes have events of their own
_LEAST_TRACED = 0.5  # of the time, to nodes that the optimiser has left their names


def runners_to_time(adapter: "GraphAdapter", profile_to: Path | None = None) -> list[Runner]:
    """One for each stage."""
    runtime = replace(adapter.runtime, session_options=_SPINNING | dict(adapter.runtime.session_options))
    runners = [runtime.open(source, profile_to and profile_to / str(n)) for n, source in enumerate(adapter.sources)]
    return runners * (len(adapter.signatures) // len(runners))


class GraphTimer(Timer):
    adapter: "GraphAdapter"
    waits = False

    def __init__(self, adapter: "GraphAdapter", shape: Shape, runners: Sequence[Runner]) -> None:
        self._runners = runners
        super().__init__(adapter, shape)

    def _start(self) -> Session:
        self.adapter.session(self.shape.batch, self.memory)  # with no cache, this says so
        return self._open(self.adapter.layout)

    def _open(self, layout: Layout) -> GraphSession:
        runners = [runner.timed(self.stopwatch) for runner in self._runners]
        stages = [Stage(*each) for each in zip(self.adapter.signatures, runners, strict=True)]
        return GraphSession(stages, layout, self.shape.batch, self.memory, None)

    def _call(self, x: Tensor, session: Session | None) -> None:
        (session or self._open(self.adapter.anatomy.unshared_layout)).step(x)

    def usage(self) -> dict[Phase, Usage]:
        with tempfile.TemporaryDirectory() as folder:
            runners = runners_to_time(self.adapter, Path(folder))
            least, timer = (GraphTimer(self.adapter, shape, runners) for shape in (Shape(1, 1, 1), self.shape))
            least.prefill()  # its first node shows what the session holds at rest
            laps: dict[Phase, list[int]] = {phase: [] for phase in self.phases}
            for phase, watched in laps.items():
                for call in timer.calls_to_watch(phase):
                    before = timer.stopwatch.laps
                    call()
                    watched += range(before, timer.stopwatch.laps)
            sessions = dict.fromkeys(runner.session for runner in runners)
            runs = sorted((run for session in sessions for run in _runs(session)), key=lambda run: run[0])
        at_rest, parts = _bytes_in_use(runs[0][1][:1]) or 0, self._parts_of_nodes()
        usage = {}
        for phase, watched in laps.items():
            events = [event for lap in watched for event in runs[least.stopwatch.laps + lap][1]]
            peak = _bytes_in_use(events)
            usage[phase] = Usage(peak and timer._held_bytes() + max(peak - at_rest, 0), _seconds(events, parts))
        return usage

    def _held_bytes(self) -> int:
        """The weights, and a cache that lies in buffers of ours and not in the runtime's arena."""
        graph, session = self.adapter.graphs[0], self._session
        sizes = [each.nbytes for each in graph.weights.values()] + [len(e.raw_data) for e in graph.packed.values()]
        if isinstance(session, GraphSession) and session.layout.shared:
            sizes += [as_tensor(each).nbytes for each in session.cache.values()]
        return sum(sizes)

    def _parts_of_nodes(self) -> dict[str, Part]:
        parts: dict[str, Part] = {}
        for index, deployed in enumerate(self.adapter.graphs):
            with suppress(Unsupported):
                graph, ends = self.adapter.anatomy.readable(index), self.adapter.anatomy.insides(index).ends
                of_values: dict[str, Part] = {}
                for site in sorted((site for site in ends if site.kind in PARTS), key=lambda s: s.kind == "norm"):
                    first, last = ends[site]
                    made = {name for node in graph.computing([last], [first]).nodes for name in node.output}
                    of_values |= dict.fromkeys(made & graph.downstream([first]), PARTS[site.kind])
                if of_values:
                    parts |= {node.name: of_values.get(node.output[0], "other") for node in deployed.nodes}
        return parts


def _runs(session: Any) -> Iterator[tuple[int, list[Event]]]:
    """When each run started, in nanoseconds, and its nodes' events."""
    start, nodes = session.get_profiling_start_time_ns(), list[Event]()
    for event in json.loads(Path(session.end_profiling()).read_bytes()):
        if event["name"] == "model_run":
            yield start + 1000 * event["ts"], nodes
            nodes = []
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTAINERS:
            nodes.append(event)


def _bytes_in_use(events: Sequence[Event]) -> int | None:
    """The most after any node. Older releases do not record it."""
    return max((int(event["args"].get("mem_bytes_in_use", 0)) for event in events), default=0) or None


def _seconds(events: Sequence[Event], parts: dict[str, Part]) -> dict[Part, float] | None:
    """A fused node is named after one that it replaced, or else counts with the node before it."""
    seconds: dict[Part, float] = dict.fromkeys([*PARTS.values(), "other"], 0.0)
    part: Part = "other"
    traced = 0.0
    for event in events:
        name, taken = event["name"].removesuffix("_kernel_time"), event["dur"] / 1e6
        while name and name not in parts:
            name = name.rpartition("/")[0]
        part, traced = parts[name] if name else part, traced + taken * bool(name)
        seconds["norms" if "Normalization" in event["args"]["op_name"] else part] += taken
    return seconds if seconds["attention"] and traced > _LEAST_TRACED * sum(seconds.values()) else None
