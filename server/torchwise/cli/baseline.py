"""What a run does with its baselines: it says what they hide, or writes them."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from torchwise.cli.report import shown_path
from torchwise.engine.catalogue import catalogue
from torchwise.engine.fingerprints import Fingerprint
from torchwise.engine.selection import Choice
from torchwise.project.baseline import Baseline, Baselines
from torchwise.project.records import Record
from torchwise.project.settings import SettingsFinder
from torchwise.text.words import counted


class BaselineRun:
    """It reads them at once, so that a broken one stops the run before anything is changed."""

    def __init__(self, options: Namespace, settings: SettingsFinder, overrides: Choice, paths: Sequence[str]) -> None:
        self._settings, self._overrides = settings, overrides
        self._is_update: bool = options.update_baseline
        by_file: dict[str, list[str]] = {options.baseline: []} if options.baseline else {}
        baselines = Baselines(settings, options.baseline)
        for path in paths:
            if file := baselines.file_for(path):
                by_file.setdefault(file, []).append(path)
        self._paths = {Baseline(file).read(to_update=self._is_update): own for file, own in by_file.items()}
        self.has_files = bool(by_file)

    def settle(self, records: Sequence[Record]) -> list[str]:
        """Returns sentences for the summary. After an update, the findings that were written are hidden."""
        if self._is_update:
            return [self._update(baseline, paths, records) for baseline, paths in self._paths.items()]
        hidden = sum(record["is_baselined"] for record in records)
        listed = sum(
            len(baseline.listed(path)) - len(self._unchecked(baseline, path))
            for baseline, paths in self._paths.items()
            for path in paths
        )
        notes = [f"The baseline hides {hidden}."] if hidden else []
        if listed > hidden:
            notes.append(
                f"`--update-baseline` drops {counted(listed - hidden, 'finding')} that the code no longer has."
            )
        return notes

    def _update(self, baseline: Baseline, paths: Sequence[str], records: Sequence[Record]) -> str:
        entries = {path: self._unchecked(baseline, path) for path in paths}
        for record in records:
            if record["filename"] in entries:
                entries[record["filename"]].append(Fingerprint(*record["fingerprint"]))
                record["is_baselined"] = True
        return f"{shown_path(baseline.file)} now lists {counted(baseline.update(entries), 'finding')}."

    def _unchecked(self, baseline: Baseline, path: str) -> list[Fingerprint]:
        """The entries of rules that did not run, of which this run knows nothing."""
        listed = baseline.listed(path)
        ran = self._settings.for_file(path).selection(path, self._overrides).names if listed else ()
        return [each for each in listed if each.rule in catalogue() and each.rule not in ran]
