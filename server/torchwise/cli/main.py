"""Parses the command line, and turns failures into exit codes."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence

from torchwise import __version__

FORMATS = ("full", "concise", "json", "github", "sarif")
LEVELS = ("error", "warning", "hint")
USAGE_OR_FAILURE = 2
INTERRUPTED = 130

_PYTHON_HELP = "the interpreter whose packages your code imports"


def run(arguments: Sequence[str], serve: Callable[[], int]) -> int:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="torchwise: %(message)s", level=logging.WARNING)
    if options.command == "server":
        logging.getLogger("torchwise").setLevel(logging.INFO)
        return serve()
    # Imported late, so that `--help` is instant and the server can import in its own order.
    from torchwise.cli.check import UsageError
    from torchwise.engine.catalogue import UnknownNameError
    from torchwise.project.settings import SettingsError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for name in {"SIGTERM", "SIGHUP"} & vars(signal).keys():
        if signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:  # `nohup` has it ignored
            signal.signal(getattr(signal, name), _unwind)
    try:
        code = _command(options)
        sys.stdout.flush()
    except (UsageError, SettingsError, UnknownNameError) as error:
        print(f"torchwise: {error}", file=sys.stderr)
        return USAGE_OR_FAILURE
    except KeyboardInterrupt:
        print("torchwise: interrupted", file=sys.stderr)
        return INTERRUPTED
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        if isinstance(error, BrokenPipeError):
            return 1
        print(f"torchwise: {error.filename or 'cannot write the output'}: {error.strerror}", file=sys.stderr)
        return USAGE_OR_FAILURE
    except Exception:
        logging.getLogger("torchwise").exception("internal error")
        return USAGE_OR_FAILURE
    return code


def _command(options: argparse.Namespace) -> int:
    from torchwise.cli.check import check
    from torchwise.cli.rule import show_rule

    if options.command == "values":
        from torchwise.cli.values import show_values

        return show_values(options)
    return show_rule(options.name) if options.command == "rule" else check(options)


def _unwind(number: int, _: object) -> None:
    """Ends through the `finally` blocks, which remove temporary files and stop the workers."""
    raise SystemExit(128 + number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchwise", description="Finds PyTorch pitfalls without running your code.")
    parser.add_argument("--version", action="version", version=f"torchwise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_check_options(commands.add_parser("check", help="check scripts and notebooks", allow_abbrev=False))
    values = commands.add_parser("values", help="print a file with what is known of each value", allow_abbrev=False)
    values.add_argument("file", metavar="FILE", help="a script or a notebook")
    values.add_argument("--output-format", choices=("full", "json"), default="full")
    values.add_argument("--python", metavar="PATH", help=_PYTHON_HELP)
    rule = commands.add_parser("rule", help="list the rules, or show one rule's page")
    rule.add_argument("name", nargs="?", metavar="NAME")
    server = commands.add_parser("server", help="serve the language server protocol on stdio")
    server.add_argument("--stdio", action="store_true", help="accepted because editors pass it")
    return parser


def _add_check_options(check: argparse.ArgumentParser) -> None:
    check.add_argument("paths", nargs="*", metavar="PATH", help='files or folders (default: "."), or "-" for stdin')
    check.add_argument("--stdin-filename", metavar="FILE", help="the path that stdin's text stands for")
    rules = check.add_argument_group("rules", "NAMES are rule names, group names or ALL, separated by commas")
    for flag, purpose in (
        ("select", "run only these"),
        ("extend-select", "run these too"),
        ("ignore", "leave these out"),
    ):
        rules.add_argument(f"--{flag}", type=_names, action="extend", metavar="NAMES", help=purpose)
    changes = check.add_argument_group("changes")
    changes.add_argument("--fix", action="store_true", help="apply the safe fixes")
    changes.add_argument("--unsafe-fixes", action="store_true", help="include fixes that change results")
    changes.add_argument("--diff", action="store_true", help="print the changes instead of writing them")
    changes.add_argument("--add-ignore", action="store_true", help="add a suppression comment for every finding")
    output = check.add_argument_group("output")
    output.add_argument("--output-format", choices=FORMATS, default="full")
    output.add_argument("--statistics", action="store_true", help="count the findings per rule")
    output.add_argument("--show-hints", action="store_true", help="list every hint, also on a terminal")
    output.add_argument("--fail-on", choices=LEVELS, help="the lowest level that fails the run (default: warning)")
    output.add_argument("--exit-zero", action="store_true", help="exit 0 even with errors or warnings left")
    baseline = check.add_argument_group("baseline", "a file of old findings, so that only new ones are reported")
    which = baseline.add_mutually_exclusive_group()
    which.add_argument("--baseline", type=_file, metavar="FILE", help="hide the findings that this file lists")
    which.add_argument("--no-baseline", dest="baseline", action="store_const", const="", help="hide none")
    baseline.add_argument("--update-baseline", action="store_true", help="write today's findings to the baseline")
    setup = check.add_argument_group("set-up")
    setup.add_argument("--python", metavar="PATH", help=_PYTHON_HELP)
    setup.add_argument("--jobs", type=_positive, metavar="N", help="how many processes to use (default: all cores)")
    setup.add_argument("--no-cache", action="store_true", help="neither read nor write cached findings")
    setup.add_argument("--force-exclude", action="store_true", help="apply `exclude` to files that are named, too")
    source = setup.add_mutually_exclusive_group()
    source.add_argument("--config", metavar="FILE", help="take the settings from this file")
    source.add_argument("--isolated", action="store_true", help="ignore all settings files")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _file(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must name a file")
    return os.path.abspath(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number of at least 1")
    return int(text)
