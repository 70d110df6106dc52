"""The other tools. Each gives named checks, which raise when they fail; a name with "twin" needs a correct model."""

from functools import partial

import torch

from .calling import Wrapped, full_mask, sample, with_other_future

# Tight ones among the tolerances in common use.
PLAIN_TOLERANCES = {torch.float32: {"rtol": 1e-5, "atol": 1e-5}, torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2}}
# Its defaults, and for bfloat16 the setting that its documentation gives.
PYTEST_TORCH_TOLERANCES = {torch.float32: {}, torch.bfloat16: {"rtol": 2e-2, "atol": 1e-2}}


def plain(model, twin, spec, dtype, seed):
    inputs = sample(spec, 2, 16, dtype, seed)
    tokens = inputs["input_ids"]
    close = partial(torch.testing.assert_close, **PLAIN_TOLERANCES[dtype])

    def padded():
        mask = torch.cat([torch.zeros(2, 3, dtype=torch.long), full_mask(inputs)], 1)
        longer = inputs | {"input_ids": torch.cat([torch.zeros_like(tokens[:, :3]), tokens], 1), "attention_mask": mask}
        close(model(**longer)[:, 3:], model(**inputs))

    checks = {
        "causal": lambda: close(model(**with_other_future(spec, inputs, 8))[:, :8], model(**inputs)[:, :8]),
        "padded": padded,
        "alone": lambda: close(model(**{name: each[1:] for name, each in inputs.items()}), model(**inputs)[1:]),
        "twin": lambda: close(model(**inputs), twin(**inputs)),
    }
    if model.has_cache:
        checks["cached"] = lambda: close(model.in_chunks(tokens, [8] + [1] * 8), model(tokens))
    return {name: torch.no_grad()(check) for name, check in checks.items()}


def pytest_torch(model, twin, spec, dtype, seed):
    import pytest_torch as pt

    inputs = sample(spec, 3, 40, dtype, seed)  # longer than its largest default chunk
    tokens, tolerance = inputs["input_ids"], PYTEST_TORCH_TOLERANCES[dtype]
    masked, padded = (inputs | {"attention_mask": full_mask(inputs)} for _ in range(2))
    padded["attention_mask"][0, :5] = padded["attention_mask"][1, -5:] = 0

    def early(**given):
        return model(**given)[:, :20]

    def loss(output, *_):
        return (output.float() - torch.linspace(-1, 1, output.size(-1))).square().mean()

    checks = {
        "contract": lambda: pt.check_inference_contract(model, inputs, devices=(), **tolerance),
        "right padding": lambda: pt.assert_padding_invariant(model, masked, **tolerance),
        "left padding": lambda: pt.assert_padding_invariant(model, masked, side="left", **tolerance),
        "causal": lambda: pt.assert_invariant(early, inputs, partial(with_other_future, spec, cut=20), **tolerance),
        "gradients": lambda: pt.assert_all_params_receive_grad(model, inputs, loss, ignore=["*.w_k.bias"]),
        "twin": lambda: pt.assert_matches_reference(model, twin, inputs, **tolerance),
        "twin, padded": lambda: pt.assert_matches_reference(model, twin, padded, **tolerance),
    }
    if spec.vocab:
        checks["mask"] = lambda: pt.assert_mask_invariant(model, padded, vocab_size=spec.vocab, **tolerance)
    if model.has_cache:
        checks["streaming"] = lambda: pt.assert_streaming_equivalent(
            model,
            model.step,
            tokens,
            init_state=model.start,
            chunk_sizes=[size for size in (1, 7, 32) if size >= (spec.prefix or 1)],
            equivalence=pt.StreamingEquivalence(**tolerance) if tolerance else None,
        )
        checks["twin, generated"] = lambda: pt.assert_generation_equal(
            model, twin, tokens[:, :8], generate=lambda each, prompt, count, _: each.greedy(prompt, count)
        )
    return checks


PEERS = {"allclose": plain, "pytest-torch": pytest_torch}


def failures(peer, build, host, dtype, seed, with_twin):
    """The names of the peer's checks that fail. Each check gets a new model, as under a fixture."""
    dtype = getattr(torch, dtype)
    twin = Wrapped(host.build(seed).to(dtype))

    def checks():
        return PEERS[peer](Wrapped(build().to(dtype)), twin, host.spec, dtype, seed)

    failed = []
    for name in checks():
        if with_twin or "twin" not in name:
            check = checks()[name]
            torch.manual_seed(seed)
            try:
                check()
            except Exception:  # a crash fails a test too
                failed.append(name)
    return failed
