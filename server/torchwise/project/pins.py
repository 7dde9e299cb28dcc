"""The versions of torch and of libraries that a project's requirements, lock and environment files allow."""

from __future__ import annotations

import codecs
import configparser
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from torchwise.project.disk import read_bytes
from torchwise.spec.releases.api_change import NEWEST_TORCH, LibraryVersions, TorchVersions
from torchwise.spec.releases.library_changes import DISTRIBUTIONS, NEWEST
from torchwise.text.document import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: Empty where a file says nothing.
_Allowed = set[Version]

#: No earlier major release of a library has had more minor ones.
_MOST_MINORS = 60


class _Package(NamedTuple):
    #: Its distributions.
    names: tuple[str, ...]
    conda_names: str
    #: The last minor release of each major one.
    last_minors: tuple[tuple[int, int], ...]

    def is_in(self, text: str) -> bool:
        return any(name in _normal(text) for name in self.names)


_MALFORMED = (InputError, ValueError, TypeError, AttributeError, LookupError, RecursionError, configparser.Error)
#: UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-[rc]|--requirement|--constraint)[\s=]*['\"]?([^'\"]+)")
_WHEEL = re.compile(r"(?:^|[/\\])torch-(\d+\.\d+)[^/\\]*\.whl")
_CLAUSE = re.compile(r"([<>=!~^]*)\s*(\d[\w.*+]*)")


class Pins:
    def __init__(self) -> None:
        self._found: dict[tuple[str, str], TorchVersions | None] = {}

    def for_folder(self, folder: str, package: str = "torch") -> TorchVersions | None:
        """From the nearest folder that pins the package, up to the top of the repository."""
        if (folder, package) not in self._found:
            parent = os.path.dirname(folder)
            is_top = parent == folder or os.path.exists(os.path.join(folder, ".git"))
            own = _pinned_in(Path(folder), _package(package))
            self._found[folder, package] = own or (None if is_top else self.for_folder(parent, package))
        return self._found[folder, package]

    def library_versions(self, folder: str, installed: Mapping[str, tuple[int, ...]]) -> LibraryVersions:
        """The installed ones, unless the pins rule them out: the environment is then another project's."""
        found = []
        for library in DISTRIBUTIONS:
            version, pinned = installed.get(library), self.for_folder(folder, library)
            if pinned and not (
                version and pinned.oldest <= version and (version <= pinned.newest or pinned.newest >= NEWEST[library])
            ):
                version = pinned.oldest
            found += [(library, version)] if version else []
        return tuple(found)

    def is_stale(self) -> bool:
        """The files on the disk now give another answer than one that was given."""
        fresh = Pins()
        return any(fresh.for_folder(*question) != found for question, found in self._found.items())


def _package(name: str) -> _Package:
    if name == "torch":
        return _Package(("torch",), "pytorch(?:-[cg]pu)?", ((0, 4), (1, 13), NEWEST_TORCH))
    earlier = ((major, _MOST_MINORS) for major in range(NEWEST[name][0]))
    return _Package(tuple(DISTRIBUTIONS[name]), "|".join(DISTRIBUTIONS[name]), (*earlier, NEWEST[name]))


@lru_cache(maxsize=8)
def _releases(package: _Package) -> list[Version]:
    minors = ((major, minor) for major, last in package.last_minors for minor in range(last + 1))
    return [Version(f"{major}.{minor}.{patch}") for major, minor in minors for patch in range(3)]


def _normal(name: str) -> str:
    return name.lower().replace("_", "-")


def _pinned_in(folder: Path, package: _Package) -> TorchVersions | None:
    """A lock file says what is installed. Without one, the user may have installed from any of the other files."""
    names = _names_in(folder)
    if "requirements" in names:
        names += [f"requirements/{name}" for name in _names_in(folder / "requirements")]
    for readers in (_LOCKS, _DECLARATIONS):
        allowed: _Allowed = set()
        for pattern, reader in readers.items():
            for name in (each for each in names if fnmatchcase(each.lower(), pattern)):
                with suppress(*_MALFORMED):
                    allowed |= reader(folder / name, package)
        if allowed:
            oldest, newest = min(allowed), max(allowed)
            return TorchVersions((oldest.major, oldest.minor), (newest.major, newest.minor))
    return None


