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

from lsprotocol import types
from pygls.exceptions import (
    JsonRpcContentModified,
    JsonRpcException,
    JsonRpcInvalidRequest,
    JsonRpcRequestCancelled,
    JsonRpcServerNotInitialized,
)
from pygls.io_ import StdoutWriter, run
from pygls.protocol import LanguageServerProtocol

from torchwise.flow.ir.inquiry import Interruption, interruptible
from torchwise.lsp.abilities import narrowed
from torchwise.project.stack import start_deep_thread

_Work = Callable[[Callable[[], bool]], bool]

#: In rising order of urgency.
_GIVE_WAY = (types.TEXT_DOCUMENT_INLAY_HINT, types.TEXT_DOCUMENT_CODE_ACTION, types.TEXT_DOCUMENT_HOVER)
_OUTDATE_REQUESTS = (types.TEXT_DOCUMENT_DID_CHANGE, types.NOTEBOOK_DOCUMENT_DID_CHANGE, types.SHUTDOWN)

log = logging.getLogger("torchwise")


class QueuedProtocol(LanguageServerProtocol):
    """All state is touched by the handling thread alone, so nothing needs a lock. Others `post` to it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        #: Requests that are still to be answered, the most urgent last.
        self._requests: list[Any] = []

    def post(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def handle_message(self, message: Any) -> None:
        if message is not None:
            self.post(partial(self._take, message))

    def repeat(self, job: Callable[[], object], seconds: float) -> None:
        def tick() -> None:
            while True:
                time.sleep(seconds)
                self.post(job)

        threading.Thread(target=tick, daemon=True).start()

    def structure_message(self, data: dict[str, Any]) -> Any:
        if "jsonrpc" in data and data.get("method") == types.INITIALIZE and isinstance(data.get("params"), dict):
            data["params"]["capabilities"] = narrowed(data["params"].get("capabilities"))
        try:
            return super().structure_message(data)
        except JsonRpcException as error:
            # pygls would leave a malformed request unanswered.
            if "id" in data and "method" in data:
                self.post(partial(self._send_response, data["id"], None, error.to_response_error()))
            return None

    def serve(self, source: BinaryIO, output: BinaryIO, work: _Work, close: Callable[[], None]) -> NoReturn:
        """`work` goes on until its argument says that a message waits, and says whether there is more to do."""
        self.set_writer(StdoutWriter(output))
        start_deep_thread(partial(self._handle, work, close))
        try:
            run(threading.Event(), source, self)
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

    def _take(self, message: Any) -> None:
        method = getattr(message, "method", None)
        if refusal := self._refusal(method):
            if hasattr(message, "id"):
                self._send_response(message.id, None, refusal.to_response_error())
            return
        if method in _GIVE_WAY and hasattr(message, "id"):
            self._requests = sorted([*self._requests, message], key=lambda each: _GIVE_WAY.index(each.method))
            self._answer()
            return
        if method == types.CANCEL_REQUEST:
            self._give_up(JsonRpcRequestCancelled(), lambda each: each.id == message.params.id)
        elif method in _OUTDATE_REQUESTS:
            self._give_up(JsonRpcContentModified(), lambda _: True)
        super().handle_message(message)

    def _refusal(self, method: str | None) -> JsonRpcException | None:
        """Out of its time, a request gets this error, and a notification is dropped."""
        if method in (None, types.EXIT):
            return None
        if self._shutdown:
            return JsonRpcInvalidRequest("The server has been shut down")
        if self._workspace is None:
            return None if method == types.INITIALIZE else JsonRpcServerNotInitialized("`initialize` must come first")
        return JsonRpcInvalidRequest("The server is initialized already") if method == types.INITIALIZE else None

    def _answer(self) -> None:
        """Works on a request until a newer message waits. What it has finished by then is kept for the next try."""
        request = self._requests.pop()
        try:
            with interruptible(lambda: not self._jobs.empty()):
                super().handle_message(request)
        except Interruption:
            self._requests.append(request)

    def _give_up(self, error: JsonRpcException, is_meant: Callable[[Any], bool]) -> None:
        for request in list(filter(is_meant, self._requests)):
            self._requests.remove(request)
            self._send_response(request.id, None, error.to_response_error())

    def _handle(self, work: _Work, close: Callable[[], None]) -> None:
        is_busy = False
        while True:
            try:
                if self._requests and self._jobs.empty():
                    self._answer()
                elif is_busy and self._jobs.empty():
                    is_busy = not self._shutdown and work(lambda: not self._jobs.empty())
                else:
                    is_busy = True
                    self._jobs.get()()
            except SystemExit as stop:
                _end(close, stop.code if isinstance(stop.code, int) else 0)
            except BrokenPipeError:
                _end(close, 1)
            except Exception:
                log.exception("A step failed")


def claim_streams() -> tuple[BinaryIO, BinaryIO]:
    """The protocol's input and output. A stray `print` goes to stderr from here on.

    A child process gets no input: on Windows it would hang as it starts, on the pipe that we are blocked reading.
    """
    source, output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return source, output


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
