"""Quick fixes, "ignore on this line" and fix-all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lsprotocol import types
from pygls.exceptions import JsonRpcContentModified

from torchwise.engine.diagnostics import Diagnostic, Safety
from torchwise.engine.suppression import ignore_edits
from torchwise.lsp.buffers import Buffer
from torchwise.lsp.session import Session
from torchwise.text.document import Span

FIX_ALL = "source.fixAll.torchwise"
FIX_NOTEBOOK = f"notebook.{FIX_ALL}"
APPLY_COMMAND = "torchwise.applyAction"
KINDS = (types.CodeActionKind.QuickFix.value, FIX_ALL, FIX_NOTEBOOK)


def code_actions(session: Session, params: types.CodeActionParams) -> Sequence[types.CodeAction | types.Command]:
    abilities, uri = session.convert.abilities, params.text_document.uri
    if abilities.action_literals:
        return _actions(session, params)
    found = session.buffers.find(uri)
    if found is None or not abilities.applies_edits:
        return []
    return [
        types.Command(each.title, APPLY_COMMAND, arguments=[uri, _versions(found[0]), each.edit])
        for each in _actions(session, params)
        if each.edit
    ]


def apply_action(session: Session, uri: str, versions: object, edit: types.WorkspaceEdit) -> None:
    """The edit of an action that went out as a command."""
    found = session.buffers.find(uri)
    if found is None or versions != _versions(found[0]):
        raise JsonRpcContentModified("The text has changed since this fix was offered")
    session.server.workspace_apply_edit(types.ApplyWorkspaceEditParams(edit, "torchwise"))


def _versions(buffer: Buffer) -> list[int]:
    return [cell.version for cell in buffer.cells]


def _actions(session: Session, params: types.CodeActionParams) -> list[types.CodeAction]:
    """They come from our own findings in the range, whatever diagnostics the request lists."""
    found = session.buffers.find(params.text_document.uri)
    if found is None or not session.is_checked(found[0]):
        return []
    buffer, cell = found
    only = [getattr(kind, "value", kind) for kind in params.context.only or ()]
    actions: list[types.CodeAction] = []
    if not only or _is_asked(KINDS[0], only):
        asked = session.convert.span(buffer, cell, params.range)
        for diagnostic in session.workspace.preview(buffer.path, near=asked) if asked else ():
            if asked and _touches(diagnostic, asked) and not _is_beside_half_typed(buffer, diagnostic):
                actions += (each for each in _quick_fixes(session, buffer, diagnostic) if each.edit)
    # An editor asks each cell in turn and may apply all the answers, so each fixes only its own cell.
    for kind, scope in ((FIX_ALL, cell), (FIX_NOTEBOOK, None)):
        if _is_asked(kind, only):
            actions += _fix_all(session, buffer, kind, scope)
    return actions


def _is_asked(kind: str, only: Sequence[str]) -> bool:
    return any(f"{kind}.".startswith(f"{prefix}.") for prefix in only)


def _touches(diagnostic: Diagnostic, asked: Span) -> bool:
    """On the same line is near enough, since a cursor seldom stands on the squiggle."""
    document, span = diagnostic.location
    row = document.lines(span.cell).row
    return span.cell == asked.cell and row(span.start) <= row(asked.end) and row(asked.start) <= row(span.end)


def _is_beside_half_typed(buffer: Buffer, diagnostic: Diagnostic) -> bool:
    """A fix would span text that it was not worked out for."""
    spans = [diagnostic.location.span, *(edit.span for repair in diagnostic.repairs for edit in repair.edits)]
    unseen = (edit.span for edit in buffer.held_back.edits) if buffer.held_back else ()
    return any(min(spans)[:2] <= (each.cell, each.end) and each[:2] <= max(spans)[::2] for each in unseen)


def _quick_fixes(session: Session, buffer: Buffer, diagnostic: Diagnostic) -> Iterator[types.CodeAction]:
    document, listed = diagnostic.location.document, session.convert.diagnostics([diagnostic])
    for repair in diagnostic.repairs:
        yield types.CodeAction(
            repair.title if repair.safety is Safety.SAFE else f"{repair.title} (may change results)",
            types.CodeActionKind.QuickFix,
            listed,
            is_preferred=repair is diagnostic.repairs[0],
            edit=session.convert.workspace_edit(buffer, document, [*repair.imports, *repair.edits]),
            data={"rule": diagnostic.rule, "fix": repair.kind, "safety": repair.safety.value},
        )
    if edits := ignore_edits(document, [diagnostic]):
        edit = session.convert.workspace_edit(buffer, document, edits)
        yield types.CodeAction(
            f"Ignore {diagnostic.rule} on this line", types.CodeActionKind.QuickFix, listed, edit=edit
        )


def _fix_all(session: Session, buffer: Buffer, kind: str, cell: int | None) -> Iterator[types.CodeAction]:
    document = buffer.document
    allow_unsafe = session.workspace.settings.for_file(buffer.path).unsafe_fixes
    session.schedule(buffer)
    fixed, count = session.workspace.fix(document, allow_unsafe=allow_unsafe, cell=cell)
    if count:
        edit = session.convert.workspace_edit(buffer, document, document.edits_to(fixed))
        yield types.CodeAction("Apply all of torchwise's fixes", kind, edit=edit)
