"""The "check workspace" command. It runs in another process, so that typing stays as quick as ever."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from lsprotocol import types

from torchwise.lsp.buffers import path_of
from torchwise.lsp.session import Session
from torchwise.project.batch import Setup, in_processes
from torchwise.project.discovery import walk
from torchwise.project.tasks import FileResult, diagnose_file
from torchwise.text.words import counted

COMMAND = "torchwise.runWorkspaceCheck"


class WorkspaceCheck:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._token: str | None = None
        #: The files that are not open and have findings on show.
        self._shown: set[str] = set()

    def start(self) -> None:
        session = self._session
        if self._token:
            return
        self._token = token = str(uuid.uuid4())
        window = session.server.client_capabilities.window
        if window and window.work_done_progress:
            session.server.work_done_progress.create(token, lambda *_: self._begin(token, has_progress=True))
        else:
            self._begin(token, has_progress=False)

    def withdraw(self, uris: Sequence[str]) -> None:
        """Takes back the findings of files that have changed on disk."""
        paths = set(map(path_of, uris))
        for uri in [each for each in self._shown if path_of(each) in paths]:
            self._shown.remove(uri)
            if not self._session.buffers.at_path(path_of(uri)):
                self._session.server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def _begin(self, token: str, *, has_progress: bool) -> None:
        session = self._session
        self.withdraw(list(self._shown))
        if has_progress:
            session.server.work_done_progress.begin(token, types.WorkDoneProgressBegin("torchwise", cancellable=True))
        paths = sorted({path for folder in session.folders for path in walk(folder, session.workspace.settings)})
        setup = Setup(session.installed.environment, session.options.choice, folders=session.folders)
        threading.Thread(target=self._run, args=(setup, paths, token if has_progress else None), daemon=True).start()

    def _run(self, setup: Setup, paths: Sequence[str], token: str | None) -> None:
        session = self._session
        done = findings = failures = 0
        try:
            with closing(in_processes(setup, diagnose_file, paths, 1, can_fork=False)) as results:
                for result in results:
                    done, findings = done + 1, findings + len(result.diagnostics)
                    failures += bool(result.failures)
                    session.post(partial(self._show, result, token, done, len(paths)))
                    if token and session.server.work_done_progress.tokens[token].cancelled():
                        break
        finally:
            failed = f" {failures} could not be checked: see the log." if failures else ""
            summary = f"{counted(findings, 'finding')} in {counted(done, 'file')}.{failed}"
            session.post(partial(self._end, token, summary))

    def _show(self, result: FileResult, token: str | None, done: int, total: int) -> None:
        session = self._session
        if result.diagnostics and not session.buffers.at_path(result.path):
            uri = session.convert.uri(result.diagnostics[0].location)
            listed = [session.convert.diagnostic(each) for each in result.diagnostics]
            self._shown.add(uri)
            session.server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, listed))
        if token:
            report = types.WorkDoneProgressReport(message=f"{done} of {total} files", percentage=100 * done // total)
            session.server.work_done_progress.report(token, report)

    def _end(self, token: str | None, summary: str) -> None:
        server, self._token = self._session.server, None
        if token:
            server.work_done_progress.end(token, types.WorkDoneProgressEnd())
        server.window_show_message(types.ShowMessageParams(types.MessageType.Info, f"torchwise: {summary}"))
