"""What the protocol's specification asks of a server, whatever its client can do."""

import pytest

from tests.support.editor import Editor
from tests.support.samples import DROPPED, EMPTIES, write_files

NOT_INITIALIZED, INVALID_REQUEST, CONTENT_MODIFIED = -32002, -32600, -32801
RETAINS = """import torch
weight = torch.ones(2, requires_grad=True)
total = 0
for step in range(9):
    loss = (weight**2).sum()
    loss.backward()
    total += loss
print(total, (weight**2).item())
"""


class _Unintroduced(Editor):
    def initialize(self):
        pass


def _hover_error(editor):
    asked = {"textDocument": {"uri": "untitled:a"}, "position": {"line": 0, "character": 0}}
    return editor.respond_to("textDocument/hover", **asked).get("error", {}).get("code")


def test_requests_out_of_their_time_get_their_codes_and_notifications_are_dropped(tmp_path):
    with _Unintroduced(tmp_path) as editor:
        editor.open(tmp_path / "early.py", DROPPED)
        assert _hover_error(editor) == editor.respond_to("shutdown")["error"]["code"] == NOT_INITIALIZED
        Editor.initialize(editor)
        assert editor.respond_to("initialize", **editor.initialization)["error"]["code"] == INVALID_REQUEST
        uri = editor.open(tmp_path / "a.py", DROPPED)
        assert editor.diagnostics(uri)
        editor.request("shutdown")
        editor.open(tmp_path / "late.py", DROPPED)
        assert _hover_error(editor) == editor.respond_to("shutdown")["error"]["code"] == INVALID_REQUEST
        assert list(editor.published) == [uri]
        editor.send(method="exit")
        assert editor.process.wait(timeout=60) == 0


def test_exit_without_shutdown_is_a_failure():
    with _Unintroduced() as editor:
        editor.send(method="exit")
        assert editor.process.wait(timeout=60) == 1


@pytest.fixture(scope="module")
def plain():
    """It can do nothing but apply an edit."""
    with Editor(capabilities={"workspace": {"applyEdit": True}}) as editor:
        yield editor


def test_hovers_are_markdown_only_for_a_client_that_asks_for_it(editor, plain, tmp_path):
    shown = []
    for each in (editor, plain):
        uri = each.open(tmp_path / "a.py", RETAINS)
        where = [each.position(uri, RETAINS.index(word)) for word in ("loss.backward", "item()")]
        shown.append([each.request("textDocument/hover", textDocument={"uri": uri}, position=at) for at in where])
    (markdown, _), (text, method) = ([hover["contents"] for hover in hovers] for hovers in shown)
    assert (markdown["kind"], text["kind"]) == ("markdown", "plaintext")
    assert "**" in markdown["value"] and "](<file:" in markdown["value"]
    assert "line 2" in text["value"] and "**Tensor" not in text["value"] and "file:" not in text["value"]
    assert "weight**2" in method["value"]


def test_related_information_goes_only_to_a_client_that_asks_for_it(editor, plain, tmp_path):
    rich, bare = (each.diagnostics(each.open(tmp_path / "a.py", RETAINS)) for each in (editor, plain))
    assert any(each["relatedInformation"] for each in rich)
    assert len(bare) == len(rich) and not any("relatedInformation" in each for each in bare)


def test_without_literals_an_action_is_a_command_that_applies_plain_changes(plain, tmp_path):
    uri = plain.open(tmp_path / "a.py", DROPPED)
    fix, _ = plain.actions(uri)
    assert set(fix) == {"title", "command", "arguments"}
    assert fix["command"] in plain.server["capabilities"]["executeCommandProvider"]["commands"]
    call = {"command": fix["command"], "arguments": fix["arguments"]}
    plain.request("workspace/executeCommand", **call)
    (asked,) = [each["params"]["edit"] for each in plain.notifications if each["method"] == "workspace/applyEdit"]
    start = {"line": 2, "character": 0}
    assert asked == {"changes": {uri: [{"range": {"start": start, "end": start}, "newText": "x = "}]}}
    plain.change(uri, 0, 0, "\n")
    assert plain.respond_to("workspace/executeCommand", **call)["error"]["code"] == CONTENT_MODIFIED


def test_a_client_that_declares_nothing_is_asked_for_nothing(tmp_path):
    with Editor(write_files(tmp_path, {"b.py": DROPPED}), capabilities={}) as editor:
        uri = editor.open(tmp_path / "a.py", DROPPED)
        assert editor.diagnostics(uri) and editor.actions(uri) == []
        editor.request("workspace/executeCommand", command="torchwise.runWorkspaceCheck")
        editor.wait_for(lambda message: message.get("method") == "window/showMessage")
        assert [each["method"] for each in editor.notifications] == ["window/showMessage"]


def test_a_refused_progress_token_costs_only_the_progress(tmp_path):
    write_files(tmp_path, {"a.py": DROPPED})
    with open(tmp_path / "log", "w") as log, Editor(tmp_path, stderr=log) as editor:
        editor.refused.add("window/workDoneProgress/create")
        editor.request("workspace/executeCommand", command="torchwise.runWorkspaceCheck")
        summary = editor.wait_for(lambda message: message.get("method") == "window/showMessage")
        assert summary["params"]["message"] == "torchwise: 1 finding in 1 file."
        assert editor.codes((tmp_path / "a.py").as_uri(), ["discarded-result"])
        assert "$/progress" not in [each["method"] for each in editor.notifications]
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_another_tools_settings_leave_ours_alone(tmp_path):
    with Editor(tmp_path, options={"ignore": ["performance"]}) as editor:
        for number, settings in enumerate([{"pylsp": {"ignore": ["E501"]}}, {}, None, [], {"torchwise": None}]):
            editor.notify("workspace/didChangeConfiguration", settings=settings)
            found = editor.diagnostics(editor.open(tmp_path / f"{number}.py", EMPTIES + DROPPED))
            assert [each["code"] for each in found] == ["discarded-result"]
        editor.notify("workspace/didChangeConfiguration", settings={"pylsp": {}, "torchwise": {}})
        assert editor.codes((tmp_path / "0.py").as_uri(), ["empty-cache-in-loop", "discarded-result"])


def test_values_from_a_newer_protocol_are_passed_over(tmp_path):
    newer = {
        "textDocument": {
            "hover": {"contentFormat": ["asciidoc", "markdown"]},
            "publishDiagnostics": {"tagSupport": {"valueSet": [1, 2, 99]}},
            "documentSymbol": {"symbolKind": {"valueSet": [99]}},
            "unheardOf": {},
        }
    }
    with Editor(capabilities=newer) as editor:
        assert "**" in editor.hover(editor.open(tmp_path / "a.py", DROPPED), "x.|to")
