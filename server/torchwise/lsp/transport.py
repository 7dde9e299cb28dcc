"""One thread reads messages. Another handles them, and does background work while none is waiting."""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO, NoReturn

from pygls.exceptions import JsonRpcException
from pygls.io_ import StdoutWriter, run
from pygls.protocol import LanguageServerProtocol

from torchwise.project.stack import start_deep_thread

_Work = Callable[[Callable[[], bool]], bool]

log = logging.getLogger("torchwise")


class QueuedProtocol(LanguageServerProtocol):
    """All state is touched by the handling thread alone, so nothing needs a lock. Others `post` to it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def post(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def handle_message(self, message: Any) -> None:
        if message is not None:
            self.post(partial(super().handle_message, message))

    def structure_message(self, data: dict[str, Any]) -> Any:
        try:
            return super().structure_message(data)
        except JsonRpcException as error:
            # pygls would leave a malformed request unanswered.
            if "id" in data and "method" in data:
                self.post(partial(self._send_response, data["id"], None, error.to_response_error()))
            return None

    def serve(self, output: BinaryIO, work: _Work, close: Callable[[], None]) -> NoReturn:
        """`work` goes on until its argument says that a message waits, and says whether there is more to do."""
        self.set_writer(StdoutWriter(output))
        start_deep_thread(partial(self._handle, work, close))
        try:
            run(threading.Event(), sys.stdin.buffer, self)
            self.post(sys.exit)
            time.sleep(2)  # for the messages that are still queued
        finally:
            _end(close, 0)

    def end_with(self, parent: int) -> None:
        """Ends the server when the editor is gone, even if something else holds our input open."""

        def watch() -> None:
            while _is_alive(parent):
                time.sleep(2)
            self.post(sys.exit)

        # An editor in another container has a process number that means nothing here.
        if os.name == "posix" and parent > 0 and _is_alive(parent):
            threading.Thread(target=watch, daemon=True).start()

    def _handle(self, work: _Work, close: Callable[[], None]) -> None:
        is_busy = False
        while True:
            try:
                if is_busy and self._jobs.empty():
                    is_busy = work(lambda: not self._jobs.empty())
                else:
                    is_busy = True
                    self._jobs.get()()
            except SystemExit as stop:
                _end(close, stop.code if isinstance(stop.code, int) else 0)
            except BrokenPipeError:
                _end(close, 1)
            except Exception:
                log.exception("A step failed")


def claim_stdout() -> BinaryIO:
    """The protocol's stream. A stray `print` goes to stderr from here on."""
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return output


def _is_alive(process: int) -> bool:
    try:
        os.kill(process, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True


def _end(close: Callable[[], None], code: int) -> NoReturn:
    try:
        close()
    finally:
        os._exit(code)
