"""The Python files that `init` writes. Users' text enters them only as a literal or as a comment."""

import inspect
import json
from collections.abc import Sequence
from textwrap import fill

from torch import nn

from .options import DEFAULT_FOLDER
from .reports.wording import printable

_TEST = '''\
"""One test for each of decodercheck's laws. `decodercheck laws` lists them."""

from pathlib import Path

import pytest

import decodercheck

ROOT = Path(__file__).resolve().parents[{depth}]
TARGET = {target}
{why_required}
REQUIRED = [
{required}
]


@pytest.fixture(autouse=True)
def _in_the_project(monkeypatch):
    monkeypatch.chdir(ROOT)  # TARGET starts from there, wherever pytest does

{parity}
@decodercheck.parametrize_with_laws(TARGET, require=REQUIRED, save_to=ROOT / "{folder}")
def test_decoder(law):
    law()
'''
_KNOWN = "# These could run when this file was written. If one is ever skipped, its test fails."
_UNKNOWN = '# If one of these is ever skipped, its test fails. Once the adapter works, add those that run, as "cache".'
_PARITY = """
# Parity compares the outputs with another decoder's, and alone finds a wrong scale or RoPE base. To run it, add
# against="TARGET" or spec="spec.toml" here, and "parity.forward" above. `decodercheck identify` drafts a spec."""

_ADAPTER = '''\
"""Makes the model callable in a way that decodercheck knows. Fill in Wrapper.forward."""

from pathlib import Path

from torch import nn

import decodercheck

ROOT = Path(__file__).resolve().parents[{depth}]
TARGET = {target}

# decodercheck could not call the model as it is:
{cause}


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        # Take tokens [batch, length] or hidden states [batch, length, width], and return [batch, length, ...].
        # Call self.model(...), not self.model.forward(...), so that its blocks can be traced. It takes:
{signature}
        # If the causal mask is the caller's job, make it here. To have more checked, add the arguments
        # attention_mask (1 at real tokens), position_ids, or cache (None at first; return output, cache).
        raise NotImplementedError("Fill in Wrapper.forward in {name}")


def build():
    return Wrapper(decodercheck.load_module(TARGET, start=ROOT))
'''


def tests_text(target: str, depth: int, required: Sequence[str], *, known: bool, hints_at_parity: bool) -> str:
    """`depth` is how many folders below the project's the file lies."""
    names = " ".join(f"{_literal(name)}," for name in required)
    return _TEST.format(
        depth=depth,
        target=_literal(target),
        why_required=_KNOWN if known else _UNKNOWN,
        required=fill(names, 116, initial_indent=" " * 4, subsequent_indent=" " * 4, break_long_words=False),
        parity=_PARITY * hints_at_parity,
        folder=DEFAULT_FOLDER,
    )


def adapter_text(target: str, depth: int, name: str, module: nn.Module, cause: str) -> str:
    try:
        signature = str(inspect.signature(module.forward))
    except (TypeError, ValueError):  # as for TorchScript
        signature = "(...)"
    return _ADAPTER.format(
        depth=depth,
        target=_literal(target),
        name=name,
        cause=_comment(cause, ""),
        signature=_comment(f"{type(module).__name__}.forward{signature}", " " * 8),
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)


def _comment(text: str, indent: str) -> str:
    start = f"{indent}#     "
    return fill(printable(text), 116, initial_indent=start, subsequent_indent=start, break_long_words=False)
