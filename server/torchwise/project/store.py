"""Disposable JSON files in the user's cache folder. One that is corrupt or cannot be written is no error."""

from __future__ import annotations

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from torchwise.project.disk import write_atomically

_KEPT_SECONDS = 30 * 24 * 3600


class Store:
    """Holds `entries` under a name, for as long as `version` stays the same."""

    def __init__(self, name: str, version: str) -> None:
        self._path = cache_folder() / f"{digest(name)}.json"
        self._version = version
        self.entries: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            seal, _, content = self._path.read_bytes().partition(b"\n")
            if seal.decode() == self._seal(content):
                self.entries = json.loads(content)

    def save(self) -> None:
        content = json.dumps(self.entries).encode()
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(str(self._path), b"%s\n%s" % (self._seal(content).encode(), content))
            for other in self._path.parent.glob("*.json"):
                if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    other.unlink()

    def _seal(self, content: bytes) -> str:
        return digest(self._version + digest(content))


def save_page(name: str, markdown: str) -> Path | None:
    """A rule's page as a file, which an editor can open offline."""
    path = cache_folder() / "rules" / f"{name}.md"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(str(path), markdown.encode())
    except OSError:
        return None
    return path.absolute()


def cache_folder() -> Path:
    chosen = os.environ.get("TORCHWISE_CACHE_DIR")
    return Path(chosen, "torchwise") if chosen else user_cache_path("torchwise", appauthor=False)


def digest(content: str | bytes) -> str:
    raw = content.encode("utf-8", "surrogatepass") if isinstance(content, str) else content
    return hashlib.blake2b(raw, digest_size=12).hexdigest()
