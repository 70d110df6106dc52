"""Other people's conventions are found by probing, and no guess excuses a fault."""

import foreign
import pytest
import styles
import torch
from helpers import families_held, laws_with, result_of
from torch import nn

from decodercheck import DecoderCheckError, Spec, check, export, identify, preset

INSIDES = {"causal.blocks", "causal.diagonal", "residual.identity", "residual.equation", "norm.moments"}


def quick(model, **options):
    return check(model, profile="quick", **options)


def broken(model, law, **options):
    """The layer that is blamed, or None."""
    result = quick(model, laws=law, **options).results[0]
    assert result.status == "fail", result
    return result.layer


@pytest.mark.parametrize("style", foreign.ALL)
@pytest.mark.lengthy
def test_correct_decoders_pass_with_no_glue(style):
    build, families, said = foreign.ALL[style]
    report = quick(build, caller_passes_mask=style.startswith("mask"))
    assert report.verdict == "pass", report
    assert said in report.subjects[0].convention
    assert laws_with(report, "pass") >= INSIDES and families_held(report) >= set(families.split())
    assert ("cache.steps" in laws_with(report, "pass")) == ("cache" in families and style != "single tokens")


def test_the_report_says_that_causality_is_the_callers():
    report = quick(foreign.CallerMasks, laws="causal.future", caller_passes_mask=True)
    assert report.verdict == "pass" and "causal only because it is given mask" in report.subjects[0].notes[0]
    (failure,) = quick(foreign.CallerMasks, laws="causal.future").failures
    assert failure.cause_id == "mask_missing" and "--caller-passes-mask" in failure.fix


@pytest.mark.parametrize("reader", foreign.READERS)
def test_a_layer_that_ignores_the_callers_mask_is_found(reader):
    model = foreign.CallerMasks(reader=reader)
    model.layers[1].attention.read = lambda scores, mask: scores
    assert broken(model, "causal.future", caller_passes_mask=True) == 1


@pytest.mark.parametrize("reach", [[0, 5], [1, 1]], ids=["lost in one layer", "off by one"])
def test_a_decoders_own_faulty_mask_is_not_covered_with_ours(reach):
    class OwnMask(foreign.Stack):
        def forward(self, tokens, mask=None):
            x, ones = self.tokens(tokens), torch.ones(tokens.shape[1], tokens.shape[1])
            for layer, ahead in zip(self.layers, reach, strict=True):
                x = layer(x, ones.tril(ahead) if mask is None else mask)
            return self.head(x)

    assert broken(OwnMask, "causal.future") == (reach[0] == 0)


@pytest.mark.parametrize(
    "own", [lambda model, ones: ones.triu(), lambda model, ones: ones.tril() if model.training else None]
)
def test_a_mask_that_is_reversed_or_only_for_training_is_a_fault(own):
    class OwnMask(foreign.Stack):
        def forward(self, tokens, mask=None):
            ones = torch.ones(tokens.shape[1], tokens.shape[1])
            return self.head(self.hidden(tokens, own(self, ones) if mask is None else mask))

    assert broken(OwnMask, "causal.future") == 0


def test_one_rows_pads_used_for_all_are_found():
    class FirstRow(styles.Model):
        def forward(self, tokens, mask=None):
            assert mask is None or mask.shape == tokens.shape
            return self.head(self.hidden(tokens, None if mask is None else mask[:1]))

    assert check(FirstRow, laws="padding.contents").verdict == "fail"


def test_source_pads_that_only_the_encoder_hides_are_found():
    model = foreign.Translator()
    for layer in model.decoder.layers:
        layer.cross.read = lambda scores, mask: scores
    assert broken(model, "cross.pads") == 0


def test_what_is_not_driven_is_named():
    class Steps(styles.Model):
        def forward(self, tokens, mems=None):
            return super().forward(tokens)

    assert "mems" in quick(Steps, laws="shape.dtype").subjects[0].notes[0]


def test_an_explicit_refusal_of_one_token_is_a_limit():
    class Trains(styles.Model):
        def forward(self, tokens):
            assert tokens.shape[1] > 1
            return super().forward(tokens)

    report = quick(Trains)
    assert report.verdict == "pass" and "at least 2 tokens in a whole pass" in report.subjects[0].limits


def test_a_store_that_is_never_written_is_a_fault():
    class Forgets(styles.StartPos):
        def forward(self, tokens, start_pos):
            x = self.tokens(tokens)
            return self.head(self.blocks[1](self.blocks[0](x, start_pos), start_pos))

    model = Forgets()
    for block in model.blocks:
        block.attention.forward = lambda x, start, own=block.attention: styles.Attention.forward(own, x)
    assert quick(model, laws="cache.steps").verdict == "fail"


def test_the_last_position_alone_does_not_end_a_block():
    class Last(styles.NoBlockModules):
        def forward(self, tokens):
            x = self.tokens(tokens)
            for attention, feed_forward in self.layers:
                x = x + attention(x)
                x = x + feed_forward(x)
            return self.head(self.norm(x[:, -1]))

    report = quick(Last)
    assert report.verdict == "pass" and "residual.equation" in laws_with(report, "pass")


def test_a_norm_that_no_layer_applies_is_found_where_blocks_are_no_modules():
    model = styles.NoBlockModules()
    for _, feed_forward in model.layers:
        feed_forward.forward = feed_forward[1].forward
    assert broken(model, "norm.applied") == 0


def test_a_mask_of_the_loss_is_not_taken_for_padding():
    class Weighs(styles.Model):
        def forward(self, tokens, targets=None, mask=None):
            logits = super().forward(tokens)
            if targets is None:
                return logits
            losses = nn.functional.cross_entropy(logits.mT, targets, reduction="none")
            return logits, (losses if mask is None else losses * mask).sum()

    report = quick(Weighs, laws=["padding", "shape.dtype"])
    assert report.verdict == "pass" and "padding" not in families_held(report)


