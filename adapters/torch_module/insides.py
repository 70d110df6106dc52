"""A module's structure and the roles of its weights, from one trace."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from ..dataflow.attention import is_attention_product, score_roles
from ..dataflow.nodes import RESHAPING, Node
from ..sites import Block, Site, Structure
from ..weights import Role, RoleKind
from .blocks import BlockReader
from .encoder import is_within
from .function_calls import FunctionTaps
from .function_trace import FunctionTrace
from .functional_blocks import FunctionalReader
from .interception import Function
from .norm_sites import NORMALISING, RunNorm, affine_names, describe_norm, idle_norms, is_named_norm, norms_under
from .spans import spanning_calls
from .trace import Call, Span, Trace, is_matrix


@dataclass(frozen=True)
class Insides:
    structure: Structure
    roles: dict[str, Role]
    shapes: dict[tuple[str, int], tuple[int, ...]]  # of each call's input in the trace
    unused: list[str]  # matrices that no output depends on
    spans: dict[tuple[str, int], Span]  # of the blocks that are no modules
    functions: Mapping[str, nn.Module]  # the norms that are none
    taps: FunctionTaps | None = None  # if the sites were found from operators, not from module calls
    output_shapes: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)  # of those sites


def read_insides(trace: Trace, run_norm: RunNorm, dtype: torch.dtype, apart: tuple[str, ...]) -> Insides:
    """The modules that are set `apart` are no part of the decoder."""
    norm_calls = list(norms_under(trace.root, trace))
    reader = BlockReader(trace, set(norm_calls))
    idle = tuple(name for name in idle_norms(trace.root, trace) if not is_within(name, apart))
    stack, blocks = _stack(trace, reader, idle)
    outer_idle_norms = tuple(name for name in idle if not is_within(name, (call.name for call in stack)))
    if _has_functional_parts(trace, reader, stack, blocks):
        with suppress(Exception):  # UnreadableStream, or the subject's own in the second pass; the modules still count
            functional = FunctionalReader(FunctionTrace(trace), run_norm, dtype)
            if not any(block.opaque and not block.discarded for block in functional.blocks) or not blocks:
                return _read_functional_insides(functional, outer_idle_norms, reader.idle(stack), apart)

    layers = {each: block.site.layer for call, block in zip(stack, blocks, strict=True) for each in call.walk()}
    on_stream = {norm.site.name for block in blocks for norm in block.norms}
    norms = [
        describe_norm(
            call,
            Site(call.name, "norm", layers.get(call)),
            run_norm,
            dtype,
            on_stream=call.name in on_stream or call not in layers,
            traced_eps=trace.find_epsilon(trace.inside(call)),
        )
        for call in norm_calls
        if call.occurrence == 0
    ]
    after_stack = [node for node in trace.nodes[stack[-1].end :] if not trace.is_discarded(node)] if stack else []
    structure = Structure(
        stack[0].input_shape[-1] if stack else None,
        blocks,
        tuple(filter(None, norms)),
        normed_output=any(node.op in NORMALISING for node in after_stack)
        or any(call.start >= stack[-1].end and not trace.is_discarded(call.output) for call in norm_calls if stack),
        idle_norms=outer_idle_norms,
        idle_blocks=reader.idle(stack),
    )
    structure = _add_weight_usage(structure, trace, after_stack)
    roles = _roles(trace, structure, [nodes for call in stack for nodes in reader.attentions[call]])
    return Insides(
        structure,
        roles,
        {call.key: call.input_shape for call in (*trace.root.walk(), *stack)},
        _find_unused_matrices(structure, roles, apart),
        {call.key: call.span for call in stack if call.span},
        {call.name: call.module for call in norm_calls if isinstance(call.module, Function)},
    )


def _has_functional_parts(trace: Trace, reader: BlockReader, stack: list[Call], blocks: Sequence[Block]) -> bool:
    """Return whether the module calls leave out a layer, a sublayer, a norm of the stream or a norm's weights."""
    if not stack or not reader.functional_blocks.isdisjoint(stack) or _divides_layers_wrongly(blocks):
        return True
    if _attentions(trace, stack) == 0 < _attentions(trace, [trace.root]):
        return True
    if any(block.opaque for block in blocks):
        return False
    function_nodes = (node for call in reader.norms if isinstance(call.module, Function) for node in trace.inside(call))
    has_inline_norms = any(block.inline_norms and len(block.norms) < len(block.sublayers) for block in blocks)
    return has_inline_norms or any(node in trace.weight_slices for node in function_nodes)


