"""Reads files, and replaces them so that nothing is lost."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Hashable
from contextlib import suppress
from io import FileIO
from pathlib import Path

from torchwise.text.document import InputError
from torchwise.text.stored import MAX_FILE_BYTES

Stamp = tuple[int, int] | None

_CHANGED_MEANWHILE = "the file changed while it was being checked"


class WriteError(Exception):
    """The file is as it was. The message names the cause."""


def read_bytes(path: str) -> bytes:
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            os.listdir(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError("unreadable-file", "It is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise InputError(
                "input-too-large", f"The file has {status.st_size:,} bytes; the limit is {MAX_FILE_BYTES:,}"
            )
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError("unreadable-file", f"The file cannot be read: {error.strerror}") from error


def stamp(path: str | Path) -> Stamp:
    """Changes when the file does."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


def identity(path: str) -> Hashable:
    """The same for all the names that symbolic and hard links give one file."""
    status = os.stat(path) if os.path.exists(path) else None
    return (status.st_dev, status.st_ino) if status and status.st_nlink > 1 else os.path.realpath(path)


def replace_file(path: str, old: bytes, new: bytes) -> None:
    """Keeps links, permissions and the owner, and refuses if the file no longer holds `old`."""
    target = os.path.realpath(path)
    try:
        status = os.stat(target)
        if not status.st_mode & stat.S_IWUSR or not os.access(target, os.W_OK):
            raise WriteError("the file is read-only")
        if status.st_nlink > 1:
            _overwrite(target, old, new)
        else:
            write_atomically(target, new, like=status, only_if=old)
    except OSError as error:
        raise WriteError(error.strerror) from error


def _overwrite(path: str, old: bytes, new: bytes) -> None:
    """In place, since a new file would part from its hard links. If anything stops it, the old text goes back."""
    with open(path, "r+b", buffering=0) as file:
        if file.readall() != old:
            raise WriteError(_CHANGED_MEANWHILE)
        try:
            _fill(file, new)
        except BaseException:
            _fill(file, old)  # into blocks that the file already has, so a full disk allows it
            raise


def _fill(file: FileIO, content: bytes) -> None:
    file.seek(0)
    while file.tell() < len(content):
        file.write(content[file.tell() :])
    os.fsync(file.fileno())
    file.truncate()


def write_atomically(
    path: str, content: bytes, like: os.stat_result | None = None, only_if: bytes | None = None
) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".torchwise-", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if like:
                file.flush()
                os.fsync(descriptor)
        if like:
            with suppress(OSError, AttributeError):  # only root may give a file away, and Windows has no `chown`
                os.chown(temporary, like.st_uid, like.st_gid)
            os.chmod(temporary, stat.S_IMODE(like.st_mode))
        if only_if is not None and Path(path).read_bytes() != only_if:
            raise WriteError(_CHANGED_MEANWHILE)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)
