"""Positions, text that drifts, URIs and stale results."""

import random

import pytest

from tests.support.editor import Editor
from tests.support.samples import DROPPED, PAIR, write_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_squiggle_hover_and_fix_after_wide_characters(tmp_path, encoding):
    with Editor(tmp_path, encoding=encoding) as editor:
        assert editor.server["capabilities"]["positionEncoding"] == encoding
        uri = editor.open(tmp_path / "a.py", DROPPED.replace("x.to", "'🔥漢字'; x.to"))
        editor.replace(uri, "'cuda'", "'cuda:1'")
        (found,) = editor.diagnostics(uri)
        assert (found["source"], found["code"], found["severity"]) == ("torchwise", "discarded-result", 2)
        assert editor.text_in(uri, found["range"]) == "x.to('cuda:1')"
        assert "Tensor" in editor.hover(uri, "x.t|o(")
        fix, ignore = editor.actions(uri, found["range"])
        assert "'🔥漢字'; x = x.to('cuda:1')\n" in editor.edited(fix)[uri]
        assert fix["edit"]["documentChanges"][0]["edits"][0]["newText"] == "x = "
        editor.apply(ignore)
        assert editor.diagnostics(uri) == []


@pytest.mark.parametrize(("line", "character"), [(2, 500), (500, 0), (4, 0)])
def test_hover_past_the_end(editor, tmp_path, line, character):
    uri = editor.open(tmp_path / "a.py", DROPPED)
    position = {"line": line, "character": character}
    assert editor.request("textDocument/hover", textDocument={"uri": uri}, position=position) is None


@pytest.mark.parametrize(
    "text",
    [
        DROPPED.replace("\n", "\r\n"),
        DROPPED.replace("\n", "\r"),
        DROPPED.replace("\n", "\r\n", 1).replace(")\n", ")\r", 1),
        "\ufeff" + DROPPED,
        "# coding: latin-1\n# é\n" + DROPPED,
        "if True:\n" + "".join(f"\t{line}\n" for line in DROPPED.splitlines()),
        "# a\x0cb \u2028 c\n\x0c\n" + DROPPED,
        DROPPED.rstrip(),
    ],
    ids=["crlf", "cr", "mixed", "bom", "cookie", "tabs", "form feed", "no final newline"],
)
def test_the_servers_copy_does_not_drift(editor, tmp_path, text):
    uri = editor.open(tmp_path / "a.py", text)
    editor.replace(uri, "'cuda'", "'cuda:7'")
    (found,) = editor.diagnostics(uri)
    assert "x.to('cuda:7')" in found["message"]
    assert editor.edited(editor.actions(uri)[0])[uri] == text.replace("x.to('cuda')", "x = x.to('cuda:7')")


@pytest.mark.parametrize(
    "uri",
    [
        "untitled:Untitled-1",
        "file:///c%3A/project/a.py",
        "file:///C:/project/a.py",
        "file://server/share/a.py",
        "file:///no%20such%20folder/a%20b.py",
    ],
)
def test_replies_with_the_uri_that_it_was_given(editor, uri):
    editor.open(uri, DROPPED)
    assert len(editor.diagnostics(uri)) == 1
    assert list(editor.edited(editor.actions(uri)[0])) == [uri]


def test_a_git_version_does_not_stand_in_for_the_file(editor, tmp_path):
    write_files(tmp_path, PAIR)
    editor.open((tmp_path / "make.py").as_uri().replace("file:", "git:"), "def make(): ...\n")
    assert len(editor.diagnostics(editor.open(tmp_path / "use.py"))) == 1


def test_a_half_typed_function_leaves_the_rest_and_reports_no_syntax_error(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", f"def broken(a,\n    b = (\n\ndef whole():\n    pass\n{DROPPED}")
    assert [each["code"] for each in editor.diagnostics(uri)] == ["discarded-result"]


def test_unsaved_text_updates_other_open_files_until_it_is_closed(editor, tmp_path):
    write_files(tmp_path, PAIR)
    user, maker = editor.open(tmp_path / "use.py"), editor.open(tmp_path / "make.py")
    assert editor.codes(user, ["discarded-result"])
    editor.replace(maker, "torch.ones(2)", "torch.nn.ReLU()")
    assert editor.codes(user, []) == []
    editor.close(maker)
    assert editor.codes(user, ["discarded-result"])


def test_200_quick_edits_end_with_the_last_text(editor, tmp_path):
    uri, choose = editor.open(tmp_path / "a.py", DROPPED), random.Random(0)
    for _ in range(100):
        offset = choose.randrange(len(DROPPED))
        editor.change(uri, offset, offset, choose.choice("('\n:x"))
        editor.change(uri, offset, offset + 1, "")
    (found,) = editor.diagnostics(uri)
    assert editor.text_in(uri, found["range"]) == "x.to('cuda')"


def test_close_rename_and_delete_during_analysis(editor, tmp_path):
    write_files(tmp_path, PAIR)
    old = editor.open(tmp_path / "use.py")
    editor.diagnostics(old)
    editor.replace(old, "print(x)", "print(x)\n" * 500)
    editor.close(old)
    new = editor.open((tmp_path / "use.py").rename(tmp_path / "renamed.py"))
    assert editor.codes(new, ["discarded-result"])
    assert editor.published[old]["diagnostics"] == []
    (tmp_path / "make.py").unlink()
    editor.notify("workspace/didChangeWatchedFiles", changes=[{"uri": (tmp_path / "make.py").as_uri(), "type": 3}])
    assert editor.codes(new, []) == []
