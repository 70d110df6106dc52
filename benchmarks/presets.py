"""False alarms on the presets: the default profile, over seeds and dtypes."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import torch

import decodercheck
from decodercheck.reference import PRESETS, Decoder, preset

DTYPES = ("float32", "float16", "bfloat16")
OPTIONS = {"original": {"cross_attention": True}, "llama": {"window": 8}}  # on odd seeds


def run(job):
    seed, name, dtype = job
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    decoder = Decoder(preset(name, **OPTIONS.get(name, {}) if seed % 2 else {}))
    report = decodercheck.check(decoder, dtype=dtype, seed=seed)
    if report.verdict != "pass":
        print(f"seed {seed}, {name}\n{report}", flush=True)
    return (name, dtype), report.verdict, sum(result.cases for result in report.results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    passed, cases = Counter(), Counter()
    with ProcessPoolExecutor(arguments.workers) as pool:
        for key, verdict, count in pool.map(run, product(range(arguments.seeds), PRESETS, DTYPES)):
            passed[key] += verdict == "pass"
            cases[key] += count
            print(f"{passed.total()} passed", end="\r", file=sys.stderr)
    for (name, dtype), count in passed.items():
        print(f"{name:<12}{dtype:<10}{count} of {arguments.seeds} passed, {cases[name, dtype]:,} cases")
    return 0 if set(passed.values()) == {arguments.seeds} else 1


if __name__ == "__main__":
    sys.exit(main())
