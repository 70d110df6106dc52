"""Known failures, and saved runs."""

import json
import shutil
import sys
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from helpers import EXAMPLES, laws_with, result_of
from test_cli import run

from decodercheck import DecoderCheckError, check, read_report, write_report
from decodercheck.causes import Cause
from decodercheck.faults import FAULTS
from decodercheck.reference import Decoder, preset

LAWS = ["--profile", "quick", "--law", "cache.chunked", "--law", "cache.steps"]
RIGHT, WRONG = "tiny_gpt.py:build", "tiny_gpt.py:build_with_fault"


@pytest.fixture(autouse=True)
def _example(_own_folder_and_seed):
    shutil.copy(EXAMPLES / "tiny_gpt.py", ".")


def saved(subject, path="base.json", **options):
    write_report(
        check(subject, **{"profile": "quick", "laws": ["cache.chunked", "cache.steps"]} | options), path, "json"
    )
    return path


def test_a_known_failure_passes_and_a_new_one_does_not():
    assert run("check", WRONG, *LAWS, "--json", "base.json").exit_code == 1
    assert run("check", WRONG, *LAWS, "--baseline", "base.json", "--json", "next.json").exit_code == 0
    assert run("check", WRONG, *LAWS, "--baseline", "next.json").exit_code == 0
    assert laws_with(read_report("next.json"), "xfail") == {"cache.chunked"}
    done = run("check", RIGHT, *LAWS, "--baseline", "base.json")
    assert done.exit_code == 0 and "now holds" in done.stdout
    assert run("check", WRONG, *LAWS, "--baseline", saved(RIGHT)).exit_code == 1


def test_another_fault_does_not_hide_behind_a_known_one():
    report = check(FAULTS["PositionsRestart"].build, profile="quick", laws="cache.chunked", baseline=saved(WRONG))
    assert report.verdict == "fail" and "another fault" in report.results[0].reason


def test_a_law_that_has_become_a_skip_fails():
    options = {"profile": "quick", "laws": ["shape.output", "cache.steps", "cross.source"]}
    saved(RIGHT, **options)
    Path("lost.py").write_text(
        "from tiny_gpt import TinyGPT\n"
        "class NoCache(TinyGPT):\n"
        "    def forward(self, tokens):\n"
        "        return super().forward(tokens)[0]\n"
    )
    assert check("lost.py:NoCache", **options).verdict == "pass"
    for baseline in ("base.json", "next.json"):  # saving that run does not make it a known failure
        report = check("lost.py:NoCache", baseline=baseline, **options)
        assert laws_with(report, "fail") == {"cache.steps"} and "now skipped" in result_of(report, "cache.steps").reason
        write_report(report, "next.json", "json")


def test_a_baseline_that_does_not_apply_is_refused():
    with pytest.raises(DecoderCheckError, match=r"no single .* in bfloat16"):
        check(RIGHT, dtype="bfloat16", baseline=saved(RIGHT))
    assert run("check", "missing.py:build", "--json", "empty.json").exit_code == 2
    with pytest.raises(DecoderCheckError, match="checked nothing"):
        check(RIGHT, baseline="empty.json")


def test_a_typo_in_the_target_leaves_a_baseline_intact():
    content = Path(saved(RIGHT)).read_text()
    assert run("report", "base.json", "--markdown", "r.md").exit_code == 0
    done = run("check", "tiny_gpt.py:biuld", "--json", "base.json", "--markdown", "r.md")
    assert done.exit_code == 2 and "is unchanged" in done.stderr and Path("base.json").read_text() == content
    assert "ERROR" in Path("r.md").read_text()


def build_with_faults(*faults):
    """The reference, with each (name, layer, attribute) replaced by that fault's."""
    torch.manual_seed(0)
    decoder = Decoder(preset("llama", layers=3))
    for name, layer, attribute in faults:
        module = decoder.blocks[layer].get_submodule(attribute)
        module.__class__ = type(
            replace(FAULTS[name], spec=decoder.spec).build(layer=layer).blocks[layer].get_submodule(attribute)
        )
    return decoder


