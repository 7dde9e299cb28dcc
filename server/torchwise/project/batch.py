"""Runs a task over many files, in several processes. A process that dies costs only the file that killed it."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from torchwise.engine.selection import Choice
from torchwise.project.environment import Environment
from torchwise.project.installed import InstalledPackages
from torchwise.project.settings import Settings, SettingsFinder
from torchwise.project.stack import on_deep_stack
from torchwise.project.tasks import FileResult
from torchwise.project.workspace import Workspace
from torchwise.text.document import Document

Task = Callable[[Workspace, str], FileResult]

#: Fewer files than this do not repay starting a process.
FILES_PER_PROCESS = 12
#: Trees take about 80 bytes per character of source; past this many they are dropped and rebuilt on demand.
MAX_LOADED_CHARACTERS = 9_000_000

log = logging.getLogger("torchwise")


@dataclass(frozen=True)
class Setup:
    """All that a process needs to build its own workspace."""

    environment: Environment
    overrides: Choice = field(default_factory=Choice)
    fixed_settings: Settings | None = None
    #: An editor's workspace folders, which are the roots of their projects.
    folders: Sequence[str] = ()
    #: An editor's open files.
    unsaved: Sequence[Document] = ()
    #: Replaces the baseline that the settings name. Empty for none.
    baseline: str | None = None

    def workspace(self) -> Workspace:
        # The server has told the user of a broken config already.
        settings = SettingsFinder(self.fixed_settings, on_error=log.debug if self.folders else None)
        workspace = Workspace(
            settings, InstalledPackages(self.environment), self.overrides, self.folders, self.baseline
        )
        for document in self.unsaved:
            workspace.set_text(document.path, document)
        return workspace


def run_batch(setup: Setup, workspace: Workspace, task: Task, paths: Sequence[str], jobs: int) -> Generator[FileResult]:
    """Results come in any order."""
    jobs = min(jobs, len(paths) // FILES_PER_PROCESS)
    if jobs > 1:
        yield from in_processes(setup, task, paths, jobs, can_fork=sys.platform == "linux")
        return
    for path in paths:
        yield _guarded(task, workspace, path)


def _guarded(task: Task, workspace: Workspace, path: str) -> FileResult:
    if workspace.loaded_characters > MAX_LOADED_CHARACTERS:
        workspace.forget_analysis()
        gc.unfreeze()
        gc.collect()
    # The trees hold millions of objects and no garbage, so scanning them again and again would double the time.
    gc.disable()
    try:
        return on_deep_stack(lambda: task(workspace, path))
    except Exception:
        if os.environ.get("TORCHWISE_STRICT"):
            raise
        log.exception("The check of %s failed", path)
        return FileResult(path, [], failures=[f"The check of {path} failed"])
    finally:
        gc.freeze()
        gc.enable()


def in_processes(setup: Setup, task: Task, paths: Sequence[str], jobs: int, *, can_fork: bool) -> Generator[FileResult]:
    """A process with other threads cannot fork safely."""
    # Each process takes neighbouring files, which read the same others, and then helps with the longest share.
    shares = [deque(paths[len(paths) * index // jobs : len(paths) * (index + 1) // jobs]) for index in range(jobs)]
    workers: dict[Connection, tuple[BaseProcess, deque[str], str]] = {}
    processes: list[BaseProcess] = []

    def assign(share: deque[str], connection: Connection | None = None, process: BaseProcess | None = None) -> None:
        longest = max(shares, key=len)
        if longest:
            if connection is None or process is None:
                connection, process = _start(setup, task, can_fork=can_fork)
                processes.append(process)
            path = share.popleft() if share else longest.pop()
            workers[connection] = process, share, path
            with suppress(OSError):  # its death shows when we wait for the answer
                connection.send(path)

    try:
        for share in shares:
            assign(share)
        while workers:
            ready = wait(list(workers))
            for connection in [each for each in workers if each in ready]:
                process, share, path = workers.pop(connection)
                try:
                    result = connection.recv()
                except (EOFError, OSError):
                    result = FileResult(path, [], failures=[f"The process that was checking {path} died"])
                    assign(share)
                else:
                    assign(share, connection, process)
                yield result
    finally:
        for process in processes:
            process.kill()
            process.join()


def _start(setup: Setup, task: Task, *, can_fork: bool) -> tuple[Connection, BaseProcess]:
    context = multiprocessing.get_context("fork") if can_fork else multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, setup, task), daemon=True)
    process.start()
    theirs.close()
    return ours, process


def _serve(connection: Connection, setup: Setup, task: Task) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    workspace = setup.workspace()
    with suppress(EOFError, OSError):
        while True:
            connection.send(_guarded(task, workspace, connection.recv()))


def _end_with_parent() -> None:
    parent, started_by = multiprocessing.parent_process(), os.getppid()
    while parent and parent.is_alive() and os.getppid() == started_by:
        time.sleep(0.5)
    os._exit(1)
