"""`decodercheck bench` beside optimum-benchmark, on distilgpt2 at the latter's default shape, in wall time.

optimum-benchmark is installed apart, in the folder given, since it needs an older transformers.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from decodercheck import read_report

MODEL, BATCH, PROMPT, TARGET = "distilbert/distilgpt2", 2, 16, 0.5
PEER = (
    "optimum-benchmark==0.6.0 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 accelerate==1.16.0 "
    "datasets==5.0.1 hydra-core==1.3.8 omegaconf==2.3.1 antlr4-python3-runtime==4.9.3 colorlog flatten-dict "
    "nvidia-ml-py pandas pyarrow dill==0.4.1 multiprocess==0.70.19 xxhash httpx httpcore requests urllib3 "
    "charset-normalizer certifi"
)
THEIRS = """
import json, sys
from optimum_benchmark import Benchmark, BenchmarkConfig, InferenceConfig, ProcessConfig, PyTorchConfig

if __name__ == "__main__":
    model, batch, prompt = sys.argv[1], *map(int, sys.argv[2:])
    backend = PyTorchConfig(model=model, device="cpu", task="text-generation", library="transformers")
    scenario = InferenceConfig(input_shapes={"batch_size": batch, "sequence_length": prompt})
    report = Benchmark.launch(BenchmarkConfig("gpt2", launcher=ProcessConfig(), scenario=scenario, backend=backend))
    with open("theirs.json", "w") as file:
        json.dump([1000 * each.latency.p50 for each in (report.prefill, report.per_token)], file)
"""


def seconds_of(arguments, folder, **environment):
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options, ratios, is_tight = parser.parse_args(), [], True
    home = options.peers.resolve() / "optimum-benchmark"
    if not home.exists():
        seconds_of(["-m", "pip", "install", "--no-deps", "--target", home, *PEER.split()], ".")
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "theirs.py").write_text(THEIRS)
        for _ in range(options.rounds):
            theirs = seconds_of(["theirs.py", model, BATCH, PROMPT], folder, PYTHONPATH=str(home))
            shape = [f"--batch={BATCH}", f"--prompt={PROMPT}"]
            ours = seconds_of(["-m", "decodercheck", "bench", f"hf:{model}", *shape, "--json=ours.json"], folder)
            ratios.append(ours / theirs)
            print(f"{ours:.1f} s, and optimum-benchmark {theirs:.1f} s")
            medians = json.loads(Path(folder, "theirs.json").read_text())
            for row, median in zip(read_report(Path(folder, "ours.json")).latency, medians, strict=True):
                width = (row.p50_interval_ms[1] - row.p50_interval_ms[0]) / row.p50_ms
                is_tight &= width <= 0.03
                print(f"  {row.phase}: {row.p50_ms:.1f} ms in an interval {width:.1%} wide; theirs {median:.1f} ms")
    print(f"time over optimum-benchmark's: {statistics.median(ratios):.2f} (target {TARGET})")
    return int(statistics.median(ratios) > TARGET or not is_tight)


if __name__ == "__main__":
    sys.exit(main())
