"""False alarms on pretrained weights, with the last commit installed outside the checkout.

Each model, dtype and seed goes through the command line and through pytest. The two take turns, seed by seed,
at using the copy installed from a wheel and the one installed from a git URL.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
DTYPES = ("float32", "bfloat16")
INTERFACES = ("cli", "pytest")
CORE = {"shape", "causal", "residual", "norm", "cache"}


def install(folder):
    call = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    call(["git", "clone", "--quiet", ROOT, folder / "clone"])
    call([sys.executable, "-m", "build", "--wheel", "--outdir", folder, folder / "clone"])
    sources = {"wheel": f"{next(folder.glob('*.whl'))}[hf]", "git": f"git+{ROOT.as_uri()}"}
    for name, source in sources.items():
        call([sys.executable, "-m", "venv", folder / name])
        for requirement in ("torch", source, "transformers"):
            call([folder / name / "bin/pip", "install", "--constraint", ROOT / "constraints.txt", requirement])
    return list(sources)


def run(folder, installs, job):
    interface, seed, model, dtype = job
    installed = installs[(seed + INTERFACES.index(interface)) % 2]
    work = Path(tempfile.mkdtemp(dir=folder))
    if interface == "cli":
        command = ["decodercheck", "check", f"hf:{model}", f"--dtype={dtype}", f"--seed={seed}", "--json=out"]
    else:
        command = [
            "pytest",
            f"--decoder=hf:{model}",
            f"--decoder-dtype={dtype}",
            f"--decoder-seed={seed}",
            "--junitxml=out",
        ]
    command[0] = folder / installed / "bin" / command[0]
    done = subprocess.run(command, cwd=work, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    good = done.returncode == 0 and CORE | {"parity"} <= families_that_held(interface, work / "out")
    print(
        f"seed {seed} {interface} {installed} {model} {dtype}: {'pass' if good else done.stdout + done.stderr}",
        flush=True,
    )
    return (model, dtype, interface), good


def families_that_held(interface, report):
    if interface == "cli":
        laws = [result["law"] for result in json.loads(report.read_text())["results"] if result["status"] == "pass"]
    else:
        laws = [test.get("name").split("-")[-1] for test in ElementTree.parse(report).iter("testcase") if not len(test)]
    return {law.partition(".")[0] for law in laws}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--interface", choices=INTERFACES, help="only this one")
    arguments = parser.parse_args()
    passed = Counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.workers) as pool:
        jobs = product(
            [arguments.interface] if arguments.interface else INTERFACES, range(arguments.seeds), MODELS, DTYPES
        )
        for key, good in pool.map(partial(run, Path(folder), install(Path(folder))), jobs):
            passed[key] += good
    for key, count in passed.items():
        print(*key, f"{count} of {arguments.seeds} passed")
    return 0 if set(passed.values()) == {arguments.seeds} else 1


if __name__ == "__main__":
    sys.exit(main())
