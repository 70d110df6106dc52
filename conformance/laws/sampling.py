"""The decoder's own loop draws tokens as its settings say."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..adapters import Unsupported
from ..adapters.sampling import Draw, Setting, Settings, spelt
from ..cases import Plan
from ..claims import Claim, Close, Floor, Holds, Output, Witness, rms
from ..reference.sampling import distribution
from ..reports import Unusual
from ..trial import Trial
from .registry import law

_PLAN = Plan(max_length=4, regimes=("random",), reach="short", widen=True, effort="few")
_MOST_KEPT = 8
_DRAWS, _FALSE_ALARMS = 4096, 1e-9
_CHANCE = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * _DRAWS))  # the Dvoretzky-Kiefer-Wolfowitz bound
_MOST_WORK = 2e10  # multiplications, for the draws of one case
_TOP_P_FIRST = Unusual(
    id="top_p_first",
    description="Top-p is applied before the temperature, as in llama.cpp. transformers and vLLM apply it after.",
    confirm='sampling_order = "top_p_first"',
)


def _next_logits(trial: Trial, *settings: Setting) -> Output:
    """`[1, 1, vocab]`, after the first row."""
    if missing := [setting for setting in settings if setting not in trial.adapter.sampler().settings]:
        raise Unsupported(f"generate takes no {missing[0]}. Give it an argument of that name.")
    logits = trial.forward(trial.inputs.rows([0]))[:, -1:]
    if (logits.values >= 0).all() and abs(float(logits.values.double().sum()) - 1) < trial.subject.eps**0.5:
        logits = _logarithm(logits)  # the decoder ends in a softmax
    if not logits.values.isfinite().all():
        raise Unsupported("The logits are not finite.")
    return logits


def _logarithm(shares: Output) -> Output:
    def floor() -> Floor:
        return shares.floor()._replace(size=shares.floor().size / rms(shares.values))

    return Output.of(shares.values.double().log(), floor)


def _widest_gap(ranked: Tensor) -> int:
    """How many to keep so that no tie or rounding can change which they are. One would tell the least."""
    gaps = -ranked[: _MOST_KEPT + 1].diff()
    gaps = gaps[gaps.isfinite()]  # banned tokens come last
    count = int(gaps[1:].argmax()) + 2 if len(gaps) > 1 else 1
    if not len(gaps) or not gaps[count - 1]:
        raise Unsupported("The likeliest tokens are tied.")
    return count


@law("sampling.temperature", _PLAN)
def temperature(trial: Trial) -> Iterator[Claim]:
    """A temperature must divide the logits before the softmax."""
    logits = _next_logits(trial, "temperature")
    for value in (0.5, 2.0):
        yield from _draws_as_defined(trial, logits, {"temperature": value})


@law("sampling.top_k", _PLAN)
def top_k(trial: Trial) -> Iterator[Claim]:
    """Top-k must draw from exactly the k likeliest tokens, in their proportions."""
    logits = _next_logits(trial, "top_k")
    ranked = logits.scores.flatten().double().sort(descending=True).values
    return _draws_as_defined(trial, logits, {"top_k": _widest_gap(ranked)})


@law("sampling.top_p", _PLAN)
def top_p(trial: Trial) -> Iterator[Claim]:
    """Top-p must draw from the fewest likeliest tokens whose probabilities reach p, in their proportions."""
    logits = _next_logits(trial, "top_p")
    return _draws_as_defined(trial, logits, {"top_p": _telling_p(trial, logits.scores)})


@law("sampling.combined", _PLAN)
def combined(trial: Trial) -> Iterator[Claim]:
    """With both set, the temperature and top-p must be applied one after the other, in one order."""
    logits, declared = _next_logits(trial, "temperature", "top_p"), trial.subject.declared("sampling_order")

    def get_claims(*, top_p_first: bool) -> list[Claim]:
        claims: list[Claim] = []
        for value in (2.0, 0.5):
            p = _telling_p(trial, logits.scores / (1 if top_p_first else value))
            claims += _draws_as_defined(trial, logits, {"temperature": value, "top_p": p}, top_p_first=top_p_first)
        return claims

    claims = get_claims(top_p_first=declared == "top_p_first")
    if not (declared or _keeps_expected_tokens(claims)) and _keeps_expected_tokens(
        other := get_claims(top_p_first=True)
    ):
        trial.unusual.append(_TOP_P_FIRST)
        claims = other
    yield from claims


@law("sampling.min_p", replace(_PLAN, optional=True))
def check_min_p(trial: Trial) -> Iterator[Claim]:
    """Min-p must draw from the tokens that are at least p times as likely as the likeliest, in their proportions."""
    if "min_p" not in trial.adapter.sampler().settings:
        raise Unsupported("The module defines no generate that takes min_p.")
    logits = _next_logits(trial)
    ranked = logits.scores.flatten().double().sort(descending=True).values
    kept_count = _widest_gap(ranked)
    margin = float(ranked[kept_count - 1] - ranked[kept_count]) / 2
    if margin > 2 * trial.eps * (1 + float(ranked[: kept_count + 1].abs().max())):  # the threshold is rounded too
        min_p = math.exp(float(ranked[kept_count] - ranked[0]) + margin)
        yield from _draws_as_defined(trial, logits, {"min_p": min_p})


def _keeps_expected_tokens(claims: list[Claim]) -> bool:
    """Whatever their proportions. A token that is never drawn has a rarity of 0."""
    return all(claim.fact for claim in claims if isinstance(claim, Holds)) and all(
        isinstance(claim.observed, Tensor) and (claim.observed == 0).equal(claim.expected.values == 0)
        for claim in claims
        if isinstance(claim, Close)
    )


def _telling_p(trial: Trial, scores: Tensor) -> float:
    ranked = scores.flatten().double().softmax(0).sort(descending=True).values
    # p lies halfway through the last token's share, which must be more than a running sum can lose.
    count = _widest_gap(ranked[: int((ranked > _summing_error(trial.eps)).sum()) + 1].log())
    return float(ranked[:count].sum() - ranked[count - 1] / 2)


def _summing_error(eps: float) -> float:
    return min(16 * eps, eps**0.5 / 4)


def _draws_as_defined(trial: Trial, logits: Output, given: Settings, *, top_p_first: bool = False) -> Iterator[Claim]:
    prompt, _, memory = trial.inputs.rows([0]).copied(trial.dtype)
    draw, what = trial.adapter.sampler().draw(prompt, memory, given), f"with {spelt(given)}"
    settings = {"temperature": 1.0, **given}
    scores = logits.scores.flatten().double()
    if "min_p" in settings:
        settings["top_k"] = int((scores >= scores.max() + math.log(settings.pop("min_p"))).sum())
    expected = distribution(scores, **settings, top_p_first=top_p_first)  # type: ignore[arg-type]
    yield Holds(0 <= int(draw.tokens) < len(scores), f"{what}, it drew {int(draw.tokens)}, which is no token")
    if draw.probabilities is None:
        yield from _frequencies_fit(trial, logits, expected, given, what)
        return
    # Each token's rank tells it, since loops sort. The rarest may underflow, or fall to a top-p of 1.
    whole = distribution(scores, settings["temperature"]).sort(descending=True).values
    precision = torch.finfo(draw.probabilities.dtype)
    telling = whole > precision.tiny * math.e
    if list(given) == ["temperature"]:
        telling &= whole.flip(0).cumsum(0).flip(0) > _summing_error(precision.eps)
    yield Witness(telling[1:], torch.zeros_like(telling[1:]))
    yield from _probabilities_equal(trial, logits, draw, expected, telling, settings["temperature"], what)


def _probabilities_equal(
    trial: Trial, logits: Output, draw: Draw, expected: Tensor, telling: Tensor, temperature: float, what: str
) -> Iterator[Claim]:
    assert draw.probabilities is not None and draw.chosen is not None
    given = draw.probabilities[0].double()
    given = functional.pad(given, [0, max(0, len(expected) - len(given))])
    ours, theirs = _rarities(given), _rarities(expected)

    def output(values: Tensor) -> Output:
        def floor() -> Floor:
            with suppress(Exception):  # the loop may use a cache, and this notes if that is stored more coarsely
                trial.decode(trial.inputs.rows([0]), [trial.case.length])
            # The likeliest tokens have the largest logits, whose own rounding is above their row's.
            each = (logits.floor().size + trial.eps * logits.values.abs().max() / 2) / temperature + trial.eps
            return logits.floor()._replace(size=each * (values > 0).double().mean().sqrt(), self_measured=False)

        return Output.of(values.view(1, 1, -1), floor)

    observed = ours[given.argsort(descending=True)][: len(telling)][telling]
    wanted = theirs[expected.argsort(descending=True)][telling]
    counts = f"{int((given > 0).sum())} tokens kept, and {int((expected > 0).sum())} expected"
    yield Close(observed.view(1, 1, -1), output(wanted), f"the log-probabilities {what} ({counts})")
    # A loop that sorts must turn the place that it drew back into a token. The 1 gives a zero its scale.
    place, token = (functional.pad(each, [0, 1], value=1) for each in (ours[draw.chosen], theirs[draw.tokens]))
    yield Close(place.view(1, 1, -1), output(token), f"the drawn token's log-probability {what}")


def _rarities(probabilities: Tensor) -> Tensor:
    """1 for the likeliest token, more by its log-probability for a rarer one, and 0 for one that is never drawn."""
    return torch.where(probabilities == 0, 0, 1 + probabilities.max().log() - probabilities.log())


def _frequencies_fit(trial: Trial, logits: Output, expected: Tensor, settings: Settings, what: str) -> Iterator[Claim]:
    """For a loop whose probabilities cannot be seen."""
    if trial.subject.is_half and not trial.case.wide:
        raise Unsupported("Drawn tokens cannot tell a fault from half precision's rounding. Check in float32.")
    if trial.subject.traits.weights * trial.case.length * _DRAWS > _MOST_WORK:
        raise Unsupported(
            "Counting draws would take too long at this size. Draw with torch.multinomial, which is seen."
        )
    unchanged = distribution(logits.scores.flatten().double(), 1.0)
    could_show = (expected - unchanged).abs().sum() / 2 > 2 * _CHANCE  # if the setting were ignored
    yield Witness(could_show, torch.tensor(False))
    prompts, _, memory = trial.inputs.rows([0] * _DRAWS).copied(trial.dtype)
    tokens = trial.adapter.sampler().draw(prompts, memory, settings).tokens
    yield Holds(bool(((tokens >= 0) & (tokens < len(expected))).all()), f"{what}, it drew an id that is no token")
    frequencies = tokens.bincount(minlength=len(expected)) / _DRAWS
    yield Holds(not frequencies[expected == 0].any(), f"{what}, it drew a token that must be left out")
    missing = (frequencies == 0) & ((1 - expected) ** _DRAWS < _FALSE_ALARMS / len(expected))
    yield Holds(not missing.any(), f"{what}, {_DRAWS} draws never gave a token that is likely")
    gap = float((frequencies - expected)[expected.argsort(descending=True)].cumsum(0).abs().max())
    yield Holds(gap <= _CHANCE, f"{what}, the likeliest tokens' share of {_DRAWS} draws is off by {gap:.0%}")
