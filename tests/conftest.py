import inspect
import os
import platform
from datetime import date

import pytest

from torchwise.project.stack import on_deep_stack

pytest_plugins = ["tests.runtime.fixtures"]


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="run the proofs on a real GPU, and fail without one")
    parser.addoption("--print-run", action="store_true", help="end with a line for tests/runtime/gpu-runs.tsv")
    parser.addoption("--require-editors", action="store_true", help="fail, not skip, if an editor is not installed")


@pytest.fixture(autouse=True, scope="session")
def _isolated_environment(tmp_path_factory):
    os.environ["TORCHWISE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TORCHWISE_STRICT"] = "1"
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "FORCE_COLOR"):
        os.environ.pop(name, None)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """The analysis expects the deep stack that the command line and the server give it."""
    if pyfuncitem.path.parent.name not in ("rules", "flow", "engine"):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    on_deep_stack(lambda: pyfuncitem.obj(**arguments))
    return True


def pytest_terminal_summary(terminalreporter):
    for card, version in _devices(terminalreporter):
        terminalreporter.write_line(f"The proofs ran on: {card}, torch {version}.")


def pytest_unconfigure(config):
    """Runs after pytest has printed its totals."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    for card, version in _devices(reporter) if config.getoption("--print-run") and reporter else ():
        counts = {name: len(reporter.stats.get(name, ())) for name in ("passed", "failed", "error", "skipped")}
        result = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        reporter.write_line("\t".join([date.today().isoformat(), card, version, platform.python_version(), result]))


def _devices(reporter):
    reports = [*reporter.stats.get("passed", ()), *reporter.stats.get("failed", ())]
    return {tuple(value) for report in reports for name, value in report.user_properties if name == "device"}
