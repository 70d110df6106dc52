"""Matching two sets of weights by value."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from decodercheck.adapters import Adapter
from decodercheck.porting.matching import WeightMatch


class Holding(Adapter):
    def __init__(self, weights):
        self.weights = weights

    def named_weights(self):
        return self.weights, {}


def matched(ours, theirs):
    return WeightMatch(Holding(ours), Holding(theirs))


def drawn(width):
    weights = {name: torch.randn(rows, width) / 10 for name, rows in (("q", width), ("k", 16), ("v", 16))}
    return weights | {f"{name}_bias": torch.randn(len(each)) for name, each in weights.items()}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    width=st.sampled_from([8, 16, 64]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    ways=st.sets(st.sampled_from(["fused", "permuted", "transposed", "by head", "reversed"])),
    seed=st.integers(0, 100),
)
def test_any_mix_of_layouts_is_matched_and_a_stranger_is_not(width, dtype, ways, seed):
    torch.manual_seed(seed)
    source = drawn(width)
    groups = ["qkv"] if "fused" in ways else "qkv"
    port = {
        f"w{group}{end}": torch.cat([source[name + end] for name in group]) for group in groups for end in ("", "_bias")
    }
    for name, weight in port.items():
        weight = weight[torch.randperm(len(weight))] if "permuted" in ways else weight
        weight = weight.unflatten(0, (2, -1)) if "by head" in ways and weight.ndim > 1 else weight
        port[name] = weight.movedim(-1, 0).contiguous() if "transposed" in ways else weight
    ours, theirs = (source, port) if "reversed" in ways else (port, source)
    ours = {name: each.to(dtype) for name, each in ours.items()}
    match = matched(ours | {"ours": torch.randn(16, width) / 10}, theirs | {"theirs": torch.randn(16, width) / 10})
    assert (match.ours.unmatched, match.theirs.unmatched) == (["ours"], ["theirs"])
    assert {link.rounded or torch.float32 for link in match.links} == {dtype}


def test_stacked_layers_and_repeated_heads_are_matched():
    source = {f"{layer}.{name}": each for layer in range(3) for name, each in drawn(32).items()}
    port = {name: torch.stack([source[f"{layer}.{name}"] for layer in range(3)]) for name in drawn(32)}
    port["k"] = port["k"].unflatten(1, (2, 8)).repeat_interleave(2, 1)
    match = matched(port, source)
    assert not match.ours.unmatched and not match.theirs.unmatched


def test_a_change_in_value_is_told_from_a_copy():
    source = drawn(64) | {"gain": torch.randn(64) / 5}
    step = source["k"].abs().max() / 127
    port = source | {"q": source["q"] / 8, "gain": source["gain"] + 1, "k": (source["k"] / step).round().int() * step}
    changes = {link.ours: link.change for link in matched(port, source).links if link.change}
    assert changes.keys() == {"q", "gain", "k"}
    assert (changes["q"], changes["gain"]) == ("0.125 times the source's", "the source's plus 1")


def test_one_changed_value_leaves_its_row_without_a_partner():
    source = drawn(64)
    port = source | {"q": source["q"].clone()}
    port["q"][5, 50] += 1e-4
    assert "The source's tensors with no partner: q (row 5)." in matched(port, source).notes()


def test_a_row_of_zeros_that_equals_a_bias_does_not_hide_rounding():
    source = drawn(64) | {"zero_bias": torch.zeros(64)}
    source["q"][0] = 0
    match = matched({name: weight.bfloat16() for name, weight in source.items()}, source)
    assert match.roundings["q"] == torch.bfloat16 and match.is_copied


def test_a_weight_that_is_stored_in_two_dtypes_has_no_rounding():
    source = drawn(64)
    match = matched(source | {"q_copy": source["q"].bfloat16()}, source)
    assert not match.roundings and not match.is_copied
