"""Any text as GitHub's Markdown that shows just that text. None of it may start a line."""

import re
from collections.abc import Sequence
from itertools import count

from .wording import one_line, printable

# Also keeps the fence of a code span under the 80 backticks that GitHub's parser reads.
_LONGEST = 2000
_MARKUP = re.compile(r"[\\*_~\[\]<>&]")
# GitHub finds mentions, issues, commits, emoji, maths and addresses after it has removed backslashes, but not in code.
_NEEDS_CODE = re.compile(r"[`@#$]|:\S|www\.|gh-\d|[0-9a-f]{7}", re.IGNORECASE)


def text(value: str) -> str:
    lines = printable(_clipped(value)).split("\n")
    return "<br>".join(" ".join(map(_word, line.split(" "))) for line in lines)


def code(value: str) -> str:
    return _span(one_line(_clipped(value))) if value else ""


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> str:
    """The cells are Markdown already. `right` says which columns are aligned to the right."""
    rule = ["--:" if is_right else ":--" for is_right in right or [False] * len(header)]
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in (header, rule, *rows))


def _cell(markdown: str) -> str:
    return markdown.replace("|", "\\|")  # inside code too, since a row is split first


def _word(word: str) -> str:
    if _NEEDS_CODE.search(word):
        before_punctuation = word.rstrip(".,;:")
        if before_punctuation:
            return _span(before_punctuation) + word[len(before_punctuation) :]
        return _span(word)
    return _MARKUP.sub(r"\\\g<0>", word)


def _span(content: str) -> str:
    runs = set(re.findall("`+", content))
    fence = next(fence for length in count(1) if (fence := "`" * length) not in runs)
    space = " " * (content.strip("` ") != content and not content.isspace())  # the parser strips one from each end
    return f"{fence}{space}{content}{space}{fence}"


def _clipped(value: str) -> str:
    return value if len(value) <= _LONGEST else f"{value[:_LONGEST]}…"
