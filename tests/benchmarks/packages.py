"""Pinned wheels from PyPI, unpacked under `.tools/`. Their code is read, never run."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.support.projects import REPOSITORY

TOOLS = REPOSITORY / ".tools"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def unpacked(name, *requirements):
    """One project that holds the wheels' Python files."""
    folder = TOOLS / "corpus" / name
    if not (folder / ".git").exists():
        with tempfile.TemporaryDirectory() as wheels:
            only_wheels = ["--no-deps", "--only-binary", ":all:", "--ignore-requires-python"]
            subprocess.run([*PIP, "download", "--quiet", *only_wheels, "--dest", wheels, *requirements], check=True)
            for wheel in Path(wheels).iterdir():
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(folder, [each for each in archive.namelist() if each.endswith(".py")])
        (folder / ".git").mkdir()  # marks the project's root
    return folder


def tool(command, *requirements):
    """A program in an environment of its own. With no requirements, the environment stays empty."""
    folder = TOOLS / "environments" / command
    if not (folder / "bin" / command).exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        if requirements:
            subprocess.run([*PIP, "--python", folder / "bin/python", "install", "--quiet", *requirements], check=True)
    return folder / "bin" / command
