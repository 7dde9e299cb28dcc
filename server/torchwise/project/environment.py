"""The Python environment whose packages the user's code imports. It is never chosen by a repository's files."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torchwise.project.settings import SettingsError, parse_version
from torchwise.spec.operations import TABLE_VERSION

_PRINT_PATH = "import json, sys; print(json.dumps(sys.path))"


class Environment:
    def __init__(self, search_path: Sequence[str]) -> None:
        self.search_path = [folder for folder in search_path if os.path.isdir(folder)]

    @cached_property
    def torch_version(self) -> tuple[int, ...]:
        """The installed one, else the newest that our tables know."""
        installed = (each.name for folder in self.search_path for each in Path(folder).glob("torch-[0-9]*.[0-9]*-info"))
        return parse_version(next(installed, TABLE_VERSION).removeprefix("torch-"))

    def locate(self, package: str) -> Path | None:
        candidates = (Path(folder, name) for folder in self.search_path for name in (package, f"{package}.py"))
        return next((path for path in candidates if os.path.exists(path)), None)

    @cached_property
    def signature(self) -> str:
        """Changes when a package is installed, upgraded or removed."""
        return repr([(folder, os.stat(folder).st_mtime_ns) for folder in self.search_path if "-packages" in folder])


def find_environment(python: str | None, *, use_active: bool = True) -> Environment:
    """The given interpreter's, else the active virtual or conda environment, else our own."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if python is None and use_active and active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        python = _interpreter_in(active)
    if python is None:
        return Environment([folder for folder in sys.path if "-packages" in folder])
    command = [_interpreter_in(python) or python, "-I", "-c", _PRINT_PATH]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=20, stdin=subprocess.DEVNULL).stdout
        return Environment([str(folder) for folder in json.loads(output.splitlines()[-1])])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it did not answer like Python 3"
        raise SettingsError(f"Cannot use the interpreter {python}: {cause}") from error


def _interpreter_in(folder: str) -> str | None:
    candidates = (os.path.join(folder, name) for name in ("bin/python", "Scripts/python.exe", "python.exe"))
    return next((path for path in candidates if os.path.isfile(path)), None)
