"""Adapters and laws from other packages."""

import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import EXAMPLES, laws_with

from decodercheck import DecoderCheckError, check
from decodercheck.adapters import Adapter, Session, Traits
from decodercheck.checker import Checker
from decodercheck.faults import FAULTS
from decodercheck.laws import all_laws
from decodercheck.options import Options
from decodercheck.reference import Decoder, preset


class BlackBox(Adapter):
    def __init__(self, decoder):
        self.decoder = decoder
        self.traits = Traits(name="black box", vocab=256, dtype=decoder.head.weight.dtype)

    def session(self, batch, memory=None):
        decoder, cache = self.decoder, self.decoder.new_cache()

        class Steps(Session):
            def step(self, chunk, keep=None):
                return decoder(chunk, cache=cache)[:, -1:]

        return Steps()


class WithForward(BlackBox):
    def forward(self, x, keep=None, memory=None):
        return self.decoder(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [BlackBox, WithForward])
def test_forward_or_a_session_is_enough(kind, dtype):
    decoder = Decoder(preset("llama")).to(dtype)
    report = check(kind(decoder), against=decoder, profile="quick")
    assert report.verdict == "pass", report
    assert {"cache.chunked", "parity.forward"} <= laws_with(report, "pass")
    assert ("causal.future" in laws_with(report, "pass")) == (kind is WithForward)  # or it holds by construction


def test_a_black_box_is_caught():
    assert "cache.steps" in laws_with(check(WithForward(FAULTS["PositionsRestart"].build()), profile="quick"), "fail")


def test_an_adapter_that_does_nothing_is_refused():
    with pytest.raises(DecoderCheckError, match="Implement forward or session"):
        check(Adapter())


EXTENSION = '''
from decodercheck.adapters import ModuleAdapter
from decodercheck.claims import Holds
from decodercheck.laws import law
from decodercheck.reference import Decoder, preset

def recognise(subject):
    return ModuleAdapter(Decoder(preset("gpt2"))) if subject == "mine:model" else None

@law("mine.small")
def small(trial):
    """Logits must stay small."""
    yield Holds(bool(trial.forward(trial.inputs).values.abs().max() < 1e-3), "a logit is large")
'''


def test_the_manual_lists_every_law_and_its_sample_law_works():
    page = (EXAMPLES.parent / "docs/laws.md").read_text()
    assert all(f"| `{law.name}` | {law.statement} |" in page for law in all_laws().values())
    sample = {}
    exec(page.split("```python")[1].split("```")[0], sample)
    for decoder, status in ((Decoder(preset("gpt2")), "pass"), (FAULTS["PositionsByRow"].build(), "fail")):
        assert Checker(decoder, Options(profile="quick")).run(sample["doubled"])[0].status == status


def test_entry_points(tmp_path):
    (tmp_path / "extension.py").write_text(EXTENSION)
    info = tmp_path / "extension-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: extension\nVersion: 1\n")
    points = "[decodercheck.adapters]\nmine = extension:recognise\n[decodercheck.laws]\nmine = extension\n"
    (info / "entry_points.txt").write_text(points)
    command = [sys.executable, "-m", "decodercheck", "check", "mine:model", "--law", "mine", "--json", "out.json"]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}).returncode == 1
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (result["law"], result["reason"]) == ("mine.small", "a logit is large")
