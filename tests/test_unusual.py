"""Published designs that look like mistakes pass, are listed as unusual, and can be pinned by a spec."""

import itertools
import math
import runpy
from pathlib import Path

import pytest
import styles
import torch
from helpers import EXAMPLES, laws_with, run_law

from decodercheck import Spec, check, preset, write_report
from decodercheck.adapters import Adapter, Limits, Session, Traits
from decodercheck.reference import Decoder
from decodercheck.reference.spec_file import parse_toml

TinyGPT = runpy.run_path(str(EXAMPLES / "tiny_gpt.py"))["TinyGPT"]


class Sampling(TinyGPT):
    ban, top_p_first, uses_gumbel, offset = None, False, False, -20

    def forward(self, tokens, cache=None):
        logits, cache = super().forward(tokens, cache)
        logits = logits + self.offset  # so that a banned token, read as 0, would be the likeliest
        return logits if self.ban is None else logits.masked_fill(torch.arange(100) % 7 == 3, self.ban), cache

    def generate(self, tokens, max_new_tokens, temperature=1.0, top_k=None, top_p=1.0):
        for _ in range(max_new_tokens):
            logits = self(tokens)[0][:, -1]
            scores = logits / temperature if temperature else logits
            ranked, order = (logits if self.top_p_first else scores).softmax(-1).sort(descending=True)
            is_excluded = (ranked.cumsum(-1) - ranked >= top_p) | (torch.arange(100) >= (top_k or 100))
            scores = scores.masked_fill(is_excluded.scatter(-1, order, is_excluded), -math.inf)
            if not temperature:
                token = scores.argmax(-1, keepdim=True)
            elif self.uses_gumbel:
                token = (scores - torch.rand_like(scores).log().neg().log()).argmax(-1, keepdim=True)
            else:
                token = scores.softmax(-1).multinomial(1)
            tokens = torch.cat([tokens, token], 1)
        return tokens


def build_sampling(**attributes):
    torch.manual_seed(0)
    model = Sampling(layers=1)
    vars(model).update(attributes)
    return model


def build_deepnorm(scales):
    class Block(styles.PreNorm):
        def forward(self, x, keep=None):
            x = self.n1(self.scale * x + self.attention(x, keep))
            return self.n2(self.scale * x + self.mlp(x))

    model = styles.Model(Block)
    for block, scale in zip(model.blocks, itertools.cycle(scales)):
        block.scale = scale
    return model


@pytest.mark.parametrize(
    ("build", "law", "design", "forbidding_spec"),
    [
        (lambda: build_sampling(ban=-math.inf), "shape.finite", "banned_tokens", Spec(banned_tokens=False)),
        (lambda: build_deepnorm([4**0.25]), "residual", "skip_scale", Spec(norm_placement="post")),
        (lambda: styles.Model(styles.Parallel), "residual", "parallel_block", Spec(norm_placement="pre")),
        (lambda: build_sampling(top_p_first=True), "sampling", "top_p_first", Spec(sampling_order="temperature_first")),
        (
            lambda: build_sampling(top_p_first=True, uses_gumbel=True),
            "sampling.combined",
            "top_p_first",
            Spec(sampling_order="temperature_first"),
        ),
    ],
)
def test_an_unusual_design_passes_until_a_spec_forbids_it(build, law, design, forbidding_spec):
    options = {"laws": law, "profile": "quick", "save_to": None}
    report = check(build, **options)
    (unusual,) = report.unusual
    assert report.verdict == "pass" and unusual.id == design and f"UNUSUAL  {unusual.description}" in str(report)
    confirmed = check(build, spec=Spec(**parse_toml(unusual.confirm)), **options)
    assert confirmed.verdict == "pass" and not confirmed.unusual
    assert check(build, spec=forbidding_spec, **options).verdict == "fail"


@pytest.mark.parametrize("kind", ["json", "html", "junit", "markdown"])
def test_every_report_lists_what_is_unusual(kind):
    write_report(check(build_sampling(ban=-math.inf), laws="shape.finite", profile="quick"), "report", kind)
    assert "Some tokens are banned" in Path("report").read_text()


