"""The spec that a decoder declares or shows, and how far it can be trusted."""

from contextlib import suppress
from typing import Any

from .adapters import Adapter, Structure
from .reference import Spec
from .reports.identity import FoundSpec, SpecSource
from .subject import Subject

_USE = "Correct it where you know better, save it as spec.toml, and give --spec spec.toml."
_DECLARED = "This is what its config or adapter says. Only `decodercheck check` shows whether the code agrees."
_FITTED = "It describes what the code does, faults included, and not what the code should do."
_BLIND = (
    "Fitting sees 12 tokens in three layers. It cannot find a window, a prefix, sparse blocks, soft caps, "
    "attention_scale, logit_scale or rope_scaling."
)
_MATCHES = "With it, the reference gave the decoder's outputs on one short input."
_DIFFERS = (
    "With it, the reference does NOT give the decoder's outputs, so any fitted value may be wrong. The decoder has "
    "a fault, or something that fitting cannot find."
)
_ROPE = ("rope_base", "rope_pairing", "rope_fraction", "rope_scaling", "rope_frequency_dtype")
# A fit states these only where it departs from their defaults.
_ALWAYS_FITTED = {"positions", "rope_base", "rope_pairing", "rope_fraction", "qk_norm", "output", "experts"}


def found_spec(adapter: Adapter, structure: Structure | None) -> FoundSpec:
    if adapter.spec:
        # To the reference, a field that is not stated has its default.
        return _found("declared", _values(adapter.spec), {}, _DECLARED, _USE)
    if adapter.traits.is_export or adapter.traits.is_native:
        return _partial(adapter, structure, "It declares none, and one is fitted only to a PyTorch module.")
    subject = Subject(adapter, spec=Spec(), against=None, seed=0)  # a spec that states nothing
    if isinstance(fit := subject.weight_map, str):
        return _partial(adapter, structure, fit)
    matches = False
    with suppress(Exception):  # the decoder's own
        matches = subject.mapped is not None
    doubted = {name for names in fit.unsettled.values() for name in names}
    doubted |= {*_ROPE, "sinusoids"} if "positions" in doubted else set()
    known = fit.spec.model_fields_set | _ALWAYS_FITTED | doubted
    values = {name: value for name, value in _values(fit.spec).items() if name in known}
    guesses = {name: value for name, value in values.items() if name in doubted and value is not None}
    settled = {name: value for name, value in values.items() if name not in doubted}
    return _found("fitted", settled, guesses, _FITTED, _MATCHES if matches else _DIFFERS, _BLIND, _USE)


def _values(spec: Spec) -> dict[str, Any]:
    """With derived sizes spelt out, and None for what has no effect, so that equal architectures are equal."""
    values = spec.model_dump() | {
        "kv_heads": spec.key_value_heads,
        "head_size": spec.head_width,
        "ff_width": spec.inner_width,
        "final_norm": spec.ends_in_norm,
    }
    applies = {
        _ROPE: spec.positions == "rope",
        ("rope_frequency_dtype",): spec.rope_frequency_dtype != "float64",
        ("rope_factor",): spec.rope_scaling != "none",
        ("sinusoids",): spec.positions == "sinusoidal",
        ("shared_norm",): spec.norm_placement == "parallel",
        ("norm_bias",): spec.norm == "layer",
        ("sparse_local",): bool(spec.sparse_block),
        ("active_experts", "renormalise_experts"): bool(spec.experts),
        ("skip_scale",): spec.skip_scale != 1,
        ("banned_tokens",): spec.banned_tokens,
        ("sampling_order",): spec.sampling_order != "temperature_first",
        ("counts_pads",): "counts_pads" in spec.model_fields_set,  # stating even its default asks more of a decoder
    }
    return values | {name: None for names, does in applies.items() if not does for name in names}


def _partial(adapter: Adapter, structure: Structure | None, why: str) -> FoundSpec:
    seen: dict[str, set[Any]] = {"vocab": {adapter.traits.vocab}, "width": {adapter.traits.input_width}}
    if structure:
        norms = [norm for norm in structure.norms if norm.on_stream]
        is_stack = structure.blocks and structure.blocks[0].site.layer is not None
        seen |= {
            "width": {structure.width or adapter.traits.input_width},
            "layers": {len(structure.blocks + structure.idle_blocks) if is_stack else None},
            "head_size": {each.head_size for each in structure.sublayers if each.exit.kind == "self-attention"},
            "norm": {"layer" if norm.centres else "rms" for norm in norms},
            "norm_eps": {norm.eps and float(f"{norm.eps:.6g}") for norm in norms},  # a graph stores it in float32
        }
    fields = {name: values.pop() for name, values in seen.items() if len(values) == 1 and None not in values}
    return _found("partial", fields, {}, why, "Its inputs and structure show only this much.")


def _found(source: SpecSource, fields: dict[str, Any], unsettled: dict[str, Any], *notes: str) -> FoundSpec:
    defaults = Spec().model_dump()
    usual = frozenset(name for name, value in fields.items() if value in (None, defaults[name]))
    return FoundSpec(source, fields, unsettled, usual, notes)
