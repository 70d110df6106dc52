"""False alarms: the default profile on correct decoders, over seeds and dtypes, with their Spec and without."""

import argparse
import sys

from . import rows
from .hosts import HOSTS

DTYPES = ("float32", "bfloat16", "float16")


def job(number):
    """The run's number is its seed. A decoder that is right only by its Spec always gets it."""
    lap, place = divmod(number, len(HOSTS))
    name, turn = list(HOSTS)[place], lap + place
    mode = "with" if turn % 2 == 0 or HOSTS[name].needs_spec else "without"
    return {"host": name, "dtype": DTYPES[turn % len(DTYPES)], "spec": mode, "seed": number}


def run(job):
    host = HOSTS[job["host"]]
    spec = host.spec if job["spec"] == "with" else None
    return rows.checked(host.build(job["seed"]), spec=spec, dtype=job["dtype"], seed=job["seed"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard.correct", description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    rows.add_options(parser)
    arguments = parser.parse_args()
    jobs = map(job, range(arguments.first, arguments.first + arguments.runs))
    passed = 0
    for row in rows.results(run, jobs, arguments.workers, arguments.rows):
        passed += row["verdict"] == "pass"
        if row["verdict"] != "pass":
            reasons = ", ".join([each["law"] for each in row["failures"]] + row["errors"])
            print("{verdict}: run {seed}, {host}, {dtype}, {spec} its Spec:".format(**row), reasons, flush=True)
    print(f"{passed} of {arguments.runs} passed")
    return 0 if passed == arguments.runs else 1


if __name__ == "__main__":
    sys.exit(main())
