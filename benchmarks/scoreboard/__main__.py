"""Score decodercheck's default profile on planted faults, beside plain allclose checks and pytest-torch."""

import argparse
import sys
from fnmatch import fnmatchcase
from importlib.util import find_spec

from . import rows, runs, scoring


def jobs(arguments):
    modes = ["with"] if arguments.catalogue else arguments.spec or ["with", "without"]
    return [
        {"fault": name, "layer": layer, "dtype": dtype, "spec": mode}
        | {"seed": arguments.seed, "catalogue": arguments.catalogue}
        for mode in modes
        for dtype in arguments.dtype or scoring.CAUGHT
        for name, fault in runs.faults_of(arguments.catalogue).items()
        if any(fnmatchcase(name, glob) for glob in arguments.only or ["*"])
        if dtype in (getattr(fault, "dtypes", None) or [dtype])
        for layer in ([None, runs.layer_of(name, arguments.catalogue)] if fault.is_in_blocks else [None])
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard", description=__doc__)
    parser.add_argument("--only", action="append", metavar="GLOB", help="the faults to run, by name")
    parser.add_argument("--dtype", action="append", choices=list(scoring.CAUGHT))
    parser.add_argument("--spec", action="append", choices=["with", "without", "against"])
    parser.add_argument("--catalogue", action="store_true", help="decodercheck's own faults, which carry their Spec")
    parser.add_argument("--seed", type=int, default=0)
    rows.add_options(parser)
    arguments = parser.parse_args()
    if arguments.catalogue and arguments.spec not in (None, ["with"]):
        parser.error("the catalogue's decoders carry their Spec, so --spec does not apply")
    if not arguments.catalogue and not find_spec("pytest_torch"):
        parser.error("pytest-torch is missing. Run `make scoreboard`, or put it on PYTHONPATH.")
    if not (chosen := jobs(arguments)):
        parser.error("no fault matches --only")
    done = []
    for row in rows.results(runs.run, chosen, arguments.workers, arguments.rows):
        done.append(row)
        for remark in scoring.remarks(row):
            print(remark, flush=True)
    print(f"\n{scoring.table(done)}\n")
    unmet = list(scoring.unmet_targets(done))
    for target in unmet:
        print(f"Target not met: {target}")
    return 1 if unmet else 0


if __name__ == "__main__":
    sys.exit(main())
