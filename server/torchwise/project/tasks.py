"""What a batch run does with one file."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from torchwise.engine.checker import spent_budgets
from torchwise.engine.diagnostics import Diagnostic, Location
from torchwise.engine.fingerprints import are_listed, fingerprint
from torchwise.engine.fixing import syntax_diagnostics
from torchwise.engine.suppression import apply_suppressions, ignore_edits
from torchwise.flow.ir.source_files import Module
from torchwise.project.disk import read_bytes
from torchwise.project.records import Record, record_of
from torchwise.project.results import Reads
from torchwise.project.workspace import Workspace
from torchwise.text.document import Document, InputError, Span
from torchwise.text.stored import StoredFile, decode


class Rewrite(NamedTuple):
    """A file's new content. Only the main process writes it."""

    before: StoredFile
    after: Document
    changes: int


class FileResult(NamedTuple):
    path: str
    records: list[Record]
    #: None if the result must not be cached.
    reads: Reads | None = None
    #: Internal errors.
    failures: Sequence[str] = ()
    rewrite: Rewrite | None = None
    diagnostics: Sequence[Diagnostic] = ()
    #: The budgets of the analysis that ran out.
    limits: Sequence[str] = ()


def check_file(workspace: Workspace, path: str, raw: bytes | None = None) -> FileResult:
    """`raw` replaces the content on disk."""
    selection = workspace.selection(path)
    try:
        if raw is not None:
            workspace.set_text(path, decode(path, raw).document)
        module = workspace.module(path)
        if module is None:
            decode(path, read_bytes(path))
            raise InputError("unreadable-file", "The file changed while it was being read")
    except InputError as error:
        location = Location(Document(path, ("",)), Span(0, 0, 0))
        fault = Diagnostic(error.rule, selection.level(error.rule), str(error), location)
        return FileResult(path, _records(workspace, path, None, [fault] if error.rule in selection.names else []))
    diagnostics = workspace.check(path)
    if "syntax-error" in selection.names and not all(unit.is_known_valid for unit in module.units):
        errors = syntax_diagnostics(module.document, selection.level("syntax-error"))
        diagnostics += apply_suppressions(module, errors, selection._replace(names=frozenset())) if errors else []
    diagnostics.sort(key=lambda each: each.location.span)
    checker = workspace.checker(path)
    failures = [failure for outcome in checker.outcomes(module) for failure in outcome.failures]
    read = checker.reads(module)
    is_cacheable = not failures and all(map(workspace.installed.is_lasting, _labelled(read, "installed")))
    reads = _reads(path, read) if is_cacheable else None
    return FileResult(path, _records(workspace, path, module, diagnostics), reads, failures, limits=spent_budgets(read))


def diagnose_file(workspace: Workspace, path: str) -> FileResult:
    """For an editor. The cells of a notebook that is not open have no address, so its findings stand at its top."""
    top = Location(Document(path, ("",)), Span(0, 0, 0))
    found = workspace.new_findings(path)
    for index, each in enumerate(found):
        document, span = each.location
        if document.is_notebook:
            message = f"Cell {span.cell + 1}, line {document.lines(span.cell).row(span.start) + 1}: {each.message}"
            found[index] = Diagnostic(each.rule, each.severity, message, top)
    module = workspace.module(path)
    return FileResult(
        path, [], _reads(path, workspace.checker(path).reads(module) if module else ()), diagnostics=found
    )


def fix_file(workspace: Workspace, path: str, raw: bytes | None = None, *, allow_unsafe: bool = False) -> FileResult:
    stored = _load(path, raw)
    if stored is None:
        return FileResult(path, [])
    allow_unsafe = allow_unsafe or workspace.settings.for_file(path).unsafe_fixes
    fixed, count = workspace.fix(stored.document, allow_unsafe=allow_unsafe)
    return FileResult(path, [], rewrite=Rewrite(stored, fixed, count) if count else None)


def add_ignores(workspace: Workspace, path: str, raw: bytes | None = None) -> FileResult:
    stored = _load(path, raw)
    if stored is None:
        return FileResult(path, [])
    workspace.set_text(path, stored.document)
    edits = ignore_edits(stored.document, workspace.new_findings(path))
    return FileResult(path, [], rewrite=Rewrite(stored, stored.document.edited(edits), len(edits)) if edits else None)


def _records(workspace: Workspace, path: str, module: Module | None, found: Sequence[Diagnostic]) -> list[Record]:
    marks = [fingerprint(module, each) for each in found]
    hidden = are_listed(module, marks, workspace.baselines.listed(path))
    return [
        {**record_of(each), "fingerprint": list(mark), "is_baselined": is_hidden}
        for each, mark, is_hidden in zip(found, marks, hidden, strict=True)
    ]


def _reads(path: str, read: Collection[Hashable]) -> Reads:
    return Reads(sorted({path, *_labelled(read, "file")}), sorted(_labelled(read, "word")))


def _labelled(read: Collection[Hashable], label: str) -> set[str]:
    return {key[1] for key in read if type(key) is tuple and len(key) == 2 and key[0] == label}


def _load(path: str, raw: bytes | None) -> StoredFile | None:
    """A file that cannot be read is reported by the check that follows."""
    try:
        return decode(path, read_bytes(path) if raw is None else raw)
    except InputError:
        return None
