"""Arguments of a generation loop whose effect depends on earlier tokens: penalties and stop tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ..adapters import Unsupported
from ..cases import Plan
from ..claims import Claim, Close, Holds, Witness, rms
from ..trial import Inputs, Trial
from .registry import law

_PROMPT_LENGTH = 3
_MAX_ATTEMPTS = 8
_PLAN = Plan(min_length=10, max_length=12, regimes=("random",), reach="short", effort="few", optional=True)
_PENALTY = 1.5  # valid both as a divisor and as a subtrahend


def _draw_batch(trial: Trial) -> Inputs:
    """Several rows in every profile, since a loop may confuse the state of its rows."""
    return trial.draw(min(3, trial.subject.traits.limits.batch or 3), trial.case.length)


@law("sampling.penalty", _PLAN)
def check_penalty(trial: Trial) -> Iterator[Claim]:
    """A repetition penalty must lower the odds of repeated tokens, never raise them, and leave the others alone."""
    sampler = trial.adapter.sampler()
    names = sampler.list_penalties()
    tokens, _, memory = _draw_batch(trial).copied(trial.dtype)
    tokens[:, -2] = tokens[:, -3]  # a frequency penalty may start at the second occurrence
    prompt, continuation = tokens[:, :_PROMPT_LENGTH], tokens[:, _PROMPT_LENGTH:]
    baseline = sampler.record_scores(prompt, continuation, memory, {})
    is_repeated = functional.one_hot(tokens, baseline.shape[-1]).cumsum(1)[:, _PROMPT_LENGTH - 1 : -1] > 0
    for name in names:
        penalized = sampler.record_scores(prompt, continuation, memory, {name: _PENALTY})
        yield from _compare_odds(trial, baseline, penalized, is_repeated, f"{name}={_PENALTY}")


def _compare_odds(
    trial: Trial, baseline: Tensor, penalized: Tensor, is_repeated: Tensor, setting: str
) -> Iterator[Claim]:
    precision = torch.finfo(baseline.dtype)
    scores = torch.stack([baseline, penalized]).double()
    if (scores >= 0).all():  # probabilities, of which the subnormal ones are imprecise
        scores = scores.masked_fill(scores < precision.tiny, 0).log()
    is_finite = scores.isfinite().all(0)
    before, after = scores
    shift = (after - before).masked_fill(is_repeated | ~is_finite, torch.nan).nanmedian(-1, keepdim=True).values
    after, is_comparable = after - shift, is_finite & shift.isfinite()
    for mask, observed, description in (
        (is_comparable & ~is_repeated, after, "the log-odds among tokens that have not occurred"),
        (is_comparable & is_repeated, after.maximum(before), "the log-odds of a repeated token rose"),
    ):
        scale = rms((before.abs() + 1).where(mask, 0)) * max(1, precision.eps / trial.eps)
        yield Close(
            observed.where(mask, 0), trial.by_formula(before.where(mask, 0), scale), f"with {setting}, {description}"
        )
    # The effect is required only where it could show: a generated token is a candidate at the next step.
    is_observable = (is_repeated & before.isfinite()).any(-1)[:, 1:].all(1)
    yield Witness(is_observable, torch.zeros_like(is_observable))
    for row in is_observable.nonzero().flatten().tolist():
        yield Holds(not penalized[row].equal(baseline[row]), f"{setting} has no effect on row {row}")


@law("sampling.stop", _PLAN)
def check_stop_token(trial: Trial) -> Iterator[Claim]:
    """A stop token must end its own row for good, and change nothing before it or in another row."""
    sampler = trial.adapter.sampler()
    name = sampler.get_stop_argument()
    count = trial.case.length - _PROMPT_LENGTH
    for _attempt in range(_MAX_ATTEMPTS):  # greedy decoding often repeats one token, which looks like padding
        inputs = _draw_batch(trial).span(0, _PROMPT_LENGTH)
        prompt, _, memory = inputs.copied(trial.dtype)
        unstopped = trial.adapter.generate(prompt, count, memory)
        stop_tokens = {row: _select_stop_token(tokens, prompt) for row, tokens in enumerate(unstopped.tolist())}
        if any(token is not None for token in stop_tokens.values()):
            break
    else:
        raise Unsupported("Greedy decoding only repeats tokens, so the effect of a stop token cannot be observed.")
    unused_ids = trial.subject.token_ids[~torch.isin(trial.subject.token_ids, torch.cat([prompt, unstopped], 1))]
    pad_token = int(unused_ids[-1]) if len(unused_ids) else 0
    for row, stop_token in stop_tokens.items():
        if stop_token is None:
            continue
        # Alone, a row has no unfinished neighbor that would excuse continuing.
        for batch in (inputs, inputs.rows([row])):
            batch_prompt, _, memory = batch.copied(trial.dtype)
            expected = unstopped if batch is inputs else unstopped[[row]]
            rows = sampler.generate_until_stop(batch_prompt, count, memory, stop_token, pad_token)
            yield from _compare_rows(trial, batch, expected, rows, stop_token, f"{name}={stop_token}")


def _select_stop_token(tokens: list[int], prompt: Tensor) -> int | None:
    """An early token whose successors cannot be mistaken for padding."""
    # Loops differ on a stop token that the prompt contains.
    candidates = [token for token in (*tokens[1:-3], tokens[0]) if token not in prompt]
    return next((token for token in candidates if not _is_padding(tokens[tokens.index(token) + 1 :])), None)


def _compare_rows(
    trial: Trial, inputs: Inputs, unstopped: Tensor, rows: list[list[int]], stop_token: int, setting: str
) -> Iterator[Claim]:
    expected_rows, count = unstopped.tolist(), unstopped.shape[1]
    stop_indices = [[*tokens, stop_token].index(stop_token) for tokens in expected_rows]
    for row, (actual, expected, stop_index) in enumerate(zip(rows, expected_rows, stop_indices, strict=True)):
        message = f"with {setting}, row {row} is {actual}, and without a stop token it is {expected}"
        match_count = next(
            (i for i, pair in enumerate(zip(actual, expected, strict=False)) if pair[0] != pair[1]), None
        )
        match_count = min(len(actual), count) if match_count is None else match_count
        yield Holds(len(actual) <= count, message)
        # The stop token itself may be kept, dropped or replaced by padding.
        has_stopped = match_count > stop_index or (match_count == stop_index and _is_padding(actual[stop_index:]))
        if not has_stopped:
            yield Holds(match_count < len(actual), message)
            yield from _check_tie(trial, inputs.rows([row]), actual[: match_count + 1], message)
            continue
        # Simple loops let a finished row continue until every row has finished.
        continues = len(rows) > 1 and match_count >= max(stop_indices) and _is_padding(actual[match_count:])
        yield Holds(continues or _is_padding(actual[stop_index + 1 :]), message)


def _is_padding(tokens: Sequence[int]) -> bool:
    return len(set(tokens)) <= 1


def _check_tie(trial: Trial, inputs: Inputs, tokens: list[int], message: str) -> Iterator[Claim]:
    """The last of `tokens` must tie with the likeliest: removing finished rows from a batch changes the rounding."""
    prefix = torch.cat([inputs.x, inputs.x.new_tensor([tokens[:-1]])], 1)
    logits = trial.forward(replace(inputs, x=prefix))[:, -1:]
    yield Holds(0 <= tokens[-1] < logits.values.shape[-1] and bool(logits.scores[..., tokens[-1]].isfinite()), message)
    yield Close(logits.values - (logits.scores.max() - logits.scores[..., tokens[-1]]) / 2, logits, message)
