"""The baseline: a sorted text file, meant for committing, of the findings that a project has put aside."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from torchwise.engine.fingerprints import Fingerprint
from torchwise.project.disk import Stamp, WriteError, read_bytes, replace_file, stamp
from torchwise.project.settings import SettingsFileError, SettingsFinder
from torchwise.text.document import InputError
from torchwise.text.lines import NEWLINE, newline_of

FORMAT = 1

_HEADER = re.compile(r"# torchwise baseline, format (\d{1,9})\s*")
_ENTRY = re.compile(r"([^\t]+)\t([\w-]+)\t([^\t]+)\t([0-9a-f]{12})\s*")
_NOT_PLAIN = re.compile(r"[%\x00-\x1f\x7f\udc80-\udcff]")


class Baseline:
    """Paths in it are relative to its own folder, and spelt alike on every system."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._entries: dict[str, list[Fingerprint]] = {}
        self._raw: bytes | None = None
        self._keys: dict[str, str] = {}

    def listed(self, path: str) -> Sequence[Fingerprint]:
        return self._entries.get(self._key(path), ())

    def read(self, *, to_update: bool = False) -> Baseline:
        """Raises `SettingsFileError`. An update starts from nothing, or from what is left of a damaged file."""
        if not os.path.lexists(self.file):
            if to_update:
                return self
            raise SettingsFileError(
                self.file, "There is no such baseline. `torchwise check --update-baseline` writes it"
            )
        try:
            self._raw = read_bytes(self.file)
        except InputError as error:
            raise SettingsFileError(self.file, str(error)) from error
        header, *lines = NEWLINE.split(self._raw.decode("utf-8-sig", "replace"))
        if not (to_update and not self._raw.strip()):
            self._check_format(header)
        for number, line in enumerate(lines, 2):
            if entry := _ENTRY.fullmatch(line):
                self._entries.setdefault(entry[1], []).append(Fingerprint(entry[2], entry[3], entry[4]))
            elif line.strip() and not to_update:
                cause = f"Line {number} of the baseline is damaged. Restore the file, or run `--update-baseline`"
                raise SettingsFileError(self.file, cause)
        return self

    def update(self, listed: Mapping[str, Iterable[Fingerprint]]) -> int:
        """Replaces the entries of these files, drops those of files that are gone, and says how many are left."""
        self._entries = {key: entries for key, entries in self._entries.items() if self._exists(key)}
        self._entries |= {self._key(path): list(entries) for path, entries in listed.items()}
        lines = sorted("\t".join([key, *each]) for key, entries in self._entries.items() for each in entries)
        newline = newline_of((self._raw or b"").decode("latin-1"))
        content = newline.join([f"# torchwise baseline, format {FORMAT}", *lines, ""]).encode()
        try:
            if self._raw is None:
                Path(self.file).parent.mkdir(parents=True, exist_ok=True)
                Path(self.file).write_bytes(content)
            elif content != self._raw:
                replace_file(self.file, self._raw, content)
        except (OSError, WriteError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise SettingsFileError(self.file, f"The baseline was not written: {cause}") from error
        return len(lines)

    def _check_format(self, header: str) -> None:
        match = _HEADER.fullmatch(header)
        if match is None or int(match[1]) < 1:
            cause = "This is not a torchwise baseline, or its first line is damaged. Restore it, or delete it and "
            raise SettingsFileError(self.file, cause + "run `--update-baseline`")
        if int(match[1]) > FORMAT:
            cause = f"The baseline has format {match[1]}, which is newer than the format {FORMAT} of this torchwise"
            raise SettingsFileError(self.file, f"{cause}. Upgrade torchwise")

    def _key(self, path: str) -> str:
        if path not in self._keys:
            # An editor may reach the project through a link that the command line has resolved.
            relative = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
            with suppress(ValueError):  # it lies on another drive
                relative = os.path.relpath(relative, self._folder)
            spelt = unicodedata.normalize("NFC", relative.replace(os.sep, "/"))
            self._keys[path] = _NOT_PLAIN.sub(lambda each: quote(each[0], errors="surrogateescape"), spelt)
        return self._keys[path]

    def _exists(self, key: str) -> bool:
        name = unquote(key, errors="surrogateescape")
        spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        return any(os.path.lexists(os.path.join(self._folder, each)) for each in spellings)

    @property
    def _folder(self) -> str:
        return os.path.realpath(os.path.dirname(self.file))


class Baselines:
    """Gives each file the baseline of its settings, or the `chosen` one. An empty `chosen` means none.

    A broken one is handled as `settings` handles a broken settings file.
    """

    def __init__(self, settings: SettingsFinder, chosen: str | None = None) -> None:
        self._settings = settings
        self._chosen = chosen
        self._read: dict[str, tuple[Stamp, Baseline]] = {}

    def file_for(self, path: str) -> str | None:
        return self._settings.for_file(path).baseline if self._chosen is None else self._chosen or None

    def listed(self, path: str) -> Sequence[Fingerprint]:
        file = self.file_for(path)
        if file is None:
            return ()
        if file not in self._read:
            self._read[file] = stamp(file), _read(file, self._settings.on_error)
        return self._read[file][1].listed(path)

    def is_stale(self) -> bool:
        return any(stamp(file) != before for file, (before, _) in self._read.items())


def _read(file: str, on_error: Callable[[SettingsFileError], None] | None) -> Baseline:
    try:
        return Baseline(file).read()
    except SettingsFileError as error:
        if on_error is None:
            raise
        on_error(error)
        return Baseline(file)
