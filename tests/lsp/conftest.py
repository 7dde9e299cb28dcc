import pytest

from tests.support.editor import Editor


@pytest.fixture(scope="session")
def shared_editor():
    with Editor() as editor:
        yield editor


@pytest.fixture
def editor(shared_editor):
    """A server with no workspace folder, which several tests use in turn."""
    yield shared_editor
    for uri in list(shared_editor.versions):
        shared_editor.close(uri)
    shared_editor.request("textDocument/hover", textDocument={"uri": "none:"}, position={"line": 0, "character": 0})
    shared_editor.published.clear()
    shared_editor.notifications.clear()