ANCHORED = [("AnchoredAtFirstKey", layer, "attention") for layer in range(3)]
SKIP_TWICE = [("SkipAddedTwice", layer, "") for layer in range(3)]


@pytest.mark.parametrize(
    ("law", "known", "added"),
    [
        ("cache.chunked", ANCHORED[:1], ANCHORED[2:]),
        ("parity.forward", [("ScaleOffByOne", 0, "attention")], [("ScalesFeedForwardOutput", 1, "feed_forward")]),
        ("residual.equation", SKIP_TWICE, [("NoSkip", 2, "")]),
    ],
)
def test_a_second_fault_does_not_hide_behind_a_known_one_in_an_earlier_layer(law, known, added):
    options = {"laws": law, "profile": "default", "save_to": None}
    baseline = saved(build_with_faults(*known), **options)
    assert check(build_with_faults(*known), baseline=baseline, seed=1, **options).verdict == "pass"
    report = check(build_with_faults(*known, *added), baseline=baseline, **options)
    assert report.verdict == "fail" and f"layer {added[0][1]} is new" in report.results[0].reason


def test_fixing_the_first_of_several_known_sites_is_no_new_fault():
    options = {"laws": "cache.chunked", "profile": "default", "save_to": None}
    assert check(build_with_faults(*ANCHORED[1:]), baseline=saved(build_with_faults(*ANCHORED), **options), **options)


def test_a_baseline_does_not_depend_on_the_wording_of_a_cause():
    fields = json.loads(Path(saved(WRONG)).read_text())
    (failure,) = (result for result in fields["results"] if result["status"] == "fail")
    assert failure["cause_id"] == "mask_anchored"
    failure["cause"] = "another wording"
    Path("base.json").write_text(json.dumps(fields))
    assert check(WRONG, profile="quick", laws="cache.chunked", baseline="base.json")


def test_a_released_report_gains_typed_fields():
    fields = json.loads(Path(saved(WRONG, laws=["cache.chunked", "kernel.tiles", "padding.contents"])).read_text())
    expected = [
        (result.cause_id, result.is_applicable, result.site_kind) for result in read_report("base.json").results
    ]
    for result in fields["results"]:
        del result["cause_id"], result["is_applicable"], (result["evidence"] or {"site_kind": 0})["site_kind"]
    Path("base.json").write_text(json.dumps(fields))
    migrated = [
        (result.cause_id, result.is_applicable, result.site_kind) for result in read_report("base.json").results
    ]
    assert migrated == expected == [("mask_anchored", True, "self-attention"), (None, True, None), (None, False, None)]


def test_every_released_cause_id_still_exists():
    released = json.loads(files("decodercheck.reports").joinpath("released_causes.json").read_text())
    assert set(released.values()) <= {cause.id for cause in Cause}


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", RIGHT, "--baseline", "base.json", "--json", "./base.json"],
        ["report", "base.json", "--json", "base.json"],
        ["report", "--html", "base.json", "other.json"],
        ["check", RIGHT, "--json", "base.json", "--junit", "base.json"],
    ],
)
def test_no_output_replaces_an_input(arguments):
    Path("base.json").write_text("mine")
    done = run(*arguments)
    assert done.exit_code == 2 and "another path" in done.stderr and Path("base.json").read_text() == "mine"


