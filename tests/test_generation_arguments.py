"""Penalties, min-p and stop tokens of a module's own generation loop."""

import pytest
import styles
import torch
from helpers import run_law


def apply_ctrl_penalty(logits, tokens, penalty):
    repeated = logits.gather(1, tokens)
    return logits.scatter(1, tokens, torch.where(repeated < 0, repeated * penalty, repeated / penalty))


def subtract_penalty(logits, tokens, penalty):
    return logits.scatter(1, tokens, logits.gather(1, tokens) - (penalty - 1))


def divide_by_penalty(logits, tokens, penalty):
    return logits.scatter(1, tokens, logits.gather(1, tokens) / penalty)


def sample_token(logits):
    return logits.softmax(-1).multinomial(1)


def sample_sorted(logits):
    probabilities, token_ids = logits.softmax(-1).sort(descending=True)
    return token_ids.gather(1, probabilities.multinomial(1))


def sample_exponential(logits):
    return (logits.softmax(-1) / torch.empty_like(logits).exponential_()).argmax(-1, True)


def select_greedy(logits):
    return logits.argmax(-1, True)


def build_penalized(penalize, select=sample_token, start=0):
    class Penalized(styles.Model):
        def generate(self, tokens, max_new_tokens, repetition_penalty=1.2):
            for _ in range(max_new_tokens):
                logits = penalize(self(tokens)[:, -1], tokens[:, start:], repetition_penalty)
                tokens = torch.cat([tokens, select(logits)], 1)
            return tokens

    return Penalized()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("select", [sample_token, sample_sorted, sample_exponential, select_greedy])
def test_penalty_sign_is_checked_under_each_selection(select, dtype):
    assert run_law(build_penalized(apply_ctrl_penalty, select), "sampling.penalty", dtype=dtype).status == "pass"
    assert run_law(build_penalized(divide_by_penalty, select), "sampling.penalty", dtype=dtype).status == "fail"


@pytest.mark.parametrize(
    ("penalize", "start", "status"),
    [
        (subtract_penalty, 0, "pass"),
        (apply_ctrl_penalty, 3, "pass"),  # generated tokens only
        (apply_ctrl_penalty, -2, "pass"),  # a window
        (lambda logits, *rest: apply_ctrl_penalty(logits.log_softmax(-1), *rest), 0, "pass"),
        (divide_by_penalty, 3, "fail"),
        (lambda logits, tokens, penalty: logits, 0, "fail"),
        (lambda logits, tokens, penalty: logits / penalty, 0, "fail"),
        (lambda logits, tokens, penalty: subtract_penalty(logits, tokens[:1].expand_as(tokens), penalty), 0, "fail"),
    ],
)
def test_penalty_forms(penalize, start, status):
    result = run_law(build_penalized(penalize, start=start), "sampling.penalty")
    assert result.status == status, result


@pytest.mark.parametrize(("is_relative", "status"), [(True, "pass"), (False, "fail")])
def test_min_p_is_relative_to_the_likeliest_token(is_relative, status):
    class MinP(styles.Model):
        def generate(self, tokens, max_new_tokens, min_p=0.1):
            for _ in range(max_new_tokens):
                probabilities = self(tokens)[:, -1].softmax(-1)
                maximum = probabilities.amax(-1, True)
                threshold = min_p * maximum if is_relative else maximum.clamp(max=min_p)
                tokens = torch.cat([tokens, (probabilities * (probabilities >= threshold)).multinomial(1)], 1)
            return tokens

    assert run_law(MinP(), "sampling.min_p").status == status


class Stopping(styles.Model):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant

    def generate(self, tokens, max_new_tokens, eos_token_id=None, pad_token_id=None):
        variant, start = self.variant, tokens.shape[1]
        finished = torch.zeros(len(tokens), 1, dtype=torch.bool)
        for _ in range(max_new_tokens):
            token = select_greedy(self(tokens)[:, -1])
            if eos_token_id is not None and variant != "ignored":
                if variant in ("padded", "not_latched"):
                    token = token.masked_fill(finished, pad_token_id)
                if variant == "single_row" and token.item() == eos_token_id:
                    break
                finished = (token == eos_token_id) | (finished & (variant not in ("not_latched", "simultaneous")))
            tokens = torch.cat([tokens, token], 1)
            if finished.any() if variant == "any_row" else finished.all():
                break
        if variant == "ragged":
            return [row[: [*row, eos_token_id].index(eos_token_id)] for row in tokens[:, start:].tolist()]
        return tokens


class StreamingStopList(styles.Model):
    def generate(self, tokens, max_new_tokens, stop_ids=()):
        for _ in range(max_new_tokens):
            token = select_greedy(self(tokens)[:, -1])
            if token.item() in stop_ids:
                return
            tokens = torch.cat([tokens, token], 1)
            yield token


@pytest.mark.parametrize("variant", ["padded", "continues", "simultaneous", "single_row", "ragged", "streaming"])
def test_stop_conventions_pass(variant):
    result = run_law(StreamingStopList() if variant == "streaming" else Stopping(variant), "sampling.stop")
    assert result.status == "pass", result


@pytest.mark.parametrize("variant", ["not_latched", "any_row", "ignored"])
def test_stop_faults_fail(variant):
    result = run_law(Stopping(variant), "sampling.stop")
    assert result.status == "fail" and "without a stop token" in result.reason, result
