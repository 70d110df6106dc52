"""How native code is built and called: `[tool.decodercheck.native]`, and `impl.cu,key=value`."""

import re
import shlex
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ..settings import read_table, split_target

SUFFIXES = (".cu", ".cpp", ".cc", ".c", ".so")
_FREE_TEXT = ("flags", "argument")
_LARGEST = 2**17


class Sizes(NamedTuple):
    """The sizes that an axis may have."""

    multiple: int = 1
    is_fixed: bool = False

    def padded(self, size: int) -> int:
        return -(-size // self.multiple) * self.multiple

    def limit(self, stated: int | None) -> int | None:
        largest = min(filter(None, (stated, self.is_fixed and self.multiple)), default=None)
        return largest and largest // self.multiple * self.multiple

    def __str__(self) -> str:
        return str(self.multiple) if self.is_fixed else f"a multiple of {self.multiple}"


def _sizes(given: object) -> Sizes:
    if not (match := re.fullmatch(r"(\d{1,6})([nN]?)", str(given))) or not 1 <= int(match[1]) <= _LARGEST:
        raise ValueError(f"give a fixed size up to {_LARGEST:,}, such as 128, or a multiple, such as 16n")
    return Sizes(int(match[1]), not match[2])


def _words(given: object) -> object:
    return shlex.split(given) if isinstance(given, str) else given


class NativeSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    flags: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    argument: str = ""
    batch: Annotated[Sizes, BeforeValidator(_sizes)] = Sizes()
    length: Annotated[Sizes, BeforeValidator(_sizes)] = Sizes()
    timeout: Annotated[float, Field(gt=0, le=86_400)] | None = None


def is_native_target(target: str) -> bool:
    return split_target(target)[0].endswith(SUFFIXES)


def read_target(target: str) -> tuple[Path, NativeSettings]:
    name, parts = split_target(target)
    pairs: list[str] = []
    for part in parts:
        is_key = part.partition("=")[0].strip() in NativeSettings.model_fields
        if pairs and not is_key and pairs[-1].strip().startswith(_FREE_TEXT):  # as in -Wl,-rpath,lib
            pairs[-1] += f",{part}"
        else:
            pairs.append(part)
    path = Path(name).expanduser()
    return path, read_table(NativeSettings, "native", path.parent, pairs)
