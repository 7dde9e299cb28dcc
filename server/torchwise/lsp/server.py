"""Connects the protocol's messages to the session."""

from __future__ import annotations

import gc
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from torchwise import __version__
from torchwise.engine.explanations import hover_at, inlay_hints
from torchwise.lsp import actions, workspace_check
from torchwise.lsp.abilities import abilities_of
from torchwise.lsp.buffers import path_of
from torchwise.lsp.session import Session
from torchwise.lsp.transport import QueuedProtocol, claim_streams
from torchwise.text.document import Span

_NOTEBOOKS = types.NotebookDocumentSyncOptions(
    [types.NotebookDocumentFilterWithCells([types.NotebookCellLanguage("python")])]
)
_WATCHED = [
    types.FileSystemWatcher("**/{*.py,*.pyw,*.ipynb,pyproject.toml,torchwise.toml,.gitignore}"),
    # Files that may pin torch.
    types.FileSystemWatcher("**/{*.txt,*.in,*.lock,*.yml,*.yaml,pylock*.toml,setup.cfg,Pipfile}"),
    types.FileSystemWatcher("**", types.WatchKind.Create | types.WatchKind.Delete),
]
_POLL_SECONDS = 5

log = logging.getLogger("torchwise")


class _Server(LanguageServer):
    def report_server_error(self, error: Exception, source: object) -> None:
        log.error("%s", error)  # to the log, where pygls would open a message box


def serve() -> NoReturn:
    streams = claim_streams()
    server = _Server("torchwise", __version__, notebook_document_sync=_NOTEBOOKS, protocol_cls=QueuedProtocol)
    protocol = server.protocol
    assert isinstance(protocol, QueuedProtocol)
    session = Session(server, protocol.post)
    _add_lifecycle(session, protocol)
    _add_text_sync(session, protocol.fm.add_builtin_feature)
    _add_requests(session)
    # Trees are many small objects that live long, and Python's usual thresholds would scan them all the time.
    gc.freeze()
    gc.set_threshold(50_000, 3, 3)
    gc.enable()
    sys.setswitchinterval(0.0005)  # how long the reading thread waits for the analysis to let it run
    protocol.repeat(session.look_at_unwatched, _POLL_SECONDS)
    protocol.serve(*streams, session.work, session.close)


def _add_lifecycle(session: Session, protocol: QueuedProtocol) -> None:
    server, check = session.server, workspace_check.WorkspaceCheck(session)

    def read_folders() -> None:
        uris = [folder.uri for folder in server.workspace.folders.values()] or [server.workspace.root_uri]
        session.folders = [path_of(uri) for uri in uris if uri and uri.startswith("file:")]

    @server.feature(types.INITIALIZE)
    def initialize(params: types.InitializeParams) -> None:
        encoding = server.workspace.position_encoding
        session.buffers.encoding = getattr(encoding, "value", None) or str(encoding)
        session.convert.abilities = abilities_of(params.capabilities)
        read_folders()
        session.configure(params.initialization_options)
        protocol.end_with(params.process_id or 0)

    @server.feature(types.INITIALIZED)
    def initialized(_: types.InitializedParams) -> None:
        if session.convert.abilities.refreshes_hints:
            session.on_indirect_change = lambda: server.workspace_inlay_hint_refresh(None)
        if session.convert.abilities.watches_files:
            options = types.DidChangeWatchedFilesRegistrationOptions(_WATCHED)
            watch = types.Registration("files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
            server.client_register_capability(types.RegistrationParams([watch]))

    @server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)
    def configuration_changed(params: types.DidChangeConfigurationParams) -> None:
        session.configure(params.settings)

    @server.feature(types.WORKSPACE_DID_CHANGE_WORKSPACE_FOLDERS)
    def folders_changed(_: types.DidChangeWorkspaceFoldersParams) -> None:
        read_folders()
        session.reset()

    @server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)
    def files_changed(params: types.DidChangeWatchedFilesParams) -> None:
        session.files_changed([path_of(event.uri) for event in params.changes])

    @server.command(workspace_check.COMMAND)
    def check_workspace() -> None:
        check.start()


def _add_text_sync(session: Session, replace_handler: Callable[[str, Callable[[Any], None]], None]) -> None:
    buffers, opened = session.buffers, session.opened

    def script_changed(params: types.DidChangeTextDocumentParams) -> None:
        if buffer := buffers.by_uri.get(params.text_document.uri):
            buffers.change_text(buffer.cells[0], params.text_document.version, params.content_changes)
            session.changed(buffer)

    def notebook_changed(params: types.DidChangeNotebookDocumentParams) -> None:
        if (buffer := buffers.by_uri.get(params.notebook_document.uri)) and params.change.cells:
            buffers.change_notebook(buffer, params.change.cells)
            session.clear_closed_cells()
            session.changed(buffer)

    replace_handler(types.TEXT_DOCUMENT_DID_OPEN, lambda params: opened(buffers.open_script(params.text_document)))
    replace_handler(types.TEXT_DOCUMENT_DID_CHANGE, script_changed)
    replace_handler(types.TEXT_DOCUMENT_DID_CLOSE, lambda params: session.closed(params.text_document.uri))
    replace_handler(types.NOTEBOOK_DOCUMENT_DID_OPEN, lambda params: opened(buffers.open_notebook(params)))
    replace_handler(types.NOTEBOOK_DOCUMENT_DID_CHANGE, notebook_changed)
    replace_handler(types.NOTEBOOK_DOCUMENT_DID_CLOSE, lambda params: session.closed(params.notebook_document.uri))

    @session.server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def saved(params: types.DidSaveTextDocumentParams) -> None:
        if buffer := buffers.by_uri.get(params.text_document.uri):
            session.look_at_disk(buffer.path)


def _add_requests(session: Session) -> None:
    server, convert = session.server, session.convert

    @server.feature(types.TEXT_DOCUMENT_CODE_ACTION, types.CodeActionOptions(code_action_kinds=list(actions.KINDS)))
    def code_actions(params: types.CodeActionParams) -> Sequence[types.CodeAction | types.Command]:
        return actions.code_actions(session, params)

    @server.command(actions.APPLY_COMMAND)
    def apply_action(uri: str, versions: list[int], edit: types.WorkspaceEdit) -> None:
        actions.apply_action(session, uri, versions, edit)

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hover(params: types.HoverParams) -> types.Hover | None:
        found = session.buffers.find(params.text_document.uri)
        if not (found and (module := session.workspace.module(found[0].path))):
            return None
        span = convert.span(*found, types.Range(params.position, params.position))
        shown = hover_at(session.workspace.checker(module.path), module, span) if span else None
        return convert.hover(shown) if shown else None

    @server.feature(types.TEXT_DOCUMENT_INLAY_HINT)
    def hints(params: types.InlayHintParams) -> list[types.InlayHint]:
        found = session.buffers.find(params.text_document.uri) if session.options.inlay_hints else None
        if not (found and (module := session.workspace.module(found[0].path))):
            return []
        span = convert.span(*found, params.range) or Span(found[1], 0, len(module.document.cells[found[1]]))
        return [
            types.InlayHint(where.end, hint.label, tooltip=hint.tooltip, padding_left=True)
            for hint in inlay_hints(session.workspace.checker(module.path), module, span)
            if (where := convert.range(hint.location))
        ]
