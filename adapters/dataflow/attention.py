"""What kind of sublayer some operators make up, and which of its matrices set the attention scores."""

from collections.abc import Sequence

from ..sites import SiteKind
from ..weights import RoleKind
from .nodes import Node, upstream

_RECURRENT = {"convolution", "cumsum", "stack"}


def is_attention_product(node: Node) -> bool:
    return node.op in ("bmm", "baddbmm") or "attention" in node.op


def kind_of(nodes: Sequence[Node]) -> SiteKind:
    ops = {node.op for node in nodes}
    if not any("attention" in op for op in ops):
        if ops & _RECURRENT and not any("softmax" in op for op in ops):
            return "sublayer"
        if sum(is_attention_product(node) and not node.matrices for node in nodes) < 2:
            return "feed-forward"
    reads_memory = any(parent.op == "memory" for node in nodes for parent in node.parents)
    return "cross-attention" if reads_memory else "self-attention"


def score_roles(nodes: Sequence[Node]) -> dict[str, RoleKind]:
    """The matrices that make queries and keys; and the last one too, if those also make the values."""
    products = [node for node in nodes if is_attention_product(node) and not node.matrices]
    projections = [node for node in nodes if node.matrices]
    if not products or not projections:
        return {}
    operands = [parent for node in products[:2] for parent in node.parents if parent.active and parent not in products]
    fused_kernel = "attention" in products[0].op
    makers = upstream(operands[:2], since=nodes[0].index).intersection(projections)
    values = upstream(operands[:3][-1:] if fused_kernel else operands[-1:], since=nodes[0].index)
    roles: dict[str, RoleKind] = {name: "attention_in" for node in makers for name in node.matrices}
    if not makers.isdisjoint(values):
        roles |= dict.fromkeys(projections[-1].matrices, "attention_out")
    return roles
