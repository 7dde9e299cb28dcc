"""Code actions must never damage a file on save."""

from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest

from tests.support.samples import DROPPED, EMPTIES, EMPTIES_FIXED, write_files

FIX_ALL = ["source.fixAll.torchwise"]


def test_fix_all_applies_only_safe_fixes_and_only_once(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", EMPTIES + DROPPED)
    (action,) = editor.actions(uri, only=["source.fixAll"])
    editor.apply(action)
    assert editor.texts[uri] == EMPTIES_FIXED + DROPPED
    assert editor.actions(uri, only=FIX_ALL) == []


def test_an_action_carries_the_version_that_it_was_made_for(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", EMPTIES)
    (action,) = editor.actions(uri, only=FIX_ALL)
    editor.change(uri, 0, 0, "# new\n")
    assert action["edit"]["documentChanges"][0]["textDocument"]["version"] == editor.versions[uri] - 1
    assert editor.edited(editor.actions(uri, only=FIX_ALL)[0])[uri] == "# new\n" + EMPTIES_FIXED


@pytest.mark.parametrize(
    ("name", "text"), [("a.py", EMPTIES + "def broken(:\n"), ("skipped.py", EMPTIES), ("a.py", "")]
)
def test_fix_all_leaves_broken_excluded_and_empty_files(editor, tmp_path, name, text):
    write_files(tmp_path, {"torchwise.toml": 'exclude = ["skipped.py"]'})
    assert editor.actions(editor.open(tmp_path / name, text), only=FIX_ALL) == []


def test_another_extensions_diagnostics_are_ignored(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", DROPPED)
    foreign = {"range": editor.whole(uri), "message": "?", "source": "other", "code": 7, "data": [1, {"a": None}]}
    titles = [each["title"] for each in editor.actions(uri, diagnostics=[foreign])]
    assert titles == ["Assign the result to `x` (may change results)", "Ignore discarded-result on this line"]


def test_a_safe_fix_has_no_warning_in_its_title(editor, tmp_path):
    assert editor.actions(editor.open(tmp_path / "a.py", EMPTIES))[0]["title"] == "Remove the call"


def test_a_rules_page_opens_offline(editor, tmp_path):
    (found,) = editor.diagnostics(editor.open(tmp_path / "a.py", DROPPED))
    link = urlparse(found["codeDescription"]["href"])
    assert link.scheme == "file"
    assert Path(url2pathname(link.path)).read_text(encoding="utf-8").startswith("# discarded-result")
