"""How hard to look, and at what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .errors import DecoderCheckError

MAX_LENGTH = 2**17
DEFAULT_TIMEOUT = 600.0  # seconds, for one call
DEFAULT_FOLDER = ".decodercheck"
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


@dataclass(frozen=True)
class Profile:
    """Work is counted in multiplications, not seconds, so the same seed always gives the same report."""

    law_work: float  # for each law's cases, beyond those that always run
    call_work: float  # for the longest single call
    lengths: tuple[int, ...]  # the longest that is affordable is reached, and the first in any event
    examples: int  # drawn by Hypothesis, for each law
    shrinks: int
    brief: bool = False  # only one small case always runs


PROFILES = {
    "quick": Profile(law_work=4e8, call_work=1e9, lengths=(9, 70), examples=2, shrinks=20, brief=True),
    "default": Profile(law_work=1.5e10, call_work=4e10, lengths=(70, 130, 260, 520, 1030), examples=8, shrinks=120),
    "thorough": Profile(law_work=4e11, call_work=4e11, lengths=(260, 520, 1030, 2060), examples=100, shrinks=400),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    profile: str = "default"
    seed: int = 0
    laws: Sequence[str] = ()
    require: Sequence[str] = ()
    xfail: Mapping[str, str] = field(default_factory=dict)
    inputs: str | Path | None = None
    max_length: int | None = None
    sdpa: str | None = None
    sanitize: bool = False
    save_to: str | Path | None = DEFAULT_FOLDER
    baseline: str | Path | None = None
    timeout: float | None = None
    caller_passes_mask: bool = False

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise DecoderCheckError(f"There is no profile {self.profile!r}. Choose from {', '.join(PROFILES)}.")
        if type(self.seed) is not int:
            raise DecoderCheckError(f"The seed is {self.seed!r}. Give a whole number.")
        if self.max_length is not None and not (type(self.max_length) is int and 2 <= self.max_length <= MAX_LENGTH):
            raise DecoderCheckError(f"The maximum length is {self.max_length!r}. Give one from 2 to {MAX_LENGTH:,}.")
        if self.timeout is not None and not (type(self.timeout) in (int, float) and self.timeout > 0):
            raise DecoderCheckError(f"`timeout` must be a positive number of seconds, got {self.timeout!r}.")
        if not isinstance(self.xfail, Mapping):
            raise DecoderCheckError("An expected failure needs a reason. Give xfail as a mapping of law to reason.")
        for law, reason in self.xfail.items():
            if not isinstance(reason, str) or not reason.strip():
                raise DecoderCheckError(f"The expected failure of {law} needs a reason. Say why it fails.")
        for name in ("laws", "require"):
            if isinstance(globs := getattr(self, name), str):
                object.__setattr__(self, name, [globs])


def dtype_name(dtype: object) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise DecoderCheckError(f"Cannot check in the dtype {name!r}. Choose from {', '.join(_DTYPES.values())}.")
    return name
