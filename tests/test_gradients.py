"""The gradient laws on decoders that share no code with the reference."""

import copy

import pytest
import styles
import torch
from helpers import laws_with, result_of, tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

from decodercheck import check, preset
from decodercheck.faults import FAULTS
from decodercheck.reference import Decoder

ALONE = {"grad.future", "grad.layers", "grad.backward"}
EVERY = ALONE | {"grad.parity", "grad.checkpointing", "grad.training"}


def checked(module, laws="grad", **options):
    return check(module, laws=laws, profile="quick", **options)


@pytest.mark.parametrize("name", ["post-norm", "rezero", "time-first", "experts", "torch-decoder"])
def test_plain_modules_pass(name):
    report = checked(styles.WITH_BLOCKS[name]())
    assert laws_with(report, "pass") >= ALONE and not report.failures, report


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "bfloat16"), ("mixtral", "float32")])
def test_transformers_models_pass(name, dtype):
    assert laws_with(checked(tiny(name), dtype=dtype), "pass") == EVERY | {"grad.loss"}


def test_the_module_is_left_as_it_was():
    model = tiny("gpt2").eval()
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert checked(model).verdict == "pass"
    assert random_state.equal(torch.get_rng_state())
    assert not any(
        value is True for each in model.modules() for key, value in vars(each).items() if "checkpoint" in key
    )
    assert all(each.grad is None and each.requires_grad for each in model.parameters())
    assert all(each.equal(weights[name]) for name, each in model.state_dict().items())
    assert not any(each.training or each._forward_hooks or each._forward_pre_hooks for each in model.modules())


class WithoutGradients(styles.Model):
    forward = torch.no_grad()(styles.Model.forward)


class DetachedStaticCache(styles.Model):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.attention = styles.StaticCacheAttention()

    def forward(self, tokens, start_pos):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x, start_pos)
            block.attention.keys.detach_()
        return self.head(self.norm(x))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (WithoutGradients, "records no gradients"),
        (DetachedStaticCache, "static cache"),
        (lambda: styles.Model().requires_grad_(False), "frozen"),
    ],
)
def test_a_decoder_for_inference_is_skipped(build, reason):
    report = checked(build())
    assert laws_with(report, "skip") == EVERY | {"grad.loss"} and reason in result_of(report, "grad.layers").reason


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_another_decoder_is_an_oracle(dtype):
    model = styles.Model()
    report = checked(model, ["grad.parity", "grad.training"], against=copy.deepcopy(model), dtype=dtype)
    assert laws_with(report, "pass") == {"grad.parity", "grad.training"}, report


def test_an_oracle_without_gradients_is_no_error():
    model, other = styles.Model(), WithoutGradients()
    other.load_state_dict(model.state_dict())
    assert result_of(checked(model, "grad.parity", against=other), "grad.parity").status == "skip"


def test_a_decoder_that_trains_its_head_alone_can_be_checked():
    model = tiny("llama").requires_grad_(False)
    model.lm_head.requires_grad_()
    report = check(model, laws="grad")
    assert report.verdict != "fail" and not laws_with(report, "error"), report
    assert "frozen" in result_of(report, "grad.checkpointing").reason


def test_frozen_weights_are_legitimate():
    decoder = Decoder(preset("llama")).requires_grad_(False)
    decoder.blocks[1].requires_grad_()
    decoder.blocks[0].attention.value.requires_grad_()
    assert laws_with(checked(decoder), "pass") == EVERY


class Gelu(torch.autograd.Function):
    """The exact GELU, with the slope of its tanh form."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return nn.functional.gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.gelu_backward(gradient, *ctx.saved_tensors, approximate="tanh")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_faint_custom_backward_is_placed(dtype):
    model = styles.Model(layers=3)
    model.blocks[1].mlp[1].forward = Gelu.apply
    result = check(model, laws="grad.backward", dtype=dtype).results[0]
    assert (result.status, result.layer) == ("fail", 1) and "mlp" in result.evidence.site


@pytest.mark.parametrize("name", ["DetachedAttentionWeights", "DetachedNormStatistic", "FeedForwardWithoutGradient"])
@pytest.mark.parametrize("layer", [0, 1])
def test_the_layer_is_named(name, layer):
    result = checked(FAULTS[name].build(layer), FAULTS[name].laws[0], dtype="bfloat16").results[0]
    assert (result.status, result.layer) == ("fail", layer)


class Checkpointed(styles.Model):
    def __init__(self, **options):
        super().__init__()
        self.use_checkpoint, self.options = False, options

    def forward(self, tokens):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, **self.options) if self.use_checkpoint and self.options else block(x)
        return self.head(self.norm(x))


@pytest.mark.parametrize(("preserve_rng_state", "status"), [(True, "pass"), (False, "fail")])
def test_checkpointing_is_checked_where_training_needs_labels(preserve_rng_state, status):
    class NeedsLabels(Checkpointed):
        def forward(self, tokens, labels=None):
            assert labels is not None or not self.training
            return super().forward(tokens)

    model = NeedsLabels(use_reentrant=False, preserve_rng_state=preserve_rng_state)
    assert checked(model, "grad.checkpointing").results[0].status == status


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("options", "embeddings_learn", "status"),
    [
        ({"use_reentrant": True}, True, "pass"),
        ({"use_reentrant": False}, False, "pass"),
        ({"use_reentrant": True}, False, "fail"),
        ({"use_reentrant": False, "preserve_rng_state": False}, True, "fail"),
        ({}, True, "skip"),
    ],
)
def test_checkpointing_under_dropout(options, embeddings_learn, status):
    model = Checkpointed(**options)
    model.tokens.requires_grad_(embeddings_learn)
    assert checked(model, "grad.checkpointing").results[0].status == status