def _read_functional_insides(
    reader: FunctionalReader, idle: tuple[str, ...], idle_blocks: tuple[Site, ...], apart: tuple[str, ...]
) -> Insides:
    trace = reader.trace
    norms = {norm.site.name: norm for norm in reversed(reader.norms.values())}  # a shared module's first call
    slices = dict.fromkeys(part for parts in trace.weight_slices.values() for part in parts)
    structure = Structure(
        reader.width,
        reader.blocks,
        tuple(norm for norm in reader.norms.values() if norms[norm.site.name] is norm),
        reader.normed_output,
        idle,
        idle_blocks,
    )
    structure = _add_weight_usage(structure, trace, [n for n in trace.nodes[reader.end_index :] if n in trace.used])
    names = {name for sublayer in structure.sublayers for name in sublayer.weight_slices}
    names |= {name for norm in structure.norms for _, name in norm.weights}
    structure = replace(
        structure, weight_slices=tuple(part for part in slices if part.name in names and part.name != part.parameter)
    )
    roles = _roles(trace, structure, reader.attentions)
    unused = _find_unused_matrices(structure, roles, apart)
    return Insides(structure, roles, reader.shapes, unused, {}, reader.replays, reader.taps, reader.output_shapes)


def _add_weight_usage(structure: Structure, trace: Trace, after_stack: list[Node]) -> Structure:
    applied = {name for node in trace.used for name in node.parameters}
    weights = dict(trace.root.module.named_parameters(remove_duplicate=False))
    in_use = {id(weights[name]) for name in applied & weights.keys()}
    return replace(
        structure,
        token_table=frozenset(
            name for node in trace.nodes if node.active and node.op in ("embedding", "index") for name in node.matrices
        ),
        head=frozenset(name for node in after_stack for name in node.matrices),
        idle_weights=frozenset(name for name, each in weights.items() if trace.used and id(each) not in in_use),
        biases=tuple(dict.fromkeys(_iter_biases(trace))),
    )


def _iter_biases(trace: Trace) -> Iterator[tuple[str, str]]:
    """Yield each matrix with the vector that is added to its product, by the operator itself or by the next."""
    for node, slices in trace.weight_slices.items():
        vectors = [part for part in slices if len(part.shape) == 1]
        if not node.active or len(vectors) != 1 or node.op not in ("add", "addmm"):
            continue
        product = node
        if node.op == "add":
            product = next(parent for parent in node.parents if parent.active)
            while product.op in RESHAPING and len(product.parents) == 1:
                product = product.parents[0]
        operands = [part for part in trace.weight_slices.get(product, ()) if product is not node or part != vectors[0]]
        if product.matrices and product.op != "embedding" and len(operands) == 1:
            yield operands[0].name, vectors[0].name


def _find_unused_matrices(structure: Structure, roles: Mapping[str, Role], apart: tuple[str, ...]) -> list[str]:
    matrices = [name for name, role in roles.items() if role.kind == "matrix"]
    return [name for name in matrices if name in structure.idle_weights and not is_within(name, apart)]


def _stack(trace: Trace, reader: BlockReader, idle: tuple[str, ...]) -> tuple[list[Call], tuple[Block, ...]]:
    stack = reader.find()
    blocks = tuple(reader.read(call, layer) for layer, call in enumerate(stack))
    spans = spanning_calls(trace) if _may_be_no_modules(trace, stack, blocks) else {}
    # Blocks that are not built alike may have been cut in the wrong places, which is no ground to blame a decoder.
    is_regular = len({len(block.sublayers) > 1 for block in spans.values()}) == 1
    if not is_regular or _attentions(trace, spans) < _attentions(trace, stack):
        return stack, blocks
    readings = (reader.read(call, layer) for layer, call in enumerate(spans))
    return list(spans), tuple(
        replace(block, lacks_norm=spans[call].lacks_norm, idle_norms=idle)
        for call, block in zip(spans, readings, strict=True)
    )


