"""Deeply nested code needs a deep stack, in libcst's parser and in our own recursion."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_STACK_BYTES = 255 * 1024 * 1024  # the most that Windows allows
_RECURSION_LIMIT = 30_000


def start_deep_thread(work: Callable[[], object]) -> threading.Thread:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    usual = threading.stack_size(_STACK_BYTES)
    try:
        thread = threading.Thread(target=work, name="analysis", daemon=True)
        thread.start()
    finally:
        threading.stack_size(usual)
    return thread


def on_deep_stack(work: Callable[[], T]) -> T:
    """Runs `work` and waits for it. Ctrl-C interrupts the wait."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    start_deep_thread(run)
    return outcome.result()
