"""The gate's verdicts on an unchanged decoder and on one that is 10% slower, with and without a busy core.

Against a baseline, each trial is a process of its own, and its baseline is what the trial before it wrote.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import decodercheck

from .subjects import Paced, Slowed

CHANGES = {"unchanged": 0, "10% slower": 0.1}
MOST_FALSE, LEAST_FLAGGED = 0.01, 0.95
WORDS = {"pass": "held", "fail": "flagged", "error": "could not tell"}
STORED = {"paced": lambda share: Paced(0.004 * (1 + share), 0.002 * (1 + share)), "small": Slowed}
# 17 MB of weights, which fit a shared cache only while the neighbours are quiet. It gets a fifth of the trials.
NOISY = {"vocab": 2000, "width": 256, "layers": 4}
# A small part of the default time, which makes the gate's job harder and the sweep affordable.
bench = partial(decodercheck.bench, prompt=32, laws="shape.output", max_seconds=0.25)


def two_targets(trials):
    for number in range(trials):
        for change, share in CHANGES.items():
            yield f"small, {change}", bench(Slowed(0), Slowed(share)).verdict
            if number % 5 == 0:
                yield f"noisy, {change}", bench(Slowed(0, **NOISY), Slowed(share, **NOISY), max_seconds=1).verdict


def baseline(trials):
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(trials + 1):
            command = [sys.executable, "-m", __spec__.name, "--trial", folder]
            yield from json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def baseline_trial(folder):
    for name, build in STORED.items():
        file = folder / f"{name}.json"
        stored = file if file.exists() else None
        reports = {change: bench(build(share), baseline=stored) for change, share in CHANGES.items()}
        decodercheck.write_report(reports["unchanged"], file, "json")
        yield from ((f"{name}, {change}", report.verdict) for change, report in reports.items() if stored)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", action="append", choices=["two_targets", "baseline"])
    parser.add_argument("--machine", action="append", choices=["idle", "busy"])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--trial", type=Path, help="run one trial against the baselines in this folder")
    options, met = parser.parse_args(), True
    if options.trial:
        return print(json.dumps(list(baseline_trial(options.trial))))
    for mode in options.mode or ("two_targets", "baseline"):
        for machine in options.machine or ("idle", "busy"):
            counts = defaultdict(Counter)
            with ExitStack() as stack:
                if machine == "busy":
                    stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
                for name, verdict in {"two_targets": two_targets, "baseline": baseline}[mode](options.trials):
                    counts[name][verdict] += 1
            for name, seen in counts.items():
                flagged = seen["fail"] / seen.total()
                met &= flagged >= LEAST_FLAGGED if "slower" in name else flagged <= MOST_FALSE
                print(f"{mode}, {machine}, {name}:", ", ".join(f"{seen[k]} {WORDS[k]}" for k in WORDS), flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
