"""`record`, and checking the files that a port wrote."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import laws_with
from ports import answer, numpy_port, small_gpt2
from typer.testing import CliRunner

from decodercheck import DecoderCheckError, check, read_report, record
from decodercheck.cli import app
from decodercheck.laws import all_laws

FOLDER = Path("recorded")


@pytest.fixture(scope="module")
def source():
    torch.manual_seed(0)
    return small_gpt2().eval()


@pytest.fixture(scope="module")
def pristine(source, tmp_path_factory):
    record(source, folder := tmp_path_factory.mktemp("recorded"))
    return folder


@pytest.fixture
def port(source, pristine):
    shutil.copytree(pristine, FOLDER)
    return numpy_port(source)


def cases():
    for path in sorted(FOLDER.glob("cases/*.tokens.npy")):
        yield FOLDER / "outputs" / path.name.partition(".")[0], np.load(path)


def write(port, change=lambda logits: logits, every=2):
    """The port's logits and own stream."""
    for stem, tokens in cases():
        logits, stream = port(tokens)
        np.save(f"{stem}.logits.npy", change(logits))
        np.save(f"{stem}.stream.npy", stream[::every])


def transpose(port, layer):
    port.weights[f"h.{layer}.attn.c_proj.weight"] = port.weights[f"h.{layer}.attn.c_proj.weight"].T


def test_the_example_passes(port):
    answer(port, FOLDER)
    assert laws_with(check(FOLDER), "pass") == {"parity.forward", "parity.sublayers"}
    assert check(FOLDER, require="cache").verdict == check(FOLDER, laws="cache").verdict == "error"


def test_every_wrong_sublayer_is_named_and_the_source_gives_the_causes(port, source):
    transpose(port, 0)
    port.weights["h.2.mlp.c_proj.bias"] = np.zeros(32, np.float32)
    answer(port, FOLDER)
    assert [fault[0].evidence.site for fault in check(FOLDER).faults] == [
        "layer 0, self-attention",
        "layer 2, feed-forward",
    ]
    causes = [fault[0].cause_id for fault in check(FOLDER, against=source).faults]
    assert causes == ["transposed", "bias_dropped"]


@pytest.mark.parametrize(("every", "site"), [(1, "layer 1, self-attention"), (2, "layer 1, block")])
def test_its_own_stream_shows_the_first_wrong_stage(port, every, site):
    transpose(port, 1)
    write(port, every=every)
    assert {each.evidence.site for each in check(FOLDER).failures} == {site}


def test_a_faint_fault_and_a_nan_fail(port):
    write(port, lambda logits: logits * 1.00003)
    assert check(FOLDER).failures[0].evidence.site == "head"
    write(port, lambda logits: np.where(logits == logits.max(), np.nan, logits))
    assert "not finite" in check(FOLDER).failures[0].reason


def test_padded_and_shifted_logits_are_aligned(port):
    write(port, lambda logits: np.pad(logits - logits.max(-1, keepdims=True), [(0, 0), (0, 0), (0, 6)]))
    report = check(FOLDER)
    assert report and "padded from 90 to 96" in str(report) and "plus a constant" in str(report)


def test_safetensors_in_bfloat16_are_judged_at_that(port, source):
    half = small_gpt2().bfloat16().eval()
    half.load_state_dict(source.state_dict())
    for stem, tokens in cases():
        logits = half(torch.from_numpy(tokens)).logits.detach()
        safetensors.torch.save_file({"logits": logits, "cached": logits.roll(1, 1)}, f"{stem}.safetensors")
    report = check(FOLDER)
    assert (report.subjects[0].dtype, laws_with(report, "pass")) == ("bfloat16", {"parity.forward"})
    assert laws_with(report, "fail") == {"parity.cached"}
    assert "parity.forward" in laws_with(check(FOLDER, dtype="float32"), "fail")


@pytest.mark.parametrize("is_wrong", [lambda x: x == 7, lambda x: x % 4 == 0], ids=["one token", "many"])
def test_in_half_precision_a_fault_need_not_keep_its_position(port, is_wrong):
    for stem, tokens in cases():
        wrong = is_wrong(tokens)[..., None]
        np.save(f"{stem}.logits.npy", port(tokens)[0] * np.where(wrong, 0.7 if wrong.mean() > 0.1 else -1, 1))
    assert check(FOLDER, dtype="bfloat16").verdict == "fail"


def test_weights_in_half_precision_are_pointed_out(port):
    port.weights = {name: each.astype(np.float16).astype(np.float32) for name, each in port.weights.items()}
    answer(port, FOLDER)
    assert "as near as float16 gets" in str(report := check(FOLDER)) and not report and check(FOLDER, dtype="float16")


