"""Runs the command line, and makes Python environments for it."""

import json
import os
import pty
import re
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from pathlib import Path

from tests.support.editor import source_environment

COMMAND = [sys.executable, "-m", "torchwise"]


def torchwise(folder, *arguments, stdin=b"", env=None, command=COMMAND, **options):
    environment = source_environment() | (env or {})
    done = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=folder,
        input=stdin,
        capture_output=True,
        env=environment,
        timeout=300,
        **options,
    )
    done.out, done.err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
    return done


def findings(folder, *arguments, **options):
    done = torchwise(folder, "check", "--output-format", "json", *arguments, **options)
    assert done.returncode in (0, 1), done.err
    return json.loads(done.out)


def rules_by_file(folder, *arguments, **options):
    return [(each["filename"], each["rule"]) for each in findings(folder, *arguments, **options)]


def patched(statements):
    """The command, with a fault injected before it starts."""
    # A shell's background jobs inherit that Ctrl-C is ignored.
    heed_ctrl_c = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    return [sys.executable, "-c", f"{heed_ctrl_c}\n{statements}\nfrom torchwise.__main__ import main\nmain()"]


def empty_environment(folder, with_pip=False):
    """Returns its interpreter and its site-packages."""
    venv.create(folder, with_pip=with_pip, symlinks=True)
    site = sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)})
    return folder / "bin" / "python", Path(site)


def on_terminal(folder, *arguments):
    """What the command prints to a terminal, without colours."""
    ours, theirs = pty.openpty()
    environment = source_environment() | {"TERM": "xterm", "COLUMNS": "200"}
    with subprocess.Popen(
        [*COMMAND, *arguments], cwd=folder, stdout=theirs, stderr=subprocess.DEVNULL, env=environment
    ):
        os.close(theirs)
        output = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    return re.sub(r"\x1b\[[\d;]*m|\r", "", output.decode())


def ruff_format(folder, *settings):
    options = [part for setting in settings for part in ("--config", setting)]
    subprocess.run(
        [sys.executable, "-m", "ruff", "format", "-q", "--no-cache", "--isolated", *options, folder], check=True
    )
