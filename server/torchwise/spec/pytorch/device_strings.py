"""Strings that are meant to name a device, and that torch rejects."""

from __future__ import annotations

import re

_VALID = re.compile(r"(?:cuda|cpu|mps)(?::(?:0|[1-9]\d*))?")
_ATTEMPT = re.compile(r"\s*(gpu|cuda|cude|cdua|cpu|mps)?(\s*[:_-]?\s*)(\d+(?:\s*,\s*\d+)*)?\s*", re.IGNORECASE)


def is_misspelled_device(text: str) -> bool:
    """Only near misses count, since extensions register device types of their own."""
    attempt = _ATTEMPT.fullmatch(text)
    if attempt is None or _VALID.fullmatch(text):
        return False
    name, separator, indexes = attempt.groups()
    return bool(name or (indexes and not separator))


def respelled_device(text: str) -> str | None:
    """What a misspelled device means. None for a list of several GPUs, which no device stands for."""
    attempt = _ATTEMPT.fullmatch(text)
    if attempt is None:
        return None
    name, separator, index = (attempt[1] or "").lower(), attempt[2], attempt[3]
    if (index and "," in index) or (":" in separator and "-" in separator):
        return None
    kind = name if name in ("cpu", "mps") else "cuda"
    return f"{kind}:{int(index)}" if index else kind
