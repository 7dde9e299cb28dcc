"""Every limit on the work of the analysis. None counts time, so results do not depend on the machine."""

from __future__ import annotations

import enum


class Budget(enum.Enum):
    """A question that runs out of one is unknown, never "absent". Running out is noted like a read."""

    STEPS = 20_000, "questions about one value"
    NESTING = 4_000, "questions that rest on one another"
    CALL_DEPTH = 12, "calls inside one another"
    CALLERS = 48, "calls of one function"
    CHAINS = 12, "different ways to reach one function"
    FILES = 16, "files searched for one name"
    PROGRAM = 150, "files that run as one program"
    SUBCLASSES = 24, "subclasses of one class"
    ALTERNATIVES = 8, "alternatives for one value"
    SEARCHES = 3, "searches for callers that rest on one another"
    NEARBY = 40, "top-level statements between two that are compared"
    TRACED = 20_000, "steps in the trace of a program's shapes"
    TRACED_ALONE = 1_600, "steps in the trace of a function that starts no program"
    CASES = 8, "conditions tried both ways for one finding"

    def __init__(self, limit: int, counted: str) -> None:
        self.limit = limit
        self.counted = counted

    def __str__(self) -> str:
        return f"more than {self.limit:,} {self.counted}"
