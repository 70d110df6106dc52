"""Check every causal architecture in transformers, shrunk. A whole run rewrites the table in docs/survey.md."""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..scoreboard import rows as resumable
from . import table
from .confirming import confirming
from .runs import run

ROOT = Path(__file__).parents[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="GLOB", help="the model types to check")
    parser.add_argument("--profile", choices=("quick", "default", "thorough"), default="default")
    resumable.add_options(parser)
    parser.set_defaults(rows=ROOT / "build" / "survey.jsonl")
    arguments = parser.parse_args()
    jobs = [
        {"architecture": name, "transformers": transformers.__version__, "profile": arguments.profile}
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if fnmatch(name, arguments.only or "*")
    ]
    if not jobs:
        parser.error(f"no model type matches {arguments.only!r}")
    arguments.rows.parent.mkdir(parents=True, exist_ok=True)

    rows = []
    for row in resumable.results(run, jobs, arguments.workers, arguments.rows):
        rows.append(row)
        print(f"{len(rows)}/{len(jobs)} {row['architecture']}: {row['verdict']}, {row['seconds']} s", file=sys.stderr)

    problems = [f"{row['architecture']} crashed: {row['why']}" for row in rows if row["verdict"] == "crash"]
    for row in rows:
        for failure in row["failures"]:
            failure["script"] = confirming(row["architecture"], failure["law"])
            if not failure["script"]:
                problems.append(f"{row['architecture']} breaks {failure['law']}, unconfirmed: {failure['observed']}")
    if arguments.only:
        print(table.render(rows))
    else:
        table.write(ROOT / "docs" / "survey.md", table.render(rows))
        print(table.headline(rows))
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
