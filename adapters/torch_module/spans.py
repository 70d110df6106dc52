"""Blocks that are no modules, as where one loop calls every norm and sublayer and adds their outputs itself."""

from collections.abc import Iterator

from torch import nn

from ..dataflow.nodes import Flow, Node, upstream
from ..dataflow.norms import find_norms
from ..dataflow.stream import StreamReader
from ..sites import Block
from .trace import Call, Span, Trace


def spanning_calls(trace: Trace) -> dict[Call, Block]:
    """Each block as one call, and as the flow of values alone shows it. Empty unless the ends of all can be seen."""
    flow = Flow([trace.input, *trace.nodes])
    if trace.output is None or trace.output not in flow.sources:
        return {}
    reader = StreamReader(flow, find_norms(flow), trace.output)
    found = {}
    for block in reader.blocks:
        if (call := _spanning(trace, flow, *reader.ends[block.site])) is None:
            return {}
        found[call] = block
    return found


def _spanning(trace: Trace, flow: Flow, first: Node, last: Node) -> Call | None:
    def is_(node: Node | None, end: Node) -> bool:
        return node is not None and node in flow.sources and flow.unshaped(node) is flow.unshaped(end)

    calls = [call for call in trace.root.walk() if call.end > call.start and call is not trace.root]
    inside = [call for call in calls if call.start > first.index]
    ending = next((call for call in inside if is_(call.output, last) and call.start <= last.index), None)
    end = max(last.index + 1, ending.end if ending else 0)
    entry = next((call for call in calls if is_(call.input, first) and call.end <= end), None)
    if entry is None or sorted(entry.input_shape[:-1]) != trace.grid:
        return None
    # The entry's input is overwritten to feed the block, so it must be the very tensor that the skip carries.
    if (first in upstream([last], since=first.index)) > (entry.input in upstream([last], since=entry.start)):
        return None
    children, shape = list(_within(trace.root, entry.start, end)), entry.input_shape
    # A slice, such as the last position, counts as the same value, so the shape must be the same too.
    taking = [call for call in inside if is_(call.input, last) and call.start >= end and call.input_shape == shape]
    around = [call for call in trace.root.walk() if is_(call.output, last) and call.output_shape == shape]
    if exit := ending or next(iter(taking or around), None):
        span = Span(entry.key, exit.key, last_takes=exit is not ending and exit in taking)
    elif children[-1].output_shape == shape:
        span = Span(entry.key, children[-1].key, last_takes=False, ends_early=True)
    else:
        return None
    name, members = f"{children[0].name} to {children[-1].name}", nn.ModuleList(call.module for call in children)
    return Call(
        name, members, entry.occurrence, entry.start, 1, entry.input, shape, end, last, shape, children, span=span
    )


def _within(call: Call, start: int, end: int) -> Iterator[Call]:
    for child in call.children:
        if start <= child.start < child.end <= end:
            yield child
        else:
            yield from _within(child, start, end)
