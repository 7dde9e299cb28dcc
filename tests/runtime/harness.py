"""Proves a fix: asks the running server for it, and runs the program before and after."""

import json
import math
import re
import subprocess
import sys
from itertools import count

from tests.support.projects import REPOSITORY

_MAX_FIXES = 10
_documents = count()


class Runner:
    """Runs programs on CUDA if there is one, else on the stand-in."""

    def __init__(self):
        command = [sys.executable, "-m", "tests.runtime.worker"]
        self._process = subprocess.Popen(
            command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        greeting = json.loads(self._process.stdout.readline())
        self.gpu = greeting["gpu"]
        self.description = f"{self.gpu or 'the stand-in device'}, torch {greeting['torch']}"

    def run(self, program, observer=""):
        print(json.dumps({"program": program, "observer": observer}), file=self._process.stdin, flush=True)
        outcome = json.loads(self._process.stdout.readline())
        assert "crash" not in outcome, outcome["crash"]
        return outcome

    def close(self):
        self._process.communicate()


def program_of(section, block="main.py"):
    return section.head.blocks.get("prelude", "") + section.blocks[block]


def fix_with_server(editor, folder, section):
    """The program after every fix of the section's rule and kind, and the safety of each."""
    home = folder / f"proof{next(_documents)}"
    home.mkdir()
    version = f'torch-version = "{section.fields["Torch"]}"' if "Torch" in section.fields else ""
    (home / "torchwise.toml").write_text(f'select = ["{section.file.stem}"]\n{version}')
    uri = editor.open(home / "program.py", program_of(section))
    safeties = []
    for _ in range(_MAX_FIXES):
        offered = [each for each in editor.actions(uri) if each.get("data", {}).get("fix") == section.fields["Fix"]]
        if not offered:
            break
        safeties.append(offered[0]["data"]["safety"])
        editor.apply(offered[0])
    editor.close(uri)
    return editor.texts[uri], safeties


def prove(runner, section, fixed, safeties):
    original, observer = program_of(section), section.blocks["observe"]
    before = runner.run(original, observer)
    if "Trap" in section.fields:
        _prove_trap(runner, section, before, fixed, safeties)
        return
    assert fixed != original, "the server offered no such fix"
    after = _worked(runner.run(fixed, observer))
    if "Raises" in section.fields:
        kind, _, pattern = section.fields["Raises"].partition(": ")
        error = before.get("error", "no error")
        assert error.startswith(kind) and re.search(pattern, error), f"the fault is not observed before: {error}"
        assert "reference" in section.blocks, "a program that raises needs a reference"
    elif "Respelling" not in section.fields:
        assert _worked(before).get("fault") is True, "the fault is not observed before the fix"
        assert after["fault"] is False, "the fault is still there after the fix"
    assert is_same(after["same"], _expected(runner, section, before)), f"the fix changes what it should not:\n{fixed}"


def prove_on_cuda(runner, section, fixed):
    before, after = (_worked(runner.run(each, section.blocks["cuda"])) for each in (program_of(section), fixed))
    assert (before["fault"], after["fault"]) == (True, False)


def is_same(first, second):
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6)
    return first == second


def _prove_trap(runner, section, before, fixed, safeties):
    observer, expected = section.blocks["observe"], _expected(runner, section, before)
    naive = runner.run(program_of(section, "naive"), observer)
    assert "error" in naive or not is_same(naive["same"], expected), "the naive edit does no harm"
    verdict = section.fields["Trap"]
    if verdict == "withheld":
        assert not safeties, f"the fix is offered:\n{fixed}"
    elif verdict == "unsafe":
        assert set(safeties) == {"unsafe"}, f"the fixes offered are {safeties}"
    else:
        assert verdict == "rewritten" and safeties, "the server offered no such fix"
        assert is_same(_worked(runner.run(fixed, observer))["same"], expected), f"the fix does harm too:\n{fixed}"


def _expected(runner, section, before):
    if "reference" in section.blocks:
        before = runner.run(program_of(section, "reference"), section.blocks["observe"])
    return _worked(before)["same"]


def _worked(outcome):
    assert "error" not in outcome, outcome["trace"]
    return outcome
