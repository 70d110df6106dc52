"""The scripts in finds/, each of which shows one fault with no help from decodercheck."""

import ast
import subprocess
import sys
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

FINDS = Path(__file__).parent / "finds"


@cache
def _claims():
    """Each script's `EXPLAINS`, which maps an architecture to patterns of laws. It is read without being run."""
    return {
        path: ast.literal_eval(node.value)
        for path in sorted(FINDS.glob("*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "EXPLAINS"
    }


@cache
def _shows_its_fault(path):
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, check=False)
    # A script that crashes exits with 1 too, and that confirms nothing.
    return done.returncode == 1 and "Traceback (most recent call last)" not in done.stderr


def confirming(architecture, law):
    """The name of a script that claims this failure and still shows its fault."""
    for path, claims in _claims().items():
        if any(fnmatch(law, pattern) for pattern in claims.get(architecture, ())) and _shows_its_fault(path):
            return path.name
    return None
