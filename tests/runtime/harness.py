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
        self.device = self.gpu or "stand-in", greeting["torch"]

    def run(self, program, observer="", *, on_device=False, ranks=1):
        """With `on_device`, the device under test is torch's default device."""
        request = {"program": program, "observer": observer, "on_device": on_device, "ranks": ranks}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        outcome = json.loads(self._process.stdout.readline())
        assert "crash" not in outcome, outcome["crash"]
        return outcome

    def run_for(self, section, program, observer=None):
        """A program that does not choose its devices runs on the one under test, unless it is about the CPU."""
        chooses = "CPU" in section.fields or "cuda" in program_of(section).lower()
        ranks = int(section.fields.get("Ranks", 1))
        return self.run(program, observer or section.blocks["observe"], on_device=not chooses, ranks=ranks)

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
    original = program_of(section)
    before = runner.run_for(section, original)
    if "Trap" in section.fields:
        _prove_trap(runner, section, before, fixed, safeties)
        return
    assert fixed != original, "the server offered no such fix"
    after = _worked(runner.run_for(section, fixed))
    _check_device(section, after)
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
    observer = section.blocks["cuda"]
    before, after = (_worked(runner.run_for(section, each, observer)) for each in (program_of(section), fixed))
    assert after["measure"] < before["measure"]


def is_same(first, second):
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-6)
    return first == second


def _prove_trap(runner, section, before, fixed, safeties):
    expected = _expected(runner, section, before)
    naive = runner.run_for(section, program_of(section, "naive"))
    _check_device(section, before, naive)
    assert "error" in naive or not is_same(naive["same"], expected), "the naive edit does no harm"
    verdict = section.fields["Trap"]
    if verdict == "withheld":
        assert not safeties, f"the fix is offered:\n{fixed}"
    elif verdict == "unsafe":
        assert set(safeties) == {"unsafe"}, f"the fixes offered are {safeties}"
    else:
        assert verdict == "rewritten" and safeties, "the server offered no such fix"
        assert is_same(_worked(runner.run_for(section, fixed))["same"], expected), f"it does harm too:\n{fixed}"


def _check_device(section, *outcomes):
    used = any(each["used_device"] for each in outcomes)
    assert used or "CPU" in section.fields, "the proof never uses the device under test"
    assert not (used and "CPU" in section.fields), "the proof uses the device, but says that it is about the CPU"


def _expected(runner, section, before):
    if "reference" in section.blocks:
        before = runner.run_for(section, program_of(section, "reference"))
    return _worked(before)["same"]


def _worked(outcome):
    assert "error" not in outcome, outcome["trace"]
    return outcome