def test_saved_runs_side_by_side_in_every_format(monkeypatch):
    name = "<script>a|b.py"
    shutil.copy("tiny_gpt.py", name)
    paths = [saved(RIGHT, "a.json"), saved(f"{name}:build_with_fault", "b.json")]
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    done = run("report", *paths, "--html", "r.html", "--junit", "r.xml", "--markdown", "r.md", "--json", "r.json")
    assert done.exit_code == 1 and f"::error file={name}," in done.stdout
    assert [each.name for each in read_report("r.json").subjects] == [RIGHT, f"{name}:build_with_fault"]
    for file in ("r.html", "r.xml"):
        assert "&lt;script&gt;a|b.py" in Path(file).read_text() and "<script>" not in Path(file).read_text()
    assert r"a\|b" in Path("r.md").read_text()
    assert run("report", "a.json").exit_code == 0
    done = run("report", "a.json", "tiny_gpt.py")
    assert done.exit_code == 2 and "tiny_gpt.py is not JSON" in done.stderr


def test_one_bad_path_loses_no_other_file():
    done = run("report", saved(RIGHT), "--json", "tiny_gpt.py/r.json", "--markdown", "r.md")
    assert done.exit_code == 2 and "Cannot write" in done.stderr and Path("r.md").exists()


@pytest.mark.lengthy
def test_a_baseline_and_a_report_from_pytest(pytester):
    shutil.copy(EXAMPLES / "tiny_gpt.py", pytester.path)
    both = ["--decoder", RIGHT, "--decoder", WRONG, "--decoder-profile=quick", "-k", "cache.chunked or cache.steps"]
    pytester.runpytest(*both, "--decoder-json=base.json", "--decoder-markdown=r.md")
    report = read_report("base.json")
    assert [each.status for each in report.results] == ["pass", "pass", "pass", "fail"] and Path("r.md").exists()
    outcomes = pytester.runpytest(*both, "--decoder-baseline=base.json").parseoutcomes()
    assert (outcomes["passed"], outcomes["xfailed"]) == (3, 1)

    shutil.copy("tiny_gpt.py", "other.py")  # a new target inherits no known failure
    pytester.runpytest(*both[2:], "--decoder-json=wrong.json")
    done = pytester.runpytest(*both[2:], "--decoder", "other.py:build_with_fault", "--decoder-baseline=wrong.json")
    assert (done.parseoutcomes()["failed"], done.parseoutcomes()["xfailed"]) == (1, 1)

    before = Path("base.json").read_text()
    pytester.makepyprojecttoml('[tool.decodercheck]\nbaseline = "base.json"\nprofil = "quick"')
    assert pytester.runpytest(*both, "--decoder-json=base.json").ret == 2
    Path("pyproject.toml").unlink()
    assert pytester.runpytest(*both, "--decoder-baseline=base.json", "--decoder-json=base.json").ret == 2
    assert Path("base.json").read_text() == before
    pytester.runpytest("--decoder", "missing.py:build", "--decoder-law=cache.steps", "--decoder-json=base.json")
    assert Path("base.json").read_text() == before


@pytest.mark.parametrize("layout", ["flat", "package", "namespace"])
@pytest.mark.lengthy
def test_two_checkouts_each_run_their_own_code(layout, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    inner, name = ("", "own_layers") if layout == "flat" else (f"own_{layout}", f"own_{layout}.layers")
    for checkout, activation in (("old", "GELU"), (".", "ReLU")):
        folder = Path(checkout, inner)
        folder.mkdir(parents=True, exist_ok=True)
        Path(checkout, "pyproject.toml").touch()
        if layout == "package":
            (folder / "__init__.py").touch()
        source = Path("tiny_gpt.py").read_text().replace("GELU", activation)
        (folder / f"{name.rpartition('.')[2]}.py").write_text(source)
        (folder / "model.py").write_text(f"def build():\n    from {name} import TinyGPT\n    return TinyGPT()\n")
    old, new = (f"{Path(checkout, inner, 'model.py')}:build" for checkout in ("old", "."))
    verdicts = [
        check(a, against=b, profile="quick", laws="parity.forward").verdict
        for a, b in ((old, new), (new, old), (old, old))
    ]
    assert verdicts == ["fail", "fail", "pass"]
