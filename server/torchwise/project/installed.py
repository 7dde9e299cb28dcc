"""Asks jedi what installed packages' names are, and where they are written. Any failure means unknown."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from torchwise.flow.ir.program import Site
from torchwise.project.discovery import is_installed
from torchwise.project.disk import stamp
from torchwise.project.environment import Environment
from torchwise.project.store import Store, cache_folder

DEADLINE_SECONDS = 30.0
MAX_FAILURES = 3

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from torchwise.project.jedi_worker import main; main()"
)

log = logging.getLogger("torchwise")


class InstalledPackages:
    """With `on_answer`, a question returns None at once, and the callback tells when to ask again."""

    def __init__(self, environment: Environment, on_answer: Callable[[str], None] | None = None) -> None:
        self.environment = environment
        #: Questions that timed out or killed the worker. What rests on them is not cached.
        self.failed: set[str] = set()
        self._on_answer = on_answer
        self._answers: dict[str, Sequence[str]] = {}
        self._packages: dict[str, str | None] = {}
        self._stores: dict[str, Store | None] = {}
        #: Packages that are worked on in place, with when they were last edited.
        self._editable: dict[str, tuple[Path, object]] = {}
        self._process: subprocess.Popen[str] | None = None
        self._background = ThreadPoolExecutor(1)
        self._is_closed = False

    def result_kind(self, callee: str) -> str | None:
        return next(iter(self._answer(callee)), None)

    def site_of(self, callee: str) -> Site | None:
        written = self._answer(callee)[1:]
        return Site(*written) if written else None

    def package_of(self, path: str) -> str | None:
        if path not in self._packages:
            folder = Path(path).parent
            nearest = max(filter(folder.is_relative_to, self.environment.search_path), key=len, default=None)
            self._packages[path] = ".".join(folder.relative_to(nearest).parts) if nearest else None
        return self._packages[path]

    def _answer(self, callee: str) -> Sequence[str]:
        if callee not in self._answers:
            store = self._store(callee.partition(".")[0])
            self._answers[callee] = store.entries.get(callee, ()) if store else ()
            if store and callee not in store.entries:
                if self._on_answer:
                    self._background.submit(self._resolve, callee, store)
                else:
                    self._resolve(callee, store)
        return self._answers[callee]

    def is_lasting(self, callee: str) -> bool:
        """The answer holds until a package is installed or removed."""
        return callee not in self.failed and callee.partition(".")[0] not in self._editable

    def is_stale(self) -> bool:
        return self.environment.is_stale() or any(_last_edit(home) != when for home, when in self._editable.values())

    def close(self) -> None:
        self._is_closed = True
        self._background.shutdown(wait=False, cancel_futures=True)
        self._stop()

    def _store(self, package: str) -> Store | None:
        """None for a package that is not installed, or has nothing to do with torch."""
        if package not in self._stores:
            home = None if package in sys.stdlib_module_names else self.environment.locate(package)
            is_relevant = home is not None and _mentions_torch(home)
            if home and is_relevant and not is_installed(str(home)):
                self._editable[package] = home, _last_edit(home)
            version = f"{home and stamp(home)} {self._editable.get(package)} {self.environment.signature}"
            self._stores[package] = Store(f"definitions in {home}", version) if is_relevant else None
        return self._stores[package]

    def _resolve(self, callee: str, store: Store) -> None:
        try:
            answer = self._ask(callee)
        except (OSError, ValueError) as error:
            log.warning("jedi gave no answer for %s: %s", callee, error)
            self.failed.add(callee)
            self._stop()
            return
        self._answers[callee] = store.entries[callee] = answer
        store.save()
        if self._on_answer and answer:
            self._on_answer(callee)

    def _ask(self, callee: str) -> Sequence[str]:
        if len(self.failed) >= MAX_FAILURES or self._is_closed:
            raise OSError("it has been stopped")
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        deadline = threading.Timer(DEADLINE_SECONDS, process.kill)
        deadline.daemon = True
        deadline.start()
        try:
            print(json.dumps(callee), file=process.stdin, flush=True)
            line = process.stdout.readline()
        finally:
            deadline.cancel()
        if not line:
            raise OSError("its process ended or ran out of time")
        answer = json.loads(line)
        return answer if isinstance(answer, list) else ()

    def _start(self) -> subprocess.Popen[str]:
        # The working folder must not be importable: jedi loads compiled modules from the worker's own path.
        ours = [str(Path(__file__).parents[2]), *(each for each in sys.path if each not in ("", os.getcwd()))]
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, json.dumps(ours)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        settings = {"cache": str(cache_folder() / "jedi"), "search_path": self.environment.search_path}
        print(json.dumps(settings), file=process.stdin, flush=True)
        return process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(OSError, ValueError), process:
                pass


def _last_edit(home: Path) -> object:
    return max(filter(None, map(stamp, [home, *home.rglob("*.py")])), default=None)


def _mentions_torch(home: Path) -> bool:
    for file in islice(home.rglob("*.py"), 60) if home.is_dir() else [home]:
        with suppress(OSError):
            text = file.read_bytes()
            if b"import torch" in text or b"from torch" in text:
                return True
    return False
