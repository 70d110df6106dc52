"""`--inputs`: the user's own text or token ids."""

import json
import re
import reprlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .adapters import Adapter, Unsupported
from .errors import DecoderCheckError

MAX_BYTES, MAX_INPUTS = 2**20, 1000
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}([,.]|[^\S\t])\d{3}(?![\d.eE])")
# An empty cell, or what numpy, pandas, R and spreadsheets write for one.
_MISSING_VALUE = re.compile(r"|nan|<?NA>?|#?N/A|null|None", re.IGNORECASE)
_BLANK_ROW = re.compile(r'(?:[\s,;]|"")*')
_LIST_OF_IDS = re.compile(r"\s*\[[\s\[]*\d[\s\d,\[\]]*")


class UserInputs:
    def __init__(self, path: str | Path | None) -> None:
        """Read at once, so that a bad file is reported before a long load."""
        self._path, self._entries = path, _entries(Path(path)) if path else []
        if path and not 0 < len(self._entries) <= MAX_INPUTS:
            raise DecoderCheckError(
                f"{path} holds {len(self._entries)} inputs. Give from 1 to {MAX_INPUTS}, one a line."
            )

    def ids(self, adapters: Sequence[Adapter]) -> list[list[int]]:
        """The decoders that will be given them. Text goes to the first that has a tokenizer."""
        return [_checked(entry, adapters, f"Input {number} of {self._path}") for number, entry in self._entries]


def _checked(entry: object, adapters: Sequence[Adapter], place: str) -> list[int]:
    vocab = min(adapter.traits.vocab or 0 for adapter in adapters)
    if not vocab:
        raise DecoderCheckError("The decoder takes hidden states, not tokens. Leave out --inputs.")
    try:
        ids = _encoded(entry, adapters) if isinstance(entry, str) else entry
    except Unsupported as error:
        raise DecoderCheckError(f"{place} is text, {reprlib.repr(entry)}. {error}") from None
    if not isinstance(ids, list) or not ids or not all(type(token) is int for token in ids):
        wrong = next((each for each in ids if type(each) is not int), ids) if isinstance(ids, list) else ids
        raise DecoderCheckError(f"{place} is neither text nor a list of token ids. Correct {reprlib.repr(wrong)}.")
    if outside := [token for token in ids if not 0 <= token < vocab]:
        raise DecoderCheckError(f"{place} has the id {outside[0]}. Ids run from 0 to {vocab - 1}.")
    return ids


def _encoded(text: str, adapters: Sequence[Adapter]) -> list[int]:
    for adapter in adapters[:-1]:
        with suppress(Unsupported):
            return adapter.encode(text)
    return adapters[-1].encode(text)


def _entries(path: Path) -> list[tuple[int, object]]:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)  # a pipe has no size
        if len(content) > MAX_BYTES:
            raise DecoderCheckError(f"{path} is over 1 MiB. Give a sample of it.")
        text = content.decode("utf-8-sig")
        if path.suffix.lower() == ".json" or _is_one_list(text):
            entries = json.loads(text)
            is_one = not isinstance(entries, list) or (entries and all(type(each) is int for each in entries))
            return list(enumerate([entries] if is_one else entries, 1))
        lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if not _BLANK_ROW.fullmatch(line)]
        for number, line in lines:
            _check_missing_cells(line, number, path)
        return [(number, _entry(line.strip(), f"Input {number} of {path}")) for number, line in lines]
    except (OSError, ValueError, RecursionError) as error:
        raise DecoderCheckError(f"Cannot read the inputs {path}: {error}. Give a UTF-8 text or JSON file.") from None


def _is_one_list(text: str) -> bool:
    """Line by line, JSON that nests or spans lines would fall apart into text and single tokens."""
    with suppress(ValueError):
        return bool(_LIST_OF_IDS.fullmatch(text) and json.loads(text))
    return False


def _check_missing_cells(line: str, line_number: int, path: Path) -> None:
    """Reject a row of ids with a missing cell. Empty cells at its end only pad it to the width of the longest row."""
    row = line.rstrip(" \t,;").removesuffix("]")
    if row.lstrip().startswith("["):
        row = row.lstrip().removeprefix("[").lstrip()
    if re.search("[,;]", row):
        cells = re.split("[,;]", row)
    elif "\t" in row.strip() or len(row.split()) == 1:
        cells = row.split("\t")
    else:
        cells = row.split()
    cells = [cell.strip().strip('"').strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    missing_columns = [column for column, cell in enumerate(cells, 1) if _MISSING_VALUE.fullmatch(cell)]
    if missing_columns and _ids(" ".join(cell for cell in cells if not _MISSING_VALUE.fullmatch(cell))):
        cell = cells[missing_columns[0] - 1]
        raise DecoderCheckError(
            f"{path}, line {line_number}, column {missing_columns[0]}: expected a token id, "
            f"got {repr(cell) if cell else 'an empty cell'}. Fill in the cell or delete it."
        )


def _entry(line: str, place: str) -> list[int] | str:
    ids = _ids(line)
    if not ids and not _ids(_THOUSANDS.sub("0", line)):
        return line
    # Separators of two kinds, or one within quotes, may be marks of thousands.
    separators = set(re.findall(r"(?<=\d)\D+(?=\d)", re.sub(" +", " ", line)))
    for found in _THOUSANDS.finditer(line):
        if len(separators) > 1 or f'"{found[0]}"' in line:
            raise DecoderCheckError(
                f"{place} has {found[0]}, which can be read in two ways. "
                "Write ids with no mark of thousands, and one kind of separator."
            )
    return ids or line


def _ids(line: str) -> list[int] | None:
    """Also as `numpy.savetxt` and spreadsheets write them: 1.0, 1e+01 or "1"."""
    words = [word.strip('"') for word in re.findall(r"[^\s,;]+", line.rstrip(",;").removeprefix("[").removesuffix("]"))]
    words = list(filter(None, words))  # quoted padding
    numbers = [float(word) for word in words if _NUMBER.fullmatch(word)]
    return list(map(int, numbers)) if len(numbers) == len(words) and all(map(float.is_integer, numbers)) else None
