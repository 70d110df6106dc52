"""Every norm is the LayerNorm or RMSNorm that it is declared to be."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Block, NormSite, Sublayer, Unsupported
from ..cases import Plan
from ..causes import Cause, Explanation
from ..claims import Claim, Close, Holds, Identical, Output, rms
from ..formulas import cancellation, cancelling_offset, estimate_norm_error
from ..reference.norms import normalise
from ..subject import Subject
from ..trial import Trial
from .registry import law

# These laws set a norm's weights themselves, so regimes have nothing to add.
_WIDE_NORM, _AVERAGED_TOKENS = 1024, 32
_NORMS = Plan(regimes=("own",), reach="short", applies_to=("decoder", "norm", "add_norm"))
_ALONE = replace(_NORMS, widen=True)
_SKIPPED = Explanation(Cause.NORM_SKIPPED)
_STEPS = {
    "pre": ["norm", "sublayer"],
    "post": ["sublayer", "norm"],
    "sandwich": ["norm", "sublayer", "norm"],
    "parallel": ["norm", "sublayer"],
    "rezero": ["sublayer"],
}


def usual_size(trial: Trial) -> int:
    """Of an input that is large enough for epsilon not to count."""
    return 8 if trial.dtype == torch.float16 else 1024


def _each_norm(trial: Trial) -> Iterator[tuple[NormSite, Tensor]]:
    """With an input that is off centre."""
    size = usual_size(trial)
    inputs: dict[int, Tensor] = {}
    for norm in trial.subject.norms:
        if norm.width not in inputs:
            inputs[norm.width] = (trial.normal(trial.case.batch, trial.case.length, norm.width) + 0.5) * size
        yield norm, inputs[norm.width]


def run_norm(trial: Trial, norm: NormSite, x: Tensor, gain: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    weights = {}
    if norm.has_gain:
        weights["gain"] = (torch.ones(norm.width) if gain is None else gain) - norm.gain_offset
    if norm.has_bias:
        weights["bias"] = torch.zeros(norm.width) if bias is None else bias
    return trial.adapter.run_site(norm.site, x, weights)


def _formula(norm: NormSite, x: Tensor) -> Tensor:
    return normalise(x.double(), norm.eps or 0.0, centre=norm.centres)


def _attach_floor(trial: Trial, norm: NormSite, values: Tensor, scale: Tensor | None = None) -> Output:
    """As `Trial.by_formula`, but the noise floor also covers summing `norm.width` terms sequentially."""
    magnitude = rms(values) if scale is None else torch.maximum(scale, rms(values))
    return trial.by_formula(values, magnitude * (estimate_norm_error(norm.width, trial.eps) / trial.eps))


def _compare_spread(trial: Trial, norm: NormSite, x: Tensor, what: str) -> Close:
    """A rounded mean shifts all channels alike, so the offset does not amplify a sum's error in the output's spread."""
    output = run_norm(trial, norm, x).double()
    expected = rms(_formula(norm, x))
    amplification = cancellation(x, centres=True)
    error = estimate_norm_error(norm.width, trial.eps)
    # The shift adds its square to the variance.
    floor = expected * (trial.eps * amplification + error + (error * amplification) ** 2)
    spread = rms(output - output.mean(-1, keepdim=True))
    return Close(spread[..., None], trial.by_formula(expected[..., None], floor / trial.eps), what, norm.site)


def _equals_formula(trial: Trial, norm: NormSite, x: Tensor, what: str) -> Close:
    expected = _formula(norm, x)
    return Close(
        run_norm(trial, norm, x),
        _attach_floor(trial, norm, expected, rms(expected) * cancellation(x, centres=norm.centres)),
        what,
        norm.site,
    )


@law("norm.moments", _ALONE)
def moments(trial: Trial) -> Iterator[Claim]:
    """Before gain and bias, each token must have a mean square of 1, and under LayerNorm a mean of 0."""
    for norm, x in _each_norm(trial):
        y, size = run_norm(trial, norm, x).double(), cancellation(x, centres=norm.centres)
        expected = _attach_floor(trial, norm, rms(_formula(norm, x))[..., None])
        yield Close(rms(y)[..., None], expected, "the root mean square", norm.site)
        if norm.centres:
            one = torch.ones_like(y[..., :1])
            yield Close(y.mean(-1, keepdim=True) + one, _attach_floor(trial, norm, one, size), "the mean", norm.site)


@law("norm.shift", _ALONE)
def shift(trial: Trial) -> Iterator[Claim]:
    """LayerNorm must ignore a constant added to a token, and RMSNorm must not centre it."""
    for norm, x in _each_norm(trial):
        shifted = x + rms(x)[..., None].to(x.dtype)
        if norm.centres:
            before = _attach_floor(trial, norm, run_norm(trial, norm, x), cancellation(shifted, centres=norm.centres))
            yield Close(run_norm(trial, norm, shifted), before, "after a shift", norm.site)
        else:
            yield _equals_formula(trial, norm, shifted, "off centre")


@law("norm.scale", _ALONE)
def scale(trial: Trial) -> Iterator[Claim]:
    """Scaling a token must not change its norm."""
    for norm, x in _each_norm(trial):
        yield Close(
            run_norm(trial, norm, 4 * x),
            trial.by_formula(run_norm(trial, norm, x)),
            "at four times the size",
            norm.site,
        )


@law("norm.affine", _ALONE)
def affine(trial: Trial) -> Iterator[Claim]:
    """The gain must multiply each channel of the normalised token, and then the bias must be added."""
    for norm, x in _each_norm(trial):
        # In eighths, which every dtype holds exactly.
        gain = 1 + (trial.normal(norm.width) * 4).round() / 8 * norm.has_gain
        bias = (trial.normal(norm.width) * 4).round() / 8 * norm.has_bias
        expected = _formula(norm, x) * gain.double() + bias.double()
        size = rms(gain) * cancellation(x, centres=norm.centres)
        output = run_norm(trial, norm, x, gain, bias)
        yield Close(output, _attach_floor(trial, norm, expected, size), "with random weights", norm.site)
        if norm.width > _WIDE_NORM:
            yield _compare_mean_scale(trial, norm, gain, bias)


def _compare_mean_scale(trial: Trial, norm: NormSite, gain: Tensor, bias: Tensor) -> Close:
    """A sum's rounding differs by token, so averaging exposes a scale error below one token's noise floor."""
    generator = torch.Generator().manual_seed(trial.case.seed)
    x = torch.randn(1, _AVERAGED_TOKENS, norm.width, generator=generator).to(trial.subject.traits.dtype).to(trial.dtype)
    scales = rms(run_norm(trial, norm, x, gain, bias).double() - bias.double()) / rms(_formula(norm, x) * gain.double())
    one = torch.ones(1, 1, 1, dtype=torch.float64)
    sum_error = (estimate_norm_error(norm.width, trial.eps) - trial.eps) / _AVERAGED_TOKENS**0.5
    expected = trial.by_formula(one, one[0] * (1 + sum_error / trial.eps))
    return Close(scales.mean().view(1, 1, 1), expected, f"the mean scale of {_AVERAGED_TOKENS} tokens", norm.site)


@law("norm.tokens", replace(_NORMS, min_length=2))
def tokens(trial: Trial) -> Iterator[Claim]:
    """Each token must be normalised by its own statistics alone."""
    for norm, x in _each_norm(trial):
        others = 1 - 2 * x
        others[-1, 0] = x[-1, 0]
        before = trial.by_formula(run_norm(trial, norm, x))
        yield Identical(run_norm(trial, norm, others)[-1:, :1], before[-1:, :1], "among other tokens", norm.site)


@law("norm.epsilon", _ALONE)
def epsilon(trial: Trial) -> Iterator[Claim]:
    """The declared epsilon must be added to the variance, under the square root."""
    if all(norm.eps is None for norm in trial.subject.norms):
        raise Unsupported("No epsilon is declared. Give each norm an eps attribute, or norm_eps in --spec.")
    for norm, x in _each_norm(trial):
        if norm.eps:
            tiny = (x.double() / rms(x)[..., None] * norm.eps**0.5).to(x.dtype)
            yield _equals_formula(trial, norm, tiny, f"with a variance near the declared epsilon of {norm.eps:g}")


@law("norm.large", _NORMS)
def large(trial: Trial) -> Iterator[Claim]:
    """Large values must not overflow a norm, nor a large offset cancel its variance."""
    offset = cancelling_offset(trial.eps)
    for norm, x in _each_norm(trial):
        unit = x.double() / rms(x)[..., None]
        large = _equals_formula(trial, norm, (unit * 1000).to(x.dtype), "with values near 1,000")
        yield replace(large, explain=lambda: Explanation(Cause.NORM_OVERFLOW))
        shifted, what = (unit + offset).to(x.dtype), f"with an offset of {offset}"
        off_centre = _equals_formula(trial, norm, shifted, what)
        if not norm.centres:
            yield off_centre
            continue
        for claim in (off_centre, _compare_spread(trial, norm, shifted, f"the standard deviation, {what}")):
            yield replace(claim, explain=lambda: Explanation(Cause.ONE_PASS_VARIANCE))


@law("norm.applied", Plan(regimes=("own",), reach="short", max_length=1))
def applied(trial: Trial) -> Iterator[Claim]:
    """Every sublayer must have its norm, where the spec puts it."""
    subject, placement = trial.subject, trial.subject.declared("norm_placement")
    blocks = [block for block in subject.blocks if not block.opaque and not block.inline_norms]
    for block in blocks:
        is_sandwich = placement == "sandwich" or any(each.ends_in_norm for each in block.sublayers)
        has_own = len({norm.site.name for norm in block.norms}) >= len(block.sublayers)
        lacking = not has_own or (is_sandwich and not all(each.ends_in_norm for each in block.sublayers))
        unused = f"{', '.join(block.idle_norms)} is never applied, and a sublayer has no norm of its own"
        yield Holds(not (lacking and block.idle_norms), unused, block.site, _SKIPPED)
        yield Holds(not block.lacks_norm, "a sublayer lacks the norm that it has in other blocks", block.site, _SKIPPED)
        idle = f"the spec has QK-norm, and {', '.join(block.idle_norms)} is never applied"
        yield Holds(
            not (subject.declared("qk_norm") and block.idle_norms), idle, block.site, Explanation(Cause.QK_NORM)
        )
        if placement and block.site.layer is not None:
            yield _has_layout(subject, block, placement)
    structure = subject.adapter.structure()
    if blocks and not structure.normed_output:
        is_open = blocks[-1].steps[-1] in blocks[-1].sublayers
        by_default = placement not in (None, "post", "rezero") and subject.traits.vocab and is_open
        needs_one = subject.declared("final_norm") or (by_default and subject.declared("final_norm") is None)
        unused = "".join(f", and {name} is never applied" for name in structure.idle_norms[:1])
        is_fine = not (needs_one or (is_open and structure.idle_norms))
        yield Holds(is_fine, f"no norm follows the last block{unused}", None, _SKIPPED)


def _has_layout(subject: Subject, block: Block, placement: str) -> Holds:
    found = []
    for step in block.steps:
        # Where a post-norm block lacks a skip connection, the norm is found as the end of its sublayer.
        ends_in_norm = isinstance(step, Sublayer) and step.ends_in_norm and placement in ("sandwich", "post")
        found += ["sublayer" if isinstance(step, Sublayer) else "norm", *["norm"] * ends_in_norm]
    count = max(len(block.sublayers), 3 if subject.declared("cross_attention") else 2)
    expected = _STEPS[placement] * count
    fits = found == expected
    if placement == "parallel":  # in any order, and with one norm or with one each
        shared = subject.declared("shared_norm")
        if shared or (shared is None and len(block.norms) == 1):
            expected = ["norm", *["sublayer"] * count]
        fits = found[0] == "norm" and sorted(found) == sorted(expected)
    spare = found.count("norm") - expected.count("norm")
    explanation = None
    if found.count("sublayer") == count and spare <= 0:
        explanation = _SKIPPED if spare else Explanation(Cause.NORM_ORDER)
    message = f"it runs {', '.join(found)}; the spec's {placement} block runs {', '.join(expected)}"
    return Holds(fits, message, block.site, explanation)
