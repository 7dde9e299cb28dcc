"""Reads `[tool.torchwise]` in `pyproject.toml`, or `torchwise.toml`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from torchwise.engine.catalogue import UnknownNameError, entry_named
from torchwise.engine.diagnostics import Severity
from torchwise.engine.selection import Choice, Selection, expand, select
from torchwise.project.disk import Stamp, stamp
from torchwise.project.schema import FAILING_LEVELS, SETTINGS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG_NAMES = ("torchwise.toml", "pyproject.toml")


class SettingsError(Exception):
    """The message names the cause."""


class SettingsFileError(SettingsError):
    def __init__(self, file: str | Path, cause: str) -> None:
        super().__init__(file, cause)
        self.file, self.cause = str(file), cause

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


@dataclass(frozen=True, eq=False)
class Settings:
    #: Patterns are relative to this folder.
    folder: str = ""
    choice: Choice = field(default_factory=Choice)
    per_file_ignores: Sequence[tuple[GitIgnoreSpec, Sequence[str]]] = ()
    exclude: GitIgnoreSpec | None = None
    severity: Mapping[str, Severity] = field(default_factory=dict)
    unsafe_fixes: bool = False
    torch_version: tuple[int, ...] | None = None
    fail_on: str = "warning"
    #: An absolute path.
    baseline: str | None = None

    def selection(self, path: str, overrides: Choice) -> Selection:
        ignored = [name for spec, names in self.per_file_ignores if self._matches(spec, path) for name in names]
        return select([self.choice, overrides, Choice(ignore=ignored)], self.severity)

    def excludes(self, path: str) -> bool:
        """The path of a folder ends in a separator."""
        return self.exclude is not None and self._matches(self.exclude, path)

    def _matches(self, spec: GitIgnoreSpec, path: str) -> bool:
        return spec.match_file(path.removeprefix(os.path.join(self.folder, "")))


class SettingsFinder:
    """Gives each folder the settings of the nearest folder that has any, or `fixed` ones.

    A broken file raises `SettingsError`, unless `on_error` is there to take it. Then the defaults apply.
    """

    def __init__(
        self, fixed: Settings | None = None, on_error: Callable[[SettingsFileError], None] | None = None
    ) -> None:
        self._fixed = fixed
        self.on_error = on_error
        self._found: dict[str, Settings] = {}
        self._stamps: dict[Path, Stamp] = {}

    def for_file(self, path: str) -> Settings:
        return self.for_folder(os.path.dirname(path))

    def for_folder(self, folder: str) -> Settings:
        if self._fixed:
            return self._fixed
        if folder not in self._found:
            parent = os.path.dirname(folder)
            own = next(filter(None, (self._read(Path(folder, name)) for name in CONFIG_NAMES)), None)
            self._found[folder] = own or (self.for_folder(parent) if parent != folder else Settings())
        return self._found[folder]

    def is_stale(self, path: str) -> bool:
        """A settings file above `path` has been created, changed or deleted since it was looked for."""
        files = (folder / name for folder in Path(path).parents for name in CONFIG_NAMES)
        return any(file in self._stamps and self._stamps[file] != stamp(file) for file in files)

    def _read(self, file: Path) -> Settings | None:
        self._stamps[file] = stamp(file)
        try:
            return read_settings(file) if os.path.isfile(file) else None
        except SettingsFileError as error:
            if self.on_error is None:
                raise
            self.on_error(error)
            return Settings()


def read_settings(file: Path) -> Settings | None:
    """None for a `pyproject.toml` that does not concern us."""
    try:
        text = file.read_bytes().decode("utf-8-sig")
        if file.name == "pyproject.toml" and "torchwise" not in text:
            return None
        table = tomllib.loads(text)
        if file.name == "pyproject.toml" or "tool" in table:
            table = _typed(table.get("tool", {}), dict, "tool", "a table").get("torchwise")
        return None if table is None else parse_settings(table, str(file.absolute().parent))
    except OSError as error:
        raise SettingsFileError(file, error.strerror or str(error)) from error
    except (ValueError, UnknownNameError, RecursionError) as error:
        raise SettingsFileError(file, str(error)) from error


def parse_settings(table: object, folder: str) -> Settings:
    values = _typed(table, dict, "torchwise", "a table")
    for key in values:
        if key not in SETTINGS:
            raise UnknownNameError("setting", key, SETTINGS)
    per_file = _typed(values.get("per-file-ignores", {}), dict, "per-file-ignores", "a table")
    levels = _typed(values.get("severity", {}), dict, "severity", "a table")
    version = values.get("torch-version")
    return Settings(
        folder,
        Choice(
            _selectors(values["select"], "select") if "select" in values else None,
            _selectors(values.get("extend-select", []), "extend-select"),
            _selectors(values.get("ignore", []), "ignore"),
        ),
        [(_patterns([pattern]), _selectors(names, "per-file-ignores")) for pattern, names in per_file.items()],
        _patterns(_strings(values.get("exclude", []), "exclude")),
        {entry_named(name).name: _level(level) for name, level in levels.items()},
        _typed(values.get("unsafe-fixes", False), bool, "unsafe-fixes", "true or false"),
        None if version is None else parse_version(_typed(version, str, "torch-version", 'a string such as "2.6"')),
        _one_of(values.get("fail-on", "warning"), "level", FAILING_LEVELS),
        _path(values["baseline"], "baseline", folder) if "baseline" in values else None,
    )


def parse_version(text: str) -> tuple[int, ...]:
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        raise ValueError(f'`torch-version` must look like "2.6", not "{text}"')
    return int(match[1]), int(match[2])


def _typed(value: Any, expected: type, key: str, description: str) -> Any:
    if not isinstance(value, expected):
        raise ValueError(f"`{key}` must be {description}")
    return value


def _strings(value: object, key: str) -> list[str]:
    return [_typed(item, str, key, "a list of strings") for item in _typed(value, list, key, "a list of strings")]


def _selectors(value: object, key: str) -> list[str]:
    return [selector for selector in _strings(value, key) if expand(selector)]


def _patterns(lines: Sequence[str]) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines([line[1:] if line.startswith("./") else line for line in lines])


def _level(name: object) -> Severity:
    return Severity(_one_of(name, "severity", [level.value for level in Severity]))


def _one_of(name: object, what: str, known: Sequence[str]) -> str:
    if name not in known:
        raise UnknownNameError(what, str(name), known)
    return str(name)


def _path(value: object, key: str, folder: str) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"`{key}` must be the path of a file")
    return os.path.normpath(os.path.join(folder, value))