@pytest.mark.parametrize(("ban", "dtype"), [(-math.inf, "float32"), (-math.inf, "bfloat16"), (-1e9, "float32")])
def test_a_ban_costs_no_law(ban, dtype):
    laws = {"causal.future", "causal.training", "cache.steps", "cache.generate", "grad.layers", "grad.backward"}
    laws |= {f"sampling.{name}" for name in ("temperature", "top_k", "top_p", "combined")}
    assert laws_with(check(build_sampling(ban=ban), laws=list(laws), profile="quick", dtype=dtype), "pass") == laws


@pytest.mark.parametrize("ban", [-math.inf, -1e9, -1e4])
def test_a_ban_hides_no_fault(ban):
    model = build_sampling(ban=ban)
    model.blocks[0].attention.register_forward_hook(
        lambda module, inputs, output: (output[0] * (1 + 1e-3 * (inputs[1] is not None)), output[1])
    )
    assert run_law(model, "cache.steps").status == "fail"
    assert run_law(build_sampling(ban=ban), "parity.forward", against=build_sampling()).status == "fail"


def test_an_underflow_to_minus_infinity_is_no_ban():
    class LogOfSoftmax(styles.Model):
        def forward(self, tokens):
            return (super().forward(tokens) * 30).softmax(-1).log()

    assert check(LogOfSoftmax, laws="shape.finite", profile="quick").verdict == "fail"


def test_a_skip_scale_in_some_blocks_only_is_a_fault():
    assert check(build_deepnorm([1.0, 1.5]), laws="residual.equation", profile="quick").failures[0].layer == 1


def test_a_skip_that_is_added_twice_is_no_deepnorm():
    class AddsTwice(styles.PreNorm):
        def forward(self, x, keep=None):
            x = self.n1(x + (x + self.attention(x, keep)))
            return self.n2(x + (x + self.mlp(x)))

    assert check(styles.Model(AddsTwice), laws="residual.equation", profile="quick").verdict == "fail"
    assert check(build_deepnorm([2.0]), laws="residual.equation", profile="quick").verdict == "pass"


@pytest.mark.parametrize("spec", [preset("gpt2", activation="gelu"), Spec(heads=4)])
def test_a_decoder_that_bans_tokens_has_parity_with_its_spec(spec):
    laws = {"parity.forward", "parity.cached", "grad.parity", "grad.training"}
    assert (
        laws_with(check(build_sampling(ban=-math.inf, offset=0), spec=spec, laws=list(laws), profile="quick"), "pass")
        == laws
    )


def test_the_reference_has_deepnorm_and_either_sampling_order():
    spec = preset("original", skip_scale=1.5, sampling_order="top_p_first")
    report = check(Decoder(spec), laws=["residual", "sampling.combined"], profile="quick")
    assert len(laws_with(report, "pass")) == 4 and not report.unusual
    assert not check(Decoder(spec), spec=Spec(skip_scale=1), laws="residual", profile="quick")


@pytest.mark.parametrize("leaks", [False, True])
def test_a_session_may_return_one_position_on_any_step(leaks):
    example, step_numbers = runpy.run_path(str(EXAMPLES / "tiny_gpt.py")), itertools.count()
    model = example["build_with_fault" if leaks else "build"]()

    class Steps(Session):
        cache = None

        def step(self, chunk, keep=None):
            logits, self.cache = model(chunk, self.cache)
            return logits[:, -1:] if next(step_numbers) % 5 == 0 else logits

    class Engine(Adapter):
        traits = Traits(name="engine", vocab=100, weights=70_000, limits=Limits(length=128))

        def forward(self, x, keep=None, memory=None):
            return model(x)[0]

        def session(self, batch, memory=None):
            return Steps()

    report = check(Engine(), laws=["cache", "causal.cached"], save_to=None)
    assert laws_with(report, "fail") == ({"cache.chunked"} if leaks else set())
    assert {"causal.cached", "cache.reset"} <= laws_with(report, "pass")
