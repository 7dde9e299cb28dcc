import os
import shutil

import pytest

from tests.support.projects import REPOSITORY


@pytest.fixture(scope="session")
def need(request):
    """Finds a program in `.tools/editors` or on PATH. Without it a test is skipped, or fails in CI."""

    def find(name):
        found = shutil.which(name, path=f"{REPOSITORY / '.tools/editors/bin'}{os.pathsep}{os.environ['PATH']}")
        if not found:
            (pytest.fail if request.config.getoption("--require-editors") else pytest.skip)(
                f"{name} is not installed: .ci/run shows how to get it"
            )
        return found

    return find