def test_an_unrelated_port_is_named(port):
    torch.manual_seed(1)
    write(numpy_port(small_gpt2()))
    assert "unrelated" in check(FOLDER).failures[0].cause


def first(pattern):
    return sorted(FOLDER.glob(pattern))[0]


def edit_manifest(**changes):
    path = FOLDER / "recording.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def resave(change):
    path = first("outputs/*.logits.npy")
    np.save(path, change(np.load(path)))


BAD = {
    "missing: there is no .*long-.*logits.npy": lambda: first("outputs/*.logits.npy").unlink(),
    "missing: there is no .*stream.npy": lambda: first("outputs/*.stream.npy").unlink(),
    "missing": lambda: shutil.rmtree(FOLDER / "outputs"),
    r"is \[6, 90\]. Write \[6, 70, 90\]": lambda: resave(lambda logits: logits[:, -1]),
    r"is \[70, 6, 90\]": lambda: resave(lambda logits: logits.swapaxes(0, 1)),
    r"is \[6, 70, 89\]": lambda: resave(lambda logits: logits[..., :89]),
    "holds int64": lambda: resave(lambda logits: logits.astype(np.int64)),
    "not a whole array": lambda: (path := first("outputs/*.npy")).write_bytes(path.read_bytes()[:500]),
    "not named as an output": lambda: first("outputs/*.npy").rename(FOLDER / "outputs/logits.npy"),
    "has changed since it was recorded": lambda: np.save(first("cases/*.tokens.npy"), np.zeros((6, 70), int)),
    "later release": lambda: edit_manifest(format_version=2),
    "wrong field, cases": lambda: edit_manifest(cases=[]),
    "Cannot read .*recording.json": lambda: (FOLDER / "recording.json").unlink(),
    "not the source's stream": lambda: [np.save(each, np.load(each) * 2) for each in FOLDER.glob("outputs/*stream*")],
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_is_named(port, words):
    write(port)
    BAD[words]()
    with pytest.raises(DecoderCheckError, match=words):
        check(FOLDER)


@pytest.mark.parametrize(("seed", "words"), [(0, "written before this recording"), (1, "from another recording")])
def test_outputs_from_before_a_recording_are_stale_and_are_kept(port, source, seed, words):
    write(port)
    record(source, FOLDER, seed=seed)
    assert len(list(FOLDER.glob("outputs/*"))) == 6 and len(list(FOLDER.glob("truth/*"))) == 3
    with pytest.raises(DecoderCheckError, match=f"is stale: .*{words}"):
        check(FOLDER)


def test_recording_overwrites_nothing_else_and_refuses_what_is_too_large(source):
    Path("notes").mkdir()
    for name in ("a.txt", "recording.json"):
        Path("notes", name).write_text("mine")
        with pytest.raises(DecoderCheckError, match=r"another folder|empty folder"):
            record(source, "notes")
    assert [each.read_text() for each in Path("notes").iterdir()] == ["mine", "mine"]
    Path("wide.toml").write_text('preset = "llama"\nvocab = 4000\nmax_length = 131072\n')
    with pytest.raises(DecoderCheckError, match="at most"):
        record("reference:wide.toml", "large", max_length=100_000)


def test_from_the_command_line_and_pytest(port, pytester):
    runner = CliRunner()
    done = runner.invoke(app, ["record", "reference:llama", "-o", "llama"])
    assert done.exit_code == 0 and "Then run: decodercheck check llama" in done.stdout
    assert runner.invoke(app, ["check", "llama"]).exit_code == 2
    shutil.copytree(next(pytester.path.parent.glob("recorded*")), FOLDER, dirs_exist_ok=True)
    transpose(port, 0), transpose(port, 2)
    answer(port, FOLDER)
    assert runner.invoke(app, ["check", str(FOLDER), "--json", "r.json", "--html", "r.html"]).exit_code == 1
    assert "self-attention in layer 2" in Path("r.html").read_text()
    pytester.runpytest_inprocess("--decoder", str(FOLDER), "--decoder-json", "p.json").assert_outcomes(
        failed=2, skipped=len(all_laws()) - 2
    )
    assert read_report("p.json").results == read_report("r.json").results


def test_a_stored_recording_opens_whole():
    report = check(Path(__file__).parent / "stored/recording-1")
    assert [(each.law, each.layer) for each in report.failures] == [("parity.forward", 1), ("parity.sublayers", 1)]
