"""`decodercheck export` with parity beside `optimum-cli export onnx`, and then each one's graph as it decodes.

All is in CPU time on one thread, with the sides in turn and bytecode cached, as it is after an install. optimum is
installed apart, in the folder given. It too compares its graph with the source, on one call.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
from huggingface_hub import snapshot_download

from benchmarks.exports import PEERS

MODEL, TARGET, ROUNDS = "HuggingFaceTB/SmolLM2-135M", 0.5, 5
# Under the quick profile: a pass, a padded batch, and on a cache a prefill, a chunk and a step.
LAWS = [f"parity.{name}" for name in ("forward", "cached", "padded")]
PARITY = [f"--law={name}" for name in LAWS]
PROMPT, STEPS = 32, 96
ALONE = dict.fromkeys(("OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS", "ORT_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1")


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given = parser.parse_args()
    if not os.environ.get("HF_HUB_OFFLINE"):
        snapshot_download(given.model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    os.environ.update(ALONE, PYTHONDONTWRITEBYTECODE="")
    return given


def installed(home, packages):
    if not home.exists():
        subprocess.check_call([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", home, *packages])
    return {"PYTHONPATH": str(home.resolve())}


def cpu_time(command, folder, environment=None):
    """A Python process's seconds in user mode, and in the kernel."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, env=os.environ | (environment or {}), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return numpy.subtract(resource.getrusage(resource.RUSAGE_CHILDREN)[:2], before[:2])


def in_turn(rounds, sides):
    """Prints each side's times, and returns their medians."""
    times = numpy.array([[side() for side in sides.values()] for _ in range(rounds)])
    for name, own in zip(sides, times.swapaxes(0, 1), strict=True):
        each = ", ".join(f"{seconds:.1f}" for seconds in own.sum(1))
        print(f"  {name}: {numpy.median(own.sum(1)):.1f} s, {numpy.median(own[:, 0]):.1f} in user mode (rounds {each})")
    sys.stdout.flush()
    return numpy.median(times.sum(2), 0)


def by_us(model, folder, options=("--profile=quick", *PARITY)):
    Path(folder, "ours/model.onnx").unlink(missing_ok=True)
    return cpu_time(["-m", "decodercheck", "export", f"hf:{model}", "-o", "ours/model.onnx", *options], folder)


def by_optimum(model, folder, peers):
    command = ["-m", "optimum.commands.optimum_cli", "export", "onnx", "-m", model, "--task=text-generation-with-past"]
    Path(folder, "theirs/model.onnx").unlink(missing_ok=True)
    return cpu_time([*command, "theirs"], folder, installed(peers / "optimum", PEERS["optimum"].split()))


def decoding(path):
    """The seconds that each call takes: a prefill, and then steps."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    pasts = {each.name: each.shape for each in session.get_inputs() if each.name.startswith("past")}
    presents = [name.replace("past_key_values", "present") for name in pasts]
    cache, start = [numpy.zeros((1, shape[1], 0, shape[3]), "float32") for shape in pasts.values()], 0
    for end in range(PROMPT, PROMPT + STEPS + 1):
        positions = numpy.arange(start, end)[None]
        feeds = {"input_ids": positions + 5, "position_ids": positions, "attention_mask": numpy.ones((1, end), "int64")}
        before, start = time.process_time(), end
        _, *cache = session.run(["logits", *presents], feeds | dict(zip(pasts, cache, strict=True)))
        yield time.process_time() - before


def main() -> int:
    given = arguments(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        sides = {
            "decodercheck export, quick parity": lambda: by_us(given.model, folder),
            "optimum-cli export onnx": lambda: by_optimum(given.model, folder, given.peers),
        }
        print(f"Exporting {given.model}")
        in_turn(1, {"with no options, so with every law": lambda: by_us(given.model, folder, ())})  # it warms up too
        ours, theirs = in_turn(given.rounds, sides)
        print(f"  ratio {ours / theirs:.2f} (target {TARGET})")
        _, *steps = zip(*(decoding(f"{folder}/{side}/model.onnx") for side in ("ours", "theirs")), strict=True)
    step = statistics.median(first / second for first, second in steps)
    each = " and ".join(f"{1000 * statistics.median(side):.1f}" for side in zip(*steps, strict=True))
    print(f"A step after {PROMPT} tokens: {each} ms, ratio {step:.2f} (target 1)")
    return 0 if ours / theirs <= TARGET and step <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