def _attentions(trace: Trace, calls: Iterable[Call]) -> int:
    nodes = (node for call in calls for node in trace.inside(call))
    return sum(node.active and not node.matrices and is_attention_product(node) for node in nodes)


def _may_be_no_modules(trace: Trace, stack: list[Call], blocks: Sequence[Block]) -> bool:
    """Whether the modules that were found miss some layers, hold them all, or are each half of one."""
    return _attentions(trace, stack) < _attentions(trace, [trace.root]) or _divides_layers_wrongly(blocks)


def _divides_layers_wrongly(blocks: Sequence[Block]) -> bool:
    kinds = [[each.exit.kind for each in block.sublayers] for block in blocks]
    halves = [["self-attention"], ["feed-forward"]] * (len(blocks) // 2)
    return kinds == halves or any(block.site.layer is None for block in blocks)


def _roles(trace: Trace, structure: Structure, attentions: list[list[Node]]) -> dict[str, Role]:
    root = trace.root.module
    # Only a matrix that is applied to the input may be redrawn. Any other might be a mask.
    kinds: dict[str, RoleKind] = {
        name: "matrix" for node in trace.nodes for name in node.matrices if "mask" not in node.op
    }
    for nodes in attentions:
        kinds |= score_roles(nodes)
    # Scaling the scores through a parameter that also holds other sublayers would scale those too.
    parameter_names = {part.name: part.parameter for part in structure.weight_slices}
    for sublayer in structure.sublayers:
        if not sublayer.weights or sublayer.exit.kind == "feed-forward":
            stacked = {parameter_names.get(name, "") for name in sublayer.weight_slices}
            kinds |= dict.fromkeys(stacked & kinds.keys(), "matrix")
    offsets = {norm.site.name: norm.gain_offset for norm in structure.norms}
    tables = {name for node in trace.nodes if node.op == "embedding" for name in node.matrices}
    vector_roles: dict[str, set[Role]] = {}
    for name, role in _iter_vector_roles(structure):
        vector_roles.setdefault(parameter_names.get(name, name), set()).add(role)
    roles: dict[str, Role] = {}
    for name, weight in root.named_parameters():
        path, _, leaf = name.rpartition(".")
        owner = root.get_submodule(path)
        if (isinstance(owner, nn.Embedding) or name in tables) and is_matrix(weight):
            roles[name] = Role("embedding", weight.shape[-1])
        elif name in kinds or (isinstance(owner, nn.Linear) and leaf == "weight"):
            roles[name] = Role(kinds.get(name, "matrix"), _fan_in(owner, weight))
        elif len(vector_roles.get(name, ())) == 1:
            (roles[name],) = vector_roles[name]
        elif (path in offsets or is_named_norm(owner)) and affine_names(owner).get("gain") == leaf:
            roles[name] = Role("gain", gain_offset=offsets.get(path, float(not weight.any())))
        elif weight.ndim == 1 and (leaf.endswith("bias") or path in offsets):
            roles[name] = Role("bias")
        else:
            roles[name] = Role("other")
    return roles


def _iter_vector_roles(structure: Structure) -> Iterator[tuple[str, Role]]:
    for norm in structure.norms:
        for role, name in norm.weights:
            yield name, Role("gain", gain_offset=norm.gain_offset) if role == "gain" else Role("bias")
    for _, name in structure.biases:
        yield name, Role("bias")


def _fan_in(owner: nn.Module, weight: torch.Tensor) -> int:
    if isinstance(owner, nn.Conv1d | nn.Conv2d):
        return math.prod(weight.shape[1:])
    if isinstance(owner, nn.Linear):
        return weight.shape[-1]
    # GPT-2's Conv1D and many experts store [in, out]. The larger size errs towards calm activations.
    return weight.shape[0] if hasattr(owner, "nf") else max(weight.shape[-2:])
