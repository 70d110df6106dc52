"""Graphs that cannot be checked exit 2, with the cause."""

import re
from pathlib import Path

import onnx
import pytest
import torch
from graphs import Flat, edited, fused, node_named, traced
from helpers import laws_with
from torch import nn
from typer.testing import CliRunner

from decodercheck import DecoderCheckError, check
from decodercheck.cli import app


def cut(path, share):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: int(len(content) * share)])
    return path


def other_model(model, example):
    torch.onnx.export(model, (example,), "model.onnx", dynamo=False)
    return "model.onnx"


def without_data():
    Path(fused(), "decoder.onnx.data").unlink()
    return "fused"


def with_unknown_operator():
    model = onnx.load(traced(Flat()))
    node = node_named(model.graph, "/layers.0/Softmax")
    node.op_type, node.domain = "Sparsemax", "example"
    model.opset_import.add(domain="example", version=1)
    onnx.save(model, "model.onnx")
    return "model.onnx"


def with_config(text):
    Path(fused(), "genai_config.json").write_text(text)
    return "fused"


def several():
    traced(Flat(), "a.onnx"), traced(Flat(), "b.onnx")
    return "."


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: cut(traced(Flat()), 0), "is empty"),
        (lambda: cut(traced(Flat()), 0.5), "truncated"),
        (without_data, "decoder.onnx.data, which is missing"),
        (lambda: cut(f"{fused()}/decoder.onnx.data", 0.5) and "fused", "decoder.onnx.data is truncated"),
        (lambda: other_model(nn.Conv2d(3, 4, 3), torch.zeros(1, 3, 8, 8)), "not a decoder"),
        (lambda: other_model(nn.Linear(4, 2), torch.zeros(1, 4)), "not a decoder"),
        (
            lambda: other_model(
                nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 9)), torch.ones(1, 6).long()
            ),
            "no attention",
        ),
        (with_unknown_operator, "lacks an operator.*Sparsemax"),
        (lambda: with_config("{"), "genai_config.json as a JSON object"),
        (lambda: with_config("{}"), "not laid out as onnxruntime-genai"),
        (several, "a.onnx, b.onnx"),
        (lambda: ".", "holds no .onnx file"),
        (lambda: traced(Flat()) + ",optimization=none", "optimization is wrong.*optimisation"),
        (lambda: traced(Flat()) + ",provider=abacus", "no abacus"),
        (lambda: traced(Flat()) + ",session_options.threads=2", "threads = 2 is not known"),
    ],
)
def test_bad_input_exits_2_with_the_cause(make, cause):
    result = CliRunner().invoke(app, ["check", make()])
    assert result.exit_code == 2
    assert re.search(cause, result.output), result.output


def test_a_graph_has_one_dtype():
    with pytest.raises(DecoderCheckError, match="is a float32 graph"):
        check(traced(Flat()), dtype="float16")


def test_the_error_for_unfamiliar_names_prints_a_mapping_that_works_once_filled_in():
    ours = {"t": "input_ids", "m": "attention_mask", "p": "position_ids", "y": "logits"}
    ours |= {
        "a*": "past_key_values.*.key",
        "b*": "past_key_values.*.value",
        "c*": "present.*.key",
        "d*": "present.*.value",
    }
    theirs = {name.replace("*", layer): own.replace("*", layer) for own, name in ours.items() for layer in "01"}
    path = traced(Flat(), names=theirs.get)
    with pytest.raises(DecoderCheckError, match=r"m: int64\[batch, total\]") as error:
        check(path)
    blank = re.search(r"\[tool.*?\n\n", str(error.value), re.DOTALL)[0]
    Path("pyproject.toml").write_text(re.sub(r'"(.*)" = ""', lambda line: f'"{line[1]}" = "{ours[line[1]]}"', blank))
    assert {"cache.steps", "padding.amount"} <= laws_with(check(path, profile="quick"), "pass")


def test_nodes_may_come_in_any_order():
    assert "residual.equation" in laws_with(
        check(edited(traced(Flat()), lambda graph: graph.node.reverse()), profile="quick"), "pass"
    )