def test_attention_across_the_batch_is_not_excused_as_time_first():
    class Forgot(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack, self.encoder = foreign.Stack(), foreign.torch_encoder()

        def forward(self, tokens):
            x = self.stack.tokens(tokens) + self.stack.positions(torch.arange(tokens.shape[1]))
            return self.encoder(x, nn.Transformer.generate_square_subsequent_mask(len(x)))

    assert quick(Forgot, laws="batch").verdict == "fail"


def test_the_nan_on_the_encoders_fast_path_is_found():
    report = quick(foreign.torch_encoder(batch_first=True), laws="padding.contents")
    assert "not finite" in report.failures[0].reason


def test_a_nan_under_another_form_of_mask_is_noted():
    decoder = nn.TransformerDecoder(foreign.torch_layer(nn.TransformerDecoderLayer, batch_first=True), 2)
    report = quick(decoder, laws="padding")
    assert report.verdict == "pass" and "into NaN" in report.subjects[0].notes[-1]


@pytest.mark.parametrize(
    ("law", "read"),
    [
        ("cross.pads", lambda scores, mask: scores),
        ("cross.source", lambda scores, mask: scores.masked_fill(torch.ones_like(scores).tril() == 0, -1e9)),
    ],
)
def test_cross_attention_is_checked_behind_an_encoder(law, read):
    model = foreign.Translator()
    model.decoder.layers[1].cross.read = read
    assert broken(model, law) == 1


def test_a_lost_skip_is_found_where_forward_is_called_directly():
    model = foreign.CallsForward()
    block = model.blocks[1]
    block.forward = lambda x: block.mlp.forward(block.n2.forward(x + block.attention.forward(block.n1.forward(x))))
    assert broken(model, "residual.identity") == 1


@pytest.mark.parametrize("join", [lambda x, y: y, lambda x, y: 0.9 * x + y], ids=["lost", "scaled"])
def test_a_wrong_skip_is_found_where_blocks_are_no_modules(join):
    model = foreign.Lists()
    model.join = lambda layer, x, y: join(x, y) if layer == 1 else x + y
    assert broken(model, "residual.equation") == 1


def test_every_layer_of_paired_modules_is_a_block():
    model = foreign.Pairs()
    model.layers[2][1].forward = lambda x, own=model.layers[2][1]: own.inner(own.norm(x))
    assert broken(model, "residual.identity") == 2


def test_blocks_that_are_no_modules_are_mapped_to_the_reference():
    report = quick(foreign.Pairs, spec=preset("gpt2", activation="gelu", positions="none"), laws="parity")
    assert laws_with(report, "pass") >= {"parity.forward", "parity.blocks"}


def test_a_norm_that_is_a_function_is_checked_and_left_as_it_was(monkeypatch):
    def rms_norm(x):
        return x * torch.rsqrt(x.square().mean((-2, -1), keepdim=True) + 1e-6)

    monkeypatch.setattr(foreign, "rms_norm", rms_norm)
    layer_norm = nn.functional.layer_norm
    assert broken(styles.Model(foreign.FunctionNorms), "norm.tokens") == 0
    assert foreign.rms_norm is rms_norm and nn.functional.layer_norm is layer_norm


def test_a_weighted_skip_is_a_choice_unless_a_spec_forbids_it():
    model = styles.Model()
    block = model.blocks[1]
    block.forward = lambda x, keep: 0.8 * (h := x + block.attention(block.n1(x))) + 0.6 * block.mlp(block.n2(h))
    assert quick(model, laws="residual")
    assert broken(model, "residual.equation", spec=Spec(norm_placement="pre")) == 1


@pytest.mark.parametrize("style", [foreign.SetUp, foreign.MaskedSteps, foreign.OwnClass, foreign.Refed])
def test_a_faulty_cache_is_found_in_each_style(style):
    class Restarts(style):
        def run(self, tokens, places, *others, **named):
            self.positions.forward = lambda _: self.positions.weight[: len(places)]
            return super().run(tokens, places, *others, **named)

    assert quick(Restarts, laws="cache.steps").verdict == "fail"


def test_setting_a_cache_up_leaves_the_decoder_without_one():
    model = foreign.SetUp()
    assert quick(model, laws="cache")
    assert not hasattr(model.blocks[0].attention, "store")


@pytest.mark.lengthy
def test_a_convention_that_was_found_is_exported_or_refused():
    assert export(foreign.Translator, "model.onnx", profile="quick", laws="parity.forward")
    with pytest.raises(DecoderCheckError, match="every token so far"):
        export(foreign.Refed, "refed.onnx")


def test_a_tie_in_a_top_k_is_no_fault():
    class Ties(styles.Model):
        def forward(self, tokens):
            length = tokens.shape[1]
            scores = torch.ones(length, length).tril().log()
            chosen = scores.topk(min(length, 2), sorted=False).indices.clamp(max=torch.arange(length)[:, None])
            return self.head(self.hidden(tokens)[:, chosen].mean(2))

    result = result_of(check(Ties, laws="causal.prefix"), "causal.prefix")
    assert result.status == "pass" and "all but equal" in result.notes[0]


def test_an_argument_that_cannot_be_supplied_is_named():
    class NeedsAngles(styles.Model):
        def forward(self, tokens, freqs_cis):
            return super().forward(tokens) * freqs_cis[: tokens.shape[1], :1].real.view(-1, 1)

    with pytest.raises(DecoderCheckError, match=r"needs freqs_cis.*decodercheck init"):
        identify(NeedsAngles)
