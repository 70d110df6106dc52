"""Files as people save them, and those that are too large."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from helpers import tiny
from natives import means
from test_stress import invoke

from decodercheck import DecoderCheckError, check
from decodercheck.adapters import adapt
from decodercheck.user_inputs import UserInputs


@pytest.mark.parametrize(
    "content",
    [
        "1 2 3\n10 20 30",
        "\ufeff1;2;3\r\n\r\n10;20;30\r\n;;\r\n",
        '"1","2","3"\n"10","20","30"',
        "1.0,2.0,3.0\n1E+01,20.0,30.0",
        "[1, 2, 3],\n[10, 20, 30]",
        "1,2,3,,\n,,,,\n10\t20\t30\t\t",
        '"1","2","3",""\n"","","",""\n"10";"20";"30";""',
        "\t1 2  3\n\t[10,\t20, 30,],",
        "[[1, 2, 3],\n [10, 20, 30]]",
        json.dumps([[1, 2, 3], [10, 20, 30]], indent=2).replace("\n", "\r\n"),
        None,
    ],
)
def test_token_ids_as_people_save_them(content):
    path, ids = Path("ids.txt"), [[1, 2, 3], [10, 20, 30]]
    np.savetxt(path, ids) if content is None else path.write_bytes(content.encode())
    assert UserInputs(path).ids([adapt("reference:gpt2")]) == ids


@pytest.mark.parametrize(
    "line", ['7,"1,024"', '"1,024"', "7 1,024", "7;1 024", "7;1\xa0024", "7\t1 024", "7;1.000", "7;1.024"]
)
def test_marks_of_thousands_are_refused(line):
    Path("ids.csv").write_text(f"1 200  200\n1,200,200,,\n[1, 200]\n1.0,200.0\n1\t200\n{line}", encoding="utf-8")
    with pytest.raises(DecoderCheckError, match=r"Input 6 of ids.csv has 1.0\d\d, which can be read in two ways"):
        UserInputs(Path("ids.csv")).ids([adapt("reference:gpt2")])


@pytest.mark.parametrize(
    ("line", "column"),
    [
        ("1,,3", 2),
        (",2,3,,", 1),
        ("1; 2; ; 4", 3),
        ("1\t\t3", 2),
        ("\t2\t3", 1),
        ('"1","","3"', 2),
        ("[1, , 3],", 2),
        ("1.0 2.0 nan", 3),
        ("1,#N/A,3", 2),
    ],
)
def test_an_empty_cell_is_refused(line, column):
    Path("ids.csv").write_text(f"1,2,3\n\n{line}\n")
    with pytest.raises(DecoderCheckError, match=f"ids.csv, line 3, column {column}: expected a token id"):
        UserInputs("ids.csv")


@pytest.mark.parametrize(
    "line", ["well,, no", "None", "1.5 2.5", "1. 2.", "[INST] 1 2", "9" * 5000, "[", "[[1]] is a wiki link"]
)
def test_other_lines_are_text(line):
    Path("text.txt").write_text(line)
    with pytest.raises(DecoderCheckError, match="is text"):
        UserInputs(Path("text.txt")).ids([adapt("reference:gpt2")])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "SILU"}, "'SILU' is not known"),
        ({"num_hidden_layers": 1025}, "num_hidden_layers is 1,025, past the limit of 1,024"),
        ({"text_config": {"n_layer": 1025}}, "n_layer is 1,025"),
        ({"intermediate_size": 2**42}, "GB, and this machine has"),
        ('{"model_type": "llama",}', "line 1 column 2"),
        ("\ufeff{}", "BOM"),
        (" " * 2**25, "over 16 MiB"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_config_that_cannot_be_loaded_is_named(changes, message):
    tiny("llama").save_pretrained("model")
    config = Path("model/config.json")
    config.write_text(changes if isinstance(changes, str) else json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(DecoderCheckError, match=message):
        check("hf:./model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check reference:many.toml", "past the limit of 2,000,000,000"),
        ("check reference:gpt2 --spec large/recording.json", "over 1 MiB"),
        ("check absent.py:build --inputs large/recording.json", "over 1 MiB"),
        ("check reference:gpt2 --inputs deep/recording.json", "Cannot read the inputs"),
        ("check reference:gpt2 --baseline large/recording.json", "limit of 256 MiB"),
        ("check large", "over 16 MiB"),
        ("check deep", "Cannot read"),
        ("check means.c,flags=-O1,batch=2,batch.size=3", "batch has one value"),
        ("bench reference:llama --batch 4097", "from 1 to 4,096"),
        ("bench reference:llama --prompt 131073", "from 1 to 131,072"),
    ],
)
def test_a_size_past_the_limits_is_refused(arguments, message):
    means()
    Path("many.toml").write_text("layers = 1024\nexperts = 32\nwidth = 4096")
    for folder in ("large", "deep"):
        Path(folder).mkdir()
        Path(folder, "recording.json").write_text("[" * 100_000)
    os.truncate("large/recording.json", 2**28 + 1)
    printed, code = invoke(*arguments.split())
    assert code == 2 and message in printed and "Traceback" not in printed
