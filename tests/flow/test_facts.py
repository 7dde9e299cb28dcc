"""Runs `tests/flow/*.md`: a line that ends in `# kind: Tensor` asserts a fact about its expression."""

import importlib
import re
from pathlib import Path

import pytest

from tests.support.markdown import project_files, sections_in
from tests.support.projects import path_of, workspace_of
from torchwise.flow.ir.inquiry import Ref, inquire

MARK = re.compile(r"  # (\w+): (.*)")


def _describer(section, fact):
    """The file's head names each fact: `Fact kind: torchwise.flow.resolve.kinds kind(ref).value`."""
    module, expression = section.head.fields[f"Fact {fact}"].strip("`").split(" ", 1)
    return lambda ref: str(eval(expression, {**vars(importlib.import_module(module)), "ref": ref}))


@pytest.mark.parametrize("section", sections_in(Path(__file__).parent))
def test_facts(section):
    files = project_files(section)
    workspace = workspace_of(files)
    expected, actual = [], []
    for name, code in files.items():
        module = workspace.module(path_of(name))
        values = (value for root in module.roots for inner in root.with_nested() for value in inner.body.values)
        bare = {
            module.document.lines(0).row(each.place.span.start): each
            for each in values
            if each.is_discarded and not each.parent
        }
        for row, line in enumerate(code.split("\n")):
            if mark := MARK.search(line):
                with inquire(workspace.checker(module.path).program, module):
                    described = _describer(section, mark[1])(Ref(bare[row]))
                expected.append(line.strip())
                actual.append(f"{line[: mark.start(2)].strip()} {described}")
    assert expected
    assert actual == expected
