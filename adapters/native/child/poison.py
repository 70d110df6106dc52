"""Bit patterns that give misused memory away."""

# Each is two bytes, repeated. The first two are NaN in float32 and both half precisions. In float32 they are
# signalling, so arithmetic changes their bits.
UNWRITTEN = b"\x83\xff"
SPARE = b"\x81\xff"  # in and around whatever is read
GUARD = b"\x0d\x0d"  # around an output; tiny, so that adding to it shows too


def _reach(changed: bytes) -> int:
    return len(changed) + len(changed) % 2  # a byte may match the pattern by chance


def overrun(name: str, before: bytes, after: bytes, pattern: bytes) -> str | None:
    """What was done to the zones around a buffer, if they no longer hold the pattern."""
    if after != pattern * (len(after) // 2):
        return f"wrote up to {_reach(after.rstrip(pattern)):,} bytes past the end of {name}"
    if before != pattern * (len(before) // 2):
        return f"wrote up to {_reach(before.lstrip(pattern)):,} bytes before the start of {name}"
    return None
