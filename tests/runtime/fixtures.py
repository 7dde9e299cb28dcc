import pytest

from tests.runtime.harness import Runner
from tests.support.editor import Editor


def pytest_configure(config):
    config.addinivalue_line("markers", "libraries: needs transformers, Lightning or another of the large libraries")


@pytest.fixture(scope="session")
def warm_runner():
    runner = Runner()
    yield runner
    runner.close()


@pytest.fixture
def runner(warm_runner, request, record_property):
    record_property("device", warm_runner.device)
    if request.config.getoption("--require-cuda") and not warm_runner.gpu:
        pytest.fail("--require-cuda was given, but torch sees no CUDA device", pytrace=False)
    return warm_runner


@pytest.fixture(scope="session")
def proof_editor():
    with Editor() as editor:
        yield editor
