"""Seeded fuzzing of the scanner, the masker, the notebook writer and the position mapping."""

import argparse
import ast
import asyncio
import dataclasses
import inspect
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.projects import REPOSITORY, path_of, workspace_of
from tests.support.samples import notebook
from tests.text import properties

FRAGMENTS = [
    *("def f(a):", "class A:", "@d", "if a:", "else:", "try:", "except:", "async ", "return", "pass", "x = ", "x", "1"),
    *("\n", "\n", "\n", "\n    ", "\n\t", "\r\n", "\r", "\f", "\\\n", " ", ";", ",", ":", "# c", "\u2028", "é", "🔥"),
    *("(", ")", "[", "]", "{", "}", "'", '"', '"""', "'''", "f'", "r'", "\\", "%", "%%time", "%time ", "!", "?", "ls "),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join) | st.text(max_size=20)
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


@seeded
@given(texts)
def test_scanner_masker_and_positions(text):
    properties.check_scanner(text)
    properties.check_masker(text)
    properties.check_positions(text)


@seeded
@given(texts, texts, st.booleans(), st.booleans(), st.sampled_from([None, 1, "\t"]))
def test_notebook_writer(old, new, as_lists, ensure_ascii, indent):
    properties.check_notebook_writer(
        notebook(old, new, as_lists=as_lists, ensure_ascii=ensure_ascii, indent=indent), new
    )


@pytest.mark.parametrize("module", [argparse, ast, asyncio.tasks, dataclasses, inspect, typing])
def test_the_scanner_agrees_with_python_on_real_files(module):
    properties.check_scanner(inspect.getsource(module))
    properties.check_masker(inspect.getsource(module))


def test_every_prefix_of_a_real_file_is_ordinary_input():
    text, path = (REPOSITORY / "examples/train.py").read_text(), path_of("a.py")
    workspace, counts = workspace_of({"a.py": ""}), set()
    for end in range(len(text) + 1):
        workspace.set_text(path, properties.Document(path, (text[:end],)))
        counts.add(len(workspace.check(path)))
    assert len(counts) > 3
