"""Measures speed and memory beside the peers: `python -m tests.benchmarks.speed [--slow-peers] [PART ...]`."""

import argparse
import ast
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import psutil

from tests.benchmarks import scripts
from tests.benchmarks.figures import report
from tests.benchmarks.packages import tool, unpacked
from tests.support.commands import COMMAND
from tests.support.editor import SOURCE, Editor, source_environment
from tests.support.experiments import cells
from tests.support.projects import REPOSITORY

WHEELS = ("stable-baselines3==2.9.2", "peft==0.21.2", "lightly==1.6.0")
#: Each with its name for torch.
FILES = {"stable_baselines3/common/policies.py": "th", "peft/peft_model.py": "torch"}
EDITS = 40
BARE_PARSE = """
import pathlib, time, libcst
texts = [path.read_text() for path in pathlib.Path().rglob("*.py")]
start = time.perf_counter()
for text in texts: libcst.parse_module(text)
print(time.perf_counter() - start)
"""


def main():
    parts = {"editor": measure_editors, "busy": measure_busy_server, "batch": measure_batch, "scale": measure_scaling}
    parts |= {"scripts": scripts.measure_scripts, "library": scripts.measure_library}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--slow-peers", action="store_true", help="also time TorchFix and torch-preflight")
    options = parser.parse_args()
    corpus = unpacked("speed", *WHEELS)
    compileall.compile_dir(SOURCE, quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHWISE_CACHE_DIR"] = cache
        for name in options.parts or parts:
            parts[name](corpus)
    if options.slow_peers:
        report("TorchFix", _seconds([tool("torchfix", "torchfix"), "--select", "ALL", "."], corpus), "s")
        report("torch-preflight", _seconds([tool("torch-preflight", "torch-preflight"), "check", "."], corpus), "s")


class Typist:
    """Retypes one line of a file's longest method, with a fault that every server reports by name."""

    def __init__(self, editor, corpus, name):
        self.editor, self.alias, self.turn = editor, FILES[name], 0
        text = (corpus / name).read_text()
        methods = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
        last = max(methods, key=lambda node: node.end_lineno - node.lineno).body[-1]
        lines = text.split("\n")
        lines.insert(last.lineno - 1, " " * last.col_offset + self._line())
        self.uri = editor.open(corpus / name, "\n".join(lines))
        self._await_squiggle()

    def edit(self):
        old, self.turn = self._line(), self.turn + 1
        offset = self.editor.texts[self.uri].index(old)
        document, changes = self.editor.edit(self.uri, offset, offset + len(old), self._line())
        start = time.perf_counter()
        self.editor.notify("textDocument/didChange", textDocument=document, contentChanges=changes)
        self._await_squiggle()
        return 1000 * (time.perf_counter() - start)

    def ask(self):
        """The times of a hover and of a code action on the line."""
        editor, document = self.editor, {"uri": self.uri}
        at = editor.position(self.uri, editor.texts[self.uri].index(f".to(missing{self.turn}x") + 1)
        requests = {
            "hover": {"position": at},
            "codeAction": {"range": {"start": at, "end": at}, "context": {"diagnostics": []}},
        }
        for method, params in requests.items():
            start = time.perf_counter()
            assert editor.request(f"textDocument/{method}", textDocument=document, **params)
            yield 1000 * (time.perf_counter() - start)

    def _line(self):
        return f"probe = {self.alias}.ones(2); probe.to(missing{self.turn}x); print(probe)"

    def _await_squiggle(self):
        self.editor.wait_for(
            lambda message: f"missing{self.turn}x" in str(message.get("params", {}).get("diagnostics"))
        )


def measure_editors(corpus):
    """As in a user's editor, all three servers see an environment with torch."""
    figures, environment = {}, source_environment() | {"VIRTUAL_ENV": sys.prefix}
    (corpus / "pyrefly.toml").write_text(f'python-interpreter-path = "{sys.executable}"\n')
    peers = {"pyrefly": [tool("pyrefly", "pyrefly"), "lsp"], "ty": [tool("ty", "ty"), "server"]}
    for server, command in {**peers, "torchwise": [*COMMAND, "server"]}.items():
        starts = []
        for _ in range(5):
            start = time.perf_counter()
            with Editor(corpus, command=command, env=environment, stderr=subprocess.DEVNULL) as editor:
                Typist(editor, corpus, next(iter(FILES)))
                starts.append(time.perf_counter() - start)
        own = figures[server] = {("Process start to first squiggle", "s"): median(starts)}
        with Editor(corpus, command=command, env=environment, stderr=subprocess.DEVNULL) as editor:
            for name in FILES:
                typist = Typist(editor, corpus, name)
                own[f"Edit to squiggle in {Path(name).name}, median", "ms"] = median(
                    _paced(typist.edit) for _ in range(EDITS)
                )
            own["Memory", "MB"] = _megabytes(editor)
            for (what, unit), value in own.items():
                report(
                    f"{server}: {what}",
                    value,
                    unit,
                    **{peer: figures[peer][what, unit] for peer in peers if server not in peers},
                )
            for total in (1000, 2000) if server == "torchwise" else ():
                for _ in range(1000):
                    typist.edit()
                report(f"torchwise: Memory after {total} more edits", _megabytes(editor), "MB")


def measure_busy_server(corpus):
    for state in ("idle", "workspace check", "jedi"):
        interpreter = sys.executable if state == "jedi" else str(tool("python"))
        with Editor(corpus, options={"interpreter": interpreter}) as editor:
            typist = Typist(editor, corpus, next(iter(FILES)))
            if state == "jedi":
                editor.open("untitled:busy", "import functorch\nx = functorch.vmap()\nx.to('cuda')\nprint(x)")
            elif state == "workspace check":
                editor.request("workspace/executeCommand", command="torchwise.runWorkspaceCheck")
            turns = [(_paced(typist.edit), *typist.ask()) for _ in range(EDITS)]
            assert bool(psutil.Process(editor.process.pid).children()) == (state != "idle")
            edit = median(turn[0] for turn in turns)
            for column, what in enumerate(("Hover", "Code action"), 1):
                slow = quantiles([turn[column] for turn in turns], n=20)[-1]
                report(f"torchwise: {what}, 95th percentile, {state}", slow, "ms", edit_to_squiggle=edit)


def measure_batch(corpus):
    parse = min(float(subprocess.check_output([sys.executable, "-c", BARE_PARSE], cwd=corpus)) for _ in range(2))
    report("libcst.parse_module alone", parse, "s")
    (corpus / "pyrefly.toml").write_text(f'python-interpreter-path = "{tool("python")}"\n')
    report("pyrefly check, one thread", _seconds([tool("pyrefly", "pyrefly"), "check", "-j", "1"], corpus), "s")
    check, cold = [*COMMAND, "check", "--python", tool("python")], ["--jobs", "1", "--no-cache"]
    report("torchwise: Cold check, one core", _seconds([*check, *cold], corpus), "s", bare_parse=parse)
    with_torch = _seconds([*check, *cold, "--python", sys.executable], corpus)
    report("torchwise: Cold check, one core, torch installed", with_torch, "s", bare_parse=parse)
    report("torchwise: Cold check, all cores", _seconds(check, corpus), "s", bare_parse=parse)
    report("torchwise: Check with nothing changed", _seconds(check, corpus), "s", bare_parse=parse)


def measure_scaling(corpus):
    """Start-up is subtracted, since it would flatter the ratio."""
    example = (REPOSITORY / "examples/train.py").read_text()
    check = [*COMMAND, "check", "--python", tool("python"), "--jobs", "1", "--no-cache"]
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        start_up = min(_seconds(check, home) for _ in range(3))
        for shape in ("one file", "a project"):
            times = []
            for copies in (1, 10):
                folder = home / f"{shape}{copies}"
                (folder / ".git").mkdir(parents=True)
                if shape == "one file":
                    (folder / "all.py").write_text("".join(_renamed(example, number) for number in range(40 * copies)))
                for number in range(copies if shape == "a project" else 0):
                    shutil.copytree(corpus / "stable_baselines3", folder / f"copy{number}/stable_baselines3")
                times.append(_seconds(check, folder) - start_up)
            report(f"torchwise: Ten times the input, as {shape}", times[1], "s", the_input_once=times[0])
        for shape, (write, size) in {"a long script": (_script, 7), "a call tree": (_call_tree, 30)}.items():
            times = []
            for copies in (1, 10):
                (folder := home / f"{shape}{copies}").mkdir()
                (folder / "all.py").write_text(write(size * copies))
                times.append(_seconds(check, folder) - start_up)
            report(f"torchwise: Ten times the input, as {shape}", times[1], "s", the_input_once=times[0])


def _script(experiments):
    return "".join(cells(experiments))


def _call_tree(depth):
    """Each function calls the next twice."""
    links = "".join(f"def f{i}(x):\n    return f{i + 1}(x) + f{i + 1}(x.cuda())\n" for i in range(depth))
    return f"import torch\n{links}def f{depth}(x):\n    return x\nf0(torch.ones(2))\n"


def _renamed(program, number):
    for name in ("Classifier", "train_epoch", "evaluate", "main("):
        program = program.replace(name, f"v{number}_{name}")
    return program


def _paced(edit):
    time.sleep(0.05)  # a quick typist's pause
    return edit()


def _megabytes(editor):
    return psutil.Process(editor.process.pid).memory_info().rss / 1e6


def _seconds(command, folder):
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=source_environment(), capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
