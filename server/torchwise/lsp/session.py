"""Keeps the workspace in step with the editor and the disk, and publishes diagnostics."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from torchwise.engine.diagnostics import Diagnostic
from torchwise.flow.ir.inquiry import Interruption, interruptible
from torchwise.lsp.buffers import Buffer, Buffers, Cell
from torchwise.lsp.convert import Converter
from torchwise.lsp.options import Options, parse_options
from torchwise.lsp.settings_faults import SettingsFaults
from torchwise.lsp.steady import hold_back
from torchwise.project.discovery import is_installed
from torchwise.project.environment import find_environment
from torchwise.project.installed import InstalledPackages
from torchwise.project.settings import CONFIG_NAMES, SettingsError, SettingsFileError, SettingsFinder
from torchwise.project.workspace import Change, Workspace

_MOST_READERS = 6
#: After this, a name that was being typed counts as finished.
_TYPING_PAUSE_SECONDS = 2.0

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
        #: Called with each change to the files, or with None when the settings or packages have changed.
        self.on_change: Callable[[Change | None], object] = lambda _: None
        self.on_open_files: Callable[[], object] = lambda: None
        self._installed: InstalledPackages | None = None
        self._workspace: Workspace | None = None
        #: Buffers to check, the most urgent last.
        self._pending: dict[Buffer, None] = {}
        self._published: dict[str, tuple[int, list[types.Diagnostic]]] = {}
        self._complaints: set[str] = set()
        self._settings_faults = SettingsFaults(server, self.convert)

    @property
    def workspace(self) -> Workspace:
        if self._workspace is None:
            settings = SettingsFinder(on_error=self._settings_failed)
            self._workspace = Workspace(settings, self.installed, self.options.choice, self.folders)
            self._workspace.readers = min(os.cpu_count() or 1, _MOST_READERS)
            for buffer in self.buffers.by_uri.values():
                self._workspace.set_text(buffer.path, buffer.analysed)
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
        options = parse_options(given, self.options, self.complain)
        if options.interpreter != self.options.interpreter:
            self.close()
        if options != self.options:
            self.options = options
            self.reset()

    def reset(self, configs: Iterable[str] = ()) -> None:
        """Folders, settings or packages have changed. `configs` are checked although no open file may need them."""
        self._workspace = None
        for path in {*configs, *self._settings_faults.clear()}:
            self.workspace.baselines.listed(path)
        self.schedule()
        self.on_indirect_change()
        self.on_change(None)

    def opened(self, buffer: Buffer) -> None:
        self.look_at_disk(buffer.path)
        self._take(buffer)
        self.on_open_files()

    def changed(self, buffer: Buffer) -> None:
        module = self.workspace.module(buffer.path)
        buffer.held_back = hold_back(module, buffer.accepted, buffer.document) if module else None
        self._take(buffer)

    def closed(self, uri: str) -> None:
        if buffer := self.buffers.by_uri.pop(uri, None):
            self._pending.pop(buffer, None)
            self.clear_closed_cells()
            self._spread(self.workspace.set_text(buffer.path, None))
            self.on_open_files()

    def look_at_disk(self, path: str) -> None:
        """When a file is opened or saved: notices what an editor that watches no files has not told."""
        workspace = self.workspace
        if self._renew_packages():
            return
        if workspace.settings.is_stale(path) or workspace.pins.is_stale() or workspace.baselines.is_stale():
            self.reset()
        else:
            self._spread(workspace.refresh([path]) if self.convert.abilities.watches_files else workspace.refresh_all())

    def look_at_unwatched(self) -> None:
        """No editor watches the environment, and a baseline may have any name, so this is called now and then."""
        if self._installed and self._installed.environment.is_stale():
            self._renew_packages()
        elif self._workspace and self._workspace.baselines.is_stale():
            self.reset()

    def files_changed(self, paths: Sequence[str]) -> None:
        names = set(map(os.path.basename, paths))
        has_others = not all(path.endswith(".py") for path in paths)
        is_stale = has_others and (self.workspace.pins.is_stale() or self.workspace.baselines.is_stale())
        if is_stale or not names.isdisjoint([".gitignore", *CONFIG_NAMES]):
            self.reset(path for path in paths if os.path.basename(path) in CONFIG_NAMES and not is_installed(path))
        else:
            self._spread(self.workspace.refresh(paths))

    def schedule(self, first: Buffer | None = None) -> None:
        """Every open buffer is checked again. Only code that read something which changed costs any time."""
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
        if buffer.is_other_version or is_installed(buffer.path):
            return False
        return not self.workspace.settings.for_file(buffer.path).excludes(buffer.path)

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

    def _settings_failed(self, error: SettingsFileError) -> None:
        self._settings_faults.show(error)
        self.complain(f"{error}{'' if error.cause.endswith('?') else '.'} Using the defaults.")

    def _take(self, buffer: Buffer) -> None:
        buffer.accept()
        self._spread(self.workspace.set_text(buffer.path, buffer.analysed))
        self.schedule(buffer)

    def _spread(self, change: Change) -> None:
        if change.paths:
            self.schedule()
            self.on_change(change)

    def _renew_packages(self) -> bool:
        if is_stale := self.installed.is_stale():
            self.close()
            self.reset()
        return is_stale

    def _check(self, buffer: Buffer) -> None:
        stages: Iterable[Sequence[Diagnostic]] = [[]]
        if buffer.cells and self.is_checked(buffer):
            stages = self.workspace.stages(buffer.path)
        for found in stages:
            self._publish(buffer, found)

    def _publish(self, buffer: Buffer, found: Sequence[Diagnostic]) -> None:
        by_cell: dict[int, list[Diagnostic]] = {}
        for each in found:
            index, start, end = each.location.span
            if buffer.held_back is None and buffer.cells[index].is_being_typed(start, end):
                self._await_pause(buffer.cells[index])
            else:
                by_cell.setdefault(index, []).append(each)
        for index, cell in enumerate(buffer.cells):
            listed = self.convert.diagnostics(by_cell.get(index, ()))
            if self._published.get(cell.uri) != (cell.version, listed):
                self._published[cell.uri] = cell.version, listed
                self.server.text_document_publish_diagnostics(
                    types.PublishDiagnosticsParams(cell.uri, listed, cell.version)
                )

    def _await_pause(self, cell: Cell) -> None:
        version = cell.version

        def paused() -> None:
            if cell.version == version:
                cell.typed_at = None
                self.schedule()

        timer = threading.Timer(_TYPING_PAUSE_SECONDS, self.post, [paused])
        timer.daemon = True
        timer.start()

    def _answered(self, callee: str) -> None:
        self.workspace.take_answer(callee)
        self.schedule()
        self.on_indirect_change()
