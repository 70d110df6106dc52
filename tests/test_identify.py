import re
from pathlib import Path

import graphs
import pytest
import styles
import torch
from helpers import EXAMPLES, result_of, tiny
from typer.testing import CliRunner

import decodercheck
from decodercheck import identify
from decodercheck.cli import app
from decodercheck.reference import Decoder, preset

TINY_GPT = f"{EXAMPLES}/tiny_gpt.py:build"


def run(*arguments):
    return CliRunner().invoke(app, ["identify", *arguments])


def equations(identity):
    return [equation for equation, _ in identity.anatomy.blocks[0].steps]


def test_a_module_is_described():
    done = run(TINY_GPT)
    assert (done.exit_code, done.stdout) == (0, f"{identify(TINY_GPT)}\n")
    for said in ("forward(tokens, cache)", "length up to 128", "it can be driven", "layers 0-1", "x + attention(h1)"):
        assert said in done.stdout
    assert "not what the code should do" in done.stdout


@pytest.mark.parametrize("subject", [TINY_GPT, styles.TorchDecoder, "reference:gemma2", lambda: tiny("llama")])
def test_the_printed_spec_passes_as_a_spec(subject):
    printed = str(identify(subject))
    Path("spec.toml").write_text(printed[printed.index("# Spec") :])
    report = decodercheck.check(subject, spec="spec.toml", laws="parity.forward", profile="quick")
    assert result_of(report, "parity.forward").status == "pass"


def test_what_no_value_fits_is_not_stated(monkeypatch):
    attend = styles.attend
    monkeypatch.setattr(styles, "attend", lambda q, *rest: attend(3 * q, *rest))
    identity = identify(styles.WITH_BLOCKS["sequential"])
    assert "does NOT give" in str(identity)
    assert re.search(r"^# positions = .* not settled", identity.spec.toml, re.MULTILINE)
    assert "positions" not in identity.spec.fields


def test_without_a_spec_it_says_why_and_gives_what_it_saw():
    identity = identify(styles.NoBlockModules)
    assert "No spec was found" in str(identity) and "no counterpart of norm.weight" in str(identity)
    assert identity.spec.fields == {
        "vocab": styles.V,
        "width": 32,
        "layers": 2,
        "head_size": 8,
        "norm": "layer",
        "norm_eps": 1e-5,
    }


def test_equations():
    assert equations(identify(styles.Model(styles.PostNorm)))[:2] == ["x = x + attention(x)", "x = n1(x)"]
    assert equations(identify(styles.Model(styles.Parallel)))[2] == "h2 = n2(x before attention)"
    shared = equations(identify("reference:palm"))
    assert len(shared) == 3 and all(each.endswith("(h)") for each in shared[1:])


def test_only_equal_blocks_are_folded():
    model = styles.Model(layers=4)
    model.blocks[1].n2.eps = 1e-3
    identity = identify(model)
    assert [group.label for group in identity.anatomy.blocks] == ["layers 0, 2-3", "layer 1"]
    assert "norm_eps" in identity.spec.unsettled


def test_a_cache_that_cannot_be_driven():
    class Stepped(styles.Model):
        def forward(self, tokens, cache=None, seen=0):
            return super().forward(tokens), cache

    assert re.match("cannot be driven.* seen", identify(Stepped).facts["cache"])


def test_differences_across_vocabularies():
    found = identify(Decoder(preset("llama", vocab=70)), "reference:gpt2")
    assert found.differs and "takes" in found.facts and "blocks" in found.structure
    assert found.spec_fields["vocab"] == (70, 256) and found.spec_fields["positions"] == ("rope", "learned")
    assert "of another shape" in str(found)


def test_no_difference_and_then_one_weight():
    done = run(TINY_GPT, "--against", TINY_GPT)
    assert done.exit_code == 0 and "No difference was found" in done.stdout
    first, second = styles.Model(), styles.Model()
    second.load_state_dict(first.state_dict() | {"head.bias": torch.zeros(styles.V)})
    found = identify(first, second)
    assert found.differs and not (found.facts or found.structure or found.spec_fields)
    assert "1 of the same shape, with other values: head.bias" in str(found)


def test_a_graph_and_a_kernel():
    graphs.traced(graphs.Flat())
    graph = identify("model.onnx")
    assert graph.spec.source == "partial" and graph.anatomy.blocks and graph.facts["cache"].startswith("yes")
    kernel = decodercheck.norm_kernel(lambda x, weight, bias, eps: torch.layer_norm(x, x.shape[-1:], weight, bias, eps))
    assert "one operator" in str(identify(kernel))
    assert "They differ" in str(identify(kernel, "model.onnx"))


def test_output_is_ours_alone_and_stays_text():
    name = "[bold]\x1b[2J.py"
    Path(name).write_text("from styles import Model\nprint('noise')")
    done = run(f"{name}:Model")
    assert done.stdout.startswith("[bold]\\x1b[2J.py:Model") and "noise" not in done.stdout


@pytest.mark.parametrize("arguments", [["missing.py:build"], [TINY_GPT, "--against", "missing.py:build"]])
def test_what_cannot_load_exits_2(arguments):
    done = run(*arguments)
    assert (done.exit_code, done.stdout) == (2, "") and "There is no file missing.py" in done.stderr
