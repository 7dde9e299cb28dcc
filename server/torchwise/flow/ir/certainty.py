"""How sure the analysis is of a fact. There is no other measure."""

from __future__ import annotations

import enum


class Certainty(enum.IntEnum):
    """Ordered, so that `min` gives the certainty of a conclusion: that of its weakest step."""

    UNKNOWN = 0
    #: It rests on a default, a name, an absence, or code that we cannot see.
    PRESUMED = 1
    PROVEN = 2


def proven_if(is_proven: object) -> Certainty:
    return Certainty.PROVEN if is_proven else Certainty.PRESUMED
