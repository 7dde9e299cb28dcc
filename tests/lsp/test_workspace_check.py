"""After "check workspace", the findings of closed files stay true."""

import pytest

from tests.support.commands import patched
from tests.support.editor import Editor
from tests.support.samples import DROPPED, PAIR, notebook, write_files

FOUND = ["discarded-result"]
MENDED = PAIR["make.py"].replace("ones(2)", "nn.ReLU()")


@pytest.fixture
def checked(tmp_path):
    write_files(tmp_path, {"pkg/a.py": DROPPED, "book.ipynb": notebook("", DROPPED), **PAIR})
    with Editor(tmp_path) as editor:
        editor.request("workspace/executeCommand", command="torchwise.runWorkspaceCheck")
        editor.wait_for(lambda message: message.get("method") == "window/showMessage")
        yield editor


def _tell(editor, *paths):
    editor.notify("workspace/didChangeWatchedFiles", changes=[{"uri": each.as_uri(), "type": 2} for each in paths])


def test_findings_outlast_a_look_at_their_file_and_follow_unsaved_text(checked, tmp_path):
    user = checked.open(tmp_path / "use.py")
    checked.codes(user, FOUND)
    checked.close(user)
    assert checked.codes(user, FOUND)
    maker = checked.open(tmp_path / "make.py", MENDED)
    assert checked.codes(user, []) == []
    checked.close(maker)
    assert checked.codes(user, FOUND)


def test_findings_follow_the_disk(checked, tmp_path):
    user, book = (tmp_path / "use.py").as_uri(), tmp_path / "book.ipynb"
    write_files(tmp_path, {"make.py": MENDED, "book.ipynb": notebook("import torch"), "new.py": DROPPED})
    (tmp_path / "pkg").rename(tmp_path / "lib")
    _tell(checked, *(tmp_path / name for name in ("make.py", "book.ipynb", "new.py", "pkg", "lib")))
    for uri in (user, book.as_uri(), (tmp_path / "pkg/a.py").as_uri()):
        assert checked.codes(uri, []) == []
    for name in ("lib/a.py", "new.py"):
        assert checked.codes((tmp_path / name).as_uri(), FOUND)


def test_findings_follow_an_import_that_goes_and_comes(checked, tmp_path):
    user, maker = (tmp_path / "use.py").as_uri(), tmp_path / "make.py"
    maker.unlink()
    _tell(checked, maker)
    assert checked.codes(user, []) == []
    maker.write_text(PAIR["make.py"])
    _tell(checked, maker)
    assert checked.codes(user, FOUND)


def test_findings_follow_the_settings(checked, tmp_path):
    user, other = (tmp_path / "use.py").as_uri(), (tmp_path / "pkg/a.py").as_uri()
    write_files(tmp_path, {"torchwise.toml": 'exclude = ["pkg"]'})
    _tell(checked, tmp_path / "torchwise.toml")
    assert checked.codes(other, []) == []
    checked.notify("workspace/didChangeConfiguration", settings={"torchwise": {"ignore": ["tensors"]}})
    assert checked.codes(user, []) == []


#: The check never gets past its first file.
STUCK = """
import threading
from torchwise.lsp import workspace_check
batch = workspace_check.in_processes
def stuck(*given, **options):
    yield next(batch(*given, **options))
    threading.Event().wait()
workspace_check.in_processes = stuck
"""


def test_a_check_can_be_cancelled_and_keeps_what_it_has_found(tmp_path):
    write_files(tmp_path, {"a.py": DROPPED, "b.py": DROPPED})
    with Editor(tmp_path, command=[*patched(STUCK), "server"]) as editor:
        editor.request("workspace/executeCommand", command="torchwise.runWorkspaceCheck")
        report = editor.wait_for(lambda message: message.get("params", {}).get("value", {}).get("kind") == "report")
        editor.notify("window/workDoneProgress/cancel", token=report["params"]["token"])
        summary = editor.wait_for(lambda message: message.get("method") == "window/showMessage")
        assert summary["params"]["message"] == "torchwise: 1 finding in 1 file."
        assert editor.codes((tmp_path / "a.py").as_uri(), FOUND)


def test_a_child_process_cannot_read_the_editors_messages(tmp_path):
    """On Windows, one that inherits them hangs as it starts."""
    script = """
import subprocess, sys
from torchwise.lsp import transport
claim = transport.claim_streams
def claim_and_start_child():
    streams = claim()
    subprocess.run([sys.executable, "-c", "import sys; sys.stdin.read()"], check=True)
    return streams
transport.claim_streams = claim_and_start_child
"""
    with Editor(command=[*patched(script), "server"]) as editor:
        assert editor.codes(editor.open(tmp_path / "a.py", DROPPED), FOUND)
