"""The pieces that a hover is made of."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchwise.syntax.units import Place

#: Markdown, with a `Place` wherever a link to a line belongs.
Text = Sequence[str | Place]

_LONGEST_CODE = 50


def code(text: str, longest: int = _LONGEST_CODE) -> str:
    """The user's text as a code span, inside which nothing is Markdown."""
    line = " ".join(text.split())
    line = line if len(line) <= longest else f"{line[: longest - 1]}…"
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence}{line}{fence}" if fence == "`" else f"{fence} {line} {fence}"
