"""Puts the statements that each proof's fix touches into random surroundings, and runs them before and after fixing.

`TORCHWISE_DRAWS=25 scripts/test tests/fixes` runs it at length.
"""

import os
import re
from random import Random

import pytest

from tests.fixes.surroundings import surrounded
from tests.runtime.harness import is_same, program_of
from tests.runtime.test_proofs import SECTIONS
from tests.support.projects import document_of, path_of, row_of, workspace_of
from torchwise.project.settings import parse_version

DRAWS = int(os.environ.get("TORCHWISE_DRAWS", "2"))
OBSERVER = """
import torch
def described(value):
    if isinstance(value, torch.Tensor):
        return [value, str(value.dtype), value.device.type]
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    if isinstance(value, str):
        return value.rpartition("/")[2]  # each run has a temporary folder of its own
    return value if isinstance(value, int | float) else None
same = [same, described(NOTES), sorted({described(each) for each in NOTES if isinstance(each, str)})]
"""
_BROKEN_EDIT = ("NameError", "UnboundLocalError", "SyntaxError", "IndentationError")


@pytest.mark.parametrize(
    "section", [each for each in SECTIONS if not {"Trap", "Needs CUDA"} & {*each.values[0].fields}]
)
def test_fixes_in_other_surroundings(section, runner):
    rows = _rows_at_stake(section)
    assert rows
    for draw in range(DRAWS):
        program = surrounded(program_of(section), rows, Random(f"{section.title} {draw}"))
        if re.search(r"lambda:.*:=", program):  # the name would be the lambda's own
            continue
        safe, unsafe = (_fixed(section, program, allow_unsafe=each) for each in (False, True))
        if unsafe == program:
            continue
        before = _run(runner, section, program)
        if safe != program and "same" in before:
            after = _run(runner, section, safe)
            assert is_same(after.get("same"), before["same"]), _report(
                "a safe fix changes results", program, safe, after
            )
        # An earlier error may hide that the surroundings themselves lose a name.
        may_lose_a_name = "error" in before and re.search("except Exception|class Scope", program)
        if not (before.get("error", "").startswith(_BROKEN_EDIT) or may_lose_a_name):
            _check_unsafe(before, _run(runner, section, unsafe), program, unsafe)


def _check_unsafe(before, after, program, fixed):
    """It may change results, but the program still runs and still has each of its other effects."""
    assert not after.get("error", "").startswith(_BROKEN_EDIT), _report("a name is lost", program, fixed, after)
    if "same" in before and "failed" not in before["same"][-1]:
        assert "same" in after, _report("the program no longer runs", program, fixed, after)
        assert _effects(after, program) == _effects(before, program), _report(
            "an effect is lost", program, fixed, after
        )


def _effects(outcome, program):
    """Without the values that were noted, which it may change on purpose."""
    return [each for each in outcome["same"][-1] if f"note({each!r})" in program]


def _workspace(section, program):
    version = section.fields.get("Torch", "2.13")
    return workspace_of({"main.py": program}, [section.file.stem], parse_version(version))


def _rows_at_stake(section):
    found = _workspace(section, program_of(section)).check(path_of("main.py"))
    lines = document_of("main.py", program_of(section)).lines(0)
    edits = (edit for each in found for repair in each.repairs for edit in repair.edits)
    return {*map(row_of, found), *(lines.row(edit.span.start) + 1 for edit in edits)}


def _fixed(section, program, *, allow_unsafe):
    return _workspace(section, program).fix(document_of("main.py", program), allow_unsafe=allow_unsafe)[0].cells[0]


def _run(runner, section, program):
    """The surroundings may have hidden a name that the proof's own observer reads."""
    observer = section.blocks["observe"]
    guarded = f"try:\n    exec({observer!r})\nexcept Exception:\n    same = None\n{OBSERVER}"
    return runner.run_for(section, program, guarded)


def _report(what, program, fixed, outcome):
    return f"{what}:\n{program}\nbecomes\n{fixed}\n{outcome.get('error', '')}"
