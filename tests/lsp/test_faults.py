"""Nothing stops the server, and it leaves nothing behind."""

import psutil
import pytest

from tests.support.commands import empty_environment, patched
from tests.support.editor import Editor, source_environment
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, EMPTIES, install_package

USES_PACKAGE = "import pictures\nx = pictures.load('a.png')\nx.to('cuda')\nprint(x)\n"


@pytest.fixture
def interpreter(tmp_path):
    python, site = empty_environment(tmp_path / "environment")
    install_package(
        site, "pictures", "import torch\ndef load(path) -> torch.Tensor: ...\ndef other() -> torch.Tensor: ...\n"
    )
    return {"interpreter": str(python)}


def test_jedis_answer_is_published_when_it_arrives_and_closing_stdin_ends_every_process(tmp_path, interpreter):
    with Editor(options=interpreter) as editor:
        uri = editor.open(tmp_path / "project" / "a.py", USES_PACKAGE)
        assert editor.diagnostics(uri) == []
        editor.codes(uri, ["discarded-result"])
        children = psutil.Process(editor.process.pid).children(recursive=True)
        assert children
        editor.process.stdin.close()
        editor.process.wait(timeout=60)
        assert psutil.wait_procs(children, timeout=60)[1] == []


@pytest.mark.parametrize("harm", ["kill", "suspend"])
def test_a_killed_or_hanging_jedi_worker_is_replaced(tmp_path, interpreter, harm):
    impatient = patched("import torchwise.project.installed as it; it.DEADLINE_SECONDS = 10")
    with Editor(options=interpreter, command=[*impatient, "server"]) as editor:
        uri = editor.open(tmp_path / "project" / "a.py", USES_PACKAGE)
        editor.codes(uri, ["discarded-result"])
        (worker,) = psutil.Process(editor.process.pid).children()
        getattr(worker, harm)()
        editor.change(uri, 0, len(USES_PACKAGE), USES_PACKAGE.replace("load", "lost") + EMPTIES)
        editor.codes(uri, ["empty-cache-in-loop"])
        editor.replace(uri, "lost", "other")
        editor.codes(uri, ["discarded-result", "empty-cache-in-loop"])
        assert not worker.is_running()


def test_malformed_messages_are_answered_or_passed_over(editor, tmp_path):
    editor.send_raw(b"{not json")
    editor.send_raw(b"[1, 2]")
    editor.notify(
        "textDocument/didChange", textDocument={"uri": "file:///never/opened.py", "version": 1}, contentChanges=[]
    )
    assert editor.respond_to("textDocument/hover", position="nowhere")["error"]["code"] == -32602
    assert editor.respond_to("no/such/method")["error"]["code"] == -32601
    assert len(editor.diagnostics(editor.open(tmp_path / "a.py", DROPPED))) == 1


def test_a_rule_that_raises_or_prints_costs_only_its_own_findings(tmp_path):
    fault = "import torchwise.rules.performance.empty_cache_in_loop as it; it.quote = lambda _: print('stray') + 1"
    with Editor(command=[*patched(fault), "server"], env=source_environment() | {"TORCHWISE_STRICT": ""}) as editor:
        found = editor.diagnostics(editor.open(tmp_path / "a.py", EMPTIES + DROPPED))
        assert [each["code"] for each in found] == ["discarded-result"]


def test_input_past_a_limit_is_a_finding(editor, tmp_path):
    (found,) = editor.diagnostics(editor.open(tmp_path / "a.py", "x = " + "(" * 5000))
    assert found["code"] == "input-too-large"


def test_shutdown_and_exit(tmp_path):
    with Editor(tmp_path) as editor:
        editor.request("shutdown")
        editor.send(method="exit")
        assert editor.process.wait(timeout=60) == 0


def test_memory_is_flat_over_1000_edits(tmp_path):
    with Editor(tmp_path) as editor:
        uri = editor.open(tmp_path / "a.py", (REPOSITORY / "examples" / "train.py").read_text() + "turn = 0\n")
        sizes = []
        for turn in range(1200):
            editor.replace(uri, f"turn = {turn}\n", f"turn = {turn + 1}\n")
            editor.diagnostics(uri)
            sizes.append(psutil.Process(editor.process.pid).memory_info().rss)
        assert max(sizes[700:]) - max(sizes[:700]) < 5_000_000


def test_two_servers_share_one_truncated_cache(tmp_path, interpreter):
    environment = source_environment() | {"TORCHWISE_CACHE_DIR": str(tmp_path / "cache")}
    for _ in range(2):
        with Editor(options=interpreter, env=environment) as one, Editor(options=interpreter, env=environment) as two:
            uris = [editor.open(tmp_path / "project" / "a.py", USES_PACKAGE) for editor in (one, two)]
            assert one.codes(uris[0], ["discarded-result"]) == two.codes(uris[1], ["discarded-result"])
        cached = [file for file in (tmp_path / "cache").rglob("*") if file.suffix in (".pkl", ".json")]
        assert cached
        for file in cached:
            file.write_bytes(file.read_bytes()[:20])
