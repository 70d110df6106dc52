"""`decodercheck export`."""

import json
from pathlib import Path

import cache_styles
import onnx
import pytest
import styles
import torch
from helpers import CORE, EXAMPLES, IS_OLD, families_held, laws_with, tiny
from typer.testing import CliRunner

from decodercheck import DecoderCheckError, check, export, preset
from decodercheck.cli import app
from decodercheck.reference import PRESETS, Decoder

PARITY = {"parity.forward", "parity.cached", "parity.contents"}


def one_block():
    return styles.Model(layers=1)


class DiffersWhenTraced(styles.Model):
    def forward(self, tokens):
        return super().forward(tokens) * (1.01 if torch.compiler.is_exporting() else 1)


def shapes(values):
    return {each.name: [dim.dim_param or dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in values}


@pytest.mark.parametrize(("name", "dtype"), [*((name, None) for name in PRESETS), ("llama", "float16")])
@pytest.mark.lengthy
def test_presets_export_and_pass(name, dtype):
    report = export(f"reference:{name}", "model.onnx", dtype=dtype)
    assert report.verdict == "pass", report
    assert families_held(report) >= CORE and laws_with(report, "pass") >= PARITY | {"parity.padded"}
    assert report.subjects[0].dtype == (dtype or "float32")


def test_a_transformers_model_gets_optimums_names():
    model = tiny("mistral", num_hidden_layers=1, sliding_window=5)
    report = export(model, "out/model.onnx", profile="quick")
    assert laws_with(report, "pass") >= PARITY | {"causal.window"} and report, report
    onnx.checker.check_model("out/model.onnx")
    graph, tokens = onnx.load("out/model.onnx").graph, ["batch_size", "sequence_length"]
    past, total = (["batch_size", 2, f"{name}_sequence_length", 8] for name in ("past", "total"))
    assert shapes(graph.input) == {
        "input_ids": tokens,
        "attention_mask": ["batch_size", "total_sequence_length"],
        "position_ids": tokens,
        "past_key_values.0.key": past,
        "past_key_values.0.value": past,
    }
    assert shapes(graph.output) == {"logits": [*tokens, 90], "present.0.key": total, "present.0.value": total}
    assert str(EXAMPLES.parent).encode() not in Path("out/model.onnx").read_bytes()
    assert model.training and [path.name for path in Path("out").iterdir()] == ["model.onnx"]


@pytest.mark.parametrize("name", cache_styles.ALL)
@pytest.mark.lengthy
def test_every_kind_of_cache_is_exported(name):
    report = export(cache_styles.ALL[name], "model.onnx", profile="quick")
    assert laws_with(report, "pass") >= PARITY and report, report


@pytest.mark.parametrize(
    "build",
    [
        styles.TorchDecoder,
        lambda: styles.Model(styles.Experts, layers=1),
        lambda: Decoder(preset("original", layers=1, vocab=None, tie_embeddings=False, cross_attention=True)),
    ],
    ids=["data-dependent branch", "experts", "hidden states and memory"],
)
@pytest.mark.lengthy
def test_other_decoders_are_exported(build):
    report = export(build, "model.onnx", profile="quick")
    assert families_held(report) >= {"causal", "residual", "norm", "parity"} and report, report


@pytest.mark.skipif(IS_OLD, reason="transformers 4 loops over the chosen experts")
@pytest.mark.lengthy
def test_gathered_experts_are_a_sublayer():
    report = export(tiny("mixtral", num_hidden_layers=1), "model.onnx", laws="norm.applied", profile="quick")
    assert laws_with(report, "pass") >= {"norm.applied"} and report, report


@pytest.mark.lengthy
def test_an_export_that_fails_parity_exits_1_and_replaces_nothing():
    Path("model.onnx").write_bytes(b"the old one")
    arguments = [
        "export",
        f"{__file__}:DiffersWhenTraced",
        "-o",
        "model.onnx",
        "--law",
        "shape.dtype",
        "--json",
        "r.json",
    ]
    assert CliRunner().invoke(app, arguments).exit_code == 1
    assert Path("model.onnx").read_bytes() == b"the old one"
    kept = json.loads(Path("r.json").read_text())["subjects"][0]["name"]
    assert check(kept, laws="shape.dtype")


def test_large_weights_go_to_external_data_which_a_new_export_never_overwrites(monkeypatch):
    monkeypatch.setattr("decodercheck.adapters.export.saving.EXTERNAL_FROM", 1000)
    assert export(one_block, "model.onnx", laws="shape.dtype")
    assert {path.name for path in Path().iterdir()} == {"model.onnx", "model.onnx.data"}
    Path("backup.onnx").write_bytes(Path("model.onnx").read_bytes())
    assert export(styles.Model, "model.onnx", laws="shape.dtype").subjects[0].name == "model.onnx"
    assert check("model.onnx", against=styles.Model, laws="parity.forward")
    assert check("backup.onnx", against=one_block, laws="parity.forward")


def test_an_interrupted_export_leaves_the_old_file_alone(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    Path("model.onnx").write_bytes(b"the old one")
    monkeypatch.setattr("decodercheck.exporting.check", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(one_block, "model.onnx")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"the old one"]


def test_a_frozen_size_is_refused():
    class Loops(styles.Model):
        def forward(self, tokens):
            return torch.cat(
                [styles.Model.forward(self, tokens[:, : end + 1])[:, -1:] for end in range(tokens.shape[1])], 1
            )

    with pytest.raises(DecoderCheckError, match="freezes sequence_length at 3"):
        export(Loops(layers=1), "model.onnx")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output": "model.pt"}, "ends in .onnx"),
        ({"dtype": "bfloat16"}, "float32 or float16"),
        ({"profile": "slow"}, "no profile"),
        ({"device": "cuda:99"}, "CUDAExecutionProvider"),
        ({"spec": "nothing"}, "neither a file nor a preset"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, cause):
    with pytest.raises(DecoderCheckError, match=cause):
        export(one_block, **{"output": "model.onnx"} | options)
    assert not list(Path().iterdir())
