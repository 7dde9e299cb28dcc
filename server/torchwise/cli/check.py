"""`torchwise check`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from torchwise.cli import report
from torchwise.cli.baseline import BaselineRun
from torchwise.cli.terminal import with_progress
from torchwise.engine.selection import Choice, select
from torchwise.project.batch import Setup, Task, run_batch
from torchwise.project.discovery import walk
from torchwise.project.disk import WriteError, identity, read_bytes, replace_file
from torchwise.project.environment import find_environment
from torchwise.project.records import Record
from torchwise.project.results import Kept, ResultCache
from torchwise.project.schema import FAILING_LEVELS
from torchwise.project.settings import Settings, SettingsFinder, read_settings
from torchwise.project.tasks import FileResult, Rewrite, add_ignores, check_file, fix_file
from torchwise.project.workspace import Workspace
from torchwise.text.document import InputError

#: A fix in one file can reveal a finding in another.
_FIX_ROUNDS = 3


class UsageError(Exception):
    pass


def check(options: Namespace) -> int:
    if options.fix and options.add_ignore:
        raise UsageError("Use either --fix or --add-ignore")
    if options.update_baseline and (options.diff or options.add_ignore):
        raise UsageError("--update-baseline cannot be used with --diff or --add-ignore")
    run = _Run(options)
    if options.diff:
        rewrites = run.rewrites()
        report.print_diffs(rewrites)
        return run.exit_code(has_findings=bool(rewrites))
    changes = run.rewrite_files() if options.fix or options.add_ignore else 0
    found = run.findings()
    notes = run.baseline.settle(found) if not run.failures else []
    records = [record for record in found if not record["is_baselined"]]
    # With text from stdin, the rewritten text takes stdout.
    is_filter = run.stdin is not None and (options.fix or options.add_ignore)
    if is_filter and run.stdin is not None:
        sys.stdout.buffer.write(run.stdin)
    failing = [record for record in records if run.fails_on(record)]
    report.print_findings(records, failing, options, sys.stderr if is_filter else sys.stdout, run.content)
    if options.statistics:
        report.print_limits(run.limits)
    report.print_summary(records, options, len(run.paths), changes, notes)
    return run.exit_code(has_findings=bool(failing))


class _Run:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        overrides = Choice(options.select, options.extend_select or (), options.ignore or ())
        select([overrides])
        baseline = "" if options.update_baseline else options.baseline
        self.setup = Setup(find_environment(options.python), overrides, _fixed_settings(options), baseline=baseline)
        self.failures: list[str] = []
        self.limits: dict[str, Sequence[str]] = {}
        self.stdin: bytes | None = None
        self.settings = settings = SettingsFinder(self.setup.fixed_settings)
        if "-" in options.paths or (options.stdin_filename and not options.paths):
            if len(options.paths) > 1:
                raise UsageError('"-" cannot be checked together with other paths')
            self.stdin = sys.stdin.buffer.read()
            self.paths = [os.path.abspath(options.stdin_filename or "stdin.py")]
        else:
            self.paths = sorted(set(_expand(options.paths or ["."], settings, force=options.force_exclude)))
        for path in self.paths:
            settings.for_file(path)  # a broken config stops the run before anything is changed
        self.baseline = BaselineRun(options, settings, overrides, self.paths)
        if options.update_baseline and not self.baseline.has_files:
            raise UsageError("--update-baseline needs --baseline FILE, or the `baseline` setting")

    def findings(self) -> list[Record]:
        workspace = self.setup.workspace()
        cache = None if self.options.no_cache or self.stdin is not None else ResultCache(workspace)
        found = {path: cache.get(path) if cache else None for path in self.paths}
        for result in self._each(workspace, check_file, [path for path in self.paths if found[path] is None]):
            found[result.path] = kept = Kept(result.records, result.limits)
            if cache and result.reads:
                cache.put(result.path, kept, result.reads)
        if cache:
            cache.save()
        self.limits = {path: kept.limits for path, kept in found.items() if kept and kept.limits}
        return [record for kept in found.values() if kept for record in kept.records]

    def rewrites(self, paths: Sequence[str] | None = None) -> list[Rewrite]:
        task: Task = (
            add_ignores if self.options.add_ignore else partial(fix_file, allow_unsafe=self.options.unsafe_fixes)
        )
        results = self._each(self.setup.workspace(), task, self.paths if paths is None else paths)
        return sorted((each.rewrite for each in results if each.rewrite), key=lambda rewrite: rewrite.after.path)

    def rewrite_files(self) -> int:
        # Two names of one file are rewritten once.
        paths = list({identity(path): path for path in reversed(self.paths)}.values())[::-1]
        changes = 0
        for _ in range(_FIX_ROUNDS if self.options.fix and len(paths) > 1 else 1):
            rewrites = self.rewrites(paths)
            refused = {rewrite.after.path for rewrite in rewrites if not self._write(rewrite)}
            changes += sum(rewrite.changes for rewrite in rewrites if rewrite.after.path not in refused)
            if len(refused) == len(rewrites):
                break
            paths = [path for path in paths if path not in refused]
        return changes

    def fails_on(self, record: Record) -> bool:
        lowest = self.options.fail_on or self.settings.for_file(record["filename"]).fail_on
        return FAILING_LEVELS.index(record["severity"]) <= FAILING_LEVELS.index(lowest)

    def content(self, path: str) -> bytes:
        """Empty if it cannot be read."""
        if self.stdin is not None and os.path.abspath(path) in self.paths:
            return self.stdin
        try:
            return read_bytes(path)
        except InputError:
            return b""

    def exit_code(self, *, has_findings: bool) -> int:
        for failure in self.failures:
            print(f"torchwise: {failure}", file=sys.stderr)
        return 2 if self.failures else int(has_findings and not self.options.exit_zero)

    def _write(self, rewrite: Rewrite) -> bool:
        path = rewrite.after.path
        try:
            content = rewrite.before.encode(rewrite.after)
            if self.stdin is None:
                replace_file(path, rewrite.before.raw, content)
            else:
                self.stdin = content
        except (WriteError, UnicodeError) as error:
            self.failures.append(f"{report.shown_path(path)} was not changed: {error}")
            return False
        return True

    def _each(self, workspace: Workspace, task: Task, paths: Sequence[str]) -> Iterator[FileResult]:
        task = task if self.stdin is None else partial(task, raw=self.stdin)  # type: ignore[call-arg]
        jobs = self.options.jobs or os.cpu_count() or 1
        with closing(workspace.installed), closing(run_batch(self.setup, workspace, task, paths, jobs)) as results:
            for result in with_progress(results, len(paths)):
                self.failures += result.failures
                yield result


def _fixed_settings(options: Namespace) -> Settings | None:
    if options.config is None:
        return Settings() if options.isolated else None
    settings = read_settings(Path(options.config))
    if settings is None:
        raise UsageError(f"{options.config} has no [tool.torchwise] table")
    return settings


def _expand(names: Sequence[str], settings: SettingsFinder, *, force: bool) -> Iterator[str]:
    for name in names:
        path = os.path.abspath(name)
        if not os.path.lexists(path):
            raise UsageError(f"{name}: no such file or folder")
        if os.path.isdir(path):
            yield from walk(path, settings)
        elif not (force and settings.for_file(path).excludes(path)):
            yield path
