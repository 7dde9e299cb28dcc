"""The "check workspace" command. From then on, the findings of the files that are not open are kept true.

They are worked out in another process, so that typing stays as quick as ever and the server as small.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from lsprotocol import types
from pygls.uris import from_fs_path

from torchwise.lsp.session import Session
from torchwise.project.batch import Setup, in_processes
from torchwise.project.discovery import walk
from torchwise.project.results import Reads
from torchwise.project.tasks import FileResult, diagnose_file
from torchwise.project.workspace import Change
from torchwise.text.words import counted

COMMAND = "torchwise.runWorkspaceCheck"

#: A process is started only when typing or a burst of file events pauses.
_PAUSE_SECONDS = 0.7


@dataclass
class _Round:
    """One process, checking some files."""

    paths: Sequence[str]
    #: The user asked for it, and so is told how it goes.
    is_announced: bool
    token: str | None = None
    results: list[str] = field(default_factory=list)
    findings: int = 0
    failures: int = 0
    #: What has changed since the process read the files.
    overtaken_by: list[Change] = field(default_factory=list)
    is_stopped: bool = False


class WorkspaceCheck:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_live = False
        #: Every file in the set, with what its findings rest on. None until they are known to be current.
        self._reads: dict[str, Reads | None] = {}
        self._findings: dict[str, list[types.Diagnostic]] = {}
        #: Those that the editor has from us, which an open file's own replace.
        self._shown: dict[str, list[types.Diagnostic]] = {}
        self._round: _Round | None = None
        self._timer: threading.Timer | None = None
        session.on_change, session.on_open_files = self._changed, self._show_all

    def start(self) -> None:
        if not (self._round and self._round.is_announced):
            self._is_live = True
            self._changed(None)
            self._begin(is_announced=True)

    def _changed(self, change: Change | None) -> None:
        """None means that anything may have."""
        if not self._is_live:
            return
        session, running = self._session, self._round
        if change is None or change.are_imports_affected:
            self._reads = dict.fromkeys(self._listed(None))
            if running and not running.is_announced:
                running.is_stopped = True
        else:
            self._reads = {
                path: None if reads is None or _is_affected(reads, change) else reads
                for path, reads in self._reads.items()
                if path not in change.removed
            }
            self._reads |= dict.fromkeys(each for path in change.added for each in self._listed(path))
        if running:
            running.overtaken_by.append(change or Change(are_imports_affected=True))
        for folder in session.folders:
            session.workspace.files_in(folder).mentioning("")  # the index must be there to tell the next change's words
        self._findings = {path: found for path, found in self._findings.items() if path in self._reads}
        self._show_all()

    def _listed(self, only: str | None) -> list[str]:
        settings = self._session.workspace.settings
        return sorted({path for folder in self._session.folders for path in walk(folder, settings, only)})

    def _show_all(self) -> None:
        for path in {*self._findings, *self._shown}:
            self._show(path)
        if self._timer:
            self._timer.cancel()
        if self._outdated():
            self._timer = threading.Timer(
                _PAUSE_SECONDS, self._session.post, [partial(self._begin, is_announced=False)]
            )
            self._timer.daemon = True
            self._timer.start()

    def _show(self, path: str) -> None:
        buffer = self._session.buffers.at_path(path)
        found = [] if buffer else self._findings.get(path, [])
        # An open script has the same URI, so its own findings take the place of ours.
        if found != self._shown.pop(path, []) and not (buffer and not buffer.is_notebook):
            params = types.PublishDiagnosticsParams(from_fs_path(path) or "", found)
            self._session.server.text_document_publish_diagnostics(params)
        if found:
            self._shown[path] = found

    def _outdated(self) -> list[str]:
        opened = {buffer.path for buffer in self._session.buffers.by_uri.values()}
        return [path for path, reads in self._reads.items() if reads is None and path not in opened]

    def _begin(self, *, is_announced: bool) -> None:
        session, paths = self._session, list(self._reads) if is_announced else self._outdated()
        if not is_announced and (self._round or not paths):
            return
        if self._round:
            self._round.is_stopped = True
        self._round = started = _Round(paths, is_announced)
        if is_announced and session.convert.abilities.progress:
            token = str(uuid.uuid4())
            answer = session.server.window_work_done_progress_create(types.WorkDoneProgressCreateParams(token))
            answer.add_done_callback(partial(self._open_progress, started, token))
        unsaved = [buffer.analysed for buffer in session.buffers.by_uri.values()]
        setup = Setup(session.installed.environment, session.options.choice, folders=session.folders, unsaved=unsaved)
        threading.Thread(target=self._run, args=(setup, started), daemon=True).start()

    def _open_progress(self, started: _Round, token: str, answer: Future[None]) -> None:
        """A client may refuse the token, and the check then runs unseen."""
        if started is self._round and not answer.cancelled() and answer.exception() is None:
            progress, started.token = self._session.server.work_done_progress, token
            progress.begin(token, types.WorkDoneProgressBegin("torchwise", cancellable=True))
            progress.tokens[token].add_done_callback(lambda _: self._cancel(started))

    def _cancel(self, started: _Round) -> None:
        """What has been found so far stays, and stays true."""
        started.is_stopped = True
        self._reads = {path: reads for path, reads in self._reads.items() if reads or path in self._findings}
        self._end(started)

    def _run(self, setup: Setup, started: _Round) -> None:
        try:
            with closing(in_processes(setup, diagnose_file, started.paths, 1, can_fork=False)) as results:
                for result in results:
                    if started.is_stopped:
                        break
                    self._session.post(partial(self._take, started, result))
        finally:
            self._session.post(partial(self._end, started))

    def _take(self, started: _Round, result: FileResult) -> None:
        session, path = self._session, result.path
        if started.is_stopped:
            return
        started.results.append(path)
        started.findings += len(result.diagnostics)
        started.failures += bool(result.failures)
        if path in self._reads:
            reads = result.reads or Reads([path], [])
            self._reads[path] = None if any(_is_affected(reads, each) for each in started.overtaken_by) else reads
            self._findings[path] = session.convert.diagnostics(result.diagnostics)
            self._show(path)
        if started.token:
            done, total = len(started.results), len(started.paths)
            report = types.WorkDoneProgressReport(message=f"{done} of {total} files", percentage=100 * done // total)
            session.server.work_done_progress.report(started.token, report)

    def _end(self, started: _Round) -> None:
        if started is not self._round:
            return
        server, self._round = self._session.server, None
        if started.token:
            server.work_done_progress.end(started.token, types.WorkDoneProgressEnd())
        if started.is_announced:
            failed = f" {started.failures} could not be checked: see the log." if started.failures else ""
            summary = f"{counted(started.findings, 'finding')} in {counted(len(started.results), 'file')}.{failed}"
            server.window_show_message(types.ShowMessageParams(types.MessageType.Info, f"torchwise: {summary}"))
        self._show_all()


def _is_affected(reads: Reads, change: Change) -> bool:
    return change.are_imports_affected or not (
        change.paths.isdisjoint(reads.paths) and change.words.isdisjoint(reads.words)
    )
