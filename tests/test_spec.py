import pytest
import torch

from decodercheck.adapters.reference import count_weights
from decodercheck.reference import Decoder, SpecError, load_spec, preset
from decodercheck.reference.presets import PRESETS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 30, "heads": 4}, "does not split into 4 heads"),
        ({"heads": 4, "kv_heads": 3}, "multiple of kv_heads"),
        ({"head_size": 7}, "Make it even"),
        ({"positions": "learned"}, "Set max_length"),
        ({"vocab": None, "tie_embeddings": True}, "needs a vocabulary"),
        ({"widht": 8}, "'widht' is not a field"),
        ({"layers": 0}, "layers is 0"),
        ({"layers": 10**9}, "less than or equal to 1024"),
        ({"norm_eps": float("nan")}, "norm_eps is nan"),
        ({"rope_fraction": 0.01}, "has 0 in a head"),
        ({"rope_fraction": 1.5}, "rope_fraction is 1.5"),
        ({"rope_scaling": "yarn"}, "Set trained_length"),
        ({"rope_scaling": "yarn", "trained_length": 8, "rope_base": 1}, "rope_base is 1"),
        ({"rope_scaling": "linear", "positions": "alibi"}, "rope_scaling needs rope"),
        ({"rope_scaling": "ntk", "head_size": 2}, "two pairs of channels"),
        ({"rope_scaling": "ntk", "rope_factor": 1e300}, "rope_factor is 1e"),
        ({"rope_scaling": "linear", "rope_factor": 0.5}, "rope_factor is 0.5"),
        ({"adapter_width": 8}, "Set cross_attention"),
        ({"experts": 2, "active_experts": 3}, "Lower active_experts"),
        ({"heads": 2**24, "head_size": 2**24}, "over 16,777,216 channels"),
        ({"experts": 10**6}, "experts is 1000000"),
        ({"experts": 1024, "layers": 1024}, "1024 layers of 1024 experts"),
        ({"conv_width": 10**6}, "conv_width is 1000000"),
        ({"sparse_block": 10**20}, "sparse_block is 1"),
        ({"sparse_block": 4, "sparse_stride": 0}, "sparse_stride is 0"),
        ({"attention_scale": 1e300}, "attention_scale is 1e"),
        ({"attention_softcap": 1e300}, "attention_softcap is 1e"),
        ({"logit_softcap": 1e-300}, "logit_softcap is 1e"),
    ],
)
def test_a_contradiction_is_named(changes, message):
    with pytest.raises(SpecError, match=message):
        preset("llama", **changes)


@pytest.mark.parametrize(
    "changes",
    [
        dict.fromkeys(["sparse_block", "sparse_local", "sparse_stride", "prefix", "window", "global_every"], 2**24),
        {"conv_width": 64},
        {"rope_scaling": "yarn", "rope_base": 1.000001, "rope_factor": 1e6, "trained_length": 1},
        {"rope_scaling": "dynamic_ntk", "rope_base": 1e300, "rope_factor": 1e6, "trained_length": 1},
        {"attention_scale": 1e6, "attention_softcap": 1e-6, "logit_softcap": 1e6},
    ],
)
def test_the_most_extreme_values_allowed_still_run(changes):
    assert Decoder(preset("llama", **changes))(torch.arange(5)[None]).isfinite().all()


@pytest.mark.parametrize("name", PRESETS)
def test_the_size_limit_counts_every_weight(name):
    spec = preset(name, layers=3, cross_attention=True)
    assert count_weights(spec) == sum(weight.numel() for weight in Decoder(spec).parameters())


def test_a_preset_states_no_sizes():
    assert not {"width", "layers", "kv_heads", "norm_eps"} & set(preset("llama").stated())
    assert preset("llama", width=576, heads=9).stated()["heads"] == 9


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("spec.toml", b'preset = "llama"\nwindow = 8\n'),
        ("spec.toml", b'\xef\xbb\xbfpreset = "llama"\r\n\r\nwindow = 8  # tokens'),
        ("spec.JSON", b'\xef\xbb\xbf{"preset": "llama", "window": 8}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert load_spec(name).stated() == preset("llama", window=8).stated()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no fields"),
        ("window = 8".encode("utf-16"), "UTF-8"),
        (b"window: 8", "line 1"),
        (b" " * 2**21, "1 MiB"),
        (b"a = " + b"[" * 5000, "Cannot read"),
    ],
    ids=["empty", "utf-16", "yaml", "huge", "deep"],
)
def test_an_unreadable_file_is_named(tmp_path, content, message):
    (tmp_path / "spec.toml").write_bytes(content)
    with pytest.raises(SpecError, match=message):
        load_spec("spec.toml")
