"""The GitHub Actions workflow that `init` writes. It runs the test file, so it never holds the TARGET."""

import json
import sys
from collections.abc import Sequence
from importlib import metadata
from string import Template
from urllib.parse import quote, urlsplit

from .options import DEFAULT_FOLDER

VARIABLE = "DECODERCHECK_SOURCE"
EXAMPLE = "git+https://HOST/OWNER/decodercheck@COMMIT"


class _Template(Template):
    delimiter = "%"  # $ is the shell's and the workflow's


_WORKFLOW = _Template(r"""name: decodercheck

on: [push, pull_request]

permissions:
  contents: read

jobs:
  laws:
    runs-on: ubuntu-latest
    defaults:
      run:
        working-directory: %folder
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "%python"
      - name: Install decodercheck
        env:
          # decodercheck is not on PyPI, so never install it by its bare name.
          # %advice
          %variable: %source
        run: |
          if [ -z "$%variable" ]; then
            echo "::error::Set %variable in this workflow file to a pip URL, such as %example"
            exit 1
          fi
          python -m pip install torch%torch_index
          python -m pip install "decodercheck%extras @ $%variable"
      - name: Install the project
        run: |
          if [ -f requirements.txt ]; then
            python -m pip install -r requirements.txt
          fi
          if [ -f setup.py ] || grep -qsE '^\[(project|build-system)\]' pyproject.toml; then
            python -m pip install -e .
          fi
      - name: Run the laws
        run: python -m pytest %tests --decoder-markdown="$GITHUB_STEP_SUMMARY"
      - name: Keep the counterexamples
        if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: counterexamples
          path: "**/%counterexamples/"
          include-hidden-files: true
          if-no-files-found: ignore
""")


def workflow_text(folder: str, tests: str, extras: Sequence[str], source: str | None, *, on_cpu: bool) -> str:
    """`folder` is the project's, within the repository. `tests` is a path of our own choosing."""
    unset = "SET THIS here. Pull requests from forks get no repository variables or secrets."
    return _WORKFLOW.substitute(
        folder=_scalar(folder),
        python="{}.{}".format(*sys.version_info),
        advice="This is where the copy that wrote this file came from." if source else unset,
        variable=VARIABLE,
        example=EXAMPLE,
        source=_scalar(source or ""),
        torch_index=" --index-url https://download.pytorch.org/whl/cpu" * on_cpu,
        extras=f"[{','.join(extras)}]" * bool(extras),
        tests=tests,
        counterexamples=DEFAULT_FOLDER,
    )


def installed_source() -> str | None:
    """The repository and commit that pip took this copy from, without credentials, if another machine can use it."""
    try:
        origin = json.loads(metadata.distribution("decodercheck").read_text("direct_url.json") or "{}")
        address, vcs = urlsplit(origin["url"]), origin["vcs_info"]
        user, _, host = address.netloc.rpartition("@")
        user = "git@" if user == "git" and "ssh" in address.scheme else ""  # an account that is no secret
        source = f"{vcs['vcs']}+{address.scheme}://{user}{host}{address.path}@{vcs['commit_id']}"
    except (metadata.PackageNotFoundError, KeyError, TypeError, ValueError):
        return None
    if address.scheme == "file":
        return None
    return source + (f"#subdirectory={quote(origin['subdirectory'])}" if origin.get("subdirectory") else "")


def _scalar(text: str) -> str:
    """Quoted for YAML, and so that Actions evaluates none of it."""
    quoted = json.dumps(text.replace("${{", "${{ '${{' }}"), ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
