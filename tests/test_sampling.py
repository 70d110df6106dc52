"""A plain module's own loop: finding its convention, and what it draws."""

import pytest
import styles
import torch
from helpers import laws_with, result_of, tiny

from decodercheck import check, preset
from decodercheck.faults import FAULTS
from decodercheck.reference import Decoder

SAMPLING = {"sampling.temperature", "sampling.top_k", "sampling.top_p", "sampling.combined"}
WITHOUT_TOP_P = {"cache.generate", "sampling.temperature", "sampling.top_k"}


def checked(module, laws=("sampling", "cache.generate"), **options):
    return check(module, laws=laws, profile="quick", **options)


class Nano(styles.Model):
    """Returns the prompt too, and is greedy only by top_k=1."""

    read = -1

    def pick(self, probabilities):
        return torch.multinomial(probabilities, num_samples=1)

    @torch.no_grad()
    def generate(self, idx, max_new_tokens, temperature=1.0, top_k=None):
        for _ in range(max_new_tokens):
            logits = self(idx)[:, self.read] / temperature
            if top_k is not None:
                logits[logits < logits.topk(min(top_k, styles.V)).values[:, [-1]]] = -torch.inf
            idx = torch.cat([idx, self.pick(logits.softmax(-1))], 1)
        return idx


class Exponential(Nano):
    """Never calls multinomial."""

    def pick(self, probabilities):
        return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1, True)


class Sorting(styles.Model):
    """Returns the new tokens, takes one row, and has top-k and top-p on by default."""

    def generate(self, tokens, num_tokens, temperature=0.6, top_k=5, top_p=0.9, do_sample=True, eos_id=3):
        assert len(tokens) == 1
        prompt_length = tokens.shape[1]
        for _ in range(num_tokens):
            ranked, order = (self(tokens)[0, -1] / temperature).topk(top_k)
            shares = ranked.float().softmax(-1)
            shares = shares.masked_fill(shares.cumsum(-1) - shares > top_p, 0)
            token = order[torch.distributions.Categorical(shares).sample() if do_sample else 0]
            if token == eos_id:
                break
            tokens = torch.cat([tokens, token.view(1, 1)], 1)
        return tokens[:, prompt_length:]


class AlwaysRandom(Nano):
    def generate(self, idx, max_new_tokens):
        return super().generate(idx, max_new_tokens)


@pytest.mark.parametrize(
    ("build", "dtype", "passed"),
    [
        (Nano, "float32", WITHOUT_TOP_P),
        (Nano, "float16", WITHOUT_TOP_P),
        (Exponential, "float32", WITHOUT_TOP_P),
        (Sorting, "float32", {"cache.generate", "sampling.stop"} | SAMPLING),
        (Sorting, "bfloat16", {"cache.generate", "sampling.stop"} | SAMPLING),
        (lambda: tiny("llama"), "bfloat16", {"cache.generate"} | SAMPLING),
        (lambda: Decoder(preset("llama", output="probabilities")), "float32", {"cache.generate"} | SAMPLING),
        (AlwaysRandom, "float32", {"cache.generate"}),
    ],
)
def test_correct_loops_pass_or_are_skipped(build, dtype, passed):
    report = checked(build(), dtype=dtype)
    assert laws_with(report, "pass") == passed and not laws_with(report, "fail") | laws_with(report, "error"), report


def test_a_loop_that_reads_the_wrong_position_fails():
    model = Nano()
    model.read = 0
    assert result_of(checked(model), "cache.generate").status == "fail"


@pytest.mark.parametrize("base", [Nano, Exponential])
@pytest.mark.parametrize("law", ["sampling.temperature", "sampling.top_k"])
def test_a_wrong_setting_fails_its_own_law(base, law):
    class Wrong(base):
        def generate(self, idx, max_new_tokens, temperature=1.0, top_k=None):
            if law == "sampling.temperature":
                return super().generate(idx, max_new_tokens, 1.0, top_k)
            return super().generate(idx, max_new_tokens, temperature, top_k and top_k + 1)

    assert laws_with(checked(Wrong(), "sampling"), "fail") == {law}


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if SAMPLING & set(fault.laws)])
def test_each_fault_is_shown_under_its_own_law_in_bfloat16(name):
    report = check(FAULTS[name].build(), laws="sampling", dtype="bfloat16")
    assert tuple(first.law for first, *_ in report.faults) == FAULTS[name].laws
