"""The settings that follow a transformers target: `hf:NAME_OR_DIRECTORY,trust_remote_code=true`."""

from ..errors import AdapterError
from ..settings import split_target

SCHEMES = ("hf", "hf-tiny")
_TRUST_KEY = "trust_remote_code"
_BOOLEANS = {"true": True, "false": False}


def parse_settings(text: str) -> tuple[str, bool | None]:
    """Split the text after the scheme into the checkpoint name and `trust_remote_code`, which is None if unset."""
    name, settings = split_target(text)
    values = set(map(_parse_trust_setting, settings))
    if None in values or len(values) > 1:
        raise AdapterError(
            f"Invalid settings {','.join(settings)!r} after {name!r}: "
            f"expected either {_TRUST_KEY}=true or {_TRUST_KEY}=false."
        )
    return name, next(iter(values), None)


def _parse_trust_setting(setting: str) -> bool | None:
    key, _, value = setting.partition("=")
    return _BOOLEANS.get(value.strip().lower()) if key.strip() == _TRUST_KEY else None
