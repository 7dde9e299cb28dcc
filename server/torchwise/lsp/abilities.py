"""What the client has said that it can do. All that it leaves out, it cannot."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from lsprotocol import types


class Abilities(NamedTuple):
    markdown_hovers: bool = False
    related_information: bool = False
    versioned_edits: bool = False
    #: Without them, a code action must be a command, which asks the client to apply its edit.
    action_literals: bool = False
    applies_edits: bool = False
    progress: bool = False
    refreshes_hints: bool = False
    watches_files: bool = False


def narrowed(capabilities: object) -> dict[str, Any]:
    """The few that pygls reads. It refuses values from a newer protocol, so the rest pass it by as `experimental`."""
    notebooks: dict[str, Any] = {"notebookDocument": {"synchronization": {}}}
    return {
        "general": {"positionEncodings": _declared(capabilities, "general.positionEncodings")},
        **({} if _declared(capabilities, "notebookDocument") is None else notebooks),
        "experimental": capabilities,
    }


def abilities_of(capabilities: types.ClientCapabilities) -> Abilities:
    """Of capabilities that have been `narrowed`."""
    declared = partial(_declared, capabilities.experimental)
    formats = [each for each in declared("textDocument.hover.contentFormat") or () if each in ("markdown", "plaintext")]
    return Abilities(
        markdown_hovers=formats[:1] == ["markdown"],
        related_information=bool(declared("textDocument.publishDiagnostics.relatedInformation")),
        versioned_edits=bool(declared("workspace.workspaceEdit.documentChanges")),
        action_literals=declared("textDocument.codeAction.codeActionLiteralSupport") is not None,
        applies_edits=bool(declared("workspace.applyEdit")),
        progress=bool(declared("window.workDoneProgress")),
        refreshes_hints=bool(declared("workspace.inlayHint.refreshSupport")),
        watches_files=bool(declared("workspace.didChangeWatchedFiles.dynamicRegistration")),
    )


def _declared(part: Any, path: str) -> Any:
    for name in path.split("."):
        part = part.get(name) if isinstance(part, dict) else None
    return part
