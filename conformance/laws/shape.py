"""Outputs have the right shape and dtype, and are finite."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from ..adapters import AdapterError, Misbehaviour, NotApplicable, Unsupported
from ..adapters.errors import is_out_of_memory
from ..bans import BAN_CEILING
from ..cases import Plan
from ..causes import Cause, Explanation
from ..claims import Claim, Finite, Holds
from ..reference.spec import WEIGHT_FIELDS, Spec
from ..reports import Unusual
from ..trial import Trial, run_forward
from .registry import law

# Each field, and what it decides of the weights.
_SIZES = {
    "ff_width": "inner_width",
    "activation": "is_gated",
    "kv_heads": "key_value_width",
    **{field: field for field in ("experts", "qk_norm", "conv_width", "adapter_width")},
}
_BANNED_TOKENS = Unusual(
    id="banned_tokens",
    description="Some tokens are banned: their logits are -inf, or low enough to have no probability.",
    confirm="banned_tokens = true",
)


def _right_shape(trial: Trial) -> Holds:
    traits = trial.subject.traits
    got = list(trial.forward(trial.inputs).values.shape)
    expected = [*got[:2], traits.output_width or traits.input_width or got[2]]
    if traits.input_width and not traits.output_width and not trial.subject.declared("width"):
        expected = got  # it may end in a projection of its own
    elif not traits.output_width and (vocab := trial.subject.declared("vocab")):
        expected[2] = vocab
    return Holds(got == expected, f"the output is {got}, expected {expected}")


@law("shape.output", Plan(regimes=("own",), reach="far"))
def output(trial: Trial) -> Iterator[Claim]:
    """There must be one output for each row and position, of the declared width."""
    yield _right_shape(trial)


@law("shape.single_token", Plan(regimes=("own",), reach="short", max_length=1))
def single_token(trial: Trial) -> Iterator[Claim]:
    """A single token must be a valid input."""
    yield _right_shape(trial)


@law("shape.blocks", Plan(regimes=("own",), reach="short"))
def blocks(trial: Trial) -> Iterator[Claim]:
    """Every block and sublayer must return the shape that the block was given."""
    sites = {
        site: block.site
        for block in trial.subject.blocks
        for site in (*(sublayer.exit for sublayer in block.sublayers if not block.opaque), block.site)
    }
    seen = trial.observe(sites)
    for site, block in sites.items():
        got, expected = list(seen[site].output.shape), list(seen[block].input.shape)
        yield Holds(got == expected, f"it returned {got}, expected {expected}", site)


@law("shape.weights", Plan(regimes=("own",), reach="short", max_length=1, optional=True))
def weights(trial: Trial) -> Iterator[Claim]:
    """The weights must make up the sublayers that the spec describes."""
    subject = trial.subject
    if not (subject.given_spec and subject.spec) or subject.traits.is_export:
        raise NotApplicable("It applies to decoders that are given --spec, and whose weights can be read.")
    if subject.adapter.spec:
        yield from _compare_weight_fields(subject.given_spec, subject.adapter.spec)
        return
    found = subject.weight_map
    if isinstance(found, str) and isinstance(found := subject.free_map, str):
        raise Unsupported(found)
    both = found.spec.model_copy(update=subject.spec.stated())
    for field, size in _SIZES.items():
        stated, held = getattr(both, size), getattr(found.spec, size)
        if field in subject.spec.model_fields_set:
            yield Holds(stated == held, f"by the spec's {field}, {size} is {stated}; by the weights it is {held}")
    yield from _compare_weight_fields(subject.given_spec, found.spec)


def _compare_weight_fields(expected: Spec, actual: Spec) -> Iterator[Claim]:
    for field in WEIGHT_FIELDS:
        if field in expected.model_fields_set and (field != "norm_bias" or actual.norm == "layer"):
            stated, held = getattr(expected, field), getattr(actual, field)
            message = f"the spec has {field} = {stated}, and the weights have {held}".lower()
            cause = Explanation(Cause.HEAD_TIED) if field == "tie_embeddings" and held else None
            yield Holds(stated == held, message, explanation=cause)


@law("shape.dtype", Plan(regimes=("own",), reach="short", max_length=3))
def dtype(trial: Trial) -> Iterator[Claim]:
    """The output must keep the decoder's dtype, though logits may be float32."""
    got = trial.forward(trial.inputs).values.dtype
    upcast_logits = bool(trial.subject.traits.vocab) and got == torch.float32
    yield Holds(got == trial.dtype or upcast_logits, f"the output is {got}, expected {trial.dtype}")


@law("shape.finite", Plan(regimes=("random", "own", "huge_scores", "tiny_inputs"), essential=True))
def finite(trial: Trial) -> Iterator[Claim]:
    """Every output must be finite, except the logit of a banned token."""
    output = trial.forward(trial.inputs)
    is_broken = ~(output.values.amax(-1).isfinite() & output.values.amin(-1).isfinite())
    if output.banned is not None and not trial.case.wide:
        with suppress(Unsupported):  # an overflow or an underflow to -inf is no ban, and float64 does not have it
            exact = run_forward(trial.subject.variants.get(trial.case.regime, wide=True).fresh(), trial.inputs)
            is_broken |= (output.banned & (exact > BAN_CEILING)).any(-1)
    broken = is_broken.nonzero().tolist()
    yield Finite(not broken, "position {1} of row {0} is not finite".format(*broken[0]) if broken else "")
    if output.banned is not None and trial.subject.traits.vocab:
        declared = trial.subject.declared("banned_tokens")
        yield Holds(declared is not False, "the spec has banned_tokens = false, and some logits are -inf or as low")
        if declared is None:
            trial.unusual.append(_BANNED_TOKENS)


@law("shape.cache", Plan(regimes=("own",), reach="short", cuts="chunks"))
def cache(trial: Trial) -> Iterator[Claim]:
    """The cache must grow by each chunk, and each step must return that chunk's outputs."""
    session, end = trial.session(trial.inputs), 0
    for size in trial.case.chunks:
        trial.decode(trial.inputs.span(end, end + size), [size], session)
        end += size
        yield Holds(session.length() in (None, end), f"after {end} tokens the cache holds {session.length()}")


@law("shape.width", Plan(regimes=("own",), reach="short", max_length=3))
def width(trial: Trial) -> Iterator[Claim]:
    """Hidden states of the wrong width must be refused, not broadcast."""
    right = trial.subject.traits.input_width
    if not right:
        raise NotApplicable("It applies to decoders that take hidden states.")
    # Idiomatic torch broadcasts a width of 1, so that is a fault only against a spec that states the width.
    for wrong in (right + 1, 2 * right, *([1] if trial.subject.declared("width") else [])):
        inputs = replace(trial.inputs, x=trial.normal(trial.case.batch, trial.case.length, wrong))
        try:
            trial.adapter.forward(*inputs.copied(trial.dtype))
            refused = False
        except Misbehaviour as harm:
            raise Misbehaviour(f"it takes width {right}, and given width {wrong}, {harm}") from None
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, AdapterError):
                raise
            refused = True
        yield Holds(refused, f"it takes width {right}, and accepted width {wrong}")
