"""What each of a graph's inputs and outputs is for, read from its name."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import TensorProto, ValueInfoProto

from ..errors import AdapterError
from .graph import FLOAT_TYPES
from .loading import BRANCH

_INPUTS = {
    "x": "(decoder_)?input_ids|inputs_embeds|tokens|token_ids|idx",
    "mask": "(decoder_)?attention_mask",
    "positions": "position_ids",
    "slots": "cache_position|input_pos",
    "count": "past_(seq_|sequence_)?len(gth)?|start_pos|.*cumulative_length",
    "total": "(total|current)_(seq|sequence)_len(gth)?|rope_context_length",
    "memory": "encoder_hidden_states",
    "memory_mask": "encoder_attention_mask",
    "branch": BRANCH,
    "zeros": "zeros|(num_)?logits_to_keep|.*_sliding_window_tensor",  # the last is only passed through
}
_OUTPUTS = ("logits", "last_hidden_state", "hidden_states", "output")
_DIRECTIONS = {"past", "present", "input", "output", "in", "out", "new", "next", "updated", "cache"}
_LISTED = 12
Key = tuple[str, ...]  # what a past input and its present output have in common


@dataclass(frozen=True)
class Port:
    name: str
    code: int
    shape: tuple[int | str, ...]  # empty also if it is not declared

    @classmethod
    def of(cls, value: ValueInfoProto) -> "Port":
        tensor = value.type.tensor_type
        sizes = (dim.dim_value or dim.dim_param for dim in tensor.shape.dim)
        # Some exporters write a fixed size as a name, and a free one as -1.
        shape = tuple(int(size) if str(size).isdecimal() else str(size) for size in sizes)
        return cls(value.name, tensor.elem_type, shape)

    @property
    def is_real(self) -> bool:
        return self.code in FLOAT_TYPES

    def fixed(self, axis: int) -> int | None:
        size = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return size if isinstance(size, int) else None

    def __str__(self) -> str:
        sizes = ", ".join(str(size or "?") for size in self.shape)
        return f"{self.name}: {TensorProto.DataType.Name(self.code).lower()}[{sizes}]"


@dataclass(frozen=True)
class Signature:
    roles: Mapping[Port, str]  # of the inputs that are not the cache
    output: Port
    pasts: Mapping[Key, Port]
    presents: Mapping[Key, Port]

    def port(self, role: str) -> Port | None:
        return next((port for port, its in self.roles.items() if its == role), None)

    @property
    def x(self) -> Port:
        port = self.port("x")
        assert port
        return port

    def describe(self) -> str:
        names = [port.name for port, role in self.roles.items() if "cache." not in port.name]
        return f"({', '.join(names + [f'{len(self.pasts)} cache tensors'] * bool(self.pasts))}) -> {self.output.name}"


def read_signatures(
    files: Sequence[tuple[Sequence[Port], Sequence[Port]]], names: Mapping[str, str], title: str
) -> list[Signature]:
    """From the inputs and outputs of each file. A decoding step may take a cache that only the prefill gives."""
    offered = {_key(port, names) for _, outputs in files for port in outputs}
    return [_signature(inputs, outputs, offered, names, title) for inputs, outputs in files]


def _signature(
    inputs: Sequence[Port], outputs: Sequence[Port], offered: Collection[Key], names: Mapping[str, str], title: str
) -> Signature:
    roles = {port: role for port in inputs if (role := _role(_renamed(port.name, names)))}
    pasts = {
        key: port
        for port in inputs
        if port not in roles and len(port.shape) > 2 and (key := _key(port, names)) and key in offered
    }
    unknown = [port for port in inputs if port not in roles and port not in pasts.values()]
    if len(unknown) == 1 and "x" not in roles.values():
        roles = {unknown.pop(): "x"} | roles
    named = [port for name in _OUTPUTS for port in outputs if _renamed(port.name, names) == name]
    others = [port for port in outputs if port.is_real and _key(port, names) not in pasts]
    output = next(iter(named or others), None)
    listing = f"\nIts inputs are:{_listed(inputs)}\nIts outputs are:{_listed(outputs)}"

    takes = [port for port in inputs if roles.get(port, "x") == "x" and port not in pasts.values()]
    if not any(len(port.shape) in (0, 3 if port.is_real else 2) for port in takes):
        raise AdapterError(
            f"{title} is not a decoder: it takes neither tokens [batch, length] nor hidden states [batch, length, "
            f"width].{listing}"
        )
    if output is None or not output.is_real or len(output.shape) not in (0, 2, 3):
        raise AdapterError(f"{title} is not a decoder: it returns neither logits nor hidden states.{listing}")
    if unknown or list(roles.values()).count("x") != 1:
        unnamed = [port for port in outputs if _key(port, names) not in pasts and port not in named]
        blanks = "".join(f'\n{json.dumps(name)} = ""' for name in _patterns([*(unknown or takes), *unnamed]))
        raise AdapterError(
            f"Some inputs of {title} have unfamiliar names, or it is not a decoder.{listing}\n"
            f"Fill this in and add it to pyproject.toml:\n\n[tool.decodercheck.onnx.names]{blanks}\n\n"
            "Choose from input_ids, inputs_embeds, attention_mask, position_ids, cache_position, past_length, "
            "total_sequence_length, encoder_hidden_states, past_key_values.*.key, past_key_values.*.value and zeros "
            "for inputs, and logits, present.*.key and present.*.value for outputs. * stands for the layer."
        )
    presents = {_key(port, names): port for port in outputs if port != output and port.is_real}
    return Signature(roles, output, pasts, presents | {k: p for p in outputs if (k := _key(p, names)) in pasts})


def _role(name: str) -> str | None:
    return next((role for role, pattern in _INPUTS.items() if re.fullmatch(pattern, name)), None)


def _renamed(name: str, names: Mapping[str, str]) -> str:
    for pattern, familiar in names.items():
        if familiar and (match := re.fullmatch(re.escape(pattern).replace(r"\*", r"(\d+)"), name)):
            return familiar.replace("*", ".".join(match.groups()))
    return name


def _key(port: Port, names: Mapping[str, str]) -> Key:
    name = re.sub("key_values|kv(?=[._])", "", _renamed(port.name, names).lower())
    return tuple(word for word in re.findall(r"[a-z]+|\d+", name) if word not in _DIRECTIONS) or ("cache",)


def _patterns(ports: Iterable[Port]) -> list[str]:
    """Names that differ only in a number become one, if they can be the layers of a cache."""
    groups: dict[str, list[str]] = {}
    for port in ports:
        pattern = re.sub(r"\d+", "*", port.name, count=1) if len(port.shape) > 3 else port.name
        groups.setdefault(pattern, []).append(port.name)
    return list(groups)


def _listed(ports: Sequence[Port]) -> str:
    more = [f"and {len(ports) - _LISTED} more"] * (len(ports) > _LISTED)
    return "".join(f"\n  {line}" for line in [*ports[:_LISTED], *more])