def _requirements_file(file: Path, package: _Package) -> _Allowed:
    return _installed_together(_expanded(_text(file).replace("\\\n", "").split("\n"), file, set()), package)


def _expanded(lines: Iterable[str], file: Path, seen: set[str]) -> Iterator[str]:
    """The lines without comments, and with those of the files that they include."""
    for line in (_COMMENT.sub("", each).strip() for each in lines):
        if not (include := _INCLUDE.match(line)):
            yield line
            continue
        with suppress(*_MALFORMED):
            other = file.parent / include[1]
            if (real := os.path.realpath(other)) not in seen:
                seen.add(real)
                yield from _expanded(_text(other).replace("\\\n", "").split("\n"), other, seen)


def _pyproject(file: Path, package: _Package) -> _Allowed:
    table = _toml(file, package)
    project, poetry = table.get("project", {}), table.get("tool", {}).get("poetry", {})
    options = [*project.get("optional-dependencies", {}).values(), *table.get("dependency-groups", {}).values()]
    groups = [group.get("dependencies", {}) for group in poetry.get("group", {}).values()]
    return _with_options(project.get("dependencies", []), options, package) | _in_tables(
        [poetry.get("dependencies", {}), poetry.get("dev-dependencies", {}), *groups], package
    )


def _setup_cfg(file: Path, package: _Package) -> _Allowed:
    config = configparser.ConfigParser(interpolation=None, inline_comment_prefixes="#")
    config.read_string(_text(file))
    extras = config["options.extras_require"].values() if "options.extras_require" in config else ()
    required = config.get("options", "install_requires", fallback="")
    return _with_options(required.split("\n"), [each.split("\n") for each in extras], package)


def _conda_environment(file: Path, package: _Package) -> _Allowed:
    """Reads every list item, which spares a YAML parser. pip runs last, so its section wins."""
    lines = [_COMMENT.sub("", line).strip() for line in _text(file).split("\n")]
    listed = [item for line in lines if (flow := re.search(r":\s*\[(.*)\]$", line)) for item in _flow_items(flow[1])]
    listed += [line[2:] for line in lines if line.startswith("- ")]
    items = [re.sub(r"^(['\"])(.*)\1$", r"\2", item.strip()) for item in listed]
    pattern = rf"(?:\S+::)?(?:{package.conda_names})(?![\w-])\s*(.*)"
    constraints = [match[1] for item in items if (match := re.match(pattern, item))]
    # In `1.12.1=py3.9_cuda11.3` and `1.12.1 py3.9_cuda11.3`, the last part names a build.
    versions = (re.sub(r"(?<=[\d*])(=|\s+(?=[\w*])).*", "", each) for each in constraints)
    from_pip = _installed_together(_expanded(items, file, set()), package)
    return from_pip or _union(_constrained(each, package) for each in versions)


def _flow_items(text: str) -> list[str]:
    return re.findall(r"\s*(\"[^\"]*\"|'[^']*'|[^,]+)", text)


def _toml_lock(file: Path, package: _Package) -> _Allowed:
    table = _toml(file, package)
    packages = [*table.get("package", ()), *table.get("packages", ())]
    return {Version(each["version"]) for each in packages if each.get("name") in package.names}


def _installed_together(lines: Iterable[object], package: _Package) -> _Allowed:
    """Lines with markers are alternatives. They are not evaluated, since the code may run on another machine."""
    found = [each for line in lines if isinstance(line, str) and (each := _requirement(line, package))]
    always = ",".join(str(each.specifier) for each in found if not each.marker)
    alternatives = [f"{always},{each.specifier}" for each in found if each.marker] or [always]
    return _union(_matching(each, package) for each in alternatives)


def _with_options(required: Iterable[object], options: Iterable[Iterable[object]], package: _Package) -> _Allowed:
    """An extra or a group can only narrow what is always required."""
    return _installed_together(required, package) or _union(_installed_together(each, package) for each in options)


