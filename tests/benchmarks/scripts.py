"""The server beside pyrefly in long scripts, long notebooks and a large library."""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import psutil

from tests.benchmarks.figures import report
from tests.benchmarks.packages import tool, unpacked
from tests.support.commands import COMMAND
from tests.support.editor import Editor
from tests.support.experiments import cells
from tests.support.notebooks import Notebook
from tests.support.samples import notebook

LIBRARY, LIBRARY_FILE = "transformers==5.27.1", "transformers/models/llama/modeling_llama.py"
EDITS = 9


def measure_scripts(_corpus):
    for shape, experiments in (("script", 70), ("notebook", 50)):
        peer, _ = _typing("pyrefly", shape, experiments)
        wait, work = _typing("torchwise", shape, experiments)
        _, little = _typing("torchwise", shape, experiments // 10)
        report(f"pyrefly: Edit to squiggle in a long {shape}", peer, "ms")
        report(f"torchwise: Edit to squiggle in a long {shape}", wait, "ms", pyrefly=peer)
        report(f"torchwise: CPU for an edit in a long {shape}", work, "ms", a_tenth_of_it=little)


def measure_library(_corpus):
    root = unpacked("library", LIBRARY)
    text, firsts = (root / LIBRARY_FILE).read_text(), {}
    for server in ("pyrefly", "torchwise"):
        start = time.perf_counter()
        with _running(server, root) as editor:
            editor.open(root / LIBRARY_FILE, text + _fault(0))
            _await_squiggle(editor, 0)
            firsts[server] = time.perf_counter() - start
            report(f"{server}: Start to first squiggle in transformers", firsts[server], "s", pyrefly=firsts["pyrefly"])
            if server == "torchwise":
                opened = _cpu_at_rest(editor)
                report("torchwise: CPU until it rests there", opened, "s", pyreflys_first=firsts["pyrefly"])
                (new := root / "scratch.py").touch()
                editor.notify("workspace/didChangeWatchedFiles", changes=[{"uri": new.as_uri(), "type": 1}])
                report("torchwise: CPU for an empty new file there", _cpu_at_rest(editor) - opened, "s", opening=opened)
                new.unlink()


def _typing(server, shape, experiments):
    """The median wait for the squiggle of an edit in the last training loop, and the CPU that an edit takes."""
    sources = cells(experiments)
    loop, waits = sources[-3], []
    sources[-3] = f"{loop}    {_fault(0)}"
    with tempfile.TemporaryDirectory() as folder, _running(server, Path(folder)) as editor:
        if shape == "script":
            uri = editor.open(Path(folder, "train.py"), "".join(sources))
        else:
            Path(folder, "train.ipynb").write_text(notebook(*sources))
            book = Notebook(editor, Path(folder, "train.ipynb"), sources)
        _await_squiggle(editor, 0)
        before = _cpu_at_rest(editor)
        for turn in range(1, EDITS + 1):
            start = time.perf_counter()
            if shape == "script":
                editor.replace(uri, _fault(turn - 1), _fault(turn))
            else:
                book.retype(len(sources) - 3, f"{loop}    {_fault(turn)}")
            _await_squiggle(editor, turn)
            waits.append(time.perf_counter() - start)
            after = _cpu_at_rest(editor, quiet=0.2)
    return 1000 * median(waits), 1000 * (after - before) / EDITS


@contextmanager
def _running(server, root):
    (root / "pyrefly.toml").write_text(f'python-interpreter-path = "{sys.executable}"\n')
    command = [tool("pyrefly", "pyrefly"), "lsp"] if server == "pyrefly" else [*COMMAND, "server"]
    with Editor(root, command=command, options={"interpreter": sys.executable}, stderr=subprocess.DEVNULL) as editor:
        yield editor


def _fault(turn):
    """Both servers report it by name."""
    return f"probe = torch.ones(2); probe.to(missing{turn}x); print(probe)\n"


def _await_squiggle(editor, turn):
    editor.wait_for(lambda message: f"missing{turn}x" in str(message.get("params", {}).get("diagnostics")))


def _cpu_at_rest(editor, quiet=1.5):
    """The seconds that the server and its children have used, once that stops growing."""
    process, used = psutil.Process(editor.process.pid), -1.0
    while (now := sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))) > used + 0.015:
        used = now
        time.sleep(quiet)
    return now
