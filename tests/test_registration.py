"""`state.registered` fails for trainable tensors that `parameters()` omits, and for nothing else."""

import pytest
import torch
from helpers import run_law
from torch import nn
from torch.nn import functional

VOCAB_SIZE, WIDTH = 40, 16


class Decoder(nn.Module):
    """`build_extra(self)` is stored as a plain attribute, and `apply_extra(extra, x)` is added to the stream."""

    def __init__(self, build_extra, apply_extra):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCAB_SIZE, WIDTH), nn.Linear(WIDTH, VOCAB_SIZE)
        self.qkv, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.extra, self.apply_extra = build_extra(self), apply_extra

    def forward(self, input_ids):
        x = self.tokens(input_ids)
        x = x + self.output(functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True))
        return self.head(x + self.apply_extra(self.extra, x))


def call_first(extra, x):
    return extra[0](x)


def multiply(extra, x):
    return x @ extra


def capture_weight(model):
    weight = model.output.weight
    return [lambda x: x @ weight]


UNREGISTERED = {
    "module in a list": (lambda _: [nn.Linear(WIDTH, WIDTH, bias=False)], call_first),
    "parameter in a dict": (lambda _: {"gain": nn.Parameter(torch.ones(WIDTH))}, lambda extra, x: x * extra["gain"]),
    "module in a closure": (lambda _: [lambda x, layer=nn.Linear(WIDTH, WIDTH): layer(x)], call_first),  # noqa: B008
    "leaf attribute": (lambda _: torch.randn(WIDTH, WIDTH, requires_grad=True), multiply),
    "scaled parameter": (lambda _: nn.Parameter(torch.randn(WIDTH, WIDTH)) * 0.02, multiply),
}
CORRECT = {
    "constant table": (lambda _: torch.randn(WIDTH, WIDTH), multiply),
    "frozen module": (lambda _: [nn.Linear(WIDTH, WIDTH).requires_grad_(False)], call_first),
    "alias of a module": (lambda model: [model.output], call_first),
    "view of a parameter": (lambda model: model.output.weight.T, multiply),
    "parameter in a closure": (capture_weight, call_first),
    "discarded result": (lambda _: [nn.Linear(WIDTH, WIDTH)], lambda extra, x: (extra[0](x), x)[1]),
    "temporary leaf": (lambda _: None, lambda _, x: x * torch.tensor(0.5, requires_grad=True)),
}


@pytest.mark.parametrize("name", UNREGISTERED)
def test_unregistered_weights_fail(name):
    result = run_law(Decoder(*UNREGISTERED[name]), "state.registered")
    assert result.status == "fail" and "state_dict() omit a tensor" in result.reason


@pytest.mark.parametrize("name", CORRECT)
def test_constants_and_aliases_pass(name):
    assert run_law(Decoder(*CORRECT[name]), "state.registered").status == "pass"
