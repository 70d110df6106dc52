"""Where values stop being finite."""

from collections.abc import Mapping

from .graph import Graph, reads
from .runtime import Value
from .signature import Signature
from .trace import every_value


def first_not_finite(graph: Graph, signature: Signature, feeds: Mapping[str, Value]) -> str | None:
    """The earliest value whose infinity or NaN reaches the output. A mask's infinity is not an overflow."""
    values, active = every_value(graph, feeds)[1], graph.downstream([signature.x.name])
    broken = {name for name in active & values.keys() if not values[name].isfinite().all()}
    chain, first = {signature.output.name} & broken, None
    for node in reversed(graph.nodes):
        if hit := chain.intersection(node.output):
            first = min(hit)
            chain |= broken.intersection(reads(node))
    return first