def _requirement(line: str, package: _Package) -> Requirement | None:
    if not package.is_in(line):
        return None
    if wheel := _WHEEL.search(line):
        line = f"torch=={wheel[1]}.* {''.join(line.partition(';')[1:])}"
    try:
        requirement = Requirement(re.split(r"\s--?[a-z]", line)[0].strip())  # options such as `--hash` follow
    except InvalidRequirement:
        return None
    return requirement if _normal(requirement.name) in package.names else None


def _in_tables(tables: Iterable[Mapping[str, Any]], package: _Package) -> _Allowed:
    """Poetry and Pipenv give a package a constraint, a table that holds one, or a list of such tables."""
    values = [value for table in tables for name, value in table.items() if _normal(name) in package.names]
    entries = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
    texts = [each if isinstance(each, str) else each.get("version") or each.get("url", "") for each in entries]
    return _union(_constrained(wheel[1] if (wheel := _WHEEL.search(text)) else text, package) for text in texts)


def _constrained(text: str, package: _Package) -> _Allowed:
    """Reads the dialects of Poetry and conda: `^1.12`, `~1.12`, `=1.12`, `1.12.*`, and alternatives after `|`."""
    options = text.split("|") if "/" not in text else []
    standard = (",".join(_standard(*each) for each in _CLAUSE.findall(option)) for option in options)
    return _union(_matching(each, package) for each in standard)


def _standard(operator: str, version: str) -> str:
    version = version.partition("+")[0]
    stem = version.rstrip(".*")
    if operator in ("^", "~"):
        kept = 1 if operator == "^" and not stem.startswith("0.") else 2
        return f">={stem},=={'.'.join(stem.split('.')[:kept])}.*"
    if operator in ("", "="):
        return f"=={stem}.*" if re.fullmatch(r"[\d.]+", stem) else f"=={stem}"
    return operator + (version if operator in ("==", "!=") else stem)


def _matching(text: str, package: _Package) -> _Allowed:
    specifiers = SpecifierSet(text)
    candidates = set(_releases(package)) if specifiers else set()
    for specifier in specifiers:  # it may name a local build, or a release that is newer than our tables
        with suppress(InvalidVersion):
            named = Version(specifier.version.removesuffix(".*"))
            candidates |= {named, Version(f"{named.major}.{named.minor}.{named.micro + 1}")}
    return {each for each in candidates if specifiers.contains(each, prereleases=True)}


def _union(parts: Iterable[_Allowed]) -> _Allowed:
    return set[Version]().union(*parts)


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def _text(file: Path) -> str:
    content = read_bytes(str(file))
    encoding = next((name for marks, name in _ENCODINGS if content.startswith(marks)), "utf-8-sig")
    return "\n".join(content.decode(encoding, "replace").splitlines())


def _toml(file: Path, package: _Package) -> dict[str, Any]:
    text = _text(file)
    return _parsed_toml(text) if package.is_in(text) else {}


@lru_cache(maxsize=8)
def _parsed_toml(text: str) -> dict[str, Any]:
    """Remembered, since a lock file is long and is looked at again on every save."""
    return tomllib.loads(text)


_LOCKS: dict[str, Callable[[Path, _Package], _Allowed]] = {
    **dict.fromkeys(("uv.lock", "poetry.lock", "pdm.lock", "pylock*.toml"), _toml_lock),
    "pipfile.lock": lambda file, package: _in_tables(json.loads(_text(file)).values(), package),
}
_DECLARATIONS: dict[str, Callable[[Path, _Package], _Allowed]] = {
    **dict.fromkeys(("*requirements*.txt", "constraints*.txt"), _requirements_file),
    **dict.fromkeys(("env*.yml", "env*.yaml", "conda*.yml", "conda*.yaml"), _conda_environment),
    "pyproject.toml": _pyproject,
    "setup.cfg": _setup_cfg,
    "pipfile": lambda file, package: _in_tables(
        [_toml(file, package).get(name, {}) for name in ("packages", "dev-packages")], package
    ),
}
