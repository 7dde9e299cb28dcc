import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--require-cuda", action="store_true", help="run the proofs on a real GPU, and fail without one")
    parser.addoption("--require-editors", action="store_true", help="fail, not skip, if an editor is not installed")


@pytest.fixture(autouse=True, scope="session")
def _isolated_environment(tmp_path_factory):
    os.environ["TORCHWISE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TORCHWISE_STRICT"] = "1"
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "FORCE_COLOR"):
        os.environ.pop(name, None)


def pytest_terminal_summary(terminalreporter):
    reports = [*terminalreporter.stats.get("passed", ()), *terminalreporter.stats.get("failed", ())]
    for device in {value for report in reports for name, value in report.user_properties if name == "device"}:
        terminalreporter.write_line(f"The proofs ran on {device}.")
