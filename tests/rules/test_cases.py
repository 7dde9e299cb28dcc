"""Runs `tests/rules/<rule>.md`. `docs/contributing.md` describes the format."""

import ast
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from tests.rules import rewrites
from tests.support.markdown import project_files, sections_in
from tests.support.projects import document_of, path_of, row_of, text_of, workspace_of
from torchwise.engine.suppression import ignore_edits
from torchwise.fixes.expressions import comments_in
from torchwise.project.settings import parse_version
from torchwise.syntax.outline import outline

MARK = re.compile(r"  # (expect|known-miss): ([^\r\n]*)")
EXPECTATION = re.compile(r'([a-z][\w-]*)(?: \[([\w -]+)\])?(?: "([^"]*)")?')


class Case:
    def __init__(self, section):
        self.section = section
        self.marked = project_files(section)
        self.files = {name: MARK.sub("", code) for name, code in self.marked.items()}
        self.expected = [
            (name, row, *expectation)
            for name, code in self.marked.items()
            for row, line in enumerate(code.split("\n"), 1)
            if (mark := MARK.search(line)) and mark[1] == "expect"
            for expectation in EXPECTATION.findall(mark[2])
        ]
        others = section.fields.get("Select", "").replace(",", " ").split()
        self.select = sorted({section.file.stem, *others, *(rule for _, _, rule, _, _ in self.expected)})

    def workspace(self, files):
        version = self.section.fields.get("Torch")
        return workspace_of(files, self.select, version and parse_version(version))

    def findings(self, files):
        workspace = self.workspace(files)
        return [(name, each) for name in files for each in workspace.check(path_of(name))]

    def fixed(self, files, name):
        return self.workspace(files).fix(document_of(name, files[name]), allow_unsafe=True)[0].cells[0]


@pytest.mark.parametrize("section", sections_in(Path(__file__).parent))
def test_case(section):
    case = Case(section)
    assert case.files, "the section has no code"
    found = case.findings(case.files)
    _check_expectations(case, found)
    _check_fixes(case, found)
    for variant in (_with_crlf, _with_emoji, _as_notebook):
        assert _summary(case.findings(variant(case.files, found))) == _summary(found), variant.__name__
    assert not case.findings(_suppressed(case.files, found))
    if not any("torchwise:" in code for code in case.files.values()):
        _check_rewritten(case, found)
        _check_opposite_tests(case, found)


def _check_rewritten(case, found):
    """A case that a rewrite does change says so, and why."""
    for field, rewrite in (("Renamed", rewrites.renamed), ("Wrapped", rewrites.in_function)):
        files = rewrite(case.files) if "main.py" in case.files else case.files
        again = found if files is case.files else case.findings(files)
        is_same = sorted(each.rule for _, each in again) == sorted(each.rule for _, each in found)
        listing = [(row_of(each), each.message) for _, each in again]
        assert is_same is (field not in case.section.fields), f"{field}: {listing}\n{files.get('main.py')}"


def _check_opposite_tests(case, found):
    for name, finding in found:
        for note in (
            each for each in finding.related if each.is_witness and each.location.document.path == path_of(name)
        ):
            if changed := rewrites.under_opposite_tests(case.files[name], row_of(finding), row_of(note)):
                code, rows = changed
                again = [each for file, each in case.findings({**case.files, name: code}) if file == name]
                # Another place may bring the same fault about.
                same = (each for each in again if each.rule == finding.rule and row_of(each) in rows)
                ends = [other.location for each in same for other in each.related if other.message == note.message]
                assert not any(_follows(each, "if not THE_FLAG:") for each in ends), (
                    f"its ends exclude each other:\n{code}"
                )


def _follows(location, line):
    lines = location.document.lines(location.span.cell)
    return lines.line(lines.row(location.span.start) - 1).strip() == line


def _check_expectations(case, found):
    listing = "\n".join(f"{name}:{row_of(each)}: {each.rule} {each.message}" for name, each in found)
    actual = sorted((name, row_of(each), each.rule) for name, each in found)
    assert actual == sorted(expectation[:3] for expectation in case.expected), f"found:\n{listing}"
    for name, row, rule, traits, words in case.expected:
        here = [each for file, each in found if (file, row_of(each), each.rule) == (name, row, rule)]
        assert any(words in each.message for each in here), listing
        assert any(set(traits.split()) <= _traits(each) for each in here), [_traits(each) for each in here]


def _traits(diagnostic):
    return {diagnostic.severity.value, diagnostic.repairs[0].safety.value if diagnostic.repairs else "no-fix"}


def _check_fixes(case, found):
    for name, diagnostic in found:
        for repair in diagnostic.repairs:
            after = document_of(name, case.files[name]).edited([*repair.imports, *repair.edits]).cells[0]
            compile(after, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            assert Counter(comments_in(after)) == Counter(comments_in(case.files[name])), "a comment was lost"
            remaining = [each for _, each in case.findings({**case.files, name: after}) if each.rule == diagnostic.rule]
            assert len(remaining) < sum(each.rule == diagnostic.rule for _, each in found), f"not repaired:\n{after}"
    for name in {name for name, diagnostic in found if diagnostic.repairs}:
        after = case.fixed(case.files, name)
        assert case.fixed({**case.files, name: after}, name) == after, "the fixes do not settle"
        assert case.fixed(_with_crlf(case.files, found), name) == after.replace("\n", "\r\n")
    if "fixed" in case.section.blocks:
        prelude = case.marked["main.py"].removesuffix(case.section.blocks["main.py"])
        assert case.fixed(case.files, "main.py").removeprefix(prelude) == case.section.blocks["fixed"]


def _summary(found):
    return sorted((each.rule, each.message, text_of(each.location).replace("\r\n", "\n")) for _, each in found)


def _with_crlf(files, _):
    return {name: code.replace("\n", "\r\n") for name, code in files.items()}


def _with_emoji(files, _):
    """Puts wide characters before every assignment and expression that starts a line."""
    changed = {}
    for name, code in files.items():
        lines = code.split("\n")
        for node in ast.walk(ast.parse(code)):
            is_simple = isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.Return)
            if is_simple and not lines[node.lineno - 1][: node.col_offset].strip() and "torchwise:" not in code:
                line = lines[node.lineno - 1]
                lines[node.lineno - 1] = f"{line[: node.col_offset]}'🔥漢'; {line[node.col_offset :]}"
        changed[name] = "\n".join(lines)
    return changed


def _as_notebook(files, _):
    """One cell for each top-level statement. Other files cannot see into a notebook, so projects stay as they are."""
    if list(files) != ["main.py"]:
        return files
    code = files["main.py"]
    starts = [0, *(piece.offset for piece in outline(document_of("main.py", code))[1:]), len(code)]
    return {"main.ipynb": [f"{code[start:end]}pass\n" for start, end in pairwise(starts)]}


def _suppressed(files, found):
    documents = {name: document_of(name, code) for name, code in files.items()}
    return {
        name: document.edited(ignore_edits(document, [each for file, each in found if file == name])).cells[0]
        for name, document in documents.items()
    }
