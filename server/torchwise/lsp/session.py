"""Keeps the workspace in step with the editor, and publishes diagnostics."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from torchwise.engine.catalogue import UnknownNameError
from torchwise.engine.diagnostics import Diagnostic
from torchwise.flow.ir.inquiry import Interruption, interruptible
from torchwise.lsp.buffers import Buffer, Buffers, path_of
from torchwise.lsp.convert import Converter
from torchwise.lsp.options import Options, parse_options
from torchwise.project.environment import find_environment
from torchwise.project.installed import InstalledPackages
from torchwise.project.settings import SettingsError, SettingsFinder
from torchwise.project.workspace import Workspace

log = logging.getLogger("torchwise")


class Session:
    def __init__(self, server: LanguageServer, post: Callable[[Callable[[], object]], None]) -> None:
        self.server = server
        self.post = post
        self.buffers = Buffers()
        self.convert = Converter(self.buffers)
        self.options = Options()
        self.folders: list[str] = []
        #: Called when findings or hints may have changed, although their own file has not.
        self.on_indirect_change: Callable[[], object] = lambda: None
        self._installed: InstalledPackages | None = None
        self._workspace: Workspace | None = None
        #: Buffers to check, the most urgent last.
        self._pending: dict[Buffer, None] = {}
        self._published: dict[str, tuple[int, list[types.Diagnostic]]] = {}
        self._complaints: set[str] = set()
        self._unlisted: set[str] = set()

    @property
    def workspace(self) -> Workspace:
        if self._workspace is None:
            settings = SettingsFinder(on_error=lambda error: self.complain(f"{error}. Using the defaults."))
            self._workspace = Workspace(settings, self.installed, self.options.choice, self.folders)
            for buffer in self.buffers.by_uri.values():
                self._workspace.set_text(buffer.path, buffer.document)
        return self._workspace

    @property
    def installed(self) -> InstalledPackages:
        if self._installed is None:
            try:
                environment = find_environment(self.options.interpreter)
            except SettingsError as error:
                self.complain(str(error))
                environment = find_environment(None, use_active=False)
            self._installed = InstalledPackages(environment, lambda callee: self.post(partial(self._answered, callee)))
        return self._installed

    def configure(self, given: object) -> None:
        try:
            options = parse_options(given)
        except (ValueError, UnknownNameError) as error:
            self.complain(f"In the editor's settings: {error}")
            return
        if options.interpreter != self.options.interpreter:
            self.close()
        if options != self.options:
            self.options = options
            self.reset()

    def reset(self) -> None:
        """Files, folders or settings have come or gone."""
        self._workspace = None
        self.schedule()
        self.on_indirect_change()

    def changed(self, buffer: Buffer) -> None:
        self.workspace.set_text(buffer.path, buffer.document)
        self.schedule(buffer)

    def look_at_disk(self, buffer: Buffer) -> None:
        """Notices a new file or changed settings, for editors that watch no files."""
        path, workspace = buffer.path, self.workspace
        is_new = path.endswith(".py") and path not in workspace.files(path).scripts and path not in self._unlisted
        if is_new and os.path.exists(path) and self.is_checked(buffer):
            self._unlisted.add(path)
            self.reset()
        elif workspace.settings.is_stale(path) or workspace.pins.is_stale():
            self.reset()

    def closed(self, uri: str) -> None:
        if buffer := self.buffers.by_uri.pop(uri, None):
            self._pending.pop(buffer, None)
            self.workspace.set_text(buffer.path, None)
            self.clear_closed_cells()
            self.schedule()

    def files_changed(self, events: Sequence[types.FileEvent]) -> None:
        for event in events:
            path = path_of(event.uri)
            is_script = path.endswith(".py")
            if is_script and os.path.exists(path) == (path in self.workspace.files(path).scripts):
                if not self.buffers.at_path(path):
                    self.workspace.set_text(path, None)
            elif is_script or path.endswith((".toml", ".gitignore")) or self._is_project_folder(path, event):
                self.reset()
                return
        if not all(event.uri.endswith(".py") for event in events) and self.workspace.pins.is_stale():
            self.reset()
        self.schedule()

    def schedule(self, first: Buffer | None = None) -> None:
        """Every open buffer is checked again. Only functions that read something which changed cost any time."""
        urgent = [*self._pending, *([first] if first else [])]
        ordered = reversed(dict.fromkeys(reversed([*self.buffers.by_uri.values(), *urgent])))
        self._pending = dict.fromkeys(ordered)

    def work(self, is_urgent: Callable[[], bool]) -> bool:
        """Checks one buffer, unless something urgent comes up. Says whether there is more to do."""
        if self._pending:
            buffer, _ = self._pending.popitem()
            try:
                with interruptible(is_urgent):
                    self._check(buffer)
            except Interruption:
                self._pending[buffer] = None
        return bool(self._pending)

    def is_checked(self, buffer: Buffer) -> bool:
        is_library = not {"site-packages", "dist-packages"}.isdisjoint(Path(buffer.path).parts)
        return not is_library and not self.workspace.settings.for_file(buffer.path).excludes(buffer.path)

    def clear_closed_cells(self) -> None:
        open_uris = {cell.uri for buffer in self.buffers.by_uri.values() for cell in buffer.cells}
        for uri in [uri for uri in self._published if uri not in open_uris]:
            del self._published[uri]
            self.server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def complain(self, message: str) -> None:
        if message not in self._complaints:
            self._complaints.add(message)
            log.warning(message)
            self.server.window_show_message(types.ShowMessageParams(types.MessageType.Error, f"torchwise: {message}"))

    def close(self) -> None:
        if self._installed:
            self._installed.close()
        self._installed = None

    def _check(self, buffer: Buffer) -> None:
        is_checked = buffer.cells and self.is_checked(buffer)
        for look in (self.workspace.preview, self.workspace.check):
            self._publish(buffer, look(buffer.path) if is_checked else [])

    def _publish(self, buffer: Buffer, found: Sequence[Diagnostic]) -> None:
        for index, cell in enumerate(buffer.cells):
            listed = [self.convert.diagnostic(each) for each in found if each.location.span.cell == index]
            if self._published.get(cell.uri) != (cell.version, listed):
                self._published[cell.uri] = cell.version, listed
                self.server.text_document_publish_diagnostics(
                    types.PublishDiagnosticsParams(cell.uri, listed, cell.version)
                )

    def _answered(self, callee: str) -> None:
        self.workspace.take_answer(callee)
        self.schedule()
        self.on_indirect_change()

    def _is_project_folder(self, path: str, event: types.FileEvent) -> bool:
        """A folder that is moved or deleted comes as one event, without its files."""
        if event.type == types.FileChangeType.Deleted:
            inside = os.path.join(path, "")
            return any(script.startswith(inside) for script in self.workspace.files(path).scripts)
        return event.type == types.FileChangeType.Created and any(Path(path).glob("*.py"))
