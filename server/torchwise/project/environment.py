"""The Python environment whose packages the user's code imports. It is never chosen by a repository's files."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from torchwise.project.disk import stamp
from torchwise.project.settings import SettingsError
from torchwise.spec.releases.library_changes import DISTRIBUTIONS

#: Run with `-I`, so that nothing is imported from the working folder. That also hides what `pip install --user` put
#: in place, whose folder is therefore listed where Python would have it, without running its `.pth` files.
_PRINT_PATH = """
import json, os, site, sys
path = list(sys.path)
if sys.base_prefix in site.PREFIXES and not os.environ.get("PYTHONNOUSERSITE"):
    system = site.getsitepackages([sys.base_prefix])
    path.insert(next((i for i, each in enumerate(path) if each in system), len(path)), site.getusersitepackages())
print(json.dumps(path))
"""


class Environment:
    def __init__(self, search_path: Sequence[str]) -> None:
        self.search_path = [folder for folder in search_path if os.path.isdir(folder)]
        #: Changes when a package is installed, upgraded or removed.
        self.signature = self._current_signature()

    @cached_property
    def torch_version(self) -> tuple[int, ...] | None:
        return self._version_of("torch")

    @cached_property
    def library_versions(self) -> Mapping[str, tuple[int, ...]]:
        """Of a library that is installed under several names, the oldest."""
        found = {library: list(filter(None, map(self._version_of, names))) for library, names in DISTRIBUTIONS.items()}
        return {library: min(versions) for library, versions in found.items() if versions}

    def _version_of(self, distribution: str) -> tuple[int, ...] | None:
        stem = distribution.replace("-", "_")
        records = (each for folder in self.search_path for each in Path(folder).glob(f"{stem}-[0-9]*.[0-9]*-info"))
        found = (re.match(rf"{stem}-(\d+)\.(\d+)", each.name) for each in records)
        return next(((int(match[1]), int(match[2])) for match in found if match), None)

    def locate(self, package: str) -> Path | None:
        candidates = (Path(folder, name) for folder in self.search_path for name in (package, f"{package}.py"))
        return next((path for path in candidates if os.path.exists(path)), None)

    def is_stale(self) -> bool:
        return self.signature != self._current_signature()

    def _current_signature(self) -> str:
        return repr([(folder, stamp(folder)) for folder in self.search_path if "-packages" in folder])


def find_environment(python: str | None, *, use_active: bool = True) -> Environment:
    """The given interpreter's, else the active virtual or conda environment, else our own."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if python is None and use_active and active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        python = _interpreter_in(active)
    if python is None and use_active and sys.flags.isolated:
        python = sys.executable  # our own path lacks the user's packages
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
