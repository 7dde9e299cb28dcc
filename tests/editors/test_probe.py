"""The extension asks each Python whether it can run the bundle."""

import shutil
import subprocess
import sys
from pathlib import Path

import libcst.native
import pytest

from tests.support.projects import REPOSITORY
from tests.support.samples import write_files

PARSER = Path(libcst.native.__file__)


def _for_another_architecture(library):
    """Changes the processor that an ELF, or else a Mach-O, header names."""
    at = 18 if library.startswith(b"\x7fELF") else 4
    return library[:at] + b"\x02" + library[at + 1 :]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (PARSER.name, bytes, None),
        ("native.cpython-27-other.so", bytes, "no parser for this version"),
        # On a Mac, the parsers for Intel and Arm have the same name.
        (PARSER.name, _for_another_architecture, "does not load"),
    ],
    ids=["fits", "version", "architecture"],
)
def test_only_a_python_that_loads_the_parser_is_taken(tmp_path, name, change, words):
    write_files(tmp_path, {f"bundled/libcst/{name}": change(PARSER.read_bytes())})
    launcher = shutil.copy(REPOSITORY / "client-vscode/launch.py", tmp_path)
    done = subprocess.run([sys.executable, "-I", "-S", launcher, "--probe"], capture_output=True, text=True)
    assert (done.returncode, (words or "") in done.stderr) == (int(bool(words)), True), done.stderr
