"""Ports of pretrained models against their sources: right ones must pass, and each planted fault must be named."""

import argparse
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import ports
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from decodercheck import check, record

SMOL, GPT2 = ports.example["SOURCE"], "hf:distilbert/distilgpt2"
PLANTED = {
    "keys not permuted": {11: ports.keys_not_permuted},
    "keys permuted by the query heads": {25: ports.keys_permuted_by_query_heads},
    "never loaded": {4: ports.never_loaded},
    "gate and up": {17: ports.gate_and_up_swapped},
    "transposed": {28: ports.transposed},
    "RoPE base": dict.fromkeys(range(30), ports.wrong_base),
    "two faults": {2: ports.transposed, 19: ports.keys_not_permuted},
}


def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL).float()


def fused(faults, dtype):
    port = ports.convert(source := smol())
    for layer, fault in faults.items():
        fault(port.layers[layer])
    return check(port, against=source, dtype=dtype, laws=["parity"] * bool(faults), save_to=None)


def in_numpy(build):
    return check(ports.in_numpy[build], against=GPT2, save_to=None)


def recorded(build):
    with tempfile.TemporaryDirectory() as folder:
        record(GPT2, folder)
        ports.answer(ports.in_numpy[build](), Path(folder))
        return check(folder, against=GPT2)


def by_litgpt(dtype):
    import litgpt
    from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint

    weights = Path(snapshot_download(SMOL, allow_patterns="model.safetensors"), "model.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, weights.name).symlink_to(weights)
        convert_hf_checkpoint(Path(folder), model_name="SmolLM2-135M")
        port = litgpt.GPT.from_name("SmolLM2-135M")
        port.load_state_dict(torch.load(Path(folder, "lit_model.pth")))
    return check(port, against=smol(), dtype=dtype, save_to=None)


def rows():
    """Each with the words that its cause must hold, by layer."""
    for dtype in ("float32", "bfloat16"):
        yield f"fused {dtype}", partial(fused, {}, dtype), {}
        for name, faults in PLANTED.items():
            words = {layer: ports.FAULTS[fault][1] for layer, fault in faults.items()}
            yield f"fused {dtype}, {name}", partial(fused, faults, dtype), words
        yield f"litgpt {dtype}", partial(by_litgpt, dtype), {}
    for way in (in_numpy, recorded):
        yield way.__name__, partial(way, "build"), {}
        yield f"{way.__name__}, transposed", partial(way, "build_with_fault"), {3: "transposed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glob", nargs="?", default="*", help="run only these rows")
    glob, missed = parser.parse_args().glob, 0
    for name, run, words in rows():
        if fnmatchcase(name, glob):
            start, report = time.perf_counter(), run()
            found = {each.layer: each.cause or "" for each in report.failures if each.law == "parity.sublayers"}
            is_right = found.keys() == words.keys() and all(words[layer] in found[layer] for layer in found)
            is_right &= report.verdict == ("fail" if words else "pass")
            missed += not is_right
            said = "; ".join(f"layer {fault[0].layer}: {fault[0].cause}" for fault in report.faults) or report.verdict
            print(f"{name}: {said} ({len(found)} wrong, {time.perf_counter() - start:.0f} s)", flush=True)
            if not is_right:
                print(f"MISSED\n{report}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
