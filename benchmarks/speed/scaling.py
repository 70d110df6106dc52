"""Each command on a model and on ten times its layers, length and vocabulary, against how the model's own cost grows.

Each runs in a new process, on one thread. The model's own cost is that of a process that builds it and runs PASSES
passes at the length; what importing alone takes is not counted in any growth.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

PASSES = 500
BASE = {"layers": 2, "length": 64, "vocab": 3000}
MODEL = """
import torch, transformers

def build():
    sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=4, max_position_embeddings=1024)
    sizes |= dict(num_hidden_layers={layers}, vocab_size={vocab}, eos_token_id=2)
    config = transformers.AutoConfig.for_model("olmo", **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
"""
IMPORTS = "import model, torch, decodercheck.runner; from transformers import OlmoForCausalLM"
OWN = (
    f"{IMPORTS}; m = model.build().requires_grad_(False)\nfor _ in range({PASSES}): m(torch.ones(1, {{length}}).long())"
)
TARGET, CLI = "model.py:build", ["-m", "decodercheck"]
COMMANDS = {
    "the model": ["-c", OWN],
    "check": [*CLI, "check", TARGET, "--max-length={length}"],
    "check()": ["-c", f"import decodercheck; assert decodercheck.check('{TARGET}', max_length={{length}})"],
    "pytest": ["-m", "pytest", f"--decoder={TARGET}"],
    "check --against": [*CLI, "check", TARGET, f"--against={TARGET}", "--law=parity", "--max-length={length}"],
    "identify": [*CLI, "identify", TARGET],
    "record": [*CLI, "record", TARGET, "--output=recording", "--max-length={length}"],
    "export": [*CLI, "export", TARGET, "--output=model.onnx", "--profile=quick", "--max-length={length}"],
    "bench": [*CLI, "bench", TARGET, "--prompt={length}", "--max-seconds=1"],
}


def cost(arguments, sizes):
    """CPU seconds, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(MODEL.format(**sizes))
        Path(folder, "pyproject.toml").write_text("[tool.decodercheck]\nmax_length = {length}\n".format(**sizes))
        command = [sys.executable, *(each.format(**sizes) for each in arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glob", nargs="?", default="*", help="run only these commands")
    glob, idle = parser.parse_args().glob, cost(["-c", IMPORTS], BASE)
    print(f"importing: {idle[0]:.1f} s, {idle[1]:.0f} MB")
    own, met = {}, True
    for name, arguments in COMMANDS.items():
        if not own or fnmatchcase(name, glob):
            base = cost(arguments, BASE)
            print(f"{name}: {base[0]:.1f} s, {base[1]:.0f} MB")
            for size in BASE:
                large = cost(arguments, BASE | {size: 10 * BASE[size]})
                growth = [
                    (after - none) / (before - none) for after, before, none in zip(large, base, idle, strict=True)
                ]
                is_faster = any(
                    ours > theirs for ours, theirs in zip(growth, own.setdefault(size, growth), strict=True)
                )
                met &= not is_faster
                figures = f"{large[0]:.1f} s (x{growth[0]:.1f}), {large[1]:.0f} MB (x{growth[1]:.1f})"
                print(f"  10x {size}: {figures}{'; faster than the model' * is_faster}", flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
