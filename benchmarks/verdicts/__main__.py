"""Check each decoder with the default settings. A faulty one must fail, and a correct one must pass."""

import argparse
import sys
from collections import Counter
from fnmatch import fnmatchcase

from ..scoreboard import rows
from . import correct, faulty

SUBJECTS = {
    subject.__name__: (subject, spec, expected)
    for module, expected in ((faulty, "fail"), (correct, "pass"))
    for subject, spec in module.SUBJECTS.items()
}


def check_subject(job):
    subject, spec, _ = SUBJECTS[job["name"]]
    return rows.checked(subject, spec=spec)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], help="the decoders to check, by name")
    rows.add_options(parser)
    arguments = parser.parse_args()
    jobs = [{"name": name} for name in SUBJECTS if any(fnmatchcase(name, glob) for glob in arguments.globs)]
    counts = Counter()
    for row in rows.results(check_subject, jobs, arguments.workers, arguments.rows):
        expected = SUBJECTS[row["name"]][2]
        counts[expected, row["verdict"]] += 1
        laws = ", ".join([failure["law"] for failure in row["failures"]] + row["errors"])
        print(f"{row['name']:<26}expected {expected}, got {row['verdict']:<6}{laws}", flush=True)
    for (expected, verdict), count in sorted(counts.items()):
        print(f"expected {expected}, got {verdict}: {count}")
    return int(any(expected != verdict for expected, verdict in counts))


if __name__ == "__main__":
    # Spawned workers cannot import a package's `__main__` as the main module.
    from benchmarks.verdicts.__main__ import main as imported_main

    sys.exit(imported_main())
