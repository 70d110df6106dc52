import json
import math

import pytest
import torch

import decodercheck
from decodercheck.adapters import Adapter, Misbehaviour
from decodercheck.adapters.protocol import Traits
from decodercheck.diagnosis import pictures
from decodercheck.faults import FAULTS
from decodercheck.reports import Report
from decodercheck.reports.picture import Line, Picture


def check(subject, *laws):
    subject = FAULTS[subject].build(layer=1) if isinstance(subject, str) else subject
    return decodercheck.check(subject, laws=laws, profile="quick", save_to=None)


def picture_of(subject, law):
    [failure] = check(subject, law).failures
    return failure.evidence.picture


def cells(picture, mark):
    """As (output, input)."""
    return {
        (int(line.label), int(column))
        for line in picture.lines
        for column, each in zip(picture.columns, line.marks, strict=True)
        if each == mark
    }


def marks(picture):
    return {line.label: line.marks for line in picture.lines}


@pytest.mark.parametrize(
    ("fault", "law", "mark", "expected"),
    [
        ("SeesNextToken", "causal.future", "X", {(out, out + 1) for out in range(11)}),
        ("WindowTooWide", "causal.window", "X", {(out, out - 5) for out in range(5, 12)}),
        ("WindowTooNarrow", "causal.window", "?", {(out, out - 4) for out in range(4, 12)}),
        ("SeesPads", "padding.contents", "X", {(out, pad) for out in range(3, 12) for pad in range(3)}),
        ("CausalSource", "cross.source", "?", {(out, source) for source in range(5) for out in range(source)}),
        # Only the cached path leaks, inside the chunks [6, 9) and [9, 12).
        ("UnmaskedOnWarmCache", "causal.cached", "X", {(6, 7), (6, 8), (7, 8), (9, 10), (9, 11), (10, 11)}),
    ],
)
@pytest.mark.lengthy
def test_influence_marks_exactly_the_planted_cells(fault, law, mark, expected):
    picture = picture_of(fault, law)
    assert picture.kind == "influence" and "batch 2" in picture.case
    assert cells(picture, mark) == expected
    assert not cells(picture, "?" if mark == "X" else "X")


def test_a_leak_between_rows_is_drawn_across_rows():
    drawn = marks(picture_of("MixesRows", "batch.rows"))
    assert (drawn["0:1"], drawn["1:1"]) == ("........XX------", "XX------........")


def test_a_long_case_is_cropped_around_the_leak():
    picture = picture_of("LeaksPast64", "causal.future")
    assert len(picture.columns) == len(picture.lines) == 16 and "Cropped" in " ".join(picture.notes)
    assert min(cells(picture, "X")) == (64, 65)


def test_a_cache_fault_shows_its_layer_and_its_chunks():
    picture = picture_of("AnchoredAtFirstKey", "cache.chunked")
    assert picture.kind == "error" and "chunks [5, 1, 3, 3]" in picture.case
    assert marks(picture) == {"to layer 0": "-" * 12, "all layers": "------XXXXXX"}
    assert max(picture.lines[0].sizes) < 1e-9 < 1e-2 < min(picture.lines[1].sizes[6:])


def test_a_law_about_sites_has_a_line_for_each():
    drawn = marks(picture_of("UnbiasedVariance", "norm.moments"))
    assert len(drawn) == 5
    assert all(line == ("X" if "layer 1" in site else "-") * 12 for site, line in drawn.items())


def test_a_long_error_is_binned_and_nan_survives_json():
    def loses_the_tail(q, k, v):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        out[:, :, 64:] = math.nan
        return out

    report = check(decodercheck.attention_kernel(loses_the_tail), "kernel.tiles")
    picture = report.failures[0].evidence.picture
    assert "worst of 3 positions" in picture.notes[0]
    assert picture.lines[0].marks == "-" * 21 + "X" and picture.lines[0].sizes[-1] == "nan"
    text = report.model_dump_json()
    json.loads(text, parse_constant=pytest.fail)
    assert Report.model_validate_json(text) == report


def test_a_stored_picture_must_be_a_grid():
    line = Line(label="0", sizes=[math.inf], marks="X")
    assert line.sizes == ["inf"]
    with pytest.raises(ValueError, match="every column"):
        Picture(kind="error", case="", across="", down="", columns=["0", "1"], lines=[line])


def test_only_the_basic_law_is_drawn_and_a_picture_changes_nothing_else(monkeypatch):
    decoder, laws = FAULTS["SeesNextToken"].build(layer=1), ("causal.future", "causal.prefix")
    drawn = check(decoder, *laws)
    assert [bool(each.evidence.picture) for each in drawn.failures] == [True, False]
    monkeypatch.setattr(pictures, "influence", lambda *_: 1 / 0)
    drawn.failures[0].evidence.picture = None
    assert check(decoder, *laws) == drawn


def test_a_subject_that_crashes_for_the_picture_is_not_called_again(monkeypatch):
    class Leaks(Adapter):
        traits = Traits(name="leaks", input_width=4)
        is_doomed, crashes = False, 0

        def forward(self, x, keep=None, memory=None):
            if self.is_doomed:
                self.crashes += 1
                raise Misbehaviour("it hung")
            return x + x.mean(1, keepdim=True)

    subject, influence = Leaks(), pictures.influence

    def doomed(*arguments):
        subject.is_doomed = True
        return influence(*arguments)

    monkeypatch.setattr(pictures, "influence", doomed)
    assert picture_of(subject, "causal.future") is None
    assert subject.crashes == 1
