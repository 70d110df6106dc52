"""Every law on several decoders, in one process and then on two pytest-xdist workers, each on one thread.

The times are those of the whole commands, with their start-up. The two reports must be equal.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

TARGET = 1.7
DECODERS = ("gpt2", "llama", "mixtral", "gemma2")
# pytest's controller notes how long each worker's tests took.
CONFTEST = """
import os

def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open("durations.txt", "a") as file:
            print(getattr(report, "worker_id", "alone"), report.duration, file=file)
"""


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(workers):
    """Seconds by the clock, seconds of CPU, and the report."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text(CONFTEST)
        command = [sys.executable, "-m", "pytest", f"-n={workers}", "--decoder-json=report.json"]
        command += [f"--decoder=reference:{name}" for name in DECODERS]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
        start, before = time.perf_counter(), cpu_seconds()
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
        clock, cpu, busy = time.perf_counter() - start, cpu_seconds() - before, Counter()
        for worker, seconds in map(str.split, Path(folder, "durations.txt").read_text().splitlines()):
            busy[worker] += float(seconds)
        shares = " and ".join(f"{seconds:.1f} s" for seconds in busy.values())
        print(f"-n {workers}: {clock:.1f} s, of which in tests {shares}; {cpu:.1f} s of CPU", flush=True)
        return clock, cpu, json.loads(Path(folder, "report.json").read_text())


def main() -> int:
    (alone, alone_cpu, serial), (spread, spread_cpu, merged) = run(0), run(2)
    print(f"one process / two workers: {alone / spread:.2f} (target {TARGET})")
    print(f"by CPU time shared evenly by two cores: {2 * alone_cpu / spread_cpu:.2f}")
    print(f"the reports, of {len(serial['results'])} results, {'are equal' if merged == serial else 'differ'}")
    return int(alone / spread < TARGET or merged != serial)


if __name__ == "__main__":
    sys.exit(main())
