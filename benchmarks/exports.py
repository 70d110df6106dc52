"""Pretrained models, exported by decodercheck, optimum and onnxruntime-genai, through the command line.

The other exporters and onnxruntime-gpu are installed apart, in the folder given, since their versions clash.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download

from decodercheck import read_report

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = {
    "optimum": (
        "optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 "
        "requests urllib3 charset_normalizer certifi idna"
    ),
    "genai": "onnxruntime-genai==0.18.0",
    "gpu": "onnxruntime-gpu==1.32.0",
}
QUANTISE = (
    "import sys, onnxruntime.quantization as q; q.quantize_dynamic(*sys.argv[1:], weight_type=q.QuantType.QUInt8)"
)


class Sweep:
    def __init__(self, peers, work, only):
        self.peers, self.work, self.only, self.met = peers, work, only, True

    def python(self, *arguments, peer=None, check=True):
        """The exit code and the CPU time."""
        extra = {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
        if peer:
            extra["PYTHONPATH"] = home = str(self.peers / peer)
            if not Path(home).exists():
                self.python("-m", "pip", "install", "--no-deps", "--target", home, *PEERS[peer].split())
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.work, env=os.environ | extra, capture_output=True, check=check)
        return done.returncode, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    def row(self, name, wanted, *arguments, make=lambda: None, peer=None):
        if not fnmatch(name, self.only):
            return
        make()
        start = time.perf_counter()
        code, _ = self.python("-m", "decodercheck", *arguments, "--json=report.json", peer=peer, check=False)
        report = read_report(self.work / "report.json")
        held = [result for result in report.results if result.status == "pass"]
        ratio = max((result.ratio or 0 for result in held), default=0)
        seconds = time.perf_counter() - start
        print(f"{name}: exit {code} (wanted {wanted}), {len(held)} held, largest ratio {ratio:.1f}, {seconds:.0f} s")
        for result in report.results:
            if result.law == "parity.forward" and result.divergence:
                print(f"  {result.divergence}")
            if result.status in ("fail", "error"):
                print(f"  {result.law}: {result.evidence.description if result.evidence else result.reason}")
        print(f"  {report.error}\n" if report.error else "", end="", flush=True)
        self.met &= code == wanted

    def by_optimum(self, model, folder):
        if not (self.work / folder).exists():
            arguments = ["export", "onnx", "-m", model, "--task=text-generation-with-past", folder]
            _, seconds = self.python("-m", "optimum.commands.optimum_cli", *arguments, peer="optimum")
            print(f"optimum-cli export of {model}: {seconds:.0f} s of CPU time")

    def by_genai(self, precision):
        if not (self.work / precision).exists():
            source = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
            arguments = ["-i", source, "-o", precision, "-p", precision, "-e", "cpu"]
            self.python("-m", "onnxruntime_genai.models.builder", *arguments, peer="genai")

    def in_int8(self):
        self.by_optimum(GPT2, "distilgpt2")
        if not (self.work / "int8.onnx").exists():
            self.python("-c", QUANTISE, "distilgpt2/model.onnx", "int8.onnx")

    def run(self):
        for model in (GPT2, SMOL):
            name, against = model.partition("/")[2], f"--against=hf:{model}"
            for dtype in ("float32", "float16"):
                self.row(
                    f"export {name} {dtype}", 0, "export", f"hf:{model}", f"-o{name}{dtype}.onnx", f"--dtype={dtype}"
                )
            for label, extra in (("alone", []), ("against its source", [against])):
                self.row(
                    f"optimum {name} {label}",
                    0,
                    "check",
                    name,
                    *extra,
                    make=lambda m=model, n=name: self.by_optimum(m, n),
                )
        against = f"--against=hf:{SMOL}"
        self.row("genai padded", 1, "check", "fp32", make=lambda: self.by_genai("fp32"))
        self.row("genai unpadded", 0, "check", "fp32,padding=none", against, make=lambda: self.by_genai("fp32"))
        self.row("genai int4", 0, "check", "int4,padding=none", against, make=lambda: self.by_genai("int4"))
        self.row("dynamic int8", 0, "check", "int8.onnx,allow_coupling=true", f"--against=hf:{GPT2}", make=self.in_int8)
        self.row("no GPU", 2, "check", "int8.onnx", "--device=cuda", make=self.in_int8, peer="gpu")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--only", default="*", help="a glob of row names")
    arguments = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as work:
        sweep = Sweep(arguments.peers.resolve(), Path(work), arguments.only)
        sweep.run()
    return 0 if sweep.met else 1


if __name__ == "__main__":
    sys.exit(main())
