"""Builds `dist/torchwise-<platform>.vsix`, with the server and its libraries inside. Run `npm ci` first."""

from __future__ import annotations

import argparse
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLIENT = ROOT / "client-vscode"
WHEELS = ROOT / ".tools" / "wheels"

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
LIBCST = "libcst==1.10.0"
#: The last release that has wheels for these platforms.
OLDER_LIBCST = {"darwin-x64": "libcst==1.8.6"}
#: Resolved for Python 3.10. On a newer Python, pip would leave out those that only 3.10 needs, so all are named.
PURE_LIBRARIES = (
    *("attrs==26.1.0", "cattrs==26.2.1", "exceptiongroup==1.3.2", "lsprotocol==2025.0.0", "pygls==2.1.1"),
    *("jedi==0.20.2", "parso==0.8.8", "pathspec==1.1.1", "platformdirs==4.12.4", "tomli==2.5.0"),
    *("bracex==2.6", "wcmatch==10.1", "packaging==26.4", "typing_extensions==4.16.0"),
)
#: VS Code's name for each platform, and the tags of its wheels.
TARGETS = {
    "linux-x64": ("manylinux_2_28_x86_64", "manylinux2014_x86_64"),
    "linux-arm64": ("manylinux_2_28_aarch64", "manylinux2014_aarch64"),
    "darwin-x64": ("macosx_11_0_x86_64",),
    "darwin-arm64": ("macosx_11_0_arm64",),
    "win32-x64": ("win_amd64",),
    "win32-arm64": ("win_arm64",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=[*TARGETS, "all"], default=own_target())
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    _npm("run", "--silent", "build")
    for target in TARGETS if options.target == "all" else [options.target]:
        bundle(target)
        vsix = options.out.resolve() / f"torchwise-{target}.vsix"
        flags = ("--no-dependencies", "--allow-missing-repository", "--skip-license")
        _npm("exec", "--", "vsce", "package", "--target", target, "--out", str(vsix), *flags)
        print(vsix)


def own_target() -> str:
    return f"{sys.platform}-{'arm64' if platform.machine().lower() in ('arm64', 'aarch64') else 'x64'}"


def bundle(target: str) -> None:
    """libcst's native modules carry their Python's version in their names, so all versions share one folder."""
    folder = CLIENT / "bundled"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "server" / "torchwise", folder / "torchwise", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "examples" / "train.py", folder / "example.py")
    wheels = [wheel for library in PURE_LIBRARIES for wheel in _wheels(library, PYTHONS[0], ("any",))]
    libcst = OLDER_LIBCST.get(target, LIBCST)
    for wheel in (*wheels, *(wheel for python in PYTHONS for wheel in _wheels(libcst, python, TARGETS[target]))):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder, [name for name in archive.namelist() if not _is_unused(name)])


def _is_unused(name: str) -> bool:
    return "/tests/" in name or "/django-stubs/" in name or name.startswith("jedi/third_party/typeshed/stubs/")


def _wheels(requirement: str, python: str, tags: tuple[str, ...]) -> list[Path]:
    folder = WHEELS / f"{requirement}-{python}-{tags[0]}"
    if not any(folder.glob("*.whl")):
        choice = ["--only-binary", ":all:", "--python-version", python, *(f"--platform={tag}" for tag in tags)]
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, *choice, "--dest", str(folder), requirement], check=True)
    return sorted(folder.glob("*.whl"))


def _npm(*arguments: str) -> None:
    subprocess.run([shutil.which("npm") or "npm", *arguments], cwd=CLIENT, check=True, stdout=sys.stderr)


if __name__ == "__main__":
    main()
